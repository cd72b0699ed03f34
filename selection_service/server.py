"""Assembly of the selection service."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import grpc
from google.longrunning.operations_pb2_grpc import add_OperationsServicer_to_server

from selection_service.api.operations_servicer import OperationsServicer
from selection_service.api.selection_servicer import SelectionServicer
from selection_service.ledger.database import Ledger
from selection_service.operations import OperationManager
from selection_service.scenes.imagery_roots import ImageryRoots
from selection_service.scoring.dask_backend import DaskBackend
from selection_service.scoring.inference_client import InferenceClient
from selection_service.selection.selector import Selector
from skysift_core.rpc.security import (
    NO_CLIENT_SECURITY,
    NO_SERVER_SECURITY,
    ClientSecurity,
    ServerSecurity,
)
from skysift_core.rpc.server import run_server
from skysift_core.v1.selection_pb2_grpc import add_SelectionServiceServicer_to_server

_SERVICE_NAMES = ["skysift.v1.SelectionService", "google.longrunning.Operations"]


@contextmanager
def run_selection_server(
    address: str,
    ledger_location: str,
    cache_directory: Path,
    inference_address: str,
    imagery_roots: Sequence[Path],
    drain_seconds: float = 0,
    shared_memory: bool = False,
    security: ServerSecurity = NO_SERVER_SECURITY,
    inference_security: ClientSecurity = NO_CLIENT_SECURITY,
    dask_address: str | None = None,
) -> Iterator[str]:
    """Run the selection service for the duration of the block, and yield its bound address.

    Args:
        address: The address to listen on. Port 0 binds a free port.
        ledger_location: The path of a SQLite file, or a PostgreSQL URL.
        cache_directory: The root of the score cache.
        inference_address: The address of a KServe v2 server.
        imagery_roots: The directories under which clients may name scenes.
        drain_seconds: The time that running calls get to finish at shutdown.
        shared_memory: Whether to send tiles to the inference service through shared memory.
        security: The TLS and authentication settings for this service's clients.
        inference_security: The credentials for the inference service.
        dask_address: The address of a Dask scheduler that runs the scans, if any.
    """
    dask_backend = None
    if dask_address:
        dask_backend = DaskBackend(dask_address, inference_address, inference_security)
    with (
        closing(Ledger(ledger_location)) as ledger,
        closing(InferenceClient(inference_address, shared_memory, inference_security)) as inference,
        closing(
            OperationManager(ledger, Selector(inference, cache_directory, dask_backend))
        ) as operations,
    ):

        def register_servicers(server: grpc.Server) -> None:
            servicer = SelectionServicer(
                ledger, ImageryRoots(imagery_roots), operations, inference, cache_directory
            )
            add_SelectionServiceServicer_to_server(servicer, server)
            add_OperationsServicer_to_server(OperationsServicer(operations), server)

        with run_server(
            address,
            register_servicers,
            _SERVICE_NAMES,
            drain_seconds=drain_seconds,
            security=security,
        ) as bound_address:
            yield bound_address
