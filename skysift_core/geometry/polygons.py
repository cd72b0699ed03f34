"""Polygonisation of masks, and the repair and splitting of polygons."""

from collections.abc import Iterator

import numpy as np
import shapely
from affine import Affine
from rasterio import features
from shapely.geometry.base import BaseGeometry

from skysift_core.geometry.wkb import encode_polygon_wkb


def polygonize_mask(mask: np.ndarray, left: int = 0, top: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Polygonise each 4-connected region of equal non-zero value in `mask` [height, width].

    Returns:
        The valid geometries [n], translated by (`left`, `top`), and their mask values [n].
    """
    wkbs, values = [], []
    translation = Affine.translation(left, top)
    for region, value in features.shapes(mask, mask != 0, transform=translation):
        rings = (
            [coordinate for point in ring for coordinate in point] for ring in region["coordinates"]
        )
        wkbs.append(encode_polygon_wkb(*rings))
        values.append(value)
    return repair_geometries(shapely.from_wkb(np.array(wkbs, object))), np.array(values, int)


def repair_geometries(shapes: np.ndarray) -> np.ndarray:
    """Make the invalid entries of `shapes` valid in place, and return the array."""
    is_invalid = ~shapely.is_valid(shapes)
    shapes[is_invalid] = shapely.make_valid(
        shapes[is_invalid], method="structure", keep_collapsed=False
    )
    return shapes


def split_polygon(shape: BaseGeometry, max_vertices: int) -> Iterator[BaseGeometry]:
    """Bisect `shape` along its longer axis until each part has at most `max_vertices`."""
    if shapely.get_num_coordinates(shape) <= max_vertices:
        yield shape
        return
    left, top, right, bottom = shape.bounds
    if right - left > bottom - top:
        halves = _bisect_shape(shape, (left + right) / 2, axis=0)
    else:
        halves = _bisect_shape(shape, (top + bottom) / 2, axis=1)
    for half in halves:
        yield from split_polygon(half, max_vertices)


def split_at_holes(shape: BaseGeometry) -> Iterator[BaseGeometry]:
    """Yield polygons without holes, as COCO and labelling tools require, by cutting each hole."""
    stack = [part for part in shapely.get_parts(shape) if part.area]
    while stack:
        polygon = stack.pop()
        if holes := polygon.interiors:
            left, _, right, _ = holes[len(holes) // 2].bounds
            parts = shapely.get_parts(_bisect_shape(polygon, (left + right) / 2, axis=0))
            stack += (part for part in parts if part.area)
        else:
            yield polygon


def _bisect_shape(shape: BaseGeometry, position: float, axis: int) -> np.ndarray:
    """Return the two parts of `shape` before and after `position` on `axis` (0 is x, 1 is y)."""
    half_bounds = np.tile(shape.bounds, (2, 1))
    half_bounds[0, 2 + axis] = half_bounds[1, axis] = position
    halves = shapely.intersection(shape, shapely.box(*half_bounds.T))
    # A zero-width buffer removes the points and lines of an intersection.
    return np.asarray(shapely.buffer(halves, 0))
