"""The labels of a workspace at one ledger revision: reviewed areas and unclipped objects."""

from dataclasses import dataclass, field
from typing import NamedTuple

from shapely.geometry.base import BaseGeometry

from skysift_core.enums import PickKind, Split
from skysift_core.imagery.grid import Window, compute_native_tile_size
from skysift_core.imagery.scene import Scene

MIN_PICK_OVERLAP = 0.25
"""The overlap at which a pick includes an object.

For a region pick it is a fraction of the object's area, and for a box pick it is an IoU.
"""


class ReviewedArea(NamedTuple):
    """A window in which every object of `classes` is labelled, unless `kind` is BOX.

    The review of a box decides only whether the box frames an object. It gives no information
    about smaller objects inside the box.
    """

    window: Window
    classes: tuple[str, ...]
    kind: PickKind = PickKind.TILE


class SceneObject(NamedTuple):
    """A labelled or predicted object."""

    class_name: str
    shape: BaseGeometry
    """The geometry, in the scene's native pixels."""


@dataclass
class LabelledScene:
    """A scene with its reviewed areas and labelled objects."""

    scene: Scene
    areas: list[ReviewedArea] = field(default_factory=list)
    objects: list[SceneObject] = field(default_factory=list)

    def get_fully_reviewed_classes(self) -> set[str]:
        """Return the classes for which one exhaustive area covers the entire scene."""
        scene_window = Window(0, 0, self.scene.width, self.scene.height)
        return {
            class_name
            for area in self.exhaustive_areas
            if area.window == scene_window
            for class_name in area.classes
        }

    @property
    def exhaustive_areas(self) -> list[ReviewedArea]:
        """The reviewed areas in which every unlabelled pixel is background."""
        return [area for area in self.areas if area.kind != PickKind.BOX]


@dataclass
class Snapshot:
    """The labelled scenes and the settings of a workspace at one ledger revision."""

    revision: int
    tile_size: int
    scale: float
    classes: list[str]
    scenes: list[LabelledScene]
    unlabelled: list[tuple[Scene, Window]] = field(default_factory=list)
    """A sample of the pool's selectable tiles, grouped by scene. Empty unless requested."""
    gsd: float = 0.0
    """The workspace's ground sample distance in metres per pixel, or 0 if it has none."""

    @property
    def native_tile_size(self) -> int:
        """The tile size in pixels before `scale` is applied."""
        return compute_native_tile_size(self.tile_size, self.scale)

    def get_split(self, split: Split) -> list[LabelledScene]:
        """Return the labelled scenes that belong to `split`."""
        return [
            labelled_scene for labelled_scene in self.scenes if labelled_scene.scene.split == split
        ]
