"""Translation of errors and notes from API terms to flags and commands.

The other packages name API fields in backticks, and never name a flag or a command.
"""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from skysift_core import errors

if TYPE_CHECKING:
    from cyclopts import Argument

_FIELD_PATTERN = re.compile(r"`(\w+)`")

_FLAGS_BY_FIELD = {
    "new_classes": "--new-class",
    "imagery_roots": "--imagery-root",
}
"""The flags that are not the field's name with dashes."""

_FLAGS_OF_OTHER_COMMANDS = {
    "all_reviewed": "`skysift import --all-reviewed`",
    "classes": "`skysift models import --classes`",
    "dmal": "`skysift train --dmal`",
    "imagery_roots": "`skysift serve selection --imagery-root`",
    "model": "TARGET",  # Only `models` resolves a model and has no --model.
    "name": "`skysift train --name`",
    "shared_memory": "`skysift serve --shared-memory`",
}
"""The replacement of a field if the running command has no flag for it."""

_RELOCATE_STEP = "if scenes were moved, run `skysift relocate OLD NEW`"
_COMMANDS_WITH_SCENE_PATHS = frozenset({"add", "predict", "relocate", "simulate"})
_NEXT_STEPS: dict[type[Exception], str] = {
    errors.NoScenesError: "run `skysift add PATH`",
    errors.PoolExhaustedError: "run `skysift add PATH` or `skysift release DIR`",
    errors.InsufficientLabelsError: (
        "run `skysift add PATH --labels FILE`, or `skysift select` and then `skysift import`"
    ),
    errors.NoTestScenesError: "run `skysift add PATH --labels FILE --split test`",
    errors.NoTrainedModelError: (
        "run `skysift train --task segment|detect` or `skysift models import FILE`"
    ),
    errors.IncompatibleModelError: "see `skysift train --help` and `skysift models --help`",
    errors.ModelNotFoundError: "`skysift models` lists the versions",
    errors.CorruptModelError: "run `skysift models promote NAME:VERSION`",
    errors.NoPreviousVersionError: "run `skysift models promote NAME:VERSION`",
    errors.BatchNotFoundError: "`skysift select` creates batches, and `skysift status` lists them",
    errors.UnreadableSceneError: _RELOCATE_STEP,
    errors.PoolUnreadableError: _RELOCATE_STEP,
    errors.OutsideImageryRootsError: "start `skysift serve selection` with --imagery-root DIR",
    errors.SelectionServiceUnreachableError: "`skysift serve selection` starts it",
    errors.InferenceServiceUnreachableError: "`skysift serve inference` starts it",
    errors.InferenceTokenRejectedError: "pass --inference-token-file to `skysift serve selection`",
    errors.StudyIncompleteError: "`skysift simulate` runs or resumes a study",
}


def replace_field_names(message: str, arguments: Iterable[Argument]) -> str:
    """Replace each backticked field in `message` by its flag or metavar among `arguments`."""
    replacements = dict(_FLAGS_OF_OTHER_COMMANDS)
    flags: set[str] = set()
    for argument in arguments:
        if argument.is_positional_only() or argument.is_var_positional():
            replacements[argument.field_info.name] = argument.parameter.metavar or argument.name
        else:
            flags.update(argument.names)

    def get_replacement(match: re.Match[str]) -> str:
        field = match[1]
        flag = _FLAGS_BY_FIELD.get(field, f"--{field.replace('_', '-')}")
        return flag if flag in flags else replacements.get(field, match[0])

    return _FIELD_PATTERN.sub(get_replacement, message)


def format_error(error: Exception, command_name: str) -> str:
    """Return the message of an error in a command, followed by the next step for its class."""
    next_step = _NEXT_STEPS.get(type(error))
    # Relocation does not help with a path that the user has just typed.
    is_irrelevant = next_step == _RELOCATE_STEP and command_name in _COMMANDS_WITH_SCENE_PATHS
    return str(error) if next_step is None or is_irrelevant else f"{error} ({next_step})"
