"""Fast U-Net inference. Whatever precedes the first dropout is computed once for all passes."""

from collections.abc import Callable, Collection
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from skysift_core.models.manifest import Manifest
from skysift_core.models.tensor_contract import MONTE_CARLO_OUTPUTS, TensorName
from skysift_core.networks.device import Device
from skysift_core.networks.fusion import FusedConv, fuse_backbone
from skysift_core.networks.runners.runner import (
    Runner,
    compute_masked_mean,
    freeze_network,
    pad_to_stride,
    pool_valid_mask,
)
from skysift_core.networks.unet import OUTPUT_STRIDE, DecoderBlock, UNet, upsample_logits

_EMBEDDING_GRID_SIZE = 8
# The sparse decoder sums its taps on one core, so it is not used where there are many.
_MAX_SPARSE_THREADS = 8


class _SplitDecoderBlock:
    """A decoder block with folded batch-norm, as the sum of a skip term and a deep term.

    After nearest upsampling, the 2 x 2 pixels around each cell corner of the deep map all read the
    same four cells. One 2 x 2 convolution on the deep map therefore computes those *quads*
    [N, 4 * channels, height + 1, width + 1], with 4/9 of the multiplications.
    """

    def __init__(self, block: DecoderBlock, device: Device) -> None:
        deep_weight, skip_weight = block.conv.weight.tensor_split([block.deep_channels], 1)
        # [pixel of the quad, cell, tap] along one axis: 1 where that tap reads that cell.
        tap_cells = torch.tensor([[[1.0, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]])
        quad_weight = torch.einsum("pay,oiyx,qbx->pqoiab", tap_cells, deep_weight, tap_cells)
        self.quad_conv = FusedConv(quad_weight.flatten(0, 2), None, device, padding=1)
        self.taps = deep_weight.flatten(2).transpose(1, 2).to(device.precision).contiguous()
        # Its output has one extra pixel on each side, because the quads on the border reach there.
        self.skip_conv = FusedConv(skip_weight, block.conv.bias, device, padding=2, relu=False)


def _pack_quads(feature_map: Tensor) -> Tensor:
    """Rearrange `feature_map` [N,C,2h,2w] into quads [N,4C,h,w]."""
    channels_last = feature_map.permute(0, 2, 3, 1)
    quads = channels_last.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3)
    return torch.flatten(quads, 3).permute(0, 3, 1, 2)


def _unpack_quads(quads: Tensor, channel_mask: Tensor | None = None) -> Tensor:
    """Rearrange `quads` [N,4C,h,w] into a map [N,C,2h-2,2w-2], multiplied by `channel_mask`."""
    tile_count, _, row_count, column_count = quads.shape
    phases = quads.permute(0, 2, 3, 1).unflatten(3, (2, 2, -1))
    output = quads.new_empty(tile_count, 2 * row_count - 2, 2 * column_count - 2, phases.shape[-1])
    interior = slice(1, None), slice(-1)
    for y, x in product((0, 1), repeat=2):
        source = phases[:, interior[y], interior[x], y, x]
        destination = output[:, 1 - y :: 2, 1 - x :: 2]
        if channel_mask is None:
            destination.copy_(source)
        else:
            torch.mul(source, channel_mask, out=destination)
    return output.permute(0, 3, 1, 2)


class UNetRunner(Runner):
    """Computes a U-Net's probabilities, embeddings and uncertainty scores."""

    def __init__(self, network: UNet, manifest: Manifest, device: Device) -> None:
        super().__init__(manifest, device)
        self._network = freeze_network(network)
        self._blocks = [
            _SplitDecoderBlock(block, device)
            for block in self._network.decoder
            if isinstance(block, DecoderBlock)
        ]
        fuse_backbone(self._network.encoder, device)
        self._network.head.to(device.torch_device)
        self.use_sparse_dropout = (
            not device.is_cuda and torch.get_num_threads() <= _MAX_SPARSE_THREADS
        )

    def _compute_outputs(
        self, pixels: Tensor, valid: Tensor, outputs: Collection[str], passes: int, seed: int
    ) -> dict[str, Tensor]:
        deepest, *skips = reversed(self._network.encoder(pad_to_stride(pixels)))
        skip_terms = [
            block.skip_conv(skip) for block, skip in zip(self._blocks, skips, strict=True)
        ]
        skip_quads = [_pack_quads(term) for term in skip_terms]
        first_quads = self._blocks[0].quad_conv(deepest, skip_quads[0])
        results: dict[str, Tensor] = {}
        if not MONTE_CARLO_OUTPUTS.issuperset(outputs):
            quads = self._decode_quads(first_quads, skip_quads)
            results |= self._compute_deterministic_outputs(quads, valid, outputs)
        if not MONTE_CARLO_OUTPUTS.isdisjoint(outputs):
            masks = self.device.upload(self._network.sample_dropout_masks(passes, seed))
            run_pass = self._create_dropout_pass(first_quads, skip_terms, skip_quads)
            results |= self._compute_monte_carlo_outputs(run_pass, masks, valid, outputs)
        return results

    def _compute_deterministic_outputs(
        self, quads: Tensor, valid: Tensor, outputs: Collection[str]
    ) -> dict[str, Tensor]:
        weights = valid.float()
        probability = self._compute_probability(self._compute_logits(quads), weights)
        response = compute_masked_mean(probability.amax(1, keepdim=True), weights)[:, 0]
        results: dict[str, Tensor] = {
            TensorName.PROBABILITY: probability,
            TensorName.RESPONSE: response,
        }
        if TensorName.EMBEDDING in outputs:
            results[TensorName.EMBEDDING] = _compute_embedding(_unpack_quads(quads), valid)
        if TensorName.INSTABILITY in outputs:
            # Imported here because scipy is slow to import.
            from skysift_core.networks.instability import compute_instability

            scores = [compute_instability(tile) for tile in probability.cpu().numpy()]
            results[TensorName.INSTABILITY] = torch.tensor(scores, dtype=torch.float32)
        return results

    def _compute_monte_carlo_outputs(
        self,
        run_pass: Callable[[Tensor], Tensor],
        masks: Tensor,
        valid: Tensor,
        outputs: Collection[str],
    ) -> dict[str, Tensor]:
        """Accumulate the variance by Welford's method, so memory does not grow with the passes."""
        weights = valid.float()
        mean = weights.new_zeros(len(valid), len(self.manifest.classes), *valid.shape[2:])
        squared_deviations = torch.zeros_like(mean)
        samples = []
        for count, mask in enumerate(masks, 1):
            sample = self._compute_probability(run_pass(mask), weights)
            deviation = sample - mean
            mean.add_(deviation, alpha=1 / count)
            squared_deviations.addcmul_(deviation, deviation, value=(count - 1) / count)
            if TensorName.SAMPLES in outputs:
                samples.append(sample)
        variance = squared_deviations.div_(len(masks))
        results: dict[str, Tensor] = {
            TensorName.VARIANCE: variance,
            TensorName.UNCERTAINTY: compute_masked_mean(variance, weights).mean(1),
        }
        if samples:
            results[TensorName.SAMPLES] = torch.stack(samples, 1)
        return results

    def _create_dropout_pass(
        self, first_quads: Tensor, skip_terms: list[Tensor], skip_quads: list[Tensor]
    ) -> Callable[[Tensor], Tensor]:
        """Return a function from one pass's mask [blocks,channels] to its logits."""
        if not self.use_sparse_dropout:
            return lambda mask: self._compute_logits(
                self._decode_quads(first_quads, skip_quads, mask), mask[-1]
            )
        # Imported here because numba is slow to import.
        from skysift_core.networks.cpu.sparse_dropout import SparseDropoutDecoder

        decoder = SparseDropoutDecoder(
            _unpack_quads(first_quads),
            [block.taps for block in self._blocks[1:]],
            [term[..., 1:-1, 1:-1] for term in skip_terms[1:]],
        )
        return partial(decoder.compute_logits, head_weight=self._network.head.weight.flatten(1))

    def _decode_quads(
        self, quads: Tensor, skip_quads: list[Tensor], mask: Tensor | None = None
    ) -> Tensor:
        """Run the decoder blocks after the first one on that block's `quads`."""
        for index, block in enumerate(self._blocks[1:]):
            features = _unpack_quads(quads, None if mask is None else mask[index].to(quads.dtype))
            quads = block.quad_conv(features, skip_quads[index + 1])
        return quads

    def _compute_logits(self, quads: Tensor, channel_mask: Tensor | None = None) -> Tensor:
        """Apply the head without its bias.

        Only the deterministic pass uses float32, since dropout changes a logit about 100 times as
        much as half precision does.
        """
        head_weight = self._network.head.weight.flatten(1)
        channels_last = quads.permute(0, 2, 3, 1)
        cells = channels_last.reshape(-1, head_weight.shape[1])
        if channel_mask is None:
            logits = functional.linear(cells.float(), head_weight)
        else:
            logits = functional.linear(cells, (head_weight * channel_mask).to(cells.dtype))
        return _unpack_quads(logits.view(*channels_last.shape[:3], -1).permute(0, 3, 1, 2))

    def _compute_probability(self, logits: Tensor, weights: Tensor) -> Tensor:
        """Add the head's bias, upsample, apply the sigmoid, and zero the invalid pixels."""
        assert self._network.head.bias is not None
        logits = logits + self._network.head.bias[:, None, None]
        height, width = weights.shape[2:]
        return upsample_logits(logits)[..., :height, :width].sigmoid_().mul_(weights)


def _compute_embedding(features: Tensor, valid: Tensor) -> Tensor:
    """Max-pool `features` to 8 x 8, then average. They are not negative, so 0 masks a cell."""
    cell_mask = pool_valid_mask(valid, OUTPUT_STRIDE)
    height, width = cell_mask.shape[2:]
    masked = features[..., :height, :width].mul_(cell_mask.to(features.dtype))
    return compute_masked_mean(
        functional.adaptive_max_pool2d(masked, _EMBEDDING_GRID_SIZE).float(),
        functional.adaptive_max_pool2d(cell_mask, _EMBEDDING_GRID_SIZE),
    )
