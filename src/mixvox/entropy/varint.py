"""Variable-length unsigned integers (LEB128), for headers.

Each byte holds seven bits of the value, least significant first. Its top bit is set if another byte follows.

Normative (bit-exact).
"""

from collections.abc import Iterator
from operator import length_hint

from mixvox.errors import DamagedError

_BITS_PER_BYTE = 7
_CONTINUATION_BIT = 1 << _BITS_PER_BYTE
_VALUE_MASK = _CONTINUATION_BIT - 1


def encode_varint(value: int) -> bytes:
    """Return the shortest encoding of a non-negative `value`."""
    if value < _CONTINUATION_BIT:
        return bytes([value])
    return bytes([value & _VALUE_MASK | _CONTINUATION_BIT]) + encode_varint(value >> _BITS_PER_BYTE)


def read_varint(data: Iterator[int], max_bytes: int) -> int:
    """Consume one varint of at most `max_bytes` bytes from `data`, and return its value."""
    value = 0
    for shift, byte in zip(range(0, _BITS_PER_BYTE * max_bytes, _BITS_PER_BYTE), data, strict=False):
        value |= (byte & _VALUE_MASK) << shift
        if byte < _CONTINUATION_BIT:
            return value
    raise DamagedError(f"a variable-length integer is truncated, or is longer than {max_bytes} bytes")


class HeaderReader:
    """Reads the bounded varint fields that start `data`. Errors cite `header_name`."""

    def __init__(self, data: bytes, header_name: str, max_field_bytes: int) -> None:
        self._data, self._header_name, self._max_field_bytes = data, header_name, max_field_bytes
        self._unread_bytes = iter(data)

    def read_field(self, name: str, max_value: int) -> int:
        if (value := read_varint(self._unread_bytes, self._max_field_bytes)) > max_value:
            raise DamagedError(f"{self._header_name}'s {name} is {value}; expected at most {max_value}")
        return value

    def get_remainder(self) -> bytes:
        """Return the bytes after the last field that was read."""
        return self._data[len(self._data) - length_hint(self._unread_bytes) :]
