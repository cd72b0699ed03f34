"""Reader for COCO boxes, polygons and RLE masks. Images and classes match by name, not by id."""

from pathlib import Path
from typing import Any

import numpy as np

from skysift.formats.readers.geometry import encode_mask, encode_rotated_box, validate_mask_size
from skysift.formats.readers.label_file import LabelFile
from skysift.formats.readers.parsing import drain_entries, to_text, translate_parse_errors
from skysift_core.errors import InvalidLabelError, MalformedFileError
from skysift_core.geometry.wkb import encode_multipolygon_wkb, encode_polygon_wkb
from skysift_core.v1 import selection_pb2 as pb


def is_coco(document: object) -> bool:
    """Return whether a JSON document is a COCO dataset."""
    return isinstance(document, dict) and "images" in document


def read_coco(label_file: LabelFile, path: Path, document: dict[str, Any]) -> None:
    """Add the images, categories and annotations of a COCO document to `label_file`."""
    with translate_parse_errors(path, "top level"):
        images = list(document["images"])
        annotations = list(document.pop("annotations"))
        categories = list(document["categories"] if annotations else document.get("categories", []))
    # A Roboflow export has one file for each split, in the directory of that split's images.
    is_roboflow_split = path.name.startswith("_annotations") and path != label_file.root
    prefix = f"{path.parent.name}/" if is_roboflow_split else ""
    image_names = _index_names(path, images, "image", "file_name")
    category_names = _index_names(path, categories, "category", "name")
    label_file.declared_classes += category_names.values()
    image_sizes = {}
    for position, image in enumerate(images, 1):
        with translate_parse_errors(path, f"image {position}"):
            width, height = (int(float(image.get(key) or 0)) for key in ("width", "height"))
            image_name = prefix + to_text(image["file_name"])
            label_file.images.append(
                pb.ListedImage(
                    name=image_name,
                    width=width,
                    height=height,
                    partly_reviewed=image.get("fully_reviewed") is False,
                )
            )
            image_sizes[image_name] = [height, width]
    for position, annotation in enumerate(drain_entries(annotations), 1):
        with label_file.guard_entry(path, f"annotation {position}") as origin:
            image_name = prefix + _get_referenced_name(annotation, "image_id", image_names)
            category_name = _get_referenced_name(annotation, "category_id", category_names)
            segmentation = annotation.get("segmentation")
            wkb = _encode_geometry(annotation)
            if isinstance(segmentation, dict) and segmentation["size"] != image_sizes[image_name]:
                # List the mask's size too: the service checks each listed size against the image.
                height, width = image_sizes[image_name] = segmentation["size"]
                label_file.images.append(
                    pb.ListedImage(name=image_name, width=int(width), height=int(height))
                )
            class_name = label_file.class_names.get(category_name, category_name)
            label_file.add_object(class_name, wkb, origin, image=image_name)


def _index_names(path: Path, entries: list[Any], entry_type: str, name_key: str) -> dict[str, str]:
    """Return the names of images or categories by id."""
    names: dict[str, str] = {}
    for position, entry in enumerate(entries, 1):
        with translate_parse_errors(path, f"{entry_type} {position}"):
            name = to_text(entry[name_key])
            if not name:
                raise MalformedFileError(f"{name_key!r} is empty; set it")
            if names.setdefault(to_text(entry["id"]), name) != name:
                raise MalformedFileError(
                    f"another {entry_type} also has the id {entry['id']}; make the ids unique"
                )
    return names


def _get_referenced_name(annotation: dict[str, Any], id_key: str, names: dict[str, str]) -> str:
    if (name := names.get(to_text(annotation[id_key]))) is None:
        raise InvalidLabelError(
            f"{id_key} {annotation[id_key]!r} is not listed in the file; add an entry for it"
        )
    return name


def _encode_geometry(annotation: dict[str, Any]) -> bytes:
    """Return the WKB of the segmentation, or of the box if the segmentation is empty."""
    if segmentation := annotation.get("segmentation"):
        is_rle = isinstance(segmentation, dict)
        if wkb := _encode_rle_mask(segmentation) if is_rle else _encode_polygons(segmentation):
            return wkb
    if len(annotation["bbox"]) != 4:
        raise InvalidLabelError("'bbox' does not have 4 numbers; use [x, y, width, height]")
    left, top, width, height = map(float, annotation["bbox"])
    # CVAT stores a rotated box axis-aligned, with a clockwise angle about its centre.
    degrees = float((annotation.get("attributes") or {}).get("rotation") or 0)
    return encode_rotated_box(left, top, left + width, top + height, degrees)


def _encode_polygons(segmentation: list[Any]) -> bytes | None:
    """Encode a list of rings, each flat or of [x, y] pairs, or a single flat ring."""
    rings = segmentation if isinstance(segmentation[0], list) else [segmentation]
    flat_rings = [
        np.ravel(ring).tolist() if ring and isinstance(ring[0], list) else ring for ring in rings
    ]
    polygons = [encode_polygon_wkb(list(map(float, ring))) for ring in flat_rings if len(ring) > 4]
    return encode_multipolygon_wkb(polygons) if polygons else None


def _encode_rle_mask(rle: dict[str, Any]) -> bytes | None:
    """Encode a column-major RLE mask. Only the columns that the object covers are decoded."""
    height, width = map(int, rle["size"])
    validate_mask_size(width, height)
    counts = rle["counts"]
    runs = np.array(counts if isinstance(counts, list) else _decompress_counts(counts), np.int64)
    if runs.sum() != height * width or runs.min() < 0 or runs.max() > height * width:
        raise InvalidLabelError(
            f"the mask's run lengths do not sum to {width} x {height} px; export it again"
        )
    # Runs alternate between background and foreground. Drop the trailing background run, and the
    # whole columns of the leading one.
    runs = runs[: len(runs) // 2 * 2]
    if not len(runs):
        return None
    col_offset, runs[0] = divmod(int(runs[0]), height)
    pixels = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
    mask = np.pad(pixels, (0, -len(pixels) % height)).reshape(-1, height).T
    return encode_mask(mask, col_offset)


def _decompress_counts(text: str) -> list[int]:
    """Decode compressed RLE counts to run lengths.

    Each character holds five value bits and a continuation bit. From the fourth run on, a value is
    the difference from the run two before. pycocotools is not used, because it decodes only to a
    full image and does not check that the runs fit that image.
    """
    runs: list[int] = []
    value = shift = 0
    for character in text.encode("ascii"):
        code = character - 48
        value |= (code & 0x1F) << shift
        shift += 5
        if shift > 64:
            raise ValueError("a run length of the mask exceeds 64 bits")
        if not code & 0x20:
            if code & 0x10:  # The sign bit.
                value -= 1 << shift
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
