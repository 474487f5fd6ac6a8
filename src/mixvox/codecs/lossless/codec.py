"""The lossless codec behind the `Codec` interface. The first channel's payload holds every channel."""

from collections.abc import Sequence

import numpy as np

from mixvox.arrays import Array
from mixvox.codecs.base import Codec, RateTarget
from mixvox.codecs.block import Block, ChannelData, SampleRates
from mixvox.codecs.lossless.bitstream import slices
from mixvox.codecs.lossless.bitstream.predictor import MAX_FRAME_COUNT
from mixvox.codecs.lossless.encoder import encode_slice
from mixvox.dsp.pcm import concatenate_samples
from mixvox.errors import DamagedError, MixvoxError
from mixvox.units import ceil_div

MAX_SLICE_SECONDS = 2  # a crop decodes whole slices, and each restart of the predictor costs about 0.1%


class LosslessCodec(Codec):
    def encode_block(
        self, block: Block, samples: Array, rates: SampleRates, target: RateTarget, /
    ) -> Sequence[ChannelData]:
        if samples.dtype not in slices.SAMPLE_FORMATS:
            raise MixvoxError(f"lossless takes samples of int16, int32, float32 or float64, not {samples.dtype}")
        slice_count = ceil_div(len(samples), min(MAX_SLICE_SECONDS * rates.sample, MAX_FRAME_COUNT))
        parts = np.array_split(samples, slice_count) if slice_count else []
        return [slices.pack_records(map(encode_slice, parts)), *[None] * (samples.shape[1] - 1)]

    def decode_block(self, block: Block, frame_range: range, rates: SampleRates, decoding_rate: int, /) -> Array:
        payload, *other_channels = block.channels
        if not isinstance(payload, bytes) or any(channel is not None for channel in other_channels):
            raise DamagedError("a lossless block must have a payload in its first channel, and no other data")
        chunks, start = [np.empty((0, len(block.channels)), np.float32)], 0
        for record in slices.parse_slices(payload, block.frame_count):
            if start < frame_range.stop and frame_range.start < start + record.label:
                samples = slices.decode_slice(record, len(block.channels))
                chunks.append(samples[max(frame_range.start - start, 0) : frame_range.stop - start])
            start += record.label
        return concatenate_samples(chunks)

    def has_random_access(self, rates: SampleRates) -> bool:
        return True
