"""Creates the runner that matches a model."""

from safetensors.torch import load

from skysift_core.models.manifest import Manifest
from skysift_core.networks.device import Device
from skysift_core.networks.faster_rcnn import FasterRCNN
from skysift_core.networks.runners.detector_runner import DetectorRunner
from skysift_core.networks.runners.runner import Runner
from skysift_core.networks.runners.unet_runner import UNetRunner
from skysift_core.networks.unet import UNet


def create_runner(network: UNet | FasterRCNN, manifest: Manifest, device: Device) -> Runner:
    """Return a runner on `device` for a copy of `network`, which stays unchanged."""
    if isinstance(network, FasterRCNN):
        return DetectorRunner(network, manifest, device)
    return UNetRunner(network, manifest, device)


def load_runner(manifest: Manifest, weights: bytes, device: Device) -> Runner:
    """Return a runner on `device` for a stored version, given its safetensors `weights`."""
    network = FasterRCNN(manifest) if manifest.detector else UNet(manifest)
    network.load_state_dict(load(weights))
    return create_runner(network, manifest, device)
