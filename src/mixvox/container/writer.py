"""The public ways to write a .mxv file: `encode` and `write` for one array, and `Writer` for a stream of chunks."""

import io
import os
import re
import warnings
import weakref
from contextlib import suppress
from types import TracebackType
from typing import BinaryIO, Self, Unpack

from numpy.typing import ArrayLike

from mixvox.audio.samples import reshape_to_2d
from mixvox.container.encoder import Encoder, build_header
from mixvox.container.file_info import Info
from mixvox.container.settings import EncodingKeywords, Settings
from mixvox.errors import MixvoxError
from mixvox.files.atomic_file import AtomicFile
from mixvox.files.output import check_output_path, commit_durably, open_destination, wrap_complete_writer
from mixvox.files.streams import Destination, get_file_name, is_special_file

_FINGERPRINT_PATTERN = re.compile("([0-9a-f]{2}){1,32}")


class Writer:
    """Encodes a recording of any length, chunk by chunk, to a path, a file object or a pipe.

    It takes the settings of `encode`, and writes the same bytes however the samples are divided into chunks. Its memory
    use does not grow with the recording.

    The file at a path is created when the writer is closed. Until then the audio goes to a file in the same directory
    whose name ends in ".partial". That file remains if the `with` block raises an exception, the writer is never
    closed, or the process is killed.

        with mixvox.Writer("call.mxv", 8000, channels=2) as writer:
            for chunk in chunks:
                writer.write(chunk)
    """

    def __init__(
        self, file: Destination | AtomicFile, sample_rate: int, channels: int = 1, **settings: Unpack[EncodingKeywords]
    ) -> None:
        self._recording = _Recording(file, sample_rate, channels, Settings(**settings))
        self._encoder = self._recording.encoder
        weakref.finalize(self, self._recording.preserve_unclosed)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self._recording.preserve_after_error(error)

    @property
    def info(self) -> Info:
        """The properties of the file so far. They are final once the writer is closed."""
        return self._encoder.info

    @property
    def fingerprint(self) -> str | None:
        """Up to 32 bytes in hexadecimal that identify the source. Set it at any time before closing."""
        return self._encoder.fingerprint

    @fingerprint.setter
    def fingerprint(self, value: str | None) -> None:
        self._recording.check_open()
        if value is not None and not (isinstance(value, str) and _FINGERPRINT_PATTERN.fullmatch(value)):
            raise MixvoxError(f"fingerprint must be 1 to 32 bytes in lower-case hexadecimal, not {value!r}")
        self._encoder.fingerprint = value

    def write(self, samples: ArrayLike) -> None:
        """Append `samples` of shape (frames,) or (frames, channels). They are copied, so the array may be reused."""
        self._recording.check_open()
        array, channel_count = reshape_to_2d(samples), self._encoder.header.channel_count
        if array.shape[1] != channel_count:
            raise MixvoxError(f"samples must have shape (frames, {channel_count}) for this writer, not {array.shape}")
        try:
            self._encoder.write_samples(array)
        except BaseException as error:
            # Part of `samples` may be encoded already, so further writes would be misaligned. This closes the writer.
            self._recording.preserve_after_error(error)
            raise

    def close(self) -> None:
        """Encode the remaining samples and complete the file. A file object that the caller opened stays open."""
        try:
            self._recording.commit_output()
        except BaseException as error:
            self._recording.preserve_after_error(error)
            raise

    def abort(self) -> None:
        """Discard the recording. A path is left unchanged, and nothing more is written to a file object."""
        self._recording.discard_output()


class _Recording:
    """A writer's encoder and output, which is finally committed, discarded, or preserved as a partial file.

    This state is separate from `Writer` so that a finaliser can use it after an unclosed writer is garbage-collected.
    """

    def __init__(self, file: Destination | AtomicFile, sample_rate: int, channels: int, settings: Settings) -> None:
        try:
            header = build_header(settings, sample_rate, channels)
        except MixvoxError:
            if isinstance(file, AtomicFile):
                file.discard()
            raise
        self._owned_stream: BinaryIO | None = None
        if isinstance(file, str | os.PathLike):
            path = check_output_path(file)
            if is_special_file(path):
                file = self._owned_stream = path.open("wb")
            else:
                file = AtomicFile(path, is_recording=True)
        if isinstance(file, AtomicFile):
            self._atomic_file: AtomicFile | None = file
            self._name, stream = os.fspath(file.path), file.stream
            self._owned_stream = stream
        else:
            self._atomic_file, self._name, stream = None, get_file_name(file) or "a file object", file
        is_private_stream = self._atomic_file is not None  # so worker threads may write to it at any time
        self.encoder = Encoder(wrap_complete_writer(stream), header, settings, write_in_background=is_private_stream)
        self._process_id, self._is_closed, self._is_finished = os.getpid(), False, False
        self._failure_note: str | None = None  # after an error, says where the audio was preserved

    def check_open(self) -> None:
        if os.getpid() != self._process_id:
            raise MixvoxError(f"the writer belongs to process {self._process_id}; a forked child must open its own")
        if self._is_closed:
            raise MixvoxError("the writer is closed")

    def commit_output(self) -> None:
        if self._failure_note and os.getpid() == self._process_id:
            raise MixvoxError(f"{self._name} is incomplete: an earlier error closed its writer; {self._failure_note}")
        if self._is_open():
            self._finish_encoding(write_index=True)
            if self._atomic_file:
                commit_durably(self._atomic_file)
            self._release_resources()

    def discard_output(self) -> None:
        if self._is_open():
            self._release_resources()
            if self._atomic_file:
                self._atomic_file.discard()

    def preserve_after_error(self, error: BaseException) -> None:
        if message := self._preserve_audio():
            self._failure_note = message
            error.add_note(message)

    def preserve_unclosed(self) -> None:
        if message := self._preserve_audio():
            warnings.warn(f"the writer of {self._name} was never closed; {message}", stacklevel=1)

    def _preserve_audio(self) -> str | None:
        """Write out any audio so far, close the writer, and return a message with the audio's location, or None.

        The result must not look like a successful recording. So a partial file is completed but not renamed, and any
        other destination gets no index.
        """
        if not self._is_open() or not self.encoder.frame_count:
            self.discard_output()
            return None
        self.encoder.stop_threads(wait=False)  # the garbage collector may call this from a worker thread
        with suppress(Exception):  # a second error must not mask the first
            self._finish_encoding(write_index=self._atomic_file is not None)
        self._release_resources()
        location = self._atomic_file.temporary_path if self._atomic_file else self._name
        if not self._is_finished:
            return f"the blocks that could be written are in {location}; decode them with salvage"
        advice = "" if self._atomic_file else ", with no index; decode it with salvage"
        return f"{self.encoder.info.duration:.2f} s of audio is saved in {location}{advice}"

    def _finish_encoding(self, write_index: bool) -> None:
        if not self._is_finished:
            self.encoder.finish_file(write_index)
            self._is_finished = True

    def _release_resources(self) -> None:
        self._is_closed = True
        self.encoder.stop_threads()
        if self._owned_stream:
            with suppress(OSError):  # every write was flushed, so a write error has already been raised
                self._owned_stream.close()

    def _is_open(self) -> bool:
        """Return False in a forked child too, which must not modify its parent's recording when it exits."""
        return not self._is_closed and os.getpid() == self._process_id


def write(file: Destination, samples: ArrayLike, sample_rate: int, **settings: Unpack[EncodingKeywords]) -> None:
    """Encode samples to a path or a file object, with the settings of `encode`. A path is replaced atomically."""
    array, parsed_settings = reshape_to_2d(samples), Settings(**settings)
    header = build_header(parsed_settings, sample_rate, array.shape[1])
    with open_destination(file) as stream, Encoder(stream, header, parsed_settings) as encoder:
        encoder.write_samples(array)
        encoder.finish_file()


def encode(samples: ArrayLike, sample_rate: int, **settings: Unpack[EncodingKeywords]) -> bytes:
    """Encode a recording, and return the bytes of a .mxv file.

    Args:
        samples: An array of shape (frames,) or (frames, channels), of int16, int32, or floats with full scale 1.
        sample_rate: The sample rate in Hz.
        quality: From 0 to 10, for a codec with a quality scale.
        bitrate: The bit rate of the entire file in kb/s, shared by its channels. Pass this or `quality`, not both.
        codec: "adaptive" (the default), "lossless", "gmm", "ar-gmm", "ar-klt" or "mlt".
        model: The path of your own model file, which also selects the codec.
        embed_model: If False, your own model is not stored in the file, and decoding then needs `model`.
        block_seconds: From 1 to 10 (the default). With shorter blocks, corruption loses less audio but quality drops.
        threads: The number of blocks to encode in parallel. The default is one for each core.
        tags: A dictionary from strings to strings, of up to 10,000 entries and 1 MiB.
        channel_layout: The loudspeaker position of each channel, in FFmpeg's notation: "5.1", "FL+FR+FC" or "0x7".
        coherence: "keep" spends more bits on the channels of a microphone array. It is the default if there are three
            or more channels, and neither `quality` nor `bitrate` is given.
        constraint, criterion: The options of "ar-klt" and "mlt".
    """
    stream = io.BytesIO()
    write(stream, samples, sample_rate, **settings)
    return stream.getvalue()
