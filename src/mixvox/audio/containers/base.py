"""Random access, size limits and errors that the parsers of all containers share."""

import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from mixvox.errors import MixvoxError

type ReadAt = Callable[[int, int], bytes]  # takes an offset and a byte count, and returns fewer bytes only at the end
type Sections = dict[str, bytes]  # a file's metadata, byte for byte, under section names that .mxv files store

MAX_METADATA_BYTES = 1 << 26
MAX_TAG_COUNT = 10_000
MAX_ELEMENT_COUNT = 100_000  # chunks, blocks or boxes of metadata in one list
_COPY_READ_BYTES = 1 << 20
_SEARCH_READ_BYTES = 1 << 14


class UnstorableError(MixvoxError):
    """A file contains something besides its audio that a .mxv file cannot restore.

    `reason` is a noun phrase for it. A directory job's summary counts files by reason, so it has no per-file values.
    """

    def __init__(self, reason: str) -> None:
        super().__init__(f"it holds {reason}")
        self.reason = reason


class MalformedError(UnstorableError):
    """A file's structure cannot be parsed."""

    def __init__(self, reason: str = "a malformed structure") -> None:
        super().__init__(reason)


def check_metadata_size(byte_count: int) -> None:
    """Raise `UnstorableError` if `byte_count` exceeds `MAX_METADATA_BYTES`."""
    if byte_count > MAX_METADATA_BYTES:
        raise UnstorableError(f"over {MAX_METADATA_BYTES >> 20} MiB of metadata")


def read_range(read: ReadAt, start: int, stop: int) -> bytes:
    """Return the metadata bytes from `start` to `stop`. The size is checked first, since it may be forged."""
    check_metadata_size(stop - start)
    return read(start, stop - start) if stop > start else b""


def unpack_fields(read: ReadAt, offset: int, struct_format: str) -> tuple[Any, ...]:
    """Return the fields at `offset`, or raise `MalformedError` if the file ends within them."""
    size = struct.calcsize(struct_format)
    if len(data := read(offset, size)) < size:
        raise MalformedError
    return struct.unpack(struct_format, data)


def wrap_bytes(data: bytes | bytearray) -> ReadAt:
    return lambda offset, byte_count: bytes(data[offset : offset + byte_count])


def wrap_stream(stream: BinaryIO) -> ReadAt:
    def read(offset: int, byte_count: int) -> bytes:
        stream.seek(offset)
        return stream.read(byte_count)

    return read


def search_backward(read: ReadAt, pattern: bytes, start: int, stop: int) -> Iterator[int]:
    """Yield each offset of `pattern` from `stop` down to `start`. Raise `UnstorableError` past the metadata limit."""
    for chunk_stop in range(stop, max(start, stop - MAX_METADATA_BYTES), -_SEARCH_READ_BYTES):
        chunk_start = max(chunk_stop - _SEARCH_READ_BYTES, start)
        chunk = read(chunk_start, min(chunk_stop + len(pattern) - 1, stop) - chunk_start)
        index = len(chunk)
        while (index := chunk.rfind(pattern, 0, index + len(pattern) - 1)) >= 0:
            yield chunk_start + index
    check_metadata_size(stop - start)


def copy_range(read: ReadAt, start: int, stop: int, output: BinaryIO) -> None:
    """Write the bytes from `start` to `stop` to `output`."""
    for offset in range(start, stop, _COPY_READ_BYTES):
        output.write(read(offset, min(_COPY_READ_BYTES, stop - offset)))
