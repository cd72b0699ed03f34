"""The `serve` command."""

import logging
import signal
import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from skysift.cli.options import (
    DEFAULT_MONITORING_OPTIONS,
    DEFAULT_SECURITY_OPTIONS,
    DEFAULT_WORKSPACE_OPTIONS,
    IMPLICIT_VALUES,
    MonitoringOptions,
    SecurityOptions,
    WorkspaceOptions,
)
from skysift.workspace import Workspace
from skysift_core.errors import (
    InvalidPathError,
)
from skysift_core.runtime import environment
from skysift_core.runtime.allocator import reuse_large_buffers
from skysift_core.runtime.logging_config import start_logging

if TYPE_CHECKING:
    from skysift_core.rpc.security import ClientSecurity, ServerSecurity

log = logging.getLogger(__name__)

_DEFAULT_ADDRESSES = {"inference": "127.0.0.1:8001", "selection": "127.0.0.1:8050"}
_DRAIN_SECONDS = 20
_SIGNAL_POLL_SECONDS = 0.5


@Parameter(name="*", group="Options of the selection service")
@dataclass(frozen=True, kw_only=True)
class SelectionServiceOptions:
    """The options that only the selection service reads."""

    inference: Annotated[
        str | None,
        Parameter(
            metavar="HOST:PORT",
            help=f"The inference service. Default: {_DEFAULT_ADDRESSES['inference']}.",
        ),
    ] = None
    inference_token_file: Annotated[
        str | None,
        Parameter(metavar="FILE", help="A file with the inference service's bearer token."),
    ] = None
    ledger: Annotated[
        str | None,
        Parameter(
            metavar="FILE | URL",
            help="A SQLite file or a postgresql:// URL. Default: the workspace's ledger.",
        ),
    ] = None
    dask: Annotated[
        str | None,
        Parameter(metavar="ADDRESS", help="Run scans on the workers of this Dask scheduler."),
    ] = None
    imagery_roots: Annotated[
        list[str] | None,
        Parameter(
            name="--imagery-root",
            metavar="DIR",
            help="A directory or s3:// prefix from which clients may add scenes. Repeatable.",
        ),
    ] = None


_DEFAULT_SELECTION_OPTIONS = SelectionServiceOptions()


def run(
    service: Annotated[
        str,
        Parameter(metavar="SERVICE", choices=tuple(_DEFAULT_ADDRESSES), help="The service to run."),
    ],
    /,
    *,
    listen: Annotated[
        str | None,
        Parameter(
            metavar="HOST:PORT",
            help="The address to listen on. "
            "Default: {inference} for inference, {selection} for selection.".format_map(
                _DEFAULT_ADDRESSES
            ),
        ),
    ] = None,
    tls_client_ca: Annotated[
        str | None,
        Parameter(metavar="FILE", help="Require client certificates from this authority."),
    ] = None,
    shared_memory: Annotated[
        str | None,
        Parameter(
            metavar="[PREFIX]",
            help="Pass tiles through /dev/shm, under keys that start with PREFIX, "
            f"or with '{IMPLICIT_VALUES['--shared-memory']}' if it is omitted.",
        ),
    ] = None,
    selection_options: SelectionServiceOptions = _DEFAULT_SELECTION_OPTIONS,
    location: WorkspaceOptions = DEFAULT_WORKSPACE_OPTIONS,
    monitoring: MonitoringOptions = DEFAULT_MONITORING_OPTIONS,
    security_options: SecurityOptions = DEFAULT_SECURITY_OPTIONS,
) -> None:
    """Run `service` in the foreground until SIGINT or SIGTERM."""
    from skysift.cli.metrics_server import start_metrics_server
    from skysift_core.rpc.security import ServerSecurity
    from skysift_core.rpc.server import parse_address

    start_logging(service, monitoring.log_level)
    address = listen or _DEFAULT_ADDRESSES[service]
    parse_address(address)
    security = ServerSecurity.from_environment(
        tls_cert=security_options.tls_cert,
        tls_key=security_options.tls_key,
        tls_client_ca=tls_client_ca,
        token_file=security_options.token_file,
        insecure=security_options.insecure,
    )
    security.require_secure_address(address)
    if monitoring.metrics:
        start_metrics_server(
            monitoring.metrics, allow_remote=security.insecure or bool(security.tls_cert)
        )
    stop_event = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_event.set())

    workspace = Workspace(location.workspace)
    if service == "inference":
        models_directory = Path(location.models or workspace.models)
        server = _build_inference_server(address, models_directory, shared_memory, security)
    else:
        server = _build_selection_server(
            address,
            workspace,
            selection_options,
            security,
            _build_inference_credentials(
                security, security_options.tls_ca, selection_options.inference_token_file
            ),
            use_shared_memory=shared_memory is not None,
            export_metrics=bool(monitoring.metrics),
        )
    with server as bound_address:
        log.info("the %s service is listening on %s until it is stopped", service, bound_address)
        # Handlers run in this thread, which a signal delivered to another thread does not wake.
        while not stop_event.wait(_SIGNAL_POLL_SECONDS):
            pass


def _build_inference_server(
    address: str, models_directory: Path, shared_memory_prefix: str | None, security: ServerSecurity
) -> AbstractContextManager[str]:
    from prometheus_client import REGISTRY

    from inference_service.metrics import InferenceCollector
    from inference_service.server import run_inference_server
    from skysift_core.models.model_repository import ModelRepository

    reuse_large_buffers()
    # A trainer publishes to the served repository only if the directory exists.
    models_directory.mkdir(parents=True, exist_ok=True)
    REGISTRY.register(InferenceCollector(ModelRepository(models_directory)))
    return run_inference_server(
        address, models_directory, _DRAIN_SECONDS, shared_memory_prefix, security
    )


def _build_selection_server(
    address: str,
    workspace: Workspace,
    options: SelectionServiceOptions,
    security: ServerSecurity,
    inference_credentials: ClientSecurity,
    *,
    use_shared_memory: bool,
    export_metrics: bool,
) -> AbstractContextManager[str]:
    from prometheus_client import REGISTRY

    from selection_service.ledger.database import Ledger
    from selection_service.metrics import LedgerCollector
    from selection_service.server import run_selection_server
    from skysift_core.imagery.storage import parse_path

    imagery_roots = [parse_path(root) for root in options.imagery_roots or ()]
    for root in imagery_roots:
        if not root.is_dir():
            raise InvalidPathError(f"--imagery-root {root} is not a directory; correct the path")
    if not imagery_roots:
        log.warning("there is no --imagery-root, so clients cannot add scenes")
    ledger_location = options.ledger or str(workspace.ledger)
    if export_metrics:
        REGISTRY.register(LedgerCollector(Ledger(ledger_location)))
    return run_selection_server(
        address,
        ledger_location,
        workspace.cache,
        options.inference or _DEFAULT_ADDRESSES["inference"],
        imagery_roots,
        _DRAIN_SECONDS,
        use_shared_memory,
        security,
        inference_credentials,
        options.dask,
    )


def _build_inference_credentials(
    security: ServerSecurity, tls_ca: str | None, token_file: str | None
) -> ClientSecurity:
    """Return the credentials with which the selection service calls the inference service.

    They include its own certificate if TLS is on, but never the token that its clients use.
    """
    from skysift_core.rpc.security import ClientSecurity

    tls_ca = tls_ca or environment.get_security_path("tls_ca")
    return ClientSecurity(
        tls_cert=security.tls_cert if tls_ca else None,
        tls_key=security.tls_key if tls_ca else None,
        token_file=token_file or environment.get_security_path("inference_token_file"),
        insecure=security.insecure,
        tls_ca=tls_ca,
    )
