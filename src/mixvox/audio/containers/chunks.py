"""The chunk syntax of WAV, Wave64, AIFF and CAF. They differ only in how they write a chunk's name and size."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from mixvox.audio.containers.base import MAX_ELEMENT_COUNT, MalformedError, ReadAt


class Chunk(NamedTuple):
    name: bytes  # four bytes; in Wave64, the first four of the GUID
    start: int
    body_start: int
    body_size: int  # as declared, so the body may extend past the end of the file
    stop: int  # after any padding


class ChunkFormat(NamedTuple):
    first_chunk_offset: int
    name_size: int
    size_format: str  # of the size field, for `struct`
    alignment: int
    size_includes_header: bool = False

    @property
    def byte_order(self) -> str:
        """The `struct` prefix for the file's integers: "<" or ">"."""
        return self.size_format[0]

    @property
    def header_size(self) -> int:
        return self.name_size + struct.calcsize(self.size_format)

    @property
    def size_bias(self) -> int:
        """The value of a chunk's size field minus the size of its body."""
        return self.header_size if self.size_includes_header else 0

    def walk_chunks(self, read: ReadAt, offset: int) -> Iterator[Chunk]:
        """Yield the consecutive chunks from `offset` until too few bytes remain for a header."""
        header_size = self.header_size
        for _ in range(MAX_ELEMENT_COUNT):
            header = read(offset, header_size)
            if len(header) < header_size:
                return
            body_size = struct.unpack_from(self.size_format, header, self.name_size)[0] - self.size_bias
            body_start = offset + header_size
            stop = body_start + max(body_size, 0) + -body_size % self.alignment
            yield Chunk(header[:4], offset, body_start, body_size, stop)
            offset = stop
        raise MalformedError(f"over {MAX_ELEMENT_COUNT:,} chunks")

    def pack_chunk(self, name: bytes, body: bytes) -> bytes:
        size_field = struct.pack(self.size_format, len(body) + self.size_bias)
        return name + size_field + body + bytes(-len(body) % self.alignment)


RIFF = ChunkFormat(first_chunk_offset=12, name_size=4, size_format="<I", alignment=2)
CHUNK_FORMATS = {  # keyed by a file's first four bytes
    **dict.fromkeys((b"RIFF", b"RF64", b"BW64"), RIFF),
    **dict.fromkeys((b"RIFX", b"FORM"), RIFF._replace(size_format=">I")),
    b"riff": ChunkFormat(first_chunk_offset=40, name_size=16, size_format="<Q", alignment=8, size_includes_header=True),
    b"caff": ChunkFormat(first_chunk_offset=8, name_size=4, size_format=">q", alignment=1),
}
