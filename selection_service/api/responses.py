"""Responses that are read from the ledger: pages of scenes and picks, chips and the status."""

import re
from collections.abc import Iterator

import numpy as np

from selection_service.ledger import views
from selection_service.ledger.batches import get_finished_batch, get_latest_batch_id
from selection_service.ledger.database import Connection, Ledger
from selection_service.ledger.label_records import load_objects
from selection_service.ledger.picks import Pick, load_picks
from selection_service.ledger.scenes import load_scenes
from selection_service.pool.tile_pool import TilePool
from selection_service.scoring.inference_client import InferenceClient
from skysift_core.enums import Task
from skysift_core.errors import (
    InvalidOptionError,
    MalformedRequestError,
    OutOfRangeError,
    PickNotFoundError,
    SkysiftError,
    require_range,
)
from skysift_core.imagery.georeferencing import LON_LAT, reproject_points, transform_pixels_to_map
from skysift_core.imagery.scene import Scene
from skysift_core.limits import MAX_SEED
from skysift_core.rpc.messages import CHUNK_BYTES, chunk_messages, encode_pick_kind
from skysift_core.rpc.snapshot_stream import (
    build_scene_message,
    build_snapshot_messages,
    build_window_message,
)
from skysift_core.v1 import selection_pb2 as pb

_MAX_SCENES_PER_PAGE = 500
_MAX_PICKS_PER_PAGE = 5000
_MAX_UNLABELLED_TILES = 100_000


def build_scene_page(request: pb.ListScenesRequest, ledger: Ledger) -> pb.ListScenesResponse:
    """Return one page of scenes. The page token is the ledger id of the page's last scene."""
    after_id, page_size = _parse_pagination(request, _MAX_SCENES_PER_PAGE)
    with ledger.begin_read() as connection:
        # One extra row shows whether there is another page.
        stored_scenes = load_scenes(
            connection, batch_id=request.batch or None, after_id=after_id, limit=page_size + 1
        )
    messages = (build_scene_message(stored.scene) for stored in stored_scenes[:page_size])
    page = next(chunk_messages(messages), [])
    token = str(stored_scenes[len(page) - 1].id) if len(stored_scenes) > len(page) else ""
    return pb.ListScenesResponse(scenes=page, next_page_token=token)


def build_batch_page(request: pb.GetBatchRequest, ledger: Ledger) -> pb.GetBatchResponse:
    """Return a batch and one page of its picks. The page token is the last pick's rank."""
    after_rank, page_size = _parse_pagination(request, _MAX_PICKS_PER_PAGE)
    with ledger.begin_read() as connection:
        batch_id = request.id or get_latest_batch_id(connection)
        batch = pb.Batch(**get_finished_batch(connection, batch_id).outcome or {})
        picks = load_picks(connection, batch_id=batch_id, after_rank=after_rank, limit=page_size)
        scenes = _load_batch_scenes(connection, batch_id)
    messages = (_build_pick_message(pick, scenes[pick.scene_id]) for pick in picks)
    page = next(chunk_messages(messages), [])
    token = str(page[-1].rank) if page and page[-1].rank < batch.size else ""
    return pb.GetBatchResponse(batch=batch, picks=page, next_page_token=token)


def stream_chips(
    request: pb.StreamChipsRequest, ledger: Ledger
) -> Iterator[pb.StreamChipsResponse]:
    """Yield each requested pick's PNG in parts, or the error that prevented reading it."""
    with ledger.begin_read() as connection:
        get_finished_batch(connection, request.batch)
        picks = {pick.id: pick for pick in load_picks(connection, batch_id=request.batch)}
        scenes = _load_batch_scenes(connection, request.batch)
        objects = load_objects(connection, batch_id=request.batch)
    if unknown_ids := set(request.picks) - picks.keys():
        raise PickNotFoundError(
            f"batch {request.batch} has no pick {min(unknown_ids)!r}; check its id"
        )
    if len(request.bands) not in (0, 1, 3):
        raise InvalidOptionError(
            f"`chip_bands` has {len(request.bands)} bands; give 3 for RGB, or 1 for greyscale"
        )
    for band in request.bands:
        require_range("a band in `chip_bands`", band, 1, next(iter(scenes.values())).bands)
    from selection_service.prediction.chips import render_chips  # Pillow is slow to import.

    requested_picks = [picks[pick_id] for pick_id in request.picks or picks]
    for pick_id, png in render_chips(requested_picks, scenes, objects, list(request.bands)):
        if isinstance(png, SkysiftError):
            yield pb.StreamChipsResponse(pick=pick_id, last_part=True, error=str(png))
            continue
        for start in range(0, len(png), CHUNK_BYTES):
            end = start + CHUNK_BYTES
            yield pb.StreamChipsResponse(
                pick=pick_id, png=png[start:end], last_part=end >= len(png)
            )


def stream_snapshot(
    request: pb.StreamSnapshotRequest, ledger: Ledger
) -> Iterator[pb.StreamSnapshotResponse]:
    """Return the messages of a snapshot that is read in one transaction."""
    require_range("unlabelled_tiles", request.unlabelled_tiles, 0, _MAX_UNLABELLED_TILES)
    require_range("seed", request.seed, 0, MAX_SEED)
    with ledger.begin_read() as connection:
        snapshot = views.load_snapshot(connection)
        if request.unlabelled_tiles:
            pool = TilePool(connection)
            snapshot.unlabelled = pool.sample_tiles(request.unlabelled_tiles, request.seed)
    return build_snapshot_messages(snapshot)


def build_status_response(
    request: pb.GetStatusRequest, ledger: Ledger, inference: InferenceClient
) -> pb.GetStatusResponse:
    """Return the workspace's counts, with the served models or the error from listing them."""
    with ledger.begin_read() as connection:
        response = pb.GetStatusResponse(**views.load_status(connection, request.since_revision))
    try:
        response.model_repository = inference.get_repository_directory()
        for model in inference.list_served_models():
            # Another KServe server may report a version that is not an int32.
            version = int(model.version) if re.fullmatch("[0-9]{1,9}", model.version) else 0
            task = Task.DETECT if model.is_detector else Task.SEGMENT
            response.models.add(name=model.name, version=version, task=task)
    except SkysiftError as error:
        response.inference_error = str(error)
    return response


def _parse_pagination(
    request: pb.ListScenesRequest | pb.GetBatchRequest, max_page_size: int
) -> tuple[int, int]:
    """Return the key after which the page starts, and the page's maximum length."""
    token, page_size = request.page_token, request.page_size
    if page_size < 0:
        raise OutOfRangeError(f"`page_size` is {page_size}; give 0 to {max_page_size}")
    if token and not (token.isdecimal() and len(token) < 10):
        raise MalformedRequestError(
            "`page_token` is malformed; pass the previous response's `next_page_token` unchanged"
        )
    return int(token or 0), min(page_size or max_page_size, max_page_size)


def _load_batch_scenes(connection: Connection, batch_id: str) -> dict[int, Scene]:
    return {stored.id: stored.scene for stored in load_scenes(connection, batch_id=batch_id)}


def _build_pick_message(pick: Pick, scene: Scene) -> pb.Pick:
    left, top, right, bottom = pick.area.bounds
    corners = np.array([(left, top), (left, bottom), (right, bottom), (right, top)], float)
    if scene.crs:
        corners = reproject_points(transform_pixels_to_map(scene, corners), scene.crs, LON_LAT)
    return pb.Pick(
        id=pick.id,
        scene=scene.name,
        window=build_window_message(pick.area),
        chip=build_window_message(pick.chip),
        rank=pick.rank,
        score=pick.score,
        reason=pick.reason,
        status=f"PICK_STATUS_{pick.status.upper()}",
        corners=[pb.Point(x=x, y=y) for x, y in corners.tolist()],
        georeferenced=bool(scene.crs),
        kind=encode_pick_kind(pick.kind),
        cost=pick.cost,
    )
