"""Reading audio files of other formats through PyAV. A reader returns all of the audio, or raises an error."""

import os
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from itertools import groupby

import numpy as np

from mixvox.arrays import Array, Float32
from mixvox.audio.channel_layouts import get_layout_name
from mixvox.audio.containers.base import MalformedError, wrap_bytes
from mixvox.audio.containers.pcm_header import parse_pcm_header
from mixvox.audio.containers.tag_count import check_tag_count
from mixvox.audio.non_audio import is_non_audio
from mixvox.audio.raw_formats import RawFormat, infer_raw_format
from mixvox.audio.reading import headers, signatures
from mixvox.audio.reading.concatenated_file import ConcatenatedFile
from mixvox.audio.reading.conversion import DecodedChunk, map_channels, resample_chunks
from mixvox.audio.reading.decoding import DecodeLog, FileDecoder
from mixvox.audio.reading.demuxer import probe_audio
from mixvox.audio.reading.input_bytes import InputBytes
from mixvox.audio.reading.packet_reader import PacketReader
from mixvox.audio.sample_formats import get_sample_format
from mixvox.audio.samples import mix_to_mono
from mixvox.audio.suffixes import ALL_AUDIO_SUFFIXES, STREAM_SUFFIXES, has_suffix
from mixvox.dsp.resample import resample_signal
from mixvox.errors import MixvoxError, prefix_errors
from mixvox.files.live_input import LiveInput
from mixvox.files.streams import Source, get_file_name, open_stream, open_temporary_file

# FFmpeg detects these formats without a signature, so it also reports them for data that is not audio.
_WEAKLY_DETECTED_FORMATS = signatures.SYNC_WORD_FORMATS | {"amrnb", "amrwb", "gsm"}


class FormatChangeError(MixvoxError):
    """The reader's sample rate or channel count has increased, so the samples yielded so far must be read again."""


class AudioReader:
    """A reader of one audio track of a file, or of several concatenated files. Create it with `open_audio`.

    `sample_rate` and `channels` are the highest values in the input. A higher one may be discovered during iteration,
    which then raises `FormatChangeError`, so iterate inside `call_with_restart`. After the last chunk, `warnings`
    lists any signs of corruption or truncation.
    """

    def __init__(
        self, source: InputBytes, file_name: str | None, track_index: int = 0, raw_format: RawFormat | None = None
    ) -> None:
        self._source, self._file_name, self._track_index = source, file_name, track_index
        self._start_offset = signatures.skip_leading_tags(source)
        self._head = source.read(self._start_offset, headers.HEAD_BYTES)
        self._container_name = signatures.identify_container(self._head)
        if not self._container_name and is_non_audio(self._head):  # FFmpeg might find audio embedded in it.
            raise headers.create_open_error(self._head)
        self._raw_format = raw_format if raw_format is not None and self._lacks_header() else None
        if source.size is not None:
            check_tag_count(source.read, self._start_offset, source.size, self._container_name)

        self.first_file = file = self._open_first_file()
        self._unread_file: ConcatenatedFile | None = file  # The first pass over the audio reuses it.
        self._active_chunks: Generator[DecodedChunk] | None = None
        self.track_count = file.track_count
        self.sample_rate, layout = file.decoder.sample_rate, file.decoder.layout
        self.channels, self.channel_layout = layout.nb_channels, get_layout_name(layout)
        self.codec, self.sample_format = file.decoder.codec.canonical_name, get_sample_format(file.decoder)
        self.tags, self.chapters, self.other_streams = file.read_contents()
        self.duration_seconds = file.declared_seconds or None
        self.can_restart = not source.is_pipe
        self.frames_read = 0
        self.warnings: list[str] = []
        if not (self.sample_rate and self.channels):  # A broadcast's track can start after the bytes FFmpeg probes.
            self.scan_format()
            if not self.channels:
                raise MixvoxError(f"audio track {track_index + 1} is empty")

    def close(self) -> None:
        for resource in (self._active_chunks, self._unread_file):
            if resource is not None:
                resource.close()

    def open_track(self, track_index: int) -> AbstractContextManager[AudioReader]:
        """Return a context manager for a reader of a track of the same input. For its own track, that is `self`."""
        if track_index == self._track_index:
            return nullcontext(self)
        return closing(AudioReader(self._source, self._file_name, track_index, self._raw_format))

    @property
    def has_later_files(self) -> bool:
        """Whether `open_later_files` would yield any file."""
        return self._find_following_file(self.first_file) is not None

    def open_later_files(self) -> Iterator[ConcatenatedFile]:
        """Yield the files concatenated after `first_file` that signatures and tags reveal without decoding."""
        file = self.first_file
        while (start_offset := self._find_following_file(file)) is not None:
            with closing(file := ConcatenatedFile(self._source, start_offset, self._track_index)):
                yield file

    def scan_format(self) -> None:
        """Decode all the audio once, to set `sample_rate` and `channels` to their final values."""
        for chunk in self._decode_files(is_exact=False):
            self._update_format(chunk)

    def call_with_restart[Result](self, consume: Callable[[], Result]) -> Result:
        """Call `consume`, which iterates over this reader, and call it once more after a `FormatChangeError`."""
        try:
            return consume()
        except FormatChangeError:
            if not self.can_restart:
                raise
        return consume()

    def read(self, seconds: float | None = None) -> Float32:
        """Return all the samples, or those of the first `seconds`, with shape (frames, channels)."""

        def collect_samples() -> Float32:
            chunks = [np.empty((0, self.channels), np.float32)]
            for chunk in self:
                chunks.append(chunk)
                if seconds is not None and self.frames_read >= seconds * self.sample_rate:
                    return np.concatenate(chunks)[: round(seconds * self.sample_rate)]
            return np.concatenate(chunks)

        return self.call_with_restart(collect_samples)

    def __iter__(self) -> Iterator[Float32]:
        """Yield validated chunks of shape (frames, channels) at `sample_rate`, from the start of the input."""
        return self.read_chunks()

    def read_chunks(self, is_exact: bool = False) -> Iterator[Array]:
        """Yield the chunks of iteration or, if `is_exact`, unaltered samples of int16, int32, float32 or float64."""
        self.frames_read, self._active_chunks = 0, self._decode_files(is_exact)
        for input_rate, chunks in groupby(self._check_formats(self._active_chunks), lambda chunk: chunk.sample_rate):
            if is_exact and input_rate != self.sample_rate:
                raise MixvoxError(
                    f"the input has sample rates of {input_rate} and {self.sample_rate} Hz, "
                    "but the lossless codec cannot resample"
                )
            mapped_chunks = (map_channels(chunk, self.channels, self.channel_layout) for chunk in chunks)
            for samples in resample_chunks(mapped_chunks, input_rate, self.sample_rate, self.channels):
                self.frames_read += len(samples)
                yield samples

    def _lacks_header(self) -> bool:
        """Return whether the input can be raw audio. Files with a raw format's suffix often do have a header."""
        if signatures.FILE_SIGNATURE.match(self._head) or not self._head:
            return False
        return not (signatures.identify_frame_format(self._head) and probe_audio(self._source.read, self._start_offset))

    def _open_first_file(self) -> ConcatenatedFile:
        if self._raw_format:
            return ConcatenatedFile(self._source, 0, self._track_index, self._raw_format)
        file = ConcatenatedFile(self._source, self._start_offset, self._track_index)
        if file.format in _WEAKLY_DETECTED_FORMATS and not (self._start_offset or self._container_name):
            # FFmpeg searches for frames, so it also finds those embedded in a data set. Bytes before the first frame
            # are therefore accepted only from a file that has an audio suffix, or no name.
            file_name = self._file_name
            allows_leading_bytes = file_name is None or has_suffix(file_name, ALL_AUDIO_SUFFIXES | STREAM_SUFFIXES)
            is_audio = file.format in signatures.STREAM_FORMATS or probe_audio(self._source.read, 0)
            if not (is_audio and (allows_leading_bytes or signatures.identify_frame_format(self._head))):
                file.close()
                raise headers.create_open_error(self._head)
        return file

    def _find_following_file(self, file: ConcatenatedFile) -> int | None:
        """Return the offset after `file` and its tags, or None if that is unknown or is the end of the input."""
        if file.end_offset is None:
            return None
        offset = file.end_offset + file.count_tag_bytes()
        return None if self._source.is_past_end(offset) else offset

    def _decode_files(self, is_exact: bool) -> Generator[DecodedChunk]:
        """Yield the chunks of each concatenated file in turn, each in its own format, and then set `warnings`."""
        file: ConcatenatedFile | None = self._unread_file or self._open_first_file()
        self._unread_file, log = None, DecodeLog()
        while file is not None:
            with closing(file):
                packet_reader = PacketReader(file)
                decoder = FileDecoder(packet_reader, log, is_exact)
                yield from decoder.decode_chunks()
                next_offset = packet_reader.find_next_file(decoder.decoded_seconds)
            file = None if next_offset is None else self._open_next_file(next_offset, log.position_seconds)
        self.warnings = log.format_warnings()

    def _open_next_file(self, start_offset: int, start_seconds: float) -> ConcatenatedFile:
        description = f"the file concatenated at {start_seconds:.2f} s"
        try:
            file = ConcatenatedFile(self._source, start_offset, self._track_index)
        except MixvoxError as error:
            raise MixvoxError(f"{description}: {error}") from error
        if file.track_count > self.track_count:
            file.close()
            raise MixvoxError(
                f"{description} has {file.track_count} audio tracks, but the first file has {self.track_count}; "
                "encode the files separately"
            )
        return file

    def _check_formats(self, chunks: Iterator[DecodedChunk]) -> Iterator[DecodedChunk]:
        """Yield `chunks`, but raise `FormatChangeError` at the first that exceeds `sample_rate` or `channels`."""
        for chunk in chunks:
            if self._update_format(chunk):
                if self.can_restart:  # Scanning the rest now means that one restart is enough.
                    for later_chunk in chunks:
                        self._update_format(later_chunk)
                raise FormatChangeError(
                    f"the sample rate or channel count increases mid-stream (rate {self.sample_rate} Hz, "
                    f"channels {self.channels}); supply the input as a file, not through a pipe"
                )
            yield chunk

    def _update_format(self, chunk: DecodedChunk) -> bool:
        """Raise `sample_rate` and `channels` to those of `chunk` where it has more. Return whether either changed."""
        previous_format = self.sample_rate, self.channels
        self.sample_rate = max(self.sample_rate, chunk.sample_rate)
        if chunk.layout.nb_channels > self.channels:
            self.channels, self.channel_layout = chunk.layout.nb_channels, get_layout_name(chunk.layout)
        return (self.sample_rate, self.channels) != previous_format


@contextmanager
def open_audio(file: Source, track_index: int = 0, raw_format: RawFormat | None = None) -> Iterator[AudioReader]:
    """Yield a reader of one audio track of `file`. Errors raised in the `with` block are prefixed with the file's name.

    `raw_format` applies if the file has no header, and by default is inferred from the suffix. WAV and raw audio are
    read from a pipe as they arrive. Other formats must seek, to read an index or find their exact end, so a pipe of
    one is first copied to a temporary file.
    """
    file_name = get_file_name(file)
    raw_format = infer_raw_format(file_name) if raw_format is None else raw_format
    with prefix_errors(file_name), ExitStack() as resources:
        source = InputBytes(resources.enter_context(open_stream(file)))
        if source.is_pipe and not _can_stream(source.read(0, headers.HEAD_BYTES), raw_format):
            spool_file = file.open_spool() if isinstance(file, LiveInput) else open_temporary_file()
            source = source.spool_to(resources.enter_context(spool_file))
        is_path = isinstance(file, str | os.PathLike)
        reader = AudioReader(source, file_name if is_path else None, track_index, raw_format)
        yield resources.enter_context(closing(reader))


def _can_stream(head: bytes, raw_format: RawFormat | None) -> bool:
    """Return whether an input that starts with `head` can be decoded without seeking: if it is WAV or raw audio."""
    if head.startswith(b"RIFF"):
        with suppress(MalformedError):
            return parse_pcm_header(wrap_bytes(head)) is not None
    return raw_format is not None and not (
        signatures.FILE_SIGNATURE.match(head)
        or signatures.TAG_SIGNATURE.match(head)
        or probe_audio(wrap_bytes(head), 0)
    )


def read_audio(path: str | os.PathLike[str]) -> tuple[Float32, int]:
    """Return a file's first audio track, with shape (frames, channels), and its sample rate."""
    with open_audio(path) as reader:
        samples = reader.read()
    for warning in reader.warnings:
        warnings.warn(f"{path}: {warning}", stacklevel=2)
    return samples, reader.sample_rate


def read_mono(path: str | os.PathLike[str], sample_rate: int) -> Float32:
    """Return a file's first audio track, mixed to mono and resampled to `sample_rate`."""
    samples, file_sample_rate = read_audio(path)
    return resample_signal(mix_to_mono(samples), file_sample_rate, sample_rate)
