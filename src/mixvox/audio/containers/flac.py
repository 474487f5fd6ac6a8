"""FLAC's metadata blocks (RFC 9639), and Vorbis comments, which the codecs in Ogg also use."""

from collections.abc import Iterator
from functools import cache
from typing import BinaryIO, NamedTuple

from mixvox.audio.containers.base import (
    MAX_ELEMENT_COUNT,
    MalformedError,
    ReadAt,
    Sections,
    copy_range,
    read_range,
    search_backward,
    unpack_fields,
    wrap_bytes,
)

_STREAMINFO, _PADDING, _SEEK_TABLE, _VORBIS_COMMENT = 0, 1, 3, 4  # block types
_LAST_BLOCK_FLAG = 0x80
_SIGNATURE_SIZE = _BLOCK_HEADER_SIZE = 4
_MAX_FRAME_SIZE_OFFSET = 15  # of that field of STREAMINFO, in the file
_DEFAULT_MAX_FRAME_SIZE = 1 << 18
_MIN_FRAME_HEADER_SIZE, _MAX_FRAME_HEADER_SIZE = 6, 16
_FRAME_HEADER_FIXED_SIZE = 4  # the sync code and the codes that precede the variable-length fields
_HEADER_CRC_BITS, _FRAME_CRC_BITS = 8, 16
_CRC_POLYNOMIALS = {_HEADER_CRC_BITS: 0x107, _FRAME_CRC_BITS: 0x18005}


class _Block(NamedTuple):
    block_type: int
    start: int
    stop: int
    is_last: bool


def count_comments(read: ReadAt, offset: int) -> int:
    """Return the number of comments in the Vorbis comment structure at `offset`. It follows the vendor string."""
    (vendor_size,) = unpack_fields(read, offset, "<I")
    return int(unpack_fields(read, offset + 4 + vendor_size, "<I")[0])


def count_tags(read: ReadAt) -> int:
    comment_blocks = (block for block in _walk_blocks(read) if block.block_type == _VORBIS_COMMENT)
    return sum(count_comments(read, block.start + _BLOCK_HEADER_SIZE) for block in comment_blocks)


def extract_metadata(read: ReadAt) -> Sections:
    """Return all metadata blocks except those that describe the frames, padding, and an empty comment list."""
    blocks = list(_walk_blocks(read))
    data = read_range(read, 0, blocks[-1].stop)
    stored_blocks = [
        bytes([block_type]) + data[start + 1 : stop]  # without the last-block flag
        for block_type, start, stop, _ in blocks
        if block_type not in (_STREAMINFO, _PADDING, _SEEK_TABLE)
        and (block_type != _VORBIS_COMMENT or count_comments(read, start + _BLOCK_HEADER_SIZE))
    ]
    return {"flac_blocks": b"".join(stored_blocks)}


def find_audio_stop(read: ReadAt, size: int) -> int:
    """Return the offset after the last frame, or `size` if that frame is truncated.

    A frame does not store its length, so its end is found from its CRC.
    """
    *_, last_block = _walk_blocks(read)
    first_header = read(last_block.stop, _MAX_FRAME_HEADER_SIZE)
    if len(first_header) <= _FRAME_HEADER_FIXED_SIZE:
        return size
    max_frame_size = int.from_bytes(read(_MAX_FRAME_SIZE_OFFSET, 3)) or _DEFAULT_MAX_FRAME_SIZE
    for offset in search_backward(read, first_header[:2], last_block.stop, size):
        if _is_frame_header(read(offset, _MAX_FRAME_HEADER_SIZE), first_header):
            frame = read(offset, min(max_frame_size, size - offset))
            stops = [offset + length for length in _find_crc_lengths(frame, _FRAME_CRC_BITS)]
            return stops[0] if stops and stops[-1] != size else size
    return size


def restore_metadata(read: ReadAt, size: int, sections: Sections, output: BinaryIO) -> None:
    """Copy a newly encoded file to `output`, with the stored blocks replacing all of its own but STREAMINFO."""
    new_blocks = list(_walk_blocks(read))
    header = bytearray(read(0, new_blocks[0].stop) + sections.get("flac_blocks", b""))
    offset = last_block_offset = _SIGNATURE_SIZE
    while offset < len(header):
        header[offset] &= ~_LAST_BLOCK_FLAG
        last_block_offset, offset = offset, _read_block(wrap_bytes(header), offset).stop
    header[last_block_offset] |= _LAST_BLOCK_FLAG
    output.write(header)
    copy_range(read, new_blocks[-1].stop, size, output)


def _walk_blocks(read: ReadAt) -> Iterator[_Block]:
    offset = _SIGNATURE_SIZE
    for _ in range(MAX_ELEMENT_COUNT):
        yield (block := _read_block(read, offset))
        if block.is_last:
            return
        offset = block.stop
    raise MalformedError(f"over {MAX_ELEMENT_COUNT:,} metadata blocks")


def _read_block(read: ReadAt, offset: int) -> _Block:
    first_byte, body_size = divmod(unpack_fields(read, offset, ">I")[0], 1 << 24)
    stop = offset + _BLOCK_HEADER_SIZE + body_size
    return _Block(first_byte & ~_LAST_BLOCK_FLAG, offset, stop, is_last=bool(first_byte & _LAST_BLOCK_FLAG))


def _is_frame_header(data: bytes, first_header: bytes) -> bool:
    """Return whether `data` starts with a frame header of the same stream as `first_header`, with a valid CRC."""
    if _get_stream_codes(data) != _get_stream_codes(first_header):
        return False
    return any(length >= _MIN_FRAME_HEADER_SIZE for length in _find_crc_lengths(data, _HEADER_CRC_BITS))


def _get_stream_codes(frame_header: bytes) -> int:
    """Return the bits of `frame_header` that are constant in a stream: the sample rate and sample size codes."""
    return int.from_bytes(frame_header[2:4]) & 0x0F0F


def _find_crc_lengths(data: bytes, crc_bits: int) -> Iterator[int]:
    """Yield the length of each prefix of `data` that ends in the CRC of its preceding bytes."""
    table, mask, crc = _build_crc_table(crc_bits), (1 << crc_bits) - 1, 0
    for length, byte in enumerate(data, 1):
        crc = ((crc << 8) & mask) ^ table[(crc >> (crc_bits - 8)) ^ byte]
        if not crc:
            yield length


@cache
def _build_crc_table(crc_bits: int) -> list[int]:
    table = [byte << (crc_bits - 8) for byte in range(256)]
    for _ in range(8):
        table = [(crc << 1) ^ (_CRC_POLYNOMIALS[crc_bits] * (crc >> (crc_bits - 1))) for crc in table]
    return table
