"""The registry of selection strategies, which the planner, the CLI help and the tests all read.

To add a tile strategy, write its function and add an entry to `_TILE_STRATEGIES`. To add an
acquisition function, write it and add an entry to `_ACQUISITION_FUNCTIONS`; it is then available
at every level.

The CLI imports this module to print its help, so it must not import numpy. Entries therefore give
their implementations as "module:function" paths, and model outputs as `TensorName` values.
"""

from collections.abc import Collection, Set
from dataclasses import dataclass
from enum import StrEnum
from itertools import product

from skysift_core.enums import BudgetUnit, Task
from skysift_core.errors import UnknownStrategyError, require_range
from skysift_core.limits import MAX_BUDGET, MAX_SEED

AUTO = "auto"
"""The name that requests the supported strategy with the highest `auto_priority`."""


class Level(StrEnum):
    """The kind of query that a detection strategy picks (Laielli et al.)."""

    IMAGE = "image"
    OBJECT = "object"
    REAL = "real"
    LEAN = "lean"

    @property
    def picks_regions(self) -> bool:
        """Whether a query is a region around a detection and its neighbours."""
        return self in (Level.REAL, Level.LEAN)


@dataclass(frozen=True, kw_only=True)
class AcquisitionFunction:
    """A score of how informative a single detection would be to label."""

    name: str
    description: str
    implementation: str
    """The path of a function from detection rows [n] to non-negative scores [n]."""
    required_outputs: tuple[str, ...] = ()
    is_class_balanced: bool = False
    """Whether each score is divided by its rank among the pool's detections of the same class."""


@dataclass(frozen=True, kw_only=True)
class _BaseStrategy:
    name: str
    description: str
    """One sentence for users."""
    tasks: frozenset[Task] = frozenset(Task)
    """The tasks of the models that it works with."""
    units: frozenset[BudgetUnit] = frozenset(BudgetUnit)
    """The units that its budget can have. A budget in objects always needs a detector."""
    required_outputs: tuple[str, ...] = ()
    auto_priority: int = 0
    """`auto` takes the supported strategy with the highest priority, and never one with 0."""
    is_model_optional: bool = False
    """Whether it samples tiles uniformly, which needs no model if the budget is in tiles."""


@dataclass(frozen=True, kw_only=True)
class DetectionStrategy(_BaseStrategy):
    """A strategy that picks tiles, boxes or regions by the scores of single detections."""

    level: Level
    acquisition: AcquisitionFunction

    @property
    def is_random(self) -> bool:
        """Whether it orders its queries at random."""
        return self.acquisition == _RANDOM_ACQUISITION

    @property
    def tile_strategy(self) -> TileStrategy:
        """The strategy that ranks whole tiles, with mean detection scores as uncertainties."""
        return RANDOM if self.is_random else MC_DROPOUT


@dataclass(frozen=True, kw_only=True)
class TileStrategy(_BaseStrategy):
    """A strategy that picks whole tiles by their embeddings and scores."""

    implementation: str
    """The path of a function `(candidates: Candidates, budget: int) -> SelectionResult`."""
    uses_covered_embeddings: bool = False
    """Whether it needs the embeddings of the labelled and pending tiles."""
    is_nested: bool = False
    """Whether its picks for a budget are a prefix of its picks for any larger budget."""
    detector_substitute: DetectionStrategy | None = None
    """The strategy that runs instead when the model is a detector."""


type Strategy = TileStrategy | DetectionStrategy

LEVEL_DESCRIPTIONS: dict[str, str] = {
    Level.IMAGE: "Picks whole tiles by the mean score of their detections.",
    Level.OBJECT: "Picks single boxes by their score.",
    Level.REAL: "Picks regions around a detection and its dissimilar neighbours (ReAL).",
    Level.LEAN: "Picks the same regions as real, ranked by score per predicted object.",
}

_RANDOM_ACQUISITION = AcquisitionFunction(
    name="random",
    description="Orders the candidates at random.",
    implementation="selection_service.strategies.region.acquisition:score_zero",
)
_ACQUISITION_FUNCTIONS = (
    _RANDOM_ACQUISITION,
    AcquisitionFunction(
        name="entropy",
        description="Scores a detection by the entropy of its class probabilities.",
        implementation="selection_service.strategies.region.acquisition:score_entropy",
        required_outputs=("ENTROPY",),
    ),
    AcquisitionFunction(
        name="mc-dropout",
        description="Scores a detection by the disagreement between dropout passes.",
        implementation="selection_service.strategies.region.acquisition:score_disagreement",
        required_outputs=("DISAGREEMENT",),
    ),
    AcquisitionFunction(
        name="dmal",
        description="Scores a detection by entropy, weighted by its novelty against labelled data.",
        implementation="selection_service.strategies.region.acquisition:score_dmal",
        required_outputs=("ENTROPY", "LABELEDNESS"),
    ),
    AcquisitionFunction(
        name="balanced",
        description="Scores a detection by entropy times confidence, balanced across classes.",
        implementation="selection_service.strategies.region.acquisition:score_confident_entropy",
        required_outputs=("ENTROPY", "CLASSES"),
        is_class_balanced=True,
    ),
)
ACQUISITION_DESCRIPTIONS: dict[str, str] = {
    acquisition.name: acquisition.description for acquisition in _ACQUISITION_FUNCTIONS
}

# Boxes and regions outrank every tile strategy, but support only a budget in objects.
_DETECTION_PRIORITIES = {
    (Level.LEAN, "balanced"): 170,
    (Level.REAL, "entropy"): 160,
    (Level.OBJECT, "entropy"): 150,
    (Level.REAL, "mc-dropout"): 140,
    (Level.OBJECT, "mc-dropout"): 130,
    (Level.REAL, "random"): 120,
    (Level.OBJECT, "random"): 110,
    (Level.IMAGE, "entropy"): 30,
}


def _build_detection_strategy(level: Level, acquisition: AcquisitionFunction) -> DetectionStrategy:
    region_outputs = ("FEATURES",) if level.picks_regions else ()
    level_clause = LEVEL_DESCRIPTIONS[level].removesuffix(".")
    return DetectionStrategy(
        name=f"{level}-{acquisition.name}",
        description=f"{level_clause}; {acquisition.description.lower()}",
        tasks=frozenset({Task.DETECT}),
        units=frozenset(BudgetUnit if level == Level.IMAGE else {BudgetUnit.OBJECTS}),
        required_outputs=("BOXES", *acquisition.required_outputs, *region_outputs),
        auto_priority=_DETECTION_PRIORITIES.get((level, acquisition.name), 0),
        is_model_optional=level == Level.IMAGE and acquisition == _RANDOM_ACQUISITION,
        level=level,
        acquisition=acquisition,
    )


_DETECTION_STRATEGIES = {
    (level, acquisition.name): _build_detection_strategy(level, acquisition)
    for level, acquisition in product(Level, _ACQUISITION_FUNCTIONS)
}
IMAGE_RANDOM = _DETECTION_STRATEGIES[Level.IMAGE, "random"]
IMAGE_ENTROPY = _DETECTION_STRATEGIES[Level.IMAGE, "entropy"]
IMAGE_MC_DROPOUT = _DETECTION_STRATEGIES[Level.IMAGE, "mc-dropout"]

RANDOM = TileStrategy(
    name="random",
    description="Picks a uniform sample of the tiles that pre-selection keeps.",
    implementation="selection_service.strategies.tile:select_random",
    auto_priority=10,
    is_model_optional=True,
    is_nested=True,
)
MC_DROPOUT = TileStrategy(
    name="mc-dropout",
    description="Picks the tiles whose predictions vary most between dropout passes.",
    implementation="selection_service.strategies.tile:select_most_uncertain",
    required_outputs=("UNCERTAINTY",),
    auto_priority=20,
    is_nested=True,
    detector_substitute=IMAGE_MC_DROPOUT,
)
K_CENTER = TileStrategy(
    name="k-center",
    description="Picks the tiles whose embeddings are farthest from labelled and picked tiles.",
    implementation="selection_service.strategies.tile:select_k_center",
    required_outputs=("EMBEDDING",),
    auto_priority=40,
    uses_covered_embeddings=True,
    is_nested=True,
)
_TILE_STRATEGIES = (
    RANDOM,
    MC_DROPOUT,
    K_CENTER,
    TileStrategy(
        name="robust-k-center",
        description="Picks a core-set with a smaller radius than k-center by ignoring outliers.",
        implementation="selection_service.strategies.tile:select_robust_k_center",
        required_outputs=("EMBEDDING",),
        uses_covered_embeddings=True,
    ),
    TileStrategy(
        name="hybrid-naive",
        description="Picks half the budget by robust-k-center, and half by mc-dropout.",
        implementation="selection_service.strategies.tile:select_hybrid_naive",
        required_outputs=("EMBEDDING", "UNCERTAINTY"),
        uses_covered_embeddings=True,
    ),
    TileStrategy(
        name="hybrid-cluster",
        description="Picks the most uncertain tile in each Ward cluster of the embeddings.",
        implementation="selection_service.strategies.tile:select_hybrid_cluster",
        required_outputs=("EMBEDDING", "UNCERTAINTY"),
        auto_priority=50,
    ),
    TileStrategy(
        name="unstable-objects",
        description="Picks the tiles whose predicted objects change most with the threshold.",
        implementation="selection_service.strategies.tile:select_unstable_objects",
        tasks=frozenset({Task.SEGMENT}),
        units=frozenset({BudgetUnit.TILES}),
        required_outputs=("INSTABILITY",),
        auto_priority=60,
        is_nested=True,
    ),
)

_STRATEGIES: tuple[Strategy, ...] = (*_TILE_STRATEGIES, *_DETECTION_STRATEGIES.values())
STRATEGY_REGISTRY: dict[str, Strategy] = {strategy.name: strategy for strategy in _STRATEGIES}


def list_supported_strategies(available_outputs: Set[str]) -> list[Strategy]:
    """Return the strategies that need only `available_outputs`, in registry order."""
    return [
        strategy
        for strategy in STRATEGY_REGISTRY.values()
        if available_outputs >= set(strategy.required_outputs)
    ]


def resolve_strategy(name: str, available_outputs: Set[str], unit: BudgetUnit) -> Strategy:
    """Return the strategy called `name`, or for `AUTO` the best for these outputs and `unit`."""
    if name != AUTO:
        return STRATEGY_REGISTRY[name]
    supported = [
        strategy
        for strategy in list_supported_strategies(available_outputs)
        if unit in strategy.units
    ]
    return max(supported, key=lambda strategy: strategy.auto_priority)


def format_strategy_names(strategies: Collection[Strategy]) -> str:
    """Return the names of `strategies` as a comma-separated list, for an error message."""
    return ", ".join(strategy.name for strategy in strategies)


def validate_request(
    budget: int, name: str, seed: int, allowed_strategies: Collection[Strategy]
) -> None:
    """Check the ranges of `budget` and `seed`, and that `name` is `AUTO` or an allowed strategy."""
    require_range("budget", budget, 1, MAX_BUDGET)
    require_range("seed", seed, 0, MAX_SEED)
    if name != AUTO and STRATEGY_REGISTRY.get(name) not in allowed_strategies:
        raise UnknownStrategyError(
            f"`strategy` is {name[:40]!r}; "
            f"use one of {AUTO}, {format_strategy_names(allowed_strategies)}"
        )
