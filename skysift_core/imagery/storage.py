"""Paths of scenes on disk or on S3. An S3 object has GDAL's path, /vsis3/BUCKET/KEY."""

import errno
import io
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PosixPath
from types import SimpleNamespace
from typing import Any, Self
from urllib.parse import urlsplit

from skysift_core.errors import StorageAccessDeniedError, StorageUnavailableError
from skysift_core.runtime import environment

S3_SCHEME = "s3://"
S3_ROOT = "/vsis3/"

_CONNECT_TIMEOUT_SECONDS = 5
_MAX_CONCURRENT_REQUESTS = 32


def is_on_s3(path: str | Path) -> bool:
    """Return whether `path` is an s3:// URL or a /vsis3 path."""
    return f"{path}/".startswith((S3_SCHEME, S3_ROOT))


def parse_path(path: str | Path) -> Path:
    """Return a normalised `S3Path` for an s3:// URL or a /vsis3 path, and a `Path` otherwise."""
    text = str(path)
    if text.startswith(S3_SCHEME):
        text = S3_ROOT + text.removeprefix(S3_SCHEME)
    normalised_text = os.path.normpath(text)
    return S3Path(normalised_text) if is_on_s3(normalised_text) else Path(text)


def to_absolute_path(path: str | os.PathLike[str]) -> str:
    """Convert a local path or an S3 URL to an absolute path, without resolving links."""
    return str(parse_path(os.fspath(path)).absolute())


def map_paths[Item, Result](
    function: Callable[[Item], Result], items_by_path: Mapping[str, Item]
) -> list[Result]:
    """Apply `function` to each item in order, using threads if any of the paths is on S3.

    Threads hide the latency of S3, but only add overhead for local files.
    """
    if not any(map(is_on_s3, items_by_path)):
        return list(map(function, items_by_path.values()))
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS, thread_name_prefix="s3") as executor:
        return list(executor.map(function, items_by_path.values()))


def build_s3_gdal_options() -> dict[str, str]:
    """Return GDAL's configuration for S3. GDAL reads the other AWS_ variables itself."""
    options = {
        # With blocks cached across opens, a replaced object would yield old and new data mixed.
        "CPL_VSIL_CURL_NON_CACHED": S3_ROOT,
        "GDAL_HTTP_MAX_RETRY": "3",
        "GDAL_HTTP_RETRY_DELAY": "1",
        "GDAL_HTTP_CONNECTTIMEOUT": str(_CONNECT_TIMEOUT_SECONDS),
        "GDAL_HTTP_LOW_SPEED_TIME": "60",
        "GDAL_HTTP_LOW_SPEED_LIMIT": "1",
    }
    if endpoint := environment.get_s3_endpoint():
        url = urlsplit(endpoint)
        options["AWS_S3_ENDPOINT"] = url.netloc
        options["AWS_VIRTUAL_HOSTING"] = "FALSE"
        options["AWS_HTTPS"] = "NO" if url.scheme == "http" else "YES"
    return options


@cache
def _get_filesystem(endpoint: str | None, is_anonymous: bool) -> Any:
    from pyarrow.fs import S3FileSystem

    return S3FileSystem(
        endpoint_override=endpoint, anonymous=is_anonymous, connect_timeout=_CONNECT_TIMEOUT_SECONDS
    )


class S3Path(PosixPath):
    """The read-only subset of `Path` that scenes need, for an object or a prefix on S3."""

    def exists(self, **_: Any) -> bool:
        """Return whether the path is an object or a prefix."""
        return bool(self._fetch_file_info().type.name != "NotFound")

    def is_file(self, **_: Any) -> bool:
        """Return whether the path is an object."""
        return bool(self._fetch_file_info().is_file)

    def is_dir(self, **_: Any) -> bool:
        """Return whether the path is a bucket or a prefix."""
        return bool(self._fetch_file_info().type.name == "Directory")

    def resolve(self, strict: bool = False) -> Self:
        """Return the path unchanged, because S3 has no symbolic links."""
        return self

    def stat(self, **_: Any) -> Any:
        """Return the object's `st_size`, and its modification time as both mtime and ctime."""
        file_info = self._fetch_file_info()
        if not file_info.is_file:
            raise self._build_not_found_error()
        return SimpleNamespace(
            st_size=file_info.size, st_mtime_ns=file_info.mtime_ns, st_ctime_ns=file_info.mtime_ns
        )

    @contextmanager
    def open(self, *_: Any, **__: Any) -> Iterator[io.RawIOBase]:  # type: ignore[override]
        """Open the object for seekable binary reading, whatever the mode."""
        with (
            self._access_filesystem() as filesystem,
            filesystem.open_input_file(self._bucket_and_key) as file,
        ):
            yield file

    def read_bytes(self) -> bytes:
        """Download the object."""
        with self.open() as file:
            return file.read()

    def list_files(self) -> list[Self]:
        """Return the sorted paths of all objects under this prefix, recursively."""
        from pyarrow.fs import FileSelector

        with self._access_filesystem() as filesystem:
            entries = filesystem.get_file_info(FileSelector(self._bucket_and_key, recursive=True))
        return sorted(type(self)(S3_ROOT + entry.path) for entry in entries if entry.is_file)

    @property
    def _bucket_and_key(self) -> str:
        return "/".join(self.parts[2:])

    def _fetch_file_info(self) -> Any:
        with self._access_filesystem() as filesystem:
            return filesystem.get_file_info(self._bucket_and_key)

    def _build_not_found_error(self) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))

    @contextmanager
    def _access_filesystem(self) -> Iterator[Any]:
        """Yield pyarrow's S3 filesystem, and translate the errors raised inside the block.

        An outage or expired credentials must stop a scan. As an `OSError`, either would make the
        scan skip the scene as unreadable.
        """
        try:
            yield _get_filesystem(environment.get_s3_endpoint(), environment.is_s3_anonymous())
        except FileNotFoundError:
            raise self._build_not_found_error() from None
        except OSError as error:
            # pyarrow exposes the AWS error code only in its message.
            if "ACCESS_DENIED" in str(error):
                raise StorageAccessDeniedError(
                    f"S3 denies access to {self}; use credentials with list and read permission"
                ) from None
            detail = str(error).rpartition("AWS Error ")[2][:200]
            raise StorageUnavailableError(
                f"the S3 request for {self} failed ({detail}); "
                "check AWS_REGION, AWS_ENDPOINT_URL and the network"
            ) from None
