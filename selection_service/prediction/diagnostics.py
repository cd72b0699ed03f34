"""Diagnostics of a batch: its picks' positions in embedding space, and their uncertainty maps."""

from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from selection_service.ledger.batches import get_finished_batch
from selection_service.ledger.database import Ledger
from selection_service.ledger.picks import load_picks
from selection_service.pool.tile_pool import TilePool
from selection_service.prediction.predictor import MapName, Predictor
from selection_service.prediction.scene_inference import compute_tile_map
from selection_service.scoring.detection_scan import DetectionScanner
from selection_service.scoring.inference_client import InferenceClient
from selection_service.scoring.scan import ScanContext
from selection_service.scoring.tile_scan import scan_tiles
from selection_service.strategies.region.acquisition import RegionGrowthConfig
from skysift_core.errors import FailedPreconditionError, UnreadableSceneError
from skysift_core.geometry.stitching import PaddedTile
from skysift_core.imagery.reader import open_scene
from skysift_core.models.manifest import ENCODER_MODEL_NAME
from skysift_core.models.tensor_contract import TensorName
from skysift_core.runtime.progress import ignore_progress

_MAX_TILES_PER_GROUP = 300
_MIN_PROJECTED_TILES = 3


class TileGroup(StrEnum):
    """The disjoint groups of tiles in an embedding projection."""

    FREE = "free"
    LABELLED = "labelled"
    PICKED = "picked"


class EmbeddingProjection(NamedTuple):
    """One group's sampled tiles, as `points` [tiles, 2] on the first two principal axes."""

    group: TileGroup
    points: np.ndarray


class BatchDiagnostics:
    """Runs the model version that selected a batch, or the built-in encoder if none did."""

    def __init__(
        self, ledger: Ledger, inference: InferenceClient, cache_directory: Path, batch_id: str
    ) -> None:
        with ledger.begin_read() as connection:
            outcome = get_finished_batch(connection, batch_id).outcome or {}
            pool = TilePool(connection)
            picks = load_picks(connection, batch_id=batch_id)
        self._scenes = {stored.id: stored.scene for stored in pool.scenes}
        self._picks = [pick for pick in picks if pick.scene_id in self._scenes]
        self._model = inference.get_model(outcome["model"] or ENCODER_MODEL_NAME)
        self._context = ScanContext(batch_id, pool, inference, cache_directory, ignore_progress)

    def project_embeddings(self) -> list[EmbeddingProjection]:
        """Return a joint PCA projection of a sample of each group; empty without embeddings."""
        if TensorName.EMBEDDING not in self._model.available_outputs or not self._picks:
            return []
        tiles_by_group = self._sample_tiles()
        sample = np.concatenate(list(tiles_by_group.values()))
        if self._model.is_detector:
            scanner = DetectionScanner(self._context, self._model, RegionGrowthConfig())
            scores = scanner.embed_tiles(sample)
        else:
            scores = scan_tiles(self._context, self._model, sample, [TensorName.EMBEDDING], "")
        if len(scores.tiles) < _MIN_PROJECTED_TILES:
            return []
        embeddings = scores.values[TensorName.EMBEDDING]
        centred = embeddings - embeddings.mean(axis=0)
        principal_axes = np.linalg.svd(centred, full_matrices=False).Vh[:2]
        points = centred @ principal_axes.T
        return [
            EmbeddingProjection(group, points[np.isin(scores.tiles, tiles)])
            for group, tiles in tiles_by_group.items()
        ]

    def compute_uncertainty_maps(self, pick_count: int) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the id and the uncertainty map [height, width] of the first `pick_count` picks.

        A map covers the pick's chip at the model's resolution, and is the maximum over classes.
        Blank and unreadable chips are skipped, and a model without uncertainty yields nothing.
        """
        try:
            predictor = Predictor(self._context.inference, self._model, with_uncertainty=True)
        except FailedPreconditionError:
            return
        for pick in self._picks[:pick_count]:
            scene = self._scenes[pick.scene_id]
            try:
                with open_scene(scene) as reader:
                    image = reader.read_window(pick.chip, predictor.get_scale_factor(scene))
            except UnreadableSceneError:
                continue
            for tile, outputs in predictor.predict_tiles([PaddedTile(pick.area, pick.chip, image)]):
                if outputs:
                    planes = compute_tile_map(predictor, tile, outputs, MapName.UNCERTAINTY)
                    yield pick.id, np.nan_to_num(planes).max(axis=0)

    def _sample_tiles(self) -> dict[TileGroup, np.ndarray]:
        """Return a deterministic sample of the tile indices in each group."""
        pool = self._context.pool
        picked_tiles = np.unique(
            [pool.find_overlapping_tiles(pick.scene_id, pick.area)[0] for pick in self._picks]
        )
        tiles_by_group = {
            TileGroup.FREE: np.setdiff1d(pool.free_tiles, picked_tiles),
            TileGroup.LABELLED: np.setdiff1d(pool.covered_tiles, picked_tiles),
            TileGroup.PICKED: picked_tiles,
        }
        rng = np.random.default_rng(0)
        return {
            group: rng.choice(tiles, min(_MAX_TILES_PER_GROUP, len(tiles)), replace=False)
            for group, tiles in tiles_by_group.items()
        }
