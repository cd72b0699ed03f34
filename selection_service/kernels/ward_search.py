"""Nearest-neighbour search under Ward's merge cost, which fills the clusters' neighbour lists.

With weight = 1 / size, the merge cost of two clusters is their squared distance divided by the sum
of their weights. A cluster of weight w can therefore enter a query's list only within a squared
distance of gain * w + base, where gain is the query's floor and base is gain times the query's
weight. Both are widened for rounding, and both decrease as the list fills.

Each query first scans the leaves around its own. Groups of nearby queries then visit all other
leaves from near to far, and skip those whose bounding boxes are beyond that limit.
"""

from typing import NamedTuple

import numpy as np

from selection_service.kernels.simd_distance import (
    LANE_COUNT,
    STAGE_DIMENSIONS,
    allocate_aligned_zeros,
    compute_product_slack,
    compute_rounding_factor,
    compute_rounding_slack,
    filter_by_box,
    filter_by_distance,
    filter_by_product,
    find_lowest_lane,
    multiply_point_pair,
)
from selection_service.kernels.ward_index import ClusterIndex
from selection_service.kernels.ward_merge import (
    NEIGHBOUR_COUNT,
    ClusterState,
    clear_neighbours,
    compute_merge_cost,
    insert_neighbour,
)
from skysift_core.runtime.jit import KernelThreadPool, compile_kernel, compile_subroutine

# Queries visit the leaves in groups, so that each leaf is read from memory once per group.
_GROUP_SIZE = 4 * LANE_COUNT
# A query first scans the 2**_HOME_BITS leaves around its own, to start with a low floor.
_HOME_BITS = 2


class _QueryGroup(NamedTuple):
    """One thread's scratch arrays for up to _GROUP_SIZE queries, called members."""

    points: np.ndarray  # [_GROUP_SIZE, dimensions]
    leading_panels: np.ndarray  # the first STAGE_DIMENSIONS dimensions of `points`, as panels
    norms: np.ndarray  # squared norms for `filter_by_product`
    gains: np.ndarray  # NaN for an unused member
    bases: np.ndarray
    home_leaves: np.ndarray  # the leaf that contains each member
    shifted_point: np.ndarray  # one member relative to a compact leaf's origin
    products: np.ndarray  # [2, LANE_COUNT], the dot products of two members with a panel
    squared_distances: np.ndarray  # [LANE_COUNT], from one member to a panel


def find_neighbours(
    state: ClusterState, index: ClusterIndex, clusters: np.ndarray, thread_pool: KernelThreadPool
) -> None:
    """Rebuild the lists of `clusters`. Each first entry is the exact nearest neighbour."""
    queries = index.clusters[np.sort(index.slots[clusters])]
    dimension_count = state.means.shape[1]

    def search_slice(query_slice: slice) -> None:
        group = _QueryGroup(
            points=np.zeros((_GROUP_SIZE, dimension_count), np.float32),
            leading_panels=np.zeros(
                (_GROUP_SIZE // LANE_COUNT, STAGE_DIMENSIONS, LANE_COUNT), np.float32
            ),
            norms=np.empty(_GROUP_SIZE, np.float32),
            gains=np.empty(_GROUP_SIZE, np.float32),
            bases=np.empty(_GROUP_SIZE, np.float32),
            home_leaves=np.empty(_GROUP_SIZE, np.int64),
            shifted_point=np.empty(dimension_count, np.float32),
            products=allocate_aligned_zeros(2, LANE_COUNT),
            squared_distances=allocate_aligned_zeros(LANE_COUNT),
        )
        _search_index(state, index, queries[query_slice], group)

    thread_pool.run_slices(search_slice, len(queries), grain=_GROUP_SIZE)


@compile_kernel
def _search_index(
    state: ClusterState, index: ClusterIndex, queries: np.ndarray, group: _QueryGroup
) -> None:
    """Fill the neighbour lists of `queries`, which are sorted by slot so that groups are local."""
    leaf_count = len(index.panels)
    for start in range(0, len(queries), _GROUP_SIZE):
        members = queries[start : start + _GROUP_SIZE]
        _load_query_group(state, index, members, group)
        for member in range(len(members)):
            for step in range(1 << _HOME_BITS):
                leaf = group.home_leaves[member] ^ step
                if leaf < leaf_count:
                    hits = _filter_leaf(index, leaf, group, member, state.means[members[member]])
                    if hits:
                        _insert_hits(state, index, leaf, group, member, members[member], hits)
        middle_leaf = group.home_leaves[len(members) // 2]
        prefer_products = _should_use_products(
            index, (middle_leaf + leaf_count // 2) % leaf_count, group, len(members)
        )
        for step in range(2 * leaf_count):
            # Alternate between the two sides, moving outwards.
            leaf = middle_leaf + (step + 1) // 2 * (1 if step % 2 else -1)
            if 0 <= leaf < leaf_count:
                use_products = prefer_products and not index.is_compact[leaf]
                _visit_leaf(state, index, leaf, group, members, use_products)
        for cluster in members:
            state.nearest_sizes[cluster] = state.sizes[state.neighbours[cluster, 0]]


@compile_subroutine
def _load_query_group(
    state: ClusterState, index: ClusterIndex, members: np.ndarray, group: _QueryGroup
) -> None:
    """Load the clusters `members` into `group` with infinite limits, and clear their lists."""
    for member in range(_GROUP_SIZE):
        group.gains[member] = group.bases[member] = np.inf if member < len(members) else np.nan
    for member in range(len(members)):
        cluster = members[member]
        clear_neighbours(state.neighbours[cluster], state.bounds[cluster], np.inf)
        group.home_leaves[member] = index.slots[cluster] // LANE_COUNT
        mean, point = state.means[cluster], group.points[member]
        squared_norm = 0.0
        for axis in range(len(mean)):
            point[axis] = mean[axis]
            squared_norm += mean[axis] * mean[axis]
        group.norms[member] = squared_norm - compute_product_slack(squared_norm, len(mean))
        for axis in range(STAGE_DIMENSIONS):
            group.leading_panels[member // LANE_COUNT, axis, member % LANE_COUNT] = mean[axis]


@compile_subroutine
def _should_use_products(
    index: ClusterIndex, distant_leaf: int, group: _QueryGroup, member_count: int
) -> bool:
    """Return whether `filter_by_product` is the faster filter for this group.

    It is if its precision suffices for every member, and half the dimensions fail to prune
    `distant_leaf` for more than three quarters of them.
    """
    panel, weights = index.panels[distant_leaf], index.weights[distant_leaf]
    unpruned_count = 0
    for member in range(member_count):
        point, gain, base = group.points[member], group.gains[member], group.bases[member]
        if gain + base < 100 * compute_product_slack(group.norms[member], len(point)):
            return False
        unpruned_count += (
            filter_by_distance(
                panel, point, len(point) // 2, weights, gain, base, group.squared_distances
            )
            > 0
        )
    return 4 * unpruned_count > 3 * member_count


@compile_subroutine
def _visit_leaf(
    state: ClusterState,
    index: ClusterIndex,
    leaf: int,
    group: _QueryGroup,
    members: np.ndarray,
    use_products: bool,
) -> None:
    """Scan `leaf` for each member that is within range of its box and has not scanned it."""
    box_min, box_max, max_weight = index.box_min[leaf], index.box_max[leaf], index.max_weights[leaf]
    pair_start = -1
    for first_member in range(0, len(members), LANE_COUNT):
        gains, bases = group.gains[first_member:], group.bases[first_member:]
        box_hits = filter_by_box(
            group.leading_panels[first_member // LANE_COUNT],
            box_min,
            box_max,
            gains,
            bases,
            max_weight,
        )
        while box_hits:
            member = first_member + find_lowest_lane(box_hits)
            box_hits &= box_hits - 1
            if group.home_leaves[member] >> _HOME_BITS == leaf >> _HOME_BITS:
                continue
            if use_products:
                if pair_start != member & -2:
                    pair_start = member & -2
                    points = group.points[pair_start]
                    multiply_point_pair(index.panels[leaf], points, len(points), group.products)
                hits = filter_by_product(
                    group.products[member - pair_start],
                    index.norms[leaf],
                    group.norms[member],
                    index.weights[leaf],
                    group.gains[member],
                    group.bases[member] + index.slack[leaf],
                    group.squared_distances,
                )
            else:
                hits = _filter_leaf(index, leaf, group, member, state.means[members[member]])
            if hits:
                _insert_hits(state, index, leaf, group, member, members[member], hits)


@compile_subroutine
def _filter_leaf(
    index: ClusterIndex, leaf: int, group: _QueryGroup, member: int, mean: np.ndarray
) -> int:
    """Return the mask of the lanes in `leaf` that may enter the member's neighbour list."""
    point = group.points[member]
    if index.is_compact[leaf]:
        point, origin = group.shifted_point, index.origins[leaf]
        for axis in range(len(mean)):
            point[axis] = mean[axis] - origin[axis]
    gain, base = group.gains[member], group.bases[member] + index.slack[leaf]
    panel, weights = index.panels[leaf], index.weights[leaf]
    hits: int = filter_by_distance(
        panel, point, len(point), weights, gain, base, group.squared_distances
    )
    return hits


@compile_subroutine
def _insert_hits(
    state: ClusterState,
    index: ClusterIndex,
    leaf: int,
    group: _QueryGroup,
    member: int,
    cluster: int,
    hits: int,
) -> None:
    """Insert the lanes in `hits` into the list of `cluster`, and tighten the member's limits.

    Only a lane that may be the nearest neighbour gets its exact cost. The others get lower bounds.
    """
    neighbours, bounds = state.neighbours[cluster], state.bounds[cluster]
    slack, weights = index.slack[leaf], index.weights[leaf]
    factor, weight = compute_rounding_factor(state.means.shape[1]), 1 / state.sizes[cluster]
    while hits:
        lane = find_lowest_lane(hits)
        hits &= hits - 1
        neighbour = index.clusters[leaf * LANE_COUNT + lane]
        if neighbour != cluster:
            bound = max(group.squared_distances[lane] - slack, 0.0) / (
                factor * (weight + weights[lane])
            )
            if bound <= bounds[0]:
                bound = compute_merge_cost(state.means, state.sizes, cluster, neighbour)
            insert_neighbour(neighbours, bounds, neighbour, bound)
    # No cost is below a floor of zero, and a NaN limit rejects every lane.
    cost_limit = factor * bounds[NEIGHBOUR_COUNT] if bounds[NEIGHBOUR_COUNT] > 0 else np.nan
    group.gains[member], group.bases[member] = (
        cost_limit,
        cost_limit * weight + compute_rounding_slack(0.0),
    )
