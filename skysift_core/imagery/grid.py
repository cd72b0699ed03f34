"""Pixel windows and tile grids. A tile is an index into a grid, so it needs no stored record."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    """A rectangle in a scene's native pixels."""

    col: int
    row: int
    width: int
    height: int

    @classmethod
    def from_bounds(cls, bounds: Iterable[float]) -> Window:
        """Build a window from left, top, right and bottom, each truncated to an integer."""
        left, top, right, bottom = map(int, bounds)
        return cls(left, top, right - left, bottom - top)

    @property
    def bounds(self) -> tuple[int, int, int, int]:
        """Left, top, right and bottom. Right and bottom are exclusive."""
        return self.col, self.row, self.col + self.width, self.row + self.height

    def add_margin(self, margin: int, scene_width: int, scene_height: int) -> Window:
        """Return the window extended by `margin` pixels on each side and clipped to the scene."""
        left, top, right, bottom = self.bounds
        left, top = max(0, left - margin), max(0, top - margin)
        right, bottom = min(scene_width, right + margin), min(scene_height, bottom + margin)
        return Window(left, top, right - left, bottom - top)


def compute_native_tile_size(tile_size: int, scale: float) -> int:
    """Return the size in pixels of a tile before it is resampled by `scale` to `tile_size`."""
    return round(tile_size / scale)


@dataclass(frozen=True)
class TileGrid:
    """Square tiles in row-major order. Tiles at the right and bottom edges can be smaller."""

    width: int
    height: int
    tile_size: int

    @property
    def column_count(self) -> int:
        """The number of tiles in one row."""
        return -(-self.width // self.tile_size)

    def __len__(self) -> int:
        return self.column_count * -(-self.height // self.tile_size)

    def get_window(self, tile_index: int) -> Window:
        """Return the window of a tile, clipped to the scene."""
        row, column = divmod(int(tile_index), self.column_count)
        left, top = column * self.tile_size, row * self.tile_size
        width = min(self.tile_size, self.width - left)
        height = min(self.tile_size, self.height - top)
        return Window(left, top, width, height)

    def get_bounds(self, tile_indices: np.ndarray) -> np.ndarray:
        """Return the left, top, right and bottom [n, 4] of the tiles, clipped to the scene."""
        rows, columns = np.divmod(tile_indices, self.column_count)
        top_left = np.column_stack([columns, rows]) * self.tile_size
        bottom_right = np.minimum(top_left + self.tile_size, (self.width, self.height))
        return np.hstack([top_left, bottom_right])

    def find_tile_at(self, x: float, y: float) -> int:
        """Return the index of the tile that contains the point (`x`, `y`) of the scene."""
        return int(y // self.tile_size) * self.column_count + int(x // self.tile_size)

    def find_overlapping_tiles(self, window: Window) -> list[int]:
        """Return the indices of the tiles that overlap `window`, which must be inside the scene."""
        left, top, right, bottom = window.bounds
        return [
            row * self.column_count + column
            for row in range(top // self.tile_size, -(-bottom // self.tile_size))
            for column in range(left // self.tile_size, -(-right // self.tile_size))
        ]
