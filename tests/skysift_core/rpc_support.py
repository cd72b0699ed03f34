"""A gRPC server with one method, for tests of the transport."""

from contextlib import contextmanager

import grpc

from skysift_core.rpc.channel import open_channel
from skysift_core.rpc.server import run_server

METHOD_PATH = "/test/Call"


@contextmanager
def serve_handler(handler, address="127.0.0.1:0"):
    """Serve the unary `handler` at METHOD_PATH, and yield the bound address and a channel."""

    def register_handler(server):
        methods = {"Call": grpc.unary_unary_rpc_method_handler(handler)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", methods)])

    with (
        run_server(address, register_handler, []) as bound_address,
        open_channel(bound_address) as channel,
    ):
        yield bound_address, channel
