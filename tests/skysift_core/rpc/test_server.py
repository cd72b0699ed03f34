import threading

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from skysift_core.errors import InvalidArgumentError, OverloadedError
from skysift_core.rpc.channel import read_status
from skysift_core.rpc.server import MAX_CONCURRENT_CALLS
from skysift_core.rpc.status import get_reason
from tests.skysift_core.rpc_support import METHOD_PATH, serve_handler


def test_health_check_succeeds_while_excess_calls_are_rejected():
    started_calls, may_return = threading.Semaphore(0), threading.Event()

    def block_call(request, context):
        started_calls.release()
        may_return.wait(30)
        return b"done"

    with serve_handler(block_call) as (_, channel):
        method = channel.unary_unary(METHOD_PATH)
        blocked_calls = [method.future(b"") for _ in range(MAX_CONCURRENT_CALLS)]
        assert all(started_calls.acquire(timeout=30) for _ in blocked_calls)
        rejected_call = method.future(b"")
        assert rejected_call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert get_reason(read_status(rejected_call)) == OverloadedError.reason
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 10)
        assert health.status == health.SERVING
        may_return.set()
        assert {call.result() for call in blocked_calls} == {b"done"}


def test_second_server_cannot_bind_the_same_port():
    with (
        serve_handler(print) as (address, _),
        pytest.raises(InvalidArgumentError, match=address),
        serve_handler(print, address),
    ):
        pass
