"""The locations of the real data sets, and simulated labelling from their published labels."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from skysift.simulation.oracle import LabelledBox, Labeller

DATA_ROOT = Path(os.environ.get("SKYSIFT_TEST_DATA", "../shared/data")).resolve()
CACHE_DIRECTORY = Path("build/benchmarks").resolve()
"""The models and embeddings that several benchmarks use. Delete it to rebuild them."""


class SceneSplit(NamedTuple):
    """The scenes of one experiment, in three disjoint groups."""

    held_out: list[Path]
    initial: list[Path]
    """The scenes that are labelled before the first selection."""
    pool: list[Path]


def load_labeller(annotations_path: Path) -> Labeller:
    """Return a labeller whose ground truth is the COCO file `annotations_path`."""
    coco = json.loads(annotations_path.read_bytes())
    scene_names = {image["id"]: image["file_name"] for image in coco["images"]}
    class_names = {category["id"]: category["name"] for category in coco["categories"]}
    boxes_by_scene: dict[str, list[LabelledBox]] = {name: [] for name in scene_names.values()}
    for annotation in coco["annotations"]:
        x, y, width, height = annotation["bbox"]
        labelled_box = class_names[annotation["category_id"]], (x, y, x + width, y + height)
        boxes_by_scene[scene_names[annotation["image_id"]]].append(labelled_box)
    return Labeller(boxes_by_scene)
