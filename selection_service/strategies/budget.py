"""Runs a tile strategy for a budget in tiles, or for a budget in objects."""

from pkgutil import resolve_name

import numpy as np

from selection_service.strategies.registry import TileStrategy
from selection_service.strategies.tile import Candidates, SelectionResult

_MAX_SIZING_ATTEMPTS = 4


def select_by_count(strategy: TileStrategy, candidates: Candidates, budget: int) -> SelectionResult:
    """Select `budget` candidates, or all of them if there are fewer."""
    select = resolve_name(strategy.implementation)
    result: SelectionResult = select(candidates, min(budget, candidates.count))
    return result


def select_by_cost(
    strategy: TileStrategy, candidates: Candidates, costs: np.ndarray, budget: int
) -> SelectionResult:
    """Select candidates until their `costs` [count], each at least 1, reach `budget`.

    A nested strategy runs once. For any other, the picks depend on their number, so it runs for
    several pick counts, and the smallest count whose cost reaches `budget` is used.
    """
    max_count = min(budget, candidates.count)
    if strategy.is_nested:
        pick_count, max_attempts = max_count, 1
    else:
        pick_count = min(max_count, int(np.ceil(budget / costs.mean())))
        max_attempts = _MAX_SIZING_ATTEMPTS
    results: dict[int, SelectionResult] = {}
    sufficient_counts: list[int] = []
    while pick_count not in results:
        results[pick_count] = select_by_count(strategy, candidates, pick_count)
        total_cost = costs[results[pick_count].rows].sum()
        if total_cost >= budget:
            sufficient_counts.append(pick_count)
        if sufficient_counts and len(results) >= max_attempts:
            break
        pick_count = min(max_count, int(np.ceil(pick_count * budget / total_cost)))
    result = results[min(sufficient_counts, default=max_count)]
    end = int(np.searchsorted(costs[result.rows].cumsum(), budget)) + 1
    return SelectionResult(
        result.rows[:end], result.scores[:end], result.reasons[:end], result.notes
    )
