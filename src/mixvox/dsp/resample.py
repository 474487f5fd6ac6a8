"""Sample rate conversion with no delay and a known output length.

Normative (within a tolerance).
"""

import numpy as np
import soxr

from mixvox.arrays import Float32
from mixvox.units import ceil_div


def compute_resampled_length(length: int, source_rate: int, target_rate: int) -> int:
    return ceil_div(length * target_rate, source_rate)


def resample_signal(samples: Float32, source_rate: int, target_rate: int) -> Float32:
    """Resample along the first axis. The result starts at the same instant, and lasts at least as long."""
    if source_rate == target_rate:
        return samples
    # soxr may round the length down, so pad with one output sample.
    padding = np.zeros((source_rate // target_rate + 1, *samples.shape[1:]), samples.dtype)
    converted: Float32 = soxr.resample(np.concatenate([samples, padding]), source_rate, target_rate)
    return converted[: compute_resampled_length(len(samples), source_rate, target_rate)]
