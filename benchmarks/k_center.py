"""Times greedy k-center against a numpy loop of matrix-vector products."""

import argparse
import time
from functools import partial

import numpy as np

from benchmarks.kernel_harness import measure_in_new_process, time_kernel
from benchmarks.kernel_inputs import (
    KernelInput,
    add_input_options,
    load_input,
    resolve_input_sources,
)
from selection_service.kernels.k_center import k_center

LABELLED_BLOCK_SIZE = 256


def select_with_numpy(features: np.ndarray, k: int, labelled: np.ndarray) -> np.ndarray:
    """Run greedy k-center in the precision of `features`, with one product per pick."""
    squared_norms = np.einsum("ij,ij->i", features, features)
    min_squared_distances = np.full(len(features), np.inf, features.dtype)
    for start in range(0, len(labelled), LABELLED_BLOCK_SIZE):
        block = labelled[start : start + LABELLED_BLOCK_SIZE]
        partial_distances = (-2 * block) @ features.T
        partial_distances += np.einsum("ij,ij->i", block, block)[:, None]
        squared_distances = partial_distances.min(0) + squared_norms
        np.minimum(min_squared_distances, squared_distances, out=min_squared_distances)
    picks = np.empty(min(k, len(features)), np.int64)
    for pick_index in range(len(picks)):
        row = picks[pick_index] = min_squared_distances.argmax()
        squared_distances = features @ (-2 * features[row])
        squared_distances += squared_norms
        squared_distances += squared_norms[row]
        np.minimum(min_squared_distances, squared_distances, out=min_squared_distances)
        min_squared_distances[row] = -np.inf
    return picks


def compare_with_numpy(kernel_input: KernelInput, k: int, labelled_count: int) -> bool:
    """Print both times, and return whether Skysift's picks equal those of the loop."""
    labelled, features = np.split(kernel_input.features, [labelled_count])
    picks, seconds = time_kernel(partial(k_center, labelled=labelled), features, k, call_count=3)
    loop = partial(select_with_numpy, labelled=labelled)
    loop_picks, loop_seconds = time_kernel(loop, features, k)
    is_identical = np.array_equal(picks, loop_picks)
    verdict = "same picks"
    if not is_identical:
        # Rounding can change the picks of a float32 loop, so compare with an untimed float64 one.
        float64_picks = select_with_numpy(features.astype(float), k, labelled.astype(float))
        is_identical = np.array_equal(picks, float64_picks)
        verdict = (
            f"the timed loop first differs at pick {np.argmax(picks != loop_picks):,}; "
            f"{'same picks as' if is_identical else 'DIFFERENT picks from'} the loop in float64"
        )
    print(
        f"{kernel_input.description}\n"
        f"  {k:,} of {len(features):,} rows, {labelled_count:,} labelled: "
        f"numpy loop {loop_seconds:.1f} s, Skysift {seconds:.2f} s, "
        f"{loop_seconds / seconds:.1f}x, {verdict}",
        flush=True,
    )
    return is_identical


def time_robust_k_center(kernel_input: KernelInput, k: int) -> None:
    """Print the time of robust k-center, and its covering radius beside the greedy one."""
    # Imported here, to keep scipy out of the process whose memory is measured.
    from selection_service.kernels.robust_k_center import solve_robust_k_center

    features, description = kernel_input
    solve_robust_k_center(features[:50], 5)  # The warm-up.
    start_time = time.perf_counter()
    cover = solve_robust_k_center(features, k)
    print(
        f"{description}\n  {len(features):,} rows, k = {k:,}: "
        f"robust k-center {time.perf_counter() - start_time:.1f} s, radius {cover.radius:.4g}, "
        f"greedy radius {cover.greedy_radius:.4g} ({cover.method})",
        flush=True,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_input_options(parser)
    parser.add_argument("--rows", type=int, default=400_000, help="the row count")
    parser.add_argument("--k", type=int, default=5_000, help="the number of picks")
    parser.add_argument("--labelled", type=int, default=0, help="the number of labelled rows")
    parser.add_argument("--no-peer", action="store_true", help="skip the slow numpy loop")
    parser.add_argument("--robust", action="store_true", help="also run robust k-center")
    options = parser.parse_args()
    checks = []
    for source in resolve_input_sources(options):
        measure_in_new_process(k_center, source, options.rows, options.k)
        kernel_input = load_input(source, options.rows)
        if not options.no_peer:
            checks.append(compare_with_numpy(kernel_input, options.k, options.labelled))
        if options.robust:
            time_robust_k_center(kernel_input, options.k)
    return 0 if all(checks) else 1


if __name__ == "__main__":
    raise SystemExit(main())
