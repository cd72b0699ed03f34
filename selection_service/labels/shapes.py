"""Validation, repair and clipping of label geometries."""

from collections.abc import Sequence

import numpy as np
import shapely

from selection_service.labels.submission import SCENES_CRS, Label, Submission
from skysift_core.errors import InvalidCrsError
from skysift_core.geometry.polygons import repair_geometries
from skysift_core.imagery.georeferencing import parse_crs
from skysift_core.limits import MAX_VERTICES

_POLYGON_TYPES = (shapely.GeometryType.POLYGON, shapely.GeometryType.MULTIPOLYGON)
_MAX_COORDINATE = 1e12
_MAX_GEOGRAPHIC_BOUNDS = (360, 90, 360, 90)


def validate_shapes(
    labels: Sequence[Label], submission: Submission, crs: str = ""
) -> tuple[Sequence[Label], np.ndarray]:
    """Return the valid `labels` and their 2D geometries [n], with self-intersections repaired.

    `crs` is the CRS of the coordinates, or empty if they are in pixels.

    Raises:
        InvalidLabelError: A geometry is invalid, and `submission.skip_invalid` is not set.
        InvalidCrsError: `crs` is geographic, and the coordinates are outside its range.
    """
    shapes = _decode_planar_shapes(labels)
    labels, shapes = submission.drop_invalid_labels(
        labels,
        shapes,
        ~np.isin(shapely.get_type_id(shapes), _POLYGON_TYPES),
        cause="the geometry is not a polygon or a box with finite corners",
        remedy="redraw it as one",
    )
    labels, shapes = submission.drop_invalid_labels(
        labels,
        shapes,
        shapely.get_num_coordinates(shapes) > MAX_VERTICES,
        cause=f"the geometry has more than {MAX_VERTICES:,} vertices",
        remedy="simplify it",
    )
    points, shape_indices = shapely.get_coordinates(shapes, return_index=True)
    invalid_point_mask = ~(abs(points) < _MAX_COORDINATE).all(1)
    labels, shapes = submission.drop_invalid_labels(
        labels,
        shapes,
        np.bincount(shape_indices[invalid_point_mask], minlength=len(shapes)) > 0,
        cause=f"a coordinate is not a finite number with a magnitude below {_MAX_COORDINATE:g}",
        remedy="correct it",
    )
    shapes = repair_geometries(shapes)
    labels, shapes = submission.drop_invalid_labels(
        labels,
        shapes,
        shapely.area(shapes) <= 0,
        cause="the geometry has no area",
        remedy="redraw or delete it",
    )
    if crs and parse_crs(crs).is_geographic:
        out_of_range_mask = (abs(shapely.bounds(shapes)) > _MAX_GEOGRAPHIC_BOUNDS).any(1)
        if out_of_range_mask.any():
            raise submission.build_error(
                InvalidCrsError,
                "the coordinates are not longitude and latitude; "
                f"set `{submission.crs_keyword}` to their CRS, "
                f"or to {SCENES_CRS!r} if they are in the scenes' CRS",
                labels[int(out_of_range_mask.argmax())],
            )
    return labels, shapes


def _decode_planar_shapes(labels: Sequence[Label]) -> np.ndarray:
    """Return 2D geometries [n], with None for malformed WKB. A collection keeps its polygons."""
    with np.errstate(invalid="ignore"):
        encoded = np.array([label.wkb for label in labels], object)
        shapes = np.asarray(shapely.from_wkb(encoded, on_invalid="ignore"))
    has_extra_dimension = shapely.has_z(shapes) | shapely.has_m(shapes)
    shapes[has_extra_dimension] = shapely.force_2d(shapes[has_extra_dimension])
    is_collection = shapely.get_type_id(shapes) == shapely.GeometryType.GEOMETRYCOLLECTION
    for index in np.flatnonzero(is_collection):
        parts = shapely.get_parts(shapely.get_parts(shapes[index]))
        polygons = [part for part in parts if isinstance(part, shapely.Polygon)]
        shapes[index] = shapely.MultiPolygon(polygons)
    return shapes


def clip_to_scene(shapes: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return a copy of `shapes` [n], clipped to a scene of `width` x `height` pixels."""
    bounds = shapely.bounds(shapes)
    crosses_edge = (bounds[:, :2] < 0).any(1) | (bounds[:, 2:] > (width, height)).any(1)
    shapes = shapes.copy()
    intersections = shapely.intersection(shapes[crosses_edge], shapely.box(0, 0, width, height))
    # A zero buffer removes the lines and points that remain where a shape only touches the edge.
    shapes[crosses_edge] = shapely.buffer(intersections, 0)
    return shapes
