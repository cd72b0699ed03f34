"""Parsing of one command's arguments with cyclopts, and execution of the command."""

from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from inspect import BoundArguments
from itertools import takewhile, zip_longest
from typing import Any, get_args, get_origin

from cyclopts import App, Argument, CycloptsError, MissingArgumentError, Parameter, Token
from cyclopts.annotations import resolve
from cyclopts.utils import is_option_like

from skysift.cli.commands import COMMANDS
from skysift.cli.help import HELP_FLAGS, format_command_help
from skysift.cli.messages import format_error, replace_field_names
from skysift.cli.options import IMPLICIT_VALUES
from skysift.cli.output import print_output
from skysift_core.errors import InvalidOptionError, SkysiftError

_END_OF_OPTIONS = "--"


class CommandParser:
    """The parser of one command, built from the signature of `run` in the command's module."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.module = import_module(f"skysift.cli.commands.{COMMANDS[name].module}")
        self._app = App(
            name=name,
            default_command=self.module.run,
            default_parameter=Parameter(
                converter=_convert_tokens,
                negative=(),
                allow_repeating=True,
                json_dict=False,
                json_list=False,
            ),
            help_flags=(),
            version_flags=(),
            print_error=False,
            exit_on_error=False,
        )

    @cached_property
    def arguments(self) -> list[Argument]:
        """The positional arguments and options, with the option groups flattened."""
        collection = self._app.assemble_argument_collection()
        return [argument for argument in collection if not argument.children]

    def parse_arguments(self, tokens: Sequence[str]) -> BoundArguments:
        """Bind `tokens` to the parameters of `run`, or raise `InvalidOptionError`."""
        try:
            _, bound_arguments, _ = self._app.parse_args(_insert_implicit_values(tokens))
        except CycloptsError as error:
            cause = " ".join(str(error).splitlines()).removesuffix(".")
            if isinstance(error, MissingArgumentError) and error.argument and not error.keyword:
                cause = f"{error.argument.name} is required"
            raise InvalidOptionError(f"{cause} (see `skysift {self.name} --help`)") from None
        return bound_arguments

    def translate_message(self, message: str) -> str:
        """Return `message` with this command's flags in place of API field names."""
        return replace_field_names(message, self.arguments)

    def format_help(self) -> str:
        """Return the command's help page."""
        sections = getattr(self.module, "HELP_SECTIONS", {})
        return format_command_help(self.name, self.arguments, sections)


def run_command(name: str, tokens: Sequence[str]) -> None:
    """Run the command `name` with the arguments `tokens`, and print its output or its help.

    Raises:
        SkysiftError: The command failed. The message names flags instead of API fields.
    """
    parser = CommandParser(name)
    if not HELP_FLAGS.isdisjoint(_get_option_tokens(tokens)):
        print(parser.format_help())
        return
    bound_arguments = parser.parse_arguments(tokens)
    _silence_service_warnings()
    try:
        output = parser.module.run(*bound_arguments.args, **bound_arguments.kwargs)
    except SkysiftError as error:
        raise type(error)(parser.translate_message(format_error(error, name))) from error
    if output is not None:
        print_output(output, parser.translate_message)


def _silence_service_warnings() -> None:
    """Hide the embedded services' log warnings, which repeat the error that the command prints.

    `serve` and `train --watch` install a handler, so their logs are not affected.
    """
    import logging  # Not at module level, because it takes a tenth of a help page's time.

    if logging.lastResort:
        logging.lastResort.setLevel(logging.ERROR)


def _get_option_tokens(tokens: Sequence[str]) -> list[str]:
    return list(takewhile(lambda token: token != _END_OF_OPTIONS, tokens))


def _insert_implicit_values(tokens: Sequence[str]) -> list[str]:
    """Give each bare flag in `IMPLICIT_VALUES` its value.

    cyclopts has no repeatable option that takes at most one value per occurrence.
    """
    option_tokens = _get_option_tokens(tokens)
    completed_tokens = []
    for token, next_token in zip_longest(option_tokens, option_tokens[1:]):
        completed_tokens.append(token)
        if token in IMPLICIT_VALUES and (next_token is None or is_option_like(next_token)):
            completed_tokens.append(IMPLICIT_VALUES[token])
    return [*completed_tokens, *tokens[len(option_tokens) :]]


def _convert_tokens(annotation: Any, tokens: Sequence[Token]) -> Any:
    """Convert the values of one parameter by calling its type.

    A `list` has one item per token. A `tuple` is one comma-separated token. The conversion of
    cyclopts is not used, because it rounds "1.5" to an integer and reads the name "none" as None.
    """
    annotation = resolve(annotation)  # Unwraps Annotated and Optional.
    container = get_origin(annotation)
    if container is None:
        return _convert_text(annotation, tokens[-1].value)
    if container is tuple:
        texts = [text for text in tokens[-1].value.split(",") if text.strip()]
    else:
        texts = [token.value for token in tokens]
    item_type = get_args(annotation)[0]
    return container(_convert_text(item_type, text) for text in texts)


def _convert_text(value_type: type, text: str) -> Any:
    try:
        return value_type(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a valid {value_type.__name__}") from None
