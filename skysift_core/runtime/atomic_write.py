"""Atomic file writes: after a crash, a file has either its old or its new content."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def open_atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path, whose file is synced and renamed to `path` if the block succeeds."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Create or replace the file at `path` atomically."""
    with open_atomic_path(path) as temporary_path:
        temporary_path.write_bytes(content)
