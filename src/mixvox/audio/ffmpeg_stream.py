"""The adapter between a Python stream and FFmpeg's I/O callbacks, which cannot propagate exceptions."""

import errno
import os
from collections.abc import Callable
from typing import Any, BinaryIO

from mixvox.files.streams import can_seek


class FFmpegStream:
    """A stream to pass to `av.open`. It has no `name`, so FFmpeg detects the format from the contents alone.

    FFmpeg would ignore an exception from the stream, or replace it with an error of its own. So the first exception is
    stored, all later calls do nothing, and the caller must call `raise_stored_error`.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._error: BaseException | None = None
        self.tell = stream.tell

    def seekable(self) -> bool:
        return can_seek(self._stream)

    def read(self, byte_count: int) -> bytes:
        return self._call_guarded(self._stream.read, byte_count) or b""

    def write(self, data: bytes) -> Any:
        return self._call_guarded(self._stream.write, data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> Any:
        position = self._call_guarded(self._stream.seek, offset, whence)
        if isinstance(self._error, OSError) and self._error.errno == errno.EINVAL:
            self._error, position = None, -1  # An invalid offset is not an I/O error, and FFmpeg handles it.
        return position

    def raise_stored_error(self) -> None:
        """Raise the stream's first exception, if there was one."""
        if self._error is not None:
            raise self._error

    def _call_guarded(self, method: Callable[..., Any], *arguments: object) -> Any:
        try:
            return None if self._error else method(*arguments)
        except BaseException as error:  # This includes KeyboardInterrupt, which PyAV would treat as end of file.
            self._error = error
            return None
