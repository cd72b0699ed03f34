"""Long-running commands: the demos, the installed wheel and the GPU benchmark."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.processes import (
    find_program,
)

REPOSITORY_ROOT = Path(__file__).parents[2]


def assert_demo_learns(skysift_command, task, working_directory):
    command = [*skysift_command, "demo", "--task", task, "--json"]
    result = json.loads(subprocess.check_output(command, cwd=working_directory))
    assert result["synthetic"]
    assert [row["round"] for row in result["rounds"]] == [0, 1, 2]
    first_round, _, last_round = result["rounds"]
    assert last_round["objects"] > first_round["objects"]
    assert last_round["ap50"] > 0.5


def test_installed_wheel_runs_segmentation_demo(tmp_path, monkeypatch):
    uv = find_program("uv")
    monkeypatch.delenv("PYTHONPATH", raising=False)  # It could expose the checkout's packages.
    monkeypatch.setenv("UV_TOOL_DIR", str(tmp_path / "tools"))
    monkeypatch.setenv("UV_TOOL_BIN_DIR", str(tmp_path / "bin"))
    subprocess.run([uv, "build", "--wheel", "--out-dir", tmp_path], cwd=REPOSITORY_ROOT, check=True)
    (wheel_path,) = tmp_path.glob("*.whl")
    python_version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    install_command = [uv, "tool", "install", "--python", python_version, wheel_path]
    subprocess.run(install_command, cwd=tmp_path, check=True)
    executable = tmp_path / "bin/skysift"
    working_directory = tmp_path / "project"
    working_directory.mkdir()

    output = subprocess.check_output([executable, "--version"], cwd=working_directory, text=True)
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    assert project["version"] in output.split()
    assert_demo_learns([executable], "segment", working_directory)


def test_detection_demo_learns(tmp_path):
    assert_demo_learns([sys.executable, "-m", "skysift"], "detect", tmp_path)


def test_gpu_benchmark_runs_without_service_dependencies():
    blocked_modules = ["rasterio", "shapely", "grpc", "filelock", "huggingface_hub"]
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({blocked_modules}));"
        "runpy.run_module('benchmarks.gpu', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "--tiles", "2", "--tile-size", "256"]
    assert "agree with the CPU" in subprocess.check_output(command, cwd=REPOSITORY_ROOT, text=True)
