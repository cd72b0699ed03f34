"""Selects tiles, boxes or regions from the pool with a detector."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import shapely

from selection_service.pool.tile_pool import TilePool
from selection_service.scoring.detection_cache import CachedDetections
from selection_service.scoring.detection_scan import DetectionScanner
from selection_service.scoring.scan import ScanContext
from selection_service.selection.planner import Plan, SelectionOptions
from selection_service.selection.tile_selector import TileSelector
from selection_service.strategies.region.acquisition import RegionGrowthConfig
from selection_service.strategies.region.detections import Detections
from selection_service.strategies.region.greedy import Query, select_queries
from selection_service.strategies.registry import (
    IMAGE_ENTROPY,
    IMAGE_MC_DROPOUT,
    IMAGE_RANDOM,
    K_CENTER,
    RANDOM,
    Level,
    TileStrategy,
)
from skysift_core.geometry.box_ops import SAME_OBJECT_IOU, compute_box_centres, compute_box_iou
from skysift_core.models.tensor_contract import TensorName
from skysift_core.snapshot import SceneObject

type ObjectLoader = Callable[[int], list[SceneObject]]
"""A function from a scene id to the labelled objects of that scene."""


class _PoolDetectionSource:
    """A `DetectionSource` whose images are pool tiles."""

    def __init__(
        self, pool: TilePool, tiles: np.ndarray, cache: CachedDetections, load_objects: ObjectLoader
    ) -> None:
        self.image_ids = tiles
        self._pool = pool
        self._cache = cache
        self._load_objects = load_objects
        self._object_trees: dict[int, shapely.STRtree] = {}

    def iterate_chunks(self) -> Iterator[tuple[np.ndarray, Detections]]:
        return self._cache.iterate_chunks()

    def load_detections(self, index: int) -> Detections:
        return self._cache.load_detections(index)

    def get_scene_id(self, index: int) -> int:
        stored_scene, _ = self._pool.locate_tile(self.image_ids[index])
        return stored_scene.id

    def compute_excluded_mask(self, index: int, boxes: np.ndarray) -> np.ndarray:
        scene_id = self.get_scene_id(index)
        if scene_id not in self._object_trees:
            shapes = [scene_object.shape for scene_object in self._load_objects(scene_id)]
            self._object_trees[scene_id] = shapely.STRtree(shapes)
        tree = self._object_trees[scene_id]
        box_indices, object_indices = tree.query(shapely.box(*boxes.T))
        ious = compute_box_iou(boxes[box_indices], shapely.bounds(tree.geometries[object_indices]))
        excluded_mask = np.zeros(len(boxes), bool)
        excluded_mask[box_indices[ious > SAME_OBJECT_IOU]] = True
        if aoi := self._pool.aoi:
            excluded_mask |= ~shapely.intersects_xy(aoi[scene_id], *compute_box_centres(boxes).T)
        return excluded_mask


def select_with_detector(
    context: ScanContext, plan: Plan, options: SelectionOptions, load_objects: ObjectLoader
) -> tuple[list[Query], list[str]]:
    """Run a `plan` whose model is a detector, and return its queries and notes for the user.

    If the detections do not reach the budget, whole tiles fill the rest.
    """
    assert plan.model
    pool, strategy = context.pool, plan.strategy
    outputs = plan.model.available_outputs
    scanner = DetectionScanner(context, plan.model, RegionGrowthConfig(options.beta, options.gamma))
    if isinstance(strategy, TileStrategy):
        # A tile's uncertainty is its score under an image-level strategy.
        image_strategy = IMAGE_MC_DROPOUT if TensorName.DISAGREEMENT in outputs else IMAGE_ENTROPY
        acquisition = image_strategy.acquisition
    else:
        acquisition = strategy.acquisition
    selector = TileSelector(context, plan, options, partial(scanner.score_tiles, acquisition))

    if isinstance(strategy, TileStrategy):
        return selector.select_tiles(strategy, options.budget), selector.notes
    if strategy.level == Level.IMAGE:
        queries = selector.select_tiles(
            strategy.tile_strategy, options.budget, requires_detections=not strategy.is_random
        )
    else:
        tiles, cache = scanner.detect_objects(pool.open_tiles, "detecting")
        source = _PoolDetectionSource(pool, tiles, cache, load_objects)
        # A total of 0 tells a shutdown not to wait for this stage, which cannot be interrupted.
        context.progress(f"selecting by {strategy.name}", 0, 0)
        queries = select_queries(source, pool.occupancy, strategy, options.budget, options.seed)

    remaining_budget = options.budget - sum(query.cost for query in queries)
    if remaining_budget > 0 and strategy is not IMAGE_RANDOM:
        fallback = K_CENTER if TensorName.EMBEDDING in outputs else RANDOM
        fallback_queries = selector.select_tiles(
            fallback, remaining_budget, excluded_tiles=_find_overlapped_tiles(pool, queries)
        )
        if fallback_queries:
            cause = "no more detections" if queries else "no detections"
            selector.notes.append(
                f"the pool has {cause} to pick, so {fallback.name} picked "
                f"{len(fallback_queries)} whole tile(s) to fill the budget"
            )
            queries += fallback_queries
    return queries, selector.notes


def _find_overlapped_tiles(pool: TilePool, queries: list[Query]) -> list[int]:
    tiles: set[int] = set()
    for query in queries:
        stored_scene, _ = pool.locate_tile(query.image)
        tiles.update(pool.find_overlapping_tiles(stored_scene.id, query.area))
    return sorted(tiles)
