"""The unit of work of a scan: tiles of one scene, scored locally or on a Dask worker."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from selection_service.scoring.inference_client import InferenceClient
from skysift_core.imagery.grid import Window
from skysift_core.imagery.reader import SceneReader, open_scene
from skysift_core.imagery.scene import Scene
from skysift_core.models.tensor_contract import MAX_BATCH_SIZE

_SMALL_REQUEST_PIXELS = 4 * 512 * 512
_LARGE_REQUEST_PIXELS = 16 * 512 * 512
# A service that answers a small request in this time has a GPU, which needs large ones to be full.
_FAST_RESPONSE_SECONDS = 0.15

type ShardPart[Result] = tuple[slice, Result]
"""The slice of a shard's tiles that one request covered, and the scorer's result for them."""


@dataclass
class ShardScorer[Result](ABC):
    """Reads and scores the tiles of a shard. It and its results must be picklable, for Dask."""

    tile_size: int
    """The size of a tile in the model's input, in pixels."""
    native_tile_size: int
    """The size of a tile before it is resampled, as in `Settings.native_tile_size`."""
    is_service_fast: bool = field(default=False, init=False)
    max_tiles_per_request: ClassVar[int] = MAX_BATCH_SIZE

    @abstractmethod
    def score_windows(
        self, inference: InferenceClient, reader: SceneReader, scene: Scene, windows: list[Window]
    ) -> Result:
        """Read and score the tiles at `windows`. Several threads call this concurrently."""


def score_shard[Result](
    inference: InferenceClient, scorer: ShardScorer[Result], scene: Scene, grid_indices: np.ndarray
) -> Iterator[ShardPart[Result]]:
    """Score the tiles at `grid_indices` of `scene`, in requests sized to the service's latency."""
    grid = scene.get_grid(scorer.native_tile_size)
    small_count, large_count = (
        min(scorer.max_tiles_per_request, max(1, pixel_count // scorer.tile_size**2))
        for pixel_count in (_SMALL_REQUEST_PIXELS, _LARGE_REQUEST_PIXELS)
    )
    start = 0
    with open_scene(scene) as reader:
        while start < len(grid_indices):
            start_time = time.monotonic()
            part = slice(start, start + (large_count if scorer.is_service_fast else small_count))
            windows = list(map(grid.get_window, grid_indices[part]))
            result = scorer.score_windows(inference, reader, scene, windows)
            if len(windows) >= small_count:
                seconds_per_tile = (time.monotonic() - start_time) / len(windows)
                scorer.is_service_fast = seconds_per_tile * small_count < _FAST_RESPONSE_SECONDS
            yield part, result
            start = part.stop
