"""Each test calls one private torch API, so a failure names the API that a release changed."""

import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import skysift_core
import trainer
from skysift_core.networks import torch_internals
from skysift_core.networks.torch_internals import ConvGeometry

GEOMETRY = ConvGeometry(padding=(1, 1), stride=(2, 2))
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def build_convolution(has_residual):
    """Return features, a weight, a bias and a residual, and their expected result before ReLU."""
    torch.manual_seed(0)
    features, weight, residual = (
        torch.randn(shape).contiguous(memory_format=torch.channels_last)
        for shape in [(2, 8, 10, 10), (16, 8, 3, 3), (2, 16, 5, 5)]
    )
    bias = torch.randn(16)
    expected = functional.conv2d(features, weight, bias, GEOMETRY.stride, GEOMETRY.padding)
    if has_residual:
        return features, weight, bias, residual, expected + residual
    return features, weight, bias, None, expected


def test_torch_cpu_is_avx512_bf16_supported_returns_bool():
    assert isinstance(torch_internals.has_native_cpu_bfloat16(), bool)


@needs_onednn
def test_mkldnn_is_mkldnn_bf16_supported_covers_native_bfloat16():
    assert torch_internals.has_onednn(torch.bfloat16) >= torch_internals.has_native_cpu_bfloat16()


@needs_onednn
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("relu", [False, True])
def test_mkldnn_convolution_pointwise_matches_conv2d(has_residual, relu):
    features, weight, bias, residual, expected = build_convolution(has_residual)
    actual = torch_internals.convolve_with_onednn(features, weight, bias, GEOMETRY, residual, relu)
    torch.testing.assert_close(actual, expected.relu() if relu else expected, atol=1e-4, rtol=0)


@needs_onednn
def test_mkldnn_reorder_convolution_weight_preserves_the_result():
    features, weight, bias, _, expected = build_convolution(has_residual=False)
    packed = torch_internals.pack_onednn_weight(weight, GEOMETRY, features.shape)
    actual = torch_internals.convolve_with_onednn(features, packed, bias, GEOMETRY, None, False)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_no_other_module_uses_private_torch_apis():
    pattern = re.compile(r"torch(\.\w+)*\.(_[a-zA-Z]|ops\b)")
    modules = [
        path.name
        for package in (skysift_core, trainer)
        for path in Path(package.__file__).parent.rglob("*.py")
        if pattern.search(path.read_text())
    ]
    assert modules == ["torch_internals.py"]
