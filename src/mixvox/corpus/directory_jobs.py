"""The jobs that encode, decode or verify one entry of a directory tree.

A job can be resumed: without `force`, an output that exists is skipped if it matches its input and the options, and is
an error if it does not.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from mixvox.audio.output_formats import ORIGINAL_FORMAT
from mixvox.audio.raw_formats import infer_raw_format
from mixvox.audio.suffixes import MXV_SUFFIXES
from mixvox.container.decoder import open_decoder
from mixvox.container.file_info import Info
from mixvox.container.settings import ModelSource
from mixvox.corpus import resume
from mixvox.corpus.classification import LOSSY_AUDIO, Classification, classify_file, classify_non_file, is_mxv_file
from mixvox.corpus.encoding import EncodeOptions, FileEncoder, select_metadata
from mixvox.corpus.file_discovery import check_regular_file
from mixvox.corpus.input_file import InputFile
from mixvox.corpus.integrity import check_integrity, read_intact_info, verify_file
from mixvox.corpus.output_names import get_track_path
from mixvox.corpus.overwrite_checks import check_not_overwriting
from mixvox.corpus.task import NOT_AUDIO, Outcome, Task
from mixvox.corpus.transcoding import Transcoder, open_transcoder
from mixvox.errors import MixvoxError, format_error
from mixvox.files.output import CommitFunction, create_directory, open_destination
from mixvox.files.streams import get_file_name

if TYPE_CHECKING:
    from mixvox.corpus.decoding import DecodeOptions


def encode_entry(task: Task, *, commit: CommitFunction, options: EncodeOptions, threads: int) -> Outcome:
    """Encode the entry of `task` if it is plain audio or a .mxv file to transcode; otherwise copy or exclude it."""
    copier = _Copier(commit, options.force, options.settings.get("model"))
    if task.entry_type != "file":
        return copier.copy_directory_or_link(task)
    encoding = _ResumableEncoding(task, options, threads)
    if encoding.can_skip_without_parsing_input():
        return Outcome("skipped", outputs=[task.output])
    input_file = InputFile(task.source)
    with classify_file(task.source, options.input_options) as classification:
        if classification.kind == "audio":
            return encoding.encode_tracks(FileEncoder(input_file, classification, options, threads, commit))
    if classification.kind == "not a file":
        return create_excluded_outcome(task.source, classification)
    if classification.kind == "mxv":  # it is audio, so it has an output even with --only-audio
        return encoding.transcode_or_copy(copier)
    if classification.reason == LOSSY_AUDIO and task.copy_path is None:  # this too is audio
        task = task._replace(copy_path=task.output.with_name(task.source.name))
    outcome = copier.copy_other_file(task, classification.reason)
    if outcome.status == "copied" and not options.input_options.keep_tags and classification.reason != NOT_AUDIO:
        outcome.warnings.append(f"it is copied with all its tags, since {classification.reason}")
    return outcome


def decode_entry(task: Task, *, commit: CommitFunction, options: DecodeOptions, threads: int) -> Outcome:
    """Decode the entry of `task` if it is a .mxv file, and otherwise copy or exclude it."""
    from mixvox.corpus.decoding import decode_file, open_file_decoder

    copier = _Copier(commit, options.force, options.model)
    if task.entry_type != "file":
        return copier.copy_directory_or_link(task)
    source, output, tracks = task.source, task.output, task.additional_tracks
    if classification := classify_non_file(source, MXV_SUFFIXES):
        return create_excluded_outcome(source, classification)
    if not is_mxv_file(source):
        return copier.copy_other_file(task, NOT_AUDIO)
    if _must_keep_output(output, options.force):
        with _report_output_conflict(output, source), open_file_decoder([source, *tracks], options, threads) as decoder:
            if difference := resume.find_decoded_difference(decoder, output):
                raise MixvoxError(difference)
        return Outcome("skipped", outputs=[output])

    _prepare_output_path(source, output, options.model)
    outcome = decode_file(source, output, options=options, threads=threads, additional_tracks=tracks, commit=commit)
    (info,) = outcome.coded.values()
    is_renamed = options.output_format == ORIGINAL_FORMAT and info.source_name not in (None, output.name)
    if is_renamed and not outcome.warnings:
        outcome.warnings.append(
            f"its stored name, {info.source_name}, is taken or invalid, so the output is {output.name}"
        )
    return outcome


def verify_entry(task: Task, *, quick: bool, model: ModelSource | None, threads: int) -> Outcome:
    """Check the entry of `task` for corruption. Unless the user passed its path, exclude it if it is no .mxv file."""
    if not task.is_explicit:
        classification = classify_non_file(task.source, MXV_SUFFIXES)
        if classification or not is_mxv_file(task.source):
            return create_excluded_outcome(task.source, classification)
    return verify_file(task.source, quick=quick, model=model, threads=threads)


def create_excluded_outcome(path: Path, classification: Classification | None = None) -> Outcome:
    """Return the outcome of an entry that is neither converted nor copied.

    An entry that is not a regular file gets a warning. Regular files are only counted by suffix, because a corpus may
    have a transcript for every recording.
    """
    if classification and classification.kind == "not a file":
        return Outcome("left_out", reason="not files", warnings=[f"left out: {classification.reason}"])
    return Outcome("left_out", reason=path.suffix.lower() or "no suffix")


def has_directory_or_link_output(task: Task) -> bool:
    """Return whether the output of an "empty directory" or "link" task exists. A real directory may replace a link."""
    if task.entry_type == "link" and task.output.is_symlink():
        return task.output.readlink() == Path(task.link_target)
    return task.output.is_dir()


@dataclass
class _ResumableEncoding:
    """Encodes those tracks of one input that have no output yet, and checks the outputs that exist."""

    task: Task
    options: EncodeOptions
    threads: int

    def can_skip_without_parsing_input(self) -> bool:
        """Return whether the output is up to date, in the common case that can be decided without FFmpeg.

        In that case the input has one track and no tags of its own, and the output omits nothing. A matching
        fingerprint then implies that the tags and the metadata match. False means only that the input must be parsed.
        """
        options, input_options, output = self.options, self.options.input_options, self.task.output
        if options.force or input_options.first_track_index or not input_options.keep_tags:
            return False
        if output.is_file() and self.task.source.is_file():
            with suppress(MixvoxError, OSError):  # `encode_tracks` reports the error
                info, source = read_intact_info(output)
                if info.fingerprint and source and not source.omission and info.tags == options.added_tags:
                    return not self._find_header_difference(info, self._compute_fingerprint(0, track_count=1))
        return False

    def encode_tracks(self, encoder: FileEncoder) -> Outcome:
        """Encode each selected track, or check its output if that exists."""
        track_count, skipped_paths = encoder.classification.reader.track_count, []
        for track_index in self.options.input_options.list_track_indices(track_count):
            path = get_track_path(self.task.output, track_index, self.task.reserved_stems)
            fingerprint = self._compute_fingerprint(track_index, track_count)
            if _must_keep_output(path, self.options.force):
                with _report_output_conflict(path):
                    if difference := self._find_difference(path, fingerprint, encoder.classification, track_index):
                        raise MixvoxError(difference)
                skipped_paths.append(path)
            else:
                _prepare_output_path(self.task.source, path, self.options.settings.get("model"))
                encoder.encode_track(track_index, path, fingerprint)
        return encoder.outcome if encoder.outcome.coded else Outcome("skipped", outputs=skipped_paths)

    def transcode_or_copy(self, copier: _Copier) -> Outcome:
        """Transcode or copy an input that is a .mxv file, or check its output if that exists."""
        source, output, options = self.task.source, self.task.output, self.options
        with open_transcoder(source, options, self.threads) as transcoder:
            reason = transcoder.find_copy_reason() if options.requests_transcoding else None
            if options.requests_transcoding and reason is None:
                fingerprint = resume.compute_fingerprint(self._input_digest, 0, track_count=1, raw_format=None)
                if not _must_keep_output(output, options.force):
                    _prepare_output_path(source, output, options.settings.get("model"))
                    return transcoder.write_transcoded(output, commit=copier.commit, fingerprint=fingerprint)
                with _report_output_conflict(output):
                    if difference := self._find_transcoding_difference(transcoder, fingerprint):
                        raise MixvoxError(difference)
                return Outcome("skipped", outputs=[output])
        coded = {get_file_name(output): transcoder.decoder.info}
        outcome = Outcome("copied" if reason else "done", outputs=[output], reason=reason, coded=coded)
        if not copier.copy_file(source, output):
            outcome.status = "skipped"
        elif transcoder.changes_tags:
            reason = reason or "no --quality, --bitrate or --codec was given"
            outcome.warnings.append(f"it is copied with its tags unchanged, since {reason}")
        return outcome

    def _find_transcoding_difference(self, transcoder: Transcoder, fingerprint: str) -> str | None:
        """Return how the existing output differs from the one that `transcoder` would write, or None."""
        from mixvox.audio.foreign_metadata import find_metadata_difference

        with open_decoder(self.task.output, self.options.settings.get("model"), threads=self.threads) as decoder:
            check_integrity(decoder)
            if difference := (
                resume.find_setting_difference(decoder.info, self.options.settings)
                or resume.find_fingerprint_difference(decoder.info, fingerprint)
                or resume.find_tag_difference(decoder.info.tags, transcoder.tags)
                or find_metadata_difference(decoder.read_metadata(), transcoder.metadata)
                or resume.find_source_difference(decoder.source, transcoder.source_info)
            ):
                return difference
            if decoder.info.fingerprint is None:  # no directory job wrote it, so only its audio identifies its input
                return resume.measure_transcoding_distortion(transcoder.decoder, decoder).difference
        return None

    @cached_property
    def _input_digest(self) -> bytes:
        return resume.compute_file_digest(self.task.source)

    def _compute_fingerprint(self, track_index: int, track_count: int) -> str:
        raw_format = infer_raw_format(self.task.source, self.options.input_options.raw_format)
        return resume.compute_fingerprint(self._input_digest, track_index, track_count, raw_format)

    def _find_header_difference(self, info: Info, fingerprint: str) -> str | None:
        """Return how an output's fingerprint, settings or stored name differ from the expected ones, or None."""
        return (
            resume.find_fingerprint_difference(info, fingerprint)
            or resume.find_setting_difference(info, self.options.settings)
            or resume.find_name_difference(info, self.task.source)
        )

    def _find_difference(
        self, path: Path, fingerprint: str, classification: Classification, track_index: int
    ) -> str | None:
        """Return how the .mxv file at `path` differs from the one that this job would write for a track, or None."""
        from mixvox.audio.foreign_metadata import find_metadata_difference

        info, source = read_intact_info(path)
        if difference := self._find_header_difference(info, fingerprint):
            return difference
        input_options = self.options.input_options
        with (
            classification.reader.open_track(track_index) as reader,
            open_decoder(path, self.options.settings.get("model"), threads=self.threads) as decoder,
        ):
            if difference := resume.find_tag_difference(info.tags, self.options.select_tags(reader.tags)):
                return difference
            expected_metadata = select_metadata(classification, input_options, track_index)
            if difference := find_metadata_difference(decoder.read_metadata(), expected_metadata):
                return difference
            if not input_options.keep_tags and source and source.omission != "tags":
                return "it stores the name of its input, which --no-tags omits"
            if info.fingerprint is None:  # no directory job wrote it, so only its audio identifies its input
                return resume.measure_distortion(reader, decoder, range(decoder.frame_count)).difference
        return None


@dataclass
class _Copier:
    """Copies to the output tree the entries that a job does not convert."""

    commit: CommitFunction
    force: bool
    model: ModelSource | None  # no copy may overwrite its file

    def copy_other_file(self, task: Task, reason: str | None) -> Outcome:
        """Copy a file that is not converted because of `reason`, or exclude it if `task` has no `copy_path`."""
        if task.copy_path is None:
            return create_excluded_outcome(task.source)
        is_new = self.copy_file(task.source, task.copy_path)
        return Outcome("copied" if is_new else "skipped", outputs=[task.copy_path], reason=reason)

    def copy_file(self, source: Path, destination: Path) -> bool:
        """Copy `source` to `destination` and return True, or return False if an identical file is already there."""
        if source == destination:
            return False
        input_file = InputFile(source)
        if _must_keep_output(destination, self.force):
            with _report_output_conflict(destination, source):
                if not resume.have_same_bytes(source, destination):
                    raise MixvoxError("its contents differ")
            return False
        _prepare_output_path(source, destination, self.model)
        with (
            source.open("rb") as input_stream,
            open_destination(destination, [source], replace=self.force, commit=self.commit) as output_stream,
        ):
            shutil.copyfileobj(input_stream, output_stream)
            input_file.check_unchanged()
        return True

    def copy_directory_or_link(self, task: Task) -> Outcome:
        """Create the output of an "empty directory" or "link" task, unless it exists."""
        if has_directory_or_link_output(task):
            return Outcome("skipped", outputs=[task.output], reason=task.entry_type)
        if task.entry_type == "empty directory":
            create_directory(task.output, task.source)
        else:
            if self.force and task.output.is_symlink():
                task.output.unlink()
            create_directory(task.output.parent, task.source.parent)
            task.output.symlink_to(task.link_target, target_is_directory=True)
        return Outcome("copied", outputs=[task.output], reason=task.entry_type)


def _must_keep_output(output: Path, force: bool) -> bool:
    """Return whether something exists at `output`, even a dangling link, that the job may not replace."""
    return not force and os.path.lexists(output)


@contextmanager
def _report_output_conflict(output: Path, source: Path | None = None) -> Iterator[None]:
    """Rephrase any error in the `with` block as the reason why the existing `output` cannot be skipped.

    The message starts with `source` if that is given.
    """
    try:
        check_regular_file(output)
        yield
    except (MixvoxError, OSError) as error:
        reason = format_error(error)
        for path in (source, output):
            reason = reason.removeprefix(f"{path}: ")
        message = f"{output} exists, but {reason}; remove it, or add --force to replace every output"
        raise MixvoxError(f"{source}: {message}" if source else message) from error


def _prepare_output_path(source: Path, output: Path, model: ModelSource | None) -> None:
    """Create the directory of `output`, and check that writing `output` destroys neither `source` nor `model`.

    A link or a pipe at `output` is removed rather than written through, because it could lead to an input.
    """
    if os.path.lexists(output):
        check_not_overwriting(output, "the model", model if isinstance(model, str | os.PathLike) else None)
        if output.is_symlink() or not (output.is_file() or output.is_dir()):
            output.unlink()
        check_not_overwriting(output, "the input", source)
    create_directory(output.parent, source.parent)
