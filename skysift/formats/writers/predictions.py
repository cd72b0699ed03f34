"""Writer for a prediction stream: a vector file of objects, and Cloud Optimized GeoTIFF maps."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio
import rasterio.shutil
from affine import Affine
from rasterio.errors import NotGeoreferencedWarning
from rasterio.io import DatasetWriter
from rasterio.windows import Window as RasterWindow

from skysift.formats.writers.vectors import VectorWriter, open_vector_writer
from skysift.results import PredictResult
from skysift_core.errors import UnreadableSceneError
from skysift_core.imagery.scene import Scene
from skysift_core.rpc.snapshot_stream import read_objects, read_scene, read_window
from skysift_core.runtime.atomic_write import open_atomic_path
from skysift_core.runtime.progress import ProgressCallback
from skysift_core.v1 import selection_pb2 as pb

_BLOCK_SIZE = 256


def write_predictions(
    stream: Iterator[pb.StreamPredictionsResponse],
    output_path: Path,
    map_names: Sequence[str],
    progress: ProgressCallback,
) -> PredictResult:
    """Write the predicted objects to `output_path`, and the maps to the directory STEM-maps.

    Args:
        stream: A header, then the descriptions of the scenes, then each scene's predictions.
        output_path: A GeoPackage or GeoJSON file.
        map_names: The maps that the stream carries, such as "probability".
        progress: Receives the number of tiles predicted.

    Raises:
        UnreadableSceneError: Every scene failed. No vector file is written.
    """
    header = next(stream)
    predicted_scenes: dict[str, pb.PredictedScene] = {}
    for message in stream:
        if message.scene:
            stream = chain([message], stream)
            break
        predicted_scenes |= {entry.scene.name: entry for entry in message.scenes}
    scenes = {name: read_scene(entry.scene) for name, entry in predicted_scenes.items()}
    total_tiles = sum(entry.tiles for entry in predicted_scenes.values())
    finished_tiles = 0
    object_counts = Counter(dict.fromkeys(header.classes, 0))
    map_directory = output_path.with_name(f"{output_path.stem}-maps")
    written_maps: list[str] = []
    scene_errors = []
    with open_vector_writer(output_path, list(scenes.values())) as writer:
        for scene_name, messages in groupby(stream, lambda message: message.scene):
            scene, predicted_scene = scenes[scene_name], predicted_scenes[scene_name]
            with ExitStack() as stack:
                rasters = {}
                for map_name in map_names:
                    path = map_directory / f"{scene_name.lstrip('/')}.{map_name}.tif"
                    rasters[map_name] = stack.enter_context(
                        _open_cog(path, predicted_scene, list(header.classes))
                    )
                    written_maps.append(str(path))
                _write_objects(writer, scene, [])  # The layer must exist even if it stays empty.
                for message in messages:
                    if message.HasField("map"):
                        _write_map_part(rasters[message.map.name], message.map)
                    if message.objects:
                        _write_objects(writer, scene, list(message.objects))
                        object_counts.update(entry.class_name for entry in message.objects)
                    if message.tiles:
                        progress("predicting", finished_tiles + message.tiles, total_tiles)
                    if message.error:
                        scene_errors.append(message.error)
            finished_tiles += predicted_scene.tiles
        if len(scene_errors) == len(scenes):
            raise UnreadableSceneError(scene_errors[0])
    return {
        "model": header.model,
        "file": str(output_path),
        "scenes": len(scenes),
        "objects": object_counts.total(),
        "objects_by_class": dict(object_counts),
        "maps": written_maps,
        "notes": [*header.notes, *(f"a scene is incomplete: {error}" for error in scene_errors)],
    }


def _write_objects(writer: VectorWriter, scene: Scene, messages: list[pb.SceneObject]) -> None:
    scores = np.array([message.score for message in messages], float).round(4)
    writer.add_objects("predictions", scene, read_objects(messages), score=scores)


def _write_map_part(raster: DatasetWriter, part: pb.MapPart) -> None:
    window = read_window(part.window)
    values = np.frombuffer(part.values, "<f4").reshape(window.height, window.width)
    raster.write(values, part.band + 1, window=RasterWindow(*window))


@contextmanager
def _open_cog(
    path: Path, predicted_scene: pb.PredictedScene, classes: list[str]
) -> Iterator[DatasetWriter]:
    """Yield a raster with one band per class, and convert it to a COG at `path` on success.

    GDAL creates a COG only by copying a complete raster, so that is staged on disk next to `path`.
    """
    scene = read_scene(predicted_scene.scene)
    profile = {
        "driver": "GTiff",
        "width": predicted_scene.map_width,
        "height": predicted_scene.map_height,
        "count": len(classes),
        "dtype": "float32",
        "nodata": np.nan,
        "tiled": True,
        "blockxsize": _BLOCK_SIZE,
        "blockysize": _BLOCK_SIZE,
        "interleave": "band",
        "sparse_ok": True,
        "bigtiff": "IF_SAFER",
    }
    if scene.crs:
        transform = Affine(*scene.transform) @ Affine.scale(1 / predicted_scene.zoom)
        profile |= {"crs": scene.crs, "transform": transform}
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=path.parent) as staging_directory:
        staging_path = Path(staging_directory, "staging.tif")
        with warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
            raster = rasterio.open(staging_path, "w", **profile)
        with raster:
            raster.descriptions = classes
            yield raster
        options = {"compress": "DEFLATE", "level": 1, "predictor": "YES", "bigtiff": "IF_SAFER"}
        with open_atomic_path(path) as temp_path:
            rasterio.shutil.copy(staging_path, temp_path, "COG", resampling="AVERAGE", **options)
