"""The configuration of a study."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from selection_service.selection.planner import SelectionOptions
from selection_service.strategies.registry import STRATEGY_REGISTRY
from skysift_core.enums import BudgetUnit, Task
from skysift_core.errors import (
    InvalidOptionError,
    UnknownStrategyError,
    require_range,
)
from skysift_core.models.tensor_contract import TensorName
from trainer.options import TrainingOptions

RANDOM_WHOLE_POOL = "random-whole-pool"
"""A pseudo-strategy that samples tiles at random, without pre-selection."""
UNLIMITED = "unlimited"
"""A pseudo-strategy that labels the whole pool in one round."""
START_FRACTIONS = {"weak": 0.03, "strong": 1 / 3}
"""The values of `start` that label a fraction of the scenes outside the test set."""
PER_CLASS_START = "per-class"
"""The value of `start` that labels the scenes of a sample of each class's objects."""

_MIN_STEPS = {Task.SEGMENT: 250, Task.DETECT: 400}
# A label is a tile for segmentation, and an object for detection.
_STEPS_PER_LABEL = {Task.SEGMENT: 1.0, Task.DETECT: 0.5}


class Arm(NamedTuple):
    """One entry of `StudyConfig.strategies`. A repeated strategy has one arm per occurrence."""

    name: str
    """The strategy's name, with a suffix such as "-2" from its second occurrence on."""
    strategy: str
    replicate_index: int
    """The number of preceding arms that have the same strategy."""


@dataclass(frozen=True)
class StudyConfig:
    """The validated settings of a study. study.json and results.json store the fields by name."""

    strategies: Sequence[str]
    """Strategy names, `RANDOM_WHOLE_POOL` or `UNLIMITED`."""
    budget: int
    """The budget per round, in `cost_unit`."""
    task: Task = Task.SEGMENT
    rounds: int = 3
    """The number of selection rounds after the initial training run."""
    seeds: int = 3
    """The number of repetitions, each with different initial scenes."""
    start: str = "weak"
    """The initially labelled scenes: "weak", "strong", "per-class" or a number of scenes."""
    class_share: float = 0.01
    """The fraction of each class's objects that a "per-class" start samples."""
    class_cap: int = 100
    """The maximum number of objects per class that a "per-class" start samples."""
    test_share: float = 0.2
    """The fraction of the scenes in the test set."""
    unit: BudgetUnit | None = None
    """This field and the next three are passed to `Client.select`."""
    preselect: float | None = None
    beta: float | None = None
    gamma: float | None = None
    backbone: str | None = None
    max_steps: int | None = None
    """The training steps per round. By default they depend on the planned number of labels."""
    start_steps: int | None = None
    """The training steps of the initial model, if they differ from those of a round."""
    dmal: bool = False
    """Whether detectors train with D-MAL, which adds a labeledness head."""
    baseline: str | None = None
    """The strategy that gains are relative to. The default is the least informed one."""

    def __post_init__(self) -> None:
        if isinstance(self.strategies, str) or not self.strategies:
            raise InvalidOptionError("`strategies` is not a list of names; give at least one")
        if self.baseline not in {None, *self.strategies} - {UNLIMITED}:
            raise InvalidOptionError(
                f"`baseline` is {self.baseline!r}; choose one of `strategies` except {UNLIMITED}"
            )
        self.build_training_options(seed=0, max_steps=self.max_steps)  # Validates its fields.
        if self.start_steps is not None:
            require_range("start_steps", self.start_steps, 1, 10**9)
        for strategy in self.strategies:
            if strategy not in (RANDOM_WHOLE_POOL, UNLIMITED):
                self._validate_strategy(strategy)
        if self.task == Task.SEGMENT and self.cost_unit == BudgetUnit.OBJECTS:
            raise InvalidOptionError(
                f"a budget in objects requires a detector; set `task` to {Task.DETECT}"
            )
        require_range("rounds", self.rounds, 1, 100)
        require_range("seeds", self.seeds, 1, 100)
        require_range("class_cap", self.class_cap, 1, 10**9)
        require_range("class_share", self.class_share, 0, 1)
        require_range("test_share", self.test_share, 0.01, 0.9)
        is_positive_integer = self.start.lstrip("0").isdecimal()
        if self.start not in (*START_FRACTIONS, PER_CLASS_START) and not is_positive_integer:
            raise InvalidOptionError(
                f"`start` is {self.start!r}; choose weak, strong, per-class or a number of scenes"
            )

    def _validate_strategy(self, strategy: str) -> None:
        entry = STRATEGY_REGISTRY.get(strategy)
        if entry and self.task not in entry.tasks:
            raise UnknownStrategyError(
                f"the strategy {strategy} does not support the task {self.task}; "
                f"set `task` to {' or '.join(sorted(entry.tasks))}"
            )
        overrides = {
            name: getattr(self, name)
            for name in ("preselect", "beta", "gamma")
            if getattr(self, name) is not None
        }
        # The constructor rejects an unknown strategy and invalid selection options.
        SelectionOptions(self.budget, strategy, unit=self.cost_unit, **overrides)
        if entry and TensorName.LABELEDNESS in entry.required_outputs and not self.dmal:
            raise InvalidOptionError(
                f"the strategy {strategy} requires a model with a labeledness head; set `dmal`"
            )

    @property
    def label_unit(self) -> BudgetUnit:
        """The unit in which the task's training set is measured."""
        return BudgetUnit.OBJECTS if self.task == Task.DETECT else BudgetUnit.TILES

    @property
    def cost_unit(self) -> BudgetUnit:
        """The unit of `budget`."""
        return self.unit or self.label_unit

    @property
    def arms(self) -> list[Arm]:
        """One arm per entry of `strategies`, in order."""
        arms = []
        for index, strategy in enumerate(self.strategies):
            replicate_index = self.strategies[:index].count(strategy)
            name = f"{strategy}-{replicate_index + 1}" if replicate_index else strategy
            arms.append(Arm(name, strategy, replicate_index))
        return arms

    def build_training_options(self, seed: int, max_steps: int | None) -> TrainingOptions:
        """Return the options of one training run."""
        return TrainingOptions(
            self.task, backbone=self.backbone, max_steps=max_steps, seed=seed, dmal=self.dmal
        )

    def compute_training_steps(self, label_count: int) -> int:
        """Return the number of steps for a training set of `label_count`, in `label_unit`."""
        return self.max_steps or max(
            _MIN_STEPS[self.task], round(_STEPS_PER_LABEL[self.task] * label_count)
        )
