"""Lazy evaluation of each row's distance to its nearest centre.

Each row stores its squared distance to the nearest of the centres that it has scanned, which are
a prefix of all centres. That is an upper bound on the true value, and is exact once the row has
scanned them all. A search for the farthest rows stops refining a row as soon as its bound is below
a threshold. Most rows never exceed the threshold, and so scan only a small fraction of the centres.
"""

from typing import NamedTuple

import numpy as np

from selection_service.kernels.pca_transform import PcaTransform
from selection_service.kernels.simd_distance import (
    LANE_COUNT,
    allocate_aligned_zeros,
    allocate_panels,
    compute_rounding_factor,
    compute_rounding_slack,
    compute_squared_distance,
    fill_panels,
    filter_by_distance,
    find_lowest_lane,
)
from skysift_core.runtime.jit import (
    KernelThreadPool,
    compile_kernel,
    compile_subroutine,
    get_read_only_view,
)

# Rows scan the centres in groups, so that each panel is read from memory once per group.
_GROUP_SIZE = 64
# Each round refines about this fraction of the rows: those with the largest bounds.
_CANDIDATE_FRACTION = 1 / 16
_MIN_CANDIDATES = 256
# The bound of a row that is a centre. It sorts below duplicates of centres, whose bound is 0.
_SELECTED = -1.0


class FeatureMatrix:
    """Feature rows and their float32 projection, shared by any number of `Coverage` objects.

    Attributes:
        features: The validated rows [rows, columns], read-only.
        labelled: The initial centres [labelled_rows, columns].
        transform: A projection whose scale fits both arrays.
        points: The projected rows [rows, dimensions].
        squared_norms: The squared norm of each point [rows].
    """

    def __init__(
        self, features: np.ndarray, labelled: np.ndarray, thread_pool: KernelThreadPool
    ) -> None:
        self.features, self.labelled, self.thread_pool = (
            get_read_only_view(features),
            labelled,
            thread_pool,
        )
        self.transform = PcaTransform(features, labelled)
        self.points = self.transform.project_rows(features, np.float32)
        self.squared_norms = np.einsum("ij,ij->i", self.points, self.points)


class _CoverageState(NamedTuple):
    """The arrays that the compiled functions read and update.

    Distances are multiplied by `scale`, but computed between unrotated rows to preserve exact ties.
    """

    features: np.ndarray
    scale: float
    points: np.ndarray
    squared_norms: np.ndarray
    squared_bounds: np.ndarray  # [rows], to the nearest scanned centre, or _SELECTED
    scanned_counts: np.ndarray  # [rows], the number of centres that each row has scanned
    centres: np.ndarray  # [capacity, columns], features times `scale`, in float64
    panels: np.ndarray  # [panels, dimensions, LANE_COUNT], the projected centres
    weights: np.ndarray  # [panels, LANE_COUNT], 0 for a centre and NaN for an empty lane


class Coverage:
    """The labelled centres of `matrix`, with capacity for `k` more from among its rows."""

    def __init__(self, matrix: FeatureMatrix, k: int) -> None:
        self._thread_pool = matrix.thread_pool
        self._centre_count = len(matrix.labelled)
        centres = np.empty((self._centre_count + k, matrix.features.shape[1]))
        centres[: self._centre_count] = matrix.labelled
        centres[: self._centre_count] *= matrix.transform.scale
        panels, weights = allocate_panels(len(centres), matrix.transform.dimension_count)
        fill_panels(panels, weights, matrix.transform.project_rows(matrix.labelled, np.float32))
        self._state = _CoverageState(
            features=matrix.features,
            scale=matrix.transform.scale,
            points=matrix.points,
            squared_norms=matrix.squared_norms,
            squared_bounds=np.full(len(matrix.features), np.inf),
            scanned_counts=np.zeros(len(matrix.features), np.int64),
            centres=centres,
            panels=panels,
            weights=weights,
        )

    def select_centres(
        self, k: int, initial_rows: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add `k` centres: `initial_rows`, then repeatedly the farthest row, the lowest on ties.

        Return the row indices [k] and each one's distance to the nearest previous centre [k]. If
        there is no previous centre, the value is the distance to the farthest row.
        """
        rows, squared_distances = np.empty(k, np.int64), np.empty(k)
        initial_list = [] if initial_rows is None else initial_rows.tolist()
        if not initial_list and not self._centre_count:
            initial_list = [0]
        for position, row in enumerate(initial_list):
            output_slice = slice(position, position + 1)
            self._select_from_heap(
                np.array([row]), 0.0, rows[output_slice], squared_distances[output_slice]
            )
            if self._centre_count == 1:
                squared_distances[0] = max(
                    self._state.squared_bounds[self._find_candidates(1)[0][0]], 0
                )
        selected_count = len(initial_list)
        while selected_count < k:
            selected_count += self._select_from_heap(
                *self._find_candidates(1), rows[selected_count:], squared_distances[selected_count:]
            )
        return rows, self._to_distances(squared_distances)

    def find_farthest_rows(self, row_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return up to `row_count` rows, farthest from the centres first, and their distances."""
        rows = self._find_candidates(min(row_count, len(self._state.squared_bounds)))[0][:row_count]
        return rows, self._to_distances(self._state.squared_bounds[rows])

    def compute_distances(self, rows: np.ndarray) -> np.ndarray:
        """Return the distance from each of `rows` to its nearest centre; infinite if none."""
        self._refine_bounds(rows, 0.0)
        return self._to_distances(self._state.squared_bounds[rows])

    def _to_distances(self, squared_distances: np.ndarray) -> np.ndarray:
        return np.asarray(np.sqrt(np.maximum(squared_distances, 0)) / self._state.scale)

    def _find_candidates(self, min_count: int) -> tuple[np.ndarray, float]:
        """Return all rows at or above a threshold, farthest first, and that squared threshold.

        There are at least `min_count` such rows, and their bounds are exact.
        """
        squared_bounds = self._state.squared_bounds
        target_count = max(
            2 * min_count, _MIN_CANDIDATES, int(_CANDIDATE_FRACTION * len(squared_bounds))
        )
        rank = max(len(squared_bounds) - target_count, 0)
        while True:
            threshold = float(np.partition(squared_bounds, rank)[rank])
            rows = np.flatnonzero(squared_bounds >= threshold)
            self._refine_bounds(rows, threshold)
            rows = rows[squared_bounds[rows] >= threshold]
            if len(rows) >= min_count:
                return rows[np.argsort(-squared_bounds[rows], kind="stable")], threshold

    def _refine_bounds(self, rows: np.ndarray, threshold: float) -> None:
        def refine_slice(row_slice: slice) -> None:
            _refine_bounds(
                self._state,
                self._centre_count,
                rows[row_slice].copy(),
                threshold,
                allocate_aligned_zeros(LANE_COUNT),
            )

        self._thread_pool.run_slices(refine_slice, len(rows), grain=16 * _GROUP_SIZE)

    def _select_from_heap(
        self, heap: np.ndarray, threshold: float, rows: np.ndarray, squared_distances: np.ndarray
    ) -> int:
        scratch = allocate_aligned_zeros(LANE_COUNT)
        selected_count = _select_from_heap(
            self._state, self._centre_count, heap, threshold, rows, squared_distances, scratch
        )
        self._centre_count += selected_count
        return selected_count


@compile_kernel
def _refine_bounds(
    state: _CoverageState,
    centre_count: int,
    rows: np.ndarray,
    threshold: float,
    scratch: np.ndarray,
) -> None:
    """Scan centres for each of `rows` until its bound is exact or below `threshold`.

    Finished rows are swapped to the end of their group, so `rows` is reordered.
    """
    for start in range(0, len(rows), _GROUP_SIZE):
        stop = min(start + _GROUP_SIZE, len(rows))
        panel = centre_count // LANE_COUNT
        for position in range(start, stop):
            panel = min(panel, state.scanned_counts[rows[position]] // LANE_COUNT)
        while start < stop:
            position = start
            while position < stop:
                row = rows[position]
                if state.squared_bounds[row] <= 0:
                    state.scanned_counts[row] = centre_count
                if (
                    state.scanned_counts[row] == centre_count
                    or state.squared_bounds[row] < threshold
                ):
                    stop -= 1
                    rows[position], rows[stop] = rows[stop], row
                    continue
                if state.scanned_counts[row] // LANE_COUNT == panel:
                    _scan_panel(state, row, panel, scratch)
                    state.scanned_counts[row] = min(centre_count, (panel + 1) * LANE_COUNT)
                position += 1
            panel += 1


@compile_subroutine
def _scan_panel(state: _CoverageState, row: int, panel: int, approximate: np.ndarray) -> None:
    """Lower the bound of `row` with the centres in `panel` that it has not scanned."""
    point, features = state.points[row], state.features[row]
    factor, slack = (
        compute_rounding_factor(len(point)),
        compute_rounding_slack(state.squared_norms[row]),
    )
    squared_limit = factor * state.squared_bounds[row] + slack
    hits = filter_by_distance(
        state.panels[panel],
        point,
        len(point),
        state.weights[panel],
        0.0,
        squared_limit,
        approximate,
    )
    hits &= -1 << state.scanned_counts[row] % LANE_COUNT  # Skip the lanes already scanned.
    while hits:  # The approximately nearest centre comes first, and nearly always prunes the rest.
        nearest, remaining_hits = find_lowest_lane(hits), hits
        while remaining_hits:
            lane = find_lowest_lane(remaining_hits)
            remaining_hits &= remaining_hits - 1
            nearest = lane if approximate[lane] < approximate[nearest] else nearest
        if approximate[nearest] > factor * state.squared_bounds[row] + slack:
            return
        hits ^= 1 << nearest
        centre = state.centres[panel * LANE_COUNT + nearest]
        exact = compute_squared_distance(features, state.scale, centre, len(centre))
        state.squared_bounds[row] = min(state.squared_bounds[row], exact)


@compile_kernel
def _select_from_heap(
    state: _CoverageState,
    centre_count: int,
    heap: np.ndarray,
    threshold: float,
    rows: np.ndarray,
    squared_distances: np.ndarray,
    scratch: np.ndarray,
) -> int:
    """Select centres greedily from `heap` while their squared distances are at least `threshold`.

    `heap` is a max-heap of row indices, ordered by `_has_priority`. All other rows are below
    `threshold`, so the result equals that of a greedy pass over all rows. Write the centres to
    `rows` and `squared_distances`, and return their count.
    """
    heap_size, selected_count = len(heap), 0
    while heap_size and selected_count < len(rows):
        row = heap[0]
        if state.scanned_counts[row] < centre_count:
            _refine_bounds(state, centre_count, heap[:1], threshold, scratch)
        else:
            rows[selected_count], squared_distances[selected_count] = row, state.squared_bounds[row]
            _add_centre(state, centre_count, row)
            selected_count, centre_count = selected_count + 1, centre_count + 1
        if state.squared_bounds[row] < max(threshold, 0.0):
            heap_size -= 1
            heap[0] = heap[heap_size]
        _sift_down(heap, heap_size, state.squared_bounds)
    return selected_count


@compile_subroutine
def _add_centre(state: _CoverageState, centre_count: int, row: int) -> None:
    """Append `row` to the centres, at index `centre_count`."""
    for axis in range(state.features.shape[1]):
        state.centres[centre_count, axis] = state.features[row, axis] * state.scale
        state.panels[centre_count // LANE_COUNT, axis, centre_count % LANE_COUNT] = state.points[
            row, axis
        ]
    state.weights[centre_count // LANE_COUNT, centre_count % LANE_COUNT] = 0
    state.squared_bounds[row] = _SELECTED


@compile_subroutine
def _has_priority(squared_bounds: np.ndarray, first: int, second: int) -> bool:
    """Return whether row `first` has the larger bound, or an equal bound and the lower index."""
    is_tied = squared_bounds[first] == squared_bounds[second]
    has_priority: bool = (
        first < second if is_tied else squared_bounds[first] > squared_bounds[second]
    )
    return has_priority


@compile_subroutine
def _sift_down(heap: np.ndarray, heap_size: int, squared_bounds: np.ndarray) -> None:
    """Restore the heap order after the root has changed."""
    parent, child = 0, 1
    while child < heap_size:
        if child + 1 < heap_size and _has_priority(squared_bounds, heap[child + 1], heap[child]):
            child += 1
        if _has_priority(squared_bounds, heap[parent], heap[child]):
            return
        heap[parent], heap[child] = heap[child], heap[parent]
        parent, child = child, 2 * child + 1
