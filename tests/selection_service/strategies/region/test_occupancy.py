"""The spatial index of existing picks."""

import numpy as np

from selection_service.strategies.region.occupancy import OccupancyIndex
from skysift_core.enums import PickKind
from skysift_core.imagery.grid import Window


def test_box_does_not_cover_smaller_objects_inside_it():
    occupancy = OccupancyIndex(cell_size=64)
    occupancy.add_pick(1, Window(0, 0, 300, 300), PickKind.BOX)
    boxes = np.array([(100, 100, 112, 112), (20, 20, 300, 300)], float)
    assert occupancy.compute_covered_mask(1, boxes).tolist() == [False, True]
