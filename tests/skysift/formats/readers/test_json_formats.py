import json
from contextlib import suppress

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from skysift.formats.readers.dispatch import read_labels
from skysift.formats.readers.label_file import LabelOptions
from skysift_core.errors import (
    InvalidArgumentError,
    InvalidLabelError,
    LimitExceededError,
    MalformedFileError,
)
from tests.support import (
    build_coco,
    build_feature,
    generate_texture,
    get_stored_boxes,
    write_geojson,
    write_json,
    write_raster,
)

BOX = (10, 20, 40, 60)


@pytest.fixture
def add_labels(client, tmp_path):
    """A function that adds a 200 x 100 px scene with labels, and returns the stored shapes."""
    scene = write_raster(tmp_path / "a.tif", generate_texture(200, 100))

    def add_scene(labels, **options):
        client.add(scene, labels, **options)
        return [entry.shape for entry in client.snapshot().scenes[0].objects]

    return add_scene


def write_coco_annotation(tmp_path, **fields):
    document = build_coco({"a.tif": [BOX]})
    document["annotations"][0] |= fields
    return write_json(tmp_path / "l.json", document)


def test_coco_rotated_box_keeps_its_corners(add_labels, tmp_path):
    [shape] = add_labels(
        write_coco_annotation(tmp_path, bbox=[80, 40, 40, 20], attributes={"rotation": 45})
    )
    minor_offset, major_offset = 10 / 2**0.5, 30 / 2**0.5
    offsets = [
        (-major_offset, -minor_offset),
        (-minor_offset, -major_offset),
        (minor_offset, major_offset),
        (major_offset, minor_offset),
    ]
    np.testing.assert_allclose(sorted(shape.exterior.coords[:-1]), np.add(offsets, (100, 50)))


def test_coco_polygons_take_precedence_over_bbox(add_labels, tmp_path):
    rings = [[10, 20, 40, 20, 10, 60], [50, 50, 60, 50, 60, 60, 50, 60], [1, 1, 2, 2]]
    assert [
        shape.area for shape in add_labels(write_coco_annotation(tmp_path, segmentation=rings))
    ] == [700]


@pytest.mark.parametrize("compressed", [True, False])
def test_coco_rle_mask_keeps_its_hole(add_labels, tmp_path, compressed):
    mask = np.zeros((100, 200), np.uint8, order="F")
    mask[20:60, 10:40] = 1
    mask[30:40, 20:30] = 0
    runs = np.diff([0, *np.flatnonzero(np.diff(mask.ravel("F"))) + 1, mask.size]).tolist()
    counts = coco_mask.encode(mask)["counts"].decode() if compressed else runs
    [shape] = add_labels(
        write_coco_annotation(
            tmp_path, segmentation={"size": [100, 200], "counts": counts}, iscrowd=1
        )
    )
    assert (shape.bounds, shape.area) == (BOX, 1100)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_geojson_accepts_windows_encodings_and_3d_coordinates(
    client, add_labels, tmp_path, encoding
):
    shape_3d = shapely.force_3d(shapely.MultiPolygon([shapely.box(*BOX)]), 7)
    feature = build_feature(shape_3d) | {
        "properties": {"CLASS": " Avión ", "Scene": "D:\\img\\A.TIF"}
    }
    empty_row = {"type": "Feature", "properties": {"class": None}, "geometry": None}
    text = json.dumps({"features": [feature, empty_row]}, ensure_ascii=False, indent=1)
    (tmp_path / "l.JSON").write_text(text, encoding, newline="\r\n")
    add_labels(tmp_path / "l.JSON")
    assert get_stored_boxes(client) == [BOX] and client.status()["objects"] == {"Avión": 1}


def test_self_intersecting_polygon_is_repaired(add_labels, tmp_path):
    bow_tie = shapely.Polygon([(0, 0), (20, 20), (20, 0), (0, 20)])
    [shape] = add_labels(
        write_geojson(tmp_path / "l.geojson", [build_feature(bow_tie, scene="a.tif")])
    )
    assert shape.is_valid and shape.area == 200


def test_batch_geojson_may_contain_objects(client, pool, tmp_path):
    first_pick = client.select(2, tmp_path / "out", strategy="random")["picks"][0]
    document = json.loads((tmp_path / "out/batch.geojson").read_text())
    document["features"][0]["properties"]["status"] = "done"
    box = (
        first_pick["col"] + 5,
        first_pick["row"] + 5,
        first_pick["col"] + 20,
        first_pick["row"] + 20,
    )
    document["features"].append(build_feature(box, scene=first_pick["scene"], id=None, status=None))
    result = client.import_labels(
        write_json(tmp_path / "edited.geojson", document), tmp_path / "out"
    )
    assert (result["done"], result["pending"]) == (1, 1) and get_stored_boxes(client) == [box]


@pytest.mark.parametrize(
    ("fields", "error_class", "detail"),
    [
        ({"image_id": 9}, InvalidLabelError, "image_id 9"),
        ({"category_id": 9}, InvalidLabelError, "category_id 9"),
        ({"bbox": [1, 2, 3]}, InvalidLabelError, "'bbox'"),
        ({"bbox": [1, 2, float("nan"), 4]}, InvalidLabelError, "finite"),
        ({"bbox": [1, 2, "wide", 4]}, MalformedFileError, "'wide'"),
        ({"segmentation": {"size": [10**6, 10**6], "counts": ""}}, LimitExceededError, "1000000"),
    ],
)
def test_coco_error_names_the_annotation(add_labels, tmp_path, fields, error_class, detail):
    with pytest.raises(error_class, match=rf"l\.json, annotation 1: .*{detail}"):
        add_labels(write_coco_annotation(tmp_path, **fields))


@pytest.mark.parametrize(
    ("content", "detail"), [(b"", "line 1"), (b"[]", "geojson, coco"), (b'"\xe9"', "UTF-8")]
)
def test_json_without_labels_is_rejected(tmp_path, content, detail):
    (tmp_path / "l.json").write_bytes(content)
    with pytest.raises(MalformedFileError, match=detail):
        read_labels(tmp_path / "l.json", LabelOptions())


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda children: (
        st.lists(children, max_size=4) | st.dictionaries(st.text(max_size=3), children, max_size=2)
    ),
    max_leaves=6,
)


@settings(max_examples=300)
@given(st.data(), st.booleans(), JSON_VALUES)
def test_corrupt_json_is_read_or_rejected(tmp_path_factory, data, is_coco, replacement):
    document = (
        build_coco({"a.tif": [BOX]}) if is_coco else {"features": [build_feature(BOX)], "crs": "x"}
    )
    node = document = json.loads(json.dumps(document))
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not isinstance(node[key], dict | list) or not data.draw(st.integers(0, 3)):
            break
        node = node[key]
    node[key] = replacement
    path = write_json(tmp_path_factory.getbasetemp() / "damaged.json", document)
    with suppress(InvalidArgumentError):
        messages = read_labels(path, LabelOptions()).iter_messages()
        assert sum(len(message.objects) for message in messages) <= 4
