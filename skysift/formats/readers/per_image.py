"""Helpers for the formats that have one label file per image: YOLO, DOTA, Pascal VOC and masks."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from skysift.formats.readers.label_file import LabelFile
from skysift.formats.readers.parsing import load_text, translate_parse_errors
from skysift_core.v1 import selection_pb2 as pb

DOTA_HEADER = re.compile(r"(imagesource|gsd|acquisition dates)\s*:", re.IGNORECASE)
_LABEL_DIRECTORIES = ("labels", "labeltxt", "annotations", "masks", "segmentationclass")


def derive_image_name(label_path: Path) -> str:
    """Return the name by which the service finds the image of a label file.

    The name keeps three parent directories to distinguish files with equal names. A label
    directory becomes "images", since "train/labels" corresponds to "train/images".
    """
    # `Path.resolve` would follow symbolic links.
    parts = Path(os.path.abspath(label_path)).parts[-4:]  # noqa: PTH100
    return "/".join("images" if part.lower() in _LABEL_DIRECTORIES else part for part in parts)


def add_listed_image(label_file: LabelFile, label_path: Path) -> str:
    """Add the image of `label_path` to `label_file.images`, and return its name."""
    image_name = derive_image_name(label_path)
    with translate_parse_errors(label_path, "file name"):
        label_file.images.append(pb.ListedImage(name=image_name))
    return image_name


def iter_line_fields(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the fields of each line, except blanks, comments and DOTA headers."""
    for line_number, line in enumerate(map(str.strip, load_text(path).split("\n")), 1):
        if not line or line.startswith("#") or DOTA_HEADER.match(line):
            continue
        if "," in line or ";" in line:
            # A comma is a delimiter if it precedes whitespace or the line has no other delimiter.
            # Otherwise it is a decimal comma.
            has_other_delimiter = re.search(r"[\s;]", line)
            fields = re.split(r"[,;]?\s+|;", line) if has_other_delimiter else line.split(",")
            yield line_number, [field.replace(",", ".") for field in fields if field]
        else:
            yield line_number, line.split()
