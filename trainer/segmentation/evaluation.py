"""AP50 and the half-area precision-recall curve of a U-Net on fully reviewed scenes.

A prediction is a connected component of the thresholded probability map. For the half-area curve,
an object is detected if one component covers at least half of its pixels.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from skysift_core.geometry.components import ComponentFinder
from skysift_core.imagery.grid import TileGrid, compute_native_tile_size
from skysift_core.imagery.reader import open_scene
from skysift_core.imagery.scene import Scene
from skysift_core.models.tensor_contract import TensorName
from skysift_core.networks.runners.runner import Runner
from skysift_core.runtime.progress import ProgressCallback
from skysift_core.snapshot import LabelledScene
from trainer.engine.average_precision import AveragePrecision
from trainer.engine.metrics import summarise_ap50
from trainer.segmentation.targets import rasterize_counts

_THRESHOLDS = tuple(tenths / 10 for tenths in range(1, 10))


@dataclass
class ThresholdMetrics:
    """The accumulated results at one probability threshold."""

    class_metrics: dict[str, AveragePrecision] = field(
        default_factory=lambda: defaultdict(AveragePrecision)
    )
    true_positive_count: int = 0
    """The number of objects that one component covers by at least half."""
    false_positive_count: int = 0
    """The number of components that cover no object by at least half."""

    @property
    def ap50(self) -> float:
        """The mean AP50 over classes."""
        return float(summarise_ap50(self.class_metrics)["ap50"])

    @property
    def precision(self) -> float:
        """The half-area precision, or 1 if there are no predictions."""
        prediction_count = self.true_positive_count + self.false_positive_count
        return self.true_positive_count / prediction_count if prediction_count else 1.0

    @property
    def recall(self) -> float:
        """The half-area recall."""
        object_count = sum(metric.object_count for metric in self.class_metrics.values())
        return self.true_positive_count / object_count


class ClassEvaluator:
    """Evaluates one class of one scene at every threshold, as its tiles arrive in row order.

    Args:
        class_name: The class to evaluate.
        shapes: The class's ground-truth objects, in the scene's pixels.
        grid: The scene's tile grid.
        scale_factor: Probability-map pixels per scene pixel.
    """

    def __init__(
        self, class_name: str, shapes: list[BaseGeometry], grid: TileGrid, scale_factor: float
    ) -> None:
        self._class_name = class_name
        self._shapes = shapes
        self._grid = grid
        self._scale_factor = scale_factor
        self._tree = shapely.STRtree(shapes)
        self._object_areas = np.zeros(len(shapes))
        self._finders = {
            threshold: ComponentFinder(threshold, grid.column_count) for threshold in _THRESHOLDS
        }
        # By threshold: (object index, fragment id, shared pixel count). A fragment is the part of a
        # component that lies in one tile.
        self._overlaps: dict[float, list[tuple[int, int, int]]] = defaultdict(list)

    def add_tile(self, tile_index: int, probability: np.ndarray) -> None:
        """Add the `probability` map [H, W] of the next tile."""
        window = self._grid.get_window(tile_index)
        object_pixels = {}
        for object_index in self._tree.query(shapely.box(*window.bounds)):
            shape = self._shapes[object_index]
            mask = rasterize_counts([shape], window, self._scale_factor, len(probability)) > 0
            object_pixels[object_index] = np.flatnonzero(mask)
            self._object_areas[object_index] += len(object_pixels[object_index])
        for threshold, finder in self._finders.items():
            fragment_map = finder.add_tile(tile_index, probability)
            if fragment_map is None:
                continue
            for object_index, pixel_indices in object_pixels.items():
                fragment_ids, areas = np.unique(
                    fragment_map.ravel()[pixel_indices], return_counts=True
                )
                self._overlaps[threshold] += [
                    (object_index, fragment_id, area)
                    for fragment_id, area in zip(fragment_ids, areas, strict=True)
                    if fragment_id >= 0
                ]

    def update_metrics(self, metrics_by_threshold: dict[float, ThresholdMetrics]) -> None:
        """Add the scene's results to `metrics_by_threshold`. Call it once, after the last tile."""
        object_boxes = shapely.bounds(self._shapes).reshape(-1, 4) * self._scale_factor
        for threshold, metrics in metrics_by_threshold.items():
            boxes, scores, component_by_fragment = self._finders[threshold].merge_fragments()
            metrics.class_metrics[self._class_name].add_scene(boxes, scores, object_boxes)
            overlap_areas: Counter[tuple[int, int]] = Counter()
            for object_index, fragment_id, area in self._overlaps[threshold]:
                overlap_areas[object_index, component_by_fragment[fragment_id]] += area
            matched_objects, matched_components = set(), set()
            for (object_index, component_index), area in overlap_areas.items():
                if 2 * area >= self._object_areas[object_index]:
                    matched_objects.add(object_index)
                    matched_components.add(component_index)
            metrics.true_positive_count += len(matched_objects)
            metrics.false_positive_count += len(boxes) - len(matched_components)


def evaluate_segmenter(
    runner: Runner,
    scenes: list[LabelledScene],
    stage: str,
    progress: ProgressCallback,
    threshold: float | None = None,
) -> dict[str, Any]:
    """Return a U-Net's metrics on `scenes`; see `trainer.engine.metrics.Evaluator`.

    If `threshold` is None, the one with the highest AP50 is used. Ties go to the nearest to 0.5.
    """
    metrics = _compute_threshold_metrics(runner, scenes, stage, progress)
    if threshold is None:
        threshold = max(metrics, key=lambda value: (metrics[value].ap50, -abs(value - 0.5)))
    return summarise_metrics(metrics, threshold)


def summarise_metrics(
    metrics_by_threshold: dict[float, ThresholdMetrics], threshold: float
) -> dict[str, Any]:
    """Return the AP50 summary at `threshold`, and the half-area curve over all thresholds."""
    return {
        **summarise_ap50(metrics_by_threshold[threshold].class_metrics),
        "threshold": threshold,
        "half_area_curve": [
            {"threshold": curve_threshold, "precision": metrics.precision, "recall": metrics.recall}
            for curve_threshold, metrics in metrics_by_threshold.items()
        ],
    }


def _compute_threshold_metrics(
    runner: Runner, scenes: list[LabelledScene], stage: str, progress: ProgressCallback
) -> dict[float, ThresholdMetrics]:
    manifest = runner.manifest
    native_tile_size = compute_native_tile_size(manifest.tile_size, manifest.scale)
    grids = [labelled_scene.scene.get_grid(native_tile_size) for labelled_scene in scenes]
    metrics_by_threshold = {threshold: ThresholdMetrics() for threshold in _THRESHOLDS}
    completed_count, tile_count = 0, sum(map(len, grids))
    for labelled_scene, grid in zip(scenes, grids, strict=True):
        scene = labelled_scene.scene
        scale_factor = manifest.tile_size / scene.to_native_pixels(native_tile_size)
        evaluators = {}
        for class_name in labelled_scene.get_fully_reviewed_classes():
            shapes = [shape for name, shape in labelled_scene.objects if name == class_name]
            evaluators[class_name] = ClassEvaluator(class_name, shapes, grid, scale_factor)
        for tile_index, probabilities in _predict_tiles(runner, scene, grid):
            for class_name, probability in zip(manifest.classes, probabilities, strict=True):
                if class_name in evaluators:
                    evaluators[class_name].add_tile(tile_index, probability)
            completed_count += 1
            progress(stage, completed_count, tile_count)
        for evaluator in evaluators.values():
            evaluator.update_metrics(metrics_by_threshold)
    return metrics_by_threshold


def _predict_tiles(
    runner: Runner, scene: Scene, grid: TileGrid
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each tile's index and its probabilities [classes, H, W], in row order."""
    tile_size = runner.manifest.tile_size
    batch_size = max(1, runner.batch_pixels // tile_size**2)
    with open_scene(scene) as reader:
        for tile_indices in batched(range(len(grid)), batch_size):
            tiles = [
                reader.read_tile(grid.get_window(tile_index), grid.tile_size, tile_size)
                for tile_index in tile_indices
            ]
            pixels = np.stack([tile.pixels for tile in tiles])
            valid = np.stack([tile.valid for tile in tiles])
            outputs = runner.run(pixels, valid, [TensorName.PROBABILITY])
            yield from zip(tile_indices, outputs[TensorName.PROBABILITY], strict=True)
