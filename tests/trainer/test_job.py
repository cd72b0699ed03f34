"""Training, promotion and evaluation through the job, with a U-Net."""

import json
import time
from dataclasses import replace

import numpy as np
import pytest
import shapely

from skysift_core.enums import Split
from skysift_core.errors import InsufficientLabelsError, NoTestScenesError, OutOfRangeError
from skysift_core.models.model_repository import ModelRepository
from skysift_core.runtime.progress import ignore_progress
from tests.support import build_feature, generate_texture, write_geojson, write_raster
from trainer import job
from trainer.options import TrainingOptions


def add_labelled_scene(client, directory, seed, split, dtype="uint8", max_value=255, band_count=3):
    """Add a dark scene with bright squares and diamonds, some of them across tile seams."""
    pixels = generate_texture(256, 256, band_count, dtype, seed, max_value // 3)
    name = f"{split}-{seed}.tif"
    features = []
    ys, xs = np.mgrid[:256, :256] + 0.5
    for index, cell in enumerate(np.random.default_rng(seed).permutation(25)[:12]):
        centre = shapely.Point(np.array(divmod(cell, 5)) * 48 + 28)
        shape = centre.buffer(14, quad_segs=1) if index % 2 else centre.buffer(11).envelope
        pixels[:, shapely.contains_xy(shape, xs, ys)] = max_value
        features.append(build_feature(shape, scene=name))
    labels = write_geojson(directory / "labels.geojson", features)
    client.add(write_raster(directory / name, pixels), labels, split=split, tile_size=64)


@pytest.fixture
def labelled_client(client, tmp_path):
    for seed, split in enumerate(Split):
        add_labelled_scene(client, tmp_path, seed, split)
    return client


@pytest.fixture
def repository(tmp_path):
    return ModelRepository(tmp_path / "repository")


def test_training_converges_and_worse_version_is_published_but_not_served(client, tmp_path):
    for seed, split in enumerate(Split):
        add_labelled_scene(client, tmp_path, seed, split, "uint16", max_value=2047, band_count=4)
    converged = client.train(max_steps=60)
    assert converged["served"]
    assert converged["validation_ap50"] > 0.8
    assert converged["tiles"] == 16

    worse = client.train(max_steps=1, from_scratch=True)
    assert not worse["served"]
    assert "not served" in worse["notes"][0]
    assert [(row["version"], row["served"]) for row in client.models()] == [(1, True), (2, False)]

    metrics = client.evaluate()
    assert metrics["version"] == 1
    assert metrics["ap50"] > 0.8 > client.evaluate("segment:2")["ap50"]
    assert max(point["recall"] for point in metrics["half_area_curve"]) == 1
    # Unlike `==`, `repr` distinguishes enum members and NumPy scalars from plain JSON values.
    for result in (converged, metrics):
        assert repr(result) == repr(json.loads(json.dumps(result)))


@pytest.mark.parametrize(
    ("ap50", "served_ap50", "served_version", "expected"),
    [(0.699, 0.7, 1, True), (0.69, 0.7, 1, False), (None, None, 1, True), (0.0, None, None, True)],
)
def test_promotion_requires_ap50_within_tolerance(ap50, served_ap50, served_version, expected):
    is_promoted, _ = job.should_promote(ap50, served_ap50, served_version)
    assert is_promoted == expected


def test_weights_depend_on_seed_and_not_on_held_out_labels(labelled_client, repository):
    def train_weights(name, snapshot, seed):
        options = TrainingOptions(name=name, max_steps=2, seed=seed)
        job.train_model(snapshot, repository, options, time.monotonic(), ignore_progress)
        return repository.load_weights(name, 1)

    full_snapshot = labelled_client.snapshot()
    pool_snapshot = replace(full_snapshot, scenes=full_snapshot.get_split(Split.POOL))
    weights = train_weights("a", full_snapshot, seed=1)
    assert train_weights("b", pool_snapshot, seed=1) == weights
    assert train_weights("c", pool_snapshot, seed=2) != weights


def test_interrupted_run_resumes_from_checkpoint(labelled_client, repository):
    snapshot, options = labelled_client.snapshot(), TrainingOptions(max_steps=4)
    reported_steps = []

    def interrupt_after_second_step(stage, completed_count, total_count):
        if stage == "training":
            reported_steps.append(completed_count)
            if reported_steps == [1, 2]:
                raise KeyboardInterrupt

    def run_training():
        job.train_model(
            snapshot, repository, options, time.monotonic(), interrupt_after_second_step
        )

    with pytest.raises(KeyboardInterrupt):
        run_training()
    assert repository.list_names() == []
    run_training()
    assert reported_steps == [1, 2, 3, 4]
    assert not list(repository.root.glob("*/interrupted*"))


def test_training_requires_background_and_objects_that_cover_a_pixel(client, pool, tmp_path):
    path = tmp_path / "labels.json"
    client.import_labels(write_geojson(path, [build_feature((5, 5, 30, 30), scene="a.tif")]))
    with pytest.raises(InsufficientLabelsError, match="background"):
        client.train(max_steps=1)

    subpixel_labels = write_geojson(path, [build_feature((5, 5, 5.2, 5.2), scene="b.tif")])
    client.import_labels(subpixel_labels, replace=True)
    client.add(pool, subpixel_labels)
    with pytest.raises(InsufficientLabelsError, match="pixel"):
        client.train(max_steps=1)


def test_paper_recipe_trains(labelled_client):
    result = labelled_client.train(recipe="paper", max_steps=20)
    assert result["steps"] == 20
    assert result["validation_ap50"] > 0.2


def test_time_limit_below_overhead_is_rejected(labelled_client, repository):
    snapshot, options = labelled_client.snapshot(), TrainingOptions(max_minutes=1)
    with pytest.raises(OutOfRangeError, match="max_minutes"):
        job.train_model(snapshot, repository, options, time.monotonic() - 59, ignore_progress)
    assert repository.list_names() == []


def test_evaluation_requires_test_scenes(client, tmp_path):
    add_labelled_scene(client, tmp_path, 0, Split.POOL)
    client.train(max_steps=1)
    with pytest.raises(NoTestScenesError):
        client.evaluate()
