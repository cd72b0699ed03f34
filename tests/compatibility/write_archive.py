"""Write the archive of stored formats that `test_released_formats.py` opens.

Run it with a released commit on the import path, never with the current source:

    PYTHONPATH=RELEASED_CHECKOUT python -P write_archive.py bf44d67.tar.xz

It uses the names of commit bf44d67. Scenes are synthetic. Weights repeat a short random sequence,
so that they compress to a few kilobytes and still give outputs that depend on every tensor.
"""

import json
import shutil
import socket
import sys
import tarfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import rasterio
import torch
from affine import Affine
from safetensors.torch import load, save
from skysift_core.model_repository import ModelRepository

import skysift
from skysift.cli.main import main

ROOT = Path("/srv/skysift-fixture")
BOXES = [(8, 8, 30, 26), (70, 20, 92, 44), (40, 84, 58, 110)]
WEIGHT_PERIOD = 251


def write_scene(name, index):
    rng = np.random.default_rng(index)
    pixels = rng.integers(10, 90, (3, 16, 16), np.uint8).repeat(8, 1).repeat(8, 2)
    for left, top, right, bottom in BOXES:
        pixels[:, top:bottom, left:right] = 250
    path = ROOT / "scenes" / f"{name}.tif"
    path.parent.mkdir(parents=True, exist_ok=True)
    transform = Affine(0.5, 0, 500_000 + 1000 * index, 0, -0.5, 5_000_000)
    with rasterio.open(
        path, "w", "GTiff", 128, 128, 3, "EPSG:32631", transform, dtype="uint8"
    ) as raster:
        raster.write(pixels)
    return path


def write_coco(path, boxes_by_image):
    document = {
        "images": [{"id": name, "file_name": name} for name in boxes_by_image],
        "categories": [{"id": 1, "name": "plane"}],
        "annotations": [
            {"image_id": name, "category_id": 1, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for name, boxes in boxes_by_image.items()
            for x0, y0, x1, y1 in boxes
        ],
    }
    path.write_text(json.dumps(document))
    return path


def replace_weights(repository_directory, name):
    """Republish the only version of model `name` with periodic weights of the same shapes."""
    repository = ModelRepository(repository_directory)
    manifest, weights = repository.manifest(name, 1), load(repository.weights(name, 1))
    generator = torch.Generator().manual_seed(0)
    for key, tensor in sorted(weights.items()):
        if tensor.is_floating_point():
            period = torch.randn(WEIGHT_PERIOD, generator=generator)
            values = period.repeat(tensor.numel() // WEIGHT_PERIOD + 1)[: tensor.numel()]
            if tensor.ndim > 1:
                values = values / tensor[0].numel() ** 0.5
            elif key.endswith(("weight", "running_var")):
                values = 1 + 0.1 * values
            else:
                values = 0.1 * values
            weights[key] = values.reshape(tensor.shape).clone()
    shutil.rmtree(repository_directory / name)
    repository.publish(name, manifest, save(weights), serve=True)


def write_workspace(scenes, labels):
    """Return what the client reports for a workspace that uses every ledger table."""
    with skysift.Client(ROOT / "workspace") as client:
        client.add(scenes[0], labels, tile_size=64)
        client.add(scenes[1], labels, split="test")
        client.add(scenes[2:])
        for task in ("segment", "detect"):
            client.train(task, max_steps=1)
            replace_weights(ROOT / "workspace/models", task)
        first = client.select(3, ROOT / "round-1", model="segment")
        chip = f"{first['picks'][0]['id']}.png"
        for box in [(20, 20, 40, 36), (22, 20, 44, 40)]:  # The second supersedes the first.
            client.import_labels(write_coco(ROOT / "chip.json", {chip: [box]}), ROOT / "round-1")
        client.select(2, ROOT / "round-2", model="detect", format="cvat")
        return {
            "status": client.status(),
            "scenes": client.scenes(),
            "models": client.models(),
            "batches": {name: client.batch(ROOT / name) for name in ("round-1", "round-2")},
            "export": json.loads(Path(client.export(ROOT / "export.json")["file"]).read_text()),
        }


def compute_outputs(scene):
    from skysift_core.networks.loading import load_runner

    from skysift_core.networks.device import Device

    repository, outputs = ModelRepository(ROOT / "workspace/models"), {}
    with rasterio.open(scene) as raster:
        image = raster.read()[None, :, :64, :64]
    for name, requested in {
        "segment": ["RESPONSE", "EMBEDDING", "UNCERTAINTY"],
        "detect": ["COUNT", "SCORES", "EMBEDDING"],
    }.items():
        device = Device(torch.device("cpu"), torch.float32)
        runner = load_runner(repository.manifest(name, 1), repository.weights(name, 1), device)
        outputs[name] = {k: v.tolist() for k, v in runner.run(image, None, requested).items()}
    return outputs


def clear_ownership(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def write_archive(archive_path):
    scenes = [write_scene(name, index) for index, name in enumerate("abcde")]
    labels = write_coco(ROOT / "labels.json", {scene.name: BOXES for scene in scenes})
    expected = write_workspace(scenes, labels) | {"outputs": compute_outputs(scenes[0])}
    study = f"{ROOT}/scenes --labels {labels} --out {ROOT}/study --strategies mc-dropout"
    sizes = "--budget 2 --rounds 1 --seeds 1 --max-steps 1 --tile-size 64"
    assert main(f"simulate {study} {sizes}".split()) == 0
    replace_weights(ROOT / "study/seed-0/start/models", "segment")
    (ROOT / "expected.json").write_text(json.dumps(expected))
    with tarfile.open(archive_path, "w:xz") as archive:
        archive.add(ROOT, ".", filter=clear_ownership)
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    with patch.object(socket, "gethostname", lambda: "fixture"):
        write_archive(sys.argv[1])
