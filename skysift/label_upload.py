"""Uploading a label file to the selection service, with new scenes or for a batch's picks."""

import os
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path

from skysift.connection import Connection
from skysift.formats.readers.dispatch import read_labels
from skysift.formats.readers.geojson import read_pick_statuses
from skysift.formats.readers.label_file import LabelOptions
from skysift.formats.writers.batch_directory import BatchDirectory, resolve_batch_id
from skysift.message_conversion import to_result
from skysift.request_streams import build_path_messages, build_review_messages
from skysift.results import AddResult, ImportResult
from skysift_core.enums import PickStatus
from skysift_core.errors import InvalidOptionError, InvalidPathError
from skysift_core.imagery.rasters import SCENE_SUFFIXES
from skysift_core.imagery.storage import is_on_s3
from skysift_core.v1 import selection_pb2 as pb

# QGIS edits this file inside the batch directory.
_GEOPACKAGE_FILE_NAME = "batch.gpkg"
# CVAT and Label Studio read these files, and export the labels to another one.
_TOOL_INPUT_FILE_NAMES = ("annotations.json", "tasks.json")

type _BatchReference = str | os.PathLike[str]


def add_scenes(
    connection: Connection,
    header: pb.AddScenesRequest,
    scene_paths: list[str],
    label_path: Path | None,
    label_options: LabelOptions,
) -> AddResult:
    """Call `AddScenes` with the options in `header`, absolute `scene_paths` and their labels."""
    messages: Iterable[pb.AddScenesRequest] = [header, *build_path_messages("paths", scene_paths)]
    label_file = None
    if label_path:
        is_single_scene = len(scene_paths) == 1 and _is_scene_file(scene_paths[0])
        only_scene = scene_paths[0] if is_single_scene else None
        label_file = read_labels(label_path, label_options, only_scene)
        if label_file.statuses:
            raise InvalidOptionError(
                f"{label_path} contains a batch's picks; import it instead of adding it with scenes"
            )
        mask_paths = [str(mask_path.absolute()) for mask_path in label_file.mask_paths]
        messages = chain(
            messages,
            build_path_messages("except_paths", mask_paths),
            (pb.AddScenesRequest(labels=labels) for labels in label_file.iter_messages()),
        )
    with connection.open_stub() as stub:
        result = to_result(AddResult, stub.AddScenes(iter(messages)))
    if label_file:
        result["notes"] = label_file.get_notes() + result["notes"]
    return result


def _is_scene_file(path: str) -> bool:
    # The client may lack the service's S3 credentials, so an S3 path is classified by its suffix.
    return path.lower().endswith(SCENE_SUFFIXES) if is_on_s3(path) else Path(path).is_file()


def import_labels(
    connection: Connection,
    header: pb.SubmitLabelsRequest,
    label_path: Path,
    batch: _BatchReference | None,
    label_options: LabelOptions,
) -> ImportResult:
    """Call `SubmitLabels` with the options in `header`, the pick statuses and the labels.

    `label_path` is a label file or a batch directory, and `batch` is a batch directory or id.
    """
    label_path, implied_batch = _locate_label_file(label_path)
    batch = batch or implied_batch
    header.batch = resolve_batch_id(batch) if batch else ""
    label_file = read_labels(label_path, label_options)
    directory_statuses: Mapping[str, str] = {}
    if batch and Path(batch).is_dir():
        directory_statuses = read_pick_statuses(BatchDirectory(Path(batch)).picks_path)
    # The label file takes precedence over the directory, unless it says "pending". That status is
    # still sent where nothing overrides it: it tells the service that the file may be an old copy.
    statuses = {
        **label_file.statuses,
        **_drop_pending(directory_statuses),
        **_drop_pending(label_file.statuses),
    }
    if header.all_reviewed and label_file.has_review_state:
        header.all_reviewed = False
        label_file.add_note(
            "`all_reviewed` is ignored, since the file records which tasks were submitted"
        )
    messages = chain(
        [header],
        build_review_messages(statuses),
        (pb.SubmitLabelsRequest(labels=labels) for labels in label_file.iter_messages()),
    )
    with connection.open_stub() as stub:
        result = to_result(ImportResult, stub.SubmitLabels(messages))
    result["notes"] = label_file.get_notes() + result["notes"]
    return result


def _locate_label_file(path: Path) -> tuple[Path, Path | None]:
    """Return the label file that `path` stands for, and the batch directory that it implies."""
    batch_directory = BatchDirectory(path)
    if batch_directory.exists():
        if (path / _GEOPACKAGE_FILE_NAME).exists():
            return path / _GEOPACKAGE_FILE_NAME, path
        if any((path / name).exists() for name in _TOOL_INPUT_FILE_NAMES):
            raise InvalidPathError(
                f"{path} is the input of the labelling tool; "
                f"import that tool's export, and set `batch` to {path}"
            )
        return batch_directory.picks_path, path
    if path.name == _GEOPACKAGE_FILE_NAME and BatchDirectory(path.parent).exists():
        return path, path.parent
    return path, None


def _drop_pending(statuses: Mapping[str, str]) -> dict[str, str]:
    return {pick_id: status for pick_id, status in statuses.items() if status != PickStatus.PENDING}
