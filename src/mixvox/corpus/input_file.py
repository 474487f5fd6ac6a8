"""Identifies a .mxv input without consuming it, and detects that an input was modified while it was being read."""

import os
import stat
from collections.abc import Buffer
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

from mixvox.audio.suffixes import MXV_MAGIC
from mixvox.corpus.classification import File, has_mxv_signature
from mixvox.errors import MixvoxError
from mixvox.files.live_input import LiveInput
from mixvox.files.streams import open_stream, read_from_offset

_SIGNATURE_BYTES = len(MXV_MAGIC) + 1  # the magic and the version


class InputFile:
    """An input, with the status that it had before reading began. Create this before opening the input.

    Attributes:
        permission_sources: The paths from which an output takes its permissions. For a regular file this is one path,
            even if the file was passed as an open stream. For any other input it is empty.
    """

    def __init__(self, file: File) -> None:
        self.file = file
        self._initial_status = _read_status(file)
        self.permission_sources: list[Path] = []
        if self._initial_status:
            path = file if isinstance(file, Path) else Path(f"/dev/fd/{file.fileno()}")
            self.permission_sources = [path] if path.exists() else []

    def check_unchanged(self) -> None:
        """Raise `MixvoxError` if the file's inode, size or modification time has changed."""
        if _read_status(self.file) != self._initial_status:
            raise MixvoxError("the file changed while it was read; is it still being recorded?")


def detect_mxv_input(file: File) -> tuple[File, bool]:
    """Return the input to read instead of `file`, and whether it is a .mxv file. A pipe must be a `LiveInput`."""
    if isinstance(file, LiveInput):
        peeked_input = _PeekedInput(file, _SIGNATURE_BYTES)
        return cast(BinaryIO, peeked_input), has_mxv_signature(peeked_input.unread_prefix)
    with open_stream(file) as stream:
        return file, has_mxv_signature(read_from_offset(stream, 0, _SIGNATURE_BYTES))


class _PeekedInput(LiveInput):
    """A proxy for `source` that reads its first `byte_count` bytes in advance, and still delivers all of its bytes."""

    def __init__(self, source: LiveInput, byte_count: int) -> None:
        self._source, self.unread_prefix = source, b""
        while (missing_count := byte_count - len(self.unread_prefix)) and (data := source.read(missing_count)):
            self.unread_prefix += data

    def __getattr__(self, name: str) -> object:
        return getattr(self._source, name)  # signal handlers set `end_reason` on `source`

    def readinto(self, buffer: Buffer) -> int:
        if not self.unread_prefix:
            return self._source.readinto(buffer)
        view = memoryview(buffer)
        data, self.unread_prefix = self.unread_prefix[: len(view)], self.unread_prefix[len(view) :]
        view[: len(data)] = data
        return len(data)


def _read_status(file: File) -> tuple[int, int, int] | None:
    """Return the inode, size and modification time of a regular file, or None for anything else."""
    with suppress(OSError):
        status = file.stat() if isinstance(file, Path) else os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode):
            return status.st_ino, status.st_size, status.st_mtime_ns
    return None
