"""Help pages in plain text. The formatters of cyclopts import rich, which slows start-up."""

import shutil
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

from skysift.cli.commands import COMMANDS

if TYPE_CHECKING:
    from cyclopts import Argument, Group

type HelpSections = Mapping[str, Mapping[str, str]]
"""The description of each term, by section title."""

HELP_FLAGS = frozenset({"-h", "--help"})

_HELP_ENTRY = {"-h, --help": "Show this help and exit."}
_DESCRIPTION_COLUMN = 28
_MIN_WIDTH = 60
_MAX_WIDTH = 120


def format_program_help() -> str:
    """Return the page of `skysift --help`."""
    sections = {
        "Commands": {name: command.summary for name, command in COMMANDS.items()},
        "Options": _HELP_ENTRY | {"--version": "Show the installed version and exit."},
    }
    description = (
        "Select the satellite tiles that are most worth labelling.\n"
        "`skysift COMMAND --help` lists the options of a command."
    )
    return _format_page("skysift COMMAND [OPTIONS]", description, sections)


def format_command_help(
    name: str, arguments: Sequence[Argument], extra_sections: HelpSections
) -> str:
    """Return the page of `skysift NAME --help`, which ends with `extra_sections`."""
    usage_terms = ["skysift", name]
    sections = defaultdict[str, dict[str, str]](dict, Arguments={}, Options={})
    for argument in arguments:
        term = _format_term(argument)
        if argument.required:
            usage_terms.append(term)
        elif argument.is_positional_only():
            usage_terms.append(f"[{term}]")
        sections[_get_section_title(argument)][term] = _format_description(argument)
    sections["Options"] |= _HELP_ENTRY
    usage = " ".join([*usage_terms, "[OPTIONS]"])
    return _format_page(usage, COMMANDS[name].summary, {**sections, **extra_sections})


def _get_section_title(argument: Argument) -> str:
    if argument.is_positional_only() or argument.is_var_positional():
        return "Arguments"
    if not argument.keys:  # It is a parameter of `run`, not a field of an option group.
        return "Options"
    [group] = cast("tuple[Group, ...]", argument.parameter.group)
    return group.name


def _format_term(argument: Argument) -> str:
    metavar = argument.parameter.metavar or ""
    if argument.is_var_positional():
        return f"{metavar}..."
    if argument.is_positional_only():
        return metavar
    return f"{', '.join(sorted(argument.names, key=len))} {metavar}".rstrip()


def _format_description(argument: Argument) -> str:
    sentences = [argument.parameter.help or ""]
    if choices := argument.get_choices():
        sentences.append(f"Choices: {', '.join(choices)}.")
    default = argument.field_info.default
    has_default = not argument.required and default is not False and default not in (None, (), [])
    if has_default:
        sentences.append(f"Default: {default}.")
    return " ".join(sentences)


def _format_page(usage: str, description: str, sections: HelpSections) -> str:
    width = min(max(shutil.get_terminal_size().columns, _MIN_WIDTH), _MAX_WIDTH)
    indent = " " * _DESCRIPTION_COLUMN
    lines = [f"Usage: {usage}", "", description]
    for title, entries in sections.items():
        if entries:
            lines += ["", f"{title}:"]
        for term, text in entries.items():
            first_indent = f"  {term}  ".ljust(_DESCRIPTION_COLUMN)
            lines += textwrap.wrap(
                text,
                width,
                initial_indent=first_indent,
                subsequent_indent=indent,
                break_on_hyphens=False,
            )
    return "\n".join(lines)
