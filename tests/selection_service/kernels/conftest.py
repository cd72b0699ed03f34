import numpy as np
import pytest


def generate_low_rank(rng, row_count):
    return np.maximum(rng.normal(size=(row_count, 4)) @ rng.normal(size=(4, 40)), 0)


def generate_near_duplicates(rng, row_count, jitter):
    """Return three groups of near-duplicates among ordinary rows, as blank tiles produce."""
    features = generate_low_rank(rng, row_count)
    copy_count = row_count * 3 // 4
    features[:copy_count] = features[rng.integers(3, size=copy_count)]
    features[:copy_count] += jitter * rng.normal(size=(copy_count, 40))
    return rng.permutation(features)


def generate_with_huge_row(rng, row_count):
    features = generate_low_rank(rng, row_count)
    features[row_count // 2] = 1e30
    return features


ADVERSARIAL_GENERATORS = {
    "noise": lambda rng, row_count: rng.normal(size=(row_count, 67)).astype(np.float32),
    "low rank": lambda rng, row_count: generate_low_rank(rng, row_count).astype(np.float32),
    "wide": lambda rng, row_count: rng.normal(size=(row_count, 400)),
    "heavy tails": lambda rng, row_count: rng.standard_cauchy(size=(row_count, 20)),
    "one column": lambda rng, row_count: rng.normal(size=(row_count, 1)),
    "line with growing gaps": lambda rng, row_count: np.outer(
        np.cumsum(1.003 ** np.arange(row_count)), rng.normal(size=12)
    ),
    "duplicates": lambda rng, row_count: generate_near_duplicates(rng, row_count, jitter=0),
    "near-duplicates": lambda rng, row_count: generate_near_duplicates(rng, row_count, jitter=1e-5),
    "closer than float32": lambda rng, row_count: generate_near_duplicates(
        rng, row_count, jitter=1e-9
    ),
    "common offset": lambda rng, row_count: generate_low_rank(rng, row_count) + 1e9,
    "far groups": lambda rng, row_count: (
        generate_low_rank(rng, row_count) + 1e7 * rng.integers(2, size=(row_count, 1))
    ),
    "one huge row": generate_with_huge_row,
    "tiny": lambda rng, row_count: generate_low_rank(rng, row_count) * 1e-120,
    "huge": lambda rng, row_count: generate_low_rank(rng, row_count) * 1e120,
    "huge float32": lambda rng, row_count: (generate_low_rank(rng, row_count) * 1e36).astype(
        np.float32
    ),
}


@pytest.fixture(params=ADVERSARIAL_GENERATORS)
def adversarial_features(request):
    """1,200 rows from a distribution that stresses rounding, pruning or merge ordering."""
    return ADVERSARIAL_GENERATORS[request.param](np.random.default_rng(0), 1200)
