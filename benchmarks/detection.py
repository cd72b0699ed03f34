"""Times detection through gRPC, with all scores and 10 passes, against one torchvision pass."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import skysift
from benchmarks import nwpu
from benchmarks.datasets import CACHE_DIRECTORY
from benchmarks.measurement import time_interleaved
from benchmarks.peers import build_torchvision_detector
from benchmarks.services import serve_models
from benchmarks.towns import TILE_SIZE, add_training_towns, generate_crowded_tiles
from selection_service.scoring.model_metadata import ModelMetadata
from skysift_core.enums import Split, Task
from skysift_core.imagery.grid import Window
from skysift_core.imagery.inspection import inspect_scene
from skysift_core.imagery.reader import open_scene
from skysift_core.models.model_repository import ModelRepository
from skysift_core.models.tensor_contract import TensorName
from skysift_core.networks.device import Device
from skysift_core.networks.runners.loading import load_runner
from skysift_core.runtime.progress import ignore_progress
from trainer.detection.evaluation import evaluate_detector

BASELINE_NAME = "torchvision fasterrcnn_resnet50_fpn"
REFERENCE_PROPOSAL_COUNT = 1000


def read_nwpu_tiles(count: int) -> list[np.ndarray]:
    """Return the top left tile of up to `count` held-out images."""
    scenes = [inspect_scene(str(path)) for path in nwpu.split_scenes(0).held_out[::3]]
    tiles = []
    for scene in [scene for scene in scenes if scene.height >= TILE_SIZE][:count]:
        with open_scene(scene) as reader:
            tiles.append(reader.read_window(Window(0, 0, TILE_SIZE, TILE_SIZE)).pixels)
    return tiles


def train_detectors(dataset: str, presets: list[str], step_count: int, workspace: Path) -> None:
    """Train one model per preset in `workspace`, named after its preset."""
    with skysift.Client(workspace) as client:
        if dataset == "towns":
            add_training_towns(client, workspace)
        else:
            scenes = nwpu.split_scenes(0, initial_count=20)
            client.add(scenes.initial, nwpu.ANNOTATIONS, split=Split.VALIDATION)
            client.add(scenes.pool, nwpu.ANNOTATIONS)
        for preset in presets:
            result = client.train(Task.DETECT, name=preset, backbone=preset, max_steps=step_count)
            print(f"{preset}: {step_count} steps, validation AP50 {result['validation_ap50']}")


@torch.inference_mode()
def compare_speed(repository_directory: Path, tiles: list[np.ndarray]) -> None:
    device = Device.detect()
    baseline = build_torchvision_detector().to(device.torch_device)
    valid = np.ones((1, TILE_SIZE, TILE_SIZE), bool)

    def run_baseline(tile: np.ndarray) -> torch.Tensor:
        return baseline([device.upload(tile) / 255])[0]["boxes"].cpu()

    def run_served_model(model: ModelMetadata, tile: np.ndarray) -> np.ndarray:
        return client.infer(model, tile[None], valid, list(model.outputs))[TensorName.BOXES][0]

    with serve_models(repository_directory) as client:
        models = client.list_served_models()
        detectors = {model.name: partial(run_served_model, model) for model in models}
        seconds, boxes = time_interleaved({BASELINE_NAME: run_baseline, **detectors}, tiles)
    print(f"{len(tiles)} tiles of {TILE_SIZE} px, on {device.torch_device} in {device.precision}")
    print(f"{BASELINE_NAME}: {seconds[BASELINE_NAME]:.3f} s per tile")
    for model in models:
        detection_count = np.mean([len(tile_boxes) for tile_boxes in boxes[model.name]])
        print(
            f"{model}: {seconds[model.name]:.3f} s and {detection_count:.0f} detections per tile, "
            f"{seconds[BASELINE_NAME] / seconds[model.name]:.1f}x"
        )


def compare_accuracy(repository_directory: Path, scene_count: int) -> None:
    """Print each model's AP50 as served, and in float32 with 1,000 proposals on every tile."""
    paths = nwpu.split_scenes(0).held_out
    paths = paths[:: len(paths) // scene_count][:scene_count]
    with TemporaryDirectory() as workspace, skysift.Client(workspace) as client:
        client.add(paths, nwpu.ANNOTATIONS, split=Split.TEST)
        scenes = client.snapshot().scenes
    evaluate = partial(
        evaluate_detector, scenes=scenes, stage="", progress=ignore_progress, threshold=0.5
    )
    repository = ModelRepository(repository_directory)
    device = Device.detect()
    float32_device = replace(device, precision=torch.float32)
    for name in repository.list_names():
        manifest = repository.load_manifest(name, 1)
        weights = repository.load_weights(name, 1)
        assert manifest.detector
        reference_config = replace(
            manifest.detector,
            candidates_per_level=REFERENCE_PROPOSAL_COUNT,
            proposals=REFERENCE_PROPOSAL_COUNT,
            min_objectness=0,
        )
        reference_manifest = replace(manifest, detector=reference_config)
        served = evaluate(load_runner(manifest, weights, device))
        reference = evaluate(load_runner(reference_manifest, weights, float32_device))
        print(
            f"{name}: AP50 {served['ap50']:.4f} as served, {reference['ap50']:.4f} in float32 with "
            f"{REFERENCE_PROPOSAL_COUNT:,} proposals, on {len(scenes)} images with "
            f"{served['objects']} objects"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=["nwpu", "towns"])
    parser.add_argument("--tiles", type=int, default=16, help="the number of timed tiles")
    parser.add_argument("--presets", nargs="+", default=["resnet50"], help="the backbones")
    parser.add_argument("--steps", type=int, default=250, help="the training steps per model")
    parser.add_argument(
        "--scenes", type=int, default=0, help="also compare AP50 on this number of NWPU images"
    )
    options = parser.parse_args()
    workspace = CACHE_DIRECTORY / f"{options.dataset}-{options.steps}"
    repository_directory = workspace / "models"
    if not repository_directory.exists():
        train_detectors(options.dataset, options.presets, options.steps, workspace)
    load_tiles = generate_crowded_tiles if options.dataset == "towns" else read_nwpu_tiles
    compare_speed(repository_directory, load_tiles(options.tiles))
    if options.scenes:
        compare_accuracy(repository_directory, options.scenes)


if __name__ == "__main__":
    main()
