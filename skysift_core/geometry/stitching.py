"""Tiled detection in which an object on a seam is seen untruncated and counted once.

A detector receives a *padded tile*: the tile and a margin around it. Boxes are in the scene's
native pixels unless stated otherwise.
"""

from collections import defaultdict
from typing import NamedTuple, Self

import numpy as np
import shapely

from skysift_core.geometry.box_ops import (
    SAME_OBJECT_IOU,
    compute_box_centres,
    compute_box_iou,
    intersect_boxes,
)
from skysift_core.imagery.grid import Window
from skysift_core.imagery.reader import SceneReader, Tile
from skysift_core.imagery.scene import Scene

# Two tiles predict slightly different centres for one object. Without this tolerance, a fraction
# of the box size, each tile could assign the object to the other.
_CENTRE_TOLERANCE = 0.25
# A box edge within one pixel plus this fraction of the box size of its window's edge is truncated.
_EDGE_TOLERANCE = 0.02

# The columns of a detection table.
_BOX, _BOTTOM, _SCORE, _WINDOW_BOUNDS = slice(0, 4), 3, 4, slice(5, 9)


class PaddedTile(NamedTuple):
    """A tile together with the pixels of its margin."""

    tile: Window
    """The tile without its margin."""
    window: Window
    """The tile with its margin."""
    image: Tile
    """The resampled pixels of `window`."""

    @classmethod
    def from_reader(
        cls, reader: SceneReader, scene: Scene, tile: Window, margin: int, scale_factor: float
    ) -> Self:
        """Read `tile` with a `margin`, in resampled pixels, that is clipped to the scene."""
        window = tile.add_margin(round(margin / scale_factor), scene.width, scene.height)
        return cls(tile, window, reader.read_window(window, scale_factor))

    @property
    def is_blank(self) -> bool:
        """Whether all pixels of the tile are 0, regardless of the margin."""
        image_bounds = (np.array(self.tile.bounds) - self._origin * 2) / self._pixel_size
        left, top = image_bounds[:2].astype(int)
        right, bottom = np.ceil(image_bounds[2:]).astype(int)
        return not self.image.pixels[:, top:bottom, left:right].any()

    def transform_boxes_to_scene(self, boxes: np.ndarray) -> np.ndarray:
        """Convert `boxes` [n, 4] from image pixels to scene pixels, clipped to `window`."""
        scene_boxes = boxes * self._pixel_size + self._origin * 2
        return intersect_boxes(scene_boxes, np.array(self.window.bounds))

    def transform_points_to_scene(self, points: np.ndarray) -> np.ndarray:
        """Convert `points` [n, 2] from image pixels to scene pixels."""
        return np.asarray(points * self._pixel_size[:2] + self._origin)

    @property
    def _origin(self) -> tuple[int, int]:
        return self.window.col, self.window.row

    @property
    def _pixel_size(self) -> np.ndarray:
        """The size of an image pixel in scene pixels, as x, y, x, y."""
        image_height, image_width = self.image.valid.shape
        return np.array([self.window.width / image_width, self.window.height / image_height] * 2)


def is_centred_in(boxes: np.ndarray, tile: Window, tolerance: float = 0) -> np.ndarray:
    """Return a mask [n] of the boxes centred in `tile`, or within `tolerance` box sizes of it."""
    centres = compute_box_centres(boxes)
    margins = tolerance * (boxes[:, 2:] - boxes[:, :2])
    is_inside = (centres >= tile.bounds[:2] - margins) & (centres < tile.bounds[2:] + margins)
    return np.asarray(is_inside.all(axis=1))


def is_assigned_to_tile(boxes: np.ndarray, tile: Window) -> np.ndarray:
    """Return a mask [n] of the boxes that `tile` reports. Near a seam, a neighbour can too."""
    return is_centred_in(boxes, tile, _CENTRE_TOLERANCE)


class DetectionStitcher:
    """Merges the detections of a scene's padded tiles, which are added in row-major order."""

    def __init__(self) -> None:
        self._tables_by_class = defaultdict[int, list[np.ndarray]](lambda: [np.empty((0, 9))])

    def add_detections(
        self, padded_tile: PaddedTile, boxes: np.ndarray, scores: np.ndarray, class_ids: np.ndarray
    ) -> None:
        """Add one tile's detections. `boxes` [n, 4] are in the pixels of `padded_tile.image`."""
        scene_boxes = padded_tile.transform_boxes_to_scene(boxes)
        window_bounds = np.tile(padded_tile.window.bounds, (len(scene_boxes), 1))
        table = np.c_[scene_boxes, scores, window_bounds]
        is_assigned = is_assigned_to_tile(scene_boxes, padded_tile.tile)
        for class_id in np.unique(class_ids):
            class_table = table[is_assigned & (class_ids == class_id)]
            self._tables_by_class[int(class_id)].append(class_table)

    def pop_completed(
        self, class_id: int, next_top: float = np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Remove and return the detections of a class that no later tile can duplicate.

        Args:
            class_id: The class, as in `add`.
            next_top: The top edge of the next row of padded tiles, or infinity after the last row.

        Returns:
            The boxes [n, 4] and the scores [n], with duplicates merged.
        """
        # Imported here, because scipy is slow to import.
        from skysift_core.geometry.components import label_connected_groups

        table = np.vstack(self._tables_by_class[class_id])
        duplicate_pairs = _find_duplicate_pairs(table[:, _BOX], table[:, _WINDOW_BOUNDS])
        group_indices = label_connected_groups(len(table), duplicate_pairs.T)
        is_pending = np.isin(group_indices, group_indices[table[:, _BOTTOM] >= next_top])
        self._tables_by_class[class_id] = [table[is_pending]]
        completed = table[~is_pending]
        return merge_duplicate_boxes(
            completed[:, _BOX], completed[:, _SCORE], completed[:, _WINDOW_BOUNDS]
        )


def merge_duplicate_boxes(
    boxes: np.ndarray, scores: np.ndarray, window_bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merge the detections of one class that show the same object in different padded tiles.

    The box with the highest score is kept. If its window truncates it, it is extended by its
    duplicates, so an object that is larger than any window is assembled from its parts.

    Args:
        boxes: [n, 4].
        scores: [n].
        window_bounds: [n, 4], the bounds of the padded tile in which each box was detected.

    Returns:
        The remaining boxes and their scores.
    """
    pairs = _find_duplicate_pairs(boxes, window_bounds)
    tolerance = 1 + _EDGE_TOLERANCE * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    is_truncated = abs(boxes - window_bounds) <= tolerance
    boxes = boxes.copy()
    merged_into = np.arange(len(boxes))
    # Merge in order of descending score, so that no box has been merged into a box that is removed.
    pairs = np.take_along_axis(pairs, np.argsort(-scores[pairs], axis=1, stable=True), axis=1)
    for higher, lower in pairs[np.lexsort((-scores[pairs[:, 1]], -scores[pairs[:, 0]]))]:
        if merged_into[lower] == lower and merged_into[higher] != lower:
            target = merged_into[lower] = merged_into[higher]
            is_further_out = (boxes[lower] - boxes[target]) * (-1, -1, 1, 1) > 0
            extended_edges = is_truncated[target] & is_further_out
            boxes[target, extended_edges] = boxes[lower, extended_edges]
            is_truncated[target, extended_edges] = is_truncated[lower, extended_edges]
    is_kept = merged_into == np.arange(len(boxes))
    return boxes[is_kept], scores[is_kept]


def _find_duplicate_pairs(boxes: np.ndarray, window_bounds: np.ndarray) -> np.ndarray:
    """Return the index pairs [n, 2] of boxes that match inside the overlap of their two windows."""
    shapes = shapely.box(*boxes.T)
    first, second = shapely.STRtree(shapes).query(shapes)
    is_candidate = (window_bounds[first] != window_bounds[second]).any(axis=1) & (first < second)
    first, second = first[is_candidate], second[is_candidate]
    window_overlap = intersect_boxes(window_bounds[first], window_bounds[second])
    iou = compute_box_iou(
        intersect_boxes(boxes[first], window_overlap),
        intersect_boxes(boxes[second], window_overlap),
    )
    return np.asarray(np.column_stack([first, second])[iou > SAME_OBJECT_IOU])
