"""Measures `real-entropy` on crowded tiles: its time relative to inference, and its peak memory."""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import rasterio

import skysift
from benchmarks.measurement import read_peak_gigabytes
from benchmarks.services import run_service, serve_models
from benchmarks.towns import TILE_SIZE, add_training_towns, generate_crowded_tiles
from examples import own_detector
from selection_service.strategies.region.acquisition import (
    RegionGrowthConfig,
    build_detection_scorer,
)
from selection_service.strategies.region.detections import reduce_detections
from selection_service.strategies.region.ranking import rank_queries
from selection_service.strategies.registry import STRATEGY_REGISTRY, DetectionStrategy
from skysift_core.enums import Task
from skysift_core.imagery.grid import Window
from skysift_core.models.tensor_contract import TensorName

STRATEGY_NAME = "real-entropy"
DETECTIONS_PER_TILE = 500
FEATURE_COUNT = 1024
SCENE_SIZE = 10 * TILE_SIZE


def train_slim_detector(workspace: Path) -> Path:
    """Train a detector on synthetic towns, and return its model repository."""
    with skysift.Client(workspace) as client:
        add_training_towns(client, workspace)
        # This backbone has the fastest inference, so the relative cost of regions is highest.
        client.train(Task.DETECT, backbone="slim", max_steps=150)
    return workspace / "models"


def rank_regions(outputs: dict[str, np.ndarray]) -> int:
    """Build and rank the regions for one tile's `outputs`, and return its detection count."""
    strategy = STRATEGY_REGISTRY[STRATEGY_NAME]
    assert isinstance(strategy, DetectionStrategy)
    detections = reduce_detections(
        {name: values[0] for name, values in outputs.items()},
        tile=Window(0, 0, TILE_SIZE, TILE_SIZE),
        image_size=(TILE_SIZE, TILE_SIZE),
        threshold=0.5,
        growth=RegionGrowthConfig(),
    )
    scorer = build_detection_scorer(strategy.acquisition, [detections.rows])
    rank_queries(detections, strategy, scorer, seed=0, image_ids=np.zeros(1))
    return len(detections.rows)


def time_region_ranking(repository_directory: Path, tile_count: int) -> None:
    tiles = generate_crowded_tiles(tile_count)
    with serve_models(repository_directory) as client:
        for model in client.list_served_models():
            samples = []
            for tile in [tiles[0], *tiles]:  # The first is the warm-up.
                start_time = time.perf_counter()
                outputs = client.infer(model, tile[None], tile[:1] > 0, list(model.outputs))
                inference_seconds = time.perf_counter() - start_time

                start_time = time.perf_counter()
                detection_count = rank_regions(outputs)
                region_seconds = time.perf_counter() - start_time
                samples.append((detection_count, inference_seconds, region_seconds))
            detection_count, inference_seconds, region_seconds = np.mean(samples[1:], axis=0)
            print(
                f"{model}, {detection_count:.0f} distinct detections per tile: "
                f"inference {inference_seconds:.3f} s, {STRATEGY_NAME} regions "
                f"{1000 * region_seconds:.1f} ms, {region_seconds / inference_seconds:.1%}"
            )


def generate_crowded_outputs() -> dict[str, Any]:
    """Return one tile's detector outputs: a grid of small boxes with dissimilar features."""
    rng = np.random.default_rng(0)
    corners = 64 + 22 * np.argwhere(np.ones((23, 23)))[:DETECTIONS_PER_TILE]
    scores = rng.random(DETECTIONS_PER_TILE)
    features = rng.normal(size=(DETECTIONS_PER_TILE, FEATURE_COUNT)).astype(np.float32)
    return {
        TensorName.COUNT: DETECTIONS_PER_TILE,
        TensorName.BOXES: np.hstack([corners, corners + 12]),
        TensorName.SCORES: scores,
        TensorName.CLASS_PROBABILITIES: np.column_stack([1 - scores, scores]),
        TensorName.FEATURES: features,
        TensorName.EMBEDDING: np.zeros(3),
    }


def write_constant_scenes(directory: Path, scene_count: int) -> None:
    profile = {
        "driver": "GTiff",
        "count": 3,
        "dtype": "uint8",
        "tiled": True,
        "compress": "deflate",
    }
    for index in range(scene_count):
        path = directory / f"{index}.tif"
        with rasterio.open(path, "w", width=SCENE_SIZE, height=SCENE_SIZE, **profile) as dataset:
            dataset.write(np.full((3, SCENE_SIZE, SCENE_SIZE), 1 + index, np.uint8))


def measure_peak_memory(workspace: Path, scene_count: int) -> None:
    """Select with a stub model that returns the same detections for every tile."""
    write_constant_scenes(workspace, scene_count)
    outputs = generate_crowded_outputs()
    server, port = own_detector.start_server("127.0.0.1:0", own_detector.DetectorServicer())
    flags = "-w", workspace, "--inference", f"127.0.0.1:{port}", "--imagery-root", workspace
    with (
        patch.object(own_detector, "detect_objects", lambda image: outputs),
        run_service("selection", *flags) as selection,
        skysift.Client(server=selection.address) as client,
    ):
        tile_count = client.add(workspace)["tiles"]
        start_time = time.perf_counter()
        batch = client.select(1000, strategy=STRATEGY_NAME, model="stub")
        seconds = time.perf_counter() - start_time
        peak_gigabytes = read_peak_gigabytes(selection.process_id)
    server.stop(grace=0)
    feature_gigabytes = tile_count * outputs[TensorName.FEATURES].nbytes / 1e9
    print(
        f"{tile_count:,} tiles, {feature_gigabytes:.1f} GB of RoI features, "
        f"by {batch['strategy']}: {seconds:.0f} s, peak memory {peak_gigabytes:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiles", type=int, default=16, help="the number of timed tiles")
    parser.add_argument(
        "--models", type=Path, help="a repository of detectors; default: train on synthetic towns"
    )
    parser.add_argument(
        "--scenes",
        type=int,
        nargs="*",
        default=[10, 80],
        help="the pool sizes at which to measure memory, in scenes of 100 tiles",
    )
    options = parser.parse_args()
    with TemporaryDirectory() as workspace:
        time_region_ranking(options.models or train_slim_detector(Path(workspace)), options.tiles)
    for scene_count in options.scenes:
        with TemporaryDirectory() as workspace:
            measure_peak_memory(Path(workspace), scene_count)


if __name__ == "__main__":
    main()
