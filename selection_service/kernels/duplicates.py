"""Detection of identical rows."""

import numpy as np

from skysift_core.runtime.jit import compile_kernel, get_read_only_view


def find_first_occurrences(features: np.ndarray) -> np.ndarray:
    """Return, for each row of `features`, the index of the first row with the same bytes."""
    words = get_read_only_view(features.view(np.uint32))
    multipliers = np.asarray(np.random.PCG64(0).random_raw(words.shape[1]))
    table = np.full(2 * len(words) + 1, -1)
    first_rows = np.empty(len(words), np.int64)
    _probe_hash_table(words, multipliers, table, first_rows)
    return first_rows


@compile_kernel
def _probe_hash_table(
    words: np.ndarray, multipliers: np.ndarray, table: np.ndarray, first_rows: np.ndarray
) -> None:
    """Fill `first_rows` [rows] by inserting each row of `words` into an open-addressing table.

    `table` holds row indices, with -1 in empty slots, and must be longer than `words`. A row's hash
    is its dot product with `multipliers`. Collisions are resolved by linear probing.
    """
    for row in range(len(words)):
        digest = np.uint64(0)
        for column in range(words.shape[1]):
            digest += words[row, column] * multipliers[column]
        slot = np.int64(digest >> np.uint64(24)) % len(table)
        while table[slot] >= 0:
            column = 0
            while column < words.shape[1] and words[row, column] == words[table[slot], column]:
                column += 1
            if column == words.shape[1]:
                break
            slot = (slot + 1) % len(table)
        if table[slot] < 0:
            table[slot] = row
        first_rows[row] = table[slot]
