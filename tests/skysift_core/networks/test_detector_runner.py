from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import entropy

from skysift_core.geometry.box_ops import compute_box_iou
from skysift_core.models.tensor_contract import get_output_shapes
from skysift_core.networks.device import Device
from skysift_core.networks.rpn import generate_proposals
from skysift_core.networks.runners.detector_runner import DetectorRunner
from tests.support import build_random_detector, generate_texture

CPU = Device(torch.device("cpu"), torch.float32)
IMAGES = np.stack([generate_texture(96, 80, seed=seed) for seed in range(3)])


@pytest.fixture(scope="module")
def model():
    return build_random_detector(layout={"dmal": True})


def run_detector(model, images=IMAGES, valid=None, device=CPU, **parameters):
    outputs = list(get_output_shapes(model[1]))
    return DetectorRunner(*model, device).run(images, valid, outputs, **parameters)


@torch.no_grad()
def test_runner_matches_eager_network(model):
    network, manifest = model
    actual = {
        name: values[0]
        for name, values in run_detector(model, IMAGES[:1], passes=6, seed=3).items()
    }
    pixels = torch.nn.functional.pad(
        CPU.normalise_images(manifest, IMAGES[:1], None)[0], (0, 0, 0, 16)
    )

    def compute_roi_features(mask=None):
        pyramid = network.compute_pyramid(pixels)
        boxes, proposal_mask = generate_proposals(
            network.rpn(pyramid, (96, 96)), (80, 96), 1000, 40
        )
        return network.head(
            network.compute_hidden_features(
                pyramid, boxes[proposal_mask], proposal_mask.nonzero()[:, 0]
            ),
            mask,
        )

    eager_features = compute_roi_features()
    rows = torch.cdist(torch.tensor(actual["FEATURES"]), eager_features).argmin(1)
    assert actual["COUNT"] > 10 and np.allclose(actual["FEATURES"], eager_features[rows], atol=1e-4)
    probabilities = network.classifier(eager_features[rows]).softmax(1).numpy()
    assert np.allclose(actual["CLASS_PROBABILITIES"], probabilities, atol=1e-4)
    assert np.allclose(actual["SCORES"], probabilities[range(len(rows)), actual["CLASSES"]], 1e-3)
    assert np.allclose(actual["ENTROPY"], entropy(probabilities, axis=1), atol=1e-4)
    masks = network.head.sample_dropout_masks(6, 3)
    passes = np.stack(
        [network.classifier(compute_roi_features(mask)[rows]).softmax(1) for mask in masks]
    )
    mutual_information = entropy(passes.mean(0), axis=1) - entropy(passes, axis=2).mean(0)
    assert mutual_information.max() > 0.01 and np.allclose(
        actual["DISAGREEMENT"], mutual_information, atol=1e-4
    )
    labeledness = network.predict_labeledness(eager_features[rows]).sigmoid()
    assert np.allclose(actual["LABELEDNESS"], labeledness, atol=1e-4)


def test_outputs_are_independent_of_batch(model):
    batched = run_detector(model)
    assert len(set(batched["COUNT"])) > 1
    for index, count in enumerate(batched["COUNT"]):
        for name, values in run_detector(model, IMAGES[index : index + 1]).items():
            batched_values = batched[name][index]
            if name not in ("COUNT", "EMBEDDING"):
                assert not batched_values[count:].any()
                batched_values = batched_values[:count]
            assert np.allclose(values[0], batched_values, atol=1e-3), name


def test_invalid_pixels_have_no_detections(model):
    valid = np.ones((3, 80, 96), bool)
    valid[0], valid[1, :, 48:] = False, False
    outputs = run_detector(model, valid=valid)
    assert outputs["COUNT"][0] == 0 < outputs["COUNT"][1]
    assert (outputs["BOXES"][1, :, ::2].mean(1) < 48).all() and np.isfinite(
        outputs["EMBEDDING"]
    ).all()


@pytest.mark.parametrize("shape", [(1, 1), (7, 200)])
def test_narrow_tiles_run_at_any_scale_factor(model, shape):
    for zoom in (0.5, 1.5625):
        network, manifest = build_random_detector(layout={"dmal": True, "zoom": zoom})
        boxes = run_detector((network, manifest), generate_texture(*shape[::-1])[None])["BOXES"]
        assert (boxes >= 0).all() and (boxes <= np.array(shape[::-1] * 2) + 1e-3).all()


def test_half_precision_preserves_boxes_and_distinct_scores(model):
    full_precision = run_detector(model, IMAGES[:1])
    half_precision = run_detector(model, IMAGES[:1], device=replace(CPU, precision=torch.bfloat16))
    best_iou = compute_box_iou(full_precision["BOXES"][0][:, None], half_precision["BOXES"][0]).max(
        1
    )
    assert np.median(best_iou) > 0.97
    assert len(set(half_precision["SCORES"][0])) > 0.9 * half_precision["COUNT"][0]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_agrees_with_the_cpu(model):
    full_precision, on_cuda = (
        run_detector(model, IMAGES[:1]),
        run_detector(model, IMAGES[:1], device=Device.detect()),
    )
    assert (
        np.median(compute_box_iou(full_precision["BOXES"][0][:, None], on_cuda["BOXES"][0]).max(1))
        > 0.95
    )


def test_cuda_batching_settings_preserve_detections(model):
    runner = DetectorRunner(*model, CPU)
    runner.max_batch_tiles, runner.block_rows = 4, 32
    assert not runner.run(IMAGES, np.zeros((3, 80, 96), bool), ["COUNT", "DISAGREEMENT"])[
        "COUNT"
    ].any()
    for name, values in runner.run(IMAGES, None, list(get_output_shapes(model[1]))).items():
        assert np.allclose(values, run_detector(model)[name], atol=1e-3), name
