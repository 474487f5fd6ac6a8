"""What the header of a WAV, Wave64, AIFF, CAF, AU or SPHERE file declares about its samples, which are contiguous.

The reader uses this as an independent check of FFmpeg. The writer uses it to update a stored header's size fields.
"""

import re
import struct
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mixvox.audio.containers.base import MalformedError, ReadAt, unpack_fields
from mixvox.audio.containers.chunks import CHUNK_FORMATS, Chunk, ChunkFormat

# A program that writes to a pipe cannot know the data size, and declares about 2 or 4 GiB.
PLACEHOLDER_SIZES = range(0x7F000000, 0x80000100), range(0xFFFF0000, 1 << 32)
WAVE_PCM, WAVE_FLOAT, WAVE_ALAW, WAVE_MULAW, WAVE_EXTENSIBLE = 1, 3, 6, 7, 0xFFFE  # format tags
WAVE_PCM_TAGS = WAVE_PCM, WAVE_FLOAT, WAVE_ALAW, WAVE_MULAW
WAVE_FORMAT_SIZE, _WAVE_EXTENSIBLE_FORMAT_SIZE = 16, 40  # the minimum sizes of the body of a "fmt " chunk
_AIFC_COMMON_SIZE = 22  # the minimum size of the body of a "COMM" chunk that names a codec
_AIFF_SOUND_PREFIX_SIZE = 8  # the offset and block size fields before the samples
_CAF_DATA_PREFIX_SIZE = 4  # the edit count before the samples
_CAF_FLOAT_FLAG = 1
_UNKNOWN_SIZE = 0xFFFFFFFF
_MAX_SPHERE_HEADER_BYTES = 1 << 20


class Field(NamedTuple):
    """The location of an integer in a header. The stored value is `quantity` plus `bias`."""

    quantity: Literal["file_size", "data_size", "frame_count", "valid_bits"]
    offset: int
    struct_format: str
    bias: int = 0


@dataclass
class PcmHeader:
    chunk_format: ChunkFormat | None = None  # None for AU and SPHERE, which have no chunks
    data_offset: int = 0  # of the first sample
    data_size: int | None = None  # in bytes, or None if the header declares it unknown
    channels: int = 0  # This and the next two are 0 if the header does not declare them.
    frame_size: int = 0  # in bytes
    valid_bits: int = 0  # of an integer sample
    format_tag: int | str = 0  # the codec's number in WAV and AU, or its name in the other formats
    is_extensible: bool = False
    file_size: int | None = None
    fields: list[Field] = field(default_factory=list)  # those that `patch_fields` can update

    @property
    def padding_bits(self) -> int:
        """The number of bits in an integer sample that are not valid bits."""
        is_declared = self.channels and self.frame_size and self.valid_bits
        return max(8 * (self.frame_size // self.channels) - self.valid_bits, 0) if is_declared else 0

    def count_padding_bytes(self, size: int) -> int:
        """Return the number of bytes that must follow `size` bytes to align the next chunk."""
        return -size % self.chunk_format.alignment if self.chunk_format else 0

    def patch_fields(self, header_bytes: bytes, **quantities: int) -> bytes:
        """Return `header_bytes` with `quantities` written to their fields. A 32-bit field saturates at all ones."""
        patched = bytearray(header_bytes)
        for quantity, offset, struct_format, bias in self.fields:
            if quantity in quantities and offset + struct.calcsize(struct_format) <= len(patched):
                value = quantities[quantity] + bias
                is_32_bit = "I" in struct_format
                struct.pack_into(struct_format, patched, offset, min(value, _UNKNOWN_SIZE) if is_32_bit else value)
        if header_bytes.startswith(b"NIST") and "frame_count" in quantities:  # SPHERE's header is fixed-size text.
            text = re.sub(rb"sample_count -i \d+", b"sample_count -i %d" % quantities["frame_count"], header_bytes)
            return text.ljust(len(header_bytes))[: len(header_bytes)]
        return bytes(patched)


def is_placeholder_size(data_size: int) -> bool:
    """Return whether `data_size` is a value that programs declare when they do not know the true size."""
    return any(data_size in size_range for size_range in PLACEHOLDER_SIZES)


def parse_pcm_header(read: ReadAt) -> PcmHeader | None:
    """Return the header of a file, or None if it has none of the six formats."""
    signature = read(0, 12)
    if signature.startswith(b".snd"):
        return _parse_au_header(read)
    if signature.startswith(b"NIST_1A"):
        return _parse_sphere_header(read)
    if signature[:4] not in CHUNK_FORMATS or signature[8:] in (b"AVI ", b"8SVX", b"16SV"):
        return None
    chunk_format = CHUNK_FORMATS[signature[:4]]
    header = PcmHeader(chunk_format)
    if signature.startswith((b"RIF", b"FORM", b"riff")):  # The whole file is one chunk, which declares its size.
        size_field_offset, bias = chunk_format.name_size, chunk_format.size_bias - chunk_format.header_size
        header.fields.append(Field("file_size", size_field_offset, chunk_format.size_format, bias))
        header.file_size = unpack_fields(read, size_field_offset, chunk_format.size_format)[0] - bias
    parse_chunk = {b"FORM": _parse_aiff_chunk, b"caff": _parse_caf_chunk}.get(signature[:4], _parse_wave_chunk)
    for chunk in chunk_format.walk_chunks(read, chunk_format.first_chunk_offset):
        parse_chunk(header, chunk_format, read, chunk)
        if header.data_offset:
            return header
    raise MalformedError("no chunk of samples")


def _parse_wave_chunk(header: PcmHeader, chunk_format: ChunkFormat, read: ReadAt, chunk: Chunk) -> None:
    """Update `header` from one chunk of a WAV, RF64 or Wave64 file."""
    body_start = chunk.body_start
    if chunk.name == b"ds64":
        riff_size, header.data_size = unpack_fields(read, body_start, "<qq")
        header.file_size = riff_size + chunk_format.header_size
        header.fields += [
            Field("file_size", body_start, "<Q", bias=-8),
            Field("data_size", body_start + 8, "<Q"),
            Field("frame_count", body_start + 16, "<Q"),
        ]
    elif chunk.name == b"fmt " and chunk.body_size >= WAVE_FORMAT_SIZE:
        _parse_wave_format(header, chunk_format.byte_order, read, chunk)
    elif chunk.name == b"fact" and chunk.body_size >= 4:
        header.fields.append(Field("frame_count", body_start, f"{chunk_format.byte_order}I"))
    elif chunk.name == b"data" and header.data_size is not None:  # RF64 has already declared the size, in "ds64".
        header.data_offset, header.data_size = body_start, header.data_size if header.data_size >= 0 else None
    elif chunk.name == b"data":
        _set_data_range(header, chunk_format, chunk, prefix_size=0)


def _parse_wave_format(header: PcmHeader, byte_order: str, read: ReadAt, chunk: Chunk) -> None:
    """Update `header` from a "fmt " chunk."""
    values = unpack_fields(read, chunk.body_start, f"{byte_order}HHIIHH")
    header.format_tag, header.channels, sample_rate, byte_rate, block_align, bit_depth = values
    # Some programs write a wrong block alignment, which is too small or which the byte rate contradicts.
    packed_size = _compute_packed_frame_size(header.channels, bit_depth)
    is_block_align_wrong = block_align < packed_size or byte_rate == sample_rate * packed_size
    header.frame_size = packed_size if is_block_align_wrong else block_align
    bit_depth_fields = [Field("valid_bits", chunk.body_start + 14, f"{byte_order}H")]
    if header.format_tag == WAVE_EXTENSIBLE and chunk.body_size >= _WAVE_EXTENSIBLE_FORMAT_SIZE:
        valid_bits_offset = chunk.body_start + 18
        valid_bits, header.format_tag = unpack_fields(read, valid_bits_offset, f"{byte_order}H4xI")
        header.is_extensible, bit_depth = True, valid_bits or bit_depth
        bit_depth_fields.append(Field("valid_bits", valid_bits_offset, f"{byte_order}H"))
    if header.format_tag == WAVE_PCM:
        header.valid_bits = bit_depth
        header.fields += bit_depth_fields


def _parse_aiff_chunk(header: PcmHeader, chunk_format: ChunkFormat, read: ReadAt, chunk: Chunk) -> None:
    """Update `header` from one chunk of an AIFF or AIFF-C file."""
    if chunk.name == b"COMM":
        header.channels, bit_depth = unpack_fields(read, chunk.body_start, ">H4xH")
        names_codec = chunk.body_size >= _AIFC_COMMON_SIZE
        header.format_tag = read(chunk.body_start + 18, 4).decode("latin-1") if names_codec else "NONE"
        if header.format_tag in ("NONE", "twos", "sowt"):  # integer PCM
            header.valid_bits, header.frame_size = bit_depth, _compute_packed_frame_size(header.channels, bit_depth)
        header.fields.append(Field("frame_count", chunk.body_start + 2, ">I"))
    elif chunk.name == b"SSND":
        (samples_offset,) = unpack_fields(read, chunk.body_start, ">I")
        _set_data_range(header, chunk_format, chunk, _AIFF_SOUND_PREFIX_SIZE + samples_offset)


def _parse_caf_chunk(header: PcmHeader, chunk_format: ChunkFormat, read: ReadAt, chunk: Chunk) -> None:
    """Update `header` from one chunk of a CAF file."""
    if chunk.name == b"desc":
        values = unpack_fields(read, chunk.body_start, ">8x4sII4xII")
        codec, flags, header.frame_size, header.channels, bit_depth = values
        header.format_tag = codec.decode("latin-1")
        if codec == b"lpcm" and not flags & _CAF_FLOAT_FLAG:
            header.valid_bits = bit_depth
            header.fields.append(Field("valid_bits", chunk.body_start + 28, ">I"))
    elif chunk.name == b"data":
        _set_data_range(header, chunk_format, chunk, _CAF_DATA_PREFIX_SIZE)


def _set_data_range(header: PcmHeader, chunk_format: ChunkFormat, chunk: Chunk, prefix_size: int) -> None:
    """Update `header` from the `chunk` whose body holds `prefix_size` bytes and then the samples."""
    header.data_offset = chunk.body_start + prefix_size
    is_size_unknown = chunk.body_size in (-1, _UNKNOWN_SIZE)
    header.data_size = None if is_size_unknown else max(chunk.body_size - prefix_size, 0)
    size_field_offset, bias = chunk.start + chunk_format.name_size, prefix_size + chunk_format.size_bias
    header.fields.append(Field("data_size", size_field_offset, chunk_format.size_format, bias))


def _compute_packed_frame_size(channels: int, bit_depth: int) -> int:
    return channels * ((bit_depth + 7) // 8)


def _parse_au_header(read: ReadAt) -> PcmHeader:
    data_offset, data_size, codec_number, channels = unpack_fields(read, 4, ">III4xI")
    return PcmHeader(
        data_offset=data_offset,
        data_size=None if data_size == _UNKNOWN_SIZE else data_size,
        channels=channels,
        format_tag=codec_number,
        fields=[Field("data_size", 8, ">I")],
    )


def _parse_sphere_header(read: ReadAt) -> PcmHeader:
    match = re.match(rb"NIST_1A\s+(\d{1,7})\s", read(0, 20))
    if not match or (header_size := int(match[1])) > _MAX_SPHERE_HEADER_BYTES:
        raise MalformedError
    values = dict(re.findall(r"^(\w+) -(?:i|s\d+) (\S+)", read(0, header_size).decode("latin-1"), re.MULTILINE))

    def parse_integer(name: str) -> int:
        return int(values[name]) if re.fullmatch(r"[0-9]{1,18}", values.get(name, "")) else 0

    channels = parse_integer("channel_count")
    frame_size = channels * parse_integer("sample_n_bytes")
    return PcmHeader(
        data_offset=header_size,
        data_size=parse_integer("sample_count") * frame_size or None,
        channels=channels,
        frame_size=frame_size,
        format_tag=values.get("sample_coding", "pcm"),
    )
