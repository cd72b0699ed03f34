import subprocess
import sys
from importlib.metadata import version

import pytest

from selection_service.strategies.registry import STRATEGY_REGISTRY, TileStrategy
from skysift.cli.commands import COMMANDS
from skysift.cli.runner import CommandParser


def test_version_is_printed(run_cli):
    assert run_cli("--version") == f"skysift {version('skysift')}\n"


def test_program_help_lists_every_command(run_cli):
    page = run_cli("--help")
    assert all(f"\n  {name} " in page for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_argument_has_help_text(run_cli, name):
    page = " ".join(run_cli(f"{name} -h").split())
    for argument in CommandParser(name).arguments:
        assert argument.parameter.help, argument.name
        assert argument.parameter.help in page
        assert argument.is_flag() or argument.parameter.metavar, argument.name


@pytest.mark.parametrize("name", ["select", "simulate"])
def test_help_explains_every_strategy(run_cli, name):
    page = " ".join(run_cli(f"{name} --help").split())
    for strategy in STRATEGY_REGISTRY.values():
        component = strategy if isinstance(strategy, TileStrategy) else strategy.acquisition
        assert f"{component.name} {component.description}" in page
        assert isinstance(strategy, TileStrategy) or f" {strategy.level} Picks" in page


def test_simulate_help_explains_the_reference_strategies(run_cli):
    page = run_cli("simulate --help")
    assert "\n  random-whole-pool " in page
    assert "\n  unlimited " in page


def test_help_imports_no_heavy_module():
    script = (
        "import sys; from skysift.cli.main import COMMANDS, main\n"
        "assert main(['--help']) == 0 and 'cyclopts' not in sys.modules\n"
        "assert not any(main([name, '--help']) for name in COMMANDS)\n"
        "assert not {'numpy', 'grpc', 'rich'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)
