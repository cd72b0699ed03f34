"""A U-Net's MC dropout passes for a CPU with few cores, in a third of the multiplications.

Dropped channels are skipped, and each of a decoder block's nine kernel taps is applied once, as a
matrix product on the low-resolution map. A numba kernel then sums the taps for each of the four
output *phases*, which are the even and odd rows and columns of the upsampled map.

Maps are stored as *planes* [channels, cells], so skipping a channel needs no copy. The cells run
through all tiles of a batch, with a border of zeros around each tile.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from skysift_core.runtime.jit import compile_kernel, compile_subroutine

_CELL_ALIGNMENT = 64


class _PlaneLayout:
    """The positions of `tile_count` maps of `height` x `width` within a plane."""

    def __init__(self, tile_count: int, height: int, width: int) -> None:
        self.row_stride = width + 1
        self._shape = tile_count, height + 1, width + 1
        self._used_cells = tile_count * (height + 1) * self.row_stride
        min_cells = self._used_cells + self.row_stride + 2
        self.cell_count = -(-min_cells // _CELL_ALIGNMENT) * _CELL_ALIGNMENT

    def view_as_maps(self, planes: Tensor) -> Tensor:
        """Return a view [..., tiles, height, width] of `planes` [..., cells]."""
        return torch.unflatten(planes[..., : self._used_cells], -1, self._shape)[..., 1:, 1:]

    def pair_phases(self, planes: Tensor, upsampled: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return matching views of each phase in `planes` [channels,4,cells] and `upsampled`."""
        phases = (upsampled[..., y::2, x::2] for y, x in product((0, 1), repeat=2))
        return list(zip(self.view_as_maps(planes).unbind(1), phases, strict=True))


class SparseDropoutDecoder:
    """Runs the decoder blocks after the first, for one batch and any number of dropout masks.

    Args:
        first_output: The first decoder block's output [tiles,channels,height,width].
        taps: For each later block, the weights [out,9,in] that apply to the upsampled input.
        skip_terms: For each later block, its convolution of the skip connection, with the bias.
    """

    def __init__(
        self, first_output: Tensor, taps: Sequence[Tensor], skip_terms: Sequence[Tensor]
    ) -> None:
        tile_count, channels, height, width = first_output.shape
        self._taps = taps
        self._layouts = [
            _PlaneLayout(tile_count, height << index, width << index) for index in range(len(taps))
        ]
        self._inputs = [
            first_output.new_zeros(channels, layout.cell_count) for layout in self._layouts
        ]
        self._layouts[0].view_as_maps(self._inputs[0]).copy_(first_output.transpose(0, 1))
        self._skip_planes = []
        for layout, skip_term in zip(self._layouts, skip_terms, strict=True):
            planes = first_output.new_zeros(channels, 4, layout.cell_count)
            channels_first = skip_term.transpose(0, 1).contiguous()
            for plane_view, map_view in layout.pair_phases(planes, channels_first):
                plane_view.copy_(map_view)
            self._skip_planes.append(planes)
        self._output_shape = tile_count, *skip_terms[-1].shape[2:]

    def compute_logits(self, mask: Tensor, head_weight: Tensor) -> Tensor:
        """Return logits [tiles,classes,H,W] without the bias, for `mask` [blocks,channels]."""
        kept_channels = [block_mask.nonzero()[:, 0] for block_mask in mask]
        features = self._inputs[0][kept_channels[0]]
        for index, layout in enumerate(self._layouts):
            input_channels, output_channels = kept_channels[index : index + 2]
            taps = self._taps[index][output_channels].flatten(0, 1)[:, input_channels]
            products = (taps * mask[index].max().item() @ features).view(-1, 9, layout.cell_count)
            is_last_block = index + 1 == len(self._layouts)
            if is_last_block:
                projection = (head_weight * mask[-1])[:, output_channels]
                planes = torch.zeros(len(projection), 4, layout.cell_count)
                upsampled = torch.empty(len(planes), *self._output_shape)
            else:
                projection = head_weight.new_empty(0, 0)
                planes = torch.empty(len(products), 4, layout.cell_count)
                features = self._inputs[index + 1][: len(planes)]
                upsampled = self._layouts[index + 1].view_as_maps(features)
            tensors = products, self._skip_planes[index], output_channels, projection, planes
            scratch = np.zeros((10, layout.cell_count), np.float32)
            _sum_taps(scratch, layout.row_stride, *map(_to_numpy, tensors))
            for plane_view, map_view in layout.pair_phases(planes, upsampled):
                map_view.copy_(plane_view)
        return upsampled.transpose(0, 1)


def _to_numpy(tensor: Tensor) -> np.ndarray:
    """Return `tensor` as an array. numpy has no bfloat16, so that becomes its bits as uint16."""
    tensor = tensor.contiguous()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


@intrinsic  # type: ignore[untyped-decorator]
def _to_float32(_: Any, value_type: Any) -> Any:
    """Return a float32 unchanged, and convert the bits of a bfloat16 to float32."""

    def emit_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        if value_type != types.uint16:
            return arguments[0]
        bits = builder.zext(arguments[0], context.get_value_type(types.uint32))
        return builder.bitcast(
            builder.shl(bits, bits.type(16)), context.get_value_type(types.float32)
        )

    return types.float32(value_type), emit_code


@compile_subroutine
def _sum_row_taps(
    left: np.ndarray, middle: np.ndarray, right: np.ndarray, output: np.ndarray
) -> None:
    for cell in range(len(output)):
        output[cell] = (
            _to_float32(left[cell]) + _to_float32(middle[cell]) + _to_float32(right[cell])
        )


@compile_subroutine
def _sum_rows_with_relu(
    top: np.ndarray, middle: np.ndarray, bottom: np.ndarray, skip: np.ndarray, output: np.ndarray
) -> None:
    for cell in range(len(output)):
        total = top[cell] + middle[cell] + bottom[cell] + _to_float32(skip[cell])
        output[cell] = total if total > 0 else np.float32(0)


@compile_kernel
def _sum_taps(
    scratch: np.ndarray,
    row_stride: int,
    products: np.ndarray,
    skip_planes: np.ndarray,
    kept_channels: np.ndarray,
    projection: np.ndarray,
    planes: np.ndarray,
) -> None:
    """Sum `products` [kept,9,cells] into the four phases of each kept channel, and apply ReLU.

    The phases are written to `planes`. If `projection` [classes,kept] is not empty, `planes`
    accumulates their weighted sums instead. An even pixel takes its first tap from the previous
    cell, and an odd pixel takes its last tap from the next cell.
    """
    end = products.shape[2] - row_stride
    for channel in range(len(kept_channels)):
        for row in range(3):
            taps = products[channel, 3 * row :]
            left, middle, right = taps[0], taps[1], taps[2]
            _sum_row_taps(left, middle[1:], right[1:], scratch[row, 1:])
            _sum_row_taps(left, middle, right[1:], scratch[3 + row, :-1])
        for phase in range(4):
            row_parity, first_sum = phase // 2, 3 * (phase % 2)
            output = (
                scratch[6 + phase, row_stride:end]
                if len(projection)
                else planes[channel, phase, row_stride:end]
            )
            _sum_rows_with_relu(
                scratch[first_sum, row_parity * row_stride :],
                scratch[first_sum + 1, row_stride:],
                scratch[first_sum + 2, (1 + row_parity) * row_stride :],
                skip_planes[kept_channels[channel], phase, row_stride:],
                output,
            )
            for class_index in range(len(projection)):
                logits = planes[class_index, phase, row_stride:end]
                weight = projection[class_index, channel]
                for cell in range(len(output)):
                    logits[cell] += weight * output[cell]
