"""Measures the time and the peak memory of a selection kernel."""

import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

from benchmarks.kernel_inputs import InputSource, load_input
from benchmarks.measurement import read_peak_gigabytes

ROWS_PER_PICK = 80
"""The ratio in the paper, which picks 5,000 of 400,000 candidates."""

type Kernel = Callable[[np.ndarray, int], np.ndarray]
"""A function of features [row_count,column_count] and a number k of picks or clusters."""


def time_kernel(
    kernel: Kernel, features: np.ndarray, k: int, call_count: int = 1
) -> tuple[np.ndarray, float]:
    """Return the kernel's result, and the median seconds of `call_count` calls."""
    kernel(features[:200], 10)  # The first call imports, compiles or loads cached code.
    durations = []
    for _ in range(call_count):
        start_time = time.perf_counter()
        result = kernel(features, k)
        durations.append(time.perf_counter() - start_time)
    return result, float(np.median(durations))


def measure_in_new_process(kernel: Kernel, source: InputSource, row_count: int, k: int) -> None:
    """Print the time and the peak memory of one call, in a process that does nothing else."""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as executor:
        print(executor.submit(_measure_call, kernel, source, row_count, k).result(), flush=True)


def _measure_call(kernel: Kernel, source: InputSource, row_count: int, k: int) -> str:
    features, description = load_input(source, row_count)
    _, seconds = time_kernel(kernel, features, k)
    return (
        f"{description}\n  {len(features):,} rows, k = {k:,}, new process: {seconds:.2f} s, "
        f"peak memory {read_peak_gigabytes():.2f} GB including the input"
    )
