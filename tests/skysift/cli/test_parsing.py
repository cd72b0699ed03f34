from pathlib import Path

import pytest

from skysift.cli.runner import CommandParser
from skysift_core.errors import InvalidArgumentError


def parse_command(command):
    name, *tokens = command.split()
    bound_arguments = CommandParser(name).parse_arguments(tokens)
    bound_arguments.apply_defaults()
    return bound_arguments.arguments


def test_positional_arguments_mix_with_options():
    arguments = parse_command("add a.tif -w ws b.tif --dry-run -- -c.tif")
    assert arguments["paths"] == ("a.tif", "b.tif", "-c.tif")
    assert arguments["connection"].workspace == Path("ws")
    arguments = parse_command("models --json promote -w ws segment:1")
    assert (arguments["action"], arguments["target"]) == ("promote", "segment:1")


def test_options_accept_equals_signs_and_negative_numbers():
    arguments = parse_command("select --budget=3 --out=a=b --gamma -0.5")
    assert (arguments["budget"], arguments["out"]) == (3, "a=b")
    assert arguments["strategy_options"].gamma == -0.5


def test_lists_are_comma_separated():
    options = parse_command("models import m.pt --classes a,,b --mean=-1,2.5")["import_options"]
    assert (options.classes, options.mean) == (("a", "b"), (-1, 2.5))


def test_last_occurrence_of_an_option_wins():
    arguments = parse_command("add a --bands 1,2 --bands 3 --labels x --labels y --json --json")
    assert (arguments["scene_options"].bands, arguments["labels"]) == ((3,), "y")


@pytest.mark.parametrize("name", ["none", "null", "[1]", "{}", "true"])
def test_names_are_not_interpreted(name):
    arguments = parse_command(f"add a --default-class {name} --classes {name} --new-class {name}")
    assert arguments["label_options"].default_class == name
    assert arguments["label_options"].new_classes == [name]
    assert arguments["settings"].classes == (name,)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ("labels.json", []),
        ("labels.json --new-class", True),
        ("--new-class --replace labels.json", True),
        ("--new-class -- labels.json", True),
        ("--new-class ship labels.json --new-class=-1", ["ship", "-1"]),
        ("labels.json --new-class ship --new-class", True),
    ],
)
def test_new_class_is_repeatable_with_an_optional_value(tokens, expected):
    arguments = parse_command(f"import {tokens}")
    assert arguments["file"] == "labels.json"
    assert arguments["label_options"].to_keywords()["new_classes"] == expected


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ("", None),
        ("--shared-memory", "skysift-"),
        ("--shared-memory --insecure", "skysift-"),
        ("--shared-memory tiles-", "tiles-"),
        ("--shared-memory=", ""),
    ],
)
def test_shared_memory_has_an_optional_value(tokens, expected):
    assert parse_command(f"serve inference {tokens}")["shared_memory"] == expected


def test_imagery_root_is_repeatable():
    arguments = parse_command("serve --imagery-root a,b --imagery-root s3://c selection")
    assert arguments["selection_options"].imagery_roots == ["a,b", "s3://c"]


@pytest.mark.parametrize(
    "command",
    [
        "add",
        "add a --bands 1,x",
        "add a --split train",
        "select --budget 1",
        "select --budget 1.5 --out out",
        "select --bud 1 --out out",
        "status extra",
        "status --no-json",
        "serve inference --json",
        "demo -w workspace",
    ],
)
def test_invalid_usage_is_rejected(command):
    with pytest.raises(InvalidArgumentError, match="--help"):
        parse_command(command)
