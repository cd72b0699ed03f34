"""The `demo` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from skysift.cli.options import (
    JsonFlag,
    TaskOption,
)
from skysift.cli.output import CommandOutput
from skysift.cli.progress import display_progress
from skysift_core.enums import Task

if TYPE_CHECKING:
    from skysift.results import DemoResult


def run(
    *,
    task: TaskOption = Task.SEGMENT,
    out: Annotated[
        Path | None,
        Parameter(metavar="DIR", help="Keep the scenes, batches and workspace in this directory."),
    ] = None,
    as_json: JsonFlag = False,
) -> CommandOutput:
    """Run two rounds of active learning on synthetic scenes."""
    from skysift.demo.rounds import run_demo

    with display_progress() as progress:
        result = run_demo(task, out, progress)
    return CommandOutput(result, _format_result(result), as_json)


def _format_result(result: DemoResult) -> Iterator[str]:
    is_detection = result["task"] == Task.DETECT
    scene_noun = "towns" if is_detection else "airfields"
    picks_header = "picked regions" if is_detection else "picked tiles"
    yield f"Active learning on synthetic {scene_noun} (generated, not real imagery):"
    third_headers = "".join(f"{third:>8}" for third in result["rounds"][0]["ap50_by_third"])
    yield f"round  {picks_header:>14}  labelled objects  test AP50{third_headers}"
    for row in result["rounds"]:
        third_cells = "".join(f"{ap50:8.3f}" for ap50 in row["ap50_by_third"].values())
        yield "{round:5}  {picks:14}  {objects:16}  {ap50:9.3f}".format_map(row) + third_cells
