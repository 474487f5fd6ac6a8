"""Verifies outputs against their originals, so that the originals can be deleted.

Each track of an audio file must have a .mxv file with the same audio and metadata. An original that is a .mxv file
must have a copy or a transcoded file. Every other file must have a copy with the same bytes.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mixvox.audio.containers.base import Sections
from mixvox.audio.foreign_metadata import find_metadata_difference
from mixvox.codecs.registry import LOSSLESS_NAME
from mixvox.container.decoder import Decoder, open_decoder
from mixvox.container.reader import info as read_info
from mixvox.container.settings import ModelSource
from mixvox.corpus import resume
from mixvox.corpus.classification import LOSSY_AUDIO, Classification, InputOptions, classify_file, is_mxv_file
from mixvox.corpus.directory_jobs import create_excluded_outcome, has_directory_or_link_output
from mixvox.corpus.encoding import select_metadata
from mixvox.corpus.integrity import read_intact_info
from mixvox.corpus.output_names import get_track_path
from mixvox.corpus.task import NOT_AUDIO, Outcome, Task
from mixvox.corpus.transcoding import remove_source_name, select_stored_metadata
from mixvox.errors import MixvoxError, prefix_errors
from mixvox.files.output import CommitFunction
from mixvox.files.streams import get_file_name

_EXTRACTION_ADVICE = "give --extract-audio if its audio is all that you need"


@dataclass(frozen=True)
class Verification:
    """A job that takes the same tasks as encoding, and checks their outputs instead of writing them."""

    real_originals: Path  # the resolved path of the file or directory that the user may delete afterwards
    input_options: InputOptions
    only_audio: bool
    model: ModelSource | None

    def __call__(self, task: Task, *, commit: CommitFunction, threads: int) -> Outcome:
        """Verify the outputs of `task`. `commit` is unused, but is passed for every task that has a destination."""
        if task.entry_type != "file":
            if not (has_directory_or_link_output(task) or self.only_audio):
                problem = f"the {task.entry_type} {task.output} is missing"
                raise MixvoxError(f"{task.source}: {problem}; encode again to add it")
            return Outcome("copied", outputs=[task.output], reason=task.entry_type)
        if task.is_explicit and is_mxv_file(task.source):
            return self._verify_mxv_output(task, threads)
        options = replace(self.input_options, is_lossless=self._is_from_lossless_job(task))
        with classify_file(task.source, options, task.is_explicit) as classification:
            if classification.kind == "audio":
                return self._verify_tracks(task, classification, threads)
        if classification.kind == "mxv":
            return self._verify_mxv_output(task, threads)
        if classification.kind == "not a file" or (self.only_audio and classification.reason != LOSSY_AUDIO):
            return create_excluded_outcome(task.source, classification)
        return self._verify_other_copy(task, classification.reason)

    def _is_from_lossless_job(self, task: Task) -> bool:
        """Return whether the original has a lossless .mxv file or, as lossy audio then has, only a copy."""
        path = self._get_output_path(task, self.input_options.first_track_index)
        if not path.is_file():
            return task.copy_path is not None and task.copy_path.is_file()
        with suppress(MixvoxError, OSError):  # verifying the file reports the error
            return read_info(path).codec == LOSSLESS_NAME
        return False

    def _get_output_path(self, task: Task, track_index: int) -> Path:
        is_explicit_output = task.is_explicit and track_index == self.input_options.first_track_index
        return task.output if is_explicit_output else get_track_path(task.output, track_index, task.reserved_stems)

    def _verify_tracks(self, task: Task, classification: Classification, threads: int) -> Outcome:
        """Compare each selected track with its .mxv file. The outcome has the highest distortion of any of them."""
        options, file_reader = self.input_options, classification.reader
        if classification.reason and not options.extract_audio:
            raise MixvoxError(f"{classification.reason}, which a .mxv file cannot store; {_EXTRACTION_ADVICE}")
        outcome, distortions = Outcome(), []
        for track_index in options.list_track_indices(file_reader.track_count):
            path = self._get_output_path(task, track_index)
            self._check_independent_output(path, task.source)
            with (
                file_reader.open_track(track_index) as reader,
                open_decoder(path, self.model, threads=threads) as decoder,
            ):
                self._check_metadata(decoder, select_metadata(classification, options, track_index), reader.tags)
                if not task.is_explicit and (difference := resume.find_name_difference(decoder.info, task.source)):
                    raise MixvoxError(f"{difference}; encode it again with --force")
                distortions.append((resume.measure_distortion(reader, decoder, range(decoder.frame_count)), path))
                outcome.coded[get_file_name(path)] = decoder.info
                outcome.outputs.append(path)
                outcome.warnings += reader.warnings
        worst_distortion, worst_path = max(distortions, key=lambda entry: entry[0].score)
        if worst_distortion.difference or any(info.codec != LOSSLESS_NAME for info in outcome.coded.values()):
            outcome.worst_distortion = worst_distortion
        if worst_distortion.difference:
            outcome.mark_failed(f"{task.source}: {worst_path}: {worst_distortion.difference}")
        return outcome

    def _check_metadata(self, decoder: Decoder, expected: Sections, original_tags: Mapping[str, str]) -> None:
        """Raise `MixvoxError` if the .mxv file lacks any of the `expected` metadata or of `original_tags`.

        Tags are compared by name only, because --tag may have replaced their values.
        """
        stored_metadata = decoder.read_metadata()  # checks its CRC, even if it is not compared
        if not self.input_options.keep_tags:
            return
        actual = {name: stored_metadata[name] for name in expected if name in stored_metadata}
        stored_tag_names = set(map(str.casefold, decoder.info.tags))
        missing_tags = {name: value for name, value in original_tags.items() if name.casefold() not in stored_tag_names}
        if difference := find_metadata_difference(actual, expected) or resume.find_tag_difference({}, missing_tags):
            raise MixvoxError(f"{difference}; encode it again with --force, or give --no-tags if that may be lost")

    def _verify_mxv_output(self, task: Task, threads: int) -> Outcome:
        """Verify the copy or the transcoded file of an original that is itself a .mxv file."""
        with prefix_errors(get_file_name(task.source)):
            self._check_independent_output(task.output, task.source)
            info, _ = read_intact_info(task.output)
        outcome = Outcome(outputs=[task.output], coded={get_file_name(task.output): info})
        if resume.have_same_bytes(task.source, task.output):
            return outcome
        read_intact_info(task.source)  # so that its corruption is not attributed to the output
        with (
            open_decoder(task.source, self.model, threads=threads) as original,
            open_decoder(task.output, self.model, threads=threads) as decoder,
        ):
            self._check_transcoded_metadata(original, decoder)
            distortion = resume.measure_transcoding_distortion(original, decoder)
        if distortion.difference or info.codec != LOSSLESS_NAME:
            outcome.worst_distortion = distortion
        if distortion.difference:
            outcome.mark_failed(f"{task.source}: {task.output}: {distortion.difference}")
        return outcome

    def _check_transcoded_metadata(self, original: Decoder, decoder: Decoder) -> None:
        """Raise `MixvoxError` unless `decoder` has the tags, metadata, source and channel layout of `original`."""
        expected_metadata = select_stored_metadata(original, is_lossless=decoder.info.codec == LOSSLESS_NAME)
        self._check_metadata(decoder, expected_metadata, original.info.tags)
        sources = [decoder.source, original.source]
        if not self.input_options.keep_tags:
            sources = [remove_source_name(source) for source in sources]
        if difference := resume.find_source_difference(*sources):
            raise MixvoxError(difference)
        if (layout := decoder.info.channel_layout) != original.info.channel_layout:
            raise MixvoxError(f"its channel layout is {layout}, not {original.info.channel_layout}")

    def _verify_other_copy(self, task: Task, reason: str | None) -> Outcome:
        """Verify the copy of an original that is not converted because of `reason`."""
        if task.copy_path is None:
            raise MixvoxError(f"{task.source}: it has no copy, because the output of another file has the same name")
        if reason == NOT_AUDIO:
            advice = "--only-audio excludes such files"
        else:
            advice = f"{reason}, so encode again to copy it, or {_EXTRACTION_ADVICE}"
        self._check_copy(task.source, task.copy_path, advice)
        return Outcome("copied", outputs=[task.copy_path], reason=reason)

    def _check_copy(self, original: Path, copy: Path, advice_if_missing: str = "") -> None:
        with prefix_errors(get_file_name(original)):
            self._check_independent_output(copy, original, advice_if_missing)
            if not resume.have_same_bytes(original, copy):
                raise MixvoxError(f"the contents of {copy} differ")

    def _check_independent_output(self, output: Path, original: Path, advice_if_missing: str = "") -> None:
        """Raise `MixvoxError` unless `output` is a file that would survive the deletion of the originals."""
        if not output.is_file():
            raise MixvoxError(f"{output} is missing" + (f"; {advice_if_missing}" if advice_if_missing else ""))
        real_path = Path(os.path.realpath(output))
        if real_path.is_relative_to(self.real_originals) or real_path == Path(os.path.realpath(original)):
            raise MixvoxError(f"{output} is only a link to {real_path}, which is among the originals")
