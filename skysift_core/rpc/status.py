"""Conversion between Skysift errors and gRPC statuses."""

import errno
import logging

import grpc
from google.protobuf import any_pb2
from google.rpc import error_details_pb2, status_pb2
from prometheus_client import Counter

from skysift_core import errors

logger = logging.getLogger(__name__)

_DOMAIN = "skysift"
_INTERNAL_ERROR_COUNT = Counter(
    "skysift_internal_errors", "Unexpected errors in calls and selections."
)
# A status travels in metadata, which gRPC limits to 8 KiB, and its message is sent twice.
_MAX_MESSAGE_BYTES = 1500
_CODE_BY_CATEGORY: dict[type[errors.SkysiftError], int] = {
    errors.InvalidArgumentError: grpc.StatusCode.INVALID_ARGUMENT.value[0],
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND.value[0],
    errors.ConflictError: grpc.StatusCode.ALREADY_EXISTS.value[0],
    errors.FailedPreconditionError: grpc.StatusCode.FAILED_PRECONDITION.value[0],
    errors.PermissionDeniedError: grpc.StatusCode.PERMISSION_DENIED.value[0],
    errors.UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED.value[0],
    errors.ResourceExhaustedError: grpc.StatusCode.RESOURCE_EXHAUSTED.value[0],
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE.value[0],
    errors.CancelledError: grpc.StatusCode.CANCELLED.value[0],
}
_CATEGORY_BY_CODE = {code: category for category, code in _CODE_BY_CATEGORY.items()}
_CLASS_BY_REASON = {
    value.reason: value
    for value in vars(errors).values()
    if isinstance(value, type) and issubclass(value, errors.SkysiftError)
}


def build_status(error: Exception) -> status_pb2.Status:
    """Return the status that a caller receives for `error`.

    An error outside the categories is logged and reported as INTERNAL, without its message.
    """
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        error = errors.DiskFullError("the service's disk is full; free some space, and retry")
    for category, code in _CODE_BY_CATEGORY.items():
        if isinstance(error, category):
            return pack_status(code, str(error), error.reason)
    _INTERNAL_ERROR_COUNT.inc()
    logger.error("unexpected error", exc_info=error)
    message = "internal error; see the service's log"
    return pack_status(grpc.StatusCode.INTERNAL.value[0], message, errors.SkysiftError.reason)


def pack_status(code: int, message: str, reason: str) -> status_pb2.Status:
    """Return a status with `message`, truncated to fit, and an ErrorInfo that holds `reason`."""
    detail = any_pb2.Any()
    detail.Pack(error_details_pb2.ErrorInfo(reason=reason, domain=_DOMAIN))
    truncated = message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    return status_pb2.Status(code=code, message=truncated, details=[detail])


def get_reason(status: status_pb2.Status) -> str:
    """Return the reason in the Skysift ErrorInfo of `status`, or "" if it has none."""
    info = error_details_pb2.ErrorInfo()
    for detail in status.details:
        if detail.Unpack(info) and info.domain == _DOMAIN:
            return str(info.reason)
    return ""


def build_error(status: status_pb2.Status) -> errors.SkysiftError:
    """Return the error for a received status: by its reason if that is known, else by its code."""
    category = _CATEGORY_BY_CODE.get(status.code, errors.SkysiftError)
    return _CLASS_BY_REASON.get(get_reason(status), category)(status.message)
