"""The final fallback of a selection: the areas of tiles that regions and boxes left unpicked."""

from collections.abc import Container

import numpy as np

from selection_service.pool.tile_pool import MIN_SIZE_FRACTION, TilePool
from selection_service.strategies.region.greedy import Query
from selection_service.strategies.region.occupancy import OccupancyIndex, trim_region
from skysift_core.enums import PickKind
from skysift_core.imagery.grid import Window

_REASON = "remaining area between previous picks"


def select_residual_regions(
    pool: TilePool, queries: list[Query], max_count: int, seed: int, skipped_paths: Container[str]
) -> list[Query]:
    """Select a large free rectangle in each of up to `max_count` random, partly picked tiles.

    The rectangles avoid the pool's picks, this batch's `queries`, and scenes in `skipped_paths`.
    """
    native_tile_size = pool.settings.native_tile_size
    new_picks = OccupancyIndex(native_tile_size)
    for query in queries:
        stored_scene, _ = pool.locate_tile(query.image)
        new_picks.add_pick(stored_scene.id, query.area, query.kind)

    partly_picked_tiles = np.setdiff1d(pool.open_tiles, pool.free_tiles)
    residuals = []
    for tile in np.random.default_rng(seed).permutation(partly_picked_tiles):
        stored_scene, window = pool.locate_tile(tile)
        scene = stored_scene.scene
        bounds = np.array(window.bounds, float)
        occupied = np.vstack(
            [
                picks.find_nearby_areas(stored_scene.id, bounds[None])
                for picks in (pool.occupancy, new_picks)
            ]
        )
        area = Window.from_bounds(trim_region(bounds, bounds, occupied))
        min_size = MIN_SIZE_FRACTION * scene.to_native_pixels(native_tile_size)
        if min(area.width, area.height) >= min_size and scene.path not in skipped_paths:
            residuals.append(
                Query(int(tile), PickKind.REGION, area, score=0, cost=1, reason=_REASON)
            )
            if len(residuals) == max_count:
                break
    return residuals
