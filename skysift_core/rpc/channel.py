"""Client channels, and the translation of failed calls into Skysift errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.rpc import status_pb2
from grpc_status import rpc_status

from skysift_core.errors import SelectionServiceUnreachableError, WrongServiceError
from skysift_core.rpc.security import NO_CLIENT_SECURITY, ClientSecurity
from skysift_core.rpc.status import build_error, get_reason

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # Imagery and labels must not pass through an HTTP proxy that is set in the environment.
    ("grpc.enable_http_proxy", 0),
    # The default backoff grows to two minutes, which is far longer than a service restart.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class _HeaderInterceptor(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
):
    """Sets the metadata of every call to a fixed set of headers."""

    def __init__(self, headers: dict[str, str]) -> None:
        self._metadata = list(headers.items())

    def _set_headers(self, continuation: Any, call_details: Any, request: Any) -> Any:
        return continuation(call_details._replace(metadata=self._metadata), request)

    intercept_unary_unary = intercept_unary_stream = intercept_stream_unary = _set_headers  # type: ignore[assignment]


def open_channel(address: str, security: ClientSecurity = NO_CLIENT_SECURITY) -> grpc.Channel:
    """Open a channel to HOST:PORT or unix:PATH with the TLS settings and token of `security`."""
    if credentials := security.build_channel_credentials(address):
        channel = grpc.secure_channel(address, credentials, CHANNEL_OPTIONS)
    else:
        channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
    headers = security.build_headers()
    return grpc.intercept_channel(channel, _HeaderInterceptor(headers)) if headers else channel


def read_status(error: grpc.RpcError) -> status_pb2.Status:
    """Return the status of a failed call, with its details if the server sent any."""
    status_without_details = status_pb2.Status(code=error.code().value[0], message=error.details())
    return rpc_status.from_call(error) or status_without_details


def describe_unreachable(service: str, address: str) -> str:
    """Return the error message for a `service` that does not respond at `address`."""
    return (
        f"the {service} service at {address} cannot be reached; start it, "
        "correct the address, or check that the client's and the server's TLS settings match"
    )


@contextmanager
def translate_selection_errors(address: str) -> Iterator[None]:
    """Raise a failed call to the selection service as the matching Skysift error."""
    try:
        yield
    except grpc.RpcError as error:
        status = read_status(error)
        if error.code() == grpc.StatusCode.UNAVAILABLE and not get_reason(status):
            message = describe_unreachable("selection", address)
            raise SelectionServiceUnreachableError(message) from None
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            raise WrongServiceError(
                f"{address} is not a Skysift selection service; correct the address"
            ) from None
        raise build_error(status) from None
