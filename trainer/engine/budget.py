"""The step and time limits of a training run."""

import time
from collections.abc import Callable

from skysift_core.runtime.progress import ProgressCallback

_MIN_DURATION_SECONDS = 1e-3


class TrainingBudget:
    """Tracks a training run against its limits. The first limit that is reached ends the run.

    Args:
        max_steps: The maximum number of optimizer steps, or None for no step limit.
        deadline: The `time.monotonic` value at which training ends, or None for no time limit.
        progress: Called after each step with the step count and its estimated final value.
    """

    def __init__(
        self, max_steps: int | None, deadline: float | None, progress: ProgressCallback
    ) -> None:
        self.step_count = 0
        self.on_step: Callable[[], None] = lambda: None
        self._max_steps = max_steps
        self._progress = progress
        self._start_time = time.monotonic()
        self._duration_seconds = (
            None if deadline is None else max(deadline - self._start_time, _MIN_DURATION_SECONDS)
        )
        self._resumed_fraction = 0.0

    @property
    def used_fraction(self) -> float:
        """The consumed fraction of the budget. It is 0 until the first step, which always runs."""
        if not self.step_count:
            return 0
        step_fraction = self.step_count / self._max_steps if self._max_steps else 0
        elapsed_seconds = time.monotonic() - self._start_time
        elapsed_fraction = elapsed_seconds / self._duration_seconds if self._duration_seconds else 0
        # A resumed run spreads the remainder of its schedule over the new time limit.
        time_fraction = self._resumed_fraction + (1 - self._resumed_fraction) * elapsed_fraction
        return min(1, max(step_fraction, time_fraction))

    def restore_state(self, step_count: int, used_fraction: float) -> None:
        """Continue from the values that a checkpoint recorded."""
        self.step_count = step_count
        self._resumed_fraction = used_fraction

    def record_step(self) -> None:
        """Count one optimizer step, call `on_step`, and report progress."""
        self.step_count += 1
        self.on_step()
        used_fraction = self.used_fraction
        estimated_total = round(self.step_count / used_fraction) if used_fraction else 0
        self._progress("training", self.step_count, estimated_total)
