"""Array utilities for training pixels: temporary storage, band statistics and augmentation."""

import math
import tempfile
from collections.abc import Callable, Sequence

import numpy as np

DIHEDRAL_COUNT = 8
"""The symmetries of a square. Indices 0 to 3 rotate by 90 degrees each, and 4 to 7 also flip."""

_MAX_STATISTICS_TILES = 256
_STATISTICS_PIXEL_STRIDE = 7


def allocate_memmap(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Return zeros backed by a sparse temporary file, which use no memory or disk until written."""
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def estimate_band_statistics[T](
    tiles: Sequence[T], get_valid_pixels: Callable[[T], np.ndarray]
) -> tuple[list[float], list[float]]:
    """Return each band's mean and standard deviation over a sample of the pixels of `tiles`.

    `get_valid_pixels` returns a tile's pixels as [bands, n]. A constant band has a deviation of 1.
    """
    sample = tiles[:: math.ceil(len(tiles) / _MAX_STATISTICS_TILES)]
    values = np.hstack([get_valid_pixels(tile)[:, ::_STATISTICS_PIXEL_STRIDE] for tile in sample])
    mean, std = values.mean(1, dtype=float), values.std(1, dtype=float)
    return mean.tolist(), np.where(std > 0, std, 1).tolist()


def apply_dihedral(planes: np.ndarray, dihedral_index: int) -> np.ndarray:
    """Return a view of square `planes` [..., H, W] under one of the 8 rotations and flips."""
    planes = np.rot90(planes, dihedral_index, axes=(-2, -1))
    return planes[..., ::-1] if dihedral_index >= 4 else planes


def apply_dihedral_to_boxes(boxes: np.ndarray, size: int, dihedral_index: int) -> np.ndarray:
    """Transform `boxes` [n, 4] as `apply_dihedral` transforms their image of `size` pixels."""
    for _ in range(dihedral_index % 4):
        boxes = boxes[:, [1, 2, 3, 0]] * (1, -1, 1, -1) + (0, size, 0, size)
    if dihedral_index >= 4:
        boxes = boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (size, 0, size, 0)
    return boxes
