"""The tile strategies, through `select_from_features`."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import AgglomerativeClustering

import skysift
from selection_service.strategies.registry import list_supported_strategies
from skysift_core.errors import (
    InvalidArgumentError,
    InvalidTensorError,
    OutOfRangeError,
    UnknownStrategyError,
)

RNG = np.random.default_rng(0)
EMBEDDINGS = RNG.normal(size=(120, 8)).astype(np.float32)
UNCERTAINTIES = RNG.random(120).astype(np.float32)

for_each_strategy = pytest.mark.parametrize(
    "strategy", [entry.name for entry in list_supported_strategies({"EMBEDDING", "UNCERTAINTY"})]
)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with skysift.Client(tmp_path_factory.mktemp("workspace")) as client:
        yield client


def select_rows(
    client, budget, strategy, embeddings=EMBEDDINGS, uncertainties=UNCERTAINTIES, **options
):
    result = client.select_from_features(
        budget, embeddings, uncertainties, strategy=strategy, **options
    )
    assert np.isfinite(result["scores"]).all() and len(result["scores"]) == len(result["rows"])
    return result["rows"]


@for_each_strategy
@pytest.mark.parametrize("budget", [1, 7])
def test_selection_is_reproducible_and_matches_the_budget(client, strategy, budget):
    rows = select_rows(client, budget, strategy, seed=3)
    assert rows == select_rows(client, budget, strategy, seed=3) and len(set(rows)) == budget


@for_each_strategy
def test_duplicate_features_give_distinct_rows(client, strategy):
    assert len(set(select_rows(client, 6, strategy, EMBEDDINGS[[0, 1] * 5], np.zeros(10)))) == 6


@for_each_strategy
def test_budget_above_item_count_returns_all_items(client, strategy):
    result = client.select_from_features(50, EMBEDDINGS[:9], UNCERTAINTIES[:9], strategy=strategy)
    assert sorted(result["rows"]) == list(range(9)) and "9 items" in result["notes"][-1]


def test_hybrid_cluster_picks_the_most_uncertain_item_of_each_ward_cluster(client):
    cluster_ids = AgglomerativeClustering(10).fit_predict(EMBEDDINGS)
    expected = [np.where(cluster_ids == index, UNCERTAINTIES, -1).argmax() for index in range(10)]
    expected.sort(key=lambda row: -UNCERTAINTIES[row])
    assert select_rows(client, 10, "hybrid-cluster") == expected


def test_hybrid_naive_picks_a_core_set_then_the_most_uncertain_remaining_items(client):
    core_set = select_rows(client, 5, "robust-k-center")
    remaining_rows = [row for row in np.argsort(-UNCERTAINTIES) if row not in core_set]
    assert select_rows(client, 10, "hybrid-naive") == core_set + remaining_rows[:5]


def test_auto_with_only_uncertainties_picks_the_most_uncertain(client):
    result = client.select_from_features(5, uncertainties=UNCERTAINTIES)
    assert result["strategy"] == "mc-dropout"
    assert result["rows"] == np.argsort(-UNCERTAINTIES)[:5].tolist()


def test_k_center_starts_farthest_from_the_labelled_embeddings(client):
    farthest_row = cdist(EMBEDDINGS, EMBEDDINGS[:30]).min(axis=1).argmax()
    assert select_rows(client, 3, "k-center", labelled=EMBEDDINGS[:30])[0] == farthest_row


def test_features_can_exceed_the_message_size_limit(client):
    embeddings = np.zeros((20_000, 128), np.float32)
    embeddings[[19_999, 7]] = [[2], [-1]]
    assert client.select_from_features(3, embeddings)["rows"] == [0, 19_999, 7]


@pytest.mark.parametrize(
    ("arguments", "error_class", "pattern"),
    [
        ({"budget": 0}, OutOfRangeError, r"budget\W.* 0"),
        ({"budget": 2**40}, InvalidArgumentError, "budget"),
        ({"strategy": "best"}, UnknownStrategyError, "best.*auto"),
        ({"strategy": "hybrid-cluster"}, InvalidArgumentError, "hybrid-cluster.*uncertainties"),
        ({"strategy": "unstable-objects"}, UnknownStrategyError, "auto.*hybrid-cluster$"),
        ({"embeddings": None}, InvalidArgumentError, "embeddings.*uncertainties"),
        ({"embeddings": [[0, 1], [np.nan, 1]]}, InvalidArgumentError, "embeddings.*row 1"),
        ({"uncertainties": UNCERTAINTIES[:5]}, InvalidTensorError, "120 rows.* 5"),
        ({"labelled": np.ones((2, 4))}, InvalidArgumentError, "4 columns"),
    ],
)
def test_invalid_arguments_are_rejected(client, arguments, error_class, pattern):
    with pytest.raises(error_class, match=pattern):
        client.select_from_features(**{"budget": 3, "embeddings": EMBEDDINGS} | arguments)
