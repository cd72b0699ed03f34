"""Unattended operation: scheduled training, monitoring, recovery, backups and pruning."""

import json
import os
import shutil
import subprocess
import time
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

import skysift
from skysift.cli.main import main
from skysift_core.errors import LockHeldError, PretrainedWeightsUnavailableError
from skysift_core.models.model_repository import ModelRepository
from skysift_core.networks.backbone import Backbone
from tests.processes import fetch_metric, find_unused_address, wait_until
from tests.support import (
    build_coco,
    generate_texture,
    publish_random_model,
    summarise_picks,
    write_json,
    write_raster,
)
from trainer.engine import checkpoint

DOCKER_DIRECTORY = Path(__file__).parents[2] / "docker"


def add_labelled_scene(client, directory, name, **options):
    labels = write_json(directory / "labels.json", build_coco({name: [(9, 9, 30, 30)]}))
    scene = write_raster(directory / name, generate_texture(64, 64, seed=ord(name[0])))
    client.add(scene, labels, tile_size=64, **options)


@pytest.fixture
def deployment(start_skysift, tmp_path):
    """Both services and a watching trainer, with a client and their metrics addresses."""
    metrics = {name: find_unused_address() for name in ("inference", "selection", "trainer")}
    inference = start_skysift(f"serve inference --metrics {metrics['inference']}")
    selection = start_skysift(
        f"serve selection --inference {inference.address} --imagery-root . "
        f"--metrics {metrics['selection']}"
    )
    trainer = start_skysift(
        "train --watch --min-new 2 --poll-seconds 0.2 --max-steps 2 "
        f"--server {selection.address} --metrics {metrics['trainer']}"
    )
    with skysift.Client(server=selection.address) as client:
        add_labelled_scene(client, tmp_path, "v.tif", split="validation")
        yield SimpleNamespace(client=client, trainer=trainer.process, metrics=metrics)


def test_watcher_retrains_after_min_new_labels(deployment, tmp_path):
    client, metrics = deployment.client, deployment.metrics
    for scene_count, name in enumerate(["a.tif", "b.tif", "c.tif", "d.tif"], 1):
        add_labelled_scene(client, tmp_path, name)
        if scene_count % 2:
            wait_until(lambda: fetch_metric(metrics["trainer"], "skysift_trainer_new_answers") == 1)
        wait_until(lambda expected=scene_count // 2: len(client.models()) == expected)
    assert fetch_metric(metrics["selection"], "skysift_labelled_objects") == 5
    last_success_time = fetch_metric(
        metrics["inference"], 'skysift_trainer_last_success_timestamp_seconds{model="segment"}'
    )
    assert time.time() - last_success_time < 60
    deployment.trainer.terminate()
    assert deployment.trainer.wait(30) == 0
    assert [version["objects"] for version in client.models()] == [2, 4]


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool on the PATH")
def test_alert_rules_fire():
    rule_tests = DOCKER_DIRECTORY / "prometheus/alerts.test.yml"
    assert b"SUCCESS" in subprocess.check_output(["promtool", "test", "rules", rule_tests])


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus on the PATH")
def test_every_dashboard_query_has_data(deployment, tmp_path):
    client = deployment.client
    address = find_unused_address()
    scrape_config = {
        "job_name": "skysift",
        "scrape_interval": "500ms",
        "static_configs": [{"targets": list(deployment.metrics.values())}],
    }
    config_path = write_json(tmp_path / "prometheus.yml", {"scrape_configs": [scrape_config]})
    panels = json.loads((DOCKER_DIRECTORY / "grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def has_data(query):
        with suppress(OSError):
            url = f"http://{address}/api/v1/query?query={urllib.parse.quote(query)}"
            samples = json.load(opener.open(url))["data"]["result"]
            return any(sample["value"][1] != "NaN" for sample in samples)

    command = ["prometheus", f"--config.file={config_path}", f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus:
        try:
            wait_until(lambda: has_data("count(up == 1) == 3"))
            for name in ("a.tif", "b.tif"):
                add_labelled_scene(client, tmp_path, name)
            client.add(write_raster(tmp_path / "pool.tif"))
            wait_until(lambda: client.status()["models"])
            client.select(2)
            for query in queries:
                wait_until(lambda query=query: has_data(query), 10)
        finally:
            prometheus.kill()


def test_min_new_skips_training_without_new_labels(client, tmp_path, capsys):
    add_labelled_scene(client, tmp_path, "a.tif")
    command = ["train", "--min-new", "1", "--max-steps", "1", "-w", str(tmp_path / "workspace")]
    for expected_text in ("Trained segment:1", "No new version"):
        assert main(command) == 0
        assert expected_text in capsys.readouterr().out


def test_killed_training_resumes_from_its_checkpoint(client, tmp_path, monkeypatch):
    steps = []

    def exit_at_third_step(stage, completed, total):
        if stage != "training":
            return
        steps.append(completed)
        if completed == 3:
            with pytest.raises(LockHeldError):
                client.train()
            raise SystemExit

    add_labelled_scene(client, tmp_path, "a.tif")
    monkeypatch.setattr(checkpoint, "_SAVE_INTERVAL_SECONDS", 0)
    client.progress = exit_at_third_step
    with pytest.raises(SystemExit):
        client.train(max_steps=5)
    assert steps == [1, 2, 3]
    steps.clear()
    assert client.train(max_steps=5)["version"] == 1
    assert steps == [4, 5]


def test_backup_during_writes_is_a_consistent_workspace(client, pool, models, tmp_path):
    def add_scenes():
        for index in range(4):
            add_labelled_scene(client, tmp_path, f"{index}.tif")

    publish_random_model(models)
    batch = client.select(2)
    command = ["backup", str(tmp_path / "copy"), "-w", str(tmp_path / "workspace")]
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(add_scenes)
        assert main(command) == 0
        future.result()
    with skysift.Client(tmp_path / "copy") as restored_client:
        status = restored_client.status()
        assert status["scenes"] - 3 == sum(status["objects"].values())
        assert restored_client.batch(batch["id"]) == batch
        assert restored_client.select(1)["model"] == "segment:1"
    assert main(command) == 2


def test_prune_keeps_versions_and_scores_in_use(client, pool, models, tmp_path):
    def list_caches():
        return set((tmp_path / "workspace/cache").glob("*/*"))

    for version in range(1, 6):
        publish_random_model(models, seed=version, serve=version <= 3)
    client.select(1, model="segment:1")
    [stale_cache] = list_caches()
    client.select(1, model="segment:3")
    os.utime(stale_cache, (0, 0))
    assert main(["prune", "--keep", "1", "-w", str(tmp_path / "workspace")]) == 0
    assert ModelRepository(models).list_versions("segment") == [2, 3, 5]
    [remaining_cache] = list_caches()
    assert remaining_cache != stale_cache
    assert client.rollback()["version"] == 2


def test_scan_survives_replica_loss_and_promotion(start_skysift, tmp_path):
    models = tmp_path / "skysift-workspace/models"
    publish_random_model(models)
    metrics_addresses = [find_unused_address(), find_unused_address()]
    replicas = [
        start_skysift(f"serve inference --metrics {address}") for address in metrics_addresses
    ]
    replica_addresses = ",".join(replica.address for replica in replicas)
    selection = start_skysift(
        f"serve selection --inference ipv4:{replica_addresses} --imagery-root ."
    )
    with skysift.Client(server=selection.address) as client, ThreadPoolExecutor(1) as executor:
        client.add(write_raster(tmp_path / "a.tif", generate_texture(2048, 1024)), tile_size=64)
        future = executor.submit(client.select, 5, strategy="mc-dropout", preselect=1)
        wait_until(
            lambda: all(
                fetch_metric(address, "skysift_batch_tiles_sum") for address in metrics_addresses
            )
        )
        replicas[0].process.kill()
        assert not future.done()
        publish_random_model(models, seed=1)
        batch = future.result()
        client.release(batch["id"])
        shutil.rmtree(models.parent / "cache")
        expected_batch = client.select(5, strategy="mc-dropout", preselect=1, model="segment:1")
    assert batch["model"] == "segment:1"
    assert summarise_picks(batch) == summarise_picks(expected_batch)


def test_encoder_weights_load_from_a_directory(tmp_path, monkeypatch):
    from huggingface_hub import hf_hub_download

    hub_backbone = Backbone("resnet18", 3, 2)
    hub_backbone.load_pretrained()
    local_backbone = Backbone("resnet18", 3, 2)
    monkeypatch.setenv("SKYSIFT_ENCODERS", str(tmp_path))
    with pytest.raises(PretrainedWeightsUnavailableError, match=r"resnet18\.safetensors"):
        local_backbone.load_pretrained()
    weights_path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    shutil.copy(weights_path, tmp_path / "resnet18.safetensors")
    local_backbone.load_pretrained()
    assert (local_backbone.conv1.weight == hub_backbone.conv1.weight).all()


def test_labels_count_as_new_for_a_model_from_another_ledger(client, models, tmp_path):
    publish_random_model(models, training={"label_revision": 400})
    add_labelled_scene(client, tmp_path, "a.tif")
    assert client.count_new_labels("segment") == 1
