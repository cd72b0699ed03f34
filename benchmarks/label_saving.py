"""Compares 50 selected Airbus tiles with 50 random ones, starting from 2 labelled scenes.

For each seed, all arms share the initial model and train for the same number of steps. An
interrupted run resumes when it is started again.
"""

import argparse
import json
import shutil
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import skysift
from benchmarks import airbus
from benchmarks.datasets import load_labeller
from skysift_core.enums import Split

BUDGET = 50
START = "start"
"""The name of the run that trains the initial model."""


class Arm(NamedTuple):
    """The options with which one arm selects and trains."""

    strategy: str
    preselect: float | None = None
    from_scratch: bool = False


ARMS = {
    "random": Arm("random", preselect=1),
    "hybrid-cluster": Arm("hybrid-cluster"),
    "hybrid-cluster-cold": Arm("hybrid-cluster", from_scratch=True),
}


def run_arm(output_directory: Path, seed: int, name: str, step_count: int) -> dict[str, Any]:
    """Return the object count and the test AP50 of the arm `name`, or of the START run."""
    workspace = output_directory / f"{seed}-{name}"
    result_path = workspace.with_suffix(".json")
    if result_path.exists():
        return json.loads(result_path.read_text())
    shutil.rmtree(workspace, ignore_errors=True)
    if name != START:
        shutil.copytree(output_directory / f"{seed}-{START}", workspace)
    with skysift.Client(workspace) as client:
        if name == START:
            scenes = airbus.split_scenes(seed)
            client.add(scenes.initial, airbus.ANNOTATIONS, scale=0.25, tile_size=128)
            client.add(scenes.held_out, airbus.ANNOTATIONS, split=Split.TEST)
            client.add(scenes.pool)
            training = client.train(max_steps=step_count, seed=seed)
        else:
            arm = ARMS[name]
            batch = client.select(BUDGET, strategy=arm.strategy, seed=seed, preselect=arm.preselect)
            labeller = load_labeller(airbus.ANNOTATIONS)
            labels_path = labeller.label_picks(batch["picks"], workspace / "labels.json")
            client.import_labels(labels_path, batch["id"], all_reviewed=True)
            training = client.train(max_steps=step_count, seed=seed, from_scratch=arm.from_scratch)
        result = {"objects": training["objects"], "ap50": client.evaluate()["ap50"]}
    result_path.write_text(json.dumps(result))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/label-saving"))
    parser.add_argument("--seeds", type=int, default=3, help="the number of repetitions")
    parser.add_argument("--steps", type=int, default=400, help="the steps per training run")
    options = parser.parse_args()
    output_directory = options.out / str(options.steps)
    results_by_arm: dict[str, list[dict[str, Any]]] = {name: [] for name in [START, *ARMS]}
    for seed in range(options.seeds):
        for name, results in results_by_arm.items():
            results.append(run_arm(output_directory, seed, name, options.steps))
            print(f"seed {seed} {name}: {results[-1]}", flush=True)
    for name, results in results_by_arm.items():
        ap50 = mean(result["ap50"] for result in results)
        object_count = mean(result["objects"] for result in results)
        print(f"{name:20} mean test AP50 {ap50:.3f} with {object_count:.0f} labelled aircraft")


if __name__ == "__main__":
    main()
