"""Encodes samples to a .mxv file on a stream. The public writers and the commands are built on `Encoder`."""

import threading
from dataclasses import replace
from functools import partial
from typing import BinaryIO, Self

import numpy as np

from mixvox.arrays import Array
from mixvox.audio.samples import check_sample_format, check_sample_values
from mixvox.codecs import registry
from mixvox.codecs.block import Block
from mixvox.container.file_info import Info
from mixvox.container.parallel import OrderedThreadPool
from mixvox.container.settings import Settings, check_channel_layout, parse_integer, parse_sample_rate
from mixvox.container.syntax import version2
from mixvox.container.syntax.structures import MAX_BLOCK_BYTES, MAX_BLOCK_COUNT, NO_MODEL_HASH, Header, check_limit
from mixvox.dsp.pcm import concatenate_samples
from mixvox.entropy.varint import encode_varint
from mixvox.errors import MixvoxError
from mixvox.units import bitrate_to_bytes

# A lossless block is at most as large as its samples in float64, plus its framing.
_MAX_LOSSLESS_SAMPLE_BYTES = 8
_MAX_PAYLOAD_BYTES = MAX_BLOCK_BYTES - (1 << 12)  # the channel codes count against the limit too
_MAX_LOSSLESS_FRAMING_BYTES = 1 << 14


class Encoder:
    """Splits samples into blocks, encodes them in parallel, and writes each as soon as all earlier ones are written.

    With `write_in_background`, the worker thread that encoded a block also writes it. Otherwise the next call to this
    encoder does, because the owner of `stream` may use it between calls. `header` comes from `build_header`.
    """

    def __init__(self, stream: BinaryIO, header: Header, settings: Settings, write_in_background: bool = False) -> None:
        self.header, self._stream, self._settings = header, stream, settings
        self._codec = registry.load_codec(header.codec, settings.model)
        self._target = settings.select_target(header.channel_count)
        self._write_in_background = write_in_background
        self.fingerprint: str | None = None
        self.frame_count = 0
        # The samples from the start of the next block's leading padding onwards.
        self._buffered_chunks: list[Array] = [np.empty((0, header.channel_count), np.float32)]
        self._submitted_block_count = 0
        self._has_submitted_last_block = False
        self._bytes_written = 0
        # The header is written with the first block, since only then is it known whether the file has a single block.
        self._packer: version2.FilePacker | None = None
        max_block_samples = header.max_block_frames * header.channel_count
        self._pool: OrderedThreadPool[Block] = OrderedThreadPool(settings.threads, max_block_samples)
        self._stream_lock = threading.RLock()
        self._stream_error: BaseException | None = None  # a failed write may end mid-block, so nothing may follow it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.stop_threads()

    @property
    def info(self) -> Info:
        settings = self._settings
        header = self.header._replace(
            model_bytes=len(settings.embedded_model),
            metadata_bytes=len(settings.packed_metadata),
            fingerprint=self.fingerprint,
            source=settings.source,
        )
        return Info.from_header(header, self.frame_count, self._bytes_written, settings.tags)

    def write_samples(self, samples: Array) -> None:
        """Append `samples` of shape (frames, channels)."""
        for start in range(0, len(samples), self.header.frames_per_block):
            chunk = samples[start : start + self.header.frames_per_block]
            if self.header.codec.name == registry.LOSSLESS_NAME:
                check_sample_format(chunk.dtype)
            else:
                check_sample_values(chunk)
            # This copies the chunk, because the caller may reuse its array.
            self._buffered_chunks.append(chunk.astype(chunk.dtype.newbyteorder("=")))
            self.frame_count += len(chunk)
            self._submit_complete_blocks()
        self._write_encoded_blocks()

    def finish_file(self, write_index: bool = True) -> None:
        """Encode and write the remaining samples. Without `write_index`, the file decodes only with `salvage`."""
        self._submit_complete_blocks()
        if not self._has_submitted_last_block:
            if write_index and not self._submitted_block_count:  # a single-block file has all these in its header
                self.header = self.header._replace(
                    frame_count=self.frame_count, fingerprint=self.fingerprint, source=self._settings.source
                )
            self._submit_block(is_last=True)
        self._pool.wait_for_tasks(drain=True)
        self._write_encoded_blocks()
        if write_index and self._packer:
            source = self._settings.source
            self._write_bytes(self._packer.pack_index_and_footer(self.frame_count, self.fingerprint, source))

    def stop_threads(self, wait: bool = True) -> None:
        """Stop the worker threads. `finish_file` still works afterwards, in the caller's thread."""
        with self._stream_lock:
            self._write_in_background = False
        self._pool.close(wait)

    def _submit_complete_blocks(self) -> None:
        """Submit each buffered block that has enough frames after it not to be the last."""
        while self.header.count_blocks(self.frame_count) > self._submitted_block_count + 1:
            self._submit_block(is_last=False)
            self._pool.wait_for_tasks(drain=False)
            self._write_encoded_blocks()

    def _submit_block(self, is_last: bool) -> None:
        header, block_index = self.header, self._submitted_block_count
        check_limit("the number of blocks", block_index + 1, range(1, MAX_BLOCK_COUNT + 1))
        frame_count = self.frame_count - block_index * header.frames_per_block if is_last else header.frames_per_block
        block = Block(block_index, is_last, frame_count, ())
        leading_padding, trailing_padding = self._codec.get_padding(block, header.sample_rate)
        samples, block_end = concatenate_samples(self._buffered_chunks), leading_padding + frame_count
        padded_samples = samples[: block_end + trailing_padding]
        task = partial(self._encode_block, block, padded_samples, self._count_overhead_bytes(block))
        # The next block's leading padding is as long as this block's trailing padding.
        self._buffered_chunks = [samples[block_end - trailing_padding :]]
        self._submitted_block_count, self._has_submitted_last_block = block_index + 1, is_last
        self._pool.submit_task(task, is_last, on_done=self._write_from_worker)

    def _encode_block(self, block: Block, samples: Array, overhead_bytes: int) -> Block:
        target = replace(self._target, overhead_bytes=overhead_bytes)
        channels = self._codec.encode_block(block, samples, self.header.rates, target)
        if (size := sum(len(data) for data in channels if isinstance(data, bytes))) > _MAX_PAYLOAD_BYTES:
            raise MixvoxError(
                f"a block takes {size:,} bytes, over the limit of {_MAX_PAYLOAD_BYTES:,}; encode fewer channels"
            )
        return block._replace(channels=channels)

    def _write_from_worker(self) -> None:
        with self._stream_lock:
            if self._write_in_background:
                self._write_encoded_blocks()

    def _write_encoded_blocks(self) -> None:
        """Pack and write the finished blocks. Packing is serial, because each block stores the previous one's CRC."""
        with self._stream_lock:
            if self._stream_error:
                raise self._stream_error
            for block in self._pool.pop_results():
                if self._packer is None:
                    settings = self._settings
                    self._packer = version2.FilePacker(
                        self.header, settings.embedded_model, settings.packed_metadata, settings.packed_tags
                    )
                    self._write_bytes(self._packer.preamble)
                self._write_bytes(self._packer.pack_next_block(block))

    def _write_bytes(self, data: bytes) -> None:
        try:
            self._stream.write(data)
            self._stream.flush()
        except BaseException as error:
            self._stream_error = error
            raise
        self._bytes_written += len(data)

    def _count_overhead_bytes(self, block: Block) -> int:
        """Return the container bytes that count against the bit rate of `block`. Tags, metadata and a model do not."""
        header, bitrate = self.header, self._settings.target.bitrate
        if bitrate is None:
            return 0
        block_bytes = bitrate_to_bytes(bitrate, block.frame_count / header.sample_rate)
        channel_code_bytes = header.channel_count * len(encode_varint(int(block_bytes / header.channel_count)))
        framing_bytes = version2.count_overhead_bytes(header, block, self.fingerprint, self._settings.source)
        return framing_bytes + channel_code_bytes


def build_header(settings: Settings, sample_rate: int, channels: int) -> Header:
    """Validate `sample_rate` and `channels`, and return a multi-block header with no model, metadata or tags yet."""
    sample_rate, channel_count = parse_sample_rate(sample_rate), parse_integer("channels", channels)
    target = settings.select_target(channel_count)
    quality, bitrate = (
        value and round(value, version2.RATE_TARGET_DECIMALS) for value in (target.quality, target.bitrate)
    )
    header = Header(
        version=version2.VERSION,
        codec=registry.select_entry(settings.entry, channel_count),
        model_hash=settings.model.hash if settings.model else NO_MODEL_HASH,
        sample_rate=sample_rate,
        coded_rate=settings.codec.get_coded_rate(sample_rate),
        channel_count=channel_count,
        block_seconds=settings.block_seconds,
        frame_count=None,
        quality=quality,
        bitrate=bitrate,
        options=sorted(target.options.items()),
        channel_layout=settings.channel_layout,
    )
    header._replace(model_bytes=len(settings.embedded_model)).check_limits()
    settings.check_bitrate(header.channel_count)
    if settings.channel_layout is not None:
        check_channel_layout(settings.channel_layout, header.channel_count)
    return _shorten_lossless_blocks(header) if header.codec.name == registry.LOSSLESS_NAME else header


def _shorten_lossless_blocks(header: Header) -> Header:
    """Return `header` with blocks short enough that even incompressible samples fit, or else with the shortest."""
    max_samples = (_MAX_PAYLOAD_BYTES - _MAX_LOSSLESS_FRAMING_BYTES) // _MAX_LOSSLESS_SAMPLE_BYTES
    while header.block_seconds > 1 and header.max_block_frames * header.channel_count > max_samples:
        header = header._replace(block_seconds=header.block_seconds - 1)
    return header
