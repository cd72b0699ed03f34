"""Measures the serving throughput with a trivial model, against Triton's Python backend.

Both servers are called by the selection service's client, with 4 concurrent calls.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.services import find_unused_port
from inference_service.model_registry import ModelRegistry, ModelVersion
from inference_service.server import run_inference_server
from selection_service.scoring.inference_client import InferenceClient
from selection_service.scoring.model_metadata import ModelMetadata
from skysift_core.enums import Task
from skysift_core.errors import SkysiftError
from skysift_core.models.manifest import ENCODER_MANIFEST
from skysift_core.models.model_repository import ModelRepository
from skysift_core.models.tensor_contract import TensorName
from skysift_core.runtime.allocator import reuse_large_buffers

TRITON_BIN_DIRECTORY = Path("build/triton/bin").absolute()
MODEL_NAME = "segment"
MANIFEST = replace(ENCODER_MANIFEST, task=Task.SEGMENT, classes=["any"])
TILE_SIZE = 512
CONCURRENT_CALL_COUNT = 4
WARM_UP_SECONDS = 0.3
MEASUREMENT_SECONDS = 1
TURN_COUNT = 3


class FirstPixelRunner:
    """A stub runner whose response is the first pixel of each image."""

    run_pixels = 64 * TILE_SIZE * TILE_SIZE

    def run(self, images: np.ndarray, *args: object, **kwargs: object) -> dict[str, np.ndarray]:
        return {TensorName.RESPONSE: images[:, 0, 0, 0].astype(np.float32)}


class StubRegistry(ModelRegistry):
    """A registry that runs every model with `FirstPixelRunner`."""

    stub_runner = FirstPixelRunner()

    def get_runner(self, model: ModelVersion) -> Any:
        return self.stub_runner


def serve_stub_model(address: str) -> None:
    """Run Skysift's inference service in this process until it is interrupted."""
    with TemporaryDirectory() as directory:
        repository = ModelRepository(Path(directory))
        repository.publish_version(MODEL_NAME, MANIFEST, weights=b"", serve=True)
        with run_inference_server(address, StubRegistry(repository), shared_memory_prefix=""):
            signal.pause()


@contextmanager
def run_server_process(
    command: list[str], address: str, environment: dict[str, str] | None = None
) -> Iterator[str]:
    """Run `command` for the duration of the block, and yield `address` once it serves the model."""
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while process.poll() is None:
                time.sleep(0.5)
                with suppress(SkysiftError), closing(InferenceClient(address)) as client:
                    client.get_model(MODEL_NAME)
                    break
            else:
                raise SystemExit(f"{' '.join(command)} failed with exit code {process.returncode}")
            yield address
        finally:
            process.send_signal(signal.SIGINT)


def run_skysift_server() -> AbstractContextManager[str]:
    address = f"127.0.0.1:{find_unused_port()}"
    command = [sys.executable, "-m", "benchmarks.serving_path", "--serve", address]
    return run_server_process(command, address)


def run_triton_server() -> AbstractContextManager[str]:
    grpc_port = find_unused_port()
    http_port = find_unused_port()
    script_path = Path(__file__).with_name("trivial_triton.py")
    command = [TRITON_BIN_DIRECTORY / "python", "-P", script_path, grpc_port, http_port]
    # Triton's Python backend links against the libpython of its own interpreter.
    script = "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"
    library_directory = subprocess.check_output([command[0], "-c", script], text=True).strip()
    environment = os.environ | {
        "PATH": f"{TRITON_BIN_DIRECTORY}:{os.environ['PATH']}",
        "PYTHONPATH": "",
        "LD_LIBRARY_PATH": library_directory,
    }
    return run_server_process(list(map(str, command)), f"127.0.0.1:{grpc_port}", environment)


def measure_throughput(address: str, batch_size: int, shared_memory: bool) -> float:
    """Return the tiles per second of the server at `address`."""
    shape = batch_size, 3, TILE_SIZE, TILE_SIZE
    tiles = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    valid = np.ones((1, 1, 1), bool)
    model = ModelMetadata(
        MODEL_NAME, version="1", dtype="uint8", inputs={}, outputs={}, manifest=MANIFEST
    )

    def send_requests(deadline: float) -> int:
        call_count = 0
        while time.perf_counter() < deadline:
            outputs = client.infer(model, tiles, valid, [TensorName.RESPONSE])
            assert (outputs[TensorName.RESPONSE].ravel() == tiles[:, 0, 0, 0]).all()
            call_count += 1
        return call_count

    with (
        closing(InferenceClient(address, shared_memory)) as client,
        ThreadPoolExecutor(CONCURRENT_CALL_COUNT) as executor,
    ):
        for duration_seconds in (WARM_UP_SECONDS, MEASUREMENT_SECONDS):
            start_time = time.perf_counter()
            deadlines = [start_time + duration_seconds] * CONCURRENT_CALL_COUNT
            call_count = sum(executor.map(send_requests, deadlines))
        return batch_size * call_count / (time.perf_counter() - start_time)


def compare_servers(batch_sizes: list[int]) -> None:
    with run_skysift_server() as skysift_address, run_triton_server() as triton_address:
        addresses = skysift_address, triton_address
        for batch_size in batch_sizes:
            for shared_memory in (False, True):
                rates = [
                    [
                        measure_throughput(address, batch_size, shared_memory)
                        for address in addresses
                    ]
                    for _ in range(TURN_COUNT)
                ]
                skysift_rate, triton_rate = np.median(rates, axis=0)
                transport = "in shared memory" if shared_memory else "in the message"
                print(
                    f"{batch_size} per call, {transport}, tiles per second: "
                    f"Triton {triton_rate:,.0f}, Skysift {skysift_rate:,.0f}, "
                    f"{skysift_rate / triton_rate:.2f}x",
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--batches", type=int, nargs="+", default=[1, 4, 32], help="the numbers of tiles per call"
    )
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    reuse_large_buffers()
    if options.serve:
        serve_stub_model(options.serve)
    else:
        compare_servers(options.batches)


if __name__ == "__main__":
    main()
