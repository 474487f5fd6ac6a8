"""Version 2 of the .mxv format. This module writes it, and implements `versions.FormatVersion` to read it.

Normative (bit-exact).
"""

import struct
from zlib import crc32

import numpy as np

from mixvox.audio.source_info import SourceInfo
from mixvox.audio.suffixes import MXV_MAGIC
from mixvox.codecs import registry
from mixvox.codecs.block import Block
from mixvox.container.syntax import chunks, fields
from mixvox.container.syntax.chunks import ChunkType
from mixvox.container.syntax.cursor import CRC_FIELD, Cursor, append_crc, get_trailing_crc
from mixvox.container.syntax.provenance import pack_source, parse_source
from mixvox.container.syntax.range_reader import RangeReader
from mixvox.container.syntax.structures import CrcChain, Footer, Header, SeekIndex, StoredBlock
from mixvox.entropy.varint import encode_varint
from mixvox.errors import DamagedError
from mixvox.models.file import HASH_BYTES

VERSION = 2
SIGNATURE = MXV_MAGIC + bytes([VERSION])
RATE_TARGET_DECIMALS = 3  # the header stores a quality or a bit rate with at most this many decimal digits

# From its most significant bit, the header's configuration field holds the codec's number (7 bits), the channel count
# minus 1 (5 bits) and `block_seconds` (4 bits).
_CONFIGURATION_FIELD = struct.Struct("<H")
_CODEC_SHIFT = 9
_CHANNELS_SHIFT, _CHANNELS_MASK = 4, 0x1F
_BLOCK_SECONDS_MASK = 0xF

_CRC_CHAIN_FIELDS = struct.Struct("<II")
_INDEX_ENTRY = np.dtype([("end_offset", "<i8"), ("crc", "<u4")])
_FOOTER_FIELDS = struct.Struct("<QI")  # the file's frame count, and the index's CRC
_FOOTER_SIZE_FIELD = struct.Struct("<I")


class FilePacker:
    """Serialises a file front to back: `preamble`, then `pack_next_block` for each block, then `pack_index_and_footer`.

    `preamble` is the header followed by the packed `model`, `metadata` and `tags`.
    """

    def __init__(self, header: Header, model: bytes = b"", metadata: bytes = b"", tags: bytes = b"") -> None:
        header = header._replace(
            model_bytes=len(model),
            metadata_bytes=len(metadata),
            metadata_crc=crc32(metadata),
            tags_bytes=len(tags),
            tags_crc=crc32(tags),
        )
        self._packed_header = pack_header(header)
        self._header = header._replace(header_bytes=len(self._packed_header), crc=get_trailing_crc(self._packed_header))
        self.preamble = self._packed_header + model + metadata + tags
        self._offset = len(self.preamble)
        self._crc_chain: CrcChain | None = None
        self._packed_index = bytearray()

    def pack_next_block(self, block: Block) -> bytes:
        packed_block = pack_block(self._header, block, self._crc_chain)
        crc = get_trailing_crc(packed_block)
        self._crc_chain = CrcChain(self._crc_chain.first_crc if self._crc_chain else crc, crc)
        self._offset += len(packed_block)
        self._packed_index += np.array((self._offset, crc), _INDEX_ENTRY).tobytes()
        return packed_block

    def pack_index_and_footer(
        self, frame_count: int, fingerprint: str | None = None, source: SourceInfo | None = None
    ) -> bytes:
        """Return the bytes that follow the last block. A single-block file has none."""
        if not self._header.is_multi_block:
            return b""
        packed_footer = pack_footer(self._packed_header, frame_count, crc32(self._packed_index), fingerprint, source)
        return bytes(self._packed_index) + packed_footer


def count_overhead_bytes(header: Header, block: Block, fingerprint: str | None, source: SourceInfo | None) -> int:
    """Return the container bytes to charge to `block`, whose `channels` must be empty.

    The first block is also charged for the header, and the last block for the footer.
    """
    byte_count = len(pack_block(header, block, CrcChain(0, 0) if block.block_index else None))
    if not block.block_index:
        byte_count += len(pack_header(header))
    if header.is_multi_block:
        byte_count += count_index_bytes(1)
        if block.is_last:
            byte_count += len(pack_footer(pack_header(header), 0, 0, fingerprint, source))
    return byte_count


def pack_header(header: Header) -> bytes:
    packed_chunks = chunks.pack_chunks(
        {
            ChunkType.MODEL: encode_varint(header.model_bytes) if header.model_bytes else b"",
            ChunkType.OPTIONS: chunks.pack_pairs(header.options),
            ChunkType.TAGS: _pack_region_descriptor(header.tags_bytes, header.tags_crc),
            ChunkType.CHANNEL_LAYOUT: chunks.pack_text(header.channel_layout) if header.channel_layout else b"",
            ChunkType.METADATA: _pack_region_descriptor(header.metadata_bytes, header.metadata_crc),
            ChunkType.FINGERPRINT: bytes.fromhex(header.fingerprint or ""),
            ChunkType.SOURCE: pack_source(header.source),
        }
    )
    codec_bits, channel_bits = header.codec.number << _CODEC_SHIFT, (header.channel_count - 1) << _CHANNELS_SHIFT
    length_code = 0 if header.frame_count is None else header.frame_count + 1
    packed_fields = [
        SIGNATURE,
        _CONFIGURATION_FIELD.pack(codec_bits | channel_bits | header.block_seconds),
        bytes.fromhex(header.model_hash),
        fields.pack_rates(header.rates),
        encode_varint(_encode_rate_target(header.quality, header.bitrate)),
        encode_varint(2 * length_code + bool(packed_chunks)),
        encode_varint(len(packed_chunks)) + packed_chunks if packed_chunks else b"",
    ]
    return append_crc(b"".join(packed_fields))


def read_header(file: RangeReader, offset: int) -> Header:
    cursor = Cursor(file, offset + len(SIGNATURE), crc32(SIGNATURE))
    (configuration,) = cursor.read_struct(_CONFIGURATION_FIELD)
    model_hash = cursor.read_bytes(HASH_BYTES).hex()
    rates = fields.read_rates(cursor)
    quality, bitrate = _decode_rate_target(cursor.read_varint())
    length_code, has_chunks = divmod(cursor.read_varint(), 2)
    packed_chunks = chunks.read_packed_chunks(cursor) if has_chunks else b""
    crc = cursor.verify_crc()
    header = Header(
        version=VERSION,
        codec=registry.get_numbered_entry(configuration >> _CODEC_SHIFT),
        model_hash=model_hash,
        sample_rate=rates.sample,
        coded_rate=rates.coded,
        channel_count=(configuration >> _CHANNELS_SHIFT & _CHANNELS_MASK) + 1,
        block_seconds=configuration & _BLOCK_SECONDS_MASK,
        frame_count=length_code - 1 if length_code else None,
        quality=quality,
        bitrate=bitrate,
        header_bytes=cursor.offset - offset,
        crc=crc,
    )
    for chunk_type, body in chunks.parse_chunks(packed_chunks).items():
        header = _apply_chunk(header, chunk_type, body)
    header.check_limits()
    return header


def _apply_chunk(header: Header, chunk_type: int, body: bytes) -> Header:
    """Return `header` with the fields that the chunk sets. An unknown `chunk_type` sets none."""
    match chunk_type:
        case ChunkType.MODEL:
            return header._replace(model_bytes=Cursor.from_bytes(body).read_varint())
        case ChunkType.OPTIONS:
            return header._replace(options=chunks.parse_pairs(body))
        case ChunkType.TAGS:
            byte_count, crc = _parse_region_descriptor(body)
            return header._replace(tags_bytes=byte_count, tags_crc=crc)
        case ChunkType.CHANNEL_LAYOUT:
            return header._replace(channel_layout=next(iter(chunks.parse_texts(body)), None))
        case ChunkType.METADATA:
            byte_count, crc = _parse_region_descriptor(body)
            return header._replace(metadata_bytes=byte_count, metadata_crc=crc)
        case ChunkType.SOURCE:
            return header._replace(source=parse_source(body))
        case ChunkType.FINGERPRINT:
            return header._replace(fingerprint=body.hex())
    return header


def _pack_region_descriptor(byte_count: int, crc: int) -> bytes:
    """Return the body of a chunk that describes a region after the header: the tags or the metadata."""
    return encode_varint(byte_count) + CRC_FIELD.pack(crc) if byte_count else b""


def _parse_region_descriptor(body: bytes) -> tuple[int, int]:
    cursor = Cursor.from_bytes(body)
    return cursor.read_varint(), cursor.read_struct(CRC_FIELD)[0]


def _encode_rate_target(quality: float | None, bitrate: float | None) -> int:
    """Return 8 × significand + 2 × decimals + is_quality, for the value significand / 10^decimals.

    Trailing zeros are dropped, so that typical values fit a one-byte varint. No target is coded as a bit rate of 0.
    """
    value = (bitrate or 0) if quality is None else quality
    significand: int = round(value * 10**RATE_TARGET_DECIMALS)
    decimals = RATE_TARGET_DECIMALS
    while decimals and not significand % 10:
        significand, decimals = significand // 10, decimals - 1
    return 8 * significand + 2 * decimals + (quality is not None)


def _decode_rate_target(code: int) -> tuple[float | None, float | None]:
    """Return (quality, bitrate), of which at least one is None."""
    significand, decimals, is_quality = code // 8, code // 2 % 4, code % 2
    value = significand / 10**decimals
    return (value, None) if is_quality else (None, value or None)


def pack_block(header: Header, block: Block, crc_chain: CrcChain | None) -> bytes:
    packed_chain = _CRC_CHAIN_FIELDS.pack(*crc_chain) if crc_chain else b""
    data = fields.pack_block_header(header, block) + packed_chain + fields.pack_channels(block.channels)
    return append_crc(data, header.crc)


def read_block(header: Header, cursor: Cursor) -> StoredBlock:
    block = fields.read_block_header(header, cursor)
    crc_chain = CrcChain(*cursor.read_struct(_CRC_CHAIN_FIELDS)) if block.block_index else None
    block = block._replace(channels=fields.read_channels(header, cursor))
    return StoredBlock(block, cursor.verify_crc(), crc_chain)


def pack_footer(
    packed_header: bytes, frame_count: int, index_crc: int, fingerprint: str | None, source: SourceInfo | None
) -> bytes:
    packed_chunks = chunks.pack_chunks(
        {ChunkType.FINGERPRINT: bytes.fromhex(fingerprint or ""), ChunkType.SOURCE: pack_source(source)}
    )
    data = packed_header + _FOOTER_FIELDS.pack(frame_count, index_crc)
    data += encode_varint(len(packed_chunks)) + packed_chunks
    return append_crc(data + _FOOTER_SIZE_FIELD.pack(len(data)))


def locate_footer(file: RangeReader) -> int:
    size_field_offset = file.size - CRC_FIELD.size - _FOOTER_SIZE_FIELD.size
    return size_field_offset - Cursor(file, size_field_offset).read_struct(_FOOTER_SIZE_FIELD)[0]


def read_footer(file: RangeReader, offset: int) -> Footer:
    header, cursor = read_header(file, offset), Cursor(file, offset)
    cursor.read_bytes(header.header_bytes)  # the footer's CRC covers the header's copy
    frame_count, index_crc = cursor.read_struct(_FOOTER_FIELDS)
    packed_chunks = chunks.read_packed_chunks(cursor)
    cursor.read_struct(_FOOTER_SIZE_FIELD)
    cursor.verify_crc()
    bodies = chunks.parse_chunks(packed_chunks)
    fingerprint = bodies.get(ChunkType.FINGERPRINT, b"").hex() or None
    source = parse_source(bodies.get(ChunkType.SOURCE, b""))
    return Footer(header, offset, cursor.offset, frame_count, fingerprint, index_crc, source)


def count_index_bytes(block_count: int) -> int:
    return _INDEX_ENTRY.itemsize * block_count


def read_index(file: RangeReader, footer: Footer, block_range: range) -> SeekIndex:
    """Return the entries for `block_range` only.

    The index's CRC is verified only if that is all of them. A partial read is still safe, because each block's own CRC
    must match its entry.
    """
    block_count = footer.header.count_blocks(footer.frame_count)
    first_entry = max(block_range.start - 1, 0)  # a block starts at the end offset of the previous block
    offset = footer.start_offset - count_index_bytes(block_count - first_entry)
    data = file.read(offset, count_index_bytes(block_range.stop - first_entry))
    if len(block_range) == block_count and crc32(data) != footer.index_crc:
        raise DamagedError(f"the index is damaged: its CRC is {crc32(data):08x}, not {footer.index_crc:08x}")
    entries = np.frombuffer(data, _INDEX_ENTRY)
    end_offsets = entries["end_offset"]
    offsets = end_offsets if block_range.start else np.append(footer.header.audio_offset, end_offsets)
    return SeekIndex(block_range, offsets, entries["crc"][block_range.start - first_entry :].astype(np.int64))
