"""Measures the commands that import and export labels, with as many objects as xView has."""

import argparse
import json
import shutil
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import rasterio
from affine import Affine

from benchmarks.measurement import run_command

SCENE_SIZE = 3000
OBJECTS_PER_SCENE = 1000
CLASS_COUNT = 60
MIN_OBJECT_SIZE = 8
MAX_OBJECT_SIZE = 80
DEGREES_PER_PIXEL = 3e-6
SCENES_PER_ROW = 40


def build_transform(scene_index: int) -> Affine:
    """Return a scene's transform from pixels to degrees. The scenes form a grid without overlap."""
    row, column = divmod(scene_index, SCENES_PER_ROW)
    return Affine(DEGREES_PER_PIXEL, 0, 10 + 0.01 * column, 0, -DEGREES_PER_PIXEL, 45 + 0.01 * row)


def generate_objects(scene_count: int) -> Iterator[tuple[int, ...]]:
    """Yield each object's scene index, class id, left, top, right and bottom."""
    rng = np.random.default_rng(0)
    for scene_index in range(scene_count):
        corners = rng.integers(0, SCENE_SIZE - MAX_OBJECT_SIZE, (OBJECTS_PER_SCENE, 2))
        sizes = rng.integers(MIN_OBJECT_SIZE, MAX_OBJECT_SIZE, (OBJECTS_PER_SCENE, 2))
        class_ids = rng.integers(0, CLASS_COUNT, OBJECTS_PER_SCENE)
        for row in np.column_stack([class_ids, corners, corners + sizes]).tolist():
            yield scene_index, *row


def generate_features(scene_count: int, has_xview_properties: bool) -> Iterator[dict[str, Any]]:
    """Yield a GeoJSON feature for each object."""
    for feature_id, row in enumerate(generate_objects(scene_count)):
        scene_index, class_id, left, top, right, bottom = row
        transform = build_transform(scene_index)
        corners = (left, top), (left, bottom), (right, bottom), (right, top), (left, top)
        geometry = {"type": "Polygon", "coordinates": [[transform @ corner for corner in corners]]}
        properties: dict[str, Any] = {"class": class_id}
        if has_xview_properties:
            properties = {
                "bounds_imcoords": f"{left},{top},{right},{bottom}",
                "edited_by": "a-labeller",
                "cat_id": f"{scene_index:016X}",
                "type_id": class_id,
                "ingest_time": "2017/08/02 19:03:03.665+00",
                "index_right": scene_index,
                "image_id": f"{scene_index}.tif",
                "point_geom": f"{feature_id:050X}",
                "feature_id": feature_id,
                "grid_file": "Grid2.shp",
            }
        yield {"type": "Feature", "properties": properties, "geometry": geometry}


def write_empty_scenes(directory: Path, scene_count: int) -> None:
    directory.mkdir()
    for scene_index in range(scene_count):
        rasterio.open(
            directory / f"{scene_index}.tif",
            "w",
            driver="GTiff",
            width=SCENE_SIZE,
            height=SCENE_SIZE,
            count=3,
            dtype="uint8",
            crs="EPSG:4326",
            transform=build_transform(scene_index),
            sparse_ok=True,
            tiled=True,
        ).close()


def stream_json(path: Path, header: dict[str, Any], key: str, entries: Iterable[object]) -> None:
    """Write the JSON object `header` with `entries` under `key`, one entry at a time."""
    with path.open("w") as file:
        file.write(f'{json.dumps(header).removesuffix("}")}, "{key}": [')
        separator = "\n"
        for entry in entries:
            file.write(separator + json.dumps(entry))
            separator = ",\n"
        file.write("]}")


def write_geojson(directory: Path, scene_count: int, has_xview_properties: bool = False) -> Path:
    path = directory / "labels.json"
    features = generate_features(scene_count, has_xview_properties)
    stream_json(path, {"type": "FeatureCollection"}, "features", features)
    return path


def write_coco(directory: Path, scene_count: int) -> Path:
    path = directory / "labels.json"
    header = {
        "images": [{"id": index, "file_name": f"{index}.tif"} for index in range(scene_count)],
        "categories": [{"id": class_id, "name": str(class_id)} for class_id in range(CLASS_COUNT)],
    }
    annotations = (
        {"image_id": scene_index, "category_id": class_id, "bbox": [x, y, right - x, bottom - y]}
        for scene_index, class_id, x, y, right, bottom in generate_objects(scene_count)
    )
    stream_json(path, header, "annotations", annotations)
    return path


def write_csv(directory: Path, scene_count: int) -> Path:
    path = directory / "labels.csv"
    with path.open("w") as file:
        file.write("image,class,xmin,ymin,xmax,ymax\n")
        file.writelines(
            "{}.tif,{},{},{},{},{}\n".format(*row) for row in generate_objects(scene_count)
        )
    return path


LABEL_WRITERS = {
    "xview": partial(write_geojson, has_xview_properties=True),
    "geojson": write_geojson,
    "coco": write_coco,
    "csv": write_csv,
}


def measure_commands(directory: Path, scene_count: int, format_names: list[str]) -> None:
    """Add labels in each format, then export the last ones and import them into a new workspace."""
    scene_directory = directory / "scenes"
    workspace = directory / "workspace"
    write_empty_scenes(scene_directory, scene_count)
    for format_name in format_names:
        labels_path = LABEL_WRITERS[format_name](directory, scene_count)
        shutil.rmtree(workspace, ignore_errors=True)
        run = run_command("add", scene_directory, "--labels", labels_path, "-w", workspace)
        megabytes = labels_path.stat().st_size / 1e6
        print(
            f"add {run.result['objects']:,} from {format_name} ({megabytes:.0f} MB): {run}",
            flush=True,
        )
        labels_path.unlink()

    export_path = directory / "labels.gpkg"
    run = run_command("export", export_path, "-w", workspace)
    print(f"export as a GeoPackage: {run}", flush=True)
    shutil.rmtree(workspace)
    run_command("add", scene_directory, "-w", workspace)
    run = run_command("import", export_path, "-w", workspace)
    print(f"import {run.result['objects']:,} from that GeoPackage: {run}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--objects", type=int, nargs="+", default=[100_000, 1_000_000], help="the object counts"
    )
    parser.add_argument("--formats", nargs="+", choices=LABEL_WRITERS, default=list(LABEL_WRITERS))
    options = parser.parse_args()
    for object_count in options.objects:
        with TemporaryDirectory() as directory:
            measure_commands(Path(directory), object_count // OBJECTS_PER_SCENE, options.formats)


if __name__ == "__main__":
    main()
