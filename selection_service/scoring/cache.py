"""The cache of per-tile model outputs, stored in Arrow shards that are written atomically."""

import hashlib
import json
import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from skysift_core.imagery.scene import Scene
from skysift_core.imagery.storage import map_paths, parse_path
from skysift_core.imagery.vrt import is_mosaic, read_mosaic
from skysift_core.runtime.atomic_write import write_atomically

if TYPE_CHECKING:  # pyarrow is imported on use, so commands that do not scan start sooner.
    import pyarrow as pa

log = logging.getLogger(__name__)

_FORMAT_VERSION = "v1"


def compute_scene_key(scene: Scene) -> int:
    """Return a 62-bit key that changes whenever a file of `scene` does.

    The key of a tile is this value plus the tile's index in the scene's grid.
    """
    paths = read_mosaic(scene.path).sources if is_mosaic(scene.path) else [scene.path]
    statuses = map_paths(lambda file: file.stat(), {path: parse_path(path) for path in paths})
    file_versions = [(status.st_size, status.st_mtime_ns) for status in statuses]
    read_settings = scene.band_numbers, scene.scale
    identity = repr((scene.name, scene.fingerprint, file_versions, read_settings)).encode()
    return int.from_bytes(hashlib.sha256(identity).digest()[:8]) >> 2


def resolve_cache_directory(root: Path, settings: dict[str, Any]) -> Path:
    """Return the directory for one model's outputs under `settings`, and mark it as used."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    directory = root / _FORMAT_VERSION / digest[:32]
    with suppress(OSError):
        os.utime(directory)  # Pruning deletes directories by their modification time.
    return directory


class KeyIndex:
    """Matches the keys in a shard against the tile keys that a scan requests."""

    def __init__(self, requested_keys: np.ndarray) -> None:
        self._order = np.argsort(requested_keys, stable=True)
        # The sentinel keeps every result of `searchsorted` in bounds.
        self._sorted_keys = np.append(requested_keys[self._order], np.iinfo(np.int64).max)

    def match_keys(self, stored_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each match's index in the requested keys, and their mask over `stored_keys`."""
        indices = np.searchsorted(self._sorted_keys, stored_keys)
        hit_mask = self._sorted_keys[indices] == stored_keys
        return self._order[indices[hit_mask]], hit_mask


def list_shards(directory: Path) -> list[Path]:
    """Return the sorted paths of the shards in `directory`, which need not exist."""
    return sorted(directory.glob("*.arrow"))


@contextmanager
def open_shard(path: Path) -> Iterator[pa.RecordBatch | None]:
    """Memory-map a shard. A corrupt one yields None and is deleted, so its tiles are rescored."""
    import pyarrow as pa

    with pa.memory_map(str(path)) as file:
        try:
            table = pa.ipc.open_file(file).get_batch(0)
        except pa.ArrowInvalid:
            log.warning("deleting the corrupt cache shard %s", path)
            path.unlink(missing_ok=True)
            table = None
        yield table


def write_shard(directory: Path, columns: dict[str, Any]) -> None:
    """Write `columns` as a new shard in `directory`, atomically."""
    import pyarrow as pa

    table = pa.record_batch(columns)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_batch(table)
    directory.mkdir(parents=True, exist_ok=True)
    write_atomically(directory / f"{uuid.uuid4().hex}.arrow", memoryview(sink.getvalue()))


def read_values_into(directory: Path, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Copy one output's cached rows for `keys` [n] into `values` [n, width]; return their mask."""
    cached_mask = np.zeros(len(keys), bool)
    index = KeyIndex(keys)
    for path in list_shards(directory):
        with open_shard(path) as table:
            if table is not None:
                rows, hit_mask = index.match_keys(table["key"].to_numpy())
                values[rows] = table["value"].values.to_numpy().reshape(len(table), -1)[hit_mask]
                cached_mask[rows] = True
    return cached_mask


def write_values(directory: Path, keys: np.ndarray, values: np.ndarray) -> None:
    """Cache one output's `values` [n, width] under `keys` [n]."""
    import pyarrow as pa

    column = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    write_shard(directory, {"key": keys, "value": column})
