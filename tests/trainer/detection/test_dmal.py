"""The directions of D-MAL's gradients."""

import copy

import pytest
import torch

from skysift_core.networks.faster_rcnn import compute_entropy
from tests.support import build_random_detector
from trainer.detection.dmal import compute_labeledness_loss, compute_minimax_entropy_loss
from trainer.detection.losses import SampledRois, compute_head_loss

ROI_COUNT = 10


@pytest.fixture
def network():
    network, _ = build_random_detector(layout={"dmal": True})
    return network.double()


def compute_features(network, seed=0):
    pixels = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(seed)).double()
    boxes = torch.tensor([0.0, 0, 20, 30]) + torch.outer(
        torch.arange(ROI_COUNT), torch.tensor([4, 3, 4, 3])
    )
    crop_indices = torch.zeros(ROI_COUNT).long()
    hidden = network.compute_hidden_features(network.compute_pyramid(pixels), boxes, crop_indices)
    return network.head(hidden).double()


def step_submodule(network, compute_loss, submodule_name):
    """Return a copy of `network` after one SGD step that updates only the named submodule."""
    updated = copy.deepcopy(network)
    compute_loss(updated).backward()
    torch.optim.SGD(updated.get_submodule(submodule_name).parameters(), lr=1e-2).step()
    return updated


@pytest.mark.parametrize(
    ("submodule_name", "expect_increase"),
    [("classifier", True), ("head", False), ("fpn", False), ("encoder", False)],
)
def test_only_the_classifier_maximises_unlabelled_entropy(network, submodule_name, expect_increase):
    def compute_loss(network):
        return compute_minimax_entropy_loss(network, compute_features(network))

    def compute_mean_entropy(network):
        probabilities = network.classifier(compute_features(network)).softmax(1)
        return compute_entropy(probabilities).mean().item()

    updated = step_submodule(network, compute_loss, submodule_name)
    change = compute_mean_entropy(updated) - compute_mean_entropy(network)
    assert abs(change) > 1e-5
    assert (change > 0) == expect_increase


@pytest.mark.parametrize("submodule_name", ["classifier", "head", "encoder"])
def test_each_submodule_minimises_labelled_cross_entropy(network, submodule_name):
    boxes = torch.tensor([[0.0, 0, 9, 9]] * ROI_COUNT).double()
    rois = SampledRois(
        boxes=boxes,
        crop_indices=torch.zeros(ROI_COUNT).long(),
        class_ids=torch.ones(ROI_COUNT).long(),
        target_boxes=boxes,
        reviewed=torch.ones(ROI_COUNT, 1).bool(),
    )

    def compute_loss(network):
        review_group_ids = torch.tensor([0, 0])
        return compute_head_loss(network, compute_features(network), rois, review_group_ids) / 100

    def compute_log_likelihood(network):
        return network.classifier(compute_features(network)).log_softmax(1)[:, 1].mean().item()

    updated = step_submodule(network, compute_loss, submodule_name)
    assert compute_log_likelihood(updated) > compute_log_likelihood(network)


def test_labeledness_loss_separates_the_sets_and_trains_only_its_head(network):
    def compute_loss(network):
        labelled, unlabelled = (compute_features(network, seed) for seed in (0, 1))
        return compute_labeledness_loss(network, labelled, unlabelled)

    def compute_margin(network):
        labelled_logits, unlabelled_logits = (
            network.predict_labeledness(compute_features(network, seed)) for seed in (0, 1)
        )
        return (labelled_logits.mean() - unlabelled_logits.mean()).item()

    updated = step_submodule(network, compute_loss, "labeledness")
    assert compute_margin(updated) > compute_margin(network)
    submodules_with_gradients = {
        name.split(".")[0]
        for name, parameter in updated.named_parameters()
        if parameter.grad is not None
    }
    assert submodules_with_gradients == {"labeledness"}


def test_classifier_logits_are_scaled_cosine_similarities(network):
    features = compute_features(network)
    cosines = torch.cosine_similarity(features[:, None], network.classifier.weight, dim=2)
    assert torch.allclose(network.classifier(features), cosines / 0.05)
