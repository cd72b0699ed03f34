"""WKB encoding of rotated shapes and binary masks."""

import math
from collections.abc import Iterable

import numpy as np
import shapely

from skysift_core.errors import LimitExceededError
from skysift_core.geometry.polygons import polygonize_mask
from skysift_core.geometry.wkb import encode_box_wkb, encode_polygon_wkb

MAX_MASK_PIXELS = 1 << 28

type Point = tuple[float, float]


def encode_rotated_polygon(points: Iterable[Point], degrees: float, pivot: Point) -> bytes:
    """Return the WKB of a polygon rotated about `pivot`, clockwise on an image with y down."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    pivot_x, pivot_y = pivot
    ring: list[float] = []
    for x, y in points:
        dx, dy = x - pivot_x, y - pivot_y
        ring += pivot_x + dx * cos - dy * sin, pivot_y + dx * sin + dy * cos
    return encode_polygon_wkb(ring)


def encode_rotated_box(
    left: float, top: float, right: float, bottom: float, degrees: float, pivot: Point | None = None
) -> bytes:
    """Return the WKB of a box rotated clockwise about `pivot`, which defaults to its centre."""
    if not degrees:
        return encode_box_wkb(left, top, right, bottom)
    corners = (left, top), (right, top), (right, bottom), (left, bottom)
    centre = (left + right) / 2, (top + bottom) / 2
    return encode_rotated_polygon(corners, degrees, pivot or centre)


def validate_mask_size(width: int, height: int) -> None:
    """Raise `LimitExceededError` unless the mask has from 1 to `MAX_MASK_PIXELS` pixels."""
    if not (height > 0 and 0 < height * width <= MAX_MASK_PIXELS):
        raise LimitExceededError(
            f"the mask is {width} x {height} px, and must have from 1 to {MAX_MASK_PIXELS:,} "
            "pixels; split it, or use polygons"
        )


def encode_mask(mask: np.ndarray, col_offset: int = 0) -> bytes | None:
    """Return the true pixels of `mask` [height, width] as one WKB geometry, or None if it has none.

    `col_offset` is the image column of the mask's first column.
    """
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    if not len(rows):
        return None
    cropped_mask = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    polygons, _ = polygonize_mask(
        np.ascontiguousarray(cropped_mask, np.uint8), col_offset + columns[0], rows[0]
    )
    return shapely.union_all(polygons).wkb
