"""Reader for Pascal VOC XML, including polygons and the rotated boxes of roLabelImg and CVAT."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from skysift.formats.readers.geometry import encode_rotated_box
from skysift.formats.readers.label_file import LabelFile
from skysift.formats.readers.parsing import guard_file_read, translate_parse_errors
from skysift.formats.readers.per_image import derive_image_name
from skysift_core.errors import (
    AmbiguousLabelsError,
    InvalidArgumentError,
    InvalidLabelError,
    MalformedFileError,
)
from skysift_core.geometry.wkb import encode_polygon_wkb
from skysift_core.imagery.rasters import SCENE_SUFFIXES
from skysift_core.v1 import selection_pb2 as pb


def read_voc(label_file: LabelFile, paths: Sequence[Path]) -> None:
    """Add the objects of Pascal VOC files to `label_file`. Each file must label another image."""
    image_stems = {
        path.stem for path in label_file.nearby_paths if path.suffix.lower() in SCENE_SUFFIXES
    }
    for path in paths:
        _read_annotation(label_file, path, image_stems)
    for image_name, file_count in Counter(image.name for image in label_file.images).most_common(1):
        if file_count > 1:
            raise AmbiguousLabelsError(
                f"{label_file.path}: {file_count} files label {image_name!r}; "
                "correct their 'filename'"
            )


def _read_annotation(label_file: LabelFile, path: Path, image_stems: Collection[str]) -> None:
    root = _load_xml(path)
    if root.tag != "annotation":
        raise MalformedFileError(f"{path} is not Pascal VOC; from CVAT, export as COCO 1.0")
    image_name = derive_image_name(path)
    declared_name = PureWindowsPath(root.findtext("filename", "").strip()).name
    # An image with the label file's stem takes precedence, since renaming leaves 'filename' stale.
    if declared_name and path.stem not in image_stems:
        image_name = str(Path(image_name).parent / declared_name)
    with translate_parse_errors(path, "size"):
        width = int(float(root.findtext("size/width") or 0))
        height = int(float(root.findtext("size/height") or 0))
        label_file.images.append(pb.ListedImage(name=image_name, width=width, height=height))
    for position, element in enumerate(root.iterfind("object"), 1):
        with label_file.guard_entry(path, f"object {position}") as origin:
            name = element.findtext("name", "").strip() or label_file.options.default_class
            if not name:
                raise InvalidLabelError("the object has no 'name'; add it, or set `default_class`")
            class_name = label_file.class_names.get(name, name)
            label_file.add_object(class_name, _encode_geometry(element), origin, image=image_name)


def _load_xml(path: Path) -> ElementTree.Element:
    """Return the root element, with every tag in lowercase and without its namespace."""
    try:
        with guard_file_read(path):
            root = ElementTree.parse(path).getroot()
    except InvalidArgumentError:
        raise
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise MalformedFileError(
            f"{path} is not valid XML ({error}); check that the file is complete"
        ) from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def _encode_geometry(element: ElementTree.Element) -> bytes:
    coordinates = [
        child.text or "" for child in element.iterfind("polygon//*") if child.tag[0] in "xy"
    ]
    if coordinates:
        return encode_polygon_wkb(list(map(float, coordinates)))
    if element.find("robndbox") is not None:
        x, y, width, height, radians = _read_numbers(
            element, "robndbox", ("cx", "cy", "w", "h", "angle")
        )
        return encode_rotated_box(
            x - width / 2, y - height / 2, x + width / 2, y + height / 2, math.degrees(radians)
        )
    left, top, right, bottom = _read_numbers(element, "bndbox", ("xmin", "ymin", "xmax", "ymax"))
    degrees = element.findtext("attributes/attribute[name='rotation']/value")
    return encode_rotated_box(left, top, right, bottom, float(degrees or 0))


def _read_numbers(
    element: ElementTree.Element, parent_tag: str, tags: Sequence[str]
) -> list[float]:
    """Return the value of each of `tags` under `parent_tag`. A decimal comma is accepted."""
    texts = [element.findtext(f"{parent_tag}/{tag}", "").strip() for tag in tags]
    if "" in texts:
        raise KeyError(f"{parent_tag}/{tags[texts.index('')]}")
    return [float(text.replace(",", ".")) for text in texts]
