"""Sampling of augmented crops from a tile store."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.engine.transforms import DIHEDRAL_COUNT, apply_dihedral
from trainer.segmentation.batch import SegmentationBatch
from trainer.segmentation.tile_store import TileStore

_OBJECT_CROP_FRACTION = 0.5


class Crop(NamedTuple):
    """A square part of a stored tile, in the tile's pixels."""

    tile_index: int
    left: int
    top: int
    size: int
    dihedral_index: int = 0


def sample_crops(store: TileStore, count: int, size: int, rng: np.random.Generator) -> list[Crop]:
    """Return `count` random crops. Objects are rare, so a fixed fraction of them contains one."""
    crops = []
    for crop_index in range(count):
        if crop_index < count * _OBJECT_CROP_FRACTION:
            tile_index, x, y = store.object_centres[rng.integers(len(store.object_centres))]
            corner = np.array([x, y]) - rng.uniform(0, size, 2)
        else:
            tile_index = store.usable_indices[rng.integers(len(store.usable_indices))]
            corner = rng.uniform(-size / 4, store.tile_size - size * 3 / 4, 2)
        left, top = corner.clip(0, store.tile_size - size).astype(int)
        crops.append(Crop(tile_index, left, top, size, int(rng.integers(DIHEDRAL_COUNT))))
    return crops


def collate_crops(store: TileStore, crops: Sequence[Crop]) -> SegmentationBatch:
    """Return the pixels and targets of `crops`, which must have the same size, as one batch."""

    def stack_crops(planes: np.ndarray) -> np.ndarray:
        return np.stack(
            [
                apply_dihedral(planes[index, ..., top : top + size, left : left + size], dihedral)
                for index, left, top, size, dihedral in crops
            ]
        )

    return SegmentationBatch(
        pixels=stack_crops(store.pixels),
        valid=~stack_crops(store.nodata),
        targets=stack_crops(store.targets),
        reviewed=store.reviewed[[crop.tile_index for crop in crops]],
    )
