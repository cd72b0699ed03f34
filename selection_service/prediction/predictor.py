"""Pipelined inference on padded tiles, with one pinned model version."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from enum import StrEnum

import numpy as np

from selection_service.scoring.detection_scan import extract_tile_detections
from selection_service.scoring.inference_client import InferenceClient, require_finite
from selection_service.scoring.model_metadata import ModelMetadata
from skysift_core.errors import IncompatibleModelError, MissingModelOutputError, require_range
from skysift_core.geometry.stitching import PaddedTile
from skysift_core.imagery.grid import compute_native_tile_size
from skysift_core.imagery.scene import Scene
from skysift_core.limits import INPUT_STRIDE
from skysift_core.models.manifest import ENCODER_MODEL_NAME
from skysift_core.models.tensor_contract import TensorName, get_missing_capability

_MAX_CONCURRENT_REQUESTS = 3
_DETECTOR_OUTPUTS = (
    TensorName.COUNT,
    TensorName.BOXES,
    TensorName.SCORES,
    TensorName.CLASSES,
    TensorName.ENTROPY,
)

type TileOutputs = dict[str, np.ndarray]
"""One tile's output tensors by name, without the batch dimension."""


class MapName(StrEnum):
    """The per-pixel maps that a prediction can include."""

    PROBABILITY = "probability"
    UNCERTAINTY = "uncertainty"


class Predictor:
    """Runs a trained model version on tiles.

    Attributes:
        threshold: The minimum probability or score of an object; the version's by default.
        tile_size: The model's tile size, in model pixels.
        native_tile_size: The same size before the model's scale is applied.
        margin: The context to read around each tile, in model pixels.

    Raises:
        IncompatibleModelError: The model has no manifest, or is the built-in encoder.
        MissingModelOutputError: `with_uncertainty` is set, and the segmenter has no dropout.
    """

    def __init__(
        self,
        inference: InferenceClient,
        model: ModelMetadata,
        threshold: float | None = None,
        with_uncertainty: bool = False,
    ) -> None:
        if model.manifest is None or model.name == ENCODER_MODEL_NAME:
            raise IncompatibleModelError(
                f"{model} does not declare its classes; "
                "use a model that Skysift trained or imported"
            )
        self._inference = inference
        self.model = model
        self.manifest = model.manifest
        self.threshold = model.threshold if threshold is None else threshold
        require_range("threshold", self.threshold, 0.001, 1)
        self.tile_size = self.manifest.tile_size
        self.native_tile_size = compute_native_tile_size(self.tile_size, self.manifest.scale)
        self._output_names: list[str]
        if model.is_detector:
            self.margin = model.get_margin(self.tile_size)
            self._output_names = list(_DETECTOR_OUTPUTS)
        else:
            self.margin = INPUT_STRIDE * max(1, self.tile_size // 8 // INPUT_STRIDE)
            self._output_names = [TensorName.PROBABILITY]
            if with_uncertainty:
                if capability := get_missing_capability(self.manifest, TensorName.VARIANCE):
                    raise MissingModelOutputError(
                        f"`uncertainty` requires a model with {capability}, and {model} has none; "
                        "omit it, or use another model"
                    )
                self._output_names.append(TensorName.VARIANCE)

    def get_scale_factor(self, scene: Scene) -> float:
        """Return the number of model pixels per pixel of `scene`."""
        return self.tile_size / scene.to_native_pixels(self.native_tile_size)

    def predict_tiles(
        self, tiles: Iterable[PaddedTile]
    ) -> Iterator[tuple[PaddedTile, TileOutputs | None]]:
        """Yield each tile in order with its outputs, or with None if it is blank.

        `tiles` is consumed lazily, so that reading overlaps with inference.
        """
        pending: deque[tuple[PaddedTile, Future[TileOutputs | None]]] = deque()
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS, "predict") as executor:
            for tile in tiles:
                pending.append((tile, executor.submit(self._predict_tile, tile)))
                if len(pending) > _MAX_CONCURRENT_REQUESTS:
                    oldest_tile, future = pending.popleft()
                    yield oldest_tile, future.result()
            for tile, future in pending:
                yield tile, future.result()

    def _predict_tile(self, tile: PaddedTile) -> TileOutputs | None:
        if tile.is_blank:
            return None
        pixels, valid = tile.image
        outputs = self._inference.infer(self.model, pixels[None], valid[None], self._output_names)
        if self.model.is_detector:
            return extract_tile_detections(self.model, outputs, 0)
        require_finite(self.model, outputs)
        return {name: values[0] for name, values in outputs.items()}
