"""Scores the tiles that are not cached, on several threads so that reading overlaps inference."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from prometheus_client import Counter

from selection_service.pool.tile_pool import TilePool
from selection_service.scoring.cache import compute_scene_key, resolve_cache_directory
from selection_service.scoring.dask_backend import DaskBackend
from selection_service.scoring.inference_client import MONTE_CARLO_PARAMETERS, InferenceClient
from selection_service.scoring.model_metadata import ModelMetadata
from selection_service.scoring.shards import ShardPart, ShardScorer, score_shard
from skysift_core.errors import UnreadableSceneError
from skysift_core.imagery.rasters import require_regular_file
from skysift_core.imagery.reader import require_unchanged_scene
from skysift_core.imagery.scene import Scene
from skysift_core.imagery.storage import map_paths
from skysift_core.imagery.vrt import is_mosaic
from skysift_core.runtime.cancellation import is_request_active
from skysift_core.runtime.cpu_count import count_usable_cores
from skysift_core.runtime.logging_config import request_id
from skysift_core.runtime.progress import ProgressCallback

COST = "COST"
"""The name of a derived output of a detection scan: the number of predicted objects in a tile."""

_LOCAL_THREAD_COUNT = min(max(4, count_usable_cores()), 16)
_MAX_TILES_PER_SHARD = 1024
_FLUSH_INTERVAL_SECONDS = 15

_CACHED_TILES = Counter("skysift_scan_cached_tiles", "Tiles whose scores a scan found cached.")
_READ_TILES = Counter("skysift_scan_read_tiles", "Tiles that a scan had to read.")

type _ShardRunner[Result] = Callable[
    [ShardScorer[Result], Scene, np.ndarray], Iterable[ShardPart[Result]]
]


@dataclass
class Scores:
    """Usable `tiles` [n], and each output's `values` [n, width]. A scan sorts them by tile."""

    tiles: np.ndarray
    values: dict[str, np.ndarray]

    def take_rows(self, rows: np.ndarray) -> Scores:
        """Return the scores at `rows`, which are indices or a boolean mask."""
        return Scores(self.tiles[rows], {name: array[rows] for name, array in self.values.items()})


@dataclass
class ScanContext:
    """The state that all scans of one selection share."""

    batch_id: str
    pool: TilePool
    inference: InferenceClient
    cache_root: Path
    progress: ProgressCallback
    cluster: DaskBackend | None = None
    scene_errors: dict[str, str] = field(default_factory=dict)
    """The error message for each unreadable scene that was skipped, by its path."""

    def resolve_cache_directory(
        self, model: ModelMetadata, tile_size: int, **settings: Any
    ) -> Path:
        """Return the directory for the outputs of `model` at `tile_size`, under `settings`."""
        # An external model can change under the same name, so its scores are valid for one batch.
        identity = model.manifest.content_hash if model.manifest else f"{model} {self.batch_id}"
        # These keys are hashed into the directory name, so renaming one invalidates every cache.
        tiling = {"model": identity, "size": tile_size, "span": self.pool.settings.native_tile_size}
        return resolve_cache_directory(self.cache_root, tiling | MONTE_CARLO_PARAMETERS | settings)


class Scan[Result](ABC):
    """One pass of `scorer` over the ascending `tiles`. A row is an index into `tiles`."""

    max_tiles_per_file: ClassVar[int] = 100_000

    def __init__(
        self, context: ScanContext, tiles: np.ndarray, scorer: ShardScorer[Result], stage: str
    ) -> None:
        self.context = context
        self.tiles = tiles
        self.keys = self._compute_tile_keys()
        """The cache key of each tile, or -1 if its scene is unreadable."""
        self._scorer = scorer
        self._stage = stage
        self._lock = threading.Lock()
        self._stop_event = threading.Event()
        self._unsaved_rows: list[np.ndarray] = []
        self._last_flush_time = time.monotonic()
        self._scored_count = self._saved_count = self._total_count = 0

    @abstractmethod
    def store_result(self, rows: np.ndarray, result: Result) -> None:
        """Keep the scorer's `result` for `rows` in memory."""

    @abstractmethod
    def save_rows(self, rows: np.ndarray) -> None:
        """Write the stored results of `rows` to the cache."""

    def score_missing_rows(self, cached_mask: np.ndarray) -> np.ndarray:
        """Score and cache the rows outside `cached_mask`; return the mask of readable rows."""
        _CACHED_TILES.inc(int(cached_mask.sum()))
        missing_mask = ~cached_mask & (self.keys >= 0)
        self._total_count = int(missing_mask.sum())
        if self._total_count and self.context.cluster:
            with self.context.cluster.open_session() as session:
                run_remotely = partial(session.score_shard, self._poll_active)
                self._run_shards(missing_mask, run_remotely, session.max_shards_in_flight)
        elif self._total_count:
            run_locally = partial(score_shard, self.context.inference)
            self._run_shards(missing_mask, run_locally, _LOCAL_THREAD_COUNT)
        readable_mask = np.ones(len(self.tiles), bool)
        for stored_scene, rows, _ in self.context.pool.group_by_scene(self.tiles):
            readable_mask[rows] = stored_scene.scene.path not in self.context.scene_errors
        return readable_mask

    def _compute_tile_keys(self) -> np.ndarray:
        keys = np.full(len(self.tiles), -1)
        groups = list(self.context.pool.group_by_scene(self.tiles))
        scenes = {stored_scene.scene.path: stored_scene.scene for stored_scene, _, _ in groups}
        scene_keys = map_paths(self._try_compute_scene_key, scenes)
        for scene_key, (_, rows, grid_indices) in zip(scene_keys, groups, strict=True):
            if scene_key is not None:
                keys[rows] = scene_key + grid_indices
        return keys

    def _try_compute_scene_key(self, scene: Scene) -> int | None:
        try:
            # Any other scene that has changed gets a new key, and is then checked when it opens.
            if is_mosaic(scene.path):
                require_unchanged_scene(scene)
            require_regular_file(scene.path)
            return compute_scene_key(scene)
        except UnreadableSceneError as error:
            message = str(error)
        except OSError as error:
            message = f"{scene.path} cannot be read ({error.strerror})"
        self.context.scene_errors[scene.path] = message
        return None

    def _run_shards(
        self, missing_mask: np.ndarray, runner: _ShardRunner[Result], thread_count: int
    ) -> None:
        # Even one scene is split into several shards, so that one is read during another's request.
        shard_size = min(_MAX_TILES_PER_SHARD, -(-self._total_count // thread_count))
        shards = self._split_into_shards(missing_mask, shard_size)
        with ThreadPoolExecutor(
            thread_count, "scan", initializer=request_id.set, initargs=(request_id.get(),)
        ) as executor:
            try:
                futures = [executor.submit(self._run_shard, runner, *shard) for shard in shards]
                for future in as_completed(futures):
                    future.result()
            finally:
                self._stop_event.set()
                executor.shutdown(cancel_futures=True)
                self._flush_rows()

    def _split_into_shards(
        self, missing_mask: np.ndarray, shard_size: int
    ) -> Iterator[tuple[Scene, np.ndarray, np.ndarray]]:
        """Yield the scene, the rows and the grid indices of each shard."""
        for stored_scene, rows, grid_indices in self.context.pool.group_by_scene(self.tiles):
            missing_offsets = np.flatnonzero(missing_mask[rows])
            for start in range(0, len(missing_offsets), shard_size):
                offsets = missing_offsets[start : start + shard_size]
                yield stored_scene.scene, rows.start + offsets, grid_indices[offsets]

    def _run_shard(
        self, runner: _ShardRunner[Result], scene: Scene, rows: np.ndarray, grid_indices: np.ndarray
    ) -> None:
        is_request_active.set(self._poll_active)
        try:
            for part, result in runner(self._scorer, scene, grid_indices):
                self.store_result(rows[part], result)
                self._record_scored_rows(rows[part])
                if self._stop_event.is_set():
                    return
        except UnreadableSceneError as error:
            self.context.scene_errors[scene.path] = str(error)

    def _poll_active(self) -> bool:
        """Report progress, which raises on cancellation, and return whether the scan continues."""
        self.context.progress(self._stage, self._scored_count, self._total_count)
        return not self._stop_event.is_set()

    def _record_scored_rows(self, rows: np.ndarray) -> None:
        with self._lock:
            _READ_TILES.inc(len(rows))
            self._unsaved_rows.append(rows)
            self._scored_count += len(rows)
            is_file_full = self._scored_count - self._saved_count >= self.max_tiles_per_file
            if is_file_full or time.monotonic() - self._last_flush_time > _FLUSH_INTERVAL_SECONDS:
                self._flush_rows()
            self.context.progress(self._stage, self._scored_count, self._total_count)

    def _flush_rows(self) -> None:
        if self._unsaved_rows:
            self.save_rows(np.concatenate(self._unsaved_rows))
        self._unsaved_rows = []
        self._saved_count = self._scored_count
        self._last_flush_time = time.monotonic()
