"""Names, shapes and limits of the KServe v2 input and output tensors of Skysift's models."""

from collections.abc import Sequence
from enum import StrEnum

import numpy as np

from skysift_core.models.manifest import ENCODER_TASK, Manifest


class TensorName(StrEnum):
    """The inputs and outputs of Skysift's models. `get_output_shapes` gives the output shapes."""

    IMAGE = "IMAGE"
    VALID = "VALID"
    RESPONSE = "RESPONSE"
    EMBEDDING = "EMBEDDING"
    UNCERTAINTY = "UNCERTAINTY"
    INSTABILITY = "INSTABILITY"
    PROBABILITY = "PROBABILITY"
    VARIANCE = "VARIANCE"
    SAMPLES = "SAMPLES"
    COUNT = "COUNT"
    BOXES = "BOXES"
    CLASSES = "CLASSES"
    SCORES = "SCORES"
    CLASS_PROBABILITIES = "CLASS_PROBABILITIES"
    FEATURES = "FEATURES"
    ENTROPY = "ENTROPY"
    DISAGREEMENT = "DISAGREEMENT"
    LABELEDNESS = "LABELEDNESS"


DEFAULT_PASSES = 10
"""The default number of Monte Carlo dropout passes."""
MAX_PASSES = 256
MAX_BATCH_SIZE = 1024
"""The maximum number of tiles in one request."""
MAX_TILE_SIZE = 2048
MAX_IMAGE_SIZE = MAX_TILE_SIZE * 3 // 2
"""The maximum height and width of an input: the largest tile with its margins."""
SHARED_MEMORY_DIRECTORY = "/dev/shm"
SHARED_MEMORY_PREFIX = "skysift-"

MONTE_CARLO_OUTPUTS = frozenset(
    {TensorName.UNCERTAINTY, TensorName.VARIANCE, TensorName.SAMPLES, TensorName.DISAGREEMENT}
)
"""The outputs that are computed from dropout passes."""
INTEGER_OUTPUTS = frozenset({TensorName.COUNT, TensorName.CLASSES})
"""The INT32 outputs. All other outputs are FP32."""
PER_DETECTION_OUTPUTS = frozenset(
    {
        TensorName.BOXES,
        TensorName.CLASSES,
        TensorName.SCORES,
        TensorName.CLASS_PROBABILITIES,
        TensorName.FEATURES,
        TensorName.ENTROPY,
        TensorName.DISAGREEMENT,
        TensorName.LABELEDNESS,
    }
)
"""The outputs with one row per detection. Rows beyond a tile's COUNT are padding."""


def get_output_shapes(
    manifest: Manifest,
    height: int = -1,
    width: int = -1,
    pass_count: int = -1,
    detection_count: int = -1,
) -> dict[TensorName, list[int]]:
    """Return the shape of each output for one tile, with -1 for a variable dimension."""
    if manifest.task == ENCODER_TASK:
        return {TensorName.EMBEDDING: [512]}
    if config := manifest.detector:
        return {
            TensorName.COUNT: [],
            TensorName.BOXES: [detection_count, 4],
            TensorName.CLASSES: [detection_count],
            TensorName.SCORES: [detection_count],
            TensorName.CLASS_PROBABILITIES: [detection_count, 1 + len(manifest.classes)],
            TensorName.FEATURES: [detection_count, config.head_widths[-1]],
            TensorName.ENTROPY: [detection_count],
            TensorName.DISAGREEMENT: [detection_count],
            TensorName.LABELEDNESS: [detection_count],
            TensorName.EMBEDDING: [config.channels],
        }
    map_shape = [len(manifest.classes), height, width]
    return {
        TensorName.RESPONSE: [],
        TensorName.EMBEDDING: [128],
        TensorName.UNCERTAINTY: [],
        TensorName.INSTABILITY: [],
        TensorName.PROBABILITY: map_shape,
        TensorName.VARIANCE: map_shape,
        TensorName.SAMPLES: [pass_count, *map_shape],
    }


def get_missing_capability(manifest: Manifest, output_name: str) -> str | None:
    """Describe the component that the model lacks to compute an output of its task, if any."""
    if output_name in MONTE_CARLO_OUTPUTS and not manifest.dropout:
        return "dropout"
    if output_name == TensorName.LABELEDNESS and not (manifest.detector and manifest.detector.dmal):
        return "a labeledness head (trained with `dmal`)"
    return None


def concatenate_padded(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate along axis 0, zero-padding every other axis to its maximum length.

    A single array is returned without a copy.
    """
    if len(arrays) == 1:
        return arrays[0]
    max_shape = np.max([array.shape for array in arrays], axis=0)
    result = np.zeros((sum(map(len, arrays)), *max_shape[1:]), arrays[0].dtype)
    start = 0
    for array in arrays:
        result[(slice(start, start + len(array)), *map(slice, array.shape[1:]))] = array
        start += len(array)
    return result
