"""Random access to the bytes of an input, even of a pipe, and a window on them that FFmpeg reads as a file."""

import errno
import os
from collections.abc import Callable
from typing import BinaryIO

from mixvox.errors import MixvoxError
from mixvox.files.streams import can_seek

_MAX_PIPE_READ_BYTES = 1 << 16
_MIN_PIPE_READ_BYTES = 1 << 10  # FFmpeg gets the bytes that are already buffered, or waits for only this many.
_PIPE_HISTORY_BYTES = 8 << 20  # FFmpeg reads up to 5 MB ahead of the packets that it has returned.
_PIPE_LOOKAHEAD_BYTES = 16 << 20  # This limits the size of a tag that can be skipped in a pipe.
_OFFSET_LIMIT = 1 << 63  # FFmpeg's offsets are signed 64-bit integers.


class InputBytes:
    """An input that is read by offset.

    A pipe's `size` is None until its end is reached, and its bytes stay buffered until `discard_before` is called.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.is_pipe = not can_seek(stream)
        self.size: int | None = None
        if not self.is_pipe:
            stream.seek(0, os.SEEK_END)
            self.size = stream.tell()
        self._buffer, self._buffer_offset = bytearray(), 0
        self._read_available = getattr(stream, "read1", stream.read)

    def spool_to(self, spool_file: BinaryIO) -> InputBytes:
        """Copy all of a pipe to `spool_file`, and return that as a seekable input. No bytes may have been discarded."""
        data = bytes(self._buffer)
        while data:
            spool_file.write(data)
            spool_file.flush()  # If the process is killed, all that it received is then in the file.
            data = self._read_available(_MAX_PIPE_READ_BYTES) if self.size is None else b""
        return InputBytes(spool_file)

    def count_buffered_bytes(self, offset: int) -> int:
        """Return the number of bytes from `offset` onwards that have already been received from a pipe."""
        return self._buffer_offset + len(self._buffer) - offset

    def read(self, offset: int, byte_count: int) -> bytes:
        """Return `byte_count` bytes from `offset`, or fewer only at the end of the input."""
        if self.size is not None and offset >= self.size:
            return b""
        if not self.is_pipe:
            self._stream.seek(offset)
            return self._stream.read(min(byte_count, (self.size or 0) - offset))
        while self.size is None and self.count_buffered_bytes(offset) < byte_count:
            if data := self._read_available(_MAX_PIPE_READ_BYTES):
                self._buffer += data
            else:
                self.size = self._buffer_offset + len(self._buffer)
        if (index := offset - self._buffer_offset) < 0:
            raise MixvoxError(
                f"the format requires a seek back to byte {offset}; supply the input as a file, not through a pipe"
            )
        return bytes(self._buffer[index : index + byte_count])

    def is_past_end(self, offset: int) -> bool:
        """Return whether the input has no byte at `offset`. For a pipe, this waits for that byte."""
        return not self.read(offset, 1)

    def get_lookahead_limit(self, offset: int) -> int:
        """Return the offset up to which a search that starts at `offset` may read."""
        return offset + _PIPE_LOOKAHEAD_BYTES if self.size is None else self.size

    def discard_before(self, offset: int) -> None:
        """Free a pipe's buffered bytes before `offset`."""
        if self.is_pipe and offset > self._buffer_offset:
            del self._buffer[: offset - self._buffer_offset]
            self._buffer_offset = offset


class InputWindow:
    """The input's bytes from `start_offset` to `end_offset`, with `patched_header` replacing the first of them.

    `read`, `seek` and `tell` are the file interface for FFmpeg, and `read` returns no bytes past `read_limit`.
    All attributes and other methods use offsets in the input.

    In a pipe, `end_offset` is None until it is found: `find_end(start, stop)` returns it if it is in that range.
    """

    def __init__(
        self,
        source: InputBytes,
        start_offset: int,
        end_offset: int | None,
        *,
        find_end: Callable[[int, int], int | None] = lambda start, stop: None,
        patched_header: bytes = b"",
        read_limit: int | None = None,
        allows_short_reads: bool = True,
    ) -> None:
        self._source, self.start_offset, self.end_offset = source, start_offset, end_offset
        self._find_end, self._patched_header = find_end, patched_header
        self._read_limit, self._allows_short_reads = read_limit, allows_short_reads
        self.read_offset = start_offset  # of the next `read`
        self._search_offset = start_offset + 1  # where the search for the end resumes

    def read_at(self, offset: int, byte_count: int) -> bytes:
        """Return `byte_count` bytes from `offset`, or fewer at the end of the window."""
        if self.end_offset is None and self._search_offset <= offset + byte_count:
            self.end_offset = self._find_end(self._search_offset, offset + byte_count + 1)
            self._search_offset = offset + byte_count + 1
        if self.end_offset is not None:
            byte_count = max(0, min(byte_count, self.end_offset - offset))
        data = self._source.read(offset, byte_count)
        patch = self._patched_header[offset - self.start_offset :][: len(data)]
        return patch + data[len(patch) :] if patch else data

    def is_past_end(self, offset: int) -> bool:
        """Return whether the window has no byte at `offset`."""
        return not self.read_at(offset, 1)

    def consume_bytes(self, offset: int, byte_count: int) -> bytes:
        """Read as `read_at` does, and free a pipe's buffered bytes that lie far before `offset`."""
        self._source.discard_before(offset - _PIPE_HISTORY_BYTES)
        return self.read_at(offset, byte_count)

    def read(self, byte_count: int) -> bytes:
        # Short reads keep the latency of live PCM low. Other formats need full reads, since FFmpeg seeks in its buffer.
        if self._source.size is None and self._allows_short_reads:
            available_count = self._source.count_buffered_bytes(self.read_offset) - _MIN_PIPE_READ_BYTES
            byte_count = min(byte_count, max(available_count, _MIN_PIPE_READ_BYTES))
        if self._read_limit is not None:
            byte_count = min(byte_count, self._read_limit - self.read_offset)
        data = self.consume_bytes(self.read_offset, byte_count)
        self.read_offset += len(data)
        return data

    def seekable(self) -> bool:
        return not self._source.is_pipe

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        assert self.end_offset is not None
        offset += {os.SEEK_SET: self.start_offset, os.SEEK_CUR: self.read_offset, os.SEEK_END: self.end_offset}[whence]
        if not self.start_offset <= offset < _OFFSET_LIMIT:
            raise OSError(errno.EINVAL, f"invalid seek offset {offset - self.start_offset}")
        self.read_offset = offset
        return self.tell()

    def tell(self) -> int:
        return self.read_offset - self.start_offset
