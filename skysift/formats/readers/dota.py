"""Reader for DOTA text files: four corners in pixels, a class name and an optional difficulty."""

import re
from collections.abc import Sequence
from pathlib import Path

from skysift.formats.readers.label_file import LabelFile
from skysift.formats.readers.per_image import DOTA_HEADER, add_listed_image, iter_line_fields
from skysift_core.errors import InvalidLabelError
from skysift_core.geometry.wkb import encode_polygon_wkb

_OBJECT_LINE = re.compile(r"([-+\d.,]+[\s,;]+){8}[^\W\d]")
_DIFFICULTY_FLAGS = ("0", "1", "2")


def is_dota(first_line: str) -> bool:
    """Return whether a line is a DOTA header, or eight numbers followed by a class name."""
    return bool(DOTA_HEADER.match(first_line) or _OBJECT_LINE.match(first_line))


def read_dota(label_file: LabelFile, paths: Sequence[Path]) -> None:
    """Add the objects of DOTA files to `label_file`."""
    for path in paths:
        image_name = add_listed_image(label_file, path)
        for line_number, fields in iter_line_fields(path):
            with label_file.guard_entry(path, f"line {line_number}") as origin:
                if len(fields) < 9:
                    raise InvalidLabelError(
                        f"the line has {len(fields)} fields; use 8 coordinates and a class name"
                    )
                has_difficulty = len(fields) > 9 and fields[-1] in _DIFFICULTY_FLAGS
                class_name = " ".join(fields[8:-1] if has_difficulty else fields[8:])
                wkb = encode_polygon_wkb(list(map(float, fields[:8])))
                label_file.add_object(class_name, wkb, origin, image=image_name)
