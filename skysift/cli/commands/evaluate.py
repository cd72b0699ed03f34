"""The `evaluate` command."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from skysift.cli.options import (
    DEFAULT_CONNECTION_OPTIONS,
    ConnectionOptions,
    JsonFlag,
    ModelOption,
)
from skysift.cli.output import CommandOutput, format_count
from skysift.cli.session import open_client
from skysift_core.runtime.allocator import reuse_large_buffers

if TYPE_CHECKING:
    from skysift.results import EvaluateResult


def run(
    *,
    model: ModelOption = None,
    as_json: JsonFlag = False,
    connection: ConnectionOptions = DEFAULT_CONNECTION_OPTIONS,
) -> CommandOutput:
    """Score a model version on the test scenes."""
    reuse_large_buffers()
    with open_client(connection) as client:
        result = client.evaluate(model)
    return CommandOutput(result, _format_result(result), as_json)


def _format_result(result: EvaluateResult) -> Iterator[str]:
    scenes = format_count(result["scenes"], "test scene")
    objects = format_count(result["objects"], "object")
    reference = f"{result['model']}:{result['version']}"
    yield f"{reference} has AP50 {result['ap50']:.3f} on {scenes} with {objects}."
    if len(result["ap50_by_class"]) > 1:
        for class_name, ap50 in result["ap50_by_class"].items():
            yield f"  {ap50:.3f}  {class_name}"
    for third, ap50 in result["ap50_by_third"].items():
        yield f"{third.capitalize()} classes: {ap50:.3f} ({', '.join(result['thirds'][third])})"
    if "half_area_curve" in result:
        yield "Half-area curve (an object is detected if one prediction covers half of it):"
        for key in ("threshold", "precision", "recall"):
            yield f"  {key:10}" + "".join(
                f"{point[key]:6.2f}" for point in result["half_area_curve"]
            )
