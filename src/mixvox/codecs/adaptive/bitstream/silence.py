"""The description of a block's digital silences, which the encoder removes and the decoder restores exactly.

A digital silence is a long run of one sample value. The value need not be 0, because A-law cannot represent 0.
The legacy codec stores the same fields.

Normative (bit-exact).
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mixvox.arrays import Float32
from mixvox.errors import DamagedError

MIN_SILENCE_MS = 60
# This much of each end of a silence is still coded, so that the sounds before and after it do not share a frame.
GUARD_MS = 20

_MAX_FLOAT32_BITS = 2**32 - 1

# Returns the next unsigned field, given its name and maximum. It raises `DamagedError` if the field is larger.
type FieldReader = Callable[[str, int], int]


class Silences(NamedTuple):
    """The digital silences of one block."""

    sample_count: int  # of the whole block, including its silences
    guard_samples: int  # GUARD_MS in samples
    spans: list[range]  # the sample indices of each silence, in order
    values: Float32  # the sample value of each silence

    def get_coded_ranges(self, sample_range: range) -> list[range]:
        """Return the parts of `sample_range` that are coded, in order. Some of them may be empty."""
        starts = [0, *(span.stop - self.guard_samples for span in self.spans)]
        stops = [*(span.start + self.guard_samples for span in self.spans), self.sample_count]
        return [
            range(max(start, sample_range.start), min(stop, sample_range.stop))
            for start, stop in zip(starts, stops, strict=True)
        ]

    def count_coded_samples(self, stop_index: int) -> int:
        """Return how many of the block's samples before `stop_index` are coded."""
        return sum(map(len, self.get_coded_ranges(range(stop_index))))


def serialize_silences(silences: Silences) -> list[int]:
    """Return the fields: the count, then each silence's gap from the previous one and length, then the values' bits."""
    edges = [0, *(edge for span in silences.spans for edge in (span.start, span.stop))]
    distances = (stop - start for start, stop in pairwise(edges))
    return [len(silences.spans), *distances, *silences.values.view(np.uint32).tolist()]


def read_silences(read_field: FieldReader, sample_count: int, sample_rate: int) -> Silences:
    """Return the silences of a block of `sample_count` samples, from the fields that `serialize_silences` returned."""
    min_length, spans, stop = sample_rate * MIN_SILENCE_MS // 1000, [], 0
    for _ in range(read_field("silence count", sample_count // min_length)):
        start = stop + read_field("silence gap", sample_count)
        stop = start + read_field("silence length", sample_count)
        if stop - start < min_length or stop > sample_count:
            raise DamagedError(
                f"silence from sample {start} to {stop} is invalid; "
                f"expected at least {min_length} samples, within the block's {sample_count}"
            )
        spans.append(range(start, stop))
    values = np.array([read_field("silence value", _MAX_FLOAT32_BITS) for _ in spans], np.uint32).view(np.float32)
    return Silences(sample_count, sample_rate * GUARD_MS // 1000, spans, values)
