"""Areas and overlaps of boxes and shapes.

Boxes are arrays [..., 4] of left, top, right and bottom. Two box arguments are broadcast.
"""

import numpy as np
import shapely

SAME_OBJECT_IOU = 0.5
"""Two boxes or shapes with an IoU above this value are treated as one object."""

# The lower bound of a denominator, so that an empty box gives 0 and not NaN.
_MIN_AREA = 1e-12


def compute_box_area(boxes: np.ndarray) -> np.ndarray:
    """Return the areas [...], with 0 for a box of negative width or height."""
    return np.asarray((boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(-1))


def compute_box_centres(boxes: np.ndarray) -> np.ndarray:
    """Return the centres [..., 2] as x and y."""
    return np.asarray((boxes[..., :2] + boxes[..., 2:]) / 2)


def intersect_boxes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersections [..., 4]. That of two disjoint boxes has an area of 0."""
    top_left = np.maximum(first[..., :2], second[..., :2])
    bottom_right = np.minimum(first[..., 2:], second[..., 2:])
    return np.concatenate([top_left, bottom_right], axis=-1)


def compute_box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the element-wise intersection over union [...]."""
    intersection_area = compute_box_area(intersect_boxes(first, second))
    union_area = compute_box_area(first) + compute_box_area(second) - intersection_area
    return np.asarray(intersection_area / np.maximum(union_area, _MIN_AREA))


def compute_overlap_fraction(boxes: np.ndarray, covering_boxes: np.ndarray) -> np.ndarray:
    """Return the fraction [...] of the area of `boxes` that lies inside `covering_boxes`."""
    intersection_area = compute_box_area(intersect_boxes(boxes, covering_boxes))
    return np.asarray(intersection_area / np.maximum(compute_box_area(boxes), _MIN_AREA))


def find_overlapping_pairs(first: np.ndarray, second: np.ndarray, min_iou: float) -> np.ndarray:
    """Return indices [2, n] into two arrays of shapes, for each pair with IoU above `min_iou`."""
    pairs = shapely.STRtree(second).query(first)
    first_shapes, second_shapes = first[pairs[0]], second[pairs[1]]
    intersection_area = shapely.area(shapely.intersection(first_shapes, second_shapes))
    union_area = shapely.area(first_shapes) + shapely.area(second_shapes) - intersection_area
    return np.asarray(pairs[:, intersection_area > min_iou * union_area])
