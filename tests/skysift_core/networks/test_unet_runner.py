from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from torch.nn import functional

from skysift_core.models.tensor_contract import get_output_shapes
from skysift_core.networks.device import Device
from skysift_core.networks.instability import compute_instability
from skysift_core.networks.runners.unet_runner import UNetRunner
from tests.support import build_random_unet, generate_texture

CPU = Device(torch.device("cpu"), torch.float32)
SCORE_OUTPUTS = ["RESPONSE", "EMBEDDING", "UNCERTAINTY"]


def generate_tiles(count, size=64, **options):
    return np.stack([generate_texture(size, size, seed=index, **options) for index in range(count)])


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"stages": 4, "classes": ["a", "b"]},
        {"backbone": "resnet50", "bands": 1, "dtype": "uint16", "mean": [90.0], "std": [50.0]},
    ],
)
@pytest.mark.parametrize("use_sparse_dropout", [False, True])
def test_runner_matches_eager_network(overrides, use_sparse_dropout):
    network, manifest = build_random_unet(**overrides)
    image = generate_tiles(3, bands=manifest.bands, dtype=manifest.dtype)
    mean, std = np.reshape([manifest.mean, manifest.std], (2, -1, 1, 1))
    pixels = torch.tensor((image - mean) / std, dtype=torch.float32)
    with torch.no_grad():
        probability = network(pixels).sigmoid()
        samples = torch.stack(
            [network(pixels, mask).sigmoid() for mask in network.sample_dropout_masks(5, 7)], 1
        )
        pooled = functional.max_pool2d(network.compute_features(pixels), 2)
    expected = {
        "PROBABILITY": probability,
        "RESPONSE": probability.amax(1).mean((1, 2)),
        "INSTABILITY": [compute_instability(tile) for tile in probability.numpy()],
        "EMBEDDING": pooled.mean((2, 3)),
        "SAMPLES": samples,
        "VARIANCE": samples.var(1, correction=0),
        "UNCERTAINTY": samples.var(1, correction=0).mean((1, 2, 3)),
    }
    runner = UNetRunner(network, manifest, CPU)
    runner.use_sparse_dropout = use_sparse_dropout
    actual = runner.run(image, None, list(expected), 5, 7)
    assert pooled.shape[2:] == (8, 8) and (actual["UNCERTAINTY"] > 1e-4).all()
    for name, shape in get_output_shapes(manifest, 64, 64, 5).items():
        assert list(actual[name].shape) == [3, *shape]
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_scores_are_independent_of_batch_and_previous_calls(precision):
    network, manifest = build_random_unet()
    initial_state = {key: value.clone() for key, value in network.train().state_dict().items()}
    runner, image = (
        UNetRunner(network, manifest, Device(CPU.torch_device, precision)),
        generate_tiles(5),
    )
    single, batched, repeated = (
        runner.run(images, None, SCORE_OUTPUTS) for images in (image[2:3], image, image[2:3])
    )
    for name in SCORE_OUTPUTS:
        assert (batched[name][2:3] == single[name]).all()
        assert (repeated[name] == single[name]).all()
    assert all(
        torch.equal(initial_state[key], value) for key, value in network.state_dict().items()
    )


def test_nodata_pixels_do_not_affect_scores():
    runner, image = UNetRunner(*build_random_unet(), CPU), generate_tiles(1)
    valid = np.tri(64, dtype=bool)[None]
    black, white = (
        runner.run(np.where(valid, image, fill), valid, [*SCORE_OUTPUTS, "VARIANCE"])
        for fill in (0, 255)
    )
    assert all((black[name] == white[name]).all() for name in SCORE_OUTPUTS)
    variance = black["VARIANCE"][:, 0]
    assert not variance[~valid].any()
    assert black["UNCERTAINTY"][0] == pytest.approx(variance[valid].mean(), rel=1e-4)
    all_invalid = runner.run(image, np.zeros_like(valid), SCORE_OUTPUTS)
    assert not any(values.any() for values in all_invalid.values())


def test_any_tile_size_is_accepted():
    image = generate_texture(50, 70)[None]
    maps = UNetRunner(*build_random_unet(), CPU).run(image, None, ["PROBABILITY", *SCORE_OUTPUTS])
    assert maps["PROBABILITY"].shape == (1, 1, 70, 50) and np.isfinite(maps["EMBEDDING"]).all()


def test_memory_does_not_grow_with_the_passes():
    runner, image = UNetRunner(*build_random_unet(), CPU), generate_tiles(4)

    def measure_peak_bytes(passes):
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            runner.run(image, None, SCORE_OUTPUTS, passes)
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        return np.cumsum(
            [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        ).max()

    assert 0 < measure_peak_bytes(50) < 1.2 * measure_peak_bytes(2)


def test_half_precision_keeps_the_ranking():
    network, manifest = build_random_unet()
    full_precision, half_precision = (
        UNetRunner(network, manifest, Device(CPU.torch_device, precision)).run(
            generate_tiles(16), None, SCORE_OUTPUTS, 4
        )
        for precision in (torch.float32, torch.bfloat16)
    )
    assert spearmanr(full_precision["UNCERTAINTY"], half_precision["UNCERTAINTY"]).statistic > 0.98


def test_batch_size_is_halved_after_out_of_memory_error():
    runner, image = UNetRunner(*build_random_unet(), CPU), generate_tiles(7)
    expected, compute_outputs = runner.run(image, None, SCORE_OUTPUTS), runner._compute_outputs

    def compute_at_most_two_tiles(pixels, *arguments):
        if len(pixels) > 2:
            raise torch.OutOfMemoryError
        return compute_outputs(pixels, *arguments)

    with patch.object(runner, "_compute_outputs", compute_at_most_two_tiles):
        actual = runner.run(image, None, SCORE_OUTPUTS)
    np.testing.assert_allclose(actual["EMBEDDING"], expected["EMBEDDING"], atol=1e-5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_cuda_agrees_with_the_cpu():
    network, manifest = build_random_unet(stages=4)
    on_cpu, on_gpu = (
        UNetRunner(network, manifest, device).run(generate_tiles(16, 128), None, SCORE_OUTPUTS)
        for device in (CPU, Device.detect())
    )
    for name in SCORE_OUTPUTS:
        np.testing.assert_allclose(on_gpu[name], on_cpu[name], rtol=0.1, atol=0.01)
