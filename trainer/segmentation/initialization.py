"""The initial weights and the manifest of a U-Net."""

from dataclasses import replace

import torch
from safetensors.torch import load

from skysift_core.enums import Task
from skysift_core.models.manifest import Manifest
from skysift_core.networks.unet import UNet
from trainer.engine.context import DROPOUT, OBJECT_PRIOR_LOGIT, TrainingContext
from trainer.segmentation.tile_store import TileStore

# On smaller tiles, the fourth stage's feature map has only a few cells.
_MIN_FOUR_STAGE_TILE_SIZE = 256


def initialize_model(
    context: TrainingContext, store: TileStore
) -> tuple[UNet, Manifest, int | None]:
    """Return the network to train, its manifest, and the version that initialised it, if any.

    The network starts from the served version if that is compatible, and otherwise from the
    pretrained encoder.
    """
    snapshot, options, served = context.snapshot, context.options, context.served
    mean, std = store.estimate_band_statistics()
    manifest = Manifest(
        task=Task.SEGMENT,
        backbone=options.backbone or (served.manifest.backbone if served else "resnet18"),
        stages=4 if snapshot.tile_size >= _MIN_FOUR_STAGE_TILE_SIZE else 3,
        dropout=DROPOUT,
        classes=snapshot.classes,
        bands=len(mean),
        dtype=str(store.pixels.dtype),
        mean=mean,
        std=std,
        tile_size=snapshot.tile_size,
        scale=snapshot.scale,
        gsd=snapshot.gsd,
    )
    network = UNet(manifest)
    assert network.head.bias is not None
    torch.nn.init.constant_(network.head.bias, OBJECT_PRIOR_LOGIT)
    if served is None or options.from_scratch or not _is_compatible(served.manifest, manifest):
        network.encoder.load_pretrained()
        return network, manifest, None

    parent = served.manifest
    weights = load(served.load_weights())
    initial_weights = network.state_dict()
    for key in ("head.weight", "head.bias"):  # New classes come last, and start untrained.
        weights[key] = torch.cat([weights[key], initial_weights[key][len(parent.classes) :]])
    network.load_state_dict(weights)
    return network, replace(manifest, mean=parent.mean, std=parent.std), served.version


def _is_compatible(parent: Manifest, manifest: Manifest) -> bool:
    """Return whether `manifest` has the encoder of `parent`, and at most appends classes."""
    has_same_encoder = (parent.backbone, parent.stages) == (manifest.backbone, manifest.stages)
    return has_same_encoder and parent.classes == manifest.classes[: len(parent.classes)]
