import argparse
import os

import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from safetensors.torch import save_file
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from inference_service.server import run_inference_server
from skysift.cli.main import main
from skysift_core.enums import Split, Task
from skysift_core.errors import (
    InvalidArgumentError,
    InvalidPathError,
    MalformedFileError,
    MissingModelOutputError,
)
from skysift_core.models.model_repository import ModelRepository
from tests.support import (
    build_coco,
    build_inputs,
    generate_texture,
    publish_random_model,
    write_json,
)

MODEL_SETTINGS = {"num_classes": 3, "box_detections_per_img": 2000}


def build_resnet18_detector(**settings):
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    return detection.FasterRCNN(backbone, **MODEL_SETTINGS | settings)


@torch.no_grad()
def perturb_weights(model):
    """Randomise the batch-norm statistics, and spread the scores so that their order is stable."""
    for module in model.modules():
        if hasattr(module, "running_var"):
            module.running_var.uniform_(1, 3)
            module.running_mean.normal_(0, 0.1)
    model.rpn.head.cls_logits.weight *= 20
    model.roi_heads.box_predictor.cls_score.weight *= 5
    return model.eval()


ANCHORS = AnchorGenerator([(8 << level, 12 << level) for level in range(5)], [(0.4, 2.5)] * 5)
# Each architecture's constructor, and its import options.
ARCHITECTURES = {
    "resnet50": (
        lambda: detection.fasterrcnn_resnet50_fpn(
            weights_backbone=None, min_size=100, **MODEL_SETTINGS
        ),
        {"min_size": 100},
    ),
    "resnet50 v2": (
        lambda: detection.fasterrcnn_resnet50_fpn_v2(min_size=64, **MODEL_SETTINGS),
        {"min_size": 64},
    ),
    "resnet18 with default settings": (build_resnet18_detector, {}),
    "custom anchors": (
        lambda: build_resnet18_detector(min_size=96, rpn_anchor_generator=ANCHORS),
        {"min_size": 96, "anchor_sizes": np.ravel(ANCHORS.sizes), "aspect_ratios": (0.4, 2.5)},
    ),
}


@pytest.fixture(scope="module")
def weights():
    torch.manual_seed(0)
    return perturb_weights(build_resnet18_detector()).state_dict()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_served_detections_equal_torchvision(
    client, pool, models, tmp_path, architecture, monkeypatch
):
    monkeypatch.setenv("SKYSIFT_PRECISION", "float32")
    build_model, options = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    model = perturb_weights(build_model())
    pixels = generate_texture(64, 64)
    torch.save(model.state_dict(), tmp_path / "model.pth")
    client.import_model(tmp_path / "model.pth", classes=["a", "b"], **options)
    with torch.no_grad():
        [reference] = model([torch.tensor(pixels) / 255])
    with (
        run_inference_server("127.0.0.1:0", models) as address,
        triton.InferenceServerClient(address) as triton_client,
    ):
        response = triton_client.infer("detect", build_inputs(IMAGE=pixels[None]))
    outputs = [response.as_numpy(name)[0] for name in ("BOXES", "SCORES", "CLASSES")]
    actual = np.column_stack(outputs)
    expected = np.column_stack([reference[name] for name in ("boxes", "scores", "labels")])
    assert len(actual) == len(expected) > 20
    assert abs(actual[:, None] - expected).max(2).min(0).max() < 2e-3


def to_legacy_key(key):
    """Return the key that older torchvision releases used."""
    key = key.replace("conv.0.0", "conv")
    if "fpn" in key:
        return key.replace(".0.weight", ".weight").replace(".0.bias", ".bias")
    return key


def test_checkpoint_formats_import_identical_weights(client, pool, models, tmp_path, weights):
    checkpoints = [
        weights,
        {to_legacy_key(key): tensor for key, tensor in weights.items()},
        {"model": weights, "epoch": 3, "args": argparse.Namespace(lr=0.1)},
        {"state_dict": {f"module.{key}": tensor for key, tensor in weights.items()}},
    ]
    paths = [tmp_path / f"{index}.pt" for index in range(len(checkpoints))]
    for checkpoint, path in zip(checkpoints, paths, strict=True):
        torch.save(checkpoint, path)
    save_file(weights, tmp_path / "model.safetensors")
    for path in [*paths, tmp_path / "model.safetensors"]:
        result = client.import_model(path, classes=["__background__", "a", "b"])
        assert result["classes"] == ["a", "b"]
    repository = ModelRepository(models)
    assert len({repository.load_weights("detect", version) for version in range(1, 6)}) == 1


def test_imported_model_selects_and_initialises_training(client, pool, tmp_path, weights):
    path = tmp_path / "model.pth"
    torch.save(weights, path)
    labels = write_json(tmp_path / "labels.json", build_coco({"a.tif": [(9, 9, 30, 30)]}))
    client.add(pool / "a.tif", labels)
    client.add(pool / "b.tif", split=Split.TEST)
    command = ["models", "import", str(path), "-w", str(tmp_path / "workspace")]
    assert main([*command, "--classes", "ship, Plane", "--min-size", "64"]) == 0
    with pytest.raises(MissingModelOutputError, match=r"dropout.*real-entropy"):
        client.select(5, strategy="real-mc-dropout")
    assert client.select(5)["strategy"] == "lean-balanced"
    assert client.train(Task.DETECT, max_steps=1)["started_from"] == 1
    assert client.models()[1]["classes"] == ["plane"]


class UnsafePickle:
    """Creates the directory `path` if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def assert_rejected(client, pool, tmp_path):
    def import_content(content, error_class, match=None, **options):
        path = tmp_path / "model.pth"
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            torch.save(content, path)
        initial_versions = client.models()
        with pytest.raises(error_class, match=match):
            client.import_model(path, **options)
        assert client.models() == initial_versions

    return import_content


def test_import_does_not_run_pickled_code(assert_rejected, tmp_path):
    assert_rejected({"model": UnsafePickle(tmp_path / "marker")}, MalformedFileError)
    assert not (tmp_path / "marker").exists()


def test_import_rejects_missing_file(client, pool, tmp_path):
    with pytest.raises(InvalidPathError, match=r"missing\.pth"):
        client.import_model(tmp_path / "missing.pth")


def test_import_rejects_malformed_files(assert_rejected, weights):
    for content in (b"", b"not a model", b"PK\x03\x04truncated"):
        assert_rejected(content, MalformedFileError, r"model\.pth")
    assert_rejected({"weight": torch.zeros(3)}, MalformedFileError, r"conv1\.weight")
    incomplete = {key: tensor for key, tensor in weights.items() if "fc7.bias" not in key}
    assert_rejected(incomplete, MalformedFileError, "bias")
    non_finite = weights | {"rpn.head.cls_logits.bias": torch.full((3,), torch.nan)}
    assert_rejected(non_finite, MalformedFileError, r"NaN.*cls_logits\.bias")


def test_import_rejects_inconsistent_options(assert_rejected, models, weights):
    assert_rejected(weights, InvalidArgumentError, "2 classes", classes=["a"])
    assert_rejected(weights, InvalidArgumentError, "3 anchors", aspect_ratios=[1])
    assert_rejected(weights, InvalidArgumentError, "255", mean=[0.4] * 3, std=[0.2] * 3)
    publish_random_model(models)
    assert_rejected(weights, InvalidArgumentError, r"segment.*detect", name="segment")
