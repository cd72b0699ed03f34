"""Restricting a selection to an area of interest."""

import pytest

from skysift_core.errors import InvalidAoiError, InvalidCrsError, RequestMismatchError
from tests.support import GEOREFERENCED_PROFILE, UTM, build_feature, write_geojson, write_raster

MAP_FEATURE = build_feature((500_032, 4_999_970, 500_070, 4_999_990), None)


@pytest.fixture(autouse=True)
def _add_scenes(client, tmp_path):
    georeferenced_path = write_raster(tmp_path / "a.tif", **GEOREFERENCED_PROFILE)
    client.add([georeferenced_path, write_raster(tmp_path / "b.tif")], tile_size=64)


def test_aoi_restricts_the_pool_in_map_and_pixel_coordinates(client, tmp_path):
    pixel_feature = build_feature((0, 70, 9, 80), scene="b.tif")
    aoi = write_geojson(tmp_path / "aoi.json", [MAP_FEATURE, pixel_feature], UTM)
    picks = client.select(9, tmp_path / "batch", strategy="random", aoi=aoi)["picks"]
    assert sorted((pick["scene"], pick["col"], pick["row"]) for pick in picks) == [
        ("a.tif", 64, 0),
        ("a.tif", 128, 0),
        ("b.tif", 0, 64),
    ]
    with pytest.raises(RequestMismatchError, match="aoi"):
        client.select(9, tmp_path / "batch", strategy="random")


def test_select_rejects_an_aoi_outside_the_pool(client, tmp_path):
    aoi = write_geojson(tmp_path / "aoi.json", [build_feature((9, 9, 10, 10))])
    with pytest.raises(InvalidAoiError):
        client.select(1, aoi=aoi)


def test_projected_aoi_without_a_crs_names_the_aoi_keyword(client, tmp_path):
    aoi = write_geojson(tmp_path / "aoi.json", [MAP_FEATURE])
    with pytest.raises(InvalidCrsError, match="`aoi_crs`"):
        client.select(1, strategy="random", aoi=aoi)
