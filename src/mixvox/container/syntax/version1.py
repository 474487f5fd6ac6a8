"""Version 1 of the .mxv format, which mixvox 0.1 wrote. This module implements `versions.FormatVersion` to read it.

Normative (bit-exact).
"""

import struct
from zlib import crc32

import numpy as np

from mixvox.audio.suffixes import MXV_MAGIC
from mixvox.codecs import registry
from mixvox.container.syntax import fields
from mixvox.container.syntax.cursor import CRC_FIELD, Cursor
from mixvox.container.syntax.range_reader import RangeReader
from mixvox.container.syntax.structures import Footer, Header, SeekIndex, StoredBlock
from mixvox.models.file import HASH_BYTES

VERSION = 1
SIGNATURE = MXV_MAGIC + bytes([VERSION])

_EMBEDDED_MODEL_FLAG = 0x80  # in the byte that holds the codec's number
_SINGLE_BLOCK_SECONDS = 10  # a single-block file stores no `block_seconds`, and may be as long as any last block
_INDEX_ENTRY = np.dtype("<u4")  # a block's size in bytes
_FOOTER_FIELDS = struct.Struct("<QB")  # the file's frame count, and the size in bytes of the header's copy


def read_header(file: RangeReader, offset: int) -> Header:
    cursor = Cursor(file, offset + len(SIGNATURE), crc32(SIGNATURE))
    codec_byte, *model_hash, channel_count = cursor.read_bytes(1 + HASH_BYTES + 1)
    rates = fields.read_rates(cursor)
    length, is_multi_block = divmod(cursor.read_varint(), 2)
    model_bytes = cursor.read_varint() if codec_byte & _EMBEDDED_MODEL_FLAG else 0
    crc = cursor.verify_crc()
    header = Header(
        version=VERSION,
        codec=registry.get_numbered_entry(codec_byte & ~_EMBEDDED_MODEL_FLAG),
        model_hash=bytes(model_hash).hex(),
        sample_rate=rates.sample,
        coded_rate=rates.coded,
        channel_count=channel_count,
        block_seconds=length if is_multi_block else _SINGLE_BLOCK_SECONDS,
        frame_count=None if is_multi_block else length,
        model_bytes=model_bytes,
        header_bytes=cursor.offset - offset,
        crc=crc,
    )
    header.check_limits()
    return header


def read_block(header: Header, cursor: Cursor) -> StoredBlock:
    block = fields.read_block_header(header, cursor)
    block = block._replace(channels=fields.read_channels(header, cursor))
    return StoredBlock(block, cursor.verify_crc())


def locate_footer(file: RangeReader) -> int:
    fields_offset = file.size - CRC_FIELD.size - _FOOTER_FIELDS.size
    _, header_bytes = Cursor(file, fields_offset).read_struct(_FOOTER_FIELDS)
    return fields_offset - header_bytes


def read_footer(file: RangeReader, offset: int) -> Footer:
    header, cursor = read_header(file, offset), Cursor(file, offset)
    cursor.read_bytes(header.header_bytes)  # the footer's CRC covers the header's copy
    frame_count, _ = cursor.read_struct(_FOOTER_FIELDS)
    cursor.verify_crc()
    return Footer(header, offset, cursor.offset, frame_count)


def count_index_bytes(block_count: int) -> int:
    return _INDEX_ENTRY.itemsize * block_count + CRC_FIELD.size


def read_index(file: RangeReader, footer: Footer, block_range: range) -> SeekIndex:
    """Return the entire index, whatever `block_range` is: a block's offset is the sum of all the preceding sizes."""
    block_count = footer.header.count_blocks(footer.frame_count)
    cursor = Cursor(file, footer.start_offset - count_index_bytes(block_count), read_ahead_to=footer.start_offset)
    block_sizes = np.frombuffer(cursor.read_bytes(_INDEX_ENTRY.itemsize * block_count), _INDEX_ENTRY)
    cursor.verify_crc()
    offsets = np.cumsum(np.append(footer.header.audio_offset, block_sizes), dtype=np.int64)
    return SeekIndex(range(block_count), offsets)
