"""The `import` command."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from skysift.cli.options import (
    DEFAULT_CONNECTION_OPTIONS,
    DEFAULT_LABEL_FILE_OPTIONS,
    ConnectionOptions,
    DryRunFlag,
    JsonFlag,
    LabelFileOptions,
)
from skysift.cli.output import DRY_RUN_NOTICE, CommandOutput, format_class_counts, format_count
from skysift.cli.session import open_client

if TYPE_CHECKING:
    from skysift.results import ImportResult


def run(
    file: Annotated[
        str,
        Parameter(
            metavar="FILE",
            help="A label file, directory or zip archive, or a batch directory edited in QGIS.",
        ),
    ],
    /,
    *,
    batch: Annotated[
        str | None,
        Parameter(metavar="DIR", help="The directory that `skysift select` wrote, or its id."),
    ] = None,
    all_reviewed: Annotated[
        bool, Parameter(help="Mark every pick that is not skipped as done.")
    ] = False,
    replace: Annotated[
        bool, Parameter(help="Withdraw previously imported objects that FILE lacks.")
    ] = False,
    dry_run: DryRunFlag = False,
    as_json: JsonFlag = False,
    label_options: LabelFileOptions = DEFAULT_LABEL_FILE_OPTIONS,
    connection: ConnectionOptions = DEFAULT_CONNECTION_OPTIONS,
) -> CommandOutput:
    """Import a label file atomically."""
    with open_client(connection) as client:
        result = client.import_labels(
            file,
            batch,
            all_reviewed=all_reviewed,
            replace=replace,
            dry_run=dry_run,
            **label_options.to_keywords(),
        )
    return CommandOutput(result, _format_result(result, dry_run=dry_run), as_json)


def _format_result(result: ImportResult, *, dry_run: bool) -> Iterator[str]:
    if dry_run:
        yield DRY_RUN_NOTICE
    if result["changed"]:
        yield f"Imported {format_count(result['objects'], 'object')}."
    else:
        yield "No change: all labels were already imported."
    yield "Picks: {done} done, {skipped} skipped, {pending} pending.".format_map(result)
    yield from format_class_counts(result["objects_by_class"], result["new_classes"])
