"""The `release` command."""

from typing import Annotated

from cyclopts import Parameter

from skysift.cli.options import (
    DEFAULT_CONNECTION_OPTIONS,
    ConnectionOptions,
    JsonFlag,
)
from skysift.cli.output import CommandOutput, format_count
from skysift.cli.session import open_client


def run(
    batch: Annotated[str, Parameter(metavar="DIR", help="The directory or id of the batch.")],
    /,
    *,
    as_json: JsonFlag = False,
    connection: ConnectionOptions = DEFAULT_CONNECTION_OPTIONS,
) -> CommandOutput:
    """Return the pending and skipped picks of `batch` to the pool."""
    with open_client(connection) as client:
        result = client.release(batch)
    summary = f"Returned {format_count(result['released'], 'pick')} to the pool."
    return CommandOutput(result, [summary], as_json)
