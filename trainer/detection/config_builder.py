"""Derivation of a detector's configuration and crop size from the sizes of the labelled objects."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import shapely

from skysift_core.enums import Split
from skysift_core.limits import INPUT_STRIDE
from skysift_core.models.detector_config import MAX_DETECTIONS, DetectorConfig
from skysift_core.snapshot import Snapshot
from trainer.options import SLIM_PRESET

RESNET_STAGE_COUNT = 4
# If the small objects reach this size, the finest pyramid level, by far the costliest, is omitted.
_COARSE_PYRAMID_MIN_SIZE = 24
_SLIM_COARSE_PYRAMID_MIN_SIZE = 14
_SLIM_HALF_RESOLUTION_MIN_SIZE = 20
_MIN_ANCHOR_SIZE = 6
_MIN_ANCHOR_SIZE_COUNT = 6
_CPU_MIN_CROP_SIZE = 128
_CUDA_MIN_CROP_SIZE = 256
_MAX_CROP_SIZE = 512


class ObjectSizes(NamedTuple):
    """Statistics of the objects' bounding boxes, in tile pixels."""

    small_size: float
    """The square root of the area of a small object."""
    large_length: float
    """The longer edge of a large object."""
    elongation: float
    """The 90th percentile of the ratio of the longer edge to the shorter."""


def measure_object_sizes(snapshot: Snapshot) -> ObjectSizes:
    """Return the size statistics of the objects in the pool scenes.

    The range spans the 5th to the 98th percentile, and extends to each class's median so that it
    covers rare classes too.
    """
    scenes = snapshot.get_split(Split.POOL)
    objects = [scene_object for labelled_scene in scenes for scene_object in labelled_scene.objects]
    scale_factors = np.repeat(
        [snapshot.scale * labelled_scene.scene.scale for labelled_scene in scenes],
        [len(labelled_scene.objects) for labelled_scene in scenes],
    )
    boxes = shapely.bounds([shape for _, shape in objects]) * scale_factors[:, None]
    edges = (boxes[:, 2:] - boxes[:, :2]).clip(min=1)
    sizes, lengths = np.sqrt(edges.prod(1)), edges.max(1)
    class_names = np.array([class_name for class_name, _ in objects])
    class_masks = [class_names == class_name for class_name in set(class_names)]
    median_sizes = [np.median(sizes[mask]) for mask in class_masks]
    median_lengths = [np.median(lengths[mask]) for mask in class_masks]
    return ObjectSizes(
        small_size=float(min(np.percentile(sizes, 5), *median_sizes)),
        large_length=float(max(np.percentile(lengths, 98), *median_lengths)),
        elongation=float(np.percentile(lengths / edges.min(1), 90)),
    )


def get_stage_count(preset: str) -> int:
    """Return the number of backbone stages of `preset`.

    The slim preset omits the last. A step then costs 25% less, and short runs are as accurate.
    """
    return RESNET_STAGE_COUNT - 1 if preset == SLIM_PRESET else RESNET_STAGE_COUNT


def build_detector_config(preset: str, sizes: ObjectSizes, tile_size: int) -> DetectorConfig:
    """Return the configuration of `preset` whose resolution, pyramid and anchors suit `sizes`."""
    is_slim = preset == SLIM_PRESET
    scale_factor = 0.5 if is_slim and sizes.small_size >= _SLIM_HALF_RESOLUTION_MIN_SIZE else 1.0
    coarse_min_size = _SLIM_COARSE_PYRAMID_MIN_SIZE if is_slim else _COARSE_PYRAMID_MIN_SIZE
    first_stage = 1 if sizes.small_size >= coarse_min_size else 0
    level_count = get_stage_count(preset) - first_stage
    min_anchor = float(
        np.clip(sizes.small_size * scale_factor, _MIN_ANCHOR_SIZE, 32 << first_stage)
    )
    max_anchor = max(sizes.large_length * scale_factor, min_anchor * 8)
    sizes_per_level = math.ceil(_MIN_ANCHOR_SIZE_COUNT / level_count)
    anchor_sizes = np.geomspace(min_anchor, max_anchor, level_count * sizes_per_level).round()
    aspect_ratio = round(float(np.clip(sizes.elongation, 2, 4)), 1)
    config = DetectorConfig(
        preset=preset,
        anchor_sizes=anchor_sizes.reshape(level_count, sizes_per_level).tolist(),
        aspect_ratios=[round(1 / aspect_ratio, 3), 1.0, aspect_ratio],
        margin=min(16 * math.ceil(sizes.large_length / 32 + 0.25), tile_size // 4),
        zoom=scale_factor,
        first_stage=first_stage,
        imported=False,
        candidates_per_level=4 * MAX_DETECTIONS,
        proposals=MAX_DETECTIONS,
        # Each proposal costs far more in a wide head than in the slim one.
        min_objectness=0.2 if is_slim else 0.5,
    )
    if is_slim:
        return replace(config, channels=96, head_widths=[512, 512], roi_samples=1)
    return config


def has_sufficient_anchors(existing: DetectorConfig, required: DetectorConfig) -> bool:
    """Return whether the anchor sizes of `existing` approximately span those of `required`."""
    existing_min, existing_max = _get_anchor_range(existing)
    required_min, required_max = _get_anchor_range(required)
    return existing_min <= 1.6 * required_min and required_max <= 2 * existing_max


def _get_anchor_range(config: DetectorConfig) -> tuple[float, float]:
    """Return the smallest and the largest anchor size, in tile pixels."""
    return config.anchor_sizes[0][0] / config.zoom, config.anchor_sizes[-1][-1] / config.zoom


def compute_crop_size(sizes: ObjectSizes, config: DetectorConfig, *, is_cuda: bool) -> int:
    """Return the size of a training crop, in input pixels, that contains the large objects.

    A CPU gets the smallest such size, because many small steps train better than a few large ones.
    """
    required_size = (3 if is_cuda else 1.25) * sizes.large_length * config.zoom
    crop_size = INPUT_STRIDE * math.ceil(required_size / INPUT_STRIDE)
    min_size = _CUDA_MIN_CROP_SIZE if is_cuda else _CPU_MIN_CROP_SIZE
    return int(np.clip(crop_size, min_size, _MAX_CROP_SIZE))
