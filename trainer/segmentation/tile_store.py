"""The labelled tiles, decoded once into temporary files that need not fit in memory."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from skysift_core.enums import PickKind
from skysift_core.errors import UnreadableSceneError
from skysift_core.imagery.grid import Window
from skysift_core.imagery.reader import Tile, open_scene
from skysift_core.imagery.scene import Scene
from skysift_core.runtime.progress import ProgressCallback
from skysift_core.snapshot import LabelledScene, ReviewedArea, Snapshot
from trainer.engine.transforms import allocate_memmap, estimate_band_statistics
from trainer.segmentation.batch import OBJECT, UNREVIEWED
from trainer.segmentation.targets import (
    build_target_mask,
    find_box_classes,
    inscribe_ellipse,
    rasterize_counts,
)


@dataclass
class LabelledTile:
    """The labels of one tile, in the scene's pixels."""

    scene: Scene
    window: Window
    is_picked: bool = False
    """Whether a pick covers the tile or a part of it, and not only a review of the full scene."""
    reviewed_classes: set[str] = field(default_factory=set)
    """The classes for which the full tile was reviewed."""
    regions: list[ReviewedArea] = field(default_factory=list)
    """The reviewed regions that overlap the tile."""
    shapes_by_class: dict[str, list[BaseGeometry]] = field(
        default_factory=lambda: defaultdict(list)
    )


def find_labelled_tiles(scenes: list[LabelledScene], native_tile_size: int) -> list[LabelledTile]:
    """Return the tiles that overlap a reviewed area or have an object outside all reviewed areas.

    The order is scene by scene, then row by row. The part of an object that extends beyond its
    pick adds no tile: with no background around it, it would train the network to let objects
    spread into their neighbours.
    """
    box_classes = find_box_classes(
        scene_object for labelled_scene in scenes for scene_object in labelled_scene.objects
    )
    return [
        tile
        for labelled_scene in scenes
        for tile in _find_scene_tiles(labelled_scene, native_tile_size, box_classes)
    ]


def _find_scene_tiles(
    labelled_scene: LabelledScene, native_tile_size: int, box_classes: set[str]
) -> Iterable[LabelledTile]:
    scene, areas = labelled_scene.scene, labelled_scene.exhaustive_areas
    grid = scene.get_grid(native_tile_size)
    shapes = [
        inscribe_ellipse(shape) if class_name in box_classes else shape
        for class_name, shape in labelled_scene.objects
    ]
    tree = shapely.STRtree(shapes)
    area_bounds = np.reshape([area.window.bounds for area in areas], (-1, 4))
    _, reviewed_indices = tree.query(shapely.box(*area_bounds.T), predicate="intersects")
    outside_shapes = np.delete(tree.geometries, reviewed_indices)
    outside_points = shapely.get_coordinates(shapely.point_on_surface(outside_shapes))
    tile_indices = {grid.find_tile_at(*point) for point in outside_points}
    for area in areas:
        tile_indices.update(grid.find_overlapping_tiles(area.window))

    tiles = {index: LabelledTile(scene, grid.get_window(index)) for index in sorted(tile_indices)}
    for area in areas:
        for tile_index in grid.find_overlapping_tiles(area.window):
            tile = tiles[tile_index]
            tile.is_picked |= area.kind != PickKind.TILE or area.window == tile.window
            if area.kind == PickKind.TILE:
                tile.reviewed_classes.update(area.classes)
            else:
                tile.regions.append(area)
    for tile in tiles.values():
        for index in sorted(tree.query(shapely.box(*tile.window.bounds), predicate="intersects")):
            tile.shapes_by_class[labelled_scene.objects[index].class_name].append(shapes[index])
    return tiles.values()


def subsample_empty_tiles(
    tiles: list[LabelledTile], max_empty_count: int, rng: np.random.Generator
) -> list[LabelledTile]:
    """Return `tiles` with at most `max_empty_count` of those that are empty and not picked."""
    empty_indices = [
        index for index, tile in enumerate(tiles) if not tile.shapes_by_class and not tile.is_picked
    ]
    dropped_indices = set(rng.permutation(empty_indices)[max_empty_count:])
    return [tile for index, tile in enumerate(tiles) if index not in dropped_indices]


class TileStore:
    """The pixels and target masks of N tiles, at the model's resolution.

    Attributes:
        tile_size: The height H and the width W of a tile.
        pixels: [N, bands, H, W].
        nodata: Boolean [N, H, W].
        targets: Target masks [N, classes, H, W].
        reviewed: Boolean [N, classes]: whether the tile has reviewed background for the class.
        usable_indices: The indices of the tiles that are readable and not blank.
        object_centres: (tile index, x, y) for each object, once for each tile that it overlaps.
        skipped_scenes: The error message of each unreadable scene, by scene name.
    """

    def __init__(
        self, tiles: list[LabelledTile], snapshot: Snapshot, progress: ProgressCallback
    ) -> None:
        size, classes, first_scene = snapshot.tile_size, snapshot.classes, tiles[0].scene
        tile_count = len(tiles)
        self.tile_size = size
        self.pixels = allocate_memmap(
            (tile_count, first_scene.bands, size, size), first_scene.dtype
        )
        self.nodata = allocate_memmap((tile_count, size, size), "bool")
        self.targets = allocate_memmap((tile_count, len(classes), size, size), "uint8")
        self.reviewed = np.array(
            [[class_name in tile.reviewed_classes for class_name in classes] for tile in tiles]
        )
        self.usable_indices: list[int] = []
        self.object_centres: list[tuple[int, float, float]] = []
        self.skipped_scenes: dict[str, str] = {}
        self._classes = classes
        for scene, scene_tiles in groupby(enumerate(tiles), key=lambda entry: entry[1].scene):
            native_size = scene.to_native_pixels(snapshot.native_tile_size)
            try:
                with open_scene(scene) as reader:
                    for index, tile in scene_tiles:
                        progress("reading labelled tiles", index + 1, tile_count)
                        image = reader.read_tile(tile.window, native_size, size)
                        if not image.is_blank:
                            self._store_tile(index, tile, image, scale_factor=size / native_size)
            except UnreadableSceneError as error:
                self.skipped_scenes[scene.name] = str(error)

    def estimate_band_statistics(self) -> tuple[list[float], list[float]]:
        """Return the mean and the standard deviation of each band's valid pixels."""
        return estimate_band_statistics(
            self.usable_indices, lambda index: self.pixels[index][:, ~self.nodata[index]]
        )

    def _store_tile(self, index: int, tile: LabelledTile, image: Tile, scale_factor: float) -> None:
        size = self.tile_size
        self.usable_indices.append(index)
        self.pixels[index] = image.pixels
        if not image.valid.all():  # Pages that are never written take no space.
            self.nodata[index] = ~image.valid
        for class_name, shapes in tile.shapes_by_class.items():
            mask = build_target_mask(shapes, tile.window, scale_factor, size)
            if not (mask[image.valid] == OBJECT).any():
                continue
            self.targets[index, self._classes.index(class_name)] = mask
            centres = shapely.get_coordinates(shapely.centroid(shapes)) - tile.window[:2]
            centres = (centres * scale_factor).clip(0, size)
            self.object_centres += [(index, x, y) for x, y in centres]

        # For a class that was reviewed only in regions, the background outside them is ignored.
        region_classes = {class_name for area in tile.regions for class_name in area.classes}
        for class_name in region_classes - tile.reviewed_classes:
            class_index = self._classes.index(class_name)
            regions = [
                shapely.box(*area.window.bounds)
                for area in tile.regions
                if class_name in area.classes
            ]
            is_outside = rasterize_counts(regions, tile.window, scale_factor, size) == 0
            mask = self.targets[index, class_index]
            mask[is_outside & (mask != OBJECT)] = UNREVIEWED
            self.reviewed[index, class_index] = True
