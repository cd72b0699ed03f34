"""Training and evaluation of detectors on scenes of coloured squares."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors.torch import load

import skysift
from skysift.cli.main import main
from skysift.simulation.oracle import Labeller
from skysift_core.enums import PickKind, Split, Task
from skysift_core.errors import InsufficientLabelsError, InvalidArgumentError, PoolExhaustedError
from skysift_core.imagery.grid import Window
from skysift_core.models.model_repository import ModelRepository
from skysift_core.models.tensor_contract import TensorName
from skysift_core.networks.device import Device
from skysift_core.networks.runners.loading import load_runner
from skysift_core.runtime.progress import ignore_progress
from skysift_core.snapshot import ReviewedArea
from tests.support import generate_texture, publish_random_model, write_raster
from trainer import job
from trainer.detection.evaluation import detect_objects
from trainer.engine.average_precision import AveragePrecision
from trainer.options import TrainingOptions

COLOURS = {"red": (255, 60, 60), "green": (60, 255, 60), "blue": (60, 60, 255)}
CLASS_PROBABILITIES = (0.6, 0.3, 0.1)


class TrainedWorkspace(NamedTuple):
    directory: Path
    labeller: Labeller
    """Has the ground truth of the workspace's unlabelled pool scene."""


def generate_squares(seed, size, density):
    """Return pixels and objects: squares of 12 px in a fraction `density` of the 18 px cells."""
    rng = np.random.default_rng(seed)
    pixels = generate_texture(size, size, seed=seed, top=90)
    objects = []
    for cell_x, cell_y in 18 * np.argwhere(rng.random((size // 18, size // 18)) < density) + 1:
        x = int(cell_x + rng.integers(4))
        y = int(cell_y + rng.integers(4))
        class_name = str(rng.choice(list(COLOURS), p=CLASS_PROBABILITIES))
        pixels[:, y : y + 12, x : x + 12] = np.reshape(COLOURS[class_name], (3, 1, 1))
        objects.append((class_name, (x, y, x + 12, y + 12)))
    return pixels, objects


def add_labelled_scene(client, path, pixels, objects, **options):
    labels = Labeller({path.name: objects}).label_scenes(path.with_suffix(".json"))
    client.add(write_raster(path, pixels), labels, tile_size=128, **options)


def load_first_version(repository, name):
    manifest, weights = repository.load_manifest(name, 1), repository.load_weights(name, 1)
    return load_runner(manifest, weights, Device.detect())


@pytest.fixture(scope="module")
def trained_workspace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("squares")
    with skysift.Client(directory / "workspace") as client:
        add_labelled_scene(client, directory / "a.tif", *generate_squares(0, 256, 0.5))
        add_labelled_scene(
            client, directory / "v.tif", *generate_squares(1, 128, 0.5), split=Split.VALIDATION
        )
        add_labelled_scene(
            client, directory / "t.tif", *generate_squares(2, 300, 0.8), split=Split.TEST
        )
        pixels, objects = generate_squares(3, 256, 0.3)
        client.add(write_raster(directory / "p.tif", pixels), tile_size=128)
        client.train(Task.DETECT, max_steps=50)
    return TrainedWorkspace(directory / "workspace", Labeller({"p.tif": objects}))


@pytest.fixture
def trained_client(trained_workspace, tmp_path):
    directory = shutil.copytree(trained_workspace.directory, tmp_path / "workspace")
    with skysift.Client(directory) as client:
        yield client


@pytest.fixture
def repository(models):
    return ModelRepository(models)


def test_detector_finds_over_500_small_objects_in_one_tile(trained_client, repository):
    pixels, objects = generate_squares(9, 512, 0.9)
    assert len(objects) > 650
    runner = load_first_version(repository, "detect")
    outputs = runner.run(pixels[None], None, [TensorName.BOXES, TensorName.SCORES])
    metric = AveragePrecision()
    object_boxes = np.array([box for _, box in objects])
    metric.add_scene(outputs[TensorName.BOXES][0], outputs[TensorName.SCORES][0], object_boxes)
    assert metric.compute_ap() > 0.9


def test_ap50_equals_pycocotools_without_detection_cap(trained_client, repository):
    trained_client.train(Task.DETECT, name="weak", max_steps=10)
    snapshot = trained_client.snapshot()
    [test_scene] = snapshot.get_split(Split.TEST)

    def build_annotation(class_name, box, **fields):
        bbox = [float(box[0]), float(box[1]), float(box[2] - box[0]), float(box[3] - box[1])]
        category_id = snapshot.classes.index(class_name)
        return {"image_id": 0, "category_id": category_id, "bbox": bbox, **fields}

    ground_truth = COCO()
    ground_truth.dataset = {
        "images": [{"id": 0}],
        "categories": [{"id": category_id} for category_id in range(3)],
        "annotations": [
            build_annotation(class_name, shape.bounds, id=object_id, iscrowd=0, area=shape.area)
            for object_id, (class_name, shape) in enumerate(test_scene.objects, 1)
        ],
    }
    ground_truth.createIndex()
    detections = detect_objects(load_first_version(repository, "weak"), test_scene.scene)
    results = [
        build_annotation(class_name, box, score=score)
        for class_name, (boxes, scores) in detections.items()
        for box, score in zip(boxes, scores, strict=True)
    ]
    reference = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    reference.params.maxDets = [10**6]
    reference.params.iouThrs = np.array([0.5])
    reference.params.areaRng = reference.params.areaRng[:1]
    reference.evaluate()
    reference.accumulate()
    expected_ap50s = reference.eval["precision"][0, :, :, 0, 0].mean(0)

    actual = trained_client.evaluate("weak")
    assert 0.02 < actual["ap50"] < 0.99
    assert actual["ap50_by_class"] == pytest.approx(
        dict(zip(snapshot.classes, expected_ap50s, strict=True))
    )
    assert actual["ap50"] == pytest.approx(expected_ap50s.mean())
    assert actual["thirds"] == {"common": ["red"], "middle": ["green"], "rare": ["blue"]}
    # Unlike `==`, `repr` distinguishes NumPy scalars from plain JSON values.
    assert repr(actual) == repr(json.loads(json.dumps(actual)))


def test_cli_runs_a_detection_round(trained_client, trained_workspace, tmp_path, capsys):
    def run_cli(*arguments):
        assert main([*map(str, arguments), "-w", str(tmp_path / "workspace")]) == 0
        return capsys.readouterr().out

    def count_objects():
        return sum(trained_client.status()["objects"].values())

    batch_directory = tmp_path / "batch-1"
    output = run_cli(
        "select", "--budget", 20, "--strategy", "real-entropy", "--out", batch_directory
    )
    assert "regions in 1 scene by real-entropy with detect:1: about 2" in output
    features = json.loads((batch_directory / "batch.geojson").read_text())["features"]
    assert len(list((batch_directory / "chips").iterdir())) == len(features)

    initial_object_count = count_objects()
    picks = [feature["properties"] for feature in features]
    labels = trained_workspace.labeller.label_picks(picks, tmp_path / "labels.json")
    run_cli("import", labels, "--batch", batch_directory, "--all-reviewed")
    assert 10 <= count_objects() - initial_object_count <= 40
    assert "regions  " in run_cli("status")

    result = json.loads(run_cli("train", "--task", "detect", "--dmal", "--max-steps", 3, "--json"))
    assert result["started_from"] == 1
    dmal_flags = ["--strategy", "real-dmal", "--model", "detect:2"]
    output = run_cli("select", "--budget", 5, *dmal_flags, "--out", tmp_path / "batch-2")
    assert "by real-dmal" in output
    assert "Rare classes: " in run_cli("evaluate", "--model", "detect:1")


def test_new_class_preserves_weights_of_existing_classes(trained_client, repository, tmp_path):
    pixels, objects = generate_squares(5, 128, 0.3)
    pixels[:, 100:120, 100:120] = 255
    objects.append(("white", (100, 100, 120, 120)))
    add_labelled_scene(trained_client, tmp_path / "n.tif", pixels, objects, new_classes=["white"])
    assert trained_client.train(Task.DETECT, max_steps=1)["started_from"] == 1
    parent_weights, weights = (
        load(repository.load_weights("detect", version))["classifier.weight"] for version in (1, 2)
    )
    assert len(weights) == 5
    assert (weights[:4] - parent_weights).abs().max() < 1e-3
    assert trained_client.evaluate("detect:2")["ap50"] > 0.8


@pytest.mark.parametrize("options", [{"recipe": "paper"}, {"backbone": "resnet18"}])
def test_other_recipes_and_backbones_are_deterministic(trained_client, repository, options):
    for name in "ab":
        assert trained_client.train(Task.DETECT, name=name, max_steps=2, **options)["steps"] == 2
    assert repository.load_weights("a", 1) == repository.load_weights("b", 1)


def test_training_rejects_model_name_of_another_task(trained_client, models):
    publish_random_model(models)
    with pytest.raises(InvalidArgumentError, match=r"segment.*detect"):
        trained_client.train(Task.DETECT, name="segment")


def test_dmal_requires_unlabelled_tiles(trained_client):
    trained_client.select(99, strategy="image-random", unit="tiles")
    with pytest.raises(PoolExhaustedError):
        trained_client.train(Task.DETECT, dmal=True, max_steps=1)


def test_much_smaller_objects_rebuild_the_config(client, repository, tmp_path):
    add_labelled_scene(client, tmp_path / "a.tif", generate_texture(), [("red", (9, 9, 70, 70))])
    client.train(Task.DETECT, max_steps=1)
    add_labelled_scene(client, tmp_path / "b.tif", *generate_squares(0, 128, 0.5), new_classes=True)
    assert client.train(Task.DETECT, max_steps=1)["started_from"] == 1
    configs = [repository.load_manifest("detect", version).detector for version in (1, 2)]
    assert [(config.zoom, config.first_stage) for config in configs] == [(0.5, 1), (1, 0)]


@pytest.mark.parametrize("task", Task)
def test_matched_box_picks_provide_no_background(trained_client, repository, task):
    snapshot = trained_client.snapshot()
    [pool_scene] = snapshot.get_split(Split.POOL)
    window = Window.from_bounds(pool_scene.objects[0].shape.bounds)
    snapshot.scenes = [replace(pool_scene, areas=[ReviewedArea(window, ("red",), PickKind.BOX)])]
    with pytest.raises(InsufficientLabelsError, match="background"):
        job.train_model(snapshot, repository, TrainingOptions(task), 0, ignore_progress)
