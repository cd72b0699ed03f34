"""Checks CUDA results against the CPU, and times inference and training steps of both models.

It runs on Python 3.12 or later, with only torch, torchvision, numpy, safetensors, numba and scipy:

    python -m benchmarks.gpu [--models DIR]

Each time includes the upload of 8-bit pixels from host memory. The float32 baselines keep torch's
default of TF32 convolutions. Without --models the weights are random, which says less about
rounding than trained weights do.
"""

import argparse
import copy
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import gpu_checks
from benchmarks.gpu_checks import CPU, DETECTOR_OUTPUTS, UNET_OUTPUTS
from benchmarks.peers import build_torchvision_detector, load_eager_unet, score_with_eager_loop
from skysift_core.enums import Task
from skysift_core.models.detector_config import DetectorConfig
from skysift_core.models.manifest import ENCODER_MANIFEST, Manifest
from skysift_core.models.tensor_contract import TensorName
from skysift_core.networks.device import Device
from skysift_core.networks.faster_rcnn import FasterRCNN
from skysift_core.networks.runners.loading import create_runner
from skysift_core.networks.unet import UNet
from trainer.detection.batch import CropLabels, DetectionBatch, LabelledBoxes
from trainer.detection.train_step import DetectionTrainStep
from trainer.segmentation.batch import SegmentationBatch
from trainer.segmentation.train_step import SegmentationTrainStep

BASELINE_BATCH_SIZE = 32
CROP_COUNT = 16
CROP_SIZE = 256


def generate_tiles(count: int, size: int) -> np.ndarray:
    """Return noise [count,3,size,size] whose brightness varies by block and by tile."""
    rng = np.random.default_rng(0)
    levels = rng.random((count, 3, size // 32, size // 32), np.float32)
    levels *= rng.uniform(0.2, 1, (count, 1, 1, 1))
    noise = rng.integers(256, size=(3, size, size), dtype=np.uint8)
    return (levels.repeat(32, 2).repeat(32, 3) * noise).astype(np.uint8)


def build_random_model(task: Task, tiles: np.ndarray) -> tuple[UNet | FasterRCNN, Manifest]:
    """Return an untrained network whose batch-norm statistics come from `tiles`."""
    torch.manual_seed(0)
    manifest = replace(ENCODER_MANIFEST, task=task, dropout=0.2, classes=["plane"])
    if task == Task.DETECT:
        anchors = [[32 << level] for level in range(5)]
        config = DetectorConfig("resnet50", anchors, [0.5, 1, 2], 0, imported=False, proposals=300)
        manifest = replace(manifest, backbone="resnet50", detector=config)
    network = FasterRCNN(manifest) if manifest.detector else UNet(manifest)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
        if hasattr(module, "bn3"):  # As after training, where rounding does not grow with depth.
            torch.nn.init.constant_(module.bn3.weight, 0.1)
    with torch.no_grad():
        forward = network.compute_pyramid if manifest.detector else network
        forward(CPU.normalise_images(manifest, tiles[:2], None)[0])
    return network.eval(), manifest


def measure_seconds(function: Callable[[], object], call_count: int = 1) -> float:
    """Return the median time of one call over runs of `call_count` calls, after a warm-up run."""
    run_count = 3 if torch.cuda.is_available() else 1
    durations = []
    for _ in range(1 + run_count):
        start_time = time.perf_counter()
        for _ in range(call_count):
            function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        durations.append((time.perf_counter() - start_time) / call_count)
    return float(np.median(durations[1:]))


def print_rates(work: str, count: int, seconds: float, baselines: dict[str, float]) -> None:
    """Print Skysift's items per second beside those of each baseline, given their seconds."""
    comparisons = "".join(
        f"; {name} {count / baseline_seconds:,.1f} ({baseline_seconds / seconds:.1f}x)"
        for name, baseline_seconds in baselines.items()
    )
    print(f"{work}, per second: Skysift {count / seconds:,.1f}{comparisons}", flush=True)


def split_batches(tiles: np.ndarray) -> list[np.ndarray]:
    return np.array_split(tiles, -(-len(tiles) // BASELINE_BATCH_SIZE))


def time_unet_inference(
    network: UNet, manifest: Manifest, device: Device, tiles: np.ndarray
) -> None:
    runner = create_runner(network, manifest, device)

    def time_runner(outputs: list[TensorName]) -> float:
        return measure_seconds(partial(runner.run, tiles, None, outputs))

    def time_eager(score: Callable[[UNet, torch.Tensor], object]) -> dict[str, float]:
        @torch.inference_mode()
        def score_tiles(model: UNet, precision: torch.dtype) -> None:
            for batch in split_batches(tiles):
                pixels = device.normalise_images(manifest, batch, None)[0].to(precision)
                with torch.autocast("cuda", precision, enabled=precision != torch.float32):
                    score(model, pixels)

        seconds = {}
        for precision in [torch.float32, torch.float16] if device.is_cuda else [torch.float32]:
            model = copy.deepcopy(network).to(device.torch_device, precision)
            model.to(memory_format=torch.channels_last)
            seconds[f"eager {precision}"] = measure_seconds(partial(score_tiles, model, precision))
        return seconds

    forward_seconds = time_eager(lambda model, pixels: model(pixels).sigmoid().mean((2, 3)).cpu())
    print_rates(
        "tiles pre-selected", len(tiles), time_runner([TensorName.RESPONSE]), forward_seconds
    )
    loop_seconds = time_eager(score_with_eager_loop)
    print_rates("tiles scored by MC dropout", len(tiles), time_runner(UNET_OUTPUTS), loop_seconds)
    print_rates(
        "tiles scored by instability", len(tiles), time_runner([TensorName.INSTABILITY]), {}
    )


def time_unet_training(
    network: UNet, manifest: Manifest, device: Device, crops: np.ndarray
) -> None:
    targets = (crops[:, :1] > 150).astype(np.uint8)
    valid = np.ones(crops[:, 0].shape, bool)
    batch = SegmentationBatch(crops, valid, targets, np.ones((len(crops), 1), bool))
    baseline = copy.deepcopy(network).to(device.torch_device).train()
    baseline_optimizer = torch.optim.AdamW(baseline.parameters(), 1e-5, fused=True)

    def run_baseline_step() -> None:
        baseline_optimizer.zero_grad()
        logits = baseline(device.upload(crops) / 255)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            logits, device.upload(targets).float()
        )
        loss.backward()
        baseline_optimizer.step()

    step = SegmentationTrainStep(copy.deepcopy(network), manifest, device)
    optimizer = torch.optim.AdamW(step.network.parameters(), 1e-5, fused=True)
    step_count = 20 if device.is_cuda else 1
    print_rates(
        f"U-Net training crops of {crops.shape[2]} px",
        len(crops),
        measure_seconds(partial(step.run, batch, optimizer, use_dice=True), step_count),
        {"eager torch.float32": measure_seconds(run_baseline_step, step_count)},
    )


def time_detector_inference(
    network: FasterRCNN, manifest: Manifest, device: Device, tiles: np.ndarray
) -> None:
    runner = create_runner(network, manifest, device)
    baseline = build_torchvision_detector().to(device.torch_device)

    @torch.no_grad()
    def run_baseline() -> None:
        for batch in split_batches(tiles):
            baseline(list(device.upload(batch) / 255))

    print_rates(
        "tiles scored by the detector",
        len(tiles),
        measure_seconds(partial(runner.run, tiles, None, DETECTOR_OUTPUTS)),
        {"torchvision": measure_seconds(run_baseline)},
    )


def time_detector_training(
    network: FasterRCNN, manifest: Manifest, device: Device, crops: np.ndarray
) -> None:
    boxes = np.array([(start, start, start + 40, start + 30) for start in range(0, 200, 20)], float)
    objects = LabelledBoxes(boxes, np.ones(len(boxes), int))
    no_boxes = np.empty((0, 4))
    labels = CropLabels(objects, no_boxes, LabelledBoxes(no_boxes, np.empty((0, 1), bool)))
    valid = np.ones(crops[:, 0].shape, bool)
    batch = DetectionBatch(crops, valid, ~valid[:, None], [labels] * len(crops))
    baseline = build_torchvision_detector().to(device.torch_device).train()
    baseline.transform.min_size = (CROP_SIZE,)
    baseline_optimizer = torch.optim.AdamW(baseline.parameters(), 1e-5, fused=True)
    target = {"boxes": device.upload(boxes).float(), "labels": device.upload(objects.tags)}

    def run_baseline_step() -> None:
        baseline_optimizer.zero_grad()
        losses = baseline(list(device.upload(crops) / 255), [target] * len(crops))
        sum(losses.values()).backward()
        baseline_optimizer.step()

    step = DetectionTrainStep(copy.deepcopy(network), manifest, torch.tensor([0]), device)
    optimizer = torch.optim.AdamW(step.network.parameters(), 1e-5, fused=True)
    options = {"labelled_count": len(crops), "input_size": CROP_SIZE, "use_color_jitter": True}
    step_count = 8 if device.is_cuda else 1
    print_rates(
        f"detector training crops of {CROP_SIZE} px",
        len(crops),
        measure_seconds(partial(step.run, batch, optimizer, **options), step_count),
        {"torchvision": measure_seconds(run_baseline_step, step_count)},
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, help="a repository with a U-Net as segment:1")
    parser.add_argument("--tiles", type=int, help="the tile count; default: 512, or 4 with no GPU")
    parser.add_argument("--tile-size", type=int, default=512, help=f"at least {CROP_SIZE}")
    options = parser.parse_args()
    device = Device.detect()
    tiles = generate_tiles(options.tiles or (512 if device.is_cuda else 4), options.tile_size)
    device_name = torch.cuda.get_device_name() if device.is_cuda else "the CPU"
    print(f"on {device_name}, with torch {torch.__version__}")
    if options.models:
        unet = load_eager_unet(options.models)
    else:
        unet = build_random_model(Task.SEGMENT, tiles)
    detector = build_random_model(Task.DETECT, tiles)

    checks = []
    for checked_device in dict.fromkeys([replace(device, precision=torch.float32), device]):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            checks.append(gpu_checks.check_unet(*unet, checked_device, tiles[:32]))
            checks.append(gpu_checks.check_detector(*detector, checked_device, tiles[:1]))
    for model in (unet, detector):
        checks.append(gpu_checks.check_batch_independence(*model, device, tiles[:11]))

    time_unet_inference(*unet, device, tiles)
    time_detector_inference(*detector, device, tiles[:64])
    for size in (CROP_SIZE, 64):
        time_unet_training(*unet, device, tiles[:CROP_COUNT, :, :size, :size].copy())
    time_detector_training(*detector, device, tiles[:CROP_COUNT, :, :CROP_SIZE, :CROP_SIZE].copy())
    print(
        "the results agree with the CPU's" if all(checks) else "the results DIFFER from the CPU's"
    )
    return 0 if all(checks) else 1


if __name__ == "__main__":
    raise SystemExit(main())
