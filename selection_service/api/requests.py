"""Conversion of request messages and client streams to Python values."""

import hashlib
import math
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
from google.protobuf.message import Message

from selection_service.api.label_stream import SubmissionBuilder
from selection_service.labels.aoi import serialize_aoi
from selection_service.labels.pick_import import ImportLabelsCommand
from selection_service.labels.submission import Submission
from selection_service.ledger.database import IdempotencyKey
from selection_service.scenes.inspection import SceneOptions
from selection_service.scenes.registration import AddScenesCommand
from selection_service.selection.planner import SelectionOptions
from selection_service.strategies.registry import AUTO
from skysift_core.errors import (
    InvalidAoiError,
    InvalidTensorError,
    LimitExceededError,
    MalformedRequestError,
    require_range,
)
from skysift_core.rpc.messages import decode_pick_status, decode_split, get_set_fields
from skysift_core.v1 import selection_pb2 as pb

WIRE_FLOAT = np.dtype("<f4")
"""The data type of all arrays in bytes fields: little-endian float32."""
MAX_FEATURE_DIMENSION = 8192

_MAX_LABEL_STREAM_BYTES = 1 << 30
_MAX_FEATURE_STREAM_BYTES = 4 << 30
_FEATURE_FIELDS = ("embeddings", "uncertainties", "labelled_embeddings")


class FeatureRequest(NamedTuple):
    """The contents of a SelectFromFeatures stream. An array that was not sent is None."""

    budget: int
    strategy: str
    seed: int
    embeddings: np.ndarray | None
    uncertainties: np.ndarray | None
    labelled_embeddings: np.ndarray | None


def limit_stream[M: Message](stream: Iterator[M], max_bytes: int) -> Iterator[M]:
    """Yield the messages of `stream`, and raise if it is empty or exceeds `max_bytes` in total."""
    total_bytes = 0
    is_empty = True
    for message in stream:
        is_empty = False
        total_bytes += message.ByteSize()
        if total_bytes > max_bytes:
            raise LimitExceededError(
                f"the request stream exceeds {max_bytes >> 30} GiB; send less data in one call"
            )
        yield message
    if is_empty:
        raise MalformedRequestError("the request stream is empty; send at least one message")


class _LabelStream[M: (pb.AddScenesRequest, pb.SubmitLabelsRequest)]:
    """Collects a stream's labels and digest during iteration, without retaining its messages."""

    def __init__(self, stream: Iterator[M]) -> None:
        self._stream: Iterator[M] = stream
        self._digest = hashlib.sha256()
        self.builder = SubmissionBuilder()

    def __iter__(self) -> Iterator[M]:
        for message in limit_stream(self._stream, _MAX_LABEL_STREAM_BYTES):
            self._digest.update(message.SerializeToString(deterministic=True))
            if message.HasField("labels"):
                self.builder.add_part(message.labels)
            yield message

    def build_idempotency_key(self, header: M) -> IdempotencyKey:
        """Return the key of the exhausted stream, whose first message is `header`."""
        return IdempotencyKey(header.request_id, self._digest.hexdigest(), header.dry_run)


def parse_add_scenes_stream(
    stream: Iterator[pb.AddScenesRequest],
) -> tuple[AddScenesCommand, IdempotencyKey]:
    """Consume an AddScenes stream, and return its command and idempotency key."""
    label_stream = _LabelStream(stream)
    messages = iter(label_stream)
    header = next(messages)
    if header.split not in pb.Split.values():
        raise MalformedRequestError(f"`split` is {header.split}; choose pool, validation or test")
    command = AddScenesCommand(
        paths=[],
        split=decode_split(header.split) if header.split else None,
        classes=list(header.classes),
        options=parse_scene_options(header.scene_options),
        accept_changed=header.accept_changed,
        **get_set_fields(header, "tile_size", "scale", "gsd"),
    )
    for message in chain([header], messages):
        command.paths += message.paths
        command.except_paths += message.except_paths
    command.submission = label_stream.builder.submission
    return command, label_stream.build_idempotency_key(header)


def parse_scene_options(message: pb.SceneOptions) -> SceneOptions:
    """Return the validated options for reading scenes."""
    return SceneOptions(list(message.bands), message.crs, **get_set_fields(message, "gsd"))


def parse_submit_labels_stream(
    stream: Iterator[pb.SubmitLabelsRequest],
) -> tuple[ImportLabelsCommand, IdempotencyKey]:
    """Consume a SubmitLabels stream, and return its command and idempotency key."""
    label_stream = _LabelStream(stream)
    messages = iter(label_stream)
    header = next(messages)
    status_by_pick = {}
    for message in chain([header], messages):
        for review in message.reviews:
            if not review.status or review.status not in pb.PickStatus.values():
                raise MalformedRequestError(
                    f"the review of pick {review.pick!r} has no valid status; set one"
                )
            status_by_pick[review.pick] = decode_pick_status(review.status)
    submission = label_stream.builder.submission or Submission()
    command = ImportLabelsCommand(
        submission, header.batch, header.all_reviewed, header.replace, status_by_pick
    )
    return command, label_stream.build_idempotency_key(header)


def parse_select_request(request: pb.SelectRequest) -> SelectionOptions:
    """Return the validated options of a Select request."""
    builder = SubmissionBuilder()
    for part in request.aoi:
        builder.add_part(part)
    aoi = builder.submission
    if aoi and not aoi.labels:
        raise InvalidAoiError("`aoi` contains no shapes; give at least one polygon")
    return SelectionOptions(
        budget=request.budget,
        strategy=request.strategy or AUTO,
        model=request.model,
        seed=request.seed,
        unit=request.unit,
        aoi=serialize_aoi(aoi.labels) if aoi else [],
        **get_set_fields(request, "preselect", "beta", "gamma"),
    )


def parse_feature_stream(stream: Iterator[pb.SelectFromFeaturesRequest]) -> FeatureRequest:
    """Consume a SelectFromFeatures stream, concatenating each array across its messages."""
    messages = limit_stream(stream, _MAX_FEATURE_STREAM_BYTES)
    header = next(messages)
    buffers = {name: bytearray() for name in _FEATURE_FIELDS}
    for message in chain([header], messages):
        for name, buffer in buffers.items():
            buffer += getattr(message, name)
    arrays = {
        name: _decode_rows(name, buffer, () if name == "uncertainties" else (header.dimension,))
        for name, buffer in buffers.items()
    }
    return FeatureRequest(header.budget, header.strategy or AUTO, header.seed, **arrays)


def _decode_rows(name: str, buffer: bytearray, row_shape: tuple[int, ...]) -> np.ndarray | None:
    """Return the field `name` as an array [rows, *row_shape], or None if it is empty."""
    if not buffer:
        return None
    row_length = math.prod(row_shape)
    require_range("dimension", row_length, 1, MAX_FEATURE_DIMENSION)
    if len(buffer) % (WIRE_FLOAT.itemsize * row_length):
        raise InvalidTensorError(
            f"`{name}` has {len(buffer)} bytes; send complete rows of {row_length} float32 values"
        )
    return np.frombuffer(buffer, WIRE_FLOAT).reshape(-1, *row_shape)
