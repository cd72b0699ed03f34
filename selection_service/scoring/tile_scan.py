"""Scores whole tiles with a segmentation model or the pretrained encoder."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from selection_service.scoring.cache import read_values_into, write_values
from selection_service.scoring.inference_client import InferenceClient, require_finite
from selection_service.scoring.model_metadata import ModelMetadata
from selection_service.scoring.scan import Scan, ScanContext, Scores
from selection_service.scoring.shards import ShardScorer
from skysift_core.errors import InvalidModelOutputError
from skysift_core.imagery.display import convert_to_rgb
from skysift_core.imagery.grid import Window
from skysift_core.imagery.reader import SceneReader
from skysift_core.imagery.scene import Scene
from skysift_core.models.manifest import ENCODER_MANIFEST, ENCODER_MODEL_NAME


def scan_tiles(
    context: ScanContext,
    model: ModelMetadata | None,
    tiles: np.ndarray,
    outputs: Sequence[str],
    stage: str,
) -> Scores:
    """Return the `outputs` of `model` for the usable `tiles`: readable, and not blank.

    With no `model` or no `outputs`, it only finds the usable tiles. `stage` labels its progress.
    """
    return _TileScan(context, model, np.sort(tiles), outputs, stage).run()


class _TileResult(NamedTuple):
    usable_mask: np.ndarray
    outputs: dict[str, np.ndarray]
    """Each output, for the usable tiles only."""


@dataclass
class _TileScorer(ShardScorer[_TileResult]):
    model: ModelMetadata | None
    outputs: Sequence[str]

    def score_windows(
        self, inference: InferenceClient, reader: SceneReader, scene: Scene, windows: list[Window]
    ) -> _TileResult:
        native_size = scene.to_native_pixels(self.native_tile_size)
        tiles = [reader.read_tile(window, native_size, self.tile_size) for window in windows]
        usable_mask = np.array([not tile.is_blank for tile in tiles])
        if not (self.model and self.outputs and usable_mask.any()):
            return _TileResult(usable_mask, {})
        tiles = list(compress(tiles, usable_mask))
        is_encoder = self.model.name == ENCODER_MODEL_NAME
        pixels = np.stack([convert_to_rgb(tile) if is_encoder else tile.pixels for tile in tiles])
        valid = np.stack([tile.valid for tile in tiles])
        outputs = inference.infer(self.model, pixels, valid, self.outputs)
        require_finite(self.model, outputs)
        return _TileResult(usable_mask, outputs)


class _TileScan(Scan[_TileResult]):
    def __init__(
        self,
        context: ScanContext,
        model: ModelMetadata | None,
        tiles: np.ndarray,
        outputs: Sequence[str],
        stage: str,
    ) -> None:
        tile_size = context.pool.settings.tile_size
        if model and model.name == ENCODER_MODEL_NAME:
            tile_size = min(tile_size, ENCODER_MANIFEST.tile_size)
        scorer = _TileScorer(tile_size, context.pool.settings.native_tile_size, model, outputs)
        super().__init__(context, tiles, scorer, stage)
        self._usable_mask = np.zeros(len(tiles), bool)
        self._values: dict[str, np.ndarray] = {}
        if model:
            self._cache_directory = context.resolve_cache_directory(model, tile_size)
            for name in outputs:
                shape = model.outputs[name]
                if any(size < 1 for size in shape):
                    raise InvalidModelOutputError(
                        f"model {model} declares {name} as {shape}; give it a fixed shape"
                    )
                # NaN marks a blank tile, here and in the cache.
                self._values[name] = np.full((len(tiles), math.prod(shape)), np.nan, np.float32)

    def run(self) -> Scores:
        # With no outputs nothing is cached, and every tile is read to see whether it is blank.
        cached_mask = np.full(len(self.tiles), bool(self._values))
        for name, values in self._values.items():
            cached_mask &= read_values_into(self._cache_directory / name, self.keys, values)
            self._usable_mask = cached_mask & ~np.isnan(values[:, 0])
        readable_mask = self.score_missing_rows(cached_mask)
        usable_mask = self._usable_mask & readable_mask
        scores = Scores(self.tiles, self._values)
        return scores if usable_mask.all() else scores.take_rows(usable_mask)

    def store_result(self, rows: np.ndarray, result: _TileResult) -> None:
        self._usable_mask[rows] = result.usable_mask
        for name, values in result.outputs.items():
            self._values[name][rows[result.usable_mask]] = values.reshape(len(values), -1)

    def save_rows(self, rows: np.ndarray) -> None:
        for name, values in self._values.items():
            write_values(self._cache_directory / name, self.keys[rows], values[rows])
