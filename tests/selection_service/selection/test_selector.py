"""Tile selection from real rasters, through the selection and inference services."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from prometheus_client import REGISTRY
from rasterio.warp import transform
from safetensors.torch import save

import skysift
from selection_service.strategies.registry import STRATEGY_REGISTRY
from skysift_core.enums import Task
from skysift_core.errors import (
    AmbiguousModelError,
    IncompatibleModelError,
    MissingModelOutputError,
    ModelNotFoundError,
    NoTrainedModelError,
    PoolExhaustedError,
    RequestMismatchError,
)
from skysift_core.models.model_repository import ModelRepository
from skysift_core.networks.device import Device
from skysift_core.networks.instability import compute_instability
from skysift_core.networks.runners.unet_runner import UNetRunner
from tests.support import (
    GEOREFERENCED_PROFILE,
    UTM,
    build_coco,
    build_random_unet,
    generate_texture,
    publish_random_model,
    write_json,
    write_raster,
)


def list_positions(batch):
    return [(pick["scene"], pick["col"], pick["row"]) for pick in batch["picks"]]


def list_scores(batch):
    return [pick["score"] for pick in batch["picks"]]


def count_inferred_tiles():
    return REGISTRY.get_sample_value("skysift_batch_tiles_sum")


def add_scenes(client, directory, pixels_by_name):
    paths = [write_raster(directory / name, pixels) for name, pixels in pixels_by_name.items()]
    client.add(paths, tile_size=64)


@pytest.mark.parametrize(
    "strategy", [name for name, entry in STRATEGY_REGISTRY.items() if Task.SEGMENT in entry.tasks]
)
def test_pending_and_labelled_tiles_are_excluded_across_restarts(tmp_path, models, strategy):
    publish_random_model(models)
    for seed, name in enumerate(("labelled", "test", "a", "b")):
        write_raster(tmp_path / f"{name}.tif", generate_texture(192, 128, seed=seed))
    labels = write_json(tmp_path / "labels.json", build_coco({"labelled.tif": [(5, 5, 20, 20)]}))
    positions = []
    for _ in range(3):
        with skysift.Client(tmp_path / "workspace") as client:
            client.add(tmp_path / "test.tif", split="test", tile_size=64)
            client.add(tmp_path, labels)
            batch = client.select(5, strategy=strategy)
            positions += list_positions(batch)
    assert len(positions) == len(set(positions)) == 12
    assert {scene for scene, _, _ in positions} == {"a.tif", "b.tif"}
    assert "2 remaining" in batch["notes"][-1]


def test_mc_dropout_picks_the_most_uncertain_preselected_tiles(client, models, tmp_path):
    runner = UNetRunner(*publish_random_model(models), Device.detect())
    scenes = {f"{seed}.tif": generate_texture(320, 256, seed=seed) for seed in range(4)}
    add_scenes(client, tmp_path, scenes)
    grid = [(name, x, y) for name in scenes for y in range(0, 256, 64) for x in range(0, 320, 64)]
    tiles = np.stack([scenes[name][:, y : y + 64, x : x + 64] for name, x, y in grid])
    scores = runner.run(tiles, None, ["RESPONSE", "UNCERTAINTY"])
    preselected = np.argsort(-scores["RESPONSE"])[:40]
    expected = preselected[np.argsort(-scores["UNCERTAINTY"][preselected])[:2]]

    batch = client.select(2, strategy="mc-dropout")
    assert list_positions(batch) == [grid[index] for index in expected]
    assert list_scores(batch) == pytest.approx(scores["UNCERTAINTY"][expected], rel=0.01)
    [note] = batch["notes"]
    assert "40 of the 80" in note
    client.release(batch["id"])
    random_batch = client.select(2, strategy="random")
    assert set(list_positions(random_batch)) <= {grid[index] for index in preselected}


def test_auto_divides_instability_by_rank_within_the_scene(client, models, tmp_path):
    runner = UNetRunner(*publish_random_model(models), Device.detect())
    scenes = {
        f"{seed}.tif": generate_texture(64 * tile_count, 64, seed=seed)
        for seed, tile_count in enumerate((1, 5, 9))
    }
    add_scenes(client, tmp_path, scenes)
    instabilities = {}
    for name, pixels in scenes.items():
        tiles = np.stack(np.split(pixels, pixels.shape[2] // 64, axis=2))
        for index, maps in enumerate(runner.run(tiles, None, ["PROBABILITY"])["PROBABILITY"]):
            instabilities[name, 64 * index, 0] = compute_instability(maps)
    expected = {}
    for _ in range(7):
        picked_scenes = [name for name, _, _ in expected]
        scores = {
            position: instability / (1 + picked_scenes.count(position[0]))
            for position, instability in instabilities.items()
            if position not in expected
        }
        best_position = max(scores, key=scores.get)
        expected[best_position] = scores[best_position]

    batch = client.select(7)
    assert batch["strategy"] == "unstable-objects" and list_positions(batch) == list(expected)
    assert list_scores(batch) == pytest.approx(list(expected.values()), rel=1e-3)
    assert {name for name, _, _ in expected} == set(scenes) and min(expected.values()) > 0


def test_scores_are_cached_until_the_model_or_the_scene_changes(client, models, pool):
    def count_rescored_tiles():
        initial_count = count_inferred_tiles()
        client.release(client.select(3)["id"])
        return count_inferred_tiles() - initial_count

    publish_random_model(models)
    assert [count_rescored_tiles(), count_rescored_tiles()] == [48, 0]
    write_raster(pool / "a.tif", generate_texture(seed=99))
    client.add(pool)
    assert count_rescored_tiles() == 16
    publish_random_model(models, seed=1)
    assert count_rescored_tiles() == 48
    for shard in (models.parent / "cache").rglob("*.arrow"):
        shard.write_bytes(shard.read_bytes()[:100])
    assert count_rescored_tiles() == 48


@pytest.mark.parametrize("strategy", ["auto", "hybrid-cluster", "random", "robust-k-center"])
def test_first_batch_needs_no_model_and_no_labels(client, tmp_path, strategy):
    add_scenes(client, tmp_path, {"a.tif": generate_texture(bands=5, dtype="uint16", top=2047)})
    batch = client.select(4, strategy=strategy)
    assert len(set(list_positions(batch))) == 4
    assert batch["model"] == ("" if strategy == "random" else "encoder:1")


@pytest.mark.parametrize("strategy", ["random", "k-center", "hybrid-cluster"])
@pytest.mark.parametrize("nodata", [0, None])
def test_blank_tiles_are_never_picked(client, models, tmp_path, strategy, nodata):
    publish_random_model(models)
    pixels = generate_texture() * np.tri(256, dtype=np.uint8)
    client.add(write_raster(tmp_path / "a.tif", pixels, nodata=nodata), tile_size=64)
    positions = list_positions(client.select(16, strategy=strategy))
    assert len(positions) == 10 and all(column <= row for _, column, row in positions)
    with pytest.raises(PoolExhaustedError):
        client.select(1, strategy=strategy)


@pytest.mark.parametrize("strategy", ["random", "hybrid-cluster"])
def test_unreadable_scene_is_skipped_and_reported(client, models, pool, strategy):
    publish_random_model(models)
    (pool / "a.tif").unlink()
    (pool / "b.tif").write_bytes((pool / "b.tif").read_bytes()[:100_000])
    batch = client.select(48, strategy=strategy)
    assert {scene for scene, _, _ in list_positions(batch)} == {"c.tif"}
    assert "a.tif" in batch["notes"][0] and "b.tif" in batch["notes"][1]


def test_slivers_are_picked_only_when_no_other_tile_remains(client, models, tmp_path):
    publish_random_model(models)
    add_scenes(client, tmp_path, {"a.tif": generate_texture(129, 129)})
    assert {(pick["width"], pick["height"]) for pick in client.select(4)["picks"]} == {(64, 64)}
    assert client.select(9)["size"] == 5


def test_scene_deleted_after_selection_loses_only_its_chips(client, pool, tmp_path):
    output_directory = tmp_path / "batch"
    client.select(48, output_directory, strategy="random", chips=False)
    (pool / "a.tif").unlink()
    assert "16 pick" in client.select(48, output_directory, strategy="random")["notes"][0]
    assert len(list(output_directory.glob("chips/*.png"))) == 32


def test_unsuitable_models_are_rejected_without_side_effects(client, models, pool, tmp_path):
    def assert_rejected(error_class, pattern=None, **arguments):
        with pytest.raises(error_class, match=pattern):
            client.select(3, tmp_path / "batch", **arguments)
        assert not (tmp_path / "batch").exists() and client.status()["pending"] == 0

    assert_rejected(NoTrainedModelError, "k-center", strategy="mc-dropout")
    publish_random_model(models, dropout=0.0)
    alternatives = "random, k-center, robust-k-center"
    assert_rejected(MissingModelOutputError, f" dropout.*{alternatives}", strategy="mc-dropout")
    assert_rejected(ModelNotFoundError, "segment:5", model="segment:5")
    publish_random_model(models, "grey", bands=1, mean=[0.0], std=[1.0])
    assert_rejected(AmbiguousModelError)
    assert_rejected(IncompatibleModelError, "1 band", model="grey")
    assert client.select(3, model="segment")["strategy"] == "unstable-objects"


def test_concurrent_selections_share_no_pick(client, models, pool, tmp_path):
    publish_random_model(models)
    with skysift.Client(tmp_path / "workspace") as other_client, ThreadPoolExecutor(2) as executor:
        futures = [
            executor.submit(caller.select, 10, strategy="mc-dropout")
            for caller in (client, other_client)
        ]
        positions = {position for future in futures for position in list_positions(future.result())}
    assert len(positions) == 20


def test_repeated_selection_returns_the_batch_and_preserves_edits(client, pool, tmp_path):
    output_directory = tmp_path / "batch"
    batch_file = output_directory / "batch.geojson"
    batch = client.select(3, output_directory, strategy="random")
    edited_text = batch_file.read_text().replace("pending", "done", 1)
    batch_file.write_text(edited_text)
    (output_directory / batch["picks"][0]["chip"]).unlink()
    assert client.select(3, output_directory, strategy="random") == batch
    assert batch_file.read_text() == edited_text
    assert len(list(output_directory.glob("chips/*"))) == 3
    with pytest.raises(RequestMismatchError, match=r"budget\W.*3.*4"):
        client.select(4, output_directory, strategy="random")
    assert client.status()["pending"] == 3
    assert client.release(output_directory) == {"released": 3} and client.status()["pending"] == 0


def test_chips_have_full_resolution_and_picks_are_in_wgs84(client, tmp_path):
    pixels = generate_texture(512, 512)
    scene = write_raster(tmp_path / "a.tif", pixels, **GEOREFERENCED_PROFILE)
    client.add(scene, tile_size=64, scale=0.25)
    output_directory = tmp_path / "batch"
    client.select(4, output_directory, strategy="random")
    for feature in json.loads((output_directory / "batch.geojson").read_text())["features"]:
        pick = feature["properties"]
        chip = np.array(Image.open(output_directory / pick["chip"])).transpose(2, 0, 1)
        x, y = pick["col"] - pick["chip_col"], pick["row"] - pick["chip_row"]
        expected_pixels = pixels[:, pick["row"] :, pick["col"] :][:, :256, :256]
        assert chip.shape == (3, 320, 320)
        assert (chip[:, y : y + 256, x : x + 256] == expected_pixels).all()
        corner = transform(UTM, "EPSG:4326", [500_000 + pick["col"] / 2], [5e6 - pick["row"] / 2])
        assert feature["geometry"]["coordinates"][0][0] == pytest.approx(np.ravel(corner), abs=1e-9)


def test_chip_can_exceed_the_message_size_limit(client, tmp_path):
    client.add(write_raster(tmp_path / "a.tif", generate_texture(1400, 1400)), tile_size=1408)
    [(_, png)] = client.chips(client.select(1, strategy="random")["id"])
    assert len(png) > 4 << 20 and Image.open(io.BytesIO(png)).convert("L").size == (1400, 1400)


def test_second_selection_needs_no_inference(client, models, pool):
    publish_random_model(models)
    client.select(1, preselect=0.6)
    initial_count = count_inferred_tiles()
    [note] = client.select(1, preselect=0.6)["notes"]
    assert "28 of the 47" in note
    assert count_inferred_tiles() == initial_count


def test_model_without_predictions_gives_a_random_sample(client, models, pool):
    network, manifest = build_random_unet()
    weights = network.state_dict() | {"head.bias": torch.tensor([-100.0])}
    ModelRepository(models).publish_version("segment", manifest, save(weights), True)
    batch = client.select(6, seed=0)
    assert {(pick["score"], pick["reason"]) for pick in batch["picks"]} == {(0, "random sample")}
    client.release(batch["id"])
    assert list_positions(client.select(6, seed=1)) != list_positions(batch)
