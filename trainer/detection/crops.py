"""Sampling of augmented crops, with their labels, from patches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from skysift_core.geometry.box_ops import (
    compute_box_area,
    compute_box_centres,
    compute_overlap_fraction,
    intersect_boxes,
)
from trainer.detection.batch import CropLabels, DetectionBatch, LabelledBoxes
from trainer.detection.patches import Patch
from trainer.engine.transforms import DIHEDRAL_COUNT, apply_dihedral, apply_dihedral_to_boxes

_OBJECT_CROP_PROBABILITY = 0.75
_PADDED_CROP_PROBABILITY = 0.5
_MIN_OBJECT_VISIBLE_FRACTION = 0.5
_MIN_NEGATIVE_VISIBLE_FRACTION = 0.99


class Crop(NamedTuple):
    """The position of a square crop in a loaded patch. The batch sets its size."""

    patch: Patch
    left: int
    top: int
    dihedral_index: int = 0


class CropSampler:
    """Samples most crops around objects, oversampling rare classes, and others in reviewed areas.

    `patches` must be loaded. A patch with no reviewed area is sampled anywhere in its core.
    """

    def __init__(self, patches: list[Patch]) -> None:
        self._patches = patches
        # Each row is a patch index and a box. An object's row ends with its class id.
        object_rows, area_rows = [], []
        for patch_index, patch in enumerate(patches):
            boxes, class_ids = _get_core_objects(patch)
            object_rows.append(np.c_[np.full(len(boxes), patch_index), boxes, class_ids])
            areas = _get_core_areas(patch)
            area_rows.append(np.c_[np.full(len(areas), patch_index), areas])
        self._objects = np.vstack(object_rows)
        self._areas = np.vstack(area_rows)
        class_ids = self._objects[:, -1].astype(int)
        self._cumulative_object_weights = np.cumsum(np.bincount(class_ids)[class_ids] ** -0.5)
        # The square root favours small regions, which were selected because they are informative.
        self._cumulative_area_weights = np.cumsum(np.sqrt(compute_box_area(self._areas[:, 1:])))

    @property
    def object_count(self) -> int:
        """The number of objects that a crop can be sampled around."""
        return len(self._objects)

    def sample_crops(self, count: int, size: int, rng: np.random.Generator) -> list[Crop]:
        """Return `count` random crops of `size` pixels."""
        crops = []
        for _ in range(count):
            if self.object_count and rng.random() < _OBJECT_CROP_PROBABILITY:
                row = self._objects[_sample_index(self._cumulative_object_weights, rng)]
            else:
                row = self._areas[_sample_index(self._cumulative_area_weights, rng)]
            patch, box = self._patches[int(row[0])], row[1:5]
            assert patch.image
            # The crop contains the box if the box is smaller, and otherwise lies inside it.
            corner_limits = np.array([box[:2], box[2:] - size])
            corner = rng.uniform(corner_limits.min(0), corner_limits.max(0))
            max_corner = np.maximum(0, np.subtract(patch.image.valid.shape[::-1], size))
            # Tiles have padding and nodata at inference, so some crops extend past the patch too.
            if rng.random() < _PADDED_CROP_PROBABILITY:
                max_corner += size // 4
            left, top = corner.clip(0, max_corner).astype(int)
            crops.append(Crop(patch, left, top, int(rng.integers(DIHEDRAL_COUNT))))
        return crops


def _get_core_objects(patch: Patch) -> LabelledBoxes:
    """Return the objects whose centre is a valid pixel in the patch's core."""
    assert patch.image
    valid = patch.image.valid
    centres = compute_box_centres(patch.labels.objects.boxes)
    is_in_core = ((centres >= patch.core[:2]) & (centres <= patch.core[2:])).all(1)
    x, y = centres.astype(int).clip(0, np.array(valid.shape[::-1]) - 1).T
    return patch.labels.objects.select_rows(is_in_core & valid[y, x])


def _get_core_areas(patch: Patch) -> np.ndarray:
    """Return the reviewed boxes [n, 4] clipped to the patch's core, or the core if it has none."""
    areas = np.vstack([patch.labels.reviewed_areas.boxes, patch.labels.negative_boxes.boxes])
    areas = intersect_boxes(areas if len(areas) else patch.core[None], patch.core)
    return np.asarray(areas[compute_box_area(areas) > 0])


def _sample_index(cumulative_weights: np.ndarray, rng: np.random.Generator) -> int:
    return int(np.searchsorted(cumulative_weights, rng.random() * cumulative_weights[-1]))


def iterate_centre_crops(
    patches: list[Patch], size: int, rng: np.random.Generator
) -> Iterator[Crop]:
    """Yield the unaugmented crop at the centre of each patch's core, in endless shuffled epochs."""
    while True:
        for patch_index in rng.permutation(len(patches)):
            patch = patches[patch_index]
            left, top = (compute_box_centres(patch.core) - size / 2).clip(0).astype(int)
            yield Crop(patch, left, top)


def collate_crops(crops: Sequence[Crop], size: int, review_group_count: int) -> DetectionBatch:
    """Return the pixels and labels of `crops`, each padded to `size` pixels, as one batch."""
    samples = [_extract_crop(crop, size, review_group_count) for crop in crops]
    pixels, valid, unreviewed, labels = zip(*samples, strict=True)
    return DetectionBatch(np.stack(pixels), np.stack(valid), np.stack(unreviewed), list(labels))


def _extract_crop(
    crop: Crop, size: int, review_group_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, CropLabels]:
    """Return one crop's row of each field of a `DetectionBatch`."""
    patch, left, top, dihedral_index = crop
    assert patch.image
    pixels = patch.image.pixels[:, top : top + size, left : left + size]
    valid = patch.image.valid[top : top + size, left : left + size]
    height, width = valid.shape
    visible_bounds = np.array([0, 0, width, height])
    padding = [(0, size - height), (0, size - width)]
    pixels = np.pad(pixels, [(0, 0), *padding])
    valid = np.pad(valid, padding)
    objects, reviewed_areas, negative_boxes = (
        LabelledBoxes(boxes - (left, top, left, top), tags) for boxes, tags in patch.labels
    )

    unreviewed = np.repeat(valid[None], review_group_count, axis=0)
    area_boxes = reviewed_areas.boxes.round().clip(0).astype(int)
    for (x0, y0, x1, y1), group_mask in zip(area_boxes, reviewed_areas.tags, strict=True):
        unreviewed[group_mask, y0:y1, x0:x1] = False

    def transform_rows(source: LabelledBoxes, mask: np.ndarray) -> LabelledBoxes:
        boxes = intersect_boxes(source.boxes[mask], visible_bounds)
        boxes = apply_dihedral_to_boxes(boxes, size, dihedral_index)
        return LabelledBoxes(boxes, source.tags[mask])

    visible_fractions = compute_overlap_fraction(objects.boxes, visible_bounds)
    is_supervised = visible_fractions >= _MIN_OBJECT_VISIBLE_FRACTION
    # An object that is too large for any crop is supervised by the part that fills one.
    filled_fractions = compute_overlap_fraction(visible_bounds, objects.boxes)
    is_supervised |= filled_fractions >= _MIN_OBJECT_VISIBLE_FRACTION
    is_truncated = (visible_fractions > 0) & ~is_supervised
    negative_fractions = compute_overlap_fraction(negative_boxes.boxes, visible_bounds)
    is_visible_negative = negative_fractions > _MIN_NEGATIVE_VISIBLE_FRACTION
    labels = CropLabels(
        objects=transform_rows(objects, is_supervised),
        truncated_boxes=transform_rows(objects, is_truncated).boxes,
        negative_boxes=transform_rows(negative_boxes, is_visible_negative),
    )
    return (
        apply_dihedral(pixels, dihedral_index),
        apply_dihedral(valid, dihedral_index),
        apply_dihedral(unreviewed, dihedral_index),
        labels,
    )
