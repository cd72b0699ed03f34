"""Mappings from class ids to class names, given as an option or in a file."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from skysift.formats.readers.parsing import load_text, to_text, translate_parse_errors
from skysift_core.errors import AmbiguousLabelsError, MalformedFileError

type ClassNames = dict[str, str]
"""Class names, keyed by a decimal class id or by a colour as "red,green,blue"."""

YOLO_CLASS_FILES = ("data.yaml", "data.yml", "dataset.yaml", "obj.names", "classes.txt")
MASK_CLASS_FILES = ("classes.txt", "labelmap.txt")
CLASS_FILES = tuple(dict.fromkeys(YOLO_CLASS_FILES + MASK_CLASS_FILES))

_YAML_SUFFIXES = (".yaml", ".yml")
_ID_LINE = re.compile(r"(\d{1,9})\s*[:=\t]\s*(.+)")
_COLOUR_LINE = re.compile(r"([^:]+):\s*(\d+,\d+,\d+)\s*(?::.*)?")


def resolve_class_names(source: str | os.PathLike[str] | Sequence[str]) -> ClassNames:
    """Return the class names in a file, a sequence or a comma-separated string."""
    if not isinstance(source, str | os.PathLike):
        return _parse_lines(source)
    text = os.fspath(source)
    is_path = not isinstance(source, str) or text.endswith((".txt", ".names", *_YAML_SUFFIXES))
    # `os.path.isfile` returns False for a list of names that is too long to be a file name.
    if is_path or os.path.isfile(text):  # noqa: PTH113
        return _load_class_names(Path(text))
    return _parse_lines(text.split(","))


def find_class_names(paths: Iterable[Path], file_names: Collection[str]) -> ClassNames:
    """Return the class names in those `paths` that have one of `file_names`, which must agree."""
    candidates = {
        path: _load_class_names(path) for path in paths if path.name.lower() in file_names
    }
    if not candidates:
        return {}
    first_path = next(iter(candidates))
    for path, class_names in candidates.items():
        if class_names != candidates[first_path]:
            raise AmbiguousLabelsError(
                f"{first_path} and {path} list different class names; "
                "set `class_names` to one of them"
            )
    # Equal mappings may list their classes in different orders. The last file's order is used.
    return class_names


def _load_class_names(path: Path) -> ClassNames:
    text = load_text(path)
    with translate_parse_errors(path, "class names"):
        if path.suffix.lower() in _YAML_SUFFIXES:
            return _parse_yaml(text)
        return _parse_lines([line for line in text.split("\n") if not line.startswith("#")])


def _parse_yaml(text: str) -> ClassNames:
    """Parse the 'names' of an Ultralytics dataset configuration."""
    import yaml

    try:
        config = yaml.load(text, yaml.BaseLoader)  # BaseLoader keeps `no` and `010` as strings.
    except yaml.YAMLError as error:
        raise ValueError(error) from None
    if "kpt_shape" in config:
        raise MalformedFileError("the dataset has keypoints; export it as boxes or polygons")
    names = config["names"]
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    return {to_text(class_id): to_text(name) for class_id, name in pairs}


def _parse_lines(lines: Sequence[str]) -> ClassNames:
    """Parse lines of the form "name" (ids start at 0), "7: name" or CVAT's "name:255,0,0::"."""
    class_names: ClassNames = {}
    for index, line in enumerate(filter(None, map(str.strip, lines))):
        if colour_match := _COLOUR_LINE.fullmatch(line):
            name, colour = colour_match.groups()
            class_names |= dict.fromkeys([colour, str(index)], name.strip())
            continue
        if id_match := _ID_LINE.fullmatch(line):
            class_id, name = str(int(id_match[1])), id_match[2]
        else:
            class_id, name = str(index), line
        if class_names.setdefault(class_id, name) != name:
            raise AmbiguousLabelsError(
                f"class {class_id} is named both {class_names[class_id]!r} and {name!r}; "
                "remove one name"
            )
    return class_names
