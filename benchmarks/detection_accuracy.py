"""Measures AP50 on a held-out fifth of NWPU VHR-10, after default training on all other labels."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import nwpu
from skysift.cli.main import main as run_cli


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", default="20", help="the time limit of training")
    parser.add_argument("--workspace", type=Path, help="default: a temporary directory")
    options = parser.parse_args()
    scenes = nwpu.split_scenes(0)
    commands = [
        ["add", *scenes.pool, "--labels", nwpu.ANNOTATIONS],
        ["add", *scenes.held_out, "--labels", nwpu.ANNOTATIONS, "--split", "test"],
        ["train", "--task", "detect", "--max-minutes", options.minutes],
        ["evaluate"],
    ]
    with TemporaryDirectory() as temporary_directory:
        workspace = options.workspace or temporary_directory
        for arguments in commands:
            if exit_code := run_cli([*map(str, arguments), "-w", str(workspace)]):
                raise SystemExit(exit_code)


if __name__ == "__main__":
    main()
