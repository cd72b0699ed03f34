import json
from dataclasses import replace

import pytest

from skysift_core.enums import Task
from skysift_core.errors import CorruptModelError
from skysift_core.models.manifest import ENCODER_MANIFEST, ENCODER_TASK, Manifest


@pytest.mark.parametrize(
    ("task", "stored_value"),
    [(Task.SEGMENT, "segment"), (Task.DETECT, "detect"), (ENCODER_TASK, "embed")],
)
def test_task_round_trips_through_json(task, stored_value):
    manifest = replace(ENCODER_MANIFEST, task=task)
    assert json.loads(manifest.to_json())["task"] == stored_value
    loaded_manifest = Manifest.from_json(manifest.to_json(), "the manifest")
    assert loaded_manifest == manifest
    assert type(loaded_manifest.task) is type(task)


def test_parsing_rejects_unknown_task():
    with pytest.raises(CorruptModelError, match="classify"):
        Manifest.from_json(replace(ENCODER_MANIFEST, task="classify").to_json(), "the manifest")
