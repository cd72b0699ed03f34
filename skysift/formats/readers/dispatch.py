"""Discovery of the label files at a path, and dispatch to the reader of their format."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from skysift.formats.readers.archives import extract_zip
from skysift.formats.readers.class_names import CLASS_FILES
from skysift.formats.readers.csv_boxes import is_label_table
from skysift.formats.readers.label_file import LabelFile, LabelOptions
from skysift.formats.readers.parsing import load_json, load_text
from skysift.formats.registry import JSON_SUFFIXES, LABEL_FORMATS, TEXT_SUFFIXES
from skysift_core.errors import (
    InvalidArgumentError,
    InvalidOptionError,
    InvalidPathError,
    MalformedFileError,
)

type _FileType = tuple[str, ...]
"""The suffixes of a label format. Formats of one file type are distinguished by content."""

_FILE_TYPES = {
    suffix: label_format.suffixes
    for label_format in LABEL_FORMATS.values()
    for suffix in label_format.suffixes
}
_CSV_TYPE = LABEL_FORMATS["csv"].suffixes
_MASK_TYPE = LABEL_FORMATS["masks"].suffixes
_FORMAT_NAMES = ", ".join(LABEL_FORMATS)
_UNSUPPORTED_SUFFIXES = {".xlsx", ".xls", ".ods", ".kml", ".kmz", ".qgs", ".qgz", ".dbf", ".jpg"}
_IGNORED_DIRECTORIES = ("__MACOSX", "ImageSets")
_IGNORED_FILE_NAME = re.compile(
    r"(readme|licen[cs]e)\b.*|(train|val|valid|validation|test|trainval)\.txt|notes\.json"
    r"|dataset_meta\.json|(stuff|person_keypoints|captions|labels|image_info)_default\.json"
    r"|.*\.(aux|shp|tif|jp2)\.xml",
    re.IGNORECASE,
)
_MASK_PATH = re.compile(
    r"(^|/)(masks?|labels?|gt|segmentationclass)/|[-_. ](masks?|labels?|gt|seg)\.\w+$",
    re.IGNORECASE,
)


def read_labels(path: Path, options: LabelOptions, only_scene: str | None = None) -> LabelFile:
    """Read the labels at `path`.

    Args:
        path: A label file, a directory with label files of one format, or a zip of either.
        options: The options for reading.
        only_scene: The scene that the labels are added with, if there is exactly one. A single
            mask file of that scene's size labels it, whatever the mask's name.

    Raises:
        InvalidArgumentError: The labels cannot be read. The subclass gives the cause.
    """
    format_name = _resolve_format_name(options.format)
    label_file = LabelFile(path, options)
    if path.is_dir():
        _read_directory(label_file, format_name)
    elif not path.exists():
        raise InvalidPathError(f"{path} does not exist; check the path")
    elif path.suffix.lower() == ".zip":
        with TemporaryDirectory() as temporary_directory:
            label_file.root = Path(temporary_directory, path.stem)
            _read_zip(label_file, format_name)
    else:
        file_type = _detect_file_type(path, format_name)
        label_file.only_scene = only_scene if file_type == _MASK_TYPE else None
        label_file.nearby_paths = _find_class_files(path)
        _read_files(label_file, file_type, [path], format_name)
    return label_file


def _resolve_format_name(requested_name: str | None) -> str | None:
    if requested_name is None:
        return None
    for name, label_format in LABEL_FORMATS.items():
        if requested_name in (name, *label_format.aliases):
            return name
    raise InvalidOptionError(f"`format` is {requested_name!r}; use one of {_FORMAT_NAMES}")


def _detect_file_type(path: Path, format_name: str | None) -> _FileType:
    """Return the type of a single file. An unknown suffix implies the requested format, or JSON."""
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES and suffix not in _FILE_TYPES:
        raise MalformedFileError(
            f"{path} is not in a supported label format; convert it to one of {_FORMAT_NAMES}"
        )
    requested_type = LABEL_FORMATS[format_name].suffixes if format_name else None
    file_type = _FILE_TYPES.get(suffix) or requested_type or JSON_SUFFIXES
    if file_type == TEXT_SUFFIXES and format_name in (None, "csv") and is_label_table(path):
        file_type = _CSV_TYPE
    if requested_type not in (None, file_type):
        raise MalformedFileError(f"{path} is not a {format_name} file; omit `format`")
    return file_type


def _read_zip(label_file: LabelFile, format_name: str | None) -> None:
    """Extract `label_file.path` into the new directory `label_file.root`, and read that."""
    directory = label_file.root
    directory.mkdir()
    mask_suffixes = {*_MASK_TYPE, *LABEL_FORMATS["masks"].sidecar_suffixes}
    all_suffixes = {
        suffix
        for label_format in LABEL_FORMATS.values()
        for suffix in label_format.suffixes + label_format.sidecar_suffixes
    }
    extract_zip(label_file.path, directory, all_suffixes - mask_suffixes)
    try:
        # Rasters are usually the export's images, so they are extracted only if they may be masks.
        paths = list(_walk_files(directory))
        if (
            format_name == "masks"
            or any(path.name == "labelmap.txt" for path in paths)
            or not _group_by_file_type(directory, paths)
        ):
            extract_zip(label_file.path, directory, mask_suffixes)
        _read_directory(label_file, format_name)
    except InvalidArgumentError as error:
        # Name the zip instead of the temporary directory.
        raise type(error)(str(error).replace(str(directory), str(label_file.path))) from None


def _read_directory(label_file: LabelFile, format_name: str | None) -> None:
    directory = label_file.root
    paths = list(_walk_files(directory))
    paths_by_type = _group_by_file_type(directory, paths)
    file_types = list(paths_by_type)
    if format_name:
        requested_type = LABEL_FORMATS[format_name].suffixes
        file_types = [requested_type] if requested_type in paths_by_type else []
    elif len(file_types) > 1 and _MASK_TYPE in file_types:
        # Next to other label files, rasters are the images. The exception is Pascal VOC, which
        # stores its masks separately from its boxes.
        parent_names = {path.parent.name for path in paths_by_type[_MASK_TYPE]}
        if "SegmentationClass" not in parent_names:
            file_types.remove(_MASK_TYPE)
    if not file_types:
        raise InvalidPathError(
            f"{directory} contains no {format_name or 'label'} files; "
            f"provide labels as one of {_FORMAT_NAMES}"
        )
    if len(file_types) > 1:
        examples = " and ".join(paths_by_type[file_type][0].name for file_type in file_types)
        raise InvalidPathError(
            f"{directory} contains several label formats ({examples}); "
            "pass a single file, or set `format`"
        )
    [file_type] = file_types
    label_file.nearby_paths = [*paths, *_find_class_files(directory)]
    _read_files(label_file, file_type, paths_by_type[file_type], format_name)


def _walk_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory` in sorted order, except hidden and ignored ones."""
    for parent, directory_names, file_names in os.walk(directory):
        directory_names[:] = sorted(
            name
            for name in directory_names
            if not name.startswith(".") and name not in _IGNORED_DIRECTORIES
        )
        yield from (Path(parent, name) for name in sorted(file_names) if not name.startswith("."))


def _group_by_file_type(directory: Path, paths: list[Path]) -> dict[_FileType, list[Path]]:
    """Return those `paths` under `directory` that may be label files, by file type."""
    paths_by_type = defaultdict(list)
    for path in paths:
        file_type = _FILE_TYPES.get(path.suffix.lower())
        is_metadata = path.name.lower() in CLASS_FILES or _IGNORED_FILE_NAME.fullmatch(path.name)
        if file_type and not is_metadata:
            paths_by_type[file_type].append(path)
    # Next to another label format, tables without a label header are metadata.
    has_several_types = len(paths_by_type.keys() - {_MASK_TYPE}) > 1
    if has_several_types and not any(map(is_label_table, paths_by_type.get(_CSV_TYPE, ()))):
        paths_by_type.pop(_CSV_TYPE, None)
    # Masks may be stored among the images that they label. If so, their paths identify them.
    mask_paths = [
        path
        for path in paths_by_type.get(_MASK_TYPE, ())
        if _MASK_PATH.search(path.relative_to(directory).as_posix())
    ]
    if mask_paths:
        paths_by_type[_MASK_TYPE] = mask_paths
    return dict(paths_by_type)


def _find_class_files(path: Path) -> list[Path]:
    """Return the class name files next to `path`, and up to two levels above a "labels" path."""
    path = path.absolute()
    directories = [
        directory
        for level, directory in enumerate(path.parents[:3])
        if level == 0 or "labels" in path.parts[-level - 1 :]
    ]
    candidates = (directory / name for directory in directories for name in CLASS_FILES)
    return [candidate for candidate in candidates if candidate.is_file()]


def _read_files(
    label_file: LabelFile, file_type: _FileType, paths: list[Path], format_name: str | None
) -> None:
    if file_type == JSON_SUFFIXES:
        for path in paths:
            _read_json(label_file, path, format_name)
    else:
        read = LABEL_FORMATS[format_name or _detect_format(file_type, paths)].load_reader()
        read(label_file, paths)


def _get_format_names(file_type: _FileType) -> list[str]:
    return [name for name, entry in LABEL_FORMATS.items() if entry.suffixes == file_type]


def _detect_format(file_type: _FileType, paths: list[Path]) -> str:
    """Return the format of files other than JSON. An empty text file fits every text format."""
    names = _get_format_names(file_type)
    if len(names) == 1:
        return names[0]
    lines = (line.strip() for path in paths for line in load_text(path).split("\n"))
    first_line = next(filter(None, lines), "")
    matching_names = [name for name in names if LABEL_FORMATS[name].is_match(first_line)]
    default_names = [name for name in names if not LABEL_FORMATS[name].detector]
    return (matching_names or default_names or names)[0]


def _read_json(label_file: LabelFile, path: Path, format_name: str | None) -> None:
    document = load_json(path)
    names = _get_format_names(JSON_SUFFIXES)
    detected_name = next((name for name in names if LABEL_FORMATS[name].is_match(document)), None)
    if detected_name is None:
        raise MalformedFileError(
            f"{path} is JSON, but not in a supported label format; "
            f"export it as one of {', '.join(names)}"
        )
    if format_name not in (None, detected_name):
        raise MalformedFileError(f"{path} is {detected_name}, not {format_name}; omit `format`")
    read = LABEL_FORMATS[detected_name].load_reader()
    read(label_file, path, document)
