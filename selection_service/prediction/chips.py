"""Rendering of chips: PNG images of picks, with the pick's area and labelled objects outlined."""

import io
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby

import numpy as np
import shapely
from PIL import Image, ImageDraw

from selection_service.ledger.picks import Pick
from skysift_core.errors import UnreadableSceneError
from skysift_core.imagery.display import convert_to_rgb
from skysift_core.imagery.reader import Tile, open_scene
from skysift_core.imagery.scene import Scene
from skysift_core.snapshot import SceneObject

_AREA_COLOUR = "yellow"
_LABELLED_OBJECT_COLOUR = "cyan"
_ENCODER_THREAD_COUNT = 4


def group_picks_by_scene(picks: list[Pick]) -> Iterator[tuple[int, list[Pick]]]:
    """Yield each scene id with its picks in row-major order, which is the fastest to read."""
    ordered = sorted(picks, key=lambda pick: (pick.scene_id, pick.area.row, pick.area.col))
    for scene_id, scene_picks in groupby(ordered, lambda pick: pick.scene_id):
        yield scene_id, list(scene_picks)


def render_chips(
    picks: list[Pick],
    scenes: dict[int, Scene],
    objects: dict[int, list[SceneObject]],
    bands: Sequence[int] = (),
) -> Iterator[tuple[str, bytes | UnreadableSceneError]]:
    """Yield each pick's id with its PNG or its read error. Encoding overlaps with reading.

    Args:
        picks: The picks to render. They are not yielded in this order.
        scenes: The picks' scenes, by scene id.
        objects: The labelled objects, by scene id.
        bands: Three band numbers for RGB or one for greyscale, from 1; empty for the default.
    """
    pending: deque[tuple[str, Future[bytes]]] = deque()
    with ThreadPoolExecutor(_ENCODER_THREAD_COUNT) as executor:
        for scene_id, scene_picks in group_picks_by_scene(picks):
            tree = shapely.STRtree([scene_object.shape for scene_object in objects[scene_id]])
            for pick, tile in _read_chips(scenes[scene_id], scene_picks):
                if isinstance(tile, UnreadableSceneError):
                    yield pick.id, tile
                    continue
                shapes = tree.geometries[tree.query(shapely.box(*pick.chip.bounds))]
                pending.append((pick.id, executor.submit(_encode_chip, tile, pick, shapes, bands)))
                if len(pending) > _ENCODER_THREAD_COUNT:
                    pick_id, future = pending.popleft()
                    yield pick_id, future.result()
        for pick_id, future in pending:
            yield pick_id, future.result()


def _read_chips(
    scene: Scene, picks: list[Pick]
) -> Iterator[tuple[Pick, Tile | UnreadableSceneError]]:
    """Reopen the scene after each error, so that a corrupt block fails only its own chips."""
    remaining = deque(picks)
    while remaining:
        try:
            with open_scene(scene) as reader:
                while remaining:
                    tile = reader.read_window(remaining[0].chip)
                    yield remaining.popleft(), tile
        except UnreadableSceneError as error:
            yield remaining.popleft(), error


def _encode_chip(tile: Tile, pick: Pick, shapes: np.ndarray, bands: Sequence[int]) -> bytes:
    image = Image.merge("RGB", [Image.fromarray(band) for band in convert_to_rgb(tile, bands)])
    draw = ImageDraw.Draw(image)
    origin = np.array([pick.chip.col, pick.chip.row])
    for ring in shapely.get_rings(shapely.get_parts(shapes)):
        points = shapely.get_coordinates(ring) - origin
        draw.line(points.ravel().tolist(), _LABELLED_OBJECT_COLOUR)
    # The outline is one pixel outside the area, so that it hides none of the area's pixels.
    corners = np.reshape(pick.area.bounds, (2, 2)) - origin - [[1], [0]]
    draw.rectangle(corners.ravel().tolist(), outline=_AREA_COLOUR)
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
