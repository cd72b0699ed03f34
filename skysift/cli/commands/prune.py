"""The `prune` command."""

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
    WorkspaceNotFoundError,
)


def run(
    *,
    keep: Annotated[
        int, Parameter(metavar="N", help="The number of latest versions to keep for each model.")
    ] = 5,
    cache_days: Annotated[
        float,
        Parameter(metavar="D", help="Remove cached scores that are unused for this many days."),
    ] = 30,
    as_json: JsonFlag = False,
    location: WorkspaceOptions = DEFAULT_WORKSPACE_OPTIONS,
) -> CommandOutput:
    """Remove old model versions and unused cached scores."""
    from skysift.maintenance import prune_workspace

    repository = open_model_repository(location)
    workspace = Workspace(location.workspace)
    if not (workspace.root.exists() or location.models):
        raise WorkspaceNotFoundError(f"there is no workspace at {workspace.root}; name one with -w")
    result = prune_workspace(workspace.cache, repository, keep, cache_days)
    versions = format_count(len(result["versions"]), "version")
    summary = f"Removed {versions} and {result['cache_bytes'] / 1e6:,.0f} MB of scores."
    return CommandOutput(result, [summary], as_json)
