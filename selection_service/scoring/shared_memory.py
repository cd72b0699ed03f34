"""Passes input tensors through shared memory to an inference service on the same host."""

import os
import queue
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tritonclient import grpc as triton
from tritonclient.utils import InferenceServerException

from skysift_core.errors import SharedMemoryUnavailableError
from skysift_core.models.tensor_contract import SHARED_MEMORY_DIRECTORY, SHARED_MEMORY_PREFIX

_CALL_TIMEOUT_SECONDS = 10


class _Region(NamedTuple):
    name: str
    descriptor: int
    byte_count: int


class SharedMemoryPool:
    """Registered shared-memory regions, one for each request in flight, reused by later ones."""

    def __init__(self, client: triton.InferenceServerClient) -> None:
        self._client = client
        self._idle_regions: queue.SimpleQueue[_Region] = queue.SimpleQueue()

    def close(self) -> None:
        """Release all idle regions. The pool remains usable."""
        with suppress(queue.Empty):
            while True:
                self._release_region(self._idle_regions.get_nowait())

    @contextmanager
    def bind_inputs(
        self, inputs: list[triton.InferInput], arrays: list[np.ndarray]
    ) -> Iterator[None]:
        """Copy `arrays` into a region, and point `inputs` at them for the duration of the block."""
        region = self._acquire_region(sum(array.nbytes for array in arrays))
        offset = 0
        try:
            for tensor, array in zip(inputs, arrays, strict=True):
                os.pwrite(region.descriptor, np.ascontiguousarray(array).data, offset)
                tensor.set_shared_memory(region.name, array.nbytes, offset)
                offset += array.nbytes
            yield
        except BaseException:
            # The service may have restarted, in which case no region is registered any more.
            self._release_region(region)
            self.close()
            raise
        self._idle_regions.put(region)

    def _acquire_region(self, byte_count: int) -> _Region:
        with suppress(queue.Empty):
            region = self._idle_regions.get_nowait()
            if region.byte_count >= byte_count:
                return region
            self._release_region(region)
        return self._create_region(byte_count)

    def _create_region(self, byte_count: int) -> _Region:
        path = Path(SHARED_MEMORY_DIRECTORY, SHARED_MEMORY_PREFIX + uuid.uuid4().hex)
        descriptor = -1
        try:
            descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
            os.posix_fallocate(descriptor, 0, byte_count)
            self._client.register_system_shared_memory(
                path.name, f"/{path.name}", byte_count, client_timeout=_CALL_TIMEOUT_SECONDS
            )
            return _Region(path.name, os.dup(descriptor), byte_count)
        except OSError as error:
            raise SharedMemoryUnavailableError(
                f"cannot allocate {byte_count:,} bytes in {SHARED_MEMORY_DIRECTORY} "
                f"({error.strerror}); enlarge it, or disable shared memory"
            ) from None
        finally:
            # Both processes keep the file open, so it is unlinked now and a crash leaks nothing.
            if descriptor >= 0:
                os.close(descriptor)
                path.unlink()

    def _release_region(self, region: _Region) -> None:
        os.ftruncate(region.descriptor, 0)
        os.close(region.descriptor)
        with suppress(InferenceServerException):
            self._client.unregister_system_shared_memory(
                region.name, client_timeout=_CALL_TIMEOUT_SECONDS
            )
