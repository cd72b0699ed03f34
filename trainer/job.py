"""The trainer's entry points: train a new model version, and evaluate one on the test scenes."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import save

from skysift_core.enums import Split, Task
from skysift_core.errors import (
    IncompatibleModelError,
    InsufficientLabelsError,
    NoTestScenesError,
    OutOfRangeError,
    TrainingDivergedError,
)
from skysift_core.imagery.reader import open_scene
from skysift_core.models.manifest import Manifest
from skysift_core.models.model_repository import ModelRepository
from skysift_core.networks.device import Device
from skysift_core.networks.runners.loading import create_runner, load_runner
from skysift_core.networks.runners.runner import Runner
from skysift_core.runtime.progress import ProgressCallback
from skysift_core.snapshot import LabelledScene, Snapshot
from trainer.detection.evaluation import evaluate_detector
from trainer.detection.recipes import build_detection_plan
from trainer.engine.budget import TrainingBudget
from trainer.engine.checkpoint import build_run_key, get_cpu_weights, manage_checkpoint
from trainer.engine.context import ServedVersion, TrainingContext, TrainingPlan
from trainer.engine.metrics import Evaluator, get_evaluable_scenes
from trainer.options import TrainingOptions
from trainer.segmentation.evaluation import evaluate_segmenter
from trainer.segmentation.recipes import build_segmentation_plan

# A new version is still served if its validation AP50 is lower by at most this much.
_PROMOTION_TOLERANCE = 0.005
_PUBLISH_SECONDS = 5.0
_VALIDATION_SAFETY_FACTOR = 1.3
_TIMING_SAMPLE_STRIDE = 16


class _TaskDefinition(NamedTuple):
    build_plan: Callable[[TrainingContext], TrainingPlan]
    evaluate: Evaluator
    validation_slowdown: float = 1.0
    """The validation time after training, as a multiple of that of the initial network."""


_TASKS: dict[str, _TaskDefinition] = {
    Task.SEGMENT: _TaskDefinition(build_segmentation_plan, evaluate_segmenter),
    # An untrained detector has no proposals, and a briefly trained one has far too many.
    Task.DETECT: _TaskDefinition(build_detection_plan, evaluate_detector, validation_slowdown=1.6),
}


def train_model(
    snapshot: Snapshot,
    repository: ModelRepository,
    options: TrainingOptions,
    start_time: float,
    progress: ProgressCallback,
) -> dict[str, Any]:
    """Train, validate and publish a version, and serve it unless it is worse than the served one.

    Args:
        snapshot: The labels. Pool scenes are trained on, and validation scenes are evaluated.
        repository: The repository that receives the version.
        options: The task, the recipe and the limits.
        start_time: The `time.monotonic` value from which `options.max_minutes` counts.
        progress: Called with the stage, and its completed and total counts.

    Returns:
        A JSON-compatible dictionary with "model", "version", "served", "validation_ap50",
        "seconds", "notes" and the keys of the manifest's training record.

    Raises:
        InsufficientLabelsError: There are no usable objects, or there is no reviewed background.
        LockHeldError: Another process is training the same model.
        OutOfRangeError: `options.max_minutes` leaves no time for training.
        TrainingDivergedError: The trained weights are not finite.
    """
    if not any(labelled_scene.objects for labelled_scene in snapshot.get_split(Split.POOL)):
        raise InsufficientLabelsError(
            "there are no labelled objects to train on; add scenes with labels, "
            "or select a first batch and import its labels"
        )
    with repository.lock_training(options.model_name):
        return _train_and_publish(snapshot, repository, options, start_time, progress)


def evaluate_on_test(
    snapshot: Snapshot,
    repository: ModelRepository,
    name: str,
    version: int,
    progress: ProgressCallback,
) -> dict[str, Any]:
    """Evaluate a version on the fully reviewed test scenes, at its manifest's threshold.

    Returns:
        A JSON-compatible dictionary with "model", "version", "scenes" and the task's metrics.

    Raises:
        NoTestScenesError: No fully reviewed test scene has an object.
        IncompatibleModelError: The version's bands, resolution or classes do not match.
    """
    scenes = get_evaluable_scenes(snapshot.get_split(Split.TEST))
    if not scenes:
        raise NoTestScenesError(
            "there are no test scenes with objects; add labelled scenes to the test split"
        )
    reference = f"{name}:{version}"
    manifest = repository.load_manifest(name, version)
    scene = scenes[0].scene
    manifest.require_compatible_imagery(
        reference, scene.bands, scene.dtype, snapshot.scale, snapshot.gsd
    )
    workspace_classes = set(map(str.casefold, snapshot.classes))
    if workspace_classes.isdisjoint(map(str.casefold, manifest.classes)):
        raise IncompatibleModelError(
            f"model {reference} has none of the workspace's classes; import it with `classes`"
        )
    runner = load_runner(manifest, repository.load_weights(name, version), Device.detect())
    evaluate = _TASKS[manifest.task].evaluate
    metrics = evaluate(runner, scenes, f"scoring {reference}", progress, manifest.threshold)
    return {"model": name, "version": version, "scenes": len(scenes), **metrics}


def should_promote(
    ap50: float | None, served_ap50: float | None, served_version: int | None
) -> tuple[bool, str]:
    """Return whether to serve a new version, and a note that gives the reason.

    Args:
        ap50: The new version's validation AP50, or None if there are no validation scenes.
        served_ap50: The served version's AP50 on the same scenes, or None if there is none.
        served_version: The number of the served version.
    """
    if ap50 is None:
        return True, "served without validation: there are no validation scenes with objects"
    if served_ap50 is None:
        return True, f"served: validation AP50 is {ap50:.3f}, with no previous version to compare"
    comparison = (
        f"validation AP50 is {ap50:.3f} against {served_ap50:.3f} for version {served_version}"
    )
    if ap50 < served_ap50 - _PROMOTION_TOLERANCE:
        return False, f"kept but not served: {comparison}; promote the version to serve it anyway"
    return True, f"served: {comparison}"


def _train_and_publish(
    snapshot: Snapshot,
    repository: ModelRepository,
    options: TrainingOptions,
    start_time: float,
    progress: ProgressCallback,
) -> dict[str, Any]:
    """Implement `train_model`. The caller holds the model's training lock."""
    name = options.model_name
    task = _TASKS[options.task]
    device = Device.detect()
    torch.manual_seed(options.seed)
    rng = np.random.default_rng(options.seed)
    served = _load_served_version(repository, options, snapshot)
    context = TrainingContext(snapshot, options, served, device, rng, progress)
    plan = task.build_plan(context)

    validation_scenes = get_evaluable_scenes(snapshot.get_split(Split.VALIDATION))
    for labelled_scene in validation_scenes:
        with open_scene(labelled_scene.scene):
            pass  # An unreadable validation scene must fail before training, not after it.
    served_ap50, validation_seconds = _measure_baseline(context, plan, validation_scenes)
    deadline = _compute_deadline(start_time, options.max_minutes, validation_seconds)
    max_steps = options.max_steps or (plan.default_steps if deadline is None else None)
    budget = TrainingBudget(max_steps, deadline, progress)

    manifest = plan.manifest
    run_key = build_run_key(options, snapshot.revision, plan.parent_version, manifest)
    with manage_checkpoint(repository.root / name, run_key, plan.network, budget):
        if budget.step_count:  # A resumed run must not repeat the first batches.
            rng = np.random.default_rng([options.seed, budget.step_count])
        plan.train(budget, rng)
        weights = get_cpu_weights(plan.network)
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise TrainingDivergedError(
                "training diverged, and no version was published; "
                "check that the scenes declare their nodata value"
            )
        if validation_scenes:
            manifest = _add_validation_metrics(context, plan, validation_scenes)

    training_record = _build_training_record(context, plan, budget.step_count)
    ap50 = manifest.metrics.get("ap50")
    is_promoted, promotion_note = should_promote(
        ap50, served_ap50, repository.get_served_version(name)
    )
    manifest = replace(manifest, training=training_record)
    version = repository.publish_version(name, manifest, save(weights), serve=is_promoted)
    skip_notes = [f"skipped a scene: {reason}" for reason in plan.skipped_scenes.values()]
    return {
        "model": name,
        "version": version,
        "served": is_promoted,
        "validation_ap50": ap50,
        **training_record,
        "seconds": round(time.monotonic() - start_time, 1),
        "notes": [promotion_note, *plan.notes, *skip_notes],
    }


def _load_served_version(
    repository: ModelRepository, options: TrainingOptions, snapshot: Snapshot
) -> ServedVersion | None:
    """Return the served version, if any. Raise if it is for another task or other imagery."""
    name = options.model_name
    version = repository.get_served_version(name)
    if version is None:
        return None
    manifest = repository.load_manifest(name, version)
    scene = snapshot.scenes[0].scene
    manifest.require_task(name, Task(options.task))
    manifest.require_compatible_imagery(
        f"{name}:{version}", scene.bands, scene.dtype, snapshot.scale, snapshot.gsd
    )
    return ServedVersion(version, manifest, partial(repository.load_weights, name, version))


def _measure_baseline(
    context: TrainingContext, plan: TrainingPlan, scenes: list[LabelledScene]
) -> tuple[float | None, float]:
    """Return the served version's AP50 on `scenes`, and the seconds to reserve for validation."""
    if not scenes:
        return None, 0.0
    options, served = context.options, context.served
    task = _TASKS[options.task]
    served_ap50, validation_seconds = None, 0.0
    if served:
        start_time = time.monotonic()
        runner = load_runner(served.manifest, served.load_weights(), context.device)
        stage = f"scoring {options.model_name}:{served.version}"
        # The threshold is tuned on these scenes, as the new version's will be.
        served_ap50 = task.evaluate(runner, scenes, stage, context.progress)["ap50"]
        validation_seconds = time.monotonic() - start_time
    has_served_architecture = (
        served and plan.parent_version and plan.manifest.detector == served.manifest.detector
    )
    if options.max_minutes is not None and not has_served_architecture:
        runner = create_runner(plan.network, plan.manifest, context.device)
        initial_seconds = _estimate_validation_seconds(runner, scenes, context.progress)
        validation_seconds = task.validation_slowdown * initial_seconds
    return served_ap50, validation_seconds


def _estimate_validation_seconds(
    runner: Runner, scenes: list[LabelledScene], progress: ProgressCallback
) -> float:
    """Time the evaluation of a sample of `scenes`, and extrapolate by pixel count."""

    def count_pixels(labelled_scene: LabelledScene) -> int:
        return labelled_scene.scene.width * labelled_scene.scene.height

    # AP is undefined unless the sample has an object.
    scenes_with_objects = [scene for scene in scenes if get_evaluable_scenes([scene])]
    sample = [
        min(scenes_with_objects, key=count_pixels),
        *scenes[_TIMING_SAMPLE_STRIDE::_TIMING_SAMPLE_STRIDE],
    ]
    start_time = time.monotonic()
    _TASKS[runner.manifest.task].evaluate(runner, sample, "timing validation", progress)
    elapsed_seconds = time.monotonic() - start_time
    return elapsed_seconds * sum(map(count_pixels, scenes)) / sum(map(count_pixels, sample))


def _compute_deadline(
    start_time: float, max_minutes: float | None, validation_seconds: float
) -> float | None:
    """Return the time at which training must stop for validation and publishing to end in time."""
    if max_minutes is None:
        return None
    reserved_seconds = _PUBLISH_SECONDS + _VALIDATION_SAFETY_FACTOR * validation_seconds
    overhead_minutes = (time.monotonic() - start_time + reserved_seconds) / 60
    if overhead_minutes >= max_minutes:
        raise OutOfRangeError(
            f"`max_minutes` is {max_minutes:g}, but start-up, reading and validation alone take "
            f"about {overhead_minutes:.2f} minutes; allow more time"
        )
    return start_time + 60 * max_minutes - reserved_seconds


def _add_validation_metrics(
    context: TrainingContext, plan: TrainingPlan, scenes: list[LabelledScene]
) -> Manifest:
    """Return the plan's manifest with the network's metrics and tuned threshold on `scenes`."""
    runner = create_runner(plan.network, plan.manifest, context.device)
    metrics = _TASKS[context.options.task].evaluate(runner, scenes, "validating", context.progress)
    del metrics["precision_by_recall"]  # It is large, and every metadata response has the manifest.
    return replace(plan.manifest, threshold=metrics["threshold"], metrics=metrics)


def _build_training_record(
    context: TrainingContext, plan: TrainingPlan, step_count: int
) -> dict[str, Any]:
    """Return the provenance that `Manifest.training` stores."""
    object_count = sum(
        len(labelled_scene.objects)
        for labelled_scene in context.snapshot.get_split(Split.POOL)
        if labelled_scene.scene.name not in plan.skipped_scenes
    )
    return {
        "label_revision": context.snapshot.revision,
        "tiles": plan.tile_count,
        "objects": object_count,
        "steps": step_count,
        "recipe": context.options.recipe,
        "seed": context.options.seed,
        "started_from": plan.parent_version,
        "device": context.device.torch_device.type,
    }
