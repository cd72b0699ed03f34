"""The `relocate` command."""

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
    old: Annotated[
        str, Parameter(metavar="OLD", help="The directory in which the scenes were registered.")
    ],
    new: Annotated[str, Parameter(metavar="NEW", help="The directory that contains them now.")],
    /,
    *,
    as_json: JsonFlag = False,
    connection: ConnectionOptions = DEFAULT_CONNECTION_OPTIONS,
) -> CommandOutput:
    """Replace the prefix `old` by `new` in the paths of the scenes."""
    with open_client(connection) as client:
        result = client.relocate(old, new)
    summary = f"Relocated {format_count(result['relocated'], 'scene')} to {new}."
    return CommandOutput(result, [summary], as_json)
