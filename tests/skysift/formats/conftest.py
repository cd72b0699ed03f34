import pytest

from tests.support import GEOREFERENCED_PROFILE, draw_bright_boxes, write_raster

BOXES = [(10, 12, 30, 30), (54, 52, 76, 74), (100, 20, 118, 44)]


@pytest.fixture
def boxes():
    """The objects of the 128 x 96 px `scene`. The second covers the corner of its four tiles."""
    return BOXES


@pytest.fixture(params=[GEOREFERENCED_PROFILE, {}], ids=["georeferenced", "pixels"])
def scene(request, client, tmp_path, box_model):
    path = write_raster(tmp_path / "s.tif", draw_bright_boxes(BOXES, 128, 96), **request.param)
    client.add(path, tile_size=64, classes=["plane"])
    return path
