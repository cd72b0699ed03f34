"""Embedded mode: the selection and inference services inside the client's process."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from inference_service.server import run_inference_server
from selection_service.server import run_selection_server
from skysift.workspace import Workspace
from skysift_core.imagery.storage import S3_ROOT, parse_path


@contextmanager
def run_embedded_services(workspace: Workspace, models_directory: Path) -> Iterator[str]:
    """Run both services, and yield the address of the selection service.

    They listen on Unix sockets that only the current user can open, so the imagery roots need not
    restrict anything: the client may add any file that it can read.
    """
    imagery_roots = [Path("/"), parse_path(S3_ROOT)]
    with (
        TemporaryDirectory(prefix="skysift-") as socket_directory,
        run_inference_server(
            f"unix:{socket_directory}/inference", models_directory
        ) as inference_address,
        run_selection_server(
            f"unix:{socket_directory}/selection",
            str(workspace.ledger),
            workspace.cache,
            inference_address,
            imagery_roots,
        ) as selection_address,
    ):
        yield selection_address
