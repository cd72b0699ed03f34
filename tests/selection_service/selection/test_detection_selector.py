"""Selection from scenes with a detector: a Skysift model, or one on an external KServe server."""

from contextlib import ExitStack

import numpy as np
import pytest
from affine import Affine

import skysift
from examples import own_detector
from selection_service.scoring.inference_client import InferenceClient
from selection_service.server import run_selection_server
from skysift.simulation.oracle import Labeller
from skysift_core.errors import (
    IncompatibleModelError,
    InvalidArgumentError,
    InvalidModelOutputError,
    MissingModelOutputError,
    ModelIndexUnavailableError,
    NoTrainedModelError,
    OutOfRangeError,
    UnmatchedLabelsError,
)
from tests.support import (
    GEOREFERENCED_PROFILE,
    get_stored_boxes,
    publish_random_model,
    write_raster,
)

RED, GREEN, BLUE = (200, 1, 1), (1, 180, 1), (1, 1, 160)
MODEL = "external"


@pytest.fixture
def create_client(tmp_path):
    """A function that returns a client of the example server, with blobs on a scene of 16 tiles."""
    with ExitStack() as stack:

        def create(colour_by_box, servicer=None, **profile):
            pixels = np.random.default_rng(0).integers(1, 30, (3, 256, 256), np.uint8)
            for (left, top, right, bottom), colour in colour_by_box.items():
                pixels[:, top:bottom, left:right] = np.reshape(colour, (3, 1, 1))
            server, port = own_detector.start_server(
                "127.0.0.1:0", servicer or own_detector.DetectorServicer()
            )
            stack.callback(server.stop, 0)
            ledger, cache = str(tmp_path / "ledger"), tmp_path / "cache"
            address = stack.enter_context(
                run_selection_server("127.0.0.1:0", ledger, cache, f"127.0.0.1:{port}", [tmp_path])
            )
            client = stack.enter_context(skysift.Client(server=address))
            client.add(write_raster(tmp_path / "a.tif", pixels, **profile), tile_size=64)
            return client

        yield create


def list_bounds(batch):
    return [
        (pick["col"], pick["row"], pick["col"] + pick["width"], pick["row"] + pick["height"])
        for pick in batch["picks"]
    ]


def label_batch(client, directory, batch, boxes):
    labeller = Labeller({"a.tif": [("car", box) for box in boxes]})
    labels = labeller.label_picks(batch["picks"], directory / "labels.json")
    client.import_labels(labels, batch["id"], all_reviewed=True)


def import_box(client, directory, box, batch_id=None, **options):
    labels = Labeller({"a.tif": [("car", box)]}).label_scenes(directory / "labels.json")
    client.import_labels(labels, batch_id, **options)


def select_two_batches(client):
    return [client.select(1, model=MODEL)["id"] for _ in range(2)]


@pytest.mark.parametrize(("level", "kind"), [("object", "box"), ("real", "region")])
def test_object_on_the_corner_of_four_tiles_is_picked_once(create_client, tmp_path, level, kind):
    box = (58, 58, 70, 70)
    client = create_client({box: RED})
    batch = client.select(1, strategy=f"{level}-entropy", model=MODEL)
    assert list_bounds(batch) == [box]
    label_batch(client, tmp_path, batch, [box])
    assert get_stored_boxes(client) == [box]
    status = client.status()
    assert (status["reviewed_regions"], status["reviewed_tiles"]) == (1, 0)
    [area] = client.snapshot().scenes[0].areas
    assert area.kind == kind

    next_batch = client.select(99, strategy=f"{level}-entropy", model=MODEL)
    assert [pick["kind"] for pick in next_batch["picks"]] == ["tile"] * 12 + ["region"] * 4
    assert "no detections" in next_batch["notes"][0] and "k-center" in next_batch["notes"][0]


def test_region_crosses_a_tile_seam_and_tiles_fill_the_remaining_budget(create_client):
    client = create_client(
        {(50, 20, 60, 30): RED, (65, 22, 71, 32): GREEN, (200, 200, 210, 210): BLUE}
    )
    batch = client.select(5, strategy="real-entropy", model=MODEL)
    assert (batch["unit"], batch["cost"]) == ("objects", 5)
    expected = [("region", 2), ("region", 1), ("tile", 1), ("tile", 1)]
    assert [(pick["kind"], pick["cost"]) for pick in batch["picks"]] == expected
    assert list_bounds(batch)[0] == (50, 20, 71, 32)
    assert "no more detections" in batch["notes"][0]


def test_labelled_object_is_not_picked(create_client, tmp_path):
    client = create_client({(10, 10, 20, 20): RED, (25, 10, 35, 20): GREEN})
    import_box(client, tmp_path, (10, 10, 21, 20))
    assert list_bounds(client.select(1, model=MODEL))[0] == (25, 10, 35, 20)


def test_objects_that_touch_at_a_region_boundary_are_not_merged(create_client, tmp_path):
    class WideningServicer(own_detector.DetectorServicer):
        def ModelInfer(self, request, context):
            response = super().ModelInfer(request, context)
            boxes = np.frombuffer(response.raw_output_contents[1], "f4").reshape(-1, 4)
            response.raw_output_contents[1] = (boxes + np.float32([0, 0, 1, 0])).tobytes()
            return response

    client = create_client({(10, 10, 19, 20): RED, (20, 10, 29, 20): RED}, WideningServicer())
    expected_boxes = [(10, 10, 20, 20), (20, 10, 30, 20)]
    batch = client.select(2, model=MODEL)
    assert sorted(list_bounds(batch)) == expected_boxes
    label_batch(client, tmp_path, batch, expected_boxes)
    assert get_stored_boxes(client) == expected_boxes


def test_slight_overlap_with_a_done_region_does_not_replace_its_labels(create_client, tmp_path):
    client = create_client({(10, 10, 20, 20): RED, (22, 10, 32, 20): RED})
    first_id, _ = select_two_batches(client)
    import_box(client, tmp_path, (10, 10, 20, 20), first_id, all_reviewed=True)
    import_box(client, tmp_path, (19.5, 10, 32, 20))
    assert get_stored_boxes(client) == [(10, 10, 20, 20), (19.5, 10, 32, 20)]


@pytest.mark.parametrize("right", [22.5, 29])
def test_previous_batch_file_is_rejected_despite_overlapping_a_new_region(
    create_client, tmp_path, right
):
    client = create_client({(10, 10, 20, 20): RED, (22, 10, 32, 20): RED})
    first_id, second_id = select_two_batches(client)
    import_box(client, tmp_path, (10, 10, right, 20), first_id, all_reviewed=True)
    with pytest.raises(UnmatchedLabelsError):
        import_box(client, tmp_path, (10, 10, right, 20), second_id, all_reviewed=True)


def test_residual_regions_are_picked_last(create_client):
    client = create_client({(10, 10, 20, 20): RED})
    client.select(16, model=MODEL)
    batch = client.select(5, strategy="random", unit="tiles")
    assert list_bounds(batch) == [(0, 20, 64, 64)] and batch["picks"][0]["kind"] == "region"
    assert "parts of tiles" in batch["notes"][0]


def test_random_tiles_need_no_model_index(create_client):
    batch = create_client({}).select(3, strategy="random")
    assert (batch["unit"], batch["size"]) == ("tiles", 3) and "in tiles" in batch["notes"][0]


def test_regions_exclude_held_out_tiles(create_client, tmp_path):
    client = create_client(
        {(50, 20, 60, 30): RED, (65, 22, 71, 32): GREEN}, **GEOREFERENCED_PROFILE
    )
    shifted_transform = GEOREFERENCED_PROFILE["transform"] @ Affine.translation(64, 0)
    test_profile = GEOREFERENCED_PROFILE | {"transform": shifted_transform}
    client.add(write_raster(tmp_path / "test.tif", **test_profile), split="test")
    assert list_bounds(client.select(1, model=MODEL))[0] == (50, 20, 60, 30)


def test_fixed_input_size_and_typed_output_contents_are_supported(create_client):
    class FixedSizeServicer(own_detector.DetectorServicer):
        def ModelMetadata(self, request, context):
            response = super().ModelMetadata(request, context)
            response.inputs[0].shape[2:] = [96, 96]
            return response

        def ModelInfer(self, request, context):
            assert request.inputs[0].shape == [1, 3, 96, 96]
            response = super().ModelInfer(request, context)
            for tensor, content in zip(response.outputs, response.raw_output_contents, strict=True):
                tensor.contents.fp32_contents.extend(np.frombuffer(content, "f4"))
            response.ClearField("raw_output_contents")
            return response

    client = create_client({(120, 245, 140, 255): RED}, FixedSizeServicer())
    assert list_bounds(client.select(1, model=MODEL))[0] == (120, 245, 140, 255)


def override_outputs(monkeypatch, overrides):
    valid_outputs = own_detector.detect_objects(np.full((3, 9, 9), 200))
    monkeypatch.setattr(own_detector, "detect_objects", lambda image: valid_outputs | overrides)


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"BOXES": [[1, 1, np.nan, 9]]}, "NaN.*BOXES"),
        ({"BOXES": [[1, 1, 9]]}, r"BOXES.*\[1, 3\]"),
        ({"COUNT": 2}, "COUNT of 2"),
    ],
)
def test_invalid_model_output_is_rejected(create_client, monkeypatch, overrides, pattern):
    override_outputs(monkeypatch, overrides)
    client = create_client({})
    with pytest.raises(InvalidModelOutputError, match=pattern):
        client.select(2, model=MODEL)
    assert client.status()["pending"] == 0


def test_boxes_without_area_are_dropped(create_client, monkeypatch):
    override_outputs(monkeypatch, {"BOXES": [[5, 5, 5, 9]]})
    assert "no detections" in create_client({}).select(2, model=MODEL)["notes"][0]


def test_external_server_without_index_or_output_is_reported(create_client):
    client = create_client({})
    with pytest.raises(ModelIndexUnavailableError):
        client.select(2)
    with pytest.raises(MissingModelOutputError, match=r"DISAGREEMENT.*real-entropy"):
        client.select(2, strategy="real-mc-dropout", model=MODEL)


def test_unstable_objects_rejects_a_detector(client, pool, models):
    publish_random_model(models, "detect")
    with pytest.raises(IncompatibleModelError, match="detect:1"):
        client.select(2, strategy="unstable-objects")


def test_strategies_share_one_cached_scan(client, pool, models, tmp_path, monkeypatch):
    publish_random_model(models, "detect")
    first_batch = client.select(20)
    assert first_batch["strategy"] == "lean-balanced"
    client.release(first_batch["id"])
    with monkeypatch.context() as patch:
        patch.delattr(InferenceClient, "infer")
        for strategy in ("hybrid-cluster", "object-mc-dropout", "image-entropy"):
            client.release(client.select(20, strategy=strategy)["id"])
    for shard in (tmp_path / "workspace" / "cache").rglob("*.arrow"):
        shard.write_bytes(b"truncated")
    assert list_bounds(client.select(20)) == list_bounds(first_batch)


def test_detector_supports_a_budget_in_tiles(client, pool, models):
    publish_random_model(models, "detect")
    for requested, expected in (("auto", "hybrid-cluster"), ("image-random", "image-random")):
        batch = client.select(7, unit="tiles", strategy=requested)
        assert (batch["strategy"], batch["size"], batch["cost"]) == (expected, 7, 7)
    assert batch["model"] == ""


def test_unsupported_strategy_errors_list_alternatives(client, pool, models):
    with pytest.raises(NoTrainedModelError, match="k-center"):
        client.select(5, strategy="real-entropy")
    assert client.select(2, strategy="image-random")["unit"] == "tiles"
    publish_random_model(models)
    with pytest.raises(IncompatibleModelError, match="segment:1"):
        client.select(5, unit="objects")
    publish_random_model(models, "detect")
    with pytest.raises(MissingModelOutputError, match=r"labeledness.*real-entropy"):
        client.select(5, strategy="real-dmal")
    with pytest.raises(InvalidArgumentError, match=r"real-entropy.*objects"):
        client.select(5, strategy="real-entropy", unit="tiles")
    with pytest.raises(OutOfRangeError, match="gamma"):
        client.select(5, gamma=2)
    assert client.status()["pending"] == 2
