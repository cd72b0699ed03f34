"""Selects whole tiles: reduces the pool to candidates, scores them, and runs a tile strategy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from selection_service.scoring.scan import COST, ScanContext, Scores
from selection_service.selection.planner import MIN_CANDIDATES_PER_PICK, Plan, SelectionOptions
from selection_service.strategies.budget import select_by_cost, select_by_count
from selection_service.strategies.region.greedy import Query
from selection_service.strategies.registry import TileStrategy
from selection_service.strategies.tile import Candidates
from skysift_core.enums import BudgetUnit, PickKind
from skysift_core.models.manifest import ENCODER_MODEL_NAME
from skysift_core.models.tensor_contract import TensorName

_MIN_ENCODER_SAMPLE_SIZE = 1000

type ScanFunction = Callable[[np.ndarray, Sequence[str], str], Scores]
"""A function from tiles, the names of outputs and the name of a progress stage to their scores."""


@dataclass
class TileSelector:
    """Selects whole tiles for one batch, and collects `notes` for the user."""

    context: ScanContext
    plan: Plan
    options: SelectionOptions
    scan_tiles: ScanFunction
    notes: list[str] = field(default_factory=list)

    def select_tiles(
        self,
        strategy: TileStrategy,
        budget: int,
        *,
        excluded_tiles: Sequence[int] = (),
        requires_detections: bool = False,
    ) -> list[Query]:
        """Select free tiles until their cost reaches `budget`, or none remains.

        Args:
            strategy: The strategy to run.
            budget: The budget, in the unit of the plan.
            excluded_tiles: The tiles that this batch has already picked, in whole or in part.
            requires_detections: Whether to exclude the tiles on which a detector finds nothing.
        """
        is_budget_in_objects = self.plan.unit == BudgetUnit.OBJECTS
        outputs = strategy.required_outputs
        if is_budget_in_objects:
            outputs += (COST,)
        scores = self._score_free_tiles(budget, outputs, excluded_tiles)
        if requires_detections:
            scores = scores.take_rows(~np.isnan(scores.values[TensorName.UNCERTAINTY][:, 0]))
        if not len(scores.tiles):
            return []
        candidates = self._build_candidates(strategy, scores, excluded_tiles)

        # A total of 0 tells a shutdown not to wait for this stage, which cannot be interrupted.
        self.context.progress(f"selecting by {strategy.name}", 0, 0)
        if is_budget_in_objects:
            costs = scores.values[COST][:, 0].astype(int)
            result = select_by_cost(strategy, candidates, costs, budget)
        else:
            costs = np.ones(candidates.count, int)
            result = select_by_count(strategy, candidates, budget)
        self.notes += result.notes
        queries = []
        for row, score, reason in result:
            tile = int(scores.tiles[row])
            _, window = self.context.pool.locate_tile(tile)
            queries.append(Query(tile, PickKind.TILE, window, score, int(costs[row]), reason))
        return queries

    def _build_candidates(
        self, strategy: TileStrategy, scores: Scores, excluded_tiles: Sequence[int]
    ) -> Candidates:
        pool = self.context.pool
        outputs = {name: scores.values[name] for name in strategy.required_outputs}
        if TensorName.UNCERTAINTY in outputs:
            # With a detector, it is NaN for a tile without detections.
            outputs[TensorName.UNCERTAINTY] = np.nan_to_num(outputs[TensorName.UNCERTAINTY])
        candidates = Candidates(len(scores.tiles), self.options.seed, outputs)
        candidates.scene_indices = pool.find_scene_indices(scores.tiles)
        if strategy.uses_covered_embeddings:
            tiles = np.union1d(pool.covered_tiles, np.array(excluded_tiles, int))
            covered = self.scan_tiles(tiles, [TensorName.EMBEDDING], "embedding labelled tiles")
            if len(covered.tiles):
                candidates.covered_embeddings = covered.values[TensorName.EMBEDDING]
        return candidates

    def _score_free_tiles(
        self, budget: int, outputs: tuple[str, ...], excluded_tiles: Sequence[int]
    ) -> Scores:
        """Score the candidates, which include slivers only if the others cannot fill `budget`."""
        free_tiles = self.context.pool.free_tiles
        preferred_tiles = self.context.pool.find_free_tiles_without_slivers()
        if len(excluded_tiles):
            free_tiles = np.setdiff1d(free_tiles, excluded_tiles, assume_unique=True)
            preferred_tiles = np.setdiff1d(preferred_tiles, excluded_tiles, assume_unique=True)
        scores, notes = self._score_candidates(preferred_tiles, budget, outputs)
        total_cost = scores.values[COST].sum() if COST in scores.values else len(scores.tiles)
        if total_cost < budget and len(preferred_tiles) < len(free_tiles):
            scores, notes = self._score_candidates(free_tiles, budget, outputs)
        self.notes += notes
        return scores

    def _score_candidates(
        self, tiles: np.ndarray, budget: int, outputs: tuple[str, ...]
    ) -> tuple[Scores, list[str]]:
        """Score the candidates among `tiles`, with a note if sampling or pre-selection applied."""
        model = self.plan.model
        if model is None:
            return self._sample_usable_tiles(tiles, budget, outputs), []
        is_encoder = model.name == ENCODER_MODEL_NAME
        if model.is_detector or not (is_encoder or TensorName.RESPONSE in model.available_outputs):
            keep_count = len(tiles)
        else:
            picked_count = self.context.pool.count_picks(str(model))
            keep_count = self.options.compute_preselection_size(len(tiles), picked_count)

        if set(outputs) <= {COST} and keep_count >= len(tiles):
            return self._sample_usable_tiles(tiles, budget, outputs), []
        if is_encoder:
            sample_size = max(_MIN_ENCODER_SAMPLE_SIZE, MIN_CANDIDATES_PER_PICK * budget)
            note = f"the candidates are a random sample of {sample_size} of the {len(tiles)} tiles"
            notes = [note] if sample_size < len(tiles) else []
            return self._sample_usable_tiles(tiles, sample_size, outputs), notes
        if keep_count >= len(tiles):
            return self.scan_tiles(tiles, outputs, "scoring"), []

        scores = self.scan_tiles(tiles, [TensorName.RESPONSE], "pre-selecting")
        scores = scores.take_rows(_find_top_k(scores.values[TensorName.RESPONSE][:, 0], keep_count))
        note = f"pre-selection kept {len(scores.tiles)} of the {len(tiles)} tiles"
        if outputs:
            scores = self.scan_tiles(scores.tiles, outputs, "scoring")
        return scores, [note]

    def _sample_usable_tiles(
        self, tiles: np.ndarray, sample_size: int, outputs: tuple[str, ...]
    ) -> Scores:
        """Score a uniform sample of the usable `tiles`, reading few more than `sample_size`."""
        shuffled_tiles = np.random.default_rng(self.options.seed).permutation(tiles)
        parts = []
        usable_count = scanned_count = 0
        while usable_count < sample_size and scanned_count < len(shuffled_tiles):
            missing_count = sample_size - usable_count
            # Divide by the fraction of usable tiles so far, to estimate how many to read.
            draw_count = missing_count * (scanned_count + 1) // (usable_count + 1)
            drawn_tiles = shuffled_tiles[scanned_count : scanned_count + draw_count]
            scores = self.scan_tiles(drawn_tiles, outputs, "sampling")
            # The scan sorts its tiles, so restore the random order before truncating.
            rows = np.searchsorted(scores.tiles, drawn_tiles[np.isin(drawn_tiles, scores.tiles)])
            if len(rows):
                parts.append(scores.take_rows(rows[:missing_count]))
                usable_count += len(parts[-1].tiles)
            scanned_count += draw_count
        if not parts:
            return Scores(tiles[:0], {})
        return Scores(
            np.concatenate([part.tiles for part in parts]),
            {name: np.concatenate([part.values[name] for part in parts]) for name in outputs},
        )


def _find_top_k(values: np.ndarray, count: int) -> np.ndarray:
    """Return the ascending indices of the `count` largest `values`, in linear time.

    Among equal values, the lowest indices are taken.
    """
    if count >= len(values):
        return np.arange(len(values))
    threshold = np.partition(values, -count)[-count]
    selected_mask = values > threshold
    missing_count = count - np.count_nonzero(selected_mask)
    selected_mask[np.flatnonzero(values == threshold)[:missing_count]] = True
    return np.flatnonzero(selected_mask)
