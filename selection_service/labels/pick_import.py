"""Import of the labels and review statuses of picks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cache

from selection_service.labels.classes import (
    ResolvedClasses,
    build_ignored_class_notes,
    normalise_class_name,
    resolve_classes,
)
from selection_service.labels.pick_assignment import PickAssigner
from selection_service.labels.prefill_matching import PrefillMatcher
from selection_service.labels.record_builder import LabelRecordBuilder
from selection_service.labels.record_storage import store_records
from selection_service.labels.resolution import LabelResolution, resolve_labels
from selection_service.labels.scene_index import ResolvedLabel
from selection_service.labels.submission import Submission
from selection_service.ledger.annotations import Annotation
from selection_service.ledger.batches import get_finished_batch
from selection_service.ledger.database import Connection, ResponseFields
from selection_service.ledger.label_records import (
    LabelRecord,
    load_current_records,
    load_imported_scene_ids,
)
from selection_service.ledger.picks import (
    Pick,
    load_picks,
    load_unreleased_picks,
    update_pick_statuses,
)
from selection_service.ledger.prefills import load_prefills
from selection_service.ledger.scenes import load_scenes
from selection_service.ledger.settings import load_settings, save_settings
from skysift_core.enums import PickStatus, Split
from skysift_core.errors import (
    EmptyImportError,
    InvalidOptionError,
    UnmatchedLabelsError,
)

type _AnnotationsByTarget = dict[tuple[int, str], list[Annotation]]
"""Annotations by scene id and pick id. The pick id is "" if the label names no pick."""


@dataclass
class ImportLabelsCommand:
    """The arguments of `import_labels`.

    Attributes:
        submission: The label file.
        batch_id: The batch that the file covers, or "" for all batches.
        all_reviewed: Whether all pending picks of the batch become done.
        replace: Whether previous annotations that the file lacks are withdrawn.
        reviews: The status that the labellers gave each pick, by pick id.
    """

    submission: Submission
    batch_id: str = ""
    all_reviewed: bool = False
    replace: bool = False
    reviews: dict[str, PickStatus] = field(default_factory=dict)


@dataclass(frozen=True)
class _Review:
    """The result of reconciling a file with the picks' statuses and pre-filled objects.

    Attributes:
        statuses: The status of each covered pick after the import, by pick id.
        changed_statuses: The entries of `statuses` that differ from the ledger.
        stale_pick_ids: The picks whose state in the file is older than in the ledger.
        confirmed_labels: The labels to import.
        unconfirmed_count: The number of pre-filled objects that no labeller confirmed.
    """

    statuses: dict[str, PickStatus]
    changed_statuses: dict[str, PickStatus]
    stale_pick_ids: set[str]
    confirmed_labels: list[ResolvedLabel]
    unconfirmed_count: int


def import_labels(connection: Connection, command: ImportLabelsCommand) -> ResponseFields:
    """Store the labels and pick statuses of `command`, and return `SubmitLabelsResponse` fields.

    The caller must roll back the write transaction of `connection` if this raises.
    """
    submission = command.submission
    pool_scenes = load_scenes(connection, splits=[Split.POOL])
    held_out_scenes = load_scenes(connection, splits=[Split.VALIDATION, Split.TEST])
    pool_scene_ids = {stored_scene.id for stored_scene in pool_scenes}
    # The scene of a released pick may have moved to a held-out split since.
    picks = [
        pick for pick in _load_covered_picks(connection, command) if pick.scene_id in pool_scene_ids
    ]
    resolution = resolve_labels(submission, pool_scenes, held_out_scenes, picks)
    _require_all_labels_matched(submission, resolution)
    review = _reconcile_review(connection, command, picks, resolution)

    settings = load_settings(connection)
    previous_class_count = len(settings.classes)
    classes = resolve_classes(
        settings, submission, [resolved.label for resolved in review.confirmed_labels]
    )
    save_settings(connection, settings)
    annotations_by_target = _group_by_target(review.confirmed_labels, classes)
    if not annotations_by_target and not command.replace:
        _require_reviewed_pick(submission, review)

    builder = _collect_annotations(
        connection, command, picks, review, classes, annotations_by_target
    )
    if command.batch_id and annotations_by_target and not _has_pick_annotation(builder, picks):
        _reject_labels_of_other_batches(connection, command, annotations_by_target)
    records = _build_records(connection, builder, picks)
    update_pick_statuses(connection, review.changed_statuses)
    has_new_records = store_records(
        connection, builder.previous_records, records, submission.source
    )

    status_counts = Counter(review.statuses.values())
    class_counts = Counter(
        annotation.class_name
        for annotations in annotations_by_target.values()
        for annotation in annotations
    )
    return {
        "done": status_counts[PickStatus.DONE],
        "skipped": status_counts[PickStatus.SKIPPED],
        "pending": status_counts[PickStatus.PENDING],
        "objects": class_counts.total(),
        "objects_by_class": class_counts,
        "new_classes": settings.classes[previous_class_count:],
        "changed": has_new_records or bool(review.changed_statuses),
        "notes": [
            *_build_notes(command, review, builder, resolution.listed_chip_names),
            *build_ignored_class_notes(len(review.confirmed_labels) - class_counts.total()),
            *submission.get_notes(),
        ],
    }


def _load_covered_picks(connection: Connection, command: ImportLabelsCommand) -> list[Pick]:
    """Return the picks of the command's batch, or of all batches if it names none."""
    if command.batch_id:
        get_finished_batch(connection, command.batch_id)
    elif command.all_reviewed:
        raise InvalidOptionError("`all_reviewed` applies to one batch; set `batch`")
    picks = load_picks(connection, batch_id=command.batch_id or None)
    if unknown_ids := command.reviews.keys() - {pick.id for pick in picks}:
        raise UnmatchedLabelsError(
            f"a status is given for {min(unknown_ids)!r}, which is not a pick of this batch; "
            "check `batch`"
        )
    return picks


def _require_all_labels_matched(submission: Submission, resolution: LabelResolution) -> None:
    if not resolution.unmatched_labels:
        return
    label = resolution.unmatched_labels[0]
    if name := label.image or label.pick or label.scene:
        message = (
            f"{name!r} is neither a pick of this batch nor a pool scene; "
            "correct the name or `batch`"
        )
    else:
        message = (
            "the geometry lies outside every pool scene; "
            "check the CRS, and that longitude comes first"
        )
    if other_count := len(resolution.unmatched_labels) - 1:
        message += f" ({other_count} more label(s) are unmatched)"
    raise submission.build_error(UnmatchedLabelsError, message, label)


def _reconcile_review(
    connection: Connection,
    command: ImportLabelsCommand,
    picks: list[Pick],
    resolution: LabelResolution,
) -> _Review:
    """Determine the picks' new statuses, and which labels the labellers confirmed."""
    prefills = load_prefills(connection)
    all_picks = load_picks(connection) if prefills else []
    matcher = PrefillMatcher(
        resolution.resolved_labels, all_picks, prefills, command.submission.classes
    )
    edited_pick_ids = matcher.find_edited_pick_ids() - resolution.partly_reviewed_pick_ids
    statuses = {
        pick.id: _compute_status(pick, command, is_edited=pick.id in edited_pick_ids)
        for pick in picks
    }

    # A copy of the batch from before a pick was done must not undo that pick's corrections.
    is_stored = _create_stored_label_predicate(connection)
    stale_pick_ids = set() if command.replace else matcher.find_stale_pick_ids(is_stored)
    if not (command.replace or command.all_reviewed):
        stale_pick_ids |= {
            pick.id
            for pick in picks
            if pick.status == PickStatus.DONE
            and prefills.get(pick.id)
            and command.reviews.get(pick.id) == PickStatus.PENDING
        }
    done_pick_ids = {
        pick.id for pick in all_picks if statuses.get(pick.id, pick.status) == PickStatus.DONE
    }
    confirmed_labels = matcher.filter_confirmed_labels(done_pick_ids, stale_pick_ids, is_stored)
    return _Review(
        statuses=statuses,
        changed_statuses={
            pick.id: statuses[pick.id] for pick in picks if statuses[pick.id] != pick.status
        },
        stale_pick_ids=stale_pick_ids,
        confirmed_labels=confirmed_labels,
        unconfirmed_count=len(resolution.resolved_labels) - len(confirmed_labels),
    )


def _compute_status(pick: Pick, command: ImportLabelsCommand, *, is_edited: bool) -> PickStatus:
    """Return the status of `pick` after the import. `is_edited` says that its chip was edited."""
    status = command.reviews.get(pick.id, PickStatus.PENDING)
    if status not in (PickStatus.DONE, PickStatus.SKIPPED):
        status = pick.status
    if status == PickStatus.PENDING and command.all_reviewed:
        return PickStatus.DONE
    if status in (PickStatus.PENDING, PickStatus.RELEASED) and is_edited:
        return PickStatus.DONE
    if status == PickStatus.SKIPPED and pick.status == PickStatus.RELEASED:
        return PickStatus.RELEASED
    return status


def _create_stored_label_predicate(connection: Connection) -> Callable[[ResolvedLabel], bool]:
    """Return a predicate for labels that a current record has. It loads each scene on demand."""

    @cache
    def load_annotation_keys(scene_id: int) -> set[tuple[str, bytes]]:
        return {
            (normalise_class_name(class_name), wkb)
            for record in load_current_records(connection, scene_id).values()
            for class_name, wkb in record.annotations
        }

    def is_stored(resolved: ResolvedLabel) -> bool:
        key = normalise_class_name(resolved.label.class_name), resolved.wkb
        return key in load_annotation_keys(resolved.scene_id)

    return is_stored


def _group_by_target(labels: list[ResolvedLabel], classes: ResolvedClasses) -> _AnnotationsByTarget:
    """Convert `labels` to annotations, dropping those of ignored classes."""
    annotations_by_target: _AnnotationsByTarget = defaultdict(list)
    for label, scene_id, wkb, pick, _ in labels:
        if class_name := classes.workspace_names[label.class_name]:
            pick_id = pick.id if pick else ""
            annotations_by_target[scene_id, pick_id].append(Annotation(class_name, wkb))
    return annotations_by_target


def _require_reviewed_pick(submission: Submission, review: _Review) -> None:
    """Reject a file without objects unless at least one pick is done or skipped."""
    if {PickStatus.DONE, PickStatus.SKIPPED}.intersection(review.statuses.values()):
        return
    cause = "there are no objects"
    if review.unconfirmed_count:
        cause += f" except {review.unconfirmed_count} that a model pre-filled"
    raise submission.build_error(
        EmptyImportError,
        f"{cause}, and no pick is marked done or skipped; "
        "set the picks' 'status' property, or set `all_reviewed`",
    )


def _collect_annotations(
    connection: Connection,
    command: ImportLabelsCommand,
    picks: list[Pick],
    review: _Review,
    classes: ResolvedClasses,
    annotations_by_target: _AnnotationsByTarget,
) -> LabelRecordBuilder:
    """Return a builder with all annotations, and the records of every scene that may change."""
    scene_ids = {scene_id for scene_id, _ in annotations_by_target} | load_imported_scene_ids(
        connection, batch_id=command.batch_id or None
    )
    scene_ids |= {pick.scene_id for pick in picks if pick.id in review.changed_statuses}
    previous_records = {
        scene_id: load_current_records(connection, scene_id) for scene_id in scene_ids
    }
    builder = LabelRecordBuilder(
        batch_id=command.batch_id,
        replace=command.replace,
        classes=classes,
        statuses=review.statuses,
        previous_records=previous_records,
        assigner=PickAssigner(picks, review.statuses, previous_records),
        stale_pick_ids=review.stale_pick_ids,
    )
    for (scene_id, pick_id), annotations in annotations_by_target.items():
        if pick_id:
            builder.add_pick_annotations(pick_id, annotations)
        else:
            builder.add_scene_annotations(scene_id, annotations)
    return builder


def _has_pick_annotation(builder: LabelRecordBuilder, picks: list[Pick]) -> bool:
    """Return whether one of `picks` has an annotation that does not come from another batch."""
    scene_ids = {pick.id: pick.scene_id for pick in picks}
    return any(
        pick_id in builder.named_pick_ids
        or not builder.assigner.is_stored_in_other_batch(scene_ids[pick_id], annotation)
        for pick_id, annotations in builder.annotations_by_pick.items()
        for annotation in annotations
    )


def _reject_labels_of_other_batches(
    connection: Connection,
    command: ImportLabelsCommand,
    annotations_by_target: _AnnotationsByTarget,
) -> None:
    """Raise `UnmatchedLabelsError` if every annotation is on a chip of another batch.

    Importing the labels of another round would turn all picks of this round into background.
    """
    other_picks = [
        pick for pick in load_unreleased_picks(connection) if pick.batch_id != command.batch_id
    ]
    statuses = {pick.id: pick.status for pick in other_picks}
    assigner = PickAssigner(other_picks, statuses, previous_records={})
    if all(
        assigner.find_picks_showing(scene_id, annotation)
        for (scene_id, _), annotations in annotations_by_target.items()
        for annotation in annotations
    ):
        raise command.submission.build_error(
            UnmatchedLabelsError,
            "all objects lie on picks of other batches; "
            "correct `batch`, or import a file with no objects if this batch has none",
        )


def _build_records(
    connection: Connection, builder: LabelRecordBuilder, picks: list[Pick]
) -> list[LabelRecord]:
    """Return the records of the picks and unassigned annotations on every affected scene."""
    classes_by_batch = {
        batch_id: get_finished_batch(connection, batch_id).classes or []
        for batch_id in {pick.batch_id for pick in picks}
    }
    pick_records = [
        builder.build_pick_record(pick, classes_by_batch[pick.batch_id])
        for pick in picks
        if pick.scene_id in builder.previous_records
    ]
    return [*pick_records, *map(builder.build_unassigned_record, builder.previous_records)]


def _build_notes(
    command: ImportLabelsCommand,
    review: _Review,
    builder: LabelRecordBuilder,
    listed_pick_ids: Collection[str],
) -> list[str]:
    statuses = review.statuses
    notes = builder.updater.get_notes("set `replace` to withdraw them")
    if count := review.unconfirmed_count:
        notes.append(f"{count} pre-filled object(s) were not confirmed, and were ignored")
    if count := len(review.stale_pick_ids & statuses.keys()):
        notes.append(
            f"{count} pick(s) were already done and keep their objects, because this file looks "
            "older; set `replace` to import it anyway"
        )
    if count := sum(
        len(annotations)
        for pick_id, annotations in builder.annotations_by_pick.items()
        if statuses[pick_id] != PickStatus.DONE
    ):
        notes.append(
            f"{count} object(s) lie on picks that are not done, and count as positives only; "
            "set the picks' 'status' property to done, or set `all_reviewed`"
        )
    if count := sum(map(len, builder.unassigned_by_scene.values())):
        notes.append(f"{count} object(s) lie on no open pick, and count as positives only")
    released_count = sum(status == PickStatus.RELEASED for status in statuses.values())
    if command.all_reviewed and released_count:
        notes.append(
            f"{released_count} pick(s) were released, and stay released unless their 'status' "
            "property is set to done"
        )
    unlisted_count = sum(
        status == PickStatus.DONE and pick_id not in listed_pick_ids
        for pick_id, status in review.changed_statuses.items()
    )
    if listed_pick_ids and unlisted_count:
        notes.append(
            f"{unlisted_count} pick(s) whose chips this file does not list now count as done"
        )
    return notes
