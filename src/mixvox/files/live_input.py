"""A pipe from a recorder.

Its audio cannot be read again, so a signal or a read error becomes a normal end of file, and all the audio received
until then is encoded.
"""

import io
import os
import select
import sys
import time
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from mixvox.errors import NotAudioError, format_error
from mixvox.files.atomic_file import AtomicFile
from mixvox.files.streams import open_temporary_file

_POLL_INTERVAL_SECONDS = 0.05
_GRACE_PERIOD_SECONDS = 0.5  # The recorder also receives Ctrl-C, and needs time to write its last buffer.
# A pipe's maximum capacity. Without this limit, a writer that is faster than the encoder would prevent a stop.
_MAX_DRAINED_BYTES = 1 << 20


class LiveInput(io.RawIOBase):
    """A stream that reads `descriptor` until end of file, a read error or `request_stop`.

    In the last two cases, `end_reason` describes the cause.
    """

    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor, self.name = descriptor, name
        self.end_reason: str | None = None
        self.output_path: Path | None = None  # the file to which the input is encoded, if any
        self._deadline: float | None = None
        self._drained_byte_count = 0  # read since `request_stop`
        self._has_ended = False

    def request_stop(self, reason: str) -> None:
        """End the input once the bytes already in the pipe are read. This is safe to call from a signal handler."""
        self.end_reason, self._deadline = reason, time.monotonic() + _GRACE_PERIOD_SECONDS

    @contextmanager
    def open_spool(self) -> Iterator[BinaryIO]:
        """Yield a file in which to store the input, for a format that must be read with seeks.

        If there is an `output_path`, the file is created beside it and survives a failure, as the audio's only copy.
        """
        if (output_path := self.output_path) is None:
            with open_temporary_file() as stream:
                yield stream
            return
        permission_sources = [output_path] if output_path.is_file() else []
        spool = AtomicFile(output_path.with_name(f"{output_path.name}.input"), permission_sources, is_recording=True)
        try:
            with spool.stream, spool.temporary_path.open("r+b") as stream:
                yield stream
        except NotAudioError:
            spool.discard()
            raise
        except BaseException as error:
            error.add_note(f"the input is kept in {spool.temporary_path}")
            raise
        spool.discard()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        view, data = memoryview(buffer), b""
        try:
            if not self._has_ended and self._wait_for_data():
                data = os.read(self._descriptor, len(view))
        except OSError as error:
            self.end_reason = f"a read error ({format_error(error)})"
        self._has_ended = not data
        self._drained_byte_count += len(data) if self._deadline else 0
        view[: len(data)] = data
        return len(data)

    def _wait_for_data(self) -> bool:
        """Block until the descriptor is readable, and return True; or return False if the input should end."""
        while self._drained_byte_count < _MAX_DRAINED_BYTES:
            is_past_deadline = self._deadline is not None and time.monotonic() > self._deadline
            if sys.platform == "win32":  # Windows cannot poll a pipe.
                return not is_past_deadline
            if select.select([self._descriptor], [], [], 0 if is_past_deadline else _POLL_INTERVAL_SECONDS)[0]:
                return True
            if is_past_deadline:
                break
        return False
