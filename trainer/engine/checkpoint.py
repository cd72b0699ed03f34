"""Checkpoints, from which an identical training run resumes after an interruption or a crash."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from skysift_core.models.manifest import Manifest
from skysift_core.runtime.atomic_write import write_atomically
from trainer.engine.budget import TrainingBudget
from trainer.options import TrainingOptions

_FILE_NAME = "interrupted.safetensors"
_SAVE_INTERVAL_SECONDS = 120


def get_cpu_weights(network: nn.Module) -> dict[str, Tensor]:
    """Return the state dict of `network` as contiguous CPU tensors, as safetensors requires."""
    return {key: tensor.cpu().contiguous() for key, tensor in network.state_dict().items()}


def build_run_key(
    options: TrainingOptions, label_revision: int, parent_version: int | None, manifest: Manifest
) -> str:
    """Return a string that is equal for two runs only if one may resume the other's checkpoint."""
    inputs = [asdict(options), label_revision, parent_version, asdict(manifest)]
    return json.dumps(inputs, sort_keys=True, default=np.generic.item)


@contextmanager
def manage_checkpoint(
    directory: Path, run_key: str, network: nn.Module, budget: TrainingBudget
) -> Iterator[None]:
    """Restore `network` and `budget` from the checkpoint in `directory`, if it has `run_key`.

    Inside the context, a checkpoint is saved periodically and on `KeyboardInterrupt`. It is deleted
    when the context exits without an exception.
    """
    path = directory / _FILE_NAME
    if path.exists():
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
        if metadata["run"] == run_key:
            network.load_state_dict(load_file(path))
            budget.restore_state(int(metadata["steps"]), float(metadata["used"]))
    last_save_time = time.monotonic()

    def save_checkpoint() -> None:
        state = {"run": run_key, "steps": str(budget.step_count), "used": str(budget.used_fraction)}
        directory.mkdir(parents=True, exist_ok=True)
        write_atomically(path, save(get_cpu_weights(network), metadata=state))

    def save_if_due() -> None:
        nonlocal last_save_time
        if time.monotonic() - last_save_time >= _SAVE_INTERVAL_SECONDS:
            save_checkpoint()
            last_save_time = time.monotonic()

    budget.on_step = save_if_due
    try:
        yield
    except KeyboardInterrupt:
        save_checkpoint()
        raise
    path.unlink(missing_ok=True)
