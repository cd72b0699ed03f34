"""Greedy k-center selection (farthest-first traversal)."""

import numpy as np
from numpy.typing import ArrayLike

from selection_service.kernels.coverage import Coverage, FeatureMatrix
from selection_service.kernels.validation import (
    validate_features,
    validate_k,
    validate_labelled_features,
)
from skysift_core.runtime.jit import KernelThreadPool


def k_center(features: ArrayLike, k: int, labelled: ArrayLike | None = None) -> np.ndarray:
    """Select `k` rows by repeatedly taking the row that is farthest from all centres so far.

    The result equals that of the naive greedy loop with Euclidean distances in float64. The lowest
    row index wins a tie, and without labelled rows the first selected row is row 0.

    Args:
        features: Finite real values [rows, columns].
        k: The number of rows to select, 0 or more.
        labelled: Feature vectors [labelled_rows, columns] that are centres from the start.

    Returns:
        Distinct int64 row indices [min(k, rows)], in selection order.

    Raises:
        InvalidTensorError: An array has the wrong shape, or a value that is not finite or exceeds
            1e150 in magnitude.
        OutOfRangeError: `k` is not an integer of at least 0.
    """
    return compute_greedy_cover(features, k, labelled)[0]


def compute_greedy_cover(
    features: ArrayLike, k: int, labelled: ArrayLike | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of `k_center`, and each one's distance to the nearest previous centre.

    Without labelled rows, the first row's value is its distance to the farthest row.
    """
    features = validate_features(features)
    labelled = validate_labelled_features(labelled, features.shape[1])
    k = min(validate_k(k, minimum=0), len(features))
    if k == 0:
        return np.empty(0, np.int64), np.empty(0)
    with KernelThreadPool() as thread_pool:
        return Coverage(FeatureMatrix(features, labelled, thread_pool), k).select_centres(k)
