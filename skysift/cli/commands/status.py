"""The `status` command."""

from collections.abc import Iterator, Mapping
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from skysift.cli.options import (
    DEFAULT_CONNECTION_OPTIONS,
    ConnectionOptions,
    JsonFlag,
)
from skysift.cli.output import CommandOutput
from skysift.cli.session import open_client, require_workspace
from skysift_core.errors import (
    WorkspaceNotFoundError,
)

if TYPE_CHECKING:
    from skysift.results import StatusResult


def run(
    *,
    as_json: JsonFlag = False,
    connection: ConnectionOptions = DEFAULT_CONNECTION_OPTIONS,
) -> CommandOutput:
    """Report the counts of a workspace. A missing workspace is reported as empty."""
    try:
        require_workspace(connection)
    except WorkspaceNotFoundError as error:
        result = _get_empty_status()
        result["notes"] = [str(error)]
    else:
        with open_client(connection) as client:
            result = client.status()
    return CommandOutput(result, _format_result(result), as_json)


def _get_empty_status() -> StatusResult:
    from skysift.client import Client

    with TemporaryDirectory() as temporary_directory, Client(temporary_directory) as client:
        result = client.status()
    result["model_repository"] = ""
    return result


def _format_result(result: StatusResult) -> Iterator[str]:
    yield f"scenes   {_format_counts(result['splits'])}"
    yield (
        f"tiles    {result['tiles']:,} of {result['tile_size']} px at scale {result['scale']:g}: "
        f"{result['reviewed_tiles']:,} reviewed, {result['pending']:,} pending"
    )
    if result["reviewed_regions"]:
        yield f"regions  {result['reviewed_regions']:,} reviewed"
    yield f"objects  {_format_counts(result['objects'])}"
    models = ", ".join(f"{model['name']}:{model['version']}" for model in result["models"])
    yield f"models   {result['inference_error'] or models or 'none'}"
    for batch in result["open_batches"]:
        yield f"batch    {batch['id']}: {batch['pending']:,} pending"


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items()) or "none"
