"""The base class of all runners, the built-in encoder's runner, and shared tensor helpers."""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn

from skysift_core.limits import INPUT_STRIDE
from skysift_core.models.manifest import ENCODER_MANIFEST, Manifest
from skysift_core.models.tensor_contract import DEFAULT_PASSES, TensorName, concatenate_padded
from skysift_core.networks.backbone import Backbone, fold_batch_norm
from skysift_core.networks.device import Device, ImageBatch
from skysift_core.networks.fusion import fuse_backbone

_CUDA_BATCHES_PER_RUN = 4
# A partial batch is padded to the full size, so these are no larger than throughput needs.
_CPU_MAX_BATCH_TILES = 8
_CUDA_MAX_BATCH_TILES = 64
_OUT_OF_MEMORY_BACKOFF_SECONDS = 300


class Runner(ABC):
    """A model that is prepared for inference on one device."""

    def __init__(self, manifest: Manifest, device: Device) -> None:
        self.manifest = manifest
        self.device = device
        self.batch_pixels = device.get_max_batch_pixels()
        self.max_batch_tiles = _CUDA_MAX_BATCH_TILES if device.is_cuda else _CPU_MAX_BATCH_TILES
        # After an out-of-memory error, batches are limited to fewer pixels until the deadline.
        self._backoff_pixels = self.batch_pixels
        self._backoff_deadline = 0.0

    @property
    def run_pixels(self) -> int:
        """The pixel count to pass to `run`: several batches on CUDA, so that uploads overlap."""
        return self.batch_pixels * (_CUDA_BATCHES_PER_RUN if self.device.is_cuda else 1)

    @torch.inference_mode()
    def run(
        self,
        images: np.ndarray,
        valid: np.ndarray | None,
        outputs: Collection[str],
        passes: int = DEFAULT_PASSES,
        seed: int = 0,
    ) -> dict[str, np.ndarray]:
        """Compute the requested outputs for any number of tiles.

        Rounding depends on the shape of a batch, so all batches of one tile size are padded to the
        same length. A tile's outputs therefore do not depend on the other tiles.

        Args:
            images: Raw pixels [N,C,H,W].
            valid: A mask [N,H,W] of the pixels that have data, or None if all do.
            outputs: The `TensorName`s to compute.
            passes: The number of MC dropout passes.
            seed: The seed of the dropout masks.

        Returns:
            An array [N,...] for each output, shaped as `get_output_shapes` specifies.
        """
        tile_count, _, height, width = images.shape
        is_backing_off = time.monotonic() < self._backoff_deadline
        max_pixels = self._backoff_pixels if is_backing_off else self.batch_pixels
        batch_size = min(max(1, max_pixels // (height * width)), self.max_batch_tiles)
        if TensorName.SAMPLES in outputs:  # The samples of one tile may take gigabytes.
            batch_size = 1
        slices = (slice(start, start + batch_size) for start in range(0, tile_count, batch_size))
        batches = ((images[rows], None if valid is None else valid[rows]) for rows in slices)
        try:
            results = [
                self._run_batch(batch, batch_size, outputs, passes, seed)
                for batch in self.device.prefetch_batches(batches)
            ]
            return {
                name: concatenate_padded([result[name] for result in results]) for name in outputs
            }
        except torch.OutOfMemoryError:
            if batch_size == 1:
                raise
        # The retry is outside the handler, whose traceback holds the failed batch's tensors.
        self._backoff_pixels = batch_size // 2 * height * width
        self._backoff_deadline = time.monotonic() + _OUT_OF_MEMORY_BACKOFF_SECONDS
        return self.run(images, valid, outputs, passes, seed)

    def _run_batch(
        self, batch: ImageBatch, batch_size: int, outputs: Collection[str], passes: int, seed: int
    ) -> dict[str, np.ndarray]:
        pixels, valid = self.device.normalise_images(self.manifest, *batch)
        padded_pixels = pad_batch(pixels.to(self.device.precision), batch_size)
        padded_valid = pad_batch(valid, batch_size)
        results = self._compute_outputs(padded_pixels, padded_valid, outputs, passes, seed)
        return {name: results[name][: len(pixels)].cpu().numpy() for name in outputs}

    @abstractmethod
    def _compute_outputs(
        self, pixels: Tensor, valid: Tensor, outputs: Collection[str], passes: int, seed: int
    ) -> dict[str, Tensor]:
        """Return at least `outputs`, for normalised `pixels` [N,C,H,W] and `valid` [N,1,H,W]."""


def pad_batch(batch: Tensor, length: int) -> Tensor:
    """Return `batch` with zeros appended along its first axis, up to `length` rows."""
    if len(batch) == length:
        return batch
    return nn.functional.pad(batch, [0] * (2 * batch.ndim - 1) + [length - len(batch)])


def freeze_network[Network: nn.Module](network: Network) -> Network:
    """Return a float32 CPU copy of `network` for inference, with its batch-norms folded."""
    frozen = copy.deepcopy(network).cpu().eval().requires_grad_(False)
    fold_batch_norm(frozen)
    return frozen


def pad_to_stride(pixels: Tensor) -> Tensor:
    """Pad `pixels` [N,C,H,W] at the right and the bottom, to multiples of `INPUT_STRIDE`."""
    height, width = pixels.shape[2:]
    return nn.functional.pad(pixels, (0, -width % INPUT_STRIDE, 0, -height % INPUT_STRIDE))


def pool_valid_mask(valid: Tensor, stride: int) -> Tensor:
    """Return a float map at `stride` that is 1 where a cell has any `valid` pixel, else 0."""
    return nn.functional.max_pool2d(valid.float(), stride, ceil_mode=True)


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean [N,C] of `values` [N,C,H,W] where `mask` [N,1,H,W] is 1, or 0 if nowhere."""
    return (values * mask).sum((2, 3)) / mask.sum((2, 3)).clamp(min=1)


class EncoderRunner(Runner):
    """Embeds 8-bit RGB tiles with the pretrained backbone, before any model is trained."""

    def __init__(self, device: Device) -> None:
        super().__init__(ENCODER_MANIFEST, device)
        backbone = Backbone(self.manifest.backbone, self.manifest.bands, self.manifest.stages)
        backbone.load_pretrained()
        self._backbone = fuse_backbone(freeze_network(backbone), device)

    def _compute_outputs(
        self, pixels: Tensor, valid: Tensor, outputs: Collection[str], passes: int, seed: int
    ) -> dict[str, Tensor]:
        features = self._backbone(pad_to_stride(pixels))[-1].float()
        embedding = compute_masked_mean(features, pool_valid_mask(valid, INPUT_STRIDE))
        return {TensorName.EMBEDDING: embedding}
