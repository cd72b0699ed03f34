"""The input of a segmentation training step."""

from typing import NamedTuple

import numpy as np

# The values of a target mask.
BACKGROUND = 0
OBJECT = 1
GAP = 2
"""Background that separates neighbouring objects. It has a higher weight in the loss."""
UNREVIEWED = 3
"""A pixel that the loss ignores."""


class SegmentationBatch(NamedTuple):
    """N square crops and their targets."""

    pixels: np.ndarray
    """[N, bands, H, W], in the scenes' data type."""
    valid: np.ndarray
    """Boolean [N, H, W]: False on nodata."""
    targets: np.ndarray
    """uint8 [N, classes, H, W]: BACKGROUND, OBJECT, GAP or UNREVIEWED."""
    reviewed: np.ndarray
    """Boolean [N, classes]: whether the crop's background was reviewed for the class."""
