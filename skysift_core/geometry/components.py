"""Connected components of a probability map that is processed one tile at a time.

A *fragment* is a connected component within one tile. Fragments that touch across a seam belong
to the same component.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def label_connected_groups(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Return the component index [node_count] of each node of a graph with `edges` [2, n]."""
    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(node_count, node_count))
    _, component_indices = connected_components(graph, directed=False)
    return np.asarray(component_indices)


class Components(NamedTuple):
    """The connected components of an entire map."""

    boxes: np.ndarray
    """[component_count, 4]: left, top, right and bottom, in the pixels of the stitched map."""
    scores: np.ndarray
    """[component_count]: the mean probability."""
    component_by_fragment: np.ndarray
    """[fragment_count]: the index of each fragment's component."""


class ComponentFinder:
    """Finds the 4-connected components at or above a threshold.

    Of the map's pixels, it retains only the edges of one row of tiles.
    """

    def __init__(self, threshold: float, column_count: int) -> None:
        self._threshold = threshold
        self._column_count = column_count
        self._fragment_count = 0
        self._fragment_boxes: list[tuple[int, int, int, int]] = []
        # One row per fragment: the sum of its probabilities, and its pixel count.
        self._fragment_sums = [np.empty((0, 2))]
        self._adjacent_pairs = [np.empty((2, 0), int)]
        self._right_edges: dict[int, np.ndarray] = {}
        self._bottom_edges: dict[int, np.ndarray] = {}

    def add_tile(self, tile_index: int, probability: np.ndarray) -> np.ndarray | None:
        """Add the next tile's `probability` [size, size], in row-major order.

        Returns:
            The fragment index [size, size] of each pixel, with -1 for background, or None if the
            tile has no foreground.
        """
        row, column = divmod(tile_index, self._column_count)
        left_neighbour_edge = self._right_edges.pop(tile_index - 1, None)
        upper_neighbour_edge = self._bottom_edges.pop(tile_index - self._column_count, None)
        foreground = probability >= self._threshold
        if not foreground.any():
            return None
        labels, label_count = ndimage.label(foreground)
        left, top = column * len(labels), row * len(labels)
        self._fragment_boxes += [
            (left + xs.start, top + ys.start, left + xs.stop, top + ys.stop)
            for ys, xs in ndimage.find_objects(labels)
        ]
        local_indices = labels[foreground] - 1
        probability_sums = np.bincount(local_indices, weights=probability[foreground])
        self._fragment_sums.append(np.column_stack([probability_sums, np.bincount(local_indices)]))
        fragment_map = np.where(foreground, labels + (self._fragment_count - 1), -1)
        self._fragment_count += label_count
        self._link_fragments(left_neighbour_edge, fragment_map[:, 0])
        self._link_fragments(upper_neighbour_edge, fragment_map[0])
        if column + 1 < self._column_count:
            self._right_edges[tile_index] = fragment_map[:, -1].copy()
        self._bottom_edges[tile_index] = fragment_map[-1].copy()
        return fragment_map

    def merge_fragments(self) -> Components:
        """Merge the fragments of all added tiles into components."""
        component_by_fragment = label_connected_groups(
            self._fragment_count, np.hstack(self._adjacent_pairs)
        )
        component_count = component_by_fragment.max(initial=-1) + 1
        fragment_boxes = np.reshape(self._fragment_boxes, (-1, 4))
        boxes = np.tile([np.inf, np.inf, 0, 0], (component_count, 1))
        np.minimum.at(boxes[:, :2], component_by_fragment, fragment_boxes[:, :2])
        np.maximum.at(boxes[:, 2:], component_by_fragment, fragment_boxes[:, 2:])
        sums = np.zeros((component_count, 2))
        np.add.at(sums, component_by_fragment, np.vstack(self._fragment_sums))
        return Components(boxes, sums[:, 0] / sums[:, 1], component_by_fragment)

    def _link_fragments(self, neighbour_edge: np.ndarray | None, edge: np.ndarray) -> None:
        if neighbour_edge is not None:
            is_adjacent = (neighbour_edge >= 0) & (edge >= 0)
            self._adjacent_pairs.append(np.stack([neighbour_edge, edge])[:, is_adjacent])
