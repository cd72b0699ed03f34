"""Times a U-Net's embedding and 10 dropout passes through gRPC, against baal with its MC cache."""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from baal.bayesian.caching_utils import MCCachingModule
from baal.bayesian.dropout import Dropout2d
from baal.modelwrapper import ModelWrapper, TrainingArgs
from scipy.stats import spearmanr

from benchmarks.airbus import TILE_SIZE, prepare_unet, sample_held_out_tiles
from benchmarks.measurement import time_interleaved
from benchmarks.peers import load_eager_unet, pool_embedding, score_with_eager_loop
from benchmarks.services import serve_models
from skysift_core.models.manifest import Manifest
from skysift_core.models.tensor_contract import DEFAULT_PASSES, TensorName
from skysift_core.networks.device import Device
from skysift_core.networks.unet import UNet, upsample_logits

OUTPUT_NAMES = [TensorName.RESPONSE, TensorName.EMBEDDING, TensorName.UNCERTAINTY]

type TileScorer = Callable[[np.ndarray], Any]


class BaalUNet(torch.nn.Module):
    """A copy of a U-Net, with baal's dropout layer after each decoder block."""

    def __init__(self, network: UNet) -> None:
        super().__init__()
        self.network = copy.deepcopy(network)
        self.dropout = Dropout2d(network.dropout)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        skips = self.network.encoder(images)
        features = skips.pop()
        for block in self.network.decoder:
            features = self.dropout(block(features, skips.pop()))
        return upsample_logits(self.network.head(features)).sigmoid()


def build_baal_scorer(
    network: UNet, manifest: Manifest, device: Device, memory_format: torch.memory_format
) -> TileScorer:
    """Return a function from a tile [3,H,W] to its embedding and uncertainty."""
    model = BaalUNet(network).to(device.precision, memory_format=memory_format)
    wrapper = ModelWrapper(MCCachingModule(model).eval(), TrainingArgs(replicate_in_memory=False))

    @torch.no_grad()
    def score_tile(tile: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        pixels, _ = device.normalise_images(manifest, tile[None], None)
        pixels = pixels.to(device.precision).contiguous(memory_format=memory_format)
        variance = wrapper.predict_on_batch(pixels, DEFAULT_PASSES).var(-1, correction=0)
        embedding = pool_embedding(model.network.compute_features(pixels))
        return embedding.cpu(), variance.mean((1, 2, 3)).cpu()

    return score_tile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiles", type=int, default=16, help="the number of timed tiles")
    options = parser.parse_args()
    tiles = list(sample_held_out_tiles(options.tiles))
    repository_directory = prepare_unet()
    device = Device.detect()
    network, manifest = load_eager_unet(repository_directory)
    network.to(device.torch_device)
    float32_device = Device(device.torch_device, torch.float32)
    peers = {"baal": build_baal_scorer(network, manifest, float32_device, torch.contiguous_format)}
    if device.precision != torch.float32:
        tuned_scorer = build_baal_scorer(network, manifest, device, torch.channels_last)
        peers["baal in half precision, channels last"] = tuned_scorer

    valid = np.ones((1, TILE_SIZE, TILE_SIZE), bool)
    with serve_models(repository_directory) as client:
        model = client.get_model("segment")

        def score_through_grpc(tile: np.ndarray) -> dict[str, np.ndarray]:
            return client.infer(model, tile[None], valid, OUTPUT_NAMES)

        # All scorers take one tile per call, which is the fastest batch size on a CPU.
        seconds, results = time_interleaved({"Skysift": score_through_grpc, **peers}, tiles)
    print(f"{len(tiles)} tiles of {TILE_SIZE} px, on {device.torch_device} in {device.precision}")
    for name, tile_seconds in seconds.items():
        print(f"{name}: {tile_seconds:.3f} s per tile, {tile_seconds / seconds['Skysift']:.1f}x")

    uncertainties = [outputs[TensorName.UNCERTAINTY][0] for outputs in results["Skysift"]]
    reference_uncertainties = []
    for tile in tiles:
        pixels, _ = device.normalise_images(manifest, tile[None], None)
        outputs = score_with_eager_loop(network, pixels)
        reference_uncertainties.append(outputs[TensorName.UNCERTAINTY][0])
    correlation = spearmanr(uncertainties, reference_uncertainties).statistic
    print(f"rank correlation with float32 under the same masks: {correlation:.4f}")


if __name__ == "__main__":
    main()
