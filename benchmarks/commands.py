"""Times every command on a small and a large input, standalone and against running services."""

import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

import skysift
from benchmarks import airbus
from benchmarks.embeddings import prepare_real_embeddings
from benchmarks.kernel_harness import ROWS_PER_PICK
from benchmarks.measurement import run_command
from benchmarks.services import run_service
from skysift.cli.main import main as run_cli

TILE_SIZE = 128
SCALE = 0.25
BOXES_PER_IMAGE = 100

type CommandRunner = Callable[..., object]


class Workload(NamedTuple):
    """The size of one input. Each scene has 25 tiles."""

    scene_count: int
    budget: int


WORKLOADS = {"small": Workload(2, 5), "large": Workload(40, 400)}


def build_commands(workload: Workload, directory: Path) -> dict[str, list[object]]:
    """Return the arguments of each command by its row name, in the order in which they run."""
    scenes = airbus.split_scenes(0, initial_count=workload.scene_count // 2)
    pool_scenes = scenes.pool[: workload.scene_count]
    released_batch = directory / "released"
    batch = directory / "batch"
    select = ["select", "--budget", workload.budget]
    return {
        "add": ["add", *pool_scenes, "--scale", SCALE, "--tile-size", TILE_SIZE],
        "add --labels": ["add", *scenes.initial, "--labels", airbus.ANNOTATIONS, "--split", "test"],
        "select": [*select, "--no-chips", "--out", released_batch],
        "release": ["release", released_batch],
        "select, cached": [*select, "--no-chips", "--out", batch],
        "chips and prefills": [*select, "--out", batch, "--format", "qgis"],
        "import": ["import", batch, "--all-reviewed"],
        "status": ["status"],
        "models": ["models"],
        "export": ["export", directory / "labels.gpkg"],
        "predict": ["predict", *scenes.initial, "--out", directory / "predictions.gpkg"],
        "evaluate": ["evaluate"],
        "train, 1 step": ["train", "--max-steps", 1],
    }


@contextmanager
def open_standalone_runner(workspace: Path) -> Iterator[CommandRunner]:
    """Yield a function that runs a command in a new process, with embedded services."""
    yield lambda *arguments: run_command(*arguments, "-w", workspace)


@contextmanager
def open_client_runner(workspace: Path) -> Iterator[CommandRunner]:
    """Yield a function that runs a command in this process, against running services."""
    with run_service("inference", "-w", workspace) as inference:
        flags = "--inference", inference.address, "--imagery-root", airbus.DIRECTORY
        with run_service("selection", "-w", workspace, *flags) as selection:

            def run_in_process(*arguments: object) -> None:
                with redirect_stdout(StringIO()), redirect_stderr(StringIO()) as stderr:
                    exit_code = run_cli([*map(str, arguments), "--server", selection.address])
                if exit_code:
                    raise SystemExit(stderr.getvalue())

            yield run_in_process


RUNNERS = {"standalone": open_standalone_runner, "client": open_client_runner}


def time_help() -> None:
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "skysift", "--help"], check=True, capture_output=True)
    print(f"skysift --help: {time.perf_counter() - start_time:.2f} s")


def time_commands() -> None:
    """Print a Markdown table of seconds, with a column for each runner and workload."""
    repository_directory = airbus.prepare_unet(TILE_SIZE, SCALE)
    table = defaultdict(list)
    for runner_name, open_runner in RUNNERS.items():
        for workload_name, workload in WORKLOADS.items():
            table["command"].append(f"{runner_name}, {workload_name}")
            with TemporaryDirectory() as directory:
                workspace = Path(directory)
                shutil.copytree(repository_directory, workspace / "models")
                with open_runner(workspace) as run:
                    for row_name, arguments in build_commands(workload, workspace).items():
                        start_time = time.perf_counter()
                        run(*arguments)
                        table[row_name].append(f"{time.perf_counter() - start_time:.2f}")
    for row_name, cells in table.items():
        print(f"| {row_name} | {' | '.join(cells)} |")


def time_stateless_calls() -> None:
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 480, (BOXES_PER_IMAGE, 2))
    image = {
        "width": 512,
        "height": 512,
        "boxes": np.hstack([corners, corners + 30]),
        "features": rng.random((BOXES_PER_IMAGE, 256)),
        "class_probabilities": rng.random((BOXES_PER_IMAGE, 5)) / 5,
    }
    embeddings = np.load(prepare_real_embeddings())
    with (
        TemporaryDirectory() as workspace,
        run_service("selection", "-w", workspace) as selection,
        skysift.Client(server=selection.address) as client,
    ):
        for row_count in (1000, 1000, 100_000):  # The first is the warm-up.
            budget = row_count // ROWS_PER_PICK
            start_time = time.perf_counter()
            client.select_from_features(budget, embeddings[:row_count], rng.random(row_count))
            feature_seconds = time.perf_counter() - start_time

            start_time = time.perf_counter()
            client.select_from_detections(budget, [image] * (row_count // BOXES_PER_IMAGE))
            detection_seconds = time.perf_counter() - start_time
            print(
                f"SelectFromFeatures, {row_count:,} rows: {feature_seconds:.2f} s; "
                f"SelectFromDetections, {row_count:,} boxes: {detection_seconds:.2f} s"
            )


def main() -> None:
    time_help()
    time_commands()
    time_stateless_calls()


if __name__ == "__main__":
    main()
