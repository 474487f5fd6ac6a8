"""Regroups decoded chunks, which follow the blocks, into arrays of the length and dtype that a caller requests."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from mixvox.arrays import Array
from mixvox.audio.samples import check_output_dtype
from mixvox.dsp.pcm import convert_samples
from mixvox.errors import MixvoxError

MAX_ARRAY_SAMPLES = 1 << 30  # bounds the allocation, because a small file can decode to hours of silence


class Rechunker:
    """Reads any number of frames at a time from `chunks`, whose arrays have shape (frames, `channel_count`)."""

    def __init__(self, chunks: Iterator[Array], channel_count: int) -> None:
        self._chunks, self._channel_count = chunks, channel_count
        self._buffered: Array = np.empty((0, channel_count), np.float32)

    def read_frames(self, frame_count: int, dtype: DTypeLike, always_2d: bool = False) -> Array:
        """Return the next `frame_count` frames, which must exist. Mono has shape (frames,) unless `always_2d`."""
        dtype = check_output_dtype(dtype)
        if (sample_count := frame_count * self._channel_count) > MAX_ARRAY_SAMPLES:
            raise MixvoxError(
                f"the result has {sample_count:,} samples, over the limit of {MAX_ARRAY_SAMPLES:,} for one array; "
                "read this file by range, or in blocks"
            )
        if frame_count and not len(self._buffered):
            self._buffered = next(self._chunks)
            if len(self._buffered) == frame_count:  # avoids a copy, typically for a single-block file
                return self._squeeze_mono(convert_samples(self._pop_frames(frame_count), dtype), always_2d)
        samples, position = np.empty((frame_count, self._channel_count), dtype), 0
        while position < frame_count:
            chunk = self._pop_frames(frame_count - position)
            samples[position : position + len(chunk)] = convert_samples(chunk, dtype)
            position += len(chunk)
        return self._squeeze_mono(samples, always_2d)

    def _pop_frames(self, max_frame_count: int) -> Array:
        chunk = self._buffered if len(self._buffered) else next(self._chunks)
        self._buffered = chunk[max_frame_count:]
        return chunk[:max_frame_count]

    def _squeeze_mono(self, samples: Array, always_2d: bool) -> Array:
        return samples if always_2d or self._channel_count > 1 else samples[:, 0]
