"""Projection onto principal axes, where a partial sum bounds a distance after a few dimensions."""

import math

import numpy as np
from numpy.typing import DTypeLike

from selection_service.kernels.simd_distance import STAGE_DIMENSIONS

_SAMPLE_ROWS = 1024
_BLOCK_ROWS = 2048
# Scaled values stay under 2**44. Small differences then do not underflow in float32, and squares
# do not overflow.
_MAX_EXPONENT = 44


class PcaTransform:
    """A translation and a rotation that also multiply every distance by `scale`.

    The axes are estimated from a sample. An unrepresentative sample reduces speed, not accuracy.

    Attributes:
        scale: A power of two, so that scaling adds no rounding error.
        dimension_count: The column count, rounded up to a multiple of STAGE_DIMENSIONS.
    """

    def __init__(self, features: np.ndarray, *other_arrays: np.ndarray) -> None:
        """Fit to `features`, with a scale at which `other_arrays` also fit in float32."""
        row_count, column_count = features.shape
        sample = features[:: max(1, row_count // _SAMPLE_ROWS)].astype(np.float64)
        # Unlike the mean, the median is robust to one very large row. A centre far from the other
        # rows would round away the differences among them.
        self._centre = np.sort(sample, axis=0)[len(sample) // 2]
        extent = max(
            self._compute_extent(array) for array in (features, *other_arrays) if len(array)
        )
        self.scale = math.ldexp(1.0, min(_MAX_EXPONENT - math.frexp(extent)[1], 1000))
        self.dimension_count = -(-column_count // STAGE_DIMENSIONS) * STAGE_DIMENSIONS
        self._axes = None
        if (
            row_count > 4 * column_count
        ):  # With fewer rows, fitting the axes costs more than it saves.
            sample = (sample - sample.mean(axis=0)) * self.scale
            self._axes = np.linalg.eigh(sample.T @ sample)[1][:, ::-1] * self.scale

    def _compute_extent(self, array: np.ndarray) -> float:
        """Return an upper bound on the magnitude of any centred value of `array`."""
        return float(max(array.max() - self._centre.min(), self._centre.max() - array.min()))

    def project_rows(
        self, features: np.ndarray, dtype: DTypeLike, rows: np.ndarray | None = None
    ) -> np.ndarray:
        """Project `rows` of `features` (all by default) to points [len(rows), dimension_count].

        The arithmetic is float64, and the result is cast to `dtype`. Padding dimensions are zero.
        """
        row_count = len(features if rows is None else rows)
        points = np.zeros((row_count, self.dimension_count), dtype)
        for start in range(0, row_count, _BLOCK_ROWS):
            block_slice = slice(start, start + _BLOCK_ROWS)
            block = features[block_slice if rows is None else rows[block_slice]] - self._centre
            projected = block * self.scale if self._axes is None else block @ self._axes
            points[block_slice, : features.shape[1]] = projected
        return points
