"""Loading of label files, and errors that name the file and the entry at fault."""

import json
import marshal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shapely.errors import ShapelyError

from skysift_core.errors import (
    InvalidArgumentError,
    InvalidPathError,
    LimitExceededError,
    MalformedFileError,
)

MAX_FILE_BYTES = 2 << 30
# The exceptions that a reader raises when an entry has an unexpected structure or value.
_PARSE_ERRORS = (TypeError, ValueError, AttributeError, LookupError, OverflowError, ShapelyError)


@contextmanager
def guard_file_read(path: Path) -> Iterator[None]:
    """Enforce the file size limit, and translate the block's I/O and decoding errors."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise LimitExceededError(f"{path} is larger than 2 GiB; split the file")
        yield
    except OSError as error:
        raise InvalidPathError(
            f"{path} cannot be read ({error.strerror}); check the path"
        ) from None
    except UnicodeDecodeError as error:
        raise MalformedFileError(
            f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8"
        ) from None


def load_text(path: Path) -> str:
    """Return the content of a UTF-8 text file, without its byte order mark."""
    with guard_file_read(path):
        text = path.read_text("utf-8-sig")
    if "\0" in text:
        raise MalformedFileError(f"{path} is not UTF-8 text; save it as UTF-8")
    return text


def load_json(path: Path) -> Any:
    """Parse a JSON file.

    GeoJSON features, COCO annotations and Label Studio results are left packed as bytes, because
    a million dictionaries would take gigabytes. Read them with `unpack_entry` or `drain_entries`.
    """
    try:
        with guard_file_read(path):
            return unpack_entry(json.loads(path.read_bytes(), object_hook=_pack_entry))
    except InvalidArgumentError:
        raise
    except (ValueError, RecursionError) as error:
        raise MalformedFileError(
            f"{path} is not valid JSON ({error}); check that the file is complete"
        ) from None


def _pack_entry(entry: dict[str, Any]) -> Any:
    is_label = "geometry" in entry or "category_id" in entry or "from_name" in entry
    return marshal.dumps(entry) if is_label else entry


def unpack_entry(value: Any) -> Any:
    """Return the dictionary that `load_json` packed, or any other value unchanged."""
    return marshal.loads(value) if isinstance(value, bytes) else value


def drain_entries(entries: list[Any]) -> Iterator[Any]:
    """Yield the unpacked entries in order, and remove each from the list to free its memory."""
    entries.reverse()
    while entries:
        yield unpack_entry(entries.pop())


def is_parse_error(error: BaseException) -> bool:
    """Return whether `error` is attributable to the entry that was being read."""
    return isinstance(error, _PARSE_ERRORS)


def describe_parse_error(error: BaseException) -> str:
    """Return a "cause; remedy" message for a parse error."""
    if isinstance(error, InvalidArgumentError):
        return str(error)
    if isinstance(error, KeyError):
        return f"{error} is missing; add it"
    detail = " ".join(str(error).split())[:120]
    return f"the entry is malformed ({detail}); correct it"


def wrap_parse_error(error: BaseException, path: Path, origin: str) -> InvalidArgumentError:
    """Return `error` prefixed with `path` and `origin`. A Skysift error keeps its class."""
    error_class = type(error) if isinstance(error, InvalidArgumentError) else MalformedFileError
    return error_class(f"{path}, {origin}: {describe_parse_error(error)}")


@contextmanager
def translate_parse_errors(path: Path, origin: str) -> Iterator[None]:
    """Report the block's parse errors as errors in the entry `origin` of the file `path`."""
    try:
        yield
    except _PARSE_ERRORS as error:
        raise wrap_parse_error(error, path, origin) from None


def to_text(value: Any) -> str:
    """Normalize a name or an id: 7, 7.0 and "7" all give "7", and None and NaN give ""."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, list | dict | bytes):
        raise TypeError("expected a string or a number")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None or value != value else str(value)
