"""Inference-only convolutions that add a residual and apply ReLU in the same pass over memory."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.resnet import BasicBlock, Bottleneck

from skysift_core.networks import torch_internals
from skysift_core.networks.backbone import Backbone
from skysift_core.networks.device import Device


class FusedConv(nn.Module):
    """A convolution with constant weights, which oneDNN fuses with its activation on a CPU."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        device: Device,
        stride: int = 1,
        padding: int | None = None,
        relu: bool = True,
    ) -> None:
        super().__init__()
        padding = weight.shape[2] // 2 if padding is None else padding
        self._geometry = torch_internals.ConvGeometry((padding, padding), (stride, stride))
        self._relu = relu
        self._use_onednn = not device.is_cuda and torch_internals.has_onednn(device.precision)
        target = device.torch_device, device.precision
        self._bias = None if bias is None else bias.detach().to(*target)
        self._weight = weight.detach().to(*target, memory_format=torch.channels_last)
        self._previous_shape = self._packed_shape = torch.Size()
        self._packed_weight = self._weight

    @classmethod
    def from_conv(cls, conv: nn.Module, device: Device, relu: bool = True) -> Self:
        """Return the fused form of `conv`, which must preserve the size apart from its stride."""
        assert isinstance(conv, nn.Conv2d)
        return cls(conv.weight, conv.bias, device, conv.stride[0], relu=relu)

    def forward(self, features: Tensor, residual: Tensor | None = None) -> Tensor:
        """Convolve `features`, add `residual`, and apply ReLU if it is enabled."""
        geometry = self._geometry
        if self._use_onednn:
            features = features.contiguous(memory_format=torch.channels_last)
            weight = self._get_onednn_weight(features.shape)
            return torch_internals.convolve_with_onednn(
                features, weight, self._bias, geometry, residual, self._relu
            )
        result = functional.conv2d(
            features, self._weight, self._bias, geometry.stride, geometry.padding
        )
        if residual is not None:
            result.add_(residual)
        return result.relu_() if self._relu else result

    def _get_onednn_weight(self, input_shape: torch.Size) -> Tensor:
        """Pack the weight once a shape repeats. One packed for another shape can be 20x slower."""
        if input_shape == self._previous_shape != self._packed_shape:
            self._packed_weight = torch_internals.pack_onednn_weight(
                self._weight, self._geometry, input_shape
            )
            self._packed_shape = input_shape
        self._previous_shape = input_shape
        return self._packed_weight if input_shape == self._packed_shape else self._weight


class _FusedResidualBlock(nn.Module):
    def __init__(self, block: BasicBlock | Bottleneck, device: Device) -> None:
        super().__init__()
        convolutions = (child for child in block.children() if isinstance(child, nn.Conv2d))
        *self._inner_convs, self._last_conv = (
            FusedConv.from_conv(conv, device) for conv in convolutions
        )
        self._shortcut = None
        if block.downsample:
            self._shortcut = FusedConv.from_conv(block.downsample[0], device, relu=False)

    def forward(self, features: Tensor) -> Tensor:
        residual = self._shortcut(features) if self._shortcut else features
        for conv in self._inner_convs:
            features = conv(features)
        return self._last_conv.forward(features, residual)


def fuse_backbone(backbone: Backbone, device: Device) -> Backbone:
    """Replace the convolutions of `backbone` in place. Its batch-norms must be folded first."""
    backbone.register_module("conv1", FusedConv.from_conv(backbone.conv1, device, relu=False))
    backbone.layers = nn.ModuleList(
        nn.Sequential(*(_FusedResidualBlock(block, device) for block in layer.children()))
        for layer in backbone.layers
    )
    return backbone


def fuse_convolutions(module: nn.Module, device: Device) -> None:
    """Replace each convolution in `module` in place, with the ReLU that ends its `Sequential`."""
    for name, child in list(module.named_children()):
        if isinstance(child, nn.Sequential) and isinstance(child[-1], nn.ReLU):
            module.register_module(name, FusedConv.from_conv(child[0], device))
        elif isinstance(child, nn.Conv2d):
            module.register_module(name, FusedConv.from_conv(child, device, relu=False))
        else:
            fuse_convolutions(child, device)
