"""Restoration of the digital silences that the encoder removed. The legacy codec uses it too.

Normative (within a tolerance).
"""

import numpy as np

from mixvox.arrays import Float32
from mixvox.codecs.adaptive.bitstream.silence import Silences


def restore_silences(coded_samples: Float32, silences: Silences, sample_range: range) -> Float32:
    """Return `sample_range` of the block, given the `coded_samples` that lie within that range.

    Each silence takes its exact value throughout, so the decoded samples of its guard intervals are discarded.
    """
    if not silences.spans:
        return coded_samples
    samples, first_index, read_index = np.empty(len(sample_range), np.float32), sample_range.start, 0
    for coded in silences.get_coded_ranges(sample_range):
        samples[coded.start - first_index :][: len(coded)] = coded_samples[read_index : read_index + len(coded)]
        read_index += len(coded)
    for span, value in zip(silences.spans, silences.values, strict=True):
        samples[max(span.start - first_index, 0) : max(span.stop - first_index, 0)] = value
    return samples
