from dataclasses import replace

import numpy as np

from skysift_core.enums import Task
from skysift_core.models.manifest import ENCODER_MANIFEST
from trainer.engine.checkpoint import build_run_key
from trainer.options import TrainingOptions


def build_key(task=Task.DETECT, max_steps=4, label_revision=1, parent_version=None):
    options = TrainingOptions(task, max_steps=max_steps)
    manifest = replace(ENCODER_MANIFEST, task=task)
    return build_run_key(options, label_revision, parent_version, manifest)


def test_run_key_is_independent_of_value_types():
    assert build_key(task="detect") == build_key(max_steps=np.int64(4)) == build_key()


def test_run_key_depends_on_each_input():
    changes = {"task": Task.SEGMENT, "max_steps": 5, "label_revision": 2, "parent_version": 1}
    for name, value in changes.items():
        assert build_key(**{name: value}) != build_key()
