import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from skysift_core.geometry.box_ops import compute_box_area, compute_box_iou, intersect_boxes
from skysift_core.geometry.stitching import is_assigned_to_tile, merge_duplicate_boxes
from skysift_core.imagery.grid import TileGrid


@given(st.integers(0, 10**6), st.floats(8, 150))
def test_object_on_tile_boundary_is_merged_into_one_box(seed, size):
    rng, grid = np.random.default_rng(seed), TileGrid(256, 256, 128)
    centre = 128 + rng.uniform(-0.6, 0.6, 2) * size * (seed % 3 > 0)
    ground_truth = np.concatenate([centre - size / 2, centre + size / 2]).clip(0, 256)
    detections = []
    for tile in map(grid.get_window, range(4)):
        window = np.array(tile.add_margin(16, 256, 256).bounds)
        box = intersect_boxes(ground_truth + rng.uniform(-0.01, 0.01, 4) * size, window)
        if compute_box_area(box) and is_assigned_to_tile(box[None], tile)[0]:
            detections.append((box, rng.random(), window))
    boxes, _ = merge_duplicate_boxes(*map(np.array, zip(*detections, strict=True)))
    assert len(boxes) == 1 and compute_box_iou(boxes[0], ground_truth) > 0.8


def test_adjacent_objects_across_tile_boundary_are_not_merged():
    boxes = np.array([[116, 10, 128, 22], [128, 10, 140, 22]] * 2, float)
    windows = np.array([[0, 0, 144, 144]] * 2 + [[112, 0, 256, 144]] * 2)
    merged, scores = merge_duplicate_boxes(boxes, np.array([0.9, 0.5, 0.6, 0.8]), windows)
    assert merged.tolist() == boxes[:2].tolist() and scores.tolist() == [0.9, 0.8]
