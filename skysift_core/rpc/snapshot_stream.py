"""Conversion of snapshots, and of their scenes, windows and objects, to and from messages."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, repeat
from operator import itemgetter
from typing import Any

import shapely

from skysift_core.imagery.grid import Window
from skysift_core.imagery.scene import Scene
from skysift_core.rpc.messages import (
    chunk_messages,
    decode_pick_kind,
    decode_split,
    encode_pick_kind,
    encode_split,
)
from skysift_core.snapshot import LabelledScene, ReviewedArea, SceneObject, Snapshot
from skysift_core.v1 import selection_pb2 as pb


def build_scene_message(scene: Scene) -> pb.Scene:
    """Convert a `Scene` to its message."""
    fields: dict[str, Any] = vars(scene) | {"split": encode_split(scene.split)}
    return pb.Scene(**fields)


def read_scene(message: pb.Scene) -> Scene:
    """Convert a scene message to a `Scene`."""
    fields = {name: getattr(message, name) for name in message.DESCRIPTOR.fields_by_name}
    return Scene.from_fields(fields | {"split": decode_split(message.split)})


def build_window_message(window: Window) -> pb.Window:
    """Convert a `Window` to its message."""
    return pb.Window(**window._asdict())


def read_window(message: pb.Window) -> Window:
    """Convert a window message to a `Window`."""
    return Window(message.col, message.row, message.width, message.height)


def build_object_messages(
    objects: Sequence[SceneObject], scores: Iterable[float] | None = None
) -> Iterator[pb.SceneObject]:
    """Yield a message for each object, with the corresponding entry of `scores`, or with 0."""
    wkbs = shapely.to_wkb([scene_object.shape for scene_object in objects])
    if scores is None:
        scores = repeat(0)
    for scene_object, wkb, score in zip(objects, wkbs, scores, strict=False):
        yield pb.SceneObject(class_name=scene_object.class_name, wkb=wkb, score=score)


def read_objects(messages: Sequence[pb.SceneObject]) -> list[SceneObject]:
    """Convert object messages to `SceneObject`s, without their scores."""
    shapes = shapely.from_wkb([message.wkb for message in messages])
    class_names = (sys.intern(message.class_name) for message in messages)
    return list(map(SceneObject, class_names, shapes, strict=True))


def build_snapshot_messages(snapshot: Snapshot) -> Iterator[pb.StreamSnapshotResponse]:
    """Yield the header, then chunks of each scene's areas and objects, then unlabelled tiles."""
    yield pb.StreamSnapshotResponse(
        header=pb.SnapshotHeader(
            revision=snapshot.revision,
            tile_size=snapshot.tile_size,
            scale=snapshot.scale,
            classes=snapshot.classes,
            gsd=snapshot.gsd,
        )
    )
    for labelled_scene in snapshot.scenes:
        scene_message = build_scene_message(labelled_scene.scene)
        for areas in chunk_messages(map(_build_area_message, labelled_scene.areas)):
            chunk = pb.SnapshotScene(scene=scene_message, areas=areas)
            yield pb.StreamSnapshotResponse(scene=chunk)
        for objects in chunk_messages(build_object_messages(labelled_scene.objects)):
            chunk = pb.SnapshotScene(scene=scene_message, objects=objects)
            yield pb.StreamSnapshotResponse(scene=chunk)
    for scene, tiles in groupby(snapshot.unlabelled, key=itemgetter(0)):
        for windows in chunk_messages(build_window_message(window) for _, window in tiles):
            chunk = pb.SnapshotScene(scene=build_scene_message(scene), unlabelled_tiles=windows)
            yield pb.StreamSnapshotResponse(scene=chunk)


def read_snapshot(messages: Iterable[pb.StreamSnapshotResponse]) -> Snapshot:
    """Reassemble the snapshot from the stream that `build_snapshot_messages` yields."""
    stream = iter(messages)
    header = next(stream).header
    scenes_by_name: dict[str, LabelledScene] = {}
    unlabelled_tiles: list[tuple[Scene, Window]] = []
    for message in stream:
        chunk = message.scene
        scene = read_scene(chunk.scene)
        if chunk.unlabelled_tiles:
            unlabelled_tiles += [(scene, read_window(tile)) for tile in chunk.unlabelled_tiles]
            continue
        labelled_scene = scenes_by_name.setdefault(scene.name, LabelledScene(scene))
        labelled_scene.areas += map(_read_area, chunk.areas)
        labelled_scene.objects += read_objects(chunk.objects)
    return Snapshot(
        revision=header.revision,
        tile_size=header.tile_size,
        scale=header.scale,
        classes=list(header.classes),
        scenes=list(scenes_by_name.values()),
        unlabelled=unlabelled_tiles,
        gsd=header.gsd,
    )


def _build_area_message(area: ReviewedArea) -> pb.ReviewedArea:
    return pb.ReviewedArea(
        window=build_window_message(area.window),
        classes=area.classes,
        kind=encode_pick_kind(area.kind),
    )


def _read_area(message: pb.ReviewedArea) -> ReviewedArea:
    return ReviewedArea(
        read_window(message.window), tuple(message.classes), decode_pick_kind(message.kind)
    )
