import json
import shutil
import sqlite3
from contextlib import closing
from xml.etree import ElementTree

import numpy as np
import pytest
import rasterio
import shapely
from pycocotools.coco import COCO
from pyogrio import raw

import skysift
from skysift.formats.writers.vectors import write_layer
from skysift_core.errors import (
    EmptyImportError,
    InvalidArgumentError,
    InvalidPathError,
    OutputExistsError,
)
from tests.support import (
    GEOREFERENCED_PROFILE,
    build_coco,
    build_feature,
    generate_texture,
    get_stored_boxes,
    publish_random_model,
    write_geojson,
    write_json,
    write_raster,
)

SPECIAL_CHARACTERS = "=1+1 <b>&'\"$x"


def execute_sql(geopackage_path, statement):
    """Edit a GeoPackage, after dropping the spatial index triggers that need GDAL's functions."""
    with closing(sqlite3.connect(geopackage_path, isolation_level=None)) as database:
        for (trigger,) in database.execute(
            "SELECT name FROM sqlite_master WHERE name LIKE 'rtree%update%'"
        ).fetchall():
            database.execute(f"DROP TRIGGER {trigger}")
        database.execute(statement)


def build_submitted_tasks(batch_directory):
    tasks = json.loads((batch_directory / "tasks.json").read_text())
    for task in tasks:
        task["annotations"] = [
            {"result": prediction["result"]}
            for prediction in task["predictions"] or [{"result": []}]
        ]
    return tasks


@pytest.mark.parametrize("batch_format", ["qgis", "cvat", "label-studio"])
def test_prefills_become_labels_only_when_confirmed(client, scene, boxes, tmp_path, batch_format):
    batch_directory = tmp_path / "out"
    client.select(4, batch_directory, format=batch_format)
    label_path = {
        "qgis": batch_directory,
        "cvat": batch_directory / "cvat.zip",
        "label-studio": batch_directory / "tasks.json",
    }[batch_format]
    with pytest.raises(EmptyImportError):
        client.import_labels(
            label_path, batch_directory, all_reviewed=batch_format == "label-studio"
        )
    assert client.status()["pending"] == 4 and not get_stored_boxes(client)
    if batch_format == "label-studio":
        label_path = write_json(tmp_path / "export.json", build_submitted_tasks(batch_directory))
    assert client.import_labels(label_path, batch_directory, all_reviewed=True)["done"] == 4
    np.testing.assert_allclose(get_stored_boxes(client), boxes, atol=3)
    assert not client.import_labels(label_path, batch_directory, all_reviewed=True)["changed"]


def test_qgis_prefills_are_confirmed_only_by_status(client, scene, boxes, tmp_path):
    picks = client.select(4, tmp_path / "out", format="qgis")["picks"]
    geopackage_path = tmp_path / "out" / "batch.gpkg"
    metadata, _, [area], _ = raw.read(geopackage_path, "picks", where="col = 0 AND row = 0")
    left, _, right, top = shapely.from_wkb(area).bounds
    pixel_size = (right - left) / 64
    new_geometry = shapely.box(
        left + 5 * pixel_size, top - 50 * pixel_size, left + 15 * pixel_size, top - 40 * pixel_size
    )
    write_layer(
        geopackage_path, "labels", np.array([new_geometry]), {"class": ["Plane"]}, metadata["crs"]
    )
    assert client.import_labels(geopackage_path)["pending"] == len(picks)
    assert get_stored_boxes(client) == [(5, 40, 15, 50)]
    execute_sql(geopackage_path, "UPDATE picks SET status = 'Done' WHERE col = 64 AND row = 0")
    client.select(4, tmp_path / "out", format="qgis")
    assert client.import_labels(tmp_path / "out")["done"] == 1
    np.testing.assert_allclose(get_stored_boxes(client), [(5, 40, 15, 50), *boxes[1:]], atol=3)


def test_qgis_uses_contact_sheet_for_overlapping_scenes(client, tmp_path):
    client.add(
        [
            write_raster(
                tmp_path / f"{seed}.tif",
                generate_texture(64, 64, seed=seed),
                **GEOREFERENCED_PROFILE,
            )
            for seed in (1, 2)
        ],
        tile_size=64,
    )
    picks = client.select(2, tmp_path / "out", strategy="random", format="qgis")["picks"]
    new_geometry = np.array([shapely.box(128 + 5, -30, 128 + 25, -10)])
    write_layer(tmp_path / "out/batch.gpkg", "labels", new_geometry, {"class": ["plane"]})
    client.import_labels(tmp_path / "out", all_reviewed=True)
    actual = {
        labelled_scene.scene.name: [entry.shape.bounds for entry in labelled_scene.objects]
        for labelled_scene in client.snapshot().scenes
    }
    assert actual == {picks[0]["scene"]: [], picks[1]["scene"]: [(5, 10, 25, 30)]}


def test_label_studio_distinguishes_empty_skipped_and_unopened_tasks(client, pool, tmp_path):
    client.select(3, tmp_path / "out", strategy="random", format="label-studio")
    tasks = build_submitted_tasks(tmp_path / "out")
    tasks[1]["annotations"][0]["was_cancelled"] = True
    export = write_json(tmp_path / "export.json", tasks[:2])
    result = client.import_labels(export, tmp_path / "out", all_reviewed=True)
    assert (result["done"], result["skipped"], result["pending"]) == (1, 1, 1)
    assert sum(len(scene.areas) for scene in client.snapshot().scenes) == 1


def test_detector_regions_are_prefilled_with_boxes(client, pool, models, tmp_path):
    publish_random_model(models, "detect", threshold=0.3)
    batch = client.select(30, tmp_path / "out", strategy="real-entropy", format="cvat")
    document = json.loads((tmp_path / "out/annotations.json").read_text())
    assert document["annotations"] and not any(
        annotation["segmentation"] for annotation in document["annotations"]
    )
    edited_annotation = document["annotations"][0]
    edited_annotation["bbox"][2] += 4
    result = client.import_labels(write_json(tmp_path / "l.json", document), tmp_path / "out")
    chip_annotation_count = sum(
        annotation["image_id"] == edited_annotation["image_id"]
        for annotation in document["annotations"]
    )
    assert (result["done"], result["pending"]) == (1, batch["size"] - 1)
    assert chip_annotation_count <= result["objects"] < len(document["annotations"])


def test_dry_run_predicts_import_of_batch_without_prefills(client, scene, tmp_path):
    picks = client.select(4, tmp_path / "out", format="cvat", prefill=False)["picks"]
    assert not json.loads((tmp_path / "out/annotations.json").read_text())["annotations"]
    labels = write_json(
        tmp_path / "l.json", build_coco({picks[0]["chip"]: [(20, 20, 30, 30)]}, "ship")
    )
    previous_status = client.status()
    dry_run_result = client.import_labels(labels, tmp_path / "out", new_classes=True, dry_run=True)
    assert dry_run_result["new_classes"] == ["ship"] and client.status() == previous_status
    assert client.import_labels(labels, tmp_path / "out", new_classes=True) == dry_run_result


def test_special_characters_in_names_are_preserved(client, tmp_path):
    client.add(
        write_raster(tmp_path / f"{SPECIAL_CHARACTERS}.tif", **GEOREFERENCED_PROFILE),
        tile_size=64,
        classes=[SPECIAL_CHARACTERS],
    )
    for batch_format in ("qgis", "cvat", "label-studio"):
        client.select(1, tmp_path / "out", strategy="random", format=batch_format)
    project, config = (
        ElementTree.parse(tmp_path / "out" / name) for name in ("batch.qgs", "config.xml")
    )
    assert f"{SPECIAL_CHARACTERS}.tif" in [name.text for name in project.iter("layername")]
    assert SPECIAL_CHARACTERS in [option.get("value") for option in project.iter("Option")]
    assert json.loads((tmp_path / "out/labels.json").read_text())[0]["name"] == SPECIAL_CHARACTERS
    label_value = next(config.iter("Label")).get("value")
    [task] = build_submitted_tasks(tmp_path / "out")
    value = {"x": 40, "y": 40, "width": 10, "height": 10, "rectanglelabels": [label_value]}
    with rasterio.open(next((tmp_path / "out/chips").glob("*.png"))) as chip:
        size = {"original_width": chip.width, "original_height": chip.height}
    task["annotations"][0]["result"] = [{"type": "rectanglelabels", "value": value, **size}]
    result = client.import_labels(write_json(tmp_path / "l.json", [task]))
    assert "$" not in label_value and result["objects_by_class"] == {SPECIAL_CHARACTERS: 1}


@pytest.mark.parametrize("suffix", ["json", "gpkg"])
def test_export_round_trips_into_another_workspace(client, tmp_path, suffix):
    profiles = {
        "utm": GEOREFERENCED_PROFILE,
        "pixels": {},
        "web": GEOREFERENCED_PROFILE | {"crs": "EPSG:3857"},
        "partial": {},
        "empty": {},
    }
    paths = [
        write_raster(tmp_path / "s" / f"{name}.tif", **profile)
        for name, profile in profiles.items()
    ]
    boxes = {"utm.tif": [(5, 5, 30, 20)], "web.tif": [(7, 9, 11, 13)], "empty.tif": []}
    client.add(
        paths, write_json(tmp_path / "l.json", build_coco(boxes, SPECIAL_CHARACTERS)), tile_size=64
    )
    ring = shapely.box(10, 10, 60, 60) - shapely.box(20, 20, 30, 30)
    client.add(
        paths[1],
        write_geojson(
            tmp_path / "l.geojson", [build_feature(ring, SPECIAL_CHARACTERS, scene="pixels")]
        ),
    )
    client.import_labels(
        write_json(
            tmp_path / "l.json", build_coco({"partial.tif": [(1, 1, 9, 9)]}, SPECIAL_CHARACTERS)
        )
    )
    export_path = tmp_path / f"all.{suffix}"
    assert client.export(export_path)["objects"] == 4
    with pytest.raises(OutputExistsError):
        client.export(export_path)
    with skysift.Client(tmp_path / "other") as other_client:
        other_client.add(paths, export_path, tile_size=64)
        for expected, actual in zip(
            client.snapshot().scenes, other_client.snapshot().scenes, strict=True
        ):
            assert expected.areas == actual.areas
            for original, copy in zip(expected.objects, actual.objects, strict=True):
                assert original.class_name == copy.class_name
                assert (original.shape ^ copy.shape).area < 1e-3
    if suffix == "json":
        reference = COCO(export_path)
        assert [
            reference.annToMask(annotation).sum()
            for annotation in reference.anns.values()
            if annotation["segmentation"]
        ] == [2400]


def test_stale_copy_does_not_undo_correction(client, scene, boxes, tmp_path):
    client.select(4, tmp_path / "out", format="qgis")
    stale_copy = shutil.copy(tmp_path / "out/batch.gpkg", tmp_path / "older.gpkg")
    execute_sql(tmp_path / "out/batch.gpkg", "UPDATE picks SET status = 'done'")
    execute_sql(tmp_path / "out/batch.gpkg", "UPDATE labels SET class = 'ship'")
    client.import_labels(tmp_path / "out", new_classes=True)
    assert "older" in str(client.import_labels(stale_copy, tmp_path / "out")["notes"])
    assert client.status()["objects"] == {"plane": 0, "ship": len(boxes)}
    client.import_labels(stale_copy, tmp_path / "out", replace=True)
    assert client.status()["objects"] == {"plane": len(boxes), "ship": 0}


def test_unedited_batch_files_never_confirm_prefills(client, scene, tmp_path):
    for batch_format in ("cvat", "qgis"):
        client.select(2, tmp_path / batch_format, format=batch_format)
    with pytest.raises(InvalidPathError):
        client.import_labels(tmp_path / "cvat", all_reviewed=True)
    with pytest.raises(InvalidArgumentError, match=r"batch\.gpkg.*import"):
        client.add(scene, tmp_path / "qgis/batch.gpkg")
    renamed_text = (tmp_path / "cvat/annotations.json").read_text().replace("plane", "aircraft")
    (tmp_path / "renamed.json").write_text(renamed_text)
    with pytest.raises(EmptyImportError, match=r"pre-?filled"):
        client.import_labels(tmp_path / "renamed.json", tmp_path / "cvat", new_classes=True)
    assert client.status()["pending"] == 4 and not get_stored_boxes(client)
