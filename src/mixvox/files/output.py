"""Writing to a path, a pipe or a file object. Every byte is written, or an error is raised."""

import errno
import io
import os
import stat
from collections.abc import Buffer, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

from mixvox.errors import MixvoxError, prefix_errors
from mixvox.files.atomic_file import AtomicFile, sync_directory
from mixvox.files.permissions import Permissions
from mixvox.files.streams import Destination, check_local_path, is_directory_path, is_special_file

type CommitFunction = Callable[[AtomicFile], None]


class _CompleteWriter:
    """A stream wrapper whose `write` retries after a short write, which an unbuffered stream may make."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, data: Buffer) -> int:
        remaining = data if isinstance(data, bytes) else bytes(data)
        size = len(remaining)
        while remaining:
            written_count = self._stream.write(remaining)
            if written_count is None and not isinstance(self._stream, io.RawIOBase):  # Its `write` returns nothing.
                break
            if not written_count:
                raise BlockingIOError(errno.EAGAIN, f"the output accepted 0 of {len(remaining):,} bytes")
            remaining = remaining[written_count:]
        return size


def wrap_complete_writer(stream: BinaryIO) -> BinaryIO:
    """Return a wrapper of `stream` whose `write` either writes all its bytes or raises an error."""
    return cast(BinaryIO, _CompleteWriter(stream))


def check_output_path(file: str | os.PathLike[str]) -> Path:
    """Return `file` as a `Path`, or raise `MixvoxError` if it is a URL or a directory."""
    with prefix_errors(os.fspath(file)):
        path = check_local_path(file)
    if is_directory_path(file):
        raise MixvoxError(f"{os.fspath(file)} names a directory, not a file")
    return path


@contextmanager
def open_destination(
    file: Destination, sources: Sequence[Path] = (), *, replace: bool = True, commit: CommitFunction = AtomicFile.commit
) -> Iterator[BinaryIO]:
    """Yield a stream that writes to `file`.

    A regular file is written through an `AtomicFile` with `sources` and `replace`. That is passed to `commit` if the
    `with` block succeeds, and is discarded otherwise.
    """
    if not isinstance(file, str | os.PathLike):
        yield wrap_complete_writer(file)
        file.flush()
        return
    path = check_output_path(file)
    if is_special_file(path):
        with path.open("wb") as stream:
            yield stream
        return
    atomic_file = AtomicFile(path, sources, replace=replace)
    try:
        with atomic_file.translate_errors():
            yield wrap_complete_writer(atomic_file.stream)
    except BaseException:
        atomic_file.discard()
        raise
    commit(atomic_file)


def write_file(path: str | os.PathLike[str], data: bytes) -> None:
    """Create or replace the file at `path` atomically."""
    with open_destination(path) as stream:
        stream.write(data)


def commit_durably(file: AtomicFile) -> None:
    """Commit `file`, and flush both its data and its directory entry to storage."""
    file.commit(sync=True)
    sync_directory(file.path.parent)


def create_directory(directory: Path, source_directory: Path) -> None:
    """Create `directory` and any missing parents, no more accessible than `source_directory` and its parents.

    Each new directory takes its permissions from the source directory at the same relative level.
    """
    if directory.is_dir():
        return
    create_directory(directory.parent, source_directory.parent)
    permissions = Permissions.read(source_directory)
    with suppress(FileExistsError):  # Another worker created it first.
        directory.mkdir(permissions.mode | stat.S_IRWXU)
        actual = Permissions.read(directory)  # The umask has been applied to its mode.
        if (actual.group_id, actual.acl) != (permissions.group_id, permissions.acl):
            permissions._replace(mode=actual.mode).apply_to_path(directory)
        sync_directory(directory.parent)
    if not directory.is_dir():
        raise MixvoxError(f"{directory} exists and is not a directory")
