"""The help sections that explain the selection strategies."""

from selection_service.strategies.registry import (
    ACQUISITION_DESCRIPTIONS,
    AUTO,
    LEVEL_DESCRIPTIONS,
    STRATEGY_REGISTRY,
    TileStrategy,
)
from skysift_core.enums import Task


def _describe_strategy(strategy: TileStrategy) -> str:
    if strategy.tasks == set(Task):
        return strategy.description
    return f"{strategy.description} Only for the task {' or '.join(sorted(strategy.tasks))}."


STRATEGY_HELP_SECTIONS = {
    "Strategies": {
        AUTO: "Uses the best strategy that the model and the budget unit support.",
        **{
            name: _describe_strategy(strategy)
            for name, strategy in STRATEGY_REGISTRY.items()
            if isinstance(strategy, TileStrategy)
        },
        "LEVEL-ACQUISITION": "Picks by a detector's detections. Combine a level and an "
        "acquisition function from below, as in real-entropy.",
    },
    "Levels": LEVEL_DESCRIPTIONS,
    "Acquisition functions": ACQUISITION_DESCRIPTIONS,
}
