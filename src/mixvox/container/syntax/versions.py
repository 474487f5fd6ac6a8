"""The interface of a format version, and the detection of the version that a file uses.

Normative (bit-exact).
"""

from contextlib import suppress
from typing import Protocol

from mixvox.audio.suffixes import MXV_MAGIC
from mixvox.container.syntax import version1, version2
from mixvox.container.syntax.cursor import Cursor
from mixvox.container.syntax.range_reader import PREFETCH_BYTES, RangeReader
from mixvox.container.syntax.structures import SIGNATURE_BYTES, Footer, Header, SeekIndex, StoredBlock
from mixvox.errors import DamagedError, MixvoxError


class FormatVersion(Protocol):
    """The members of each version's module. The readers raise `DamagedError` for invalid syntax or a CRC mismatch."""

    SIGNATURE: bytes

    def read_header(self, file: RangeReader, offset: int) -> Header:
        """Return the header at `offset`. `SIGNATURE` is assumed and not read; the CRC verifies that assumption."""

    def read_block(self, header: Header, cursor: Cursor) -> StoredBlock:
        """Return the block at `cursor`, whose CRC seed must be `header.crc`."""

    def locate_footer(self, file: RangeReader) -> int:
        """Return the offset of the footer, according to the last bytes of the file."""

    def read_footer(self, file: RangeReader, offset: int) -> Footer:
        """Return the footer at `offset`."""

    def count_index_bytes(self, block_count: int) -> int:
        """Return the size of an index of `block_count` blocks."""

    def read_index(self, file: RangeReader, footer: Footer, block_range: range) -> SeekIndex:
        """Return index entries for at least the blocks in `block_range`."""


VERSIONS: dict[int, FormatVersion] = {version2.VERSION: version2, version1.VERSION: version1}


def find_header(file: RangeReader, salvage: bool) -> tuple[Header, list[str]]:
    """Return the file's header, or the footer's copy if it is corrupt, and a message for any corruption.

    A version number above the known ones raises `MixvoxError`. With `salvage`, the known versions are tried first, in
    case only the version byte is corrupt.
    """
    signature = file.read(0, min(SIGNATURE_BYTES, file.size))
    is_newer_version = signature[:-1] == MXV_MAGIC and signature[-1] > max(VERSIONS)
    if is_newer_version and not salvage:
        raise _create_newer_version_error(signature[-1])
    for version in sorted(VERSIONS.values(), key=lambda version: signature != version.SIGNATURE):
        with suppress(DamagedError):
            header = version.read_header(file, 0)
            return header, [] if signature == version.SIGNATURE else ["the header's magic number or version is damaged"]
    file.prefetch_range(file.size - PREFETCH_BYTES, file.size)
    for version in VERSIONS.values():
        with suppress(DamagedError):
            header = version.read_footer(file, version.locate_footer(file)).header
            return header, ["the header is damaged, but its copy in the footer is intact"]
    if not signature.startswith(MXV_MAGIC):
        raise DamagedError("not a .mxv file, or its header is damaged")
    if is_newer_version:
        raise _create_newer_version_error(signature[-1])
    raise DamagedError(f"the header is damaged or truncated; file size is {file.size} bytes")


def _create_newer_version_error(version_number: int) -> MixvoxError:
    return MixvoxError(f"the file has format version {version_number}, which needs a newer mixvox")
