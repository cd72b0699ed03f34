import numpy as np
import pytest
import rasterio
import shapely
from affine import Affine
from pyogrio import raw

from skysift_core.errors import InvalidArgumentError, InvalidPathError
from skysift_core.geometry.box_ops import compute_box_iou
from tests.support import (
    GEOREFERENCED_PROFILE,
    draw_bright_boxes,
    generate_texture,
    publish_random_model,
    write_raster,
)


def read_pixel_features(path, scene, layer=None):
    metadata, _, wkbs, columns = raw.read(path, layer)
    with rasterio.open(scene) as raster:
        assert not raster.crs or rasterio.CRS.from_user_input(metadata["crs"]) == raster.crs
        to_pixels = (~raster.transform).to_shapely()
    shapes = [
        shapely.affinity.affine_transform(shape, to_pixels) for shape in shapely.from_wkb(wkbs)
    ]
    return shapes, dict(zip(metadata["fields"], columns, strict=True))


@pytest.mark.parametrize("suffix", ["gpkg", "geojson"])
def test_object_across_four_tiles_is_one_prediction(client, scene, boxes, tmp_path, suffix):
    output_path = tmp_path / f"predictions.{suffix}"
    result = client.predict(scene, output_path, probability=True, uncertainty=True)
    shapes, columns = read_pixel_features(output_path, scene)
    np.testing.assert_allclose(sorted(shape.bounds for shape in shapes), boxes, atol=3)
    assert set(columns["class"]) == {"plane"} and (columns["score"] > 0.5).all()
    with rasterio.open(result["maps"][0]) as probability, rasterio.open(scene) as source:
        assert probability.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert (probability.crs, probability.bounds) == (source.crs, source.bounds)
        values = probability.read(1)
    assert values[63, 65] > 0.8 > 0.2 > values[90, 10]
    with rasterio.open(result["maps"][1]) as uncertainty:
        assert 0 < uncertainty.read().max() <= 0.25


def test_predictions_keep_scene_crs_rotation_and_nodata(client, box_model, boxes, tmp_path):
    pixels = draw_bright_boxes(boxes, 150, 100)
    pixels[:, 80:] = 0
    rotated_profile = {
        "crs": "EPSG:3857",
        "transform": GEOREFERENCED_PROFILE["transform"] @ Affine.rotation(30),
    }
    scenes = [
        write_raster(tmp_path / f"{index}.tif", pixels, nodata=0, **profile)
        for index, profile in enumerate([GEOREFERENCED_PROFILE, rotated_profile])
    ]
    result = client.predict(scenes, tmp_path / "p.gpkg", probability=True)
    for scene, layer in zip(scenes, ["predictions", "predictions_2"], strict=True):
        shapes, _ = read_pixel_features(tmp_path / "p.gpkg", scene, layer)
        np.testing.assert_allclose(sorted(shape.bounds for shape in shapes), boxes, atol=3)
    with rasterio.open(result["maps"][1]) as probability:
        assert (np.isnan(probability.read(1)) == (pixels[0] == 0)).all()


def test_detections_are_not_duplicated_across_tile_edges(client, models, tmp_path):
    publish_random_model(models, "detect")
    scene = write_raster(tmp_path / "s.tif", generate_texture(200, 200), **GEOREFERENCED_PROFILE)
    result = client.predict(scene, tmp_path / "p.gpkg", threshold=0.3, uncertainty=True)
    shapes, columns = read_pixel_features(tmp_path / "p.gpkg", scene)
    bounds = shapely.bounds(shapes)
    is_same_class = np.triu(columns["class"][:, None] == columns["class"], 1)
    assert result["objects"] == len(shapes) > 10 and bounds.min() > -1e-6
    assert compute_box_iou(bounds[:, None], bounds)[is_same_class].max() < 0.7


def test_rejected_prediction_writes_no_file(client, box_model, tmp_path):
    grey_scene = write_raster(tmp_path / "in" / "s.tif", generate_texture(bands=1))
    with pytest.raises(InvalidArgumentError, match=r"1 band.* 3"):
        client.predict(grey_scene, tmp_path / "out" / "p.gpkg")
    with pytest.raises(InvalidPathError, match=r"p\.shp"):
        client.predict(grey_scene, tmp_path / "out" / "p.shp")
    assert not list((tmp_path / "out").iterdir())
    assert client.predict(grey_scene, tmp_path / "out" / "p.gpkg", bands=[1, 1, 1])["scenes"] == 1
