from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.cluster.hierarchy import cut_tree, ward
from sklearn.cluster import AgglomerativeClustering

from selection_service.kernels.ward import ward_clusters
from skysift_core.errors import OutOfRangeError


def renumber_by_first_row(labels):
    cluster_indices = {}
    return [cluster_indices.setdefault(label, len(cluster_indices)) for label in labels]


def cluster_with_scikit_learn(features, k):
    return renumber_by_first_row(AgglomerativeClustering(n_clusters=k).fit_predict(features))


def compute_sum_of_squares(features, labels):
    groups = (features[labels == label] for label in np.unique(labels))
    return sum(np.square(group - group.mean(axis=0)).sum() for group in groups)


def test_adversarial_inputs_match_scipy_at_several_cuts(adversarial_features):
    distinct_count = len(np.unique(adversarial_features, axis=0))
    cluster_counts = [2, 7, 60, distinct_count // 2, distinct_count * 9 // 10]
    expected = cut_tree(ward(adversarial_features), n_clusters=cluster_counts).T
    for k, labels in zip(cluster_counts, expected, strict=True):
        assert ward_clusters(adversarial_features, k).tolist() == renumber_by_first_row(labels)


def test_multithreaded_clustering_matches_scikit_learn():
    rng = np.random.default_rng(1)
    features = (rng.normal(size=(5000, 16)) * 0.7 ** np.arange(16)).astype(np.float32)
    labels = ward_clusters(features, 300)
    assert labels.dtype == np.int64
    assert labels.tolist() == cluster_with_scikit_learn(features, 300)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(0, 2**32), st.integers(2, 200), st.integers(1, 20), st.data())
def test_clustering_matches_scikit_learn_for_any_shape(seed, row_count, column_count, data):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(row_count, column_count)) * rng.lognormal(
        sigma=2, size=(row_count, 1)
    )
    k = data.draw(st.integers(1, row_count))
    assert ward_clusters(features, k).tolist() == cluster_with_scikit_learn(features, k)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(arrays(float, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.integers(0, 2)))
def test_each_merge_has_minimum_cost_with_ties(features):
    previous_labels = ward_clusters(features, len(features))
    for k in range(len(features) - 1, 0, -1):
        labels = ward_clusters(features, k)
        assert set(labels) == set(range(k))
        assert len(set(zip(previous_labels, labels, strict=True))) == k + 1
        merges = (
            np.where(previous_labels == first, second, previous_labels)
            for first in range(k + 1)
            for second in range(first)
        )
        min_sum_of_squares = min(compute_sum_of_squares(features, merged) for merged in merges)
        assert compute_sum_of_squares(features, labels) == pytest.approx(
            min_sum_of_squares, abs=1e-9
        )
        previous_labels = labels


@pytest.mark.parametrize(
    "features",
    [
        np.zeros((3000, 5)),
        np.arange(3000)[:, None],
        np.indices((15, 15, 15)).reshape(3, -1).T,
        np.eye(300),
        np.c_[np.arange(3000) * 1e-300, np.arange(3000) % 2],
        np.random.default_rng(0).choice([0.0, -0.0], size=(3000, 20)),
    ],
    ids=["identical", "even line", "lattice", "equidistant", "underflow", "signed zeros"],
)
def test_ties_give_exactly_k_clusters(features):
    assert set(ward_clusters(features, 50)) == set(range(50))


def test_distinct_rows_are_separated_before_duplicates():
    features = np.arange(30)[:, None] % 3
    labels = ward_clusters(features, 10)
    assert len(set(labels)) == len(set(zip(labels, features[:, 0], strict=True))) == 10


def test_k_above_row_count_returns_singletons():
    assert ward_clusters([[1], [1], [2]], 9).tolist() == [0, 1, 2]
    assert ward_clusters(np.empty((0, 4)), 3).tolist() == []


@pytest.mark.parametrize("k", [0, -1, 2.5, None])
def test_invalid_k_is_rejected(k):
    with pytest.raises(OutOfRangeError, match=str(k)):
        ward_clusters(np.eye(3), k)


def test_concurrent_calls_on_read_only_input_return_equal_results():
    features = np.random.default_rng(2).normal(size=(2000, 12))
    features.flags.writeable = False
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(ward_clusters, [features] * 4, [40] * 4))
    assert all(labels.tolist() == results[0].tolist() for labels in results)
