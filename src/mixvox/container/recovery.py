"""Recovers a recording's blocks by scanning for their markers, in a file whose index is missing or unusable.

A corrupt file may also contain *foreign* blocks, which have valid CRCs but belong to another recording with the same
header. The index identifies those if it is intact, and the blocks' CRC chain does otherwise.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from mixvox.container.syntax.cursor import CRC_FIELD, Cursor
from mixvox.container.syntax.fields import BLOCK_MARKER
from mixvox.container.syntax.range_reader import RangeReader
from mixvox.container.syntax.structures import SIGNATURE_BYTES, Footer, Header, SeekIndex, StoredBlock
from mixvox.container.syntax.versions import VERSIONS, FormatVersion
from mixvox.errors import DamagedError, MixvoxError

SCAN_READ_BYTES = 1 << 20
# A scan stops once it has read this multiple of the file's size. A file full of forged markers would otherwise take
# quadratic time, because the CRC of each one can cover most of the file.
MAX_SCAN_PASSES = 32

_VERSIONS_BY_SIGNATURE = {version.SIGNATURE: version for version in VERSIONS.values()}
_SYNC_WORD_PATTERN = re.compile(b"|".join(map(re.escape, [BLOCK_MARKER, *_VERSIONS_BY_SIGNATURE])))


class LocatedBlock(NamedTuple):
    """A block with a valid CRC, and its byte range. Its channel data are dropped, so that a scan uses little memory."""

    stored: StoredBlock
    start_offset: int
    end_offset: int


class RecoveryResult(NamedTuple):
    blocks: dict[int, LocatedBlock]  # the recording's blocks, by block index
    foreign_block_count: int
    footer: Footer | None
    end_offset: int  # no bytes after this belong to the recording


def compute_max_block_count(file: RangeReader, header: Header) -> int:
    """Return how many blocks an intact file of this size could hold, which bounds the silence for a forged length."""
    return file.size // (len(BLOCK_MARKER) + CRC_FIELD.size + header.channel_count)


def recover_blocks(file: RangeReader, header: Header, is_header_corrupt: bool) -> RecoveryResult:
    """Scan `file` for the blocks and the footer of the recording that has `header`.

    `is_header_corrupt` means that the file does not start with a valid header. The original may then have been shifted
    to any offset before the first block, where it must not be mistaken for the start of another file.
    """
    version = VERSIONS[header.version]
    candidates, end_offset = _scan_blocks(file, header, is_header_corrupt)
    footer, index = None, None
    with suppress(MixvoxError):
        if (candidate_footer := version.read_footer(file, end_offset)).header == header:
            footer, end_offset = candidate_footer, candidate_footer.end_offset
            index = version.read_index(file, footer, range(header.count_blocks(footer.frame_count)))
    max_block_count = compute_max_block_count(file, header)
    candidates = [candidate for candidate in candidates if candidate.stored.block.block_index < max_block_count]
    blocks, foreign_block_count = _reject_foreign_blocks(candidates, index)
    return RecoveryResult(blocks, foreign_block_count, footer, end_offset)


def describe_trailing_data(file: RangeReader, end_offset: int, is_end_intact: bool) -> list[str]:
    """Return a message about the bytes after the recording's `end_offset`, or an empty list.

    Unless `is_end_intact`, those bytes may be the recording's own corrupt end, so only another .mxv file is reported.
    """
    for offset, sync_word in _find_sync_words(file, end_offset):
        if sync_word != BLOCK_MARKER and _is_file_start(file, offset, _VERSIONS_BY_SIGNATURE[sync_word]):
            return [f"another .mxv file starts at byte {offset}, and its {file.size - offset} bytes are ignored"]
    if is_end_intact and end_offset < file.size:
        return [f"{file.size - end_offset} unexpected bytes follow the audio"]
    return []


def _scan_blocks(file: RangeReader, header: Header, is_header_corrupt: bool) -> tuple[list[LocatedBlock], int]:
    """Return every intact block before the next header, and that header's offset or else the file's size.

    The next header starts either the footer or another file.
    """
    blocks: list[LocatedBlock] = []
    for offset, sync_word in _find_sync_words(file, header.audio_offset):
        if blocks and offset < blocks[-1].end_offset:
            continue
        if sync_word == BLOCK_MARKER:
            cursor = Cursor(file, offset, header.crc, read_ahead_to=offset + SCAN_READ_BYTES)
            with suppress(DamagedError):
                stored = VERSIONS[header.version].read_block(header, cursor)
                stored = stored._replace(block=stored.block._replace(channels=()))
                blocks.append(LocatedBlock(stored, offset, cursor.offset))
        elif (blocks or not is_header_corrupt) and _is_header(file, offset, _VERSIONS_BY_SIGNATURE[sync_word]):
            return blocks, offset
    return blocks, file.size


def _reject_foreign_blocks(
    candidates: list[LocatedBlock], index: SeekIndex | None
) -> tuple[dict[int, LocatedBlock], int]:
    """Return the recording's blocks and the number of foreign ones. With no `index`, the first candidate is trusted."""
    accepted: dict[int, LocatedBlock] = {}
    foreign_crcs: set[int] = set()
    for candidate in candidates:
        stored = candidate.stored
        if _matches_index(candidate, index) if index else _matches_crc_chain(stored, accepted, foreign_crcs):
            accepted.setdefault(stored.block.block_index, candidate)
            if stored.block.is_last:
                break
        else:
            foreign_crcs.add(stored.crc)
    return accepted, len(foreign_crcs)


def _matches_index(candidate: LocatedBlock, index: SeekIndex) -> bool:
    """Return whether `candidate` has the size and the CRC of its entry. Its offset may have shifted."""
    block_index, block_bytes = candidate.stored.block.block_index, candidate.end_offset - candidate.start_offset
    return (
        block_index in index.block_range
        and index.offsets[block_index + 1] - index.offsets[block_index] == block_bytes
        and index.matches_crc(candidate.stored)
    )


def _matches_crc_chain(stored: StoredBlock, accepted: dict[int, LocatedBlock], foreign_crcs: set[int]) -> bool:
    """Return whether the CRCs in `stored` are consistent with the blocks accepted and rejected so far."""
    block_index, chain = stored.block.block_index, stored.crc_chain
    if block_index in accepted:
        return stored.crc == accepted[block_index].stored.crc
    if not accepted or chain is None:
        return True
    if block_index - 1 in accepted:
        return chain.previous_crc == accepted[block_index - 1].stored.crc
    first_accepted = next(iter(accepted.values())).stored
    first_crc = first_accepted.crc_chain.first_crc if first_accepted.crc_chain else first_accepted.crc
    return chain.first_crc == first_crc and chain.previous_crc not in foreign_crcs


def _is_header(file: RangeReader, offset: int, version: FormatVersion) -> bool:
    """Return whether a header with a valid CRC is at `offset`, even one that needs a newer mixvox."""
    try:
        version.read_header(file, offset)
    except MixvoxError as error:
        return not isinstance(error, DamagedError)
    return True


def _is_file_start(file: RangeReader, offset: int, version: FormatVersion) -> bool:
    """Return whether a file starts at `offset`. The header's copy in a corrupt footer has no block after it."""
    try:
        header = version.read_header(file, offset)
        return not header.is_multi_block or file.read(offset + header.audio_offset, len(BLOCK_MARKER)) == BLOCK_MARKER
    except MixvoxError as error:
        return not isinstance(error, DamagedError)


def _find_sync_words(file: RangeReader, start_offset: int) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and the bytes of each block marker and file signature, within `MAX_SCAN_PASSES`."""
    max_bytes_returned = file.total_bytes_returned + MAX_SCAN_PASSES * file.size
    for chunk_offset in range(start_offset, file.size, SCAN_READ_BYTES):
        # The chunks overlap, so that a sync word that spans two of them is found.
        chunk = file.read(chunk_offset, min(SCAN_READ_BYTES + SIGNATURE_BYTES - 1, file.size - chunk_offset))
        for match in _SYNC_WORD_PATTERN.finditer(chunk):
            if file.total_bytes_returned > max_bytes_returned:
                return
            yield chunk_offset + match.start(), match[0]
