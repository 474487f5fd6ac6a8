"""The header of a payload: the values that are not range-coded, and the size of each range-coded stream.

Every field is an unsigned LEB128 integer. The low-frequency layer's stream follows the header, and then the slices'.

Normative (bit-exact).
"""

import math
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from mixvox.arrays import Int32
from mixvox.codecs.adaptive.bitstream.low_frequency_layer import LowFrequencyLayer
from mixvox.codecs.adaptive.bitstream.rate_parameter import RATE_PARAMETERS
from mixvox.codecs.adaptive.bitstream.silence import FieldReader, Silences, read_silences, serialize_silences
from mixvox.codecs.adaptive.spec import SLICE_FRAMES
from mixvox.dsp.mdct import count_mdct_frames
from mixvox.entropy.varint import HeaderReader, encode_varint
from mixvox.errors import DamagedError
from mixvox.units import ceil_div

# An attenuation stores a reference level, and the headroom stores the peak amplitude. Both count downwards in fractions
# of an octave from 2^MAX_LOG_LEVEL, which is 48 dB over full scale.
MAX_LOG_LEVEL = 8
ATTENUATION_UNITS_PER_OCTAVE = 4
MAX_ATTENUATION = 255
HEADROOM_UNITS_PER_OCTAVE = 16
MAX_HEADROOM = 2048

_MAX_FIELD_BYTES = 5
# An integer under 2^11 divides this if and only if it has no prime factor over 19.
_SMOOTH_NUMBER_MULTIPLE = math.prod((2, 3, 5, 7, 11, 13, 17, 19)) ** 10


class PayloadHeader(NamedTuple):
    """The values that describe a whole block."""

    silences: Silences
    headroom: int  # the decoder clips its output to the peak amplitude that this stores
    attenuations: Int32  # for each frame: its reference level, which is the RMS that the networks treat as 1
    rate_parameters: Int32  # for each frame
    low_frequency_layer: LowFrequencyLayer


@lru_cache(maxsize=16)
def compute_hop(coded_rate: int) -> int:
    """Return the MDCT's hop in samples: the largest even number up to 20 ms that has no prime factor over 19.

    A larger prime factor would make the transform slow.
    """
    return 2 * next(half for half in range(coded_rate // 100, 0, -1) if _SMOOTH_NUMBER_MULTIPLE % half == 0)


def pack_payload(header: PayloadHeader, slice_streams: list[bytes]) -> bytes:
    """Return the payload that holds `header` and the range-coded stream of each slice."""
    layer = header.low_frequency_layer
    fields = (
        *serialize_silences(header.silences),
        header.headroom,
        *_serialize_runs(header.attenuations),
        *_serialize_runs(header.rate_parameters - RATE_PARAMETERS.start),
        *((len(layer.stream), layer.attenuation) if layer.stream else (0,)),
        *map(len, slice_streams[:-1]),
    )
    return b"".join([*map(encode_varint, fields), layer.stream, *slice_streams])


def unpack_payload(payload: bytes, sample_count: int, coded_rate: int) -> tuple[PayloadHeader, list[bytes]]:
    """Return the header and the slices' streams of a block of `sample_count` samples, or raise `DamagedError`."""
    reader = HeaderReader(payload, "payload header", _MAX_FIELD_BYTES)
    read_field = reader.read_field
    silences = read_silences(read_field, sample_count, coded_rate)
    frame_count = count_mdct_frames(silences.count_coded_samples(sample_count), compute_hop(coded_rate))
    headroom = read_field("headroom", MAX_HEADROOM)
    attenuations = _read_runs(read_field, "attenuation", MAX_ATTENUATION, frame_count)
    rate_indices = _read_runs(read_field, "rate parameter index", len(RATE_PARAMETERS) - 1, frame_count)
    layer_size = read_field("low-frequency layer size", len(payload))
    layer_attenuation = read_field("low-frequency layer attenuation", MAX_ATTENUATION) if layer_size else 0
    # The last slice takes the rest of the payload, so its size is not stored.
    slice_sizes = [read_field("slice size", len(payload)) for _ in range(ceil_div(frame_count, SLICE_FRAMES) - 1)]

    body = reader.get_remainder()
    offsets = [0, *accumulate(slice_sizes, initial=layer_size)]
    if offsets[-1] > len(body):
        raise DamagedError(f"payload is truncated: its streams need {offsets[-1]} bytes, but {len(body)} remain")
    layer_stream, *slice_streams = (body[start:stop] for start, stop in pairwise([*offsets, len(body)]))
    layer = LowFrequencyLayer(layer_stream, layer_attenuation)
    return PayloadHeader(silences, headroom, attenuations, rate_indices + RATE_PARAMETERS.start, layer), slice_streams


def _serialize_runs(values: Int32) -> list[int]:
    """Return the run-length code of `values`: the change count, every run length but the last, and the values."""
    starts = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()]
    return [len(starts) - 1, *(stop - start for start, stop in pairwise(starts)), *values[starts].tolist()]


def _read_runs(read_field: FieldReader, name: str, max_value: int, frame_count: int) -> Int32:
    """Return a value for each of `frame_count` frames, from the fields that `_serialize_runs` returned."""
    run_lengths = [read_field("run length", frame_count) for _ in range(read_field("change count", frame_count - 1))]
    values = np.empty(frame_count, np.int32)
    for start in accumulate(run_lengths, initial=0):
        values[start:] = read_field(name, max_value)
    return values
