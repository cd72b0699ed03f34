"""Robust k-center (Sener and Savarese, 2018): the minimum radius that covers all but a few rows.

The search starts from the greedy k-center solution and bisects the radius. At each radius a set
cover solver proposes centres: first a greedy heuristic, then HiGHS if the input is small.
"""

import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from selection_service.kernels.coverage import Coverage, FeatureMatrix
from selection_service.kernels.set_cover import (
    SolverLimitError,
    solve_exact_set_cover,
    solve_greedy_set_cover,
)
from selection_service.kernels.validation import (
    validate_features,
    validate_k,
    validate_labelled_features,
)
from skysift_core.errors import OutOfRangeError
from skysift_core.runtime.jit import KernelThreadPool

# Set covers are solved on at most this many rows. One bit per pair takes 72 MB.
_MAX_WORKING_ROWS = 24_000
# A larger input starts from a sample of this size, extended by the rows that each cover misses.
_SAMPLE_ROWS = 6_000
_MIN_FARTHEST_ROWS = 1_000
_BISECTION_STEPS = 8
_ATTEMPTS_PER_RADIUS = 2
_MAX_EVALUATIONS = 8
# HiGHS runs only up to these counts of rows, and of (row, centre) pairs within the radius.
_MAX_HIGHS_ROWS = 1_000
_MAX_HIGHS_PAIRS = 15_000


@dataclass(frozen=True)
class RobustCover:
    """The result of `solve_robust_k_center`.

    Attributes:
        rows: The selected row indices.
        distances: As in `compute_greedy_cover`, but not in descending order.
        radius: The distance within which the selected and labelled rows cover all but the outliers.
        greedy_radius: The same measure for the rows of `k_center`; never less than `radius`.
        method: A description of the last solver that ran, for the batch's notes.
    """

    rows: np.ndarray
    distances: np.ndarray
    radius: float
    greedy_radius: float
    method: str


def solve_robust_k_center(
    features: ArrayLike,
    k: int,
    labelled: ArrayLike | None = None,
    outlier_fraction: float = 1e-4,
    time_limit_seconds: float = 20.0,
) -> RobustCover:
    """Select min(k, rows) distinct rows with a small covering radius, ignoring a few outliers.

    The search does a fixed amount of work, so it is deterministic unless it reaches the time limit,
    which the result's `method` then reports.

    Args:
        features: Finite real values [rows, columns].
        k: The number of rows to select, 0 or more.
        labelled: Feature vectors [labelled_rows, columns] that are centres from the start.
        outlier_fraction: Up to floor(outlier_fraction * rows) rows may stay uncovered.
        time_limit_seconds: The time allowed after the greedy solution. A running step completes.
    """
    features = validate_features(features)
    labelled = validate_labelled_features(labelled, features.shape[1])
    k = min(validate_k(k, minimum=0), len(features))
    if not 0 <= outlier_fraction < 1:
        raise OutOfRangeError(
            f"outlier_fraction is {outlier_fraction}; give at least 0 and less than 1"
        )
    if not time_limit_seconds >= 0:
        raise OutOfRangeError(f"time_limit_seconds is {time_limit_seconds}; give 0 or more")
    if k == 0:
        return RobustCover(np.empty(0, np.int64), np.empty(0), 0.0, 0.0, "greedy k-center")
    # The epsilon keeps 0.29 of 100 rows from rounding down to 28.
    outlier_count = min(int(outlier_fraction * len(features) + 1e-9), len(features) - 1)
    with KernelThreadPool() as thread_pool:
        return _RadiusSearch(
            FeatureMatrix(features, labelled, thread_pool), k, outlier_count, time_limit_seconds
        ).run()


@dataclass(frozen=True)
class _Solution:
    rows: np.ndarray
    distances: np.ndarray
    radius: float
    farthest_rows: np.ndarray  # the rows that are farthest from any centre


class _TimeLimitError(Exception):
    """The search has passed its deadline."""


class _RadiusSearch:
    """A bisection of the radius. Each solver's proposal is evaluated on all rows, in float64."""

    def __init__(
        self, matrix: FeatureMatrix, k: int, outlier_count: int, time_limit_seconds: float
    ) -> None:
        self._matrix, self._k, self._outlier_count = matrix, k, outlier_count
        self._labelled_coverage = Coverage(matrix, 0)
        self._greedy = self._best = self._complete_solution(None)
        self._deadline = time.monotonic() + time_limit_seconds
        self._method = "greedy k-center"

    def run(self) -> RobustCover:
        try:
            if self._best.radius > 0:
                self._bisect_greedily()
                if len(self._matrix.features) <= _MAX_HIGHS_ROWS:
                    self._bisect_exactly()
        except _TimeLimitError:
            self._method += ", stopped by the time limit"
        best = self._best
        return RobustCover(
            best.rows, best.distances, best.radius, self._greedy.radius, self._method
        )

    def _bisect_greedily(self) -> None:
        """Bisect the radius with the greedy set cover solver, on a working set of rows."""
        matrix = self._matrix
        row_count = len(matrix.features)
        sample_size = row_count if row_count <= _MAX_WORKING_ROWS else _SAMPLE_ROWS
        working_rows = _extend_working_rows(
            np.arange(sample_size) * row_count // sample_size, self._greedy
        )
        # Without outliers, greedy k-center is within a factor of 2 of the optimal radius.
        low, high = 0.0 if self._outlier_count else self._best.radius / 2, self._best.radius
        evaluation_count = 0
        for _ in range(_BISECTION_STEPS):
            radius = (low + high) / 2
            for _ in range(_ATTEMPTS_PER_RADIUS if sample_size < row_count else 1):
                self._require_remaining_seconds()
                self._method = "greedy set cover"
                needs_cover = self._labelled_coverage.compute_distances(working_rows) > radius
                points, scaled_radius = matrix.points[working_rows], radius * matrix.transform.scale
                centres = solve_greedy_set_cover(
                    points,
                    needs_cover,
                    scaled_radius,
                    self._k,
                    self._outlier_count,
                    matrix.thread_pool,
                )
                if centres is None:
                    break
                self._require_remaining_seconds()
                working_rows = _extend_working_rows(
                    working_rows, self._evaluate_centres(working_rows[centres])
                )
                evaluation_count += 1
                # A full working set cannot take the missed rows, so its cover stops improving.
                if (
                    evaluation_count == _MAX_EVALUATIONS
                    or _MAX_WORKING_ROWS == len(points) < row_count
                ):
                    return
                if self._best.radius <= radius:
                    break
            high = min(high, self._best.radius)
            low = radius if radius < high else min(low, high)

    def _bisect_exactly(self) -> None:
        """Bisect the sorted pairwise distances with HiGHS, since the optimal radius is one."""
        matrix = self._matrix
        scaled = matrix.features.astype(np.float64) * matrix.transform.scale
        pairwise_distances = cdist(scaled, scaled) / matrix.transform.scale
        labelled_distances = self._labelled_coverage.compute_distances(
            np.arange(len(pairwise_distances))
        )
        radii = np.unique(np.append(pairwise_distances, labelled_distances))
        low, high = 0, int(np.searchsorted(radii, self._best.radius))
        middle = high - 1  # One solve may prove that the current radius is optimal.
        while low < high:
            covers = pairwise_distances[labelled_distances > radii[middle]] <= radii[middle]
            if np.count_nonzero(covers) > _MAX_HIGHS_PAIRS:
                return
            self._method = "HiGHS"
            try:
                centres = solve_exact_set_cover(
                    covers, self._k, self._outlier_count, self._require_remaining_seconds()
                )
            except SolverLimitError:
                self._require_remaining_seconds()
                return
            if centres is None:
                low = middle + 1
            else:
                self._evaluate_centres(centres)
                high = min(middle, int(np.searchsorted(radii, self._best.radius)))
            middle = (low + high) // 2
        self._method = "HiGHS, optimal"

    def _evaluate_centres(self, centres: np.ndarray) -> _Solution:
        """Return the solution that starts with `centres`, and keep it if it is the best so far."""
        solution = self._complete_solution(centres)
        if solution.radius < self._best.radius:
            self._best = solution
        return solution

    def _complete_solution(self, centres: np.ndarray | None) -> _Solution:
        """Extend `centres` greedily to k rows, and measure the covering radius."""
        coverage = Coverage(self._matrix, self._k)
        rows, distances = coverage.select_centres(self._k, initial_rows=centres)
        farthest_rows, farthest_distances = coverage.find_farthest_rows(
            self._outlier_count + max(self._k // 2, _MIN_FARTHEST_ROWS)
        )
        return _Solution(
            rows, distances, float(farthest_distances[self._outlier_count]), farthest_rows
        )

    def _require_remaining_seconds(self) -> float:
        """Return the seconds until the deadline, or raise `_TimeLimitError` if it has passed."""
        remaining_seconds = self._deadline - time.monotonic()
        if remaining_seconds <= 0:
            raise _TimeLimitError
        return remaining_seconds


def _extend_working_rows(working_rows: np.ndarray, solution: _Solution) -> np.ndarray:
    """Append the solution's centres and farthest rows, without duplicates, up to the size limit."""
    rows = np.concatenate([working_rows, solution.rows, solution.farthest_rows])
    return rows[np.sort(np.unique(rows, return_index=True)[1])[:_MAX_WORKING_ROWS]]
