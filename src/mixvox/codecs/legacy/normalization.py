"""A block's digital silences and its reference level over time.

The networks are trained at one level, so the encoder removes the silences and divides the rest by its reference level.

Normative (bit-exact).
"""

from dataclasses import dataclass

import numpy as np

from mixvox.arrays import Float32, Int64
from mixvox.codecs.adaptive.bitstream.silence import FieldReader, Silences, read_silences
from mixvox.codecs.adaptive.synthesis.silence import restore_silences
from mixvox.codecs.legacy.range_decoder import RangeDecoder
from mixvox.entropy import range_coder
from mixvox.errors import DamagedError
from mixvox.units import ceil_div

_SEGMENTS_PER_SECOND = 20  # each segment has a reference level

# An attenuation stores a reference level, and the headroom stores the peak amplitude. Both count downwards in fractions
# of an octave from 2^_MAX_LOG_LEVEL, which is 48 dB over full scale.
_MAX_LOG_LEVEL = 8
_ATTENUATION_UNITS_PER_OCTAVE = 4
_MAX_ATTENUATION = 255
_HEADROOM_UNITS_PER_OCTAVE = 16
_MAX_HEADROOM = 2048


@dataclass(frozen=True)
class Normalization:
    """What the encoder removed from a block before the transform."""

    sample_rate: int
    silences: Silences
    attenuations: Int64  # for each segment of the coded samples
    headroom: int

    @property
    def coded_sample_count(self) -> int:
        return self.silences.count_coded_samples(self.silences.sample_count)


def read_normalization(decoder: RangeDecoder, sample_count: int, sample_rate: int) -> Normalization:
    """Read the silences and levels of a block that has `sample_count` samples, or raise `DamagedError`."""

    def read_field(name: str, max_value: int) -> int:
        if (value := range_coder.decode_escape(decoder.state, decoder.buffer)) > max_value:
            raise DamagedError(f"payload's {name} is {value}; expected at most {max_value}")
        return value

    silences = read_silences(read_field, sample_count, sample_rate)
    segment_count = ceil_div(silences.count_coded_samples(sample_count), sample_rate // _SEGMENTS_PER_SECOND)
    attenuations = _read_attenuations(read_field, segment_count)
    return Normalization(sample_rate, silences, attenuations, read_field("headroom", _MAX_HEADROOM))


def _read_attenuations(read_field: FieldReader, segment_count: int) -> Int64:
    """Read a run-length code, in which the last run takes all the remaining segments."""
    change_count = read_field("attenuation change count", segment_count - 1)
    run_lengths = [read_field("attenuation run length", segment_count) for _ in range(change_count)]
    if (total := sum(run_lengths)) >= segment_count:
        raise DamagedError(f"payload's attenuation runs cover {total} segments; expected fewer than {segment_count}")
    run_lengths.append(segment_count - total)
    return np.repeat([read_field("attenuation", _MAX_ATTENUATION) for _ in run_lengths], run_lengths)


def denormalize_samples(normalized: Float32, normalization: Normalization) -> Float32:
    """Return the block's samples, by restoring the level of the `normalized` coded samples and then the silences."""
    coded_samples = normalized * _interpolate_levels(normalization)
    # Clipping to the original's peak can only reduce the error, and restores the flat tops of a clipped recording.
    peak = 2.0 ** (_MAX_LOG_LEVEL - normalization.headroom / _HEADROOM_UNITS_PER_OCTAVE)
    coded_samples.clip(-peak, peak, out=coded_samples)
    return restore_silences(coded_samples, normalization.silences, range(normalization.silences.sample_count))


def _interpolate_levels(normalization: Normalization) -> Float32:
    """Return the reference level of each coded sample, or a scalar if it is constant."""
    attenuations = normalization.attenuations
    if (attenuations == attenuations[0]).all():
        return np.array(2.0 ** (_MAX_LOG_LEVEL - attenuations[0] / _ATTENUATION_UNITS_PER_OCTAVE), np.float32)
    segment_centres = (np.arange(len(attenuations)) + 0.5) * (normalization.sample_rate // _SEGMENTS_PER_SECOND)
    interpolated = np.interp(np.arange(normalization.coded_sample_count), segment_centres, attenuations)
    return np.exp2(_MAX_LOG_LEVEL - interpolated / _ATTENUATION_UNITS_PER_OCTAVE, dtype=np.float32)
