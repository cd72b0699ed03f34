"""Conversions and size limits that clients and servers of the skysift.v1 API share."""

from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf.message import Message

from skysift_core.enums import PickKind, PickStatus, Split
from skysift_core.errors import InvalidOptionError
from skysift_core.v1 import selection_pb2 as pb

CHUNK_BYTES = 1 << 20
"""The target size of one streamed message, well below gRPC's default limit of 4 MiB."""

DETECTION_FIELDS = (
    "boxes",
    "scores",
    "class_probabilities",
    "features",
    "disagreement",
    "labeledness",
)
"""The array fields of an ImageDetections message."""

# The tag and the length prefix of one element of a repeated field.
_ELEMENT_OVERHEAD_BYTES = 4


def chunk_messages[M: Message](messages: Iterable[M]) -> Iterator[list[M]]:
    """Group `messages` in order into lists of at most `CHUNK_BYTES`, or of one larger message."""
    chunk: list[M] = []
    chunk_bytes = 0
    for message in messages:
        message_bytes = message.ByteSize() + _ELEMENT_OVERHEAD_BYTES
        if chunk and chunk_bytes + message_bytes > CHUNK_BYTES:
            yield chunk
            chunk, chunk_bytes = [], 0
        chunk.append(message)
        chunk_bytes += message_bytes
    if chunk:
        yield chunk


def get_set_fields(message: Message, *names: str) -> dict[str, Any]:
    """Return the values, by name, of the optional fields in `names` that are set in `message`."""
    return {name: getattr(message, name) for name in names if message.HasField(name)}


def decode_split(split: int) -> Split:
    """Convert a `pb.Split` value other than UNSPECIFIED to a `Split`."""
    return Split[pb.Split.Name(split).removeprefix("SPLIT_")]


def decode_pick_status(status: int) -> PickStatus:
    """Convert a `pb.PickStatus` value other than UNSPECIFIED to a `PickStatus`."""
    return PickStatus[pb.PickStatus.Name(status).removeprefix("PICK_STATUS_")]


def decode_pick_kind(kind: int) -> PickKind:
    """Convert a `pb.PickKind` value other than UNSPECIFIED to a `PickKind`."""
    return PickKind[pb.PickKind.Name(kind).removeprefix("PICK_KIND_")]


def encode_split(split: Split) -> str:
    """Return the name of the `pb.Split` value for `split`, which message constructors accept."""
    return f"SPLIT_{split.upper()}"


def encode_pick_kind(kind: PickKind) -> str:
    """Return the name of the `pb.PickKind` value for `kind`, which message constructors accept."""
    return f"PICK_KIND_{kind.upper()}"


def build_message[M: Message](message_class: type[M], /, **fields: Any) -> M:
    """Build a message from user-supplied `fields`.

    Raises:
        InvalidArgumentError: A value does not fit its field. Unlike protobuf's own error, the
            message names the field.
    """
    message = message_class()
    for name, value in fields.items():
        try:
            message.MergeFrom(message_class(**{name: value}))
        except TypeError, ValueError:
            raise InvalidOptionError(
                f"`{name}` is {str(value)[:60]!r}, which is out of range or of the wrong type; "
                "correct it"
            ) from None
    return message
