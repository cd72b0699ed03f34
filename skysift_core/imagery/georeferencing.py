"""Transformations between a scene's pixel coordinates and map coordinates."""

import re
from functools import lru_cache

import numpy as np
import rasterio
import shapely
from rasterio import warp

# The only use of a private rasterio API: `warp.transform` raises no public exception class.
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS
from rasterio.errors import CRSError
from shapely.geometry.base import BaseGeometry

from skysift_core.errors import InvalidCrsError
from skysift_core.imagery.scene import Scene

LON_LAT = "EPSG:4326"

_CRS84_PATTERN = re.compile(r"CRS:?84$", re.IGNORECASE)
_EPSG_CODE_PATTERN = re.compile(r"(?:^|EPSG[:/](?:[\d.]*[:/])?) ?(\d{1,6})$", re.IGNORECASE)
_POINTS_PER_EDGE = 16
# Reprojected edges are curved, and can cross the antimeridian.
_ENVELOPE_MARGIN_FRACTION = 0.02
_WGS84_SEMI_MAJOR_AXIS_METRES = 6_378_137
_WGS84_ECCENTRICITY_SQUARED = 6.69438e-3


@lru_cache(maxsize=256)
def parse_crs(text: str) -> CRS:
    """Parse an EPSG code, CRS84 or WKT.

    GDAL's general parser is not used, because it would open a path or a URL given as a CRS.
    """
    try:
        with rasterio.Env():
            if _CRS84_PATTERN.search(text):
                return CRS.from_epsg(4326)
            if code_match := _EPSG_CODE_PATTERN.search(text):
                return CRS.from_epsg(int(code_match[1]))
            return CRS.from_wkt(text)
    except CRSError:
        raise InvalidCrsError(f"the CRS {text[:80]!r} is unknown; use EPSG:CODE or WKT") from None


@lru_cache(maxsize=1024)
def is_same_crs(first: str, second: str) -> bool:
    """Return whether two strings describe the same CRS."""
    return first == second or bool(parse_crs(first) == parse_crs(second))


def reproject_points(points: np.ndarray, source_crs: str, target_crs: str) -> np.ndarray:
    """Reproject `points` [n, 2]. A point outside the domain of `target_crs` becomes NaN."""
    if not len(points) or is_same_crs(source_crs, target_crs):
        return points
    try:
        xs, ys = points.T.tolist()
        projected = np.array(warp.transform(parse_crs(source_crs), parse_crs(target_crs), xs, ys)).T
    except CPLE_BaseError:
        if len(points) == 1:
            return np.full_like(points, np.nan)
        # One point outside the domain fails the entire call, so bisect to isolate it.
        return np.vstack(
            [reproject_points(half, source_crs, target_crs) for half in np.array_split(points, 2)]
        )
    return np.where(np.isfinite(projected), projected, np.nan)


def transform_pixels_to_map(scene: Scene, points: np.ndarray) -> np.ndarray:
    """Convert `points` [n, 2] from pixel coordinates to the scene's CRS."""
    matrix = np.reshape(scene.transform, (2, 3))
    return np.asarray(points @ matrix[:, :2].T + matrix[:, 2])


def transform_map_to_pixels(scene: Scene, points: np.ndarray) -> np.ndarray:
    """Convert `points` [n, 2] from the scene's CRS to pixel coordinates."""
    matrix = np.reshape(scene.transform, (2, 3))
    return np.asarray((points - matrix[:, 2]) @ np.linalg.inv(matrix[:, :2]).T)


def compute_scene_outline(scene: Scene, crs: str) -> np.ndarray:
    """Return points [n, 2] on the scene's boundary in `crs`, dense enough for curved edges."""
    corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)])
    edges = np.linspace(corners[:-1], corners[1:], _POINTS_PER_EDGE, endpoint=False, axis=1)
    return _reproject_pixels(scene, edges.reshape(-1, 2) * (scene.width, scene.height), crs)


def compute_scene_envelope(scene: Scene, crs: str) -> BaseGeometry:
    """Return a box in `crs` that contains the scene, or an empty one outside the CRS's domain."""
    points = compute_scene_outline(scene, crs)
    points = points[~np.isnan(points).any(axis=1)]
    if not len(points):
        return shapely.Polygon()
    margin = _ENVELOPE_MARGIN_FRACTION * np.ptp(points, axis=0)
    return shapely.LineString([points.min(axis=0) - margin, points.max(axis=0) + margin]).envelope


def transform_shapes_to_pixels(shapes: np.ndarray, crs: str, scene: Scene) -> np.ndarray:
    """Convert `shapes` from `crs` to pixels. One outside the scene CRS's domain becomes empty."""
    points, shape_indices = shapely.get_coordinates(shapes, return_index=True)
    points = transform_map_to_pixels(scene, reproject_points(points, crs, scene.crs))
    pixel_shapes = shapely.set_coordinates(shapes.copy(), np.nan_to_num(points))
    pixel_shapes[shape_indices[np.isnan(points).any(axis=1)]] = shapely.Polygon()
    return np.asarray(pixel_shapes)


def transform_shapes_to_map(shapes: np.ndarray, scene: Scene, crs: str) -> np.ndarray:
    """Convert `shapes` from the scene's pixel coordinates to `crs`."""
    return np.asarray(
        shapely.transform(shapes, lambda points: _reproject_pixels(scene, points, crs))
    )


def compute_gsd(scene: Scene) -> float:
    """Return the ground sample distance in metres: the square root of the central pixel's area."""
    corners = np.add([(0, 0), (1, 0), (0, 1)], (scene.width / 2, scene.height / 2))
    angles = np.radians(_reproject_pixels(scene, corners, LON_LAT))
    # Wrap the differences to [-pi, pi), for a pixel on the antimeridian.
    edges = (angles[1:] - angles[0] + np.pi) % (2 * np.pi) - np.pi
    angular_area = abs(edges[0, 0] * edges[1, 1] - edges[0, 1] * edges[1, 0])
    latitude = angles[0, 1]
    ellipsoid_factor = (1 - _WGS84_ECCENTRICITY_SQUARED) / (
        1 - _WGS84_ECCENTRICITY_SQUARED * np.sin(latitude) ** 2
    ) ** 2
    relative_area = angular_area * np.cos(latitude) * ellipsoid_factor
    return float(_WGS84_SEMI_MAJOR_AXIS_METRES * np.sqrt(relative_area))


def _reproject_pixels(scene: Scene, points: np.ndarray, crs: str) -> np.ndarray:
    return reproject_points(transform_pixels_to_map(scene, points), scene.crs, crs)
