"""Batch writer for CVAT: a COCO dataset of the chips, and the label specification for a task."""

import json
import zipfile

from skysift.formats.registry import BATCH_FORMATS
from skysift.formats.writers.batch_export import BatchExport
from skysift.formats.writers.coco import CocoImage, write_coco
from skysift.results import PickResult
from skysift_core.runtime.atomic_write import open_atomic_path, write_atomically

_FILE_NAMES = BATCH_FORMATS["cvat"].file_names


def write_cvat(export: BatchExport) -> None:
    """Write the annotations, the label specification and a zip with the chips, where missing."""
    annotations_path, labels_path, archive_path = (export.directory / name for name in _FILE_NAMES)
    if not labels_path.exists():
        specification = [{"name": name, "type": "any", "attributes": []} for name in export.classes]
        write_atomically(labels_path, json.dumps(specification, indent=1).encode())
    if not annotations_path.exists():
        images = [_build_image(export, pick) for pick in export.picks]
        with open_atomic_path(annotations_path) as temp_path, temp_path.open("w") as stream:
            write_coco(stream, export.classes, images)
    if not archive_path.exists():
        with (
            open_atomic_path(archive_path) as temp_path,
            zipfile.ZipFile(temp_path, "w") as archive,
        ):
            archive.write(annotations_path, "annotations/instances_default.json")
            for pick in export.picks:
                archive.write(export.directory / pick["chip"], f"images/default/{pick['id']}.png")


def _build_image(export: BatchExport, pick: PickResult) -> CocoImage:
    fields = {
        "file_name": f"{pick['id']}.png",
        "width": pick["chip_width"],
        "height": pick["chip_height"],
    }
    return fields, [scene_object for scene_object, _ in export.get_chip_prefills(pick)]
