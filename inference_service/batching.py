"""Dynamic batching: one thread owns the device and batches compatible tiles across requests."""

import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np
from prometheus_client import Counter, Histogram

from inference_service.decoding import InferenceRequest
from skysift_core.errors import CancelledError, OverloadedError, ShuttingDownError
from skysift_core.models.tensor_contract import (
    PER_DETECTION_OUTPUTS,
    TensorName,
    concatenate_padded,
)

if TYPE_CHECKING:
    from skysift_core.networks.runners.runner import Runner

MAX_QUEUED_BYTES = 2 << 30

_BATCH_TILES = Histogram(
    "skysift_batch_tiles", "Tiles per batch.", buckets=[2**exponent for exponent in range(11)]
)
_QUEUE_SECONDS = Histogram(
    "skysift_queue_seconds", "Time from the arrival of a request to its first batch."
)
_BUSY_SECONDS = Counter("skysift_model_busy_seconds", "Time spent running batches.")

type Outputs = dict[str, np.ndarray]
"""Output tensors by name, each with one entry per tile along axis 0."""


@dataclass(eq=False)
class _Job:
    """A queued request, whose tiles can be spread over several batches."""

    runner: Runner
    request: InferenceRequest
    is_active: Callable[[], bool]
    arrival_time: float = field(default_factory=time.perf_counter)
    scheduled_tile_count: int = 0
    partial_outputs: list[Outputs] = field(default_factory=list)
    future: Future[Outputs] = field(default_factory=Future)

    @property
    def tile_count(self) -> int:
        return len(self.request.image)

    @property
    def size_bytes(self) -> int:
        return self.tile_count * self.request.bytes_per_tile

    def merge_outputs(self) -> Outputs:
        """Concatenate the partial outputs, padded to this request's largest detection count."""
        outputs = {
            name: concatenate_padded([partial[name] for partial in self.partial_outputs])
            for name in self.partial_outputs[0]
        }
        # Other requests in the same batches can have had more detections.
        for name in PER_DETECTION_OUTPUTS.intersection(outputs):
            outputs[name] = outputs[name][:, : outputs[TensorName.COUNT].max()]
        return outputs


type _Batch = list[tuple[_Job, slice]]
"""The jobs in a batch, each with the slice of its tiles that the batch contains."""


class Batcher:
    """Runs queued requests in batches on one worker thread.

    It never delays a request to fill a batch. Requests accumulate while the device is busy.
    """

    def __init__(self, max_queued_bytes: int = MAX_QUEUED_BYTES) -> None:
        self._max_queued_bytes = max_queued_bytes
        self._jobs: list[_Job] = []
        self._condition = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._process_queue, name="batcher", daemon=True)
        self._thread.start()

    def submit_request(
        self, runner: Runner, request: InferenceRequest, is_active: Callable[[], bool]
    ) -> Future[Outputs]:
        """Queue `request`. Its future fails with `CancelledError` once `is_active` returns False.

        Raises:
            OverloadedError: The queue is not empty, and would exceed `max_queued_bytes`.
            UnavailableError: The batcher is closed.
        """
        job = _Job(runner, request, is_active)
        with self._condition:
            if self._is_closed:
                raise ShuttingDownError("the inference service is shutting down; retry shortly")
            queued_bytes = sum(queued_job.size_bytes for queued_job in self._jobs)
            if self._jobs and queued_bytes + job.size_bytes > self._max_queued_bytes:
                raise OverloadedError("the inference queue is full; retry shortly")
            self._jobs.append(job)
            self._condition.notify()
        return job.future

    def close(self) -> None:
        """Cancel the queued requests, and wait for the running batch to finish."""
        with self._condition:
            self._is_closed = True
            self._condition.notify()
        self._thread.join()

    def _process_queue(self) -> None:
        while batch := _build_batch(self._wait_for_jobs()):
            try:
                _run_batch(batch)
                for job, tiles in batch:
                    if tiles.stop == job.tile_count:
                        job.future.set_result(job.merge_outputs())
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # The frames reference device memory.
                for job, _ in batch:
                    if not job.future.done():
                        job.future.set_exception(error)

    def _wait_for_jobs(self) -> list[_Job]:
        """Block until there are unfinished jobs, and return them. Return [] once closed."""
        with self._condition:
            while True:
                for job in self._jobs:
                    if not job.future.done() and (self._is_closed or not job.is_active()):
                        job.future.set_exception(CancelledError("the request was cancelled"))
                jobs = [job for job in self._jobs if not job.future.done()]
                # Rotate the queue, so that a large request cannot starve small ones.
                self._jobs = jobs[1:] + jobs[:1]
                if jobs or self._is_closed:
                    return jobs
                self._condition.wait()


def _build_batch(jobs: list[_Job]) -> _Batch:
    """Schedule the next tiles of the first job, and fill the batch from compatible jobs."""
    if not jobs:
        return []
    runner, batch_key = jobs[0].runner, jobs[0].request.batch_key
    capacity = max(1, runner.run_pixels // (batch_key.height * batch_key.width))
    batch = []
    for job in jobs:
        if capacity and job.runner is runner and job.request.batch_key == batch_key:
            start = job.scheduled_tile_count
            if start == 0:
                _QUEUE_SECONDS.observe(time.perf_counter() - job.arrival_time)
            tile_count = min(capacity, job.tile_count - start)
            batch.append((job, slice(start, start + tile_count)))
            job.scheduled_tile_count += tile_count
            capacity -= tile_count
    return batch


def _run_batch(batch: _Batch) -> None:
    """Run the model, and append each job's rows of the outputs to its partial outputs."""
    first_job, _ = batch[0]
    batch_key = first_job.request.batch_key
    image = concatenate_padded([job.request.image[tiles] for job, tiles in batch])
    offsets = accumulate((tiles.stop - tiles.start for _, tiles in batch), initial=0)
    batch_rows = [slice(start, stop) for start, stop in pairwise(offsets)]
    valid = None
    for (job, tiles), rows in zip(batch, batch_rows, strict=True):
        if job.request.valid is not None:
            if valid is None:
                valid = np.ones(image[:, 0].shape, bool)
            valid[rows] = job.request.valid[tiles]
    _BATCH_TILES.observe(len(image))
    start_time = time.perf_counter()
    outputs = first_job.runner.run(
        image, valid, batch_key.output_names, batch_key.pass_count, batch_key.seed
    )
    _BUSY_SECONDS.inc(time.perf_counter() - start_time)
    for (job, _), rows in zip(batch, batch_rows, strict=True):
        job.partial_outputs.append({name: values[rows] for name, values in outputs.items()})
