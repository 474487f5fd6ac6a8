"""Decoding of a block whose channels a single-channel codec has coded one by one.

Normative (within a tolerance).
"""

from collections.abc import Collection

import numpy as np

from mixvox.arrays import Float32
from mixvox.codecs.block import Block, DuplicateChannel, SampleRates
from mixvox.codecs.per_channel.block_boundaries import (
    BOUNDARY_SAMPLE_TYPE,
    compute_boundary_indices,
    compute_padding,
    correct_boundary,
    extend_to_correction_windows,
)
from mixvox.codecs.per_channel.mono_codec import MonoCodec, Payloads, Signals
from mixvox.dsp.resample import compute_resampled_length, resample_signal
from mixvox.errors import DamagedError

MAX_AMPLITUDE = 1024  # above any real signal, and low enough that a corrupt one cannot overflow the resampler


def decode_channels(
    codec: MonoCodec, block: Block, frame_range: range, rates: SampleRates, decoding_rate: int
) -> Float32:
    """Implement `Codec.decode_block`. A channel with no data is silent."""
    signals = _decode_coded_channels(codec, block, frame_range, rates, decoding_rate)
    if signals and len(block.channels) == 1:
        return signals[0][:, None]  # mono, the common case, needs no copy
    samples = np.zeros((len(frame_range), len(block.channels)), np.float32)
    for index, signal in signals.items():
        samples[:, index] = signal
    for index, data in enumerate(block.channels):
        if isinstance(data, DuplicateChannel):
            samples[:, index] = samples[:, data.source] * data.gain
    return samples


def _decode_coded_channels(
    codec: MonoCodec, block: Block, frame_range: range, rates: SampleRates, decoding_rate: int
) -> Signals:
    """Return `frame_range` of each channel that has a payload."""
    boundary_samples, payloads = _split_channel_data(block, rates.sample)
    padded_length = block.frame_count + sum(compute_padding(block, rates.sample))
    coded_length = compute_resampled_length(padded_length, rates.sample, rates.coded)

    def decode_range(sample_range: range, sample_rate: int) -> Signals:
        """Return the signals at `sample_rate`, before the boundary correction. Indices start at the padding."""
        if rates.coded == rates.sample:
            return _limit_amplitude(
                codec.decode_signals(payloads, coded_length, rates.coded, sample_range, sample_rate)
            )
        # Resampling a range would round differently from resampling the whole block.
        coded = codec.decode_signals(payloads, coded_length, rates.coded, range(coded_length), rates.coded)
        return {
            index: resample_signal(signal, rates.coded, rates.sample)[sample_range.start : sample_range.stop]
            for index, signal in _limit_amplitude(coded).items()
        }

    decoded_block = block._replace(frame_count=compute_resampled_length(block.frame_count, rates.sample, decoding_rate))
    start = compute_padding(decoded_block, decoding_rate)[0] + frame_range.start
    decoded_range = extend_to_correction_windows(range(start, start + len(frame_range)), decoded_block, decoding_rate)
    signals = decode_range(decoded_range, decoding_rate)

    file_rate_indices = compute_boundary_indices(block, rates.sample)
    for n, boundary_index in enumerate(compute_boundary_indices(decoded_block, decoding_rate)):
        if boundary_index not in decoded_range:
            continue
        if decoding_rate == rates.sample:
            actual = {index: signal[boundary_index - decoded_range.start :] for index, signal in signals.items()}
        else:  # a boundary sample includes the frequencies that a lower rate omits
            actual = decode_range(range(file_rate_indices[n], file_rate_indices[n] + 1), rates.sample)
        for index, signal in signals.items():
            error = boundary_samples[index][n] - actual[index][0]
            correct_boundary(signal, decoded_range, boundary_index, error, decoding_rate)
    return {index: signal[start - decoded_range.start :][: len(frame_range)] for index, signal in signals.items()}


def omit_other_channels(codec: MonoCodec, block: Block, channels: Collection[int], sample_rate: int) -> Block:
    """Implement `Codec.select_channels`."""
    sources = {data.source for index in channels if isinstance(data := block.channels[index], DuplicateChannel)}
    required = codec.find_required_channels(_split_channel_data(block, sample_rate)[1], sources.union(channels))
    return block._replace(channels=[data if index in required else None for index, data in enumerate(block.channels)])


def _split_channel_data(block: Block, sample_rate: int) -> tuple[dict[int, Float32], Payloads]:
    """Return the boundary samples and the codec's payload of each coded channel, by channel index."""
    boundary_count, boundary_samples, payloads = len(compute_boundary_indices(block, sample_rate)), {}, {}
    for index, data in enumerate(block.channels):
        if isinstance(data, bytes):
            boundary_samples[index], payloads[index] = _parse_boundary_samples(data, boundary_count)
    return boundary_samples, payloads


def _limit_amplitude(signals: Signals) -> Signals:
    return {index: signal.clip(-MAX_AMPLITUDE, MAX_AMPLITUDE) for index, signal in signals.items()}


def _parse_boundary_samples(data: bytes, boundary_count: int) -> tuple[Float32, bytes]:
    """Return the boundary samples that start a channel's `data`, and the codec's payload that follows them."""
    byte_count = BOUNDARY_SAMPLE_TYPE.itemsize * boundary_count
    if len(data) < byte_count:
        raise DamagedError(f"a channel has {len(data)} bytes, but its boundary samples require {byte_count}")
    boundary_samples = np.frombuffer(data[:byte_count], BOUNDARY_SAMPLE_TYPE)
    if not (np.abs(boundary_samples) <= MAX_AMPLITUDE).all():
        raise DamagedError(f"boundary samples {boundary_samples.tolist()} are outside ±{MAX_AMPLITUDE}")
    return boundary_samples, data[byte_count:]
