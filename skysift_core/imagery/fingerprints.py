"""Sampled content hashes that identify a scene's files and detect changes to them."""

import hashlib
from functools import lru_cache, partial

from skysift_core.errors import UnreadableSceneError
from skysift_core.imagery.storage import map_paths, parse_path
from skysift_core.imagery.vrt import is_mosaic, read_mosaic

_SAMPLE_BYTES = 32 << 10
_SCENE_SAMPLE_COUNT = 32
_SOURCE_SAMPLE_COUNT = 4
# Enough samples to cover every byte of the largest accepted VRT file.
_VRT_SAMPLE_COUNT = 1 << 20


def compute_fingerprint(path: str) -> str:
    """Return a hash of the file's size and of 1 MiB of evenly spaced samples.

    The fingerprint of a mosaic is the hash of the VRT file, a space, and a hash of its sources.
    """
    if not is_mosaic(path):
        return _hash_file(path, _SCENE_SAMPLE_COUNT)
    sources = {source: source for source in read_mosaic(path).sources}
    source_hashes = map_paths(partial(_hash_file, sample_count=_SOURCE_SAMPLE_COUNT), sources)
    combined_hash = hashlib.sha256("".join(source_hashes).encode()).hexdigest()
    return f"{_hash_file(path, _VRT_SAMPLE_COUNT)} {combined_hash}"


def matches_fingerprint(path: str, expected: str) -> bool:
    """Return whether the file at `path` has the `expected` fingerprint."""
    # A modified VRT file could list any path, so its sources must not be opened.
    if is_mosaic(path) and not expected.startswith(_hash_file(path, _VRT_SAMPLE_COUNT)):
        return False
    return compute_fingerprint(path) == expected


def _hash_file(path: str, sample_count: int) -> str:
    try:
        file_path = parse_path(path)
        if not file_path.is_file():
            raise UnreadableSceneError(f"{path} is missing or not a regular file; restore it")
        file_status = file_path.stat()
        return _hash_samples(path, sample_count, file_status.st_size, file_status.st_ctime_ns)
    except OSError as error:
        raise UnreadableSceneError(
            f"{path} cannot be read ({error.strerror}); check its permissions"
        ) from None


@lru_cache(maxsize=1 << 16)
def _hash_samples(path: str, sample_count: int, size_bytes: int, ctime_ns: int) -> str:
    """Hash the samples of a file. `ctime_ns` is only part of the cache key."""
    digest = hashlib.sha256(str(size_bytes).encode())
    with parse_path(path).open("rb") as file:
        for offset in range(0, size_bytes, max(_SAMPLE_BYTES, size_bytes // sample_count)):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
