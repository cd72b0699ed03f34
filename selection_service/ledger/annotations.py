"""Annotations in their stored form.

Geometries stay WKB-encoded and are decoded in chunks, so that a million of them fit in memory.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
import shapely

_CHUNK_SIZE = 50_000


class Annotation(NamedTuple):
    """A class name and a WKB geometry in scene pixels."""

    class_name: str
    wkb: bytes


def decode_shapes(annotations: Iterable[Annotation]) -> np.ndarray:
    """Return the shapely geometries [n] of `annotations`."""
    encoded = np.array([annotation.wkb for annotation in annotations], object)
    return np.asarray(shapely.from_wkb(encoded))


def compute_bounds(annotations: Sequence[Annotation]) -> np.ndarray:
    """Return the bounding boxes [n,4] of `annotations` as left, top, right, bottom."""
    chunks = (shapely.bounds(decode_shapes(chunk)) for chunk in split_into_chunks(annotations))
    return np.vstack([np.empty((0, 4)), *chunks])


def split_into_chunks[T](items: Iterable[T]) -> Iterator[Sequence[T]]:
    """Yield consecutive chunks of `items` that are small enough to decode at once."""
    return batched(items, _CHUNK_SIZE, strict=False)
