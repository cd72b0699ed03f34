"""The training recipes of a U-Net: the default one, and that of Imbert et al."""

import copy
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from skysift_core.enums import Split
from skysift_core.limits import INPUT_STRIDE
from skysift_core.networks.device import Device
from trainer.engine.budget import TrainingBudget
from trainer.engine.context import (
    EMPTY_TILE_LIMIT,
    TrainingContext,
    TrainingPlan,
    build_no_background_error,
    build_no_objects_error,
)
from trainer.engine.loop import run_training_loop
from trainer.engine.metrics import get_evaluable_scenes
from trainer.engine.transforms import DIHEDRAL_COUNT
from trainer.options import PAPER_RECIPE
from trainer.segmentation.batch import SegmentationBatch
from trainer.segmentation.crops import Crop, collate_crops, sample_crops
from trainer.segmentation.initialization import initialize_model
from trainer.segmentation.tile_store import TileStore, find_labelled_tiles, subsample_empty_tiles
from trainer.segmentation.train_step import SegmentationTrainStep

_PEAK_LEARNING_RATE = 5e-3
_MAX_CROP_SIZE = 256
_MAX_BATCH_SIZE = 16
# On a CPU, many small steps train better than a few large ones in the same time.
_CPU_BATCH_PIXELS = 4 * 256 * 256
_DEFAULT_CROPS_PER_TILE = 60
_MIN_DEFAULT_STEPS = 600
_MAX_DEFAULT_STEPS = 100_000
_PAPER_EMPTY_TILE_RATIO = 0.1
_PAPER_PLATEAU_COUNT = 4


class _EpochResult(NamedTuple):
    epoch: int
    accuracy: float
    weights: dict[str, torch.Tensor]


def build_segmentation_plan(context: TrainingContext) -> TrainingPlan:
    """Read the labelled pool tiles and initialise a U-Net.

    Raises:
        InsufficientLabelsError: There is no reviewed background, or no object covers a pixel.
    """
    snapshot = context.snapshot
    is_paper_recipe = context.options.recipe == PAPER_RECIPE
    pool_scenes = snapshot.get_split(Split.POOL)
    if not any(labelled_scene.exhaustive_areas for labelled_scene in pool_scenes):
        raise build_no_background_error()
    tiles = find_labelled_tiles(pool_scenes, snapshot.native_tile_size)
    object_tile_count = sum(1 for tile in tiles if tile.shapes_by_class)
    if is_paper_recipe:
        max_empty_count = round(_PAPER_EMPTY_TILE_RATIO * object_tile_count)
    else:
        max_empty_count = max(EMPTY_TILE_LIMIT, object_tile_count)
    tiles = subsample_empty_tiles(tiles, max_empty_count, context.rng)
    store = TileStore(tiles, snapshot, context.progress)
    if not store.object_centres:
        raise build_no_objects_error(store.skipped_scenes)

    network, manifest, parent_version = initialize_model(context, store)
    train_step = SegmentationTrainStep(network, manifest, context.device)
    return TrainingPlan(
        network=network,
        manifest=manifest,
        parent_version=parent_version,
        tile_count=len(store.usable_indices),
        skipped_scenes=store.skipped_scenes,
        default_steps=None if is_paper_recipe else _compute_default_steps(store, context.device),
        train=(
            partial(_run_paper_recipe, context, train_step, store)
            if is_paper_recipe
            else partial(_run_default_recipe, train_step, store)
        ),
    )


def _compute_crop_size(tile_size: int) -> int:
    half_tile_size = tile_size // 2 // INPUT_STRIDE * INPUT_STRIDE
    return max(2 * INPUT_STRIDE, min(half_tile_size, _MAX_CROP_SIZE))


def _compute_batch_size(device: Device, crop_size: int) -> int:
    if device.is_cuda:
        return _MAX_BATCH_SIZE
    return max(2, min(_MAX_BATCH_SIZE, _CPU_BATCH_PIXELS // crop_size**2))


def _compute_default_steps(store: TileStore, device: Device) -> int:
    batch_size = _compute_batch_size(device, _compute_crop_size(store.tile_size))
    step_count = _DEFAULT_CROPS_PER_TILE * len(store.usable_indices) // batch_size
    return max(_MIN_DEFAULT_STEPS, min(step_count, _MAX_DEFAULT_STEPS))


def _run_default_recipe(
    train_step: SegmentationTrainStep,
    store: TileStore,
    budget: TrainingBudget,
    rng: np.random.Generator,
) -> None:
    """Train with AdamW on random crops, with a Dice loss."""
    crop_size = _compute_crop_size(store.tile_size)
    batch_size = _compute_batch_size(train_step.device, crop_size)
    optimizer = torch.optim.AdamW(
        train_step.network.parameters(),
        lr=_PEAK_LEARNING_RATE * batch_size / _MAX_BATCH_SIZE,
        weight_decay=0.01,
        fused=True,
    )

    def load_batch() -> SegmentationBatch:
        return collate_crops(store, sample_crops(store, batch_size, crop_size, rng))

    run_step = partial(train_step.run, optimizer=optimizer, use_dice=True)
    run_training_loop(load_batch, run_step, optimizer, budget)


def _run_paper_recipe(
    context: TrainingContext,
    train_step: SegmentationTrainStep,
    store: TileStore,
    budget: TrainingBudget,
    rng: np.random.Generator,
) -> None:
    """Train with Adam on full tiles until the fourth plateau of the validation loss.

    The network ends with the weights of the most accurate epoch in the second half of the run.
    Without validation scenes, the training tiles are evaluated instead.
    """
    validation_store = _load_validation_store(context) or store
    network = train_step.network
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=1 / 5, patience=8, threshold=0.01, threshold_mode="abs"
    )
    batch_size = _compute_batch_size(train_step.device, store.tile_size)
    # Only an epoch that is more accurate than every later one can be the result, so few copies of
    # the weights are stored. The list is in order of descending accuracy.
    candidates: list[_EpochResult] = []
    epoch = plateau_count = 0
    while plateau_count < _PAPER_PLATEAU_COUNT and budget.used_fraction < 1:
        for batch in _iterate_tile_batches(store, batch_size, rng):
            train_step.run(batch, optimizer, use_dice=False)
            budget.record_step()
            if budget.used_fraction >= 1:
                break
        validation_batches = _iterate_tile_batches(validation_store, batch_size)
        loss, accuracy = np.mean(list(map(train_step.evaluate_batch, validation_batches)), axis=0)
        previous_learning_rate = optimizer.param_groups[0]["lr"]
        scheduler.step(loss)
        if optimizer.param_groups[0]["lr"] < previous_learning_rate:
            plateau_count += 1
        epoch += 1
        candidates = [
            candidate
            for candidate in candidates
            if candidate.epoch > epoch / 2 and candidate.accuracy > accuracy
        ]
        candidates.append(_EpochResult(epoch, accuracy, copy.deepcopy(network.state_dict())))
    if candidates:
        network.load_state_dict(candidates[0].weights)


def _load_validation_store(context: TrainingContext) -> TileStore | None:
    snapshot = context.snapshot
    scenes = get_evaluable_scenes(snapshot.get_split(Split.VALIDATION))
    tiles = find_labelled_tiles(scenes, snapshot.native_tile_size)
    return TileStore(tiles, snapshot, context.progress) if tiles else None


def _iterate_tile_batches(
    store: TileStore, batch_size: int, rng: np.random.Generator | None = None
) -> Iterator[SegmentationBatch]:
    """Yield one epoch of full tiles. With `rng`, they are shuffled, rotated and flipped."""
    indices = rng.permutation(store.usable_indices) if rng else np.array(store.usable_indices)
    for tile_indices in np.array_split(indices, math.ceil(len(indices) / batch_size)):
        count = len(tile_indices)
        dihedral_indices = rng.integers(DIHEDRAL_COUNT, size=count) if rng else [0] * count
        crops = [
            Crop(tile_index, left=0, top=0, size=store.tile_size, dihedral_index=dihedral_index)
            for tile_index, dihedral_index in zip(tile_indices, dihedral_indices, strict=True)
        ]
        yield collate_crops(store, crops)
