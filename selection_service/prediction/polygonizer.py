"""Incremental conversion of a tiled probability map to polygons."""

import numpy as np
import shapely
from scipy import ndimage

from skysift_core.geometry.components import label_connected_groups
from skysift_core.geometry.polygons import polygonize_mask

# A larger object is emitted incomplete, since merging it again at every row takes quadratic time.
_MAX_RETAINED_VERTICES = 500_000
# The DE-9IM pattern of boundaries that intersect in a line, which gives 4-connectivity.
_SHARED_EDGE_PATTERN = "****1****"


class Polygonizer:
    """Polygonizes the 4-connected components at or above `threshold`, merging them across tiles.

    The components are those of `ComponentFinder`. Tiles must arrive in row order. Only polygons
    that a later tile can extend are retained after `pop_completed`.
    """

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._polygons = [np.empty(0, object)]
        self._probability_sums = [np.empty(0)]

    def add_tile(self, probability: np.ndarray, left: int = 0, top: int = 0) -> None:
        """Add a tile's `probability` [height, width], whose origin in the map is (left, top)."""
        components, component_count = ndimage.label(probability >= self._threshold)
        if component_count:
            polygons, component_ids = polygonize_mask(components, left, top)
            sums = np.bincount(components.ravel(), probability.ravel())
            self._polygons.append(polygons)
            self._probability_sums.append(sums[component_ids])

    def pop_completed(self, next_top: float = np.inf) -> tuple[np.ndarray, np.ndarray]:
        """Remove and return the polygons that end above `next_top`, and their mean probabilities.

        `next_top` is the first map row of the tiles that have not been added yet.
        """
        polygons, sums = _merge_adjacent_polygons(
            np.concatenate(self._polygons), np.concatenate(self._probability_sums)
        )
        is_retained = shapely.bounds(polygons)[:, 3] >= next_top
        is_retained &= shapely.get_num_coordinates(polygons) < _MAX_RETAINED_VERTICES
        self._polygons = [polygons[is_retained]]
        self._probability_sums = [sums[is_retained]]
        completed = polygons[~is_retained]
        return completed, sums[~is_retained] / shapely.area(completed)


def _merge_adjacent_polygons(
    polygons: np.ndarray, sums: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the union of each group of `polygons` that share edges, and the total of its sums."""
    pairs = shapely.STRtree(polygons).query(polygons)
    pairs = pairs[:, pairs[0] < pairs[1]]
    pairs = pairs[:, shapely.intersects(*polygons[pairs])]
    first, second = polygons[pairs]
    pairs = pairs[:, shapely.relate_pattern(first, second, _SHARED_EDGE_PATTERN)]
    group_ids = label_connected_groups(len(polygons), pairs)
    order = np.argsort(group_ids, stable=True)
    _, starts, sizes = np.unique(group_ids[order], return_index=True, return_counts=True)
    merged = polygons[order[starts]]
    for group in np.flatnonzero(sizes > 1):
        members = order[starts[group] : starts[group] + sizes[group]]
        merged[group] = shapely.union_all(polygons[members])
    return merged, np.bincount(group_ids, sums).astype(float)
