import os
import shutil

import pytest
from hypothesis import settings
from tritonclient import grpc as triton

import skysift
from tests.support import (
    GEOREFERENCED_PROFILE,
    build_coco,
    draw_bright_boxes,
    write_json,
    write_raster,
)

pytest_plugins = ["tests.processes", "tests.postgres"]

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["CPL_AWS_AUTODETECT_EC2"] = "NO"
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture
def client(tmp_path):
    with skysift.Client(tmp_path / "workspace") as client:
        yield client


@pytest.fixture
def models(tmp_path):
    """Return the model repository directory of the `client` workspace."""
    return tmp_path / "workspace" / "models"


@pytest.fixture
def pool(client, tmp_path):
    """Add three scenes of 16 tiles each to `client`, and return their directory."""
    for name in "abc":
        write_raster(tmp_path / "pool" / f"{name}.tif")
    client.add(tmp_path / "pool", tile_size=64)
    return tmp_path / "pool"


@pytest.fixture(scope="session")
def _box_models(tmp_path_factory):
    workspace = tmp_path_factory.mktemp("boxes")
    boxes = [
        (x, y, x + 14 + x // 20, y + 14 + y // 20)
        for x in range(9, 230, 47)
        for y in range(5, 230, 43)
    ]
    scene = write_raster(workspace / "boxes.tif", draw_bright_boxes(boxes), **GEOREFERENCED_PROFILE)
    with skysift.Client(workspace) as client:
        client.add(
            scene,
            write_json(workspace / "labels.json", build_coco({scene.name: boxes})),
            tile_size=64,
        )
        client.train(max_steps=60)
    return workspace / "models"


@pytest.fixture
def box_model(_box_models, models):
    """Serve a U-Net in the `client` workspace that detects `draw_bright_boxes` in 64 px tiles."""
    shutil.copytree(_box_models, models)


@pytest.fixture
def triton_client(address):
    """Connect NVIDIA's client to the test module's `address` fixture."""
    with triton.InferenceServerClient(address) as client:
        yield client
