"""Weighted reservoir sampling, which draws training vectors from a corpus that may be larger than memory."""

from collections.abc import Iterable

import numpy as np

from mixvox.arrays import Array, Float32


def sample_rows(batches: Iterable[tuple[Array, Array | float]], max_row_count: int, seed: int = 0) -> Float32:
    """Return up to `max_row_count` rows, drawn without replacement and in proportion to their weights.

    `batches` yields at least one pair of rows and their weights. Each row gets an exponentially distributed key divided
    by its weight, and the rows with the smallest keys are selected, so memory does not grow with the corpus.
    """
    rng, key_threshold, pending_row_count = np.random.default_rng(seed), np.inf, 0
    row_chunks: list[Float32] = []
    key_chunks: list[Array] = []

    def compact_reservoir() -> float:
        """Discard all but the best `max_row_count` rows, and return the key that a new row must be below."""
        all_keys = np.concatenate(key_chunks)
        selected = np.argsort(all_keys)[:max_row_count]
        row_chunks[:], key_chunks[:] = [np.concatenate(row_chunks)[selected]], [all_keys[selected]]
        return float(all_keys[selected[-1]]) if len(selected) == max_row_count else np.inf

    for rows, weights in batches:
        keys = rng.exponential(size=len(rows)) / weights
        is_candidate = keys < key_threshold
        row_chunks.append(rows[is_candidate].astype(np.float32))
        key_chunks.append(keys[is_candidate])
        pending_row_count += len(key_chunks[-1])
        if pending_row_count > max_row_count:
            key_threshold, pending_row_count = compact_reservoir(), 0
    compact_reservoir()
    return row_chunks[0]
