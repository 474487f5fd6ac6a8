"""Encodes one audio file to a .mxv file for each track, in memory that does not grow with its duration."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from mixvox.arrays import Array
from mixvox.audio.containers.base import Sections
from mixvox.audio.containers.pcm_file import find_verbatim_gap
from mixvox.audio.source_info import Omission, SourceInfo
from mixvox.codecs.registry import LOSSLESS_NAME
from mixvox.container.file_info import Info
from mixvox.container.settings import pack_tags
from mixvox.container.writer import Writer
from mixvox.corpus.classification import LOSSY_AUDIO, Classification, File, InputOptions, classify_file
from mixvox.corpus.input_file import InputFile
from mixvox.corpus.output_names import get_track_path
from mixvox.corpus.overwrite_checks import check_not_overwriting, check_output_absent
from mixvox.corpus.task import Outcome, ProgressCallback, ignore_progress
from mixvox.errors import MixvoxError, format_error
from mixvox.files.atomic_file import AtomicFile
from mixvox.files.live_input import LiveInput
from mixvox.files.output import CommitFunction, commit_durably, open_destination
from mixvox.files.streams import get_file_name, is_special_file, open_temporary_file

if TYPE_CHECKING:
    from mixvox.audio.reader import AudioReader


@dataclass(frozen=True)
class EncodeOptions:
    """The options of `mixvox encode`."""

    input_options: InputOptions = field(default_factory=InputOptions)
    added_tags: Mapping[str, str] = field(default_factory=dict)
    force: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)  # the keywords of `mixvox.encode`

    def __post_init__(self) -> None:
        is_lossless = self.settings.get("codec") == LOSSLESS_NAME
        object.__setattr__(self, "input_options", replace(self.input_options, is_lossless=is_lossless))

    @property
    def requests_transcoding(self) -> bool:
        """Whether `settings` select a rate or a codec, without which a .mxv input is not encoded again."""
        return any(self.settings.get(name) is not None for name in ("quality", "bitrate", "codec", "model"))

    def select_tags(self, input_tags: Mapping[str, str]) -> dict[str, str]:
        """Return the tags to store for a track: `input_tags` if they are kept, and `added_tags`."""
        from mixvox.audio.tags import merge_tags

        return merge_tags(input_tags if self.input_options.keep_tags else {}, self.added_tags)


def encode_file(
    source: File,
    destination: File,
    report_progress: ProgressCallback = ignore_progress,
    *,
    options: EncodeOptions,
    threads: int,
) -> Outcome:
    """Encode the selected tracks of a file that the user passed explicitly.

    The first selected track goes to `destination`, and each other track to a file in the same directory. If a live
    input ends abnormally, the audio received so far is kept, and the outcome is a failure.
    """
    input_file = InputFile(source)
    output_path = _get_regular_path(destination)
    if isinstance(source, LiveInput) and output_path:
        source.output_path = output_path
    with classify_file(source, options.input_options, is_explicit=True) as classification:
        track_count = classification.reader.track_count
        destinations = {options.input_options.first_track_index: destination}
        for track_index in options.input_options.list_track_indices(track_count)[1:]:
            if output_path is None:
                raise MixvoxError(f"it has {track_count} audio tracks; select one with --track, or name a file with -o")
            destinations[track_index] = track_path = get_track_path(output_path, track_index)
            check_not_overwriting(track_path, "the input", source if isinstance(source, Path) else None)
            check_not_overwriting(track_path, "the model", options.settings.get("model"))
            check_output_absent(track_path, options.force)
        encoder = FileEncoder(input_file, classification, options, threads, report_progress=report_progress)
        for track_index, track_destination in destinations.items():
            encoder.encode_track(track_index, track_destination)
    outcome = encoder.outcome
    if reason := encoder.read_error or (isinstance(source, LiveInput) and source.end_reason):
        seconds = max(info.duration for info in outcome.coded.values())
        name = get_file_name(destination)
        outcome.mark_failed(f"the input was ended by {reason}; {name} has the {seconds:.2f} s that arrived")
    return outcome


@dataclass
class FileEncoder:
    """Encodes the tracks of one open input, and records each of them in `outcome`."""

    input_file: InputFile
    classification: Classification
    options: EncodeOptions
    threads: int
    commit: CommitFunction = commit_durably
    report_progress: ProgressCallback = ignore_progress
    outcome: Outcome = field(default_factory=Outcome)
    read_error: str | None = None  # the error that ended a live input, if any

    def __post_init__(self) -> None:
        if reason := self.classification.reason:
            self.outcome.warnings.append(f"only its audio, tags and chapters are kept, and {reason}")
        if self.options.input_options.is_lossless and not self.classification.reader.sample_format:
            self.outcome.warnings.append(f"{LOSSY_AUDIO}, which is smaller than the decoded samples that are stored")

    def encode_track(self, track_index: int, destination: File, fingerprint: str | None = None) -> None:
        """Encode one track to `destination`. A directory job stores a `fingerprint` of the input, for resuming."""
        file_reader = self.classification.reader
        message_prefix = f"track {track_index + 1}: " if file_reader.track_count > 1 else ""
        try:
            with file_reader.open_track(track_index) as reader:
                info = reader.call_with_restart(
                    lambda: self._write_track(reader, track_index, destination, fingerprint)
                )
        except MixvoxError as error:
            error.args = (f"{message_prefix}{error}",)
            raise
        self.outcome.coded[get_file_name(destination)] = info
        self.outcome.outputs += [destination] if isinstance(destination, Path) else []
        self.outcome.warnings += [message_prefix + warning for warning in reader.warnings]

    def _write_track(self, reader: AudioReader, track_index: int, destination: File, fingerprint: str | None) -> Info:
        tags = self.options.select_tags(reader.tags)
        try:
            pack_tags(tags)  # only validates them, so that the error can name the option that avoids it
        except MixvoxError as error:
            raise MixvoxError(f"{error}; --no-tags omits them") from error
        metadata = select_metadata(self.classification, self.options.input_options, track_index)
        keywords = {
            **self.options.settings,
            "channel_layout": reader.channel_layout,
            "tags": tags,
            "threads": self.threads,
            "source": self._build_source_info(reader, track_index, metadata),
            "foreign_metadata": metadata,
        }
        with self._open_writer(reader, destination, keywords) as writer:
            writer.fingerprint = fingerprint
            for chunk in self._read_chunks(reader):
                writer.write(chunk)
                self.report_progress(reader.frames_read / reader.sample_rate, reader.duration_seconds)
            self.input_file.check_unchanged()
            if "frames" in metadata and find_verbatim_gap(metadata, reader.frames_read) is None:
                raise MixvoxError(
                    f"it decodes to {reader.frames_read:,} frames, but its structure implies "
                    f"{int(metadata['frames']):,}, so it cannot be restored exactly"
                )
        return writer.info

    def _read_chunks(self, reader: AudioReader) -> Iterator[Array]:
        """Yield the chunks of `reader`.

        A live input cannot be read again. Once it has delivered audio, an error therefore sets `read_error` and ends
        the iteration, so that the audio is kept.
        """
        from mixvox.audio.reader import FormatChangeError

        try:
            yield from reader.read_chunks(is_exact=self.options.input_options.is_lossless)
        except MixvoxError as error:
            will_restart = isinstance(error, FormatChangeError) and reader.can_restart
            if will_restart or not (isinstance(self.input_file.file, LiveInput) and reader.frames_read):
                raise
            self.read_error = f"an error ({format_error(error)})"

    @contextmanager
    def _open_writer(self, reader: AudioReader, destination: File, keywords: dict[str, Any]) -> Iterator[Writer]:
        """Yield a writer to `destination`. After an error, the output is discarded unless it is a live recording."""
        from mixvox.audio.reader import FormatChangeError

        output_path = _get_regular_path(destination)
        if output_path and isinstance(self.input_file.file, LiveInput):
            recording = AtomicFile(output_path, replace=self.options.force, is_recording=True)
            with Writer(recording, reader.sample_rate, reader.channels, **keywords) as writer:
                try:
                    yield writer
                except FormatChangeError:
                    writer.abort()
                    raise
            return
        # A format change restarts the encoding, and bytes that were written to a pipe cannot be retracted.
        with (
            self._open_stream(destination, is_spooled=output_path is None and reader.can_restart) as stream,
            open_stream_writer(stream, reader.sample_rate, reader.channels, keywords) as writer,
        ):
            yield writer

    @contextmanager
    def _open_stream(self, destination: File, is_spooled: bool) -> Iterator[BinaryIO]:
        """Yield a stream to `destination`. If `is_spooled`, it is a temporary file that is copied there on success."""
        if is_spooled:
            with open_temporary_file() as spool:
                yield spool
                spool.seek(0)
                with open_destination(destination) as stream:
                    shutil.copyfileobj(spool, stream)
            return
        sources = self.input_file.permission_sources
        with open_destination(destination, sources, replace=self.options.force, commit=self.commit) as stream:
            yield stream

    def _build_source_info(self, reader: AudioReader, track_index: int, metadata: Sections) -> SourceInfo | None:
        """Return the description of the input to store, or None for an unnamed 16-bit stream with no metadata."""
        file, options = self.input_file.file, self.options.input_options
        if isinstance(file, Path):
            name = file.name if options.keep_tags else file.suffix
        elif metadata or reader.sample_format != "s16":
            name = ""
        else:
            return None
        stored_index, track_count = (track_index, reader.track_count) if options.track_index is None else (0, 1)
        container, sample_format = _get_container_name(reader), reader.sample_format or ""
        omission = _get_omission(self.classification, options)
        return SourceInfo(name, container, reader.codec, sample_format, stored_index, track_count, omission)


@contextmanager
def open_stream_writer(stream: BinaryIO, sample_rate: int, channels: int, keywords: dict[str, Any]) -> Iterator[Writer]:
    """Yield a writer to `stream`. After an error in the `with` block, it writes nothing more."""
    writer = Writer(stream, sample_rate, channels, **keywords)
    try:
        yield writer
        writer.close()
    finally:
        writer.abort()


def select_metadata(classification: Classification, options: InputOptions, track_index: int) -> Sections:
    """Return the foreign metadata to store with a track. The first selected track stores it for the whole input."""
    from mixvox.audio.chapters import pack_chapters

    omission = _get_omission(classification, options)
    if omission == "tags" or track_index != options.first_track_index:
        return {}
    if omission == "streams":
        return {"chapters": chapters} if (chapters := pack_chapters(classification.reader.chapters)) else {}
    return classification.metadata


def _get_omission(classification: Classification, options: InputOptions) -> Omission:
    """Return what the .mxv files omit of the input: "tags" for all metadata, "streams" for other streams, or ""."""
    if not options.keep_tags:
        return "tags"
    omits_tracks = options.track_index is not None and classification.reader.track_count > 1
    return "streams" if classification.reason or omits_tracks else ""


def _get_container_name(reader: AudioReader) -> str:
    """Return the name of the input's container format, as `SourceInfo` stores it."""
    file = reader.first_file
    if file.is_raw:
        return "raw"
    is_extensible_wav = file.format == "wav" and file.pcm_header and file.pcm_header.is_extensible
    return "wavex" if is_extensible_wav else file.format


def _get_regular_path(destination: File) -> Path | None:
    """Return `destination` if it is a path at which a regular file is written, or None for a stream or a device."""
    return destination if isinstance(destination, Path) and not is_special_file(destination) else None
