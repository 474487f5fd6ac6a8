"""The public ways to read a .mxv file: `info`, `read` and `decode`, `blocks` in constant memory, and `Reader`."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self, TypedDict, Unpack

import numpy as np
from numpy.typing import DTypeLike

from mixvox.arrays import Array
from mixvox.container.decoder import Decoder, format_corruption, open_decoder
from mixvox.container.file_info import Info
from mixvox.container.layout import FileLayout
from mixvox.container.rechunker import Rechunker
from mixvox.container.settings import ModelSource, parse_integer
from mixvox.errors import DamagedError, MixvoxError, prefix_errors
from mixvox.files.streams import Source, get_file_name, is_special_file, open_seekable

# The size of one read when a range is decoded into one array. The decoded array is far larger than this buffer.
ARRAY_READ_BYTES = 1 << 28


class DecodingKeywords(TypedDict, total=False):
    """The keywords that `mixvox.read` documents."""

    sample_rate: int | None
    model: ModelSource | None
    salvage: bool
    threads: int | None


def info(file: Source) -> Info:
    """Return the properties of a .mxv file from its header, tags and footer. The audio is not read or verified."""
    with prefix_errors(get_file_name(file)), open_seekable(file) as stream:
        layout = FileLayout(stream)
        file_info = layout.read_info()
        if messages := layout.list_corruption():
            raise DamagedError(format_corruption(messages))
        return file_info


def read(
    file: Source,
    start: int = 0,
    stop: int | None = None,
    dtype: DTypeLike = "float32",
    **keywords: Unpack[DecodingKeywords],
) -> tuple[Array, int]:
    """Decode a .mxv file, and return its samples and their rate.

    Args:
        file: A path, a file object or the file's bytes.
        start, stop: The frames to decode, as in a slice of the entire recording. Only their blocks are read.
        dtype: "float32" or "float64", with full scale 1; or "int16" or "int32", which saturate.
        sample_rate: Resample to this rate in Hz. `start` and `stop` then count frames at this rate.
        model: The path of a model that the file needs and does not embed.
        salvage: Return silence for corrupt blocks and warn, instead of raising `DamagedError`.
            A file with no intact block still raises it.
        threads: The number of blocks to decode in parallel. The default is one for each core.

    Returns:
        An array of shape (frames,) for one channel, or else (frames, channels); and the sample rate in Hz.
    """
    with open_decoder(file, **keywords) as decoder:
        samples = _read_range(decoder, decoder.resolve_frame_range(start, stop), dtype)
        _warn_about_corruption(get_file_name(file), decoder.list_corruption())
        return samples, decoder.sample_rate


def decode(
    data: Source,
    start: int = 0,
    stop: int | None = None,
    dtype: DTypeLike = "float32",
    **keywords: Unpack[DecodingKeywords],
) -> tuple[Array, int]:
    """Return the samples in `data`, which `encode` returned, and their rate. The arguments are those of `read`."""
    return read(data, start, stop, dtype, **keywords)


def blocks(
    file: Source,
    size: int,
    start: int = 0,
    stop: int | None = None,
    dtype: DTypeLike = "float32",
    **keywords: Unpack[DecodingKeywords],
) -> Iterator[Array]:
    """Yield the samples of `read` in arrays of `size` frames, in constant memory. The last array may be shorter."""
    size = _parse_chunk_size("size", size)
    with open_decoder(file, **keywords) as decoder:
        frame_range = decoder.resolve_frame_range(start, stop)
        rechunker = Rechunker(decoder.decode_native_chunks(frame_range), decoder.channel_count)
        for chunk_start in frame_range[::size]:
            yield rechunker.read_frames(min(size, frame_range.stop - chunk_start), dtype)
        _warn_about_corruption(get_file_name(file), decoder.list_corruption())


class Reader:
    """An open .mxv file that seeks and reads as a `soundfile.SoundFile` does. It takes the keywords of `read`.

    A read after a seek decodes as little as it can. Consecutive reads decode each block once, however short they are.
    A reader has one position, so each thread needs its own reader. A forked or unpickled copy has its own position.

        with mixvox.Reader("call.mxv") as reader:
            reader.seek(60 * reader.samplerate)
            samples = reader.read(reader.samplerate)
    """

    def __init__(self, file: Source, **keywords: Unpack[DecodingKeywords]) -> None:
        if isinstance(file, bytearray | memoryview):
            file = bytes(file)
        if isinstance(model := keywords.get("model"), str | os.PathLike):
            keywords["model"] = Path(model).absolute()  # it is loaded later, perhaps in another working directory
        self._name, self._keywords = get_file_name(file), keywords
        with prefix_errors(self._name), ExitStack() as resources:
            self._decoder = Decoder(resources.enter_context(open_seekable(file)), **keywords)
            self._reopenable_source = _get_reopenable_source(file)
            self._resources = resources.pop_all()
        self.frames, self.channels = self._decoder.frame_count, self._decoder.channel_count
        self.samplerate = self.sample_rate = self._decoder.sample_rate  # soundfile's spelling, and mixvox's
        self.closed = False
        self._position = 0
        self._previous_read_end: int | None = None  # None before the first read, and after one that failed
        # Decodes from the position to the end of the file. It exists only during a sequence of short consecutive reads.
        self._sequential_rechunker: Rechunker | None = None
        self._reported_corruption: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self.frames

    def __getstate__(self) -> tuple[Path | bytes, DecodingKeywords, int]:
        with self._guard_open_file():
            if self._reopenable_source is None:
                raise MixvoxError("cannot pickle a Reader of a file object or a pipe; open it from a path or bytes")
            return self._reopenable_source, self._keywords, self._position

    def __setstate__(self, state: tuple[Path | bytes, DecodingKeywords, int]) -> None:
        source, keywords, position = state
        Reader.__init__(self, source, **keywords)
        self.seek(position)

    @property
    def info(self) -> Info:
        """The properties of the stored file, which do not depend on the keyword `sample_rate`."""
        with self._guard_open_file():
            return self._decoder.info

    def close(self) -> None:
        """Close the reader. A file object that the caller opened stays open."""
        self.closed, self._sequential_rechunker = True, None
        self._resources.close()

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        """Return the position, in frames from the start."""
        return self.seek(0, os.SEEK_CUR)

    def seek(self, frames: int, whence: int = os.SEEK_SET) -> int:
        """Move to `frames` after the start, the position (`os.SEEK_CUR`) or the end (`os.SEEK_END`), and return it."""
        with self._guard_open_file():
            origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.frames}
            if whence not in origins:
                raise MixvoxError(f"whence must be os.SEEK_SET, os.SEEK_CUR or os.SEEK_END, not {whence!r}")
            position = origins[whence] + parse_integer("frames", frames)
            if not 0 <= position <= self.frames:
                raise MixvoxError(f"cannot seek to frame {position}: it must be from 0 to {self.frames}")
        self._position = position
        return position

    def read(self, frames: int = -1, dtype: DTypeLike = "float32", always_2d: bool = False) -> Array:
        """Return the next `frames` frames, or fewer at the end of the file. A negative count reads to the end."""
        with self._guard_open_file():
            frame_range = self._get_next_range(frames)
            is_consecutive, self._previous_read_end = self._previous_read_end == frame_range.start, None
            if is_consecutive and len(frame_range) < self._decoder.frames_per_block:
                if self._sequential_rechunker is None:
                    remaining_range = range(frame_range.start, self.frames)
                    chunks = self._decoder.decode_native_chunks(remaining_range, decode_ahead=False)
                    self._sequential_rechunker = Rechunker(chunks, self.channels)
                samples = self._sequential_rechunker.read_frames(len(frame_range), dtype, always_2d)
            else:
                self._sequential_rechunker = None
                samples = _read_range(self._decoder, frame_range, dtype, always_2d)
        self._position = self._previous_read_end = frame_range.stop
        if (messages := self._decoder.list_corruption()) != self._reported_corruption:
            new_messages = [message for message in messages if message not in self._reported_corruption]
            _warn_about_corruption(self._name, new_messages)
            self._reported_corruption = messages
        return samples

    def blocks(
        self, blocksize: int, overlap: int = 0, frames: int = -1, dtype: DTypeLike = "float32", always_2d: bool = False
    ) -> Iterator[Array]:
        """Yield the next `frames` frames, or by default all that remain, in arrays of `blocksize` frames.

        Each array starts with the last `overlap` frames of the previous one.
        """
        blocksize, overlap = _parse_chunk_size("blocksize", blocksize), parse_integer("overlap", overlap)
        if not 0 <= overlap < blocksize:
            raise MixvoxError(f"overlap must be from 0 to {blocksize - 1}, not {overlap}")
        remaining_count, overlap_samples = len(self._get_next_range(frames)), self.read(0, dtype, always_2d)
        while len(new_samples := self.read(min(blocksize - len(overlap_samples), remaining_count), dtype, always_2d)):
            samples = np.concatenate([overlap_samples, new_samples])
            remaining_count -= len(new_samples)
            overlap_samples = samples[len(samples) - overlap :].copy()
            yield samples

    def _get_next_range(self, frames: int) -> range:
        remaining_range, frame_count = range(self._position, self.frames), parse_integer("frames", frames)
        return remaining_range if frame_count < 0 else remaining_range[:frame_count]

    @contextmanager
    def _guard_open_file(self) -> Iterator[None]:
        """Raise `MixvoxError` if the reader is closed, and prefix errors in the `with` block with the file's name."""
        with prefix_errors(self._name):
            if self.closed:
                raise MixvoxError("the reader is closed")
            yield


def _get_reopenable_source(file: Source) -> Path | bytes | None:
    """Return a source that is valid in any process and working directory, or None if `file` has none."""
    if isinstance(file, str | os.PathLike):
        return None if is_special_file(file) else Path(file).absolute()
    return file if isinstance(file, bytes) else None


def _read_range(decoder: Decoder, frame_range: range, dtype: DTypeLike, always_2d: bool = False) -> Array:
    chunks = decoder.decode_native_chunks(frame_range, read_bytes=ARRAY_READ_BYTES)
    return Rechunker(chunks, decoder.channel_count).read_frames(len(frame_range), dtype, always_2d)


def _parse_chunk_size(name: str, size: int) -> int:
    if (frame_count := parse_integer(name, size)) < 1:
        raise MixvoxError(f"{name} must be at least 1 frame, not {size}")
    return frame_count


def _warn_about_corruption(file_name: str | None, messages: list[str]) -> None:
    if messages:
        warnings.warn(f"{file_name or 'salvaged'}: {format_corruption(messages)}", stacklevel=3)
