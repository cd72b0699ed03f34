"""Selects from embeddings and uncertainties that the client sends, without a workspace."""

import numpy as np

from selection_service.kernels.validation import validate_features
from selection_service.strategies.budget import select_by_count
from selection_service.strategies.registry import (
    TileStrategy,
    format_strategy_names,
    list_supported_strategies,
    resolve_strategy,
    validate_request,
)
from selection_service.strategies.tile import Candidates, SelectionResult
from skysift_core.enums import BudgetUnit
from skysift_core.errors import InvalidTensorError, MalformedRequestError
from skysift_core.models.tensor_contract import TensorName

_ALLOWED_STRATEGIES = list_supported_strategies({TensorName.EMBEDDING, TensorName.UNCERTAINTY})


def select_from_features(
    budget: int,
    strategy_name: str,
    seed: int,
    embeddings: np.ndarray | None,
    uncertainties: np.ndarray | None,
    labelled_embeddings: np.ndarray | None,
) -> tuple[str, SelectionResult]:
    """Select `budget` items, and return the name of the strategy that ran and its result.

    At least one of `embeddings` [n, width] and `uncertainties` [n] is required.
    `labelled_embeddings` [m, width] are those of the items that already have labels.
    """
    validate_request(budget, strategy_name, seed, _ALLOWED_STRATEGIES)
    row_counts: dict[str, int] = {}
    if embeddings is not None:
        row_counts[TensorName.EMBEDDING] = len(embeddings)
    if uncertainties is not None:
        row_counts[TensorName.UNCERTAINTY] = len(uncertainties)
    if not row_counts:
        raise MalformedRequestError(
            "`embeddings` and `uncertainties` are both missing; send at least one"
        )
    if len(set(row_counts.values())) > 1:
        raise InvalidTensorError(
            f"`embeddings` has {row_counts[TensorName.EMBEDDING]} rows and `uncertainties` has "
            f"{row_counts[TensorName.UNCERTAINTY]}; send one row of each for every item"
        )
    strategy = resolve_strategy(strategy_name, row_counts.keys(), BudgetUnit.TILES)
    supported = list_supported_strategies(row_counts.keys())
    if strategy not in supported:
        missing_field = "uncertainties" if uncertainties is None else "embeddings"
        raise MalformedRequestError(
            f"{strategy.name} needs `{missing_field}`; "
            f"send them, or use {format_strategy_names(supported)}"
        )
    assert isinstance(strategy, TileStrategy)

    candidates = Candidates(max(row_counts.values()), seed)
    if embeddings is not None:
        candidates.outputs[TensorName.EMBEDDING] = validate_features(embeddings, "embeddings")
    if uncertainties is not None:
        column = uncertainties[:, None]
        candidates.outputs[TensorName.UNCERTAINTY] = validate_features(column, "uncertainties")
    if labelled_embeddings is not None:
        candidates.covered_embeddings = validate_features(
            labelled_embeddings, "labelled_embeddings"
        )
    result = select_by_count(strategy, candidates, budget)
    if budget > candidates.count:
        result.notes.append(
            f"the budget of {budget} exceeds the {candidates.count} items, so all were picked"
        )
    return strategy.name, result
