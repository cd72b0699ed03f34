"""Dask and S3, tested against real servers on loopback."""

import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from affine import Affine
from pyarrow import fs

import skysift
from skysift_core.errors import (
    ClusterUnavailableError,
    InvalidPathError,
    OutsideImageryRootsError,
    StorageUnavailableError,
    UnreadableSceneError,
)
from skysift_core.imagery import rasters
from tests.processes import (
    fetch_metric,
    find_program,
    find_unused_address,
    wait_until,
)
from tests.support import (
    GEOREFERENCED_PROFILE,
    build_coco,
    generate_texture,
    publish_random_model,
    summarise_picks,
    write_json,
    write_raster,
)

DASK_COMMAND = sys.executable, "-m", "dask"
DASK_LOOPBACK_OPTIONS = "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"


def get_port(address):
    return address.partition(":")[2]


def is_listening(address):
    with suppress(OSError), socket.create_connection(("127.0.0.1", get_port(address))):
        return True
    return False


def write_vrt(path, source, band_count):
    bands = "".join(
        f'<VRTRasterBand dataType="Byte" band="{band}"><SimpleSource>'
        f"<SourceBand>{band}</SourceBand>"
        f'<SourceFilename relativeToVRT="1">{source}</SourceFilename>'
        "</SimpleSource></VRTRasterBand>"
        for band in range(1, band_count + 1)
    )
    path.write_text(f'<VRTDataset rasterXSize="256" rasterYSize="256">{bands}</VRTDataset>')
    return path


@pytest.fixture
def dask_cluster(start_process):
    """A scheduler, and two workers that have registered with it."""
    pytest.importorskip("distributed")
    address = find_unused_address()
    scheduler, _ = start_process(
        *DASK_COMMAND, "scheduler", "--port", get_port(address), *DASK_LOOPBACK_OPTIONS
    )
    worker_arguments = "worker", address, "--no-nanny", "--nthreads=2", *DASK_LOOPBACK_OPTIONS
    workers = [start_process(*DASK_COMMAND, *worker_arguments) for _ in range(2)]
    wait_until(lambda: all("Registered to" in log_path.read_text() for _, log_path in workers))
    return SimpleNamespace(
        url=f"tcp://{address}", scheduler=scheduler, workers=[process for process, _ in workers]
    )


@pytest.mark.parametrize("task", ["segment", "detect"])
def test_dask_gives_same_picks_after_losing_a_worker(dask_cluster, start_skysift, tmp_path, task):
    publish_random_model(tmp_path / "skysift-workspace/models", task)
    replica_metrics_addresses = [find_unused_address(), find_unused_address()]
    replicas = ",".join(
        start_skysift(f"serve inference --metrics {address}").address
        for address in replica_metrics_addresses
    )
    command = f"serve selection --inference ipv4:{replicas} --imagery-root ."
    local_server = start_skysift(command)
    metrics_address = find_unused_address()
    dask_server = start_skysift(f"{command} --dask {dask_cluster.url} --metrics {metrics_address}")
    for index in range(16):
        write_raster(tmp_path / f"pool/{index}.tif", generate_texture(500, 400, seed=index))

    with skysift.Client(server=dask_server.address) as client, ThreadPoolExecutor(1) as executor:
        client.add(tmp_path / "pool", tile_size=64)
        (tmp_path / "pool/3.tif").write_bytes(b"corrupt")
        selection = executor.submit(client.select, 10, preselect=1)
        wait_until(
            lambda: (
                fetch_metric(metrics_address, "skysift_scan_read_tiles_total") or selection.done()
            )
        )
        dask_cluster.workers[0].kill()
        assert not selection.done(), selection.result()
        dask_batch = selection.result()
        inferred_tile_counts = [
            fetch_metric(address, "skysift_batch_tiles_sum")
            for address in replica_metrics_addresses
        ]
        client.release(dask_batch["id"])
        shutil.rmtree(tmp_path / "skysift-workspace/cache")
        dask_cluster.scheduler.kill()
        with pytest.raises(ClusterUnavailableError):
            client.select(10, preselect=1)
    with skysift.Client(server=local_server.address) as client:
        local_batch = client.select(10, preselect=1)

    assert summarise_picks(dask_batch) == summarise_picks(local_batch)
    assert dask_batch["notes"] == local_batch["notes"]
    assert "3.tif has changed" in str(dask_batch["notes"])
    assert min(inferred_tile_counts) > 0
    # The killed worker had at most two shards, and a shard is at most one scene of 56 tiles.
    assert 15 * 56 <= sum(inferred_tile_counts) <= 17 * 56


@pytest.fixture
def s3_server(start_process, tmp_path, monkeypatch):
    """A SeaweedFS process. `upload_directory` copies a child of `tmp_path` to s3://imagery."""
    address = find_unused_address()
    credentials = {"accessKey": "skysift", "secretKey": "for-tests-only"}
    identity = {
        "name": "tests",
        "credentials": [credentials],
        "actions": ["Admin", "Read", "List", "Write"],
    }
    config_path = write_json(tmp_path / "s3.json", {"identities": [identity]})
    port_options = ["master.port", "volume.port", "filer.port"]
    port_options += [f"{name}.port.grpc" for name in ("master", "volume", "filer", "s3")]
    process, log_path = start_process(
        find_program("weed"),
        "server",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-dir=.",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=16",
        "-s3",
        f"-s3.config={config_path}",
        f"-s3.port={get_port(address)}",
        "-s3.port.iceberg=0",
        *(f"-{option}={get_port(find_unused_address())}" for option in port_options),
    )
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", credentials["accessKey"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", credentials["secretKey"])
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    wait_until(lambda: is_listening(address) or process.poll())
    assert process.poll() is None, log_path.read_text()
    filesystem = fs.S3FileSystem(endpoint_override=f"http://{address}", allow_bucket_creation=True)
    filesystem.create_dir("imagery")

    def upload_directory(directory):
        for path in filter(lambda path: path.is_file(), directory.rglob("*")):
            with filesystem.open_output_stream(f"imagery/{path.relative_to(tmp_path)}") as stream:
                stream.write(path.read_bytes())

    return SimpleNamespace(process=process, upload_directory=upload_directory)


def test_round_on_s3_equals_round_on_disk(s3_server, start_skysift, tmp_path):
    pool_directory = tmp_path / "pool"
    write_raster(
        pool_directory / "a b.tif", tiled=True, compress="deflate", **GEOREFERENCED_PROFILE
    )
    write_raster(pool_directory / "nested/b.png", driver="PNG")
    (pool_directory / "nested/b.pgw").write_text("2\n0\n0\n-2\n1\n9\n")
    write_raster(pool_directory / "source.tif")
    write_vrt(pool_directory / "mosaic.vrt", "source.tif", band_count=3)
    write_raster(pool_directory / ".hidden/c.tif")
    write_raster(tmp_path / "pool-2/outside.tif")
    s3_server.upload_directory(pool_directory)
    s3_server.upload_directory(tmp_path / "pool-2")
    labels_path = write_json(tmp_path / "labels.json", build_coco({"b.png": [(9, 9, 30, 30)]}))
    model_directory = tmp_path / "skysift-workspace/models"
    publish_random_model(model_directory)
    inference_address = start_skysift("serve inference").address
    pool_url = "s3://imagery/pool"
    server = start_skysift(
        f"serve selection --inference {inference_address} --imagery-root {pool_url}"
    )

    def run_round(client, imagery_path):
        client.add(imagery_path, labels_path, tile_size=64, scene_crs="EPSG:32632")
        batch = client.select(5)
        return {
            "scenes": {scene["name"]: scene | {"path": ""} for scene in client.scenes()},
            "picks": sorted(summarise_picks(batch)),
            "chips": {png for _, png in client.chips(batch["id"])},
        }

    with (
        skysift.Client(server=server.address) as remote_client,
        skysift.Client(tmp_path / "local", models=model_directory) as local_client,
    ):
        s3_result = run_round(remote_client, f"{pool_url}/")
        assert s3_result == run_round(local_client, pool_directory)
        assert len(s3_result["scenes"]) == 3
        assert Affine(*s3_result["scenes"]["b.png"]["transform"]) == Affine(2, 0, 0, 0, -2, 10)
        assert remote_client.train(max_steps=1, name="other")["version"] == 1
        assert local_client.relocate(pool_directory, pool_url)["relocated"] == 3
        assert local_client.add(f"{pool_url}-2/outside.tif")["added"] == 1

        for path in (f"{pool_url}-2", f"{pool_url}/../pool-2/outside.tif", pool_directory):
            with pytest.raises(OutsideImageryRootsError):
                remote_client.add(path)
        with pytest.raises(InvalidPathError, match=r"missing\.tif"):
            remote_client.add(f"{pool_url}/missing.tif")
        vrt_path = write_vrt(tmp_path / "mixed.vrt", "/vsis3/imagery/pool/source.tif", band_count=1)
        with pytest.raises(UnreadableSceneError, match="S3"):
            local_client.add(vrt_path)

        write_raster(pool_directory / "a b.tif", generate_texture(seed=7), **GEOREFERENCED_PROFILE)
        s3_server.upload_directory(pool_directory)
        assert "a b.tif has changed" in str(remote_client.select(1, model="segment")["notes"])
        s3_server.process.kill()
        with pytest.raises(StorageUnavailableError):
            remote_client.select(1, model="segment")


def test_failed_s3_read_is_a_storage_error(s3_server, tmp_path):
    write_raster(tmp_path / "pool/a.tif", generate_texture(2048, 2048), tiled=True)
    s3_server.upload_directory(tmp_path / "pool")
    # The patch simulates a server that has recovered by the time the file's metadata is checked.
    with (
        patch.object(rasters, rasters.require_regular_file.__name__),
        pytest.raises(StorageUnavailableError),
        rasters.open_raster("/vsis3/imagery/pool/a.tif") as dataset,
    ):
        s3_server.process.kill()
        s3_server.process.wait()
        dataset.read()
