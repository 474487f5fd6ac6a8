"""The header and the trailer of a WAV, Wave64, AIFF, CAF, AU or SPHERE file: the bytes before and after its samples."""

import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from mixvox.audio.containers.base import (
    MAX_METADATA_BYTES,
    MalformedError,
    ReadAt,
    Sections,
    copy_range,
    read_range,
    wrap_bytes,
)
from mixvox.audio.containers.chunks import CHUNK_FORMATS, RIFF
from mixvox.audio.containers.pcm_header import (
    WAVE_ALAW,
    WAVE_EXTENSIBLE,
    WAVE_FLOAT,
    WAVE_FORMAT_SIZE,
    WAVE_MULAW,
    WAVE_PCM,
    WAVE_PCM_TAGS,
    PcmHeader,
    parse_pcm_header,
)

# The chunks that hold or describe the coded samples, in any of the formats. All other chunks are called foreign.
_AUDIO_CHUNKS = (b"fmt ", b"fact", b"data", b"ds64", b"COMM", b"FVER", b"SSND", b"desc", b"kuki", b"pakt", b"chan")
_PADDING_CHUNKS = (b"JUNK", b"FLLR", b"PAD ")
WAVE_SAMPLE_FORMATS = {  # each with its format tag, and its sample size in bytes
    "u8": (WAVE_PCM, 1),
    "s16": (WAVE_PCM, 2),
    "s24": (WAVE_PCM, 3),
    "s32": (WAVE_PCM, 4),
    "f32": (WAVE_FLOAT, 4),
    "f64": (WAVE_FLOAT, 8),
    "alaw": (WAVE_ALAW, 1),
    "ulaw": (WAVE_MULAW, 1),
}
_FORMAT_EXTENSION_SIZE = 22
_SUBFORMAT_GUID_TAIL = bytes.fromhex("00001000800000aa00389b71")


def extract_metadata(
    read: ReadAt, header: PcmHeader, samples_stop: int, size: int, is_verbatim: bool = False
) -> tuple[Sections, int]:
    """Return the file's header and trailer as sections, and the offset after the trailer.

    Unless `is_verbatim`, there are no sections if `build_wav_header` can recreate the header and there is no trailer.
    """
    trailer_start = trailer_stop = samples_stop
    if header.chunk_format:
        data_size = samples_stop - header.data_offset
        padding = read(samples_stop, header.count_padding_bytes(data_size))
        trailer_start = trailer_stop = samples_stop + (0 if any(padding) else len(padding))  # Some programs omit it.
        for chunk in header.chunk_format.walk_chunks(read, trailer_start):
            has_printable_name = chunk.name.isascii() and chunk.name.decode().isprintable()
            if chunk.body_start + chunk.body_size > size or not has_printable_name:
                break
            trailer_stop = min(chunk.stop, size)
        if data_size == header.data_size:  # The declared file size also covers unprintable and truncated chunks.
            trailer_stop = max(trailer_stop, min(header.file_size or 0, size))
    sections = {
        "header": read_range(read, 0, header.data_offset),
        "trailer": read_range(read, trailer_start, trailer_stop),
    }
    return sections if is_verbatim or not _is_canonical_wav(header, sections) else {}, trailer_stop


def find_verbatim_gap(sections: Sections, frame_count: int) -> bytes | None:
    """Return the bytes between the samples and the trailer, or None unless `sections` are verbatim for that length."""
    return sections.get("gap", b"") if sections.get("frames") == b"%d" % frame_count else None


def build_wav_header(sample_format: str, sample_rate: int, channels: int, channel_mask: int | None) -> bytes:
    """Return the header of an empty WAV file with no metadata. A `channel_mask` selects WAVE_FORMAT_EXTENSIBLE."""
    format_tag, sample_size = WAVE_SAMPLE_FORMATS[sample_format]
    frame_size, bit_depth = channels * sample_size, 8 * sample_size
    common_fields = struct.pack("<HIIHH", channels, sample_rate, sample_rate * frame_size, frame_size, bit_depth)
    if channel_mask is None:
        format_body = struct.pack("<H", format_tag) + common_fields + (b"" if format_tag == WAVE_PCM else bytes(2))
    else:
        extension = struct.pack("<HHII", _FORMAT_EXTENSION_SIZE, bit_depth, channel_mask, format_tag)
        format_body = struct.pack("<H", WAVE_EXTENSIBLE) + common_fields + extension + _SUBFORMAT_GUID_TAIL
    fact_chunk = b"" if format_tag == WAVE_PCM else RIFF.pack_chunk(b"fact", bytes(4))
    chunks = RIFF.pack_chunk(b"fmt ", format_body) + fact_chunk + RIFF.pack_chunk(b"data", b"")
    return RIFF.pack_chunk(b"RIFF", b"WAVE" + chunks)


def parse_stored_header(header_bytes: bytes) -> PcmHeader:
    """Return the parsed "header" section, or raise `MalformedError` if it is in none of the PCM formats."""
    if (header := parse_pcm_header(wrap_bytes(header_bytes))) is None:
        raise MalformedError
    return header


def write_pcm_file(
    header_bytes: bytes, packets: Iterable[bytes], frame_count: int, frame_size: int, trailer: bytes, output: BinaryIO
) -> None:
    """Write `header_bytes`, the `frame_count` frames of `frame_size` bytes in `packets`, and `trailer` to `output`.

    The header's sizes are updated before it is written, so `output` may be a pipe.
    """
    header, data_size = parse_stored_header(header_bytes), frame_count * frame_size
    padding = bytes(header.count_padding_bytes(data_size))
    declared_trailer_size = (header.file_size or 0) - len(header_bytes) - (header.data_size or 0)
    is_trailer_truncated = trailer and len(trailer) + 1 < declared_trailer_size < MAX_METADATA_BYTES
    trailer_size = declared_trailer_size if is_trailer_truncated else len(trailer)
    if header.data_size != data_size or padding or not data_size:  # Otherwise the header is already correct.
        file_size = len(header_bytes) + data_size + len(padding) + trailer_size
        quantities = {"file_size": file_size, "data_size": data_size, "frame_count": frame_count}
        header_bytes = header.patch_fields(header_bytes, **quantities)
    output.write(header_bytes)
    for packet in packets:
        output.write(packet)
    output.write(padding + trailer)


def restore_metadata(read: ReadAt, size: int, sections: Sections, output: BinaryIO) -> None:
    """Copy a newly encoded file of a block codec, such as ADPCM, to `output`, and append the stored foreign chunks."""
    header = parse_pcm_header(read)
    assert header is not None
    trailer = bytes(header.count_padding_bytes(size)) + b"".join(select_foreign_chunks(sections))
    output.write(header.patch_fields(read(0, header.data_offset), file_size=size + len(trailer)))
    copy_range(read, header.data_offset, size, output)
    output.write(trailer)


def list_foreign_chunk_names(sections: Sections) -> list[str]:
    """Return the distinct names of the foreign chunks, for messages."""
    return list(dict.fromkeys(chunk[:4].decode("latin-1").strip() for chunk in select_foreign_chunks(sections)))


def select_foreign_chunks(sections: Sections) -> Iterator[bytes]:
    """Yield each chunk of the stored header and trailer that neither holds nor describes the coded samples."""
    header, trailer = sections.get("header", b""), sections.get("trailer", b"")
    if chunk_format := CHUNK_FORMATS.get(header[:4]):
        for data, offset in ((header, chunk_format.first_chunk_offset), (trailer, 0)):
            chunks = chunk_format.walk_chunks(wrap_bytes(data), offset)
            yield from (data[chunk.start : chunk.stop] for chunk in chunks if chunk.name not in _AUDIO_CHUNKS)


def _is_canonical_wav(header: PcmHeader, sections: Sections) -> bool:
    """Return whether `build_wav_header` preserves all of this file's metadata, apart from peak levels and padding."""
    header_bytes = sections["header"]
    is_unpadded_pcm = header.format_tag in WAVE_PCM_TAGS and not header.padding_bits
    if not header_bytes.startswith(b"RIFF") or not is_unpadded_pcm or sections["trailer"]:
        return False
    for chunk in RIFF.walk_chunks(wrap_bytes(header_bytes), RIFF.first_chunk_offset):
        body = header_bytes[chunk.body_start : chunk.stop]
        if chunk.name == b"fmt " and header.is_extensible:
            is_canonical = body.endswith(_SUBFORMAT_GUID_TAIL)
        elif chunk.name == b"fmt ":
            is_canonical = not any(body[WAVE_FORMAT_SIZE:])
        elif chunk.name in _PADDING_CHUNKS:
            is_canonical = not any(body)
        else:
            is_canonical = chunk.name in (b"PEAK", b"data") or (chunk.name, chunk.body_size) == (b"fact", 4)
        if not is_canonical:
            return False
    return True
