"""The permissions of an output file. They grant no user more access than that user has to the file's sources."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import NamedTuple

_ACL_ATTRIBUTE = "system.posix_acl_access"
_SEARCH_BITS = stat.S_IXGRP | stat.S_IXOTH


class Permissions(NamedTuple):
    mode: int  # With an ACL, the group bits are its mask, which limits every named user and group.
    group_id: int
    acl: bytes | None  # the POSIX access control list, as Linux stores it

    @classmethod
    def read(cls, path: Path) -> Permissions:
        file_stat = path.stat()
        acl = None
        with suppress(AttributeError, OSError):  # The file has no ACL, or the system is not Linux.
            acl = os.getxattr(path, _ACL_ATTRIBUTE)
        return cls(stat.S_IMODE(file_stat.st_mode) & 0o777, file_stat.st_gid, acl)

    def compute_intersection(self, other: Permissions) -> Permissions:
        """Return permissions that grant only the access that both these and `other` grant."""
        if (self.group_id, self.acl) == (other.group_id, other.acl):
            return self._replace(mode=self.mode & other.mode)
        public_bits = self._get_public_bits() & other._get_public_bits()
        return Permissions(_replace_non_owner_bits(self.mode, public_bits), self.group_id, None)

    def apply_to_path(self, path: Path) -> None:
        """Set these permissions on the new file or directory at `path`, replacing any ACL that it inherited."""
        if os.name != "posix":  # Windows has only a read-only flag, which would prevent the file's deletion.
            return
        mode = self.mode
        with suppress(AttributeError, OSError):
            os.removexattr(path, _ACL_ATTRIBUTE)
        try:
            if path.stat().st_gid != self.group_id:
                os.chown(path, -1, self.group_id)
            if self.acl:
                os.setxattr(path, _ACL_ATTRIBUTE, self.acl)
        except OSError:  # The user is not in that group, or the file system has no ACLs.
            mode = _replace_non_owner_bits(mode, self._get_public_bits())
        with suppress(OSError):  # FAT and some network file systems have no permissions.
            path.chmod(mode)

    def _get_public_bits(self) -> int:
        """Return the rwx bits that all non-owners have. With an ACL there are none, since it may deny any user."""
        return 0 if self.acl else self.mode & (self.mode >> 3) & stat.S_IRWXO

    def _is_as_restrictive_as(self, other: Permissions) -> bool:
        """Return whether every user who can search this directory can also search one with `other`."""
        return not self.mode & _SEARCH_BITS & ~self.compute_intersection(other).mode


def derive_permissions(sources: Iterable[Path], output: Path) -> Permissions:
    """Return the permissions for the file `output`: the intersection of the effective permissions of `sources`."""
    return reduce(Permissions.compute_intersection, (_read_effective_permissions(source, output) for source in sources))


def _read_effective_permissions(source: Path, output: Path) -> Permissions:
    """Return the permissions of `source`, reduced by those of any restrictive parent directory.

    Such a directory protects `source` whatever its mode is. It is ignored if it also contains `output`, or if one of
    the parents of `output` is at least as restrictive.
    """
    permissions = Permissions.read(source)
    if not permissions.mode & (stat.S_IRWXG | stat.S_IRWXO):
        return permissions
    source_parents = set(Path(os.path.realpath(source)).parents)
    output_parents = set(Path(os.path.realpath(output.parent), output.name).parents)
    for parent in source_parents - output_parents:
        parent_permissions = Permissions.read(parent)
        if parent_permissions._get_public_bits() & stat.S_IXOTH:
            continue
        output_parent_permissions = map(Permissions.read, output_parents - source_parents)
        if not any(other._is_as_restrictive_as(parent_permissions) for other in output_parent_permissions):
            allowed_bits = stat.S_IRWXU | (stat.S_IRWXG if parent_permissions.mode & stat.S_IXGRP else 0)
            permissions = permissions.compute_intersection(parent_permissions._replace(mode=allowed_bits))
    return permissions


def _replace_non_owner_bits(mode: int, rwx_bits: int) -> int:
    """Return `mode` with `rwx_bits` as the permissions of both the group and others."""
    return (mode & stat.S_IRWXU) | (rwx_bits << 3) | rwx_bits
