"""Validation of a raster file, and extraction of its metadata as a `Scene`."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from rasterio.io import DatasetReader
from rasterio.windows import Window as RasterWindow

from skysift_core.errors import IncompatibleSceneError, UnreadableSceneError
from skysift_core.imagery.fingerprints import compute_fingerprint
from skysift_core.imagery.georeferencing import parse_crs
from skysift_core.imagery.rasters import has_alpha, has_palette, open_raster
from skysift_core.imagery.scene import Scene
from skysift_core.imagery.sidecars import Georeference, PathResolver, apply_sidecars
from skysift_core.imagery.storage import parse_path
from skysift_core.imagery.vrt import is_mosaic, read_mosaic

SUPPORTED_DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64")
MAX_SCENE_SIZE = 500_000
"""The maximum width and height of a scene, in pixels."""
MAX_BANDS = 32
"""The maximum number of bands that are read."""
MAX_FILE_BANDS = 512
"""The maximum number of bands in a file from which a subset is read."""
MAX_BLOCK_BYTES = 2 << 30

_NON_DEFAULT_EXIF_ORIENTATIONS = tuple("2345678")


def inspect_scene(
    path: str,
    select_bands: Callable[[int], Sequence[int]] = lambda band_count: (),
    assumed_crs: str = "",
    listed_path: str = "",
    resolve_path: PathResolver = Path.resolve,
) -> Scene:
    """Validate a raster and return its metadata. The result can have a transform but no CRS.

    Args:
        path: The path of the raster, with symbolic links resolved.
        select_bands: Maps the file's band count to the 1-based bands to read, or to () for all.
        assumed_crs: The CRS to use if the raster has a transform but no usable CRS.
        listed_path: The path before resolution, next to which the sidecars are. Defaults to `path`.
        resolve_path: Applied to each sidecar and mosaic source before it is opened.

    Raises:
        UnreadableSceneError: The file is missing, corrupt, or outside the supported limits.
        IncompatibleSceneError: A selected band does not exist.
    """
    if is_mosaic(path):
        for source in read_mosaic(path).sources:
            with open_raster(str(resolve_path(Path(source)))) as dataset:
                _validate_dataset(dataset, source, MAX_FILE_BANDS)
    with open_raster(path, for_inspection=True) as dataset:
        band_numbers = select_bands(dataset.count)
        _validate_dataset(dataset, path, MAX_FILE_BANDS if band_numbers else MAX_BANDS)
        # A truncated file opens without an error, so read its last pixel.
        dataset.read(window=RasterWindow(dataset.width - 1, dataset.height - 1, 1, 1))
        band_count = 3 if has_palette(dataset) else dataset.count
        if max(band_numbers, default=1) > band_count:
            raise IncompatibleSceneError(
                f"{path} has {band_count} band(s), so it has no band {max(band_numbers)}; "
                "correct `bands`"
            )
        crs, transform = _read_georeference(
            dataset, parse_path(listed_path or path), assumed_crs, resolve_path
        )
        return Scene(
            name=Path(path).name,
            path=path,
            width=dataset.width,
            height=dataset.height,
            bands=len(band_numbers) or band_count - int(has_alpha(dataset)),
            dtype=dataset.dtypes[0],
            crs=crs,
            transform=tuple(transform)[:6] if transform else (),
            band_numbers=tuple(band_numbers),
            fingerprint=compute_fingerprint(path),
        )


def _read_georeference(
    dataset: DatasetReader, image_path: Path, assumed_crs: str, resolve_path: PathResolver
) -> Georeference:
    embedded = Georeference(
        crs=dataset.crs.to_wkt() if dataset.crs else "",
        transform=None if dataset.transform.is_identity else dataset.transform,
    )
    crs, transform = apply_sidecars(image_path, embedded, resolve_path)
    if not transform or transform.is_degenerate or not np.isfinite(tuple(transform)).all():
        return Georeference()
    if crs and _is_earth_referenced(crs):
        return Georeference(crs, transform)
    if assumed_crs and _is_earth_referenced(assumed_crs):
        return Georeference(parse_crs(assumed_crs).to_wkt(), transform)
    return Georeference(transform=transform)


def _is_earth_referenced(crs: str) -> bool:
    parsed_crs = parse_crs(crs)
    return bool(parsed_crs.is_geographic or parsed_crs.is_projected)


def _validate_dataset(dataset: DatasetReader, path: str, max_bands: int) -> None:
    if max(dataset.shape) > MAX_SCENE_SIZE:
        raise UnreadableSceneError(
            f"{path} is {dataset.width:,} x {dataset.height:,} px; "
            f"split it into files of at most {MAX_SCENE_SIZE:,} px in width and height"
        )
    if not 1 <= dataset.count <= max_bands:
        raise UnreadableSceneError(
            f"{path} has {dataset.count} bands; "
            f"keep 1 to {MAX_BANDS} bands, or select a subset with `bands`"
        )
    dtype = dataset.dtypes[0]
    if dtype not in SUPPORTED_DTYPES or len(set(dataset.dtypes)) > 1:
        raise UnreadableSceneError(
            f"{path} has data type {' and '.join(dict.fromkeys(dataset.dtypes))}; "
            f"convert it to one of {', '.join(SUPPORTED_DTYPES)}"
        )
    if (
        dataset.driver == "JPEG"
        and dataset.get_tag_item("EXIF_Orientation") in _NON_DEFAULT_EXIF_ORIENTATIONS
    ):
        raise UnreadableSceneError(
            f"{path} has an EXIF orientation, which only some labelling tools apply; "
            "save it with the orientation applied to the pixels"
        )
    if has_palette(dataset) and dtype != "uint8":
        raise UnreadableSceneError(f"{path} has a palette of over 256 colours; convert it to RGB")
    block_bytes = np.prod(dataset.block_shapes[0]) * dataset.count * np.dtype(dtype).itemsize
    if block_bytes > MAX_BLOCK_BYTES:
        raise UnreadableSceneError(
            f"{path} is stored in blocks of over 2 GiB; convert it to a tiled GeoTIFF"
        )
