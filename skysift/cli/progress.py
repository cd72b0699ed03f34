"""Progress on standard error: a bar on a terminal, and an occasional line in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from skysift_core.runtime.progress import ProgressCallback

_LINE_INTERVAL_SECONDS = 10


class _EtaEstimator:
    """Estimates the remaining time of the current stage from its mean rate so far."""

    def __init__(self) -> None:
        self._stage = ""
        self._start_count = 0
        self._start_time = 0.0
        self._previous_count = 0

    def update_estimate(self, stage: str, completed: int, total: int) -> str:
        """Record the progress and return it as text, or "" while there is no rate."""
        now = time.monotonic()
        if stage != self._stage or completed < self._previous_count:
            self._stage = stage
            self._start_count = completed
            self._start_time = now
        self._previous_count = completed
        if not total or completed == self._start_count:
            return ""
        seconds_per_item = (now - self._start_time) / (completed - self._start_count)
        minutes, seconds = divmod(round((total - completed) * seconds_per_item), 60)
        return f"{completed:,}/{total:,}, {minutes}:{seconds:02} left"


def display_progress() -> AbstractContextManager[ProgressCallback]:
    """Return a context that provides a callback, and displays the progress reported to it."""
    return _display_progress_bar() if sys.stderr.isatty() else nullcontext(_build_line_printer())


def _build_line_printer() -> ProgressCallback:
    estimator = _EtaEstimator()
    last_print_time = time.monotonic()

    def print_line(stage: str, completed: int, total: int) -> None:
        nonlocal last_print_time
        estimate = estimator.update_estimate(stage, completed, total)
        if time.monotonic() - last_print_time >= _LINE_INTERVAL_SECONDS:
            print(f"{stage} {estimate}".strip(), file=sys.stderr)
            last_print_time = time.monotonic()

    return print_line


@contextmanager
def _display_progress_bar() -> Iterator[ProgressCallback]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn

    estimator = _EtaEstimator()
    columns = SpinnerColumn(), "{task.description}", BarColumn(), "{task.fields[estimate]}"
    with Progress(*columns, console=Console(stderr=True), transient=True) as display:
        task_id = display.add_task("", visible=False, estimate="")

        def update_bar(stage: str, completed: int, total: int) -> None:
            display.update(
                task_id,
                description=stage,
                completed=completed,
                # The spinner stops permanently once a task reaches its total.
                total=total + 0.1,
                estimate=estimator.update_estimate(stage, completed, total),
                visible=True,
            )

        yield update_bar
