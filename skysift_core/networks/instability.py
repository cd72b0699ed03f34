"""Measures how much the objects of a probability map change as the threshold rises.

A confidently predicted object keeps its area. One that shrinks, splits or disappears is often a
merged pair, a fragment or a false positive, which pixel variance does not distinguish from an edge.
"""

import numpy as np
from scipy import ndimage

LOW_THRESHOLD = 0.2
HIGH_THRESHOLD = 0.95


def compute_instability(probabilities: np.ndarray) -> float:
    """Return the instability of one tile's `probabilities` [classes,H,W], summed over classes."""
    return sum(
        _compute_class_instability(plane) for plane in probabilities if plane.max() >= LOW_THRESHOLD
    )


def _compute_class_instability(probability: np.ndarray) -> float:
    object_mask = probability >= LOW_THRESHOLD
    core_mask = probability >= HIGH_THRESHOLD
    object_ids = ndimage.label(object_mask)[0] - 1
    core_ids = ndimage.label(core_mask)[0][core_mask]
    areas = np.bincount(object_ids[object_mask])
    largest_core_areas = np.zeros_like(areas)
    np.maximum.at(largest_core_areas, object_ids[core_mask], np.bincount(core_ids)[core_ids])
    # Weighted by width, so that neither many small objects nor one large one dominates the sum.
    return float((np.square(1 - largest_core_areas / areas) * np.sqrt(areas)).sum())
