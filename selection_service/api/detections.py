"""Conversion of the SelectFromDetections request stream and response."""

import math
from collections.abc import Iterator
from itertools import chain, groupby

import numpy as np

from selection_service.api.requests import MAX_FEATURE_DIMENSION, WIRE_FLOAT, limit_stream
from selection_service.selection.stateless_detections import ClientImage, select_from_detections
from selection_service.strategies.region.acquisition import RegionGrowthConfig
from selection_service.strategies.region.detections import MAX_DETECTIONS_PER_IMAGE
from selection_service.strategies.registry import AUTO
from skysift_core.errors import (
    InvalidTensorError,
    LimitExceededError,
    MalformedRequestError,
)
from skysift_core.rpc.messages import DETECTION_FIELDS, get_set_fields
from skysift_core.v1 import selection_pb2 as pb

_MAX_STREAM_BYTES = 64 << 30
# Each detection may have 512 values in addition to its features.
_MAX_IMAGE_BYTES = WIRE_FLOAT.itemsize * MAX_DETECTIONS_PER_IMAGE * (MAX_FEATURE_DIMENSION + 512)
_MAX_NAME_LENGTH = 200
_BOX_COLUMNS = 4
_VARIABLE_WIDTH_FIELDS = ("class_probabilities", "features")


def select_from_detection_stream(
    stream: Iterator[pb.SelectFromDetectionsRequest],
) -> pb.SelectFromDetectionsResponse:
    """Select from the streamed detections. Images are decoded lazily, one at a time."""
    messages = limit_stream(stream, _MAX_STREAM_BYTES)
    header = next(messages)
    growth_config = RegionGrowthConfig(**get_set_fields(header, "beta", "gamma"))
    parts = (part for message in chain([header], messages) for part in message.images)
    images = (_parse_image(group) for _, group in groupby(parts, lambda part: part.name))
    strategy, picks, notes = select_from_detections(
        header.budget, header.strategy or AUTO, header.seed, growth_config, images
    )
    return pb.SelectFromDetectionsResponse(
        images=[pick.image for pick in picks],
        detections=[pick.detection for pick in picks],
        windows=[value for pick in picks for value in pick.area],
        scores=[pick.score for pick in picks],
        costs=[pick.cost for pick in picks],
        strategy=strategy,
        notes=notes,
    )


def _parse_image(parts: Iterator[pb.ImageDetections]) -> ClientImage:
    """Concatenate the consecutive parts of one image, and decode its arrays."""
    first_part = next(parts)
    image_name = first_part.name[:_MAX_NAME_LENGTH]
    if not image_name:
        raise MalformedRequestError(
            "an image has no name; give each image a name, which identifies its parts"
        )
    buffers = {field_name: bytearray() for field_name in DETECTION_FIELDS}
    for part in chain([first_part], parts):
        for field_name, buffer in buffers.items():
            buffer += getattr(part, field_name)
        if sum(map(len, buffers.values())) > _MAX_IMAGE_BYTES:
            raise LimitExceededError(
                f"image {image_name!r} is too large; send up to {MAX_DETECTIONS_PER_IMAGE:,} "
                f"detections, with up to {MAX_FEATURE_DIMENSION:,} features each"
            )
    box_count = len(buffers["boxes"]) // (WIRE_FLOAT.itemsize * _BOX_COLUMNS)
    outputs = {
        field_name.upper(): _decode_field(image_name, field_name, buffer, box_count)
        for field_name, buffer in buffers.items()
        if buffer
    }
    return ClientImage(image_name, first_part.width, first_part.height, outputs)


def _decode_field(
    image_name: str, field_name: str, buffer: bytearray, box_count: int
) -> np.ndarray:
    """Return a field as an array [box_count, columns], or [box_count] if it is a scalar field."""
    column_bytes = WIRE_FLOAT.itemsize * box_count
    if field_name == "boxes":
        row_shape: tuple[int, ...] = (_BOX_COLUMNS,)
    elif field_name in _VARIABLE_WIDTH_FIELDS:
        row_shape = (len(buffer) // max(column_bytes, 1),)
    else:
        row_shape = ()
    if len(buffer) != column_bytes * math.prod(row_shape):
        raise InvalidTensorError(
            f"image {image_name!r} has {len(buffer)} bytes of {field_name} for {box_count} boxes; "
            "send one row of float32 values per box, with 4 values in each row of boxes"
        )
    return np.frombuffer(buffer, WIRE_FLOAT).reshape(box_count, *row_shape)
