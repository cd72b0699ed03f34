"""The typed surface of the Python API: its keywords and its results."""

import dataclasses
import inspect
import json
import shutil
import subprocess
import sys
from types import NoneType, UnionType
from typing import get_args, get_origin, get_type_hints, is_typeddict

import numpy as np
import pytest
import torch
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from skysift import BudgetUnit, Client, Split, Task, results
from skysift.batch_export import BatchExportOptions
from skysift.formats.readers.label_file import LabelOptions
from skysift.maintenance import back_up_workspace, prune_workspace
from skysift.workspace import Workspace
from skysift_core.errors import InvalidArgumentError
from skysift_core.models.model_repository import ModelRepository
from skysift_core.rpc.security import ClientSecurity
from tests.support import (
    GEOREFERENCED_PROFILE,
    build_coco,
    draw_bright_boxes,
    write_json,
    write_raster,
)
from trainer.options import ImportOptions, TrainingOptions

PUBLIC_METHODS = {
    name: method
    for name, method in inspect.getmembers(Client, inspect.isfunction)
    if not name.startswith("_")
}


def assert_matches_type(value, annotation, location):
    """Compare exact types, so that an enum member or a NumPy scalar does not pass as a builtin."""
    arguments = get_args(annotation)
    if is_typeddict(annotation):
        field_types = get_type_hints(annotation)
        assert annotation.__required_keys__ <= value.keys() <= field_types.keys(), location
        for key, item in value.items():
            assert_matches_type(item, field_types[key], f"{location}.{key}")
    elif get_origin(annotation) is UnionType:
        [item_type] = set(arguments) - {NoneType}
        if value is not None:
            assert_matches_type(value, item_type, location)
    elif get_origin(annotation) is list:
        assert type(value) is list, location
        for item in value:
            assert_matches_type(item, arguments[0], location)
    elif get_origin(annotation) is dict:
        for key, item in value.items():
            assert_matches_type(key, arguments[0], location)
            assert_matches_type(item, arguments[1], f"{location}.{key}")
    else:
        assert type(value) is annotation, location


def call_and_check(function, *arguments, **keywords):
    """Return the result of `function`, after checking it against the return annotation."""
    result = function(*arguments, **keywords)
    assert_matches_type(result, get_type_hints(function)["return"], function.__name__)
    assert json.loads(json.dumps(result)) == result
    return result


def test_constructor_rejects_misspelt_keyword(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TypeError, match="worksapce"):
        Client(worksapce="workspace")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("method_name", "arguments", "keyword"),
    [
        ("add", ["scenes"], "tilesize"),
        ("select", [5, "batch"], "prefil"),
        ("import_labels", ["labels.json"], "new_class"),
        ("train", [], "max_step"),
        ("import_model", ["model.pt"], "minsize"),
    ],
)
def test_method_rejects_misspelt_keyword_before_creating_files(
    client, tmp_path, monkeypatch, method_name, arguments, keyword
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TypeError, match=keyword):
        getattr(client, method_name)(*arguments, **{keyword: 64})
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["__init__", *PUBLIC_METHODS])
def test_every_parameter_is_explicit_and_documented(name):
    method = getattr(Client, name)
    docstring = (Client if name == "__init__" else method).__doc__
    for parameter in list(inspect.signature(method).parameters.values())[1:]:
        assert parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        assert f" {parameter.name}: " in docstring


@pytest.mark.parametrize(
    ("method", "options_class"),
    [
        (Client.__init__, ClientSecurity),
        (Client.add, LabelOptions),
        (Client.import_labels, LabelOptions),
        (Client.select, BatchExportOptions),
        (Client.train, TrainingOptions),
        (Client.import_model, ImportOptions),
    ],
)
def test_keywords_match_the_fields_and_defaults_of_the_options(method, options_class):
    expected_defaults = {
        field.name: field.default
        for field in dataclasses.fields(options_class)
        # `LabelOptions.statuses` is internal to reading an area of interest.
        if field.init and field.name != "statuses"
    }
    parameters = inspect.signature(method).parameters
    assert {name: parameters[name].default for name in expected_defaults} == expected_defaults


def test_unknown_split_and_task_are_rejected_before_creating_files(client, tmp_path):
    with pytest.raises(InvalidArgumentError, match="'holdout'"):
        client.add(tmp_path, split="holdout")
    with pytest.raises(InvalidArgumentError, match="'classify'"):
        client.train("classify")
    assert not any(tmp_path.iterdir())


def test_enum_members_and_strings_are_interchangeable(client, pool, tmp_path):
    client.add(write_raster(tmp_path / "member.tif"), split=Split.TEST)
    client.add(write_raster(tmp_path / "string.tif"), split="test")
    assert client.status()["splits"]["test"] == 2
    batch = client.select(2, tmp_path / "batch", strategy="random", unit=BudgetUnit.TILES)
    repeated = client.select(2, tmp_path / "batch", strategy="random", unit="tiles")
    assert repeated["id"] == batch["id"]


def test_package_import_loads_no_heavy_dependency():
    script = "import sys, skysift; skysift.Task, skysift.results; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"google.protobuf", "grpc", "numpy", "torch"} & set(modules)


@pytest.fixture
def labelled_client(client, tmp_path):
    """`client` with a labelled scene of three classes in each split, and one unlabelled scene."""
    boxes = [(10, 10, 30, 30), (70, 20, 95, 40), (30, 80, 50, 105)]
    for seed, split in enumerate(Split):
        pixels = draw_bright_boxes(boxes, 128, 128, seed)
        scene_path = write_raster(tmp_path / "scenes" / f"{split}.tif", pixels)
        coco = build_coco({scene_path.name: boxes})
        coco["categories"] = [{"id": index, "name": name} for index, name in enumerate("abc")]
        for index, annotation in enumerate(coco["annotations"]):
            annotation["category_id"] = index
        label_path = write_json(tmp_path / "labels.json", coco)
        call_and_check(client.add, scene_path, label_path, split=split, tile_size=64)
    client.add(write_raster(tmp_path / "scenes" / "unlabelled.tif", **GEOREFERENCED_PROFILE))
    return client


def test_labelling_results_match_their_types(labelled_client, tmp_path):
    client, batch_directory = labelled_client, tmp_path / "batch"
    batch = call_and_check(client.select, 2, batch_directory, strategy="random")
    assert batch.keys() == get_type_hints(results.BatchResult).keys()
    assert "files" not in call_and_check(client.batch, batch_directory)
    assert call_and_check(client.status)["open_batches"]
    call_and_check(client.import_labels, batch_directory, all_reviewed=True)
    call_and_check(client.release, call_and_check(client.select, 1, strategy="random")["id"])
    call_and_check(client.export, tmp_path / "export.json")
    call_and_check(client.report, tmp_path / "report.html")
    shutil.copytree(tmp_path / "scenes", tmp_path / "copy")
    call_and_check(client.relocate, tmp_path / "scenes", tmp_path / "copy")
    assert len(call_and_check(client.scenes)) == 4


@pytest.mark.parametrize("task", Task)
def test_model_results_match_their_types(labelled_client, tmp_path, task):
    client = labelled_client
    call_and_check(client.train, task, max_steps=1)
    call_and_check(client.train, task.value, max_steps=1)
    call_and_check(client.promote, f"{task}:2")
    call_and_check(client.rollback)
    assert call_and_check(client.count_new_labels, task) == 0
    assert call_and_check(client.status)["models"]
    evaluation = call_and_check(client.evaluate)
    assert evaluation["thirds"]
    assert ("half_area_curve" in evaluation) == (task == Task.SEGMENT)
    call_and_check(client.predict, tmp_path / "scenes/unlabelled.tif", tmp_path / "objects.gpkg")
    for version in call_and_check(client.models):
        assert {*version, "imported_from"} == get_type_hints(results.ModelVersionResult).keys()

    workspace = Workspace(tmp_path / "workspace")
    repository = ModelRepository(workspace.models)
    call_and_check(prune_workspace, workspace.cache, repository, 1, 0)


@pytest.mark.sqlite
def test_backup_result_matches_its_type(client, pool, models, tmp_path):
    ledger_path = Workspace(tmp_path / "workspace").ledger
    call_and_check(back_up_workspace, ledger_path, ModelRepository(models), tmp_path / "backup")


def test_imported_model_results_match_their_types(client, pool, tmp_path):
    network = FasterRCNN(resnet_fpn_backbone(backbone_name="resnet18", weights=None), num_classes=2)
    torch.save(network.state_dict(), tmp_path / "model.pt")
    call_and_check(client.import_model, tmp_path / "model.pt", classes=["plane"], min_size=64)
    [version] = call_and_check(client.models)
    assert version["imported_from"] == "model.pt"


def test_stateless_selection_results_match_their_types(client):
    embeddings = np.random.default_rng(0).normal(size=(10, 4))
    assert len(call_and_check(client.select_from_features, 3, embeddings)["rows"]) == 3
    images = [{"name": "a", "width": 64, "height": 64, "boxes": [[8, 8, 24, 24]]}]
    for strategy in ("image-random", "object-random"):
        assert call_and_check(client.select_from_detections, 1, images, strategy=strategy)["picks"]
