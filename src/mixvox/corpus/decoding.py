"""Decodes .mxv files to one audio file of another format, in memory that does not grow with their duration."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mixvox.arrays import Array
from mixvox.audio.chapters import parse_chapters, trim_chapters
from mixvox.audio.containers.base import Sections
from mixvox.audio.containers.pcm_file import select_foreign_chunks
from mixvox.audio.output_formats import ORIGINAL_FORMAT, OUTPUT_FORMATS
from mixvox.audio.tags import retime_tags
from mixvox.audio.writing.export import choose_encoder_config, choose_sample_rate, export_audio, export_wav
from mixvox.audio.writing.restore import StoredTrack, find_unsupported_reason, restore_file
from mixvox.audio.writing.tracks import Track
from mixvox.codecs.registry import LOSSLESS_NAME
from mixvox.container.decoder import Decoder, open_decoder
from mixvox.container.settings import ModelSource, parse_sample_rate
from mixvox.corpus.classification import File
from mixvox.corpus.input_file import InputFile
from mixvox.corpus.task import Outcome, ProgressCallback, ignore_progress
from mixvox.errors import MixvoxError
from mixvox.files.output import CommitFunction, commit_durably, open_destination
from mixvox.files.streams import get_file_name, is_special_file

# Coding error takes a full-scale signal to less than this peak, so a higher peak was in a floating-point original.
_MAX_OVERSHOOT_PEAK = 1.2
_FLOAT_FORMATS = ("f32", "f64")
_PROBE_FRAMES = 8192  # enough packets for FFmpeg to identify any codec
_PROBE_AMPLITUDE = 0.1


@dataclass(frozen=True)
class DecodeOptions:
    """The options of `mixvox decode`. The command passes them by name."""

    output_format: str = "wav"  # one of OUTPUT_FORMATS, or ORIGINAL_FORMAT
    bits: int | None = None  # per sample
    rate: int | None = None  # the output's sample rate
    start: float = 0  # in seconds
    stop: float | None = None  # in seconds
    keep_tags: bool = True
    salvage: bool = False
    model: ModelSource | None = None
    force: bool = False

    def __post_init__(self) -> None:
        if self.output_format not in (formats := (*OUTPUT_FORMATS, ORIGINAL_FORMAT)):
            raise MixvoxError(f"format must be one of {', '.join(formats)}: got {self.output_format!r}")
        if self.bits not in (None, 16, 24, 32):
            raise MixvoxError(f"bits must be 16, 24 or 32: got {self.bits!r}")
        if self.start < 0:
            raise MixvoxError(f"--start must be at least 0: got {self.start:g}")
        if self.stop is not None and self.stop <= self.start:
            raise MixvoxError(f"--stop must be later than --start: got --start {self.start:g}, --stop {self.stop:g}")
        if self.output_format == ORIGINAL_FORMAT:
            values = {"bits": self.bits, "rate": self.rate, "start": self.start, "stop": self.stop}
            if conflicts := " ".join(f"--{name} {value}" for name, value in values.items() if value):
                problem = "which would make the metadata wrong"
                raise MixvoxError(f"--format original cannot be used with {conflicts}, {problem}")
        elif self.bits not in (None, 16) and not OUTPUT_FORMATS[self.output_format].has_bit_depth:
            raise MixvoxError(f"--bits {self.bits} requires the format wav or flac: got {self.output_format}")
        if self.rate is not None:
            parse_sample_rate(self.rate)


class FileDecoder:
    """Writes one output from open .mxv files. There are several files only for the tracks of a restored original.

    Attributes:
        decoder: The decoder of the first track, set to the output's sample rate.
        output_format: The requested format, or "wav" if the original format was requested and cannot be restored.
        frame_range: The frames of the first track to write, at the output's sample rate.
        metadata: The foreign metadata to write.
        warnings: The ways in which the output falls short of the request.
    """

    def __init__(self, decoders: Sequence[Decoder], options: DecodeOptions, report_progress: ProgressCallback) -> None:
        self.decoder = decoders[0]
        self._decoders, self._options, self._report_progress = decoders, options, report_progress
        self._peak = 0.0  # the largest magnitude of any sample decoded so far
        self.metadata: Sections = self.decoder.read_metadata() if options.keep_tags else {}
        self.warnings: list[str] = []
        self.output_format = options.output_format
        if self.output_format == ORIGINAL_FORMAT and (reason := self._find_unrestorable_reason()):
            self.output_format = "wav"
            loss = ", with no metadata but its tags" if self.metadata and not self._has_wav_chunks() else ""
            self.warnings.append(f"{reason}, so the output is WAV{loss}")

        duration = self.decoder.info.duration
        if options.start and options.start >= duration:
            raise MixvoxError(f"--start {options.start:g} is not before its end at {duration:g} s")
        is_export = self.output_format != ORIGINAL_FORMAT
        if is_export:
            self.decoder.set_sample_rate(choose_sample_rate(self.output_format, self.decoder.sample_rate, options.rate))
        sample_rate = self.decoder.sample_rate
        stop_frame = None if options.stop is None or options.stop >= duration else round(options.stop * sample_rate)
        self.frame_range = self.decoder.resolve_frame_range(round(options.start * sample_rate), stop_frame)
        if not self.frame_range and is_export and OUTPUT_FORMATS[self.output_format].bitrate:
            raise MixvoxError(f"the output has 0 frames, which {self.output_format.upper()} cannot store; write WAV")

    def write_output(self, stream: BinaryIO, is_seekable: bool = False) -> None:
        """Decode the audio to `stream`, and add a warning if its sample format clips peaks that the original had."""
        frame_ranges = [self.frame_range, *(range(decoder.frame_count) for decoder in self._decoders[1:])]
        tracks = [
            _build_track(decoder, len(frame_range), self._decode_chunks(decoder, frame_range))
            for decoder, frame_range in zip(self._decoders, frame_ranges, strict=True)
        ]
        sample_format = self._write_tracks(stream, tracks, is_seekable)
        peak_limit = 1 if self._sample_format in _FLOAT_FORMATS else _MAX_OVERSHOOT_PEAK
        if sample_format not in _FLOAT_FORMATS and self._peak > peak_limit:
            advice = "WAV with --bits 32 keeps them"
            self.warnings.append(f"peaks of {self._peak:.1f} times full scale were clipped; {advice}")
        is_rounded = sample_format == "s24" != self._sample_format and not self._options.bits
        if is_rounded and self.decoder.info.codec == LOSSLESS_NAME:
            self.warnings.append(f"its {self._sample_format} samples were rounded to 24 bits; WAV keeps them exact")

    def is_exact_in(self, sample_format: str | None) -> bool:
        """Return whether an output in `sample_format` has exactly the samples of a lossless .mxv file."""
        info = self.decoder.info
        is_unchanged = (sample_format, self.decoder.sample_rate) == (self._sample_format, info.sample_rate)
        return info.codec == LOSSLESS_NAME and is_unchanged

    @cached_property
    def _sample_format(self) -> str | None:
        """The source's sample format or, for a lossless file with none, that of the array from which it was encoded."""
        info = self.decoder.info
        if info.sample_format or info.codec != LOSSLESS_NAME:
            return info.sample_format
        dtype = next(self.decoder.decode_native_chunks(self.frame_range[:1]), np.empty(0, np.int16)).dtype
        return f"{'f' if dtype.kind == 'f' else 's'}{8 * dtype.itemsize}"

    def write_probe(self, stream: BinaryIO) -> None:
        """Write a file with the output's codec and metadata, but with a short noise signal in place of its audio.

        Reading it back shows what the real output would contain, without the cost of decoding.
        """
        generator = np.random.default_rng(0)
        noise = generator.uniform(-_PROBE_AMPLITUDE, _PROBE_AMPLITUDE, (_PROBE_FRAMES, 1)).astype(np.float32)
        tracks = [
            _build_track(decoder, _PROBE_FRAMES, iter([noise.repeat(decoder.channel_count, 1)]))
            for decoder in self._decoders
        ]
        self._write_tracks(stream, tracks, is_seekable=True)

    def list_corruption(self) -> list[str]:
        """Return a description of each corrupt part of the .mxv files that has been found so far."""
        return [description for decoder in self._decoders for description in decoder.list_corruption()]

    def _write_tracks(self, stream: BinaryIO, tracks: list[Track], is_seekable: bool) -> str | None:
        """Write `tracks` with their metadata, and return the sample format that was written."""
        info, sample_rate, frame_range = self.decoder.info, self.decoder.sample_rate, self.frame_range
        if self.output_format == ORIGINAL_FORMAT:
            restore_file(stream, self._build_stored_tracks(tracks), self.metadata)
            return info.sample_format
        is_trimmed = len(frame_range) < self.decoder.frame_count
        tags = retime_tags(self._get_tags(self.decoder), info.sample_rate, sample_rate, frame_range.start, is_trimmed)
        chapters = parse_chapters(self.metadata.get("chapters", b""))
        chapters = trim_chapters(chapters, frame_range.start / sample_rate, frame_range.stop / sample_rate)
        config = choose_encoder_config(self.output_format, self._options.bits, self._sample_format)
        track, output_format = tracks[0], self.output_format
        if self._options.output_format == ORIGINAL_FORMAT and self._has_wav_chunks():
            # The original was a WAV file whose codec cannot be restored. Its chunks are still valid for PCM.
            export_wav(stream, track, config, {}, b"".join(select_foreign_chunks(self.metadata)))
        else:
            export_audio(stream, track, output_format, config, tags, chapters, self.metadata, is_seekable=is_seekable)
        return config.sample_format

    def _decode_chunks(self, decoder: Decoder, frame_range: range) -> Iterator[Array]:
        """Yield the samples of `frame_range` in chunks, tracking their peak and reporting progress."""
        decoded_frames = 0
        for chunk in decoder.decode_native_chunks(frame_range):
            if chunk.dtype.kind == "f":
                self._peak = max(self._peak, float(chunk.max(initial=0)), -float(chunk.min(initial=0)))
            yield chunk
            decoded_frames += len(chunk)
            self._report_progress(decoded_frames / decoder.sample_rate, len(frame_range) / decoder.sample_rate)

    def _has_wav_chunks(self) -> bool:
        return self.metadata.get("header", b"").startswith(b"RIFF")

    def _find_unrestorable_reason(self) -> str | None:
        """Return why the original format cannot be restored, or None if it can."""
        if (source := self.decoder.source) is None:
            return "it does not record its original format"
        if source.track_count != len(self._decoders):
            return f"it is track {source.track_index + 1} of {source.track_count}, which cannot all be written together"
        empty_tracks = [_build_track(decoder, 0, iter(())) for decoder in self._decoders]
        return find_unsupported_reason(self._build_stored_tracks(empty_tracks), self.metadata)

    def _build_stored_tracks(self, tracks: list[Track]) -> list[StoredTrack]:
        """Return each of `tracks` with the source information and the tags of its .mxv file."""
        return [
            StoredTrack(track, decoder.source, self._get_tags(decoder))
            for track, decoder in zip(tracks, self._decoders, strict=True)
            if decoder.source
        ]

    def _get_tags(self, decoder: Decoder) -> dict[str, str]:
        return decoder.info.tags if self._options.keep_tags else {}


def _build_track(decoder: Decoder, frame_count: int, chunks: Iterator[Array]) -> Track:
    return Track(decoder.sample_rate, decoder.channel_count, decoder.info.channel_layout, frame_count, chunks)


@contextmanager
def open_file_decoder(
    sources: Sequence[File],
    options: DecodeOptions,
    threads: int | None,
    report_progress: ProgressCallback = ignore_progress,
) -> Iterator[FileDecoder]:
    """Yield a `FileDecoder` for `sources`, which are the .mxv files of one output in track order."""
    with ExitStack() as resources:
        decoders = [
            resources.enter_context(open_decoder(file, options.model, options.salvage, threads)) for file in sources
        ]
        yield FileDecoder(decoders, options, report_progress)


def decode_file(
    source: File,
    destination: File,
    report_progress: ProgressCallback = ignore_progress,
    *,
    options: DecodeOptions,
    threads: int,
    additional_tracks: Sequence[Path] = (),
    commit: CommitFunction = commit_durably,
) -> Outcome:
    """Decode `source`, and the .mxv files of its `additional_tracks`, to `destination`."""
    with open_file_decoder([source, *additional_tracks], options, threads, report_progress) as file_decoder:
        permission_sources = InputFile(source).permission_sources
        with open_destination(destination, permission_sources, replace=options.force, commit=commit) as stream:
            file_decoder.write_output(
                stream, is_seekable=isinstance(destination, Path) and not is_special_file(destination)
            )
        return Outcome(
            outputs=[destination] if isinstance(destination, Path) else [],
            warnings=file_decoder.list_corruption() + file_decoder.warnings,
            coded={get_file_name(source): file_decoder.decoder.info},
        )
