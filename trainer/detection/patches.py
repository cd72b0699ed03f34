"""Patches: the labelled part of each tile with a margin of context, decoded once for training."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import shapely

from skysift_core.enums import PickKind, Split
from skysift_core.errors import UnreadableSceneError
from skysift_core.geometry.box_ops import compute_box_centres, compute_box_iou, intersect_boxes
from skysift_core.imagery.grid import Window
from skysift_core.imagery.reader import Tile, open_scene
from skysift_core.imagery.scene import Scene
from skysift_core.runtime.progress import ProgressCallback
from skysift_core.snapshot import MIN_PICK_OVERLAP, LabelledScene, Snapshot
from trainer.detection.batch import LabelledBoxes
from trainer.engine.context import EMPTY_TILE_LIMIT
from trainer.engine.transforms import allocate_memmap

_MIN_OBJECT_SIZE = 1
_READER_THREAD_COUNT = 4


class PatchLabels(NamedTuple):
    """The labels of a scene, or those of them that overlap a patch."""

    objects: LabelledBoxes
    reviewed_areas: LabelledBoxes
    """The areas in which everything that is not a labelled object is background."""
    negative_boxes: LabelledBoxes
    """Reviewed box picks that matched no object."""


@dataclass
class Patch:
    """The labelled part of one tile, with context around it.

    `core` and `labels` are in scene pixels until `PatchStore` loads the patch, and then in the
    pixels of `image`.
    """

    scene: Scene
    window: Window
    core: np.ndarray
    """[4]: the box of the labelled part. The remainder of `window` is context."""
    labels: PatchLabels
    is_picked: bool = False
    """Whether a pick overlaps the tile, and not only a review of the full scene."""
    image: Tile | None = None


def compute_review_groups(snapshot: Snapshot) -> np.ndarray:
    """Return each class's review group id [classes]. A group's classes share all their reviews."""
    reviewed_class_sets = {
        area.classes
        for labelled_scene in snapshot.get_split(Split.POOL)
        for area in labelled_scene.areas
    }
    patterns = [
        tuple(class_name in class_set for class_set in sorted(reviewed_class_sets))
        for class_name in snapshot.classes
    ]
    group_ids: dict[tuple[bool, ...], int] = {}
    return np.array([group_ids.setdefault(pattern, len(group_ids)) for pattern in patterns])


def build_labelled_patches(
    snapshot: Snapshot, margin: int, min_size: int, rng: np.random.Generator
) -> list[Patch]:
    """Return the patches of the pool scenes, scene by scene in row order.

    Args:
        snapshot: The labels.
        margin: The context around each core, in the units of `snapshot.native_tile_size`.
        min_size: The minimum width and height of a patch, in the same units.
        rng: Subsamples the patches that are empty and not picked.
    """
    _, first_class_indices = np.unique(compute_review_groups(snapshot), return_index=True)
    group_representatives = [snapshot.classes[index] for index in first_class_indices]
    patches: list[Patch] = []
    for labelled_scene in snapshot.get_split(Split.POOL):
        labels = _build_scene_labels(labelled_scene, snapshot.classes, group_representatives)
        patches += _iterate_scene_patches(
            labelled_scene, labels, snapshot.native_tile_size, margin, min_size
        )
    empty_indices = [
        index
        for index, patch in enumerate(patches)
        if not patch.is_picked and not len(patch.labels.objects.boxes)
    ]
    max_empty_count = max(EMPTY_TILE_LIMIT, len(patches) - len(empty_indices))
    dropped_indices = set(rng.permutation(empty_indices)[max_empty_count:])
    return [patch for index, patch in enumerate(patches) if index not in dropped_indices]


def build_unlabelled_patches(snapshot: Snapshot) -> list[Patch]:
    """Return one patch, with no labels and no margin, for each tile in `snapshot.unlabelled`."""
    no_boxes = LabelledBoxes(np.empty((0, 4)), np.empty(0, int))
    return [
        Patch(scene, window, np.array(window.bounds), PatchLabels(no_boxes, no_boxes, no_boxes))
        for scene, window in snapshot.unlabelled
    ]


def _build_scene_labels(
    labelled_scene: LabelledScene, classes: list[str], group_representatives: list[str]
) -> PatchLabels:
    """Convert a scene's labels to arrays. `group_representatives` has one class of each group."""
    shapes = [shape for _, shape in labelled_scene.objects]
    class_ids = [1 + classes.index(class_name) for class_name, _ in labelled_scene.objects]
    objects = LabelledBoxes(shapely.bounds(shapes).reshape(-1, 4), np.array(class_ids, int))
    group_masks = [
        [class_name in area.classes for class_name in group_representatives]
        for area in labelled_scene.areas
    ]
    areas = LabelledBoxes(
        np.array([area.window.bounds for area in labelled_scene.areas], float).reshape(-1, 4),
        np.array(group_masks, bool).reshape(-1, len(group_representatives)),
    )
    is_box_pick = np.array([area.kind == PickKind.BOX for area in labelled_scene.areas], bool)
    box_picks = areas.select_rows(is_box_pick)
    pick_indices, object_indices = shapely.STRtree(shapes).query(shapely.box(*box_picks.boxes.T))
    iou = compute_box_iou(box_picks.boxes[pick_indices], objects.boxes[object_indices])
    is_negative = np.ones(len(box_picks.boxes), bool)
    is_negative[pick_indices[iou >= MIN_PICK_OVERLAP]] = False
    return PatchLabels(objects, areas.select_rows(~is_box_pick), box_picks.select_rows(is_negative))


def _iterate_scene_patches(
    labelled_scene: LabelledScene,
    labels: PatchLabels,
    native_tile_size: int,
    margin: int,
    min_size: int,
) -> Iterator[Patch]:
    """Yield a patch for each tile that overlaps a reviewed area or contains an object's centre."""
    scene = labelled_scene.scene
    grid = scene.get_grid(native_tile_size)
    margin, min_size = scene.to_native_pixels(margin), scene.to_native_pixels(min_size)
    boxes_by_tile = defaultdict(list)
    picked_tiles = set()
    for area in labelled_scene.areas:
        for tile_index in grid.find_overlapping_tiles(area.window):
            boxes_by_tile[tile_index].append(area.window.bounds)
            if area.window[2:] != (scene.width, scene.height):
                picked_tiles.add(tile_index)
    for box in labels.objects.boxes:
        boxes_by_tile[grid.find_tile_at(*compute_box_centres(box))].append(box)

    trees = [shapely.STRtree(shapely.box(*label_set.boxes.T)) for label_set in labels]
    scene_size = np.array([scene.width, scene.height])
    for tile_index, boxes in sorted(boxes_by_tile.items()):
        extent = np.concatenate([np.min(boxes, 0)[:2], np.max(boxes, 0)[2:]])
        core = intersect_boxes(extent, np.array(grid.get_window(tile_index).bounds))
        size = np.ceil(core[2:] - core[:2] + 2 * margin).clip(min=min_size).clip(max=scene_size)
        corner = (compute_box_centres(core) - size / 2).clip(0, scene_size - size)
        window = Window(*map(int, corner), *map(int, size))
        footprint = shapely.box(*window.bounds)
        overlapping_labels = [
            label_set.select_rows(np.sort(tree.query(footprint)))
            for label_set, tree in zip(labels, trees, strict=True)
        ]
        is_picked = tile_index in picked_tiles
        yield Patch(scene, window, core, PatchLabels(*overlapping_labels), is_picked)


class PatchStore:
    """Loads patches at the network's resolution into temporary files that need not fit in memory.

    Args:
        patches: At least one patch, grouped by scene.
        scale_factor: Network input pixels per unit of `Snapshot.native_tile_size`.
        stage: The stage name that `progress` receives.
        progress: Called after each scene.

    Attributes:
        patches: The loaded patches, without those that are blank or unreadable.
        skipped_scenes: The error message of each unreadable scene, by scene name.
    """

    def __init__(
        self, patches: list[Patch], scale_factor: float, stage: str, progress: ProgressCallback
    ) -> None:
        self.patches: list[Patch] = []
        self.skipped_scenes: dict[str, str] = {}
        # Two extra pixels in each dimension allow for the rounding of the resampled size.
        pixel_capacity = sum(
            int(np.prod(np.multiply(patch.window[2:], scale_factor * patch.scene.scale) + 2))
            for patch in patches
        )
        first_scene = patches[0].scene
        self._free_pixels = allocate_memmap(
            (pixel_capacity * first_scene.bands,), first_scene.dtype
        )
        self._free_valid = allocate_memmap((pixel_capacity,), "bool")
        self._scale_factor = scale_factor
        self._lock = threading.Lock()
        scene_groups = [list(group) for _, group in groupby(patches, key=lambda patch: patch.scene)]
        executor = ThreadPoolExecutor(_READER_THREAD_COUNT)
        try:
            for loaded_patches in executor.map(self._load_scene_patches, scene_groups):
                self.patches += loaded_patches
                progress(stage, len(self.patches), len(patches))
        finally:
            executor.shutdown(cancel_futures=True)

    def _load_scene_patches(self, patches: list[Patch]) -> list[Patch]:
        scene = patches[0].scene
        loaded_patches = []
        try:
            with open_scene(scene) as reader:
                for patch in patches:
                    image = reader.read_window(patch.window, self._scale_factor * scene.scale)
                    if not image.is_blank:
                        loaded_patches.append(_attach_image(patch, self._store_image(image)))
        except UnreadableSceneError as error:
            self.skipped_scenes[scene.name] = str(error)
            return []
        return loaded_patches

    def _store_image(self, image: Tile) -> Tile:
        """Return a copy of `image` that is backed by the temporary files."""
        with self._lock:
            pixels, self._free_pixels = np.split(self._free_pixels, [image.pixels.size])
            valid, self._free_valid = np.split(self._free_valid, [image.valid.size])
        pixels[:] = image.pixels.ravel()
        valid[:] = image.valid.ravel()
        return Tile(pixels.reshape(image.pixels.shape), valid.reshape(image.valid.shape))


def _attach_image(patch: Patch, image: Tile) -> Patch:
    """Return `patch` with `image`, and its boxes in the image's pixels. Drop sub-pixel objects."""
    origin = np.tile(patch.window[:2], 2)
    scale_factors = np.tile(np.divide(image.valid.shape[::-1], patch.window[2:]), 2)

    def to_image_pixels(boxes: np.ndarray) -> np.ndarray:
        return np.asarray((boxes - origin) * scale_factors)

    objects, reviewed_areas, negative_boxes = (
        LabelledBoxes(to_image_pixels(boxes), tags) for boxes, tags in patch.labels
    )
    object_sizes = objects.boxes[:, 2:] - objects.boxes[:, :2]
    objects = objects.select_rows((object_sizes >= _MIN_OBJECT_SIZE).all(1))
    labels = PatchLabels(objects, reviewed_areas, negative_boxes)
    return replace(patch, core=to_image_pixels(patch.core), labels=labels, image=image)
