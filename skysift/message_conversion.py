"""Conversion of the selection service's protobuf messages to the types of `skysift.results`."""

from collections.abc import Mapping, Sequence
from itertools import batched
from typing import Any, cast

from google.protobuf.message import Message

from skysift.results import DetectionPickResult, DetectionSelectionResult, PickResult, SceneResult
from skysift_core.rpc.messages import decode_pick_kind, decode_pick_status, decode_split
from skysift_core.v1 import selection_pb2 as pb


def message_to_dict(message: Message) -> dict[str, Any]:
    """Convert `message` to nested dictionaries and lists, with map keys sorted.

    Unlike protobuf's JSON mapping, this keeps default values, and 64-bit integers stay integers.
    """
    return {
        field.name: _convert_value(getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
    }


def _convert_value(value: Any) -> Any:
    match value:
        case str() | int() | float():
            return value
        case Message():
            return message_to_dict(value)
        case Mapping():
            return {key: _convert_value(value[key]) for key in sorted(value)}
        case _:
            return [_convert_value(item) for item in value]


def to_result[Result](result_type: type[Result], message: Message) -> Result:
    """Convert a `message` whose fields are the keys of the TypedDict `result_type`."""
    return cast(Result, message_to_dict(message))


def to_scene_result(scene: pb.Scene) -> SceneResult:
    """Convert a scene, with its split as a string."""
    result = to_result(SceneResult, scene)
    result["split"] = str(decode_split(scene.split))
    return result


def to_pick_result(pick: pb.Pick) -> PickResult:
    """Convert a pick, with its two windows flattened as in a batch's GeoJSON properties."""
    return PickResult(
        id=pick.id,
        scene=pick.scene,
        col=pick.window.col,
        row=pick.window.row,
        width=pick.window.width,
        height=pick.window.height,
        rank=pick.rank,
        score=pick.score,
        reason=pick.reason,
        kind=str(decode_pick_kind(pick.kind)),
        cost=pick.cost,
        status=str(decode_pick_status(pick.status)),
        chip=f"chips/{pick.id}.png",
        chip_col=pick.chip.col,
        chip_row=pick.chip.row,
        chip_width=pick.chip.width,
        chip_height=pick.chip.height,
        georeferenced=pick.georeferenced,
        corners=[[corner.x, corner.y] for corner in pick.corners],
    )


def to_detection_selection_result(
    response: pb.SelectFromDetectionsResponse, image_names: Sequence[str]
) -> DetectionSelectionResult:
    """Convert the columns of `response` to picks. `image_names` is in the order of the request."""
    windows = batched(response.windows, 4, strict=True)
    rows = zip(
        response.images, response.detections, windows, response.scores, response.costs, strict=True
    )
    picks = [
        DetectionPickResult(
            image=image_names[image_index],
            detection=None if detection_index < 0 else detection_index,
            col=col,
            row=row,
            width=width,
            height=height,
            score=score,
            cost=cost,
        )
        for image_index, detection_index, (col, row, width, height), score, cost in rows
    ]
    return DetectionSelectionResult(
        strategy=response.strategy, picks=picks, notes=list(response.notes)
    )
