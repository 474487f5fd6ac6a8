"""Creation of the demuxer and the decoder for the file that starts at an offset of the input.

The demuxer's window ends where that file does. Otherwise FFmpeg would skip a following file or tag, or decode it as
part of this one.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import av

from mixvox.audio.containers.pcm_header import WAVE_PCM_TAGS, PcmHeader
from mixvox.audio.raw_formats import RawFormat
from mixvox.audio.reading import headers, signatures
from mixvox.audio.reading.demuxer import Demuxer
from mixvox.audio.reading.input_bytes import InputBytes, InputWindow
from mixvox.audio.reading.signatures import CHUNKED_FORMATS, FILE_SIGNATURE, STREAM_FORMATS
from mixvox.errors import MixvoxError, NotAudioError

_MAX_NESTED_SIGNATURE_COUNT = 64
# Each packet takes the GIL from the encoding threads, so a PCM file over this size is read in large packets.
LARGE_FILE_BYTES = 1 << 24
_LARGE_PACKET_OPTIONS = {"max_size": "65536"}
_NO_CODEC_PROBE_OPTIONS = {"max_probe_packets": "1"}
# The sync words of DTS, in its 14-bit and 16-bit forms and both byte orders, and of IEC 61937 (S/PDIF) bursts.
_SURROUND_SYNC = re.compile(rb"\xff\x1f\0\xe8|\x1f\xff\xe8\0|\xfe\x7f\x01\x80|\x7f\xfe\x80\x01|\x72\xf8\x1f\x4e")


def open_raw_demuxer(source: InputBytes, raw_format: RawFormat) -> Demuxer:
    """Return a demuxer that reads all of `source` as `raw_format`."""
    try:
        return Demuxer(InputWindow(source, 0, source.size), *raw_format.select_demuxer())
    except av.FFmpegError as error:
        raise MixvoxError(f"the file cannot be read as raw {raw_format.codec} ({error.strerror})") from error


def open_demuxer(
    source: InputBytes,
    start_offset: int,
    head: bytes,
    header: PcmHeader | None,
    patched_header: bytes,
    has_non_audio_tail: bool,
) -> Demuxer:
    """Return a demuxer for the file at `start_offset`, whose first bytes are `head`.

    FFmpeg reads `patched_header` instead of the file's own. `has_non_audio_tail` is whether the bytes after the
    samples that `header` declares are known not to be audio.
    """
    # In two cases FFmpeg must not read past the declared samples. In WAV it searches for more chunks, which would
    # consume a pipe that continues with more samples. In a format without chunks, it decodes any tail as samples.
    read_limit = None
    if header and header.data_size and (source.is_pipe or (has_non_audio_tail and not header.chunk_format)):
        read_limit = start_offset + header.data_offset + header.data_size

    def open_until(end_offset: int | None) -> Demuxer:
        create_window = partial(
            InputWindow,
            source,
            start_offset,
            end_offset,
            find_end=partial(signatures.find_file_end, source, format_name="wav"),  # No other container is streamed.
            patched_header=patched_header,
            read_limit=read_limit,
            allows_short_reads=header is not None,
        )
        is_large = not source.is_pipe and end_offset is not None and end_offset - start_offset > LARGE_FILE_BYTES
        with suppress(av.FFmpegError):
            if _is_certainly_pcm_wav(head, header):
                options = _NO_CODEC_PROBE_OPTIONS | (_LARGE_PACKET_OPTIONS if is_large else {})
                return Demuxer(create_window(), "wav", options)
            return Demuxer(create_window())
        with suppress(av.FFmpegError):  # FFmpeg cannot detect a stream of only a few frames.
            if frame_format := signatures.identify_frame_format(head):
                return Demuxer(create_window(), frame_format)
        raise headers.create_open_error(head, header)

    if source.is_pipe or source.size is None:
        return open_until(None)
    if FILE_SIGNATURE.match(head):
        format_name = signatures.identify_container(head) or ""
        return _open_container(source, start_offset, source.size, format_name, open_until)
    demuxer = open_until(source.size)  # This precedes the search for the end, to reject a large non-audio file quickly.
    if not demuxer.tracks or (first_packet := demuxer.peek_first_packet()) is None:
        return demuxer
    search_offset = demuxer.get_packet_offset(first_packet) + 1
    if (end_offset := signatures.find_file_end(source, search_offset, source.size, demuxer.format)) == source.size:
        return demuxer
    demuxer.close()
    return open_until(end_offset)


def _is_certainly_pcm_wav(head: bytes, header: PcmHeader | None) -> bool:
    """Return whether FFmpeg's codec probe, which dominates the time to open a short file, can be skipped.

    The probe detects DTS and Dolby streams that are labelled as PCM. They may start after digital silence.
    """
    if not (header and head.startswith(b"RIFF") and header.format_tag in WAVE_PCM_TAGS):
        return False
    sample_bytes = head[header.data_offset :]
    return any(sample_bytes[: len(sample_bytes) // 2]) and not _SURROUND_SYNC.search(sample_bytes)


def _open_container(
    source: InputBytes, start_offset: int, input_size: int, format_name: str, open_until: Callable[[int], Demuxer]
) -> Demuxer:
    """Return a demuxer whose window ends at the first signature after the file's first packet.

    An earlier signature is part of the file's header: an Ogg FLAC header, for example, contains FLAC's signature.
    """
    end_offset = start_offset
    for _ in range(_MAX_NESTED_SIGNATURE_COUNT):
        end_offset = signatures.find_file_end(source, end_offset + 1, input_size, format_name) or input_size
        if end_offset == input_size or format_name in CHUNKED_FORMATS:
            break
        with suppress(MixvoxError):
            demuxer = open_until(end_offset)
            if (first_packet := demuxer.peek_first_packet()) and not first_packet.is_corrupt:
                return demuxer
            demuxer.close()
    return open_until(end_offset)


def configure_decoder(
    demuxer: Demuxer, track_index: int, head: bytes, header: PcmHeader | None
) -> av.AudioCodecContext:
    """Return the decoder of one audio track, or raise a `MixvoxError` that says why it has none."""
    if not demuxer.tracks:
        is_media_file = FILE_SIGNATURE.match(head) or demuxer.container.streams.video
        raise NotAudioError("the file has no audio stream") if is_media_file else headers.create_open_error(head)
    if track_index >= len(demuxer.tracks):
        raise MixvoxError(f"the file has no audio track {track_index + 1}; its track count is {len(demuxer.tracks)}")
    decoder = demuxer.tracks[track_index].codec_context
    if decoder is None:
        if header and isinstance(header.format_tag, str):
            raise headers.create_unsupported_codec_error(header.format_tag)
        raise headers.create_unsupported_codec_error(_parse_codec_name(demuxer, track_index))
    if not (decoder.sample_rate and decoder.channels) and demuxer.format not in STREAM_FORMATS:
        if track_index:
            raise MixvoxError(f"the header is damaged: audio track {track_index + 1} has no sample rate or channels")
        raise headers.create_open_error(head, header)
    if decoder.codec.lossless:  # By default, FFmpeg accepts frames whose checksum is wrong.
        decoder.options = {"err_detect": "crccheck+explode"}
    if (demuxer.format, decoder.name) == ("caf", "alac"):  # FFmpeg would trim the short last packet as if it were full.
        decoder.flags2 |= av.codec.context.Flags2.skip_manual
    return decoder


def _parse_codec_name(demuxer: Demuxer, track_index: int) -> str:
    """Return the codec name of a track that has no decoder. PyAV exposes it only in FFmpeg's text dump of the file."""
    log_level = av.logging.get_level()
    av.logging.set_level(av.logging.INFO)
    try:
        matches = re.findall(r"Audio: (?:none \(([^)]+)|([^,\n]+))", demuxer.container.dumps_format())
    finally:
        av.logging.set_level(log_level)
    return "".join(matches[track_index]) if track_index < len(matches) else "unknown"
