"""Encodes a .mxv file again with other settings, in memory that does not grow with its duration."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from mixvox.audio.containers.base import Sections
from mixvox.audio.source_info import SourceInfo
from mixvox.codecs.registry import LOSSLESS_NAME
from mixvox.container.decoder import Decoder
from mixvox.container.file_info import Info
from mixvox.corpus import resume
from mixvox.corpus.classification import LOSSY_AUDIO, File
from mixvox.corpus.encoding import EncodeOptions, open_stream_writer
from mixvox.corpus.input_file import InputFile
from mixvox.corpus.integrity import check_integrity
from mixvox.corpus.task import Outcome, ProgressCallback, ignore_progress
from mixvox.errors import MixvoxError, prefix_errors
from mixvox.files.output import CommitFunction, commit_durably, open_destination
from mixvox.files.streams import get_file_name, open_seekable

_SAME_SETTINGS = "it holds the requested settings"
_VERBATIM_SECTIONS = "frames", "gap"  # these are valid only with the exact samples of the lossless codec


class Transcoder:
    """Writes the output for one .mxv file whose CRCs are valid. Create it with `open_transcoder`.

    Attributes:
        tags, source_info, metadata: What a transcoded output stores besides its audio.
        changes_tags: Whether the options remove or change any tag, metadata or stored name of the input.
    """

    def __init__(self, input_file: InputFile, stream: BinaryIO, options: EncodeOptions, threads: int) -> None:
        self._input_file, self._stream, self._options, self._threads = input_file, stream, options, threads
        self.decoder = decoder = Decoder(stream, options.settings.get("model"), threads=threads)
        check_integrity(decoder)
        keep_tags = options.input_options.keep_tags
        self.tags = options.select_tags(decoder.info.tags)
        self.source_info = decoder.source if keep_tags else remove_source_name(decoder.source)
        self.metadata = select_stored_metadata(decoder, options.input_options.is_lossless) if keep_tags else {}
        removes_metadata = not keep_tags and bool(decoder.info.metadata_bytes or decoder.info.source_name)
        self.changes_tags = removes_metadata or self.tags != decoder.info.tags

    def find_copy_reason(self) -> str | None:
        """Return why the input must be copied instead of transcoded, or None."""
        if self._options.input_options.is_lossless and self._is_lossy():
            return LOSSY_AUDIO
        return _SAME_SETTINGS if self._has_requested_settings() and not self.changes_tags else None

    def write_copy(self, destination: File) -> Outcome:
        """Copy the input's bytes to `destination`."""
        with self._open_output(destination, commit_durably) as stream:
            self._stream.seek(0)
            shutil.copyfileobj(self._stream, stream)
        return _create_outcome(destination, self.decoder.info)

    def write_transcoded(
        self,
        destination: File,
        report_progress: ProgressCallback = ignore_progress,
        commit: CommitFunction = commit_durably,
        fingerprint: str | None = None,
    ) -> Outcome:
        """Decode the input and encode it to `destination`. A directory job stores a `fingerprint`, for resuming."""
        info = self.decoder.info
        keywords: dict[str, Any] = {
            **self._options.settings,
            "channel_layout": info.channel_layout,
            "tags": self.tags,
            "threads": self._threads,
            "source": self.source_info,
            "foreign_metadata": self.metadata,
        }
        with (
            self._open_output(destination, commit) as stream,
            open_stream_writer(stream, info.sample_rate, info.channels, keywords) as writer,
        ):
            writer.fingerprint = fingerprint
            for chunk in self.decoder.decode_native_chunks(range(info.frames)):
                writer.write(chunk)
                report_progress(writer.info.duration, info.duration)
        outcome = _create_outcome(destination, writer.info)
        if self._is_lossy() and self._has_requested_settings():
            outcome.warnings.append("it was encoded again only to change its tags, which loses some quality")
        elif self._is_lossy() and writer.info.size - writer.info.embedded_bytes > info.size:
            outcome.warnings.append("the output is larger than this lossy input, but cannot have a higher quality")
        return outcome

    def _is_lossy(self) -> bool:
        return self.decoder.info.codec != LOSSLESS_NAME

    def _has_requested_settings(self) -> bool:
        return not resume.find_setting_difference(self.decoder.info, self._options.settings)

    @contextmanager
    def _open_output(self, destination: File, commit: CommitFunction) -> Iterator[BinaryIO]:
        """Yield a stream to `destination`. A regular file is discarded after an error, or if the input changed."""
        sources = self._input_file.permission_sources
        with open_destination(destination, sources, replace=self._options.force, commit=commit) as stream:
            yield stream
            self._input_file.check_unchanged()


@contextmanager
def open_transcoder(source: File, options: EncodeOptions, threads: int) -> Iterator[Transcoder]:
    """Yield a `Transcoder` for `source`. Errors raised in the `with` block are prefixed with the file's name."""
    input_file = InputFile(source)
    with prefix_errors(get_file_name(source)), open_seekable(source) as stream:
        yield Transcoder(input_file, stream, options, threads)


def transcode_file(
    source: File,
    destination: File,
    report_progress: ProgressCallback = ignore_progress,
    *,
    options: EncodeOptions,
    threads: int,
) -> Outcome:
    """Transcode a .mxv file that the user passed explicitly, or copy it if it already has the requested settings."""
    with open_transcoder(source, options, threads) as transcoder:
        if not options.requests_transcoding:
            raise MixvoxError("it is already a .mxv file; to transcode it, give --quality, --bitrate or --codec")
        if track_index := options.input_options.first_track_index:
            raise MixvoxError(f"a .mxv file has one audio track: got --track {track_index + 1}")
        if (reason := transcoder.find_copy_reason()) is None:
            return transcoder.write_transcoded(destination, report_progress)
        if reason == LOSSY_AUDIO:
            raise MixvoxError(f"{reason}, so --codec lossless would enlarge it without improving its quality")
        outcome = transcoder.write_copy(destination)
        outcome.warnings.append(f"it is copied unchanged, since {reason}")
        return outcome


def select_stored_metadata(decoder: Decoder, is_lossless: bool) -> Sections:
    """Return the foreign metadata of `decoder` that a transcoded file keeps. `is_lossless` describes that file."""
    sections = decoder.read_metadata()
    return {name: data for name, data in sections.items() if is_lossless or name not in _VERBATIM_SECTIONS}


def remove_source_name(source: SourceInfo | None) -> SourceInfo | None:
    """Return `source` as --no-tags stores it, with only the suffix of its name."""
    if source is None or source.omission == "tags":
        return source
    return source._replace(name=Path(source.name).suffix, omission="tags")


def _create_outcome(destination: File, info: Info) -> Outcome:
    outputs = [destination] if isinstance(destination, Path) else []
    return Outcome(outputs=outputs, coded={get_file_name(destination): info})
