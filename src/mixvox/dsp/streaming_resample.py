"""Resampling of a range of a long signal, chunk by chunk, with the same result as resampling the whole signal.

Normative (within a tolerance).
"""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from mixvox.arrays import Float32
from mixvox.dsp.resample import resample_signal
from mixvox.units import ceil_div

# In samples at the lower of the two rates. Beyond this distance, soxr's filter is below the rounding error of float32.
FILTER_RADIUS = 128


def compute_source_range(target_range: range, source_length: int, source_rate: int, target_rate: int) -> range:
    """Return the range of source samples on which `target_range` of the resampled signal depends."""
    radius = _compute_source_radius(source_rate, target_rate)
    start = target_range.start * source_rate // target_rate
    stop = ceil_div(target_range.stop * source_rate, target_rate)
    return range(max(start - radius, 0), min(stop + radius, source_length))


def resample_range(
    read_source: Callable[[range], Float32], source_length: int, target_range: range, source_rate: int, target_rate: int
) -> Float32:
    """Return `target_range` of the resampled signal. `read_source` returns a range of it as (frames, channels)."""
    source_range = compute_source_range(target_range, source_length, source_rate, target_rate)
    chunks = resample_chunks([read_source(source_range)], source_range, target_range, source_rate, target_rate)
    return np.concatenate(list(chunks))


def resample_chunks(
    chunks: Iterable[Float32], source_range: range, target_range: range, source_rate: int, target_rate: int
) -> Iterator[Float32]:
    """Yield `target_range` of the resampled signal, given `chunks` that cover `source_range`.

    Arrays have shape (frames, channels). Each chunk is resampled separately, with the end of the previous one. soxr
    rounds some rate ratios, so the output of one continuous stream would depend on where the range started.
    """
    period = source_rate // math.gcd(source_rate, target_rate)  # source samples between instants that both rates share
    buffered: list[Float32] = []
    buffer_start = buffer_stop = source_range.start
    output_start = target_range.start
    for chunk in chunks:
        buffered.append(chunk)
        buffer_stop += len(chunk)
        computable_stop = (buffer_stop - _compute_source_radius(source_rate, target_rate)) * target_rate // source_rate
        is_last = buffer_stop == source_range.stop
        output_stop = target_range.stop if is_last else min(computable_stop, target_range.stop)
        if output_stop <= output_start:
            continue
        aligned_start = buffer_start - buffer_start % period
        samples = np.concatenate([np.zeros((buffer_start - aligned_start, chunk.shape[1]), np.float32), *buffered])
        offset = aligned_start * target_rate // source_rate
        yield resample_signal(samples, source_rate, target_rate)[output_start - offset : output_stop - offset]
        output_start = output_stop
        remaining_range = range(output_start, target_range.stop)
        buffer_start = compute_source_range(remaining_range, source_range.stop, source_rate, target_rate).start
        buffered = [samples[buffer_start - aligned_start :]]


def _compute_source_radius(source_rate: int, target_rate: int) -> int:
    return ceil_div(FILTER_RADIUS * source_rate, min(source_rate, target_rate))
