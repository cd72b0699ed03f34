"""Validation of KServe v2 inference requests, and decoding of their tensors into arrays."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype

from inference_service.shared_memory import SharedMemoryRegion, SharedMemoryRegistry
from skysift_core.errors import (
    InvalidTensorError,
    LimitExceededError,
    MalformedRequestError,
    MissingModelOutputError,
    require_range,
)
from skysift_core.limits import MAX_SEED
from skysift_core.models.detector_config import MAX_DETECTIONS
from skysift_core.models.manifest import Manifest
from skysift_core.models.tensor_contract import (
    DEFAULT_PASSES,
    MAX_BATCH_SIZE,
    MAX_IMAGE_SIZE,
    MAX_PASSES,
    PER_DETECTION_OUTPUTS,
    TensorName,
    get_missing_capability,
    get_output_shapes,
)

MAX_MESSAGE_BYTES = 1 << 30

_OUTPUT_ELEMENT_BYTES = 4  # Every output is FP32 or INT32.
# These outputs are large or slow, so they are computed only if a request names them.
_NON_DEFAULT_OUTPUTS = (
    TensorName.INSTABILITY,
    TensorName.PROBABILITY,
    TensorName.VARIANCE,
    TensorName.SAMPLES,
    TensorName.FEATURES,
)
# The field of InferTensorContents for each numpy kind, followed by the item size for floats.
_CONTENTS_FIELD_BY_KIND = {
    "b": "bool_contents",
    "u": "uint_contents",
    "i": "int_contents",
    "f4": "fp32_contents",
    "f8": "fp64_contents",
}


@dataclass(frozen=True)
class BatchKey:
    """The computation that a request specifies. Requests with equal keys can share a batch."""

    output_names: tuple[TensorName, ...]
    pass_count: int
    seed: int
    height: int
    width: int


@dataclass(frozen=True)
class InferenceRequest:
    """A validated request."""

    batch_key: BatchKey
    image: np.ndarray
    """[tile_count, bands, height, width]."""
    valid: np.ndarray | None
    """[tile_count, height, width], or None if all pixels are valid."""
    bytes_per_tile: int
    """The size of one tile's image, plus the maximum size of its outputs."""


class SharedMemorySlice(NamedTuple):
    """The location of a tensor in a shared-memory region."""

    region: SharedMemoryRegion
    offset: int
    size_bytes: int


def get_shared_memory_slice(
    tensor: Any, shared_memory: SharedMemoryRegistry
) -> SharedMemorySlice | None:
    """Return the location of an input or a requested output, or None if it is in the message."""
    if "shared_memory_region" not in tensor.parameters:
        return None
    return SharedMemorySlice(
        region=shared_memory.get_region(tensor.parameters["shared_memory_region"].string_param),
        offset=_get_integer_parameter(tensor, "shared_memory_offset", default=0),
        size_bytes=_get_integer_parameter(tensor, "shared_memory_byte_size", default=0),
    )


def decode_request(
    request: service_pb2.ModelInferRequest, manifest: Manifest, shared_memory: SharedMemoryRegistry
) -> InferenceRequest:
    """Validate `request` against the model's `manifest`, and read its input tensors."""
    image, valid = _decode_inputs(request, manifest, shared_memory)
    tile_count, _, height, width = image.shape
    pass_count = _get_integer_parameter(request, "mc_passes", DEFAULT_PASSES)
    require_range("parameter mc_passes", pass_count, 2, MAX_PASSES)
    seed = _get_integer_parameter(request, "seed", default=0)
    require_range("parameter seed", seed, 0, MAX_SEED)
    output_shapes = get_output_shapes(manifest, height, width, pass_count, MAX_DETECTIONS)
    output_names = _resolve_output_names(request, manifest, list(output_shapes))
    element_count = sum(math.prod(output_shapes[name]) for name in output_names)
    output_bytes_per_tile = _OUTPUT_ELEMENT_BYTES * element_count
    if tile_count * output_bytes_per_tile > MAX_MESSAGE_BYTES:
        raise LimitExceededError(
            "the response would exceed 1 GiB; request fewer tiles, outputs or passes"
        )
    batch_key = BatchKey(output_names, pass_count, seed, height, width)
    return InferenceRequest(batch_key, image, valid, image[0].nbytes + output_bytes_per_tile)


def _decode_inputs(
    request: service_pb2.ModelInferRequest, manifest: Manifest, shared_memory: SharedMemoryRegistry
) -> tuple[np.ndarray, np.ndarray | None]:
    names = [tensor.name for tensor in request.inputs]
    if sorted(names) not in ([TensorName.IMAGE], [TensorName.IMAGE, TensorName.VALID]):
        raise InvalidTensorError(f"the inputs are {names}; send IMAGE, and optionally VALID")
    tensors = dict(zip(names, request.inputs, strict=True))
    sources = dict(zip(names, _get_input_sources(request, shared_memory), strict=True))

    def decode_input(name: TensorName, dtype: np.dtype, shape: list[int]) -> np.ndarray:
        return _decode_tensor(tensors[name], sources[name], dtype, shape)

    shape = list(tensors[TensorName.IMAGE].shape)
    if len(shape) != 4 or shape[1] != manifest.bands:
        raise InvalidTensorError(
            f"IMAGE has shape {shape}, but the model takes {manifest.bands} bands; "
            f"send [N, {manifest.bands}, H, W]"
        )
    tile_count, _, height, width = shape
    require_range("the number of tiles in IMAGE", tile_count, 1, MAX_BATCH_SIZE)
    require_range("the height of IMAGE", height, 1, MAX_IMAGE_SIZE)
    require_range("the width of IMAGE", width, 1, MAX_IMAGE_SIZE)
    image = decode_input(TensorName.IMAGE, np.dtype(manifest.dtype), shape)
    if TensorName.VALID not in names:
        return image, None
    valid = decode_input(TensorName.VALID, np.dtype(bool), [tile_count, height, width])
    # Raw bytes can have any value, and numpy's boolean operations require 0 or 1.
    return image, valid.view(np.uint8) != 0


def _get_input_sources(
    request: service_pb2.ModelInferRequest, shared_memory: SharedMemoryRegistry
) -> list[SharedMemorySlice | bytes | None]:
    """Return the shared-memory slice or the raw bytes of each input, or None for typed contents."""
    memory_slices = [get_shared_memory_slice(tensor, shared_memory) for tensor in request.inputs]
    raw_count, inline_count = len(request.raw_input_contents), memory_slices.count(None)
    if raw_count not in (0, inline_count):
        raise InvalidTensorError(
            f"raw_input_contents has {raw_count} entries for {inline_count} inputs; "
            "send one entry for each input that is not in shared memory"
        )
    raw_contents = iter(request.raw_input_contents)
    return [memory_slice or next(raw_contents, None) for memory_slice in memory_slices]


def _decode_tensor(
    tensor: Any, source: SharedMemorySlice | bytes | None, dtype: np.dtype, shape: list[int]
) -> np.ndarray:
    datatype = np_to_triton_dtype(dtype)
    if (tensor.datatype, list(tensor.shape)) != (datatype, shape):
        raise InvalidTensorError(
            f"{tensor.name} is {tensor.datatype} {list(tensor.shape)}; send {datatype} {shape}"
        )
    if source is None:
        return _decode_typed_contents(tensor, dtype, shape)
    expected_bytes = math.prod(shape) * dtype.itemsize
    actual_bytes = source.size_bytes if isinstance(source, SharedMemorySlice) else len(source)
    if actual_bytes != expected_bytes:
        raise InvalidTensorError(
            f"{tensor.name} has {actual_bytes} bytes; send {expected_bytes} for shape {shape}"
        )
    if expected_bytes > MAX_MESSAGE_BYTES:
        raise LimitExceededError(f"{tensor.name} exceeds 1 GiB; send fewer tiles")
    if isinstance(source, SharedMemorySlice):
        return source.region.read(source.offset, expected_bytes).view(dtype).reshape(shape)
    return np.frombuffer(source, dtype).reshape(shape)


def _decode_typed_contents(tensor: Any, dtype: np.dtype, shape: list[int]) -> np.ndarray:
    kind = f"f{dtype.itemsize}" if dtype.kind == "f" else dtype.kind
    field_name = _CONTENTS_FIELD_BY_KIND[kind]
    values = np.array(getattr(tensor.contents, field_name))
    if values.size != math.prod(shape):
        raise InvalidTensorError(
            f"{tensor.name} has {values.size} values in {field_name}; "
            f"send {math.prod(shape)} for shape {shape}"
        )
    cast_values = values.astype(dtype)
    if dtype.kind in "ui" and (cast_values != values).any():
        raise InvalidTensorError(
            f"{tensor.name} has values outside the range of {tensor.datatype}; rescale them"
        )
    return cast_values.reshape(shape)


def _get_integer_parameter(message: Any, name: str, default: int) -> int:
    """Return a parameter of a request or a tensor. An integral float or string is accepted."""
    if name not in message.parameters:
        return default
    parameter = message.parameters[name]
    field_name = parameter.WhichOneof("parameter_choice")
    text = str(getattr(parameter, field_name))[:40] if field_name else ""
    try:
        return int(text.removesuffix(".0"))
    except ValueError:
        raise MalformedRequestError(f"parameter {name} is {text!r}; send an integer") from None


def _resolve_output_names(
    request: service_pb2.ModelInferRequest, manifest: Manifest, task_outputs: list[TensorName]
) -> tuple[TensorName, ...]:
    """Return the distinct requested outputs, or the default outputs if none is requested."""
    available = [name for name in task_outputs if not get_missing_capability(manifest, name)]
    requested: list[TensorName] = []
    for name in dict.fromkeys(output.name for output in request.outputs):
        if name not in task_outputs:
            raise InvalidTensorError(
                f"the model has no output {name!r}; request any of {', '.join(task_outputs)}"
            )
        if capability := get_missing_capability(manifest, name):
            raise MissingModelOutputError(
                f"{name} requires a model with {capability}; request any of {', '.join(available)}"
            )
        requested.append(TensorName(name))
    # Without COUNT, a client could not distinguish padding from detections.
    if PER_DETECTION_OUTPUTS.intersection(requested) and TensorName.COUNT not in requested:
        requested.append(TensorName.COUNT)
    return tuple(requested or (name for name in available if name not in _NON_DEFAULT_OUTPUTS))
