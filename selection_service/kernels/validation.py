"""Input validation for the kernels. Clients import this module, so it must not load numba."""

import numpy as np
from numpy.typing import ArrayLike

from skysift_core.errors import InvalidTensorError, OutOfRangeError

# Sums of squared differences stay finite in float64 for values up to this magnitude.
_MAX_MAGNITUDE = 1e150


def validate_features(features: ArrayLike, name: str = "features") -> np.ndarray:
    """Return `features` as a finite, C-contiguous float32 or float64 array [rows, columns].

    An array that already has that form is returned without a copy.

    Raises:
        InvalidTensorError: The shape, type or a value is invalid. The message starts with `name`.
    """
    array = _convert_to_numeric_array(features, name)
    if array.ndim != 2 or array.shape[1] == 0:
        raise InvalidTensorError(
            f"{name} has shape {array.shape}; give a 2-D array with one row per item "
            "and at least one column"
        )
    fits_float32 = array.dtype.kind == "f" and array.dtype.itemsize <= 4
    array = np.ascontiguousarray(array, dtype=np.float32 if fits_float32 else np.float64)
    if array.size:
        _require_bounded_values(array, name)
    return array


def validate_labelled_features(labelled: ArrayLike | None, column_count: int) -> np.ndarray:
    """Validate `labelled` as features [rows, column_count]; None or an empty list has no rows."""
    array = _convert_to_numeric_array([] if labelled is None else labelled, "labelled")
    if array.shape[:1] == (0,):
        return np.empty((0, column_count))
    array = validate_features(array, "labelled")
    if array.shape[1] != column_count:
        raise InvalidTensorError(
            f"labelled has {array.shape[1]} columns but features has {column_count}; "
            "give feature rows from the same model"
        )
    return array


def validate_k(k: object, minimum: int) -> int:
    """Return `k` as an int, or raise `OutOfRangeError` unless it is an integer >= `minimum`."""
    if isinstance(k, bool) or not isinstance(k, int | np.integer) or k < minimum:
        raise OutOfRangeError(f"k is {k}; give an integer of at least {minimum}")
    return int(k)


def _convert_to_numeric_array(values: ArrayLike, name: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise InvalidTensorError(
            f"{name} is not a rectangular array; give rows of numbers, all of one length"
        ) from error
    if array.dtype.kind not in "biuf":
        raise InvalidTensorError(f"{name} has data type {array.dtype}; convert it to real numbers")
    return array


def _require_bounded_values(array: np.ndarray, name: str) -> None:
    # min and max propagate NaN and infinity, and allocate no temporary of the array's size.
    magnitude = float(np.maximum(-array.min(), array.max()))
    if not np.isfinite(magnitude):
        row = int(np.argmin(np.isfinite(array).all(axis=1)))
        description = "NaN" if np.isnan(array[row]).any() else "an infinite value"
        raise InvalidTensorError(
            f"{name} row {row} contains {description}; remove or fill non-finite rows"
        )
    if magnitude > _MAX_MAGNITUDE:
        row = int(np.argmax(np.abs(array).max(axis=1) > _MAX_MAGNITUDE))
        raise InvalidTensorError(
            f"{name} row {row} exceeds {_MAX_MAGNITUDE:g} in magnitude, so squared distances "
            "would overflow; scale the values down"
        )
