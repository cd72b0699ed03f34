"""Acquisition functions, which map detection rows [n] to non-negative scores [n]."""

from collections.abc import Iterable
from dataclasses import dataclass
from pkgutil import resolve_name

import numpy as np

from selection_service.strategies.region.class_rank import ClassRankIndex, DetectionScorer
from selection_service.strategies.registry import AcquisitionFunction
from skysift_core.errors import require_range
from skysift_core.models.tensor_contract import TensorName


@dataclass(frozen=True)
class RegionGrowthConfig:
    """The parameters with which ReAL grows a region around a query detection."""

    beta: float = 3.0
    """Scales the area around the query that is searched for neighbours."""
    gamma: float = 0.5
    """A neighbour is accepted if its mean cosine similarity to the region's members is lower."""

    def __post_init__(self) -> None:
        require_range("beta", self.beta, 0, 20)
        require_range("gamma", self.gamma, -1, 1)


def score_zero(rows: np.ndarray) -> np.ndarray:
    """Return 0 for each detection, for strategies that order their queries at random."""
    return np.zeros(len(rows))


def score_entropy(rows: np.ndarray) -> np.ndarray:
    """Return the entropy of each detection's class probabilities."""
    return rows["entropy"]


def score_disagreement(rows: np.ndarray) -> np.ndarray:
    """Return each detection's disagreement between dropout passes."""
    return rows["disagreement"]


def score_dmal(rows: np.ndarray) -> np.ndarray:
    """Return entropy times the predicted probability that the detection is from unlabelled data."""
    return np.asarray(rows["entropy"] * (1 - rows["labeledness"]))


def score_confident_entropy(rows: np.ndarray) -> np.ndarray:
    """Return entropy times the detection's confidence score."""
    return np.asarray(rows["entropy"] * rows["score"])


def build_detection_scorer(
    acquisition: AcquisitionFunction, pool_chunks: Iterable[np.ndarray]
) -> DetectionScorer:
    """Return the function that computes float64 scores by `acquisition`.

    `pool_chunks` yields the rows of all detections. It is consumed only for class balancing.
    """
    score_detections: DetectionScorer = resolve_name(acquisition.implementation)
    if acquisition.is_class_balanced:
        return ClassRankIndex(score_detections, pool_chunks).divide_by_class_rank
    return lambda rows: score_detections(rows).astype(float)


def add_derived_outputs(outputs: Iterable[str]) -> set[str]:
    """Return the names of a detector's `outputs`, and of those that can be derived from them."""
    names = set(outputs)
    if TensorName.CLASS_PROBABILITIES in names:
        names |= {TensorName.ENTROPY, TensorName.CLASSES}
    return names
