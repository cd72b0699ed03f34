import os
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from tritonclient import grpc as triton
from tritonclient.utils import shared_memory

from inference_service.server import run_inference_server
from selection_service.scoring.inference_client import InferenceClient
from skysift_core.errors import (
    InvalidPathError,
    InvalidSharedMemoryRegionError,
    OutOfRangeError,
    PermissionDeniedError,
    SharedMemoryUnavailableError,
)
from skysift_core.models.tensor_contract import SHARED_MEMORY_DIRECTORY, SHARED_MEMORY_PREFIX
from tests.inference_service.inference_support import IMAGE, expect_server_error
from tests.processes import find_unused_address
from tests.support import build_inputs, build_outputs

REGION_KEY = f"/{SHARED_MEMORY_PREFIX}test-{os.getpid()}"
REGION_BYTES = 1 << 20
INPUT_OFFSET = 64
OUTPUT_OFFSET = INPUT_OFFSET + IMAGE.nbytes


def run_shared_memory_server(address, models_directory):
    return run_inference_server(
        address, models_directory, shared_memory_prefix=SHARED_MEMORY_PREFIX
    )


def build_shared_inputs(offset):
    image = triton.InferInput("IMAGE", IMAGE.shape, "UINT8")
    return [image.set_shared_memory("tiles", IMAGE.nbytes, offset)]


@pytest.fixture
def region_handle():
    """A shared-memory object, created by tritonclient, that contains IMAGE at INPUT_OFFSET."""
    handle = shared_memory.create_shared_memory_region("tiles", REGION_KEY, REGION_BYTES)
    shared_memory.set_shared_memory_region(handle, [IMAGE], INPUT_OFFSET)
    yield handle
    shared_memory.destroy_shared_memory_region(handle)


@pytest.fixture
def shared_memory_client(models_directory):
    with (
        run_shared_memory_server("127.0.0.1:0", models_directory) as address,
        triton.InferenceServerClient(address) as client,
    ):
        yield client


def test_shared_memory_is_disabled_by_default(triton_client, region_handle):
    with expect_server_error(SharedMemoryUnavailableError):
        triton_client.register_system_shared_memory("tiles", REGION_KEY, REGION_BYTES)


@pytest.mark.parametrize(
    ("key", "error_class"),
    [
        ("/other", PermissionDeniedError),
        ("/skysift-/../other", PermissionDeniedError),
        ("/skysift-absent", InvalidPathError),
    ],
)
def test_registration_rejects_invalid_key(shared_memory_client, key, error_class):
    with expect_server_error(error_class, match=key):
        shared_memory_client.register_system_shared_memory("tiles", key, 1)


def test_shared_memory_tensors_equal_inline_tensors(shared_memory_client, region_handle):
    client = shared_memory_client
    outputs = build_outputs("EMBEDDING", "RESPONSE")
    expected = client.infer("segment", build_inputs(IMAGE=IMAGE), outputs=outputs)
    client.register_system_shared_memory("tiles", REGION_KEY, REGION_BYTES)
    assert client.get_system_shared_memory_status().regions["tiles"].key == REGION_KEY
    outputs[0].set_shared_memory("tiles", 4096, OUTPUT_OFFSET)
    actual = client.infer("segment", build_shared_inputs(INPUT_OFFSET), outputs=outputs)
    embedding = shared_memory.get_contents_as_numpy(
        region_handle, np.float32, (3, 128), OUTPUT_OFFSET
    ).copy()
    assert (embedding == expected.as_numpy("EMBEDDING")).all()
    assert (actual.as_numpy("RESPONSE") == expected.as_numpy("RESPONSE")).all()


def test_read_outside_the_region_is_rejected(shared_memory_client, region_handle):
    shared_memory_client.register_system_shared_memory("tiles", REGION_KEY, REGION_BYTES)
    with expect_server_error(OutOfRangeError, match=str(REGION_BYTES)):
        shared_memory_client.infer("segment", build_shared_inputs(REGION_BYTES))
    os.truncate(SHARED_MEMORY_DIRECTORY + REGION_KEY, 100)
    with expect_server_error(InvalidSharedMemoryRegionError, match=REGION_KEY):
        shared_memory_client.infer("segment", build_shared_inputs(INPUT_OFFSET))


def test_inference_client_registers_its_regions_again_after_a_restart(
    models_directory, reference_runner
):
    address = find_unused_address()
    valid = IMAGE[:, 0] > 20
    expected = reference_runner.run(IMAGE, valid, ["RESPONSE"])["RESPONSE"]
    with closing(InferenceClient(address, shared_memory=True)) as client:
        with run_shared_memory_server(address, models_directory):
            model = client.get_model("segment")
            assert (client.infer(model, IMAGE, valid, ["RESPONSE"])["RESPONSE"] == expected).all()
        with run_shared_memory_server(address, models_directory):
            assert (client.infer(model, IMAGE, valid, ["RESPONSE"])["RESPONSE"] == expected).all()
    assert not list(Path(SHARED_MEMORY_DIRECTORY).glob(f"{SHARED_MEMORY_PREFIX}*"))
