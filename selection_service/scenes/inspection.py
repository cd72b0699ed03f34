"""Inspection of scene files against the workspace's bands, georeferencing and resolution."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from selection_service.ledger.settings import Settings
from selection_service.scenes.imagery_roots import ImageryRoots
from skysift_core.errors import (
    IncompatibleSceneError,
    InvalidOptionError,
    require_range,
)
from skysift_core.imagery.georeferencing import compute_gsd, parse_crs
from skysift_core.imagery.inspection import MAX_BANDS, MAX_FILE_BANDS, inspect_scene
from skysift_core.imagery.scene import Scene
from skysift_core.runtime.cancellation import raise_if_cancelled

MAX_NATIVE_TILE_SIZE = 8192
"""The largest size of a tile in a scene's pixels, before resampling."""
GSD_RANGE = (0.001, 100_000)
"""The smallest and largest ground sample distance, in metres."""
_MAX_UPSAMPLING_FACTOR = 4
# Map projections distort distances by about this fraction, which does not justify resampling.
_SCALE_TOLERANCE = 0.01
_READER_THREAD_COUNT = 8


@dataclass(frozen=True)
class SceneOptions:
    """The options of a request for reading its scenes.

    Attributes:
        bands: The band numbers to read, from 1. Empty selects the remembered or default bands.
        crs: The CRS of scenes that have a geotransform but no CRS.
        gsd: The ground sample distance in metres of scenes that are not georeferenced.
    """

    bands: Sequence[int] = ()
    crs: str = ""
    gsd: float | None = None

    def __post_init__(self) -> None:
        require_range("the number of bands", len(self.bands), 0, MAX_BANDS)
        for band_number in self.bands:
            require_range("a value of `bands`", band_number, 1, MAX_FILE_BANDS)
        if self.crs:
            parse_crs(self.crs)
        if self.gsd is not None:
            require_range("scene_gsd", self.gsd, *GSD_RANGE)


@dataclass
class SceneInspector:
    """Reads the metadata of the scene files of one request.

    Attributes:
        roots: The roots that mosaic sources and sidecar files must be under.
        settings: The workspace settings.
        options: The request's options.
        band_choices: The entries to add to `Settings.band_choices` for `options.bands`.
        names_without_crs: The inspected scenes that have a geotransform but no CRS.
    """

    roots: ImageryRoots
    settings: Settings
    options: SceneOptions
    band_choices: dict[str, list[int]] = field(default_factory=dict)
    names_without_crs: list[str] = field(default_factory=list)

    def inspect_files(self, files: Sequence[tuple[str, str, Scene | None]]) -> list[Scene]:
        """Inspect `files` concurrently, and return their scenes in the same order.

        Args:
            files: The resolved path, the listed path and the previously registered scene of each
                file. That scene's bands, CRS and scale apply unless `options` overrides them.
        """
        if self.options.gsd and not self.settings.gsd:
            raise InvalidOptionError(
                "`scene_gsd` requires a workspace with a common resolution; "
                "set `gsd` when the first scenes are added"
            )
        executor = ThreadPoolExecutor(_READER_THREAD_COUNT)
        try:
            scenes = []
            for scene in executor.map(lambda file: self._inspect_file(*file), files):
                raise_if_cancelled()
                scenes.append(scene)
            return scenes
        finally:
            executor.shutdown(cancel_futures=True)

    def get_notes(self) -> list[str]:
        """Return a note on the inspected scenes that lack a CRS, if there are any."""
        if not self.names_without_crs:
            return []
        return [
            f"{len(self.names_without_crs)} scene(s), such as {min(self.names_without_crs)}, have "
            "a geotransform but no CRS, and count as not georeferenced; set `scene_crs`"
        ]

    def _inspect_file(self, path: str, listed_path: str, previous: Scene | None) -> Scene:
        def select_bands(file_band_count: int) -> Sequence[int]:
            if self.options.bands:
                self.band_choices[str(file_band_count)] = list(self.options.bands)
                return self.options.bands
            if previous:
                return previous.band_numbers
            return self.settings.band_choices.get(str(file_band_count), ())

        crs = self.options.crs or (previous.crs if previous else "")
        scene = inspect_scene(path, select_bands, crs, listed_path, self.roots.resolve_path)
        if scene.transform and not scene.crs:
            self.names_without_crs.append(scene.name)
            scene = replace(scene, transform=())
        if not self.settings.gsd:
            return scene
        if previous and not scene.crs and not self.options.gsd:
            return replace(scene, scale=previous.scale)
        return replace(scene, scale=self._compute_scale(scene, listed_path))

    def _compute_scale(self, scene: Scene, listed_path: str) -> float:
        """Return the factor that resamples `scene` to the workspace's ground sample distance."""
        scene_gsd = compute_gsd(scene) if scene.crs else self.options.gsd
        if scene_gsd is None:
            raise IncompatibleSceneError(
                f"{listed_path} is not georeferenced, so its resolution is unknown; "
                "set `scene_gsd` to its pixel size in metres"
            )
        workspace_gsd = self.settings.gsd
        scale = scene_gsd / workspace_gsd
        min_scale = self.settings.native_tile_size / MAX_NATIVE_TILE_SIZE
        if not min_scale <= scale <= _MAX_UPSAMPLING_FACTOR * (1 + _SCALE_TOLERANCE):
            raise IncompatibleSceneError(
                f"{listed_path} has pixels of {scene_gsd:.3g} m, but a GSD of {workspace_gsd:g} m "
                f"accepts {min_scale * workspace_gsd:.3g} to "
                f"{_MAX_UPSAMPLING_FACTOR * workspace_gsd:.3g} m; "
                "check its CRS, or use another workspace"
            )
        return 1.0 if abs(scale - 1) < _SCALE_TOLERANCE else round(scale, 6)


def require_compatible_pixels(scene: Scene, listed_path: str, settings: Settings) -> None:
    """Require the workspace's band count and data type. The first scene sets them in `settings`."""
    if not settings.bands:
        settings.bands = scene.bands
        settings.dtype = scene.dtype
    if (scene.bands, scene.dtype) != (settings.bands, settings.dtype):
        remedy = "select bands with `bands`" if scene.dtype == settings.dtype else "convert it"
        raise IncompatibleSceneError(
            f"{listed_path} has {scene.bands} band(s) of {scene.dtype}, but the other scenes have "
            f"{settings.bands} of {settings.dtype}; {remedy}, or use another workspace"
        )


def assign_unique_name(listed_path: str, path: str, used_names: set[str]) -> str:
    """Return the shortest unused suffix of `listed_path`, or else `path`, and mark it as used."""
    parts = listed_path.split("/")
    suffixes = ["/".join(parts[-part_count:]) for part_count in range(1, len(parts) + 1)]
    name = next(candidate for candidate in [*suffixes, path] if candidate not in used_names)
    used_names.add(name)
    return name
