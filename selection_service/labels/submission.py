"""The content of a label file as the service receives it, before validation."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np

from skysift_core.errors import InvalidArgumentError, InvalidLabelError

PICK_ID_PATTERN = re.compile(r"p[0-9a-f]{10}-[0-9]{4,}")
"""The pattern of a pick id: a prefix that is derived from the batch id, and the pick's rank."""
SCENES_CRS = "scene"
"""The CRS name that stands for the common CRS of the scenes."""


class Label(NamedTuple):
    """One submitted object.

    Attributes:
        class_name: The class as the file spells it.
        wkb: The geometry. It stays encoded, which takes a quarter of the memory.
        image: The name of the image whose pixels the coordinates are in, if any.
        scene: The name of the scene that the label is on, if the file gives it.
        pick: The id of the pick that the label is on, if the file gives it.
        origin: The location in the file, such as "feature 2", for error messages.
        crs: The CRS that the file declares for map coordinates.
        relative: Whether the coordinates are fractions of the size of `image`.
    """

    class_name: str
    wkb: bytes
    image: str = ""
    scene: str = ""
    pick: str = ""
    origin: str = ""
    crs: str = ""
    relative: bool = False


class ListedImage(NamedTuple):
    """An image that the label file lists, with or without labels.

    Attributes:
        name: The file name or path of a scene or chip.
        width: The width in pixels, or 0 if unknown.
        height: The height in pixels, or 0 if unknown.
        partly_reviewed: Whether the image may contain unlabelled objects.
        crs: The CRS of an image that is georeferenced itself, such as a mask.
        transform: The six affine coefficients from its pixels to `crs`.
    """

    name: str
    width: int = 0
    height: int = 0
    partly_reviewed: bool = False
    crs: str = ""
    transform: tuple[float, ...] = ()


@dataclass
class Submission:
    """The labels of one file, and the options for importing them.

    Attributes:
        source: The name of the file, for error messages and the ledger.
        classes: The classes that the file declares as reviewed, if any.
        new_classes: The classes that the file may add to the workspace.
        accept_all_new_classes: Whether the file may add any class.
        skip_invalid: Whether an invalid label is skipped instead of rejecting the file.
        images: The images that the file lists.
        labels: The objects.
        crs_keyword: The `Client` keyword that sets the file's CRS, for error messages.
        skip_reasons: The origin and the defect of each label that was skipped.
    """

    source: str = "the labels"
    classes: list[str] = field(default_factory=list)
    new_classes: list[str] = field(default_factory=list)
    accept_all_new_classes: bool = False
    skip_invalid: bool = False
    images: list[ListedImage] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    crs_keyword: str = "crs"
    skip_reasons: list[str] = field(default_factory=list)

    def build_error[E: InvalidArgumentError](
        self, error_class: type[E], message: str, label: Label | None = None
    ) -> E:
        """Return an error whose `message` is prefixed with the source and the label's origin."""
        location = f"{self.source}, {label.origin}" if label and label.origin else self.source
        return error_class(f"{location}: {message}")

    def drop_invalid_labels(
        self,
        labels: Sequence[Label],
        shapes: np.ndarray,
        invalid_mask: np.ndarray,
        *,
        cause: str,
        remedy: str,
    ) -> tuple[Sequence[Label], np.ndarray]:
        """Return the `labels` and `shapes` [n] for which `invalid_mask` [n] is False.

        Raises:
            InvalidLabelError: A label is invalid, and `skip_invalid` is not set.
        """
        if not invalid_mask.any():
            return labels, shapes
        invalid_labels = list(compress(labels, invalid_mask))
        if not self.skip_invalid:
            message = f"{cause}; {remedy}, or set `skip_invalid`"
            raise self.build_error(InvalidLabelError, message, invalid_labels[0])
        self.skip_reasons += [f"{label.origin}: {cause}" for label in invalid_labels]
        return list(compress(labels, ~invalid_mask)), shapes[~invalid_mask]

    def get_notes(self) -> list[str]:
        """Return a note on the skipped labels, if there are any."""
        if not self.skip_reasons:
            return []
        return [
            f"{len(self.skip_reasons)} invalid label(s) were skipped, "
            f"such as {self.skip_reasons[0]}"
        ]
