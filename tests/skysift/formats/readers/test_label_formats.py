"""Every label format must give the same objects, and reject invalid input."""

import json
import sqlite3
import zipfile
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
import rasterio.warp
import shapely
from affine import Affine
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_mask
from pyogrio import raw

from skysift.formats.readers import archives
from skysift.formats.readers.dispatch import read_labels
from skysift.formats.readers.label_file import LabelOptions
from skysift_core.errors import (
    AmbiguousLabelsError,
    InvalidArgumentError,
    InvalidLabelError,
    InvalidPathError,
    LimitExceededError,
    MalformedFileError,
    UnknownClassError,
    UnmatchedLabelsError,
)
from tests.support import (
    GEOREFERENCED_PROFILE,
    UTM,
    build_coco,
    build_feature,
    generate_texture,
    write_geojson,
    write_json,
    write_raster,
)

OBJECTS = [("plane", (10, 20, 40, 60)), ("ship", (100, 10, 180, 30))]
YOLO = "0 0.125 0.4 0.15 0.4\n1 0.7 0.2 0.4 0.2\n"
DOTA = (
    "imagesource:x\ngsd:0.5\n10 20 40 20 40 60 10 60 plane 0\n100 10 180 10 180 30 100 30 ship 1\n"
)
CSV = "image,xmin,ymin,xmax,ymax,class\na.tif,10,20,40,60,plane\na.tif,100,10,180,30,ship\n"
VOC = "<annotation><filename>a.tif</filename>{}</annotation>".format(
    "".join(
        f"<object><name>{name}</name><bndbox><xmin>{left}</xmin><ymin>{top}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
        for name, (left, top, right, bottom) in OBJECTS
    )
)


@pytest.fixture
def add_labels(client, tmp_path):
    """A function that adds a 200 x 100 px scene with labels, and returns its classes and boxes."""
    scene = write_raster(
        tmp_path / "images" / "a.tif", generate_texture(200, 100), **GEOREFERENCED_PROFILE
    )

    def add_scene(labels, **options):
        client.add(scene, labels, **options)
        objects = client.snapshot().scenes[0].objects
        return sorted((name, tuple(np.round(shape.bounds, 2).tolist())) for name, shape in objects)

    return add_scene


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def write_zip(directory):
    with zipfile.ZipFile(f"{directory}.zip", "w") as archive:
        for path in directory.rglob("*"):
            archive.write(path, path.relative_to(directory))
        archive.writestr("__MACOSX/._a.txt", b"\0\5")
    return f"{directory}.zip"


def write_vector_file(path, crs=UTM, layer=None, field="class"):
    def transform_points(points):
        return np.transpose(
            rasterio.warp.transform(UTM, crs, *(GEOREFERENCED_PROFILE["transform"] @ points.T))
        )

    shapes = shapely.force_3d(
        shapely.transform([shapely.box(*box) for _, box in OBJECTS], transform_points)
    )
    names = [np.array([name for name, _ in OBJECTS], object)]
    path.parent.mkdir(exist_ok=True)
    options = {"geometry_type": "MultiPolygon Z", "promote_to_multi": True}
    raw.write(path, shapely.to_wkb(shapes), names, [field], layer=layer, crs=crs, **options)
    return path


EXPORTS = {
    "yolo": {"a.txt": YOLO, "classes.txt": "plane\nship\n"},
    "cvat yolo": {
        "obj_train_data/a.txt": YOLO,
        "obj.names": "plane\r\nship",
        "train.txt": "data/obj_train_data/a.tif",
    },
    "ultralytics": {
        "train/labels/a_tif.rf.0a1b.txt": "0 .05 .2 .2 .2 .2 .6 .05 .6\n\n1 0,7 0,2 0,4 0,2",
        "data.yaml": "names:\n  0: plane\n  1: ship",
        "README.roboflow.txt": "Exported",
    },
    "dota": {"labelTxt/A.TXT": "\ufeff" + DOTA.replace("\n", "\r\n")},
    "voc": {"Annotations/a.xml": VOC, "ImageSets/Main/default.txt": "a", "labelmap.txt": "#"},
    "csv": {"boxes.csv": CSV},
    "spreadsheet": {
        "boxes.CSV": "\ufeffSurvey;;\r\n\r\nLabel; Image Path ;X_Min;Y_Min;Width;Height\r\n"
        "plane;C:\\img\\A.TIF;10,0;20;30;40,00\r\n;;;;;\r\n ship ;C:\\img\\A.TIF;100;10;80;20\r\n"
    },
    "relative csv": {
        "b.tsv": "file\tcx\tcy\tw\th\tname\na\t0.125\t.4\t.15\t.4\tplane\na\t.7\t.2\t.4\t.2\tship"
    },
    "polygons in csv": {
        "b.csv": 'id,image_id,geometry,class\n1,a.tif,"[(10, 20), (40, 20), (40, 60)]",plane\n'
        '2,a.tif,"POLYGON ((100 10, 180 10, 180 30, 100 10))",ship'
    },
}


@pytest.mark.parametrize("as_zip", [False, True])
@pytest.mark.parametrize("export_name", EXPORTS)
def test_directory_or_zip_gives_expected_objects(add_labels, tmp_path, export_name, as_zip):
    directory = write_files(tmp_path / "export", EXPORTS[export_name])
    assert add_labels(write_zip(directory) if as_zip else directory) == OBJECTS


@pytest.mark.parametrize("crs", [UTM, "EPSG:4326", "EPSG:3857", "EPSG:3035"])
@pytest.mark.parametrize("suffix", ["gpkg", "shp"])
def test_vector_file_is_reprojected(add_labels, tmp_path, crs, suffix):
    path = write_vector_file(tmp_path / "gis" / f"l.{suffix}", crs, field="Vehicle_Type")
    assert (
        add_labels(write_zip(path.parent) if crs == UTM else path, class_property="vehicle_type")
        == OBJECTS
    )


def test_several_layers_require_layer_option(add_labels, tmp_path):
    path = write_vector_file(write_vector_file(tmp_path / "l.gpkg", layer="first"), layer="Second")
    with pytest.raises(AmbiguousLabelsError, match=r"`layer`.*first, Second"):
        add_labels(path)
    assert add_labels(path, layer="second") == OBJECTS


def test_geopackage_write_ahead_log_is_read(add_labels, tmp_path):
    with closing(
        sqlite3.connect(write_vector_file(tmp_path / "l.gpkg"), isolation_level=None)
    ) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; DELETE FROM l WHERE class = 'ship'")
        assert add_labels(tmp_path / "l.gpkg") == OBJECTS[:1]


def test_xview_uses_pixel_boxes_and_class_ids(add_labels, tmp_path):
    features = [
        build_feature(
            (0, 0, 1, 1), None, image_id="a.tif", type_id=class_id, bounds_imcoords=str(box)[1:-1]
        )
        for class_id, (_, box) in zip((11, 40, 75), [*OBJECTS, OBJECTS[0]], strict=True)
    ]
    path = write_geojson(tmp_path / "xview.geojson", features)
    names = write_files(tmp_path, {"names.txt": "11:plane\n40:ship\n"}) / "names.txt"
    with pytest.raises(InvalidLabelError, match="feature 3: class 75"):
        add_labels(path, class_names=names)
    assert add_labels(path, class_names=names, skip_invalid=True) == OBJECTS


def test_roboflow_splits_distinguish_equal_file_names(client, tmp_path):
    for split, box in (("train", (1, 1, 9, 9)), ("valid", (2, 2, 8, 8))):
        write_raster(tmp_path / "set" / split / "a.tif", generate_texture(seed=len(split) + box[0]))
        write_json(
            tmp_path / "set" / split / "_annotations.coco.json", build_coco({"a.tif": [box]})
        )
    client.add(tmp_path / "set", write_zip(tmp_path / "set"))
    assert [entry.objects[0].shape.bounds[0] for entry in client.snapshot().scenes] == [1, 2]


def build_mask(values=(1, 2), dtype="uint8"):
    pixels = np.zeros((np.size(values[0]), 100, 200), dtype)
    for value, (_, (left, top, right, bottom)) in zip(values, OBJECTS, strict=True):
        pixels[:, top:bottom, left:right] = np.reshape(value, (-1, 1, 1))
    return pixels


def test_id_colour_and_georeferenced_masks_give_expected_objects(add_labels, tmp_path):
    id_mask_path = write_raster(tmp_path / "any.png", build_mask(), "PNG")
    assert add_labels(id_mask_path, class_names="1=plane,2=ship") == OBJECTS
    label_map = {
        "labelmap.txt": "# label:color_rgb\nbackground:0,0,0::\nplane:9,0,0::\nship:0,9,0::"
    }
    directory = write_files(tmp_path / "cvat", label_map)
    write_raster(
        directory / "SegmentationClass" / "a.png", build_mask([(9, 0, 0), (0, 9, 0)]), "PNG"
    )
    write_raster(directory / "SegmentationObject" / "a.png", build_mask(), "PNG")
    assert add_labels(write_zip(directory)) == OBJECTS
    coarse_profile = GEOREFERENCED_PROFILE | {
        "transform": GEOREFERENCED_PROFILE["transform"] @ Affine.scale(2)
    }
    write_raster(
        tmp_path / "masks" / "x.tif", build_mask(dtype="float32")[:, ::2, ::2], **coarse_profile
    )
    assert add_labels(tmp_path / "masks", class_names=["background", "plane", "ship"]) == OBJECTS


def test_masks_in_image_directory_are_not_added_as_scenes(client, tmp_path):
    write_raster(tmp_path / "set" / "a.tif", generate_texture(200, 100))
    write_raster(tmp_path / "set" / "a_mask.tif", build_mask((255, 255)))
    result = client.add(tmp_path / "set", tmp_path / "set", default_class="roof")
    assert (result["added"], result["objects_by_class"]) == (1, {"roof": 2})


@pytest.mark.parametrize(
    ("pixels", "profile", "options", "error_class", "detail"),
    [
        (build_mask(), {}, {}, InvalidLabelError, "1 2 .*`default_class`"),
        (build_mask(), {}, {"class_names": "plane,ship"}, InvalidLabelError, "0 .*'plane'"),
        (
            build_mask((1, 255)),
            {"nodata": 255},
            {"default_class": "x"},
            MalformedFileError,
            "nodata",
        ),
        (generate_texture(200, 100), {}, {"default_class": "x"}, MalformedFileError, "photograph"),
        (
            build_mask()[:, :50],
            {},
            {"default_class": "x"},
            UnmatchedLabelsError,
            "200 x 50.*200 x 100",
        ),
    ],
)
def test_ambiguous_mask_is_rejected(
    add_labels, tmp_path, pixels, profile, options, error_class, detail
):
    with pytest.raises(error_class, match=detail):
        add_labels(write_raster(tmp_path / "m.tif", pixels, **profile), **options)


def build_task(*results, image="/data/upload/3/0a1b2c3d-a.tif", **annotation):
    size = {"original_width": 200, "original_height": 100, "from_name": "label"}
    results = [size | {"type": kind, "value": value} for kind, value in results]
    return {"data": {"image": image}, "annotations": [{"result": results, **annotation}]}


def test_label_studio_rotates_box_in_pixels_about_its_corner(client, add_labels, tmp_path):
    box = {"x": 50, "y": 20, "width": 20, "height": 10, "rotation": 45, "rectanglelabels": ["a"]}
    add_labels(write_json(tmp_path / "l.json", [build_task(("rectanglelabels", box))]))
    corners = client.snapshot().scenes[0].objects[0].shape.exterior.coords[:4]
    expected = np.array([(0, 0), (40, 40), (30, 50), (-10, 10)]) / 2**0.5 + (100, 20)
    np.testing.assert_allclose(corners, expected)


def test_label_studio_reads_ellipse_and_brush_of_ground_truth(add_labels, tmp_path):
    ellipse = {"x": 12.5, "y": 40, "radiusX": 7.5, "radiusY": 20, "ellipselabels": ["plane"]}
    values = build_mask((0, 255)).ravel().repeat(4)
    starts = np.flatnonzero(np.diff(values, prepend=1))
    bits = f"{len(values):032b}{7:05b}" + "1111" * 4
    for start, length in zip(starts, np.diff(starts, append=len(values)), strict=True):
        bits += f"100{length - 1:016b}{values[start]:08b}"
    brush = {"rle": np.packbits(list(map(int, bits))).tolist(), "brushlabels": ["ship"]}
    task = build_task(("ellipselabels", ellipse), ("brushlabels", brush), ground_truth=True)
    task["annotations"].append({"result": [], "updated_at": "2030"})
    assert add_labels(write_json(tmp_path / "l.json", [task])) == OBJECTS


@given(st.integers(1, 40), st.integers(1, 40), st.floats(0.05, 0.99), st.integers(0, 99))
def test_compressed_rle_matches_pycocotools(tmp_path_factory, height, width, density, seed):
    pixels = np.random.default_rng(seed).random((height, width)) < density
    pixels[-1, -1] = True
    encoded = coco_mask.encode(np.asfortranarray(pixels, np.uint8))
    document = build_coco({"a.tif": [(0, 0, 1, 1)]})
    document["annotations"][0]["segmentation"] = encoded | {"counts": encoded["counts"].decode()}
    path = write_json(tmp_path_factory.getbasetemp() / "mask.json", document)
    [label] = [
        label
        for message in read_labels(path, LabelOptions()).iter_messages()
        for label in message.objects
    ]
    rows, columns = np.indices(pixels.shape) + 0.5
    assert (shapely.contains_xy(shapely.from_wkb(label.wkb), columns, rows) == pixels).all()


@pytest.mark.parametrize("as_zip", [False, True])
@pytest.mark.parametrize(
    ("files", "error_class", "detail"),
    [
        ({"a.txt": "0 .5 .5 .1 .1 .93"}, InvalidLabelError, r"a\.txt, line 1: .* 5 "),
        ({"a.txt": "\n0 25 40 30 40"}, InvalidLabelError, "line 2: .*0 to 1"),
        ({"a.txt": YOLO + ",,,"}, InvalidLabelError, "line 3"),
        ({"a.txt": YOLO, "classes.txt": "plane"}, InvalidLabelError, "line 2: class 1"),
        ({"a.txt": YOLO, "classes.txt": "a", "obj.names": "b"}, AmbiguousLabelsError, "obj.names"),
        ({"a.txt": YOLO.encode("utf-16")}, MalformedFileError, "UTF-8"),
        ({"a.txt": YOLO, "a.xml": VOC}, InvalidPathError, "a.txt and a.xml"),
        ({"a.xml": VOC[:-9]}, MalformedFileError, "XML"),
        ({"a.xml": VOC, "b.xml": VOC}, AmbiguousLabelsError, "2 files"),
        ({"a.xml": "<annotations/>"}, MalformedFileError, "COCO"),
        ({"a.csv": CSV.partition("\n")[2]}, MalformedFileError, "image,xmin"),
        (
            {"a.csv": CSV.replace(",", ";").replace("180", "1,180")},
            MalformedFileError,
            "line 3: '1,180'",
        ),
        ({"a.csv": CSV.replace("180", "80")}, InvalidLabelError, "line 3: .*negative"),
        ({"a.csv": CSV + "a.tif,1,1,9,9,palne"}, UnknownClassError, "'palne'.*'plane'"),
        ({"a.gpkg": "<OGRVRTDataSource/>"}, MalformedFileError, "GeoPackage"),
        ({"a.json": json.dumps([{"image": "a.tif"}])}, MalformedFileError, "JSON-MIN"),
        (
            {"a.json": json.dumps([build_task(("keypointlabels", {"x": 1, "y": 1}))])},
            InvalidLabelError,
            "region 1: .*keypoint",
        ),
        ({"notes.md": "none"}, InvalidPathError, "geojson, geopackage"),
    ],
)
def test_invalid_export_is_rejected(
    add_labels, client, tmp_path, files, error_class, detail, as_zip
):
    directory = write_files(tmp_path / "export", files)
    with pytest.raises(error_class, match=detail):
        add_labels(write_zip(directory) if as_zip else directory)
    assert client.status()["scenes"] == 0


def test_oversized_input_is_rejected(add_labels, tmp_path, monkeypatch):
    circle = shapely.Point(50, 50).buffer(9, quad_segs=40_000)
    with pytest.raises(InvalidLabelError, match="50,000"):
        add_labels(write_geojson(tmp_path / "l.geojson", [build_feature(circle)]))
    with (tmp_path / "huge.csv").open("w") as sparse_file:
        sparse_file.truncate(3 << 30)
    with pytest.raises(LimitExceededError, match="2 GiB"):
        add_labels(tmp_path / "huge.csv")
    monkeypatch.setattr(archives, "MAX_EXTRACTED_BYTES", 50)
    with pytest.raises(LimitExceededError, match=r"export\.zip"):
        add_labels(write_zip(write_files(tmp_path / "export", EXPORTS["csv"])))


def test_format_option_selects_files_and_accepts_aliases(add_labels, tmp_path):
    directory = write_files(tmp_path / "export", EXPORTS["yolo"] | {"a.xml": VOC})
    assert add_labels(directory, format="voc") == OBJECTS
    coco_path = write_json(tmp_path / "l.json", build_coco({"a.tif": [OBJECTS[0][1]]}))
    assert read_labels(coco_path, LabelOptions(format="cvat")).declared_classes == ["plane"]
    for mismatched_format in ("geojson", "voc"):
        with pytest.raises(MalformedFileError, match=mismatched_format):
            read_labels(coco_path, LabelOptions(format=mismatched_format))
    with pytest.raises(InvalidArgumentError, match="'kitti'"):
        read_labels(coco_path, LabelOptions(format="kitti"))


def test_zip_is_extracted_only_into_temporary_directory(add_labels, tmp_path):
    with zipfile.ZipFile(tmp_path / "l.zip", "w") as archive:
        archive.writestr(f"../../..{tmp_path}/escaped.csv", CSV)
    assert add_labels(tmp_path / "l.zip") == OBJECTS and not (tmp_path / "escaped.csv").exists()


@settings(max_examples=300)
@given(
    st.sampled_from([("a.txt", YOLO), ("a.txt", DOTA), ("a.csv", CSV), ("a.xml", VOC)]),
    st.floats(0, 1),
    st.integers(0, 9),
    st.binary(max_size=4) | st.sampled_from([b"nan", b"1e999", b'"', b",", b";", b"\n", b"<x/>"]),
)
def test_text_file_with_one_edit_is_read_or_rejected(
    tmp_path_factory, sample, relative_offset, removed_count, inserted
):
    name, text = sample
    content = text.encode()
    offset = int(relative_offset * len(content))
    directory = write_files(
        tmp_path_factory.getbasetemp(),
        {name: content[:offset] + inserted + content[offset + removed_count :]},
    )
    with suppress(InvalidArgumentError):
        messages = read_labels(directory / name, LabelOptions()).iter_messages()
        assert sum(len(message.objects) for message in messages) <= 3


@settings(max_examples=300)
@given(
    st.sampled_from(["yolo", "dota", "csv", "voc", "zip", "gpkg"]),
    st.lists(
        st.tuples(
            st.floats(0, 1),
            st.integers(0, 6),
            st.binary(max_size=3) | st.sampled_from([b"nan", b"1e999", b"-", b"\n", b'"', b"<"]),
        ),
        min_size=1,
        max_size=3,
    ),
)
def test_file_with_corrupt_bytes_is_read_or_rejected(tmp_path_factory, kind, edits):
    directory = tmp_path_factory.mktemp("damaged")
    samples = {"yolo": ("a.txt", YOLO), "dota": ("a.txt", DOTA), "voc": ("a.xml", VOC)}
    name, text = samples.get(kind, ("l.csv", CSV))
    path = write_files(directory, {name: text}) / name
    if kind in ("zip", "gpkg"):
        path = Path(
            write_zip(directory) if kind == "zip" else write_vector_file(directory / "l.gpkg")
        )
    content = bytearray(path.read_bytes())
    for relative_offset, removed_count, inserted in edits:
        start = int(relative_offset * len(content))
        content[start : start + (len(inserted) if kind == "gpkg" else removed_count)] = inserted
    path.write_bytes(content)
    with suppress(InvalidArgumentError):
        messages = read_labels(path, LabelOptions(class_names=["plane", "ship"])).iter_messages()
        assert sum(len(message.objects) for message in messages) <= 4
