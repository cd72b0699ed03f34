"""A spatial index of cluster means: the leaves of a k-d tree, with one SIMD panel per leaf.

The inner nodes are not stored. Nearby leaves have nearby indices, and each has a bounding box.
Between rebuilds, merged clusters are updated in place and the boxes only grow.
"""

from typing import NamedTuple

import numpy as np

from selection_service.kernels.simd_distance import (
    LANE_COUNT,
    STAGE_DIMENSIONS,
    allocate_panels,
    compute_product_slack,
    compute_rounding_slack,
)
from selection_service.kernels.ward_merge import NO_CLUSTER, ClusterState
from skysift_core.runtime.jit import KernelThreadPool, compile_kernel, compile_subroutine

# Below this ratio of squared spread to squared norm, float32 cannot separate a leaf's points.
_COMPACT_SPREAD_RATIO = 1e-7
# Boxes are widened by this fraction of a coordinate, to cover its rounding error and the query's.
_BOX_MARGIN = 3e-7


class ClusterIndex(NamedTuple):
    """The arrays of the index. A slot is leaf * LANE_COUNT + lane.

    Attributes:
        clusters: The cluster in each slot, or NO_CLUSTER [slots].
        slots: The slot of each indexed cluster [initial clusters].
        panels: Means relative to the leaf's origin [leaves, dimensions, LANE_COUNT].
        weights: 1 / cluster size, or NaN in an empty slot [leaves, LANE_COUNT].
        norms: Squared norms for `filter_by_product` [leaves, LANE_COUNT].
        max_weights: An upper bound on each leaf's weights [leaves].
        box_min: The lower corner of each leaf's box on the leading axes [leaves, STAGE_DIMENSIONS].
        box_max: The upper corner.
        origins: Zero, unless the leaf is compact [leaves, dimensions].
        is_compact: Whether the leaf holds near-duplicates [leaves].
        slack: The absolute rounding error bound of a squared distance to the leaf [leaves].
    """

    clusters: np.ndarray
    slots: np.ndarray
    panels: np.ndarray
    weights: np.ndarray
    norms: np.ndarray
    max_weights: np.ndarray
    box_min: np.ndarray
    box_max: np.ndarray
    origins: np.ndarray
    is_compact: np.ndarray
    slack: np.ndarray


def build_index(
    state: ClusterState, clusters: np.ndarray, thread_pool: KernelThreadPool
) -> ClusterIndex:
    """Index `clusters`, grouping those that are close on the leading principal axes."""
    panels, weights = allocate_panels(len(clusters), state.means.shape[1])
    leaf_count, dimension_count, _ = panels.shape
    order = np.arange(len(clusters))
    _sort_into_leaves(state.means[clusters, :STAGE_DIMENSIONS], order, np.empty((64, 2), np.int64))
    index = ClusterIndex(
        clusters=np.full(leaf_count * LANE_COUNT, NO_CLUSTER),
        slots=np.empty(len(state.sizes), np.int64),
        panels=panels,
        weights=weights,
        norms=np.zeros_like(weights),
        max_weights=np.zeros(leaf_count, np.float32),
        box_min=np.full((leaf_count, STAGE_DIMENSIONS), np.inf, np.float32),
        box_max=np.full((leaf_count, STAGE_DIMENSIONS), -np.inf, np.float32),
        origins=np.zeros((leaf_count, dimension_count)),
        is_compact=np.zeros(leaf_count, np.bool_),
        slack=np.zeros(leaf_count),
    )
    ordered_clusters = clusters[order]
    index.clusters[: len(ordered_clusters)] = ordered_clusters
    index.slots[ordered_clusters] = np.arange(len(ordered_clusters))
    _set_compact_leaf_origins(index, state.means, ordered_clusters)
    thread_pool.run_slices(
        lambda slot_slice: update_slots(
            index, state.means, state.sizes, ordered_clusters[slot_slice]
        ),
        len(ordered_clusters),
        grain=64 * LANE_COUNT,
    )
    return index


def _set_compact_leaf_origins(
    index: ClusterIndex, means: np.ndarray, ordered_clusters: np.ndarray
) -> None:
    """Mark the leaves of near-duplicates, and move their origins to their first means.

    A leaf's spread is estimated from its first and last means.
    """
    starts = np.arange(0, len(ordered_clusters), LANE_COUNT)
    first_means = means[ordered_clusters[starts]]
    spread = (
        first_means
        - means[ordered_clusters[np.minimum(starts + LANE_COUNT, len(ordered_clusters)) - 1]]
    )
    index.is_compact[:] = np.square(spread).sum(axis=1) < _COMPACT_SPREAD_RATIO * np.square(
        first_means
    ).sum(axis=1)
    index.origins[index.is_compact] = first_means[index.is_compact]


@compile_kernel
def update_slots(
    index: ClusterIndex, means: np.ndarray, sizes: np.ndarray, clusters: np.ndarray
) -> None:
    """Write the current means and sizes of `clusters` to their slots; empty those of size 0."""
    for cluster in clusters:
        leaf, lane = index.slots[cluster] // LANE_COUNT, index.slots[cluster] % LANE_COUNT
        if sizes[cluster] == 0:
            index.weights[leaf, lane] = np.nan
            continue
        index.weights[leaf, lane] = 1 / sizes[cluster]
        index.max_weights[leaf] = max(index.max_weights[leaf], index.weights[leaf, lane])
        mean, origin, panel = means[cluster], index.origins[leaf], index.panels[leaf]
        squared_norm = 0.0
        for axis in range(len(mean)):
            offset = mean[axis] - origin[axis]
            panel[axis, lane] = offset
            squared_norm += offset * offset
        index.norms[leaf, lane] = squared_norm - compute_product_slack(squared_norm, len(mean))
        index.slack[leaf] = max(index.slack[leaf], compute_rounding_slack(squared_norm))
        for axis in range(STAGE_DIMENSIONS):
            margin = _BOX_MARGIN * abs(mean[axis])
            index.box_min[leaf, axis] = min(index.box_min[leaf, axis], mean[axis] - margin)
            index.box_max[leaf, axis] = max(index.box_max[leaf, axis], mean[axis] + margin)


@compile_kernel
def _sort_into_leaves(points: np.ndarray, order: np.ndarray, stack: np.ndarray) -> None:
    """Permute `order` into k-d tree order, so that each run of LANE_COUNT entries is a leaf.

    Each range is split near its median on the axis of highest variance. `stack` [depth, 2] is
    scratch space for the ranges that remain to be split.
    """
    stack[0, 0], stack[0, 1] = 0, len(order)
    depth = 1
    while depth > 0:
        depth -= 1
        start, stop = stack[depth, 0], stack[depth, 1]
        if stop - start > LANE_COUNT:
            middle = start + (stop - start + LANE_COUNT - 1) // LANE_COUNT // 2 * LANE_COUNT
            axis = _find_widest_axis(points, order, start, stop)
            _partition_at_rank(points, axis, order, start, middle, stop)
            stack[depth, 1] = middle
            stack[depth + 1, 0], stack[depth + 1, 1] = middle, stop
            depth += 2


@compile_subroutine
def _find_widest_axis(points: np.ndarray, order: np.ndarray, start: int, stop: int) -> int:
    """Return the leading axis of highest variance, estimated from a sample of the range."""
    widest_axis, max_scatter = 0, 0.0
    for axis in range(STAGE_DIMENSIONS):
        sample_count, total, sum_of_squares = 0, 0.0, 0.0
        for position in range(start, stop, 1 + (stop - start) // 128):
            offset = points[order[position], axis] - points[order[start], axis]
            sample_count, total, sum_of_squares = (
                sample_count + 1,
                total + offset,
                sum_of_squares + offset * offset,
            )
        if sum_of_squares - total * total / sample_count > max_scatter:
            widest_axis, max_scatter = axis, sum_of_squares - total * total / sample_count
    return widest_axis


@compile_subroutine
def _partition_at_rank(
    points: np.ndarray, axis: int, order: np.ndarray, start: int, middle: int, stop: int
) -> None:
    """Run Hoare's quickselect, so that no point before `middle` exceeds any from `middle` on."""
    last = stop - 1
    while start < last:
        pivot = points[order[(start + last) // 2], axis]
        left, right = start, last
        while left <= right:
            while points[order[left], axis] < pivot:
                left += 1
            while points[order[right], axis] > pivot:
                right -= 1
            if left <= right:
                order[left], order[right] = order[right], order[left]
                left, right = left + 1, right - 1
        if right < middle:
            start = left
        if middle < left:
            last = right
