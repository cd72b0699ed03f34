"""Resolves the options of a request to the model, the strategy and the unit that it uses."""

import math
from dataclasses import dataclass, field

from selection_service.pool.tile_pool import TilePool
from selection_service.scoring.inference_client import InferenceClient
from selection_service.scoring.model_metadata import ModelMetadata
from selection_service.strategies.region.acquisition import RegionGrowthConfig
from selection_service.strategies.registry import (
    AUTO,
    STRATEGY_REGISTRY,
    DetectionStrategy,
    Strategy,
    TileStrategy,
    format_strategy_names,
    list_supported_strategies,
    resolve_strategy,
    validate_request,
)
from skysift_core.enums import BudgetUnit, Task
from skysift_core.errors import (
    FailedPreconditionError,
    IncompatibleModelError,
    InvalidOptionError,
    MissingModelOutputError,
    NotFoundError,
    NoTrainedModelError,
    UnavailableError,
    require_range,
)
from skysift_core.models.manifest import (
    ENCODER_MODEL_NAME,
    get_sole_model_name,
    parse_model_reference,
)
from skysift_core.models.tensor_contract import TensorName, get_missing_capability

MIN_CANDIDATES_PER_PICK = 20


@dataclass(frozen=True)
class SelectionOptions:
    """The validated arguments of a selection. The ledger stores them by field name."""

    budget: int
    strategy: str = AUTO
    model: str = ""
    """NAME or NAME:VERSION. If it is empty, the planner determines the model."""
    seed: int = 0
    preselect: float = 0.05
    """The fraction of the free tiles that pre-selection keeps."""
    unit: str = ""
    """A `BudgetUnit`. If it is empty, the unit is objects with a detector, and otherwise tiles."""
    beta: float = RegionGrowthConfig.beta
    gamma: float = RegionGrowthConfig.gamma
    aoi: list[list[str]] = field(default_factory=list)
    """The serialized shapes of the area of interest, as `resolve_aoi` takes them."""

    def __post_init__(self) -> None:
        validate_request(self.budget, self.strategy, self.seed, STRATEGY_REGISTRY.values())
        require_range("preselect", self.preselect, 0, 1)
        RegionGrowthConfig(self.beta, self.gamma)
        if self.model:
            parse_model_reference(self.model)
        if self.unit:
            self._validate_unit()

    def compute_preselection_size(self, free_count: int, picked_count: int = 0) -> int:
        """Return how many of `free_count` tiles pre-selection keeps. It can exceed `free_count`.

        The `picked_count` tiles that the same model version picked earlier count towards the
        `preselect` fraction, so that its next selection needs no new scores.
        """
        size = math.ceil(self.preselect * (free_count + picked_count)) - picked_count
        return max(size, MIN_CANDIDATES_PER_PICK * self.budget)

    def _validate_unit(self) -> None:
        if self.unit not in BudgetUnit:
            raise InvalidOptionError(f"`unit` is {self.unit[:40]!r}; use {' or '.join(BudgetUnit)}")
        strategy = STRATEGY_REGISTRY.get(self.strategy)
        # If a strategy excludes detectors, `build_plan` reports the model as the cause instead.
        if strategy and Task.DETECT in strategy.tasks and self.unit not in strategy.units:
            raise InvalidOptionError(
                f"{strategy.name} counts its budget in {' or '.join(strategy.units)}, "
                f"not in {self.unit}; omit `unit`"
            )


@dataclass
class Plan:
    """The model, the strategy and the budget unit of a selection, with notes for the user."""

    model: ModelMetadata | None
    """None if tiles are sampled uniformly from the whole pool."""
    strategy: Strategy
    unit: BudgetUnit = BudgetUnit.TILES
    notes: list[str] = field(default_factory=list)


def build_plan(options: SelectionOptions, pool: TilePool, inference: InferenceClient) -> Plan:
    """Resolve `options` against the models that `inference` serves.

    Raises:
        NoTrainedModelError: The strategy or the unit needs a trained model, and none is served.
        IncompatibleModelError: The model does not match the imagery, the strategy or the unit.
        MissingModelOutputError: The model lacks an output that the strategy needs.
    """
    strategy = STRATEGY_REGISTRY.get(options.strategy)  # None for AUTO.
    if options.model:
        model = inference.get_model(options.model)
    elif strategy and _can_run_without_model(strategy, options, len(pool.free_tiles)):
        if options.unit == BudgetUnit.TILES:
            return Plan(None, strategy)
        # The model only determines the default unit, which is objects if it is a detector.
        try:
            served_models = inference.list_served_models()
        except (UnavailableError, FailedPreconditionError) as error:
            note = f"the budget is in {BudgetUnit.TILES}, because {error}"
            return Plan(None, strategy, notes=[note])
        if not any(model.is_detector for model in served_models):
            return Plan(None, strategy)
        model = _get_default_model(options, served_models, inference)
    else:
        model = _get_default_model(options, inference.list_served_models(), inference)

    if model.name != ENCODER_MODEL_NAME:
        model.require_compatible(pool.settings)
    if model.is_detector:
        return _build_detector_plan(options, model)
    return _build_tile_plan(options, model)


def _can_run_without_model(strategy: Strategy, options: SelectionOptions, free_count: int) -> bool:
    if not strategy.is_model_optional or options.unit == BudgetUnit.OBJECTS:
        return False
    # A tile strategy runs after pre-selection, which needs a model unless it keeps every tile.
    return (
        isinstance(strategy, DetectionStrategy)
        or options.compute_preselection_size(free_count) >= free_count
    )


def _get_default_model(
    options: SelectionOptions, served_models: list[ModelMetadata], inference: InferenceClient
) -> ModelMetadata:
    """Return the only suitable one of `served_models`, or the encoder if there are none."""
    strategy = STRATEGY_REGISTRY.get(options.strategy)
    if isinstance(strategy, DetectionStrategy) or options.unit == BudgetUnit.OBJECTS:
        served_models = [model for model in served_models if model.is_detector] or served_models
    names = [model.name for model in served_models]
    name = get_sole_model_name(names) if names else ENCODER_MODEL_NAME
    try:
        return inference.get_model(name)
    except NotFoundError:
        raise NoTrainedModelError("the inference server lists no model; set `model`") from None


def _build_tile_plan(options: SelectionOptions, model: ModelMetadata) -> Plan:
    """Plan for a segmentation model or the pretrained encoder."""
    outputs = model.available_outputs
    is_encoder = model.name == ENCODER_MODEL_NAME
    strategy = resolve_strategy(options.strategy, outputs, BudgetUnit.TILES)
    supported = list_supported_strategies(outputs)

    needs_detector = Task.SEGMENT not in strategy.tasks and not strategy.is_model_optional
    if needs_detector or options.unit == BudgetUnit.OBJECTS:
        subject = strategy.name if needs_detector else "a budget in objects"
        remedy = f"train or import one, or pick tiles by {AUTO}, {format_strategy_names(supported)}"
        if is_encoder:
            raise NoTrainedModelError(f"{subject} needs a detector, and none is served; {remedy}")
        raise IncompatibleModelError(
            f"{subject} needs a detector, and {model} is not one; {remedy}"
        )
    # Pre-selection needs a trained model, so with the encoder the whole pool is sampled.
    if isinstance(strategy, DetectionStrategy) or (
        is_encoder and strategy.is_model_optional and options.strategy != AUTO
    ):
        return Plan(None, strategy)

    notes = []
    if is_encoder:
        notes.append("no trained model is served, so embeddings come from the pretrained encoder")
        if strategy not in supported and TensorName.EMBEDDING in strategy.required_outputs:
            fallback = resolve_strategy(AUTO, outputs, BudgetUnit.TILES)
            notes.append(f"{strategy.name} needs a trained model, so {fallback.name} was used")
            strategy = fallback
    _require_outputs(strategy, model, supported)
    return Plan(model, strategy, BudgetUnit.TILES, notes)


def _build_detector_plan(options: SelectionOptions, model: ModelMetadata) -> Plan:
    unit = BudgetUnit(options.unit or BudgetUnit.OBJECTS)
    strategy = resolve_strategy(options.strategy, model.available_outputs, unit)
    strategy = _substitute_for_detector(strategy)
    if Task.DETECT not in strategy.tasks:
        raise IncompatibleModelError(
            f"{strategy.name} needs a segmentation model, and {model} is a detector; "
            f"train a segmentation model, or use {AUTO}"
        )
    if unit not in strategy.units:
        unit = BudgetUnit.TILES
    if strategy.is_model_optional and unit == BudgetUnit.TILES:
        return Plan(None, strategy)
    alternatives = [
        alternative
        for alternative in list_supported_strategies(model.available_outputs)
        if Task.DETECT in alternative.tasks and _substitute_for_detector(alternative) is alternative
    ]
    _require_outputs(strategy, model, alternatives)
    return Plan(model, strategy, unit)


def _substitute_for_detector(strategy: Strategy) -> Strategy:
    if isinstance(strategy, TileStrategy) and strategy.detector_substitute:
        return strategy.detector_substitute
    return strategy


def _require_outputs(
    strategy: Strategy, model: ModelMetadata, alternatives: list[Strategy]
) -> None:
    for output in strategy.required_outputs:
        if output in model.available_outputs:
            continue
        capability = get_missing_capability(model.manifest, output) if model.manifest else None
        need = f"{strategy.name} needs a trained model with {capability or f'the output {output}'}"
        remedy = f"train one, or use {format_strategy_names(alternatives)}"
        if model.name == ENCODER_MODEL_NAME:
            raise NoTrainedModelError(f"{need}, and none is served; {remedy}")
        raise MissingModelOutputError(f"{need}, which {model} lacks; {remedy}")
