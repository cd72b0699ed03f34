import numpy as np
import pytest

from skysift_core.errors import InvalidCrsError
from skysift_core.imagery.georeferencing import LON_LAT, parse_crs, reproject_points


def test_parse_crs_accepts_codes_and_wkt():
    utm = parse_crs("urn:ogc:def:crs:EPSG::32616")
    assert utm.to_epsg() == 32616
    assert parse_crs(utm.to_wkt()) == utm
    assert parse_crs("urn:ogc:def:crs:OGC:1.3:CRS84").to_epsg() == 4326


def test_parse_crs_rejects_file_path(tmp_path):
    path = tmp_path / "a.prj"
    path.write_text(parse_crs("EPSG:32616").to_wkt())
    with pytest.raises(InvalidCrsError):
        parse_crs(str(path))


def test_reprojection_returns_nan_only_for_points_outside_the_domain():
    """This also fails if rasterio changes its private exception class, CPLE_BaseError."""
    points = np.array([[3.0, 45.0], [3.0, 100.0], [3.1, 45.0]])
    projected = reproject_points(points, LON_LAT, "EPSG:32631")
    assert np.isnan(projected).all(axis=1).tolist() == [False, True, False]
    assert projected[0, 0] == pytest.approx(500_000)
