"""Generate the gRPC stubs from protos/, or with --check fail if the committed ones differ."""

import filecmp
import shutil
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from google.api import annotations_pb2
from grpc_tools import protoc

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
GOOGLEAPIS_DIRECTORY = REPOSITORY_ROOT / "build" / "googleapis"
STUB_PACKAGE = "skysift_core/v1"
IMPORTED_PROTOS = [
    "api/annotations",
    "api/client",
    "api/field_behavior",
    "api/http",
    "api/launch_stage",
]


def stage_imported_protos() -> None:
    """Copy the imported protos for protoc and buf. One is installed under another name."""
    installed_directory = Path(annotations_pb2.__file__).parent.parent
    installed_names = {name: name for name in [*IMPORTED_PROTOS, "rpc/status"]}
    installed_names["longrunning/operations"] = "longrunning/operations_proto"
    for name, installed_name in installed_names.items():
        target = GOOGLEAPIS_DIRECTORY / "google" / f"{name}.proto"
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(installed_directory / f"{installed_name}.proto", target)


def generate_stubs(output_directory: Path) -> None:
    include_paths = [
        f"{STUB_PACKAGE}={REPOSITORY_ROOT}/protos/skysift/v1",
        GOOGLEAPIS_DIRECTORY,
        files("grpc_tools") / "_proto",
    ]
    arguments = [f"-I{include_path}" for include_path in include_paths]
    arguments += [f"--{kind}_out={output_directory}" for kind in ("python", "pyi", "grpc_python")]
    if protoc.main(["protoc", *arguments, f"{STUB_PACKAGE}/selection.proto"]):
        sys.exit("protoc failed")


def check_stubs() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        generate_stubs(Path(temporary_directory))
        for generated in (Path(temporary_directory) / STUB_PACKAGE).iterdir():
            if not filecmp.cmp(
                generated, REPOSITORY_ROOT / STUB_PACKAGE / generated.name, shallow=False
            ):
                sys.exit(f"{STUB_PACKAGE}/{generated.name} is out of date; run `make stubs`")


if __name__ == "__main__":
    stage_imported_protos()
    if "--check" in sys.argv:
        check_stubs()
    else:
        generate_stubs(REPOSITORY_ROOT)
