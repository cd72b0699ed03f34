"""Opening of the client or the model repository that a command's options name.

Heavy modules are imported inside the functions, so that a command's help does not load them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from skysift.cli.options import ConnectionOptions, WorkspaceOptions
from skysift.cli.progress import display_progress
from skysift.workspace import Workspace
from skysift_core.errors import ModelNotFoundError, WorkspaceNotFoundError

if TYPE_CHECKING:
    from skysift.client import Client
    from skysift_core.models.model_repository import ModelRepository


def require_workspace(options: ConnectionOptions) -> None:
    """Raise `WorkspaceNotFoundError` unless `options` name a server or an existing workspace."""
    if not (options.server or Workspace(options.workspace).ledger.exists()):
        raise WorkspaceNotFoundError(
            f"there is no workspace at {options.workspace}; "
            "create one with `skysift add PATH`, or name another with -w"
        )


@contextmanager
def open_client(options: ConnectionOptions, *, needs_workspace: bool = True) -> Iterator[Client]:
    """Yield a client whose progress is displayed on standard error.

    Args:
        options: The workspace or server, and the credentials.
        needs_workspace: Whether a missing workspace is an error, as opposed to being created.
    """
    if needs_workspace:
        require_workspace(options)
    from skysift.client import Client

    with (
        display_progress() as progress,
        Client(
            options.workspace,
            server=options.server,
            models=options.models,
            progress=progress,
            **asdict(options.security),
        ) as client,
    ):
        yield client


def open_model_repository(options: WorkspaceOptions) -> ModelRepository:
    """Return the repository at `options.models`, which must exist, or else the workspace's."""
    from skysift_core.models.model_repository import ModelRepository

    if not options.models:
        return ModelRepository(Workspace(options.workspace).models)
    if not Path(options.models).is_dir():
        raise ModelNotFoundError(f"--models {options.models} is not a directory; correct the path")
    return ModelRepository(Path(options.models))
