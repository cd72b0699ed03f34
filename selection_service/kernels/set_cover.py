"""Set cover solvers: cover all but a few points with at most k balls centred on the points."""

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from selection_service.kernels.simd_distance import (
    LANE_COUNT,
    allocate_aligned_zeros,
    allocate_panels,
    fill_panels,
    filter_by_distance,
)
from skysift_core.runtime.jit import KernelThreadPool, compile_kernel

# A node limit, unlike a time limit, is deterministic.
_NODE_LIMIT = 20
_MILP_STATUS_INFEASIBLE = 2


class SolverLimitError(Exception):
    """HiGHS reached a limit with neither a cover nor a proof of infeasibility."""


def solve_greedy_set_cover(
    points: np.ndarray,
    needs_cover: np.ndarray,
    radius: float,
    k: int,
    outlier_count: int,
    thread_pool: KernelThreadPool,
) -> np.ndarray | None:
    """Return the indices of up to `k` covering centres, or None if the heuristic needs more.

    Uncovered points are visited in ascending order of neighbour count, since a point with few
    neighbours has few possible centres. Of its neighbours, the one that covers the most uncovered
    points becomes a centre.

    Args:
        points: float32 points [points, dimensions] from `PcaTransform.project_rows`.
        needs_cover: A mask [points] of the points to cover.
        radius: The radius of the balls, in the scale of `points`.
        k: The maximum number of centres.
        outlier_count: The number of points, those with the fewest neighbours, that are exempt.
        thread_pool: The threads that compute the adjacency matrix.
    """
    adjacency = _compute_adjacency(points, radius, thread_pool)
    degree_order = np.argsort(_count_bits(adjacency), kind="stable")
    targets = degree_order[needs_cover[degree_order]][outlier_count:]
    is_target = np.zeros(adjacency.shape[1] * 64, np.bool_)
    is_target[targets] = True
    uncovered_bytes = np.packbits(is_target, bitorder="little")
    uncovered = uncovered_bytes.view(np.uint64)
    centres: list[int] = []
    for point in targets.tolist():
        if uncovered_bytes[point // 8] >> point % 8 & 1:
            if len(centres) == k:
                return None
            adjacency_row = np.unpackbits(adjacency[point].view(np.uint8), bitorder="little")
            neighbours = np.flatnonzero(adjacency_row.view(np.bool_))
            centres.append(neighbours[_count_bits(adjacency[neighbours] & uncovered).argmax()])
            uncovered &= ~adjacency[centres[-1]]
    return np.array(centres, np.int64)


def solve_exact_set_cover(
    covers: np.ndarray, k: int, outlier_count: int, time_limit_seconds: float
) -> np.ndarray | None:
    """Solve the set cover problem as a mixed-integer program with HiGHS.

    `covers` is a boolean matrix [points, candidate centres]. Return up to `k` column indices that
    leave at most `outlier_count` rows uncovered, or None if the problem is infeasible.

    Raises:
        SolverLimitError: HiGHS reached its node limit or `time_limit_seconds` without a result.
    """
    row_count, column_count = covers.shape
    if row_count <= outlier_count:
        return np.empty(0, np.int64)
    # Binary variables: whether each column is a centre, then whether each row is an outlier.
    is_centre = np.repeat([1.0, 0.0], [column_count, row_count])
    covered_or_outlier = sparse.hstack([sparse.csr_array(covers), sparse.eye_array(row_count)])
    result = milp(
        is_centre,
        integrality=1,
        bounds=Bounds(0, 1),
        constraints=[
            LinearConstraint(covered_or_outlier, lb=1),
            LinearConstraint(np.stack([is_centre, 1 - is_centre]), ub=[k, outlier_count]),
        ],
        # The objective only guides the search: a relative gap of 1 stops it at the first cover.
        options={"time_limit": time_limit_seconds, "node_limit": _NODE_LIMIT, "mip_rel_gap": 1.0},
    )
    if result.x is not None:
        return np.flatnonzero(result.x[:column_count] > 0.5)
    if result.status == _MILP_STATUS_INFEASIBLE:
        return None
    raise SolverLimitError


def _count_bits(words: np.ndarray) -> np.ndarray:
    return np.asarray(np.bitwise_count(words).sum(axis=1))


def _compute_adjacency(
    points: np.ndarray, radius: float, thread_pool: KernelThreadPool
) -> np.ndarray:
    """Return a bit matrix [points, words] of uint64 that marks the pairs within `radius`."""
    panels, weights = allocate_panels(*points.shape)
    fill_panels(panels, weights, points)
    adjacency = np.zeros((len(points), len(panels) + len(panels) % 2), np.uint32)
    thread_pool.run_slices(
        lambda row_slice: _fill_adjacency(
            points[row_slice],
            panels,
            weights,
            radius**2,
            adjacency[row_slice],
            allocate_aligned_zeros(LANE_COUNT),
        ),
        len(points),
        grain=256,
    )
    return adjacency.view(np.uint64)


@compile_kernel
def _fill_adjacency(
    points: np.ndarray,
    panels: np.ndarray,
    weights: np.ndarray,
    squared_radius: float,
    adjacency: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Write one 32-bit lane mask per point and panel to `adjacency` [points, panels]."""
    for panel in range(len(panels)):
        for row in range(len(points)):
            adjacency[row, panel] = filter_by_distance(
                panels[panel],
                points[row],
                points.shape[1],
                weights[panel],
                0.0,
                squared_radius,
                scratch,
            )
