"""Opening paths, file objects and bytes as readable streams, and classifying paths and streams."""

import io
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

from mixvox.errors import MixvoxError

type Destination = str | os.PathLike[str] | BinaryIO
type Source = Destination | bytes | bytearray | memoryview

_MAX_IN_MEMORY_BYTES = 1 << 20  # A temporary file moves to disk when it exceeds this size.
# Only one slash is required, because `Path` collapses the two. A scheme has at least two letters, unlike a Windows
# drive, and fsspec chains schemes with "::".
_URL = re.compile(r"([A-Za-z][\w+.-]+(?:::[\w+.-]+)*:)[/\\]")


def is_directory_path(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a directory, or names one by its trailing slash, which `Path` would remove."""
    return os.fspath(path).endswith(("/", os.sep)) or os.path.isdir(path)  # noqa: PTH112  (Path's methods may raise)


def get_file_name(file: Source) -> str | None:
    """Return the path of `file`, or a file object's `name` if that is a path; or else None."""
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return os.fspath(name) if isinstance(name, str | os.PathLike) else None


def is_url(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` starts with a URL scheme that is not also the name of a local directory."""
    match = _URL.match(os.fspath(path))
    return match is not None and not is_directory_path(match[1])


def check_local_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` as a `Path`, or raise `MixvoxError` if it is a URL."""
    if is_url(path):
        raise MixvoxError("this is a URL, which mixvox never opens; pass a file object, as from fsspec.open(url, mode)")
    return Path(path)


def can_seek(stream: BinaryIO) -> bool:
    """Return whether seeking in `stream` really works. Its position is unchanged."""
    if isinstance(stream, io.BufferedIOBase | io.RawIOBase):
        with suppress(AttributeError, OSError):  # The stream has no file descriptor.
            mode = os.fstat(stream.fileno()).st_mode
            if stat.S_ISFIFO(mode) or stat.S_ISCHR(mode):  # On Windows, these claim to be seekable.
                return False
    # `seekable()` is unreliable: fsspec's HTTP streams wrongly return True, and some file objects lack the method.
    try:
        if hasattr(stream, "seekable") and not stream.seekable():
            return False
        position = stream.tell()
        stream.seek(0, os.SEEK_END)
        stream.seek(position)
    except AttributeError, OSError, ValueError:
        return False
    return True


@contextmanager
def open_stream(file: Source) -> Iterator[BinaryIO]:
    """Yield a readable stream for `file`. It may be a pipe. A file object that the caller supplied is left open."""
    if isinstance(file, bytes | bytearray | memoryview):
        yield io.BytesIO(file)
    elif isinstance(file, str | os.PathLike):
        with check_local_path(file).open("rb") as stream:
            yield stream
    elif isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
        raise MixvoxError(f"file must be a path, bytes or a binary file object, not {type(file).__name__}")
    else:
        yield file


@contextmanager
def open_seekable(file: Source) -> Iterator[BinaryIO]:
    """Yield a seekable stream for `file`. A pipe is first copied to a temporary file."""
    with open_stream(file) as stream:
        if can_seek(stream):
            yield stream
            return
        with open_temporary_file() as temporary_file:
            shutil.copyfileobj(stream, temporary_file)
            temporary_file.seek(0)
            yield temporary_file


def read_from_offset(stream: BinaryIO, offset: int, byte_count: int) -> bytes:
    """Return up to `byte_count` bytes from `offset`. Forked processes share a file's position, so it is not used."""
    # The types must match exactly: a subclass or a wrapper, such as GzipFile, may transform the bytes.
    raw_stream = getattr(stream, "raw", None) if type(stream) is io.BufferedReader else stream
    if type(raw_stream) is io.FileIO and hasattr(os, "pread"):  # Windows has neither pread nor fork.
        return os.pread(stream.fileno(), byte_count, offset)
    stream.seek(offset)
    return stream.read(byte_count)


def open_temporary_file() -> BinaryIO:
    """Return an anonymous temporary file, which stays in memory while it is small."""
    import tempfile  # Imported here to keep start-up fast.

    return cast(BinaryIO, tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES))


def is_special_file(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` exists but is no regular file. A device or named pipe must be written to, not replaced."""
    return os.path.exists(path) and not os.path.isfile(path)  # noqa: PTH110, PTH113  (Path's methods may raise)
