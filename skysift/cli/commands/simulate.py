"""The `simulate` command."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from skysift.cli.options import (
    DEFAULT_LABEL_FILE_OPTIONS,
    DEFAULT_SCENE_OPTIONS,
    DEFAULT_SETTINGS_OPTIONS,
    DEFAULT_STRATEGY_OPTIONS,
    JsonFlag,
    LabelFileOptions,
    SceneOptions,
    SettingsOptions,
    StrategyOptions,
    TaskOption,
)
from skysift.cli.output import CommandOutput
from skysift.cli.progress import display_progress
from skysift.cli.strategy_help import STRATEGY_HELP_SECTIONS
from skysift_core.enums import Task
from skysift_core.runtime.allocator import reuse_large_buffers
from trainer.options import TRAINING_CHOICES

if TYPE_CHECKING:
    from skysift.results import StudyResult

HELP_SECTIONS = {
    **STRATEGY_HELP_SECTIONS,
    "Reference strategies": {
        "random-whole-pool": "Picks random tiles, without pre-selection.",
        "unlimited": "Labels the whole pool at once.",
    },
}


def run(
    *paths: Annotated[
        str, Parameter(metavar="PATH", required=True, help="Scene files or directories.")
    ],
    labels: Annotated[
        Path, Parameter(metavar="FILE", help="The ground truth, in any label format.")
    ],
    strategies: Annotated[
        tuple[str, ...], Parameter(metavar="A,B", help="The strategies to compare; see below.")
    ],
    budget: Annotated[int, Parameter(metavar="N", help="The budget of each round, in --unit.")],
    out: Annotated[
        Path, Parameter(metavar="DIR", help="The study directory. An existing study is resumed.")
    ],
    task: TaskOption = Task.SEGMENT,
    rounds: Annotated[int, Parameter(metavar="N", help="The number of rounds.")] = 3,
    seeds: Annotated[int, Parameter(metavar="N", help="The number of seeds.")] = 3,
    baseline: Annotated[
        str | None,
        Parameter(
            metavar="NAME",
            help="The strategy that gains are relative to. Default: random-whole-pool, "
            "image-random or another random strategy in the study, or else the first one.",
        ),
    ] = None,
    jobs: Annotated[int, Parameter(metavar="N", help="The number of parallel processes.")] = 1,
    start: Annotated[
        str,
        Parameter(
            metavar="START",
            help="The initially labelled scenes: weak, strong, per-class, or their number.",
        ),
    ] = "weak",
    class_share: Annotated[
        float,
        Parameter(metavar="F", help="The fraction of each class that --start per-class samples."),
    ] = 0.01,
    class_cap: Annotated[
        int, Parameter(metavar="N", help="The maximum objects per class for --start per-class.")
    ] = 100,
    test_share: Annotated[
        float, Parameter(metavar="F", help="The fraction of the scenes in the test set.")
    ] = 0.2,
    backbone: Annotated[
        str | None,
        Parameter(
            metavar="NAME",
            choices=TRAINING_CHOICES["backbone"],
            help="The encoder, by default the best for the device.",
        ),
    ] = None,
    max_steps: Annotated[
        int | None,
        Parameter(
            metavar="N", help="The steps of each training run. Default: scaled with the labels."
        ),
    ] = None,
    start_steps: Annotated[
        int | None, Parameter(metavar="N", help="The steps of the initial model, if it needs more.")
    ] = None,
    dmal: Annotated[bool, Parameter(help="Train the detectors by D-MAL.")] = False,
    as_json: JsonFlag = False,
    strategy_options: StrategyOptions = DEFAULT_STRATEGY_OPTIONS,
    settings: SettingsOptions = DEFAULT_SETTINGS_OPTIONS,
    scene_options: SceneOptions = DEFAULT_SCENE_OPTIONS,
    label_options: LabelFileOptions = DEFAULT_LABEL_FILE_OPTIONS,
) -> CommandOutput:
    """Run or resume a study in `out`."""
    from skysift.simulation.config import StudyConfig
    from skysift.simulation.study import run_study
    from skysift_core.imagery.storage import to_absolute_path

    reuse_large_buffers()
    config = StudyConfig(
        strategies=strategies,
        budget=budget,
        task=task,
        rounds=rounds,
        seeds=seeds,
        start=start,
        class_share=class_share,
        class_cap=class_cap,
        test_share=test_share,
        backbone=backbone,
        max_steps=max_steps,
        start_steps=start_steps,
        dmal=dmal,
        baseline=baseline,
        **asdict(strategy_options),
    )
    # study.json stores these keywords, and a resumed study must have the same.
    add_options = asdict(settings) | asdict(scene_options) | label_options.to_keywords()
    absolute_paths = [to_absolute_path(path) for path in paths]
    with display_progress() as progress:
        result = run_study(absolute_paths, labels, out, config, add_options, progress, jobs)
    return CommandOutput(result, _format_result(result, out), as_json)


def _format_result(result: StudyResult, study_directory: Path) -> Iterator[str]:
    from skysift.simulation.statistics import format_study_table

    rows = format_study_table(result)
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, column_widths, strict=True)).rstrip()
    yield f"`skysift report {study_directory}` draws the curves."
