"""The skysift.v1 API, called through the generated stubs on a channel with default options."""

import sqlite3
import threading
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from google.longrunning import operations_pb2
from google.longrunning.operations_pb2_grpc import OperationsStub
from google.rpc.error_details_pb2 import ErrorInfo
from grpc import StatusCode
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from grpc_status import rpc_status

from inference_service.server import run_inference_server
from selection_service.ledger import batches
from selection_service.ledger.database import Ledger
from selection_service.server import run_selection_server
from skysift_core.enums import BatchState
from skysift_core.errors import (
    FailedPreconditionError,
    LedgerUnavailableError,
    UnsupportedFormatVersionError,
)
from skysift_core.networks.runners.runner import Runner
from skysift_core.rpc.status import build_error
from skysift_core.v1 import selection_pb2 as pb
from skysift_core.v1.selection_pb2_grpc import SelectionServiceStub
from tests.processes import wait_until
from tests.support import publish_random_model, write_raster


@pytest.fixture
def start_service(tmp_path):
    """A function that starts a selection service. All of a test's services share one ledger."""
    with ExitStack() as test_stack:
        inference_address = test_stack.enter_context(
            run_inference_server("127.0.0.1:0", tmp_path / "models")
        )

        def start_service():
            service_stack = test_stack.enter_context(ExitStack())
            server = run_selection_server(
                "127.0.0.1:0",
                str(tmp_path / "ledger"),
                tmp_path / "cache",
                inference_address,
                [tmp_path / "imagery"],
            )
            address = service_stack.enter_context(server)
            channel = service_stack.enter_context(grpc.insecure_channel(address))
            return SimpleNamespace(
                service=SelectionServiceStub(channel),
                operations=OperationsStub(channel),
                channel=channel,
                stop=service_stack.close,
            )

        yield start_service


@pytest.fixture
def api(start_service, tmp_path):
    api = start_service()
    for name in "abc":
        write_raster(tmp_path / "imagery" / f"{name}.tif")
    api.service.AddScenes(iter([pb.AddScenesRequest(paths=[f"{tmp_path}/imagery"], tile_size=64)]))
    return api


@pytest.fixture
def inference_gate(tmp_path, monkeypatch):
    """Publishes a model whose inference blocks until this event is set."""
    publish_random_model(tmp_path / "models")
    gate = threading.Event()
    original_run = Runner.run
    monkeypatch.setattr(
        Runner, "run", lambda *arguments: gate.wait(60) and original_run(*arguments)
    )
    yield gate
    gate.set()


def wait_for_operation(api, operation):
    deadline = time.monotonic() + 60
    request = operations_pb2.WaitOperationRequest(name=operation.name)
    while not operation.done and time.monotonic() < deadline:
        operation = api.operations.WaitOperation(request)
    assert operation.done
    return operation


def capture_rpc_error(method, request):
    with pytest.raises(grpc.RpcError) as raised:
        method(request)
    return raised.value


def assert_status(status, expected_code, expected_reason):
    assert status.code == expected_code.value[0]
    error_info = ErrorInfo.FromString(status.details[0].value)
    assert (error_info.domain, error_info.reason) == ("skysift", expected_reason)


def assert_rejected(method, request, expected_code, expected_reason):
    status = rpc_status.from_call(capture_rpc_error(method, request))
    assert_status(status, expected_code, expected_reason)


def count_pending_picks(api):
    return api.service.GetStatus(pb.GetStatusRequest()).pending


def build_label_request(request_id, box_size):
    label = pb.Label(class_name="plane", scene="a.tif", box=pb.Box(max_x=box_size, max_y=box_size))
    return pb.SubmitLabelsRequest(request_id=request_id, labels=pb.Labels(objects=[label]))


def test_select_returns_before_inference_and_is_idempotent(api, inference_gate):
    request = pb.SelectRequest(request_id="once", budget=4)
    first = api.service.Select(request, timeout=10)
    second = api.service.Select(request, timeout=10)
    assert first.name == second.name
    assert not first.done and not second.done
    conflicting = pb.SelectRequest(request_id="once", budget=5)
    assert_rejected(api.service.Select, conflicting, StatusCode.ALREADY_EXISTS, "REQUEST_MISMATCH")
    inference_gate.set()
    assert pb.Batch.FromString(wait_for_operation(api, first).response.value).size == 4
    assert api.service.Select(request).done
    assert count_pending_picks(api) == 4


def test_cancelled_selection_stores_no_picks_and_can_be_resumed(api, inference_gate):
    request = pb.SelectRequest(request_id="again", budget=4)
    operation = api.service.Select(request)
    api.operations.CancelOperation(operations_pb2.CancelOperationRequest(name=operation.name))
    inference_gate.set()
    assert_status(wait_for_operation(api, operation).error, StatusCode.CANCELLED, "CANCELLED")
    assert count_pending_picks(api) == 0
    assert wait_for_operation(api, api.service.Select(request)).HasField("response")
    assert count_pending_picks(api) == 4


def test_second_service_resumes_only_an_abandoned_selection(
    api, start_service, inference_gate, tmp_path
):
    def load_batch():
        with closing(Ledger(str(tmp_path / "ledger"))) as ledger, ledger.begin_read() as connection:
            return batches.find_batch(connection, operation.name.removeprefix("operations/"))

    operation = api.service.Select(pb.SelectRequest(budget=4))
    second_api = start_service()
    first_owner = load_batch().owner
    second_api.operations.GetOperation(operations_pb2.GetOperationRequest(name=operation.name))
    assert load_batch().owner == first_owner
    wait_until(lambda: load_batch().outcome)  # The model version is pinned.
    threading.Timer(1, inference_gate.set).start()
    api.stop()
    publish_random_model(tmp_path / "models", seed=1)
    batch = pb.Batch.FromString(wait_for_operation(second_api, operation).response.value)
    assert batch.model == "segment:1"
    assert load_batch().owner != first_owner
    assert count_pending_picks(second_api) == 4


def test_failed_operation_has_reason_in_every_service(api, start_service):
    request = pb.SelectRequest(budget=1000, strategy="random", preselect=1)
    assert wait_for_operation(api, api.service.Select(request)).HasField("response")
    operation = wait_for_operation(api, api.service.Select(request))
    assert_status(operation.error, StatusCode.FAILED_PRECONDITION, "POOL_EXHAUSTED")
    get_request = operations_pb2.GetOperationRequest(name=operation.name)
    assert start_service().operations.GetOperation(get_request).error == operation.error


def test_failure_stored_without_reason_keeps_its_code(api, tmp_path):
    code = StatusCode.FAILED_PRECONDITION.value[0]
    outcome = {"code": code, "message": "stored message"}
    with closing(Ledger(str(tmp_path / "ledger"))) as ledger, ledger.begin_write() as connection:
        batches.insert_batch(connection, "legacy", {"budget": 1})
        batches.update_batch(connection, "legacy", state=BatchState.FAILED, outcome=outcome)
    request = operations_pb2.GetOperationRequest(name="operations/legacy")
    operation = api.operations.GetOperation(request)
    assert operation.done
    assert (operation.error.code, operation.error.message) == (code, "stored message")
    assert type(build_error(operation.error)) is FailedPreconditionError


def test_batch_of_5000_picks_fits_default_message_limit(start_service, tmp_path):
    api = start_service()
    scene = write_raster(tmp_path / "imagery/a.tif", np.ones((1, 4608, 4608), "uint8"), tiled=True)
    api.service.AddScenes(iter([pb.AddScenesRequest(paths=[str(scene)], tile_size=64)]))
    request = pb.SelectRequest(request_id="large", budget=5000, strategy="random")
    wait_for_operation(api, api.service.Select(request))
    single_page = api.service.GetBatch(pb.GetBatchRequest(id="large"))
    assert [pick.rank for pick in single_page.picks] == list(range(1, 5001))
    assert not single_page.next_page_token
    first_page = api.service.GetBatch(pb.GetBatchRequest(id="large", page_size=3000))
    second_page = api.service.GetBatch(
        pb.GetBatchRequest(id="large", page_token=first_page.next_page_token)
    )
    assert [*first_page.picks, *second_page.picks] == list(single_page.picks)


def test_list_scenes_is_paginated(api):
    first_page = api.service.ListScenes(pb.ListScenesRequest(page_size=2))
    second_page = api.service.ListScenes(
        pb.ListScenesRequest(page_token=first_page.next_page_token)
    )
    names = [scene.name for scene in [*first_page.scenes, *second_page.scenes]]
    assert names == ["a.tif", "b.tif", "c.tif"]
    assert not second_page.next_page_token


def test_retried_write_returns_first_response(api):
    first_response = api.service.SubmitLabels(iter([build_label_request("one", 10)]))
    assert first_response.changed
    assert api.service.SubmitLabels(iter([build_label_request("one", 10)])) == first_response
    conflicting = iter([build_label_request("one", 20)])
    assert_rejected(
        api.service.SubmitLabels, conflicting, StatusCode.ALREADY_EXISTS, "REQUEST_MISMATCH"
    )


def test_interrupted_stream_stores_nothing(api):
    def generate_interrupted_stream():
        yield build_label_request("", 10)
        time.sleep(0.01)
        raise ConnectionError

    for _ in range(50):
        capture_rpc_error(api.service.SubmitLabels, generate_interrupted_stream())
    time.sleep(0.3)
    assert not api.service.GetStatus(pb.GetStatusRequest()).objects


def test_paths_outside_imagery_roots_are_rejected(api, tmp_path):
    outside_path = write_raster(tmp_path / "outside.tif")
    (tmp_path / "imagery/link.tif").symlink_to(outside_path)
    for path in (
        outside_path,
        tmp_path / "imagery",
        tmp_path / "imagery/../outside.tif",
        tmp_path / "missing",
    ):
        stream = iter([pb.AddScenesRequest(paths=[str(path)])])
        assert_rejected(
            api.service.AddScenes, stream, StatusCode.PERMISSION_DENIED, "OUTSIDE_IMAGERY_ROOTS"
        )


def build_feature_stream(embeddings):
    return [pb.SelectFromFeaturesRequest(budget=1, dimension=1, embeddings=embeddings)]


def build_detection_stream(**fields):
    image = pb.ImageDetections(width=8, height=8, **fields)
    return [pb.SelectFromDetectionsRequest(budget=1, images=[image])]


@pytest.mark.parametrize(
    ("method_name", "payload", "expected_reason"),
    [
        ("SelectFromFeatures", build_feature_stream(np.float32("nan").tobytes()), "INVALID_TENSOR"),
        ("SelectFromFeatures", build_feature_stream(bytes(5)), "INVALID_TENSOR"),
        (
            "SelectFromDetections",
            build_detection_stream(name="a", boxes=bytes(20)),
            "INVALID_TENSOR",
        ),
        ("SelectFromDetections", build_detection_stream(name=""), "MALFORMED_REQUEST"),
        ("SubmitLabels", [], "MALFORMED_REQUEST"),
        ("ListScenes", pb.ListScenesRequest(page_token="x"), "MALFORMED_REQUEST"),
        ("ListScenes", pb.ListScenesRequest(page_size=-1), "OUT_OF_RANGE"),
        ("Select", pb.SelectRequest(budget=0), "OUT_OF_RANGE"),
        ("Select", pb.SelectRequest(budget=1, aoi=[pb.Labels()]), "INVALID_AOI"),
    ],
)
def test_invalid_request_has_specific_reason(api, method_name, payload, expected_reason):
    request = iter(payload) if isinstance(payload, list) else payload
    method = getattr(api.service, method_name)
    assert_rejected(method, request, StatusCode.INVALID_ARGUMENT, expected_reason)


def test_error_message_names_field_and_value(api):
    message = capture_rpc_error(api.service.Select, pb.SelectRequest(budget=-7)).details()
    assert "budget" in message and "-7" in message


def test_unknown_batch_or_operation_is_not_found(api):
    for method, request in (
        (api.service.GetBatch, pb.GetBatchRequest(id="missing")),
        (
            api.operations.GetOperation,
            operations_pb2.GetOperationRequest(name="operations/missing"),
        ),
    ):
        assert_rejected(method, request, StatusCode.NOT_FOUND, "BATCH_NOT_FOUND")


def test_list_operations_is_unimplemented(api):
    error = capture_rpc_error(api.operations.ListOperations, operations_pb2.ListOperationsRequest())
    assert error.code() == StatusCode.UNIMPLEMENTED


def test_reflection_lists_both_services(api):
    services = ProtoReflectionDescriptorDatabase(api.channel).get_services()
    assert {"skysift.v1.SelectionService", "google.longrunning.Operations"} <= set(services)


@pytest.mark.sqlite
def test_ledger_with_newer_format_version_is_rejected(tmp_path):
    path = tmp_path / "ledger"
    Ledger(str(path)).close()
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE workspace SET format_version = 99")
    with pytest.raises(UnsupportedFormatVersionError, match=r"\b99\b"):
        Ledger(str(path))


@pytest.mark.sqlite
def test_file_that_is_not_a_ledger_is_rejected_and_unmodified(tmp_path):
    path = tmp_path / "ledger"
    content = "not a ledger" * 100
    path.write_text(content)
    with pytest.raises(LedgerUnavailableError):
        Ledger(str(path))
    assert path.read_text() == content
