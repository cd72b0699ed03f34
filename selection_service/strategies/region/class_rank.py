"""The rank of a detection's score among the pool's detections of the same class."""

from collections.abc import Callable, Iterable

import numpy as np

from skysift_core.limits import MAX_BUDGET

type DetectionScorer = Callable[[np.ndarray], np.ndarray]
"""A function from detection rows [n] to scores [n]."""


class ClassRankIndex:
    """The `MAX_BUDGET` highest scores of each class, since no budget reaches a lower rank."""

    def __init__(self, scorer: DetectionScorer, pool_chunks: Iterable[np.ndarray]) -> None:
        self._scorer = scorer
        top_scores: dict[int, np.ndarray] = {}
        for chunk in pool_chunks:
            rows = chunk[chunk["is_centred"]]
            scores = scorer(rows)
            for class_id in np.unique(rows["class"]).tolist():
                merged = np.append(top_scores.get(class_id, []), scores[rows["class"] == class_id])
                excess_count = max(0, len(merged) - MAX_BUDGET)
                top_scores[class_id] = np.partition(merged, excess_count)[excess_count:]
        self._top_scores = {class_id: np.sort(scores) for class_id, scores in top_scores.items()}

    def divide_by_class_rank(self, rows: np.ndarray) -> np.ndarray:
        """Return each detection's score divided by its 1-based rank in its class."""
        scores = self._scorer(rows)
        ranks = np.ones(len(rows))
        for class_id in np.unique(rows["class"]).tolist():
            top_scores = self._top_scores.get(class_id, np.empty(0))
            class_mask = rows["class"] == class_id
            lower_counts = np.searchsorted(top_scores, scores[class_mask], side="right")
            ranks[class_mask] += len(top_scores) - lower_counts
        return np.asarray(scores / ranks)
