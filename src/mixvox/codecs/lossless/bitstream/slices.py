"""The payload as a sequence of slices. Each is self-contained, so it can be decoded alone or moved to another block.

Normative (bit-exact).
"""

import io
import struct
from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import partial
from typing import NamedTuple
from zlib import crc32

import numpy as np

from mixvox.arrays import Array, Float64
from mixvox.codecs.lossless.bitstream.channel import parse_channel
from mixvox.codecs.lossless.bitstream.predictor import MAX_FRAME_COUNT
from mixvox.entropy.varint import encode_varint, read_varint
from mixvox.errors import DamagedError

SAMPLE_FORMATS = tuple(map(np.dtype, ("<i2", "<i4", "<f4", "<f8")))
_SLICE_FIELDS = struct.Struct("<BI")  # the index of the sample format, and the CRC-32 of the samples
_MAX_VARINT_BYTES = 4


class ChannelMode(IntEnum):
    SILENT, DUPLICATE, VERBATIM, PREDICTED = range(4)


class Record(NamedTuple):
    """The framing of both a slice, whose `label` is its frame count, and a channel, whose `label` is its mode."""

    label: int
    body: bytes = b""


def pack_records(records: Iterable[Record]) -> bytes:
    return b"".join(encode_varint(label) + encode_varint(len(body)) + body for label, body in records)


def pack_slice(samples: Array, channels: Iterable[Record]) -> Record:
    """Return the slice for `samples`, which have shape (frames, channels) and one of SAMPLE_FORMATS."""
    fields = _SLICE_FIELDS.pack(SAMPLE_FORMATS.index(samples.dtype), crc32(samples.tobytes()))
    return Record(len(samples), fields + pack_records(channels))


def parse_slices(payload: bytes, frame_count: int) -> list[Record]:
    """Return the slices of a block of `frame_count` frames, without decoding them."""
    slices = list(parse_records(payload))
    frame_counts = [record.label for record in slices]
    if sum(frame_counts) != frame_count or not all(0 < count <= MAX_FRAME_COUNT for count in frame_counts):
        raise DamagedError(f"the lengths of the lossless slices are invalid for a block of {frame_count} frames")
    return slices


def decode_slice(record: Record, channel_count: int) -> Array:
    """Return the samples of a slice, with shape (frames, channels), after verifying their checksum."""
    frame_count, body = record
    channels = list(parse_records(body[_SLICE_FIELDS.size :]))
    if len(channels) != channel_count:
        raise DamagedError(f"a lossless slice has {len(channels)} channels, not {channel_count}")
    format_index, expected_crc = _SLICE_FIELDS.unpack_from(body)
    if format_index >= len(SAMPLE_FORMATS):
        raise DamagedError(f"a lossless slice has the unknown sample format {format_index}")
    planes = np.zeros((channel_count, frame_count), SAMPLE_FORMATS[format_index])
    integers: list[Float64 | None] = []
    for index, (plane, (mode, data)) in enumerate(zip(planes, channels, strict=True)):
        integers.append(parse_channel(data, plane, integers) if mode == ChannelMode.PREDICTED else None)
        if mode == ChannelMode.DUPLICATE and len(data) == 1 and data[0] < index:
            plane[:] = planes[data[0]]
        elif mode == ChannelMode.VERBATIM and len(data) == plane.nbytes:
            plane[:] = np.frombuffer(data, plane.dtype)
        elif mode != ChannelMode.PREDICTED and (mode, data) != (ChannelMode.SILENT, b""):
            raise DamagedError(f"a lossless channel is invalid: it has the mode {mode} and {len(data)} bytes")
    samples = np.ascontiguousarray(planes.T)
    if (actual_crc := crc32(samples.data)) != expected_crc:
        raise DamagedError(f"the CRC of the decoded samples is {actual_crc:08x}, not {expected_crc:08x}")
    return samples


def parse_records(data: bytes) -> Iterator[Record]:
    stream = io.BytesIO(data)
    byte_values = map(ord, iter(partial(stream.read, 1), b""))
    while stream.tell() < len(data):
        label, size = read_varint(byte_values, _MAX_VARINT_BYTES), read_varint(byte_values, _MAX_VARINT_BYTES)
        if len(body := stream.read(size)) < size:
            raise DamagedError(f"a lossless record is truncated: it has {len(body)} of {size} bytes")
        yield Record(label, body)
