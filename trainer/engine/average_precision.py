"""Average precision at a box IoU of 0.5, as COCO defines it but with no cap on detections."""

import numpy as np
import shapely

from skysift_core.geometry.box_ops import compute_box_iou

_MIN_IOU = 0.5
_RECALL_LEVELS = np.linspace(0, 1, 101)


class AveragePrecision:
    """Accumulates the detections and the ground truth of one class, scene by scene."""

    def __init__(self) -> None:
        self.object_count = 0
        self._scores = [np.empty(0)]
        self._true_positive_masks = [np.empty(0, bool)]

    def add_scene(self, boxes: np.ndarray, scores: np.ndarray, object_boxes: np.ndarray) -> None:
        """Add one scene's `boxes` [n, 4] and `scores` [n], and its true `object_boxes` [m, 4].

        In order of descending score, each detection matches the unmatched object of highest IoU.
        """
        object_tree = shapely.STRtree(shapely.box(*object_boxes.T))
        detection_indices, object_indices = object_tree.query(shapely.box(*boxes.T))
        iou = compute_box_iou(boxes[detection_indices], object_boxes[object_indices])
        order = np.lexsort((-object_indices, -iou, detection_indices, -scores[detection_indices]))
        is_true_positive = np.zeros(len(boxes), bool)
        is_matched = np.zeros(len(object_boxes), bool)
        for pair in order[iou[order] >= _MIN_IOU]:
            detection_index, object_index = detection_indices[pair], object_indices[pair]
            if not is_true_positive[detection_index] and not is_matched[object_index]:
                is_true_positive[detection_index] = is_matched[object_index] = True
        self.object_count += len(object_boxes)
        self._scores.append(scores)
        self._true_positive_masks.append(is_true_positive)

    def compute_ap(self) -> float:
        """Return the AP of the scenes added so far. They must contain at least one object."""
        return float(self.compute_precision_curve().mean())

    def compute_precision_curve(self) -> np.ndarray:
        """Return [101]: the highest precision at or above each recall 0, 0.01, ..., 1."""
        order = np.argsort(-np.concatenate(self._scores), kind="stable")
        true_positive_counts = np.concatenate(self._true_positive_masks)[order].cumsum()
        recall = true_positive_counts / self.object_count
        # The appended 0 is the precision at the recalls that are never reached.
        precision = np.append(true_positive_counts / np.arange(1, len(order) + 1), 0)
        interpolated = np.maximum.accumulate(precision[::-1])[::-1]
        return np.asarray(interpolated[np.searchsorted(recall, _RECALL_LEVELS)])
