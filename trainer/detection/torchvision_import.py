"""Import of a user's torchvision Faster R-CNN as a model version."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save

from skysift_core.enums import Task
from skysift_core.errors import (
    IncompatibleSceneError,
    StateDictMismatchError,
    require_range,
)
from skysift_core.imagery.scene import Scene
from skysift_core.limits import INPUT_STRIDE
from skysift_core.models.detector_config import DEFAULT_THRESHOLD, DetectorConfig
from skysift_core.models.manifest import ENCODER_MANIFEST, Manifest
from skysift_core.models.model_repository import ModelRepository
from skysift_core.models.tensor_contract import MAX_TILE_SIZE
from skysift_core.networks.faster_rcnn import FasterRCNN
from trainer.detection.config_builder import RESNET_STAGE_COUNT
from trainer.detection.state_dict import FIRST_LAYER_KEY, TorchvisionStateDict
from trainer.engine.checkpoint import get_cpu_weights
from trainer.options import ImportOptions

_BACKGROUND_NAMES = ("background", "__background__", "bg")
_MAX_SCALE_FACTOR = 16
_MAX_LISTED_CLASSES = 10


def import_detector(
    path: Path,
    options: ImportOptions,
    repository: ModelRepository,
    scene: Scene,
    status: Mapping[str, Any],
) -> dict[str, Any]:
    """Publish a torchvision Faster R-CNN as a new version, and serve it.

    Args:
        path: The saved state dict.
        options: The settings that the state dict does not store.
        repository: The repository that receives the version.
        scene: Any scene of the workspace, for its bands and data type.
        status: The workspace's status, for "objects", "tile_size", "scale" and "gsd".

    Returns:
        A JSON-compatible dictionary with "model", "version", "backbone", "classes" and "notes".

    Raises:
        InvalidArgumentError: The file is not a supported model, or does not match `options` or
            `scene`.
    """
    name = options.name
    state_dict = TorchvisionStateDict(path)
    served_version = repository.get_served_version(name)
    if served_version is not None:
        repository.load_manifest(name, served_version).require_task(name, Task.DETECT)
    band_count = state_dict.get_size(FIRST_LAYER_KEY, axis=1)
    if band_count != scene.bands:
        raise IncompatibleSceneError(
            f"{path} takes {band_count} bands, and the scenes have {scene.bands}; "
            "import a model that was trained on the same bands"
        )
    classes, notes = _resolve_classes(state_dict, options, list(status["objects"]))
    mean, std = _resolve_normalisation(options, scene)
    manifest = Manifest(
        task=Task.DETECT,
        backbone=state_dict.backbone,
        stages=RESNET_STAGE_COUNT,
        dropout=0.0,
        classes=classes,
        bands=band_count,
        dtype=scene.dtype,
        mean=mean,
        std=std,
        tile_size=status["tile_size"],
        scale=status["scale"],
        gsd=status["gsd"],
        threshold=DEFAULT_THRESHOLD,
        detector=_infer_config(state_dict, options, status["tile_size"]),
        training={"imported_from": path.name},
    )
    network = FasterRCNN(manifest)
    state_dict.load_weights_into(network)
    version = repository.publish_version(name, manifest, save(get_cpu_weights(network)), serve=True)
    anchor_sizes = ", ".join(f"{size:g}" for size in options.anchor_sizes)
    notes.append(
        f"a state dict stores no settings: tiles are resized to {options.min_size} px, with "
        f"anchors of {anchor_sizes} px; if the model's differ, import it again with `min_size` "
        "and `anchor_sizes`"
    )
    return {
        "model": name,
        "version": version,
        "backbone": manifest.backbone,
        "classes": classes,
        "notes": notes,
    }


def _resolve_classes(
    state_dict: TorchvisionStateDict, options: ImportOptions, workspace_classes: list[str]
) -> tuple[list[str], list[str]]:
    """Return the model's class names without the background, and notes for the user."""
    class_count = state_dict.get_size("roi_heads.box_predictor.cls_score.weight") - 1
    names = [" ".join(name.split()) for name in options.classes]
    if not names:
        note = "the model's classes have no names; set `classes` to evaluate or fine-tune it"
        return [f"class {class_id}" for class_id in range(1, class_count + 1)], [note]
    if names[0].casefold() in _BACKGROUND_NAMES:
        names = names[1:]
    distinct_names = {name.casefold() for name in names if name}
    if not len(names) == len(distinct_names) == class_count:
        raise StateDictMismatchError(
            f"`classes` has {len(names)} names, {len(distinct_names)} of them distinct, and the "
            f"model has {class_count} classes besides the background; "
            "name each once, in the order of its class ids"
        )
    workspace_names = set(map(str.casefold, workspace_classes))
    unknown_names = [name for name in names if name.casefold() not in workspace_names]
    if not unknown_names or not workspace_classes:
        return names, []
    listed_names = ", ".join(map(repr, unknown_names[:_MAX_LISTED_CLASSES]))
    return names, [f"the workspace has no class {listed_names}"]


def _resolve_normalisation(options: ImportOptions, scene: Scene) -> tuple[list[float], list[float]]:
    """Return each band's mean and standard deviation, in the scene's pixel values."""
    if not options.mean and not options.std and (scene.bands, scene.dtype) == (3, "uint8"):
        return ENCODER_MANIFEST.mean, ENCODER_MANIFEST.std
    if not len(options.mean) == len(options.std) == scene.bands:
        raise StateDictMismatchError(
            f"the scenes have {scene.bands} bands of {scene.dtype}; set `mean` and `std` to one "
            "value for each band, in the scenes' pixel values"
        )
    if scene.dtype == "uint8" and max(options.std) < 1:
        raise StateDictMismatchError(
            "`std` is below 1, but `mean` and `std` are in the scenes' uint8 pixel values; "
            "multiply torchvision's values by 255"
        )
    return list(options.mean), list(options.std)


def _infer_config(
    state_dict: TorchvisionStateDict, options: ImportOptions, tile_size: int
) -> DetectorConfig:
    """Return the configuration that the tensor shapes and `options` describe."""
    max_input_size = min(MAX_TILE_SIZE, _MAX_SCALE_FACTOR * tile_size)
    require_range("min_size", options.min_size, INPUT_STRIDE, max_input_size)
    fpn_stage_count = state_dict.count_keys(r"backbone\.fpn\.inner_blocks\.\d+(\.0)?\.weight")
    if not 1 <= fpn_stage_count <= RESNET_STAGE_COUNT or not state_dict.head_layer_names:
        raise state_dict.build_error("it has no feature pyramid or no box head")
    level_count = fpn_stage_count + 1  # torchvision adds a pooled level.
    anchors_per_cell = state_dict.get_size("rpn.head.cls_logits.weight")
    size_count, ratio_count = len(options.anchor_sizes), len(options.aspect_ratios)
    if size_count * ratio_count != anchors_per_cell * level_count:
        raise StateDictMismatchError(
            f"the model has {anchors_per_cell} anchors per cell on {level_count} levels, which "
            f"does not match {size_count} sizes and {ratio_count} ratios; "
            "set its `aspect_ratios`, and its `anchor_sizes` level by level"
        )
    if anchors_per_cell % ratio_count:
        raise StateDictMismatchError(
            f"the model has {anchors_per_cell} anchors per cell, which is not a multiple of "
            f"{ratio_count} ratios; set its `aspect_ratios`"
        )
    return DetectorConfig(
        preset=state_dict.backbone,
        anchor_sizes=np.reshape(options.anchor_sizes, (level_count, -1)).tolist(),
        aspect_ratios=list(options.aspect_ratios),
        margin=tile_size // 8,
        zoom=options.min_size / tile_size,
        first_stage=RESNET_STAGE_COUNT - fpn_stage_count,
        channels=state_dict.get_size("rpn.head.cls_logits.weight", axis=1),
        rpn_convolutions=state_dict.count_keys(r"rpn\.head\.conv(\.\d+\.0)?\.weight"),
        head_convolutions=state_dict.count_keys(r"roi_heads\.box_head\.\d+\.0\.weight"),
        head_widths=[state_dict.get_size(f"{name}.weight") for name in state_dict.head_layer_names],
    )
