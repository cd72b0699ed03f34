"""Windowed reads of a scene's pixels and validity mask."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from rasterio.enums import MaskFlags, Resampling
from rasterio.io import DatasetReader
from rasterio.windows import Window as RasterWindow

from skysift_core.errors import UnreadableSceneError
from skysift_core.imagery.fingerprints import matches_fingerprint
from skysift_core.imagery.grid import Window
from skysift_core.imagery.rasters import has_alpha, has_palette, open_raster, require_regular_file
from skysift_core.imagery.scene import Scene
from skysift_core.imagery.storage import parse_path


class Tile(NamedTuple):
    """The pixels of a window and their validity mask."""

    pixels: np.ndarray
    """[bands, height, width] in the scene's data type, with 0 where `valid` is False."""
    valid: np.ndarray
    """[height, width], False for nodata and outside the scene."""

    @property
    def is_blank(self) -> bool:
        """Whether all pixels are 0: nodata, or a black border that is not declared as nodata."""
        return not self.pixels.any()


class SceneReader:
    """Reads windows of one open scene. Use it only in the thread that called `open_scene`."""

    def __init__(
        self, scene: Scene, dataset: DatasetReader, mask_dataset: DatasetReader | None
    ) -> None:
        self._dataset = dataset
        self._mask_dataset = mask_dataset
        self._bands = list(scene.band_numbers or range(1, scene.bands + 1))
        self._palette = None
        if has_palette(dataset):
            self._palette = _read_palette(dataset, self._bands)
            self._bands = [1]
        self._has_alpha = dataset.count not in self._bands
        self._has_alpha &= not scene.band_numbers or has_alpha(dataset)
        mask_flags = list(dataset.mask_flag_enums[0])
        self._has_mistagged_alpha = MaskFlags.alpha in mask_flags and not self._has_alpha
        self._has_internal_mask = mask_flags == [MaskFlags.per_dataset]
        self._nodata = _cast_nodata(dataset.nodatavals[self._bands[0] - 1], np.dtype(scene.dtype))

    def read_window(self, window: Window, scale_factor: float = 1) -> Tile:
        """Read `window`, resampled by `scale_factor`: bilinear if it is above 1, else averaged."""
        height = max(1, round(window.height * scale_factor))
        width = max(1, round(window.width * scale_factor))
        shape = height, width
        is_resampled = shape != (window.height, window.width)
        read_options: dict[str, Any] = {"window": RasterWindow(*window)}
        if is_resampled:
            read_options["out_shape"] = shape
        if is_resampled and self._has_mistagged_alpha:
            # GDAL's resampling would weight the other bands by the band that it takes for alpha.
            native_pixels = self._dataset.read(self._bands, window=read_options["window"])
            pixels = _resample_bands(native_pixels, shape, scale_factor)
        else:
            resampling = Resampling.bilinear if scale_factor > 1 else Resampling.average
            pixels = self._dataset.read(self._bands, resampling=resampling, **read_options)
        masks = list(self._generate_validity_masks(pixels, read_options))
        if self._palette is not None:
            colours = self._palette[:, pixels[0]]
            pixels = colours[:-1]
            masks.append(colours[-1] > 0)
        valid = reduce(np.logical_and, masks) if masks else np.ones(shape, bool)
        if masks and not valid.all():
            np.copyto(pixels, 0, where=~valid)
        return Tile(pixels, valid)

    def read_tile(self, window: Window, native_tile_size: int, tile_size: int) -> Tile:
        """Read a tile resampled from `native_tile_size` to `tile_size`, padding an edge tile."""
        pixels, valid = self.read_window(window, tile_size / native_tile_size)
        if valid.shape == (tile_size, tile_size):
            return Tile(pixels, valid)
        padding = [(0, tile_size - length) for length in valid.shape]
        return Tile(np.pad(pixels, [(0, 0), *padding]), np.pad(valid, padding))

    def _generate_validity_masks(
        self, pixels: np.ndarray, read_options: dict[str, Any]
    ) -> Iterator[np.ndarray]:
        """Yield masks [height, width] whose conjunction is the validity of `pixels`."""
        if self._has_alpha:
            yield self._dataset.read(self._dataset.count, **read_options) > 0
        if self._has_internal_mask:
            yield self._dataset.read_masks(1, **read_options) > 0
        if self._mask_dataset:
            yield self._mask_dataset.read(1, **read_options) > 0
        if pixels.dtype.kind == "f":
            yield np.isfinite(pixels).all(axis=0)
        if self._nodata is None:
            return
        # A value such as -9999 is invalid in any band. A value from 0 to 255 can be shadow or
        # glare in a single band, so it is nodata only if all bands have it.
        if not 0 <= self._nodata <= 255:
            yield (pixels != self._nodata).all(axis=0)
            return
        is_nodata = pixels[0] == self._nodata
        for band in pixels[1:]:
            if not is_nodata.any():
                return
            is_nodata &= band == self._nodata
        if is_nodata.any():
            yield ~is_nodata


def _read_palette(dataset: DatasetReader, bands: list[int]) -> np.ndarray:
    """Return a lookup table [len(bands) + 1, 256] of the 1-based RGB `bands`, then alpha."""
    colour_map = dataset.colormap(1)
    rgba = np.array([colour_map.get(index, (0, 0, 0, 0)) for index in range(256)], np.uint8).T
    return rgba[[*(band - 1 for band in bands), 3]]


def _resample_bands(pixels: np.ndarray, shape: tuple[int, int], scale_factor: float) -> np.ndarray:
    from PIL import Image

    method = Image.Resampling.BILINEAR if scale_factor > 1 else Image.Resampling.BOX
    bands = [
        Image.fromarray(band.astype(np.float32)).resize(shape[::-1], method) for band in pixels
    ]
    return np.asarray(np.round(np.array(bands)), pixels.dtype)


def _cast_nodata(nodata: float | None, dtype: np.dtype) -> Any:
    """Return `nodata` as a `dtype` scalar, or None if no finite pixel can have that value.

    A comparison with a scalar of the same type does not convert the pixel array.
    """
    if nodata is None or not np.isfinite(nodata):
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        cast_value = np.float64(nodata).astype(dtype)
    return cast_value if dtype.kind == "f" or cast_value == nodata else None


def require_unchanged_scene(scene: Scene) -> None:
    """Raise `UnreadableSceneError` unless the scene's file still matches its fingerprint."""
    require_regular_file(scene.path)
    if not matches_fingerprint(scene.path, scene.fingerprint):
        raise UnreadableSceneError(
            f"{scene.path} has changed since it was added; restore the original, or add it again"
        )


@contextmanager
def open_scene(scene: Scene) -> Iterator[SceneReader]:
    """Verify the scene's fingerprint, and open it together with its .msk sidecar, if any."""
    require_unchanged_scene(scene)
    with ExitStack() as stack:
        # The mask is opened first, so that the scene's context is innermost and read errors name
        # the scene.
        mask_path = f"{scene.path}.msk"
        mask_dataset = None
        if parse_path(mask_path).exists():
            mask_dataset = stack.enter_context(open_raster(mask_path))
        dataset = stack.enter_context(open_raster(scene.path))
        if mask_dataset and mask_dataset.shape != dataset.shape:
            raise UnreadableSceneError(
                f"{mask_path} is {mask_dataset.width} x {mask_dataset.height} px, but its scene is "
                f"{dataset.width} x {dataset.height} px; remove the mask"
            )
        yield SceneReader(scene, dataset, mask_dataset)
