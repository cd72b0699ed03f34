"""The inputs of the kernel benchmarks: generated features, or embeddings from a file."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

COLUMN_COUNT = 128
REAL = "real"
# Inputs are generated in blocks, so that their temporary arrays do not set the peak memory.
_BLOCK_ROW_COUNT = 10_000
_LATENT_DIMENSION_COUNT = 12

type Sampler = Callable[[int], np.ndarray]
"""A function from a row count to features [row_count,COLUMN_COUNT]."""
type InputSource = str | Path
"""The name of a generated input, or the path of a .npy file."""


class KernelInput(NamedTuple):
    """Features [row_count,column_count], and a description of their source."""

    features: np.ndarray
    description: str


def _build_noise_sampler(rng: np.random.Generator) -> Sampler:
    return lambda row_count: rng.standard_normal((row_count, COLUMN_COUNT))


def _build_mixture_sampler(rng: np.random.Generator) -> Sampler:
    sample_noise = _build_noise_sampler(rng)
    centres = 3 * sample_noise(50)
    return lambda row_count: rng.choice(centres, row_count) + sample_noise(row_count)


def _build_manifold_sampler(rng: np.random.Generator) -> Sampler:
    scales = 0.75 ** np.arange(_LATENT_DIMENSION_COUNT)[:, None]
    projection = rng.standard_normal((_LATENT_DIMENSION_COUNT, COLUMN_COUNT)) * scales

    def sample_rows(row_count: int) -> np.ndarray:
        latent = rng.standard_normal((row_count, _LATENT_DIMENSION_COUNT))
        return np.maximum(latent @ projection + 1, 0)

    return sample_rows


def _build_blank_tile_sampler(rng: np.random.Generator) -> Sampler:
    sample_manifold = _build_manifold_sampler(rng)
    blank_row = sample_manifold(1)

    def sample_rows(row_count: int) -> np.ndarray:
        rows = sample_manifold(row_count)
        rows[::2] = blank_row + 1e-6 * rng.standard_normal(rows[::2].shape)
        return rows

    return sample_rows


def _build_duplicate_sampler(rng: np.random.Generator) -> Sampler:
    distinct_rows = _build_manifold_sampler(rng)(5000)
    return lambda row_count: rng.choice(distinct_rows, row_count)


def _build_line_sampler(rng: np.random.Generator) -> Sampler:
    direction = rng.standard_normal(COLUMN_COUNT)
    return lambda row_count: rng.random((row_count, 1)) * direction


_GENERATED_INPUTS = {
    "manifold": (_build_manifold_sampler, "12 latent dimensions through a ReLU layer"),
    "blank-tiles": (_build_blank_tile_sampler, "as manifold, with half the rows nearly identical"),
    "duplicates": (_build_duplicate_sampler, "copies of 5,000 rows"),
    "line": (_build_line_sampler, "points on a line"),
    "mixture": (_build_mixture_sampler, "50 Gaussian clusters"),
    "noise": (_build_noise_sampler, "Gaussian noise"),
}


def add_input_options(parser: argparse.ArgumentParser) -> None:
    """Add `--inputs` and `--features`, which `resolve_input_sources` reads."""
    parser.add_argument("--inputs", nargs="+", choices=[REAL, *_GENERATED_INPUTS], default=[REAL])
    parser.add_argument(
        "--features", type=Path, metavar="FILE.npy", help="use this file instead of --inputs"
    )


def resolve_input_sources(options: argparse.Namespace) -> list[InputSource]:
    """Return the inputs that `options` request, computing the real embeddings if necessary."""
    if options.features:
        return [options.features]
    # Imported here, to keep rasterio out of the process whose memory is measured.
    from benchmarks.embeddings import prepare_real_embeddings

    return [prepare_real_embeddings() if name == REAL else name for name in options.inputs]


def load_input(source: InputSource, row_count: int) -> KernelInput:
    """Generate `row_count` rows, or sample up to `row_count` from a file, with a fixed seed."""
    rng = np.random.default_rng(0)
    if isinstance(source, str):
        build_sampler, description = _GENERATED_INPUTS[source]
        sample_rows = build_sampler(rng)
        features = np.empty((row_count, COLUMN_COUNT), np.float32)
        for block in np.split(features, range(_BLOCK_ROW_COUNT, row_count, _BLOCK_ROW_COUNT)):
            block[:] = sample_rows(len(block))
        return KernelInput(features, f"{source} (generated: {description})")
    features = np.load(source)
    total_count = len(features)
    if row_count < total_count:
        features = features[rng.permutation(total_count)[:row_count]]
    return KernelInput(features, f"{source.name} ({len(features):,} of its {total_count:,} rows)")
