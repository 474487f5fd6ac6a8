"""The order of the symbols in a legacy payload, which is one range-coded stream.

Normative (bit-exact).
"""

import hashlib
from typing import NamedTuple

import numpy as np

from mixvox.arrays import UInt8
from mixvox.codecs.legacy.coefficients import CoreBand, read_core_band
from mixvox.codecs.legacy.high_band import HighBand, read_high_band
from mixvox.codecs.legacy.latents import Frames, read_latents, run_hyper_decoder
from mixvox.codecs.legacy.model import Layers
from mixvox.codecs.legacy.normalization import Normalization, read_normalization
from mixvox.codecs.legacy.range_decoder import RangeDecoder
from mixvox.codecs.legacy.spec import BIN_COUNT, RATE_INDEX_BITS, OperatingPoint, compute_hop, count_frame_pairs
from mixvox.entropy import range_coder
from mixvox.units import bits_to_bytes


class Symbols(NamedTuple):
    """All that synthesis needs from a payload."""

    normalization: Normalization
    frames: Frames
    core_band: CoreBand
    high_band: HighBand | None  # present only at sample rates over 16 kHz
    noise_sign_bits: UInt8  # (frames, bins): a pseudo-random bit for each coefficient, which is 1 for positive noise


def parse_payload(layers: Layers, payload: bytes, sample_count: int, sample_rate: int) -> Symbols:
    """Return the symbols of a block that has `sample_count` samples at `sample_rate`."""
    decoder, hop = RangeDecoder.from_payload(payload), compute_hop(sample_rate)
    bin_count = min(hop, BIN_COUNT)

    rate_index = range_coder.decode_bypass_bits(decoder.state, decoder.buffer, RATE_INDEX_BITS)
    point = OperatingPoint.from_rate_index(rate_index)
    normalization = read_normalization(decoder, sample_count, sample_rate)
    pair_count = count_frame_pairs(normalization.coded_sample_count, hop)

    latents = read_latents(decoder, layers, pair_count, point, bin_count)
    frames = run_hyper_decoder(layers, latents, point, bin_count)
    core_band = read_core_band(decoder, layers, frames)
    high_band = read_high_band(decoder, pair_count, hop - BIN_COUNT) if hop > BIN_COUNT else None
    noise_sign_bits = _generate_noise_sign_bits(payload, 2 * pair_count, max(hop, BIN_COUNT))
    return Symbols(normalization, frames, core_band, high_band, noise_sign_bits)


def _generate_noise_sign_bits(payload: bytes, frame_count: int, bin_count: int) -> UInt8:
    """Return bits from a hash of `payload`, so that they need no storage and differ from block to block."""
    bit_count = frame_count * bin_count
    digest = hashlib.shake_128(payload).digest(bits_to_bytes(bit_count))
    return np.unpackbits(np.frombuffer(digest, np.uint8), count=bit_count).reshape(frame_count, bin_count)
