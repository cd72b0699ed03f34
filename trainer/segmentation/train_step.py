"""The segmentation loss, and one optimizer step of a U-Net in mixed precision."""

import torch
from torch import Tensor
from torch.nn import functional

from skysift_core.models.manifest import Manifest
from skysift_core.networks.device import Device
from skysift_core.networks.unet import UNet
from trainer.engine.loop import MixedPrecision, jitter_color
from trainer.segmentation.batch import GAP, OBJECT, UNREVIEWED, SegmentationBatch

_OBJECT_WEIGHT = 3.0
_GAP_WEIGHT = 10.0


def compute_pixel_weights(targets: Tensor, valid: Tensor, reviewed: Tensor) -> Tensor:
    """Return the loss weights [N, classes, H, W].

    Object pixels are always supervised, and background only where its class was reviewed.

    Args:
        targets: Target masks [N, classes, H, W].
        valid: [N, 1, H, W], 0 on nodata.
        reviewed: Boolean [N, classes].
    """
    background = reviewed[:, :, None, None] * torch.where(targets == GAP, _GAP_WEIGHT, 1.0)
    return torch.where(targets == OBJECT, 1.0, background * (targets != UNREVIEWED)) * valid


def compute_segmentation_loss(
    logits: Tensor, ground_truth: Tensor, weights: Tensor, *, use_dice: bool
) -> Tensor:
    """Return the weighted binary cross-entropy of tensors [N, classes, H, W].

    Object pixels are rare. With `use_dice`, a Dice loss over the batch compensates for the
    imbalance; without it, object pixels get a higher weight.
    """
    if not use_dice:
        weights = weights * (1 + (_OBJECT_WEIGHT - 1) * ground_truth)
    cross_entropy = functional.binary_cross_entropy_with_logits(
        logits, ground_truth, weight=weights, reduction="sum"
    )
    loss = cross_entropy * logits.shape[1] / weights.sum().clamp(min=1)
    if use_dice:
        predicted = logits.sigmoid() * weights
        expected = ground_truth * weights
        dice = (2 * (predicted * ground_truth).sum() + 1) / ((predicted + expected).sum() + 1)
        loss = loss + 1 - dice
    return loss


class SegmentationTrainStep:
    """Trains a U-Net one batch at a time. The constructor moves `network` to `device`."""

    def __init__(self, network: UNet, manifest: Manifest, device: Device) -> None:
        self.network = network.to(device.torch_device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.device = device
        self._manifest = manifest
        self._precision = MixedPrecision(device)

    def run(
        self, batch: SegmentationBatch, optimizer: torch.optim.Optimizer, *, use_dice: bool
    ) -> Tensor:
        """Run one optimizer step on `batch`, with colour jitter, and return the detached loss."""
        self.network.train()
        loss = compute_segmentation_loss(*self._forward(batch), use_dice=use_dice)
        self._precision.step_optimizer(loss, optimizer)
        return loss.detach()

    @torch.no_grad()
    def evaluate_batch(self, batch: SegmentationBatch) -> tuple[float, float]:
        """Return the cross-entropy and the pixel accuracy of `batch` in evaluation mode."""
        self.network.eval()
        logits, ground_truth, weights = self._forward(batch)
        is_correct = ((logits > 0) == ground_truth)[weights > 0]
        accuracy = is_correct.sum() / max(1, len(is_correct))
        loss = compute_segmentation_loss(logits, ground_truth, weights, use_dice=False)
        return float(loss), float(accuracy)

    def _forward(self, batch: SegmentationBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits, the binary ground truth and the loss weights."""
        device = self.device
        pixels, valid = device.normalise_images(self._manifest, batch.pixels, batch.valid)
        if self.network.training:
            pixels = jitter_color(pixels) * valid
        with self._precision.autocast():
            logits = self.network(pixels)
        targets = device.upload(batch.targets)
        weights = compute_pixel_weights(targets, valid, device.upload(batch.reviewed))
        return logits, (targets == OBJECT).float(), weights
