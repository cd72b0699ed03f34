"""Workspaces, models, batch directories and studies that commit bf44d67 wrote still open."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch

import skysift
from skysift.cli.main import main
from skysift_core.models.model_repository import ModelRepository
from skysift_core.networks.device import Device
from skysift_core.networks.runners.loading import load_runner

ARCHIVED_ROOT = "/srv/skysift-fixture"


@pytest.fixture
def root(tmp_path):
    """Extract the archive, and point its absolute paths at the extracted copy."""
    with tarfile.open(Path(__file__).with_name("bf44d67.tar.xz")) as archive:
        archive.extractall(tmp_path)
    for path in (tmp_path / "expected.json", tmp_path / "study/study.json"):
        path.write_text(path.read_text().replace(ARCHIVED_ROOT, str(tmp_path)))
    for path in tmp_path.rglob("ledger.sqlite"):
        with closing(sqlite3.connect(path)) as ledger, ledger:
            ledger.execute(
                "UPDATE scenes SET path = replace(path, :old, :new), "
                "listed_path = replace(listed_path, :old, :new)",
                {"old": ARCHIVED_ROOT, "new": str(tmp_path)},
            )
    return tmp_path


@pytest.fixture
def expected(root):
    return json.loads((root / "expected.json").read_text())


@pytest.fixture
def client(root):
    with skysift.Client(root / "workspace") as client:
        yield client


def test_workspace_reports_the_same_scenes_labels_and_models(root, client, expected):
    assert client.status() == expected["status"]
    assert client.scenes() == expected["scenes"]
    assert client.models() == expected["models"]
    client.export(root / "current.json")
    assert json.loads((root / "current.json").read_text()) == expected["export"]


@pytest.mark.parametrize("name", ["segment", "detect"])
def test_model_computes_the_same_outputs(root, expected, name):
    repository, outputs = ModelRepository(root / "workspace/models"), expected["outputs"][name]
    device = Device(torch.device("cpu"), torch.float32)
    runner = load_runner(
        repository.load_manifest(name, 1), repository.load_weights(name, 1), device
    )
    with rasterio.open(root / "scenes/a.tif") as raster:
        actual = runner.run(raster.read()[None, :, :64, :64], None, list(outputs))
    for output, values in outputs.items():
        assert np.any(values)
        np.testing.assert_allclose(actual[output], values, rtol=2e-3, atol=1e-4)


def test_batch_directories_resume_and_accept_labels(root, client, expected):
    for name, batch in expected["batches"].items():
        assert client.batch(root / name) == batch
    repeated = client.select(2, root / "round-2", model="detect", format="cvat")
    assert repeated["picks"] == expected["batches"]["round-2"]["picks"]
    result = client.import_labels(root / "round-2/cvat.zip", root / "round-2", all_reviewed=True)
    assert (result["done"], result["pending"]) == (len(repeated["picks"]), 0)


@pytest.mark.parametrize("task", ["segment", "detect"])
def test_training_continues_the_stored_version(client, task):
    result = client.train(task, max_steps=1)
    assert (result["version"], result["started_from"]) == (2, 1)


def test_study_keeps_its_runs_and_accepts_another_strategy(root):
    results_path = root / "study/results.json"
    stored = json.loads(results_path.read_text())
    assert main(["report", str(root / "study")]) == 0
    study = f"{root}/scenes --labels {root}/labels.json --out {root}/study"
    sizes = "--budget 2 --rounds 1 --seeds 1 --max-steps 1 --tile-size 64"
    assert main(f"simulate {study} {sizes} --strategies mc-dropout,random".split()) == 0
    current = json.loads(results_path.read_text())
    assert current["runs"][:2] == stored["runs"]
    assert [run["strategy"] for run in current["runs"][2:]] == ["random", "random"]
    assert current["design"] == stored["design"] | {"strategies": ["mc-dropout", "random"]}
