"""Chooses how to code each channel of a slice: its mode, the grid of its integers, and its reference channel."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mixvox.arrays import Array, Float64
from mixvox.codecs.lossless.bitstream.channel import (
    EXPONENT_RANGE,
    LEVELS,
    MAX_PRECISION,
    Alphabet,
    ChannelHeader,
    pack_channel,
    view_bits,
)
from mixvox.codecs.lossless.bitstream.predictor import REFERENCE_LAGS
from mixvox.codecs.lossless.bitstream.slices import ChannelMode, Record, pack_slice
from mixvox.dsp.pcm import convert_samples

# A reference takes a third of the predictor's inputs, which only a correlation of at least this repays.
MIN_REFERENCE_CORRELATION = 0.1
_FLOAT32_PRECISION = 24
_MAX_INTEGER_BITS = 32
_G711_EXPONENT = -15
_INITIAL_SCALE_FRAMES = 32


class _Quantization(NamedTuple):
    integers: Float64
    alphabet: Alphabet
    exponent: int
    precision: int = 0


def encode_slice(samples: Array) -> Record:
    """Return the slice for `samples` of shape (frames, channels)."""
    return pack_slice(samples, _encode_channels(np.ascontiguousarray(samples.T)))


def _encode_channels(planes: Array) -> Iterator[Record]:
    first_indices: dict[bytes, int] = {}  # of the channel in which each sequence of samples first occurs
    references: dict[int, Float64] = {}  # the integers of each predicted channel, by index
    for index, plane in enumerate(planes):
        bits, raw_bytes = view_bits(plane), plane.tobytes()
        if not bits.any():
            yield Record(ChannelMode.SILENT)
            continue
        if (source_index := first_indices.setdefault(raw_bytes, index)) != index:
            yield Record(ChannelMode.DUPLICATE, bytes([source_index]))
            continue
        integers, alphabet, exponent, precision = _quantize_samples(plane)
        reference_index = _choose_reference(integers, references)
        has_exceptions = bool(np.count_nonzero(bits) > np.count_nonzero(integers))
        scale_bits = int(np.abs(integers[:_INITIAL_SCALE_FRAMES]).mean() / 2).bit_length()
        distance = 0 if reference_index is None else index - reference_index
        header = ChannelHeader(alphabet, exponent, precision, has_exceptions, distance, scale_bits)
        if (data := pack_channel(header, plane, integers, references.get(index - distance))) is None:
            yield Record(ChannelMode.VERBATIM, raw_bytes)
        else:
            references[index] = integers
            yield Record(ChannelMode.PREDICTED, data)


def _quantize_samples(samples: Array) -> _Quantization:
    """Return the integers of `samples` on the coarsest grid that holds them exactly, or else on a fine one."""
    values = convert_samples(np.where(np.isfinite(samples), samples, 0), np.dtype(np.float64))
    is_float32 = np.array_equal(convert_samples(values, np.dtype(np.float32)), values)
    # A finer grid than float32's would predict bits that are always 0. The extra bit is for a peak of exactly −1.
    integer_bits = _FLOAT32_PRECISION + 1 if is_float32 else _MAX_INTEGER_BITS
    exponent = max(math.frexp(np.abs(values).max())[1] - integer_bits, EXPONENT_RANGE.start)
    scaled = values * 2.0**-exponent
    integers = scaled.astype(np.int64)
    if not np.array_equal(integers, scaled):
        precision = _FLOAT32_PRECISION if is_float32 else MAX_PRECISION
        return _Quantization(integers.astype(np.float64), Alphabet.LINEAR, exponent, precision)
    used_bits = int(np.bitwise_or.reduce(integers)) or 1
    wasted_bit_count = (used_bits & -used_bits).bit_length() - 1
    if _G711_EXPONENT <= exponent + wasted_bit_count < 0:
        linear_values = scaled * 2.0 ** (exponent - _G711_EXPONENT)
        for alphabet in (Alphabet.MULAW, Alphabet.ALAW):
            # The first test is only a shortcut, which nearly every linear recording fails.
            if all(np.isin(part, LEVELS[alphabet]).all() for part in (linear_values[::256], linear_values)):
                return _Quantization(linear_values, alphabet, _G711_EXPONENT)
    return _Quantization(
        (integers >> wasted_bit_count).astype(np.float64), Alphabet.LINEAR, exponent + wasted_bit_count
    )


def _choose_reference(integers: Float64, references: dict[int, Float64]) -> int | None:
    """Return the index of the channel that correlates most with `integers` at one of the predictor's lags, or None."""
    if not references or len(integers) <= len(REFERENCE_LAGS):
        return None
    # Differences are roughly whitened, and so resemble the prediction errors that a reference should explain.
    differences = np.diff(integers)[REFERENCE_LAGS[0] : REFERENCE_LAGS[-1]]

    def compute_correlation(reference: Float64) -> float:
        reference_differences = np.diff(reference)
        norm = np.linalg.norm(differences) * np.linalg.norm(reference_differences)
        return float(np.abs(np.correlate(reference_differences, differences)).max() / (norm or 1))

    correlation, index = max((compute_correlation(reference), index) for index, reference in references.items())
    return index if correlation >= MIN_REFERENCE_CORRELATION else None
