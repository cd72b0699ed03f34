import errno
import re
from pathlib import Path

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2

from skysift_core import errors
from skysift_core.rpc.channel import translate_selection_errors
from skysift_core.rpc.status import build_error, build_status, get_reason, pack_status
from tests.skysift_core.rpc_support import METHOD_PATH, serve_handler

CODE_BY_CATEGORY = {
    errors.InvalidArgumentError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.ConflictError: grpc.StatusCode.ALREADY_EXISTS,
    errors.FailedPreconditionError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.PermissionDeniedError: grpc.StatusCode.PERMISSION_DENIED,
    errors.UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    errors.ResourceExhaustedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.CancelledError: grpc.StatusCode.CANCELLED,
}
ERROR_CLASSES = [
    value
    for value in vars(errors).values()
    if isinstance(value, type) and issubclass(value, errors.SkysiftError)
]


def call_failing_server(error):
    """Return the error that a client raises when a real server's handler raises `error`."""

    def raise_error(request, context):
        raise error

    with (
        serve_handler(raise_error) as (address, channel),
        pytest.raises(errors.SkysiftError) as raised,
        translate_selection_errors(address),
    ):
        channel.unary_unary(METHOD_PATH)(b"")
    return raised.value


def test_every_class_defines_a_unique_reason():
    assert [cls for cls in ERROR_CLASSES if "reason" not in vars(cls)] == []
    assert len({cls.reason for cls in ERROR_CLASSES}) == len(ERROR_CLASSES)


@pytest.mark.parametrize("category", CODE_BY_CATEGORY)
def test_every_class_in_a_category_round_trips_through_a_status(category):
    for error_class in (cls for cls in ERROR_CLASSES if issubclass(cls, category)):
        status = build_status(error_class("cause; remedy"))
        assert status.code == CODE_BY_CATEGORY[category].value[0]
        assert get_reason(status) == error_class.reason
        error = build_error(status)
        assert type(error) is error_class
        assert str(error) == "cause; remedy"


@pytest.mark.parametrize(
    "error_class", [errors.PoolExhaustedError, errors.InferenceServiceUnreachableError]
)
def test_class_and_message_round_trip_through_a_server(error_class):
    error = call_failing_server(error_class("cause; remedy"))
    assert type(error) is error_class
    assert str(error) == "cause; remedy"


def test_long_message_is_truncated_and_keeps_its_class():
    error = call_failing_server(errors.InvalidLabelError("é" * 20_000))
    assert type(error) is errors.InvalidLabelError
    assert set(str(error)) == {"é"}


@pytest.mark.parametrize(("category", "code"), CODE_BY_CATEGORY.items())
def test_unknown_reason_falls_back_to_the_category(category, code):
    status = pack_status(code.value[0], "cause", "REASON_FROM_A_NEWER_RELEASE")
    assert type(build_error(status)) is category


@pytest.mark.parametrize(("category", "code"), CODE_BY_CATEGORY.items())
def test_foreign_status_falls_back_to_the_category(category, code):
    status = status_pb2.Status(code=code.value[0], message="cause")
    assert type(build_error(status)) is category
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(reason=errors.NoScenesError.reason, domain="another-product")
    )
    assert type(build_error(status)) is category


def test_code_without_a_category_falls_back_to_the_base_class():
    status = status_pb2.Status(code=grpc.StatusCode.DATA_LOSS.value[0])
    assert type(build_error(status)) is errors.SkysiftError


def test_full_disk_is_reported_as_disk_full():
    status = build_status(OSError(errno.ENOSPC, "No space left on device"))
    assert type(build_error(status)) is errors.DiskFullError


@pytest.mark.parametrize("exception_class", [RuntimeError, ValueError, OSError])
def test_unexpected_exception_is_logged_and_not_sent(exception_class, caplog):
    def raise_exception(request, context):
        raise exception_class("secret")

    with serve_handler(raise_exception) as (_, channel), pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary(METHOD_PATH)(b"")
    assert raised.value.code() == grpc.StatusCode.INTERNAL
    assert "secret" not in str(raised.value)
    assert "secret" not in str(raised.value.trailing_metadata())
    assert "secret" in caplog.text


def test_manual_lists_every_class_with_its_reason():
    manual = (Path(__file__).parents[2] / "docs/errors.md").read_text()
    documented = re.findall(r"^\| `(\w+)` \| `(\w+)` \|", manual, re.MULTILINE)
    assert dict(documented) == {error.__name__: error.reason for error in ERROR_CLASSES}
