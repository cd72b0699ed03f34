"""Compares the default recipe with the paper's in float32, by time to the same validation AP50.

The paper's recipe runs to completion. The default recipe then trains new models, doubling the step
count until it reaches that AP50. Each time is that of one whole `skysift train` command.
"""

import argparse
import os
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks import airbus, nwpu
from benchmarks.measurement import CommandRun, run_command
from skysift_core.enums import Task

INITIAL_STEP_COUNT = 100


def add_scenes(workspace: str, task: Task, seed: int) -> None:
    if task == Task.SEGMENT:
        scenes = airbus.split_scenes(seed, initial_count=8, held_out_count=8)
        validation_scenes = scenes.held_out
        flags = ["--labels", airbus.ANNOTATIONS, "--scale", 0.25, "--tile-size", 128]
    else:
        scenes = nwpu.split_scenes(seed, initial_count=30)
        validation_scenes = scenes.held_out[::4]
        flags = ["--labels", nwpu.ANNOTATIONS]
    run_command("add", *validation_scenes, "--split", "validation", *flags, "-w", workspace)
    run_command("add", *scenes.initial, *flags, "-w", workspace)


def compare_recipes(workspace: str, task: Task, seed: int) -> None:
    def train_new_model(name: str, *flags: object) -> CommandRun:
        run = run_command(
            "train", "--task", task, "--seed", seed, "--name", name, *flags, "-w", workspace
        )
        print(
            f"{run.result['recipe']}: {run.result['steps']} steps, {run.seconds:.0f} s, "
            f"AP50 {run.result['validation_ap50']:.3f}",
            flush=True,
        )
        return run

    with patch.dict(os.environ, SKYSIFT_PRECISION="float32"):
        paper_run = train_new_model("paper", "--recipe", "paper")
    step_count = INITIAL_STEP_COUNT
    while True:
        default_run = train_new_model(f"default-{step_count}", "--max-steps", step_count)
        if default_run.result["validation_ap50"] >= paper_run.result["validation_ap50"]:
            print(f"speed-up at equal AP50: {paper_run.seconds / default_run.seconds:.1f}x")
            return
        if default_run.seconds > paper_run.seconds / 2:
            print("stopped at a lower AP50: twice the steps would take longer than `paper`")
            return
        step_count *= 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Task, choices=list(Task))
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with TemporaryDirectory() as workspace:
        add_scenes(workspace, options.task, options.seed)
        compare_recipes(workspace, options.task, options.seed)


if __name__ == "__main__":
    main()
