"""Writes the synthetic towns of a detection study, and their labels.

The scenes are written to DIRECTORY/towns, and the labels to DIRECTORY/truth.json.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio

import skysift
from skysift.demo.towns import (
    CAR_PARK_BLOCK,
    DEFAULT_BLOCKS,
    LONG_TAILED_BLOCKS,
    BlockType,
    write_town,
)
from skysift.simulation.oracle import Labeller

TILE_SIZE = 512


def write_towns(
    directory: Path, seeds: range, size: int, block_types: Sequence[BlockType] = DEFAULT_BLOCKS
) -> Path:
    """Write one scene per seed to `directory`/towns, and return the path of their label file."""
    boxes_by_scene = {}
    for seed in seeds:
        path = directory / "towns" / f"{seed}.tif"
        boxes_by_scene[path.name] = write_town(path, seed, size, block_types)
    return Labeller(boxes_by_scene).label_scenes(directory / "truth.json")


def add_training_towns(client: skysift.Client, directory: Path) -> None:
    """Write four labelled towns under `directory`, and add them to the client's workspace."""
    client.add(directory / "towns", write_towns(directory, range(4), TILE_SIZE))


def generate_crowded_tiles(count: int) -> list[np.ndarray]:
    """Return tiles [3,TILE_SIZE,TILE_SIZE] of car parks, each with over 500 cars."""
    tiles = []
    with TemporaryDirectory() as directory:
        path = Path(directory, "crowded.tif")
        for seed in range(100, 100 + count):
            write_town(path, seed, TILE_SIZE, [CAR_PARK_BLOCK])
            with rasterio.open(path) as dataset:
                tiles.append(dataset.read())
    return tiles


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument(
        "--long-tailed", action="store_true", help="write 600 other scenes, with 16 classes"
    )
    options = parser.parse_args()
    if options.long_tailed:
        write_towns(options.directory, range(5000, 5600), 256, LONG_TAILED_BLOCKS)
    else:
        write_towns(options.directory, range(200), 256)


if __name__ == "__main__":
    main()
