"""Measures the peak memory of `skysift predict` with both maps, for increasing scene sizes."""

import argparse
from itertools import cycle, product
from pathlib import Path
from tempfile import TemporaryDirectory

import rasterio
from rasterio.windows import Window

from benchmarks.airbus import ANNOTATIONS, SCENE_SIZE, split_scenes
from benchmarks.measurement import run_command


def write_mosaic(path: Path, scene_paths: list[Path], size: int) -> None:
    """Write a GeoTIFF of `size` x `size` pixels that repeats the scenes in row-major order."""
    profile = {"driver": "GTiff", "count": 3, "dtype": "uint8", "tiled": True, "bigtiff": "yes"}
    corners = product(range(0, size, SCENE_SIZE), repeat=2)
    with rasterio.open(path, "w", width=size, height=size, **profile) as mosaic:
        for (top, left), scene_path in zip(corners, cycle(scene_paths)):
            with rasterio.open(scene_path) as scene:
                mosaic.write(scene.read(), window=Window(left, top, SCENE_SIZE, SCENE_SIZE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sides", type=int, nargs="+", default=[2, 8], help="the side lengths, in Airbus scenes"
    )
    options = parser.parse_args()
    scenes = split_scenes(0)
    with TemporaryDirectory() as directory:
        workspace_flags = "-w", Path(directory, "workspace")
        mosaic_path = Path(directory, "mosaic.tif")
        run_command(
            "add", *scenes.initial, "--labels", ANNOTATIONS, "--scale", 0.25, *workspace_flags
        )
        run_command("train", "--max-steps", 40, *workspace_flags)
        for scenes_per_side in options.sides:
            size = SCENE_SIZE * scenes_per_side
            write_mosaic(mosaic_path, scenes.pool, size)
            flags = "--out", Path(directory, f"{size}.gpkg"), "--probability", "--uncertainty"
            run = run_command("predict", mosaic_path, *flags, *workspace_flags)
            print(f"{size:,} px per side, {run.result['objects']:,} objects: {run}", flush=True)


if __name__ == "__main__":
    main()
