"""The statistical comparison of a study's strategies."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from skysift.results import (
    ComparisonResult,
    IntervalResult,
    StudyResult,
    StudyRunResult,
    StudySummaryResult,
)
from skysift.simulation.config import RANDOM_WHOLE_POOL, UNLIMITED

AHEAD = "ahead"
BEHIND = "behind"
NO_DIFFERENCE = "no difference shown"

# In order of preference: the least informed strategy comes first.
_DEFAULT_BASELINES = (
    RANDOM_WHOLE_POOL,
    "image-random",
    "random",
    "object-random",
    "real-random",
    "lean-random",
)
_SIGNIFICANCE_LEVEL = 0.05
_MIN_RECOMMENDED_SEEDS = 3
_MIN_AP50_IMPROVEMENT = 0.02


class Interval(NamedTuple):
    """A mean with its 95% confidence interval. The bounds are None for a single sample."""

    mean: float
    low: float | None
    high: float | None


def compute_interval(samples: np.ndarray) -> Interval:
    """Return the mean of `samples` [seed_count] with its Student's t interval."""
    mean = float(samples.mean())
    if len(samples) < 2:
        return Interval(mean, None, None)
    margin = float(stats.t.isf(_SIGNIFICANCE_LEVEL / 2, len(samples) - 1) * stats.sem(samples))
    return Interval(mean, mean - margin, mean + margin)


def tabulate_runs(runs: Sequence[Mapping[str, Any]], key: str) -> dict[str, np.ndarray]:
    """Return, per strategy, its runs' values for `key` as [seed_count, round_count + 1]."""
    table: defaultdict[str, defaultdict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in sorted(runs, key=lambda run: (run["seed"], run["round"])):
        table[run["strategy"]][run["seed"]].append(run[key])
    return {strategy: np.array(list(rows.values())) for strategy, rows in table.items()}


def compare_strategies(
    runs: Sequence[StudyRunResult], baseline: str | None = None
) -> StudySummaryResult:
    """Compare each strategy with `baseline` at equal cost, paired by seed.

    The default baseline is the least informed random strategy in `runs`, or else the first one.
    """
    ap50 = tabulate_runs(runs, "ap50")
    costs = tabulate_runs(runs, "cost")
    strategies = [name for name in ap50 if name != UNLIMITED]
    if not baseline:
        candidates = (*_DEFAULT_BASELINES, *strategies)
        baseline = next((name for name in candidates if name in strategies), "")
    compared_strategies = [name for name in strategies if name != baseline]
    gains = [
        _compute_paired_gains(costs[name], ap50[name], costs[baseline], ap50[baseline])
        for name in compared_strategies
    ]
    intervals = _compute_simultaneous_intervals(np.array(gains)) if gains else []

    comparisons = []
    for name, gain in zip(compared_strategies, intervals, strict=True):
        baseline_cost = float(costs[baseline][:, -1].mean())
        required_cost = compute_cost_to_reach(
            costs[name].mean(axis=0), ap50[name].mean(axis=0), ap50[baseline][:, -1].mean()
        )
        cost_fraction = required_cost / baseline_cost if required_cost and baseline_cost else None
        comparisons.append(
            ComparisonResult(
                strategy=name,
                gain=IntervalResult(mean=gain.mean, low=gain.low, high=gain.high),
                verdict=_get_verdict(gain),
                share_of_labels=cost_fraction,
            )
        )
    return StudySummaryResult(
        baseline=baseline or None, comparisons=comparisons, notes=_build_power_notes(ap50)
    )


def _compute_paired_gains(
    costs: np.ndarray, ap50: np.ndarray, baseline_costs: np.ndarray, baseline_ap50: np.ndarray
) -> np.ndarray:
    """Return the AP50 gain [seed_count] over the baseline, averaged over the rounds after 0.

    All arguments are [seed_count, round_count + 1]. The last pick of a round can exceed the budget,
    so each round is compared at the lower of the two costs.
    """
    common_costs = np.minimum(costs, baseline_costs)
    gains = _interpolate_ap50(common_costs, costs, ap50) - _interpolate_ap50(
        common_costs, baseline_costs, baseline_ap50
    )
    return np.asarray(gains[:, 1:].mean(axis=1))


def _interpolate_ap50(query_costs: np.ndarray, costs: np.ndarray, ap50: np.ndarray) -> np.ndarray:
    """Evaluate each seed's learning curve at `query_costs`. All are [seed_count, point_count]."""
    interpolated = np.array(list(map(np.interp, query_costs, costs, ap50, strict=True)))
    # Costs repeat once the pool is exhausted, and interpolation would then mix up the rounds.
    return np.where(query_costs == costs, ap50, interpolated)


def _compute_simultaneous_intervals(gains: np.ndarray) -> list[Interval]:
    """Return Bonferroni-corrected intervals for `gains` [strategy_count, seed_count].

    A few seeds estimate one strategy's variance poorly, so the variance is pooled over all
    strategies and the baseline, as in a two-way analysis of variance. A strategy whose sample
    variance exceeds the pooled estimate uses its sample variance.
    """
    strategy_count, seed_count = gains.shape
    if seed_count < 2:
        return [compute_interval(row) for row in gains]
    table = np.vstack([gains, np.zeros(seed_count)])  # The baseline's gain is zero.
    degrees_of_freedom = strategy_count * (seed_count - 1)
    residuals = table - table.mean(axis=0) - table.mean(axis=1, keepdims=True) + table.mean()
    pooled_variance = 2 * (residuals**2).sum() / degrees_of_freedom
    variances = gains.var(axis=1, ddof=1).clip(min=pooled_variance)
    critical_value = stats.t.isf(_SIGNIFICANCE_LEVEL / 2 / strategy_count, degrees_of_freedom)
    margins = critical_value * np.sqrt(variances / seed_count)
    return [
        Interval(mean, mean - margin, mean + margin)
        for mean, margin in zip(gains.mean(axis=1).tolist(), margins.tolist(), strict=True)
    ]


def _get_verdict(gain: Interval) -> str:
    if gain.low is not None and gain.low > 0:
        return AHEAD
    if gain.high is not None and gain.high < 0:
        return BEHIND
    return NO_DIFFERENCE


def _build_power_notes(ap50: Mapping[str, np.ndarray]) -> list[str]:
    """Return warnings about a study that has too little power to detect a difference."""
    notes = []
    seed_count = len(next(iter(ap50.values())))
    if seed_count < _MIN_RECOMMENDED_SEEDS:
        notes.append(
            f"with fewer than {_MIN_RECOMMENDED_SEEDS} seeds, "
            "only a very large difference is detectable"
        )
    best_improvement = max((table[:, -1] - table[:, 0]).mean() for table in ap50.values())
    if best_improvement < _MIN_AP50_IMPROVEMENT:
        notes.append(
            f"no strategy raised AP50 by {_MIN_AP50_IMPROVEMENT}, so this study cannot distinguish "
            "them; try a weaker start, a larger budget or more steps"
        )
    return notes


def compute_cost_to_reach(costs: np.ndarray, ap50: np.ndarray, target_ap50: float) -> float | None:
    """Return the interpolated cost at which a learning curve first reaches `target_ap50`.

    `costs` and `ap50` are [point_count]. The result is None if the curve stays below the target.
    """
    reached_mask = ap50 >= target_ap50
    if not reached_mask.any():
        return None
    first_index = int(reached_mask.argmax())
    segment = slice(max(0, first_index - 1), first_index + 1)
    return float(np.interp(target_ap50, ap50[segment], costs[segment]))


def format_study_table(study: StudyResult) -> list[list[str]]:
    """Return the results as rows of formatted cells: a header, then one row per strategy."""
    ap50 = tabulate_runs(study["runs"], "ap50")
    costs = tabulate_runs(study["runs"], "cost")
    comparisons = {comparison["strategy"]: comparison for comparison in study["comparisons"]}
    header = [
        "strategy",
        f"{study['unit']} spent",
        "last AP50",
        f"gain over {study['baseline']}",
        "verdict",
        "labels needed",
    ]
    rows = [
        [
            strategy,
            f"{costs[strategy][:, -1].mean():,.0f}",
            f"{ap50[strategy][:, -1].mean():.3f}",
            *_format_comparison(comparisons.get(strategy)),
        ]
        for strategy in ap50
    ]
    return [header, *rows]


def _format_comparison(comparison: ComparisonResult | None) -> tuple[str, str, str]:
    """Return the cells of the columns "gain", "verdict" and "labels needed"."""
    if comparison is None:
        return "", "", ""
    gain = comparison["gain"]
    gain_cell = f"{gain['mean']:+.3f}"
    if gain["low"] is not None:
        gain_cell += f" ({gain['low']:+.3f} to {gain['high']:+.3f})"
    cost_fraction = comparison["share_of_labels"]
    if cost_fraction is not None and comparison["verdict"] == AHEAD:
        return gain_cell, AHEAD, f"{cost_fraction:.0%}"
    return gain_cell, comparison["verdict"], ""
