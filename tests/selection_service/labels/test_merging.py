"""Merging of the annotations that different picks have of the same object."""

import shapely
from hypothesis import given
from hypothesis import strategies as st

from selection_service.labels.merging import AnnotationGroup, build_whole_objects
from selection_service.ledger.annotations import Annotation, compute_bounds
from skysift_core.imagery.grid import TileGrid

CELL_SIZE = 37  # Coprime with the tile size, so that tile edges cut the boxes at varied offsets.
CELL_INDICES = st.integers(0, 12)
BOX_SIZES = st.integers(8, 30)


@given(st.lists(st.tuples(CELL_INDICES, CELL_INDICES, BOX_SIZES, BOX_SIZES), min_size=1))
def test_merging_restores_boxes_that_were_cut_at_tile_edges(layout):
    sizes_by_corner = {
        (CELL_SIZE * col, CELL_SIZE * row): (width, height) for col, row, width, height in layout
    }
    shapes = [
        shapely.box(left, top, left + width, top + height)
        for (left, top), (width, height) in sizes_by_corner.items()
    ]
    grid = TileGrid(512, 512, 64)
    groups = [
        AnnotationGroup([Annotation("plane", part.wkb)], window, chip=None)
        for window in map(grid.get_window, range(len(grid)))
        for part in shapely.intersection(shapes, shapely.box(*window.bounds))
        if part.area
    ]
    actual = sorted(map(tuple, compute_bounds(build_whole_objects(groups)).tolist()))
    assert actual == sorted(shape.bounds for shape in shapes)
