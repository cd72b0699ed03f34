"""The client's retry policy, against a gRPC server on loopback."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import grpc
import numpy as np
import pytest
from grpc_status import rpc_status
from tritonclient.grpc import service_pb2, service_pb2_grpc

from selection_service.scoring import inference_client
from selection_service.scoring.inference_client import InferenceClient
from selection_service.scoring.model_metadata import ModelMetadata
from skysift_core.errors import (
    InferenceServiceUnreachableError,
    OverloadedError,
    ResourceExhaustedError,
    UnavailableError,
)
from skysift_core.rpc.status import build_status

MODEL = ModelMetadata("external", "1", "uint8", {"IMAGE": [3, -1, -1]}, {"RESPONSE": []}, None)


class FailingServicer(service_pb2_grpc.GRPCInferenceServiceServicer):
    """Fails the first `failure_count` calls by calling `abort`, and answers the others."""

    def __init__(self, abort, failure_count):
        self.abort = abort
        self.failure_count = failure_count
        self.call_count = 0

    def ModelInfer(self, request, context):
        self.call_count += 1
        if self.call_count <= self.failure_count:
            self.abort(context)
        response = service_pb2.ModelInferResponse(raw_output_contents=[np.float32(0.5).tobytes()])
        response.outputs.add(name="RESPONSE", datatype="FP32", shape=[1])
        return response


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(inference_client, "_BACKOFF_SECONDS", (0, 0))
    monkeypatch.setattr(inference_client, "_OVERLOAD_BACKOFF_RANGE_SECONDS", (0, 0))


def build_abort(error):
    return lambda context: context.abort_with_status(rpc_status.to_status(build_status(error)))


@contextmanager
def run_server(servicer):
    server = grpc.server(ThreadPoolExecutor(1))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(servicer, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0)


def infer_response(servicer):
    pixels = np.ones((1, 3, 8, 8), np.uint8)
    with run_server(servicer) as address, closing(InferenceClient(address)) as client:
        return client.infer(MODEL, pixels, pixels[:, 0] > 0, ["RESPONSE"])["RESPONSE"].tolist()


def test_overloaded_is_retried_beyond_the_backoff_schedule():
    servicer = FailingServicer(build_abort(OverloadedError("the queue is full")), failure_count=5)
    assert infer_response(servicer) == [0.5]
    assert servicer.call_count == 6


@pytest.mark.parametrize(
    "abort",
    [
        build_abort(ResourceExhaustedError("too many regions; retry")),
        lambda context: context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too large; retry"),
    ],
    ids=["other reason", "no reason"],
)
def test_resource_exhausted_is_not_retried_without_the_overloaded_reason(abort):
    servicer = FailingServicer(abort, failure_count=1)
    with pytest.raises(ResourceExhaustedError) as caught:
        infer_response(servicer)
    assert caught.type is ResourceExhaustedError
    assert servicer.call_count == 1


def test_unavailable_is_retried_once_for_each_backoff():
    abort = build_abort(UnavailableError("shutting down"))
    assert infer_response(FailingServicer(abort, failure_count=2)) == [0.5]
    with pytest.raises(InferenceServiceUnreachableError):
        infer_response(FailingServicer(abort, failure_count=3))
