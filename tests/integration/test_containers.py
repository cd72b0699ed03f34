"""The Dockerfile, and the Compose and Kubernetes files."""

import json
import os
import shlex
import shutil
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import yaml
from huggingface_hub import hf_hub_download

import skysift
from skysift_core.errors import SkysiftError
from tests.processes import (
    find_program,
    find_unused_address,
    wait_until,
)
from tests.support import build_coco, write_json, write_raster

REPOSITORY_ROOT = Path(__file__).parents[2]
DOCKER_DIRECTORY = REPOSITORY_ROOT / "docker"
DOCKERFILE = DOCKER_DIRECTORY / "Dockerfile"


def test_dockerfile_passes_hadolint():
    assert subprocess.check_output([find_program("hadolint"), DOCKERFILE]) == b""


def test_compose_publishes_ports_on_loopback_only(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGERY", str(tmp_path))
    options = [f"--file={DOCKER_DIRECTORY / name}" for name in ("compose.yaml", "compose.gpu.yaml")]
    command = [find_program("docker-compose"), *options, "config"]
    services = yaml.safe_load(subprocess.check_output(command))["services"]
    assert services.keys() == {"inference", "selection", "trainer", "prometheus", "grafana"}
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_kubernetes_manifests_are_valid(tmp_path):
    command = [find_program("kustomize"), "build", DOCKER_DIRECTORY / "kubernetes"]
    manifests = subprocess.check_output(command)
    manifests_path = tmp_path / "all.yaml"
    manifests_path.write_bytes(manifests)
    subprocess.run([find_program("kubernetes-validate"), "--strict", manifests_path], check=True)
    kinds = {manifest["kind"] for manifest in yaml.safe_load_all(manifests)}
    assert {"Deployment", "CronJob"} <= kinds


def run_buildah(*arguments):
    return subprocess.check_output([find_program("buildah"), *arguments], text=True).strip()


def build_image(target, build_options):
    """Build and tag the Dockerfile's `target`, and return the image's default command."""
    options = ["--isolation=chroot", "--layers", "--file", DOCKERFILE, *shlex.split(build_options)]
    run_buildah("build", *options, "--target", target, "--tag", target, REPOSITORY_ROOT)
    config = json.loads(run_buildah("inspect", "--type=image", target))["OCIv1"]["config"]
    return [*config["Entrypoint"], *config["Cmd"]]


def test_images_run_a_round_as_non_root_without_model_hub(start_process, tmp_path):
    build_options = os.environ.get("SKYSIFT_TEST_BUILD")
    if not build_options:
        pytest.skip("set SKYSIFT_TEST_BUILD to buildah's options, such as --build-arg BASE=...")
    buildah = find_program("buildah")
    volumes = {name: tmp_path / name for name in ("state", "models", "imagery", "encoders")}
    for directory in volumes.values():
        directory.mkdir()
        directory.chmod(0o777)
    weights_path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    shutil.copyfile(weights_path, volumes["encoders"] / "resnet18.safetensors")
    run_options = [
        "--isolation=chroot",
        "--env=SKYSIFT_ENCODERS=/encoders",
        "--env=HF_HUB_OFFLINE=1",
        *(f"--volume={directory}:/{name}" for name, directory in volumes.items()),
    ]
    inference_address, selection_address = find_unused_address(), find_unused_address()
    # These override the images' default addresses with loopback ones.
    arguments_by_target = {
        "inference": f"--listen {inference_address} --metrics {find_unused_address()}",
        "selection": (
            f"--listen {selection_address} --metrics {find_unused_address()} "
            f"--inference {inference_address}"
        ),
        "trainer": f"--server {selection_address} --min-new=1 --max-steps=2 --poll-seconds=1",
    }

    def get_status():
        with suppress(SkysiftError):
            return client.status()

    with ExitStack() as cleanup:
        for target, arguments in arguments_by_target.items():
            command = [*build_image(target, build_options), *arguments.split()]
            container = run_buildah("from", "--pull-never", target)
            cleanup.callback(run_buildah, "rm", container)
            assert run_buildah("run", *run_options, container, "id", "-u") == "10001"
            process, _ = start_process(
                buildah, "run", *run_options, container, "--", *command, start_new_session=True
            )
            cleanup.callback(os.killpg, process.pid, signal.SIGKILL)
        write_raster(volumes["imagery"] / "a.tif")
        write_raster(volumes["imagery"] / "b.tif")
        labels_path = write_json(tmp_path / "labels.json", build_coco({"a.tif": [(9, 9, 30, 30)]}))
        with skysift.Client(server=selection_address) as client:
            wait_until(get_status)
            client.add("/imagery", labels_path, tile_size=64)
            wait_until(lambda: get_status()["models"], 120)
            assert client.select(2, tmp_path / "batch", format="qgis")["model"] == "segment:1"
