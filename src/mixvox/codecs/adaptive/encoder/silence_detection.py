"""Detection and removal of digital silence, which the payload header stores instead of the samples."""

import numpy as np

from mixvox.arrays import Array, Float32
from mixvox.codecs.adaptive.bitstream.silence import GUARD_MS, MIN_SILENCE_MS, Silences


def find_silences(samples: Float32, sample_rate: int) -> Silences:
    """Return every run of equal samples that lasts at least MIN_SILENCE_MS."""
    min_length, spans = sample_rate * MIN_SILENCE_MS // 1000, []
    if np.count_nonzero(repeats := samples[1:] == samples[:-1]) >= min_length - 1:
        runs = np.flatnonzero(np.diff(repeats, prepend=False, append=False)).reshape(-1, 2)
        spans = [range(first, last + 1) for first, last in runs[runs[:, 1] - runs[:, 0] >= min_length - 1].tolist()]
    return Silences(len(samples), sample_rate * GUARD_MS // 1000, spans, samples[[span.start for span in spans]])


def remove_silences(samples: Float32, silences: Silences) -> Float32:
    """Return the samples that are coded: those outside `silences`, and the guard intervals of each silence."""
    if not silences.spans:
        return samples
    coded_ranges = silences.get_coded_ranges(range(len(samples)))
    return np.concatenate([samples[coded.start : coded.stop] for coded in coded_ranges])


def locate_coded_samples(coded_indices: Array, silences: Silences) -> Array:
    """Return the index in the whole block of each of `coded_indices`, which are indices of the coded samples."""
    coded_ranges = silences.get_coded_ranges(range(silences.sample_count))
    coded_starts = np.cumsum([0, *map(len, coded_ranges[:-1])])
    offsets = np.array([coded.start for coded in coded_ranges]) - coded_starts
    return np.asarray(coded_indices + offsets[np.searchsorted(coded_starts, coded_indices, "right") - 1])
