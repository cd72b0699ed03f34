"""Real exports of other tools, compared with positions computed independently of the readers."""

import csv
import json

import numpy as np
import pytest
import rasterio
import shapely
from pyogrio import raw
from rasterio.warp import transform_geom
from rasterio.windows import Window
from shapely.geometry import mapping, shape

from skysift.formats.writers.batch_export import get_area_window
from skysift_core.errors import InvalidCrsError
from tests.support import DATA_DIRECTORY, needs_data, write_raster

pytestmark = needs_data
FORMATS = DATA_DIRECTORY / "label_formats"
GEOTIFFS = DATA_DIRECTORY / "geotiff_samples"


def get_boxes_by_scene(client):
    return {
        labelled_scene.scene.name: [entry.shape.bounds for entry in labelled_scene.objects]
        for labelled_scene in client.snapshot().scenes
    }


def assert_boxes_close(actual, expected, tolerance=0.01):
    assert len(actual) == len(expected)
    if expected:
        distances = abs(np.array(actual)[:, None] - np.array(expected, float)).max(2)
        assert max(distances.min(0).max(), distances.min(1).max()) <= tolerance


def compute_clipped_bounds(points, width, height):
    polygon = shapely.make_valid(shapely.Polygon(np.reshape(points, (-1, 2))), method="structure")
    return polygon.intersection(shapely.box(0, 0, width, height)).bounds


@pytest.mark.parametrize(
    ("scenes", "labels", "object_count"),
    [
        ("airbus_aircraft/images", "airbus_aircraft/annotations.json", 2567),
        ("nwpu_vhr10/images", "nwpu_vhr10/annotations.json", 3921),
        ("label_formats/cvat_coco", "label_formats/cvat_coco", 1),
        ("label_formats/roboflow_coco", "label_formats/roboflow_coco", None),
        ("geotiff_samples/deepforest", "geotiff_samples/deepforest/coco_sample_file.json", 6),
    ],
)
def test_coco_samples_match_annotations(client, scenes, labels, object_count):
    result = client.add(DATA_DIRECTORY / scenes, DATA_DIRECTORY / labels)
    actual = get_boxes_by_scene(client)
    source = (
        DATA_DIRECTORY / labels
        if labels.endswith("json")
        else next((DATA_DIRECTORY / labels).rglob("*.json"))
    )
    document = json.loads(source.read_bytes())
    assert result["objects"] + result["labels_of_other_images"] == len(document["annotations"])
    assert result["objects"] == object_count or len(actual) == 6
    for image in (image for image in document["images"] if image["file_name"] in actual):
        expected = set()
        for annotation in document["annotations"]:
            if annotation["image_id"] != image["id"]:
                continue
            left, top, width, height = annotation["bbox"]
            right, bottom = left + width, top + height
            box_ring = [left, top, right, top, right, bottom, left, bottom]
            rings = annotation.get("segmentation") or [box_ring]
            parts = [
                compute_clipped_bounds(ring, image["width"], image["height"])
                for ring in rings
                if len(ring) > 4
            ]
            expected.add((*np.nanmin(parts, 0)[:2], *np.nanmax(parts, 0)[2:], str(rings)))
        assert_boxes_close(actual[image["file_name"]], [box[:4] for box in expected], tolerance=1)


def test_yolo_sample_matches_annotations(client):
    directory = FORMATS / "cvat_yolo"
    result = client.add(directory, directory, class_names="airplane,boat,ship,car")
    assert (result["objects"], result["reviewed_scenes"], result["unreviewed_scenes"]) == (40, 4, 1)
    for labelled_scene in client.snapshot().scenes:
        rows = np.loadtxt(directory / labelled_scene.scene.name.replace("jpg", "txt"), ndmin=2)[
            :, 1:
        ]
        rows *= (labelled_scene.scene.width, labelled_scene.scene.height) * 2
        expected = np.c_[rows[:, :2] - rows[:, 2:] / 2, rows[:, :2] + rows[:, 2:] / 2]
        assert_boxes_close(
            [entry.shape.bounds for entry in labelled_scene.objects], expected.tolist()
        )


def test_dota_sample_matches_annotations(client):
    assert client.add(FORMATS / "dota_txt", FORMATS / "dota_txt")["objects"] == 536 + 64
    for labelled_scene in client.snapshot().scenes:
        scene = labelled_scene.scene
        path = FORMATS / "dota_txt" / "labelTxt" / scene.name.replace("png", "txt")
        corners = np.loadtxt(path, skiprows=2, usecols=range(8))
        expected = [compute_clipped_bounds(row, scene.width, scene.height) for row in corners]
        assert_boxes_close([entry.shape.bounds for entry in labelled_scene.objects], expected)


@pytest.mark.parametrize("suffix", ["csv", "xml"])
def test_deepforest_csv_and_voc_match_annotations(client, suffix):
    client.add(GEOTIFFS / "deepforest/OSBS_029.tif", GEOTIFFS / f"deepforest/OSBS_029.{suffix}")
    with (GEOTIFFS / "deepforest/OSBS_029.csv").open() as table:
        expected = [row[1:5] for row in csv.reader(table)][1:]
    assert len(expected) == 61
    assert_boxes_close(get_boxes_by_scene(client)["OSBS_029.tif"], expected)


@pytest.mark.parametrize(
    ("scenes", "labels", "crs"),
    [
        ("solaris/sample_geotiff.tif", "solaris/geotiff_labels.geojson", None),
        ("solaris/*custom_proj.tif", "solaris/geotiff_custom_proj_labels.geojson", "scene"),
        ("solaris/rastertile*/*.tif", "solaris/nebraska_wgs84_with_nodata_labels.geojson", None),
        ("deepforest/australia.tif", "deepforest/australia.shp", None),
    ],
)
def test_vector_samples_match_reprojected_features(client, scenes, labels, crs):
    paths = sorted(GEOTIFFS.glob(scenes))
    if crs:
        with pytest.raises(InvalidCrsError, match="`crs`"):
            client.add(paths, GEOTIFFS / labels, default_class="thing")
    client.add(paths, GEOTIFFS / labels, default_class="thing", crs=crs)
    actual = get_boxes_by_scene(client)
    metadata, _, wkbs, _ = raw.read(GEOTIFFS / labels)
    assert sum(map(len, actual.values())) >= len(wkbs)
    for path in paths:
        with rasterio.open(path) as raster:
            shapes = [mapping(geometry) for geometry in shapely.from_wkb(wkbs)]
            projected = map(
                shape, shapes if crs else transform_geom(metadata["crs"], raster.crs, shapes)
            )
            to_pixels = (~raster.transform).to_shapely()
            extent = shapely.box(0, 0, raster.width, raster.height)
        clipped = [
            shapely.affinity.affine_transform(geometry, to_pixels).intersection(extent)
            for geometry in projected
        ]
        assert_boxes_close(
            actual.get(path.name, []),
            [geometry.bounds for geometry in clipped if geometry.area > 1],
        )


@pytest.mark.parametrize(
    ("name", "object_count"), [("data", 4), ("data_obb", 25), ("data_polygons", 1)]
)
def test_label_studio_samples_match_annotations(client, tmp_path, name, object_count):
    path = FORMATS / "label_studio_json" / f"{name}.json"
    expected = {}
    for task in json.loads(path.read_bytes()):
        results = task["annotations"][-1]["result"]
        width, height = results[0]["original_width"], results[0]["original_height"]
        scene = tmp_path / "s" / f"{task['data']['image'][1:]}.tif"
        write_raster(scene, np.ones((1, height, width), np.uint8))
        for value in (result["value"] for result in results):
            polygon = shapely.Polygon(np.reshape(value.get("points", []), (-1, 2)))
            if "x" in value:
                x, y = value["x"], value["y"]
                polygon = shapely.box(x, y, x + value["width"], y + value["height"])
            polygon = shapely.affinity.scale(polygon, width / 100, height / 100, origin=(0, 0))
            polygon = shapely.affinity.rotate(polygon, value.get("rotation", 0), polygon.bounds[:2])
            expected.setdefault(scene.name, []).append(
                compute_clipped_bounds(polygon.exterior.coords, width, height)
            )
    assert client.add(tmp_path / "s", path)["objects"] == object_count
    for scene, boxes in get_boxes_by_scene(client).items():
        assert_boxes_close(boxes, expected[scene])


def test_xview_sample_matches_pixel_boxes(client, tmp_path):
    labels, names = sorted((FORMATS / "xview_geojson").iterdir())
    properties = [feature["properties"] for feature in json.loads(labels.read_bytes())["features"]]
    scene = write_raster(tmp_path / "2355.tif", np.ones((1, 3200, 3200), np.uint8))
    assert client.add(scene, labels, class_names=names)["objects_by_class"] == {"Building": 2}
    assert_boxes_close(
        get_boxes_by_scene(client)["2355.tif"],
        [entry["bounds_imcoords"].split(",") for entry in properties],
    )


@pytest.mark.parametrize(
    "path",
    sorted(GEOTIFFS.glob("*/*.tif")) + sorted(GEOTIFFS.glob("*/pre*/*")),
    ids=lambda path: path.name,
)
def test_geotiff_samples_give_georeferenced_chips_with_contrast(client, tmp_path, path):
    client.add(path, tile_size=128)
    [pick] = client.select(1, tmp_path / "out", strategy="random", format="qgis")["picks"]
    with rasterio.open(tmp_path / "out/chips/mosaic-1.vrt") as chips, rasterio.open(path) as scene:
        assert chips.crs == scene.crs and chips.transform.almost_equals(scene.transform)
        pixels = chips.read([1, 2, 3], window=Window(*get_area_window(pick)))
    assert np.ptp(pixels) > 30
