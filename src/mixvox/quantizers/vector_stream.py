"""The 12-byte header of a `MixtureQuantizer` stream. Its fields are little-endian:

    uint32    the CRC-32 of all following bytes, with the model's hash as the initial value
    uint32    the number of rows
    float32   the payload's parameter, mapped to a range that identifies the `PayloadKind`

Normative (bit-exact).
"""

import struct
import zlib
from enum import Enum, auto
from typing import NamedTuple

from mixvox.errors import DamagedError
from mixvox.quantizers.vector_model import MAX_BITS

MIN_STEP, MAX_STEP = 2.0**-40, 2.0**64

_MIN_LEGACY_STEP = 2.0**-26
_STORED_STEP_FACTOR = -(2.0**60)  # This factor maps every step outside the ranges of the other two kinds.
_CHECKSUM, _FIELDS = struct.Struct("<I"), struct.Struct("<If")


class PayloadKind(Enum):
    TRELLIS = auto()  # A `trellis_stream`. The header holds its step times _STORED_STEP_FACTOR.
    LEGACY_TRELLIS = auto()  # The same without row parameters, as mixvox 0.1 wrote it. The header holds its step.
    FIXED_ROWS = auto()  # Concatenated fixed-width codes. The header holds their width in bits, negated.


class Stream(NamedTuple):
    """The contents of a stream."""

    kind: PayloadKind
    row_count: int
    parameter: float  # The step, or the bits per row for FIXED_ROWS.
    payload: bytes


def pack_stream(stream: Stream, model_hash: str) -> bytes:
    """Return the header and the payload of `stream`."""
    is_fixed = stream.kind is PayloadKind.FIXED_ROWS
    stored_parameter = -stream.parameter if is_fixed else stream.parameter * _STORED_STEP_FACTOR
    # The payload is padded to one bit per row, so that a decoder's memory is bounded by the size of its input.
    body = _FIELDS.pack(stream.row_count, stored_parameter) + stream.payload.ljust(stream.row_count // 8, b"\0")
    return _compute_checksum(body, model_hash) + body


def unpack_stream(data: bytes, model_hash: str) -> Stream:
    """Parse `data`. Raise `DamagedError` if it is corrupt, or was not encoded with the model `model_hash`."""
    checksum, body = bytes(data[: _CHECKSUM.size]), bytes(data[_CHECKSUM.size :])
    if checksum != _compute_checksum(body, model_hash) or len(body) < _FIELDS.size:
        raise DamagedError(f"the stream is damaged, or was encoded with another model than {model_hash}")
    (row_count, stored_parameter), payload = _FIELDS.unpack_from(body), body[_FIELDS.size :]
    if row_count // 8 > len(payload):
        raise DamagedError(f"the stream's payload of {len(payload)} bytes is too short for {row_count} rows")
    if MIN_STEP <= (step := stored_parameter / _STORED_STEP_FACTOR) <= MAX_STEP:
        return Stream(PayloadKind.TRELLIS, row_count, step, payload)
    if _MIN_LEGACY_STEP <= stored_parameter <= MAX_STEP:
        return Stream(PayloadKind.LEGACY_TRELLIS, row_count, stored_parameter, payload)
    if 1 <= (bits := -stored_parameter) <= MAX_BITS and row_count * bits <= 8 * len(payload):
        return Stream(PayloadKind.FIXED_ROWS, row_count, bits, payload)
    raise DamagedError(f"the stream's header has no valid step or row width: got {stored_parameter:g}")


def _compute_checksum(body: bytes, model_hash: str) -> bytes:
    return _CHECKSUM.pack(zlib.crc32(body, int(model_hash, 16)))
