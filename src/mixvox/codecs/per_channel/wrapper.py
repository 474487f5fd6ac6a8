"""The `Codec` that applies a `MonoCodec` to each channel of a block."""

from typing import override

from mixvox.arrays import Array, Float32
from mixvox.codecs.base import Codec, RateTarget
from mixvox.codecs.block import Block, ChannelData, SampleRates
from mixvox.codecs.per_channel.block_boundaries import compute_padding
from mixvox.codecs.per_channel.decoder import decode_channels
from mixvox.codecs.per_channel.encoder import encode_channels
from mixvox.codecs.per_channel.mono_codec import MonoCodec
from mixvox.dsp.pcm import FLOAT32, convert_samples


class PerChannelCodec(Codec):
    def __init__(self, mono_codec: MonoCodec) -> None:
        self._mono_codec = mono_codec
        self.has_quality_scale, self.options = mono_codec.has_quality_scale, mono_codec.options

    @override
    def encode_block(self, block: Block, samples: Array, rates: SampleRates, target: RateTarget) -> list[ChannelData]:
        return encode_channels(self._mono_codec, block, convert_samples(samples, FLOAT32), rates, target)

    @override
    def decode_block(self, block: Block, frame_range: range, rates: SampleRates, decoding_rate: int) -> Float32:
        return decode_channels(self._mono_codec, block, frame_range, rates, decoding_rate)

    @override
    def get_bitrate_range(self) -> tuple[float, float]:
        return self._mono_codec.get_bitrate_range()

    @override
    def get_coded_rate(self, sample_rate: int) -> int:
        return self._mono_codec.get_coded_rate(sample_rate)

    @override
    def get_padding(self, block: Block, sample_rate: int) -> tuple[int, int]:
        return compute_padding(block, sample_rate)

    @override
    def has_random_access(self, rates: SampleRates) -> bool:
        return self._mono_codec.has_random_access and rates.coded == rates.sample

    @override
    def get_decoding_rate(self, rates: SampleRates, requested_rate: int) -> int:
        if not self.has_random_access(rates):
            return rates.sample
        return self._mono_codec.get_decoding_rate(rates.coded, requested_rate)
