"""Real service processes under a full disk, overload, cancellation and signals."""

import os
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

import skysift
from selection_service.scoring import inference_client
from skysift import request_streams
from skysift_core.errors import DiskFullError, LedgerUnavailableError
from skysift_core.models.tensor_contract import TensorName
from skysift_core.rpc.channel import open_channel
from skysift_core.rpc.server import MAX_CONCURRENT_CALLS
from skysift_core.v1 import selection_pb2, selection_pb2_grpc
from tests.processes import (
    fetch_metric,
    find_unused_address,
    read_peak_gigabytes,
    wait_until,
)
from tests.support import (
    build_coco,
    generate_texture,
    publish_random_model,
    write_json,
    write_raster,
)


@pytest.fixture
def small_disk(tmp_path):
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", mount_point]).returncode:
        pytest.skip("needs permission to mount a tmpfs")
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


@pytest.fixture
def inference_service(start_skysift, tmp_path):
    """An inference process that has already inferred one tile."""
    publish_random_model(tmp_path / "skysift-workspace/models")
    metrics_address = find_unused_address()
    service = start_skysift(f"serve inference --metrics {metrics_address}")
    with open_channel(service.address) as channel:
        service.infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        service.infer(build_infer_request(tile_count=1))
        service.count_inferred_tiles = lambda: fetch_metric(
            metrics_address, "skysift_batch_tiles_sum"
        )
        yield service


def build_infer_request(tile_count):
    images = np.tile(generate_texture(256, 256), (tile_count, 1, 1, 1))
    return service_pb2.ModelInferRequest(
        model_name="segment",
        inputs=[{"name": "IMAGE", "datatype": "UINT8", "shape": images.shape}],
        raw_input_contents=[images.tobytes()],
    )


def fill_disk(filler_path):
    with pytest.raises(OSError, match="No space"), filler_path.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def get_cpu_ticks(pid):
    user_ticks, system_ticks = Path(f"/proc/{pid}/stat").read_text().split()[13:15]
    return int(user_ticks) + int(system_ticks)


def is_process_idle(pid):
    initial_ticks = get_cpu_ticks(pid)
    time.sleep(0.5)
    return get_cpu_ticks(pid) - initial_ticks < 5


def test_full_disk_is_reported_and_leaves_workspace_unchanged(small_disk, start_skysift, tmp_path):
    publish_random_model(tmp_path / "skysift-workspace/models")
    inference_address = start_skysift("serve inference").address
    server = start_skysift(
        f"serve selection -w disk --inference {inference_address} --imagery-root ."
    )
    boxes = [(x, y, x + 4, y + 4) for x in range(0, 250, 6) for y in range(0, 250, 6)]
    labels_path = write_json(tmp_path / "labels.json", build_coco({"a.tif": boxes}))
    with skysift.Client(server=server.address) as client, ThreadPoolExecutor(1) as executor:
        client.add([write_raster(tmp_path / f"{name}.tif") for name in "ab"], tile_size=64)
        initial_status = client.status()
        selection = executor.submit(client.select, 3)
        time.sleep(0.3)  # The selection has started, and is waiting for the model to load.
        fill_disk(small_disk / "filler")
        with pytest.raises(DiskFullError):
            selection.result(timeout=25)  # The operation's lease is longer.
        with pytest.raises(LedgerUnavailableError, match="disk is full"):  # The text is SQLite's.
            client.import_labels(labels_path, new_classes=True)
        assert client.status() == initial_status

        (small_disk / "filler").unlink()
        assert client.import_labels(labels_path, new_classes=True)["objects"] == len(boxes)
        assert client.select(3)["size"] == 3


@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
def test_selections_in_two_processes_are_disjoint(start_skysift, tmp_path, request, backend):
    publish_random_model(tmp_path / "skysift-workspace/models")
    scene_path = write_raster(tmp_path / "a.tif", generate_texture(512, 512))
    command = (
        f"serve selection --inference {start_skysift('serve inference').address} --imagery-root ."
    )
    if backend == "postgresql":
        command += f" --ledger {request.getfixturevalue('get_database_url')(tmp_path)}"

    def select_tiles(address):
        with skysift.Client(server=address) as client:
            client.add(scene_path, tile_size=64)
            picks = [pick for _ in range(2) for pick in client.select(3)["picks"]]
        return [(pick["scene"], pick["col"], pick["row"]) for pick in picks]

    with ThreadPoolExecutor(8) as executor:
        addresses = [server.address for server in executor.map(start_skysift, [command] * 2)]
        tiles = [tile for result in executor.map(select_tiles, addresses * 4) for tile in result]
    assert len(tiles) == len(set(tiles)) == 48


def test_tenfold_overload_is_rejected_with_bounded_memory(inference_service):
    request = build_infer_request(tile_count=1)
    code_counts = Counter()
    peak_memory_gigabytes = []
    with open_channel(inference_service.address) as channel:
        health_stub = health_pb2_grpc.HealthStub(channel)
        for _ in range(5):
            calls = [
                inference_service.infer.future(request) for _ in range(10 * MAX_CONCURRENT_CALLS)
            ]
            health = health_stub.Check(health_pb2.HealthCheckRequest(), timeout=5)
            assert health.status == health_pb2.HealthCheckResponse.SERVING
            assert not all(call.done() for call in calls)  # The health check ran under load.
            code_counts.update(call.code() for call in calls)
            peak_memory_gigabytes.append(read_peak_gigabytes(inference_service.process.pid))
    assert code_counts.keys() == {StatusCode.OK, StatusCode.RESOURCE_EXHAUSTED}
    assert code_counts[StatusCode.RESOURCE_EXHAUSTED] > 4 * code_counts[StatusCode.OK]
    assert peak_memory_gigabytes[-1] < peak_memory_gigabytes[0] + 0.15


@pytest.mark.parametrize("timeout_seconds", [2, None], ids=["deadline", "cancel"])
def test_abandoned_call_stops_inference(inference_service, timeout_seconds):
    call = inference_service.infer.future(build_infer_request(tile_count=400), timeout_seconds)
    wait_until(lambda: inference_service.count_inferred_tiles() > 1)
    if timeout_seconds:
        assert call.code() == StatusCode.DEADLINE_EXCEEDED
    else:
        assert call.cancel()
    inference_service.infer(build_infer_request(tile_count=8))  # This drains the running batch.
    drained_tile_count = inference_service.count_inferred_tiles()
    inference_service.infer(build_infer_request(tile_count=8))
    assert inference_service.count_inferred_tiles() == drained_tile_count + 8 < 200


def test_deadline_stops_kernel(start_skysift):
    server = start_skysift("serve selection --imagery-root .")
    embeddings = np.random.default_rng(0).standard_normal((150_000, 128), np.float32)

    def select_from_features(row_count, timeout_seconds):
        header = selection_pb2.SelectFromFeaturesRequest(budget=100)
        rows = embeddings[:row_count]
        messages = request_streams.build_feature_messages(header, rows, rows[:, 0] ** 2, None)
        with open_channel(server.address) as channel:
            stub = selection_pb2_grpc.SelectionServiceStub(channel)
            stub.SelectFromFeatures(messages, timeout=timeout_seconds)

    # This compiles the kernels, since a deadline cannot interrupt numba's compiler.
    select_from_features(row_count=5000, timeout_seconds=None)
    with pytest.raises(grpc.RpcError) as raised:
        select_from_features(row_count=len(embeddings), timeout_seconds=4)
    assert raised.value.code() == StatusCode.DEADLINE_EXCEEDED
    # Without cancellation, the clustering takes over a minute on 2 cores.
    wait_until(lambda: is_process_idle(server.process.pid), 20)


def test_sigterm_drains_running_calls(inference_service):
    running_call = inference_service.infer.future(build_infer_request(tile_count=40))
    wait_until(lambda: inference_service.count_inferred_tiles() > 1)
    inference_service.process.terminate()
    request = build_infer_request(tile_count=1)
    wait_until(lambda: inference_service.infer.future(request).code() == StatusCode.UNAVAILABLE)
    assert running_call.result().outputs[0].shape[0] == 40
    assert inference_service.process.wait(30) == 0


def test_sigterm_on_non_main_thread_stops_service(inference_service):
    pid = inference_service.process.pid
    thread_ids = {int(task.name) for task in Path(f"/proc/{pid}/task").iterdir()}
    # Linux prefers to deliver the signal to the thread whose id is passed.
    os.kill(min(thread_ids - {pid}), signal.SIGTERM)
    assert inference_service.process.wait(20) == 0


@pytest.mark.parametrize("subcommand", ["serve selection", "backup copy"])
def test_ledger_password_is_never_printed(tmp_path, subcommand):
    password = "test-password"
    for host in (find_unused_address(), ":port"):  # An unreachable server, and a malformed URL.
        command = [
            "skysift",
            *subcommand.split(),
            "--ledger",
            f"postgresql://u:{password}@{host}/d",
        ]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=30)
        assert "skysift: " in result.stderr
        assert password not in result.stderr + result.stdout


def test_scan_survives_unresponsive_replica(inference_service, start_skysift, tmp_path):
    replicas = f"ipv4:{inference_service.address},{start_skysift('serve inference').address}"
    server = start_skysift(f"serve selection --inference {replicas} --imagery-root .")
    with skysift.Client(server=server.address) as client, ThreadPoolExecutor(1) as executor:
        client.add(write_raster(tmp_path / "a.tif", generate_texture(2048, 2048)), tile_size=64)
        selection = executor.submit(client.select, 5, preselect=1)
        wait_until(lambda: inference_service.count_inferred_tiles() > 1)
        inference_service.process.send_signal(signal.SIGSTOP)
        try:
            assert not selection.done()
            assert selection.result(timeout=120)["size"] == 5
        finally:
            inference_service.process.kill()


def test_overload_retries_do_not_consume_restart_backoffs(inference_service, monkeypatch):
    monkeypatch.setattr(inference_client, "_BACKOFF_SECONDS", ())
    images = generate_texture(64, 64)[None]
    call_count = 3 * MAX_CONCURRENT_CALLS
    with (
        closing(inference_client.InferenceClient(inference_service.address)) as client,
        ThreadPoolExecutor(call_count) as executor,
    ):
        arguments = client.get_model("segment"), images, images[:, 0] > 0, [TensorName.UNCERTAINTY]
        calls = [executor.submit(client.infer, *arguments) for _ in range(call_count)]
        assert len({float(call.result()[TensorName.UNCERTAINTY][0]) for call in calls}) == 1
