"""The properties that every registered strategy must have, with each task that it supports."""

import subprocess
import sys
from itertools import combinations
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import shapely

import skysift
from selection_service.scoring.model_metadata import ModelMetadata
from selection_service.selection.planner import SelectionOptions, build_plan
from selection_service.strategies.registry import (
    ACQUISITION_DESCRIPTIONS,
    LEVEL_DESCRIPTIONS,
    STRATEGY_REGISTRY,
    Level,
    TileStrategy,
)
from skysift_core.enums import BudgetUnit, PickKind, Task
from skysift_core.errors import MissingModelOutputError
from skysift_core.limits import MAX_BUDGET
from skysift_core.models.tensor_contract import TensorName
from tests.support import build_coco, publish_random_model, write_json, write_raster

POOL_SCENES = {"a.tif", "b.tif"}
POOL_TILE_COUNT = 32
BUDGETS = {Task.SEGMENT: 5, Task.DETECT: 25}
UNITS = {Task.SEGMENT: BudgetUnit.TILES, Task.DETECT: BudgetUnit.OBJECTS}

for_each_strategy_and_task = pytest.mark.parametrize(
    ("name", "task"),
    [(name, task) for name, entry in STRATEGY_REGISTRY.items() for task in sorted(entry.tasks)],
)


@pytest.fixture(scope="module")
def shared_client(tmp_path_factory):
    """A workspace with a model for each task. The tests share it, so each tile is scored once."""
    directory = tmp_path_factory.mktemp("registry")
    models = directory / "workspace" / "models"
    publish_random_model(models, "segment")
    publish_random_model(models, "detect", layout={"dmal": True}, threshold=0.9)
    scenes = [write_raster(directory / name) for name in (*sorted(POOL_SCENES), "labelled.tif")]
    labels = write_json(directory / "labels.json", build_coco({"labelled.tif": [(5, 5, 20, 20)]}))
    with skysift.Client(directory / "workspace") as client:
        client.add(write_raster(directory / "test.tif"), split="test", tile_size=64)
        client.add(scenes, labels)
        yield client


@pytest.fixture
def select_batch(shared_client, name, task):
    """A function that selects with the test's strategy. Its batches are released afterwards."""
    batch_ids = []

    def select(budget=BUDGETS[task], seed=0):
        batch = shared_client.select(budget, strategy=name, model=task.value, seed=seed)
        batch_ids.append(batch["id"])
        return batch

    yield select
    for batch_id in batch_ids:
        shared_client.release(batch_id)


def get_polygon(pick):
    left, top = pick["col"], pick["row"]
    return shapely.box(left, top, left + pick["width"], top + pick["height"])


def assert_distinct_pool_areas(picks):
    assert {pick["scene"] for pick in picks} <= POOL_SCENES
    for (first, first_area), (second, second_area) in combinations(
        [(pick, get_polygon(pick)) for pick in picks], 2
    ):
        if first["scene"] != second["scene"] or not first_area.intersects(second_area):
            continue
        overlap = first_area.intersection(second_area).area
        if second["kind"] == PickKind.BOX:
            assert overlap < first_area.union(second_area).area / 4
        else:
            assert overlap == 0


@for_each_strategy_and_task
def test_same_seed_gives_same_picks(shared_client, select_batch):
    def select_and_release():
        batch = select_batch(seed=3)
        shared_client.release(batch["id"])
        return [(pick["scene"], get_polygon(pick).bounds, pick["score"]) for pick in batch["picks"]]

    assert select_and_release() == select_and_release()


@for_each_strategy_and_task
def test_batches_meet_budget_without_duplicate_labelled_or_pending_areas(select_batch, task):
    batches = [select_batch(), select_batch()]
    for batch in batches:
        costs = [pick["cost"] for pick in batch["picks"]]
        assert batch["unit"] == UNITS[task]
        assert sum(costs[:-1]) < BUDGETS[task] <= sum(costs) == batch["cost"]
    assert_distinct_pool_areas([pick for batch in batches for pick in batch["picks"]])


@for_each_strategy_and_task
def test_budget_above_pool_picks_the_pool_and_adds_a_note(select_batch, name):
    batch = select_batch(MAX_BUDGET)
    assert batch["cost"] < MAX_BUDGET and str(MAX_BUDGET) in batch["notes"][-1]
    assert_distinct_pool_areas(batch["picks"])
    if BudgetUnit.TILES in STRATEGY_REGISTRY[name].units:
        assert batch["size"] == POOL_TILE_COUNT


@pytest.mark.parametrize(
    ("name", "missing_output"),
    [
        (name, output)
        for name, entry in STRATEGY_REGISTRY.items()
        for output in entry.required_outputs
        if output != TensorName.BOXES  # A model without BOXES is not a detector.
    ],
)
def test_model_without_required_output_is_rejected(name, missing_output):
    outputs = {*STRATEGY_REGISTRY[name].required_outputs, "COUNT", "SCORES"} - {missing_output}
    model = ModelMetadata(
        "external", "1", "uint8", {"IMAGE": [3, -1, -1]}, {name: [] for name in outputs}, None
    )
    pool = SimpleNamespace(settings=SimpleNamespace(bands=3, dtype="uint8", tile_size=64))
    inference = SimpleNamespace(get_model=lambda reference: model)
    with pytest.raises(MissingModelOutputError, match=missing_output):
        build_plan(SelectionOptions(5, name, model="external"), pool, inference)


@pytest.mark.parametrize("name", STRATEGY_REGISTRY)
def test_entry_is_complete(name):
    entry = STRATEGY_REGISTRY[name]
    assert entry.tasks and entry.units and entry.description.endswith(".")
    assert set(entry.required_outputs) <= set(TensorName)
    if isinstance(entry, TileStrategy):
        assert callable(resolve_name(entry.implementation))
    else:
        assert callable(resolve_name(entry.acquisition.implementation))
        assert entry.acquisition.name in ACQUISITION_DESCRIPTIONS


def test_every_level_has_a_description():
    assert list(LEVEL_DESCRIPTIONS) == list(Level)


def test_auto_priorities_are_unique():
    priorities = [entry.auto_priority for entry in STRATEGY_REGISTRY.values()]
    assert len(set(priorities) - {0}) == len(priorities) - priorities.count(0)


def test_importing_the_registry_does_not_import_numpy():
    script = "import sys, selection_service.strategies.registry; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
