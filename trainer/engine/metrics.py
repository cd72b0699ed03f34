"""The evaluation interface of both tasks, and the aggregation of AP50 over classes."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from skysift_core.networks.runners.runner import Runner
from skysift_core.runtime.progress import ProgressCallback
from skysift_core.snapshot import LabelledScene
from trainer.engine.average_precision import AveragePrecision

_FREQUENCY_THIRDS = ("common", "middle", "rare")


class Evaluator(Protocol):
    """A task's evaluation function."""

    def __call__(
        self,
        runner: Runner,
        scenes: list[LabelledScene],
        stage: str,
        progress: ProgressCallback,
        threshold: float | None = None,
    ) -> dict[str, Any]:
        """Evaluate a model.

        A class that the model lacks scores 0, so that versions stay comparable.

        Args:
            runner: The model.
            scenes: A non-empty result of `get_evaluable_scenes`.
            stage: The stage name that `progress` receives.
            progress: Called after each tile.
            threshold: The score threshold, or None to tune it on `scenes`.

        Returns:
            The keys of `summarise_ap50`, "threshold", and any metrics that are the task's own.
        """


def get_evaluable_scenes(scenes: list[LabelledScene]) -> list[LabelledScene]:
    """Return the fully reviewed `scenes`, or none if they have no object and AP is undefined."""
    reviewed_scenes = [scene for scene in scenes if scene.get_fully_reviewed_classes()]
    has_objects = any(
        scene_object.class_name in scene.get_fully_reviewed_classes()
        for scene in reviewed_scenes
        for scene_object in scene.objects
    )
    return reviewed_scenes if has_objects else []


def summarise_ap50(class_metrics: Mapping[str, AveragePrecision]) -> dict[str, Any]:
    """Return AP50 overall, by class and by frequency third, for the classes that have objects.

    Classes are ranked by their object counts in the evaluated scenes, which labelling the pool does
    not change. With fewer than three classes there are no thirds.
    """
    ap50_by_class = {
        name: metric.compute_ap()
        for name, metric in sorted(class_metrics.items())
        if metric.object_count
    }
    ranked_names = sorted(ap50_by_class, key=lambda name: -class_metrics[name].object_count)
    thirds: dict[str, list[str]] = {}
    if len(ranked_names) >= len(_FREQUENCY_THIRDS):
        groups = np.array_split(np.array(ranked_names, object), len(_FREQUENCY_THIRDS))
        thirds = dict(zip(_FREQUENCY_THIRDS, map(list, groups), strict=True))
    return {
        "ap50": float(np.mean(list(ap50_by_class.values()))),
        "ap50_by_class": ap50_by_class,
        "ap50_by_third": {
            third: float(np.mean([ap50_by_class[name] for name in names]))
            for third, names in thirds.items()
        },
        "thirds": thirds,
        "precision_by_recall": {
            name: class_metrics[name].compute_precision_curve()[::2].round(3).tolist()
            for name in ap50_by_class
        },
        "objects": sum(metric.object_count for metric in class_metrics.values()),
    }
