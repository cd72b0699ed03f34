"""The training recipes of a Faster R-CNN: the default one, and that of Laielli et al."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from skysift_core.errors import PoolExhaustedError
from skysift_core.limits import INPUT_STRIDE
from skysift_core.models.detector_config import DetectorConfig
from trainer.detection.batch import DetectionBatch
from trainer.detection.config_builder import ObjectSizes, compute_crop_size, measure_object_sizes
from trainer.detection.crops import Crop, CropSampler, collate_crops, iterate_centre_crops
from trainer.detection.initialization import initialize_model, resolve_config
from trainer.detection.patches import (
    Patch,
    PatchStore,
    build_labelled_patches,
    build_unlabelled_patches,
    compute_review_groups,
)
from trainer.detection.train_step import DetectionTrainStep
from trainer.engine.budget import TrainingBudget
from trainer.engine.context import (
    TrainingContext,
    TrainingPlan,
    build_no_background_error,
    build_no_objects_error,
)
from trainer.engine.loop import run_training_loop
from trainer.engine.transforms import estimate_band_statistics
from trainer.options import PAPER_RECIPE, SLIM_PRESET

_MAX_LOG_SCALE_JITTER = 0.25
_CUDA_BATCH_SIZE = 16
_CPU_BATCH_PIXELS = 4 * 192 * 192
_DEFAULT_CROPS_PER_EXAMPLE = 20
_MIN_DEFAULT_STEPS = 1000
_MAX_DEFAULT_STEPS = 100_000
_PAPER_BATCH_SIZE = 4
_PAPER_EPOCH_COUNT = 30
_PAPER_DECAY_EPOCHS = (25, 28)


class _LearningRates(NamedTuple):
    encoder: float
    heads: float


@dataclass
class _Recipes:
    """Both recipes, over the same network and data. `batch_size` counts only labelled crops."""

    train_step: DetectionTrainStep
    patches: list[Patch]
    labelled_sampler: CropSampler
    unlabelled_sampler: CropSampler | None
    review_group_count: int
    input_size: int
    batch_size: int

    def run_default(self, budget: TrainingBudget, rng: np.random.Generator) -> None:
        """Train with AdamW on random crops, with dihedral, scale and colour augmentation."""
        network = self.train_step.network
        learning_rates = _get_learning_rates(network.config)
        encoder_parameters = dict.fromkeys(network.encoder.parameters())  # An ordered set.
        head_parameters = [
            parameter for parameter in network.parameters() if parameter not in encoder_parameters
        ]
        parameter_groups = [
            {"params": list(encoder_parameters), "lr": learning_rates.encoder},
            {"params": head_parameters, "lr": learning_rates.heads},
        ]
        optimizer = torch.optim.AdamW(parameter_groups, weight_decay=0.01, fused=True)

        def load_batch() -> DetectionBatch:
            log_scale = rng.uniform(-_MAX_LOG_SCALE_JITTER, _MAX_LOG_SCALE_JITTER)
            crop_size = round(self.input_size * math.exp(log_scale))
            crops = self.labelled_sampler.sample_crops(self.batch_size, crop_size, rng)
            return self._build_batch(crops, crop_size, rng)

        run_step = self._bind_step(optimizer, use_color_jitter=True)
        run_training_loop(load_batch, run_step, optimizer, budget)

    def run_paper(self, budget: TrainingBudget, rng: np.random.Generator) -> None:
        """Train with SGD on full tiles without augmentation, on a step schedule."""
        optimizer = torch.optim.SGD(
            self.train_step.network.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4
        )
        crops = iterate_centre_crops(self.patches, self.input_size, rng)

        def load_batch() -> DetectionBatch:
            return self._build_batch(list(islice(crops, self.batch_size)), self.input_size, rng)

        run_step = self._bind_step(optimizer, use_color_jitter=False)
        run_training_loop(load_batch, run_step, optimizer, budget, _compute_paper_lr_factor)

    def _bind_step(
        self, optimizer: torch.optim.Optimizer, *, use_color_jitter: bool
    ) -> Callable[[DetectionBatch], None]:
        return partial(
            self.train_step.run,
            optimizer=optimizer,
            labelled_count=self.batch_size,
            input_size=self.input_size,
            use_color_jitter=use_color_jitter,
        )

    def _build_batch(
        self, crops: list[Crop], crop_size: int, rng: np.random.Generator
    ) -> DetectionBatch:
        """Collate the labelled `crops`, followed for D-MAL by half as many unlabelled ones."""
        if self.unlabelled_sampler:
            unlabelled_count = math.ceil(len(crops) / 2)
            crops = crops + self.unlabelled_sampler.sample_crops(unlabelled_count, crop_size, rng)
        return collate_crops(crops, crop_size, self.review_group_count)


def build_detection_plan(context: TrainingContext) -> TrainingPlan:
    """Read the labelled pool patches and initialise a Faster R-CNN.

    Raises:
        InsufficientLabelsError: There is no reviewed background, or no usable object.
        PoolExhaustedError: D-MAL is requested, and there is no readable unlabelled tile.
    """
    snapshot = context.snapshot
    sizes = measure_object_sizes(snapshot)
    config, parent = resolve_config(context, sizes)
    input_size, batch_size = _compute_batch_shape(context, sizes, config)
    scale_factor = config.zoom * snapshot.tile_size / snapshot.native_tile_size

    margin = round(max(input_size / 4, config.margin * config.zoom) / scale_factor)
    min_patch_size = round(1.5 * input_size / scale_factor)
    patches = build_labelled_patches(snapshot, margin, min_patch_size, context.rng)
    if not any(map(_has_background, patches)):
        raise build_no_background_error()
    store = PatchStore(patches, scale_factor, "reading labelled tiles", context.progress)
    sampler = CropSampler(store.patches) if store.patches else None
    if sampler is None or not sampler.object_count:
        raise build_no_objects_error(store.skipped_scenes)
    unlabelled_sampler = _load_unlabelled_sampler(context, scale_factor) if config.dmal else None

    band_statistics = estimate_band_statistics(store.patches, _get_valid_pixels)
    network, manifest = initialize_model(context, config, parent, band_statistics)
    group_ids = compute_review_groups(snapshot)
    recipes = _Recipes(
        train_step=DetectionTrainStep(network, manifest, torch.tensor(group_ids), context.device),
        patches=store.patches,
        labelled_sampler=sampler,
        unlabelled_sampler=unlabelled_sampler,
        review_group_count=group_ids.max() + 1,
        input_size=input_size,
        batch_size=batch_size,
    )
    tile_count = len(store.patches)
    if context.options.recipe == PAPER_RECIPE:
        train = recipes.run_paper
        default_steps = _PAPER_EPOCH_COUNT * math.ceil(tile_count / batch_size)
    else:
        train = recipes.run_default
        crop_count = _DEFAULT_CROPS_PER_EXAMPLE * max(tile_count, sampler.object_count)
        default_steps = max(_MIN_DEFAULT_STEPS, min(crop_count // batch_size, _MAX_DEFAULT_STEPS))

    notes = []
    served_config = context.served.manifest.detector if context.served else None
    if served_config and served_config.dmal and not config.dmal:
        notes.append("without `dmal`, this version lacks the previous one's labeledness head")
    return TrainingPlan(
        network=network,
        manifest=manifest,
        parent_version=parent.version if parent else None,
        tile_count=tile_count,
        skipped_scenes=store.skipped_scenes,
        default_steps=default_steps,
        train=train,
        notes=notes,
    )


def _compute_batch_shape(
    context: TrainingContext, sizes: ObjectSizes, config: DetectorConfig
) -> tuple[int, int]:
    """Return the network's input size in pixels, and the number of labelled crops in a batch."""
    if context.options.recipe == PAPER_RECIPE:
        scaled_tile_size = context.snapshot.tile_size * config.zoom
        return INPUT_STRIDE * math.ceil(scaled_tile_size / INPUT_STRIDE), _PAPER_BATCH_SIZE
    is_cuda = context.device.is_cuda
    input_size = compute_crop_size(sizes, config, is_cuda=is_cuda)
    return input_size, _CUDA_BATCH_SIZE if is_cuda else max(2, _CPU_BATCH_PIXELS // input_size**2)


def _get_learning_rates(config: DetectorConfig) -> _LearningRates:
    """Return the peak learning rates. At the same rate, a wider layer's output changes more."""
    if config.imported:
        return _LearningRates(encoder=2e-5, heads=1e-4)
    if config.preset == SLIM_PRESET:
        return _LearningRates(encoder=3e-3, heads=1e-3)
    return _LearningRates(encoder=1.5e-3, heads=4e-4)


def _compute_paper_lr_factor(used_fraction: float) -> float:
    """Warm up for one epoch of 30, then divide the learning rate by 10 at each decay epoch."""
    epoch = used_fraction * _PAPER_EPOCH_COUNT
    decay_count = sum(epoch >= decay_epoch for decay_epoch in _PAPER_DECAY_EPOCHS)
    return min(1, 0.01 + epoch) * 0.1**decay_count


def _has_background(patch: Patch) -> bool:
    return len(patch.labels.reviewed_areas.boxes) > 0 or len(patch.labels.negative_boxes.boxes) > 0


def _get_valid_pixels(patch: Patch) -> np.ndarray:
    assert patch.image
    return np.asarray(patch.image.pixels[:, patch.image.valid])


def _load_unlabelled_sampler(context: TrainingContext, scale_factor: float) -> CropSampler:
    patches = build_unlabelled_patches(context.snapshot)
    if patches:
        store = PatchStore(patches, scale_factor, "reading unlabelled tiles", context.progress)
        patches = store.patches
    if not patches:
        raise PoolExhaustedError(
            "`dmal` trains on unlabelled tiles, and the pool has none that is selectable and "
            "readable; add scenes, or omit `dmal`"
        )
    return CropSampler(patches)
