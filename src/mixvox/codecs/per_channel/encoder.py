"""Encoding of a block with a single-channel codec: which channels are coded, and at which bit rates."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mixvox.arrays import Float32
from mixvox.codecs.base import RateTarget
from mixvox.codecs.block import GAIN_FIELD, IMPLICIT_GAINS, Block, ChannelData, DuplicateChannel, SampleRates
from mixvox.codecs.per_channel.block_boundaries import BOUNDARY_SAMPLE_TYPE, compute_boundary_indices, compute_padding
from mixvox.codecs.per_channel.duplicate_channels import classify_channels
from mixvox.codecs.per_channel.mono_codec import MonoCodec
from mixvox.dsp.resample import resample_signal
from mixvox.errors import MixvoxError
from mixvox.units import bitrate_to_bytes

# A channel is near-silent if its peak is under -60 dBFS, and also 50 dB under the loudest channel's.
_NEAR_SILENT_PEAK, _NEAR_SILENT_PEAK_RATIO = 10 ** (-60 / 20), 10 ** (-50 / 20)


def encode_channels(
    codec: MonoCodec, block: Block, samples: Float32, rates: SampleRates, target: RateTarget
) -> list[ChannelData]:
    """Implement `Codec.encode_block`. A coded channel's data is its boundary samples, then the codec's payload."""
    signals = np.ascontiguousarray(samples.T)
    channels = classify_channels(signals)
    coded_indices = [index for index, data in enumerate(channels) if isinstance(data, bytes)]
    gains = [data.gain for data in channels if isinstance(data, DuplicateChannel)]
    shared_overhead_bytes = target.overhead_bytes + sum(GAIN_FIELD.size for gain in gains if gain not in IMPLICIT_GAINS)
    bitrates: Sequence[float | None] = [None] * len(coded_indices)
    if target.bitrate is not None:
        bitrates = _allocate_bitrate(
            [signals[index] for index in coded_indices], target.bitrate, *codec.get_bitrate_range()
        )

    coded_signals, targets = {}, {}
    boundary_data = {index: _pack_boundary_samples(signals[index], block, rates) for index in coded_indices}
    for index, bitrate in zip(coded_indices, bitrates, strict=True):
        coded_signals[index] = resample_signal(signals[index], rates.sample, rates.coded)
        # The codec applies the bit rate to the padding too, so those bytes are subtracted as overhead.
        padding_seconds = len(coded_signals[index]) / rates.coded - block.frame_count / rates.sample
        padding_bytes = bitrate_to_bytes(bitrate or 0, padding_seconds)
        overhead_bytes = shared_overhead_bytes / len(coded_indices) + len(boundary_data[index]) + padding_bytes
        targets[index] = replace(target, bitrate=bitrate, overhead_bytes=overhead_bytes)
    for index, payload in codec.encode_signals(coded_signals, rates.coded, targets).items():
        channels[index] = boundary_data[index] + payload
    return channels


def _allocate_bitrate(signals: list[Float32], bitrate: float, min_bitrate: float, max_bitrate: float) -> list[float]:
    """Return each signal's bit rate. Near-silent signals get `min_bitrate`, and the others share the rest equally."""
    if bitrate < min_bitrate * len(signals):
        raise MixvoxError(
            f"a bit rate of {bitrate:g} kb/s is too low for {len(signals)} different channels: "
            f"the codec needs {min_bitrate:g} kb/s for each"
        )
    peaks = [float(np.abs(signal).max()) for signal in signals]
    near_silent = [peak < min(_NEAR_SILENT_PEAK, _NEAR_SILENT_PEAK_RATIO * max(peaks)) for peak in peaks]
    remaining_bitrate = bitrate - min_bitrate * sum(near_silent)
    return [
        min_bitrate if is_near_silent else min(remaining_bitrate / near_silent.count(False), max_bitrate)
        for is_near_silent in near_silent
    ]


def _pack_boundary_samples(signal: Float32, block: Block, rates: SampleRates) -> bytes:
    """Return the sample at each boundary, limited to the coded bandwidth.

    Both neighbours compute it from the same input samples, so they store the same value.
    """
    radius = max(compute_padding(block, rates.sample))
    values = []
    for index in compute_boundary_indices(block, rates.sample):
        coded_segment = resample_signal(signal[index - radius : index + radius], rates.sample, rates.coded)
        values.append(resample_signal(coded_segment, rates.coded, rates.sample)[radius])
    return np.array(values, BOUNDARY_SAMPLE_TYPE).tobytes()
