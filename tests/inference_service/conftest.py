import pytest

from inference_service.server import run_inference_server
from skysift_core.networks.device import Device
from skysift_core.networks.runners.unet_runner import UNetRunner
from tests.support import build_random_unet, publish_random_model


@pytest.fixture(scope="module")
def models_directory(tmp_path_factory):
    """A repository with the U-Nets "segment" and "no-dropout", and the detector "detect"."""
    directory = tmp_path_factory.mktemp("models")
    publish_random_model(directory, "segment")
    publish_random_model(directory, "no-dropout", dropout=0.0)
    publish_random_model(directory, "detect")
    return directory


@pytest.fixture(scope="module")
def reference_runner():
    """An in-process runner with the same seeded weights as the model "segment"."""
    return UNetRunner(*build_random_unet(), Device.detect())


@pytest.fixture(scope="module")
def address(models_directory):
    with run_inference_server("127.0.0.1:0", models_directory) as bound_address:
        yield bound_address
