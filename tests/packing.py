"""Parses .mxv files, and packs arbitrary headers and blocks with valid CRCs in either version of the format."""

import io
import struct

from mixvox.codecs import registry
from mixvox.container.layout import FileLayout
from mixvox.container.syntax import fields, version2
from mixvox.container.syntax.cursor import append_crc, get_trailing_crc
from mixvox.container.syntax.structures import Header
from mixvox.entropy.varint import encode_varint


def build_test_header(model, sample_rate, channel_count=1, block_seconds=1, frame_count=None):
    """Return a version 2 header with the coded rate that `PassthroughCodec` uses."""
    entry, coded_rate = registry.get_model_entry(model), min(sample_rate, 16000)
    return Header(2, entry, model.hash, sample_rate, coded_rate, channel_count, block_seconds, frame_count)


def parse_file(data):
    """Return the header, the blocks, the embedded model and the frame count, which are the arguments of `pack_file`."""
    layout = FileLayout(io.BytesIO(data))
    blocks = list(layout.read_blocks(range(layout.block_count)))
    return layout.header, blocks, layout.read_embedded_model(), layout.frame_count


def pack_file(header, blocks, model=b"", frame_count=0, tags=b""):
    """Return a file in the version that `header` names. `frame_count` goes in the footer of a multi-block file."""
    if header.version == 1:
        return pack_version_1_file(header, blocks, model, frame_count)
    packer = version2.FilePacker(header, model, tags=tags)
    return packer.preamble + b"".join(map(packer.pack_next_block, blocks)) + packer.pack_index_and_footer(frame_count)


def pack_version_1_file(header, blocks, model, frame_count):
    """Return the bytes that mixvox 0.1 wrote. test_format.py compares them with that release's golden files."""
    length = 2 * header.block_seconds + 1 if header.is_multi_block else 2 * header.frame_count
    byte_fields = [header.codec.number + 128 * bool(model), *bytes.fromhex(header.model_hash), header.channel_count]
    sizes = encode_varint(length) + (encode_varint(len(model)) if model else b"")
    packed_header = append_crc(b"MXV\1" + bytes(byte_fields) + fields.pack_rates(header.rates) + sizes)
    header_crc = get_trailing_crc(packed_header)
    packed_blocks = [
        append_crc(fields.pack_block_header(header, block) + fields.pack_channels(block.channels), header_crc)
        for block in blocks
    ]
    index = append_crc(struct.pack(f"<{len(packed_blocks)}I", *map(len, packed_blocks)))
    footer = append_crc(packed_header + struct.pack("<QB", frame_count, len(packed_header)))
    return packed_header + model + b"".join(packed_blocks) + (index + footer if header.is_multi_block else b"")


def convert_to_version(version, data):
    """Return the file `data` repacked in the format `version`, without its tags."""
    header, blocks, model, frame_count = parse_file(data)
    return pack_file(header._replace(version=version), blocks, model, frame_count)


def find_block_offsets(data):
    return [offset for offset in range(len(data)) if data.startswith(fields.BLOCK_MARKER, offset)]
