"""The tiles of all pool scenes, and which of them can be picked."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from shapely.geometry.base import BaseGeometry

from selection_service.ledger.batches import load_batch_models
from selection_service.ledger.database import Connection
from selection_service.ledger.picks import Pick, load_unreleased_picks
from selection_service.ledger.scenes import StoredScene, load_scenes
from selection_service.ledger.settings import load_settings
from selection_service.pool.aoi import compute_aoi_tile_mask
from selection_service.pool.leakage import find_held_out_tiles
from selection_service.strategies.region.occupancy import OccupancyIndex
from skysift_core.enums import PickKind, PickStatus, Split
from skysift_core.errors import InvalidAoiError
from skysift_core.geometry.box_ops import compute_box_area, intersect_boxes
from skysift_core.imagery.grid import Window
from skysift_core.imagery.scene import Scene

# The states of a tile. Where picks overlap, the highest applies. They are not an IntEnum, because
# numpy would convert the uint8 state array to int64 to compare it with a member.
_FREE, _PARTLY_PICKED, _COVERED, _SKIPPED, _HELD_OUT, _OUTSIDE_AOI = range(6)

MIN_SIZE_FRACTION = 1 / 16
"""An area that is narrower than this fraction of the tile size is a sliver."""


class TilePool:
    """The state of every pool tile in one ledger transaction.

    A tile is identified by its index in the concatenated grids of `scenes`.

    Args:
        connection: An open ledger transaction.
        aoi: The area of interest in each scene, in pixels, by scene id. None allows all tiles.

    Raises:
        InvalidAoiError: `aoi` overlaps no tile.
    """

    def __init__(self, connection: Connection, aoi: dict[int, BaseGeometry] | None = None) -> None:
        self.settings = load_settings(connection)
        self.scenes = load_scenes(connection, splits=[Split.POOL])
        self.aoi = aoi
        self._grids = [
            stored_scene.scene.get_grid(self.settings.native_tile_size)
            for stored_scene in self.scenes
        ]
        tile_counts = np.array([len(grid) for grid in self._grids], int)
        self._scene_offsets = np.concatenate([[0], tile_counts.cumsum()])
        self._scene_index_by_id = {
            stored_scene.id: index for index, stored_scene in enumerate(self.scenes)
        }
        scene_states = [
            _COVERED if stored_scene.reviewed else _FREE for stored_scene in self.scenes
        ]
        self._states = np.array(scene_states, np.uint8).repeat(tile_counts)
        self._active_picks = [
            pick
            for pick in load_unreleased_picks(connection)
            if self._is_unreviewed_pool_scene(pick.scene_id)
        ]
        self._model_by_batch = load_batch_models(connection)
        self._mark_picked_tiles()
        if aoi is not None:
            self._mark_tiles_outside_aoi(aoi)
        self._mark_held_out_tiles(load_scenes(connection, splits=[Split.VALIDATION, Split.TEST]))
        self.held_out_count = int(np.count_nonzero(self._states == _HELD_OUT))
        """The number of tiles that are excluded only because they overlap a held-out scene."""

    @cached_property
    def free_tiles(self) -> np.ndarray:
        """The tiles that can be picked whole."""
        return np.flatnonzero(self._states == _FREE)

    @cached_property
    def open_tiles(self) -> np.ndarray:
        """The tiles on which a region or a box can be picked: free, or partly picked."""
        return np.flatnonzero(self._states <= _PARTLY_PICKED)

    @cached_property
    def covered_tiles(self) -> np.ndarray:
        """The tiles that are reviewed or pending, in whole or in part."""
        return np.flatnonzero((self._states == _COVERED) | (self._states == _PARTLY_PICKED))

    @cached_property
    def occupancy(self) -> OccupancyIndex:
        """The unreleased picks and the held-out tiles, which new regions and boxes must avoid."""
        occupancy = OccupancyIndex(self.settings.native_tile_size)
        for pick in self._active_picks:
            occupancy.add_pick(pick.scene_id, pick.area, PickKind(pick.kind))
        for tile in np.flatnonzero(self._states == _HELD_OUT).tolist():
            stored_scene, window = self.locate_tile(tile)
            occupancy.add_pick(stored_scene.id, window, PickKind.TILE)
        return occupancy

    def count_picks(self, model_reference: str) -> int:
        """Count the unreleased picks that the version `model_reference` selected."""
        return sum(
            self._model_by_batch[pick.batch_id] == model_reference for pick in self._active_picks
        )

    def find_free_tiles_without_slivers(self) -> np.ndarray:
        """Return the free tiles without slivers, which have unreliable scores and no content."""
        mask = self._states == _FREE
        for offset, grid in zip(self._scene_offsets[:-1], self._grids, strict=True):
            grid_mask = mask[offset : offset + len(grid)].reshape(-1, grid.column_count)
            last_window = grid.get_window(len(grid) - 1)
            grid_mask[:, -1] &= last_window.width >= MIN_SIZE_FRACTION * grid.tile_size
            grid_mask[-1] &= last_window.height >= MIN_SIZE_FRACTION * grid.tile_size
        return np.flatnonzero(mask)

    def sample_tiles(self, size: int, seed: int) -> list[tuple[Scene, Window]]:
        """Sample up to `size` free tiles, or open tiles if there are none, in scene order."""
        tiles = self.find_free_tiles_without_slivers()
        if not len(tiles):
            tiles = self.open_tiles
        sample = np.random.default_rng(seed).choice(tiles, min(size, len(tiles)), replace=False)
        locations = map(self.locate_tile, np.sort(sample))
        return [(stored_scene.scene, window) for stored_scene, window in locations]

    def can_pick(self, pick: Pick) -> bool:
        """Return whether the area of `pick` is still available."""
        if not self._is_unreviewed_pool_scene(pick.scene_id):
            return False
        if pick.kind == PickKind.TILE:
            tiles = self.find_overlapping_tiles(pick.scene_id, pick.area)
            return bool((self._states[tiles] == _FREE).all())
        bounds = np.array([pick.area.bounds], float)
        if pick.kind == PickKind.BOX:
            return not self.occupancy.compute_covered_mask(pick.scene_id, bounds)[0]
        occupied = self.occupancy.find_nearby_areas(pick.scene_id, bounds)
        return not compute_box_area(intersect_boxes(occupied, bounds)).any()

    def find_overlapping_tiles(self, scene_id: int, area: Window) -> np.ndarray:
        """Return the tiles that overlap `area`, which is in the pixels of the scene `scene_id`."""
        scene_index = self._scene_index_by_id[scene_id]
        grid_indices = np.array(self._grids[scene_index].find_overlapping_tiles(area))
        return np.asarray(self._scene_offsets[scene_index] + grid_indices)

    def find_scene_indices(self, tiles: np.ndarray | int) -> np.ndarray:
        """Return the index in `scenes` of each tile's scene."""
        return np.asarray(np.searchsorted(self._scene_offsets, tiles, side="right") - 1)

    def locate_tile(self, tile: int) -> tuple[StoredScene, Window]:
        """Return the scene of `tile`, and its window in that scene."""
        scene_index = int(self.find_scene_indices(tile))
        grid_index = tile - self._scene_offsets[scene_index]
        return self.scenes[scene_index], self._grids[scene_index].get_window(grid_index)

    def group_by_scene(self, tiles: np.ndarray) -> Iterator[tuple[StoredScene, slice, np.ndarray]]:
        """Yield each scene of the ascending `tiles`, its slice of them, and their grid indices."""
        boundaries = np.searchsorted(tiles, self._scene_offsets)
        for scene_index in np.flatnonzero(np.diff(boundaries)):
            rows = slice(boundaries[scene_index], boundaries[scene_index + 1])
            yield self.scenes[scene_index], rows, tiles[rows] - self._scene_offsets[scene_index]

    def _is_unreviewed_pool_scene(self, scene_id: int) -> bool:
        scene_index = self._scene_index_by_id.get(scene_id)
        return scene_index is not None and not self.scenes[scene_index].reviewed

    def _mark_picked_tiles(self) -> None:
        for pick in self._active_picks:
            if pick.kind != PickKind.TILE:
                state = _PARTLY_PICKED
            elif pick.status == PickStatus.SKIPPED:
                state = _SKIPPED
            else:
                state = _COVERED
            tiles = self.find_overlapping_tiles(pick.scene_id, pick.area)
            self._states[tiles] = self._states[tiles].clip(min=state)

    def _mark_tiles_outside_aoi(self, aoi: dict[int, BaseGeometry]) -> None:
        inside_mask = np.zeros(len(self._states), bool)
        for scene_id, geometry in aoi.items():
            scene_index = self._scene_index_by_id[scene_id]
            start, stop = self._scene_offsets[scene_index : scene_index + 2]
            inside_mask[start:stop] = compute_aoi_tile_mask(geometry, self._grids[scene_index])
        if not inside_mask.any():
            raise InvalidAoiError(
                "`aoi` overlaps no pool scene; check its CRS, that longitude comes first, and that "
                "it has a 'scene' property if the scene is not georeferenced"
            )
        self._states[~inside_mask & (self._states <= _PARTLY_PICKED)] = _OUTSIDE_AOI

    def _mark_held_out_tiles(self, held_out_scenes: list[StoredScene]) -> None:
        for scene_index, grid_indices in find_held_out_tiles(
            [stored_scene.scene for stored_scene in self.scenes],
            [stored_scene.scene for stored_scene in held_out_scenes],
            self.settings.native_tile_size,
        ):
            tiles = self._scene_offsets[scene_index] + grid_indices
            self._states[tiles[self._states[tiles] <= _PARTLY_PICKED]] = _HELD_OUT
