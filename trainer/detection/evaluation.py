"""AP50 of a detector on fully reviewed scenes."""

from collections import defaultdict
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import shapely

from skysift_core.geometry.stitching import DetectionStitcher, PaddedTile
from skysift_core.imagery.grid import compute_native_tile_size
from skysift_core.imagery.reader import open_scene
from skysift_core.imagery.scene import Scene
from skysift_core.models.detector_config import MIN_SCORE
from skysift_core.models.tensor_contract import TensorName
from skysift_core.networks.runners.runner import Runner
from skysift_core.runtime.progress import ProgressCallback
from skysift_core.snapshot import LabelledScene
from trainer.engine.average_precision import AveragePrecision
from trainer.engine.metrics import summarise_ap50

_OUTPUT_NAMES = (TensorName.BOXES, TensorName.SCORES, TensorName.CLASSES)


def detect_objects(
    runner: Runner, scene: Scene, on_tile: Callable[[], None] = lambda: None
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each class's boxes [n, 4] in the scene's pixels, and their scores [n].

    `on_tile` is called after each tile.
    """
    manifest = runner.manifest
    assert manifest.detector
    grid = scene.get_grid(compute_native_tile_size(manifest.tile_size, manifest.scale))
    scale_factor = manifest.tile_size / grid.tile_size
    stitcher = DetectionStitcher()
    with open_scene(scene) as reader:
        for tile_index in range(len(grid)):
            window = grid.get_window(tile_index)
            tile = PaddedTile.from_reader(
                reader, scene, window, manifest.detector.margin, scale_factor
            )
            if not tile.is_blank:
                pixels, valid = tile.image
                outputs = runner.run(pixels[None], valid[None], _OUTPUT_NAMES)
                stitcher.add_detections(tile, *(outputs[name][0] for name in _OUTPUT_NAMES))
            on_tile()
    return {
        class_name: stitcher.pop_completed(class_id)
        for class_id, class_name in enumerate(manifest.classes, 1)
    }


def evaluate_detector(
    runner: Runner,
    scenes: list[LabelledScene],
    stage: str,
    progress: ProgressCallback,
    threshold: float | None = None,
) -> dict[str, Any]:
    """Return a detector's metrics on `scenes`; see `trainer.engine.metrics.Evaluator`.

    AP does not depend on `threshold`. If it is None, it is set so that as many detections pass as
    there are objects, which a selection budget in objects relies on.
    """
    native_tile_size = compute_native_tile_size(runner.manifest.tile_size, runner.manifest.scale)
    tile_count = sum(
        len(labelled_scene.scene.get_grid(native_tile_size)) for labelled_scene in scenes
    )
    tile_counter = count(1)

    def report_tile() -> None:
        progress(stage, next(tile_counter), tile_count)

    no_detections = np.empty((0, 4)), np.empty(0)
    class_metrics: dict[str, AveragePrecision] = defaultdict(AveragePrecision)
    all_scores = []
    for labelled_scene in scenes:
        detections = detect_objects(runner, labelled_scene.scene, report_tile)
        detections = {class_name.casefold(): arrays for class_name, arrays in detections.items()}
        for class_name in labelled_scene.get_fully_reviewed_classes():
            boxes, scores = detections.get(class_name.casefold(), no_detections)
            shapes = [shape for name, shape in labelled_scene.objects if name == class_name]
            class_metrics[class_name].add_scene(
                boxes, scores, shapely.bounds(shapes).reshape(-1, 4)
            )
            all_scores.append(scores)
    summary = summarise_ap50(class_metrics)
    if threshold is None:
        object_count = summary["objects"]
        top_scores = np.sort(np.concatenate(all_scores))[-object_count:]
        threshold = float(top_scores[0]) if len(top_scores) == object_count else MIN_SCORE
    return {**summary, "threshold": round(threshold, 4)}
