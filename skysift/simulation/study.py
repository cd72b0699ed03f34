"""Running a study: every strategy from every seed's initial model.

A study directory contains:

    study.json      the settings, which a resumed study must repeat
    truth/          a workspace with the ground truth, in which no selection runs
    seed-N/         the workspaces and records of one seed (see `seed_run`)
    results.json    the `StudyResult`, once all runs have finished
"""

import json
import shutil
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from skysift.client import Client
from skysift.results import StudyResult
from skysift.simulation.config import StudyConfig
from skysift.simulation.seed_run import SeedRun
from skysift.simulation.statistics import compare_strategies
from skysift.simulation.workers import start_workers
from skysift_core.enums import Split
from skysift_core.errors import (
    DirectoryInUseError,
    LockHeldError,
    RequestMismatchError,
    require_range,
)
from skysift_core.runtime.atomic_write import write_atomically
from skysift_core.runtime.progress import ProgressCallback
from skysift_core.snapshot import Snapshot

RESULTS_FILE_NAME = "results.json"

_SETTINGS_FILE_NAME = "study.json"
_GROUND_TRUTH_WORKSPACE = "truth"
_FORMAT_VERSION = 1
_MAX_JOBS = 256
# The keywords of `Client.add` that describe the scenes, as opposed to the label file.
_SCENE_KEYWORDS = ("tile_size", "scale", "gsd", "bands", "scene_crs", "scene_gsd")
# The fields of `StudyConfig` that may change when a study resumes: no finished run depends on them.
_MUTABLE_FIELDS = ("strategies", "seeds", "baseline")


def run_study(
    scene_paths: list[str],
    label_path: Path,
    study_directory: Path,
    config: StudyConfig,
    add_options: dict[str, Any],
    progress: ProgressCallback,
    jobs: int = 1,
) -> StudyResult:
    """Run or resume a study, with the same selection and training code as a live workspace.

    Args:
        scene_paths: Absolute paths of fully labelled scenes, or of their directories.
        label_path: The ground truth, in any label format.
        study_directory: Where the study's workspaces, records and results are stored.
        config: The strategies and the experimental design.
        add_options: Keywords of `Client.add`, for reading the scenes and `label_path`.
        progress: Receives the progress of each stage.
        jobs: The number of worker processes.

    Raises:
        RequestMismatchError: `study_directory` has results for other settings.
        ConflictError: `study_directory` is not empty and contains no study.
        LockHeldError: Another process is running this study.
        WorkerLostError: A worker process was killed.
    """
    require_range("jobs", jobs, 1, _MAX_JOBS)
    config_fields = _normalize_json(asdict(config))
    settings = {
        "paths": scene_paths,
        "labels": str(label_path.absolute()),
        **{name: value for name, value in config_fields.items() if name not in _MUTABLE_FIELDS},
        **add_options,
    }
    _claim_directory(study_directory, _normalize_json(settings))
    scene_options = {name: add_options[name] for name in _SCENE_KEYWORDS if name in add_options}
    try:
        with FileLock(study_directory / ".lock", timeout=0):
            ground_truth = _load_ground_truth(
                study_directory, scene_paths, label_path, add_options, progress
            )
            seed_runs = [
                SeedRun(study_directory / f"seed-{seed}", config, ground_truth, seed, scene_options)
                for seed in range(config.seeds)
            ]
            _run_seeds(seed_runs, config, jobs, progress)
            runs = [run for seed_run in seed_runs for run in seed_run.iter_results()]
    except Timeout:
        raise LockHeldError(
            f"another process is running the study in {study_directory}; wait for it to finish"
        ) from None
    result: StudyResult = {
        "task": str(config.task),
        "unit": str(config.cost_unit),
        "design": config_fields,
        "runs": runs,
        **compare_strategies(runs, config.baseline),
    }
    _write_versioned_json(study_directory / RESULTS_FILE_NAME, {**result})
    return result


def _run_seeds(
    seed_runs: list[SeedRun], config: StudyConfig, jobs: int, progress: ProgressCallback
) -> None:
    # The seed varies fastest, so that a seed's later arms find its initial model's scores cached.
    arm_items = [partial(seed_run.run_arm, arm) for arm in config.arms for seed_run in seed_runs]
    with start_workers(jobs, progress) as run_stage:
        run_stage("training the initial models", [seed_run.run_start for seed_run in seed_runs])
        run_stage("running each strategy with each seed", arm_items)


def _normalize_json(document: dict[str, Any]) -> dict[str, Any]:
    """Return `document` as it reads back from JSON: lists for tuples, strings for paths."""
    return dict(json.loads(json.dumps(document, default=str)))


def _write_versioned_json(path: Path, document: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"format_version": _FORMAT_VERSION, **document}).encode())


def _claim_directory(study_directory: Path, settings: dict[str, Any]) -> None:
    """Store `settings`. They may differ from the stored ones only until a run has finished."""
    settings_path = study_directory / _SETTINGS_FILE_NAME
    if settings_path.exists():
        stored = json.loads(settings_path.read_bytes())["settings"]
        changed_names = [
            name for name in stored | settings if stored.get(name) != settings.get(name)
        ]
        if changed_names and any(study_directory.glob("seed-*/*.json")):
            name = changed_names[0]
            raise RequestMismatchError(
                f"{study_directory} contains a study with {name} {stored.get(name)!r}; "
                "repeat its arguments, or set `out` to another directory"
            )
        if changed_names:
            shutil.rmtree(study_directory / _GROUND_TRUTH_WORKSPACE, ignore_errors=True)
            for seed_directory in list(study_directory.glob("seed-*")):
                shutil.rmtree(seed_directory, ignore_errors=True)
    elif study_directory.exists() and any(study_directory.iterdir()):
        raise DirectoryInUseError(
            f"{study_directory} is not empty and contains no study; set `out` to another directory"
        )
    study_directory.mkdir(parents=True, exist_ok=True)
    _write_versioned_json(settings_path, {"settings": settings})


def _load_ground_truth(
    study_directory: Path,
    scene_paths: list[str],
    label_path: Path,
    add_options: dict[str, Any],
    progress: ProgressCallback,
) -> Snapshot:
    """Return the fully reviewed scenes, from a separate workspace that no strategy can read."""
    with Client(study_directory / _GROUND_TRUTH_WORKSPACE, progress=progress) as client:
        if not client.status()["scenes"]:
            client.add(scene_paths, label_path, split=Split.TEST, **add_options)
        snapshot = client.snapshot()
    reviewed_scenes = [scene for scene in snapshot.scenes if scene.get_fully_reviewed_classes()]
    return replace(snapshot, scenes=reviewed_scenes)
