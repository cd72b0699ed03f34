"""The number of CPU cores available to this process."""

import os


def count_usable_cores() -> int:
    """Return the number of cores in this process's CPU affinity mask."""
    # GPU hosts import this module on Python 3.12, which has no os.process_cpu_count.
    get_affinity = getattr(os, "sched_getaffinity", None)
    return len(get_affinity(0)) if get_affinity else os.cpu_count() or 1
