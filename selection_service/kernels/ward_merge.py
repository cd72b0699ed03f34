"""The state of Ward's clusters, and nearest-neighbour-chain merging on cached neighbour lists.

Ward's criterion is reducible: merging mutual nearest neighbours never brings the result closer to
a third cluster than the closer of the two was. A lower bound on a merge cost therefore stays valid
after other merges. Each cluster caches a short list of neighbours with such bounds, and a floor,
which is a lower bound for all unlisted clusters. That resolves most nearest-neighbour queries
without another search.
"""

from typing import NamedTuple

import numpy as np

from selection_service.kernels.simd_distance import compute_squared_distance
from skysift_core.runtime.jit import compile_kernel, compile_subroutine

NEIGHBOUR_COUNT = 10
NO_CLUSTER = -1


class ClusterState(NamedTuple):
    """Arrays with one entry per initial cluster. A merged cluster keeps the larger part's index.

    Attributes:
        means: The float64 centroids [clusters, dimensions].
        sizes: The row counts as float64; 0 once a cluster is absorbed.
        parents: Union-find parents. The root is the cluster that now contains this one.
        neighbours: The neighbour lists [clusters, NEIGHBOUR_COUNT + 1], padded with NO_CLUSTER.
            An entry may have been absorbed since it was listed. The last column is not an entry.
        bounds: Ascending lower bounds on the merge costs of the entries, in the same shape. The
            last column is the floor.
        nearest_sizes: The first neighbour's size when its bound was exact, or NO_CLUSTER. Every
            merge changes a size, so the bound is still exact if the size is unchanged.
        heights: The dendrogram height of each cluster's latest merge.
    """

    means: np.ndarray
    sizes: np.ndarray
    parents: np.ndarray
    neighbours: np.ndarray
    bounds: np.ndarray
    nearest_sizes: np.ndarray
    heights: np.ndarray


def create_cluster_state(means: np.ndarray, sizes: np.ndarray) -> ClusterState:
    """Return the state for `means` [clusters, dimensions], with empty neighbour lists."""
    cluster_count = len(means)
    return ClusterState(
        means=means,
        sizes=sizes.astype(np.float64),
        parents=np.arange(cluster_count),
        neighbours=np.full((cluster_count, NEIGHBOUR_COUNT + 1), NO_CLUSTER),
        bounds=np.zeros((cluster_count, NEIGHBOUR_COUNT + 1)),
        nearest_sizes=np.full(cluster_count, float(NO_CLUSTER)),
        heights=np.zeros(cluster_count),
    )


@compile_subroutine
def compute_merge_cost(means: np.ndarray, sizes: np.ndarray, first: int, second: int) -> float:
    """Return the increase in the within-cluster sum of squares from merging two clusters."""
    weight = sizes[first] * sizes[second] / (sizes[first] + sizes[second])
    cost: float = weight * compute_squared_distance(
        means[first], 1.0, means[second], means.shape[1]
    )
    return cost


@compile_subroutine
def clear_neighbours(neighbours: np.ndarray, bounds: np.ndarray, floor: float) -> None:
    """Empty one cluster's neighbour list, and set its floor."""
    for position in range(NEIGHBOUR_COUNT + 1):
        neighbours[position] = NO_CLUSTER
        bounds[position] = floor


@compile_subroutine
def insert_neighbour(
    neighbours: np.ndarray, bounds: np.ndarray, neighbour: int, bound: float
) -> None:
    """Insert `neighbour` into one cluster's sorted list if `bound` is below the floor.

    If the list is full, the evicted entry's bound becomes the floor. The new entry precedes equal
    bounds; otherwise tied neighbours would displace each other in an infinite loop.
    """
    position = NEIGHBOUR_COUNT
    if bound < bounds[position]:
        while position > 0 and bound <= bounds[position - 1]:
            neighbours[position], bounds[position] = neighbours[position - 1], bounds[position - 1]
            position -= 1
        neighbours[position], bounds[position] = neighbour, bound


@compile_subroutine
def _find_root(parents: np.ndarray, cluster: int) -> int:
    """Return the cluster that now contains `cluster`, with path halving."""
    while parents[cluster] != cluster:
        parents[cluster] = parents[parents[cluster]]
        cluster = parents[cluster]
    return cluster


@compile_subroutine
def _resolve_nearest_neighbour(state: ClusterState, cluster: int) -> bool:
    """Refresh the cluster's list until its first entry is exact; return False if it empties.

    Each iteration removes the entries that resolve to the same root as the first, and reinserts
    that root with its exact merge cost.
    """
    neighbours, bounds = state.neighbours[cluster], state.bounds[cluster]
    if neighbours[0] != NO_CLUSTER and state.nearest_sizes[cluster] == state.sizes[neighbours[0]]:
        return True
    while neighbours[0] != NO_CLUSTER:
        neighbour = _find_root(state.parents, neighbours[0])
        kept_count = 0
        for position in range(1, NEIGHBOUR_COUNT):
            entry = neighbours[position]
            if entry != NO_CLUSTER and _find_root(state.parents, entry) != neighbour:
                neighbours[kept_count], bounds[kept_count] = entry, bounds[position]
                kept_count += 1
        for position in range(kept_count, NEIGHBOUR_COUNT):
            neighbours[position], bounds[position] = NO_CLUSTER, bounds[NEIGHBOUR_COUNT]
        insert_neighbour(
            neighbours,
            bounds,
            neighbour,
            compute_merge_cost(state.means, state.sizes, cluster, neighbour),
        )
        if neighbours[0] == neighbour:
            state.nearest_sizes[cluster] = state.sizes[neighbour]
            return True
    return False


@compile_subroutine
def _merge_clusters(
    state: ClusterState, kept: int, absorbed: int, cost: float, candidates: np.ndarray
) -> None:
    """Merge `absorbed` into `kept`, whose list is rebuilt from the entries of both.

    `candidates` [2 * NEIGHBOUR_COUNT] is scratch space.
    """
    means, sizes, neighbours, bounds = state.means, state.sizes, state.neighbours, state.bounds
    merged_size = sizes[kept] + sizes[absorbed]
    # The Lance-Williams update, for the third cluster that minimises it: one of size 1.
    floor = (
        (sizes[kept] + 1) * bounds[kept, NEIGHBOUR_COUNT]
        + (sizes[absorbed] + 1) * bounds[absorbed, NEIGHBOUR_COUNT]
        - cost
    ) / (merged_size + 1)
    absorbed_fraction = sizes[absorbed] / merged_size
    kept_mean, absorbed_mean = means[kept], means[absorbed]
    for axis in range(len(kept_mean)):
        kept_mean[axis] += absorbed_fraction * (absorbed_mean[axis] - kept_mean[axis])
    sizes[kept], sizes[absorbed] = merged_size, 0
    state.parents[absorbed] = kept
    # Rounding must not give a merge a lower height than its children.
    state.heights[kept] = max(cost, max(state.heights[kept], state.heights[absorbed]))

    candidate_count = 0
    for source in (kept, absorbed):
        for position in range(NEIGHBOUR_COUNT):
            if neighbours[source, position] != NO_CLUSTER:
                neighbour = _find_root(state.parents, neighbours[source, position])
                is_new = neighbour != kept
                for previous in range(candidate_count):
                    is_new &= candidates[previous] != neighbour
                candidates[candidate_count] = neighbour
                candidate_count += is_new
    clear_neighbours(neighbours[kept], bounds[kept], floor)
    for position in range(candidate_count):
        neighbour = candidates[position]
        insert_neighbour(
            neighbours[kept],
            bounds[kept],
            neighbour,
            compute_merge_cost(means, sizes, kept, neighbour),
        )
    state.nearest_sizes[kept] = sizes[neighbours[kept, 0]]


@compile_kernel
def _merge_along_chains(
    state: ClusterState,
    clusters: np.ndarray,
    pairs: np.ndarray,
    heights: np.ndarray,
    visited_pass: np.ndarray,
    chain: np.ndarray,
    candidates: np.ndarray,
) -> int:
    """Run the nearest-neighbour chain from each of `clusters`, and return the number of merges.

    A chain backtracks at a cluster whose list is exhausted. `pairs` and `heights` receive the
    merges. `visited_pass` (zeroed), `chain` and `candidates` are scratch arrays.
    """
    merge_count = 0
    # The second pass refreshes the lists that the first made stale.
    for step in range(2 * len(clusters)):
        start = clusters[step % len(clusters)]
        pass_id = 1 + step // len(clusters)
        chain[0] = start
        depth = 1
        while depth > 0:
            cluster = chain[depth - 1]
            visited_pass[cluster] = pass_id
            if state.sizes[cluster] == 0 or not _resolve_nearest_neighbour(state, cluster):
                depth -= 1
                continue
            neighbour, cost = state.neighbours[cluster, 0], state.bounds[cluster, 0]
            if cost <= state.bounds[neighbour, 0]:
                if state.sizes[neighbour] > state.sizes[cluster]:
                    cluster, neighbour = neighbour, cluster
                _merge_clusters(state, cluster, neighbour, cost, candidates)
                pairs[merge_count, 0], pairs[merge_count, 1] = cluster, neighbour
                heights[merge_count] = state.heights[cluster]
                merge_count += 1
                chain[depth - 1] = cluster
            elif visited_pass[neighbour] != pass_id:
                chain[depth] = neighbour
                depth += 1
            else:
                depth -= 1
    return merge_count


def merge_mutual_neighbours(
    state: ClusterState, clusters: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merge the mutual nearest neighbours among `clusters` that the cached lists prove.

    Return the (kept, absorbed) pairs [merges, 2] and their heights [merges], in merge order.
    """
    pairs, heights = np.empty((len(clusters), 2), np.int64), np.empty(len(clusters))
    visited_pass = np.zeros(len(state.sizes), np.uint8)
    chain, candidates = (
        np.empty(len(clusters) + 1, np.int64),
        np.empty(2 * NEIGHBOUR_COUNT, np.int64),
    )
    merge_count = _merge_along_chains(
        state, clusters, pairs, heights, visited_pass, chain, candidates
    )
    return pairs[:merge_count].copy(), heights[:merge_count].copy()
