"""Matching of anchors and proposals to labels. Only reviewed areas count as background.

All crops of a batch are matched together, because small per-crop kernels would leave a GPU idle.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from skysift_core.models.tensor_contract import concatenate_padded
from skysift_core.networks.boxes import compute_pairwise_iou
from skysift_core.networks.device import Device
from trainer.detection.batch import CropLabels

# A box that is 90% inside a region cannot match an object that the region's review excluded.
_MAX_UNREVIEWED_FRACTION = 0.1
_NEGATIVE_BOX_IOU = 0.6
_TRUNCATED_BOX_IOU = 0.3
_CPU_MAX_PAIRS = 1 << 19
_CUDA_MAX_PAIRS = 1 << 26


class MatchResult(NamedTuple):
    """The match of each of n boxes in each of N crops."""

    iou: Tensor
    """[N, n]: the highest IoU with an object, or 0 if the crop has none."""
    object_indices: Tensor
    """[N, n]: the index of that object."""
    is_best_match: Tensor
    """Boolean [N, n]: whether the box has the highest IoU of all boxes with some object."""
    reviewed: Tensor
    """Boolean [N, n, review_groups]: whether an object of the group would be labelled here."""


class DetectionTargets:
    """The labels of N crops on the device, in the pixel coordinates of the network's input.

    Each crop's labels are padded with zeros to a common length. A zero box overlaps nothing.

    Args:
        labels: The labels of each crop.
        unreviewed: Boolean [N, review_groups, H, W], at the resolution of the crops.
        scale_factor: The size of the network's input divided by the size of the crops.
        device: The device that holds the tensors.
    """

    def __init__(
        self,
        labels: Sequence[CropLabels],
        unreviewed: np.ndarray,
        scale_factor: float,
        device: Device,
    ) -> None:
        def stack_crops(arrays: list[np.ndarray]) -> np.ndarray:
            # The empty part pads to a length of at least 1, which the reductions over labels need.
            empty_part = np.empty((0, 1, *arrays[0].shape[1:]), arrays[0].dtype)
            return concatenate_padded([*(array[None] for array in arrays), empty_part])

        def upload_boxes(boxes: list[np.ndarray]) -> Tensor:
            return device.upload((stack_crops(boxes) * scale_factor).astype(np.float32))

        self.boxes = upload_boxes([crop.objects.boxes for crop in labels])
        self.class_ids = device.upload(stack_crops([crop.objects.tags for crop in labels]))
        self.negative_boxes = upload_boxes([crop.negative_boxes.boxes for crop in labels])
        negative_groups = stack_crops([crop.negative_boxes.tags for crop in labels])
        self._negative_groups = device.upload(negative_groups).float()
        self._truncated_boxes = upload_boxes([crop.truncated_boxes for crop in labels])
        self._scale_factor = scale_factor
        self._max_pairs = _CUDA_MAX_PAIRS if device.is_cuda else _CPU_MAX_PAIRS
        sums = device.upload(unreviewed).cumsum(2, dtype=torch.int32).cumsum(3, dtype=torch.int32)
        self._unreviewed_integral = functional.pad(sums, (1, 0, 1, 0))

    def __len__(self) -> int:
        return len(self.boxes)

    def match_boxes(self, boxes: Tensor) -> MatchResult:
        """Match `boxes` [N, n, 4] to the labels. Pass [1, n, 4] if all crops share the boxes."""
        reviewed = self._compute_reviewed_mask(boxes)
        for chunk, pair_iou in self._iterate_iou_chunks(self.negative_boxes, boxes):
            matches = (pair_iou >= _NEGATIVE_BOX_IOU).mT.float()
            reviewed |= matches @ self._negative_groups[:, chunk] > 0
        for _, pair_iou in self._iterate_iou_chunks(self._truncated_boxes, boxes):
            reviewed &= pair_iou.amax(1)[..., None] < _TRUNCATED_BOX_IOU

        iou = boxes.new_zeros(reviewed.shape[:2])
        object_indices = torch.zeros_like(iou, dtype=torch.long)
        best_match_iou = torch.zeros_like(iou)
        for chunk, pair_iou in self._iterate_iou_chunks(self.boxes, boxes):
            chunk_iou, chunk_indices = pair_iou.max(1)
            is_higher = chunk_iou > iou
            object_indices = torch.where(is_higher, chunk.start + chunk_indices, object_indices)
            iou = iou.maximum(chunk_iou)
            object_iou, box_indices = pair_iou.max(2)
            best_match_iou.scatter_add_(1, box_indices, object_iou)
        return MatchResult(iou, object_indices, best_match_iou > 0, reviewed)

    def _iterate_iou_chunks(
        self, label_boxes: Tensor, boxes: Tensor
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices of `label_boxes` with their IoUs [N, chunk, n]. Chunks bound the memory."""
        chunk_size = max(1, self._max_pairs // (len(self) * boxes.shape[1]))
        for start in range(0, label_boxes.shape[1], chunk_size):
            chunk = slice(start, start + chunk_size)
            yield chunk, compute_pairwise_iou(label_boxes[:, chunk], boxes)

    def _compute_reviewed_mask(self, boxes: Tensor) -> Tensor:
        """Return a mask [N, n, review_groups] of the boxes that have few unreviewed pixels."""
        integral = self._unreviewed_integral
        size = integral.shape[2]
        crop_boxes = boxes[:, None] / self._scale_factor
        left, top = crop_boxes[..., :2].floor().clamp(0, size - 2).long().unbind(-1)
        right, bottom = crop_boxes[..., 2:].ceil().clamp(1, size - 1).long().unbind(-1)

        def get_sum(row: Tensor, column: Tensor) -> Tensor:
            indices = (row * size + column).expand(*integral.shape[:2], -1)
            return integral.flatten(2).gather(2, indices)

        unreviewed_area = get_sum(bottom, right) - get_sum(top, right) - get_sum(bottom, left)
        unreviewed_area += get_sum(top, left)
        max_area = _MAX_UNREVIEWED_FRACTION * (right - left) * (bottom - top)
        return torch.le(unreviewed_area, max_area).mT.contiguous()
