"""Queries on scenes."""

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import Connection, bindparam, insert, select, update

from selection_service.ledger.schema import IS_CURRENT_RECORD, answers, picks, scenes
from skysift_core.enums import Split
from skysift_core.imagery.scene import Scene


@dataclass(frozen=True, kw_only=True, eq=False)
class StoredScene:
    """A scene with its state in the ledger. Instances compare and hash by identity.

    Attributes:
        id: The row id.
        scene: The raster's metadata.
        listed_path: The path as the user gave it, with symbolic links unresolved.
        reviewed: Whether the whole scene is a reviewed area.
        set_aside: Whether Skysift, rather than the user, moved it to the validation split.
    """

    id: int
    scene: Scene
    listed_path: str
    reviewed: bool = False
    set_aside: bool = False


def load_scenes(
    connection: Connection,
    *,
    splits: Collection[Split] | None = None,
    batch_id: str | None = None,
    reviewed_only: bool = False,
    labelled_only: bool = False,
    after_id: int = 0,
    limit: int | None = None,
) -> list[StoredScene]:
    """Return the scenes that pass all filters, in id order.

    Args:
        connection: An open transaction.
        splits: Keep the scenes of these splits.
        batch_id: Keep the scenes that have a pick in this batch.
        reviewed_only: Keep the fully reviewed scenes.
        labelled_only: Keep the scenes that have a current label record.
        after_id: Keep the scenes with a greater id, for pagination.
        limit: The maximum number of scenes to return.
    """
    query = select(scenes).where(scenes.c.id > after_id)
    if splits is not None:
        query = query.where(scenes.c.split.in_(splits))
    if batch_id is not None:
        batch_scene_ids = select(picks.c.scene_id).where(picks.c.batch_id == batch_id)
        query = query.where(scenes.c.id.in_(batch_scene_ids))
    if reviewed_only:
        query = query.where(scenes.c.reviewed)
    if labelled_only:
        query = query.where(scenes.c.id.in_(select(answers.c.scene_id).where(IS_CURRENT_RECORD)))
    rows = connection.execute(query.order_by(scenes.c.id).limit(limit))
    return [
        StoredScene(
            id=row["id"],
            scene=Scene.from_fields(row),
            listed_path=row["listed_path"],
            reviewed=row["reviewed"],
            set_aside=row["set_aside"],
        )
        for row in rows.mappings()
    ]


def insert_scenes(
    connection: Connection, new_scenes: list[StoredScene], native_tile_size: int
) -> None:
    """Insert `new_scenes`, each with its tile count at `native_tile_size`."""
    rows = [
        {
            **asdict(stored_scene.scene),
            "id": stored_scene.id,
            "listed_path": stored_scene.listed_path,
            "tiles": len(stored_scene.scene.get_grid(native_tile_size)),
        }
        for stored_scene in new_scenes
    ]
    if rows:
        connection.execute(insert(scenes), rows)


def update_scenes(connection: Connection, scene_ids: Iterable[int], **values: Any) -> None:
    """Set the columns in `values` on each scene in `scene_ids`."""
    rows = [{"scene_id": scene_id} for scene_id in scene_ids]
    if rows:
        statement = update(scenes).where(scenes.c.id == bindparam("scene_id")).values(values)
        connection.execute(statement, rows)
