"""The `select` command."""

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from selection_service.strategies.registry import AUTO
from skysift.cli.options import (
    DEFAULT_CONNECTION_OPTIONS,
    DEFAULT_STRATEGY_OPTIONS,
    ConnectionOptions,
    JsonFlag,
    ModelOption,
    StrategyOptions,
)
from skysift.cli.output import CommandOutput, format_count
from skysift.cli.session import open_client
from skysift.cli.strategy_help import STRATEGY_HELP_SECTIONS
from skysift.formats.registry import BATCH_FORMATS
from skysift_core.enums import BudgetUnit, PickStatus
from skysift_core.runtime.allocator import reuse_large_buffers

if TYPE_CHECKING:
    from skysift.results import BatchResult

HELP_SECTIONS = STRATEGY_HELP_SECTIONS

_DEFAULT_NEXT_STEP = "Label them, then run `skysift import FILE --batch {out}`."
_NEXT_STEPS = {
    "qgis": "Open {out}/batch.qgs, label and set each pick's status, "
    "then run `skysift import {out}`.",
    "cvat": "Load {out}/cvat.zip in CVAT, export as COCO, "
    "then run `skysift import ZIP --batch {out}`.",
    "label-studio": "Load {out}/config.xml and tasks.json in Label Studio, export as JSON, "
    "then run `skysift import FILE --batch {out}`.",
}


def run(
    *,
    budget: Annotated[int, Parameter(metavar="N", help="The size of the batch, in --unit.")],
    out: Annotated[
        str, Parameter(metavar="DIR", help="The batch directory, for batch.geojson and the chips.")
    ],
    strategy: Annotated[str, Parameter(metavar="NAME", help="One of the strategies below.")] = AUTO,
    model: ModelOption = None,
    seed: Annotated[int, Parameter(metavar="N", help="The random seed.")] = 0,
    aoi: Annotated[
        str | None, Parameter(metavar="FILE", help="Select only within the polygons of this file.")
    ] = None,
    aoi_crs: Annotated[
        str | None,
        Parameter(
            metavar="EPSG:N",
            help="The CRS of --aoi, if it declares none and is not in longitude and latitude.",
        ),
    ] = None,
    layer: Annotated[
        str | None, Parameter(metavar="NAME", help="The layer of --aoi, if it has several.")
    ] = None,
    format: Annotated[
        str,
        Parameter(
            metavar="FORMAT",
            choices=tuple(BATCH_FORMATS),
            help="The labelling tool to write files for.",
        ),
    ] = "geojson",
    no_chips: Annotated[bool, Parameter(help="Write only batch.geojson.")] = False,
    chip_bands: Annotated[
        tuple[int, ...],
        Parameter(metavar="R,G,B", help="The 1-based bands of the chips. Default: 1,2,3."),
    ] = (),
    no_prefill: Annotated[
        bool, Parameter(help="Do not include the model's predicted objects.")
    ] = False,
    image_url: Annotated[
        str | None,
        Parameter(metavar="URL", help="The URL from which Label Studio loads the chips."),
    ] = None,
    as_json: JsonFlag = False,
    strategy_options: StrategyOptions = DEFAULT_STRATEGY_OPTIONS,
    connection: ConnectionOptions = DEFAULT_CONNECTION_OPTIONS,
) -> CommandOutput:
    """Select a batch and write it to `out`, or resume the batch that `out` holds."""
    reuse_large_buffers()
    with open_client(connection) as client:
        result = client.select(
            budget,
            out,
            strategy=strategy,
            model=model,
            seed=seed,
            aoi=aoi,
            aoi_crs=aoi_crs,
            layer=layer,
            format=format,
            chips=not no_chips,
            chip_bands=chip_bands,
            prefill=not no_prefill,
            image_url=image_url,
            **asdict(strategy_options),
        )
    lines = [_format_batch(result)]
    if any(pick["status"] != PickStatus.RELEASED for pick in result["picks"]):
        lines.append(_NEXT_STEPS.get(format, _DEFAULT_NEXT_STEP).format(out=out))
    return CommandOutput(result, lines, as_json)


def _format_batch(batch: BatchResult) -> str:
    kind_counts = Counter(pick["kind"] for pick in batch["picks"])
    picks = " and ".join(format_count(count, kind) for kind, count in kind_counts.items())
    scenes = format_count(len({pick["scene"] for pick in batch["picks"]}), "scene")
    summary = f"Picked {picks} in {scenes} by {batch['strategy']}"
    if batch["model"]:
        summary += f" with {batch['model']}"
    if batch["unit"] == BudgetUnit.OBJECTS:
        summary += f": about {format_count(batch['cost'], 'object')} to label"
    return f"{summary}."
