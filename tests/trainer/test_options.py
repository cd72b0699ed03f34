import pytest

from skysift_core.enums import Task
from skysift_core.errors import InvalidArgumentError
from trainer.options import TrainingOptions


def test_task_string_is_converted_to_enum():
    options = TrainingOptions("detect")
    assert options.task is Task.DETECT
    assert type(options.model_name) is str and options.model_name == "detect"


@pytest.mark.parametrize("field", ["task", "backbone", "recipe"])
def test_unknown_choice_is_rejected(field):
    with pytest.raises(InvalidArgumentError, match=f"{field}.*'unknown'"):
        TrainingOptions(**{field: "unknown"})


@pytest.mark.parametrize(("field", "value"), [("dmal", True), ("backbone", "slim")])
def test_detector_option_is_rejected_for_segmentation(field, value):
    with pytest.raises(InvalidArgumentError, match=field):
        TrainingOptions(Task.SEGMENT, **{field: value})
