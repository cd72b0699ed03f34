"""Construction of an import's label records from its annotations and the previous records."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from selection_service.labels.classes import ResolvedClasses
from selection_service.labels.pick_assignment import PickAssigner
from selection_service.labels.updates import AnnotationUpdater, compute_match_mask
from selection_service.ledger.annotations import Annotation
from selection_service.ledger.label_records import (
    LabelRecord,
    RecordsByScene,
    format_unassigned_slot,
)
from selection_service.ledger.picks import Pick
from skysift_core.enums import PickStatus


@dataclass(kw_only=True)
class LabelRecordBuilder:
    """Collects all annotations of a file, and then builds a record for each pick and scene.

    Attributes:
        batch_id: The batch that the import covers, or "" for all batches.
        replace: Whether previous annotations that the file lacks are withdrawn.
        classes: The file's classes.
        statuses: The status of each covered pick after the import, by pick id.
        previous_records: The records of the affected scenes before the import.
        assigner: The index of the covered picks.
        stale_pick_ids: The picks whose state in the file is older than in the ledger.
        annotations_by_pick: The collected annotations, by pick id.
        unassigned_by_scene: The collected annotations that match no pick, by scene id.
        named_pick_ids: The picks that a label names, directly or through its chip.
        updater: The counts of withdrawn and kept annotations.
    """

    batch_id: str
    replace: bool
    classes: ResolvedClasses
    statuses: Mapping[str, PickStatus]
    previous_records: RecordsByScene
    assigner: PickAssigner
    stale_pick_ids: set[str]
    annotations_by_pick: dict[str, list[Annotation]] = field(default_factory=dict)
    unassigned_by_scene: dict[int, list[Annotation]] = field(default_factory=dict)
    named_pick_ids: set[str] = field(default_factory=set)
    updater: AnnotationUpdater = field(default_factory=AnnotationUpdater)

    def add_pick_annotations(self, pick_id: str, annotations: list[Annotation]) -> None:
        """Collect `annotations` whose labels name the pick."""
        self.named_pick_ids.add(pick_id)
        self.annotations_by_pick.setdefault(pick_id, []).extend(annotations)

    def add_scene_annotations(self, scene_id: int, annotations: list[Annotation]) -> None:
        """Collect `annotations` whose labels name no pick, assigning each by its location."""
        unassigned_slot = format_unassigned_slot(self.batch_id)
        pick_ids = self.assigner.assign_picks(scene_id, annotations)
        for annotation, pick_id in zip(annotations, pick_ids, strict=True):
            if pick_id:
                self.annotations_by_pick.setdefault(pick_id, []).append(annotation)
            elif self.assigner.get_stored_slot(scene_id, annotation) in (None, unassigned_slot):
                # One in another slot is from a previous round, in a layer that grows each round.
                self.unassigned_by_scene.setdefault(scene_id, []).append(annotation)

    def build_pick_record(self, pick: Pick, batch_classes: list[str]) -> LabelRecord:
        """Return the record of `pick`. `batch_classes` existed when the pick was selected."""
        empty_record = LabelRecord(pick.scene_id, pick.id)
        previous = self.previous_records[pick.scene_id].get(pick.id, empty_record)
        new_annotations = self.annotations_by_pick.get(pick.id, [])
        is_labelled = pick.id in self.named_pick_ids or (
            bool(new_annotations) and not self._is_labelled_incidentally(pick, previous)
        )
        if self.replace and self.batch_id:
            replaced_classes = {annotation.class_name for annotation in previous.annotations}
        elif is_labelled and pick.id not in self.stale_pick_ids:
            replaced_classes = self.classes.covered
        else:
            replaced_classes = set()
        annotations = self.updater.apply_update(
            previous.annotations, new_annotations, replaced_classes
        )
        record = LabelRecord(
            scene_id=pick.scene_id,
            slot=pick.id,
            chip=pick.chip,
            batch_id=pick.batch_id,
            annotations=annotations,
            kind=pick.kind,
        )
        if self.statuses[pick.id] == PickStatus.DONE:
            reviewed_classes = {annotation.class_name for annotation in annotations}
            reviewed_classes.update(previous.classes)
            if not previous.area:
                reviewed_classes.update(self.classes.covered)
                if not self.classes.is_declared:
                    reviewed_classes.update(batch_classes)
            record.area = pick.area
            record.classes = sorted(reviewed_classes)
        return record

    def build_unassigned_record(self, scene_id: int) -> LabelRecord:
        """Return the record of annotations that match no pick, which accumulate across imports."""
        slot = format_unassigned_slot(self.batch_id)
        previous = self.previous_records[scene_id].get(slot, LabelRecord(scene_id, slot))
        replaced_classes = set()
        if self.replace:
            replaced_classes = {annotation.class_name for annotation in previous.annotations}
        annotations = self.updater.apply_update(
            previous.annotations, self.unassigned_by_scene.get(scene_id, []), replaced_classes
        )
        return LabelRecord(scene_id, slot, batch_id=self.batch_id or None, annotations=annotations)

    def _is_labelled_incidentally(self, pick: Pick, previous: LabelRecord) -> bool:
        """Return whether the new annotations of `pick` were all drawn on its neighbours' chips.

        Such annotations do not withdraw the previous ones. If they match more than half of the
        previous annotations, the file is taken to contain the pick itself.
        """
        new_annotations = self.annotations_by_pick[pick.id]
        if not previous.annotations:
            return False
        matched_count = compute_match_mask(previous.annotations, new_annotations).sum()
        if 2 * matched_count > len(previous.annotations):
            return False
        adds_no_object = bool(compute_match_mask(new_annotations, previous.annotations).all())

        def is_labelled_in_file(neighbour: Pick) -> bool:
            if neighbour.id in self.annotations_by_pick:
                return True
            is_done = self.statuses[neighbour.id] == PickStatus.DONE
            return is_done and (neighbour.status != PickStatus.DONE or adds_no_object)

        return all(
            any(
                is_labelled_in_file(neighbour)
                for neighbour in self.assigner.find_picks_showing(pick.scene_id, annotation)
                if neighbour != pick
            )
            for annotation in new_annotations
        )
