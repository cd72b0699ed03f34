"""The architecture, initial weights and manifest of a detector."""

from dataclasses import replace

import torch
from safetensors.torch import load
from torch import nn

from skysift_core.enums import Task
from skysift_core.models.detector_config import DEFAULT_THRESHOLD, DetectorConfig
from skysift_core.models.manifest import Manifest
from skysift_core.networks.faster_rcnn import FasterRCNN
from trainer.detection.config_builder import (
    ObjectSizes,
    build_detector_config,
    get_stage_count,
    has_sufficient_anchors,
)
from trainer.engine.context import DROPOUT, OBJECT_PRIOR_LOGIT, ServedVersion, TrainingContext
from trainer.options import SLIM_PRESET


def resolve_config(
    context: TrainingContext, sizes: ObjectSizes
) -> tuple[DetectorConfig, ServedVersion | None]:
    """Return the configuration to train, and the version to initialise it from, if any."""
    options, served = context.options, context.served
    served_config = served.manifest.detector if served else None
    device_preset = "resnet50" if context.device.is_cuda else SLIM_PRESET
    preset = options.backbone or (served_config.preset if served_config else device_preset)
    config = build_detector_config(preset, sizes, context.snapshot.tile_size)
    config = replace(config, dmal=options.dmal)
    if served_config is None or options.from_scratch or served_config.preset != preset:
        return config, None
    # An imported model always keeps the configuration that its weights were trained with.
    if has_sufficient_anchors(served_config, config) or served_config.imported:
        config = replace(served_config, margin=config.margin, dmal=options.dmal)
    return config, served


def initialize_model(
    context: TrainingContext,
    config: DetectorConfig,
    parent: ServedVersion | None,
    band_statistics: tuple[list[float], list[float]],
) -> tuple[FasterRCNN, Manifest]:
    """Return the network to train and its manifest.

    With a `parent`, the network takes its weights and normalisation. Otherwise it takes the
    pretrained encoder, and `band_statistics` as its means and standard deviations.
    """
    snapshot = context.snapshot
    scene = snapshot.scenes[0].scene
    mean, std = (parent.manifest.mean, parent.manifest.std) if parent else band_statistics
    manifest = Manifest(
        task=Task.DETECT,
        backbone="resnet18" if config.preset == SLIM_PRESET else config.preset,
        stages=get_stage_count(config.preset),
        dropout=DROPOUT,
        classes=snapshot.classes,
        bands=scene.bands,
        dtype=scene.dtype,
        mean=mean,
        std=std,
        tile_size=snapshot.tile_size,
        scale=snapshot.scale,
        gsd=snapshot.gsd,
        threshold=DEFAULT_THRESHOLD,
        detector=config,
    )
    network = FasterRCNN(manifest)
    nn.init.constant_(network.rpn.head.cls_logits.bias, OBJECT_PRIOR_LOGIT)
    nn.init.normal_(network.regressor.weight, std=0.001)
    nn.init.zeros_(network.regressor.bias)
    if network.classifier.bias is not None:
        nn.init.constant_(network.classifier.bias[1:], OBJECT_PRIOR_LOGIT)
    if parent:
        _copy_parent_weights(network, manifest, parent)
    else:
        network.encoder.load_pretrained()
    return network, manifest


@torch.no_grad()
def _copy_parent_weights(network: FasterRCNN, manifest: Manifest, parent: ServedVersion) -> None:
    """Copy each weight of `parent` that still applies. Classes are matched by case-folded name."""
    config, parent_config = network.config, parent.manifest.detector
    assert parent_config
    parent_weights = load(parent.load_weights())
    parent_classes = [class_name.casefold() for class_name in parent.manifest.classes]
    class_ids, parent_class_ids = [0], [0]  # Class 0 is the background.
    for class_id, class_name in enumerate(manifest.classes, 1):
        if class_name.casefold() in parent_classes:
            class_ids.append(class_id)
            parent_class_ids.append(1 + parent_classes.index(class_name.casefold()))

    per_class_prefixes = ("classifier.", "regressor.") if config.imported else ("classifier.",)
    outdated_prefixes: tuple[str, ...] = ()
    if parent_config.anchor_sizes != config.anchor_sizes:
        outdated_prefixes += ("rpn.head.cls_logits.", "rpn.head.bbox_pred.")
    if parent_config.first_stage != config.first_stage:
        outdated_prefixes += ("fpn.",)
    for key, tensor in network.state_dict().items():
        if key not in parent_weights or key.startswith(outdated_prefixes):
            continue
        if key.startswith(per_class_prefixes):
            rows = tensor.view(1 + len(manifest.classes), -1)
            parent_rows = parent_weights[key].view(1 + len(parent_classes), -1).to(rows.device)
            rows[class_ids] = parent_rows[parent_class_ids]
        else:
            tensor.copy_(parent_weights[key])
