"""The Airbus aircraft scenes, and the U-Net that the benchmarks train on them."""

from pathlib import Path

import numpy as np

import skysift
from benchmarks.datasets import CACHE_DIRECTORY, DATA_ROOT, SceneSplit
from skysift_core.imagery.inspection import inspect_scene
from skysift_core.imagery.reader import open_scene

DIRECTORY = DATA_ROOT / "airbus_aircraft"
ANNOTATIONS = DIRECTORY / "annotations.json"
SCENE_SIZE = 2560
TILE_SIZE = 512


def list_scenes() -> list[Path]:
    """Return the paths of all scenes, sorted by name."""
    return sorted((DIRECTORY / "images").glob("*.jpg"))


def split_scenes(seed: int, initial_count: int = 2, held_out_count: int = 16) -> SceneSplit:
    """Hold out the first scenes by name, and sample the initial scenes from the rest by `seed`."""
    paths = list_scenes()
    permutation = np.random.default_rng(seed).permutation(len(paths) - held_out_count)
    shuffled = [paths[held_out_count + index] for index in permutation]
    return SceneSplit(paths[:held_out_count], shuffled[:initial_count], shuffled[initial_count:])


def prepare_unet(tile_size: int = TILE_SIZE, scale: float = 1) -> Path:
    """Return a model repository with a U-Net, which is trained on two scenes on first use."""
    workspace = CACHE_DIRECTORY / f"airbus-{tile_size}-{scale:g}"
    if not (workspace / "models" / "segment" / "served").exists():
        with skysift.Client(workspace) as client:
            client.add(split_scenes(0).initial, ANNOTATIONS, tile_size=tile_size, scale=scale)
            client.train(max_steps=80)
    return workspace / "models"


def sample_held_out_tiles(count: int) -> np.ndarray:
    """Return tiles [count,3,TILE_SIZE,TILE_SIZE] from the held-out scenes."""
    rng = np.random.default_rng(0)
    paths = split_scenes(0).held_out
    tiles = []
    for index in range(count):
        scene = inspect_scene(str(paths[index % len(paths)]))
        grid = scene.get_grid(TILE_SIZE)
        with open_scene(scene) as reader:
            tiles.append(reader.read_window(grid.get_window(int(rng.integers(len(grid))))).pixels)
    return np.stack(tiles)
