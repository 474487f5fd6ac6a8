"""Sequential reading of fields, and the CRC-32 that ends every header, block and footer.

Normative (bit-exact).
"""

import io
import struct
from typing import Self
from zlib import crc32

from mixvox.container.syntax.range_reader import PREFETCH_BYTES, RangeReader
from mixvox.entropy.varint import read_varint
from mixvox.errors import DamagedError

CRC_FIELD = struct.Struct("<I")
MAX_VARINT_BYTES = 4


class Cursor:
    """Reads consecutive fields from `offset` onwards, and accumulates their CRC from `crc_seed`.

    A read that misses the file's cache fetches up to the offset `read_ahead_to`, or by default `PREFETCH_BYTES`.
    """

    def __init__(self, file: RangeReader, offset: int, crc_seed: int = 0, read_ahead_to: int | None = None) -> None:
        self._file, self.offset, self._crc = file, offset, crc_seed
        self._read_ahead_to = offset + PREFETCH_BYTES if read_ahead_to is None else read_ahead_to

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(RangeReader(io.BytesIO(data)), 0, read_ahead_to=len(data))

    def read_bytes(self, byte_count: int) -> bytes:
        data = self._file.read(self.offset, byte_count, self._read_ahead_to)
        self.offset += byte_count
        self._crc = crc32(data, self._crc)
        return data

    def read_struct(self, fields: struct.Struct) -> tuple[int, ...]:
        return fields.unpack(self.read_bytes(fields.size))

    def read_varint(self) -> int:
        return read_varint(iter(lambda: self.read_bytes(1)[0], None), MAX_VARINT_BYTES)

    def verify_crc(self) -> int:
        """Read a CRC and return it. Raise `DamagedError` unless it is the CRC of all the fields read before it."""
        computed_crc = self._crc
        (stored_crc,) = self.read_struct(CRC_FIELD)
        if stored_crc != computed_crc:
            raise DamagedError(f"CRC mismatch: the file has {stored_crc:08x}, but the data give {computed_crc:08x}")
        return computed_crc


def append_crc(data: bytes, crc_seed: int = 0) -> bytes:
    return data + CRC_FIELD.pack(crc32(data, crc_seed))


def get_trailing_crc(data: bytes) -> int:
    """Return the CRC that `append_crc` put at the end of `data`."""
    return int.from_bytes(data[-CRC_FIELD.size :], "little")
