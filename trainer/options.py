"""The options of a training run and of a model import. Validating them does not load torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from skysift_core.enums import Task
from skysift_core.errors import InvalidOptionError, require_range
from skysift_core.limits import MAX_SEED
from skysift_core.models.manifest import require_model_name

SLIM_PRESET = "slim"
"""The detector preset for CPUs: three stages of a ResNet-18, with narrow heads."""
PAPER_RECIPE = "paper"

TRAINING_CHOICES = {
    "task": tuple(task.value for task in Task),
    "backbone": ("resnet18", "resnet50", SLIM_PRESET),
    "recipe": ("default", PAPER_RECIPE),
}
"""The allowed values of each enumerated field of `TrainingOptions`."""

_IMPORT_RANGES = {
    "anchor_sizes": (2, 4096),
    "aspect_ratios": (0.05, 20),
    "std": (1e-12, 1e12),
    "mean": (-1e12, 1e12),
}


@dataclass(frozen=True)
class TrainingOptions:
    """The options of a training run. An invalid value raises `InvalidArgumentError`."""

    task: Task | str = Task.SEGMENT
    """A string is converted to a `Task`."""
    name: str | None = None
    """The model's name. The default is the task's name."""
    backbone: str | None = None
    """The default is the served version's backbone, or else the best for the task and device."""
    recipe: str = "default"
    """The recipe "paper" uses the optimizer and schedule of the task's paper."""
    max_minutes: float | None = None
    """The time limit of the whole run, including reading, validation and publishing."""
    max_steps: int | None = None
    """The maximum number of optimizer steps. Without either limit, the recipe sets the length."""
    seed: int = 0
    from_scratch: bool = False
    """Start from the pretrained encoder instead of the served version."""
    dmal: bool = False
    """Also train a detector on unlabelled tiles by minimax entropy, and add a labeledness head."""

    def __post_init__(self) -> None:
        for field_name, choices in TRAINING_CHOICES.items():
            value = getattr(self, field_name)
            if value is not None and value not in choices:
                raise InvalidOptionError(
                    f"`{field_name}` is {value!r}; choose {' or '.join(choices)}"
                )
        object.__setattr__(self, "task", Task(self.task))
        if self.task != Task.DETECT and (self.dmal or self.backbone == SLIM_PRESET):
            option = "`dmal`" if self.dmal else f"`backbone` {SLIM_PRESET}"
            raise InvalidOptionError(
                f"{option} applies only to detectors; set `task` to {Task.DETECT}, or omit it"
            )
        if self.name is not None:
            require_model_name(self.name)
        if self.max_minutes is not None:
            require_range("max_minutes", self.max_minutes, 0.01, 100_000)
        if self.max_steps is not None:
            require_range("max_steps", self.max_steps, 1, 10**9)
        require_range("seed", self.seed, 0, MAX_SEED)

    @property
    def model_name(self) -> str:
        """The name under which the version is published."""
        return self.name or str(self.task)


@dataclass(frozen=True)
class ImportOptions:
    """The settings that a torchvision state dict does not store, with torchvision's defaults."""

    name: str = Task.DETECT.value
    """The model's name."""
    classes: Sequence[str] = ()
    """The class names, in the order of the model's class ids from 1."""
    min_size: int = 800
    """The size in pixels to which a tile is resized."""
    anchor_sizes: Sequence[float] = (32, 64, 128, 256, 512)
    """The anchor sizes in pixels, level by level from the finest."""
    aspect_ratios: Sequence[float] = (0.5, 1, 2)
    mean: Sequence[float] = ()
    """Each band's mean, in the scenes' pixel values. For 8-bit RGB the default is ImageNet's."""
    std: Sequence[float] = ()
    """Each band's standard deviation, in the same units as `mean`."""

    def __post_init__(self) -> None:
        require_model_name(self.name)
        if isinstance(self.classes, str):
            raise InvalidOptionError("`classes` is a single string; give a list of names")
        for field_name, (minimum, maximum) in _IMPORT_RANGES.items():
            for value in getattr(self, field_name):
                require_range(f"a value of {field_name}", value, minimum, maximum)
