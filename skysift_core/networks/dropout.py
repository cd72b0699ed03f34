"""Seeded masks for Monte Carlo (MC) dropout."""

import torch
from torch import Tensor


def sample_masks(shape: tuple[int, ...], dropout: float, seed: int) -> Tensor:
    """Return masks of `shape`: 0 with probability `dropout`, and otherwise 1 / (1 - `dropout`).

    They are sampled on the CPU, so a seed gives the same masks on every device.
    """
    generator = torch.Generator().manual_seed(seed)
    return (torch.rand(shape, generator=generator) >= dropout) / (1 - dropout)
