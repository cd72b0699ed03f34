"""Incremental writers for features on scenes, as a GeoPackage or as GeoJSON."""

import json
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, override

import numpy as np
import shapely

from skysift_core.errors import InvalidPathError, OutputExistsError
from skysift_core.imagery.georeferencing import (
    LON_LAT,
    is_same_crs,
    parse_crs,
    transform_shapes_to_map,
)
from skysift_core.imagery.scene import Scene
from skysift_core.runtime.atomic_write import open_atomic_path
from skysift_core.snapshot import SceneObject

GEOPACKAGE_SUFFIXES = (".gpkg",)
GEOJSON_SUFFIXES = (".geojson",)
_MAX_BUFFERED_FEATURES = 20_000

type Columns = Mapping[str, Sequence[Any] | np.ndarray]
"""Attribute values by field name, with one value per feature."""


def get_common_crs(scenes: Sequence[Scene]) -> str:
    """Return the georeferenced scenes' CRS, `LON_LAT` if they differ, or "" if there are none."""
    crs_list = list(dict.fromkeys(scene.crs for scene in scenes if scene.crs))
    if not crs_list:
        return ""
    return crs_list[0] if all(is_same_crs(crs_list[0], crs) for crs in crs_list) else LON_LAT


def write_layer(
    path: Path, layer: str, shapes: np.ndarray | None, columns: Columns, crs: str = ""
) -> None:
    """Append rows to a GeoPackage layer, creating the file and the layer if needed.

    If `shapes` is None, the layer is a table without geometry.
    """
    from pyogrio import errors, raw  # Deferred, because it loads its own copy of GDAL.

    arrays = [np.asarray(values) for values in columns.values()]
    # A fixed-width string dtype would limit the length of the values that a labeller can enter.
    arrays = [array.astype(object) if array.dtype.kind == "U" else array for array in arrays]
    try:
        with warnings.catch_warnings(action="ignore"):  # pyogrio warns if a layer has no CRS.
            raw.write(
                path,
                None if shapes is None else shapely.to_wkb(shapes),
                arrays,
                list(columns),
                layer=layer,
                driver="GPKG",
                geometry_type=None if shapes is None else "MultiPolygon",
                promote_to_multi=shapes is not None,
                crs=crs or None,
                append=path.exists(),
                dataset_options={"VERSION": "1.3"},
            )
    except (errors.DataSourceError, errors.DataLayerError) as error:
        raise OSError(0, " ".join(str(error).split())[:200], str(path)) from None


class VectorWriter(ABC):
    """Writes features in map coordinates, or in pixels if their scene has no CRS."""

    def add_features(self, layer: str, scene: Scene, shapes: np.ndarray, columns: Columns) -> None:
        """Add `shapes`, given in the pixels of `scene`, with `columns` and a "scene" column."""
        crs = self._get_output_crs(scene) if scene.crs else ""
        if crs:
            shapes = transform_shapes_to_map(shapes, scene, crs)
        scene_names = np.full(len(shapes), scene.name, object)
        self._write_features(layer, crs, shapes, {**columns, "scene": scene_names})

    def add_objects(
        self, layer: str, scene: Scene, objects: Sequence[SceneObject], **columns: np.ndarray
    ) -> None:
        """Add `objects` as features with a "class" column, followed by `columns`."""
        shapes = np.array([scene_object.shape for scene_object in objects], object)
        class_names = np.array([scene_object.class_name for scene_object in objects], object)
        self.add_features(layer, scene, shapes, {"class": class_names, **columns})

    @abstractmethod
    def _get_output_crs(self, scene: Scene) -> str: ...

    @abstractmethod
    def _write_features(
        self, layer: str, crs: str, shapes: np.ndarray, columns: Columns
    ) -> None: ...


class GeoPackageWriter(VectorWriter):
    """Writes each scene in its own CRS, with one layer per CRS: "labels", "labels_2" and so on."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._crs_list: list[str] = []
        self._buffers: dict[tuple[str, int], list[tuple[np.ndarray, Columns]]] = defaultdict(list)
        self._buffered_count = 0

    @override
    def _get_output_crs(self, scene: Scene) -> str:
        return scene.crs

    @override
    def _write_features(self, layer: str, crs: str, shapes: np.ndarray, columns: Columns) -> None:
        self._buffers[layer, self._register_crs(crs)].append((shapes, columns))
        self._buffered_count += len(shapes)
        if self._buffered_count > _MAX_BUFFERED_FEATURES:
            self.flush()

    def _register_crs(self, crs: str) -> int:
        """Return the index of `crs` or its equivalent in `_crs_list`, appending it if it is new."""
        for index, registered_crs in enumerate(self._crs_list):
            if crs == registered_crs or (
                crs and registered_crs and is_same_crs(crs, registered_crs)
            ):
                return index
        self._crs_list.append(crs)
        return len(self._crs_list) - 1

    def flush(self) -> None:
        """Write the buffered features to the file."""
        for (layer, crs_index), chunks in self._buffers.items():
            shape_arrays, tables = zip(*chunks, strict=True)
            columns = {
                name: np.concatenate([table[name] for table in tables]) for name in tables[0]
            }
            layer_name = f"{layer}_{crs_index + 1}" if crs_index else layer
            crs = self._crs_list[crs_index]
            write_layer(self.path, layer_name, np.concatenate(shape_arrays), columns, crs)
        self._buffers.clear()
        self._buffered_count = 0


class _GeoJsonWriter(VectorWriter):
    """Writes one feature per line. GeoJSON has no layers, and one CRS for all scenes."""

    def __init__(self, stream: TextIO, crs: str) -> None:
        self._stream = stream
        self._crs = crs
        self._separator = ""
        stream.write(f'{{"type": "FeatureCollection", {_format_crs_member(crs)}"features": [')

    @override
    def _get_output_crs(self, scene: Scene) -> str:
        return self._crs

    @override
    def _write_features(self, layer: str, crs: str, shapes: np.ndarray, columns: Columns) -> None:
        geometries = shapely.to_geojson(shapely.orient_polygons(shapes))
        rows = zip(*(np.asarray(values).tolist() for values in columns.values()), strict=True)
        for geometry, row in zip(geometries, rows, strict=True):
            properties = json.dumps(dict(zip(columns, row, strict=True)))
            feature = f'{{"type": "Feature", "properties": {properties}, "geometry": {geometry}}}'
            self._stream.write(f"{self._separator}\n{feature}")
            self._separator = ","

    def write_footer(self) -> None:
        self._stream.write("\n]}\n")


def _format_crs_member(crs: str) -> str:
    """Return the JSON text of the 'crs' member with its comma, or "" for GeoJSON's default CRS."""
    if not crs or is_same_crs(crs, LON_LAT):
        return ""
    epsg_code = parse_crs(crs).to_epsg(confidence_threshold=100)
    name = f"urn:ogc:def:crs:EPSG::{epsg_code}" if epsg_code else crs
    return f'"crs": {json.dumps({"type": "name", "properties": {"name": name}})}, '


def require_new_file(path: Path, suffixes: Sequence[str], overwrite: bool) -> None:
    """Check that `path` has one of `suffixes` and may be written, and create its directory."""
    if path.suffix.lower() not in suffixes:
        raise InvalidPathError(f"{path} has an unsupported suffix; use {' or '.join(suffixes)}")
    if path.exists() and not overwrite:
        raise OutputExistsError(f"{path} already exists; choose another name, or set `overwrite`")
    path.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def open_geopackage_writer(path: Path) -> Iterator[GeoPackageWriter]:
    """Yield a writer for a GeoPackage that atomically replaces `path` if the block succeeds."""
    with open_atomic_path(path) as temp_path:
        writer = GeoPackageWriter(temp_path)
        yield writer
        writer.flush()
        # SQLite would replay the write-ahead log of the replaced file into the new one.
        for suffix in ("-wal", "-shm"):
            Path(f"{path}{suffix}").unlink(missing_ok=True)


@contextmanager
def open_vector_writer(path: Path, scenes: Sequence[Scene]) -> Iterator[VectorWriter]:
    """Yield an atomic writer for features on `scenes`, in the format that the suffix selects."""
    if path.suffix.lower() in GEOPACKAGE_SUFFIXES:
        with open_geopackage_writer(path) as geopackage_writer:
            yield geopackage_writer
        return
    with open_atomic_path(path) as temp_path, temp_path.open("w") as stream:
        writer = _GeoJsonWriter(stream, get_common_crs(scenes))
        yield writer
        writer.write_footer()
