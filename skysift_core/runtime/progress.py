"""Progress reporting for long-running work."""

from collections.abc import Callable

type ProgressCallback = Callable[[str, int, int], None]
"""Called with the stage name, the completed count and the total count (0 if unknown)."""


def ignore_progress(stage: str, completed_count: int, total_count: int) -> None:
    """Discard a progress report. This is the default `ProgressCallback`."""
