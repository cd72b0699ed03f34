"""Two rounds of selection, labelling and training, with labels from the scene generator."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from skysift.client import Client
from skysift.demo.airfields import write_airfield
from skysift.demo.towns import write_town
from skysift.results import DemoResult, DemoRoundResult
from skysift.simulation.oracle import LabelledBox, Labeller
from skysift.workspace import DEFAULT_WORKSPACE
from skysift_core.enums import Split, Task
from skysift_core.errors import DirectoryInUseError
from skysift_core.runtime.progress import ProgressCallback

_ROUND_COUNT = 2
_START_DIRECTORY, _TEST_DIRECTORY, _POOL_DIRECTORY = "first", "held", "pool"
_START_SCENE_COUNT = 1
_TEST_SCENE_COUNT = 4


class _DemoConfig(NamedTuple):
    write_scene: Callable[[Path, int], list[LabelledBox]]
    """Takes the scene's path and seed."""
    pool_scene_count: int
    tile_size: int
    budget: int
    max_steps: int
    max_minutes: float


_CONFIGS = {
    Task.SEGMENT: _DemoConfig(
        write_airfield, pool_scene_count=12, tile_size=128, budget=12, max_steps=80, max_minutes=0.6
    ),
    Task.DETECT: _DemoConfig(
        write_town, pool_scene_count=10, tile_size=256, budget=150, max_steps=90, max_minutes=0.9
    ),
}


def run_demo(task: Task, output_directory: Path | None, progress: ProgressCallback) -> DemoResult:
    """Generate scenes for `task`, run the rounds, and return the test AP50 after each.

    The scenes, batches and workspace are written to `output_directory`. If that is None, they are
    written to a temporary directory and deleted.

    Raises:
        ConflictError: `output_directory` is not empty.
    """
    if output_directory is None:
        with TemporaryDirectory() as temporary_directory:
            rounds = _run_rounds(task, Path(temporary_directory), progress)
        note = "set `out` to a directory to keep the demo's files"
    else:
        if output_directory.exists() and any(output_directory.iterdir()):
            raise DirectoryInUseError(
                f"{output_directory} is not empty; set `out` to another directory"
            )
        rounds = _run_rounds(task, output_directory, progress)
        note = f"the scenes, batches and workspace are in {output_directory}"
    return DemoResult(synthetic=True, task=str(task), rounds=rounds, notes=[note])


def _generate_scenes(config: _DemoConfig, directory: Path, progress: ProgressCallback) -> Labeller:
    """Write the start, test and pool scenes, and return a labeller with their ground truth."""
    subdirectories = (
        [_START_DIRECTORY] * _START_SCENE_COUNT
        + [_TEST_DIRECTORY] * _TEST_SCENE_COUNT
        + [_POOL_DIRECTORY] * config.pool_scene_count
    )
    boxes_by_scene = {}
    for index, subdirectory in enumerate(subdirectories):
        progress("generating synthetic scenes", index + 1, len(subdirectories))
        path = directory / subdirectory / f"synthetic-{index:02}.tif"
        boxes_by_scene[path.name] = config.write_scene(path, index)
    return Labeller(boxes_by_scene)


def _run_rounds(task: Task, directory: Path, progress: ProgressCallback) -> list[DemoRoundResult]:
    config = _CONFIGS[task]
    labeller = _generate_scenes(config, directory, progress)
    ground_truth_path = labeller.label_scenes(directory / "truth.json")
    rounds: list[DemoRoundResult] = []
    pick_count = 0

    def report_progress(stage: str, completed_count: int, total_count: int) -> None:
        progress(f"round {len(rounds)}: {stage}", completed_count, total_count)

    with Client(directory / DEFAULT_WORKSPACE, progress=report_progress) as client:
        client.add(directory / _START_DIRECTORY, ground_truth_path, tile_size=config.tile_size)
        client.add(directory / _TEST_DIRECTORY, ground_truth_path, split=Split.TEST)
        client.add(directory / _POOL_DIRECTORY)
        for round_index in range(_ROUND_COUNT + 1):
            if round_index > 0:
                batch_directory = directory / f"round-{round_index}"
                picks = client.select(config.budget, batch_directory)["picks"]
                label_path = labeller.label_picks(picks, batch_directory / "labels.json")
                client.import_labels(label_path, batch_directory, all_reviewed=True)
                pick_count += len(picks)
            training = client.train(
                task, max_steps=config.max_steps, max_minutes=config.max_minutes
            )
            evaluation = client.evaluate()
            rounds.append(
                DemoRoundResult(
                    round=round_index,
                    picks=pick_count,
                    objects=training["objects"],
                    ap50=evaluation["ap50"],
                    ap50_by_third=evaluation["ap50_by_third"],
                )
            )
    return rounds
