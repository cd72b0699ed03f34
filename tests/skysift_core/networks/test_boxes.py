import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import MultiScaleRoIAlign, nms

from skysift_core.networks.boxes import (
    PROPOSAL_BOX_WEIGHTS,
    compute_cluster_nms_mask,
    compute_nms_mask,
    decode_boxes,
    encode_boxes,
    roi_align,
)
from skysift_core.networks.rpn import RpnOutput, generate_proposals


@given(st.integers(0, 10**6), st.sampled_from([1, 2]))
def test_roi_align_matches_torchvision(seed, sample_count):
    generator = torch.Generator().manual_seed(seed)
    pyramid = [
        torch.randn(2, 3, 512 // stride, 640 // stride, generator=generator)
        for stride in (4, 8, 16, 32)
    ]
    corners = torch.rand(30, 2, generator=generator) * torch.tensor([640, 512])
    corners[0] = torch.tensor([639.5, 511.5])
    sizes = 700 ** torch.rand(30, 2, generator=generator) - 0.9
    boxes = torch.cat([corners, (corners + sizes).minimum(torch.tensor([640, 512]))], 1)
    image_indices = (torch.arange(30) >= seed % 30).long()
    expected = MultiScaleRoIAlign(list("0123"), 7, sample_count)(
        dict(zip("0123", pyramid, strict=True)),
        [boxes[image_indices == index] for index in (0, 1)],
        [(512, 640)] * 2,
    )
    actual = roi_align(pyramid, 4, boxes, image_indices, sample_count).permute(0, 3, 1, 2)
    assert torch.allclose(actual, expected, atol=2e-4)


def test_decode_boxes_inverts_encode_boxes():
    references = torch.tensor([[10.0, 20, 50, 40], [0, 0, 9, 30]])
    boxes = torch.tensor([[12.0, 18, 30, 70], [5, 1, 40, 20]])
    offsets = encode_boxes(references, boxes, PROPOSAL_BOX_WEIGHTS)
    assert torch.allclose(
        decode_boxes(references, offsets, PROPOSAL_BOX_WEIGHTS, (100, 100)), boxes, atol=1e-4
    )


@pytest.mark.parametrize("compute_mask", [compute_nms_mask, compute_cluster_nms_mask])
@pytest.mark.parametrize("count", [0, 1, 1500])
def test_nms_matches_torchvision(compute_mask, count):
    torch.manual_seed(count)
    corners = torch.rand(2, count, 2) * 100
    boxes = torch.cat([corners, corners + 1 + torch.rand(2, count, 2) * 30], 2).round()
    # A chain in which the suppression of each box depends on that of the previous box.
    boxes[0, :50] = torch.tensor([0, 200, 10, 210]) + torch.arange(50)[:count, None] * torch.tensor(
        [2, 0] * 2
    )
    valid = torch.rand(2, count) < 0.9
    for actual, image_boxes, image_valid in zip(
        compute_mask(boxes, valid, 0.5), boxes, valid, strict=True
    ):
        rows = image_valid.nonzero()[:, 0]
        assert torch.equal(actual.nonzero()[:, 0], rows[nms(image_boxes[rows], -rows.float(), 0.5)])


def test_tied_proposals_are_independent_of_other_tiles():
    anchors = torch.tensor([0.0, 0, 4, 4]) + 5 * torch.arange(500)[:, None]
    logits = torch.tensor([[-3.0], [3.0]]).repeat(1, 500)
    proposals = []
    for tile_count in (1, 2):
        rpn_output = RpnOutput(anchors, logits[:tile_count], torch.zeros(tile_count, 500, 4), [500])
        boxes, mask = generate_proposals(rpn_output, (3000, 3000), 400, 400, 0.5)
        proposals.append(boxes[0][mask[0]])
    assert torch.equal(*proposals) and len(proposals[0]) == 16 and mask[1].sum() == 400
