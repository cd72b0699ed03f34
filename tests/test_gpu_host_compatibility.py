"""`benchmarks.gpu` must run on GPU hosts, which often have Python 3.12."""

import tomllib
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[1]


def expand_braces(pattern):
    """Expand one {a,b} group of a ruff glob, which pathlib does not support."""
    prefix, _, remainder = pattern.partition("{")
    alternatives, _, suffix = remainder.partition("}")
    return [prefix + alternative + suffix for alternative in alternatives.split(",")]


def test_ruff_checks_every_import_of_the_gpu_benchmark_as_python_3_12():
    configuration = tomllib.loads((ROOT / "pyproject.toml").read_text())
    patterns = configuration["tool"]["ruff"]["per-file-target-version"]
    checked = {path for key in patterns for glob in expand_braces(key) for path in ROOT.glob(glob)}
    graph = grimp.build_graph("benchmarks", "skysift_core", "trainer", cache_dir=None)
    modules = graph.find_upstream_modules("benchmarks.gpu")
    assert "skysift_core.networks.unet" in modules
    paths = {ROOT / f"{module.replace('.', '/')}.py" for module in modules}
    assert {path for path in paths if path.exists()} - checked == set()
