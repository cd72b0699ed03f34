"""Chooses the device and the precision for networks, and transfers images to that device."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from skysift_core.models.manifest import Manifest
from skysift_core.networks.torch_internals import has_native_cpu_bfloat16
from skysift_core.runtime import environment

# On a CPU, a larger batch does not fit in the cache and is no faster.
_CPU_BATCH_PIXELS = 512 * 512
# An upper bound on the activations of one forward pass with ResNet-50 in half precision.
_CUDA_BYTES_PER_PIXEL = 1024
_CUDA_MAX_BATCH_PIXELS = 64 * 512 * 512

type Array = np.ndarray | Tensor
type ImageBatch = tuple[Array, Array | None]
"""Images [N,C,H,W], and their validity mask [N,H,W] or None if all pixels are valid."""


def _to_host_tensor(array: np.ndarray) -> Tensor:
    # An array that views a gRPC message is read-only, which torch does not support.
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


@lru_cache(256)
def get_constant_tensor(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Return `values` as a cached tensor, since each upload to a GPU waits for queued work."""
    with torch.inference_mode(False):
        return torch.tensor(values, device=device)


@dataclass(frozen=True)
class Device:
    """A torch device, and the floating-point type that convolutions use on it."""

    torch_device: torch.device
    precision: torch.dtype

    @classmethod
    def detect(cls) -> Self:
        """Return CUDA if available, else the CPU, in the hardware's fastest native precision."""
        torch_device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if environment.is_float32_forced():
            torch.backends.cudnn.allow_tf32 = False
            return cls(torch_device, torch.float32)
        if torch_device.type == "cuda":
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
            return cls(torch_device, torch.bfloat16 if has_bfloat16 else torch.float16)
        return cls(torch_device, torch.bfloat16 if has_native_cpu_bfloat16() else torch.float32)

    @property
    def is_cuda(self) -> bool:
        """Whether this is a CUDA device."""
        return self.torch_device.type == "cuda"

    def get_max_batch_pixels(self) -> int:
        """Return the largest pixel count of one inference batch, given the free memory."""
        if not self.is_cuda:
            return _CPU_BATCH_PIXELS
        free_bytes, _ = torch.cuda.mem_get_info(self.torch_device)
        free_bytes += torch.cuda.memory_reserved(self.torch_device)
        free_bytes -= torch.cuda.memory_allocated(self.torch_device)
        pixel_count = max(1, free_bytes // 2 // _CUDA_BYTES_PER_PIXEL)
        # Rounded down to a power of two, so that replicas and restarts use the same batch size.
        return min(1 << (pixel_count.bit_length() - 1), _CUDA_MAX_BATCH_PIXELS)

    def upload(self, array: Array) -> Tensor:
        """Return `array` as a tensor on this device."""
        tensor = array if isinstance(array, Tensor) else _to_host_tensor(array)
        return tensor.to(self.torch_device, non_blocking=self.is_cuda)

    def prefetch_batches(self, batches: Iterable[ImageBatch]) -> Iterator[ImageBatch]:
        """Yield `batches`. On CUDA, upload each one while the caller computes the previous one."""
        if not self.is_cuda:
            yield from batches
            return
        copy_stream = torch.cuda.Stream(self.torch_device)
        compute_stream = torch.cuda.current_stream(self.torch_device)

        def upload_pinned(array: Array) -> Tensor:
            assert isinstance(array, np.ndarray)
            with torch.cuda.stream(copy_stream):
                pinned = _to_host_tensor(array).pin_memory()
                tensor = pinned.to(self.torch_device, non_blocking=True)
            copy_stream.synchronize()
            # Otherwise the allocator could reuse the memory while the compute stream reads it.
            tensor.record_stream(compute_stream)
            return tensor

        def upload_batch(images: Array, valid: Array | None) -> ImageBatch:
            return upload_pinned(images), None if valid is None else upload_pinned(valid)

        with ThreadPoolExecutor(1, "upload") as executor:
            uploads = (executor.submit(upload_batch, *batch) for batch in batches)
            # `pairwise` reads one item ahead, which submits the next upload.
            for upload, _ in pairwise(chain(uploads, [None])):
                assert upload
                yield upload.result()

    def normalise_images(
        self, manifest: Manifest, images: Array, valid: Array | None
    ) -> tuple[Tensor, Tensor]:
        """Return the network input [N,C,H,W] in float32, and its validity mask [N,1,H,W].

        Training and serving both use this. A pixel that is not finite or not `valid` [N,H,W]
        becomes the band's mean, so its stored value has no effect.
        """
        raw = self.upload(images)
        pixels = raw.float()
        if raw.is_floating_point():
            valid_mask = pixels.isfinite().all(1, keepdim=True)
        else:
            valid_mask = torch.ones_like(pixels[:, :1], dtype=torch.bool)
        if valid is not None:
            valid_mask &= self.upload(valid)[:, None]
        statistics = tuple(manifest.mean), tuple(manifest.std)
        mean, std = get_constant_tensor(statistics, self.torch_device).float()[..., None, None]
        pixels = ((pixels - mean) / std).masked_fill_(~valid_mask, 0)
        return pixels.contiguous(memory_format=torch.channels_last), valid_mask
