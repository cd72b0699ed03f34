"""Times reading a scene's tiles, against rasterio alone on the same windows."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import rasterio
from rasterio.windows import Window

from benchmarks.airbus import TILE_SIZE, list_scenes
from skysift_core.imagery.inspection import inspect_scene
from skysift_core.imagery.reader import open_scene

REPEAT_COUNT = 7
DEFAULT_PROFILE = {"driver": "GTiff", "dtype": "uint8"}
PROFILES: dict[str, dict[str, Any]] = {
    "8-bit COG, deflate": {"driver": "COG", "compress": "deflate"},
    "8-bit COG, JPEG": {"driver": "COG", "compress": "jpeg"},
    "8-bit, uncompressed tiles": {"tiled": True},
    "8-bit, uncompressed, with nodata": {"tiled": True, "nodata": 0},
    "16-bit LZW strips, with nodata": {"dtype": "uint16", "compress": "lzw", "nodata": 0},
    "float32, uncompressed": {"dtype": "float32", "tiled": True},
    "JPEG file": {"driver": "JPEG"},
}


def write_scene(path: Path, pixels: np.ndarray, profile: dict[str, Any]) -> None:
    band_count, height, width = pixels.shape
    with rasterio.open(path, "w", width=width, height=height, count=band_count, **profile) as file:
        file.write(pixels.astype(profile["dtype"]))


def time_reads(path: Path) -> tuple[float, float]:
    """Return the median milliseconds per tile of rasterio and of Skysift."""
    scene = inspect_scene(str(path))
    grid = scene.get_grid(TILE_SIZE)
    windows = [grid.get_window(tile_index) for tile_index in range(len(grid))]
    durations = []
    for _ in range(REPEAT_COUNT):
        start_time = time.perf_counter()
        with rasterio.open(path) as dataset:
            for window in windows:
                dataset.read(window=Window(*window))
        rasterio_seconds = time.perf_counter() - start_time

        start_time = time.perf_counter()
        with open_scene(scene) as reader:
            for window in windows:
                reader.read_tile(window, TILE_SIZE, TILE_SIZE)
        durations.append((rasterio_seconds, time.perf_counter() - start_time))
    return tuple(np.median(durations, axis=0) * 1000 / len(windows))


def main() -> None:
    with rasterio.open(list_scenes()[0]) as dataset:
        pixels = dataset.read()
    with TemporaryDirectory() as directory:
        for index, (name, profile) in enumerate(PROFILES.items()):
            path = Path(directory, f"{index}.tif").resolve()
            write_scene(path, pixels, DEFAULT_PROFILE | profile)
            rasterio_ms, skysift_ms = time_reads(path)
            print(
                f"{name}: rasterio {rasterio_ms:.2f} ms, Skysift {skysift_ms:.2f} ms, "
                f"{skysift_ms / rasterio_ms:.2f}x"
            )


if __name__ == "__main__":
    main()
