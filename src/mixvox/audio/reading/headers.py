"""Corrections for the headers that FFmpeg misreads, and specific errors for the files that it rejects.

Throughout, `head` is the first `HEAD_BYTES` of a file, and `size` is the number of its bytes that `read` can supply.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from mixvox.arrays import Array
from mixvox.audio.containers.base import ReadAt, read_range
from mixvox.audio.containers.pcm_header import PcmHeader
from mixvox.audio.non_audio import ARCHIVE_SIGNATURE, is_non_audio
from mixvox.audio.reading.signatures import FILE_SIGNATURE
from mixvox.audio.suffixes import MXV_MAGIC
from mixvox.errors import MixvoxError, NotAudioError

HEAD_BYTES = 8192
_PROVISIONAL_DATA_BYTES = 4096
_MIN_TEXT_BYTES = 8
_MAX_TRAILING_CHUNK_COUNT = 1000
_SAMPLES_PER_READ = 1 << 18
# FFmpeg decodes these codecs to noise or distortion, with no error. libsndfile's G.72x deviates from the standard, and
# its AU files are recognised by their 24-byte header.
_MISDECODED_WAVE_CODECS = {0x40: "libsndfile's G.721", 0x38: "NMS ADPCM"}  # keyed by format tag
_MISDECODED_AU_HEADER = re.compile(rb"\.snd\0\0\0\x18....\0\0\0[\x17\x19\x1a]", re.DOTALL)


class HeaderCorrection(NamedTuple):
    patched_header: bytes = b""  # what FFmpeg reads instead of the file's first bytes
    left_shift: int = 0  # in bits, to apply to each decoded sample


def compute_header_correction(header: PcmHeader | None, read: ReadAt, head: bytes, size: int) -> HeaderCorrection:
    """Return the correction with which FFmpeg reads all of a file's samples at their true level.

    Raise `MixvoxError` if FFmpeg would decode the file incorrectly.
    """
    if header is None:
        return HeaderCorrection()
    if head.startswith(b"RIF") and (codec := _MISDECODED_WAVE_CODECS.get(int(header.format_tag))):
        raise create_unsupported_codec_error(codec)
    if _MISDECODED_AU_HEADER.match(head):
        raise create_unsupported_codec_error("libsndfile's G.721 or G.723")
    field_values, left_shift = {}, None
    if not header.data_size and head.startswith((b"RF64", b"BW64", b"riff", b"FORM")) and size > header.data_offset:
        # The recorder never finalised the header, so FFmpeg would read no packet. With a provisional size it reads
        # one, and the packet reader then handles the rest as it does for any stale header.
        data_size = min(size - header.data_offset, _PROVISIONAL_DATA_BYTES)
        field_values = {"data_size": data_size, "file_size": header.data_offset + data_size}
    if header.padding_bits >= 8 and (left_shift := _find_left_shift(header, read, size)) is not None:
        field_values["valid_bits"] = header.valid_bits + header.padding_bits  # FFmpeg uses it as the sample size.
    if not field_values:
        return HeaderCorrection()
    patched_header = header.patch_fields(read_range(read, 0, header.data_offset), **field_values)
    return HeaderCorrection(patched_header, left_shift or 0)


def _find_left_shift(header: PcmHeader, read: ReadAt, size: int) -> int | None:
    """Return the shift that aligns the valid bits with each sample's top bit, or None if the samples are not integers.

    The formats specify that alignment, but arecord puts 24 valid bits at the bottom of 32, so the samples are tested.
    """
    if not header.chunk_format or header.chunk_format.byte_order == ">":
        return 0
    sample_size, padding_size = header.frame_size // header.channels, header.padding_bits // 8
    stop, may_be_high_aligned = min(size, header.data_offset + (header.data_size or size)), True
    for bottom_bytes, top_bytes, sign_extension in _read_padding_candidates(header, read, stop):
        may_be_high_aligned &= not bottom_bytes.any()
        may_be_low_aligned = ((top_bytes == sign_extension) | (top_bytes == 0)).all()
        if not may_be_low_aligned:
            return 0 if may_be_high_aligned or header.is_extensible else None
    is_from_arecord = not header.is_extensible and (header.valid_bits, sample_size) == (24, 4)
    return 8 * padding_size if is_from_arecord or not may_be_high_aligned else 0


def is_sign_extended(header: PcmHeader, read: ReadAt, samples_stop: int) -> bool:
    """Return whether the padding of low-aligned samples repeats their sign. Some programs write zeros instead."""
    candidates = _read_padding_candidates(header, read, samples_stop)
    return all((top_bytes == sign_extension).all() for _, top_bytes, sign_extension in candidates)


def _read_padding_candidates(header: PcmHeader, read: ReadAt, stop: int) -> Iterator[tuple[Array, Array, Array]]:
    """Yield each sample's bottom and top bytes, of which either may be padding, and its sign if the top ones are."""
    sample_size, padding_size = header.frame_size // header.channels, header.padding_bits // 8
    read_size = _SAMPLES_PER_READ * sample_size
    for offset in range(header.data_offset, stop, read_size):
        data = read(offset, min(read_size, stop - offset))
        samples = np.frombuffer(data, np.int8, len(data) - len(data) % sample_size).reshape(-1, sample_size)
        yield samples[:, :padding_size], samples[:, -padding_size:], samples[:, -padding_size - 1, None] >> 7


def has_non_audio_tail(header: PcmHeader, read: ReadAt, size: int) -> bool:
    """Return whether the bytes after the declared samples are certainly not more samples, as a stale header leaves."""
    if not header.data_size or (samples_stop := header.data_offset + header.data_size) >= size:
        return False
    tail_offset = samples_stop + header.count_padding_bytes(header.data_size)
    tail = read(tail_offset, HEAD_BYTES)
    if not FILE_SIGNATURE.match(tail) and len(tail) >= _MIN_TEXT_BYTES and is_non_audio(tail):
        return True
    if header.chunk_format and any(tail[:4]):  # Chunks with any names count if they end exactly where the file does.
        for chunk in islice(header.chunk_format.walk_chunks(read, tail_offset), _MAX_TRAILING_CHUNK_COUNT):
            if (header.file_size or size) in (chunk.stop, chunk.body_start + chunk.body_size):
                return any(chunk.name)
    return False


def check_sample_layout(header: PcmHeader, frame_size: int, channels: int) -> None:
    """Raise `MixvoxError` if FFmpeg's `frame_size` in bytes or its `channels` contradicts `header`.

    Verification reads an original through FFmpeg too, so only this independent check can detect such a misreading.
    """
    if header.frame_size and (header.frame_size, header.channels) != (frame_size, channels):
        raise MixvoxError(
            f"the header declares {header.channels} channels in frames of {header.frame_size} bytes, but the sample "
            f"format implies {channels} in {frame_size}; convert the file with the program that wrote it"
        )


def create_unsupported_codec_error(codec: str) -> MixvoxError:
    return MixvoxError(f"FFmpeg cannot decode the codec ({codec}); convert the file with the program that wrote it")


def create_open_error(head: bytes, header: PcmHeader | None = None) -> MixvoxError:
    """Return the error that best explains why a file cannot be opened as audio."""
    if head.startswith(MXV_MAGIC):
        return NotAudioError("the input is already a .mxv file")
    if ARCHIVE_SIGNATURE.match(head):
        return NotAudioError("not audio, but an archive; unpack it first")
    if not FILE_SIGNATURE.match(head):
        return NotAudioError("not audio in a format that mixvox reads" if head else "the file is empty")
    if header and isinstance(header.format_tag, str):
        return MixvoxError(f"the header is damaged, or FFmpeg cannot decode the codec ({header.format_tag})")
    return MixvoxError("the header or index is damaged or missing")
