from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from selection_service.kernels.k_center import compute_greedy_cover, k_center
from skysift_core.errors import InvalidTensorError, OutOfRangeError


def run_naive_greedy(features, k, labelled):
    nearest_distances = cdist(features, labelled).min(axis=1, initial=np.inf)
    rows, distances = [], []
    for _ in range(min(k, len(features))):
        row = int(nearest_distances.argmax())
        distances_to_row = cdist(features, features[row, None])[:, 0]
        rows.append(row)
        distances.append(
            nearest_distances[row]
            if np.isfinite(nearest_distances[row])
            else distances_to_row.max()
        )
        nearest_distances = np.minimum(nearest_distances, distances_to_row)
        nearest_distances[row] = -1
    return rows, distances


def assert_matches_naive_greedy(features, k, labelled):
    rows, distances = compute_greedy_cover(features, k, labelled)
    expected_rows, expected_distances = run_naive_greedy(features, k, labelled)
    assert rows.tolist() == expected_rows
    np.testing.assert_allclose(distances, expected_distances, rtol=1e-12)


@pytest.mark.parametrize("labelled_count", [0, 70])
def test_adversarial_inputs_match_naive_greedy(adversarial_features, labelled_count):
    labelled, features = np.split(adversarial_features, [labelled_count])
    assert_matches_naive_greedy(features, 450, labelled)


def test_multithreaded_selection_matches_naive_greedy():
    rng = np.random.default_rng(1)
    features = (rng.normal(size=(40_000, 12)) * 0.7 ** np.arange(12)).astype(np.float32)
    assert_matches_naive_greedy(features, 200, features[:100] + np.float64(1e-3))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.integers(0, 2**32),
    st.integers(1, 600),
    st.integers(1, 20),
    st.integers(0, 700),
    st.integers(0, 40),
)
def test_lowest_row_index_wins_ties(seed, row_count, column_count, k, labelled_count):
    values = np.random.default_rng(seed).integers(
        3, size=(labelled_count + row_count, column_count)
    )
    assert_matches_naive_greedy(values[labelled_count:], k, values[:labelled_count])


def test_distant_labelled_rows_match_naive_greedy():
    features = np.random.default_rng(2).normal(size=(300, 5))
    assert_matches_naive_greedy(features, 40, np.full((1, 5), 1e6))


def test_selection_is_invariant_to_scale_whose_squares_underflow():
    features = np.random.default_rng(3).normal(size=(300, 5))
    assert k_center(features * 2.0**-700, 40).tolist() == k_center(features, 40).tolist()


@pytest.mark.parametrize("labelled", [None, [], np.empty((0, 2)), [[0, 0]]])
def test_identical_rows_are_each_selected_once(labelled):
    rows = k_center(np.zeros((5, 2)), 9, labelled)
    assert rows.dtype == np.int64
    assert rows.tolist() == [0, 1, 2, 3, 4]


def test_empty_input_selects_no_rows():
    assert k_center(np.empty((0, 3)), 4).tolist() == []


@pytest.mark.parametrize(
    ("k", "labelled", "error_class", "pattern"),
    [
        (-1, None, OutOfRangeError, "-1"),
        (1, [[1, 2]], InvalidTensorError, "labelled .*2 .*3"),
        (1, [[1, 2, np.nan]], InvalidTensorError, "labelled row 0 .*NaN"),
    ],
)
def test_invalid_arguments_are_rejected(k, labelled, error_class, pattern):
    with pytest.raises(error_class, match=pattern):
        k_center(np.eye(3), k, labelled)


def test_concurrent_calls_return_equal_results():
    features = np.random.default_rng(4).normal(size=(5000, 12))
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(k_center, [features] * 4, [100] * 4))
    assert all(rows.tolist() == results[0].tolist() for rows in results)
