"""Restricts the pool to an area of interest (AOI)."""

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from skysift_core.imagery.grid import TileGrid

# Tiles are shrunk by this much, so that an AOI along a tile edge does not select the next tile.
_TOLERANCE_PIXELS = 0.1


def compute_aoi_tile_mask(aoi: BaseGeometry, grid: TileGrid) -> np.ndarray:
    """Return a boolean mask [tile_count] of the tiles of `grid` that overlap `aoi`, in pixels."""
    inner = grid.get_bounds(np.arange(len(grid))) + np.multiply((1, 1, -1, -1), _TOLERANCE_PIXELS)
    return np.asarray(shapely.intersects(aoi, shapely.box(*inner.T)))
