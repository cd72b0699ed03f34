"""The `predict` command."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from skysift.cli.options import (
    DEFAULT_CONNECTION_OPTIONS,
    DEFAULT_SCENE_OPTIONS,
    ConnectionOptions,
    JsonFlag,
    ModelOption,
    OverwriteFlag,
    SceneOptions,
)
from skysift.cli.output import CommandOutput, format_count, format_written_objects
from skysift.cli.session import open_client
from skysift_core.runtime.allocator import reuse_large_buffers

if TYPE_CHECKING:
    from skysift.results import PredictResult


def run(
    *paths: Annotated[
        str,
        Parameter(
            metavar="PATH",
            required=True,
            help="Scene files or directories. They need not be registered.",
        ),
    ],
    out: Annotated[str, Parameter(metavar="FILE", help="The output file: .gpkg or .geojson.")],
    model: ModelOption = None,
    threshold: Annotated[
        float | None,
        Parameter(metavar="F", help="The probability or score threshold. Default: the version's."),
    ] = None,
    probability: Annotated[
        bool, Parameter(help="Also write a probability map of each scene, as a COG.")
    ] = False,
    uncertainty: Annotated[
        bool, Parameter(help="Also write an uncertainty map of each scene, as a COG.")
    ] = False,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
    scene_options: SceneOptions = DEFAULT_SCENE_OPTIONS,
    connection: ConnectionOptions = DEFAULT_CONNECTION_OPTIONS,
) -> CommandOutput:
    """Write a model's predicted objects, and optionally its maps."""
    reuse_large_buffers()
    with open_client(connection, needs_workspace=not connection.models) as client:
        result = client.predict(
            paths,
            out,
            model=model,
            threshold=threshold,
            probability=probability,
            uncertainty=uncertainty,
            overwrite=overwrite,
            **asdict(scene_options),
        )
    return CommandOutput(result, _format_result(result), as_json)


def _format_result(result: PredictResult) -> Iterator[str]:
    yield from format_written_objects(result)
    if map_paths := result["maps"]:
        yield f"Wrote {format_count(len(map_paths), 'map')}, such as {map_paths[0]}."
