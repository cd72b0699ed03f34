"""Running a study's work items sequentially, or in worker processes that exit with their parent."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection

from skysift_core.errors import WorkerLostError
from skysift_core.runtime import environment
from skysift_core.runtime.allocator import reuse_large_buffers
from skysift_core.runtime.cpu_count import count_usable_cores
from skysift_core.runtime.progress import ProgressCallback, ignore_progress

type WorkItem = Callable[[ProgressCallback], object]
type StageRunner = Callable[[str, Sequence[WorkItem]], None]
"""Takes the name of a stage and its work items, and returns when all have finished."""


@contextmanager
def start_workers(worker_count: int, progress: ProgressCallback) -> Iterator[StageRunner]:
    """Yield a function that runs work items on `worker_count` processes.

    With one worker, the items run in this process and each reports its detailed progress.
    Otherwise they must be picklable, and `progress` receives the count of finished items.

    Raises:
        WorkerLostError: A worker process was killed.
    """
    if worker_count == 1:
        yield partial(_run_sequentially, progress)
        return
    context = multiprocessing.get_context("spawn")  # Neither gRPC nor CUDA is safe after a fork.
    # Only this process has the write end, so the workers see EOF when it leaves the block or dies.
    # The pipe closes before the executor shuts down, which would wait for running items.
    pipe_reader, pipe_writer = context.Pipe(duplex=False)
    thread_count = max(1, count_usable_cores() // worker_count)
    executor = ProcessPoolExecutor(
        worker_count, context, initializer=_initialize_worker, initargs=(pipe_reader, thread_count)
    )
    with executor, pipe_reader, pipe_writer:
        try:
            yield partial(_run_in_parallel, executor, progress)
        except BrokenProcessPool:
            raise WorkerLostError(
                "a worker process of the study was killed, possibly for lack of memory; "
                "reduce `jobs` and run the study again to resume it"
            ) from None


def _run_sequentially(progress: ProgressCallback, stage: str, items: Sequence[WorkItem]) -> None:
    for item in items:
        item(progress)


def _run_in_parallel(
    executor: ProcessPoolExecutor, progress: ProgressCallback, stage: str, items: Sequence[WorkItem]
) -> None:
    progress(stage, 0, len(items))
    futures = [executor.submit(item, ignore_progress) for item in items]
    for finished_count, future in enumerate(as_completed(futures), 1):
        future.result()
        progress(stage, finished_count, len(items))


def _initialize_worker(parent_pipe: Connection, thread_count: int) -> None:
    def exit_with_parent() -> None:
        parent_pipe.poll(timeout=None)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=exit_with_parent, daemon=True).start()
    environment.set_default_variables({"OMP_NUM_THREADS": str(thread_count)})
    reuse_large_buffers()
