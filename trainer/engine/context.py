"""The interface between the job and a task: a task turns a context into a plan."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from skysift_core.errors import InsufficientLabelsError
from skysift_core.models.manifest import Manifest
from skysift_core.networks.device import Device
from skysift_core.networks.faster_rcnn import FasterRCNN
from skysift_core.networks.unet import UNet
from skysift_core.runtime.progress import ProgressCallback
from skysift_core.snapshot import Snapshot
from trainer.engine.budget import TrainingBudget
from trainer.options import TrainingOptions

DROPOUT = 0.2
OBJECT_PRIOR_LOGIT = -3.0
"""The initial bias of the object logits. It is negative because most of a scene is background."""
EMPTY_TILE_LIMIT = 2000
"""Empty tiles of fully reviewed scenes are sampled down to this, or to the count of other tiles."""


class ServedVersion(NamedTuple):
    """The version that is served when a training run starts."""

    version: int
    manifest: Manifest
    load_weights: Callable[[], bytes]
    """Returns the weights in the safetensors format."""


@dataclass
class TrainingContext:
    """The inputs from which a task builds its `TrainingPlan`."""

    snapshot: Snapshot
    options: TrainingOptions
    served: ServedVersion | None
    device: Device
    rng: np.random.Generator
    progress: ProgressCallback


@dataclass
class TrainingPlan:
    """An initialised network, with its data loaded and ready to train."""

    network: UNet | FasterRCNN
    manifest: Manifest
    parent_version: int | None
    """The version whose weights initialised `network`, if any."""
    tile_count: int
    """The number of labelled tiles that are trained on."""
    skipped_scenes: dict[str, str]
    """The error message of each unreadable scene, by scene name."""
    default_steps: int | None
    """The step limit if the options set no limit. None if the recipe has its own stopping rule."""
    train: Callable[[TrainingBudget, np.random.Generator], None]
    """Trains `network` in place."""
    notes: list[str] = field(default_factory=list)
    """Notes for the user."""


def build_no_background_error() -> InsufficientLabelsError:
    """Return the error for labels that include no reviewed area."""
    return InsufficientLabelsError(
        "no area is reviewed, so there is no background to train on; label tiles or regions, "
        "and mark them done in batch.geojson or import them as all reviewed"
    )


def build_no_objects_error(skipped_scenes: dict[str, str]) -> InsufficientLabelsError:
    """Return the error for labels with no usable object. It cites the first unreadable scene."""
    default_reason = "each is under a pixel in size or on nodata; check the scale and the label CRS"
    reason = next(iter(skipped_scenes.values()), default_reason)
    return InsufficientLabelsError(f"no labelled object can be trained on: {reason}")
