"""Response streams for pre-filled objects, batch diagnostics and scene predictions."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from selection_service.api.requests import WIRE_FLOAT, parse_scene_options
from selection_service.ledger.database import Ledger
from selection_service.ledger.scenes import load_scenes
from selection_service.ledger.settings import load_settings
from selection_service.prediction.diagnostics import BatchDiagnostics
from selection_service.prediction.predictor import MapName, Predictor
from selection_service.prediction.prefill import Prefiller
from selection_service.prediction.scene_inference import MapLayout, TilePrediction, predict_scene
from selection_service.scenes.imagery_roots import ImageryRoots
from selection_service.scenes.inspection import SceneInspector, assign_unique_name
from selection_service.scoring.inference_client import InferenceClient
from skysift_core.errors import IncompatibleSceneError, UnreadableSceneError, require_range
from skysift_core.imagery.scene import Scene
from skysift_core.models.manifest import get_sole_model_name
from skysift_core.rpc.messages import CHUNK_BYTES, chunk_messages
from skysift_core.rpc.snapshot_stream import build_object_messages, build_scene_message
from skysift_core.v1 import selection_pb2 as pb

_MAX_UNCERTAINTY_MAPS = 1000
_MAX_UNCERTAINTY_MAP_SIZE = 512


def stream_prefills(
    request: pb.StreamPrefillsRequest, ledger: Ledger, inference: InferenceClient
) -> Iterator[pb.StreamPrefillsResponse]:
    """Yield the classes and notes, then at least one message for each pick."""
    prefiller = Prefiller(ledger, inference, request.batch)
    yield pb.StreamPrefillsResponse(classes=prefiller.classes, notes=prefiller.notes)
    if request.classes_only:
        return
    for pick_id, prefills in prefiller.generate_prefills():
        if not prefills:
            yield pb.StreamPrefillsResponse(pick=pick_id)
        objects = (
            pb.SceneObject(class_name=class_name, wkb=wkb, score=score)
            for (class_name, wkb), score in prefills
        )
        for chunk in chunk_messages(objects):
            yield pb.StreamPrefillsResponse(pick=pick_id, objects=chunk)


def stream_diagnostics(
    request: pb.ExplainBatchRequest,
    ledger: Ledger,
    inference: InferenceClient,
    cache_directory: Path,
) -> Iterator[pb.ExplainBatchResponse]:
    """Yield the projected embeddings, then one subsampled uncertainty map per message."""
    require_range("maps", request.maps, 0, _MAX_UNCERTAINTY_MAPS)
    diagnostics = BatchDiagnostics(ledger, inference, cache_directory, request.batch)
    yield pb.ExplainBatchResponse(
        tiles=[
            pb.ProjectedTiles(kind=group, points=[pb.Point(x=x, y=y) for x, y in points.tolist()])
            for group, points in diagnostics.project_embeddings()
        ]
    )
    for pick_id, uncertainty in diagnostics.compute_uncertainty_maps(request.maps):
        stride = math.ceil(max(uncertainty.shape) / _MAX_UNCERTAINTY_MAP_SIZE)
        subsampled = uncertainty[::stride, ::stride].astype(WIRE_FLOAT)
        yield pb.ExplainBatchResponse(
            pick=pick_id, uncertainty=subsampled.tobytes(), width=subsampled.shape[1]
        )


def stream_predictions(
    request: pb.StreamPredictionsRequest,
    ledger: Ledger,
    imagery_roots: ImageryRoots,
    inference: InferenceClient,
) -> Iterator[pb.StreamPredictionsResponse]:
    """Yield the model and the list of scenes, then each scene's maps, objects and progress."""
    model = inference.get_model(
        request.model
        or get_sole_model_name([model.name for model in inference.list_served_models()])
    )
    threshold = request.threshold if request.HasField("threshold") else None
    predictor = Predictor(inference, model, threshold, with_uncertainty=request.uncertainty)
    scenes, notes = _inspect_scenes(request, ledger, imagery_roots, predictor)
    yield pb.StreamPredictionsResponse(
        model=str(model), classes=predictor.manifest.classes, notes=notes
    )
    for chunk in chunk_messages(_build_predicted_scene(scene, predictor) for scene in scenes):
        yield pb.StreamPredictionsResponse(scenes=chunk)
    # The request has one boolean field for each map.
    map_names = [name for name in MapName if getattr(request, name)]
    for scene in scenes:
        try:
            for prediction in predict_scene(predictor, scene, map_names):
                yield from _build_tile_responses(scene.name, prediction)
        except UnreadableSceneError as error:
            yield pb.StreamPredictionsResponse(scene=scene.name, error=str(error))


def _inspect_scenes(
    request: pb.StreamPredictionsRequest,
    ledger: Ledger,
    imagery_roots: ImageryRoots,
    predictor: Predictor,
) -> tuple[list[Scene], list[str]]:
    """Return the requested scenes and notes. A registered scene keeps its name and its bands."""
    manifest = predictor.manifest
    listing = imagery_roots.list_scene_files(request.paths)
    with ledger.begin_read() as connection:
        settings = load_settings(connection)
        scene_by_path = {stored.scene.path: stored.scene for stored in load_scenes(connection)}
    settings = replace(
        settings, tile_size=predictor.tile_size, scale=manifest.scale, gsd=manifest.gsd
    )
    inspector = SceneInspector(imagery_roots, settings, parse_scene_options(request.scene_options))
    files = [
        (path, listed_path, scene_by_path.get(path)) for path, listed_path in listing.files.items()
    ]
    used_names = {registered.name for _, _, registered in files if registered}
    scenes = []
    for file, scene in zip(files, inspector.inspect_files(files), strict=True):
        path, listed_path, registered = file
        if (scene.bands, scene.dtype) != (manifest.bands, manifest.dtype):
            raise IncompatibleSceneError(
                f"{listed_path} has {scene.bands} band(s) of {scene.dtype}, but {predictor.model} "
                f"takes {manifest.bands} of {manifest.dtype}; set `bands`, or convert the scene"
            )
        name = registered.name if registered else assign_unique_name(listed_path, path, used_names)
        scenes.append(replace(scene, name=name))
    return scenes, listing.notes + inspector.get_notes()


def _build_predicted_scene(scene: Scene, predictor: Predictor) -> pb.PredictedScene:
    layout = MapLayout.from_scene(scene, predictor)
    return pb.PredictedScene(
        scene=build_scene_message(scene),
        tiles=len(scene.get_grid(predictor.native_tile_size)),
        zoom=layout.scale_factor,
        map_width=layout.width,
        map_height=layout.height,
    )


def _build_tile_responses(
    scene_name: str, prediction: TilePrediction
) -> Iterator[pb.StreamPredictionsResponse]:
    for map_part in _build_map_parts(prediction):
        yield pb.StreamPredictionsResponse(scene=scene_name, map=map_part)
    for chunk in chunk_messages(build_object_messages(prediction.objects, prediction.scores)):
        yield pb.StreamPredictionsResponse(scene=scene_name, objects=chunk)
    yield pb.StreamPredictionsResponse(scene=scene_name, tiles=prediction.completed_tile_count)


def _build_map_parts(prediction: TilePrediction) -> Iterator[pb.MapPart]:
    """Split each band of each map into runs of rows that fit in one message."""
    col, row, width, height = prediction.map_window
    rows_per_part = CHUNK_BYTES // (WIRE_FLOAT.itemsize * width)
    for name, planes in prediction.maps.items():
        for band, plane in enumerate(planes):
            for top in range(0, height, rows_per_part):
                values = plane[top : top + rows_per_part].astype(WIRE_FLOAT)
                window = pb.Window(col=col, row=row + top, width=width, height=len(values))
                yield pb.MapPart(name=name, band=band, window=window, values=values.tobytes())
