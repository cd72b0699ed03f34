"""Conversion of imagery of any band count and data type to 8-bit RGB."""

from collections.abc import Sequence

import numpy as np

from skysift_core.imagery.reader import Tile

_STRETCH_PERCENTILES = (0.5, 99.5)
# The minimum stretched range, as a fraction of the brightness. A smaller range would amplify the
# sensor noise of uniform surfaces such as calm water or tarmac.
_MIN_RANGE_FRACTION = 0.25
_MAX_SAMPLE_PIXELS = 1 << 16


def convert_to_rgb(tile: Tile, bands: Sequence[int] = ()) -> np.ndarray:
    """Return `tile` as uint8 [3, height, width].

    Data other than uint8 is contrast-stretched: each band's dark level (haze) is subtracted, and
    all bands are scaled by the same factor.

    Args:
        tile: The pixels to convert.
        bands: The 1-based bands to display. The default is the first three bands, or the first
            band as greyscale if there are fewer.
    """
    display_bands = bands or ([1, 2, 3] if len(tile.pixels) >= 3 else [1])
    pixels = tile.pixels[np.resize(display_bands, 3) - 1]
    if pixels.dtype == np.uint8 or tile.is_blank:
        return np.asarray(pixels, np.uint8)
    # Exclude black pixels, so that a border not declared as nodata does not set the dark level.
    is_nonzero = tile.pixels.any(axis=0)
    nonzero_indices = np.flatnonzero(is_nonzero)
    sample_stride = 1 + len(nonzero_indices) // _MAX_SAMPLE_PIXELS
    sample = pixels.reshape(3, -1)[:, nonzero_indices[::sample_stride]].astype(float)
    low, high = np.percentile(sample, _STRETCH_PERCENTILES, axis=1)
    value_range = (high - low).max()
    min_range = _MIN_RANGE_FRACTION * abs(high).max() or 1
    range_padding = max(0, min_range - value_range)
    stretched = (pixels - (low[:, None, None] - range_padding / 2)) / (value_range + range_padding)
    return np.asarray(stretched.clip(0, 1) * 255 * is_nonzero, np.uint8)
