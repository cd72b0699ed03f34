"""Batch writer for Label Studio: tasks with predictions, and the matching labelling config."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np

from skysift.formats.readers.label_studio import ESCAPED_DOLLAR
from skysift.formats.registry import BATCH_FORMATS
from skysift.formats.writers.batch_export import BatchExport, get_chip_window, get_instructions
from skysift.formats.writers.coco import is_axis_aligned_box, to_open_rings
from skysift.results import PickResult
from skysift_core.runtime.atomic_write import write_atomically

_FILE_NAMES = BATCH_FORMATS["label-studio"].file_names
_CONTROL_TAGS = {"rectangle": "RectangleLabels", "polygon": "PolygonLabels"}


def write_label_studio(export: BatchExport) -> None:
    """Write the labelling config and one task for each pick, where the files are missing."""
    config_path, tasks_path = (export.directory / name for name in _FILE_NAMES)
    if not config_path.exists():
        write_atomically(config_path, _build_config(export.classes))
    if not tasks_path.exists():
        lines = ",\n".join(json.dumps(_build_task(export, pick)) for pick in export.picks)
        write_atomically(tasks_path, f"[\n{lines}\n]\n".encode())


def _build_config(classes: list[str]) -> bytes:
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Header", value="$instructions")
    ElementTree.SubElement(
        view, "Image", name="image", value="$image", zoom="true", zoomControl="true"
    )
    for kind, tag in _CONTROL_TAGS.items():
        ElementTree.SubElement(view, "Header", value=kind.capitalize(), size="6")
        control = ElementTree.SubElement(view, tag, name=kind, toName="image")
        for class_name in classes:
            ElementTree.SubElement(control, "Label", value=class_name.replace("$", ESCAPED_DOLLAR))
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode").encode() + b"\n"


def _build_task(export: BatchExport, pick: PickResult) -> dict[str, Any]:
    local_url = f"/data/local-files/?d={quote(export.directory.resolve().name)}/chips"
    chips_url = (export.image_url or local_url).rstrip("/")
    data = {
        "image": f"{chips_url}/{pick['id']}.png",
        "pick": pick["id"],
        "rank": pick["rank"],
        "instructions": get_instructions(pick),
    }
    results = [
        {"id": f"r{position}", **result}
        for position, result in enumerate(_iter_results(export, pick), 1)
    ]
    predictions = [{"model_version": "skysift", "result": results}] if results else []
    return {"data": data, "predictions": predictions}


def _iter_results(export: BatchExport, pick: PickResult) -> Iterator[dict[str, Any]]:
    """Yield the prefills of `pick` as results, with coordinates in percent of the chip's size."""
    chip = get_chip_window(pick)
    percent_per_pixel = 100 / np.array([chip.width, chip.height])
    for (class_name, shape), score in export.get_chip_prefills(pick):
        if is_axis_aligned_box(shape):
            corners = np.reshape(shape.bounds, (2, 2)) * percent_per_pixel
            (left, top), (right, bottom) = corners.clip(0, 100)
            kind = "rectangle"
            values = [
                {"x": left, "y": top, "width": right - left, "height": bottom - top, "rotation": 0}
            ]
        else:
            kind = "polygon"
            values = [
                {"points": (ring * percent_per_pixel).clip(0, 100).tolist(), "closed": True}
                for ring in to_open_rings(shape)
            ]
        for value in values:
            yield {
                "type": f"{kind}labels",
                "from_name": kind,
                "to_name": "image",
                "original_width": chip.width,
                "original_height": chip.height,
                "score": score,
                "value": value | {f"{kind}labels": [class_name.replace("$", ESCAPED_DOLLAR)]},
            }
