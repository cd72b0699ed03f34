import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from skysift_core.imagery.grid import TileGrid


@given(st.integers(1, 300), st.integers(1, 300), st.integers(16, 128))
def test_tiles_partition_the_scene(width, height, tile_size):
    grid = TileGrid(width, height, tile_size)
    coverage_counts = np.zeros((height, width), int)
    for tile_index in range(len(grid)):
        window = grid.get_window(tile_index)
        left, top, right, bottom = window.bounds
        coverage_counts[top:bottom, left:right] += 1
        assert grid.find_overlapping_tiles(window) == [tile_index]
        assert grid.find_tile_at(right - 1, bottom - 1) == tile_index
    assert (coverage_counts == 1).all()
