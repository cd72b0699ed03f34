import os
import shutil
import subprocess
import sys
from pathlib import Path

import skysift_core

SCRIPT = """
import numpy as np
from skysift_core.geometry import nms

assert nms.compute_nms_indices(np.array([[0, 0, 1, 1]] * 2), 0.5).tolist() == [0]
print(len(nms._suppress_boxes.stats.cache_hits))
"""


def test_kernels_run_and_are_cached_when_the_package_is_read_only(tmp_path):
    package_directory = shutil.copytree(
        Path(skysift_core.__file__).parent,
        tmp_path / "skysift_core",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    # Unlike permissions, a regular file at the directory's path also blocks the root user.
    (package_directory / "geometry" / "__pycache__").touch()
    (tmp_path / "unwritable").touch()

    def count_cache_hits(cache_name):
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / cache_name)}
        command = [sys.executable, "-c", SCRIPT]
        return int(subprocess.check_output(command, cwd=tmp_path, env=environment))

    assert count_cache_hits("writable") == 0
    assert count_cache_hits("writable") == 1
    assert count_cache_hits("unwritable") == 0
