"""Traverses directory trees, following symbolic links without visiting any directory twice."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from mixvox.errors import MixvoxError, NotAudioError
from mixvox.files.atomic_file import is_temporary_name
from mixvox.files.streams import is_directory_path

_APPLE_DOUBLE_PREFIX = "._"  # macOS stores the metadata of NAME in ._NAME on file systems of other platforms


class NotAFileError(NotAudioError):
    """A directory entry that has no contents to read: a pipe, socket or device, or a dangling or cyclic link."""


class DirectoryListing(NamedTuple):
    """The entries of one directory, apart from the subdirectories that `walk_tree` goes on to visit.

    Attributes:
        path: The directory.
        names: The entries to process as files. They include unreadable subdirectories and links to an ancestor
            directory, for which `check_regular_file` raises an error.
        aliases: The names of subdirectories that the traversal visits by another path, each with that path.
        is_empty: Whether the directory has no entries other than temporary files.
        has_temporary_files: Whether it contains temporary files of mixvox, which `names` omits.
    """

    path: Path
    names: list[str]
    aliases: dict[str, Path]
    is_empty: bool = False
    has_temporary_files: bool = False


def walk_tree(root: Path) -> Iterator[DirectoryListing]:
    """Yield a listing of `root` and of each directory under it, depth first.

    A link to a directory is followed, unless its target is an ancestor of the link or is visited by another path. An
    unreadable subdirectory gives an additional listing of its parent, with only that subdirectory's name.
    """
    real_root = Path(os.path.realpath(root))
    # `root` and the directories outside it that links lead to: the path by which each is visited, by its real path.
    subtree_roots = {real_root: root}
    stack = [(root, real_root)]
    while stack:
        path, real_path = stack.pop()
        try:
            names, subdirectories, has_temporary_files = _scan_directory(path)
        except OSError:
            if path == root:
                raise
            yield DirectoryListing(path.parent, [path.name], {})
            continue

        aliases, children = {}, []
        for name, is_link in sorted(subdirectories):
            real_child = Path(os.path.realpath(path / name)) if is_link else real_path / name
            candidates = (real_child, *real_child.parents) if is_link else (real_child,)
            if is_link and _is_link_to_ancestor(path / name):
                names.append(name)
            elif known_root := next((candidate for candidate in candidates if candidate in subtree_roots), None):
                aliases[name] = subtree_roots[known_root] / real_child.relative_to(known_root)
            else:
                children.append((path / name, real_child))
                if is_link:
                    subtree_roots[real_child] = path / name
        yield DirectoryListing(path, names, aliases, not (names or subdirectories), has_temporary_files)
        stack += reversed(children)


def _scan_directory(path: Path) -> tuple[list[str], list[tuple[str, bool]], bool]:
    """Return the file names in `path`, each subdirectory as (name, is_link), and whether it has temporary files."""
    names, subdirectories, has_temporary_files = [], [], False
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False) or (entry.is_symlink() and is_directory_path(entry.path)):
                subdirectories.append((entry.name, entry.is_symlink()))
            elif is_temporary_name(entry.name):
                has_temporary_files = True
            else:
                names.append(entry.name)
    return names, subdirectories, has_temporary_files


def _is_link_to_ancestor(link: Path) -> bool:
    target = os.path.realpath(link)
    return any(Path(os.path.realpath(parent)).is_relative_to(target) for parent in link.absolute().parents)


def check_regular_file(path: Path) -> None:
    """Raise an error unless `path`, an entry that `walk_tree` listed, is a regular file or a link to one.

    Call this before opening the entry, because opening a pipe would block until another process writes to it.
    """
    try:
        mode = path.stat().st_mode
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ELOOP) and path.is_symlink():
            raise NotAFileError(f"{path}: a symbolic link whose target does not exist") from error
        raise
    if stat.S_ISDIR(mode):
        if path.is_symlink() and _is_link_to_ancestor(path):
            raise NotAFileError(f"{path}: a symbolic link to an ancestor directory")
        os.scandir(path).close()  # raises the original error if the directory is still unreadable
        raise MixvoxError(f"{path}: this directory could not be listed")
    if not stat.S_ISREG(mode):
        raise NotAFileError(f"{path}: a pipe, socket or device, not a regular file")


def create_no_files_error(directory: Path, kind: str) -> MixvoxError:
    """Return the error for a `directory` that contains no files of `kind`, which is "audio" or ".mxv"."""
    return MixvoxError(f"{directory}: no {kind} files in this directory")


def list_files(root: Path) -> Iterator[Path]:
    """Yield the path of each entry in the `names` of `walk_tree`, sorted within each directory."""
    return (listing.path / name for listing in walk_tree(root) for name in sorted(listing.names))


def find_mxv_files(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield `paths`, with each directory replaced by the entries under it that have the suffix .mxv.

    Subdirectories that the traversal could not enter are yielded too, so that the caller reports them.
    """
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        for file in list_files(path):
            has_mxv_name = file.suffix.lower() == ".mxv" and not file.name.startswith(_APPLE_DOUBLE_PREFIX)
            if has_mxv_name or is_directory_path(file):
                yield file
