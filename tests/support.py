"""Builders for small real rasters, label files and models."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
import torch
from affine import Affine
from safetensors.torch import save
from shapely.geometry import mapping
from tritonclient import grpc as triton
from tritonclient.utils import np_to_triton_dtype

from skysift_core.models.detector_config import DetectorConfig
from skysift_core.models.manifest import ENCODER_MANIFEST
from skysift_core.models.model_repository import ModelRepository
from skysift_core.networks.faster_rcnn import FasterRCNN
from skysift_core.networks.unet import UNet

DATA_DIRECTORY = Path(os.environ.get("SKYSIFT_TEST_DATA", "../shared/data")).resolve()
needs_data = pytest.mark.skipif(
    not DATA_DIRECTORY.is_dir(),
    reason=f"no real imagery at {DATA_DIRECTORY}; set SKYSIFT_TEST_DATA",
)

UTM = "EPSG:32631"
GEOREFERENCED_PROFILE = {"crs": UTM, "transform": Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)}


def generate_texture(width=256, height=256, bands=3, dtype="uint8", seed=0, top=255):
    """Return noise [bands,height,width] whose level varies by block, so that tiles differ."""
    rng = np.random.default_rng(seed)
    levels = rng.uniform(0.1, 1, (bands, height // 32 + 1, width // 32 + 1))
    levels = levels.repeat(32, 1).repeat(32, 2)[:, :height, :width]
    return (1 + levels * rng.uniform(0, top - 1, (bands, height, width))).astype(dtype)


def write_raster(path, pixels=None, driver="GTiff", **profile):
    pixels = generate_texture(seed=list(path.name.encode())) if pixels is None else pixels
    path.parent.mkdir(parents=True, exist_ok=True)
    count, height, width = pixels.shape
    with rasterio.open(
        path, "w", driver, width, height, count, dtype=pixels.dtype, **profile
    ) as file:
        file.write(pixels)
    return path


def draw_bright_boxes(boxes, width=256, height=256, seed=0):
    """Return white boxes on dark noise, which the `box_model` fixture detects."""
    pixels = generate_texture(width, height, seed=seed, top=60)
    for left, top, right, bottom in boxes:
        pixels[:, top:bottom, left:right] = 250
    return pixels


def build_feature(shape, name="plane", **properties):
    shape = shapely.box(*shape) if isinstance(shape, tuple | list) else shape
    return {
        "type": "Feature",
        "properties": {"class": name, **properties},
        "geometry": mapping(shape),
    }


def write_json(path, document):
    path.write_text(json.dumps(document))
    return path


def write_geojson(path, features, crs=None):
    member = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    return write_json(path, {"type": "FeatureCollection", "features": features, **member})


def build_coco(boxes_by_image, name="plane"):
    """Return a COCO document for boxes given as left, top, right, bottom."""
    return {
        "images": [
            {"id": image_id, "file_name": image} for image_id, image in enumerate(boxes_by_image)
        ],
        "categories": [{"id": 0, "name": name}],
        "annotations": [
            {"image_id": image_id, "category_id": 0, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for image_id, boxes in enumerate(boxes_by_image.values())
            for x0, y0, x1, y1 in boxes
        ],
    }


def set_statuses(batch_directory, statuses):
    document = json.loads((batch_directory / "batch.geojson").read_text())
    for item in document["features"]:
        item["properties"]["status"] = statuses.get(item["properties"]["id"], "pending")
    write_json(batch_directory / "batch.geojson", document)


def get_stored_boxes(client):
    return sorted(
        tuple(np.round(item.shape.bounds, 2).tolist())
        for labelled_scene in client.snapshot().scenes
        for item in labelled_scene.objects
    )


def build_random_unet(seed=0, **overrides):
    """Return an untrained U-Net with non-trivial batch-norm statistics, and its manifest."""
    defaults = {
        "task": "segment",
        "stages": 3,
        "dropout": 0.2,
        "classes": ["plane"],
        "tile_size": 64,
    }
    manifest = replace(ENCODER_MANIFEST, **defaults | overrides)
    torch.manual_seed(seed)
    network = UNet(manifest)
    with torch.no_grad():
        for _ in range(3):
            network(torch.randn(2, manifest.bands, 64, 64))
        network.head.weight *= 5
    return network.eval(), manifest


def build_random_detector(seed=0, layout=None, **overrides):
    """Return a small untrained detector whose boxes and scores vary, and its manifest."""
    sizes = {"channels": 16, "head_widths": [32, 32], "proposals": 40, "imported": False}
    anchors = [[12], [24], [48]]
    detector = DetectorConfig("test", anchors, [0.5, 1, 2], 16, **sizes | (layout or {}))
    defaults = {"task": "detect", "stages": 3, "dropout": 0.2, "classes": ["plane", "ship"]}
    manifest = replace(ENCODER_MANIFEST, detector=detector, tile_size=64, **defaults | overrides)
    torch.manual_seed(seed)
    network = FasterRCNN(manifest)
    with torch.no_grad():
        for _ in range(3):
            network.encoder(torch.randn(2, manifest.bands, 64, 64))
        network.classifier.weight *= 10
    return network.eval(), manifest


def publish_random_model(root, name="segment", seed=0, serve=True, **overrides):
    build = build_random_detector if name == "detect" else build_random_unet
    network, manifest = build(seed, **overrides)
    repository = ModelRepository(root)
    version = repository.publish_version(name, manifest, save(network.state_dict()))
    if serve:
        repository.promote_version(name, version)
    return network, manifest


def build_inputs(**tensors):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in tensors.items()
    ]


def build_outputs(*names):
    return [triton.InferRequestedOutput(name) for name in names]


def summarise_picks(batch):
    return [(pick["scene"], pick["col"], pick["row"], pick["score"]) for pick in batch["picks"]]
