"""Strategies that pick whole tiles: those of Imbert et al., and `unstable-objects`.

Each function takes a `budget` of at most `candidates.count`. Kernels are imported on use, because
numba and scipy take longer to load than most calls take to run.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from skysift_core.models.tensor_contract import TensorName

_RANDOM_REASON = "random sample"


@dataclass
class Candidates:
    """The items that a tile strategy selects from, one row for each."""

    count: int
    seed: int = 0
    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    """The values [count, width] of each of the strategy's `required_outputs`."""
    covered_embeddings: np.ndarray | None = None
    """The embeddings [m, width] of labelled and pending items, if there are any."""
    scene_indices: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    """The index [count] of each candidate's scene. Empty if the candidates are not pool tiles."""

    @property
    def embeddings(self) -> np.ndarray:
        """The EMBEDDING output [count, width]."""
        return self.outputs[TensorName.EMBEDDING]

    @property
    def uncertainties(self) -> np.ndarray:
        """The UNCERTAINTY output [count]."""
        return self.outputs[TensorName.UNCERTAINTY][:, 0]


@dataclass
class SelectionResult:
    """The selected candidate rows in pick order, each with a score and a reason for users."""

    rows: np.ndarray
    scores: np.ndarray
    reasons: list[str]
    notes: list[str] = field(default_factory=list)

    def __iter__(self) -> Iterator[tuple[int, float, str]]:
        return zip(self.rows.tolist(), self.scores.tolist(), self.reasons, strict=True)


def select_random(candidates: Candidates, budget: int) -> SelectionResult:
    """Select a uniform sample without replacement."""
    rows = np.random.default_rng(candidates.seed).choice(candidates.count, budget, replace=False)
    return SelectionResult(rows, np.zeros(budget), [_RANDOM_REASON] * budget)


def select_most_uncertain(
    candidates: Candidates, budget: int, excluded_rows: np.ndarray | None = None
) -> SelectionResult:
    """Select the candidates with the highest uncertainty, other than `excluded_rows`."""
    rows = _sort_descending(candidates.uncertainties, candidates.seed)
    if excluded_rows is not None:
        rows = rows[~np.isin(rows, excluded_rows)]
    rows = rows[:budget]
    return SelectionResult(rows, candidates.uncertainties[rows], ["high uncertainty"] * budget)


def select_unstable_objects(candidates: Candidates, budget: int) -> SelectionResult:
    """Select by instability divided by its rank within the scene, to spread picks over scenes."""
    instabilities = candidates.outputs[TensorName.INSTABILITY][:, 0]
    order = _sort_descending(instabilities, candidates.seed)
    scene_order = np.argsort(candidates.scene_indices[order], stable=True)
    sorted_scenes = candidates.scene_indices[order[scene_order]]
    scene_starts = np.searchsorted(sorted_scenes, sorted_scenes)
    ranks = np.empty(len(order), int)
    ranks[scene_order] = 1 + np.arange(len(order)) - scene_starts
    scores = instabilities[order] / ranks
    selected = np.argsort(-scores, stable=True)[:budget]
    reasons = [
        f"rank {rank} in its scene by object instability" if score else _RANDOM_REASON
        for rank, score in zip(ranks[selected], scores[selected], strict=True)
    ]
    return SelectionResult(order[selected], scores[selected], reasons)


def select_k_center(candidates: Candidates, budget: int) -> SelectionResult:
    """Greedily select the candidate that is farthest from all covered and selected embeddings."""
    from selection_service.kernels.k_center import compute_greedy_cover

    rows, distances = compute_greedy_cover(
        candidates.embeddings, budget, candidates.covered_embeddings
    )
    return SelectionResult(rows, distances, ["farthest from labelled and picked tiles"] * budget)


def select_robust_k_center(candidates: Candidates, budget: int) -> SelectionResult:
    """Select the core-set of Sener and Savarese, which may leave outliers uncovered."""
    from selection_service.kernels.robust_k_center import solve_robust_k_center

    cover = solve_robust_k_center(candidates.embeddings, budget, candidates.covered_embeddings)
    note = (
        f"core-set method: {cover.method}; radius {cover.radius:.4g}, "
        f"greedy radius {cover.greedy_radius:.4g}"
    )
    return SelectionResult(cover.rows, cover.distances, ["core-set centre"] * budget, [note])


def select_hybrid_naive(candidates: Candidates, budget: int) -> SelectionResult:
    """Select half the budget by robust k-center, and the rest by uncertainty."""
    diverse = select_robust_k_center(candidates, (budget + 1) // 2)
    uncertain = select_most_uncertain(candidates, budget // 2, excluded_rows=diverse.rows)
    return SelectionResult(
        np.concatenate([diverse.rows, uncertain.rows]),
        np.concatenate([diverse.scores, uncertain.scores]),
        diverse.reasons + uncertain.reasons,
        diverse.notes,
    )


def select_hybrid_cluster(candidates: Candidates, budget: int) -> SelectionResult:
    """Select the most uncertain candidate in each of `budget` Ward clusters."""
    from selection_service.kernels.ward import ward_clusters

    order = _sort_descending(candidates.uncertainties, candidates.seed)
    cluster_ids = ward_clusters(candidates.embeddings, budget)
    _, first_indices = np.unique(cluster_ids[order], return_index=True)
    rows = order[np.sort(first_indices)]
    cluster_sizes = np.bincount(cluster_ids)[cluster_ids[rows]]
    reasons = [f"highest uncertainty in a cluster of {size}" for size in cluster_sizes]
    return SelectionResult(rows, candidates.uncertainties[rows], reasons)


def _sort_descending(scores: np.ndarray, seed: int) -> np.ndarray:
    """Return the indices that sort `scores` in descending order, with ties broken by `seed`."""
    permutation = np.random.default_rng(seed).permutation(len(scores))
    return permutation[np.argsort(-scores[permutation], stable=True)]
