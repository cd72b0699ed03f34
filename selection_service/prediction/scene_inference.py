"""Streaming inference over an entire scene, one row of tiles at a time.

Map coordinates are the scene's pixels at the model's resolution. Objects are in scene pixels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import shapely

from selection_service.labels.shapes import clip_to_scene
from selection_service.prediction.polygonizer import Polygonizer
from selection_service.prediction.predictor import MapName, Predictor, TileOutputs
from skysift_core.geometry.polygons import split_polygon
from skysift_core.geometry.stitching import DetectionStitcher, PaddedTile
from skysift_core.imagery.grid import Window
from skysift_core.imagery.reader import open_scene
from skysift_core.imagery.scene import Scene
from skysift_core.limits import MAX_VERTICES
from skysift_core.models.tensor_contract import TensorName
from skysift_core.snapshot import SceneObject

_SEGMENTER_OUTPUT_BY_MAP = {
    MapName.PROBABILITY: TensorName.PROBABILITY,
    MapName.UNCERTAINTY: TensorName.VARIANCE,
}
_DETECTOR_OUTPUT_BY_MAP = {
    MapName.PROBABILITY: TensorName.SCORES,
    MapName.UNCERTAINTY: TensorName.ENTROPY,
}


@dataclass
class TilePrediction:
    """The results that become available when one more tile has been processed.

    Attributes:
        completed_tile_count: The scene's processed tiles, including this one.
        map_window: This tile in map coordinates.
        maps: Arrays [classes, height, width], NaN at invalid pixels. A blank tile has none.
        objects: The objects that no later tile can change. Only a row's last tile has any.
        scores: The score of each object.
    """

    completed_tile_count: int
    map_window: Window
    maps: dict[MapName, np.ndarray] = field(default_factory=dict)
    objects: list[SceneObject] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)

    def add_objects(self, class_name: str, shapes: np.ndarray, scores: np.ndarray) -> None:
        """Append the shapes that have an area, splitting those above MAX_VERTICES."""
        for shape, score in zip(shapes, scores.tolist(), strict=True):
            if shape.area:
                for part in split_polygon(shape, MAX_VERTICES):
                    self.objects.append(SceneObject(class_name, part))
                    self.scores.append(score)


class MapLayout(NamedTuple):
    """The size of a scene's maps, and the number of map pixels per scene pixel."""

    scale_factor: float
    width: int
    height: int

    @classmethod
    def from_scene(cls, scene: Scene, predictor: Predictor) -> Self:
        """Return the layout that ends at the scene's last tile."""
        grid = scene.get_grid(predictor.native_tile_size)
        scale_factor = predictor.tile_size / grid.tile_size
        _, _, right, bottom = _to_map_window(grid.get_window(len(grid) - 1), scale_factor).bounds
        return cls(scale_factor, right, bottom)


class _BoxCollector:
    """Stitches a detector's boxes across tiles."""

    def __init__(self, predictor: Predictor, scale_factor: float) -> None:
        self._threshold = predictor.threshold
        self._scene_margin = round(predictor.margin / scale_factor)
        self._stitcher = DetectionStitcher()

    def add_tile(self, tile: PaddedTile, outputs: TileOutputs) -> None:
        is_confident = outputs[TensorName.SCORES] >= self._threshold
        self._stitcher.add_detections(
            tile,
            outputs[TensorName.BOXES][is_confident],
            outputs[TensorName.SCORES][is_confident],
            outputs[TensorName.CLASSES][is_confident],
        )

    def pop_completed(
        self, class_index: int, tile: Window, is_last_row: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a class's shapes and scores that are complete after the row of `tile`."""
        next_top = np.inf if is_last_row else tile.bounds[3] - self._scene_margin
        boxes, scores = self._stitcher.pop_completed(class_index + 1, next_top)
        return shapely.box(*boxes.T), scores


class _PolygonCollector:
    """Merges a segmenter's polygons across tiles."""

    def __init__(self, predictor: Predictor, scale_factor: float) -> None:
        self._scale_factor = scale_factor
        self._polygonizers = [Polygonizer(predictor.threshold) for _ in predictor.manifest.classes]

    def add_tile(self, tile: PaddedTile, outputs: TileOutputs) -> None:
        window = _to_map_window(tile.tile, self._scale_factor)
        planes = _crop_margin(outputs[TensorName.PROBABILITY], tile, self._scale_factor)
        for polygonizer, plane in zip(self._polygonizers, planes, strict=True):
            polygonizer.add_tile(plane, window.col, window.row)

    def pop_completed(
        self, class_index: int, tile: Window, is_last_row: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a class's shapes and scores that are complete after the row of `tile`."""
        next_top = np.inf if is_last_row else _to_map_window(tile, self._scale_factor).bounds[3]
        shapes, scores = self._polygonizers[class_index].pop_completed(next_top)
        pixel_size = 1 / self._scale_factor
        return shapely.transform(shapes, lambda points: points * pixel_size), scores


def predict_scene(
    predictor: Predictor, scene: Scene, map_names: Sequence[MapName]
) -> Iterator[TilePrediction]:
    """Yield one prediction for each tile of `scene`, in row-major order."""
    grid = scene.get_grid(predictor.native_tile_size)
    scale_factor = MapLayout.from_scene(scene, predictor).scale_factor
    collector_class = _BoxCollector if predictor.model.is_detector else _PolygonCollector
    collector = collector_class(predictor, scale_factor)
    with open_scene(scene) as reader:
        tiles = (
            PaddedTile.from_reader(
                reader, scene, grid.get_window(index), predictor.margin, scale_factor
            )
            for index in range(len(grid))
        )
        for completed_count, (tile, outputs) in enumerate(predictor.predict_tiles(tiles), 1):
            prediction = TilePrediction(completed_count, _to_map_window(tile.tile, scale_factor))
            if outputs:
                collector.add_tile(tile, outputs)
                for map_name in map_names:
                    planes = compute_tile_map(predictor, tile, outputs, map_name)
                    prediction.maps[map_name] = _crop_margin(planes, tile, scale_factor)
            if completed_count % grid.column_count == 0:
                is_last_row = completed_count == len(grid)
                for class_index, class_name in enumerate(predictor.manifest.classes):
                    shapes, scores = collector.pop_completed(class_index, tile.tile, is_last_row)
                    shapes = clip_to_scene(shapes, scene.width, scene.height)
                    prediction.add_objects(class_name, shapes, scores)
            yield prediction


def compute_tile_map(
    predictor: Predictor, tile: PaddedTile, outputs: TileOutputs, map_name: MapName
) -> np.ndarray:
    """Return a map [classes, height, width] of `tile` and its margin, NaN at invalid pixels."""
    if predictor.model.is_detector:
        shape = (len(predictor.manifest.classes), *tile.image.valid.shape)
        planes = _rasterize_detections(outputs, _DETECTOR_OUTPUT_BY_MAP[map_name], shape)
    else:
        planes = outputs[_SEGMENTER_OUTPUT_BY_MAP[map_name]]
    return np.where(tile.image.valid, planes, np.nan)


def _to_map_window(window: Window, scale_factor: float) -> Window:
    col, row, width, height = (round(value * scale_factor) for value in window)
    return Window(col, row, max(1, width), max(1, height))


def _crop_margin(planes: np.ndarray, tile: PaddedTile, scale_factor: float) -> np.ndarray:
    """Crop `planes` to the tile's map window. If rounding omits a pixel, the edge is repeated."""
    col = round((tile.tile.col - tile.window.col) * scale_factor)
    row = round((tile.tile.row - tile.window.row) * scale_factor)
    _, _, width, height = _to_map_window(tile.tile, scale_factor)
    rows = planes.take(range(row, row + height), axis=1, mode="clip")
    return rows.take(range(col, col + width), axis=2, mode="clip")


def _rasterize_detections(
    outputs: TileOutputs, output_name: TensorName, shape: tuple[int, ...]
) -> np.ndarray:
    """Return, for each class and pixel, the maximum `output_name` of the boxes that contain it."""
    planes = np.zeros(shape, np.float32)
    boxes = outputs[TensorName.BOXES].round().astype(int)
    detections = zip(boxes, outputs[TensorName.CLASSES], outputs[output_name], strict=True)
    for (left, top, right, bottom), class_id, value in detections:
        box_pixels = planes[int(class_id) - 1, top:bottom, left:right]
        np.maximum(box_pixels, value, out=box_pixels)
    return planes
