"""The only module that calls private or undocumented torch APIs.

`tests/skysift_core/networks/test_torch_internals.py` fails when one of them changes.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor

_ONEDNN = torch.ops.mkldnn


class ConvGeometry(NamedTuple):
    """The parameters of a 2D convolution, in the order that the oneDNN operators take them."""

    padding: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1


def has_native_cpu_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions, without which float32 is faster."""
    return torch.cpu._is_avx512_bf16_supported()


def has_onednn(precision: torch.dtype) -> bool:
    """Return whether oneDNN can run convolutions in `precision` on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return False
    return precision != torch.bfloat16 or bool(_ONEDNN._is_mkldnn_bf16_supported())


def pack_onednn_weight(weight: Tensor, geometry: ConvGeometry, input_shape: torch.Size) -> Tensor:
    """Return `weight` in the memory layout that oneDNN prefers for inputs of `input_shape`."""
    return cast(Tensor, _ONEDNN._reorder_convolution_weight(weight, *geometry, input_shape))


def convolve_with_onednn(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: ConvGeometry,
    residual: Tensor | None,
    relu: bool,
) -> Tensor:
    """Convolve channels-last `features`, add `residual` and apply ReLU in one oneDNN call."""
    if residual is None:
        activation = "relu" if relu else "none"
        result = _ONEDNN._convolution_pointwise(
            features, weight, bias, *geometry, activation, [], None
        )
    else:
        result = _ONEDNN._convolution_pointwise.binary(
            features,
            residual,
            weight,
            bias,
            *geometry,
            "add",
            1.0,
            "relu" if relu else None,
            [],
            None,
        )
    return cast(Tensor, result)
