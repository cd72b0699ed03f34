from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from selection_service.kernels import robust_k_center
from selection_service.kernels.k_center import k_center
from selection_service.kernels.robust_k_center import solve_robust_k_center
from skysift_core.errors import OutOfRangeError


def compute_radius(features, rows, labelled, outlier_count):
    centres = np.concatenate([labelled, features[list(rows)]])
    return np.sort(cdist(features, centres).min(axis=1))[-1 - outlier_count]


def assert_cover_is_consistent(cover, features, k, labelled, outlier_count):
    assert len(set(cover.rows)) == len(cover.rows) == min(k, len(features))
    greedy_rows = k_center(features, k, labelled)
    expected = [
        compute_radius(features, rows, labelled, outlier_count)
        for rows in (cover.rows, greedy_rows)
    ]
    np.testing.assert_allclose([cover.radius, cover.greedy_radius], expected, rtol=1e-12)
    assert cover.radius <= cover.greedy_radius
    for position, row in enumerate(cover.rows):
        previous_centres = np.concatenate([labelled, features[cover.rows[:position]]])
        centre = features[row, None]
        distance = (
            cdist(centre, previous_centres).min()
            if len(previous_centres)
            else cdist(centre, features).max()
        )
        np.testing.assert_allclose(cover.distances[position], distance, rtol=1e-12)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.integers(0, 2**32),
    st.integers(1, 11),
    st.integers(1, 4),
    st.integers(0, 2),
    st.integers(0, 3),
    st.booleans(),
)
def test_small_inputs_match_brute_force(
    seed, row_count, k, labelled_count, outlier_count, with_ties
):
    values = np.random.default_rng(seed).normal(size=(labelled_count + row_count, 3))
    labelled, features = np.split(values.round() if with_ties else values, [labelled_count])
    outlier_count = min(outlier_count, row_count - 1)
    cover = solve_robust_k_center(features, k, labelled, outlier_fraction=outlier_count / row_count)
    subsets = combinations(range(row_count), min(k, row_count))
    optimal_radius = min(
        compute_radius(features, subset, labelled, outlier_count) for subset in subsets
    )
    assert cover.radius == pytest.approx(optimal_radius)
    assert cover.method == "HiGHS, optimal" or optimal_radius == 0
    assert_cover_is_consistent(cover, features, k, labelled, outlier_count)


def test_radius_never_exceeds_greedy_on_adversarial_inputs(adversarial_features):
    labelled, features = np.split(adversarial_features, [10])
    cover = solve_robust_k_center(features, 20, labelled, outlier_fraction=0.01)
    assert_cover_is_consistent(cover, features, 20, labelled, outlier_count=11)


def test_outliers_are_not_selected():
    rng = np.random.default_rng(0)
    groups = np.repeat(100 * np.eye(4), 500, axis=0) + rng.normal(size=(2000, 4))
    features = np.concatenate([groups, 1e4 * rng.normal(size=(3, 4))])
    cover = solve_robust_k_center(features, 4, outlier_fraction=0.002)
    assert sorted(cover.rows // 500) == [0, 1, 2, 3]
    assert cover.radius < 10 < cover.greedy_radius
    assert cover.method == "greedy set cover"


def test_input_larger_than_working_set_improves_deterministically(monkeypatch):
    monkeypatch.setattr(robust_k_center, "_MAX_WORKING_ROWS", 3000)
    monkeypatch.setattr(robust_k_center, "_SAMPLE_ROWS", 500)
    features = np.random.default_rng(1).normal(size=(10_000, 6))
    cover = solve_robust_k_center(features, 40)
    assert_cover_is_consistent(cover, features, 40, features[:0], outlier_count=1)
    assert cover.radius < 0.95 * cover.greedy_radius
    assert solve_robust_k_center(features, 40).rows.tolist() == cover.rows.tolist()


def test_zero_time_limit_returns_greedy_rows_and_reports_it():
    features = np.random.default_rng(2).normal(size=(100, 3))
    cover = solve_robust_k_center(features, 5, time_limit_seconds=0)
    assert cover.rows.tolist() == k_center(features, 5).tolist()
    assert cover.method == "greedy k-center, stopped by the time limit"


def test_empty_input_selects_no_rows():
    assert solve_robust_k_center(np.empty((0, 3)), 4).rows.tolist() == []


@pytest.mark.parametrize(
    ("name", "value"),
    [("k", -1), ("outlier_fraction", 1), ("outlier_fraction", np.nan), ("time_limit_seconds", -1)],
)
def test_out_of_range_arguments_are_rejected(name, value):
    with pytest.raises(OutOfRangeError, match=f"{name} .*{value}"):
        solve_robust_k_center(np.eye(3), **{"k": 1, name: value})
