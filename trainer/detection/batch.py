"""The input of a detection training step.

Boxes are (left, top, right, bottom). A review group is a set of classes that were always reviewed
together, so one mask describes the reviewed area of all of them.
"""

from typing import NamedTuple

import numpy as np


class LabelledBoxes(NamedTuple):
    """Boxes with one tag each."""

    boxes: np.ndarray
    """[n, 4]"""
    tags: np.ndarray
    """For objects, class ids [n] from 1. For reviewed areas, a boolean mask [n, review_groups]."""

    def select_rows(self, rows: np.ndarray) -> "LabelledBoxes":
        """Return the boxes and tags at `rows`, a boolean mask or an array of indices."""
        return LabelledBoxes(self.boxes[rows], self.tags[rows])


class CropLabels(NamedTuple):
    """The labels of one crop, in its pixel coordinates."""

    objects: LabelledBoxes
    truncated_boxes: np.ndarray
    """[n, 4]: the visible parts of objects that are mostly outside the crop. They are ignored."""
    negative_boxes: LabelledBoxes
    """Reviewed box picks that matched no object."""


class DetectionBatch(NamedTuple):
    """N square crops and their labels."""

    pixels: np.ndarray
    """[N, bands, H, W], in the scenes' data type."""
    valid: np.ndarray
    """Boolean [N, H, W]: False on nodata and padding."""
    unreviewed: np.ndarray
    """Boolean [N, review_groups, H, W]: valid pixels that may contain an unlabelled object."""
    labels: list[CropLabels]
