"""Reader for GeoJSON, including xView's variant."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from shapely.geometry import shape

from skysift.formats.readers.features import (
    Properties,
    add_feature,
    is_pick,
    normalize_field_name,
    record_status,
)
from skysift.formats.readers.label_file import LabelFile, LabelOptions
from skysift.formats.readers.parsing import (
    drain_entries,
    load_json,
    to_text,
    translate_parse_errors,
    unpack_entry,
)
from skysift_core.enums import PickStatus
from skysift_core.geometry.wkb import encode_multipolygon_wkb, encode_polygon_wkb


def is_geojson(document: object) -> bool:
    """Return whether a JSON document is a FeatureCollection or a Feature."""
    return isinstance(document, dict) and ("features" in document or "geometry" in document)


def read_geojson(label_file: LabelFile, path: Path, document: dict[str, Any]) -> None:
    """Add the objects and pick statuses of a GeoJSON document to `label_file`."""
    features = _get_features(path, document)
    with translate_parse_errors(path, "crs"):
        crs = _parse_crs_member(document.get("crs"))
    for position, feature in enumerate(drain_entries(features), 1):
        with label_file.guard_entry(path, f"feature {position}") as origin:
            properties = _get_properties(feature)
            geometry = feature.get("geometry") if is_pick(properties) else feature["geometry"]
            wkb = _encode_geometry(geometry) if geometry else None
            add_feature(label_file, properties, wkb, crs, origin)


def read_pick_statuses(path: Path) -> dict[str, PickStatus]:
    """Return the statuses in a batch.geojson by pick id, ignoring any objects drawn into it."""
    label_file = LabelFile(path, LabelOptions())
    features = _get_features(path, load_json(path))
    for position, feature in enumerate(drain_entries(features), 1):
        with label_file.guard_entry(path, f"feature {position}"):
            if is_pick(properties := _get_properties(feature)):
                record_status(label_file, properties)
    return label_file.statuses


def _get_features(path: Path, document: dict[str, Any]) -> list[Any]:
    with translate_parse_errors(path, "top level"):
        features = document.get("features", [document])
        if not isinstance(features, list):
            raise TypeError("'features' is not a list")
        return features


def _get_properties(feature: dict[str, Any]) -> Properties:
    raw_properties = unpack_entry(feature.get("properties")) or {}
    keys = _normalize_field_names(*raw_properties)
    properties = dict(zip(keys, raw_properties.values(), strict=True))
    properties.setdefault("id", feature.get("id"))
    return properties


@lru_cache(maxsize=64)  # Most features of a file have the same keys.
def _normalize_field_names(*names: str) -> list[str]:
    return list(map(normalize_field_name, names))


def _parse_crs_member(member: Any) -> str:
    """Return the CRS that a 'crs' member declares, or "" if there is none."""
    if not member or isinstance(member, str):
        return member or ""
    properties = member["properties"]
    return f"EPSG:{properties['code']}" if "code" in properties else to_text(properties["name"])


def _encode_geometry(geometry: dict[str, Any]) -> bytes:
    """Return a geometry's WKB. Polygons are encoded directly in 2D, without shapely's overhead."""
    geometry_type = geometry["type"]
    if geometry_type not in ("Polygon", "MultiPolygon"):
        with np.errstate(invalid="ignore"):
            return shape(geometry).wkb
    coordinates = geometry["coordinates"]
    polygons = [coordinates] if geometry_type == "Polygon" else coordinates
    return encode_multipolygon_wkb(
        [
            encode_polygon_wkb(
                *([float(value) for point in ring for value in point[:2]] for ring in rings)
            )
            for rings in polygons
        ]
    )
