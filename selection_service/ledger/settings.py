"""The workspace settings, which apply to all scenes and labels."""

from dataclasses import asdict, dataclass, field

from sqlalchemy import Connection, select, update

from selection_service.ledger.schema import workspace
from skysift_core.imagery.grid import compute_native_tile_size


@dataclass
class Settings:
    """The workspace settings. They are stored as JSON by field name.

    Attributes:
        tile_size: The size of a tile in model input pixels.
        scale: The factor by which scenes are resampled for the model.
        gsd: The ground sample distance in metres to which all scenes are resampled, or 0 if each
            keeps its resolution.
        band_choices: The most recently selected band numbers, keyed by the files' band count.
        bands: The band count of every scene, or 0 until the first scene is added.
        dtype: The data type of every scene.
        classes: The class names, in the order in which they were added.
        ignored_classes: The normalised names of the classes that occur in label files, but that
            the user's class list excludes.
    """

    tile_size: int = 512
    scale: float = 1.0
    gsd: float = 0.0
    band_choices: dict[str, list[int]] = field(default_factory=dict)
    bands: int = 0
    dtype: str = ""
    classes: list[str] = field(default_factory=list)
    ignored_classes: list[str] = field(default_factory=list)

    @property
    def native_tile_size(self) -> int:
        """The size of a tile in pixels before `scale` is applied."""
        return compute_native_tile_size(self.tile_size, self.scale)


def load_settings(connection: Connection) -> Settings:
    """Return the stored settings, with defaults for the fields that were never saved."""
    return Settings(**connection.execute(select(workspace.c.settings)).scalar_one())


def save_settings(connection: Connection, settings: Settings) -> None:
    """Replace the stored settings."""
    connection.execute(update(workspace).values(settings=asdict(settings)))
