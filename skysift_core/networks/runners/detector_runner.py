"""Fast Faster R-CNN inference. Dropout passes repeat only the end of the head, on kept boxes."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from skysift_core.models.detector_config import MAX_DETECTIONS, MIN_SCORE
from skysift_core.models.manifest import Manifest
from skysift_core.models.tensor_contract import TensorName
from skysift_core.networks.boxes import (
    PROPOSAL_BOX_WEIGHTS,
    compute_nms_mask,
    decode_boxes,
    has_min_size,
)
from skysift_core.networks.device import Device, get_constant_tensor
from skysift_core.networks.faster_rcnn import FasterRCNN, compute_entropy
from skysift_core.networks.fusion import fuse_backbone, fuse_convolutions
from skysift_core.networks.rpn import generate_proposals
from skysift_core.networks.runners.runner import (
    Runner,
    compute_masked_mean,
    freeze_network,
    pad_batch,
    pad_to_stride,
)

_NMS_IOU = 0.5
_MIN_BOX_SIZE = 1e-2
_MAX_BATCH_PIXELS = 16 * 512 * 512
_CUDA_BLOCK_ROWS = 2048


class _TileGrouping:
    """Groups rows by tile, given the ascending `tile_indices` [rows] of `tile_count` tiles."""

    def __init__(self, tile_indices: Tensor, tile_count: int) -> None:
        device = tile_indices.device
        starts = torch.searchsorted(tile_indices, torch.arange(tile_count + 1, device=device))
        self.row_counts = starts.diff()
        positions = torch.arange(len(tile_indices), device=device) - starts[tile_indices]
        self.indices = tile_indices, positions
        """The index of each row in the result of `scatter_rows`."""
        self._shape = tile_count, int(self.row_counts.max())

    def scatter_rows(self, rows: Tensor) -> Tensor:
        """Return `rows` [rows,...] as a zero-padded tensor [tiles,max rows,...]."""
        return rows.new_zeros(*self._shape, *rows.shape[1:]).index_put_(self.indices, rows)


class DetectorRunner(Runner):
    """Computes a Faster R-CNN's detections, their scores and features, and tile embeddings."""

    def __init__(self, network: FasterRCNN, manifest: Manifest, device: Device) -> None:
        super().__init__(manifest, device)
        self._network = network = freeze_network(network).to(device.torch_device)
        fuse_backbone(network.encoder, device)
        for module in (network.fpn, network.rpn, network.head):
            fuse_convolutions(module, device)
        # The layers after the head stay in float32, since scores and small boxes need it.
        network.head.to(device.precision)
        max_pixels = min(self.batch_pixels, _MAX_BATCH_PIXELS)
        self.batch_pixels = int(max_pixels / max(1, network.config.zoom) ** 2)
        # On a CPU, padding a batch would cost more than batching saves.
        self.max_batch_tiles = self.max_batch_tiles if device.is_cuda else 1
        self.block_rows = _CUDA_BLOCK_ROWS if device.is_cuda else 0

    def _compute_outputs(
        self, pixels: Tensor, valid: Tensor, outputs: Collection[str], passes: int, seed: int
    ) -> dict[str, Tensor]:
        network = self._network
        if network.config.zoom != 1:
            size = [max(1, int(length * network.config.zoom + 1e-6)) for length in pixels.shape[2:]]
            pixels = functional.interpolate(pixels, size, mode="bilinear")
        input_size = pixels.shape[2:]
        pixels = pad_to_stride(pixels)
        pyramid = network.compute_pyramid(pixels)
        results: dict[str, Tensor] = {}
        if TensorName.EMBEDDING in outputs:
            results[TensorName.EMBEDDING] = self._compute_embedding(pyramid, valid, input_size)
        if set(outputs) == {TensorName.EMBEDDING}:
            return results
        proposals, proposal_mask = generate_proposals(
            network.rpn(pyramid, pixels.shape[2:]),
            input_size,
            network.config.candidates_per_level,
            network.config.proposals,
            network.config.min_objectness,
        )
        has_data = valid.flatten(1).any(1, keepdim=True)
        tile_indices, proposal_indices = (proposal_mask & has_data).nonzero().T
        rois = proposals[tile_indices, proposal_indices]
        hidden = self._apply_in_blocks(
            partial(network.compute_hidden_features, pyramid), rois, tile_indices
        )
        detections, roi_indices = self._detect_objects(
            hidden, rois, tile_indices, input_size, valid[:, 0]
        )
        if TensorName.DISAGREEMENT in outputs:
            masks = self.device.upload(network.head.sample_dropout_masks(passes, seed))
            unique_indices, inverse = roi_indices.unique(return_inverse=True)
            disagreement = self._apply_in_blocks(
                partial(self._compute_disagreement, masks=masks), hidden[unique_indices]
            )
            detections[TensorName.DISAGREEMENT] = disagreement[inverse]
        if TensorName.LABELEDNESS in outputs:
            features = detections[TensorName.FEATURES]
            logits = self._apply_in_blocks(network.predict_labeledness, features)
            detections[TensorName.LABELEDNESS] = logits.sigmoid()
        grouping = _TileGrouping(tile_indices[roi_indices], len(pixels))
        results[TensorName.COUNT] = grouping.row_counts.int()
        for name in detections.keys() & set(outputs):
            results[name] = grouping.scatter_rows(detections[name])
        return results

    def _apply_in_blocks(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Apply a row-wise `function`, on CUDA in padded blocks of `block_rows` rows.

        Otherwise the row count, and with it a row's rounding, would depend on the other tiles.
        """
        if not self.block_rows:
            return function(*inputs)
        blocks = zip(*(rows.split(self.block_rows) for rows in inputs), strict=True)
        results = [
            function(*(pad_batch(rows, self.block_rows) for rows in block)) for block in blocks
        ]
        return torch.cat(results)[: len(inputs[0])]

    def _detect_objects(
        self,
        hidden: Tensor,
        rois: Tensor,
        tile_indices: Tensor,
        input_size: torch.Size,
        valid: Tensor,
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return the detections, ordered by tile and descending score, and their RoI indices.

        `rois` are in the pixels of the resized input, and the returned boxes in those of the tile.
        """
        network = self._network
        tile_count, height, width = valid.shape
        scale_factors = (width / input_size[1], height / input_size[0]) * 2
        to_tile_pixels = get_constant_tensor(scale_factors, rois.device)
        features = self._apply_in_blocks(network.head, hidden)
        probabilities = self._apply_in_blocks(network.classifier, features).softmax(1)

        roi_indices, class_indices = (probabilities[:, 1:] > MIN_SCORE).nonzero().T
        order = probabilities[roi_indices, class_indices + 1].argsort(descending=True, stable=True)
        order = order[tile_indices[roi_indices[order]].argsort(stable=True)]
        roi_indices, class_ids = roi_indices[order], class_indices[order] + 1
        offsets = self._apply_in_blocks(
            network.predict_box_offsets, features[roi_indices], class_ids
        )
        boxes = decode_boxes(rois[roi_indices], offsets, PROPOSAL_BOX_WEIGHTS, input_size)

        x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2 * to_tile_pixels[:2]).nan_to_num().long().T
        centre_is_valid = valid[
            tile_indices[roi_indices], y.clamp(max=height - 1), x.clamp(max=width - 1)
        ]
        is_candidate = has_min_size(boxes, _MIN_BOX_SIZE) & centre_is_valid
        # An offset for each class keeps boxes of different classes from suppressing each other.
        separated_boxes = boxes + class_ids[:, None] * (max(input_size) + 1)
        grouping = _TileGrouping(tile_indices[roi_indices], tile_count)
        nms_mask = compute_nms_mask(
            grouping.scatter_rows(separated_boxes), grouping.scatter_rows(is_candidate), _NMS_IOU
        )
        kept = (nms_mask & (nms_mask.cumsum(1) <= MAX_DETECTIONS))[grouping.indices].nonzero()[:, 0]

        roi_indices, class_ids = roi_indices[kept], class_ids[kept]
        detections: dict[str, Tensor] = {
            TensorName.BOXES: boxes[kept] * to_tile_pixels,
            TensorName.CLASSES: class_ids.int(),
            TensorName.SCORES: probabilities[roi_indices, class_ids],
            TensorName.CLASS_PROBABILITIES: probabilities[roi_indices],
            TensorName.FEATURES: features[roi_indices],
            TensorName.ENTROPY: compute_entropy(probabilities[roi_indices]),
        }
        return detections, roi_indices

    def _compute_disagreement(self, hidden: Tensor, masks: Tensor) -> Tensor:
        """Return the mutual information: the entropy of the mean pass minus the mean entropy."""
        network = self._network
        mean = hidden.new_zeros(len(hidden), network.classifier.out_features, dtype=torch.float64)
        mean_entropy = torch.zeros_like(mean[:, 0])
        for mask in masks:
            sample = network.classifier(network.head(hidden, mask)).double().softmax(1)
            mean += sample / len(masks)
            mean_entropy += compute_entropy(sample) / len(masks)
        return (compute_entropy(mean) - mean_entropy).clamp(min=0).float()

    def _compute_embedding(
        self, pyramid: list[Tensor], valid: Tensor, input_size: torch.Size
    ) -> Tensor:
        """Return the mean over valid cells of the coarsest level that RoIs are pooled from."""
        level = self._network.level_count - 1
        stride = self._network.first_stride << level
        row_count, column_count = (-(-length // stride) for length in input_size)
        cell_mask = functional.adaptive_max_pool2d(valid.float(), (row_count, column_count))
        features = pyramid[level][..., :row_count, :column_count].float()
        return compute_masked_mean(features, cell_mask)
