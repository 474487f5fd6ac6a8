"""Atomic output files: each gets its final name only when complete, and is never more accessible than its sources."""

import errno
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mixvox.errors import MixvoxError
from mixvox.files.permissions import Permissions, derive_permissions

if sys.platform != "win32":
    import fcntl

_TEMPORARY_PREFIX, _TEMPORARY_SUFFIX = ".mixvox-", ".part"
_RECORDING_SUFFIX = ".partial"
_RANDOM_NAME_BYTES = 6
_MAX_STEM_BYTES = 230  # so that a recording's temporary name fits the typical limit of 255 bytes
_OWNER_ONLY_MODE, _DEFAULT_MODE = 0o600, 0o666
_temporary_files: set[AtomicFile] = set()  # this process's uncommitted files, except for recordings


class AtomicFile:
    """A temporary file that `commit` renames to `path`. Write to its unbuffered `stream`, then commit or discard it.

    Its permissions are derived from `sources`, and if there is exactly one source, it gets that file's timestamps.
    With no sources, it has the permissions of the file that it replaces, or else the default permissions.
    If `replace` is False, `commit` fails if `path` exists by then.

    A recording (`is_recording`) cannot be recreated, so its temporary name is not hidden, and no failure deletes it:
    only an explicit `discard` does.
    """

    def __init__(
        self, path: Path, sources: Sequence[Path] = (), *, replace: bool = True, is_recording: bool = False
    ) -> None:
        self.path, self._replace, self.is_recording = path, replace, is_recording
        self._final_path = Path(os.path.realpath(path)) if path.is_symlink() else path.absolute()
        self._replaces_file = replace and self._final_path.is_file()
        self._source_stat = sources[0].stat() if len(sources) == 1 else None
        with self.translate_errors():
            if sources:
                permissions: Permissions | None = derive_permissions(sources, self._final_path)
            else:
                permissions = Permissions.read(self._final_path) if self._replaces_file else None
            mode = _OWNER_ONLY_MODE if permissions else _DEFAULT_MODE
            self.temporary_path, self.stream = self._create_temporary_file(mode)
        if not is_recording:
            _temporary_files.add(self)
            _try_lock(self.stream)  # `find_abandoned_files` skips locked files.
        if permissions:
            permissions.apply_to_path(self.temporary_path)

    def commit(self, sync: bool = False) -> None:
        """Close the file and rename it to `path`. With `sync`, first flush its data to the storage device.

        A power failure can leave an unsynced file empty, so a file that replaces another is always synced.
        """
        try:
            with self.translate_errors():
                if source_stat := self._source_stat:
                    with suppress(OSError):  # Some network file systems do not support this.
                        os.utime(self.temporary_path, ns=(source_stat.st_atime_ns, source_stat.st_mtime_ns))
                if sync or self._replaces_file:
                    _sync_descriptor(self.stream.fileno())
                self.stream.close()
                if self._replace:
                    self.temporary_path.replace(self._final_path)
                else:
                    self._rename_exclusively()
        except BaseException:
            if not self.is_recording:
                self.discard()
            raise
        _temporary_files.discard(self)

    def discard(self) -> None:
        """Close and delete the temporary file, ignoring any error."""
        with suppress(OSError):
            self.stream.close()  # Windows cannot delete an open file.
        with suppress(OSError):
            self.temporary_path.unlink()
        _temporary_files.discard(self)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Make an `OSError` from the `with` block name `path`, if it names a temporary file or no file."""
        try:
            yield
        except OSError as error:
            name = Path(error.filename).name if isinstance(error.filename, str | Path) else None
            if error.errno and (name is None or is_temporary_name(name) or name.endswith(_RECORDING_SUFFIX)):
                error.filename = os.fspath(self.path)
            raise

    def _create_temporary_file(self, mode: int) -> tuple[Path, BinaryIO]:
        for name in self._generate_temporary_names():
            path = self._final_path.with_name(name)
            with suppress(FileExistsError):
                return path, open(path, "xb", 0, opener=lambda name, flags: os.open(name, flags, mode))
        raise AssertionError("unreachable: the sequence of names is infinite")

    def _generate_temporary_names(self) -> Iterator[str]:
        stem = os.fsencode(self._final_path.name)[:_MAX_STEM_BYTES].decode(errors="ignore")
        for attempt in itertools.count(1):
            if self.is_recording:
                yield stem + (f".{attempt}" if attempt > 1 else "") + _RECORDING_SUFFIX
            else:
                yield f"{_TEMPORARY_PREFIX}{os.urandom(_RANDOM_NAME_BYTES).hex()}{_TEMPORARY_SUFFIX}"

    def _rename_exclusively(self) -> None:
        """Rename the file unless `path` exists. Linking is atomic, so only one of two concurrent jobs succeeds."""
        try:
            try:
                os.link(self.temporary_path, self._final_path)
            except OSError:  # Without hard links, as on FAT, an empty file briefly reserves the name.
                self._final_path.touch(_OWNER_ONLY_MODE, exist_ok=False)
                self.temporary_path.replace(self._final_path)
            else:
                self.temporary_path.unlink()
        except FileExistsError:
            raise MixvoxError(f"{self.path} was just created by another job; add --force to replace it") from None


def discard_temporary_files() -> None:
    """Delete this process's uncommitted files, except for recordings, before it exits without unwinding."""
    for file in list(_temporary_files):
        file.discard()


def is_temporary_name(name: str) -> bool:
    return name.startswith(_TEMPORARY_PREFIX) and name.endswith(_TEMPORARY_SUFFIX)


def find_abandoned_files(directory: Path, max_entries: int | None = None) -> list[Path]:
    """Return the temporary files that killed processes left, among the first `max_entries` entries of `directory`."""
    names: Iterable[str] = ()
    with suppress(OSError), os.scandir(directory) as entries:
        names = [entry.name for entry in itertools.islice(entries, max_entries) if is_temporary_name(entry.name)]
    return [directory / name for name in sorted(names) if _is_abandoned(directory / name)]


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to storage. Windows and some file systems neither support nor need this."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            _sync_descriptor(descriptor)
        finally:
            os.close(descriptor)


def _sync_descriptor(descriptor: int) -> None:
    if sys.platform == "darwin":  # On macOS, fsync leaves the data in the drive's cache.
        with suppress(OSError):  # A network file system may not support this.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _try_lock(stream: BinaryIO) -> bool:
    """Lock `stream`, or return False if it is already locked. The system releases a lock when its process dies."""
    if sys.platform != "win32":
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno != errno.EWOULDBLOCK
    return True


def _is_abandoned(path: Path) -> bool:
    """Return whether `path` is a regular file that no running process is writing."""
    with suppress(OSError):
        if sys.platform == "win32":
            path.rename(path)  # This fails while any process has the file open.
        if path.is_file():
            with path.open("rb") as stream:
                return _try_lock(stream)
    return False


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_temporary_files.clear)  # The files belong to the parent.
