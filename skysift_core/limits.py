"""Limits and sizes that more than one package enforces."""

MAX_BUDGET = 100_000
"""The largest selection budget, in tiles or objects."""
MAX_SEED = 2**63 - 1
"""The largest seed. KServe parameters and the selection API carry seeds as int64."""
MAX_VERTICES = 50_000
"""The largest number of vertices in one labelled or predicted object."""
INPUT_STRIDE = 32
"""The total stride of the encoders. Tile sizes and padded inputs are multiples of it."""
