"""Compares the runners' outputs on a device with their outputs in float32 on the CPU."""

import numpy as np
import torch
from torchvision.ops import box_iou

from skysift_core.models.manifest import Manifest
from skysift_core.models.tensor_contract import TensorName
from skysift_core.networks.device import Device
from skysift_core.networks.faster_rcnn import FasterRCNN
from skysift_core.networks.runners.loading import create_runner
from skysift_core.networks.unet import UNet

CPU = Device(torch.device("cpu"), torch.float32)
UNET_OUTPUTS = [TensorName.RESPONSE, TensorName.EMBEDDING, TensorName.UNCERTAINTY]
_DETECTION_VALUES = [
    TensorName.SCORES,
    TensorName.FEATURES,
    TensorName.ENTROPY,
    TensorName.DISAGREEMENT,
]
DETECTOR_OUTPUTS = [TensorName.COUNT, TensorName.BOXES, TensorName.EMBEDDING, *_DETECTION_VALUES]


def _get_tolerance(device: Device) -> float:
    return 1e-3 if device.precision == torch.float32 else 0.1


def _format_errors(errors: dict[str, float]) -> str:
    return ", ".join(f"{name} {error:.1e}" for name, error in errors.items())


def check_unet(network: UNet, manifest: Manifest, device: Device, tiles: np.ndarray) -> bool:
    """Return whether the scores, and the ranking by uncertainty, match the CPU's."""
    actual, expected = (
        create_runner(network, manifest, target).run(tiles, None, UNET_OUTPUTS)
        for target in (device, CPU)
    )
    errors = {
        name: float(abs(actual[name] - expected[name]).max() / abs(expected[name]).max())
        for name in UNET_OUTPUTS
    }
    ranks = [outputs[TensorName.UNCERTAINTY].argsort().argsort() for outputs in (actual, expected)]
    correlation = np.corrcoef(ranks)[0, 1]
    print(
        f"U-Net in {device.precision}: rank correlation {correlation:.4f}, "
        f"maximum relative errors {_format_errors(errors)}"
    )
    return correlation >= 0.99 and max(errors.values()) < _get_tolerance(device)


def check_detector(
    network: FasterRCNN, manifest: Manifest, device: Device, tile: np.ndarray
) -> bool:
    """Return whether the detections on `tile` [1,C,H,W] match the CPU's."""
    actual, expected = (
        create_runner(network, manifest, target).run(tile, None, DETECTOR_OUTPUTS)
        for target in (device, CPU)
    )
    boxes = (torch.from_numpy(outputs[TensorName.BOXES][0]) for outputs in (expected, actual))
    best_iou, matches = (values.numpy() for values in box_iou(*boxes).max(1))
    recall = float(np.mean(best_iou > 0.5))
    errors = {}
    for name in _DETECTION_VALUES:
        differences = abs(actual[name][0, matches] - expected[name][0])[best_iou > 0.9]
        errors[name] = float(np.median(differences) / abs(expected[name]).max())
    print(
        f"detector in {device.precision}: finds {recall:.1%} of the CPU's boxes, "
        f"median relative errors {_format_errors(errors)}"
    )
    tolerance = _get_tolerance(device)
    return recall >= 0.98 - 2 * tolerance and max(errors.values()) < tolerance


def check_batch_independence(
    network: UNet | FasterRCNN, manifest: Manifest, device: Device, tiles: np.ndarray
) -> bool:
    """Return whether the last tile has bit-identical outputs alone and in a batch."""
    runner = create_runner(network, manifest, device)
    outputs = DETECTOR_OUTPUTS if manifest.detector else UNET_OUTPUTS
    single, batched = (runner.run(images, None, outputs) for images in (tiles[-1:], tiles))
    is_equal = all(
        np.array_equal(values[0], batched[name][-1][tuple(map(slice, values.shape[1:]))])
        for name, values in single.items()
    )
    verdict = "are identical" if is_equal else "DIFFER"
    print(f"{manifest.task}: a tile's outputs alone and in a batch {verdict}")
    return is_equal
