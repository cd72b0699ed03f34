"""Round trips through real labelling tools. Each test runs only if a variable names its tool."""

import json
import os
import subprocess
import time
import urllib.request
import zipfile
from contextlib import suppress

import numpy as np
import pytest
import shapely
from PIL import Image

from tests.processes import find_unused_address
from tests.support import (
    GEOREFERENCED_PROFILE,
    UTM,
    build_feature,
    generate_texture,
    get_stored_boxes,
    publish_random_model,
    write_geojson,
    write_raster,
)

CLASSES = ["plane", "US$ <b>&'\"ship"]


def require_tool(variable):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable}")
    return os.environ[variable]


@pytest.fixture
def export_batch(client, models, tmp_path):
    """A function that exports a detector's batch, and returns its directory and prefill boxes."""

    def export_detections(format_name, profile=GEOREFERENCED_PROFILE):
        publish_random_model(models, "detect", threshold=0.3, classes=CLASSES)
        scene = write_raster(tmp_path / "a.tif", generate_texture(320, 100), **profile)
        client.add(scene, tile_size=64, classes=CLASSES)
        # Select tiles that are not adjacent, so that the import merges no boxes.
        areas = shapely.box([9, 139, 269], 70, [19, 149, 279], 80)
        if profile:
            areas = shapely.transform(areas, lambda xy: np.transpose(profile["transform"] @ xy.T))
        aoi = write_geojson(
            tmp_path / "aoi.json", [build_feature(area, scene="a") for area in areas], UTM
        )
        for batch_format in ("cvat", format_name):
            picks = client.select(3, tmp_path / "out", unit="tiles", format=batch_format, aoi=aoi)[
                "picks"
            ]
        boxes = []
        for annotation in json.loads((tmp_path / "out/annotations.json").read_text())[
            "annotations"
        ]:
            pick = picks[annotation["image_id"] - 1]
            x, y, width, height = annotation["bbox"]
            offset = (pick["chip_col"], pick["chip_row"])
            boxes.append(np.add((x, y, x + width, y + height), offset * 2))
        return tmp_path / "out", np.array(boxes)

    return export_detections


def assert_stored_boxes_close(client, boxes):
    distances = abs(np.array(get_stored_boxes(client))[:, None] - boxes).max(2)
    assert len(boxes) > 5 and max(distances.min(0).max(), distances.min(1).max()) < 0.5


def test_cvat_batch_round_trips_through_datumaro(client, export_batch, tmp_path):
    python = require_tool("SKYSIFT_TEST_DATUMARO")
    batch_directory, boxes = export_batch("cvat")
    zipfile.ZipFile(batch_directory / "cvat.zip").extractall(tmp_path / "0")
    script = (
        "import datumaro as dm\n"
        "dm.Dataset.import_from('0', 'coco_instances').export('1', 'datumaro', save_media=True)\n"
        "dm.Dataset.import_from('1', 'datumaro').export('2', 'coco_instances', save_media=True)"
    )
    subprocess.run([python, "-c", script], cwd=tmp_path, check=True)
    assert client.import_labels(tmp_path / "2", batch_directory, all_reviewed=True)["done"] == 3
    assert_stored_boxes_close(client, boxes)


@pytest.fixture
def label_studio(tmp_path):
    """A function that calls the API of a Label Studio server started for the test."""
    program = require_tool("SKYSIFT_TEST_LABEL_STUDIO")
    address = find_unused_address()
    settings = dict.fromkeys(["COLLECT_ANALYTICS", "LATEST_VERSION_CHECK"], "false") | {
        "SENTRY_DSN": "",
        "FRONTEND_SENTRY_DSN": "",
        "LABEL_STUDIO_BASE_DATA_DIR": str(tmp_path / "data"),
        "LOCAL_FILES_SERVING_ENABLED": "true",
        "LOCAL_FILES_DOCUMENT_ROOT": str(tmp_path),
    }
    options = f"--internal-host 127.0.0.1 --port {address.partition(':')[2]} --no-browser "
    options += "--username test@example.org --password only-a-test --user-token only-a-test "

    def call_api(path, body=None):
        headers = {"Authorization": "Token only-a-test", "Content-Type": "application/json"}
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"http://{address}{path}", content, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.read()

    command = [program, "start", *options.split(), "--enable-legacy-api-token"]
    with subprocess.Popen(command, env=os.environ | settings) as server:
        try:
            for _ in range(180):
                with suppress(OSError):
                    call_api("/health")
                    break
                time.sleep(1)
            yield call_api
        finally:
            server.kill()


def test_batch_round_trips_through_label_studio(client, label_studio, export_batch, tmp_path):
    batch_directory, boxes = export_batch("label-studio")
    config = {"title": "batch", "label_config": (batch_directory / "config.xml").read_text()}
    project = json.loads(label_studio("/api/projects", config))["id"]
    label_studio("/api/storages/localfiles", {"project": project, "path": str(batch_directory)})
    label_studio(
        f"/api/projects/{project}/import", json.loads((batch_directory / "tasks.json").read_text())
    )
    for task in json.loads(label_studio(f"/api/tasks?project={project}&fields=all"))["tasks"]:
        assert label_studio(task["data"]["image"]).startswith(b"\x89PNG")
        results = [result for prediction in task["predictions"] for result in prediction["result"]]
        label_studio(f"/api/tasks/{task['id']}/annotations", {"result": results})
    (tmp_path / "export.json").write_bytes(
        label_studio(f"/api/projects/{project}/export?exportType=JSON")
    )
    assert client.import_labels(tmp_path / "export.json", batch_directory)["done"] == 3
    assert_stored_boxes_close(client, boxes)


QGIS_SCRIPT = """
from qgis.core import *
from qgis.PyQt.QtCore import QSize
application = QgsApplication([], False)
application.initQgis()
project = QgsProject.instance()
assert project.read("batch.qgs")
layers = project.layerTreeRoot().layerOrder()
assert len(layers) == 3 and all(layer.isValid() for layer in layers)
labels, picks, _ = layers
widget = labels.editorWidgetSetup(labels.fields().indexOf("class"))
print([name for entry in widget.config()["map"] for name in entry.values()])
with edit(picks):
    for pick in picks.getFeatures():
        picks.changeAttributeValue(pick.id(), picks.fields().indexOf("status"), "done")
view = QgsMapSettings()
view.setLayers(layers)
view.setDestinationCrs(project.crs())
view.setExtent(pick.geometry().boundingBox())
view.setOutputSize(QSize(256, 256))
job = QgsMapRendererSequentialJob(view)
job.start()
job.waitForFinished()
job.renderedImage().save("view.png")
project.clear()
"""


@pytest.mark.parametrize("profile", [GEOREFERENCED_PROFILE, {}], ids=["georeferenced", "pixels"])
def test_batch_round_trips_through_qgis(client, export_batch, profile):
    python = require_tool("SKYSIFT_TEST_QGIS")
    batch_directory, boxes = export_batch("qgis", profile)
    environment = {"QT_QPA_PLATFORM": "offscreen", "HOME": str(batch_directory), "PATH": os.defpath}
    output = subprocess.check_output(
        [python, "-c", QGIS_SCRIPT], cwd=batch_directory, env=environment, text=True
    )
    assert output.strip() == str(CLASSES)
    assert len(Image.open(batch_directory / "view.png").getcolors(1 << 16)) > 2000
    assert client.import_labels(batch_directory)["done"] == 3
    assert_stored_boxes_close(client, boxes)
