"""Reader for Label Studio's full JSON export."""

import math
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from selection_service.labels.submission import PICK_ID_PATTERN
from skysift.formats.readers.geometry import (
    encode_mask,
    encode_rotated_box,
    encode_rotated_polygon,
    validate_mask_size,
)
from skysift.formats.readers.label_file import LabelFile
from skysift.formats.readers.parsing import to_text, translate_parse_errors, unpack_entry
from skysift_core.enums import PickStatus
from skysift_core.errors import InvalidLabelError, MalformedFileError
from skysift_core.geometry.wkb import encode_polygon_wkb
from skysift_core.v1 import selection_pb2 as pb

ESCAPED_DOLLAR = "\N{FULLWIDTH DOLLAR SIGN}"
"""Replaces "$" in a class name, which a labelling config would interpret as a variable."""

_SUPPORTED_KINDS = ("rectangle", "polygon", "ellipse", "brush")
_GEOMETRY_KEYS = {"x", "points", "rle", "vertices", "imageDataURL"}
_ELLIPSE_VERTEX_COUNT = 64

type _Region = dict[str, Any]
"""The merged 'value' of the results with one id, plus their "kind" and the image's "size"."""


def is_label_studio(document: object) -> bool:
    """Return whether a JSON document is a task or a list of tasks."""
    if isinstance(document, dict):
        return "data" in document
    return isinstance(document, list) and bool(document) and isinstance(document[0], dict)


def read_label_studio(
    label_file: LabelFile, path: Path, document: list[Any] | dict[str, Any]
) -> None:
    """Add the submitted annotations to `label_file`. Predictions and drafts are ignored."""
    label_file.has_review_state = True
    tasks = [document] if isinstance(document, dict) else document
    for image_name, annotations in _group_annotations(path, tasks).items():
        submitted = [
            (origin, annotation)
            for origin, annotation in annotations
            if not annotation.get("was_cancelled")
        ]
        if pick_match := PICK_ID_PATTERN.search(image_name.lower()):
            unsubmitted_status = PickStatus.SKIPPED if annotations else PickStatus.PENDING
            label_file.statuses[pick_match[0]] = (
                PickStatus.DONE if submitted else unsubmitted_status
            )
        if len(submitted) > 1:
            label_file.add_note(
                "where a task has several annotations, the ground truth or else the latest is used"
            )
        if submitted:
            origin, annotation = max(submitted, key=lambda pair: _get_priority(pair[1]))
            with translate_parse_errors(path, origin):
                regions = _merge_results(annotation["result"])
            _add_regions(label_file, path, origin, image_name, regions)


def _group_annotations(path: Path, tasks: list[Any]) -> dict[str, list[tuple[str, dict[str, Any]]]]:
    """Return (task origin, annotation) pairs by image, which merges tasks imported twice."""
    annotations_by_image: dict[str, list[tuple[str, dict[str, Any]]]] = {}
    for position, task in enumerate(tasks, 1):
        origin = f"task {position}"
        with translate_parse_errors(path, origin):
            if "data" not in task:
                raise MalformedFileError(
                    "'data' is missing, as in a JSON-MIN export; export the project as JSON"
                )
            annotations = annotations_by_image.setdefault(_get_image_name(task["data"]), [])
            annotations += ((origin, dict(entry)) for entry in task.get("annotations") or ())
    return annotations_by_image


def _get_priority(annotation: dict[str, Any]) -> tuple[bool, str]:
    timestamp = annotation.get("updated_at") or annotation.get("created_at") or ""
    return bool(annotation.get("ground_truth")), str(timestamp)


def _get_image_name(data: dict[str, Any]) -> str:
    """Return the pick id in a task's 'data', or else the path in its image URL."""
    if PICK_ID_PATTERN.fullmatch(pick_id := to_text(data.get("pick"))):
        return pick_id
    strings = [value for value in data.values() if isinstance(value, str)]
    candidate_urls = (text for text in strings if "/" in text or "." in text)
    url = to_text(data.get("image")) or next(candidate_urls, "")
    if not url:
        raise MalformedFileError("'data' names no image; add 'image' to it")
    url_parts = urlsplit(url)
    # Local storage serves /data/local-files/?d=PATH, where "+" is a literal character.
    if local_paths := parse_qs(url_parts.query.replace("+", "%2B")).get("d"):
        return local_paths[0]
    return unquote(url_parts.path) if url_parts.netloc or url.startswith("/") else url


def _merge_results(results: list[Any]) -> list[_Region]:
    """Return an annotation's regions. A geometry and its label may be two results with one id."""
    regions: dict[Any, _Region] = {}
    for index, result in enumerate(map(unpack_entry, results)):
        region_id = result.get("id", index)
        kind = result["type"].removesuffix("labels")
        region = regions.setdefault(region_id, {})
        if kind in _SUPPORTED_KINDS and region.get("kind") in _SUPPORTED_KINDS:
            region = regions[region_id, index] = {}  # A second geometry is a separate object.
        region |= result.get("value", {})
        if region.get("kind") not in _SUPPORTED_KINDS:
            region["kind"] = kind
            region["size"] = result.get("original_width"), result.get("original_height")
    # Image-level choices and texts have no geometry.
    return [
        region
        for region in regions.values()
        if region["kind"] in _SUPPORTED_KINDS or region.keys() & _GEOMETRY_KEYS
    ]


def _add_regions(
    label_file: LabelFile, path: Path, task_origin: str, image_name: str, regions: list[_Region]
) -> None:
    default_class = label_file.options.default_class or ""
    image_sizes = set()
    for position, region in enumerate(regions, 1):
        with label_file.guard_entry(path, f"{task_origin}, region {position}") as origin:
            if not all(region["size"]):
                raise MalformedFileError(
                    "'original_width' or 'original_height' is missing; export the project again"
                )
            width, height = map(int, region["size"])
            wkb = _encode_geometry(region, width, height)
            labels = region.get(f"{region['kind']}labels") or region.get("labels") or []
            if len(labels) > 1 or not (labels or default_class):
                raise InvalidLabelError(f"the region has {len(labels)} labels; assign exactly one")
            class_name = (
                to_text(labels[0]).replace(ESCAPED_DOLLAR, "$") if labels else default_class
            )
            if wkb:
                label_file.add_object(class_name, wkb, origin, image=image_name)
            image_sizes.add((width, height))
    with translate_parse_errors(path, task_origin):
        label_file.images += (
            pb.ListedImage(name=image_name, width=width, height=height)
            for width, height in image_sizes or [(0, 0)]
        )


def _encode_geometry(region: _Region, width: int, height: int) -> bytes | None:
    """Return a region's WKB in pixels. Percentages are scaled to pixels before any rotation."""
    x_scale, y_scale = width / 100, height / 100
    kind = region["kind"]
    if kind == "brush":
        validate_mask_size(width, height)
        return encode_mask(_decode_brush_mask(region["rle"], width, height))
    if kind == "polygon":
        return encode_polygon_wkb(
            [value for x, y in region["points"] for value in (x * x_scale, y * y_scale)]
        )
    if kind not in _SUPPORTED_KINDS:
        raise InvalidLabelError(
            f"the region is a {kind}; draw a box, a polygon, an ellipse or a brush mask"
        )
    x, y = region["x"] * x_scale, region["y"] * y_scale
    degrees = region.get("rotation") or 0
    if kind == "rectangle":
        right, bottom = x + region["width"] * x_scale, y + region["height"] * y_scale
        return encode_rotated_box(x, y, right, bottom, degrees, pivot=(x, y))
    x_radius, y_radius = region["radiusX"] * x_scale, region["radiusY"] * y_scale
    angles = (2 * math.pi * index / _ELLIPSE_VERTEX_COUNT for index in range(_ELLIPSE_VERTEX_COUNT))
    points = ((x + x_radius * math.cos(angle), y + y_radius * math.sin(angle)) for angle in angles)
    return encode_rotated_polygon(points, degrees, pivot=(x, y))


def _decode_brush_mask(rle: list[int], width: int, height: int) -> np.ndarray:
    """Decode bit-packed runs of RGBA values, and return alpha as a boolean mask [height, width]."""
    bit_string = (np.unpackbits(np.array(rle, np.uint8)) + ord("0")).tobytes()
    offset = 0

    def read_bits(bit_count: int) -> int:
        nonlocal offset
        offset += bit_count
        return int(bit_string[offset - bit_count : offset], 2)

    value_count = read_bits(32)
    bits_per_value = read_bits(5) + 1
    run_length_bits = [read_bits(4) + 1 for _ in range(4)]
    if value_count != 4 * width * height:
        raise InvalidLabelError(
            f"the brush mask does not have the image's size of {width} x {height} px; "
            "export the project again"
        )
    threshold = 1 << (bits_per_value - 1)
    mask = np.zeros(width * height, bool)
    run_start = 0
    while run_start < value_count:
        is_repeated = read_bits(1)
        run_end = run_start + 1 + read_bits(run_length_bits[read_bits(2)])
        # A repeated run stores one value, and a literal run stores each of its values.
        step = run_end - run_start if is_repeated else 1
        for start in range(run_start, run_end, step):
            if read_bits(bits_per_value) >= threshold:
                # These are the pixels whose alpha, the last of four values, is in the range.
                mask[start // 4 : (start + step) // 4] = True
        run_start = run_end
    return mask.reshape(height, width)
