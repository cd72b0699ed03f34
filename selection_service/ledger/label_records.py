"""Queries on label records as they were imported, and on the merged objects derived from them.

Records are stored in the table `answers`, and their annotations in the table `drawings`.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from sqlalchemy import Connection, Table, delete, insert, select, update

from selection_service.ledger.annotations import Annotation, decode_shapes, split_into_chunks
from selection_service.ledger.schema import IS_CURRENT_RECORD, answers, drawings, objects, picks
from skysift_core.enums import PickKind
from skysift_core.imagery.grid import Window
from skysift_core.snapshot import SceneObject

SCENE_SLOT = "scene"
"""The slot of the labels that were added with a whole scene."""


@dataclass
class LabelRecord:
    """The labels that one import gave to one pick or scene.

    Attributes:
        scene_id: The id of the scene.
        slot: A pick id, `SCENE_SLOT` or the result of `format_unassigned_slot`. A later record
            with the same scene and slot supersedes this one.
        area: The reviewed area, or None if the annotations are positives only.
        chip: The window of the pick's chip, if the slot is a pick.
        batch_id: The id of the batch that was labelled, if any.
        classes: The classes for which `area` was reviewed.
        annotations: The labelled objects, before merging with other records.
        kind: The kind of `area`.
        id: The row id, or 0 if the record was not loaded from the ledger.
    """

    scene_id: int
    slot: str
    area: Window | None = None
    chip: Window | None = None
    batch_id: str | None = None
    classes: list[str] = field(default_factory=list)
    annotations: list[Annotation] = field(default_factory=list)
    kind: PickKind = PickKind.TILE
    id: int = 0

    def is_equivalent(self, other: LabelRecord) -> bool:
        """Return whether `other` has the same area, classes and annotations, in any order."""
        return (
            self.area == other.area
            and set(self.classes) == set(other.classes)
            and set(self.annotations) == set(other.annotations)
        )


type RecordsByScene = dict[int, dict[str, LabelRecord]]
"""Current records by scene id and slot."""


def format_unassigned_slot(batch_id: str) -> str:
    """Return the slot of the annotations that were imported with `batch_id` but match no pick."""
    return f"strays {batch_id}"


def load_current_records(connection: Connection, scene_id: int) -> dict[str, LabelRecord]:
    """Return the scene's records that are not superseded, by slot and in insertion order."""
    conditions = answers.c.scene_id == scene_id, IS_CURRENT_RECORD
    annotation_query = (
        select(drawings.c.answer_id, drawings.c.class_name, drawings.c.wkb)
        .join(answers)
        .where(*conditions)
        .order_by(drawings.c.id)
    )
    annotations_by_record = _group_annotations(connection.execute(annotation_query))
    return {
        row.slot: LabelRecord(
            scene_id=scene_id,
            slot=row.slot,
            area=Window(*row.area) if row.area else None,
            chip=Window(*row.chip) if row.chip else None,
            batch_id=row.batch_id,
            classes=row.classes,
            annotations=annotations_by_record[row.id],
            kind=row.kind,
            id=row.id,
        )
        for row in connection.execute(select(answers).where(*conditions).order_by(answers.c.id))
    }


def load_ever_labelled_scene_ids(connection: Connection) -> set[int]:
    """Return the ids of the scenes that have a record, current or superseded."""
    return set(connection.scalars(select(answers.c.scene_id)))


def load_imported_scene_ids(connection: Connection, *, batch_id: str | None = None) -> set[int]:
    """Return the ids of the scenes that have a current record of the batch.

    Without `batch_id`, any record counts except one in `SCENE_SLOT`.
    """
    condition = answers.c.slot != SCENE_SLOT if batch_id is None else answers.c.batch_id == batch_id
    return set(connection.scalars(select(answers.c.scene_id).where(IS_CURRENT_RECORD, condition)))


def load_scene_ids_with_objects(connection: Connection) -> set[int]:
    """Return the ids of the scenes that have at least one object."""
    return set(connection.scalars(select(objects.c.scene_id).distinct()))


def load_objects(
    connection: Connection, *, scene_id: int | None = None, batch_id: str | None = None
) -> defaultdict[int, list[SceneObject]]:
    """Return merged objects by scene id: of all scenes, one scene, or the scenes of one batch."""
    query = select(objects.c.scene_id, objects.c.class_name, objects.c.wkb)
    if scene_id is not None:
        query = query.where(objects.c.scene_id == scene_id)
    if batch_id is not None:
        batch_scene_ids = select(picks.c.scene_id).where(picks.c.batch_id == batch_id)
        query = query.where(objects.c.scene_id.in_(batch_scene_ids))
    rows = connection.execute(query.order_by(objects.c.id))
    objects_by_scene = defaultdict[int, list[SceneObject]](list)
    for key, annotations in _group_annotations(rows).items():
        class_names = (annotation.class_name for annotation in annotations)
        shapes = decode_shapes(annotations)
        objects_by_scene[key] = list(map(SceneObject, class_names, shapes, strict=True))
    return objects_by_scene


def insert_record(connection: Connection, record: LabelRecord, source: str, revision: int) -> None:
    """Insert `record` and its annotations. `source` names the label file."""
    row = {
        "scene_id": record.scene_id,
        "batch_id": record.batch_id,
        "slot": record.slot,
        "area": record.area,
        "chip": record.chip,
        "classes": record.classes,
        "kind": record.kind,
        "source": source,
        "revision": revision,
    }
    record_id = connection.scalar(insert(answers).returning(answers.c.id), row)
    _insert_annotations(connection, drawings, record.annotations, answer_id=record_id)


def supersede_record(connection: Connection, record_id: int, revision: int) -> None:
    """Mark a record as superseded in `revision`. It stays in the ledger as history."""
    statement = update(answers).where(answers.c.id == record_id)
    connection.execute(statement.values(superseded_in=revision))


def replace_objects(
    connection: Connection, scene_id: int, merged_annotations: Sequence[Annotation]
) -> None:
    """Replace all of the scene's objects with `merged_annotations`."""
    connection.execute(delete(objects).where(objects.c.scene_id == scene_id))
    _insert_annotations(connection, objects, merged_annotations, scene_id=scene_id)


def _group_annotations(
    rows: Iterable[tuple[int, str, bytes]],
) -> defaultdict[int, list[Annotation]]:
    """Group rows of key, class name and WKB by their key."""
    annotations_by_key = defaultdict(list)
    for key, class_name, wkb in rows:
        annotations_by_key[key].append(Annotation(sys.intern(class_name), wkb))
    return annotations_by_key


def _insert_annotations(
    connection: Connection,
    table: Table,
    annotations: Sequence[Annotation],
    **foreign_keys: int | None,
) -> None:
    for chunk in split_into_chunks(annotations):
        rows = [{"class_name": class_name, "wkb": wkb, **foreign_keys} for class_name, wkb in chunk]
        connection.execute(insert(table), rows)
