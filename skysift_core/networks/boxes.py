"""Box coding, non-maximum suppression and RoIAlign. A box is left, top, right, bottom."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import nms

from skysift_core.networks.device import get_constant_tensor

ROI_SIZE = 7
ANCHOR_BOX_WEIGHTS = (1.0, 1.0, 1.0, 1.0)
PROPOSAL_BOX_WEIGHTS = (10.0, 10.0, 5.0, 5.0)
_MAX_LOG_SCALE = math.log(1000 / 16)
# The level assignment of Lin et al. pools a box of the canonical size at the canonical stride.
_CANONICAL_SIZE = 224
_CANONICAL_STRIDE = 16
_MAX_CLUSTER_NMS_PAIRS = 1 << 26
_ITERATIONS_PER_CONVERGENCE_CHECK = 6


def encode_boxes(references: Tensor, boxes: Tensor, weights: tuple[float, ...]) -> Tensor:
    """Return the offsets [n,4] with which `decode_boxes` turns `references` into `boxes`."""
    reference_sizes = references[:, 2:] - references[:, :2]
    box_sizes = boxes[:, 2:] - boxes[:, :2]
    centre_shifts = boxes[:, :2] + box_sizes / 2 - references[:, :2] - reference_sizes / 2
    offsets = torch.cat([centre_shifts / reference_sizes, (box_sizes / reference_sizes).log()], 1)
    return offsets * get_constant_tensor(weights, boxes.device)


def decode_boxes(
    references: Tensor, offsets: Tensor, weights: tuple[float, ...], image_size: Sequence[int]
) -> Tensor:
    """Apply `offsets` [...,4] to `references`, and clip to `image_size` (height, width)."""
    offsets = offsets.float() / get_constant_tensor(weights, offsets.device)
    sizes = references[..., 2:] - references[..., :2]
    centres = offsets[..., :2] * sizes + (references[..., :2] + sizes / 2)
    half_sizes = offsets[..., 2:].clamp(max=_MAX_LOG_SCALE).exp() * sizes / 2
    boxes = torch.cat([centres - half_sizes, centres + half_sizes], -1).clamp_(min=0)
    boxes[..., 0::2].clamp_(max=image_size[1])
    boxes[..., 1::2].clamp_(max=image_size[0])
    return boxes


def has_min_size(boxes: Tensor, min_size: float) -> Tensor:
    """Return a mask of the `boxes` whose width and height reach `min_size` and are not NaN."""
    return (boxes[..., 2:] - boxes[..., :2] >= min_size).all(-1)


def compute_pairwise_iou(first_boxes: Tensor, second_boxes: Tensor) -> Tensor:
    """Return the IoU [N,m,n] of `first_boxes` [N,m,4] and `second_boxes` [N,n,4]."""
    # With one contiguous plane for each coordinate, the operations below vectorise.
    first = first_boxes.permute(2, 0, 1).contiguous()[..., None]
    second = second_boxes.permute(2, 0, 1).contiguous()[:, :, None]
    extents = first[2:].minimum(second[2:]).sub_(first[:2].maximum(second[:2])).clamp_(min=0)
    intersection = extents[0].mul_(extents[1])
    areas = [(boxes[2] - boxes[0]) * (boxes[3] - boxes[1]) for boxes in (first, second)]
    return intersection.div_(torch.add(*areas).sub_(intersection).clamp_(min=1e-12))


def compute_nms_mask(boxes: Tensor, valid: Tensor, max_iou: float) -> Tensor:
    """Return a mask [N,n] of the `valid` boxes that non-maximum suppression keeps.

    Each image's `boxes` [N,n,4] must be in descending score order.
    """
    if boxes.is_cuda and valid.numel() * valid.shape[1] <= _MAX_CLUSTER_NMS_PAIRS:
        return compute_cluster_nms_mask(boxes, valid, max_iou)
    kept = torch.zeros_like(valid)
    for image_index, rows in enumerate(mask.nonzero()[:, 0] for mask in valid):
        if boxes.is_cuda:
            selected = nms(boxes[image_index, rows], -rows.float(), max_iou)
        else:
            from skysift_core.geometry.nms import compute_nms_indices  # numba is slow to import.

            selected = compute_nms_indices(boxes[image_index, rows].numpy(), max_iou)
        kept[image_index, rows[selected]] = True
    return kept


def compute_cluster_nms_mask(boxes: Tensor, valid: Tensor, max_iou: float) -> Tensor:
    """Compute `compute_nms_mask` for all images at once, by Cluster-NMS (Zheng et al.).

    In each iteration only the kept boxes suppress others. The fixed point is the greedy result.
    """
    overlapping = (compute_pairwise_iou(boxes, boxes) > max_iou).triu_(1)
    kept = valid
    while True:
        for _ in range(_ITERATIONS_PER_CONVERGENCE_CHECK):
            previous, kept = kept, valid & ~(overlapping & kept[..., None]).any(1)
        if torch.equal(previous, kept):
            return kept


def roi_align(
    pyramid: list[Tensor], first_stride: int, rois: Tensor, image_indices: Tensor, sample_count: int
) -> Tensor:
    """Pool features [n,7,7,channels] from `pyramid`, as torchvision's MultiScaleRoIAlign does.

    It runs as one `embedding_bag` over the flattened pyramid, which is much faster on a CPU.

    Args:
        pyramid: Feature maps [N,channels,H,W], each half the size of the previous one.
        first_stride: The stride of the first map.
        rois: Boxes [n,4] in input pixels.
        image_indices: The image [n] of each RoI.
        sample_count: The number of bilinear samples along each axis of a bin.
    """
    image_count, channels = pyramid[0].shape[:2]
    table = torch.cat([level.permute(0, 2, 3, 1).reshape(-1, channels) for level in pyramid])
    roi_sizes = (rois[:, 2:] - rois[:, :2]).prod(1).sqrt()
    canonical_level = math.log2(_CANONICAL_STRIDE / first_stride) + 1e-6
    levels = (canonical_level + (roi_sizes / _CANONICAL_SIZE).log2()).floor()
    levels = levels.clamp(0, len(pyramid) - 1).long()
    shapes = get_constant_tensor(tuple(tuple(level.shape[2:]) for level in pyramid), rois.device)
    cell_counts = shapes.prod(1)
    level_starts = image_count * (cell_counts.cumsum(0) - cell_counts)
    map_starts = level_starts[levels] + image_indices * cell_counts[levels]
    heights, widths = shapes[levels].T
    left, top, right, bottom = (rois / (first_stride * 2 ** levels[:, None])).T
    rows, row_weights = _compute_bilinear_taps(top, bottom, heights, sample_count)
    columns, column_weights = _compute_bilinear_taps(left, right, widths, sample_count)
    row_starts = map_starts[:, None, None] + rows * widths[:, None, None]
    indices = row_starts[:, :, None, :, None] + columns[:, None, :, None, :]
    weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
    taps_per_bin = 4 * sample_count**2
    pooled = functional.embedding_bag(
        indices.view(-1, taps_per_bin),
        table,
        mode="sum",
        per_sample_weights=weights.view(-1, taps_per_bin).to(table.dtype),
    )
    return pooled.view(len(rois), ROI_SIZE, ROI_SIZE, channels)


def _compute_bilinear_taps(
    start: Tensor, stop: Tensor, lengths: Tensor, sample_count: int
) -> tuple[Tensor, Tensor]:
    """Return the cell indices [n,7,2 * sample_count] of each bin on one axis, and their weights."""
    point_count = ROI_SIZE * sample_count
    fractions = (torch.arange(point_count, device=start.device) + 0.5) / point_count
    points = start[:, None] + fractions * (stop - start).clamp(min=1)[:, None]
    point_weights = (points <= lengths[:, None]) / sample_count
    last_index = lengths[:, None] - 1
    points = points.minimum(last_index)
    lower = points.long()
    indices = torch.stack([lower, (lower + 1).minimum(last_index)], 2)
    weights = torch.stack([1 - (points - lower), points - lower], 2) * point_weights[..., None]
    shape = len(start), ROI_SIZE, 2 * sample_count
    return indices.view(shape), weights.view(shape)
