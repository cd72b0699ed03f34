"""Reference implementations of the networks that use only torch and torchvision."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn import functional
from torchvision.models.detection import fasterrcnn_resnet50_fpn

from skysift_core.models.manifest import Manifest
from skysift_core.models.tensor_contract import DEFAULT_PASSES, TensorName
from skysift_core.networks.unet import UNet, upsample_logits


def load_eager_unet(repository_directory: Path) -> tuple[UNet, Manifest]:
    """Return version segment:1 of the repository as an ordinary torch module."""
    directory = repository_directory / "segment" / "1"
    manifest = Manifest.from_json((directory / "manifest.json").read_text(), str(directory))
    network = UNet(manifest).eval()
    network.load_state_dict(load_file(directory / "weights.safetensors"))
    return network, manifest


def pool_embedding(features: torch.Tensor) -> torch.Tensor:
    """Return the embeddings [N,C] of decoder `features` [N,C,H,W]."""
    return functional.adaptive_max_pool2d(features, 8).mean((2, 3))


@torch.inference_mode()
def score_with_eager_loop(network: UNet, pixels: torch.Tensor) -> dict[str, np.ndarray]:
    """Score `pixels` with one deterministic pass and one full pass for each of Skysift's masks."""
    features = network.compute_features(pixels)
    masks = network.sample_dropout_masks(DEFAULT_PASSES, 0).to(pixels.device)
    samples = torch.stack([network(pixels, mask).sigmoid() for mask in masks])
    outputs = {
        TensorName.RESPONSE: upsample_logits(network.head(features)).sigmoid().amax(1).mean((1, 2)),
        TensorName.EMBEDDING: pool_embedding(features),
        TensorName.UNCERTAINTY: samples.var(0, correction=0).mean((1, 2, 3)),
    }
    return {name: values.float().cpu().numpy() for name, values in outputs.items()}


def build_torchvision_detector() -> torch.nn.Module:
    """Return an untrained Faster R-CNN that predicts only background, so it skips the last NMS."""
    model = fasterrcnn_resnet50_fpn(weights_backbone=None, num_classes=11)
    for module in model.backbone.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    with torch.no_grad():
        model.backbone(torch.randn(2, 3, 128, 128))
        model.roi_heads.box_predictor.cls_score.bias[0] = 20
    return model.eval()
