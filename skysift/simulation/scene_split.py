"""Partitioning a study's scenes into the test set, the initial training set and the pool."""

import hashlib
import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from skysift.simulation.config import PER_CLASS_START, START_FRACTIONS, StudyConfig
from skysift_core.errors import InsufficientScenesError
from skysift_core.snapshot import LabelledScene


class SceneSplit(NamedTuple):
    """Disjoint sets of scenes. The `start` scenes are fully labelled before the first round."""

    test: list[LabelledScene]
    start: list[LabelledScene]
    pool: list[LabelledScene]


def split_scenes(scenes: list[LabelledScene], config: StudyConfig, seed: int) -> SceneSplit:
    """Partition `scenes`. The test set is the same for every `seed`, and the start differs.

    Raises:
        InvalidArgumentError: Fewer than 3 scenes have objects, or the start leaves no pool.
    """
    # Sorting by a hash of the name is a shuffle that depends on neither the seed nor input order.
    shuffled = sorted(scenes, key=lambda item: hashlib.sha256(item.scene.name.encode()).digest())
    with_objects = [scene for scene in shuffled if scene.objects]
    without_objects = [scene for scene in shuffled if not scene.objects]
    if len(with_objects) < 3:
        raise InsufficientScenesError(
            f"{len(with_objects)} fully labelled scene(s) have objects; a study needs at least 3, "
            "for the test set, the start and the pool"
        )
    test: list[LabelledScene] = []
    remaining: list[LabelledScene] = []
    for stratum, min_test_count in ((with_objects, 1), (without_objects, 0)):
        test_count = round(config.test_share * len(stratum))
        test_count = max(min_test_count, min(test_count, len(stratum) - 2))
        test += stratum[:test_count]
        remaining += stratum[test_count:]

    rng = np.random.default_rng(seed)
    if config.start == PER_CLASS_START:
        start_indices = _sample_scenes_per_class(remaining, config, rng)
    else:
        start_indices = _sample_scenes(remaining, config, rng)
    if len(start_indices) == len(remaining):
        raise InsufficientScenesError(
            f"`start` labels all {len(remaining)} scenes, which leaves no pool; reduce it"
        )
    return SceneSplit(
        test=test,
        start=[scene for index, scene in enumerate(remaining) if index in start_indices],
        pool=[scene for index, scene in enumerate(remaining) if index not in start_indices],
    )


def _sample_scenes_per_class(
    scenes: list[LabelledScene], config: StudyConfig, rng: np.random.Generator
) -> set[int]:
    """Sample objects of each class, and return the indices of the scenes that contain them."""
    # Each list has one entry per object, so a scene's index can occur more than once.
    scene_indices_by_class = defaultdict(list)
    for index, scene in enumerate(scenes):
        for scene_object in scene.objects:
            scene_indices_by_class[scene_object.class_name].append(index)
    sampled_indices: set[int] = set()
    for _, scene_indices in sorted(scene_indices_by_class.items()):
        object_count = math.ceil(config.class_share * len(scene_indices))
        object_count = min(config.class_cap, max(1, object_count))
        sampled_indices.update(rng.permutation(scene_indices)[:object_count].tolist())
    return sampled_indices


def _sample_scenes(
    scenes: list[LabelledScene], config: StudyConfig, rng: np.random.Generator
) -> set[int]:
    """Return the indices of a random sample of `scenes`, at least one of which has objects."""
    fraction = START_FRACTIONS.get(config.start)
    scene_count = math.ceil(fraction * len(scenes)) if fraction else int(config.start)
    indices = rng.permutation(len(scenes)).tolist()
    first_with_objects = next(index for index in indices if scenes[index].objects)
    indices.remove(first_with_objects)
    return {first_with_objects, *indices[: scene_count - 1]}
