"""The training loop, with mixed precision, the learning-rate schedule and colour jitter."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from skysift_core.networks.device import Device
from trainer.engine.budget import TrainingBudget

_WARMUP_FRACTION = 0.1
_INITIAL_LR_FACTOR = 0.1
_RESUME_WARMUP_STEPS = 10
_COLOR_JITTER_STD = 0.3


class MixedPrecision:
    """Autocasting to the device's precision, with loss scaling where that is float16."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._scaler = torch.GradScaler(enabled=device.precision == torch.float16)

    def autocast(self) -> AbstractContextManager[object]:
        """Return the context for a forward pass. It has no effect in float32."""
        enabled = self._device.precision != torch.float32
        dtype = self._device.precision if enabled else None
        return torch.autocast(self._device.torch_device.type, dtype=dtype, enabled=enabled)

    def step_optimizer(
        self, loss: Tensor, optimizer: torch.optim.Optimizer, max_gradient_norm: float | None = None
    ) -> None:
        """Backpropagate `loss`, clip the gradient to `max_gradient_norm` if set, and update."""
        optimizer.zero_grad()
        self._scaler.scale(loss).backward()
        if max_gradient_norm:
            self._scaler.unscale_(optimizer)
            parameters = [
                parameter for group in optimizer.param_groups for parameter in group["params"]
            ]
            torch.nn.utils.clip_grad_norm_(parameters, max_gradient_norm)
        self._scaler.step(optimizer)
        self._scaler.update()


def compute_lr_factor(used_fraction: float) -> float:
    """Return the multiplier of the peak learning rate: linear warm-up times cosine decay.

    It depends on the used fraction of the budget, so a run of any length ends fully annealed.
    """
    warmup_factor = min(1, _INITIAL_LR_FACTOR + used_fraction / _WARMUP_FRACTION)
    return warmup_factor * (1 + math.cos(math.pi * used_fraction)) / 2


def run_training_loop[Batch](
    load_batch: Callable[[], Batch],
    run_step: Callable[[Batch], object],
    optimizer: torch.optim.Optimizer,
    budget: TrainingBudget,
    schedule: Callable[[float], float] = compute_lr_factor,
) -> None:
    """Train until `budget` is exhausted.

    Args:
        load_batch: Returns the next batch. It runs one batch ahead, on a background thread.
        run_step: Runs one step of `optimizer` on a batch.
        optimizer: Its initial learning rates are the peaks of the schedule.
        budget: The step and time limits.
        schedule: Maps the used fraction of `budget` to a multiplier of the peak learning rates.
    """
    peak_learning_rates = [group["lr"] for group in optimizer.param_groups]
    first_step = budget.step_count
    with ThreadPoolExecutor(max_workers=1) as loader:
        prefetched = loader.submit(load_batch)
        while (used_fraction := budget.used_fraction) < 1:
            batch = prefetched.result()
            prefetched = loader.submit(load_batch)
            lr_factor = schedule(used_fraction)
            if first_step:  # A checkpoint has no optimizer state, so a resumed run warms up again.
                lr_factor *= min(1, (1 + budget.step_count - first_step) / _RESUME_WARMUP_STEPS)
            for group, peak in zip(optimizer.param_groups, peak_learning_rates, strict=True):
                group["lr"] = peak * lr_factor
            run_step(batch)
            budget.record_step()


def jitter_color(pixels: Tensor) -> Tensor:
    """Randomise the contrast, brightness and tint of normalised `pixels` [N, bands, H, W].

    This simulates differences in illumination, haze and sensors.
    """
    image_count, band_count = pixels.shape[:2]
    device = pixels.device
    log_gain, offset = _COLOR_JITTER_STD * torch.randn(2, image_count, 1, 1, 1, device=device)
    tint = _COLOR_JITTER_STD / 3 * torch.randn(image_count, band_count, 1, 1, device=device)
    return torch.addcmul(offset + tint, pixels, log_gain.exp())
