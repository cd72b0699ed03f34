"""Interpretation of vector features, shared by the GeoJSON and OGR readers."""

from typing import Any

from selection_service.labels.submission import PICK_ID_PATTERN
from skysift.formats.readers.label_file import LabelFile
from skysift.formats.readers.parsing import to_text
from skysift_core.enums import PickStatus
from skysift_core.errors import InvalidLabelError, MalformedFileError
from skysift_core.geometry.wkb import encode_box_wkb

EDITABLE_STATUSES = (PickStatus.PENDING, PickStatus.DONE, PickStatus.SKIPPED)
"""The statuses that a labeller may write in a batch file."""

_SHAPEFILE_FIELD_NAME_LENGTH = 10

type Properties = dict[str, Any]
"""A feature's properties, with keys from `normalize_field_name`."""


def normalize_field_name(name: str) -> str:
    """Return `name` stripped and case-folded, since format conversions change its case."""
    return name.strip().casefold()


def is_pick(properties: Properties) -> bool:
    """Return whether a feature has a pick id and a status."""
    return "status" in properties and bool(PICK_ID_PATTERN.fullmatch(to_text(properties.get("id"))))


def record_status(label_file: LabelFile, properties: Properties) -> None:
    """Record the status of a pick's feature. An empty status means pending."""
    status = to_text(properties["status"]).casefold() or PickStatus.PENDING
    if status not in EDITABLE_STATUSES:
        raise MalformedFileError(
            f"the status is {properties['status']!r}; use one of {', '.join(EDITABLE_STATUSES)}"
        )
    label_file.statuses[to_text(properties["id"])] = PickStatus(status)


def add_feature(
    label_file: LabelFile,
    properties: Properties,
    wkb: bytes | None,
    crs: str,
    origin: str,
    **location: str,
) -> None:
    """Add a feature to `label_file` as an object or a pick's status. An empty row is ignored.

    `crs`, `origin` and `location` are as for `LabelFile.add_object`. `location` defaults to the
    feature's 'pick' or 'scene' property.
    """
    options = label_file.options
    class_key = normalize_field_name(options.class_property)
    if class_key not in properties:
        class_key = class_key[:_SHAPEFILE_FIELD_NAME_LENGTH]  # Shapefiles truncate field names.
    class_name = to_text(properties.get(class_key))
    if not class_name and options.statuses and is_pick(properties):
        record_status(label_file, properties)
        return
    if "bounds_imcoords" in properties and "image_id" in properties:  # xView's pixel boxes.
        wkb = encode_box_wkb(*map(float, to_text(properties["bounds_imcoords"]).split(",")))
        location = {"image": to_text(properties["image_id"])}
        class_name = class_name or label_file.get_class_name(to_text(properties["type_id"]))
    elif label_file.class_names and class_name.isdecimal():
        class_name = label_file.get_class_name(class_name)
    if wkb is None:
        if class_name:
            raise InvalidLabelError("the feature has no geometry; draw one, or delete the feature")
        return
    class_name = class_name or options.default_class or ""
    if not class_name:
        keys = ", ".join(key for key, value in properties.items() if value not in (None, ""))
        raise InvalidLabelError(
            f"the feature has no {options.class_property!r} (it has "
            f"{keys[:100] or 'no properties'}); add it, or set `class_property` or `default_class`"
        )
    if not location:
        if pick_id := to_text(properties.get("pick")):
            location = {"pick": pick_id}
        elif scene_name := to_text(properties.get("scene")):
            location = {"scene": scene_name}
    label_file.add_object(class_name, wkb, origin, crs, relative=False, **location)
