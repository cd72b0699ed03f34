"""A spatial index of existing picks, and trimming a new region so that it avoids them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from skysift_core.enums import PickKind
from skysift_core.geometry.box_ops import (
    compute_box_area,
    compute_box_iou,
    compute_overlap_fraction,
    intersect_boxes,
)
from skysift_core.imagery.grid import Window
from skysift_core.snapshot import MIN_PICK_OVERLAP

type _CellKey = tuple[int, int, int]
"""A scene id, and the column and row of a grid cell."""
type _BoundsByCell = defaultdict[_CellKey, list[Sequence[int]]]


class OccupancyIndex:
    """The picks of each scene, indexed by a grid with cells of `cell_size` pixels.

    A tile or a region occupies its area. A box occupies no area, and covers only its one object.
    """

    def __init__(self, cell_size: int) -> None:
        self.cell_size = cell_size
        self._areas: _BoundsByCell = defaultdict(list)
        self._boxes: _BoundsByCell = defaultdict(list)

    def add_pick(self, scene_id: int, area: Window, kind: PickKind) -> None:
        """Add a pick to each cell that its `area` intersects."""
        cells = self._boxes if kind == PickKind.BOX else self._areas
        for key in self._iterate_cell_keys(scene_id, np.array([area.bounds])):
            cells[key].append(area.bounds)

    def find_nearby_areas(self, scene_id: int, boxes: np.ndarray) -> np.ndarray:
        """Return a superset [m, 4] of the occupied areas that intersect any of `boxes` [n, 4]."""
        return self._find_nearby_bounds(self._areas, scene_id, boxes)

    def compute_covered_mask(self, scene_id: int, boxes: np.ndarray) -> np.ndarray:
        """Return a boolean mask [n] of the `boxes` [n, 4] whose object a pick already covers."""
        covered_mask = np.zeros(len(boxes), bool)
        for cells, compute_overlap in (
            (self._areas, compute_overlap_fraction),
            (self._boxes, compute_box_iou),
        ):
            if cells and len(bounds := self._find_nearby_bounds(cells, scene_id, boxes)):
                overlaps = compute_overlap(boxes[:, None], bounds)
                covered_mask |= (overlaps >= MIN_PICK_OVERLAP).any(axis=1)
        return covered_mask

    def _find_nearby_bounds(
        self, cells: _BoundsByCell, scene_id: int, boxes: np.ndarray
    ) -> np.ndarray:
        keys = self._iterate_cell_keys(scene_id, boxes)
        nearby_bounds = [bounds for key in keys for bounds in cells.get(key, ())]
        return np.array(nearby_bounds, float).reshape(-1, 4)

    def _iterate_cell_keys(self, scene_id: int, boxes: np.ndarray) -> Iterator[_CellKey]:
        """Yield the key of each cell that intersects the envelope of `boxes`."""
        if len(boxes):
            left, top = map(int, boxes[:, :2].min(axis=0) // self.cell_size)
            right, bottom = map(int, boxes[:, 2:].max(axis=0) // self.cell_size)
            yield from product([scene_id], range(left, right + 1), range(top, bottom + 1))


def trim_region(region: np.ndarray, query: np.ndarray, occupied: np.ndarray) -> np.ndarray:
    """Shrink `region` [4] until it overlaps none of `occupied` [m, 4]. The result can be empty.

    Each step moves the one edge that keeps the most of the box `query` [4], then the most area.
    """
    while (overlap_areas := compute_box_area(intersect_boxes(occupied, region))).any():
        left, top, right, bottom = occupied[overlap_areas.argmax()]
        # The parts of the region to the left of the obstacle, above, to the right and below.
        parts = np.tile(region, (4, 1))
        parts[range(4), (2, 3, 0, 1)] = left, top, right, bottom
        order = np.lexsort((compute_box_area(parts), compute_overlap_fraction(query, parts)))
        region = parts[order[-1]]
    return region
