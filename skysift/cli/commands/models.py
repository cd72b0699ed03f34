"""The `models` command."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from skysift.cli.options import (
    DEFAULT_CONNECTION_OPTIONS,
    ConnectionOptions,
    JsonFlag,
)
from skysift.cli.output import CommandOutput, format_count
from skysift.cli.session import open_client, require_workspace
from skysift.workspace import Workspace
from skysift_core.errors import (
    InvalidOptionError,
)

if TYPE_CHECKING:
    from skysift.client import Client
    from skysift.results import ModelListResult, ModelVersionResult


@Parameter(name="*", group="Options of import")
@dataclass(frozen=True, kw_only=True)
class ModelImportOptions:
    """The settings that a torchvision state dict does not contain. None selects the default."""

    name: Annotated[
        str | None, Parameter(metavar="NAME", help="The model's name. Default: detect.")
    ] = None
    classes: Annotated[
        tuple[str, ...] | None,
        Parameter(metavar="A,B", help="The class names, in the order of the model's labels."),
    ] = None
    min_size: Annotated[
        int | None,
        Parameter(metavar="PX", help="The size that tiles are resized to. Default: 800."),
    ] = None
    anchor_sizes: Annotated[
        tuple[float, ...] | None,
        Parameter(
            metavar="F,F", help="The anchor sizes, level by level. Default: 32,64,128,256,512."
        ),
    ] = None
    aspect_ratios: Annotated[
        tuple[float, ...] | None,
        Parameter(metavar="F,F", help="The anchors' aspect ratios. Default: 0.5,1,2."),
    ] = None
    mean: Annotated[
        tuple[float, ...] | None,
        Parameter(
            metavar="F,F", help="The mean of each band, in raw pixel values. Default: ImageNet's."
        ),
    ] = None
    std: Annotated[
        tuple[float, ...] | None,
        Parameter(metavar="F,F", help="The standard deviation of each band. Required with --mean."),
    ] = None


_DEFAULT_IMPORT_OPTIONS = ModelImportOptions()


def run(
    action: Annotated[
        str,
        Parameter(
            metavar="ACTION", choices=("list", "promote", "rollback", "import"), help="What to do."
        ),
    ] = "list",
    target: Annotated[
        str | None,
        Parameter(
            metavar="TARGET",
            help="NAME for list and rollback, NAME:VERSION for promote, or the file of a "
            "torchvision Faster R-CNN state dict for import.",
        ),
    ] = None,
    /,
    *,
    as_json: JsonFlag = False,
    import_options: ModelImportOptions = _DEFAULT_IMPORT_OPTIONS,
    connection: ConnectionOptions = DEFAULT_CONNECTION_OPTIONS,
) -> CommandOutput:
    """List the model versions, change the served one, or import one."""
    import_keywords = {
        name: value for name, value in asdict(import_options).items() if value is not None
    }
    if import_keywords and action != "import":
        flag = f"--{min(import_keywords).replace('_', '-')}"
        raise InvalidOptionError(f"{flag} is only for `skysift models import`; omit it")
    if not connection.models:
        require_workspace(connection)
    if action == "list":
        versions = [row for row in _list_versions(connection) if target in (None, row["name"])]
        listing: ModelListResult = {"models": versions}
        return CommandOutput(listing, _format_versions(versions), as_json)
    with open_client(connection, needs_workspace=False) as client:
        if action == "import":
            return _import_model(client, target, import_keywords, as_json)
        if action == "rollback":
            result = client.rollback(target)
        elif target is None:
            raise InvalidOptionError(
                "promote needs a version; pass NAME:VERSION, as `skysift models` lists it"
            )
        else:
            result = client.promote(target)
    return CommandOutput(result, [f"Now serving {result['model']}:{result['version']}."], as_json)


def _list_versions(connection: ConnectionOptions) -> list[ModelVersionResult]:
    if connection.server:
        with open_client(connection) as client:
            return client.models()
    # A client would import numpy and gRPC, which take longer than the rest of the command.
    from skysift.model_versions import list_versions
    from skysift_core.models.model_repository import ModelRepository

    directory = connection.models or Workspace(connection.workspace).models
    return list_versions(ModelRepository(Path(directory)))


def _import_model(
    client: Client, file: str | None, keywords: Mapping[str, Any], as_json: bool
) -> CommandOutput:
    if file is None:
        raise InvalidOptionError(
            "import needs a file; pass the state dict of a torchvision Faster R-CNN"
        )
    result = client.import_model(file, **keywords)
    classes = format_count(len(result["classes"]), "class")
    summary = f"Now serving {result['model']}:{result['version']}: {result['backbone']}, {classes}."
    return CommandOutput(result, [summary], as_json)


def _format_versions(versions: list[ModelVersionResult]) -> Iterator[str]:
    if not versions:
        yield "There is no trained model yet; run `skysift train`."
        return
    yield f"{'model':16}  served  validation AP50  objects   steps  created"
    for row in versions:
        reference = f"{row['name']}:{row['version']}"
        ap50 = "-" if row["validation_ap50"] is None else f"{row['validation_ap50']:.3f}"
        yield (
            f"{reference:16}  {'yes' if row['served'] else '':6}  {ap50:>15}  "
            f"{row.get('objects', 0):7}  {row.get('steps', 0):6}  {row['created']}"
        )
