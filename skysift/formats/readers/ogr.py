"""Reader for GeoPackages and Shapefiles, through pyogrio, which loads its own copy of GDAL."""

import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

import pyogrio
from pyogrio import errors, raw

from skysift.formats.contact_sheet import ContactSheet
from skysift.formats.readers.features import Properties, add_feature, normalize_field_name
from skysift.formats.readers.label_file import LabelFile
from skysift.formats.readers.parsing import guard_file_read, to_text
from skysift_core.errors import (
    AmbiguousLabelsError,
    InvalidOptionError,
    MalformedFileError,
)
from skysift_core.v1 import selection_pb2 as pb

# GDAL selects a driver by content, so without this check it would follow a VRT with either suffix.
_FILE_SIGNATURES = (b"SQLite format 3\0", b"\0\0\x27\x0a")
_PAGE_SIZE = 100_000
_GDAL_ERRORS = (errors.DataSourceError, errors.DataLayerError, UnicodeDecodeError)
_MAX_LISTED_LAYERS = 20


def read_ogr(label_file: LabelFile, paths: Sequence[Path]) -> None:
    """Add the objects, pick statuses and scene lists of vector files to `label_file`."""
    for path in paths:
        with guard_file_read(path), path.open("rb") as stream:
            if not stream.read(16).startswith(_FILE_SIGNATURES):
                raise MalformedFileError(
                    f"{path} is not a GeoPackage or a Shapefile; export it as one"
                )
        try:
            with warnings.catch_warnings(action="ignore"):
                _read_layers(label_file, path)
        except _GDAL_ERRORS as error:
            detail = " ".join(str(error).split()).partition("Set SHAPE_RESTORE_SHX")[0][:200]
            raise MalformedFileError(
                f"{path} cannot be read ({detail}); export it again, and keep its files together"
            ) from None


def _read_layers(label_file: LabelFile, path: Path) -> None:
    layers = {name: pyogrio.read_info(path, name) for name, _ in pyogrio.list_layers(path)}
    object_layers = [
        name for name, info in layers.items() if info["geometry_type"] and info["features"]
    ]
    sheet = ContactSheet()
    if label_file.options.statuses:
        for name, info in layers.items():
            fields = set(map(normalize_field_name, info["fields"]))
            if {"id", "status", "chip_col"} <= fields and "class" not in fields:
                object_layers = [layer for layer in object_layers if layer != name]
                _read_picks_layer(label_file, path, name, sheet)
            elif {"scene", "fully_reviewed"} <= fields:
                object_layers = [
                    layer for layer in object_layers if _get_base_name(layer) != "reviewed"
                ]
                _read_scenes_layer(label_file, path, name)
    # Listing a chip must not mark it as reviewed: in this format only 'status' does that.
    label_file.images += (
        pb.ListedImage(name=pick_id, partly_reviewed=True) for pick_id in sheet.pick_ids
    )
    for name in _select_layers(path, label_file.options.layer, object_layers, list(layers)):
        crs = layers[name]["crs"] or ""
        prefix = f"{name} " if len(layers) > 1 else ""
        for feature_id, properties, wkb in _iter_features(path, name):
            with label_file.guard_entry(path, f"{prefix}feature {feature_id}") as origin:
                if sheet.pick_ids and wkb:
                    pick_id, chip_wkb = sheet.transform_to_chip(wkb)
                    add_feature(
                        label_file, properties, chip_wkb, crs="", origin=origin, image=pick_id
                    )
                else:
                    add_feature(label_file, properties, wkb, crs, origin)


def _read_picks_layer(label_file: LabelFile, path: Path, layer: str, sheet: ContactSheet) -> None:
    """Read the statuses and the contact sheet offsets in the picks layer of a QGIS batch."""
    for feature_id, properties, _ in _iter_features(path, layer):
        with label_file.guard_entry(path, f"pick {feature_id}") as origin:
            add_feature(label_file, properties, wkb=None, crs="", origin=origin)
            sheet.add_pick(properties)


def _read_scenes_layer(label_file: LabelFile, path: Path, layer: str) -> None:
    """Read the table of scenes in a Skysift export."""
    label_file.images += (
        pb.ListedImage(name=to_text(row["scene"]), partly_reviewed=not row["fully_reviewed"])
        for _, row, _ in _iter_features(path, layer)
    )


def _get_base_name(layer: str) -> str:
    """Strip the suffix from the layers that Skysift writes for each further CRS, as "labels_2"."""
    match = re.fullmatch(r"(labels|predictions|reviewed)_\d+", layer)
    return match[1] if match else layer


def _select_layers(
    path: Path, requested_layer: str | None, object_layers: list[str], all_layers: list[str]
) -> list[str]:
    """Return the layers that match `requested_layer`, or the object layers if unambiguous."""
    remedy = f"set `layer` to one of {', '.join(object_layers[:_MAX_LISTED_LAYERS])}"
    if not requested_layer:
        if len(set(map(_get_base_name, object_layers))) > 1:
            raise AmbiguousLabelsError(f"{path} has several layers; {remedy}")
        return object_layers
    key = normalize_field_name(requested_layer)
    matching_layers = [
        name for name in all_layers if key in (normalize_field_name(name), _get_base_name(name))
    ]
    if not matching_layers:
        raise InvalidOptionError(f"{path} has no layer {requested_layer!r}; {remedy}")
    return matching_layers


def _iter_features(path: Path, layer: str) -> Iterator[tuple[int, Properties, bytes | None]]:
    """Yield each feature's id (the FID that a GIS displays), properties and WKB."""
    for offset in count(step=_PAGE_SIZE):
        metadata, feature_ids, geometries, columns = raw.read(
            path,
            layer,
            force_2d=True,
            return_fids=True,
            skip_features=offset,
            max_features=_PAGE_SIZE,
        )
        keys = list(map(normalize_field_name, metadata["fields"]))
        if geometries is None:
            geometries = [None] * len(feature_ids)
        for feature_id, wkb, *values in zip(
            feature_ids.tolist(), geometries, *(column.tolist() for column in columns), strict=True
        ):
            yield feature_id, dict(zip(keys, values, strict=True)), wkb
        if len(feature_ids) < _PAGE_SIZE:
            return
