"""SIGKILL at random times. SKYSIFT_TEST_KILLS sets the total kill count, by default 100."""

import itertools
import os
import random
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import skysift
from skysift_core.errors import CancelledError, UnavailableError
from skysift_core.models.model_repository import ModelRepository
from skysift_core.models.tensor_contract import TensorName
from tests.processes import (
    find_unused_address,
    wait_until,
)
from tests.support import (
    build_coco,
    generate_texture,
    publish_random_model,
    summarise_picks,
    write_json,
    write_raster,
)

KILLS_PER_TEST = int(os.environ.get("SKYSIFT_TEST_KILLS", "100")) // 4
CONNECTION_ERRORS = (UnavailableError, CancelledError)


class RestartableService:
    """A `skysift serve` process that keeps its address across restarts."""

    def __init__(self, start_skysift, arguments):
        self.address = find_unused_address()
        self._start_process = lambda: (
            start_skysift(f"serve {arguments} --listen {self.address}").process
        )
        self._process = self._start_process()

    def kill_and_restart(self):
        self._process.kill()
        self._process.wait()
        self._process = self._start_process()


@pytest.fixture
def services(start_skysift):
    inference = RestartableService(start_skysift, "inference")
    arguments = f"selection --inference {inference.address} --imagery-root ."
    return {"inference": inference, "selection": RestartableService(start_skysift, arguments)}


@pytest.fixture
def remote_client(services):
    with skysift.Client(server=services["selection"].address) as client:
        yield client


def call_with_retries(function):
    """Call `function` until the service has restarted, and return its result."""

    def try_call():
        with suppress(*CONNECTION_ERRORS):
            return function()

    return wait_until(try_call, 120)


@pytest.mark.parametrize("killed_service", ["inference", "selection"])
def test_resumed_selection_equals_uninterrupted_selection(
    services, remote_client, killed_service, tmp_path
):
    rng = random.Random(0)
    workspace = tmp_path / "skysift-workspace"
    publish_random_model(workspace / "models")
    for index in range(9):
        pixels = generate_texture(64 * (3 + index), 300, seed=index)
        write_raster(tmp_path / f"pool/{index}.tif", pixels)
    remote_client.add(tmp_path / "pool", tile_size=64)

    def select_batch(name):
        return call_with_retries(lambda: remote_client.select(8, tmp_path / name, chips=False))

    def release_and_evict(batch):
        call_with_retries(lambda: remote_client.release(batch["id"]))
        # About half of the shards stay cached, so the other tiles are batched differently.
        for shard_path in (workspace / "cache").rglob("*.arrow"):
            if rng.random() < 0.5 or shard_path.parent.name == TensorName.UNCERTAINTY:
                shard_path.unlink()

    release_and_evict(select_batch("warm-up"))
    shutil.rmtree(workspace / "cache")
    start_time = time.monotonic()
    expected_batch = select_batch("uninterrupted")
    selection_seconds = time.monotonic() - start_time
    release_and_evict(expected_batch)

    interrupted_count = 0
    with ThreadPoolExecutor(1) as executor:
        for index in range(KILLS_PER_TEST):
            selection = executor.submit(select_batch, str(index))
            time.sleep(rng.uniform(0, 0.8 * selection_seconds))
            interrupted_count += not selection.done()
            services[killed_service].kill_and_restart()
            batch = selection.result()
            assert summarise_picks(batch) == summarise_picks(expected_batch)
            assert call_with_retries(remote_client.status)["pending"] == 8
            release_and_evict(batch)
    assert interrupted_count >= KILLS_PER_TEST / 2


def test_label_imports_are_durable_and_atomic(services, remote_client, tmp_path):
    rng = random.Random(0)
    pair_indices = itertools.count()
    acknowledged_names = set()
    boxes = [(x, y, x + 4, y + 4) for x in range(0, 120, 6) for y in range(0, 120, 6)]

    def import_until_disconnected():
        with suppress(*CONNECTION_ERRORS):
            for index in pair_indices:
                scene_names = [f"{index}-a.tif", f"{index}-b.tif"]
                pixels = generate_texture(128, 128, seed=index)
                scene_paths = [write_raster(tmp_path / name, pixels) for name in scene_names]
                remote_client.add(scene_paths, tile_size=128)
                coco = build_coco(dict.fromkeys(scene_names, boxes))
                labels_path = write_json(tmp_path / "labels.json", coco)
                remote_client.import_labels(labels_path, new_classes=["plane"])
                acknowledged_names.update(scene_names)

    with ThreadPoolExecutor(1) as executor:
        for _ in range(KILLS_PER_TEST):
            imports = executor.submit(import_until_disconnected)
            time.sleep(rng.uniform(0.1, 0.6))
            services["selection"].kill_and_restart()
            imports.result(timeout=60)
            object_counts = {
                labelled_scene.scene.name: len(labelled_scene.objects)
                for labelled_scene in call_with_retries(remote_client.snapshot).scenes
            }
            assert acknowledged_names <= object_counts.keys()
            assert set(object_counts.values()) <= {len(boxes)}
            assert {name.replace("-a", "-b") for name in object_counts} <= object_counts.keys()
    assert len(acknowledged_names) > KILLS_PER_TEST


def test_model_publication_is_atomic(remote_client, start_process, services, tmp_path):
    rng = random.Random(0)
    repository = ModelRepository(tmp_path / "skysift-workspace/models")
    scene_path = write_raster(tmp_path / "a.tif", generate_texture(64, 64))
    labels_path = write_json(tmp_path / "labels.json", build_coco({"a.tif": [(9, 9, 30, 30)]}))
    remote_client.add(scene_path, labels_path, tile_size=64)
    arguments = f"-m skysift train --max-steps 1 --server {services['selection'].address}".split()

    def list_staging_directories():
        return set(repository.root.glob("segment/.draft-*"))

    remote_client.train(max_steps=1)
    for _ in range(KILLS_PER_TEST):
        previous_directories = list_staging_directories()
        trainer, _ = start_process(sys.executable, *arguments)
        while list_staging_directories() <= previous_directories and trainer.poll() is None:
            time.sleep(0.001)
        time.sleep(rng.expovariate(1 / 0.05))
        trainer.kill()
        trainer.wait()
        # A restarted watcher makes this call, which completes an interrupted promotion.
        remote_client.count_new_labels("segment")
        latest_version = repository.list_versions("segment")[-1]
        assert repository.get_served_version("segment") == latest_version
        assert repository.load_weights("segment", latest_version)
    assert list_staging_directories()
    assert remote_client.train(max_steps=1)["version"] == latest_version + 1
