"""What a version 2 file records about its source file: the source chunk, and the region of foreign metadata.

Foreign metadata is everything in the source that is not audio. It is stored as named sections of opaque bytes.

Normative (bit-exact).
"""

import os
import zlib
from typing import cast, get_args

from mixvox.audio.containers.base import MAX_METADATA_BYTES, Sections
from mixvox.audio.source_info import Omission, SourceInfo
from mixvox.container.syntax.chunks import pack_text, read_text
from mixvox.container.syntax.cursor import Cursor
from mixvox.entropy.varint import encode_varint
from mixvox.errors import DamagedError

MAX_SECTION_COUNT = 100_000
MAX_UNPACKED_BYTES = MAX_METADATA_BYTES + (1 << 22)  # with an allowance for the names and sizes of the sections
MAX_TRACK_COUNT = 1000

# The source chunk's counterpart of `chunks.WORDS`, which likewise cannot be extended or reordered. With it, the chunk
# for an ordinary WAV or FLAC file is little longer than the file's name.
_SOURCE_WORDS = (
    "", "tags", "streams", "wav", "wavex", "flac", "u8", "s16", "s24", "s32", "f32", "f64", "ulaw", "alaw",
    "pcm_u8", "pcm_s16le", "pcm_s24le", "pcm_s32le", "pcm_f32le", "pcm_f64le", "pcm_mulaw", "pcm_alaw",
)  # fmt: skip
_OMISSIONS = get_args(Omission)


def pack_source(source: SourceInfo | None) -> bytes:
    """Return the body of the source chunk, which is empty if there is no `source`."""
    if source is None:
        return b""
    texts = source.container, source.codec, source.sample_format, source.omission
    packed_texts = b"".join(pack_text(text, _SOURCE_WORDS) for text in texts)
    packed_track = encode_varint(source.track_index) + encode_varint(source.track_count)
    return packed_texts + packed_track + os.fsencode(source.name)


def parse_source(data: bytes) -> SourceInfo | None:
    if not data:
        return None
    cursor = Cursor.from_bytes(data)
    container, codec, sample_format, omission = (read_text(cursor, _SOURCE_WORDS) for _ in range(4))
    track_index, track_count = cursor.read_varint(), cursor.read_varint()
    if omission not in _OMISSIONS:
        raise DamagedError(f"the source chunk's omission must be one of {_OMISSIONS}, not {omission!r}")
    if not track_index < track_count <= MAX_TRACK_COUNT:
        raise DamagedError(f"the source chunk has an invalid track: index {track_index} of {track_count} tracks")
    name = data[cursor.offset :].decode(errors="surrogateescape")
    return SourceInfo(name, container, codec, sample_format, track_index, track_count, cast(Omission, omission))


def pack_sections(sections: Sections) -> bytes:
    """Return the metadata region: one zlib stream of all the sections, or no bytes if there are none."""
    packed_sections = (pack_text(name) + encode_varint(len(data)) + data for name, data in sections.items())
    return zlib.compress(b"".join(packed_sections)) if sections else b""


def parse_sections(compressed_data: bytes) -> Sections:
    decompressor = zlib.decompressobj()
    try:
        data = decompressor.decompress(compressed_data, MAX_UNPACKED_BYTES)
    except zlib.error as error:
        raise DamagedError(f"the metadata is not a valid zlib stream: {error}") from error
    if not decompressor.eof:
        raise DamagedError(f"the metadata is truncated, or over the limit of {MAX_METADATA_BYTES >> 20} MiB")
    cursor = Cursor.from_bytes(data)
    sections: Sections = {}
    for _ in range(MAX_SECTION_COUNT):
        if cursor.offset == len(data):
            return sections
        name = read_text(cursor)
        sections[name] = cursor.read_bytes(cursor.read_varint())
    raise DamagedError(f"the metadata has over {MAX_SECTION_COUNT:,} sections")
