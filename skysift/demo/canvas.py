"""Drawing a synthetic scene, and saving it as a GeoTIFF."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import rasterio
import shapely
from affine import Affine
from PIL import Image, ImageDraw, ImageFilter
from shapely import affinity

_CRS = "EPSG:32631"
_METRES_PER_PIXEL = 2.0
_SCENE_SPACING_METRES = 4000
_SCENES_PER_ROW = 100
_VEGETATION_COLOUR = (85, 100, 65)
_SHADOW_COLOUR = (35, 35, 40)
_SHADOW_OFFSET = 2

type Colour = tuple[int, ...]
"""Red, green and blue, from 0 to 255."""


def build_symmetric_polygon(right_half: Sequence[tuple[float, float]]) -> shapely.Polygon:
    """Return the polygon of the vertices `right_half` and their reflection about the y axis."""
    return shapely.Polygon([*right_half, *((-x, y) for x, y in reversed(right_half))])


AIRLINER = build_symmetric_polygon(
    [
        (0, -0.5),
        (0.06, -0.4),
        (0.06, -0.12),
        (0.48, 0.1),
        (0.48, 0.17),
        (0.06, 0.07),
        (0.05, 0.36),
        (0.2, 0.46),
        (0.2, 0.5),
        (0, 0.47),
    ]
)
"""An outline of length 1, centred on the origin."""


class Canvas:
    """An RGB image of `size` x `size` pixels, with a background of vegetation.

    `seed` determines both the random number stream `rng` and the scene's map position, so scenes
    with different seeds do not overlap.
    """

    def __init__(self, seed: int, size: int) -> None:
        self._seed = seed
        self._size = size
        self.rng = np.random.default_rng(seed)
        background = self.rng.normal(_VEGETATION_COLOUR, 14, (8, 8, 3)) + self.rng.normal(0, 14, 3)
        image = Image.fromarray(background.clip(0, 255).astype(np.uint8))
        self._image = image.resize((size, size), Image.Resampling.BICUBIC)
        self._draw = ImageDraw.Draw(self._image)

    def draw_polygon(self, polygon: shapely.Polygon, colour: Colour, shadow: bool = False) -> None:
        """Fill `polygon`, which is in pixels, optionally over a drop shadow."""
        if shadow:
            offset_polygon = affinity.translate(polygon, _SHADOW_OFFSET, _SHADOW_OFFSET)
            self.draw_polygon(offset_polygon, _SHADOW_COLOUR)
        self._draw.polygon(shapely.get_coordinates(polygon).ravel().tolist(), colour)

    def sample_rectangle(self, width: float, height: float) -> shapely.Polygon:
        """Return a rectangle with a random rotation and position."""
        rectangle = affinity.rotate(shapely.box(0, 0, width, height), self.rng.uniform(0, 180))
        return affinity.translate(rectangle, *self.rng.uniform(0, self._size, 2))

    def sample_grey(self, min_level: int, max_level: int) -> Colour:
        """Return a grey with a random level and a slight random tint."""
        level = self.rng.integers(min_level, max_level)
        return tuple((level + self.rng.integers(-8, 8, 3)).tolist())

    def jitter_colour(self, colour: Colour, standard_deviation: float = 15) -> Colour:
        """Return `colour` with Gaussian noise in each channel."""
        return tuple(self.rng.normal(colour, standard_deviation).clip(0, 255).astype(int).tolist())

    def save(self, path: Path) -> None:
        """Add blur and sensor noise, and write a georeferenced GeoTIFF."""
        pixels = np.asarray(self._image.filter(ImageFilter.GaussianBlur(0.6))).transpose(2, 0, 1)
        pixels = (pixels + self.rng.normal(0, 4, pixels.shape)).clip(1, 255).astype(np.uint8)
        row, column = divmod(self._seed, _SCENES_PER_ROW)
        easting = 300_000 + _SCENE_SPACING_METRES * column
        northing = 5_000_000 - _SCENE_SPACING_METRES * row
        path.parent.mkdir(parents=True, exist_ok=True)
        with rasterio.open(
            path,
            "w",
            driver="GTiff",
            width=self._size,
            height=self._size,
            count=3,
            crs=_CRS,
            transform=Affine(_METRES_PER_PIXEL, 0, easting, 0, -_METRES_PER_PIXEL, northing),
            dtype="uint8",
            tiled=True,
        ) as raster:
            raster.write(pixels)
