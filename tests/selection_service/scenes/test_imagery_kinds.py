"""Adding imagery of different formats, bands, resolutions and georeferencing."""

import io
import shutil

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from affine import Affine
from PIL import Image

import skysift
from selection_service.server import run_selection_server
from skysift_core.errors import (
    IncompatibleSceneError,
    InvalidPathError,
    OutsideImageryRootsError,
    SceneChangedError,
    SkysiftError,
    UnmatchedLabelsError,
    UnreadableSceneError,
)
from skysift_core.imagery.inspection import inspect_scene
from skysift_core.imagery.reader import open_scene
from skysift_core.imagery.scene import Scene
from tests.support import (
    GEOREFERENCED_PROFILE,
    UTM,
    build_coco,
    build_feature,
    generate_texture,
    get_stored_boxes,
    publish_random_model,
    write_geojson,
    write_json,
    write_raster,
)

MAP_BOX = (500_005, 4_999_980, 500_020, 4_999_990)
PIXEL_BOX = (10, 20, 40, 40)
"""`MAP_BOX` in the pixels of a scene with `GEOREFERENCED_PROFILE`."""
GEOTRANSFORM_XML = "<GeoTransform>500000,0.5,0,5000000,0,-0.5</GeoTransform>"
EXIF_ORIENTATION_TAG = 0x0112


@pytest.fixture
def map_labels(tmp_path):
    return write_geojson(tmp_path / "labels.geojson", [build_feature(MAP_BOX)], UTM)


def read_first_scene(client):
    scene = Scene.from_fields(client.scenes()[0])
    with open_scene(scene) as reader:
        return reader.read_window(scene.get_grid(10_000).get_window(0)).pixels


def write_mosaic(path, sources, band_attributes=""):
    """Write a VRT that places the 256 px `sources` side by side."""
    bands = "".join(
        f'<VRTRasterBand dataType="Byte" band="{band}" {band_attributes}>'
        + "".join(
            f'<SimpleSource><SourceFilename relativeToVRT="1">{source}</SourceFilename>'
            f'<SourceBand>{band}</SourceBand><SrcRect xOff="0" yOff="0" xSize="256" ySize="256"/>'
            f'<DstRect xOff="{256 * index}" yOff="0" xSize="256" ySize="256"/></SimpleSource>'
            for index, source in enumerate(sources)
        )
        + "</VRTRasterBand>"
        for band in (1, 2, 3)
    )
    size = f'rasterXSize="{256 * len(sources)}" rasterYSize="256"'
    path.write_text(f"<VRTDataset {size}><SRS>{UTM}</SRS>{GEOTRANSFORM_XML}{bands}</VRTDataset>")
    return path


@pytest.mark.parametrize(
    ("driver", "suffix"), [("COG", "tif"), ("JP2OpenJPEG", "jp2"), ("PNG", "png"), ("JPEG", "jpg")]
)
def test_georeferencing_is_read_from_each_format(client, map_labels, tmp_path, driver, suffix):
    source_path = write_raster(tmp_path / "source.tif", **GEOREFERENCED_PROFILE)
    scene_path = tmp_path / f"scene.{suffix}"
    rasterio.shutil.copy(source_path, scene_path, driver)
    client.add(scene_path, map_labels)
    assert get_stored_boxes(client) == [PIXEL_BOX]


def test_world_file_requires_a_scene_crs(client, map_labels, tmp_path):
    scene_path = write_raster(tmp_path / "a.png", driver="PNG")
    (tmp_path / "a.PGW").write_text("0,5\r\n0\r\n0\r\n-0,5\r\n500000,25\r\n4999999,75\r\n")
    assert "`scene_crs`" in client.add(scene_path)["notes"][0]
    client.add(scene_path, map_labels, scene_crs=UTM)
    assert get_stored_boxes(client) == [PIXEL_BOX]


def test_aux_xml_overrides_the_geotransform(client, map_labels, tmp_path):
    scene_path = write_raster(tmp_path / "a.tif", crs=UTM, transform=Affine(1, 0, 7, 0, -1, 7))
    (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{GEOTRANSFORM_XML}</PAMDataset>")
    client.add(scene_path, map_labels)
    assert get_stored_boxes(client) == [PIXEL_BOX]


def test_add_rejects_a_jpeg_with_an_exif_rotation(client, tmp_path):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = 6
    Image.new("RGB", (64, 32)).save(tmp_path / "a.jpg", exif=exif)
    with pytest.raises(UnreadableSceneError, match="EXIF"):
        client.add(tmp_path / "a.jpg")


def test_mosaic_is_added_instead_of_its_sources(client, map_labels, tmp_path):
    directory = tmp_path / "scenes"
    pixels_by_name = {"a.tif": generate_texture(seed=1), "b.tif": generate_texture(seed=2)}
    for name, pixels in pixels_by_name.items():
        write_raster(directory / name, pixels)
    write_mosaic(directory / "all.vrt", list(pixels_by_name))
    assert client.add(directory, map_labels)["added"] == 1
    assert get_stored_boxes(client) == [PIXEL_BOX]
    assert (read_first_scene(client) == np.dstack(list(pixels_by_name.values()))).all()
    write_raster(directory / "b.tif")
    with pytest.raises(UnreadableSceneError, match="changed"):
        read_first_scene(client)


def test_files_outside_the_imagery_roots_are_not_read(tmp_path):
    root = tmp_path / "root"
    mosaic_path = root / "mosaic.vrt"
    outside_path = write_raster(tmp_path / "outside.tif")
    scene_path = write_raster(root / "a.tif")
    (root / "link.tif").symlink_to(outside_path)
    write_mosaic(root / "nested-vrt.tif", ["../outside.tif"])
    outside_sources = [
        "../outside.tif",
        outside_path,
        "link.tif",
        "nested-vrt.tif",
        f"GTIFF_DIR:1:{outside_path}",
    ]
    with (
        run_selection_server(
            "127.0.0.1:0", str(tmp_path / "ledger"), tmp_path, "unix:none", [root]
        ) as address,
        skysift.Client(server=address) as client,
    ):
        for source in outside_sources:
            with pytest.raises((OutsideImageryRootsError, UnreadableSceneError)):
                client.add(write_mosaic(mosaic_path, [source]))
        with pytest.raises(UnreadableSceneError, match="VRTRawRasterBand"):
            client.add(write_mosaic(mosaic_path, ["a.tif"], 'subClass="VRTRawRasterBand"'))
        labels = write_json(tmp_path / "labels.json", build_coco({str(outside_path): [PIXEL_BOX]}))
        with pytest.raises(UnmatchedLabelsError):
            client.add(scene_path, labels)
        assert client.status()["scenes"] == 0

        client.add(write_mosaic(mosaic_path, ["a.tif"]))
        write_mosaic(mosaic_path, ["../outside.tif"])
        with pytest.raises(SkysiftError, match="changed"):
            client.select(1, strategy="random", unit="tiles")


def test_band_selection_applies_to_reads_later_scenes_and_chips(client, tmp_path):
    pixels = generate_texture(64, 64, bands=8, dtype="uint16", top=2047)
    client.add(write_raster(tmp_path / "a.tif", pixels), bands=[5, 3, 2, 7], tile_size=64)
    assert (read_first_scene(client) == pixels[[4, 2, 1, 6]]).all()
    client.add(write_raster(tmp_path / "b.tif", pixels[::-1]))
    assert client.scenes()[1]["band_numbers"] == [5, 3, 2, 7]
    with pytest.raises(IncompatibleSceneError, match=r"8 band.* 9\b"):
        client.add(write_raster(tmp_path / "c.tif", pixels + 1), bands=[9, 1, 2, 3])
    batch = client.select(2, strategy="random")
    _, png = next(client.chips(batch["id"], bands=[4]))
    chip_interior = np.array(Image.open(io.BytesIO(png)))[2:-2, 2:-2, 1]
    assert np.corrcoef(chip_interior.ravel(), pixels[6, 2:-2, 2:-2].ravel())[0, 1] > 0.99


def test_scenes_are_resampled_to_the_workspace_gsd(client, models, tmp_path):
    coarse_pixels = generate_texture(128, 128)
    fine_pixels = coarse_pixels.repeat(2, 1).repeat(2, 2)
    coarse_profile = GEOREFERENCED_PROFILE | {"transform": Affine(1, 0, 501_000, 0, -1, 5_000_000)}
    scene_paths = [
        write_raster(tmp_path / "fine.tif", fine_pixels, **GEOREFERENCED_PROFILE),
        write_raster(tmp_path / "coarse.tif", coarse_pixels, **coarse_profile),
    ]
    assert client.add(scene_paths, gsd=1, tile_size=64)["tiles"] == 8
    with pytest.raises(IncompatibleSceneError, match="`scene_gsd`"):
        client.add(write_raster(tmp_path / "no-crs.tif"))
    publish_random_model(models, gsd=1)
    picks = client.select(8, strategy="mc-dropout")["picks"]
    pick_widths = {(pick["scene"], pick["width"]) for pick in picks}
    assert pick_widths == {("fine.tif", 128), ("coarse.tif", 64)}
    fine_scores, coarse_scores = (
        [pick["score"] for pick in picks if pick["scene"] == path.name] for path in scene_paths
    )
    assert fine_scores == pytest.approx(coarse_scores, rel=0.02)


def test_changed_scenes_are_detected_by_add_select_and_relocate(client, pool, tmp_path):
    client.add(pool, write_json(tmp_path / "labels.json", build_coco({"a.tif": [PIXEL_BOX]})))
    write_raster(pool / "a.tif", generate_texture(seed=5))
    with pytest.raises(SceneChangedError, match="`accept_changed`"):
        client.add(pool)
    client.add(pool, accept_changed=True)

    write_raster(pool / "b.tif", generate_texture(seed=6))
    batch = client.select(32, strategy="random")
    assert batch["size"] == 16
    assert "b.tif" in batch["notes"][0]
    assert "changed" in batch["notes"][0]

    new_directory = shutil.move(pool, tmp_path / "moved")
    with pytest.raises(InvalidPathError, match=r"b\.tif"):
        client.relocate(pool, new_directory)
    write_raster(new_directory / "b.tif")
    assert client.relocate(pool, new_directory) == {"relocated": 3}
    assert client.select(16, strategy="random")["size"] == 16
    assert get_stored_boxes(client) == [PIXEL_BOX]


@pytest.mark.parametrize("scale_factor", [0.5, 2])
def test_resampling_does_not_treat_an_infrared_band_as_alpha(tmp_path, scale_factor):
    pixels = generate_texture(64, 64, bands=4)
    pixels[3, :32] = 0

    def read_resampled_pixels(name, **profile):
        scene = inspect_scene(str(write_raster(tmp_path / name, pixels, **profile)))
        with open_scene(scene) as reader:
            return reader.read_window(scene.get_grid(64).get_window(0), scale_factor).pixels.astype(
                int
            )

    actual = read_resampled_pixels("tagged.tif")  # GDAL tags a fourth band as alpha by default.
    expected = read_resampled_pixels("untagged.tif", alpha="unspecified", photometric="minisblack")
    assert len(actual) == 4
    assert abs(actual - expected).max() <= 1
