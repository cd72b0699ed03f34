"""Queries on batches. A batch's row also records the selection operation that produces it."""

import time
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, insert, select, update

from selection_service.ledger.schema import batches
from skysift_core.enums import BatchState
from skysift_core.errors import BatchNotFoundError


@dataclass(frozen=True)
class Batch:
    """A row of the `batches` table.

    Attributes:
        number: The sequence number, which increases in creation order.
        id: The batch id.
        arguments: The fields of the `SelectionOptions`.
        state: The state of the selection operation.
        owner: The owner of the lease on the operation.
        lease_until: The Unix time at which the lease expires.
        progress: The stage name, the done count and the total count.
        outcome: The batch description if finished, the error if failed, and the pinned model
            version while running.
        classes: The workspace's classes at the time of selection.
    """

    number: int
    id: str
    arguments: dict[str, Any]
    state: BatchState
    owner: str | None
    lease_until: float | None
    progress: list[Any] | None
    outcome: dict[str, Any] | None
    classes: list[str] | None


def find_batch(connection: Connection, batch_id: str) -> Batch | None:
    """Return the batch in any state, or None if it does not exist."""
    row = connection.execute(select(batches).where(batches.c.id == batch_id)).mappings().first()
    return Batch(**row) if row else None


def get_finished_batch(connection: Connection, batch_id: str) -> Batch:
    """Return the batch, or raise `BatchNotFoundError` unless its selection has finished."""
    batch = find_batch(connection, batch_id)
    if batch is None or batch.state != BatchState.FINISHED:
        raise BatchNotFoundError(
            f"this workspace has no finished batch {batch_id[:64]!r}; "
            "check the workspace or server, or repeat the selection request"
        )
    return batch


def get_latest_batch_id(connection: Connection) -> str:
    """Return the id of the most recent finished batch, or "" if there is none."""
    query = select(batches.c.id).where(batches.c.state == BatchState.FINISHED)
    return connection.scalar(query.order_by(batches.c.number.desc()).limit(1)) or ""


def load_batch_models(connection: Connection) -> dict[str, str | None]:
    """Return the model reference that each batch was selected with, by batch id."""
    rows = connection.execute(select(batches.c.id, batches.c.outcome))
    return {batch_id: outcome.get("model") for batch_id, outcome in rows if outcome}


def load_running_progress(connection: Connection) -> list[tuple[str, int, int]]:
    """Return the stage, done count and total of each selection whose lease has not expired."""
    query = select(batches.c.progress).where(
        batches.c.state == BatchState.RUNNING, batches.c.lease_until > time.time()
    )
    rows = (progress or ("", 0, 0) for progress in connection.scalars(query))
    return [(stage, done_count, total_count) for stage, done_count, total_count in rows]


def insert_batch(connection: Connection, batch_id: str, arguments: dict[str, Any]) -> None:
    """Insert a running batch that has no lease yet."""
    connection.execute(
        insert(batches).values(id=batch_id, arguments=arguments, state=BatchState.RUNNING)
    )


def update_batch(connection: Connection, batch_id: str, /, **values: Any) -> None:
    """Set the columns in `values`, regardless of the batch's state and lease."""
    connection.execute(update(batches).where(batches.c.id == batch_id).values(values))


def update_leased_batch(
    connection: Connection, batch_id: str, lease_owner: str, /, **values: Any
) -> bool:
    """Set the columns in `values` if the batch is running under the lease of `lease_owner`.

    Return False if the batch was cancelled or its lease passed to another owner.
    """
    statement = update(batches).where(
        batches.c.id == batch_id,
        batches.c.owner == lease_owner,
        batches.c.state == BatchState.RUNNING,
    )
    return bool(connection.execute(statement.values(values)).rowcount)
