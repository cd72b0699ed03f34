"""Allocator tuning for processes that repeatedly allocate large buffers."""

import ctypes
import platform

# The mallopt parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_RETAINED_BYTES = 1 << 30


def reuse_large_buffers() -> None:
    """Make glibc retain freed buffers of up to 1 GiB. Other C libraries are left unchanged.

    By default glibc unmaps each large tensor or message when it is freed, so every new one causes
    page faults.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_ARENA_MAX, 1)
        libc.mallopt(_M_MMAP_THRESHOLD, _RETAINED_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _RETAINED_BYTES)
