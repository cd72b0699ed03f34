"""System shared-memory regions that clients on this machine register with the service."""

import os
import re
import stat
import time
import weakref
from pathlib import Path

import numpy as np

from skysift_core.errors import (
    InvalidPathError,
    InvalidSharedMemoryRegionError,
    OutOfRangeError,
    PermissionDeniedError,
    ResourceExhaustedError,
    SharedMemoryRegionNotFoundError,
    SharedMemoryUnavailableError,
)
from skysift_core.models.tensor_contract import SHARED_MEMORY_DIRECTORY

MAX_REGIONS = 512
_IDLE_TIMEOUT_SECONDS = 600


class SharedMemoryRegion:
    """The `size_bytes` at `offset` of the shared-memory object `key`.

    It is accessed with file I/O. With a memory mapping, a client that truncates the object would
    crash the service with SIGBUS.
    """

    def __init__(self, key: str, offset: int, size_bytes: int) -> None:
        self.key = key
        self.offset = offset
        self.size_bytes = size_bytes
        self._last_access_time = time.monotonic()
        path = Path(SHARED_MEMORY_DIRECTORY, key.removeprefix("/"))
        try:
            self._descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            raise InvalidPathError(
                f"the shared-memory key {key} cannot be opened ({error.strerror}); run the client "
                f"and the service as the same user, with the same {SHARED_MEMORY_DIRECTORY}"
            ) from None
        weakref.finalize(self, os.close, self._descriptor)
        file_status = os.fstat(self._descriptor)
        if not stat.S_ISREG(file_status.st_mode) or offset + size_bytes > file_status.st_size:
            raise OutOfRangeError(
                f"the shared-memory object {key} does not contain {size_bytes} bytes at offset "
                f"{offset}; enlarge it"
            )

    def is_orphaned(self) -> bool:
        """Return whether the region is idle and unlinked, as after its client was killed."""
        is_idle = time.monotonic() > self._last_access_time + _IDLE_TIMEOUT_SECONDS
        return is_idle and not os.fstat(self._descriptor).st_nlink

    def read(self, offset: int, size_bytes: int) -> np.ndarray:
        """Return a uint8 copy of the `size_bytes` at `offset` from the start of the region."""
        file_offset = self._begin_access(offset, size_bytes)
        buffer = np.empty(size_bytes, np.uint8)
        if os.preadv(self._descriptor, [buffer.data], file_offset) < size_bytes:
            raise InvalidSharedMemoryRegionError(
                f"the shared-memory object {self.key} was truncated after its registration; "
                "register it again"
            )
        return buffer

    def write(self, offset: int, values: np.ndarray) -> None:
        """Write the bytes of `values` at `offset` from the start of the region."""
        os.pwrite(self._descriptor, values.tobytes(), self._begin_access(offset, values.nbytes))

    def _begin_access(self, offset: int, size_bytes: int) -> int:
        """Check the bounds of an access, record its time, and return its offset in the file."""
        if offset < 0 or offset + size_bytes > self.size_bytes:
            raise OutOfRangeError(
                f"{size_bytes} bytes at offset {offset} exceed the shared-memory region of "
                f"{self.size_bytes} bytes; register a larger region"
            )
        self._last_access_time = time.monotonic()
        return self.offset + offset


class SharedMemoryRegistry:
    """The registered regions. Keys must start with `key_prefix`; None disables shared memory."""

    def __init__(self, key_prefix: str | None = None) -> None:
        self.key_prefix = key_prefix
        self.regions_by_name: dict[str, SharedMemoryRegion] = {}

    def register_region(self, name: str, key: str, offset: int, size_bytes: int) -> None:
        """Register a range of the shared-memory object `key` under an unused `name`."""
        if self.key_prefix is None:
            raise SharedMemoryUnavailableError(
                "shared memory is disabled; start the inference service with `shared_memory`"
            )
        escaped_prefix = re.escape(self.key_prefix.lstrip("/"))
        if not re.fullmatch(rf"/?(?={escaped_prefix})\w[\w.-]{{0,200}}", key):
            raise PermissionDeniedError(
                f"the shared-memory key {key[:80]!r} is not allowed; "
                f"use a file name that starts with {self.key_prefix!r}"
            )
        self._remove_orphaned_regions()
        if len(self.regions_by_name) >= MAX_REGIONS:
            raise ResourceExhaustedError(
                f"the limit of {MAX_REGIONS} shared-memory regions is reached; unregister some"
            )
        region = SharedMemoryRegion(key, offset, size_bytes)
        if self.regions_by_name.setdefault(name, region) is not region:
            raise InvalidSharedMemoryRegionError(
                f"the shared-memory region {name[:80]!r} is already registered; use another name"
            )

    def unregister_region(self, name: str) -> None:
        """Remove the region `name` if it exists, or all regions if `name` is empty."""
        if name:
            self.regions_by_name.pop(name, None)
        else:
            self.regions_by_name.clear()

    def get_region(self, name: str) -> SharedMemoryRegion:
        """Return the region `name`, or raise `SharedMemoryRegionNotFoundError`."""
        region = self.regions_by_name.get(name)
        if region is None:
            raise SharedMemoryRegionNotFoundError(
                f"no shared-memory region {name[:80]!r} is registered; register it"
            )
        return region

    def _remove_orphaned_regions(self) -> None:
        for name, region in list(self.regions_by_name.items()):
            if region.is_orphaned():
                self.regions_by_name.pop(name, None)
