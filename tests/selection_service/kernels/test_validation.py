import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from selection_service.kernels.validation import validate_features
from skysift_core.errors import InvalidTensorError


@pytest.mark.parametrize(
    ("features", "dtype"),
    [
        ([[1, 2**40 + 1]], np.float64),
        ([[True, False]], np.float64),
        (np.array([[0.1, 1 + 1e-15]]), np.float64),
        (np.ones((2, 3), np.float16), np.float32),
        (np.arange(6, dtype=">f4").reshape(2, 3).T, np.float32),
    ],
)
def test_validation_converts_without_rounding(features, dtype):
    validated = validate_features(features)
    assert validated.dtype == dtype
    assert validated.flags.c_contiguous
    assert np.array_equal(validated, features)


def test_validation_does_not_copy_read_only_array():
    features = np.ones((2, 3), np.float32)
    features.flags.writeable = False
    assert validate_features(features) is features


@pytest.mark.parametrize(
    ("features", "expected_detail"),
    [
        ([[0, 0], [0, np.nan], [np.inf, 0]], "row 1 .*NaN"),
        ([[0, 0], [0, 0], [-np.inf, 0]], "row 2 .*infinite"),
        ([[0], [-1e200]], r"row 1 .*1e\+150"),
        ([1, 2, 3], r"\(3,\)"),
        (np.ones((2, 0)), r"\(2, 0\)"),
        (np.ones((2, 2, 2)), r"\(2, 2, 2\)"),
        ([[1, 2], [3]], "rectangular"),
        ([["a"]], "<U1"),
        ([[1j]], "complex128"),
        (None, "object"),
    ],
)
def test_error_is_one_line_with_field_cause_and_remedy(features, expected_detail):
    with pytest.raises(InvalidTensorError, match=r"\Aembeddings [^\n]+; [^\n]+\Z") as raised:
        validate_features(features, "embeddings")
    raised.match(expected_detail)


def test_validation_does_not_import_numba():
    code = "import sys, selection_service.kernels.validation; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[3])
