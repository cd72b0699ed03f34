"""Printing of results and errors, and the formatting that several commands share."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from skysift.results import ExportResult, PredictResult

DRY_RUN_NOTICE = "Dry run: nothing was changed. This is what would happen."


class CommandOutput(NamedTuple):
    """What a command prints.

    Attributes:
        result: The JSON object. Its "notes", if any, are printed in both modes.
        lines: The text summary. It is not consumed if `as_json` is set.
        as_json: Whether to print `result` instead of `lines`.
    """

    result: Mapping[str, Any]
    lines: Iterable[str]
    as_json: bool


def print_output(output: CommandOutput, translate_note: Callable[[str], str]) -> None:
    """Print `output`. With JSON, the notes go to standard error and stay verbatim in the object."""
    if output.as_json:
        import json

        print(json.dumps(output.result))
    else:
        for line in output.lines:
            print(_escape_unprintable(line))
    note_stream = sys.stderr if output.as_json else sys.stdout
    for note in output.result.get("notes", ()):
        print(f"note: {_escape_unprintable(translate_note(note))}", file=note_stream)


def print_error(message: str) -> None:
    """Print `message` as one line on standard error."""
    print(f"skysift: {_escape_unprintable(message)}", file=sys.stderr)


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`, as in "1,200 boxes"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}{'es' if noun.endswith(('x', 's')) else 's'}"


def format_class_counts(
    objects_by_class: Mapping[str, int], new_classes: Collection[str] = ()
) -> Iterator[str]:
    """Yield one line per class, unless there is only one class and it is not new."""
    if new_classes or len(objects_by_class) > 1:
        for name, count in objects_by_class.items():
            yield f"{count:10,}  {name}{' (new)' if name in new_classes else ''}"


def format_written_objects(result: ExportResult | PredictResult) -> Iterator[str]:
    """Yield the summary of a file of objects."""
    objects = format_count(result["objects"], "object")
    yield f"Wrote {objects} on {format_count(result['scenes'], 'scene')} to {result['file']}."
    yield from format_class_counts(result["objects_by_class"])


def _escape_unprintable(line: str) -> str:
    """Escape control characters, so that names from files cannot inject terminal sequences."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
