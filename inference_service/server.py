"""Assembly and startup of the inference service."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from tritonclient.grpc.service_pb2_grpc import add_GRPCInferenceServiceServicer_to_server

from inference_service.batching import Batcher
from inference_service.decoding import MAX_MESSAGE_BYTES
from inference_service.model_registry import ModelRegistry
from inference_service.servicer import InferenceServicer
from inference_service.shared_memory import SharedMemoryRegistry
from skysift_core.models.model_repository import ModelRepository
from skysift_core.rpc.security import NO_SERVER_SECURITY, ServerSecurity
from skysift_core.rpc.server import run_server

_SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Clients discover new replicas only when a connection closes. Running calls still complete.
    ("grpc.max_connection_age_ms", 300_000),
]


@contextmanager
def run_inference_server(
    address: str,
    models: Path | ModelRegistry,
    drain_seconds: float = 0,
    shared_memory_prefix: str | None = None,
    security: ServerSecurity = NO_SERVER_SECURITY,
) -> Iterator[str]:
    """Run the inference service for the duration of the block.

    Args:
        address: HOST:PORT or unix:PATH. Port 0 selects a free port.
        models: The directory of the model repository, or a registry.
        drain_seconds: How long running calls may continue after the block exits.
        shared_memory_prefix: The required prefix of shared-memory keys. None disables them.
        security: The TLS and authentication settings.

    Yields:
        The bound address, with the actual port.
    """
    registry = ModelRegistry(ModelRepository(models)) if isinstance(models, Path) else models
    with closing(Batcher()) as batcher:
        servicer = InferenceServicer(registry, batcher, SharedMemoryRegistry(shared_memory_prefix))
        with run_server(
            address,
            partial(add_GRPCInferenceServiceServicer_to_server, servicer),
            service_names=["inference.GRPCInferenceService"],
            options=_SERVER_OPTIONS,
            drain_seconds=drain_seconds,
            security=security,
        ) as bound_address:
            yield bound_address
