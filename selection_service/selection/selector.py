"""Runs one selection, from the pool to the picks of a batch."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from selection_service.ledger.database import ResponseFields
from selection_service.ledger.picks import Pick
from selection_service.pool.tile_pool import TilePool
from selection_service.scoring.dask_backend import DaskBackend
from selection_service.scoring.inference_client import InferenceClient
from selection_service.scoring.scan import ScanContext
from selection_service.scoring.tile_scan import scan_tiles
from selection_service.selection.detection_selector import ObjectLoader, select_with_detector
from selection_service.selection.planner import Plan, SelectionOptions, build_plan
from selection_service.selection.residual_regions import select_residual_regions
from selection_service.selection.tile_selector import TileSelector
from selection_service.strategies.region.greedy import Query
from selection_service.strategies.registry import DetectionStrategy
from skysift_core.errors import FailedPreconditionError, PoolExhaustedError, PoolUnreadableError
from skysift_core.runtime.progress import ProgressCallback

_MAX_REPORTED_SCENES = 20


class Selector:
    """Selects batches, with model outputs from `inference` that it caches under `cache_root`."""

    def __init__(
        self, inference: InferenceClient, cache_root: Path, cluster: DaskBackend | None = None
    ) -> None:
        self._inference = inference
        self._cache_root = cache_root
        self._cluster = cluster

    def select(
        self,
        batch_id: str,
        options: SelectionOptions,
        pool: TilePool,
        load_objects: ObjectLoader,
        progress: ProgressCallback,
        pin_model: Callable[[str], None],
    ) -> tuple[list[Pick], ResponseFields]:
        """Select the picks of one batch, without storing them.

        Args:
            batch_id: The id of the batch, from which the ids of its picks are derived.
            options: The arguments of the request.
            pool: The tiles to select from.
            load_objects: Returns a scene's labelled objects, which are not picked again.
            progress: Receives the progress of each stage.
            pin_model: Receives the NAME:VERSION of a Skysift model before the scan starts.

        Returns:
            The picks in rank order, and the fields of the batch's description.

        Raises:
            PoolExhaustedError: No tile is selectable.
            PoolUnreadableError: No tile is selectable, and some scenes are unreadable.
        """
        if not len(pool.open_tiles):
            raise _build_empty_pool_error([])
        plan = build_plan(options, pool, self._inference)
        if plan.model and plan.model.manifest:
            pin_model(str(plan.model))
        context = ScanContext(
            batch_id, pool, self._inference, self._cache_root, progress, self._cluster
        )
        queries, notes = _run_plan(context, plan, options, load_objects)

        remaining_budget = options.budget - sum(query.cost for query in queries)
        if remaining_budget > 0:
            residuals = select_residual_regions(
                pool, queries, remaining_budget, options.seed, context.scene_errors.keys()
            )
            queries += residuals
            if residuals:
                notes.append(
                    f"no whole tile remains, so {len(residuals)} pick(s) are parts of tiles"
                )
        scene_errors = sorted(context.scene_errors.values())
        if not queries:
            raise _build_empty_pool_error(scene_errors)

        if pool.held_out_count:
            notes.append(
                f"{pool.held_out_count} tiles overlap test or validation scenes, and were excluded"
            )
        notes += [f"skipped a scene: {error}" for error in scene_errors[:_MAX_REPORTED_SCENES]]
        if len(scene_errors) > _MAX_REPORTED_SCENES:
            notes.append(f"{len(scene_errors)} unreadable scenes were skipped in total")
        total_cost = sum(query.cost for query in queries)
        if total_cost < options.budget:
            notes.append(
                f"the budget of {options.budget} exceeds the {total_cost} remaining in the pool, "
                "so the whole pool was picked"
            )
        picks = _build_picks(batch_id, queries, pool)
        return picks, {
            "id": batch_id,
            "strategy": plan.strategy.name,
            "model": str(plan.model or ""),
            "unit": plan.unit.value,
            "size": len(picks),
            "cost": total_cost,
            "notes": plan.notes + notes,
        }


def _run_plan(
    context: ScanContext, plan: Plan, options: SelectionOptions, load_objects: ObjectLoader
) -> tuple[list[Query], list[str]]:
    if plan.model and plan.model.is_detector:
        return select_with_detector(context, plan, options, load_objects)
    strategy = plan.strategy
    if isinstance(strategy, DetectionStrategy):
        strategy = strategy.tile_strategy
    selector = TileSelector(context, plan, options, partial(scan_tiles, context, plan.model))
    return selector.select_tiles(strategy, options.budget), selector.notes


def _build_picks(batch_id: str, queries: list[Query], pool: TilePool) -> list[Pick]:
    id_prefix = hashlib.sha256(batch_id.encode()).hexdigest()[:10]
    picks = []
    for rank, query in enumerate(queries, start=1):
        stored_scene, _ = pool.locate_tile(query.image)
        scene = stored_scene.scene
        chip_margin = scene.to_native_pixels(pool.settings.native_tile_size) // 4
        picks.append(
            Pick(
                id=f"p{id_prefix}-{rank:04}",
                batch_id=batch_id,
                scene_id=stored_scene.id,
                area=query.area,
                chip=query.area.add_margin(chip_margin, scene.width, scene.height),
                rank=rank,
                score=query.score,
                reason=query.reason,
                kind=query.kind,
                cost=query.cost,
            )
        )
    return picks


def _build_empty_pool_error(scene_errors: list[str]) -> FailedPreconditionError:
    if scene_errors:
        return PoolUnreadableError(
            f"no tile is selectable, and {len(scene_errors)} unreadable scene(s) were skipped: "
            f"{scene_errors[0]}"
        )
    return PoolExhaustedError(
        "every pool tile is reviewed, picked, blank, held out or outside `aoi`; "
        "add scenes, or release a batch"
    )
