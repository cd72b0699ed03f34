from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import numpy as np
import pytest
import rasterio
from PIL import Image

from skysift_core.imagery.display import convert_to_rgb
from skysift_core.imagery.grid import Window
from skysift_core.imagery.inspection import inspect_scene
from skysift_core.imagery.reader import open_scene
from tests.support import DATA_DIRECTORY, generate_texture, needs_data, write_raster


def read_entire_scene(path, scale_factor=1):
    scene = inspect_scene(str(path))
    with open_scene(scene) as reader:
        return scene, reader.read_window(Window(0, 0, scene.width, scene.height), scale_factor)


@pytest.mark.parametrize(("width", "height"), [(1100, 700), (300, 300)])
@pytest.mark.parametrize("stride", [1, 4])
def test_edge_tiles_are_padded_and_not_stretched(tmp_path, width, height, stride):
    pixels = generate_texture(width, height)
    scene = inspect_scene(str(write_raster(tmp_path / "a.tif", pixels)))
    grid = scene.get_grid(512)
    with open_scene(scene) as reader:
        windows = map(grid.get_window, range(len(grid)))
        tiles = [reader.read_tile(window, 512, 512 // stride) for window in windows]
    rows = list(batched(tiles, grid.column_count, strict=True))
    stitched = np.block([[tile.pixels for tile in row] for row in rows])
    valid = np.block([[tile.valid for tile in row] for row in rows])
    expected = pixels.reshape(3, height // stride, stride, -1, stride).mean((2, 4))
    _, output_height, output_width = expected.shape
    assert abs(stitched[:, :output_height, :output_width] - expected).max() <= 0.5
    assert valid[:output_height, :output_width].all()
    assert valid.sum() == output_height * output_width


def test_concurrent_readers_return_identical_pixels(tmp_path):
    pixels = generate_texture(512, 512)
    path = write_raster(tmp_path / "a.tif", pixels, compress="deflate")
    with ThreadPoolExecutor(8) as executor:
        for _, tile in executor.map(read_entire_scene, [path] * 32):
            assert (tile.pixels == pixels).all()


@pytest.mark.parametrize("stride", [1, 4])
@pytest.mark.parametrize("mask_kind", ["nodata", "nan", "alpha", "png alpha", "mask"])
def test_masked_pixels_are_invalid_and_zero(tmp_path, mask_kind, stride):
    valid = np.ones((256, 256), bool)
    valid[:, :100] = False
    path = tmp_path / "a.tif"
    if mask_kind == "nodata":
        write_raster(path, np.where(valid, generate_texture(dtype="int16"), -9999), nodata=-9999)
    elif mask_kind == "nan":
        write_raster(path, np.where(valid, generate_texture(dtype="float32"), np.nan))
    elif mask_kind == "mask":
        with rasterio.open(write_raster(path), "r+") as dataset:
            dataset.write_mask(valid)
    else:
        rgba = np.concatenate([generate_texture(), valid[None] * np.uint8(255)])
        write_raster(path, rgba, "PNG" if mask_kind == "png alpha" else "GTiff")
    scene, tile = read_entire_scene(path, 1 / stride)
    assert scene.bands == 3
    assert (tile.valid == valid[::stride, ::stride]).all()
    assert not tile.pixels[:, ~tile.valid].any()
    assert (tile.pixels[:, tile.valid] > 0).all()


@pytest.mark.parametrize(
    ("dtype", "nodata", "is_valid"), [("int16", -9999, False), ("uint8", 255, True)]
)
def test_nodata_in_one_band_is_invalid_only_outside_the_byte_range(
    tmp_path, dtype, nodata, is_valid
):
    pixels = generate_texture(dtype=dtype)
    pixels[0, 0, 0] = nodata
    _, tile = read_entire_scene(write_raster(tmp_path / "a.tif", pixels, nodata=nodata))
    assert tile.valid[0, 0] == is_valid


def test_near_infrared_band_is_not_treated_as_alpha(tmp_path):
    pixels = generate_texture(bands=4)
    pixels[3, :50] = 0
    scene, tile = read_entire_scene(write_raster(tmp_path / "a.tif", pixels))
    assert scene.bands == 4
    assert tile.valid.all()
    assert (tile.pixels == pixels).all()


@pytest.mark.parametrize("stride", [1, 4])
def test_palette_is_expanded_to_rgb(tmp_path, stride):
    path = tmp_path / "a.png"
    colours = generate_texture(8, 8).repeat(8, 1).repeat(8, 2)
    Image.fromarray(colours.transpose(1, 2, 0)).quantize(64).save(path)
    expected = np.array(Image.open(path).convert("RGB")).transpose(2, 0, 1)
    scene, tile = read_entire_scene(path, 1 / stride)
    assert scene.bands == 3
    assert (tile.pixels == expected[:, ::stride, ::stride]).all()


def test_eleven_bit_imagery_is_stretched_for_display(tmp_path):
    pixels = generate_texture(dtype="uint16", top=2047)
    _, tile = read_entire_scene(write_raster(tmp_path / "a.tif", pixels))
    rgb = convert_to_rgb(tile)
    assert rgb.max() == 255
    assert 40 < rgb.mean() < 200


@needs_data
@pytest.mark.parametrize(
    ("file_name", "masked_fraction"), [("RGB.byte.tif", 0.33), ("RGBA.uint16.tif", 0.51)]
)
def test_real_rasters_have_the_expected_masks(file_name, masked_fraction):
    scene, tile = read_entire_scene(DATA_DIRECTORY / "geotiff_samples" / "rasterio" / file_name)
    assert scene.bands == 3
    assert 1 - tile.valid.mean() == pytest.approx(masked_fraction, abs=0.01)
