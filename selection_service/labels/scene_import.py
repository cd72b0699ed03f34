"""Import of labels that are added together with their scenes, and cover them fully."""

from collections import Counter, defaultdict

from selection_service.labels.classes import build_ignored_class_notes, resolve_classes
from selection_service.labels.record_storage import store_records
from selection_service.labels.resolution import resolve_labels
from selection_service.labels.submission import Submission
from selection_service.labels.updates import AnnotationUpdater
from selection_service.ledger.annotations import Annotation
from selection_service.ledger.database import Connection, ResponseFields
from selection_service.ledger.label_records import SCENE_SLOT, LabelRecord, load_current_records
from selection_service.ledger.scenes import StoredScene, update_scenes
from selection_service.ledger.settings import Settings
from skysift_core.errors import UnmatchedLabelsError
from skysift_core.imagery.grid import Window

# A file covers a scene that it does not list if one label has this fraction of its area there. A
# smaller part is the label of an adjacent scene that extends across the edge.
_MIN_AREA_FRACTION_TO_REVIEW = 0.25
# The same threshold for a scene that is already reviewed, whose labels would be replaced.
_MIN_AREA_FRACTION_TO_REPLACE = 0.99


def import_scene_labels(
    connection: Connection,
    settings: Settings,
    submission: Submission,
    scenes: list[StoredScene],
    other_scenes: list[StoredScene],
) -> tuple[list[StoredScene], ResponseFields]:
    """Store the labels of `scenes`, and mark the scenes that the file covers as fully reviewed.

    Args:
        connection: An open write transaction.
        settings: The workspace settings, which receive new classes. The caller saves them.
        submission: The label file.
        scenes: The scenes that the request names.
        other_scenes: The workspace's remaining scenes, whose labels are ignored.

    Returns:
        The fully reviewed scenes that the file refers to, and fields of `AddScenesResponse`.
    """
    resolution = resolve_labels(submission, scenes, other_scenes, picks=[])
    resolved_labels = resolution.resolved_labels
    scene_ids = resolution.listed_scene_ids | {resolved.scene_id for resolved in resolved_labels}
    if not scene_ids:
        message = (
            f"no label lies on any of these scenes (such as {scenes[0].scene.name}); "
            "check the file's image names or CRS"
        )
        raise submission.build_error(
            UnmatchedLabelsError, "; ".join([message, *submission.get_notes()])
        )
    classes = resolve_classes(
        settings, submission, [resolved.label for resolved in resolved_labels]
    )
    annotations_by_scene = defaultdict(list)
    max_area_fractions = dict.fromkeys(resolution.listed_scene_ids, 1.0)
    for label, scene_id, wkb, _, area_fraction in resolved_labels:
        max_area_fractions[scene_id] = max(area_fraction, max_area_fractions.get(scene_id, 0))
        if class_name := classes.workspace_names[label.class_name]:
            annotations_by_scene[scene_id].append(Annotation(class_name, wkb))

    previous_records = {
        scene_id: load_current_records(connection, scene_id) for scene_id in scene_ids
    }
    updater = AnnotationUpdater()
    records, reviewed_scenes = [], []
    for stored_scene in scenes:
        scene_id = stored_scene.id
        if scene_id not in scene_ids:
            continue
        previous = previous_records[scene_id].get(SCENE_SLOT, LabelRecord(scene_id, SCENE_SLOT))
        threshold = _MIN_AREA_FRACTION_TO_REPLACE if previous.area else _MIN_AREA_FRACTION_TO_REVIEW
        is_covered = (
            max_area_fractions[scene_id] >= threshold
            and scene_id not in resolution.partly_reviewed_scene_ids
        )
        record = LabelRecord(scene_id, SCENE_SLOT, area=previous.area, classes=previous.classes)
        record.annotations = updater.apply_update(
            previous.annotations,
            annotations_by_scene[scene_id],
            replaced_classes=classes.covered if is_covered else (),
        )
        if is_covered:
            record.area = Window(0, 0, stored_scene.scene.width, stored_scene.scene.height)
            # The first review by a file that declares no classes applies to all of them.
            is_for_all_classes = not previous.area and not classes.is_declared
            assumed_classes = settings.classes if is_for_all_classes else previous.classes
            record.classes = sorted({*assumed_classes, *classes.covered})
        if record.area:
            reviewed_scenes.append(stored_scene)
        records.append(record)
    store_records(connection, previous_records, records, submission.source)
    update_scenes(connection, (stored_scene.id for stored_scene in reviewed_scenes), reviewed=True)

    class_counts = Counter(
        annotation.class_name
        for annotations in annotations_by_scene.values()
        for annotation in annotations
    )
    notes = updater.get_notes("a COCO file that lists their scene and class withdraws them")
    if partial_count := len(resolution.partly_reviewed_scene_ids & annotations_by_scene.keys()):
        notes.append(
            f"the labels cover only part of {partial_count} scene(s), and are positives only there"
        )
    notes += build_ignored_class_notes(len(resolved_labels) - class_counts.total())
    return reviewed_scenes, {
        "reviewed_scenes": len(reviewed_scenes),
        "unreviewed_scenes": len(scenes) - len(reviewed_scenes),
        "objects": class_counts.total(),
        "objects_by_class": class_counts,
        "labels_of_other_images": len(resolution.unmatched_labels),
        "notes": notes + submission.get_notes(),
    }
