"""Times exact Ward clustering against scikit-learn and fastcluster, or alone at full size."""

import argparse
import multiprocessing

import numpy as np

from benchmarks.kernel_harness import ROWS_PER_PICK, measure_in_new_process, time_kernel
from benchmarks.kernel_inputs import (
    KernelInput,
    add_input_options,
    load_input,
    resolve_input_sources,
)
from selection_service.kernels.ward import ward_clusters

MAX_DISTANCE_MATRIX_ROWS = 50_000
"""The largest input for fastcluster's `linkage`, which stores all pairwise distances."""
PROCESS_START_SECONDS = 10

# The peers are imported on use, to keep them out of the process whose memory is measured.


def cluster_with_scikit_learn(features: np.ndarray, k: int) -> np.ndarray:
    from sklearn.cluster import AgglomerativeClustering

    return AgglomerativeClustering(n_clusters=k).fit_predict(features)


def cluster_with_fastcluster(features: np.ndarray, k: int) -> np.ndarray:
    from fastcluster import linkage, linkage_vector
    from scipy.cluster.hierarchy import fcluster

    compute_linkage = linkage if len(features) <= MAX_DISTANCE_MATRIX_ROWS else linkage_vector
    return fcluster(compute_linkage(features, "ward"), k, "maxclust")


PEERS = {"scikit-learn": cluster_with_scikit_learn, "fastcluster": cluster_with_fastcluster}


def is_same_partition(labels: np.ndarray, other_labels: np.ndarray) -> bool:
    """Return whether two arrays of cluster labels are equal up to renumbering."""
    label_pairs = set(zip(labels, other_labels, strict=True))
    return len(label_pairs) == len(set(labels)) == len(set(other_labels))


def compare_with_peers(
    kernel_input: KernelInput, k: int, peer_names: list[str], timeout_factor: float | None
) -> bool:
    """Print the times, and return whether each peer that finished has Skysift's partition."""
    features, description = kernel_input
    labels, seconds = time_kernel(ward_clusters, features, k, call_count=3)
    print(f"{description}\n  {len(features):,} rows, k = {k:,}: Skysift {seconds:.3f} s")
    timeout_seconds = timeout_factor * seconds + PROCESS_START_SECONDS if timeout_factor else None
    checks = []
    for name in peer_names:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            future = pool.apply_async(time_kernel, (PEERS[name], features, k))
            try:
                peer_labels, peer_seconds = future.get(timeout_seconds)
            except multiprocessing.TimeoutError:
                print(f"  {name} timed out: over {timeout_factor:g}x", flush=True)
                continue
        checks.append(is_same_partition(labels, peer_labels))
        print(
            f"  {name} {peer_seconds:.1f} s, {peer_seconds / seconds:.1f}x, "
            f"{'same' if checks[-1] else 'DIFFERENT'} partition",
            flush=True,
        )
    return all(checks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_input_options(parser)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000], help="the row counts")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=PEERS,
        default=list(PEERS),
        help="with no value, measure Skysift's time and peak memory instead",
    )
    parser.add_argument(
        "--timeout-factor", type=float, help="stop a peer after this multiple of Skysift's time"
    )
    options = parser.parse_args()
    checks = []
    for source in resolve_input_sources(options):
        for row_count in options.rows:
            k = row_count // ROWS_PER_PICK
            if options.peers:
                kernel_input = load_input(source, row_count)
                checks.append(
                    compare_with_peers(kernel_input, k, options.peers, options.timeout_factor)
                )
            else:
                measure_in_new_process(ward_clusters, source, row_count, k)
    return 0 if all(checks) else 1


if __name__ == "__main__":
    raise SystemExit(main())
