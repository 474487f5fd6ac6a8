"""One of the files that were concatenated to form an input. Most inputs consist of exactly one."""

from contextlib import closing, suppress

import av

from mixvox.audio.containers.base import MalformedError, wrap_bytes
from mixvox.audio.containers.pcm_header import PcmHeader, is_placeholder_size, parse_pcm_header
from mixvox.audio.contents import Contents, read_contents
from mixvox.audio.raw_formats import RawFormat
from mixvox.audio.reading import headers, signatures
from mixvox.audio.reading.demuxer import Demuxer, probe_audio
from mixvox.audio.reading.input_bytes import InputBytes, InputWindow
from mixvox.audio.reading.opening import configure_decoder, open_demuxer, open_raw_demuxer
from mixvox.audio.reading.signatures import CHUNKED_FORMATS, FRAME_SYNC_PATTERNS, SIGNATURE_BYTES, STREAM_FORMATS
from mixvox.audio.sample_formats import get_pcm_frame_size

# Codecs with fixed-size blocks. Any sequence of whole blocks decodes, with no help from the container.
_BLOCK_CODEC_PREFIXES = ("pcm_", "adpcm_", "gsm", "g72")
_MIN_UNDECLARED_SAMPLE_BYTES = 16  # Fewer bytes after the declared samples are padding or a newline.


class ConcatenatedFile:
    """The file at `start_offset` of an input, with a demuxer and a decoder for one audio track. Close it after use.

    This class describes the file, and `PacketReader` reads its audio.
    """

    def __init__(
        self, source: InputBytes, start_offset: int, track_index: int, raw_format: RawFormat | None = None
    ) -> None:
        self.source, self.start_offset, self.track_index = source, start_offset, track_index
        self.head = source.read(start_offset, headers.HEAD_BYTES)
        self.is_raw = raw_format is not None
        self.pcm_header: PcmHeader | None = None
        self.left_shift = 0  # in bits, to apply to each decoded sample
        self.has_non_audio_tail = False
        self.demuxer = open_raw_demuxer(source, raw_format) if raw_format else self._open_with_header()
        try:
            self.decoder = configure_decoder(self.demuxer, track_index, self.head, self.pcm_header)
            self.pcm_frame_size = get_pcm_frame_size(self.decoder.name, self.decoder.channels)  # 0 unless PCM
            if self.pcm_header and self.pcm_frame_size:
                headers.check_sample_layout(self.pcm_header, self.pcm_frame_size, self.decoder.channels)
        except BaseException:
            self.close()
            raise
        self.format, self.track_count = self.demuxer.format, len(self.demuxer.tracks)
        self.stream = self.demuxer.tracks[track_index]
        self.time_base = float(self.stream.time_base or 0)
        self.declared_seconds = self._get_declared_seconds()
        self.start_delay_seconds = self._compute_start_delay()
        self.has_block_codec = self.decoder.name.startswith(_BLOCK_CODEC_PREFIXES)

    def close(self) -> None:
        self.demuxer.close()

    @property
    def container(self) -> av.container.InputContainer:
        return self.demuxer.container

    @property
    def end_offset(self) -> int | None:
        """The offset of the tags or the file that follow this one. In a pipe it is None until reading reaches it."""
        return self.demuxer.window.end_offset

    def read_at(self, relative_offset: int, byte_count: int) -> bytes:
        """Return `byte_count` bytes of the input, from `relative_offset` bytes after the start of this file."""
        return self.source.read(self.start_offset + relative_offset, byte_count)

    def reopen_demuxer(self, start_offset: int, end_offset: int) -> None:
        """Replace the demuxer with one for a range of the input. After an `av.FFmpegError`, the old one remains."""
        new_demuxer = Demuxer(InputWindow(self.source, start_offset, end_offset), self.format)
        old_demuxer, self.demuxer = self.demuxer, new_demuxer
        old_demuxer.close()

    def read_contents(self) -> Contents:
        """Return the tags, chapters and other streams. This is valid only for the first file of an input."""
        if not (self.is_raw or self.source.is_pipe) and self.end_offset is not None:
            tag_byte_count = self.count_tag_bytes()
            # The main demuxer's window excludes the tags before and after the file, so a second demuxer reads those.
            if self.start_offset or tag_byte_count:
                window = InputWindow(self.source, 0, self.end_offset + tag_byte_count)
                with suppress(av.FFmpegError, IndexError), closing(Demuxer(window, self.format)) as tag_demuxer:
                    return read_contents(tag_demuxer.container, self.track_index, self.head)
        return read_contents(self.container, self.track_index, self.head)

    def count_tag_bytes(self) -> int:
        """Return the total size of the tags and padding at `end_offset`."""
        end_offset = self.end_offset or 0
        return signatures.skip_tags(self.source, end_offset) - end_offset

    def find_samples_stop(self) -> int:
        """Return the input offset at which `PacketReader` will stop reading samples. This requires a `pcm_header`."""
        assert self.pcm_header is not None and self.end_offset is not None
        data_size = self.pcm_header.data_size
        if data_size is None or not (self.format in CHUNKED_FORMATS or self.has_non_audio_tail):
            return self.end_offset
        declared_stop = self.start_offset + self.pcm_header.data_offset + data_size
        is_stale = self.has_block_codec and self.has_undeclared_samples(declared_stop, is_placeholder_size(data_size))
        return self.end_offset if is_stale else min(declared_stop, self.end_offset)

    def has_undeclared_samples(self, declared_stop: int, is_placeholder: bool) -> bool:
        """Return whether more samples follow `declared_stop`, the input offset at which the header says they end.

        They do if the header is stale, as after a recorder's crash, or if its size `is_placeholder`.
        """
        window = self.demuxer.window
        if self.has_non_audio_tail:
            return False
        if len(window.read_at(declared_stop, _MIN_UNDECLARED_SAMPLE_BYTES)) < _MIN_UNDECLARED_SAMPLE_BYTES:
            return False
        if is_placeholder and not any(window.read_at(declared_stop, SIGNATURE_BYTES)):
            return True  # These zeros are silence, not padding.
        for offset in (declared_stop, declared_stop + 1):  # A chunk of odd size may be followed by a pad byte.
            tags_stop = signatures.skip_tags(self.source, offset)
            if (
                window.is_past_end(tags_stop + _MIN_UNDECLARED_SAMPLE_BYTES)
                or signatures.TAG_CHUNK_SIGNATURE.match(window.read_at(offset, SIGNATURE_BYTES))
                or self._is_stream_start(tags_stop)
            ):
                return False
        return True

    def _is_stream_start(self, offset: int) -> bool:
        """Return whether an elementary stream, or an MPEG transport or program stream, starts at `offset`."""
        has_sync_word = signatures.identify_frame_format(self.source.read(offset, SIGNATURE_BYTES))
        parameters = probe_audio(self.demuxer.window.read_at, offset)
        expected_formats = FRAME_SYNC_PATTERNS if has_sync_word else STREAM_FORMATS
        return parameters is not None and parameters.format in expected_formats

    def _open_with_header(self) -> Demuxer:
        """Parse any PCM header, set the attributes that depend on it, and return a demuxer."""
        source = self.source
        if source.is_pipe:  # Reading ahead would block. A pipe is streamed only if `head` contains its whole header.
            read, size = wrap_bytes(self.head), len(self.head)
        else:
            read, size = self.read_at, (source.size or 0) - self.start_offset
        with suppress(MalformedError):  # FFmpeg may still read the file, or report a more specific error.
            self.pcm_header = parse_pcm_header(read)
        patched_header, self.left_shift = headers.compute_header_correction(self.pcm_header, read, self.head, size)
        if self.pcm_header and not source.is_pipe:
            self.has_non_audio_tail = headers.has_non_audio_tail(self.pcm_header, read, size)
        return open_demuxer(
            source, self.start_offset, self.head, self.pcm_header, patched_header, self.has_non_audio_tail
        )

    def _get_declared_seconds(self) -> float:
        """Return the track's duration according to the container, or 0 if that is unknown."""
        if self.stream.duration:
            return self.stream.duration * self.time_base
        return (self.container.duration or 0) / av.time_base if len(self.container.streams) == 1 else 0

    def _compute_start_delay(self) -> float:
        """Return the seconds from the start of the earliest audio track to the start of this one."""
        start_seconds = {
            track.index: float(track.start_time * (track.time_base or 0))
            for track in self.demuxer.tracks
            if track.start_time is not None
        }
        if self.stream.index not in start_seconds:
            return 0
        return start_seconds[self.stream.index] - min(start_seconds.values())
