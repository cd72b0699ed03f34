"""Reader for YOLO text files: a class id and a box or polygon in normalized coordinates."""

import re
from collections.abc import Sequence
from pathlib import Path

from skysift.formats.readers.class_names import YOLO_CLASS_FILES, find_class_names
from skysift.formats.readers.label_file import LabelFile
from skysift.formats.readers.per_image import add_listed_image, iter_line_fields
from skysift_core.errors import InvalidLabelError
from skysift_core.geometry.wkb import encode_box_wkb, encode_polygon_wkb

# Leading zeros and a zero fraction are ignored: "07" and "7.0" are class 7.
_CLASS_ID = re.compile(r"0*(\d+?)(\.0*)?")


def read_yolo(label_file: LabelFile, paths: Sequence[Path]) -> None:
    """Add the objects of YOLO files to `label_file`, with the dataset's class names if found."""
    if not label_file.class_names:
        label_file.class_names = find_class_names(label_file.nearby_paths, YOLO_CLASS_FILES)
        label_file.declared_classes += label_file.class_names.values()
    for path in paths:
        image_name = add_listed_image(label_file, path)
        for line_number, fields in iter_line_fields(path):
            with label_file.guard_entry(path, f"line {line_number}") as origin:
                wkb = _encode_geometry(list(map(float, fields[1:])))
                if not (id_match := _CLASS_ID.fullmatch(fields[0])):
                    raise InvalidLabelError(
                        f"the class is {fields[0][:40]!r}; use an integer class id"
                    )
                class_name = label_file.get_class_name(id_match[1])
                label_file.add_object(class_name, wkb, origin, relative=True, image=image_name)


def _encode_geometry(values: list[float]) -> bytes:
    """Encode a box as (centre x, centre y, width, height), or a polygon as x, y pairs."""
    if len(values) < 4 or len(values) % 2:
        raise InvalidLabelError(
            f"the class is followed by {len(values)} numbers, as in a prediction with a "
            "confidence; use 4 for a box, or pairs for a polygon"
        )
    # The range allows objects that extend beyond the image.
    if not (min(values) >= -1 and max(values) <= 2):
        raise InvalidLabelError(
            "the coordinates are not fractions of the image size; use values from 0 to 1"
        )
    if len(values) > 4:
        return encode_polygon_wkb(values)
    x, y, width, height = values
    return encode_box_wkb(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
