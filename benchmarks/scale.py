"""Times `hybrid-cluster` on the paper's 8 million tiles, through both services.

There are two simplifications. The scenes are empty files. The score cache is written directly, with
random responses, and with real embeddings of Airbus tiles for the 5% that pre-selection keeps.
"""

import argparse
import shutil
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio

from benchmarks.airbus import TILE_SIZE, prepare_unet
from benchmarks.embeddings import prepare_real_embeddings
from benchmarks.kernel_harness import ROWS_PER_PICK, time_kernel
from benchmarks.measurement import read_peak_gigabytes, run_command
from benchmarks.services import Service, fetch_metric, find_unused_port, run_service
from benchmarks.workspaces import load_tile_pool
from selection_service.kernels.ward import ward_clusters
from selection_service.scoring.cache import compute_scene_key, write_values
from selection_service.scoring.inference_client import InferenceClient
from selection_service.scoring.scan import Scan, ScanContext
from skysift_core.models.tensor_contract import TensorName
from skysift_core.runtime.progress import ignore_progress

STRATEGY_NAME = "hybrid-cluster"
SCENE_COLUMN_COUNT = 80
SCENE_ROW_COUNT = 50
TILES_PER_SCENE = SCENE_COLUMN_COUNT * SCENE_ROW_COUNT
TILES_PER_CANDIDATE = 20
"""The default pre-selection keeps 5% of the tiles."""


def write_empty_scenes(directory: Path, scene_count: int) -> None:
    directory.mkdir()
    template_path = directory / "0.tif"
    rasterio.open(
        template_path,
        "w",
        driver="GTiff",
        width=TILE_SIZE * SCENE_COLUMN_COUNT,
        height=TILE_SIZE * SCENE_ROW_COUNT,
        count=3,
        dtype="uint8",
        tiled=True,
        blockxsize=TILE_SIZE,
        blockysize=TILE_SIZE,
        sparse_ok=True,
    ).close()
    for index in range(1, scene_count):
        shutil.copy(template_path, directory / f"{index}.tif")


def write_score_cache(workspace: Path, inference_address: str, embeddings: np.ndarray) -> None:
    """Cache a response for each tile, and `embeddings` and uncertainties for the highest ones."""
    pool = load_tile_pool(workspace)
    with closing(InferenceClient(inference_address)) as inference:
        context = ScanContext("", pool, inference, workspace / "cache", ignore_progress)
        directory = context.resolve_cache_directory(inference.get_model("segment"), TILE_SIZE)
    tile_keys = np.concatenate(
        [
            compute_scene_key(stored_scene.scene) + grid_indices
            for stored_scene, _, grid_indices in pool.group_by_scene(pool.free_tiles)
        ]
    )
    rng = np.random.default_rng(0)
    ranks = rng.permutation(len(tile_keys))
    candidate_keys = tile_keys[ranks >= len(tile_keys) - len(embeddings)]
    outputs = {
        TensorName.RESPONSE: (tile_keys, ranks.astype(np.float32)[:, None] / len(tile_keys)),
        TensorName.EMBEDDING: (candidate_keys, embeddings),
        TensorName.UNCERTAINTY: (candidate_keys, rng.random((len(candidate_keys), 1), np.float32)),
    }
    for name, (keys, values) in outputs.items():
        for start in range(0, len(keys), Scan.max_tiles_per_file):
            rows = slice(start, start + Scan.max_tiles_per_file)
            write_values(directory / name, keys[rows], values[rows])


def time_commands(workspace: Path, selection: Service, metrics_address: str, budget: int) -> None:
    """Time two selections, `status` and `release`. `metrics_address` is the inference service's."""
    server_flags = "--server", selection.address
    select_flags = "--budget", budget, "--strategy", STRATEGY_NAME, "--no-chips"
    for batch_directory in (workspace / "first", workspace / "second"):
        run = run_command("select", *select_flags, "--out", batch_directory, *server_flags)
        inferred_count = fetch_metric(metrics_address, "skysift_batch_tiles_sum")
        print(
            f"select {run.result['size']:,} by {STRATEGY_NAME}: {run.seconds:.1f} s, "
            f"{inferred_count:.0f} tiles inferred, "
            f"peak memory so far {read_peak_gigabytes(selection.process_id):.2f} GB",
            flush=True,
        )
    print(f"status: {run_command('status', *server_flags).seconds:.2f} s")
    print(f"status with no server: {run_command('status', '-w', workspace).seconds:.2f} s")
    print(f"release: {run_command('release', batch_directory, *server_flags).seconds:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tiles",
        type=int,
        default=8_000_000,
        help=f"the pool size, from {TILES_PER_SCENE:,} up to the default; rounded to whole scenes",
    )
    options = parser.parse_args()
    scene_count = options.tiles // TILES_PER_SCENE
    candidate_count = scene_count * TILES_PER_SCENE // TILES_PER_CANDIDATE
    budget = candidate_count // ROWS_PER_PICK
    embeddings = np.load(prepare_real_embeddings())[:candidate_count]
    if not 0 < candidate_count <= len(embeddings):
        parser.error(f"--tiles is {options.tiles}, which is out of range")
    metrics_address = f"127.0.0.1:{find_unused_port()}"
    inference_flags = "--models", prepare_unet(), "--metrics", metrics_address
    with TemporaryDirectory() as directory, run_service("inference", *inference_flags) as inference:
        workspace = Path(directory)
        write_empty_scenes(workspace / "scenes", scene_count)
        selection_flags = "--inference", inference.address, "--imagery-root", workspace
        with run_service("selection", "-w", workspace, *selection_flags) as selection:
            run = run_command("add", workspace / "scenes", "--server", selection.address)
            print(
                f"add {run.result['tiles']:,} tiles, {run.result['added']:,} scenes: "
                f"{run.seconds:.1f} s",
                flush=True,
            )
            write_score_cache(workspace, inference.address, embeddings)
            time_commands(workspace, selection, metrics_address, budget)
    _, seconds = time_kernel(ward_clusters, embeddings, budget)
    print(f"the Ward kernel alone: {seconds:.1f} s")


if __name__ == "__main__":
    main()
