"""Rasterisation of labelled objects into target masks."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import shapely
from affine import Affine
from rasterio.enums import MergeAlg
from rasterio.features import rasterize
from shapely.geometry.base import BaseGeometry

from skysift_core.geometry.box_ops import find_overlapping_pairs
from skysift_core.imagery.grid import Window
from skysift_core.snapshot import SceneObject
from trainer.segmentation.batch import BACKGROUND, GAP, OBJECT

_GAP_PIXELS = 2
_DUPLICATE_IOU = 0.7
# Below 1, because a box that was drawn in another CRS is slightly rotated after reprojection.
_MIN_BOX_FILL_FRACTION = 0.9
_UNIT_CIRCLE = shapely.get_coordinates(shapely.Point(0, 0).buffer(1, quad_segs=8))


def find_box_classes(objects: Iterable[SceneObject]) -> set[str]:
    """Return the classes that are labelled with boxes: at least half of their objects are boxes.

    In any other class, a rectangular object is an exact outline.
    """
    votes: Counter[str] = Counter()
    for class_name, shape in objects:
        votes[class_name] += 1 if _is_box(shape) else -1
    return {class_name for class_name, vote in votes.items() if vote >= 0}


def inscribe_ellipse(shape: BaseGeometry) -> BaseGeometry:
    """Return the ellipse inscribed in a box, and any other `shape` unchanged.

    The ellipse has the same bounds but excludes the corners, which are mostly background.
    """
    if not _is_box(shape):
        return shape
    minimum, maximum = np.reshape(shape.bounds, (2, 2))
    return shapely.Polygon((minimum + maximum + _UNIT_CIRCLE * (maximum - minimum)) / 2)


def rasterize_counts(
    shapes: Sequence[BaseGeometry], window: Window, scale_factor: float, size: int
) -> np.ndarray:
    """Return [size, size]: the number of `shapes` that contain each pixel centre of a tile.

    `shapes` and `window` are in scene pixels, and `scale_factor` is tile pixels per scene pixel.
    """
    to_scene = Affine(1 / scale_factor, 0, window.col, 0, 1 / scale_factor, window.row)
    return np.asarray(
        rasterize(shapes, (size, size), transform=to_scene, merge_alg=MergeAlg.add, dtype="uint16")
    )


def build_target_mask(
    shapes: Sequence[BaseGeometry], window: Window, scale_factor: float, size: int
) -> np.ndarray:
    """Return one class's target mask [size, size], for the arguments of `rasterize_counts`.

    GAP pixels separate neighbouring objects, which the network would otherwise predict as one
    connected component.
    """
    mask = np.where(rasterize_counts(shapes, window, scale_factor, size), OBJECT, BACKGROUND)
    unique_shapes = _remove_duplicates(np.array(shapes, object))
    if len(unique_shapes) > 1:
        radii = 2 * shapely.area(unique_shapes) / shapely.length(unique_shapes)

        def count_buffered(distances: np.ndarray) -> np.ndarray:
            buffered = shapely.buffer(unique_shapes, distances, quad_segs=2)
            return rasterize_counts(list(buffered), window, scale_factor, size)

        is_between = count_buffered(np.maximum(2 * _GAP_PIXELS / scale_factor, radii / 2)) > 1
        mask[is_between & (mask == BACKGROUND)] = GAP
        # The strip removed from touching objects narrows with their size, and excludes their cores.
        is_touching = count_buffered(np.minimum(_GAP_PIXELS / scale_factor, radii / 3)) > 1
        is_core = count_buffered(-radii / 2) > 0
        mask[is_touching & ~is_core] = GAP
    return mask


def _is_box(shape: BaseGeometry) -> bool:
    return shape.area >= _MIN_BOX_FILL_FRACTION * shape.envelope.area


def _remove_duplicates(shapes: np.ndarray) -> np.ndarray:
    """Keep the first of each pair of duplicates, so that no gap is drawn between them."""
    first_indices, second_indices = find_overlapping_pairs(shapes, shapes, _DUPLICATE_IOU)
    return np.delete(shapes, second_indices[first_indices < second_indices])
