"""Compares training on regions from `real-entropy` with other uses of the same training steps.

All arms continue the same initial detector, for the same number of steps per round. An interrupted
run resumes when it is started again.
"""

import argparse
import json
import shutil
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

import skysift
from benchmarks import nwpu
from benchmarks.datasets import SceneSplit, load_labeller
from skysift.client import DMAL_TILE_COUNT
from skysift.demo.towns import write_town
from skysift.simulation.oracle import Labeller
from skysift_core.enums import Split, Task
from skysift_core.models.model_repository import ModelRepository
from skysift_core.runtime.progress import ignore_progress
from skysift_core.snapshot import ReviewedArea, Snapshot
from trainer.job import evaluate_on_test, train_model
from trainer.options import TrainingOptions

REGIONS = "regions"
"""The arm that always runs. Its models select the regions that all arms train on."""
REST_AS_BACKGROUND = "rest-as-background"
NO_NEW_LABELS = "no-new-labels"
REGIONS_DMAL = "regions-dmal"
OPTIONAL_ARMS = (REST_AS_BACKGROUND, NO_NEW_LABELS, REGIONS_DMAL)


def add_scenes(client: skysift.Client, dataset: str, seed: int, towns_directory: Path) -> Labeller:
    """Add the scenes of `dataset` to the client's workspace, and return their labeller."""
    if dataset == "nwpu":
        scenes = nwpu.split_scenes(seed, initial_count=30)
        labels_path = nwpu.ANNOTATIONS
        labeller = load_labeller(labels_path)
        tile_size = 512
    else:
        # Each town is named after the seed that generates it.
        scenes = SceneSplit(
            held_out=[towns_directory / f"{town_seed}.tif" for town_seed in range(6)],
            initial=[towns_directory / f"{100 * (seed + 1)}.tif"],
            pool=[towns_directory / f"{town_seed}.tif" for town_seed in range(10, 34)],
        )
        paths = [*scenes.held_out, *scenes.initial, *scenes.pool]
        labeller = Labeller({path.name: write_town(path, int(path.stem)) for path in paths})
        labels_path = labeller.label_scenes(towns_directory / "truth.json")
        tile_size = 256
    client.add(scenes.initial, labels_path, tile_size=tile_size)
    client.add(scenes.held_out, labels_path, split=Split.TEST)
    client.add(scenes.pool)
    return labeller


def expand_regions_to_tiles(snapshot: Snapshot) -> Snapshot:
    """Return `snapshot` with every tile that overlaps a reviewed region marked as reviewed."""
    classes = tuple(snapshot.classes)
    scenes = []
    for labelled_scene in snapshot.scenes:
        if labelled_scene.get_fully_reviewed_classes():
            scenes.append(labelled_scene)
            continue
        grid = labelled_scene.scene.get_grid(snapshot.native_tile_size)
        tiles = set()
        for area in labelled_scene.areas:
            tiles.update(grid.find_overlapping_tiles(area.window))
        areas = [ReviewedArea(grid.get_window(tile), classes) for tile in sorted(tiles)]
        scenes.append(replace(labelled_scene, areas=areas))
    return replace(snapshot, scenes=scenes)


def train_and_evaluate(
    snapshot: Snapshot, repository_directory: Path, options: TrainingOptions
) -> dict[str, Any]:
    """Continue training the served detector, and return the label count and the test scores."""
    repository = ModelRepository(repository_directory)
    # Without validation scenes every version is served, so each arm continues its latest one.
    pool_snapshot = replace(snapshot, scenes=snapshot.get_split(Split.POOL))
    result = train_model(pool_snapshot, repository, options, time.monotonic(), ignore_progress)
    metrics = evaluate_on_test(
        snapshot, repository, options.model_name, result["version"], ignore_progress
    )
    return {"objects": result["objects"], "ap50": metrics["ap50"], **metrics["ap50_by_third"]}


def run_seed(options: argparse.Namespace, seed: int) -> list[dict[str, Any]]:
    """Run or resume all rounds for `seed`, and return one record per arm and round."""
    # An arm that was added later would see later rounds' labels, so the arms are part of the name.
    settings = [options.dataset, options.steps, options.budget, options.beta, *options.arms, seed]
    workspace = options.out / "_".join(map(str, settings))
    initial_repository_directory = workspace / "start"
    results_path = workspace / "results.json"
    records = json.loads(results_path.read_text()) if results_path.exists() else {}

    def run_arm(arm: str, round_index: int, snapshot: Snapshot) -> None:
        key = f"{arm} {round_index}"
        if key in records:
            return
        repository_directory = workspace / ("models" if arm == REGIONS else arm)
        if round_index == 1 and arm != REGIONS:
            shutil.copytree(initial_repository_directory, repository_directory, dirs_exist_ok=True)
        training_options = TrainingOptions(
            Task.DETECT, max_steps=options.steps, seed=seed + round_index, dmal=arm == REGIONS_DMAL
        )
        scores = train_and_evaluate(snapshot, repository_directory, training_options)
        records[key] = {"seed": seed, "arm": arm, "round": round_index, **scores}
        if round_index == 0:
            shutil.copytree(repository_directory, initial_repository_directory, dirs_exist_ok=True)
        results_path.write_text(json.dumps(records))
        print(records[key], flush=True)

    with skysift.Client(workspace) as client:
        labeller = add_scenes(client, options.dataset, seed, options.out / "towns")
        snapshot = client.snapshot()
        initial_scenes = [scene for scene in snapshot.scenes if scene.get_fully_reviewed_classes()]
        initial_snapshot = replace(snapshot, scenes=initial_scenes)
        run_arm(REGIONS, 0, initial_snapshot)
        for round_index in range(1, options.rounds + 1):
            directory = workspace / f"round-{round_index}"
            batch = client.select(
                options.budget, directory, strategy="real-entropy", beta=options.beta, chips=False
            )
            labels_path = labeller.label_picks(batch["picks"], directory / "labels.json")
            client.import_labels(labels_path, directory, all_reviewed=True)
            snapshot = client.snapshot(DMAL_TILE_COUNT, seed)
            snapshots_by_arm = {
                REGIONS: snapshot,
                REST_AS_BACKGROUND: expand_regions_to_tiles(snapshot),
                NO_NEW_LABELS: initial_snapshot,
                REGIONS_DMAL: snapshot,
            }
            for arm in (REGIONS, *options.arms):
                run_arm(arm, round_index, snapshots_by_arm[arm])
    return list(records.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=["nwpu", "towns"])
    parser.add_argument("--out", type=Path, default=Path("build/detection-rounds"))
    parser.add_argument("--arms", nargs="*", choices=OPTIONAL_ARMS, default=OPTIONAL_ARMS)
    parser.add_argument("--seeds", type=int, default=1, help="the number of repetitions")
    parser.add_argument("--rounds", type=int, default=3, help="the number of selection rounds")
    parser.add_argument("--budget", type=int, default=300, help="the objects per round")
    parser.add_argument("--beta", type=float, default=3.0, help="as in `skysift select`")
    parser.add_argument("--steps", type=int, default=400, help="the training steps per round")
    options = parser.parse_args()
    ap50_by_run = defaultdict(list)
    for seed in range(options.seeds):
        for record in run_seed(options, seed):
            ap50_by_run[record["round"], record["arm"]].append(record["ap50"])
    for (round_index, arm), scores in ap50_by_run.items():
        seed_scores = " ".join(f"{score:.3f}" for score in scores)
        print(f"round {round_index} {arm:20} test AP50 {mean(scores):.3f} ({seed_scores})")


if __name__ == "__main__":
    main()
