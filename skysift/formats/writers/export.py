"""Export of all of a workspace's labels to one COCO file or GeoPackage."""

from pathlib import Path

import numpy as np
import shapely

from skysift.formats.writers.coco import CocoImage, write_coco
from skysift.formats.writers.vectors import (
    GEOPACKAGE_SUFFIXES,
    Columns,
    open_geopackage_writer,
    write_layer,
)
from skysift_core.runtime.atomic_write import open_atomic_path
from skysift_core.snapshot import LabelledScene, Snapshot

EXPORT_SUFFIXES = (".json", *GEOPACKAGE_SUFFIXES)


def write_export(path: Path, snapshot: Snapshot) -> None:
    """Write the objects, reviewed areas and splits in the format that the suffix selects."""
    if path.suffix.lower() in GEOPACKAGE_SUFFIXES:
        _write_geopackage(path, snapshot)
        return
    images = [_build_coco_image(labelled_scene, snapshot) for labelled_scene in snapshot.scenes]
    with open_atomic_path(path) as temp_path, temp_path.open("w") as stream:
        write_coco(stream, snapshot.classes, images)


def _is_fully_reviewed(labelled_scene: LabelledScene, snapshot: Snapshot) -> bool:
    has_all_classes = labelled_scene.get_fully_reviewed_classes() >= set(snapshot.classes)
    return has_all_classes and bool(labelled_scene.areas)


def _build_coco_image(labelled_scene: LabelledScene, snapshot: Snapshot) -> CocoImage:
    scene = labelled_scene.scene
    fields = {
        "file_name": scene.name,
        "width": scene.width,
        "height": scene.height,
        "split": scene.split,
        "fully_reviewed": _is_fully_reviewed(labelled_scene, snapshot),
        "reviewed_areas": [
            {"bbox": list(area.window), "kind": area.kind, "classes": area.classes}
            for area in labelled_scene.areas
        ],
    }
    return fields, labelled_scene.objects


def _write_geopackage(path: Path, snapshot: Snapshot) -> None:
    scenes = [labelled_scene.scene for labelled_scene in snapshot.scenes]
    with open_geopackage_writer(path) as writer:
        for labelled_scene in snapshot.scenes:
            writer.add_objects("labels", labelled_scene.scene, labelled_scene.objects)
            if areas := labelled_scene.areas:
                writer.add_features(
                    "reviewed",
                    labelled_scene.scene,
                    np.array([shapely.box(*area.window.bounds) for area in areas]),
                    {
                        "kind": [area.kind for area in areas],
                        "classes": [", ".join(area.classes) for area in areas],
                    },
                )
        writer.flush()
        columns: Columns = {
            "scene": [scene.name for scene in scenes],
            "split": [scene.split for scene in scenes],
            "fully_reviewed": [
                _is_fully_reviewed(labelled_scene, snapshot) for labelled_scene in snapshot.scenes
            ],
        }
        write_layer(writer.path, "scenes", shapes=None, columns=columns)
