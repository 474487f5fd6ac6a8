"""Slices: sequences of SLICE_FRAMES frames that each have a range-coded stream of their own.

A slice is parsed without the others, which gives random access within a block. A packet is one short slice.

Normative (bit-exact).
"""

from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from mixvox.arrays import Int64, UInt8
from mixvox.codecs.adaptive.spec import SLICE_FRAMES
from mixvox.entropy import range_coder
from mixvox.entropy.tables import Coder
from mixvox.kernels.compiler.jit import compile_inlined, compile_nonallocating
from mixvox.units import ceil_div


class SliceStreams(NamedTuple):
    """The range coders of consecutive slices, held in shared arrays so that a kernel takes them as one argument."""

    is_reading: bool
    states: Int64  # (slices, range_coder.STATE_SIZE)
    data: UInt8  # all the streams, concatenated
    byte_offsets: Int64  # where each stream starts in `data`, and then where the last one ends

    @classmethod
    def create_writer(cls, frame_count: int, max_bytes_per_frame: int) -> Self:
        """Return empty streams for `frame_count` frames."""
        slice_count = ceil_div(frame_count, SLICE_FRAMES)
        byte_offsets = np.arange(slice_count + 1) * (min(frame_count, SLICE_FRAMES) * max_bytes_per_frame)
        states = range_coder.start_encoder()[None].repeat(slice_count, 0)
        return cls(False, states, np.empty(byte_offsets[-1], np.uint8), byte_offsets)

    @classmethod
    def create_reader(cls, streams: list[bytes]) -> Self:
        """Return range decoders that are positioned at the start of each of `streams`."""
        data = np.frombuffer(bytearray().join(streams), np.uint8)
        byte_offsets = np.array([0, *accumulate(map(len, streams))])
        states = np.empty((len(streams), range_coder.STATE_SIZE), np.int64)
        _start_decoders(data, byte_offsets, states)
        return cls(True, states, data, byte_offsets)

    def finish_streams(self) -> list[bytes]:
        """Flush the range encoders of a writer, and return each slice's bytes."""
        buffers = self.data.reshape(len(self.states), -1)
        sizes = list(map(range_coder.finish_encoder, self.states, buffers, strict=True))
        if max(sizes) > buffers.shape[1]:
            raise OverflowError(f"a slice needs {max(sizes)} bytes, but its buffer has {buffers.shape[1]}")
        return [buffer[:size].tobytes() for buffer, size in zip(buffers, sizes, strict=True)]


@compile_nonallocating
def _start_decoders(data: UInt8, byte_offsets: Int64, states: Int64) -> None:
    for n in range(len(states)):
        range_coder.restart_decoder(states[n], data[byte_offsets[n] : byte_offsets[n + 1]])


@compile_inlined
def get_slice_coder(streams: SliceStreams, frame_index: int) -> Coder:
    """Return the range coder of the slice that contains the frame at `frame_index`."""
    slice_index = frame_index // SLICE_FRAMES
    start, stop = streams.byte_offsets[slice_index], streams.byte_offsets[slice_index + 1]
    return Coder(streams.is_reading, streams.states[slice_index], streams.data[start:stop])
