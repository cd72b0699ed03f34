"""Selections as long-running operations, each on a background thread under a ledger lease.

A batch's row records the owner and the expiry of its lease, which a heartbeat renews. A process
writes to a running batch only while it owns the lease. If the lease expires or its owner exits, the
next process that polls the operation resumes it.
"""

import logging
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from prometheus_client import Counter

from selection_service.labels.aoi import resolve_aoi
from selection_service.ledger import batches
from selection_service.ledger.batches import Batch
from selection_service.ledger.database import Connection, Ledger, ResponseFields, require_request_id
from selection_service.ledger.label_records import load_objects
from selection_service.ledger.picks import insert_picks
from selection_service.ledger.scenes import load_scenes
from selection_service.pool.tile_pool import TilePool
from selection_service.selection.planner import SelectionOptions
from selection_service.selection.selector import Selector
from skysift_core.enums import BatchState, Split
from skysift_core.errors import (
    BatchNotFoundError,
    CancelledError,
    FailedPreconditionError,
    OverloadedError,
    RequestMismatchError,
    SkysiftError,
)
from skysift_core.rpc.status import build_status, get_reason
from skysift_core.runtime.cancellation import is_request_active
from skysift_core.runtime.logging_config import request_id
from skysift_core.snapshot import SceneObject

log = logging.getLogger(__name__)
# The caller receives each failure as an error, so embedded mode must not also print its warning.
log.addHandler(logging.NullHandler())

_LEASE_SECONDS = 30
_HEARTBEAT_SECONDS = 2
_MAX_RUNNING_SELECTIONS = 8
_STOP_TIMEOUT_SECONDS = 20

_SELECTIONS = Counter("skysift_selections", "Completed selections, by outcome.", ["outcome"])
# Both series are created at 0, or Prometheus would miss the first increment of each.
_FINISHED_SELECTIONS = _SELECTIONS.labels("finished")
_FAILED_SELECTIONS = _SELECTIONS.labels("failed")


class Progress(NamedTuple):
    """The progress of a selection within its current stage. `total` is 0 if it is unknown."""

    stage: str = "starting"
    done: int = 0
    total: int = 0


@dataclass
class _RunningSelection:
    """The state that a selection's thread shares with the other threads of this process."""

    lease_owner: str
    progress: Progress = field(default_factory=Progress)
    stop_requested: threading.Event = field(default_factory=threading.Event)
    exited: threading.Event = field(default_factory=threading.Event)

    def report_progress(self, stage: str, done: int, total: int) -> None:
        """Record the progress, and raise `CancelledError` if a stop was requested."""
        self.progress = Progress(stage, done, total)
        if self.stop_requested.is_set():
            raise CancelledError("the selection was stopped")


class _UnsavedFailure(NamedTuple):
    """A failure that could not be written to the ledger, as on a full disk."""

    lease_owner: str
    outcome: ResponseFields


class OperationManager:
    """Starts, polls, resumes and cancels selections. An operation's id is its batch's id."""

    def __init__(self, ledger: Ledger, selector: Selector) -> None:
        self._ledger = ledger
        self._selector = selector
        self._running: dict[str, _RunningSelection] = {}
        self._unsaved_failures: dict[str, _UnsavedFailure] = {}
        self._running_lock = threading.Lock()
        self._closing = threading.Event()
        self._heartbeat = threading.Thread(target=self._renew_leases, name="leases", daemon=True)
        self._heartbeat.start()

    def start_selection(self, batch_id: str, options: SelectionOptions) -> Batch:
        """Start or resume a selection unless it is running or finished, and return its batch.

        An empty `batch_id` is replaced with a random one.

        Raises:
            RequestMismatchError: The batch has not failed, and was started with other options.
            OverloadedError: This process is at its limit of selections, or is shutting down.
        """
        require_request_id(batch_id)
        batch_id = batch_id or uuid.uuid4().hex
        with self._running_lock:
            with self._ledger.begin_write() as connection:
                selection = self._acquire_lease(connection, batch_id, options)
            if selection:
                self._running[batch_id] = selection
                threading.Thread(
                    target=self._run_selection,
                    args=(batch_id, options, selection),
                    name="select",
                    daemon=True,
                ).start()
        return self._load_batch(batch_id)

    def poll_selection(self, batch_id: str, timeout_seconds: float = 0) -> Batch:
        """Return the batch, after waiting up to `timeout_seconds` for its selection to end.

        An abandoned selection is resumed in this process.
        """
        batch = self._load_batch(batch_id)
        if batch.state != BatchState.RUNNING:
            return batch
        if _is_abandoned(batch):
            self.start_selection(batch_id, SelectionOptions(**batch.arguments))
        if selection := self._running.get(batch_id):
            selection.exited.wait(timeout_seconds)
        else:
            time.sleep(min(timeout_seconds, _HEARTBEAT_SECONDS))
        return self._load_batch(batch_id)

    def cancel_selection(self, batch_id: str) -> None:
        """Fail a running selection as cancelled. Another process stops it at its next heartbeat."""
        batch = self._load_batch(batch_id)
        if batch.state != BatchState.RUNNING:
            return
        error = CancelledError("the selection was cancelled")
        self._record_failure(batch_id, batch.owner or "", error)
        if selection := self._running.get(batch_id):
            selection.stop_requested.set()

    def close(self) -> None:
        """Stop all selections and expire their leases. Their cached scores are kept."""
        self._closing.set()
        self._heartbeat.join()
        running = dict(self._running)
        for selection in running.values():
            selection.stop_requested.set()
        for batch_id, selection in running.items():
            if selection.progress.total:  # Only a scan reports a total, and has scores to save.
                selection.exited.wait(_STOP_TIMEOUT_SECONDS)
            with suppress(FailedPreconditionError), self._ledger.begin_write() as connection:
                batches.update_leased_batch(
                    connection, batch_id, selection.lease_owner, lease_until=0
                )

    def _load_batch(self, batch_id: str) -> Batch:
        """Return the stored batch, updated with this process's progress or unsaved failure."""
        with self._ledger.begin_read() as connection:
            batch = batches.find_batch(connection, batch_id)
        if batch is None:
            raise BatchNotFoundError(f"there is no operation {batch_id[:64]!r}; check its name")
        batch = self._apply_unsaved_failure(batch)
        if selection := self._running.get(batch_id):
            return replace(batch, progress=list(selection.progress))
        return batch

    def _apply_unsaved_failure(self, batch: Batch) -> Batch:
        failure = self._unsaved_failures.get(batch.id)
        if failure and failure.lease_owner == batch.owner:
            return replace(batch, state=BatchState.FAILED, outcome=failure.outcome)
        return batch

    def _acquire_lease(
        self, connection: Connection, batch_id: str, options: SelectionOptions
    ) -> _RunningSelection | None:
        """Lease a new, failed or abandoned batch. Return None if it is finished or leased."""
        batch = batches.find_batch(connection, batch_id)
        if batch is None:
            batches.insert_batch(connection, batch_id, asdict(options))
        elif self._apply_unsaved_failure(batch).state != BatchState.FAILED:
            if SelectionOptions(**batch.arguments) != options:
                raise RequestMismatchError(
                    f"`request_id` {batch_id!r} was used with other arguments; use a new one"
                )
            if batch.state == BatchState.FINISHED or not _is_abandoned(batch):
                return None
        if len(self._running) >= _MAX_RUNNING_SELECTIONS or self._closing.is_set():
            raise OverloadedError(
                f"the service is at its limit of {_MAX_RUNNING_SELECTIONS} running selections, "
                "or is shutting down; retry shortly"
            )
        lease_owner = f"{_get_host_id()} {os.getpid()} {uuid.uuid4().hex}"
        batches.update_batch(
            connection,
            batch_id,
            arguments=asdict(options),
            state=BatchState.RUNNING,
            # A running batch's outcome holds its pinned model version.
            outcome=batch.outcome if batch and batch.state == BatchState.RUNNING else None,
            owner=lease_owner,
            lease_until=time.time() + _LEASE_SECONDS,
        )
        return _RunningSelection(lease_owner)

    def _run_selection(
        self, batch_id: str, options: SelectionOptions, selection: _RunningSelection
    ) -> None:
        request_id.set(batch_id)
        is_request_active.set(lambda: not selection.stop_requested.is_set())
        log.info("selecting with budget %d and strategy %s", options.budget, options.strategy)
        try:
            while not self._select_and_commit(batch_id, options, selection):
                log.info("picks of batch %s conflict with a concurrent write; retrying", batch_id)
            _FINISHED_SELECTIONS.inc()
        except Exception as error:
            if not selection.stop_requested.is_set():
                _FAILED_SELECTIONS.inc()
                self._record_failure(batch_id, selection.lease_owner, error)
        finally:
            with self._running_lock:
                if self._running.get(batch_id) is selection:
                    del self._running[batch_id]
            selection.exited.set()

    def _select_and_commit(
        self, batch_id: str, options: SelectionOptions, selection: _RunningSelection
    ) -> bool:
        """Select from a snapshot of the pool. Return False if a pick is no longer selectable."""
        with self._ledger.begin_read() as connection:
            aoi = None
            if options.aoi:
                aoi = resolve_aoi(options.aoi, load_scenes(connection, splits=[Split.POOL]))
            pool = TilePool(connection, aoi)
            batch = batches.find_batch(connection, batch_id)
        if batch and batch.state == BatchState.RUNNING and batch.outcome:
            options = replace(options, model=batch.outcome["model"])

        def pin_model(model_reference: str) -> None:
            with self._ledger.begin_write() as connection:
                batches.update_leased_batch(
                    connection, batch_id, selection.lease_owner, outcome={"model": model_reference}
                )

        picks, batch_fields = self._selector.select(
            batch_id, options, pool, self._load_scene_objects, selection.report_progress, pin_model
        )
        selection.report_progress("storing the batch", 0, 0)
        with self._ledger.begin_write() as connection:
            current_pool = TilePool(connection)
            if not all(map(current_pool.can_pick, picks)):
                return False
            has_lease = batches.update_leased_batch(
                connection,
                batch_id,
                selection.lease_owner,
                state=BatchState.FINISHED,
                outcome=batch_fields,
                classes=current_pool.settings.classes,
            )
            if has_lease:
                insert_picks(connection, picks)
        return True

    def _load_scene_objects(self, scene_id: int) -> list[SceneObject]:
        with self._ledger.begin_read() as connection:
            return load_objects(connection, scene_id=scene_id)[scene_id]

    def _record_failure(self, batch_id: str, lease_owner: str, error: Exception) -> None:
        status = build_status(error)
        log.warning("the selection failed: %s", status.message)
        outcome = {"code": status.code, "message": status.message, "reason": get_reason(status)}
        try:
            with self._ledger.begin_write() as connection:
                batches.update_leased_batch(
                    connection, batch_id, lease_owner, state=BatchState.FAILED, outcome=outcome
                )
        except FailedPreconditionError:
            self._unsaved_failures[batch_id] = _UnsavedFailure(lease_owner, outcome)

    def _renew_leases(self) -> None:
        """Renew the leases and store the progress until `close`. A lost lease stops its thread."""
        while not self._closing.wait(_HEARTBEAT_SECONDS):
            for batch_id, selection in dict(self._running).items():
                try:
                    with self._ledger.begin_write() as connection:
                        has_lease = batches.update_leased_batch(
                            connection,
                            batch_id,
                            selection.lease_owner,
                            lease_until=time.time() + _LEASE_SECONDS,
                            progress=list(selection.progress),
                        )
                        if not has_lease:
                            selection.stop_requested.set()
                except SkysiftError as error:
                    log.warning("the lease of batch %s was not renewed: %s", batch_id, error)


def _get_host_id() -> str:
    """Return the host name and the PID namespace, within which process ids are comparable."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}/{namespace.readlink() if namespace.is_symlink() else ''}"


def _is_abandoned(batch: Batch) -> bool:
    """Return whether the lease has expired, or its owner is a local process that has exited."""
    if not batch.owner or (batch.lease_until or 0) < time.time():
        return True
    host_id, process_id, _ = batch.owner.rsplit(" ", 2)
    return (
        host_id == _get_host_id()
        and Path("/proc/self").exists()
        and not Path("/proc", process_id).exists()
    )
