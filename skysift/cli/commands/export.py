"""The `export` command."""

from typing import Annotated

from cyclopts import Parameter

from skysift.cli.options import (
    DEFAULT_CONNECTION_OPTIONS,
    ConnectionOptions,
    JsonFlag,
    OverwriteFlag,
)
from skysift.cli.output import CommandOutput, format_written_objects
from skysift.cli.session import open_client
from skysift_core.errors import (
    InvalidOptionError,
)


def run(
    file: Annotated[str | None, Parameter(metavar="FILE", help="The same as --out.")] = None,
    /,
    *,
    out: Annotated[
        str | None, Parameter(metavar="FILE", help="The output file: .json for COCO, or .gpkg.")
    ] = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
    connection: ConnectionOptions = DEFAULT_CONNECTION_OPTIONS,
) -> CommandOutput:
    """Write all labels to `out` or `file`."""
    output_path = out or file
    if not output_path:
        raise InvalidOptionError("export needs a file; pass --out FILE, ending in .json or .gpkg")
    with open_client(connection) as client:
        result = client.export(output_path, overwrite=overwrite)
    return CommandOutput(result, format_written_objects(result), as_json)
