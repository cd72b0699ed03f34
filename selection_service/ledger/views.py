"""Read-only views that span several tables: the workspace status and the label snapshot."""

from collections import defaultdict
from typing import Any

from sqlalchemy import Column, ColumnElement, Connection, FromClause, func, select

from selection_service.ledger.database import ResponseFields, get_revision
from selection_service.ledger.label_records import load_objects
from selection_service.ledger.scenes import load_scenes
from selection_service.ledger.schema import (
    IS_CURRENT_RECORD,
    answers,
    batches,
    objects,
    picks,
    scenes,
)
from selection_service.ledger.settings import load_settings
from skysift_core.enums import PickKind, PickStatus, Split
from skysift_core.imagery.grid import Window
from skysift_core.snapshot import LabelledScene, ReviewedArea, Snapshot

_MAX_OPEN_BATCHES = 1000


def load_status(connection: Connection, since_revision: int = 0) -> ResponseFields:
    """Return the fields of `GetStatusResponse` that come from the ledger.

    "new_answers" counts the current label records of pool scenes after `since_revision`.
    """
    settings = load_settings(connection)
    if since_revision > get_revision(connection):  # The revision belongs to another ledger.
        since_revision = 0

    def count_rows(source: FromClause, *conditions: ColumnElement[bool]) -> int:
        query = select(func.count()).select_from(source).where(*conditions)
        return connection.execute(query).scalar_one()

    def count_tiles(*conditions: ColumnElement[bool]) -> int:
        query = select(func.coalesce(func.sum(scenes.c.tiles), 0)).where(*conditions)
        return int(connection.execute(query).scalar_one())

    def count_by_value(column: Column[Any]) -> dict[str, int]:
        rows = connection.execute(select(column, func.count()).group_by(column))
        return {str(value): row_count for value, row_count in rows}

    is_done = picks.c.status == PickStatus.DONE
    is_tile = picks.c.kind == PickKind.TILE
    scene_counts = count_by_value(scenes.c.split)
    done_tile_count = count_rows(picks.join(scenes), is_done, is_tile, ~scenes.c.reviewed)
    return {
        "scenes": sum(scene_counts.values()),
        "splits": scene_counts,
        "tiles": count_tiles(),
        "reviewed_tiles": count_tiles(scenes.c.reviewed) + done_tile_count,
        "reviewed_regions": count_rows(picks, is_done, ~is_tile),
        "pending": count_rows(picks, picks.c.status == PickStatus.PENDING),
        "new_answers": count_rows(
            answers.join(scenes),
            IS_CURRENT_RECORD,
            answers.c.revision > since_revision,
            scenes.c.split == Split.POOL,
        ),
        "open_batches": _load_open_batches(connection),
        "objects": dict.fromkeys(settings.classes, 0) | count_by_value(objects.c.class_name),
        "tile_size": settings.tile_size,
        "scale": settings.scale,
        "gsd": settings.gsd,
    }


def _load_open_batches(connection: Connection) -> list[ResponseFields]:
    """Return the id and pending count of each batch that has pending picks, the latest first."""
    query = (
        select(batches.c.id, func.count().label("pending"))
        .join(picks)
        .where(picks.c.status == PickStatus.PENDING)
        .group_by(batches.c.number)
        .order_by(batches.c.number.desc())
        .limit(_MAX_OPEN_BATCHES)
    )
    return [dict(row) for row in connection.execute(query).mappings()]


def load_snapshot(connection: Connection) -> Snapshot:
    """Return every labelled scene with its reviewed areas and merged objects."""
    settings = load_settings(connection)
    areas_by_scene = defaultdict(list)
    for row in connection.execute(select(answers).where(IS_CURRENT_RECORD).order_by(answers.c.id)):
        if row.area:
            # An area that was reviewed as empty before any class existed is empty of all classes.
            classes = tuple(row.classes or settings.classes)
            areas_by_scene[row.scene_id].append(ReviewedArea(Window(*row.area), classes, row.kind))
    objects_by_scene = load_objects(connection)
    labelled_scenes = [
        LabelledScene(
            stored_scene.scene, areas_by_scene[stored_scene.id], objects_by_scene[stored_scene.id]
        )
        for stored_scene in load_scenes(connection, labelled_only=True)
    ]
    return Snapshot(
        revision=get_revision(connection),
        tile_size=settings.tile_size,
        scale=settings.scale,
        classes=settings.classes,
        scenes=labelled_scenes,
        gsd=settings.gsd,
    )
