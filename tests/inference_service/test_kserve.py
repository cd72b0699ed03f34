"""The inference service, tested through an unmodified tritonclient."""

import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from skysift_core.errors import (
    InvalidTensorError,
    MalformedRequestError,
    MissingModelOutputError,
    ModelNotFoundError,
    OutOfRangeError,
)
from skysift_core.models.model_repository import ModelRepository
from skysift_core.rpc.channel import open_channel, read_status
from skysift_core.rpc.status import get_reason
from tests.inference_service.inference_support import IMAGE, expect_server_error
from tests.support import build_inputs, build_outputs, generate_texture, publish_random_model


def test_health_and_metadata_describe_the_models(triton_client):
    assert triton_client.is_server_live()
    assert triton_client.is_server_ready()
    assert triton_client.is_model_ready("segment")
    assert not triton_client.is_model_ready("other")
    assert not triton_client.is_model_ready("segment", "7")
    assert triton_client.get_server_metadata().name == "skysift"
    versions = {
        (model.name, model.version) for model in triton_client.get_model_repository_index().models
    }
    assert versions >= {("segment", "1"), ("encoder", "1")}
    image = triton_client.get_model_metadata("segment").inputs[0]
    assert (image.name, image.datatype, image.shape) == ("IMAGE", "UINT8", [-1, 3, -1, -1])
    parameters = triton_client.get_model_config("segment").config.parameters
    manifest = json.loads(parameters["manifest"].string_value)
    assert manifest["content_hash"] == parameters["content_hash"].string_value != ""


def test_requested_outputs_equal_those_of_the_runner(triton_client, reference_runner):
    output_names = ["SAMPLES", "UNCERTAINTY", "EMBEDDING"]
    valid = IMAGE[:, 0] > 20
    result = triton_client.infer(
        "segment",
        build_inputs(VALID=valid, IMAGE=IMAGE),
        outputs=build_outputs(*output_names),
        request_id="request-1",
        parameters={"mc_passes": 3, "seed": "5"},
    )
    response = result.get_response()
    assert (response.id, response.model_version) == ("request-1", "1")
    assert [output.name for output in response.outputs] == output_names
    for name, expected in reference_runner.run(IMAGE, valid, output_names, 3, 5).items():
        np.testing.assert_allclose(result.as_numpy(name), expected, atol=1e-5)


def test_typed_contents_are_validated_and_equal_raw_contents(triton_client, address):
    expected = triton_client.infer("segment", build_inputs(IMAGE=IMAGE)).get_response()
    request = service_pb2.ModelInferRequest(model_name="segment")
    tensor = request.inputs.add(name="IMAGE", datatype="UINT8", shape=IMAGE.shape)
    tensor.contents.uint_contents.extend(IMAGE.ravel().tolist())
    with open_channel(address) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        assert stub.ModelInfer(request).raw_output_contents == expected.raw_output_contents

        tensor.contents.uint_contents[0] = 256
        with pytest.raises(grpc.RpcError, match="UINT8") as raised:
            stub.ModelInfer(request)
        assert get_reason(read_status(raised.value)) == InvalidTensorError.reason

        request.raw_input_contents.append(b"short")
        with pytest.raises(grpc.RpcError, match="5 bytes") as raised:
            stub.ModelInfer(request)
        assert get_reason(read_status(raised.value)) == InvalidTensorError.reason


@pytest.mark.parametrize(
    ("overrides", "error_class", "expected_value"),
    [
        ({"model_name": "other"}, ModelNotFoundError, "other"),
        ({"model_name": "../segment"}, ModelNotFoundError, "../segment"),
        ({"model_version": "9"}, ModelNotFoundError, "segment:9"),
        ({"inputs": build_inputs(IMAGE=IMAGE[:, :2])}, InvalidTensorError, "3 bands"),
        ({"inputs": build_inputs(IMAGE=IMAGE[:0])}, OutOfRangeError, "tiles"),
        ({"inputs": build_inputs(IMAGE=IMAGE.astype("f4"))}, InvalidTensorError, "UINT8"),
        ({"inputs": build_inputs(PIXELS=IMAGE)}, InvalidTensorError, "PIXELS.*IMAGE"),
        ({"inputs": build_inputs(IMAGE=IMAGE, VALID=IMAGE > 0)}, InvalidTensorError, "VALID"),
        ({"outputs": build_outputs("BOXES")}, InvalidTensorError, "BOXES"),
        ({"parameters": {"mc_passes": 1}}, OutOfRangeError, "mc_passes"),
        ({"parameters": {"seed": 1.5}}, MalformedRequestError, r"seed.*1\.5"),
        (
            {"model_name": "no-dropout", "outputs": build_outputs("VARIANCE")},
            MissingModelOutputError,
            "dropout",
        ),
    ],
)
def test_invalid_request_is_rejected(triton_client, overrides, error_class, expected_value):
    arguments = {"model_name": "segment", "inputs": build_inputs(IMAGE=IMAGE)} | overrides
    with expect_server_error(error_class, match=expected_value):
        triton_client.infer(**arguments)


def test_messages_can_exceed_the_default_grpc_limit(triton_client):
    image = np.tile(generate_texture(160, 160), (64, 1, 1, 1))
    result = triton_client.infer(
        "segment", build_inputs(IMAGE=image), outputs=build_outputs("PROBABILITY")
    )
    probability = result.as_numpy("PROBABILITY")
    assert min(image.nbytes, probability.nbytes) > 4 << 20
    np.testing.assert_allclose(probability[63], probability[0], atol=1e-2)


def test_stream_preserves_order_and_continues_after_an_invalid_request(triton_client):
    results = queue.SimpleQueue()
    triton_client.start_stream(lambda result, error: results.put(error or result.get_response().id))
    for index in range(40):
        image = IMAGE[:1, :2] if index == 1 else IMAGE[:1]
        triton_client.async_stream_infer(
            "segment", build_inputs(IMAGE=image), request_id=str(index)
        )
    triton_client.stop_stream()
    received = [results.get(timeout=30) for _ in range(40)]
    assert "3 bands" in str(received.pop(1))
    assert received == [str(index) for index in range(40) if index != 1]


def test_encoder_is_served_without_a_repository_entry(triton_client):
    embeddings = triton_client.infer("encoder", build_inputs(IMAGE=IMAGE)).as_numpy("EMBEDDING")
    assert embeddings.shape == (3, 512)
    assert not np.allclose(embeddings[0], embeddings[1])


def test_promotion_and_rollback_fail_no_concurrent_request(triton_client, models_directory):
    publish_random_model(models_directory, "swapped")
    should_stop = threading.Event()

    def request_score(version=""):
        inputs, outputs = build_inputs(IMAGE=IMAGE[:1]), build_outputs("RESPONSE")
        result = triton_client.infer("swapped", inputs, version, outputs)
        return result.get_response().model_version, float(result.as_numpy("RESPONSE")[0])

    def request_scores_until_stopped():
        results = set()
        while not should_stop.is_set():
            results.add(request_score())
        return results

    with ThreadPoolExecutor(3) as executor:
        try:
            futures = [executor.submit(request_scores_until_stopped) for _ in range(3)]
            expected_scores = dict([request_score()])
            assert list(expected_scores) == ["1"]
            publish_random_model(models_directory, "swapped", seed=1)
            expected_scores.update([request_score()])
            assert list(expected_scores) == ["1", "2"]
            assert request_score("1")[0] == "1"
            ModelRepository(models_directory).roll_back("swapped")
            assert request_score()[0] == "1"
        finally:
            should_stop.set()
    assert abs(expected_scores["1"] - expected_scores["2"]) > 0.01
    for version, score in set().union(*(future.result() for future in futures)):
        assert score == pytest.approx(expected_scores[version], abs=0.003)
