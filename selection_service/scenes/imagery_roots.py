"""Listing of scene files, restricted to the directories that clients may access."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from skysift_core.errors import (
    InvalidPathError,
    MalformedRequestError,
    OutsideImageryRootsError,
)
from skysift_core.imagery.rasters import SCENE_SUFFIXES
from skysift_core.imagery.storage import S3Path, is_on_s3, parse_path
from skysift_core.imagery.vrt import is_mosaic, read_mosaic

# A directory with this file is a batch directory. Its chips are crops of scenes, not scenes.
_BATCH_FILE_NAME = "batch.geojson"
_CHIP_DIRECTORY_NAME = "chips"


class SceneListing(NamedTuple):
    """The scene files that a request names.

    Attributes:
        files: The path as it was listed, by resolved path.
        notes: Notes for the user.
    """

    files: dict[str, str]
    notes: list[str]


def parse_absolute_path(path: str) -> Path:
    """Parse a local path or an S3 URL, and raise `InvalidPathError` unless it is absolute."""
    if "\0" in path or not parse_path(path).is_absolute():
        raise InvalidPathError(f"{path!r} is not a valid absolute path; give an absolute path")
    return parse_path(path)


class ImageryRoots:
    """The local directories and S3 prefixes under which clients may name imagery."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = [root.resolve() for root in roots]

    def list_scene_files(
        self, paths: Sequence[str], except_paths: Sequence[str] = ()
    ) -> SceneListing:
        """List the files in `paths`, searching directories recursively.

        The search skips `except_paths`, hidden files and the chips of batches. The sources of a
        listed VRT mosaic are omitted, because they are read through it.
        """
        if not paths:
            raise MalformedRequestError("`paths` is empty; give at least one scene or directory")
        excluded_paths = set(map(os.path.normpath, except_paths))
        listed_paths: dict[str, str] = {}
        for path in map(parse_absolute_path, paths):
            for file in self._expand_path(path, excluded_paths):
                listed_paths.setdefault(str(self.resolve_path(file)), os.path.normpath(file))
        source_paths = {
            str(self.resolve_path(Path(source)))
            for mosaic_path in filter(is_mosaic, listed_paths)
            for source in read_mosaic(mosaic_path).sources
        }
        files = {
            path: listed_path
            for path, listed_path in listed_paths.items()
            if path not in source_paths
        }
        source_count = len(listed_paths) - len(files)
        notes = [f"{source_count} file(s) are read through their mosaic"] if source_count else []
        return SceneListing(files, notes)

    def resolve_path(self, path: Path) -> Path:
        """Return `path` with its symbolic links resolved.

        Raises:
            OutsideImageryRootsError: The resolved path is under none of the roots.
            InvalidPathError: The path has unprintable characters.
        """
        resolved_path = parse_path(os.path.realpath(path))
        roots = (root for root in self._roots if is_on_s3(root) == is_on_s3(resolved_path))
        if not any(map(resolved_path.is_relative_to, roots)):
            raise OutsideImageryRootsError(
                f"{path} is outside the imagery roots; "
                "restart the selection service with an imagery root that contains it"
            )
        if not str(path).isprintable() or not str(resolved_path).isprintable():
            raise InvalidPathError(f"the path {str(path)!r} has unprintable characters; rename it")
        return resolved_path

    def _expand_path(self, path: Path, excluded_paths: set[str]) -> list[Path]:
        """Return `path` itself if it is a file, or else the scene files under it."""
        if not self.resolve_path(path).exists():
            raise InvalidPathError(f"{path} does not exist; correct the path")
        if not path.is_dir():
            return [path]
        candidates = _walk_prefix(path) if isinstance(path, S3Path) else self._walk_directory(path)
        files = [file for file in candidates if os.path.normpath(file) not in excluded_paths]
        if not files:
            raise InvalidPathError(
                f"{path} contains no scenes; "
                f"give a directory with {', '.join(SCENE_SUFFIXES)} files"
            )
        return files

    def _walk_directory(self, directory: Path) -> Iterator[Path]:
        """Yield the scene files under a local directory, following symbolic links."""
        visited_directories = set()
        for parent, subdirectory_names, file_names in os.walk(
            directory, onerror=_raise_listing_error, followlinks=True
        ):
            resolved_parent = self.resolve_path(Path(parent))
            if resolved_parent in visited_directories:  # Symbolic links can form a cycle.
                subdirectory_names.clear()
                continue
            visited_directories.add(resolved_parent)
            is_batch = _BATCH_FILE_NAME in file_names
            subdirectory_names[:] = sorted(
                name
                for name in subdirectory_names
                if not _is_hidden(name) and not (is_batch and name == _CHIP_DIRECTORY_NAME)
            )
            for name in sorted(file_names):
                if _has_scene_suffix(name) and not _is_hidden(name):
                    yield Path(parent, name)


def _walk_prefix(prefix: S3Path) -> Iterator[Path]:
    """Yield the scene files under an S3 prefix."""
    files = prefix.list_files()
    chip_directories = {
        file.parent / _CHIP_DIRECTORY_NAME for file in files if file.name == _BATCH_FILE_NAME
    }
    for file in files:
        is_hidden = any(map(_is_hidden, file.relative_to(prefix).parts))
        if _has_scene_suffix(file.name) and not is_hidden and file.parent not in chip_directories:
            yield file


def _has_scene_suffix(name: str) -> bool:
    return name.lower().endswith(SCENE_SUFFIXES)


def _is_hidden(name: str) -> bool:
    """Return whether `name` is a hidden file or directory, which belongs to another program."""
    return name.startswith(".")


def _raise_listing_error(error: OSError) -> None:
    raise InvalidPathError(
        f"{error.filename} cannot be listed ({error.strerror}); check its permissions"
    )
