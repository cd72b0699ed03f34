"""Batch writer for QGIS: a GeoPackage to edit, VRT mosaics of the chips, and a project file.

Chips are displayed at their map positions if possible, and otherwise on a contact sheet.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import shapely
from affine import Affine

from skysift.formats.contact_sheet import compute_sheet_offsets
from skysift.formats.registry import BATCH_FORMATS
from skysift.formats.writers.batch_export import (
    BatchExport,
    get_area_window,
    get_chip_window,
    get_instructions,
)
from skysift.formats.writers.qgis_project import RasterLayer, build_project_xml
from skysift.formats.writers.vectors import Columns, get_common_crs, write_layer
from skysift.results import PickResult
from skysift_core.imagery.georeferencing import transform_shapes_to_map
from skysift_core.imagery.grid import Window
from skysift_core.runtime.atomic_write import open_atomic_path, write_atomically

_FILE_NAMES = BATCH_FORMATS["qgis"].file_names
_PICK_COLUMNS = (
    *("id", "status", "rank", "kind", "scene", "score", "reason"),
    *("col", "row", "width", "height"),
    *("chip_col", "chip_row", "chip_width", "chip_height"),
)

type _CanvasTransform = Callable[[PickResult, np.ndarray], np.ndarray]
"""Transforms shapes from the pixels of a pick's scene to the project's coordinates."""


def write_qgis(export: BatchExport) -> None:
    """Write the mosaics, and the GeoPackage and the project where they are missing."""
    geopackage_path, project_path = (export.directory / name for name in _FILE_NAMES)
    picks = export.picks
    crs = _select_map_crs(export)
    columns = _build_pick_columns(picks)
    to_canvas: _CanvasTransform
    if crs:
        raster_layers = _write_scene_mosaics(export)
        to_canvas = partial(_transform_to_map, export, crs)
    else:
        offsets = dict(zip(columns["id"], compute_sheet_offsets(picks), strict=True))
        columns["sheet_col"], columns["sheet_row"] = zip(*offsets.values(), strict=True)
        raster_layers = [_write_sheet_mosaic(export, offsets)]
        to_canvas = partial(_transform_to_sheet, offsets)
    areas = np.concatenate(
        [to_canvas(pick, np.array([shapely.box(*get_area_window(pick).bounds)])) for pick in picks]
    )
    if not geopackage_path.exists():
        shapes, prefill_columns = _build_prefill_layer(export, to_canvas, is_on_map=bool(crs))
        with open_atomic_path(geopackage_path) as temp_path:
            write_layer(temp_path, "labels", shapes, prefill_columns, crs)
            write_layer(temp_path, "picks", areas, columns, crs)
    if not project_path.exists():
        # The project opens on the first pick, with a margin of half its size.
        extent = areas[0].buffer(areas[0].length / 8).bounds
        xml = build_project_xml(geopackage_path.name, crs, raster_layers, export.classes, extent)
        write_atomically(project_path, xml)


def _build_pick_columns(picks: Sequence[PickResult]) -> dict[str, Sequence[Any]]:
    rows = [dict(pick, task=get_instructions(pick)) for pick in picks]
    return {name: [row[name] for row in rows] for name in (*_PICK_COLUMNS, "task")}


def _transform_to_map(
    export: BatchExport, crs: str, pick: PickResult, shapes: np.ndarray
) -> np.ndarray:
    return transform_shapes_to_map(shapes, export.scenes[pick["scene"]], crs)


def _transform_to_sheet(
    offsets: Mapping[str, tuple[int, int]], pick: PickResult, shapes: np.ndarray
) -> np.ndarray:
    """Clip `shapes` to the pick's chip, and move them to its position on the sheet, with y up."""
    chip = get_chip_window(pick)
    shift = np.subtract(offsets[pick["id"]], (chip.col, chip.row))
    clipped_shapes = shapely.buffer(shapely.intersection(shapes, shapely.box(*chip.bounds)), 0)
    return np.asarray(shapely.transform(clipped_shapes, lambda points: (points + shift) * (1, -1)))


def _select_map_crs(export: BatchExport) -> str:
    """Return the project's CRS, or "" if a scene has none or chips of different scenes overlap."""
    scenes = list(export.scenes.values())
    if not all(scene.crs for scene in scenes):
        return ""
    crs = get_common_crs(scenes)
    footprint_arrays = []
    for pick in export.picks:
        # Shrink each chip by a pixel, so that adjacent chips do not intersect.
        interior = shapely.box(*get_chip_window(pick).bounds).buffer(-1, join_style="mitre")
        footprint_arrays.append(_transform_to_map(export, crs, pick, np.array([interior])))
    footprints = np.concatenate(footprint_arrays)
    scene_names = np.array([pick["scene"] for pick in export.picks])
    first_indices, second_indices = shapely.STRtree(footprints).query(footprints, "intersects")
    return "" if (scene_names[first_indices] != scene_names[second_indices]).any() else crs


def _build_prefill_layer(
    export: BatchExport, to_canvas: _CanvasTransform, is_on_map: bool
) -> tuple[np.ndarray, Columns]:
    """Return the prefills' shapes and columns. On a map, an object of two picks appears once."""
    rows = {}
    for pick in export.picks:
        if prefills := export.prefills.get(pick["id"]):
            scope = pick["scene"] if is_on_map else pick["id"]
            shapes = to_canvas(pick, np.array([scene_object.shape for scene_object, _ in prefills]))
            for (scene_object, score), shape in zip(prefills, shapes, strict=True):
                if not shape.is_empty:
                    rows[scope, scene_object] = shape, scene_object.class_name, score
    shapes, class_names, scores = np.array(list(rows.values()), object).reshape(-1, 3).T
    return shapes, {"class": class_names, "predicted": scores.astype(float)}


def _write_scene_mosaics(export: BatchExport) -> list[RasterLayer]:
    windows_by_scene: defaultdict[str, dict[str, Window]] = defaultdict(dict)
    for pick in export.picks:
        windows_by_scene[pick["scene"]][pick["id"]] = get_chip_window(pick)
    layers = []
    for mosaic_id, (scene_name, windows) in enumerate(windows_by_scene.items(), 1):
        scene = export.scenes[scene_name]
        path = _write_mosaic(export, mosaic_id, windows, scene.crs, Affine(*scene.transform))
        layers.append(RasterLayer(scene.name, path, scene.crs))
    return layers


def _write_sheet_mosaic(export: BatchExport, offsets: Mapping[str, tuple[int, int]]) -> RasterLayer:
    windows = {
        pick["id"]: Window(*offsets[pick["id"]], pick["chip_width"], pick["chip_height"])
        for pick in export.picks
    }
    path = _write_mosaic(export, 0, windows, crs="", transform=Affine.scale(1, -1))
    return RasterLayer("chips", path, crs="")


def _write_mosaic(
    export: BatchExport, mosaic_id: int, windows: Mapping[str, Window], crs: str, transform: Affine
) -> str:
    """Write an RGBA VRT of the chips, and return its path relative to the batch directory.

    `windows` gives each chip's position by pick id. The mosaic is transparent between the chips.
    """
    width, height = np.max([window.bounds[2:] for window in windows.values()], axis=0)
    root = Element("VRTDataset", rasterXSize=str(width), rasterYSize=str(height))
    SubElement(root, "SRS").text = crs
    SubElement(root, "GeoTransform").text = ", ".join(map(repr, transform.to_gdal()))
    for band_number, colour in enumerate(("Red", "Green", "Blue", "Alpha"), 1):
        band = SubElement(root, "VRTRasterBand", dataType="Byte", band=str(band_number))
        SubElement(band, "ColorInterp").text = colour
        for pick_id, window in windows.items():
            size = {"xSize": str(window.width), "ySize": str(window.height)}
            source = SubElement(band, "ComplexSource")
            SubElement(source, "SourceFilename", relativeToVRT="1").text = f"{pick_id}.png"
            SubElement(source, "SourceBand").text = str(min(band_number, 3))
            SubElement(source, "SrcRect", size, xOff="0", yOff="0")
            SubElement(source, "DstRect", size, xOff=str(window.col), yOff=str(window.row))
            if colour == "Alpha":  # Chips have no alpha band, so scale the blue band to 255.
                SubElement(source, "ScaleOffset").text = "255"
                SubElement(source, "ScaleRatio").text = "0"
    relative_path = f"chips/mosaic-{mosaic_id}.vrt"
    (export.directory / "chips").mkdir(exist_ok=True)
    write_atomically(export.directory / relative_path, tostring(root))
    return relative_path
