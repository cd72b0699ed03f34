"""The losses of both Faster R-CNN stages. A batch with nothing to supervise has a loss of 0."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from skysift_core.networks.boxes import (
    ANCHOR_BOX_WEIGHTS,
    PROPOSAL_BOX_WEIGHTS,
    encode_boxes,
    has_min_size,
)
from skysift_core.networks.faster_rcnn import FasterRCNN
from skysift_core.networks.rpn import RpnOutput
from trainer.detection.assignment import DetectionTargets

_POSITIVE_ANCHOR_IOU = 0.5
_NEGATIVE_ANCHOR_IOU = 0.3
_NEGATIVE_ANCHORS_PER_CROP = 96
_EASY_ANCHOR_WEIGHT = 0.05
_POSITIVE_ROI_IOU = 0.5
_MIN_ROI_SIZE = 0.5
_ROIS_PER_OBJECT = 4
_MIN_ROIS_PER_CROP = 64
_MAX_ROIS_PER_CROP = 512
_JITTERED_COPY_COUNT = 4
_BOX_JITTER_STD = 0.12
_SMOOTH_L1_BETA = 1 / 9


class SampledRois(NamedTuple):
    """The n regions of interest of a batch that supervise the box head."""

    boxes: Tensor
    """[n, 4]"""
    crop_indices: Tensor
    """[n]"""
    class_ids: Tensor
    """[n], 0 for background."""
    target_boxes: Tensor
    """[n, 4]: the matched ground-truth box, or the RoI itself for background."""
    reviewed: Tensor
    """Boolean [n, review_groups]."""


def compute_rpn_loss(rpn_output: RpnOutput, targets: DetectionTargets) -> tuple[Tensor, Tensor]:
    """Return the RPN loss, and a mask [N, anchors] of the anchors in reviewed areas or on objects.

    Negative anchors are not sampled. All contribute, each with its expected weight in a sample
    that favours hard negatives.
    """
    iou, object_indices, is_best_match, reviewed = targets.match_boxes(rpn_output.anchors[None])
    is_positive = is_best_match | (iou >= _POSITIVE_ANCHOR_IOU)
    is_reviewed_for_any = reviewed.any(2)
    # Objectness is class-agnostic. Where some class was not reviewed, an anchor with a positive
    # logit may be on an object of that class, so it is ignored.
    is_trusted = reviewed.all(2) | (is_reviewed_for_any & (rpn_output.objectness < 0))
    is_negative = is_trusted & ~is_positive & (iou < _NEGATIVE_ANCHOR_IOU)

    crop_indices, anchor_indices = is_positive.nonzero().T
    positive_count = len(crop_indices)
    max_negative_count = max(_NEGATIVE_ANCHORS_PER_CROP * len(targets), positive_count)
    negative_count = is_negative.sum().clamp(max=max_negative_count)
    hardness = is_negative * (_EASY_ANCHOR_WEIGHT + rpn_output.objectness.detach().sigmoid())
    negative_weights = (hardness * negative_count / hardness.sum().clamp(min=1e-6)).clamp(max=1)
    objectness_loss = functional.binary_cross_entropy_with_logits(
        rpn_output.objectness,
        is_positive.float(),
        weight=is_positive + negative_weights,
        reduction="sum",
    )

    target_boxes = targets.boxes[crop_indices, object_indices[crop_indices, anchor_indices]]
    positive_anchors = rpn_output.anchors[anchor_indices]
    target_offsets = encode_boxes(positive_anchors, target_boxes, ANCHOR_BOX_WEIGHTS)
    predicted_offsets = rpn_output.offsets[crop_indices, anchor_indices]
    box_loss = _compute_smooth_l1(predicted_offsets, target_offsets).sum()

    loss = (objectness_loss + box_loss) / (positive_count + negative_count).clamp(min=1)
    return loss, is_reviewed_for_any | is_positive | (iou >= _NEGATIVE_ANCHOR_IOU)


@torch.no_grad()
def sample_rois(proposals: Tensor, targets: DetectionTargets) -> SampledRois:
    """Sample RoIs on objects and on reviewed background from zero-padded `proposals` [N, n, 4].

    The ground-truth boxes and jittered copies of them are candidates too, so that the box head
    has positives from the first step.
    """
    copies = targets.boxes.repeat(1, _JITTERED_COPY_COUNT, 1)
    sizes = (copies[..., 2:] - copies[..., :2]).repeat(1, 1, 2)
    jittered = (copies + _BOX_JITTER_STD * sizes * torch.randn_like(copies)).clamp(min=0)
    candidates = torch.cat([targets.negative_boxes, targets.boxes, jittered, proposals], 1)
    # Shuffle, with the negative boxes first so that they are sampled before other background.
    sort_keys = torch.rand_like(candidates[..., 0])
    sort_keys[:, : targets.negative_boxes.shape[1]] -= 1
    candidates = candidates.take_along_dim(sort_keys.argsort(1)[..., None], 1)

    iou, object_indices, _, reviewed = targets.match_boxes(candidates)
    is_present = has_min_size(candidates, _MIN_ROI_SIZE)
    is_matched = iou >= _POSITIVE_ROI_IOU
    object_counts = (targets.class_ids > 0).sum(1, keepdim=True)
    roi_counts = (_ROIS_PER_OBJECT * object_counts).clamp(_MIN_ROIS_PER_CROP, _MAX_ROIS_PER_CROP)
    is_positive = is_present & is_matched
    is_positive &= is_positive.cumsum(1) <= roi_counts // 2
    is_negative = is_present & ~is_matched & reviewed.any(2)
    is_negative &= is_negative.cumsum(1) <= roi_counts - is_positive.sum(1, keepdim=True)

    selected = (is_positive | is_negative).nonzero(as_tuple=True)
    crop_indices = selected[0]
    boxes = candidates[selected]
    is_object = is_positive[selected]
    matched_objects = crop_indices, object_indices[selected]
    return SampledRois(
        boxes=boxes,
        crop_indices=crop_indices,
        class_ids=targets.class_ids[matched_objects] * is_object,
        target_boxes=torch.where(is_object[:, None], targets.boxes[matched_objects], boxes),
        reviewed=reviewed[selected],
    )


def compute_head_loss(
    network: FasterRCNN, features: Tensor, rois: SampledRois, review_group_ids: Tensor
) -> Tensor:
    """Return the classification and regression loss of the box head, averaged over `rois`.

    The softmax of a background RoI excludes the classes for which its area was not reviewed.

    Args:
        network: The detector.
        features: The box head's output [n, width] for `rois`.
        rois: The sampled RoIs.
        review_group_ids: The review group of each class, [classes].
    """
    is_object = rois.class_ids > 0
    is_supervised = rois.reviewed[:, review_group_ids] | is_object[:, None]
    is_supervised = functional.pad(is_supervised, (1, 0), value=True)  # The background class.
    logits = network.classifier(features).masked_fill(~is_supervised, -math.inf)
    class_loss = functional.cross_entropy(logits, rois.class_ids, reduction="sum")
    target_offsets = encode_boxes(rois.boxes, rois.target_boxes, PROPOSAL_BOX_WEIGHTS)
    predicted_offsets = network.predict_box_offsets(features, rois.class_ids)
    box_losses = _compute_smooth_l1(predicted_offsets, target_offsets) * is_object[:, None]
    return (class_loss + box_losses.sum() / 2) / max(1, len(features))


def _compute_smooth_l1(predicted: Tensor, target: Tensor) -> Tensor:
    return functional.smooth_l1_loss(predicted, target, reduction="none", beta=_SMOOTH_L1_BETA)
