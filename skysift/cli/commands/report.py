"""The `report` command."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from skysift.cli.options import (
    DEFAULT_CONNECTION_OPTIONS,
    ConnectionOptions,
    JsonFlag,
    ModelOption,
)
from skysift.cli.output import CommandOutput
from skysift.cli.session import open_client

_DEFAULT_FILE_NAME = "report.html"


def run(
    study: Annotated[
        Path | None,
        Parameter(
            metavar="STUDY",
            help="The --out directory of `skysift simulate`. Default: report on the workspace.",
        ),
    ] = None,
    /,
    *,
    out: Annotated[
        Path | None,
        Parameter(
            metavar="FILE",
            help=f"The output file. Default: STUDY/{_DEFAULT_FILE_NAME} or ./{_DEFAULT_FILE_NAME}.",
        ),
    ] = None,
    batch: Annotated[
        str | None,
        Parameter(
            metavar="DIR", help="The directory or id of the batch to show. Default: the latest."
        ),
    ] = None,
    model: ModelOption = None,
    as_json: JsonFlag = False,
    connection: ConnectionOptions = DEFAULT_CONNECTION_OPTIONS,
) -> CommandOutput:
    """Write the report of `study`, or else of the workspace."""
    if study:
        from skysift.simulation.study_report import write_study_report

        result = write_study_report(study, out or study / _DEFAULT_FILE_NAME)
    else:
        with open_client(connection) as client:
            result = client.report(out or _DEFAULT_FILE_NAME, batch, model)
    return CommandOutput(result, [f"Wrote {result['file']}."], as_json)
