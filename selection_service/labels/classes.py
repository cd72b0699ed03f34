"""Matching of class names, so that a misspelling never silently becomes a class."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import combinations, zip_longest
from typing import NamedTuple

from selection_service.labels.submission import Label, Submission
from selection_service.ledger.settings import Settings
from skysift_core.errors import (
    InvalidLabelError,
    InvalidOptionError,
    LimitExceededError,
    UnknownClassError,
)

MAX_CLASSES = 256
_MAX_NAME_LENGTH = 100
_MAX_NAMES_IN_MESSAGE = 20
# Shorter words that differ by one letter are usually distinct, as in "type a" and "type b".
_MIN_MISSPELT_WORD_LENGTH = 4


class ResolvedClasses(NamedTuple):
    """The classes of one label file, in the workspace's spelling.

    Attributes:
        workspace_names: The workspace's name for each name that the imported labels use, or None
            if the class is ignored.
        covered: The classes that the file declares or has objects of.
        is_declared: Whether the file declares any of the workspace's classes.
    """

    workspace_names: dict[str, str | None]
    covered: set[str]
    is_declared: bool


def normalise_class_name(name: str) -> str:
    """Return the comparison key of `name`, which ignores case, spacing and Unicode composition."""
    return _clean_name(name).casefold()


def build_ignored_class_notes(object_count: int) -> list[str]:
    """Return a note on the objects of ignored classes, if there are any."""
    if not object_count:
        return []
    return [f"{object_count} object(s) belong to classes that the workspace ignores"]


def define_classes(
    settings: Settings, class_names: list[str], submission: Submission | None
) -> list[str]:
    """Set the workspace's classes in `settings`, and ignore the submission's others from now on.

    Return a note for each of `class_names` that the submission has no object of.

    Raises:
        InvalidArgumentError: The workspace already has different classes.
        UnknownClassError: The submission has labels, but none of `class_names`.
    """
    if not settings.classes:
        _add_classes(settings, class_names)
    elif _normalise_names(class_names) != _normalise_names(settings.classes):
        raise InvalidOptionError(
            f"`classes` is {', '.join(class_names)}, but the workspace has "
            f"{', '.join(settings.classes)}; omit it, and add a class with `new_classes`"
        )
    if not submission or not submission.labels:
        return []
    label_keys = _get_label_class_keys(submission)
    workspace_keys = _normalise_names(settings.classes)
    if label_keys.isdisjoint(workspace_keys):
        raise submission.build_error(
            UnknownClassError,
            f"there is no object of {', '.join(class_names)}; "
            f"choose `classes` from {', '.join(sorted(label_keys)[:_MAX_NAMES_IN_MESSAGE])}",
        )
    settings.ignored_classes = sorted({*settings.ignored_classes, *(label_keys - workspace_keys)})
    return [
        f"the labels have no object of class {name!r}"
        for name in class_names
        if normalise_class_name(name) not in label_keys
    ]


def resolve_classes(
    settings: Settings, submission: Submission, imported_labels: list[Label]
) -> ResolvedClasses:
    """Map the classes of `imported_labels` to the workspace's, adding new ones to `settings`.

    The first file of a workspace defines the classes. A later file adds only those that
    `submission.new_classes` or `submission.accept_all_new_classes` allows.

    Raises:
        InvalidLabelError: A label's class name is empty, too long or unprintable.
        UnknownClassError: A class is not allowed, or looks like a misspelling of another.
    """
    first_label_by_name = {label.class_name: label for label in reversed(imported_labels)}
    for name, label in first_label_by_name.items():
        if not _is_valid_name(name):
            raise submission.build_error(InvalidLabelError, _describe_invalid_name(name), label)

    if not settings.classes:
        names = dict.fromkeys(label.class_name for label in submission.labels)
        _add_classes(settings, sorted(filter(_is_valid_name, names), key=normalise_class_name))
        _require_no_misspelling(submission)
    _add_classes(settings, submission.new_classes)
    required_names = [
        name
        for name in first_label_by_name
        if normalise_class_name(name) not in settings.ignored_classes
    ]
    if submission.accept_all_new_classes:
        _add_classes(settings, sorted(required_names))

    classes_by_key = {normalise_class_name(name): name for name in settings.classes}
    for name in required_names:
        if normalise_class_name(name) not in classes_by_key:
            message = _describe_unknown_class(name, classes_by_key)
            raise submission.build_error(UnknownClassError, message, first_label_by_name[name])

    declared_keys = _normalise_names(submission.classes) & classes_by_key.keys()
    label_keys = _get_label_class_keys(submission) & classes_by_key.keys()
    return ResolvedClasses(
        workspace_names={
            name: classes_by_key.get(normalise_class_name(name)) for name in first_label_by_name
        },
        covered={classes_by_key[key] for key in declared_keys | label_keys},
        is_declared=bool(declared_keys),
    )


def _clean_name(name: str) -> str:
    """Return `name` in Unicode form NFC, with its whitespace collapsed."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def _normalise_names(names: Iterable[str]) -> set[str]:
    return set(map(normalise_class_name, names))


def _get_label_class_keys(submission: Submission) -> set[str]:
    return _normalise_names({label.class_name for label in submission.labels})


def _is_valid_name(name: str) -> bool:
    name = _clean_name(name)
    return 0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()


def _describe_invalid_name(name: str) -> str:
    return f"class name {name[:40]!r} is invalid; use 1 to {_MAX_NAME_LENGTH} printable characters"


def _describe_unknown_class(name: str, classes_by_key: Mapping[str, str]) -> str:
    if close_keys := difflib.get_close_matches(normalise_class_name(name), classes_by_key, n=1):
        hint = f"did you mean {classes_by_key[close_keys[0]]!r}?"
    else:
        hint = ", ".join(list(classes_by_key.values())[:_MAX_NAMES_IN_MESSAGE])
    remedy = "name it with `class_names`" if name.isdecimal() else "correct it"
    return (
        f"class {name!r} is not one of the workspace's classes ({hint}); "
        f"{remedy}, or add {_clean_name(name)!r} with `new_classes`"
    )


def _add_classes(settings: Settings, names: Iterable[str]) -> None:
    for name in map(_clean_name, names):
        if not _is_valid_name(name):
            raise InvalidLabelError(_describe_invalid_name(name))
        if normalise_class_name(name) not in map(normalise_class_name, settings.classes):
            settings.classes.append(name)
        if len(settings.classes) > MAX_CLASSES:
            raise LimitExceededError(
                f"there are more than {MAX_CLASSES} classes; "
                "check `class_property`, or set `classes`"
            )


def _require_no_misspelling(submission: Submission) -> None:
    """Compare the class names of a first file with each other, as no other reference exists."""
    if submission.accept_all_new_classes:
        return
    label_counts: Counter[str] = Counter()
    for name, count in Counter(label.class_name for label in submission.labels).items():
        label_counts[normalise_class_name(name)] += count
    accepted_keys = _normalise_names(submission.new_classes)
    for common_key, rare_key in combinations((key for key, _ in label_counts.most_common()), 2):
        if accepted_keys & {common_key, rare_key} or not _is_misspelling(common_key, rare_key):
            continue
        label = next(
            label
            for label in submission.labels
            if normalise_class_name(label.class_name) == rare_key
        )
        raise submission.build_error(
            UnknownClassError,
            f"class {label.class_name!r} looks like a misspelling of {common_key!r}; "
            f"correct it, or add {_clean_name(label.class_name)!r} with `new_classes`",
            label,
        )


def _is_misspelling(first: str, second: str) -> bool:
    """Return whether two names differ only by punctuation, one letter or one transposition."""
    first_words, second_words = (re.findall(r"[^\W_]+", name) for name in (first, second))
    if "".join(first_words) == "".join(second_words):
        return bool(first_words)
    differing_pairs = [
        pair for pair in zip_longest(first_words, second_words, fillvalue="") if pair[0] != pair[1]
    ]
    if len(differing_pairs) > 1:
        return False
    shorter, longer = sorted(differing_pairs[0], key=len)
    if len(longer) < _MIN_MISSPELT_WORD_LENGTH or not (shorter + longer).isalpha():
        return False
    mismatch = next(i for i, letter in enumerate(longer) if shorter[i : i + 1] != letter)
    transposed = longer[:mismatch] + longer[mismatch : mismatch + 2][::-1] + longer[mismatch + 2 :]
    # Words of equal length can differ by a substitution, and others by an insertion.
    suffix_start = mismatch + 1 if len(shorter) == len(longer) else mismatch
    return shorter == transposed or longer[mismatch + 1 :] == shorter[suffix_start:]
