"""The `add` command."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from skysift.cli.options import (
    DEFAULT_CONNECTION_OPTIONS,
    DEFAULT_LABEL_FILE_OPTIONS,
    DEFAULT_SCENE_OPTIONS,
    DEFAULT_SETTINGS_OPTIONS,
    ConnectionOptions,
    DryRunFlag,
    JsonFlag,
    LabelFileOptions,
    SceneOptions,
    SettingsOptions,
)
from skysift.cli.output import DRY_RUN_NOTICE, CommandOutput, format_class_counts, format_count
from skysift.cli.session import open_client
from skysift_core.enums import Split

if TYPE_CHECKING:
    from skysift.results import AddResult


def run(
    *paths: Annotated[
        str, Parameter(metavar="PATH", required=True, help="Scene files or directories.")
    ],
    labels: Annotated[
        str | None,
        Parameter(
            metavar="FILE",
            help="A label file, directory or zip archive. The scenes in it are fully reviewed.",
        ),
    ] = None,
    split: Annotated[
        Split | None,
        Parameter(metavar="SPLIT", choices=Split, help="The role of the scenes, by default pool."),
    ] = None,
    accept_changed: Annotated[
        bool, Parameter(help="Keep the labels of scenes whose files have changed.")
    ] = False,
    dry_run: DryRunFlag = False,
    as_json: JsonFlag = False,
    settings: SettingsOptions = DEFAULT_SETTINGS_OPTIONS,
    scene_options: SceneOptions = DEFAULT_SCENE_OPTIONS,
    label_options: LabelFileOptions = DEFAULT_LABEL_FILE_OPTIONS,
    connection: ConnectionOptions = DEFAULT_CONNECTION_OPTIONS,
) -> CommandOutput:
    """Register scenes, and create the workspace if it does not exist."""
    with TemporaryDirectory() as temporary_directory:
        if dry_run and not connection.workspace.exists():
            # A dry run must not create the workspace.
            connection = replace(connection, workspace=Path(temporary_directory))
        with open_client(connection, needs_workspace=False) as client:
            result = client.add(
                paths,
                labels,
                split=split,
                accept_changed=accept_changed,
                dry_run=dry_run,
                **asdict(settings),
                **asdict(scene_options),
                **label_options.to_keywords(),
            )
    return CommandOutput(
        result, _format_result(result, has_labels=bool(labels), dry_run=dry_run), as_json
    )


def _format_result(result: AddResult, *, has_labels: bool, dry_run: bool) -> Iterator[str]:
    if dry_run:
        yield DRY_RUN_NOTICE
    added = f"{format_count(result['added'], 'scene')} ({format_count(result['tiles'], 'tile')})"
    duplicates = f"; {result['already_known']:,} already known" if result["already_known"] else ""
    yield f"Added {added}{duplicates}."
    if has_labels:
        scenes = format_count(result["reviewed_scenes"], "scene")
        yield f"Fully reviewed: {scenes}, with {format_count(result['objects'], 'object')}."
    yield from format_class_counts(result["objects_by_class"], result["new_classes"])
    if count := result["unreviewed_scenes"]:
        yield f"Not in the label file, so left unlabelled: {format_count(count, 'scene')}."
    if count := result["labels_of_other_images"]:
        yield f"Ignored {format_count(count, 'label')} of images that are not being added."
