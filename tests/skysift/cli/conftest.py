import json

import pytest

from skysift.cli.main import main
from tests.support import build_coco, write_json, write_raster


@pytest.fixture
def scenes(tmp_path, monkeypatch):
    """A working directory with four scenes, and a label file that covers two of them."""
    monkeypatch.chdir(tmp_path)
    for name in ("first/a", "test/b", "pool/c", "pool/d"):
        write_raster(tmp_path / f"{name}.tif")
    boxes = [(10, 10, 40, 40)]
    write_json(tmp_path / "labels.json", build_coco({"a.tif": boxes, "b.tif": boxes}))


@pytest.fixture
def run_cli(capsys):
    """Run a command in this process, and return its error line, JSON object or text."""

    def run_command(command, exit_code=0):
        assert main(command.split()) == exit_code
        stdout, stderr = capsys.readouterr()
        if exit_code:
            assert not stdout
            assert stderr.count("\n") == 1
            return stderr
        return json.loads(stdout) if "--json" in command else stdout

    return run_command
