"""Queries on picks."""

from collections.abc import Mapping
from dataclasses import dataclass

from sqlalchemy import Connection, bindparam, insert, select, update

from selection_service.ledger.schema import picks
from skysift_core.enums import PickKind, PickStatus
from skysift_core.imagery.grid import Window


@dataclass(frozen=True)
class Pick:
    """An area that was selected for labelling.

    Attributes:
        id: The pick id, which is also the file stem of its chip.
        batch_id: The id of its batch.
        scene_id: The id of its scene.
        area: The window to label, in scene pixels.
        chip: `area` plus a margin of context.
        rank: The position in the batch, from 1.
        score: The strategy's score.
        reason: The strategy's explanation, for display.
        kind: Whether `area` is a tile, a region or a box.
        cost: The amount of budget that it consumes.
        status: The review status.
    """

    id: str
    batch_id: str
    scene_id: int
    area: Window
    chip: Window
    rank: int
    score: float
    reason: str
    kind: PickKind
    cost: int
    status: PickStatus = PickStatus.PENDING


def load_picks(
    connection: Connection,
    *,
    batch_id: str | None = None,
    include_released: bool = True,
    after_rank: int = 0,
    limit: int | None = None,
) -> list[Pick]:
    """Return the picks of one batch, or of all batches, ordered by batch id and rank."""
    query = select(picks).where(picks.c.rank > after_rank)
    if batch_id is not None:
        query = query.where(picks.c.batch_id == batch_id)
    if not include_released:
        query = query.where(picks.c.status != PickStatus.RELEASED)
    query = query.order_by(picks.c.batch_id, picks.c.rank).limit(limit)
    return [
        Pick(**{**row, "area": Window(*row["area"]), "chip": Window(*row["chip"])})
        for row in connection.execute(query).mappings()
    ]


def load_unreleased_picks(connection: Connection) -> list[Pick]:
    """Return the picks of all batches whose areas are excluded from the pool."""
    return load_picks(connection, include_released=False)


def insert_picks(connection: Connection, new_picks: list[Pick]) -> None:
    """Insert `new_picks`, which must not be empty."""
    connection.execute(insert(picks), [vars(pick) for pick in new_picks])


def update_pick_statuses(connection: Connection, statuses: Mapping[str, PickStatus]) -> None:
    """Set the status of each pick in `statuses`, which is keyed by pick id."""
    rows = [{"pick_id": pick_id, "status": status} for pick_id, status in statuses.items()]
    if rows:
        connection.execute(update(picks).where(picks.c.id == bindparam("pick_id")), rows)


def release_picks(connection: Connection, batch_id: str) -> int:
    """Release the batch's pending and skipped picks, and return their count."""
    statement = update(picks).where(
        picks.c.batch_id == batch_id,
        picks.c.status.in_([PickStatus.PENDING, PickStatus.SKIPPED]),
    )
    return connection.execute(statement.values(status=PickStatus.RELEASED)).rowcount
