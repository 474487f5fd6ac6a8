"""Reads byte ranges of a file with few calls to its stream, because on object storage each call is a request."""

import io
import os
from typing import BinaryIO

from mixvox.errors import DamagedError
from mixvox.files.streams import read_from_offset

# The size of the first read at each end of a file. It covers any header or footer that mixvox writes, and the last
# entries of the index.
PREFETCH_BYTES = 1024


class RangeReader:
    """Reads a seekable stream. It caches every prefetched range, and the range that it fetched most recently."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        stream.seek(0, os.SEEK_END)
        self.size = stream.tell()
        self.total_bytes_returned = 0  # includes cache hits, so that recovery can limit its work
        self._prefetched_ranges: list[tuple[int, bytes]] = []  # (offset, data)
        self._latest_range = 0, b""

    def prefetch_range(self, start: int, stop: int) -> None:
        """Read the bytes from `start` to `stop`, clamped to the file, and cache them for the life of this reader."""
        start, stop = max(start, 0), min(stop, self.size)
        self._prefetched_ranges.append((start, self.read(start, stop - start)))

    def read(self, offset: int, byte_count: int, read_ahead_to: int = 0) -> bytes:
        """Return exactly `byte_count` bytes from `offset`. A cache miss also fetches up to offset `read_ahead_to`."""
        if not 0 <= offset <= offset + byte_count <= self.size:
            raise DamagedError(
                f"file is truncated: cannot read {byte_count} bytes at offset {offset}; file size is {self.size}"
            )
        self.total_bytes_returned += byte_count
        for start, data in (self._latest_range, *self._prefetched_ranges):
            if start <= offset and offset + byte_count <= start + len(data):
                return data[offset - start : offset - start + byte_count]
        data = self._fetch_range(offset, max(byte_count, min(read_ahead_to, self.size) - offset))
        self._latest_range = offset, data
        return data[:byte_count]

    def _fetch_range(self, offset: int, byte_count: int) -> bytes:
        chunks = []
        while byte_count:  # an unbuffered stream may return fewer bytes than requested
            if not (chunk := self._read_stream(offset, byte_count)):
                raise DamagedError(f"file is truncated: it ends at offset {offset}, but its size was {self.size}")
            chunks.append(chunk)
            offset, byte_count = offset + len(chunk), byte_count - len(chunk)
        return b"".join(chunks)

    def _read_stream(self, offset: int, max_bytes: int) -> bytes:
        try:
            return read_from_offset(self._stream, offset, max_bytes)
        except ValueError:  # fsspec raises this if the server rejects range requests, so download the entire file
            self._stream.seek(0)
            self._stream = io.BytesIO(self._stream.read())
            return read_from_offset(self._stream, offset, max_bytes)
