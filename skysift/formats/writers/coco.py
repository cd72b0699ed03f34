"""Streaming writer for COCO datasets."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TextIO

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from skysift_core.geometry.polygons import split_at_holes
from skysift_core.snapshot import SceneObject

type CocoImage = tuple[Mapping[str, Any], Sequence[SceneObject]]
"""An image's COCO fields other than "id", and its objects in its pixels."""

_DECIMALS = 3


def write_coco(stream: TextIO, classes: Sequence[str], images: Sequence[CocoImage]) -> None:
    """Write a COCO dataset with one annotation per line. All ids start at 1."""
    category_ids = {name: category_id for category_id, name in enumerate(classes, 1)}
    header = {
        "info": {"description": "Written by Skysift"},
        "licenses": [],
        "categories": [
            {"id": category_id, "name": name, "supercategory": ""}
            for name, category_id in category_ids.items()
        ],
        "images": [{"id": image_id, **fields} for image_id, (fields, _) in enumerate(images, 1)],
    }
    stream.write(json.dumps(header).removesuffix("}") + ', "annotations": [')
    for annotation_id, annotation in enumerate(_iter_annotations(images, category_ids), 1):
        separator = "\n" if annotation_id == 1 else ",\n"
        stream.write(separator + json.dumps({"id": annotation_id, **annotation}))
    stream.write("\n]}\n")


def _iter_annotations(
    images: Iterable[CocoImage], category_ids: dict[str, int]
) -> Iterator[dict[str, Any]]:
    for image_id, (_, objects) in enumerate(images, 1):
        shapes = np.array([scene_object.shape for scene_object in objects], object)
        boxes = shapely.bounds(shapes)
        boxes[:, 2:] -= boxes[:, :2]
        for scene_object, box, area, is_box in zip(
            objects,
            boxes.round(_DECIMALS).tolist(),
            shapely.area(shapes).round(_DECIMALS).tolist(),
            is_axis_aligned_box(shapes),
            strict=True,
        ):
            # CVAT imports an annotation as a box only if it has no segmentation.
            rings = [] if is_box else to_open_rings(scene_object.shape)
            yield {
                "image_id": image_id,
                "category_id": category_ids[scene_object.class_name],
                "bbox": box,
                "area": area,
                "segmentation": [ring.ravel().round(_DECIMALS).tolist() for ring in rings],
                "iscrowd": 0,
            }


def is_axis_aligned_box(shapes: np.ndarray | BaseGeometry) -> np.ndarray:
    """Return, elementwise, whether a shape fills its bounding box, up to rounding errors."""
    return np.asarray(shapely.area(shapes) >= 0.9999 * shapely.area(shapely.envelope(shapes)))


def to_open_rings(shape: BaseGeometry) -> list[np.ndarray]:
    """Return `shape` as polygons without holes, each [vertex_count, 2] without a closing vertex."""
    return [shapely.get_coordinates(polygon)[:-1] for polygon in split_at_holes(shape)]
