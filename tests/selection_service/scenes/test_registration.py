"""Adding scenes, with and without labels."""

import shutil

import numpy as np
import pytest
import shapely
from affine import Affine
from rasterio.warp import transform

from skysift_core.errors import (
    AmbiguousLabelsError,
    IncompatibleSceneError,
    InvalidCrsError,
    InvalidLabelError,
    SettingsConflictError,
    SplitConflictError,
    UnknownClassError,
    UnmatchedLabelsError,
    UnreadableSceneError,
)
from tests.support import (
    GEOREFERENCED_PROFILE,
    UTM,
    build_coco,
    build_feature,
    generate_texture,
    get_stored_boxes,
    write_geojson,
    write_json,
    write_raster,
)

BOX = (10, 20, 40, 60)
GEOTRANSFORM = GEOREFERENCED_PROFILE["transform"]


def build_map_feature(box, geotransform=GEOTRANSFORM, crs=UTM, scene_crs=UTM):
    """Return a feature in `crs` for a `box` in the pixels of a georeferenced scene."""

    def project_points(points):
        return np.column_stack(transform(scene_crs, crs, *(geotransform @ tuple(points.T))))

    return build_feature(shapely.transform(shapely.box(*box), project_points))


def write_shifted_scene(path, col_offset=0, row_offset=0):
    geotransform = GEOTRANSFORM @ Affine.translation(col_offset, row_offset)
    return write_raster(path, crs=UTM, transform=geotransform)


def write_coco(directory, boxes_by_image, class_name="plane"):
    return write_json(directory / "labels.json", build_coco(boxes_by_image, class_name))


def get_held_out_names(client):
    return [scene["name"] for scene in client.scenes() if scene["split"] != "pool"]


def test_adding_a_scene_again_or_a_copy_changes_nothing(client, tmp_path):
    scene_path = write_raster(tmp_path / "test/a.tif")
    labels = write_coco(tmp_path, {"a.tif": [BOX]})
    client.add(scene_path, labels, split="test")
    expected_state = client.status(), client.snapshot()
    shutil.copytree(tmp_path / "test", tmp_path / "copies")
    assert client.add(scene_path, labels, split="test")["already_known"] == 1
    assert client.add(tmp_path / "copies")["added"] == 0
    assert (client.status(), client.snapshot()) == expected_state
    with pytest.raises(SplitConflictError):
        client.add(scene_path, split="pool")


def test_renamed_or_moved_test_scene_does_not_join_the_pool(client, tmp_path):
    labels = write_coco(tmp_path, {"a.tif": [BOX]})
    client.add(write_raster(tmp_path / "test/a.tif"), labels, split="test")
    shutil.copy(tmp_path / "test/a.tif", tmp_path / "a (1).tif")
    assert client.add(tmp_path / "a (1).tif")["added"] == 0
    (tmp_path / "test").rename(tmp_path / "moved")
    assert "moved" in client.add(tmp_path / "moved", labels)["notes"][0]
    [scene] = client.scenes()
    assert (scene["split"], scene["path"]) == ("test", str(tmp_path / "moved/a.tif"))


def test_tiles_that_overlap_a_test_scene_are_not_selected(client, tmp_path):
    [x], [y] = transform(UTM, "EPSG:3857", [500_000 + 70], [5_000_000 + 100])
    overlapping_path = write_raster(
        tmp_path / "t.tif", crs="EPSG:3857", transform=Affine(2, 0, x, 0, -2, y)
    )
    adjacent_path = write_shifted_scene(tmp_path / "u.tif", row_offset=256)
    client.add([overlapping_path, adjacent_path], split="test", tile_size=64)
    client.add(write_raster(tmp_path / "a.tif", **GEOREFERENCED_PROFILE))
    batch = client.select(16, strategy="random")
    assert sorted(pick["col"] for pick in batch["picks"]) == [0] * 4 + [64] * 4
    assert "8 tiles" in batch["notes"][0]


def test_scene_does_not_receive_the_labels_of_another_with_the_same_name(client, tmp_path):
    labels = write_coco(tmp_path, {"first/1.tif": [BOX], "pool/2.tif": []})
    for seed, name in enumerate(["first/1.tif", "pool/1.tif", "pool/2.tif"]):
        write_raster(tmp_path / name, generate_texture(seed=seed))
    client.add(tmp_path / "first", labels)
    result = client.add(tmp_path / "pool", labels)
    assert (result["unreviewed_scenes"], result["labels_of_other_images"]) == (1, 1)


def test_label_across_an_edge_does_not_review_the_adjacent_scene(client, tmp_path):
    for name, col_offset in (("left", 0), ("middle", 256), ("right", 512)):
        write_shifted_scene(tmp_path / f"{name}.tif", col_offset)
    for boxes in ([BOX], [(255, 0, 280, 20), (490, 0, 513, 20)]):
        features = [build_map_feature(box) for box in boxes]
        client.add(tmp_path, write_geojson(tmp_path / "labels.geojson", features, UTM))
    object_and_area_counts = {
        labelled_scene.scene.name: (len(labelled_scene.objects), len(labelled_scene.areas))
        for labelled_scene in client.snapshot().scenes
    }
    assert object_and_area_counts == {"left.tif": (2, 1), "middle.tif": (2, 1), "right.tif": (1, 0)}


def test_scene_is_reviewed_for_the_classes_that_its_file_declares(client, pool, tmp_path):
    client.add(pool, classes=["plane", "ship"])
    client.add(pool, write_coco(tmp_path, {"a.tif": [BOX]}, "plane"))
    assert client.snapshot().scenes[0].get_fully_reviewed_classes() == {"plane"}
    assert client.status()["objects"] == {"plane": 1, "ship": 0}
    client.add(pool, write_coco(tmp_path, {"a.tif": [(100, 100, 120, 120)]}, "ship"))
    assert client.snapshot().scenes[0].get_fully_reviewed_classes() == {"plane", "ship"}
    assert client.status()["objects"] == {"plane": 1, "ship": 1}


def test_directory_search_terminates_on_a_symbolic_link_cycle(client, tmp_path):
    write_raster(tmp_path / "target/a.tif")
    (tmp_path / "root").mkdir()
    (tmp_path / "root/link").symlink_to(tmp_path / "target")
    (tmp_path / "target/cycle").symlink_to(tmp_path / "root")
    assert client.add(tmp_path / "root")["added"] == 1


def test_only_scenes_in_the_label_file_are_reviewed(client, pool, tmp_path):
    boxes_by_image = {"C:\\export\\A.TIF": [BOX], "b.png": [], "unknown.tif": [BOX, BOX]}
    result = client.add(pool, write_coco(tmp_path, boxes_by_image))
    assert (result["reviewed_scenes"], result["unreviewed_scenes"]) == (2, 1)
    assert (result["objects"], result["labels_of_other_images"]) == (1, 2)
    reviewed_classes = {
        labelled_scene.scene.name: labelled_scene.get_fully_reviewed_classes()
        for labelled_scene in client.snapshot().scenes
    }
    assert reviewed_classes == {"a.tif": {"plane"}, "b.tif": {"plane"}}


def test_equal_file_names_are_disambiguated_by_directory(client, tmp_path):
    for seed, directory_name in enumerate(["x", "y"]):
        write_raster(tmp_path / "all" / directory_name / "a.tif", generate_texture(seed=seed))
    with pytest.raises(AmbiguousLabelsError, match=r"x/a\.tif.*y/a\.tif"):
        client.add(tmp_path / "all", write_coco(tmp_path, {"a.tif": [BOX]}))
    client.add(tmp_path / "all", write_coco(tmp_path, {"x/a.tif": [], "y/a.tif": [BOX]}))
    object_counts = {
        labelled_scene.scene.name: len(labelled_scene.objects)
        for labelled_scene in client.snapshot().scenes
    }
    assert object_counts == {"a.tif": 0, "y/a.tif": 1}


@pytest.mark.parametrize(
    ("fault", "error_class", "expected_values"),
    [
        ("unreadable", UnreadableSceneError, r"with-fault\.tif"),
        ("band_count", IncompatibleSceneError, r"with-fault\.tif has 1 band.* 3 "),
        ("dtype", IncompatibleSceneError, "uint16.*uint8"),
        ("label_position", InvalidLabelError, "annotation 2: .*256 x 256"),
        ("image_name", UnmatchedLabelsError, r"valid\.tif"),
        ("image_size", UnmatchedLabelsError, "128 x 128"),
        ("tile_size", SettingsConflictError, "128.*64"),
    ],
)
def test_failed_add_changes_nothing(client, pool, tmp_path, fault, error_class, expected_values):
    expected_status = client.status()
    write_raster(tmp_path / "new/valid.tif")
    faulty_path = tmp_path / "new/with-fault.tif"  # It sorts after the valid scene.
    document = build_coco({"valid.tif": [BOX]})
    options = {}
    match fault:
        case "unreadable":
            faulty_path.write_text("not an image")
        case "band_count":
            write_raster(faulty_path, generate_texture(bands=1))
        case "dtype":
            write_raster(faulty_path, generate_texture(dtype="uint16"))
        case "label_position":
            document = build_coco({"valid.tif": [BOX, (300, 0, 320, 20)]})
        case "image_name":
            document = build_coco({"other.tif": [BOX]})
        case "image_size":
            document["images"][0] |= {"width": 128, "height": 128}
        case "tile_size":
            options = {"tile_size": 128}
    with pytest.raises(error_class, match=expected_values):
        client.add(tmp_path / "new", write_json(tmp_path / "labels.json", document), **options)
    assert client.status() == expected_status


@pytest.mark.parametrize("crs", [None, UTM, "EPSG:3857"])
@pytest.mark.parametrize("rotation_degrees", [0, 30])
def test_labels_resolve_to_the_same_pixels_in_any_crs(client, tmp_path, crs, rotation_degrees):
    geotransform = GEOTRANSFORM @ Affine.rotation(rotation_degrees)
    scene_path = write_raster(tmp_path / "a.tif", crs=UTM, transform=geotransform)
    feature = build_map_feature(BOX, geotransform, crs or "EPSG:4326")
    client.add(scene_path, write_geojson(tmp_path / "labels.geojson", [feature], crs))
    assert get_stored_boxes(client) == [BOX]


def test_labels_resolve_on_both_sides_of_the_antimeridian(client, tmp_path):
    scene_crs = "EPSG:32660"
    [x], [y] = transform("EPSG:4326", scene_crs, [180], [10])
    geotransform = Affine(1, 0, x - 128, 0, -1, y)
    boxes = [BOX, (200, 20, 240, 60)]
    scene_path = write_raster(tmp_path / "a.tif", crs=scene_crs, transform=geotransform)
    features = [build_map_feature(box, geotransform, "EPSG:4326", scene_crs) for box in boxes]
    client.add(scene_path, write_geojson(tmp_path / "labels.geojson", features))
    assert get_stored_boxes(client) == boxes


def test_projected_coordinates_require_a_crs(client, tmp_path):
    scene_path = write_raster(tmp_path / "a.tif", **GEOREFERENCED_PROFILE)
    labels = write_geojson(tmp_path / "labels.geojson", [build_map_feature(BOX)])
    with pytest.raises(InvalidCrsError, match="`crs`"):
        client.add(scene_path, labels)
    assert client.add(scene_path, labels, crs=UTM)["objects"] == 1


def test_adjacent_scenes_split_a_feature_and_overlapping_scenes_need_a_pick(client, tmp_path):
    for name, col_offset in (("left", 0), ("right", 256), ("left-later", 0)):
        write_shifted_scene(tmp_path / f"{name}.tif", col_offset)
    client.add([tmp_path / "left.tif", tmp_path / "right.tif"])
    batch_id = client.select(2, strategy="random")["id"]
    labels = write_geojson(tmp_path / "labels.geojson", [build_map_feature((240, 0, 270, 20))], UTM)
    with pytest.raises(AmbiguousLabelsError, match=r"left-later\.tif.*left\.tif"):
        client.add(tmp_path, labels)
    client.add(tmp_path)
    client.import_labels(labels, batch_id, all_reviewed=True)
    assert get_stored_boxes(client) == [(0, 0, 14, 20), (240, 0, 256, 20)]
    labelled_names = {labelled_scene.scene.name for labelled_scene in client.snapshot().scenes}
    assert labelled_names == {"left.tif", "right.tif"}


def test_explicit_validation_scene_replaces_the_automatic_ones(client, tmp_path):
    scene_paths = [write_raster(tmp_path / f"{index}.tif") for index in range(6)]
    labels = write_coco(tmp_path, {path.name: [BOX] for path in scene_paths})
    client.add(scene_paths[:4], labels)
    assert client.status()["splits"] == {"pool": 4}
    client.add(scene_paths[:5], labels)
    assert get_held_out_names(client) == ["4.tif"]
    client.add(scene_paths[5], labels, split="validation")
    assert get_held_out_names(client) == ["5.tif"]


def test_classes_outside_the_class_list_are_ignored_in_later_files(client, pool, tmp_path):
    features = [
        build_feature(BOX, class_name, scene=scene_name)
        for scene_name in ("a.tif", "b.tif")
        for class_name in ("Plane", "ship")
    ]
    labels = write_geojson(tmp_path / "labels.geojson", features)
    with pytest.raises(UnknownClassError, match="plain"):
        client.add(pool / "a.tif", labels, classes=["plain"])
    client.add(pool / "a.tif", labels, classes=["plane"])
    client.add(pool / "b.tif", labels)
    assert client.status()["objects"] == {"plane": 2}
