"""The detection strategies, through `select_from_detections`: worked examples and a reference."""

import math
from typing import NamedTuple

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

import skysift
from selection_service.kernels.neighbours import find_accepted_neighbours
from selection_service.strategies.registry import STRATEGY_REGISTRY, DetectionStrategy
from skysift_core.errors import (
    InvalidArgumentError,
    InvalidTensorError,
    OutOfRangeError,
    UnknownStrategyError,
)

BOXES = [(1, 1, 9, 9)]
REFERENCE_ACQUISITIONS = ["entropy", "mc-dropout", "dmal"]


class ReferenceRegion(NamedTuple):
    score: float
    query_score: float
    envelope: shapely.Polygon


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with skysift.Client(tmp_path_factory.mktemp("workspace")) as client:
        yield client


def build_image(boxes, name="a", size=100, **fields):
    return {"name": name, "width": size, "height": size, "boxes": boxes, **fields}


def generate_images(seed, image_count=3, max_boxes=30, size=200):
    """Generate images whose boxes are in distinct grid cells, so that NMS removes none."""
    rng = np.random.default_rng(seed)
    cells_per_axis = size // 20
    images = []
    for index in range(image_count):
        box_count = rng.integers(0, max_boxes) if index else max_boxes
        cell_indices = rng.permutation(cells_per_axis**2)[:box_count]
        cells = np.column_stack(np.divmod(cell_indices, cells_per_axis))
        corners = 20 * cells + rng.integers(0, 6, (box_count, 2))
        fields = {
            "features": rng.normal(0.6, 1, (box_count, 4)).astype("f4"),
            "class_probabilities": rng.dirichlet([1] * 3, box_count).astype("f4"),
            "disagreement": rng.random(box_count, "f4"),
            "labeledness": rng.random(box_count, "f4"),
        }
        boxes = np.hstack([corners, corners + rng.integers(5, 15, (box_count, 2))])
        images.append(build_image(boxes, str(index), size, **fields))
    return images


def get_bounds(pick):
    return pick["col"], pick["row"], pick["col"] + pick["width"], pick["row"] + pick["height"]


def find_first_neighbours(boxes, features, beta=3, gamma=0.5):
    query_mask = np.arange(len(boxes)) == 0
    _, neighbour_rows, _ = find_accepted_neighbours(
        boxes, np.array(features), query_mask, (100, 100), beta, gamma
    )
    return neighbour_rows.tolist()


def is_covered(box, areas):
    return any(box.intersection(area).area >= box.area / 4 for area in areas)


def compute_reference_scores(image, acquisition):
    entropies = [
        -sum(probability * math.log(probability) for probability in row)
        for row in image["class_probabilities"].tolist()
    ]
    return {
        "entropy": entropies,
        "mc-dropout": image["disagreement"].tolist(),
        "dmal": (entropies * (1 - image["labeledness"])).tolist(),
    }[acquisition]


def compute_reference_regions(image, acquisition, beta, gamma):
    """Apply equations 1 to 6 of ReAL. The direction of equation 3 follows the paper's prose."""
    boxes = shapely.box(*image["boxes"].T)
    features = image["features"].astype(float)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    similarities = features @ features.T
    scores = compute_reference_scores(image, acquisition)
    size = image["width"]
    for query, (left, top, right, bottom) in enumerate(image["boxes"].tolist()):
        margin_x, margin_y = (
            beta * (1 - extent / size) ** beta * extent for extent in (right - left, bottom - top)
        )
        search_area = shapely.box(
            max(0, left - margin_x),
            max(0, top - margin_y),
            min(size, right + margin_x),
            min(size, bottom + margin_y),
        )
        nearby_rows = [row for row, box in enumerate(boxes) if search_area.intersection(box).area]
        distances = shapely.distance(shapely.centroid(boxes), boxes[query].centroid)
        members = [query]
        for row in sorted(nearby_rows, key=distances.__getitem__):
            if row != query and similarities[row, members].mean() < gamma:
                members.append(row)
        neighbour_sum = sum(scores[row] * (1 - similarities[query, row]) for row in members[1:])
        envelope = shapely.union_all(boxes[members]).envelope
        yield ReferenceRegion(scores[query] * neighbour_sum, scores[query], envelope)


def test_search_area_matches_worked_example():
    # 10 of 100 px wide: alpha is 3 * 0.9^3 = 2.187, so the area ends at 50 + 21.87.
    # 50 of 100 px high: alpha is 3 * 0.5^3 = 0.375, so it ends at 50 + 18.75.
    query = (40, 0, 50, 50)
    orthogonal_features = [(1, 0), (0, 1)]
    assert find_first_neighbours([query, (71.8, 0, 80, 9)], orthogonal_features) == [1]
    assert find_first_neighbours([query, (71.9, 0, 80, 9)], orthogonal_features) == []
    assert find_first_neighbours([query, (40, 68.7, 50, 80)], orthogonal_features) == [1]
    assert find_first_neighbours([query, (40, 68.8, 50, 80)], orthogonal_features) == []


def test_neighbour_acceptance_matches_worked_example():
    boxes = [(40, 40, 50, 50), (64, 40, 70, 50), (52, 40, 58, 50), (30, 40, 36, 50)]
    # Nearest first: row 2 has a similarity of 0 to the query. Row 3 has 0.8, but its mean over the
    # query and row 2 is 0.4. Row 1 then has (0.6 + 0.8 + 0.48) / 3 = 0.63.
    features = [(1, 0, 0), (0.6, 0.8, 0), (0, 5, 0), (0.8, 0, 0.6)]
    assert find_first_neighbours(boxes, features) == [2, 3]
    assert find_first_neighbours(boxes, features, gamma=0.39) == [2]
    assert find_first_neighbours(boxes, features, gamma=0.7) == [2, 3, 1]


def test_region_scores_and_order_match_worked_example(client):
    adjacent_boxes = [(10, 10, 20, 20), (25, 12, 35, 22), (10, 25, 20, 35)]
    boxes = [*adjacent_boxes, (80, 80, 90, 90), (80, 5, 90, 15)]
    features = [(1, 0, 0), (0.28, 0.96, 0), (0, 0, 1), (1, 0, 0), (1, 0, 0)]
    image = build_image(boxes, features=features, disagreement=[0.9, 0.5, 0.2, 0.1, 7])
    picks = client.select_from_detections(9, [image], strategy="real-mc-dropout")["picks"]
    # 0.9 * (0.5 * 0.72 + 0.2 * 1) exceeds 0.5 * (0.9 * 0.72 + 0.2) and 0.2 * (0.9 + 0.5).
    # The isolated objects follow, in the order of their detection scores.
    assert [(pick["detection"], get_bounds(pick), pick["cost"]) for pick in picks] == [
        (0, (10, 10, 35, 35), 3),
        (4, boxes[4], 1),
        (3, boxes[3], 1),
    ]
    assert [pick["score"] for pick in picks] == pytest.approx([0.504, 0, 0])


@given(
    st.integers(0, 10**6),
    st.sampled_from(REFERENCE_ACQUISITIONS),
    st.sampled_from([1, 3, 5]),
    st.sampled_from([0.2, 0.5]),
)
def test_regions_match_reference_implementation(client, seed, acquisition, beta, gamma):
    images = {image["name"]: image for image in generate_images(seed)}
    picks = client.select_from_detections(
        1000, images.values(), strategy=f"real-{acquisition}", beta=beta, gamma=gamma
    )["picks"]
    unpicked_regions = {
        (name, query): region
        for name, image in images.items()
        for query, region in enumerate(compute_reference_regions(image, acquisition, beta, gamma))
    }
    picked_areas = {name: [] for name in images}
    for pick in picks:
        expected = unpicked_regions.pop((pick["image"], pick["detection"]))
        area = shapely.box(*get_bounds(pick))
        previous_areas = picked_areas[pick["image"]]
        assert pick["score"] == pytest.approx(expected.score, rel=1e-4, abs=1e-6)
        assert not any(area.intersection(previous).area for previous in previous_areas)
        if any(expected.envelope.intersection(previous).area for previous in previous_areas):
            assert expected.envelope.covers(area)
        else:
            assert expected.envelope.equals(area)
        # Two objects that are each other's only neighbour tie exactly, so compare scores, not
        # order: any query that ranks clearly higher must be covered already.
        for (name, query), other in unpicked_regions.items():
            if other.score > expected.score + 1e-4 or (
                other.score == expected.score == 0
                and other.query_score > expected.query_score + 1e-4
            ):
                assert is_covered(shapely.box(*images[name]["boxes"][query]), picked_areas[name])
        previous_areas.append(area)
    for name, image in images.items():
        assert all(is_covered(box, picked_areas[name]) for box in shapely.box(*image["boxes"].T))


@pytest.mark.parametrize("acquisition", REFERENCE_ACQUISITIONS)
def test_objects_and_images_are_ordered_by_score(client, acquisition):
    images = generate_images(seed=1, image_count=6)
    scores = {image["name"]: compute_reference_scores(image, acquisition) for image in images}
    detections = [(name, index) for name in scores for index in range(len(scores[name]))]
    detections.sort(key=lambda detection: -scores[detection[0]][detection[1]])
    picks = client.select_from_detections(20, images, strategy=f"object-{acquisition}")["picks"]
    assert [(pick["image"], pick["detection"]) for pick in picks] == detections[:20]

    picks = client.select_from_detections(1000, images, strategy=f"image-{acquisition}")["picks"]
    expected_names = sorted(scores, key=lambda name: -np.mean(scores[name]))
    assert [pick["image"] for pick in picks] == expected_names
    assert all(pick["cost"] == len(scores[pick["image"]]) for pick in picks)
    assert all(pick["width"] == 200 for pick in picks)


def test_lean_regions_are_ordered_by_score_per_object(client):
    adjacent_boxes = [(10, 10, 20, 20), (30, 10, 40, 20), (21, 10, 29, 20)]
    image = build_image(
        [*adjacent_boxes, (80, 80, 90, 90)],
        features=[(1, 0), (0, 1), (1, 0), (1, 0)],
        disagreement=[0.9, 0.6, 0.1, 0.7],
    )
    picks = client.select_from_detections(4, [image], strategy="lean-mc-dropout")["picks"]
    # Row 0 rejects the similar row 2, which still counts towards its cost: (0.9 + 0.6) / 3.
    # Row 1 accepts only row 2, and row 2 accepts row 1. Each of them scores 0.7 / 2.
    assert [(pick["detection"], pick["cost"]) for pick in picks] == [(3, 1), (0, 3)]
    assert [pick["score"] for pick in picks] == pytest.approx([0.7, 0.5])


@given(st.integers(0, 10**6))
def test_balanced_divides_scores_by_class_rank(client, seed):
    images = generate_images(seed, image_count=4)
    rng = np.random.default_rng(seed)
    class_ids, scores = {}, {}
    for image in images:
        image["scores"] = rng.random(len(image["boxes"]), "f4")
        for index, entropy in enumerate(compute_reference_scores(image, "entropy")):
            class_ids[image["name"], index] = image["class_probabilities"][index].argmax()
            scores[image["name"], index] = entropy * image["scores"][index]
    balanced_scores = {}
    for key, score in scores.items():
        rank = sum(
            class_ids[other] == class_ids[key] and scores[other] >= score for other in scores
        )
        balanced_scores[key] = score / rank

    picks = client.select_from_detections(15, images, strategy="object-balanced")["picks"]
    expected = pytest.approx(sorted(balanced_scores.values(), reverse=True)[:15], rel=1e-4)
    assert [balanced_scores[pick["image"], pick["detection"]] for pick in picks] == expected
    assert [pick["score"] for pick in picks] == expected


@pytest.mark.parametrize(
    "strategy",
    [name for name, entry in STRATEGY_REGISTRY.items() if isinstance(entry, DetectionStrategy)],
)
def test_selection_is_reproducible_and_stops_at_the_budget(client, strategy):
    def select_picks(seed):
        images = generate_images(seed=2, image_count=8)
        return client.select_from_detections(40, images, strategy=strategy, seed=seed)["picks"]

    picks = select_picks(seed=1)
    costs = [pick["cost"] for pick in picks]
    assert sum(costs[:-1]) < 40 <= sum(costs) and picks == select_picks(seed=1)
    assert len({(pick["image"], get_bounds(pick)) for pick in picks}) == len(picks)
    assert (select_picks(seed=2) != picks) == STRATEGY_REGISTRY[strategy].is_random


def test_object_detected_as_two_classes_is_picked_once(client):
    image = build_image([(10, 10, 30, 30), (11, 10, 31, 30)], scores=[0.3, 0.6])
    result = client.select_from_detections(5, [image])
    assert result["strategy"] == "object-random" and "cost of 1" in result["notes"][0]
    assert [pick["detection"] for pick in result["picks"]] == [1]


def test_images_without_detections_rank_last(client):
    images = [build_image([], "empty"), build_image(BOXES, class_probabilities=[[0.5]])]
    picks = client.select_from_detections(5, images, strategy="image-entropy")["picks"]
    assert [(pick["image"], pick["score"]) for pick in picks] == [
        ("a", pytest.approx(math.log(2))),
        ("empty", 0),
    ]
    result = client.select_from_detections(1, images[:1], strategy="real-entropy")
    assert len(result["picks"]) == 1 and "no detections" in result["notes"][0]


def test_image_can_exceed_the_message_size_limit(client):
    [image] = generate_images(seed=3, image_count=1, max_boxes=1500, size=1000)
    expected = client.select_from_detections(100, [image])["picks"]
    image["features"] = np.tile(image["features"], 256)
    actual = client.select_from_detections(100, iter([image]))["picks"]
    assert list(map(get_bounds, actual)) == list(map(get_bounds, expected))


@pytest.mark.parametrize(
    ("images", "error_class", "pattern"),
    [
        ([build_image([*BOXES, (5, 5, 5, 9)])], InvalidTensorError, "detection 1.*area"),
        ([build_image([(1, 1, np.nan, 9)])], InvalidTensorError, "boxes.*NaN"),
        ([build_image([(200, 1, 209, 9)])], InvalidTensorError, "100 x 100"),
        ([build_image([(1, 1, 9)])], InvalidArgumentError, "box"),
        ([build_image(BOXES, features=[[1], [2]])], InvalidArgumentError, "features"),
        ([build_image(BOXES, features="none")], InvalidArgumentError, "features"),
        (
            [build_image(BOXES, class_probabilities=[[0.9, 0.9]])],
            InvalidTensorError,
            "class_probabilities",
        ),
        ([build_image(BOXES, disagreement=[-1])], InvalidTensorError, "disagreement.*from 0"),
        ([build_image(BOXES, feature=[[1]])], InvalidArgumentError, "'feature'"),
        ([build_image(BOXES, size=0)], OutOfRangeError, "width"),
        ([build_image(BOXES), build_image(BOXES)], InvalidArgumentError, "'a'"),
        (
            [build_image(BOXES), build_image(BOXES, "b"), build_image(BOXES)],
            InvalidArgumentError,
            "'a'",
        ),
        (
            [build_image(BOXES), build_image(BOXES, "b", scores=[1])],
            InvalidTensorError,
            "'b'.*scores",
        ),
        ([build_image(BOXES * 10_001)], OutOfRangeError, "10,000"),
        ([], InvalidArgumentError, "images"),
    ],
)
def test_invalid_images_are_rejected(client, images, error_class, pattern):
    with pytest.raises(error_class, match=pattern):
        client.select_from_detections(3, images)


@pytest.mark.parametrize(
    ("fields", "strategy", "error_class", "pattern"),
    [
        ({"class_probabilities": [[1]]}, "object-dmal", InvalidArgumentError, "'labeledness'"),
        ({}, "object-balanced", InvalidArgumentError, "'class_probabilities';"),
        ({}, "k-center", UnknownStrategyError, "auto, image-random"),
    ],
)
def test_unsupported_strategy_is_rejected(client, fields, strategy, error_class, pattern):
    with pytest.raises(error_class, match=pattern):
        client.select_from_detections(3, [build_image(BOXES, **fields)], strategy=strategy)
