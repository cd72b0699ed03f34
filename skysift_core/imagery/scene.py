"""The stored metadata of a scene."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from skysift_core.enums import Split
from skysift_core.imagery.grid import TileGrid


@dataclass(frozen=True)
class Scene:
    """The properties of a raster that are available without opening it."""

    name: str
    path: str
    width: int
    height: int
    bands: int
    """The number of bands that are read."""
    dtype: str
    crs: str = ""
    """The CRS as WKT, or empty if the scene is not georeferenced."""
    transform: tuple[float, ...] = ()
    """The six affine coefficients from pixel coordinates to `crs`, in rasterio's order."""
    split: Split = Split.POOL
    band_numbers: tuple[int, ...] = ()
    """The 1-based bands of the file that are read, or empty for all bands except alpha."""
    scale: float = 1.0
    """The resampling factor to the workspace's ground sample distance, if it has one."""
    fingerprint: str = ""

    @classmethod
    def from_fields(cls, record: Mapping[Any, Any]) -> Self:
        """Build a scene from a ledger row or a JSON object, ignoring any additional keys."""
        values = {field.name: record[field.name] for field in fields(cls)}
        values["transform"] = tuple(values["transform"])
        values["band_numbers"] = tuple(values["band_numbers"])
        values["split"] = Split(values["split"])
        return cls(**values)

    def to_native_pixels(self, length: float) -> int:
        """Convert a length from pixels at the workspace's resolution to this scene's pixels."""
        return round(length / self.scale)

    def get_grid(self, native_tile_size: int) -> TileGrid:
        """Return the scene's tile grid for the workspace's `native_tile_size`."""
        return TileGrid(self.width, self.height, self.to_native_pixels(native_tile_size))
