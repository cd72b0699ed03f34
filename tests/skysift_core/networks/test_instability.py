import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from rasterio.features import shapes
from shapely.geometry import shape

from skysift_core.networks.instability import compute_instability


def compute_reference_instability(plane):
    """Use GDAL's polygons instead of scipy's connected components."""
    objects, cores = (
        [shape(geometry) for geometry, _ in shapes(above.astype(np.uint8), above)]
        for above in (plane >= 0.2, plane >= 0.95)
    )
    total = 0
    for polygon in objects:
        core_area = max((core.area for core in cores if polygon.covers(core)), default=0)
        total += (1 - core_area / polygon.area) ** 2 * polygon.area**0.5
    return total


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ([0, 0.1, 0, 0], 0),
        ([1, 1, 0, 0.95], 0),
        ([0, 0.6, 0, 0.9], 2 * 2),
        ([0.6, 1, 1, 0.6], 4 * (1 / 2) ** 2),
        ([1, 0.6, 1, 0.6], 4 * (3 / 4) ** 2),
    ],
    ids=["empty", "stable", "vanishing", "shrinking", "splitting"],
)
def test_only_threshold_sensitive_objects_contribute(row, expected):
    assert compute_instability(np.tile(row, (1, 4, 1))) == pytest.approx(expected)


@given(arrays(float, (2, 7, 6), elements=st.sampled_from([0, 0.2, 0.95]), fill=st.nothing()))
def test_instability_matches_polygon_reference(maps):
    assert compute_instability(maps) == pytest.approx(sum(map(compute_reference_instability, maps)))
