"""Parity with NVIDIA's Triton server, and compatibility with third-party clients."""

import json
import os
import queue
import re
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

import skysift
from inference_service.server import run_inference_server
from selection_service.scoring.inference_client import InferenceClient
from skysift_core.errors import ModelIndexUnavailableError, SkysiftError
from skysift_core.models.tensor_contract import MAX_BATCH_SIZE
from skysift_core.rpc.channel import open_channel
from tests.processes import (
    find_program,
    find_unused_address,
    wait_until,
)
from tests.support import (
    build_inputs,
    build_outputs,
    draw_bright_boxes,
    generate_texture,
    publish_random_model,
    summarise_picks,
    write_json,
    write_raster,
)

REPOSITORY_ROOT = Path(__file__).parents[2]
TRITON_PYTHON = REPOSITORY_ROOT / "build/triton/bin/python"
NODE_EXAMPLE_DIRECTORY = REPOSITORY_ROOT / "examples/node"
IMAGES = np.stack([generate_texture(64, 64, seed=seed) for seed in range(3)])


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    publish_random_model(directory)
    return directory


@pytest.fixture(scope="module")
def skysift_address(model_directory):
    with run_inference_server("127.0.0.1:0", model_directory) as address:
        yield address


@pytest.fixture(scope="module")
def triton_address(model_directory):
    if not TRITON_PYTHON.exists():
        pytest.skip("needs `make build/triton/installed`")
    # Triton's Python backend links against the libpython of its own interpreter.
    script = "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"
    library_directory = subprocess.check_output([TRITON_PYTHON, "-c", script], text=True).strip()
    environment = os.environ | {
        "PATH": f"{TRITON_PYTHON.parent}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": library_directory,
    }
    grpc_address, http_address = find_unused_address(), find_unused_address()
    ports = [address.partition(":")[2] for address in (grpc_address, http_address)]
    command = [TRITON_PYTHON, "-m", "examples.triton_server", model_directory, *ports]

    def is_model_ready():
        assert process.poll() is None
        with suppress(SkysiftError), closing(InferenceClient(grpc_address)) as client:
            return client.get_model("segment")

    with subprocess.Popen(command, cwd=REPOSITORY_ROOT, env=environment) as process:
        try:
            wait_until(is_model_ready, 120)
            yield grpc_address
        finally:
            process.terminate()


@pytest.fixture(params=["skysift", "triton"])
def address(request):
    return request.getfixturevalue(f"{request.param}_address")


def test_health_and_metadata(triton_client):
    assert triton_client.is_server_live()
    assert triton_client.is_server_ready()
    assert triton_client.is_model_ready("segment")
    assert not triton_client.is_model_ready("other")
    assert not triton_client.is_model_ready("segment", "7")
    metadata = triton_client.get_model_metadata("segment")
    assert metadata.versions == ["1"]
    assert metadata.inputs[0].shape == [-1, 3, -1, -1]
    assert {tensor.name: tensor.shape for tensor in metadata.outputs}["EMBEDDING"] == [-1, 128]
    config = triton_client.get_model_config("segment").config
    assert config.max_batch_size == MAX_BATCH_SIZE
    assert config.input[1].optional
    with pytest.raises(InferenceServerException, match="NOT_FOUND"):
        triton_client.get_model_metadata("other")


def test_response_has_request_id_and_only_requested_outputs(triton_client, address):
    response = triton_client.infer(
        "segment", build_inputs(IMAGE=IMAGES), outputs=build_outputs("EMBEDDING"), request_id="r1"
    ).get_response()
    assert (response.id, response.model_name, response.model_version) == ("r1", "segment", "1")
    (output,) = response.outputs
    assert (output.name, output.datatype, output.shape) == ("EMBEDDING", "FP32", [3, 128])

    request = service_pb2.ModelInferRequest(model_name="segment", outputs=[{"name": "EMBEDDING"}])
    typed_contents = {"uint_contents": IMAGES.ravel().tolist()}
    request.inputs.add(name="IMAGE", datatype="UINT8", shape=IMAGES.shape, contents=typed_contents)
    with open_channel(address) as channel:
        typed_response = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert typed_response.raw_output_contents == response.raw_output_contents


@pytest.mark.parametrize("overrides", [{"model_name": "other"}, {"model_version": "9"}])
def test_unknown_model_or_version_is_not_found(triton_client, overrides):
    with pytest.raises(InferenceServerException, match="NOT_FOUND"):
        triton_client.infer(
            **{"model_name": "segment", "inputs": build_inputs(IMAGE=IMAGES)} | overrides
        )


INVALID_TENSORS = {
    "band-count": {"inputs": build_inputs(IMAGE=IMAGES[:, :2])},
    "empty-batch": {"inputs": build_inputs(IMAGE=IMAGES[:0])},
    "batch-size": {"inputs": build_inputs(IMAGE=np.zeros((MAX_BATCH_SIZE + 1, 3, 1, 1), np.uint8))},
    "dtype": {"inputs": build_inputs(IMAGE=IMAGES.astype(np.float32))},
    "input-name": {"inputs": build_inputs(PIXELS=IMAGES)},
    "byte-count": {"inputs": [build_inputs(IMAGE=IMAGES)[0].set_shape([2, 3, 64, 64])]},
    "output-name": {"outputs": build_outputs("BOXES")},
}


@pytest.mark.parametrize("overrides", INVALID_TENSORS.values(), ids=INVALID_TENSORS.keys())
def test_invalid_tensor_is_rejected(triton_client, overrides):
    with pytest.raises(InferenceServerException, match="INVALID_ARGUMENT"):
        triton_client.infer("segment", **{"inputs": build_inputs(IMAGE=IMAGES)} | overrides)


def test_stream_survives_invalid_request(triton_client):
    response_ids = queue.SimpleQueue()
    triton_client.start_stream(
        lambda result, error: response_ids.put(result and result.get_response().id)
    )
    for index, images in enumerate([IMAGES, IMAGES[:, :2], IMAGES]):
        triton_client.async_stream_infer(
            "segment", build_inputs(IMAGE=images), request_id=str(index)
        )
    assert {response_ids.get(timeout=30) for _ in range(3)} == {"0", None, "2"}
    triton_client.stop_stream()


def test_selection_through_triton_gives_same_picks(
    skysift_address, triton_address, start_skysift, tmp_path
):
    scene_path = write_raster(tmp_path / "a.tif", generate_texture(400, 300))
    batches = {}
    for name, inference_address in {"skysift": skysift_address, "triton": triton_address}.items():
        options = f"-w {name}-workspace --inference {inference_address} --imagery-root ."
        server = start_skysift(f"serve selection {options}")
        with skysift.Client(server=server.address) as client:
            client.add(scene_path, tile_size=64)
            batches[name] = client.select(5, strategy="hybrid-cluster", model="segment")
            if name == "triton":
                with pytest.raises(ModelIndexUnavailableError):
                    client.select(1)
    assert summarise_picks(batches["triton"]) == summarise_picks(batches["skysift"])
    assert batches["triton"]["model"] == "segment:1"


def call_grpcurl(address, method, request):
    command = [find_program("grpcurl"), "-plaintext", "-d", json.dumps(request), address, method]
    return json.loads(subprocess.check_output(command))


def test_grpcurl_calls_both_services_by_reflection(skysift_address, start_skysift, tmp_path):
    tensor = {
        "name": "IMAGE",
        "datatype": "UINT8",
        "shape": [1, 3, 2, 2],
        "contents": {"uint_contents": list(range(12))},
    }
    request = {"model_name": "segment", "inputs": [tensor]}
    response = call_grpcurl(skysift_address, "inference.GRPCInferenceService/ModelInfer", request)
    assert len(response["outputs"]) == 3

    address = start_skysift(
        f"serve selection --inference {skysift_address} --imagery-root ."
    ).address
    request = {"paths": [str(write_raster(tmp_path / "a.tif"))], "tile_size": 64}
    assert call_grpcurl(address, "skysift.v1.SelectionService/AddScenes", request)["added"] == 1
    operation = call_grpcurl(address, "skysift.v1.SelectionService/Select", {"budget": 2})

    def poll_operation():
        request = {"name": operation["name"], "timeout": "5s"}
        method = "google.longrunning.Operations/WaitOperation"
        return call_grpcurl(address, method, request).get("response")

    assert wait_until(poll_operation)["size"] == 2


@pytest.mark.parametrize("mode_options", [[], ["--streaming"]], ids=["unary", "streaming"])
def test_perf_analyzer_measures_throughput(skysift_address, mode_options):
    options = (
        "-m segment -i grpc --shape IMAGE:3,64,64 --shape VALID:64,64 -b 2 "
        "--concurrency-range 2 --request-count 20 --warmup-request-count 2"
    )
    command = [find_program("perf_analyzer"), "-u", skysift_address, *options.split()]
    output = subprocess.check_output([*command, *mode_options], text=True, timeout=120)
    assert float(re.search(r"throughput: ([\d.]+)", output)[1]) > 0


def test_node_client_runs_a_round_with_watching_trainer(start_skysift, tmp_path):
    if not (NODE_EXAMPLE_DIRECTORY / "node_modules").exists():
        pytest.skip("needs `npm install` in examples/node")
    boxes = [(x, y, x + 40, y + 40) for x in range(20, 1000, 150) for y in range(20, 500, 150)]
    write_raster(tmp_path / "pool/a.tif", draw_bright_boxes(boxes, 2048, 512))
    boxes_path = write_json(tmp_path / "boxes.json", {"a.tif": boxes})
    inference_address = start_skysift("serve inference").address
    address = start_skysift(
        f"serve selection --inference {inference_address} --imagery-root ."
    ).address
    start_skysift(f"train --watch --min-new 2 --poll-seconds 0.2 --max-steps 2 --server {address}")
    command = [find_program("node"), NODE_EXAMPLE_DIRECTORY / "round.js"]
    arguments = [address, tmp_path / "pool", "2", boxes_path]
    result = json.loads(subprocess.check_output([*command, *arguments], timeout=120))
    assert result["chipCount"] == result["donePickCount"] == 2
    assert result["nextBatch"]["model"] == "segment:1"
