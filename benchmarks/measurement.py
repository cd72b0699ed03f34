"""Measures the time and the peak memory of commands and function calls."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

WARM_UP_INPUT_COUNT = 2
INPUTS_PER_TURN = 4


class CommandRun(NamedTuple):
    """One finished `skysift` command, with the JSON result that it printed."""

    seconds: float
    peak_gigabytes: float
    result: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_gigabytes:.2f} GB"


def run_command(*arguments: object) -> CommandRun:
    """Run `skysift` with `arguments` in a new process, whose start-up is included in the time."""
    command = [sys.executable, "-m", "skysift", *map(str, arguments), "--json"]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start_time
    if exit_code := os.waitstatus_to_exitcode(status):
        raise SystemExit(f"{' '.join(command)} failed with exit code {exit_code}")
    return CommandRun(seconds, usage.ru_maxrss * 1024 / 1e9, json.loads(output))


def time_interleaved[Input](
    functions: Mapping[str, Callable[[Input], Any]], inputs: Sequence[Input]
) -> tuple[dict[str, float], dict[str, list[Any]]]:
    """Return each function's mean seconds per input, and its results, after a warm-up.

    The functions alternate every few inputs, so that all run under the same machine load.
    """
    for function in functions.values():
        for warm_up_input in inputs[-WARM_UP_INPUT_COUNT:]:
            function(warm_up_input)
    seconds = dict.fromkeys(functions, 0.0)
    results: dict[str, list[Any]] = {name: [] for name in functions}
    for chunk in batched(inputs, INPUTS_PER_TURN, strict=False):
        for name, function in functions.items():
            start_time = time.perf_counter()
            results[name].extend(map(function, chunk))
            seconds[name] += (time.perf_counter() - start_time) / len(inputs)
    return seconds, results


def read_peak_gigabytes(process_id: int | str = "self") -> float:
    """Return the peak resident memory of a running process."""
    status = Path(f"/proc/{process_id}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e9
