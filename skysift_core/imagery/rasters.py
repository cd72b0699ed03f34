"""The only module that opens rasters. It restricts GDAL to the named file and its VRT sources."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import rasterio
from rasterio.enums import ColorInterp
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader
from rasterio.windows import Window as RasterWindow

from skysift_core.errors import SkysiftError, StorageUnavailableError, UnreadableSceneError
from skysift_core.imagery.storage import build_s3_gdal_options, is_on_s3, parse_path
from skysift_core.imagery.vrt import SELF_CONTAINED_DRIVERS, is_mosaic, read_mosaic

SCENE_SUFFIXES = (".tif", ".tiff", ".jpg", ".jpeg", ".png", ".jp2", ".vrt")

# GDAL must not read sidecars or external overviews, because they can reference other files.
_GDAL_OPTIONS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    "GDAL_PAM_ENABLED": "NO",
    "VRT_NUM_THREADS": "1",  # These options are thread-local, so worker threads would lack them.
}
# GDAL has no error codes for these failures, so they are recognised by its messages.
_NETWORK_ERROR_PATTERN = r"HTTP|CURL|response_code|Access ?Denied"
_SHORT_READ_PATTERN = r"Read [Ee]rror|got \d+ bytes|Premature end|not recognized|TIFFReadDirectory"

_ALPHA_SAMPLE_COUNT = 8
_ALPHA_SAMPLE_SIZE = 128
_MIN_OPAQUE_FRACTION = 0.8

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


def require_regular_file(path: str) -> None:
    """Raise `UnreadableSceneError` unless `path` is a regular file with no symbolic links."""
    # Paths are resolved when a scene is added, so any link has replaced the file since then.
    file_path = parse_path(path)
    if not file_path.is_file() or file_path.resolve() != file_path:
        raise UnreadableSceneError(
            f"{path} is missing or no longer a regular file; restore it, or relocate the scene"
        )


@contextmanager
def open_raster(path: str, for_inspection: bool = False) -> Iterator[DatasetReader]:
    """Open a raster, and translate the rasterio errors that are raised inside the block.

    Args:
        path: The path of the raster, with symbolic links resolved.
        for_inspection: Keep the overviews visible. When they are hidden, GDAL reports an
            uninitialised transform for a file that has none. The caller must then read only at
            full resolution.

    Raises:
        StorageUnavailableError: A request to S3 failed.
        UnreadableSceneError: The file is missing or corrupt.
    """
    require_regular_file(path)
    options = _GDAL_OPTIONS | build_s3_gdal_options() if is_on_s3(path) else _GDAL_OPTIONS
    try:
        with rasterio.Env(**options), _open_dataset(path, for_inspection) as dataset:
            yield dataset
    except RasterioError as error:
        require_regular_file(path)
        raise _translate_error(error, path, for_inspection) from None


def _open_dataset(path: str, with_overviews: bool) -> DatasetReader:
    if is_mosaic(path):
        return DatasetReader(read_mosaic(path).xml, driver="VRT")
    options = {} if with_overviews else {"OVERVIEW_LEVEL": "NONE"}
    return DatasetReader(path, driver=list(SELF_CONTAINED_DRIVERS), **options)


def _translate_error(error: RasterioError, path: str, for_inspection: bool) -> SkysiftError:
    error_chain: list[BaseException] = [error]
    while error_chain[-1].__cause__:
        error_chain.append(error_chain[-1].__cause__)
    file_name = Path(path).name
    detail = " ".join(str(error_chain[-1]).replace(path, file_name).split())[:200].rstrip(".")
    transient_pattern = _NETWORK_ERROR_PATTERN
    if not for_inspection:
        # Inspection verified that the file is complete, so a later short read is a network error.
        transient_pattern += f"|{_SHORT_READ_PATTERN}"
    if is_on_s3(path) and re.search(transient_pattern, str(error_chain).replace(file_name, "")):
        return StorageUnavailableError(f"reading {path} from S3 failed ({detail}); retry")
    return UnreadableSceneError(
        f"{path} cannot be read ({detail}); replace it with a valid GeoTIFF, JPEG, PNG or JP2 file"
    )


def has_palette(dataset: DatasetReader) -> bool:
    """Return whether the raster is a single band of colour table indices."""
    return bool(dataset.colorinterp == (ColorInterp.palette,))


def has_alpha(dataset: DatasetReader) -> bool:
    """Return whether the last band is an alpha channel.

    GDAL tags the fourth band of any 8-bit TIFF as alpha, even if it is near-infrared. So, except
    in a PNG, windows along the diagonal must also be mostly transparent or fully opaque.
    """
    if dataset.count == 1 or dataset.colorinterp[-1] != ColorInterp.alpha:
        return False
    if dataset.driver == "PNG":
        return True
    windows = [
        RasterWindow(
            dataset.width * index // _ALPHA_SAMPLE_COUNT,
            dataset.height * index // _ALPHA_SAMPLE_COUNT,
            _ALPHA_SAMPLE_SIZE,
            _ALPHA_SAMPLE_SIZE,
        )
        for index in range(_ALPHA_SAMPLE_COUNT)
    ]
    values = np.concatenate(
        [dataset.read(dataset.count, window=window).ravel() for window in windows]
    )
    nonzero_values = values[values != 0]
    if not nonzero_values.size:
        return True
    maximum = nonzero_values.max()
    return bool(maximum >= 255 and np.mean(nonzero_values == maximum) > _MIN_OPAQUE_FRACTION)
