"""A gRPC server with health checks, reflection, metrics and error translation."""

import logging
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from grpc_status import rpc_status
from prometheus_client import Counter, Histogram

from skysift_core.errors import InvalidAddressError, OverloadedError
from skysift_core.rpc.security import NO_SERVER_SECURITY, ServerSecurity
from skysift_core.rpc.status import build_status
from skysift_core.runtime.cancellation import is_request_active
from skysift_core.runtime.logging_config import REQUEST_ID_HEADER, request_id

logger = logging.getLogger(__name__)

MAX_CONCURRENT_CALLS = 64
"""The maximum number of concurrent calls, excluding health probes."""

# Calls beyond MAX_CALLS are rejected immediately, so these threads stay available for probes.
_PROBE_THREAD_COUNT = 16
_PROBE_METHODS = ("Check", "ServerLive", "ServerReady")
# These methods are called many times per second, so their successes are logged at DEBUG.
_FREQUENT_METHOD_PREFIXES = ("Model", "Get", "List", "Wait", "Server", "Repository", "System")
_REQUEST_ID_PATTERN = re.compile(r"[\w.-]{1,64}", re.ASCII)

_REQUEST_COUNT = Counter("skysift_requests", "Finished gRPC calls.", ["method", "code"])
_REQUEST_SECONDS = Histogram(
    "skysift_request_seconds",
    "Duration of gRPC calls.",
    ["method"],
    buckets=(0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300),
)


def parse_address(address: str) -> tuple[str, int]:
    """Split HOST:PORT into the host, without IPv6 brackets, and the port."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InvalidAddressError(
            f"{address!r} is not a valid address; use HOST:PORT, such as 127.0.0.1:8001"
        )
    return host.strip("[]"), int(port)


def _read_until_closed(requests: Iterator[Any]) -> Iterator[Any]:
    """Yield the requests, and raise `grpc.RpcError` at the end if the stream was cancelled."""
    yield from requests
    # gRPC can end a cancelled stream as if the client had closed it, and report the cancellation
    # afterwards. One more read is queued behind that event, and raises if it occurred.
    next(requests, None)


class _ServerInterceptor(grpc.ServerInterceptor):
    """Authenticates, limits, measures and logs each call, and converts its errors to statuses."""

    def __init__(self, security: ServerSecurity) -> None:
        self._security = security
        self._call_slots = threading.Semaphore(MAX_CONCURRENT_CALLS)

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler = continuation(handler_call_details)
        method_path = handler_call_details.method
        method = method_path.rpartition("/")[2]
        if handler is None or method in _PROBE_METHODS or method_path.startswith("/grpc.health."):
            return handler
        request_arity = "stream" if handler.request_streaming else "unary"
        response_arity = "stream" if handler.response_streaming else "unary"
        handler_field = f"{request_arity}_{response_arity}"
        implementation = getattr(handler, handler_field)

        def return_response(request: Any, context: grpc.ServicerContext) -> Any:
            with self._handle_call(method, context):
                if handler.request_streaming:
                    request = _read_until_closed(request)
                return implementation(request, context)

        def stream_responses(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
            with self._handle_call(method, context):
                yield from implementation(request, context)

        wrapper = stream_responses if handler.response_streaming else return_response
        return handler._replace(**{handler_field: wrapper})

    @contextmanager
    def _handle_call(self, method: str, context: grpc.ServicerContext) -> Iterator[None]:
        start_time = time.perf_counter()
        headers = {key: str(value) for key, value in context.invocation_metadata()}
        id_match = _REQUEST_ID_PATTERN.fullmatch(headers.get(REQUEST_ID_HEADER, ""))
        request_id.set(id_match[0] if id_match else uuid.uuid4().hex)
        is_request_active.set(context.is_active)
        code = "OK"
        is_admitted = False
        try:
            self._security.verify_token(headers.get("authorization", ""))
            is_admitted = self._call_slots.acquire(blocking=False)
            if not is_admitted:
                raise OverloadedError(
                    f"the service is at its limit of {MAX_CONCURRENT_CALLS} calls; retry shortly"
                )
            yield
        except grpc.RpcError:
            code = "CANCELLED"  # The client disconnected during its request stream.
            context.cancel()
        except NotImplementedError:
            code = "UNIMPLEMENTED"
            context.abort(grpc.StatusCode.UNIMPLEMENTED, f"{method} is not supported")
        except Exception as error:
            status = rpc_status.to_status(build_status(error))
            code = status.code.name
            context.abort_with_status(status)
        finally:
            if is_admitted:
                self._call_slots.release()
            _record_call(method, code, time.perf_counter() - start_time, is_admitted)


def _record_call(method: str, code: str, duration_seconds: float, is_admitted: bool) -> None:
    _REQUEST_COUNT.labels(method, code).inc()
    _REQUEST_SECONDS.labels(method).observe(duration_seconds)
    is_routine = code == "OK" and method.startswith(_FREQUENT_METHOD_PREFIXES)
    # Rejected calls are counted but logged at DEBUG, so that an overload does not fill the log.
    level = logging.DEBUG if is_routine or not is_admitted else logging.INFO
    fields = {"method": method, "code": code, "seconds": round(duration_seconds, 3)}
    logger.log(level, "call", extra={"fields": fields})


@contextmanager
def run_server(
    address: str,
    register_servicers: Callable[[grpc.Server], None],
    service_names: Sequence[str],
    options: Sequence[tuple[str, int]] = (),
    drain_seconds: float = 0,
    security: ServerSecurity = NO_SERVER_SECURITY,
) -> Iterator[str]:
    """Run a gRPC server for the duration of the block.

    Args:
        address: HOST:PORT or unix:PATH. Port 0 selects a free port.
        register_servicers: Adds the servicers to the server before it starts.
        service_names: The full names of the services, for health checks and reflection.
        options: Additional gRPC channel arguments.
        drain_seconds: How long running calls may continue after the block exits.
        security: The TLS and authentication settings.

    Yields:
        The bound address, with the actual port.
    """
    server = grpc.server(
        ThreadPoolExecutor(MAX_CONCURRENT_CALLS + _PROBE_THREAD_COUNT, thread_name_prefix="grpc"),
        interceptors=[_ServerInterceptor(security)],
        options=[
            # With SO_REUSEPORT, a second server would bind the same port without an error.
            ("grpc.so_reuseport", 0),
            ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
            *options,
        ],
    )
    register_servicers(server)
    health_servicer = health.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    for service_name in service_names:
        health_servicer.set(service_name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection(
        [*service_names, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    try:
        port = security.bind_port(server, address)
    except RuntimeError:
        raise InvalidAddressError(
            f"cannot listen on {address}, which is in use or not a local address; choose another"
        ) from None
    server.start()
    try:
        yield address if address.startswith("unix:") else f"{address.rpartition(':')[0]}:{port}"
    finally:
        health_servicer.enter_graceful_shutdown()
        server.stop(drain_seconds).wait()
