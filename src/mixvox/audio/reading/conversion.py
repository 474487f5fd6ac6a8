"""Conversion of decoded audio to one sample rate and channel layout, for inputs whose format changes mid-stream."""

from collections.abc import Iterator
from typing import NamedTuple

import av
import numpy as np
import soxr

from mixvox.arrays import Array, Float32
from mixvox.audio.channel_layouts import compute_channel_map, resolve_layout
from mixvox.errors import MixvoxError

_MAX_UPSAMPLING_RATIO = 192  # Without a limit, a forged header could expand a few bytes to gigabytes.


class DecodedChunk(NamedTuple):
    samples: Array  # of shape (frames, channels); float32, unless exact samples were requested
    sample_rate: int
    layout: av.AudioLayout


def map_channels(chunk: DecodedChunk, channels: int, layout_name: str | None) -> Array:
    """Return the samples of `chunk` in a layout of `channels` channels, which is at least as many as it has."""
    if chunk.layout.nb_channels == channels and layout_name is None:
        return chunk.samples
    channel_map = compute_channel_map(chunk.layout, resolve_layout(channels, layout_name))
    if channel_map == list(range(channels)):
        return chunk.samples
    silence = np.zeros(len(chunk.samples), chunk.samples.dtype)
    return np.stack([silence if index is None else chunk.samples[:, index] for index in channel_map], axis=1)


def resample_chunks(chunks: Iterator[Float32], input_rate: int, output_rate: int, channels: int) -> Iterator[Float32]:
    """Yield `chunks`, each of shape (frames, channels), upsampled from `input_rate` to `output_rate`."""
    if input_rate == output_rate:
        yield from chunks
        return
    if output_rate > _MAX_UPSAMPLING_RATIO * input_rate:
        raise MixvoxError(
            f"the input has sample rates of {input_rate} and {output_rate} Hz, "
            f"whose ratio exceeds the limit of {_MAX_UPSAMPLING_RATIO}"
        )
    resampler = soxr.ResampleStream(input_rate, output_rate, channels)
    yield from map(resampler.resample_chunk, chunks)
    yield resampler.resample_chunk(np.empty((0, channels), np.float32), last=True)
