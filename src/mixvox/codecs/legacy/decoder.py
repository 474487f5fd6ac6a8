"""The legacy codec's decoder: it parses a payload's symbols, then synthesises samples from them.

Normative (parsing is bit-exact, and synthesis is within a tolerance).
"""

import math

import numpy as np

from mixvox.arrays import Float32
from mixvox.codecs.base import RateTarget
from mixvox.codecs.legacy.high_band import synthesize_high_band
from mixvox.codecs.legacy.model import Layers
from mixvox.codecs.legacy.normalization import denormalize_samples
from mixvox.codecs.legacy.spec import BIN_COUNT, SAMPLE_RATE, compute_hop
from mixvox.codecs.legacy.syntax import Symbols, parse_payload
from mixvox.codecs.legacy.synthesis import synthesize_core_band
from mixvox.codecs.per_channel.mono_codec import MonoCodec
from mixvox.codecs.registry import create_decode_only_error
from mixvox.dsp.mdct import compute_signal_imdct, compute_signal_mdct
from mixvox.errors import DamagedError
from mixvox.models.file import ModelFile


class LegacyDecoder(MonoCodec):
    """A decode-only codec. The methods that serve encoding raise an error that gives the upgrade step."""

    def __init__(self, model: ModelFile) -> None:
        super().__init__(model)
        self.layers = Layers(model)

    def get_bitrate_range(self) -> tuple[float, float]:
        raise create_decode_only_error(self.model)

    def encode(self, samples: Float32, coded_rate: int, target: RateTarget, /) -> bytes:
        raise create_decode_only_error(self.model)

    def get_coded_rate(self, sample_rate: int) -> int:
        return max(sample_rate, SAMPLE_RATE // 2)

    def decode(self, payload: bytes, sample_count: int, coded_rate: int, /) -> Float32:
        with np.errstate(all="ignore"):  # a corrupt payload may cause an overflow, which the check below rejects
            symbols = parse_payload(self.layers, payload, sample_count, coded_rate)
            samples = synthesize_samples(self.layers, symbols, coded_rate)
        if invalid_count := np.count_nonzero(~np.isfinite(samples)):
            raise DamagedError(f"payload decodes to {invalid_count} samples that are not finite")
        return samples


def synthesize_samples(layers: Layers, symbols: Symbols, sample_rate: int) -> Float32:
    """Return the whole block's samples at `sample_rate`, which is the rate that it was coded at."""
    normalization, frames, core_band, high_band, noise_sign_bits = symbols
    hop, sample_count = compute_hop(sample_rate), normalization.coded_sample_count
    core_samples = synthesize_core_band(layers, frames, core_band, noise_sign_bits)
    if hop == BIN_COUNT:
        return denormalize_samples(core_samples[BIN_COUNT : BIN_COUNT + sample_count], normalization)

    # The core band was synthesised at SAMPLE_RATE. Inverting its MDCT with another hop resamples it.
    coefficients = compute_signal_mdct(core_samples, BIN_COUNT)[1 : len(core_band.indices) + 1, : frames.bin_count]
    if high_band is not None:
        high_coefficients = synthesize_high_band(high_band, frames.operating_point, noise_sign_bits[:, BIN_COUNT:])
        coefficients = np.hstack([coefficients, high_coefficients])
    samples = compute_signal_imdct(coefficients * math.sqrt(hop / BIN_COUNT), sample_count)
    return denormalize_samples(samples, normalization)
