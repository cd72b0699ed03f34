"""Exact Ward clustering in memory linear in the number of rows.

Identical rows are collapsed into weighted clusters. Then two steps alternate until one cluster
remains: `ward_search` fills short neighbour lists from a spatial index (`ward_index`), and
`ward_merge` merges the mutual nearest neighbours that those lists prove. Sorting the merges by
height gives the dendrogram of the sequential algorithm, which is cut at k clusters.
"""

import numpy as np
from numpy.typing import ArrayLike

from selection_service.kernels.duplicates import find_first_occurrences
from selection_service.kernels.pca_transform import PcaTransform
from selection_service.kernels.validation import validate_features, validate_k
from selection_service.kernels.ward_index import build_index, update_slots
from selection_service.kernels.ward_merge import (
    NO_CLUSTER,
    ClusterState,
    create_cluster_state,
    merge_mutual_neighbours,
)
from selection_service.kernels.ward_search import find_neighbours
from skysift_core.runtime.jit import KernelThreadPool

# The index is rebuilt when merges have reduced its occupancy to this fraction.
_REBUILD_OCCUPANCY = 0.8
# Only this fraction of the clusters, those with the lowest merge cost bounds, is searched in each
# round. The neighbour lists of outliers would be stale by the time that they merge.
_SEARCH_FRACTION = 0.3


def ward_clusters(features: ArrayLike, k: int) -> np.ndarray:
    """Partition the rows of `features` into `k` clusters by Ward's minimum variance criterion.

    The partition equals that of scikit-learn's `AgglomerativeClustering(n_clusters=k)`, up to ties.
    There are always min(k, rows) clusters. Identical rows are separated only if there are fewer
    than `k` distinct rows.

    Args:
        features: Finite real values [rows, columns].
        k: The number of clusters, 1 or more.

    Returns:
        int64 cluster indices [rows], numbered from 0 in the order of each cluster's first row.

    Raises:
        InvalidTensorError: `features` has the wrong shape, or a value that is not finite or exceeds
            1e150 in magnitude.
        OutOfRangeError: `k` is not an integer of at least 1.
    """
    k = validate_k(k, minimum=1)
    features = validate_features(features)
    rows = np.arange(len(features))
    if k >= len(rows):
        return rows
    parents = find_first_occurrences(features)
    distinct_rows = np.flatnonzero(parents == rows)
    if k >= len(distinct_rows):
        separated_rows = np.flatnonzero(parents != rows)[: k - len(distinct_rows)]
        parents[separated_rows] = separated_rows
    else:
        means = PcaTransform(features).project_rows(features, np.float64, distinct_rows)
        pairs = _compute_sorted_merges(
            create_cluster_state(means, np.bincount(parents)[distinct_rows])
        )
        kept, absorbed = distinct_rows[pairs[: len(distinct_rows) - k]].T
        parents[absorbed] = kept
    return _label_trees(parents)


def _compute_sorted_merges(state: ClusterState) -> np.ndarray:
    """Build the full dendrogram, and return its (kept, absorbed) pairs by ascending height."""
    clusters = np.arange(len(state.sizes))
    all_pairs, all_heights = [], []
    with KernelThreadPool() as thread_pool:
        while len(clusters) > 1:
            index = build_index(state, clusters, thread_pool)
            rebuild_count = max(1, _REBUILD_OCCUPANCY * len(clusters))
            while len(clusters) > rebuild_count:
                find_neighbours(state, index, _select_search_queries(state, clusters), thread_pool)
                pairs, heights = merge_mutual_neighbours(state, clusters)
                all_pairs.append(pairs)
                all_heights.append(heights)
                clusters = clusters[state.sizes[clusters] > 0]
                if len(clusters) > rebuild_count:
                    update_slots(index, state.means, state.sizes, pairs.ravel())
            del index  # Two live indexes would raise the peak memory by half.
    return np.concatenate(all_pairs)[np.argsort(np.concatenate(all_heights), kind="stable")]


def _select_search_queries(state: ClusterState, clusters: np.ndarray) -> np.ndarray:
    """Return the clusters that have an empty neighbour list and a low bound on their merge cost."""
    bounds = state.bounds[clusters, 0]
    rank = int(_SEARCH_FRACTION * len(clusters))
    has_low_bound = bounds <= np.partition(bounds, rank)[rank]
    return np.asarray(clusters[has_low_bound & (state.neighbours[clusters, 0] == NO_CLUSTER)])


def _label_trees(parents: np.ndarray) -> np.ndarray:
    """Return each row's tree index in the forest `parents`, numbered in order of first rows."""
    while not np.array_equal(grandparents := parents[parents], parents):
        parents = grandparents
    _, first_rows, tree_indices = np.unique(parents, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_rows))[tree_indices]
