"""The input of the batch writers: a batch's picks, scenes, classes and prefills."""

from dataclasses import dataclass
from pathlib import Path

import shapely

from skysift.results import PickResult
from skysift_core.enums import PickKind
from skysift_core.imagery.grid import Window
from skysift_core.imagery.scene import Scene
from skysift_core.snapshot import SceneObject

_CYAN_OUTLINES = "Objects outlined in cyan are already labelled."
_INSTRUCTIONS = {
    PickKind.TILE: f"Label every object that touches the yellow frame. {_CYAN_OUTLINES}",
    PickKind.REGION: (
        f"Label every object that is at least a quarter inside the yellow frame. {_CYAN_OUTLINES}"
    ),
    PickKind.BOX: "Label the one object that the yellow frame is meant to enclose, if any.",
}

type Prefill = tuple[SceneObject, float]
"""A predicted object and its score."""


def get_area_window(pick: PickResult) -> Window:
    """Return the area to label, in scene pixels."""
    return Window(pick["col"], pick["row"], pick["width"], pick["height"])


def get_chip_window(pick: PickResult) -> Window:
    """Return the extent of the chip, in scene pixels."""
    return Window(pick["chip_col"], pick["chip_row"], pick["chip_width"], pick["chip_height"])


def get_instructions(pick: PickResult) -> str:
    """Return the labeller's instructions for the kind of `pick`."""
    return _INSTRUCTIONS[PickKind(pick["kind"])]


@dataclass
class BatchExport:
    """A batch to write for a labelling tool.

    Attributes:
        directory: The batch directory, which already contains the chips.
        picks: The picks that have a chip, in rank order.
        scenes: The scenes of the picks, by name.
        classes: The class names that the tool offers.
        prefills: The predicted objects in scene pixels, by pick id.
        image_url: The URL at which Label Studio finds the directory of chips.
    """

    directory: Path
    picks: list[PickResult]
    scenes: dict[str, Scene]
    classes: list[str]
    prefills: dict[str, list[Prefill]]
    image_url: str | None = None

    def get_chip_prefills(self, pick: PickResult) -> list[Prefill]:
        """Return the prefills of `pick`, clipped to its chip and in the chip's pixels."""
        chip = get_chip_window(pick)
        chip_prefills = []
        for (class_name, shape), score in self.prefills.get(pick["id"], ()):
            # A zero buffer drops any lines and points from the intersection.
            clipped_shape = shapely.buffer(shape.intersection(shapely.box(*chip.bounds)), 0)
            if clipped_shape.area:
                chip_shape = shapely.transform(clipped_shape, lambda xy: xy - (chip.col, chip.row))
                chip_prefills.append((SceneObject(class_name, chip_shape), score))
        return chip_prefills
