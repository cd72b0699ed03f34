"""The `backup` command."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from skysift.cli.options import (
    DEFAULT_WORKSPACE_OPTIONS,
    JsonFlag,
    WorkspaceOptions,
)
from skysift.cli.output import CommandOutput, format_count
from skysift.cli.session import open_model_repository
from skysift.workspace import Workspace
from skysift_core.errors import (
    InvalidOptionError,
)


def run(
    out: Annotated[
        Path, Parameter(metavar="DIR", help="The output directory, which becomes a workspace.")
    ],
    /,
    *,
    ledger: Annotated[
        Path | None,
        Parameter(metavar="FILE", help="The SQLite ledger, if it is not the workspace's."),
    ] = None,
    as_json: JsonFlag = False,
    location: WorkspaceOptions = DEFAULT_WORKSPACE_OPTIONS,
) -> CommandOutput:
    """Copy the ledger and the model repository to `out`."""
    from skysift.maintenance import back_up_workspace

    repository = open_model_repository(location)
    # Path collapses the "://" of a database URL.
    if ":/" in str(ledger):
        raise InvalidOptionError("--ledger must be a SQLite file; back up PostgreSQL with pg_dump")
    result = back_up_workspace(ledger or Workspace(location.workspace).ledger, repository, out)
    summary = f"Copied the ledger and {format_count(result['versions'], 'version')} to {out}."
    return CommandOutput(result, [summary], as_json)
