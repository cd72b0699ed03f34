"""The entry point, which runs a command and turns its result or error into an exit code."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence

from skysift.cli.commands import COMMANDS
from skysift.cli.help import HELP_FLAGS, format_program_help
from skysift.cli.output import print_error
from skysift_core import errors
from skysift_core.runtime import environment

_DEFAULT_ENVIRONMENT = {
    "GDAL_CACHEMAX": "512",
    "GRPC_VERBOSITY": "NONE",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
}
# At the default threshold, garbage collection takes a fifth of start-up and of a large import.
_GC_THRESHOLD = 100_000
_STDERR_DESCRIPTOR = 2

_EXIT_FAILURE = 1
_EXIT_INVALID_INPUT = 2
_EXIT_UNAVAILABLE = 3
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141
_EXIT_CODES: dict[type[errors.SkysiftError], int] = {
    errors.InvalidArgumentError: _EXIT_INVALID_INPUT,
    errors.NotFoundError: _EXIT_INVALID_INPUT,
    errors.ConflictError: _EXIT_INVALID_INPUT,
    errors.PermissionDeniedError: _EXIT_INVALID_INPUT,
    errors.UnauthenticatedError: _EXIT_INVALID_INPUT,
    errors.UnavailableError: _EXIT_UNAVAILABLE,
    errors.ResourceExhaustedError: _EXIT_UNAVAILABLE,
    errors.SkysiftError: _EXIT_FAILURE,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, by default `sys.argv[1:]`, and return the exit code."""
    _configure_process()
    try:
        _dispatch_command(sys.argv[1:] if argv is None else argv)
    except errors.SkysiftError as error:
        print_error(str(error))
        return next(code for category, code in _EXIT_CODES.items() if isinstance(error, category))
    except BrokenPipeError:
        return _EXIT_BROKEN_PIPE
    except OSError as error:
        print_error(
            f"{error.filename or 'a file'}: {error.strerror or error}; "
            "check the path, its permissions and the free disk space"
        )
        return _EXIT_FAILURE
    except KeyboardInterrupt:
        print_error("interrupted; run the same command to resume")
        return _EXIT_INTERRUPTED
    return 0


def _configure_process() -> None:
    environment.set_default_variables(_DEFAULT_ENVIRONMENT)
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(_skip_final_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _skip_final_collection() -> None:
    """Skip the interpreter's final garbage collections, which take a second once torch is loaded.

    triton's bindings then report their uncollected objects as leaks. Nothing else writes to stderr
    after the exit handlers, so it is discarded in that case.
    """
    gc.freeze()
    if "triton" in sys.modules:
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STDERR_DESCRIPTOR)


def _dispatch_command(tokens: Sequence[str]) -> None:
    # cyclopts takes longer to import than `--help` takes to run, so only commands import it.
    match tokens:
        case [flag, *_] if flag in HELP_FLAGS:
            print(format_program_help())
        case ["--version", *_]:
            from importlib.metadata import version

            print(f"skysift {version('skysift')}")
        case [name, *arguments] if name in COMMANDS:
            from skysift.cli.runner import run_command

            run_command(name, arguments)
        case _:
            cause = f"{tokens[0]!r} is not a command" if tokens else "a command is required"
            raise errors.InvalidOptionError(
                f"{cause}; put one of these before any option: {', '.join(COMMANDS)}"
            )
