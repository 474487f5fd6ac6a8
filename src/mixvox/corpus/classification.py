"""Decides whether a file is audio to convert. Encoding, verification, resuming and training share this one decision.

A file is *plain audio* if it starts with the signature of an audio format, and a .mxv file can store everything else
that it contains. A directory job converts plain audio, and copies every other file unchanged.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal

from mixvox.audio.containers import mpeg_audio
from mixvox.audio.containers.base import Sections, UnstorableError
from mixvox.audio.raw_formats import RAW_CODECS, UNAMBIGUOUS_RAW_SUFFIXES, RawFormat, infer_raw_format
from mixvox.audio.reading.signatures import identify_container, identify_frame_format
from mixvox.audio.suffixes import (
    ALL_AUDIO_SUFFIXES,
    FRAME_SUFFIXES,
    MXV_MAGIC,
    MXV_SUFFIXES,
    STREAM_SUFFIXES,
    has_suffix,
)
from mixvox.container.syntax.chunks import pack_pairs
from mixvox.container.syntax.structures import MAX_TAGS_BYTES
from mixvox.corpus.file_discovery import NotAFileError, check_regular_file, create_no_files_error, list_files
from mixvox.corpus.task import NOT_AUDIO
from mixvox.errors import MixvoxError, NotAudioError
from mixvox.files.streams import get_file_name

if TYPE_CHECKING:
    from mixvox.audio.reader import AudioReader

type File = Path | BinaryIO

LOSSY_AUDIO = "it holds lossy audio"  # so a lossless job copies it, since its decoded samples would be larger
_PREFIX_BYTES = 1024  # the number of leading bytes in which signatures are recognised


@dataclass(frozen=True)
class InputOptions:
    """The options that control how audio inputs are read."""

    track_index: int | None = None  # the index of the one track to read, from 0; None selects all tracks
    raw_format: RawFormat | None = None  # the format of inputs that have no header
    keep_tags: bool = True
    extract_audio: bool = False  # whether to convert the audio of a file that is not plain audio, such as a video
    is_lossless: bool = False  # whether the input is for the lossless codec

    def list_track_indices(self, track_count: int) -> list[int]:
        """Return the indices of the selected tracks of an input that has `track_count` tracks."""
        return list(range(track_count)) if self.track_index is None else [self.track_index]

    @property
    def first_track_index(self) -> int:
        """The index of the first selected track."""
        return self.track_index or 0


def build_input_options(
    *,
    only_audio: bool = False,
    extract_audio: bool = False,
    no_tags: bool = False,
    track: int | None = None,
    raw_coding: str | None = None,
    raw_rate: int | None = None,
    raw_channels: int | None = None,
) -> InputOptions:
    """Validate the command's options of these names, and return them as `InputOptions`. `track` counts from 1."""
    if track is not None and track < 1:
        raise MixvoxError(f"track must be at least 1: got {track}")
    if raw_coding not in (None, *RAW_CODECS):
        raise MixvoxError(f"raw_coding must be one of {', '.join(RAW_CODECS)}: got {raw_coding!r}")
    raw_format = RawFormat(raw_coding, raw_rate, raw_channels)
    return InputOptions(
        track_index=None if track is None else track - 1,
        raw_format=raw_format if any(raw_format) else None,
        keep_tags=not no_tags,
        extract_audio=extract_audio or only_audio,
    )


@dataclass
class Classification:
    """The kind of a file. Only the kind "audio" has `metadata` and a `reader`."""

    kind: Literal["audio", "mxv", "other", "not a file"]
    reason: str | None = None  # why the file is not plain audio; also set if its audio is extracted nevertheless
    metadata: Sections = field(default_factory=dict)
    _reader: AudioReader | None = None

    @property
    def reader(self) -> AudioReader:
        assert self._reader is not None, f"a file of kind {self.kind!r} has no reader"
        return self._reader


@contextmanager
def classify_file(file: File, options: InputOptions, is_explicit: bool = False) -> Iterator[Classification]:
    """Yield the classification of `file`.

    For audio, the reader is open inside the `with` block, and errors raised there are prefixed with the file's name.
    A file that cannot be read as audio raises an error if the user passed its path (`is_explicit`), if it is a
    stream, or if its suffix indicates audio. Otherwise its kind is "other".
    """
    if isinstance(file, Path) and not is_explicit and (classification := _classify_by_signature(file)):
        yield classification
        return
    from mixvox.audio.reader import open_audio

    name = get_file_name(file)
    raw_format = infer_raw_format(name, options.raw_format) or (options.raw_format if is_explicit else None)
    with ExitStack() as resources:
        try:
            reader = resources.enter_context(open_audio(file, options.first_track_index, raw_format))
        except (NotAudioError, UnstorableError) as error:
            if not isinstance(file, Path) or is_explicit or _is_corrupt_audio(file):
                raise
            reason = f"it holds {error.reason}" if isinstance(error, UnstorableError) else NOT_AUDIO
            yield Classification("other", reason)
            return
        classification = _classify_contents(reader, None if is_explicit else name, options)
        if classification.kind == "audio":
            yield classification
            return
    yield classification


def is_mxv_file(path: Path) -> bool:
    """Return whether `path` has the suffix or the signature of a .mxv file."""
    return has_mxv_signature(_read_prefix(path)) or has_suffix(path, MXV_SUFFIXES)


def has_mxv_signature(prefix: bytes) -> bool:
    """Return whether a file that starts with `prefix` is a .mxv file."""
    # A text file may start with the magic too. The next byte of a .mxv file is its version, which is not a text byte.
    is_text = prefix[len(MXV_MAGIC) :][:1] >= b"\t"
    return prefix.startswith(MXV_MAGIC) and not is_text


def classify_non_file(path: Path, input_suffixes: frozenset[str]) -> Classification | None:
    """Return the classification of an entry that is not a regular file, or None for a regular file.

    Such an entry, for example a pipe or a dangling link, raises `NotAFileError` if it has one of `input_suffixes`.
    """
    try:
        check_regular_file(path)
    except NotAFileError as error:
        if has_suffix(path, input_suffixes):
            raise
        return Classification("not a file", str(error).removeprefix(f"{path}: "))
    return None


def find_audio_files(paths: Iterable[Path]) -> list[Path]:
    """Return `paths`, with each directory replaced by the sorted audio files under it that are not hidden."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        visible_files = (file for file in list_files(path) if not _is_hidden(file.relative_to(path)))
        if not (audio_files := sorted(filter(_may_contain_audio, visible_files))):
            raise create_no_files_error(path, "audio")
        files += audio_files
    return files


def _is_hidden(relative_path: Path) -> bool:
    return any(component.startswith(".") for component in relative_path.parts)


def _may_contain_audio(path: Path) -> bool:
    if classify_non_file(path, ALL_AUDIO_SUFFIXES):
        return False
    with suppress(MixvoxError), classify_file(path, InputOptions(extract_audio=True)) as classification:
        return classification.kind == "audio"
    return True  # the file is unreadable audio, and the caller reports that when it reads the file


def _classify_by_signature(path: Path) -> Classification | None:
    """Return the classification that follows from the suffix and the first bytes, or None if it requires FFmpeg.

    FFmpeg is never given a file that shows no sign of being audio, because it would search the file for audio frames.
    """
    if classification := classify_non_file(path, ALL_AUDIO_SUFFIXES):
        return classification
    if is_mxv_file(path):
        return Classification("mxv")
    if infer_raw_format(path) or has_suffix(path, ALL_AUDIO_SUFFIXES | STREAM_SUFFIXES):
        return None
    prefix = _read_prefix(path)
    if _has_container_signature(prefix) or identify_frame_format(prefix):
        return None
    return Classification("other", NOT_AUDIO)


def _is_corrupt_audio(path: Path) -> bool:
    """Return whether a file in which no audio was found should have contained some, judging by its suffix.

    This is false for a valid container with no audio stream, such as a silent video, and for a file of another program
    that uses the suffix of a raw format.
    """
    prefix = _read_prefix(path)
    if _has_container_signature(prefix) or (prefix and has_suffix(path, UNAMBIGUOUS_RAW_SUFFIXES)):
        return False
    return has_suffix(path, ALL_AUDIO_SUFFIXES)


def _has_container_signature(prefix: bytes) -> bool:
    """Return whether `prefix` starts with an ID3v2 tag or with the signature of a container format."""
    return prefix.startswith(b"ID3") or bool(identify_container(prefix))


def _classify_contents(reader: AudioReader, name: str | None, options: InputOptions) -> Classification:
    """Return the classification of a file with readable audio. If `name` is None, the kind is always "audio"."""
    from mixvox.audio.foreign_metadata import extract_metadata

    if name is not None and _has_non_audio_records(reader, name):
        return Classification("other", "it holds other data among its audio")
    if name is not None and options.keep_tags and len(pack_pairs(reader.tags.items())) > MAX_TAGS_BYTES:
        return Classification("other", f"it holds over {MAX_TAGS_BYTES >> 20} MiB of tags")
    if name is not None and options.is_lossless and not reader.sample_format and not reader.other_streams:
        return Classification("other", LOSSY_AUDIO)
    try:
        return Classification("audio", None, extract_metadata(reader, options.is_lossless), reader)
    except UnstorableError as error:
        is_extracted = name is None or options.extract_audio
        return Classification("audio", str(error), {}, reader) if is_extracted else Classification("other", str(error))


def _has_non_audio_records(reader: AudioReader, name: str) -> bool:
    """Return whether the file appears to be a data set that interleaves audio with other records.

    In a file with an audio suffix, extra bytes are attributed to a faulty recorder instead.
    """
    file = reader.first_file
    if file.is_raw or file.end_offset is None:
        return False
    if file.format in ("mp3", "aac"):
        if has_suffix(name, FRAME_SUFFIXES):
            return False
        byte_count = file.end_offset - file.start_offset
        return reader.has_later_files or not mpeg_audio.is_only_frames(file.read_at, byte_count)
    if has_suffix(name, ALL_AUDIO_SUFFIXES):
        return False
    if (header := file.pcm_header) and header.data_size:
        declared_end_offset = file.start_offset + header.data_offset + header.data_size
        if file.find_samples_stop() > declared_end_offset:
            return True
    return reader.has_later_files


def _read_prefix(path: Path) -> bytes:
    with path.open("rb", buffering=0) as stream:
        return stream.read(_PREFIX_BYTES)
