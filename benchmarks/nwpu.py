"""The NWPU VHR-10 images."""

import numpy as np

from benchmarks.datasets import DATA_ROOT, SceneSplit

DIRECTORY = DATA_ROOT / "nwpu_vhr10"
ANNOTATIONS = DIRECTORY / "annotations.json"
HELD_OUT_STRIDE = 5


def split_scenes(seed: int, initial_count: int = 0) -> SceneSplit:
    """Hold out every fifth image by name, and sample the initial scenes from the rest by `seed`."""
    paths = sorted((DIRECTORY / "images").glob("*.jpg"))
    remaining = [path for index, path in enumerate(paths) if index % HELD_OUT_STRIDE]
    permutation = np.random.default_rng(seed).permutation(len(remaining))
    shuffled = [remaining[index] for index in permutation]
    return SceneSplit(paths[::HELD_OUT_STRIDE], shuffled[:initial_count], shuffled[initial_count:])
