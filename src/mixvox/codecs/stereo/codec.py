"""The adapter through which the container uses joint stereo, and its decoder.

Normative (parsing is bit-exact, and synthesis is within a tolerance).
"""

from collections.abc import Mapping
from functools import partial
from typing import override

import numpy as np

from mixvox.arrays import Float32
from mixvox.codecs.adaptive.codec import AdaptiveCodec
from mixvox.codecs.adaptive.synthesis.scaling import clip_to_peak
from mixvox.codecs.base import RateTarget
from mixvox.codecs.per_channel.mono_codec import Payloads, Signals
from mixvox.codecs.stereo.rotation import compute_offsets, rotate_to_channels
from mixvox.codecs.stereo.syntax import PairHeader, list_channel_groups, unpack_pair_header
from mixvox.dsp.streaming_resample import resample_range


class JointStereoCodec(AdaptiveCodec):
    """The default codec, in which a channel and the next may be coded as a pair."""

    @override
    def encode_signals(self, signals: Signals, coded_rate: int, targets: Mapping[int, RateTarget], /) -> Payloads:
        # The import is deferred so that a process that only decodes starts sooner.
        from mixvox.codecs.stereo.encoder import encode_signals

        return encode_signals(self.packed_model, signals, coded_rate, targets)

    @override
    def decode_signals(
        self, payloads: Payloads, sample_count: int, coded_rate: int, sample_range: range, decoding_rate: int, /
    ) -> Signals:
        signals: Signals = {}
        for index, *_ in list_channel_groups(payloads):
            header, payload = unpack_pair_header(payloads[index], sample_count, coded_rate)
            if header.angles:
                pair = payload, payloads[index + 1]
                samples = self._decode_pair(header, pair, sample_count, coded_rate, sample_range, decoding_rate)
                signals[index], signals[index + 1] = samples
            else:
                signals[index] = self.decode_range(payload, sample_count, coded_rate, sample_range, decoding_rate)
        return signals

    @override
    def find_required_channels(self, payloads: Payloads, channels: set[int], /) -> set[int]:
        return channels.union(*(group for group in list_channel_groups(payloads) if channels.intersection(group)))

    def _decode_pair(
        self,
        header: PairHeader,
        payloads: tuple[bytes, bytes],
        sample_count: int,
        coded_rate: int,
        sample_range: range,
        decoding_rate: int,
    ) -> tuple[Float32, Float32]:
        """Return `sample_range` of both channels, given the payloads of the main and the side signal."""
        if header.delay and decoding_rate != coded_rate:
            # The delay is not a whole number of samples at the lower rate, so decode at the coded rate and resample.
            decode_pair = partial(self._decode_pair, header, payloads, sample_count, coded_rate)
            first, second = resample_range(
                lambda source_range: np.column_stack(decode_pair(source_range, coded_rate)),
                sample_count,
                sample_range,
                coded_rate,
                decoding_rate,
            ).T
            return first, second

        aligned_count = sample_count + abs(header.delay)
        aligned_range = range(sample_range.start, sample_range.stop + abs(header.delay))
        main, side = (self.decode_range(x, aligned_count, coded_rate, aligned_range, decoding_rate) for x in payloads)
        rotate_to_channels(main, side, aligned_range.start, header, decoding_rate)
        for channel, headroom in zip((main, side), header.headrooms, strict=True):
            clip_to_peak(channel, headroom)
        first_offset, second_offset = compute_offsets(header.delay)
        return main[first_offset:][: len(sample_range)], side[second_offset:][: len(sample_range)]
