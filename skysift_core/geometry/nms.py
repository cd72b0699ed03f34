"""Greedy non-maximum suppression, with torchvision's arithmetic and a vectorised inner loop."""

import numpy as np

from skysift_core.runtime.jit import compile_kernel


def compute_nms_indices(boxes: np.ndarray, max_iou: float) -> np.ndarray:
    """Return the indices of the `boxes` [n, 4] that are kept, in ascending order.

    `boxes` must be sorted by descending score. A box is suppressed if its IoU with a previously
    kept box exceeds `max_iou`.
    """
    kept_indices = np.empty(len(boxes), np.int64)
    kept_columns = np.empty((5, len(boxes)), np.float32)
    contiguous_boxes = np.array(boxes, np.float32, order="C")
    kept_count = _suppress_boxes(contiguous_boxes, max_iou, kept_indices, *kept_columns)
    return kept_indices[:kept_count]


@compile_kernel
def _suppress_boxes(
    boxes: np.ndarray,
    max_iou: float,
    kept_indices: np.ndarray,
    lefts: np.ndarray,
    tops: np.ndarray,
    rights: np.ndarray,
    bottoms: np.ndarray,
    areas: np.ndarray,
) -> int:
    """Write the kept boxes to the output arrays, one array per column, and return their count."""
    kept_count = 0
    zero = np.float32(0)
    for index in range(len(boxes)):
        left, top = boxes[index, 0], boxes[index, 1]
        right, bottom = boxes[index, 2], boxes[index, 3]
        area = (right - left) * (bottom - top)
        is_suppressed = False
        # The loop has no early exit, so that the compiler can vectorise it.
        for kept in range(kept_count):
            width = max(zero, min(right, rights[kept]) - max(left, lefts[kept]))
            height = max(zero, min(bottom, bottoms[kept]) - max(top, tops[kept]))
            intersection = width * height
            is_suppressed |= intersection / (areas[kept] + area - intersection) > max_iou
        if not is_suppressed:
            lefts[kept_count], tops[kept_count] = left, top
            rights[kept_count], bottoms[kept_count] = right, bottom
            areas[kept_count] = area
            kept_indices[kept_count] = index
            kept_count += 1
    return kept_count
