"""Finds pool tiles that overlap a test or validation scene, and so must never be trained on."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np
import shapely

from skysift_core.imagery.georeferencing import compute_scene_outline, transform_map_to_pixels
from skysift_core.imagery.scene import Scene


def find_held_out_tiles(
    pool_scenes: list[Scene], held_out_scenes: list[Scene], native_tile_size: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index of each pool scene that intersects a held-out footprint, with those tiles.

    Tiles are indices into the scene's grid, and can repeat. Scenes without a CRS are ignored.
    """
    held_out_scenes = [scene for scene in held_out_scenes if scene.crs]
    if not held_out_scenes:
        return
    scene_indices_by_crs = defaultdict(list)
    for scene_index, scene in enumerate(pool_scenes):
        if scene.crs:
            scene_indices_by_crs[scene.crs].append(scene_index)
    for crs, scene_indices in scene_indices_by_crs.items():
        outlines = [compute_scene_outline(scene, crs) for scene in held_out_scenes]
        tree = shapely.STRtree(
            [shapely.Polygon(outline) for outline in outlines if not np.isnan(outline).any()]
        )
        for scene_index in scene_indices:
            scene = pool_scenes[scene_index]
            scene_footprint = shapely.Polygon(compute_scene_outline(scene, crs))
            footprints = tree.geometries[tree.query(scene_footprint)]
            if not len(footprints):
                continue
            footprints = shapely.transform(footprints, partial(transform_map_to_pixels, scene))
            # Shrink by one pixel, so that a scene that only touches a tile does not exclude it.
            footprints = shapely.buffer(footprints, -1)
            grid = scene.get_grid(native_tile_size)
            tile_boxes = shapely.box(*grid.get_bounds(np.arange(len(grid))).T)
            _, grid_indices = shapely.STRtree(tile_boxes).query(footprints, "intersects")
            yield scene_index, grid_indices
