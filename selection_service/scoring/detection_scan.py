"""Runs a detector over tiles. Each tile's RoI features are reduced on arrival, then discarded."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np

from selection_service.scoring.detection_cache import CachedDetections, TileRecord, write_records
from selection_service.scoring.inference_client import InferenceClient, require_finite
from selection_service.scoring.model_metadata import ModelMetadata
from selection_service.scoring.scan import COST, Scan, ScanContext, Scores
from selection_service.scoring.shards import ShardScorer
from selection_service.strategies.region.acquisition import (
    RegionGrowthConfig,
    build_detection_scorer,
)
from selection_service.strategies.region.detections import (
    MAX_DETECTIONS_PER_IMAGE,
    ROW_DTYPE,
    reduce_detections,
)
from selection_service.strategies.registry import AcquisitionFunction
from skysift_core.errors import InvalidModelOutputError
from skysift_core.geometry.stitching import PaddedTile
from skysift_core.imagery.grid import Window
from skysift_core.imagery.reader import SceneReader
from skysift_core.imagery.scene import Scene
from skysift_core.models.tensor_contract import PER_DETECTION_OUTPUTS, TensorName

# The shape of an output for one detection, where -1 is any size. Other outputs are scalars.
_DETECTION_SHAPES: dict[str, tuple[int, ...]] = {
    TensorName.BOXES: (4,),
    TensorName.FEATURES: (-1,),
    TensorName.CLASS_PROBABILITIES: (-1,),
}

type _RecordsByWindow = dict[int, TileRecord]
"""The record of each tile that is not blank, by the index of its window in one request."""


class DetectionScanner:
    """Scores tiles with a detector.

    It requests every score whatever the strategy, so that any other strategy finds them cached.
    """

    def __init__(
        self, context: ScanContext, model: ModelMetadata, growth: RegionGrowthConfig
    ) -> None:
        self.context = context
        self.model = model
        self.growth = growth
        detector_config = model.manifest.detector if model.manifest else None
        model_directory = context.resolve_cache_directory(
            model,
            context.pool.settings.tile_size,
            row=ROW_DTYPE.descr,
            layout=asdict(detector_config) if detector_config else None,
            threshold=model.threshold,
            **asdict(growth),
        )
        self.cache_directory = model_directory / "DETECTIONS"
        outputs = {*PER_DETECTION_OUTPUTS, TensorName.COUNT, TensorName.EMBEDDING}
        if model.outputs.keys() >= {TensorName.ENTROPY, TensorName.CLASSES}:
            outputs.remove(TensorName.CLASS_PROBABILITIES)  # It is only used to derive those two.
        self.outputs = sorted(name for name in model.outputs if name in outputs)

    def detect_objects(self, tiles: np.ndarray, stage: str) -> tuple[np.ndarray, CachedDetections]:
        """Return the usable `tiles` in ascending order, and their detections."""
        scan = _DetectionScan(self, np.sort(tiles), stage)
        cache = CachedDetections(self.cache_directory, scan.keys)
        readable_mask = scan.score_missing_rows(cache.cached_mask)
        if not cache.cached_mask.all():
            cache = CachedDetections(self.cache_directory, scan.keys)
        usable_mask = cache.usable_mask & readable_mask
        cache.retain_tiles(usable_mask)
        return scan.tiles[usable_mask], cache

    def embed_tiles(self, tiles: np.ndarray) -> Scores:
        """Return the EMBEDDING output of those `tiles` that are readable and not blank."""
        tiles, cache = self.detect_objects(tiles, stage="")
        return Scores(tiles, {TensorName.EMBEDDING: _load_embeddings(cache, len(tiles))})

    def score_tiles(
        self,
        acquisition: AcquisitionFunction,
        tiles: np.ndarray,
        outputs: Sequence[str],
        stage: str,
    ) -> Scores:
        """Return `outputs` for the usable `tiles`: any of EMBEDDING, UNCERTAINTY and COST.

        UNCERTAINTY is the mean `acquisition` score of a tile's detections, or NaN if it has none.
        """
        tiles, cache = self.detect_objects(tiles, stage)
        values = {name: np.empty((len(tiles), 1)) for name in outputs}
        if COST in outputs or TensorName.UNCERTAINTY in outputs:
            scorer = build_detection_scorer(
                acquisition, (detections.rows for _, detections in cache.iterate_chunks())
            )
            for indices, detections in cache.iterate_chunks():
                if COST in outputs:
                    values[COST][indices, 0] = detections.compute_image_costs()
                if TensorName.UNCERTAINTY in outputs:
                    means = detections.compute_image_means(scorer(detections.rows))
                    values[TensorName.UNCERTAINTY][indices, 0] = means
        if TensorName.EMBEDDING in outputs:
            values[TensorName.EMBEDDING] = _load_embeddings(cache, len(tiles))
        return Scores(tiles, values)


def _load_embeddings(cache: CachedDetections, tile_count: int) -> np.ndarray:
    embeddings = np.empty((0, 1), np.float32)
    for indices, chunk in cache.iterate_embeddings():
        if not len(embeddings):  # The first chunk determines the width.
            embeddings = np.empty((tile_count, chunk.shape[1]), np.float32)
        embeddings[indices] = chunk
    return embeddings


@dataclass
class _DetectionShardScorer(ShardScorer[_RecordsByWindow]):
    model: ModelMetadata
    outputs: list[str]
    growth: RegionGrowthConfig
    max_tiles_per_request = 16  # Even a small tile can have megabytes of RoI features.

    def score_windows(
        self, inference: InferenceClient, reader: SceneReader, scene: Scene, windows: list[Window]
    ) -> _RecordsByWindow:
        native_size = scene.to_native_pixels(self.native_tile_size)
        margin = self.model.get_margin(self.tile_size)
        # Margins are clipped at the scene's edges, and one request holds images of one shape.
        tiles_by_shape: dict[tuple[int, ...], dict[int, PaddedTile]] = defaultdict(dict)
        for window_index, window in enumerate(windows):
            padded_tile = PaddedTile.from_reader(
                reader, scene, window, margin, self.tile_size / native_size
            )
            if not padded_tile.is_blank:
                tiles_by_shape[padded_tile.image.valid.shape][window_index] = padded_tile

        records = {}
        for padded_tiles in tiles_by_shape.values():
            pixels = np.stack([tile.image.pixels for tile in padded_tiles.values()])
            valid = np.stack([tile.image.valid for tile in padded_tiles.values()])
            batch_outputs = inference.infer(self.model, pixels, valid, self.outputs)
            for batch_index, (window_index, padded_tile) in enumerate(padded_tiles.items()):
                outputs = extract_tile_detections(self.model, batch_outputs, batch_index)
                records[window_index] = self._build_record(outputs, padded_tile, native_size)
        return records

    def _build_record(
        self, outputs: dict[str, np.ndarray], padded_tile: PaddedTile, native_size: int
    ) -> TileRecord:
        outputs[TensorName.BOXES] = padded_tile.transform_boxes_to_scene(outputs[TensorName.BOXES])
        detections = reduce_detections(
            outputs, padded_tile.tile, (native_size, native_size), self.model.threshold, self.growth
        )
        return TileRecord(detections, outputs.get(TensorName.EMBEDDING, np.empty(0)).ravel())


class _DetectionScan(Scan[_RecordsByWindow]):
    max_tiles_per_file = 512

    def __init__(self, scanner: DetectionScanner, tiles: np.ndarray, stage: str) -> None:
        settings = scanner.context.pool.settings
        scorer = _DetectionShardScorer(
            tile_size=settings.tile_size,
            native_tile_size=settings.native_tile_size,
            model=scanner.model,
            outputs=scanner.outputs,
            growth=scanner.growth,
        )
        super().__init__(scanner.context, tiles, scorer, stage)
        self._cache_directory = scanner.cache_directory
        self._records_by_row: dict[int, TileRecord] = {}

    def store_result(self, rows: np.ndarray, result: _RecordsByWindow) -> None:
        self._records_by_row.update({rows[index]: record for index, record in result.items()})

    def save_rows(self, rows: np.ndarray) -> None:
        records = [self._records_by_row.pop(row, None) for row in rows]
        write_records(self._cache_directory, self.keys[rows], records)


def extract_tile_detections(
    model: ModelMetadata, batch_outputs: dict[str, np.ndarray], index: int
) -> dict[str, np.ndarray]:
    """Return the outputs for the tile at `index` of a detector's response, without padding.

    Raises:
        InvalidModelOutputError: An output has the wrong shape, or a value that is not finite.
    """
    outputs = {name: values[index] for name, values in batch_outputs.items()}
    count = outputs.pop(TensorName.COUNT).ravel()[0]
    for name in outputs.keys() & PER_DETECTION_OUTPUTS:
        outputs[name] = _remove_padding(model, name, outputs[name], count)
    require_finite(model, outputs)
    return outputs


def _remove_padding(
    model: ModelMetadata, name: str, values: np.ndarray, count: float
) -> np.ndarray:
    expected_shape = _DETECTION_SHAPES.get(name, ())
    if not expected_shape and values.shape[1:] == (1,):
        values = values[:, 0]
    has_expected_rank = values.ndim == 1 + len(expected_shape)
    has_expected_shape = has_expected_rank and expected_shape in ((-1,), values.shape[1:])
    if not has_expected_shape or not 0 <= count <= min(len(values), MAX_DETECTIONS_PER_IMAGE):
        shape_text = ", ".join(map(str, ["detections", *expected_shape]))
        raise InvalidModelOutputError(
            f"model {model} returned {name} as {list(values.shape)} for a tile with a COUNT of "
            f"{count:g}; return [{shape_text}], with at most {MAX_DETECTIONS_PER_IMAGE:,} "
            "detections"
        )
    return values[: int(count)]
