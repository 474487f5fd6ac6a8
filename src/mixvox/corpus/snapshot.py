"""Detects changes to the originals during verification, so that no unverified file is deleted afterwards."""

import hashlib
from contextlib import suppress
from pathlib import Path

from mixvox.corpus.file_discovery import walk_tree


class Snapshot:
    """The state of a file or a directory tree. It is one digest for each directory, whatever the number of files."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._digests = _compute_digests(root)

    def find_changes(self) -> list[Path]:
        """Return a path for each directory that has changed: its most recently changed file, or else the directory."""
        digests = _compute_digests(self._root)
        changed_paths = (path for path in digests | self._digests if digests.get(path) != self._digests.get(path))
        return [_find_newest_file(path) for path in changed_paths]


def _compute_digests(root: Path) -> dict[Path, bytes]:
    """Return, for each directory under `root`, a digest of the names and the status of its entries."""
    if not root.is_dir():
        return {root: repr(_read_status(root)).encode()}
    digests: dict[Path, bytes] = {}
    for listing in walk_tree(root):
        digest = hashlib.sha256(repr(listing.aliases).encode())
        for name in sorted(listing.names):
            digest.update(repr((name, _read_status(listing.path / name))).encode())
        digests[listing.path] = digests.get(listing.path, b"") + digest.digest()  # a path can have several listings
    return digests


def _read_status(path: Path) -> tuple[int, ...]:
    """Return the ctime, mtime, size and inode of a regular file, or an empty tuple for anything else.

    No program can set the ctime, so it reveals a rewrite that preserves the size and the mtime.
    """
    with suppress(OSError):
        if path.is_file():
            status = path.stat()
            return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino
    return ()


def _find_newest_file(directory: Path) -> Path:
    """Return the file in `directory` with the latest ctime, or `directory` if it has no files or cannot be listed."""
    with suppress(OSError):
        return max((path for path in directory.iterdir() if path.is_file()), key=_read_status, default=directory)
    return directory
