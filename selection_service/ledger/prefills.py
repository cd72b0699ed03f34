"""Queries on the objects that a model pre-filled on each pick."""

from collections.abc import Mapping
from typing import NamedTuple

from sqlalchemy import Connection, insert, select

from selection_service.ledger.annotations import Annotation
from selection_service.ledger.schema import picks, prefills


class Prefill(NamedTuple):
    """A predicted object that labellers receive for correction, and its confidence score."""

    annotation: Annotation
    score: float


def load_prefills(
    connection: Connection, *, batch_id: str | None = None, scene_id: int | None = None
) -> dict[str, list[Prefill]]:
    """Return the pre-filled objects by pick id, optionally of one batch and one scene."""
    query = select(prefills).join(picks)
    if batch_id is not None:
        query = query.where(picks.c.batch_id == batch_id)
    if scene_id is not None:
        query = query.where(picks.c.scene_id == scene_id)
    return {
        pick_id: [
            Prefill(Annotation(class_name, bytes.fromhex(wkb_hex)), score)
            for class_name, wkb_hex, score in objects
        ]
        for pick_id, objects in connection.execute(query)
    }


def insert_prefills(connection: Connection, prefills_by_pick: Mapping[str, list[Prefill]]) -> None:
    """Insert one row for each pick id, even if its list of pre-filled objects is empty."""
    rows = [
        {
            "pick_id": pick_id,
            "objects": [
                (class_name, wkb.hex(), score) for (class_name, wkb), score in pick_prefills
            ],
        }
        for pick_id, pick_prefills in prefills_by_pick.items()
    ]
    if rows:
        connection.execute(insert(prefills), rows)
