"""Times the pre-selection scan of JPEG files against a forward pass on tiles in memory."""

import argparse
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import skysift
from benchmarks import airbus
from benchmarks.peers import load_eager_unet
from benchmarks.services import fetch_metric, find_unused_port, run_service
from benchmarks.workspaces import load_tile_pool
from selection_service.scoring.inference_client import InferenceClient
from selection_service.scoring.scan import ScanContext
from selection_service.scoring.tile_scan import scan_tiles
from skysift_core.models.tensor_contract import TensorName
from skysift_core.networks.device import Device
from skysift_core.runtime.progress import ignore_progress

TURN_COUNT = 4
WARM_UP_TILE_COUNT = 4
BASELINE_TILE_COUNT = 8
BUSY_METRIC = "skysift_model_busy_seconds_total"


@torch.inference_mode()
def time_eager_forward(repository_directory: Path) -> float:
    """Return the seconds per tile of a float32 forward pass, at the faster of two batch sizes."""
    network, manifest = load_eager_unet(repository_directory)
    device = Device.detect()
    network.to(device.torch_device)
    tiles = airbus.sample_held_out_tiles(BASELINE_TILE_COUNT)
    pixels = device.normalise_images(manifest, tiles, None)[0].contiguous()
    network(pixels[:1])  # The warm-up.
    durations = []
    for batch_size in (1, BASELINE_TILE_COUNT):
        start_time = time.perf_counter()
        for batch in pixels.split(batch_size):
            network(batch).sigmoid().mean((1, 2, 3)).cpu()
        durations.append(time.perf_counter() - start_time)
    return min(durations) / len(tiles)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", type=int, default=8, help="the number of scenes of 25 tiles")
    options = parser.parse_args()
    repository_directory = airbus.prepare_unet()
    metrics_address = f"127.0.0.1:{find_unused_port()}"
    service_flags = "--models", repository_directory, "--metrics", metrics_address
    with (
        TemporaryDirectory() as workspace,
        run_service("inference", *service_flags) as service,
        closing(InferenceClient(service.address)) as inference,
    ):
        with skysift.Client(workspace) as client:
            client.add(airbus.split_scenes(0).held_out[: options.scenes])
        pool = load_tile_pool(Path(workspace))
        model = inference.get_model("segment")
        # The scan and the baseline alternate, so that both run under the same machine load.
        turns = [pool.free_tiles[:WARM_UP_TILE_COUNT], *np.array_split(pool.free_tiles, TURN_COUNT)]
        samples = []
        for turn_index, tiles in enumerate(turns):
            empty_cache = Path(workspace, f"cache-{turn_index}")
            context = ScanContext("", pool, inference, empty_cache, ignore_progress)
            start_time = time.perf_counter()
            initial_busy_seconds = fetch_metric(metrics_address, BUSY_METRIC)
            scan_tiles(context, model, tiles, [TensorName.RESPONSE], stage="")
            seconds = time.perf_counter() - start_time
            busy_seconds = fetch_metric(metrics_address, BUSY_METRIC) - initial_busy_seconds
            eager_seconds = time_eager_forward(repository_directory)
            samples.append((seconds / len(tiles), eager_seconds, busy_seconds / seconds))
    scan_seconds, eager_seconds, busy_fraction = np.mean(samples[1:], axis=0)
    print(
        f"{len(pool.free_tiles)} tiles in {Device.detect().precision}: "
        f"eager {eager_seconds * 1000:.0f} ms, the scan {scan_seconds * 1000:.0f} ms, "
        f"{eager_seconds / scan_seconds:.2f}x; model busy {busy_fraction:.0%}"
    )


if __name__ == "__main__":
    main()
