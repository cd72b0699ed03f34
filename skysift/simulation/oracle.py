"""Simulated labelling from ground truth, which reaches a workspace only through its picks."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from skysift.client import Client
from skysift.formats.writers.batch_export import get_area_window
from skysift.formats.writers.coco import write_coco
from skysift.results import BatchResult, PickResult
from skysift_core.enums import BudgetUnit, PickKind, PickStatus
from skysift_core.geometry.box_ops import compute_box_iou, compute_overlap_fraction
from skysift_core.snapshot import MIN_PICK_OVERLAP, LabelledScene, SceneObject

type LabelledBox = tuple[str, Sequence[float]]
"""A class name, and left, top, right and bottom in the scene's pixels."""


def write_label_file(
    path: Path, classes: Sequence[str], objects_by_scene: Mapping[str, Sequence[SceneObject]]
) -> Path:
    """Write a COCO file that lists each scene by its name or path, and return `path`."""
    images = [({"file_name": scene}, objects) for scene, objects in objects_by_scene.items()]
    with path.open("w") as file:
        write_coco(file, classes, images)
    return path


class Labeller:
    """Labels picks from ground-truth boxes, by the rules of the published methods' oracles."""

    def __init__(self, boxes_by_scene: Mapping[str, Sequence[LabelledBox]]) -> None:
        self._boxes_by_scene = boxes_by_scene
        self._classes = sorted({name for boxes in boxes_by_scene.values() for name, _ in boxes})

    def match_objects(self, pick: PickResult) -> list[int]:
        """Return the indices, among its scene's boxes, of the objects that `pick` asks for.

        A tile asks for every object that it overlaps, and a region for those that it covers by at
        least `MIN_PICK_OVERLAP`. A box asks for its best match with at least that IoU.
        """
        boxes = np.reshape([box for _, box in self._boxes_by_scene[pick["scene"]]], (-1, 4))
        pick_box = np.array(get_area_window(pick).bounds, dtype=np.int64)
        if pick["kind"] == PickKind.BOX:
            iou = compute_box_iou(boxes, pick_box)
            return [int(iou.argmax())] if iou.max(initial=0) >= MIN_PICK_OVERLAP else []
        overlap_fractions = compute_overlap_fraction(boxes, pick_box)
        if pick["kind"] == PickKind.REGION:
            return np.flatnonzero(overlap_fractions >= MIN_PICK_OVERLAP).tolist()
        return np.flatnonzero(overlap_fractions).tolist()

    def label_scenes(self, path: Path) -> Path:
        """Write all boxes to the COCO file `path`, and return `path`."""
        return self._write_boxes(path, self._boxes_by_scene)

    def label_picks(self, picks: Iterable[PickResult], path: Path) -> Path:
        """Write the boxes that `picks` ask for to the COCO file `path`, and return `path`."""
        indices_by_scene: defaultdict[str, set[int]] = defaultdict(set)
        for pick in picks:
            indices_by_scene[pick["scene"]].update(self.match_objects(pick))
        boxes_by_scene = {
            scene: [self._boxes_by_scene[scene][index] for index in sorted(indices)]
            for scene, indices in indices_by_scene.items()
        }
        return self._write_boxes(path, boxes_by_scene)

    def _write_boxes(self, path: Path, boxes_by_scene: Mapping[str, Sequence[LabelledBox]]) -> Path:
        objects_by_scene = {
            scene: [
                SceneObject(class_name, shapely.box(left, top, right, bottom))
                for class_name, (left, top, right, bottom) in boxes
            ]
            for scene, boxes in boxes_by_scene.items()
        }
        return write_label_file(path, self._classes, objects_by_scene)


@dataclass
class LabellingCost:
    """Everything that one arm has labelled. A study's records store the fields by name."""

    known: dict[str, list[int]] = field(default_factory=dict)
    """The indices of the labelled objects per scene name, including the initial scenes."""
    tiles: dict[str, list[int]] = field(default_factory=dict)
    """The indices of the fully or partly reviewed tiles, in the same way."""
    pixels: int = 0
    """The reviewed area in native pixels, including the initial scenes."""
    queries: int = 0
    """The number of labelled picks."""
    cost: int = 0
    """The budget that those picks used."""

    def count_labels(self, unit: BudgetUnit) -> int:
        """Return the number of labelled objects or of reviewed tiles."""
        indices_by_scene = self.known if unit == BudgetUnit.OBJECTS else self.tiles
        return sum(map(len, indices_by_scene.values()))


class Oracle:
    """Labels the batches of a study with the ground-truth shapes, and accounts for the cost.

    Args:
        start_scenes: The initially labelled scenes, by their names in the workspace.
        pool_scenes: The selectable scenes, in the same way.
        classes: All classes of the ground truth.
        native_tile_size: The tile size in the scenes' pixels.

    Attributes:
        start_cost: The labels of `start_scenes`.
        full_cost: The labels of all scenes.
    """

    def __init__(
        self,
        start_scenes: Mapping[str, LabelledScene],
        pool_scenes: Mapping[str, LabelledScene],
        classes: list[str],
        native_tile_size: int,
    ) -> None:
        self._scenes = {**start_scenes, **pool_scenes}
        self._classes = classes
        self._native_tile_size = native_tile_size
        self._labeller = Labeller(
            {
                name: [(class_name, shape.bounds) for class_name, shape in scene.objects]
                for name, scene in self._scenes.items()
            }
        )
        self.start_cost = self._compute_scene_cost(start_scenes)
        self.full_cost = self._compute_scene_cost(self._scenes)

    def _compute_scene_cost(self, scenes: Mapping[str, LabelledScene]) -> LabellingCost:
        """Return the cost of labelling `scenes` completely, which uses no budget."""
        total = LabellingCost()
        for name, labelled_scene in scenes.items():
            scene = labelled_scene.scene
            total.known[name] = list(range(len(labelled_scene.objects)))
            total.tiles[name] = list(range(len(scene.get_grid(self._native_tile_size))))
            total.pixels += scene.width * scene.height
        return total

    def label_batch(
        self,
        client: Client,
        batch: BatchResult,
        batch_directory: Path,
        total: LabellingCost,
        cost_limit: int,
    ) -> None:
        """Label picks in rank order until `total.cost` reaches `cost_limit`, and release the rest.

        `total` is updated in place, and the imported files are written to `batch_directory`.
        """
        indices_by_scene: defaultdict[str, set[int]] = defaultdict(set)
        skipped_features = []
        for pick in batch["picks"]:
            if total.cost >= cost_limit:
                properties = {"id": pick["id"], "status": PickStatus.SKIPPED}
                skipped_features.append({"properties": properties})
                continue
            object_indices = set(self._labeller.match_objects(pick))
            indices_by_scene[pick["scene"]] |= object_indices
            self._add_pick_cost(total, pick, object_indices, BudgetUnit(batch["unit"]))
        if skipped_features:
            # Skipping these picks first keeps `all_reviewed` from marking them as done.
            skipped_path = batch_directory / "unopened.json"
            skipped_path.write_text(json.dumps({"features": skipped_features}))
            client.import_labels(skipped_path, batch["id"])
        objects_by_scene = {
            name: [self._scenes[name].objects[index] for index in sorted(indices)]
            for name, indices in indices_by_scene.items()
        }
        label_path = batch_directory / "labels.json"
        write_label_file(label_path, self._classes, objects_by_scene)
        client.import_labels(label_path, batch["id"], all_reviewed=True)
        client.release(batch["id"])

    def _add_pick_cost(
        self, total: LabellingCost, pick: PickResult, object_indices: set[int], unit: BudgetUnit
    ) -> None:
        name = pick["scene"]
        window = get_area_window(pick)
        grid = self._scenes[name].scene.get_grid(self._native_tile_size)
        previous_indices = set(total.known.get(name, ()))
        new_object_count = len(object_indices - previous_indices)
        total.known[name] = sorted(previous_indices | object_indices)
        total.tiles[name] = sorted(
            {*total.tiles.get(name, ()), *grid.find_overlapping_tiles(window)}
        )
        total.pixels += window.width * window.height
        total.queries += 1
        total.cost += max(1, new_object_count) if unit == BudgetUnit.OBJECTS else 1

    def summarize_cost(self, total: LabellingCost) -> dict[str, Any]:
        """Return the items of `StudyRunResult` that describe the labels in `total`."""
        class_counts = Counter(
            class_name for scene in self._scenes.values() for class_name, _ in scene.objects
        )
        labelled_counts = Counter(
            self._scenes[name].objects[index].class_name
            for name, indices in total.known.items()
            for index in indices
        )
        return {
            "cost": total.cost,
            "queries": total.queries,
            "tiles": total.count_labels(BudgetUnit.TILES),
            "objects": total.count_labels(BudgetUnit.OBJECTS),
            "area": total.pixels / self.full_cost.pixels,
            "found": {
                class_name: labelled_counts[class_name] / object_count
                for class_name, object_count in sorted(class_counts.items())
            },
        }
