"""The cache of each tile's reduced detections and embedding, in memory-mapped Arrow shards."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from selection_service.scoring.cache import KeyIndex, list_shards, open_shard, write_shard
from selection_service.strategies.region.detections import LINK_DTYPE, ROW_DTYPE, Detections

if TYPE_CHECKING:  # pyarrow is imported on use, so commands that do not scan start sooner.
    import pyarrow as pa

# Each of these columns is binary, and holds one packed array for each tile.
_COLUMN_DTYPES = {"rows": ROW_DTYPE, "links": LINK_DTYPE, "embedding": np.dtype("<f4")}
_CHUNK_BYTES = 4 << 20


class TileRecord(NamedTuple):
    """The cached output of a detector for one tile."""

    detections: Detections
    embedding: np.ndarray
    """Empty if the model has no EMBEDDING output."""


class CachedDetections:
    """The shard and row of the record for each of `keys`. Records are read on demand.

    A tile's `index` is its position in `keys`.
    """

    def __init__(self, directory: Path, keys: np.ndarray) -> None:
        self._shard_paths = list_shards(directory)
        self._shard_indices = np.full(len(keys), -1, np.int32)
        self._shard_rows = np.full(len(keys), -1, np.int32)
        self._byte_counts = np.full(len(keys), -1, np.int32)
        self.usable_mask = np.zeros(len(keys), bool)
        """Whether each tile is cached and not blank."""
        key_index = KeyIndex(keys)
        for shard_index, path in enumerate(self._shard_paths):
            with open_shard(path) as table:
                if table is None:
                    continue
                indices, hit_mask = key_index.match_keys(table["key"].to_numpy())
                self._shard_indices[indices] = shard_index
                self._shard_rows[indices] = np.flatnonzero(hit_mask)
                self._byte_counts[indices] = _count_record_bytes(table)[hit_mask]
                self.usable_mask[indices] = table["usable"].to_numpy(zero_copy_only=False)[hit_mask]

    @property
    def cached_mask(self) -> np.ndarray:
        """Whether each tile has a record."""
        return self._shard_indices >= 0

    def retain_tiles(self, mask: np.ndarray) -> None:
        """Drop the tiles outside `mask`, which reindexes the others."""
        self._shard_indices = self._shard_indices[mask]
        self._shard_rows = self._shard_rows[mask]
        self._byte_counts = self._byte_counts[mask]
        self.usable_mask = self.usable_mask[mask]

    def iterate_chunks(self) -> Iterator[tuple[np.ndarray, Detections]]:
        """Yield all detections in chunks, each with the indices of its tiles."""
        for indices in self._split_into_chunks():
            with self._open_records(indices) as table:
                yield indices, _unpack_detections(table)

    def iterate_embeddings(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the indices [n] and the embeddings [n, width] of all tiles, in chunks."""
        for indices in self._split_into_chunks():
            with self._open_records(indices) as table:
                embeddings, _ = _unpack_column(table, "embedding")
                yield indices, embeddings.reshape(len(indices), -1)

    def load_detections(self, index: int) -> Detections:
        """Return the detections of one tile."""
        with self._open_records(np.array([index])) as table:
            return _unpack_detections(table)

    def _split_into_chunks(self) -> list[np.ndarray]:
        """Group the tile indices so that each group is in one shard, with about `_CHUNK_BYTES`."""
        order = np.argsort(self._shard_indices, stable=True)
        size_buckets = self._byte_counts[order].cumsum(dtype=np.int64) // _CHUNK_BYTES
        # Neither term decreases, so the sum changes wherever the shard or the bucket does.
        chunk_starts = np.flatnonzero(np.diff(self._shard_indices[order] + size_buckets)) + 1
        return [indices for indices in np.split(order, chunk_starts) if len(indices)]

    @contextmanager
    def _open_records(self, indices: np.ndarray) -> Iterator[pa.RecordBatch]:
        """Yield the records of `indices`, which must all be in one shard."""
        import pyarrow as pa

        with pa.memory_map(str(self._shard_paths[self._shard_indices[indices[0]]])) as file:
            yield pa.ipc.open_file(file).get_batch(0).take(self._shard_rows[indices])


def write_records(directory: Path, keys: np.ndarray, records: Sequence[TileRecord | None]) -> None:
    """Cache `records` under `keys`. A record of None marks a blank tile."""
    import pyarrow as pa

    blank_record = TileRecord(Detections.create_empty(), np.empty(0))
    filled_records = [record or blank_record for record in records]
    arrays_by_column = {
        "rows": [record.detections.rows for record in filled_records],
        "links": [record.detections.links for record in filled_records],
        "embedding": [
            record.embedding.astype(_COLUMN_DTYPES["embedding"]) for record in filled_records
        ],
    }
    packed_columns = {
        name: pa.array([array.tobytes() for array in arrays], pa.large_binary())
        for name, arrays in arrays_by_column.items()
    }
    usable_flags = [record is not None for record in records]
    write_shard(directory, {"key": keys, "usable": usable_flags, **packed_columns})


def _unpack_column(table: pa.RecordBatch, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated items of a packed column, and each tile's item count."""
    dtype = _COLUMN_DTYPES[name]
    _, offsets_buffer, data_buffer = table[name].buffers()
    offsets = np.frombuffer(offsets_buffer, np.int64, count=len(table) + 1) // dtype.itemsize
    return np.frombuffer(data_buffer or b"", dtype, count=offsets[-1]), np.diff(offsets)


def _unpack_detections(table: pa.RecordBatch) -> Detections:
    rows, row_counts = _unpack_column(table, "rows")
    links, _ = _unpack_column(table, "links")
    return Detections(rows, links, row_counts)


def _count_record_bytes(table: pa.RecordBatch) -> np.ndarray:
    byte_counts = np.zeros(len(table), np.int64)
    for name, dtype in _COLUMN_DTYPES.items():
        _, item_counts = _unpack_column(table, name)
        byte_counts += item_counts * dtype.itemsize
    return byte_counts
