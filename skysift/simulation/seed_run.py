"""The runs of one seed of a study: an initial model, and each arm's rounds from it.

A seed's directory contains the workspace "start" and a copy of it for each arm. Each finished round
is recorded in WORKSPACE-ROUND.json, so an interrupted study resumes at the first missing record.
"""

import json
import shutil
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any, cast

from skysift.client import DMAL_TILE_COUNT, Client
from skysift.results import StudyRunResult
from skysift.simulation.config import RANDOM_WHOLE_POOL, UNLIMITED, Arm, StudyConfig
from skysift.simulation.oracle import LabellingCost, Oracle, write_label_file
from skysift.simulation.scene_split import split_scenes
from skysift.workspace import Workspace
from skysift_core.enums import Split
from skysift_core.errors import PoolExhaustedError
from skysift_core.models.model_repository import ModelRepository
from skysift_core.runtime.atomic_write import write_atomically
from skysift_core.runtime.progress import ProgressCallback
from skysift_core.snapshot import LabelledScene, Snapshot

_START_WORKSPACE = "start"
_RECORDED_METRICS = ("ap50", "ap50_by_class", "ap50_by_third", "precision_by_recall")


class SeedRun:
    """Runs one seed in `directory`. Instances are pickled to the worker processes.

    `scene_options` holds the keywords of `Client.add` with which `ground_truth` was read.
    """

    def __init__(
        self,
        directory: Path,
        config: StudyConfig,
        ground_truth: Snapshot,
        seed: int,
        scene_options: dict[str, Any],
    ) -> None:
        self._directory = directory
        self._config = config
        self._ground_truth = ground_truth
        self._seed = seed
        self._scene_options = scene_options
        self._scenes = split_scenes(ground_truth.scenes, config, seed)

    def run_start(self, progress: ProgressCallback) -> None:
        """Run round 0 unless it is recorded: add the scenes, and train the initial model."""
        if self._get_record_path(_START_WORKSPACE, 0).exists():
            return
        with self._open_client(_START_WORKSPACE, 0, progress) as client:
            self._add_scenes(client)
            oracle = self._create_oracle(client)
            steps = self._config.start_steps or self._compute_round_steps(oracle, 0)
            metrics = self._train_and_evaluate(client, _START_WORKSPACE, 0, steps)
        self._write_record(_START_WORKSPACE, 0, oracle, oracle.start_cost, metrics)

    def run_arm(self, arm: Arm, progress: ProgressCallback) -> None:
        """Run the rounds of `arm` that are not recorded, after `run_start` has finished."""
        workspace = Workspace(self._directory / arm.name)
        record_paths = self._list_record_paths(arm)
        missing_rounds = [index for index, path in enumerate(record_paths) if not path.exists()]
        if missing_rounds and not workspace.root.exists():
            self._copy_start_workspace(workspace.root)
        for round_index in missing_rounds:
            total = LabellingCost(**json.loads(record_paths[round_index - 1].read_bytes())["bill"])
            self._run_round(arm, round_index, total, progress)
        # The records contain all metrics, so the weights only take up disk space.
        shutil.rmtree(workspace.models, ignore_errors=True)

    def iter_results(self) -> Iterator[StudyRunResult]:
        """Yield the recorded result of every round of every arm."""
        for arm in self._config.arms:
            for round_index, path in enumerate(self._list_record_paths(arm)):
                run = {"strategy": arm.name, "seed": self._seed, "round": round_index}
                yield cast(StudyRunResult, run | json.loads(path.read_bytes())["run"])

    def _run_round(
        self, arm: Arm, round_index: int, total: LabellingCost, progress: ProgressCallback
    ) -> None:
        """Label, train, evaluate and record. `total` is the cost up to the previous round."""
        with self._open_client(arm.name, round_index, progress) as client:
            oracle = self._create_oracle(client)
            if arm.strategy == UNLIMITED:
                self._add_labelled_scenes(client, self._scenes.pool, f"{arm.name}.coco")
                unit = self._config.cost_unit
                pool_cost = oracle.full_cost.count_labels(unit) - total.count_labels(unit)
                total = replace(oracle.full_cost, cost=pool_cost)
                steps = self._compute_unlimited_steps(oracle)
            else:
                self._spend_budget(client, oracle, arm, round_index, total)
                steps = self._compute_round_steps(oracle, round_index)
            metrics = self._train_and_evaluate(client, arm.name, round_index, steps)
        self._write_record(arm.name, round_index, oracle, total, metrics)

    def _spend_budget(
        self, client: Client, oracle: Oracle, arm: Arm, round_index: int, total: LabellingCost
    ) -> None:
        """Select and label until `total` reaches the cumulative budget or the pool is exhausted."""
        config = self._config
        is_whole_pool = arm.strategy == RANDOM_WHOLE_POOL
        cost_limit = round_index * config.budget
        # Selection counts predicted objects and the oracle charges for ground-truth objects, so a
        # budget in objects can take more than one batch.
        for attempt in count():
            if total.cost >= cost_limit:
                return
            batch_directory = self._directory / arm.name / f"round-{round_index}-{attempt}"
            try:
                batch = client.select(
                    cost_limit - total.cost,
                    batch_directory,
                    strategy="random" if is_whole_pool else arm.strategy,
                    seed=_derive_seed(self._seed, round_index, arm.replicate_index, attempt),
                    preselect=1 if is_whole_pool else config.preselect,
                    unit=config.cost_unit,
                    beta=config.beta,
                    gamma=config.gamma,
                    chips=False,
                )
            except PoolExhaustedError:
                return
            oracle.label_batch(client, batch, batch_directory, total, cost_limit)

    def _train_and_evaluate(
        self, client: Client, workspace_name: str, round_index: int, steps: int
    ) -> dict[str, Any]:
        """Train and serve the round's version, and return its items of `StudyRunResult`."""
        from trainer import job

        config = self._config
        repository = ModelRepository(Workspace(self._directory / workspace_name).models)
        model_name, version = str(config.task), round_index + 1
        snapshot = client.snapshot(DMAL_TILE_COUNT if config.dmal else 0, self._seed)
        # Without validation scenes, all labels train and the gate never rejects a round's version.
        for labelled_scene in snapshot.scenes:
            if labelled_scene.scene.split != Split.TEST:
                labelled_scene.scene = replace(labelled_scene.scene, split=Split.POOL)
        # A run that was interrupted during evaluation has already published its version.
        if version not in repository.list_versions(model_name):
            options = config.build_training_options(_derive_seed(self._seed, round_index), steps)
            if config.dmal and not snapshot.unlabelled:  # "unlimited" leaves no unlabelled tile.
                options = replace(options, dmal=False)
            job.train_model(snapshot, repository, options, time.monotonic(), client.progress)
        repository.promote_version(model_name, version)
        metrics = job.evaluate_on_test(snapshot, repository, model_name, version, client.progress)
        return {"steps": steps} | {name: metrics[name] for name in _RECORDED_METRICS}

    def _compute_round_steps(self, oracle: Oracle, round_index: int) -> int:
        """Return the steps for the planned label count, which is the same for every strategy."""
        config = self._config
        start_count = oracle.start_cost.count_labels(config.label_unit)
        return config.compute_training_steps(start_count + round_index * config.budget)

    def _compute_unlimited_steps(self, oracle: Oracle) -> int:
        """Return the steps for all labels, and at least the total of another arm's rounds."""
        config = self._config
        other_arm_steps = sum(
            self._compute_round_steps(oracle, round_index)
            for round_index in range(1, config.rounds + 1)
        )
        label_count = oracle.full_cost.count_labels(config.label_unit)
        return max(other_arm_steps, config.compute_training_steps(label_count))

    def _open_client(
        self, workspace_name: str, round_index: int, progress: ProgressCallback
    ) -> Client:
        def report_progress(stage: str, completed_count: int, total_count: int) -> None:
            prefix = f"seed {self._seed}, {workspace_name}, round {round_index}"
            progress(f"{prefix}: {stage}", completed_count, total_count)

        return Client(self._directory / workspace_name, progress=report_progress)

    def _create_oracle(self, client: Client) -> Oracle:
        # A scene's name depends on the other scenes in its workspace, so scenes match by path.
        names_by_path = {scene["path"]: scene["name"] for scene in client.scenes()}
        return Oracle(
            start_scenes={names_by_path[item.scene.path]: item for item in self._scenes.start},
            pool_scenes={names_by_path[item.scene.path]: item for item in self._scenes.pool},
            classes=self._ground_truth.classes,
            native_tile_size=self._ground_truth.native_tile_size,
        )

    def _add_scenes(self, client: Client) -> None:
        """Add the start and test scenes with their labels, and the pool without."""
        self._directory.mkdir(exist_ok=True)
        self._add_labelled_scenes(client, self._scenes.start, "given.coco")
        self._add_labelled_scenes(client, self._scenes.test, "given.coco", Split.TEST)
        client.add([item.scene.path for item in self._scenes.pool], **self._scene_options)

    def _add_labelled_scenes(
        self,
        client: Client,
        scenes: list[LabelledScene],
        label_file_name: str,
        split: Split | None = None,
    ) -> None:
        classes = self._ground_truth.classes
        objects_by_path = {item.scene.path: item.objects for item in scenes}
        label_path = write_label_file(self._directory / label_file_name, classes, objects_by_path)
        client.add(
            list(objects_by_path),
            label_path,
            split=split,
            new_classes=classes,
            **self._scene_options,
        )

    def _copy_start_workspace(self, destination: Path) -> None:
        """Copy the start atomically. The arms share its score cache, which is keyed by weights."""
        start = Workspace(self._directory / _START_WORKSPACE)
        staging = Workspace(destination.with_suffix(".draft"))
        shutil.rmtree(staging.root, ignore_errors=True)
        shutil.copytree(start.root, staging.root, ignore=shutil.ignore_patterns(start.cache.name))
        start.cache.mkdir(exist_ok=True)
        staging.cache.symlink_to(Path("..", start.root.name, start.cache.name))
        staging.root.rename(destination)

    def _get_record_path(self, workspace_name: str, round_index: int) -> Path:
        return self._directory / f"{workspace_name}-{round_index}.json"

    def _list_record_paths(self, arm: Arm) -> list[Path]:
        """Return the arm's record per round index. All arms share the record of round 0."""
        round_count = 1 if arm.strategy == UNLIMITED else self._config.rounds
        return [
            self._get_record_path(_START_WORKSPACE, 0),
            *(self._get_record_path(arm.name, index) for index in range(1, round_count + 1)),
        ]

    def _write_record(
        self,
        workspace_name: str,
        round_index: int,
        oracle: Oracle,
        total: LabellingCost,
        metrics: dict[str, Any],
    ) -> None:
        record = {"bill": asdict(total), "run": oracle.summarize_cost(total) | metrics}
        path = self._get_record_path(workspace_name, round_index)
        write_atomically(path, json.dumps(record).encode())


def _derive_seed(*indices: int) -> int:
    """Combine `indices` as digits in base 1000, so that each combination has a distinct seed."""
    seed = 0
    for index in indices:
        seed = seed * 1000 + index
    return seed
