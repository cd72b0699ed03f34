"""The two auxiliary losses of D-MAL (Laielli et al.)."""

import torch
from torch import Tensor
from torch.nn import functional

from skysift_core.models.detector_config import MIN_SCORE
from skysift_core.networks.faster_rcnn import FasterRCNN, compute_entropy

# The weight that Saito et al. use for minimax entropy.
_ENTROPY_WEIGHT = 0.1


def compute_minimax_entropy_loss(network: FasterRCNN, unlabelled_features: Tensor) -> Tensor:
    """Return the minimax entropy loss of the RoI features [n, width] of unlabelled tiles.

    Minimising it makes the classifier raise the entropy, and the layers before it lower it.
    """
    # Gradient reversal: the value is unchanged, and the gradient is negated.
    features = 2 * unlabelled_features.detach() - unlabelled_features
    entropies = compute_entropy(network.classifier(features).softmax(1))
    return -_ENTROPY_WEIGHT * entropies.sum() / max(1, len(entropies))


def compute_labeledness_loss(
    network: FasterRCNN, labelled_features: Tensor, unlabelled_features: Tensor
) -> Tensor:
    """Return the balanced logistic loss of labelled objects against unlabelled detections.

    The RoI features [n, width] are detached, so the loss trains only the labeledness head: the
    features must not learn to separate the two sets. The loss is 0 if either set is empty.
    """
    with torch.no_grad():
        scores = network.classifier(unlabelled_features).softmax(1)[:, 1:].amax(1)
    labelled = labelled_features.detach()
    detected = unlabelled_features.detach()[scores > MIN_SCORE]
    if not len(labelled) or not len(detected):
        return labelled.new_zeros(())
    labelled_loss = functional.softplus(-network.predict_labeledness(labelled)).mean()
    unlabelled_loss = functional.softplus(network.predict_labeledness(detected)).mean()
    return (labelled_loss + unlabelled_loss) / 2
