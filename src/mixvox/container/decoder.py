"""Decodes the blocks of an open .mxv file to samples. The public readers and the commands are built on `Decoder`.

The *file rate* is the recording's sample rate, and the *coded rate* is the one at which the codec represents it. The
*decoding rate* is the one at which the codec returns a block: the file rate, or a lower one if that is faster and
sufficient. The *output rate* is the caller's, and the decoder resamples to it if it differs from the decoding rate.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property, partial
from typing import BinaryIO

import numpy as np

from mixvox.arrays import Array, Float32
from mixvox.audio.containers.base import Sections
from mixvox.audio.source_info import SourceInfo
from mixvox.codecs import registry
from mixvox.codecs.base import Codec
from mixvox.codecs.block import Block
from mixvox.container.file_info import Info
from mixvox.container.layout import STREAMING_READ_BYTES, FileLayout
from mixvox.container.parallel import OrderedThreadPool
from mixvox.container.settings import ModelSource, load_model, parse_integer, parse_sample_rate
from mixvox.dsp.pcm import FLOAT32, convert_samples
from mixvox.dsp.resample import compute_resampled_length
from mixvox.dsp.streaming_resample import compute_source_range, resample_chunks
from mixvox.errors import DamagedError, MixvoxError, prefix_errors
from mixvox.files.streams import Source, get_file_name, open_seekable
from mixvox.models.file import ModelFile
from mixvox.units import ceil_div

MAX_CORRUPTION_MESSAGES = 10  # in one error or warning
MAX_CACHED_BLOCKS = 2  # a short range may span a block boundary

type _DecodedBlock = tuple[
    int, Array | DamagedError | None
]  # an index, and samples, a codec's error, or None if unread


class Decoder:
    """Decodes ranges of frames from `stream`. The other arguments are those of `mixvox.read`.

    Corruption raises `DamagedError`. With `salvage`, corrupt blocks decode to silence instead and `list_corruption`
    reports them, unless no block is intact. `sample_rate`, `frame_count`, `frames_per_block` and the frame ranges of
    the public methods are at the output rate, whereas `info` describes the stored file.
    """

    def __init__(
        self,
        stream: BinaryIO,
        model: ModelSource | None = None,
        salvage: bool = False,
        threads: int | None = None,
        sample_rate: int | None = None,
    ) -> None:
        self._layout = FileLayout(stream, for_decoding=True, salvage=salvage)
        self._header = header = self._layout.header
        self._model, self._salvage, self._threads = model, salvage, threads
        self.channel_count = header.channel_count
        self.set_sample_rate(header.sample_rate if sample_rate is None else sample_rate)
        self._check_corruption()

    def set_sample_rate(self, sample_rate: int) -> None:
        """Set the output rate, in Hz."""
        self.sample_rate, file_rate = parse_sample_rate(sample_rate), self._header.sample_rate
        self.frame_count = compute_resampled_length(self._layout.frame_count, file_rate, self.sample_rate)
        self.frames_per_block = self._header.block_seconds * self.sample_rate
        # The latest blocks that a codec without random access decoded entirely, although only part was requested.
        self._cached_blocks: dict[int, Array] = {}

    @cached_property
    def info(self) -> Info:
        info = self._layout.read_info()
        self._check_corruption()
        return info

    @property
    def source(self) -> SourceInfo | None:
        return self._layout.source

    def read_metadata(self) -> Sections:
        """Return the source file's foreign metadata."""
        sections = self._layout.read_metadata()
        self._check_corruption()
        return sections

    def list_corruption(self) -> list[str]:
        """Return a message for each corruption detected so far."""
        return self._layout.list_corruption()

    def resolve_frame_range(self, start: int, stop: int | None) -> range:
        """Return the frames that the slice [start:stop] selects."""
        stop = None if stop is None else parse_integer("stop", stop)
        return range(self.frame_count)[parse_integer("start", start) : stop]

    def decode_chunks(self, frame_range: range) -> Iterator[Float32]:
        """Yield the arrays of `decode_native_chunks` as float32."""
        return _convert_to_float32(self.decode_native_chunks(frame_range))

    def decode_native_chunks(
        self, frame_range: range, *, read_bytes: int = STREAMING_READ_BYTES, decode_ahead: bool = True
    ) -> Iterator[Array]:
        """Yield new arrays of shape (frames, channels), about one per block, in the codec's sample format.

        Resampled output is float32. The file is read `read_bytes` at a time. Without `decode_ahead`, no thread runs
        between two arrays.
        """
        threads, decoding_rate = self._threads if decode_ahead else 1, self._decoding_rate
        if self.sample_rate == decoding_rate or not frame_range:
            return self._decode_blocks(frame_range, read_bytes, threads)
        source_length = self._convert_to_decoding_rate(self._layout.frame_count)
        source_range = compute_source_range(frame_range, source_length, decoding_rate, self.sample_rate)
        chunks = _convert_to_float32(self._decode_blocks(source_range, read_bytes, threads))
        return resample_chunks(chunks, source_range, frame_range, decoding_rate, self.sample_rate)

    def check_block_crcs(self) -> None:
        """Read every block without decoding it, so that `list_corruption` includes each CRC mismatch."""
        self._layout.check_block_crcs()

    def find_model(self) -> ModelFile | None:
        """Return the model with the header's hash, or None if the codec has no model.

        The order of preference is the caller's `model`, the embedded model, and then a bundled model.
        """
        header = self._header
        if header.codec.model_kind is None:
            return None
        caller_model = None if self._model is None else load_model(self._model)
        if caller_model is not None and caller_model.hash == header.model_hash:
            model = caller_model
        elif header.model_bytes:
            model = self._load_embedded_model()
        elif (bundled_model := registry.find_bundled_model(header.codec.name, header.model_hash)) is not None:
            model = bundled_model
        else:
            advice = f"the model passed is {caller_model.hash}" if caller_model else "pass its file as the model"
            raise MixvoxError(f"decoding needs model {header.model_hash}, which is not embedded or bundled; {advice}")
        if model.kind != header.codec.model_kind:
            raise DamagedError(f"model {model.hash} has the kind {model.kind!r}, not {header.codec.model_kind!r}")
        return model

    def _load_embedded_model(self) -> ModelFile:
        data, model_hash = self._layout.read_embedded_model(), self._header.model_hash
        if ModelFile.compute_hash(data) != model_hash:
            raise DamagedError(f"the embedded model {model_hash} is damaged; pass a copy of it as the model")
        return ModelFile.from_bytes(data, "the embedded model")

    @cached_property
    def _codec(self) -> Codec:
        header = self._header
        codec = registry.load_codec(header.codec, self.find_model())
        if (expected_rate := codec.get_coded_rate(header.sample_rate)) != header.coded_rate:
            raise DamagedError(
                f"the coded sample rate is {header.coded_rate} Hz, but model {header.model_hash} needs {expected_rate}"
            )
        return codec

    @property
    def _decoding_rate(self) -> int:
        return self._codec.get_decoding_rate(self._header.rates, self.sample_rate)

    def _convert_to_decoding_rate(self, frame_count: int) -> int:
        """Return the length at the decoding rate of `frame_count` frames at the file rate."""
        return compute_resampled_length(frame_count, self._header.sample_rate, self._decoding_rate)

    def _decode_blocks(self, frame_range: range, read_bytes: int, threads: int | None) -> Iterator[Array]:
        """Yield the part of `frame_range` that is in each block. The range and the samples are at the decoding rate."""
        file_rate, decoding_rate = self._header.sample_rate, self._decoding_rate
        file_start = frame_range.start * file_rate // decoding_rate
        file_stop = ceil_div(frame_range.stop * file_rate, decoding_rate)
        block_range = self._layout.get_block_range(range(file_start, file_stop) if frame_range else frame_range)
        max_block_samples = self._header.max_block_frames * self.channel_count
        pool: OrderedThreadPool[_DecodedBlock] = OrderedThreadPool(threads, max_block_samples)
        with closing(pool):
            for block_index, block in zip(block_range, self._layout.read_blocks(block_range, read_bytes), strict=True):
                is_last, cached_samples = block_index == block_range[-1], self._cached_blocks.get(block_index)
                pool.submit_task(partial(self._decode_block, block_index, block, frame_range, cached_samples), is_last)
                pool.wait_for_tasks(drain=is_last)
                for decoded_index, samples in pool.pop_results():
                    yield self._extract_chunk(decoded_index, samples, frame_range)

    def _get_range_in_block(self, block_index: int, frame_range: range) -> range:
        """Return the part of `frame_range` that is in a block, counted from the block's start at the decoding rate."""
        file_frames = self._layout.get_frame_range(block_index)
        start, stop = map(self._convert_to_decoding_rate, (file_frames.start, file_frames.stop))
        return range(max(frame_range.start, start) - start, min(frame_range.stop, stop) - start)

    def _decode_block(
        self, block_index: int, block: Block | None, frame_range: range, cached_samples: Array | None
    ) -> _DecodedBlock:
        """Decode the block's part of `frame_range`, or the entire block if the codec has no random access.

        This may run in a worker thread, so it leaves every change of state to `_extract_chunk`.
        """
        if block is None or cached_samples is not None:
            return block_index, cached_samples
        codec, rates = self._codec, self._header.rates
        if codec.has_random_access(rates):
            range_in_block = self._get_range_in_block(block_index, frame_range)
        else:
            range_in_block = range(block.frame_count)
        try:
            return block_index, codec.decode_block(block, range_in_block, rates, self._decoding_rate)
        except DamagedError as error:
            return block_index, error

    def _extract_chunk(self, block_index: int, samples: Array | DamagedError | None, frame_range: range) -> Array:
        """Return the part of `frame_range` in a result of `_decode_block`, as an array that the caller may modify."""
        range_in_block = self._get_range_in_block(block_index, frame_range)
        if samples is None or isinstance(samples, DamagedError):
            if not self._salvage:
                message = self._layout.describe_corrupt_blocks(block_index, block_index)
                raise DamagedError(format_corruption([message, *self.list_corruption()])) from samples
            self._layout.corrupt_block_indices.add(block_index)
            samples = np.zeros((len(range_in_block), self.channel_count), np.float32)
        self._check_corruption()
        if len(samples) == len(range_in_block) and samples is not self._cached_blocks.get(block_index):
            return samples
        self._cached_blocks = dict([*self._cached_blocks.items(), (block_index, samples)][-MAX_CACHED_BLOCKS:])
        return samples[range_in_block.start : range_in_block.stop].copy()

    def _check_corruption(self) -> None:
        """Raise `DamagedError` for any corruption so far or, when salvaging, only if every block is corrupt."""
        if not self._salvage and (messages := self.list_corruption()):
            raise DamagedError(format_corruption(messages))
        if len(self._layout.corrupt_block_indices) == self._layout.block_count:
            raise DamagedError(f"{format_corruption(self.list_corruption())}; no block is intact")


def _convert_to_float32(chunks: Iterator[Array]) -> Iterator[Float32]:
    return (convert_samples(chunk, FLOAT32) for chunk in chunks)


def format_corruption(messages: list[str]) -> str:
    """Return the first `MAX_CORRUPTION_MESSAGES` of `messages` as one line, with a count of the others."""
    omitted_count = len(messages) - MAX_CORRUPTION_MESSAGES
    return "; ".join(messages[:MAX_CORRUPTION_MESSAGES]) + (f"; and {omitted_count} more" if omitted_count > 0 else "")


@contextmanager
def open_decoder(
    file: Source,
    model: ModelSource | None = None,
    salvage: bool = False,
    threads: int | None = None,
    sample_rate: int | None = None,
) -> Iterator[Decoder]:
    """Open `file` for decoding. A `MixvoxError` raised in the `with` block is prefixed with the file's name."""
    with prefix_errors(get_file_name(file)), open_seekable(file) as stream:
        yield Decoder(stream, model, salvage, threads, sample_rate)
