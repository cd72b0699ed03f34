import pytest

from skysift.cli.messages import format_error
from skysift.cli.output import print_error
from skysift.cli.runner import CommandParser
from skysift_core.errors import InvalidArgumentError, NoTestScenesError, UnreadableSceneError


@pytest.mark.parametrize(
    ("command", "field", "expected"),
    [
        ("add", "scene_gsd", "--scene-gsd"),
        ("add", "new_classes", "--new-class"),
        ("select", "out", "--out"),
        ("backup", "out", "DIR"),
        ("serve", "imagery_roots", "--imagery-root"),
        ("train", "dmal", "--dmal"),
        ("select", "dmal", "`skysift train --dmal`"),
        ("status", "page_token", "`page_token`"),
    ],
)
def test_field_names_become_flags_of_the_running_command(command, field, expected):
    assert CommandParser(command).translate_message(f"set `{field}`") == f"set {expected}"


def test_next_step_depends_on_the_error_class():
    assert "--split test" in format_error(NoTestScenesError("cause"), "evaluate")
    assert format_error(InvalidArgumentError("cause"), "evaluate") == "cause"


def test_relocation_is_suggested_only_for_registered_scenes():
    assert "skysift relocate" in format_error(UnreadableSceneError("cause"), "train")
    assert format_error(UnreadableSceneError("cause"), "add") == "cause"


def test_control_characters_are_escaped(capsys):
    print_error("a\n\x1b[2J.tif")
    assert capsys.readouterr().err == "skysift: a\\n\\x1b[2J.tif\n"
