"""The region proposal network (RPN), which is the first stage of Faster R-CNN."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.rpn import RPNHead

from skysift_core.models.detector_config import DetectorConfig
from skysift_core.networks.boxes import (
    ANCHOR_BOX_WEIGHTS,
    compute_nms_mask,
    decode_boxes,
    has_min_size,
)

_NMS_IOU = 0.7
_MIN_BOX_SIZE = 1e-3
_TIE_BREAK_STEP = 1e-13
# This many anchors of each level become candidates even if their objectness is low.
_MIN_CANDIDATES = 16


class RpnOutput(NamedTuple):
    """The predictions for all A anchors of a batch of N images, finest level first."""

    anchors: Tensor
    """Boxes [A,4]."""
    objectness: Tensor
    """Logits [N,A]."""
    offsets: Tensor
    """Regression offsets [N,A,4]."""
    anchors_per_level: list[int]


class ProposalNetwork(nn.Module):
    """Predicts objectness and box offsets for each anchor."""

    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        aspect_ratios = [config.aspect_ratios] * len(config.anchor_sizes)
        self._generator = AnchorGenerator(config.anchor_sizes, aspect_ratios)
        anchors_per_cell = len(config.anchor_sizes[0]) * len(config.aspect_ratios)
        self.head = RPNHead(config.channels, anchors_per_cell, config.rpn_convolutions)

    def forward(self, pyramid: list[Tensor], padded_size: Sequence[int]) -> RpnOutput:
        """Return the predictions for a `pyramid` of images of `padded_size` (height, width)."""
        grid_sizes = tuple(level.shape[2:] for level in pyramid)
        anchors, anchors_per_level = _generate_anchors(
            self._generator, grid_sizes, tuple(padded_size), pyramid[0].device
        )
        objectness, offsets = (
            torch.cat([level.permute(0, 2, 3, 1).flatten(1) for level in levels], 1).float()
            for levels in self.head(pyramid)
        )
        return RpnOutput(anchors, objectness, offsets.unflatten(1, (-1, 4)), anchors_per_level)


@lru_cache(4)
def _generate_anchors(
    generator: AnchorGenerator,
    grid_sizes: tuple[torch.Size, ...],
    image_size: tuple[int, ...],
    device: torch.device,
) -> tuple[Tensor, list[int]]:
    strides = [
        [length // cell_count for length, cell_count in zip(image_size, grid_size, strict=True)]
        for grid_size in grid_sizes
    ]
    levels = generator.grid_anchors(grid_sizes, strides)
    return torch.cat(levels).to(device, non_blocking=True), [len(level) for level in levels]


@torch.no_grad()
def generate_proposals(
    rpn_output: RpnOutput,
    image_size: Sequence[int],
    candidates_per_level: int,
    max_proposals: int,
    min_objectness: float = 0,
) -> tuple[Tensor, Tensor]:
    """Decode the highest-scoring anchors, and apply non-maximum suppression within each level.

    Args:
        rpn_output: The predictions. An anchor with an objectness of -inf gives no proposal.
        image_size: The height and width that proposals are clipped to.
        candidates_per_level: The largest number of anchors that each level contributes.
        max_proposals: The largest number of proposals for each image.
        min_objectness: The probability below which an anchor is dropped, or 0 to keep all.

    Returns:
        Proposals [N,n,4] in descending objectness, and a mask [N,n] that is False for padding.
    """
    levels = rpn_output.objectness.split(rpn_output.anchors_per_level, 1)
    min_logit = -math.inf
    count = min(candidates_per_level, max(rpn_output.anchors_per_level))
    if min_objectness:
        min_logit = math.log(min_objectness / (1 - min_objectness))
        counts_above = torch.stack([(level > min_logit).sum(1) for level in levels])
        count = min(count, max(_MIN_CANDIDATES, int(counts_above.max())))
    logits, anchor_indices = _select_top_anchors(levels, count)
    offsets = rpn_output.offsets.gather(1, anchor_indices[..., None].expand(-1, -1, 4))
    anchors = rpn_output.anchors[anchor_indices]
    boxes = decode_boxes(anchors, offsets, ANCHOR_BOX_WEIGHTS, image_size)
    valid = logits > min_logit
    valid[..., :_MIN_CANDIDATES] = logits[..., :_MIN_CANDIDATES] > -math.inf
    valid = valid.flatten(1) & has_min_size(boxes, _MIN_BOX_SIZE)
    kept = compute_nms_mask(boxes.view(-1, count, 4), valid.view(-1, count), _NMS_IOU)
    kept = kept.view_as(valid)
    scores = logits.flatten(1).masked_fill(~kept, -math.inf)
    order = scores.argsort(dim=1, descending=True, stable=True)[:, :max_proposals]
    return boxes.take_along_dim(order[..., None], 1), kept.gather(1, order)


def _select_top_anchors(levels: Sequence[Tensor], count: int) -> tuple[Tensor, Tensor]:
    """Return the top logits [N,levels,count], padded with -inf, and their anchor indices [N,-1]."""
    logits = levels[0].new_full((len(levels[0]), len(levels), count), -math.inf)
    anchor_indices = torch.zeros_like(logits, dtype=torch.long)
    level_start = 0
    for level_index, level in enumerate(levels):
        # Half precision has many ties, and the order in which topk breaks them depends on `count`.
        positions = torch.arange(level.shape[1], dtype=torch.float64, device=level.device)
        top = (level - _TIE_BREAK_STEP * positions).topk(min(count, level.shape[1])).indices
        logits[:, level_index, : top.shape[1]] = level.gather(1, top)
        anchor_indices[:, level_index, : top.shape[1]] = top + level_start
        level_start += level.shape[1]
    return logits, anchor_indices.flatten(1)
