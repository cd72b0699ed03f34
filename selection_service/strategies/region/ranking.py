"""The scores and the order of box and region queries (ReAL, equations 5 and 6)."""

import numpy as np

from selection_service.strategies.region.class_rank import DetectionScorer
from selection_service.strategies.region.detections import Detections
from selection_service.strategies.registry import DetectionStrategy, Level

_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_SPLITMIX_MULTIPLIERS = np.array([0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)


def rank_queries(
    detections: Detections,
    strategy: DetectionStrategy,
    scorer: DetectionScorer,
    seed: int,
    image_ids: np.ndarray,
    eligible_mask: np.ndarray | bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the priority and the score of each detection as a query.

    Args:
        detections: The detections of one or more images.
        strategy: A strategy that picks boxes or regions.
        scorer: The result of `build_detection_scorer` for the strategy's acquisition function.
        seed: The seed of a random order.
        image_ids: The id [image_count] of each image, on which a random order also depends.
        eligible_mask: Rows [row_count] that are false are not queries, and add 0 as neighbours.

    Returns:
        The priorities and the scores, both [row_count]. The highest priority is picked first, and
        a row that is not a query has the priority -inf.
    """
    rows = detections.rows
    detection_scores = scorer(rows) * eligible_mask
    priorities = scores = detection_scores
    if strategy.is_random:
        priorities = _hash_to_uniform(
            seed, image_ids[detections.image_indices], rows["output_index"]
        )
    elif strategy.level.picks_regions:
        query_rows, neighbour_rows = detections.link_rows
        dissimilarities = (1 - detections.links["similarity"].astype(float)).clip(min=0)
        gains = detection_scores[neighbour_rows] * dissimilarities
        neighbour_sums = np.bincount(query_rows, weights=gains, minlength=len(rows))
        if strategy.level == Level.LEAN:
            scores = (detection_scores + neighbour_sums) / detections.compute_region_costs()
            priorities = scores
        else:
            scores = detection_scores * neighbour_sums
            # Equation 6 scores an isolated object 0. Those rank last, by their detection score.
            priorities = np.where(scores > 0, scores, -1 / (1 + detection_scores))
    return np.where(rows["is_query"] & eligible_mask, priorities, -np.inf), scores


def _hash_to_uniform(seed: int, image_ids: np.ndarray, output_indices: np.ndarray) -> np.ndarray:
    """Hash each detection to [0, 1] with SplitMix64, independently of the others in its chunk."""
    state = np.zeros(len(output_indices), np.uint64)
    for values in (np.array([seed]), image_ids, output_indices):
        state += values.astype(np.uint64) + _SPLITMIX_INCREMENT
        state = (state ^ (state >> 30)) * _SPLITMIX_MULTIPLIERS[0]
        state = (state ^ (state >> 27)) * _SPLITMIX_MULTIPLIERS[1]
        state ^= state >> 31
    return state / 2.0**64
