"""The adapter through which the container uses the default codec. It also defines the coded rate.

Normative (bit-exact) in the coded rate.
"""

from mixvox.arrays import Float32
from mixvox.codecs.adaptive.bitstream.payload_header import compute_hop
from mixvox.codecs.adaptive.decoder import decode_payload
from mixvox.codecs.adaptive.model import PackedModel
from mixvox.codecs.adaptive.spec import BIN_COUNT, SAMPLE_RATE
from mixvox.codecs.base import RateTarget
from mixvox.codecs.per_channel.mono_codec import MonoCodec
from mixvox.models.file import ModelFile
from mixvox.units import ceil_div

_BITRATE_RANGE_KBPS = 3, 128
_MIN_CODED_RATE = SAMPLE_RATE // 2
_RATE_STEP_HZ = 100  # a hop has an even number of samples, so only multiples of this rate have hops of exactly 20 ms


class AdaptiveCodec(MonoCodec):
    """Codes at the recording's own sample rate from 8 kHz upwards, and decodes any sample range alone."""

    has_quality_scale = True

    def __init__(self, model: ModelFile) -> None:
        super().__init__(model)
        self.packed_model = PackedModel(model)

    def get_bitrate_range(self) -> tuple[float, float]:
        return _BITRATE_RANGE_KBPS

    def get_coded_rate(self, sample_rate: int) -> int:
        return max(sample_rate, _MIN_CODED_RATE)

    def encode(self, samples: Float32, coded_rate: int, target: RateTarget, /) -> bytes:
        # The import is deferred so that a process that only decodes starts sooner.
        from mixvox.codecs.adaptive.encoder.block import encode_payload

        return encode_payload(self.packed_model, samples, coded_rate, target)

    def decode(self, payload: bytes, sample_count: int, coded_rate: int, /) -> Float32:
        return self.decode_range(payload, sample_count, coded_rate, range(sample_count), coded_rate)

    def decode_range(
        self, payload: bytes, sample_count: int, coded_rate: int, sample_range: range, decoding_rate: int, /
    ) -> Float32:
        return decode_payload(self.packed_model, payload, sample_count, coded_rate, sample_range, decoding_rate)

    def get_decoding_rate(self, coded_rate: int, requested_rate: int) -> int:
        """Return the lowest rate from `requested_rate` upwards that can be synthesised from the lowest bins alone.

        That requires frames of exactly the same duration at both rates. The result is at most `coded_rate`.
        """
        if not _has_nominal_frame_duration(coded_rate):
            return coded_rate
        min_rate = max(ceil_div(requested_rate, _RATE_STEP_HZ) * _RATE_STEP_HZ, _MIN_CODED_RATE)
        return next(filter(_has_nominal_frame_duration, range(min_rate, coded_rate, _RATE_STEP_HZ)), coded_rate)


def _has_nominal_frame_duration(sample_rate: int) -> bool:
    """Return whether the hop at `sample_rate` is exactly 20 ms."""
    return compute_hop(sample_rate) * SAMPLE_RATE == BIN_COUNT * sample_rate
