import numpy as np
import pytest
import shapely

from skysift_core.imagery.grid import TileGrid
from trainer.segmentation.evaluation import ClassEvaluator, ThresholdMetrics, summarise_metrics


def evaluate_map(probability, object_boxes):
    """Return AP50, precision and recall of a half-resolution map of a scene of 2 x 1 tiles."""
    shapes = [shapely.box(*box) for box in object_boxes]
    evaluator = ClassEvaluator("plane", shapes, TileGrid(128, 64, 64), scale_factor=0.5)
    for tile_index, tile_probability in enumerate(np.hsplit(probability, 2)):
        evaluator.add_tile(tile_index, tile_probability)
    metrics_by_threshold = {0.5: ThresholdMetrics()}
    evaluator.update_metrics(metrics_by_threshold)
    summary = summarise_metrics(metrics_by_threshold, 0.5)
    [point] = summary["half_area_curve"]
    return summary["ap50"], point["precision"], point["recall"]


def test_half_area_curve_and_ap50_match_worked_example():
    object_boxes = [(0, 0, 20, 20), (54, 0, 74, 20), (0, 40, 20, 60), (100, 40, 120, 60)]
    probability = np.zeros((32, 64))
    probability[0:10, 0:10] = 0.9  # 100% of the first object.
    probability[0:5, 27:37] = 0.7  # 50% of the second, across the tile seam.
    probability[20:24, 0:10] = 0.8  # 40% of the third.
    ap50, precision, recall = evaluate_map(probability, object_boxes)
    assert (precision, recall) == (2 / 3, 2 / 4)
    assert ap50 == pytest.approx((26 * 1 + 25 * 2 / 3) / 101)
    assert evaluate_map(np.ones((32, 64)), object_boxes) == (0, 1, 1)
