"""The search for the signatures of files and tags in an input, so that no tag is decoded and no file is missed.

A signature is a magic number and a pattern for the bytes after it. A file's is too long to occur in audio by chance.
This module does not import PyAV, so files can be classified without loading FFmpeg.
"""

import re
from collections.abc import Iterator

import numpy as np

from mixvox.audio.reading.input_bytes import InputBytes

SIGNATURE_BYTES = 64  # enough to match any signature
_SEARCH_READ_BYTES = 1 << 20
_PADDING_READ_BYTES = 4096

# Each container's magic number, with FFmpeg's name for the container and the pattern of the following bytes.
_CONTAINERS = {
    b"RIFF": ("wav", rb"....(?:WAVE|AVI )"),
    b"RIFX": ("wav", rb"....WAVE"),
    b"RF64": ("wav", rb"....WAVE"),
    b"BW64": ("wav", rb"....WAVE"),
    b"riff": ("w64", rb"\x2e\x91\xcf\x11"),
    b"FORM": ("aiff", rb"....(?:AIF[FC]|8SVX|16SV)"),
    b".snd": ("au", rb"\0\0..(?:....)\0\0\0"),
    b"NIST": ("nistsphere", rb"_1A\n"),
    b"caff": ("caf", rb"\0\x01\0\0"),
    b"Creative": ("voc", rb" Voice File"),
    b"fLaC": ("flac", rb"[\0\x80]\0\0\x22"),
    b"wvpk": ("wv", rb"....[\x02-\x10]\x04\0.....\0\0\0\0.....[\x08-\x0f\x18-\x1f\x28-\x2f\x38-\x3f]"),  # first block
    b"TTA1": ("tta", rb"[\x01\x02]\0.\0"),
    b"OggS": ("ogg", rb"\0\x02\0{8}"),  # a stream's first page
    b"#!AMR": ("amr", rb"(?:\n|-WB\n)"),
    b"FLV\x01": ("flv", rb".\0\0\0\x09"),
    b"\x1a\x45\xdf\xa3": ("matroska", rb".{1,8}\x42\x86"),
    b"\x30\x26\xb2\x75": ("asf", rb"\x8e\x66\xcf\x11"),
    b"ftyp": ("mov", rb"(?!avi[fs]|hei[cx]|mif1)"),  # MP4, excluding the image brands
}
_FILE_PATTERNS = {magic: pattern for magic, (_, pattern) in _CONTAINERS.items()}
_TAG_PATTERNS = {
    b"ID3": rb"[\x02-\x04]\0.[\0-\x7f]{4}",
    b"TAG": rb"",  # ID3v1, which only its position at the end of a file confirms
    b"APETAGEX": rb"",
    b"LYRICSBEGIN": rb"",
}
_TAG_CHUNK_PATTERNS = {b"LIST": rb"....(?:INFO|adtl)", b"id3 ": rb"....ID3", b"ID3 ": rb"....ID3"}
# Only in MP4 does the file start before the magic number: the size of the "ftyp" box precedes its name.
_MP4_MAGIC, _MP4_BOX_SIZE_PATTERN, _MP4_BOX_SIZE_BYTES = b"ftyp", rb"\0\0\0.", 4


def _compile_signatures(patterns: dict[bytes, bytes]) -> re.Pattern[bytes]:
    alternatives = (
        (_MP4_BOX_SIZE_PATTERN if magic == _MP4_MAGIC else b"") + re.escape(magic) + pattern
        for magic, pattern in patterns.items()
    )
    return re.compile(b"|".join(alternatives), re.DOTALL)


FILE_SIGNATURE = _compile_signatures(_FILE_PATTERNS)
TAG_SIGNATURE = _compile_signatures(_TAG_PATTERNS)
TAG_CHUNK_SIGNATURE = _compile_signatures(_TAG_CHUNK_PATTERNS)

# Elementary streams: sequences of codec frames with no file header or timestamps. Each frame starts with a sync word.
FRAME_SYNC_PATTERNS = {
    "aac": re.compile(rb"\xff[\xf0\xf1\xf8\xf9]"),
    "mp3": re.compile(rb"\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff][\0-\xef]"),
    "ac3": re.compile(rb"\x0b\x77"),
    "eac3": re.compile(rb"\x0b\x77"),
}
# MPEG transport and program streams. Each packet starts with a sync word, so reading can start at any packet.
_STREAM_SYNC_PATTERNS = {"mpegts": rb"(?:G.{187}){4}|(?:....G.{187}){4}", "mpeg": rb"\0\0\x01\xba"}
STREAM_FORMATS = frozenset(_STREAM_SYNC_PATTERNS)
SYNC_WORD_FORMATS = STREAM_FORMATS | frozenset(FRAME_SYNC_PATTERNS)  # all the formats with no file signature
# Formats made of named chunks, one of which holds all the samples and declares their size.
CHUNKED_FORMATS = frozenset({"wav", "w64", "aiff", "caf", "voc"})
_FORMATS_WITH_INLINE_TAGS = frozenset({"aac", "avi", "flv", "mpegts"})  # A tag before a frame starts no new file.

_METADATA_CHUNK_NAME = re.compile(rb"(?!data|SSND|mdat)[ -~]{4}")
_MIN_CHUNK_BYTES = 8
_WAVE64_GUID_TAIL = b"\x8c\xd1\x00\xc0\x4f\x8e\xdb\x8a"
_ID3V1_BYTES, _ID3V1_EXTENSION_BYTES = 128, 227
_ID3V2_HEADER_BYTES, _ID3V2_FOOTER_FLAG = 10, 0x10
_APE_HEADER_BYTES, _APE_HEADER_FLAG = 32, 1 << 29
_MAX_LYRICS3_BYTES = 1_000_000

# A regular expression is too slow to search a long recording. At any alignment, either bytes 0-1 or bytes 1-2 of a
# magic number are at an even offset, so a lookup table of 16-bit words finds the few offsets that need a full match.
_MAGIC_NUMBERS = [*_FILE_PATTERNS, *_TAG_PATTERNS, *_TAG_CHUNK_PATTERNS]
_IS_MAGIC_WORD = np.zeros(1 << 16, bool)
_IS_MAGIC_WORD[np.frombuffer(b"".join(magic[:2] + magic[1:3] for magic in _MAGIC_NUMBERS), "<u2")] = True
_ANY_MAGIC = re.compile(b"|".join(map(re.escape, _MAGIC_NUMBERS)))


def _find_candidates(source: InputBytes, start: int, stop: int) -> Iterator[tuple[int, bytes]]:
    """Yield each offset from `start` to `stop` at which a signature may start, with the `SIGNATURE_BYTES` there."""
    for offset in range(start, stop, _SEARCH_READ_BYTES):
        byte_count = min(_SEARCH_READ_BYTES, stop - offset)
        data = source.read(offset, byte_count + SIGNATURE_BYTES)
        words = np.frombuffer(data, "<u2", len(data) // 2)
        for word_index in np.flatnonzero(_IS_MAGIC_WORD.take(words)).tolist():
            if match := _ANY_MAGIC.match(data, 2 * word_index) or _ANY_MAGIC.match(data, 2 * word_index - 1):
                index = match.start() - (_MP4_BOX_SIZE_BYTES if match[0] == _MP4_MAGIC else 0)
                if 0 <= index < byte_count:
                    yield offset + index, data[index : index + SIGNATURE_BYTES]


def find_file_end(source: InputBytes, start: int, stop: int, format_name: str) -> int | None:
    """Return the offset from `start` to `stop` at which a file of `format_name` ends, or None if it ends later.

    A file ends at the next file's signature, at tags that precede another file or the end of the input, or at that end.
    """
    for offset, data in _find_candidates(source, start, stop):
        if FILE_SIGNATURE.match(data):
            return offset
        if TAG_SIGNATURE.match(data) or (format_name in CHUNKED_FORMATS and TAG_CHUNK_SIGNATURE.match(data)):
            tags_stop = skip_tags(source, offset)
            next_bytes = source.read(tags_stop, SIGNATURE_BYTES)
            precedes_file = FILE_SIGNATURE.match(next_bytes) or (
                format_name not in _FORMATS_WITH_INLINE_TAGS and identify_frame_format(next_bytes)
            )
            if tags_stop > offset and (precedes_file or not next_bytes):
                return offset
    return source.size if source.size is not None and source.size <= stop else None


def identify_container(head: bytes) -> str | None:
    """Return FFmpeg's name for the container whose signature or sync words start `head`, or None."""
    if not FILE_SIGNATURE.match(head):
        matches = (name for name, pattern in _STREAM_SYNC_PATTERNS.items() if re.match(pattern, head, re.DOTALL))
        return next(matches, None)
    magic = next((magic for magic in _CONTAINERS if head.startswith(magic)), _MP4_MAGIC)
    return "avi" if head[8:12] == b"AVI " else _CONTAINERS[magic][0]


def identify_frame_format(data: bytes) -> str | None:
    """Return FFmpeg's name for the elementary stream whose sync word starts `data`, or None."""
    return next((name for name, pattern in FRAME_SYNC_PATTERNS.items() if pattern.match(data)), None)


def skip_leading_tags(source: InputBytes) -> int:
    """Return the offset after any ID3v2 tags at the start. Tag editors prepend them to files of any format."""
    return skip_tags(source, 0, skip_chunks=False) if source.read(0, 3) == b"ID3" else 0


def skip_tags(source: InputBytes, start: int, *, skip_chunks: bool = True) -> int:
    """Return the offset after any tags and zero padding at `start`, and with `skip_chunks`, any metadata chunks."""
    offset = start
    while (data := source.read(offset, SIGNATURE_BYTES)) and not FILE_SIGNATURE.match(data):
        remaining_bytes = source.get_lookahead_limit(start) - offset
        size = (
            _measure_tag(source, offset, data)
            or (skip_chunks and _measure_chunk(data, remaining_bytes))
            or _measure_padding(source, offset)
        )
        if not 0 < size <= remaining_bytes or source.is_past_end(offset + size - 1):  # A pipe may end sooner.
            break
        offset += size
    return offset


def _measure_tag(source: InputBytes, offset: int, data: bytes) -> int:
    """Return the size in bytes of the ID3, APE or Lyrics3 tag at `offset`, which starts with `data`; or 0."""
    if not TAG_SIGNATURE.match(data):
        return 0
    if data.startswith(b"ID3"):
        has_footer = bool(data[5] & _ID3V2_FOOTER_FLAG)
        body_size = sum(byte << (7 * index) for index, byte in enumerate(reversed(data[6:10])))  # a syncsafe integer
        return body_size + _ID3V2_HEADER_BYTES * (2 if has_footer else 1)
    if data.startswith(b"APETAGEX"):
        is_header = int.from_bytes(data[20:24], "little") & _APE_HEADER_FLAG  # The footer has the same signature.
        return _APE_HEADER_BYTES + (int.from_bytes(data[12:16], "little") if is_header else 0)
    if data.startswith(b"LYRICS"):
        end_marker = re.search(rb"LYRICS(?:200|END)", source.read(offset, _MAX_LYRICS3_BYTES))
        return end_marker.end() if end_marker else 0
    return _ID3V1_EXTENSION_BYTES if data.startswith(b"TAG+") else _ID3V1_BYTES


def _measure_chunk(data: bytes, remaining_bytes: int) -> int:
    """Return the size in bytes of the metadata chunk or box that starts with `data`, or 0.

    The container is unknown, so each one's size field is tried, and the smallest size within `remaining_bytes` is used.
    """
    sizes = []
    if _METADATA_CHUNK_NAME.match(data):
        if data[8:16] == _WAVE64_GUID_TAIL:
            return int.from_bytes(data[16:24], "little")
        if data[4:8] == bytes(4) and any(data[8:12]) and not _METADATA_CHUNK_NAME.match(data, 8):
            sizes = [12 + int.from_bytes(data[4:12], "big")]  # CAF
        else:
            sizes = [8 + int.from_bytes(data[4:8], "little"), 8 + int.from_bytes(data[4:8], "big")]  # WAV and AIFF
    elif _METADATA_CHUNK_NAME.match(data, 4):
        sizes = [int.from_bytes(data[:4], "big")]  # MP4
    valid_sizes = [size for size in sizes if _MIN_CHUNK_BYTES <= size <= remaining_bytes]
    truncated_size = remaining_bytes if TAG_CHUNK_SIGNATURE.match(data) else 0
    return min(valid_sizes, default=truncated_size)


def _measure_padding(source: InputBytes, offset: int) -> int:
    """Return a number of zero bytes at `offset` to skip. It excludes the leading zeros of an MP4 file's first box."""
    data = source.read(offset, _PADDING_READ_BYTES)
    zero_count = len(data) - len(data.lstrip(b"\0"))
    if zero_count == len(data) and not source.is_past_end(offset + zero_count):
        return zero_count - _MP4_BOX_SIZE_BYTES
    mp4_start = zero_count - _MP4_BOX_SIZE_BYTES + 1
    precedes_mp4 = mp4_start > 0 and FILE_SIGNATURE.match(source.read(offset + mp4_start, SIGNATURE_BYTES))
    return mp4_start if precedes_mp4 else zero_count
