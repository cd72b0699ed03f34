"""Storage of an import's label records, which keeps each scene's merged objects up to date."""

from collections import defaultdict
from collections.abc import Iterable

from selection_service.labels.merging import AnnotationGroup, build_whole_objects
from selection_service.ledger.database import Connection, increment_revision
from selection_service.ledger.label_records import (
    LabelRecord,
    RecordsByScene,
    insert_record,
    replace_objects,
    supersede_record,
)


def store_records(
    connection: Connection,
    previous_records: RecordsByScene,
    new_records: Iterable[LabelRecord],
    source: str,
) -> bool:
    """Store the `new_records` that differ from `previous_records`, and return whether any does.

    Each one supersedes the previous record in its slot. One with neither an area nor annotations
    leaves the slot empty. `source` names the label file.
    """
    changed_by_scene: defaultdict[int, list[LabelRecord]] = defaultdict(list)
    for record in new_records:
        empty_record = LabelRecord(record.scene_id, record.slot, classes=record.classes)
        previous = previous_records[record.scene_id].get(record.slot, empty_record)
        if not record.is_equivalent(previous):
            changed_by_scene[record.scene_id].append(record)
    if not changed_by_scene:
        return False

    revision = increment_revision(connection)
    for scene_id, changed_records in changed_by_scene.items():
        current_records = dict(previous_records[scene_id])
        for record in changed_records:
            if superseded := current_records.pop(record.slot, None):
                supersede_record(connection, superseded.id, revision)
            if record.area or record.annotations:
                record.annotations = list(dict.fromkeys(record.annotations))
                insert_record(connection, record, source, revision)
                current_records[record.slot] = record
        groups = [
            AnnotationGroup(record.annotations, record.area, record.chip, record.kind)
            for record in current_records.values()
        ]
        replace_objects(connection, scene_id, build_whole_objects(groups))
    return True
