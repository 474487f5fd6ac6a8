"""Encoding of one channel of a block: analyse it once, then code it at one rate parameter, or search for a size."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mixvox.arrays import Array, Float32, Float64, Int32
from mixvox.codecs.adaptive.bitstream.low_frequency_layer import LowFrequencyLayer
from mixvox.codecs.adaptive.bitstream.payload_header import (
    HEADROOM_UNITS_PER_OCTAVE,
    MAX_HEADROOM,
    MAX_LOG_LEVEL,
    PayloadHeader,
    compute_hop,
    pack_payload,
)
from mixvox.codecs.adaptive.bitstream.rate_parameter import RATE_PARAMETERS
from mixvox.codecs.adaptive.encoder import rate_control
from mixvox.codecs.adaptive.encoder.frame_encoder import FrameEncoder
from mixvox.codecs.adaptive.encoder.frame_levels import measure_frame_levels
from mixvox.codecs.adaptive.encoder.low_frequency_analysis import encode_low_frequency_layer, needs_low_frequency_layer
from mixvox.codecs.adaptive.encoder.masking import Masker, apply_masking, compute_band_powers
from mixvox.codecs.adaptive.encoder.silence_detection import find_silences, locate_coded_samples, remove_silences
from mixvox.codecs.adaptive.encoder.spectrogram import Spectrogram, split_with_dc_padding
from mixvox.codecs.adaptive.encoder.tones import has_only_tones
from mixvox.codecs.adaptive.model import PackedModel
from mixvox.codecs.adaptive.synthesis.scaling import compute_gains
from mixvox.codecs.base import DEFAULT_QUALITY, RateTarget
from mixvox.units import bitrate_to_bytes

# The decoder clips to the stored peak. Clipping a loud high band would spread its coding error over the speech, so the
# stored peak is then raised by this much.
_HIGH_BAND_OVERSHOOT_OCTAVES = 3
# The rate parameter does not affect the low-frequency layer, so the layer is limited to this fraction of a target size.
_MAX_LOW_FREQUENCY_FRACTION = 0.25


def encode_payload(model: PackedModel, samples: Float32, coded_rate: int, target: RateTarget) -> bytes:
    """Return the payload of `samples` at the bit rate of `target`, or at its quality if it has no bit rate."""
    return encode_to_target([BlockEncoder(model, samples, coded_rate, target)], target)[0]


def encode_to_target(encoders: Sequence[BlockEncoder], target: RateTarget) -> list[bytes]:
    """Return the payload of each of `encoders`. With a bit rate, they share a rate parameter and meet it on average."""
    if target.bitrate is None:
        return [
            encoder.encode_payload(
                rate_control.select_rate_parameters(_get_quality(target), encoder.frame_levels, encoder.is_tonal)
            )
            for encoder in encoders
        ]
    payloads_by_parameter = {}

    def encode_concatenated(rate_parameter: int) -> bytes:
        payloads_by_parameter[rate_parameter] = [encoder.encode_payload(rate_parameter) for encoder in encoders]
        return b"".join(payloads_by_parameter[rate_parameter])

    target_bytes = sum(bitrate_to_bytes(target.bitrate, x.duration_seconds) - target.overhead_bytes for x in encoders)
    coded_seconds = sum(encoder.coded_seconds for encoder in encoders)
    return payloads_by_parameter[
        rate_control.find_nearest_size(encode_concatenated, max(target_bytes, 1), coded_seconds)
    ]


def _get_quality(target: RateTarget) -> float:
    return DEFAULT_QUALITY if target.quality is None else target.quality


class BlockEncoder:
    """The part of a block's analysis that does not depend on the rate parameter."""

    def __init__(
        self,
        model: PackedModel,
        samples: Float32,
        coded_rate: int,
        target: RateTarget,
        get_masker: Callable[[Array], Masker] | None = None,
    ) -> None:
        """Analyse `samples` for `target`.

        If they will be heard together with another signal, `get_masker` describes that signal at the sample
        indices that it is given.
        """
        bitrate = target.bitrate
        hop = compute_hop(coded_rate)
        self._silences = find_silences(samples, coded_rate)
        coded_samples = remove_silences(samples, self._silences)
        self.duration_seconds, self.coded_seconds = len(samples) / coded_rate, len(coded_samples) / coded_rate
        spectrogram = Spectrogram.from_hops(split_with_dc_padding(coded_samples, hop, hop))

        keep_noise = rate_control.should_keep_noise(_get_quality(target), bitrate)
        level_factor = rate_control.select_level_factor(bitrate)
        levels = measure_frame_levels(spectrogram, len(coded_samples), coded_rate, keep_noise, level_factor)
        self._mdct = spectrogram.mdct
        self._rate_reductions: Int32 | int = 0
        if get_masker:
            levels, rate_reductions = apply_masking(self._mdct, levels, get_masker(self._locate_frames()))
            self._rate_reductions = 0 if keep_noise else rate_reductions
        self.frame_levels = levels
        self._headroom = quantize_peak(spectrogram.peak, levels.has_loud_high_band)
        inverse_gains = np.reciprocal(compute_gains(levels.attenuations, hop))

        self._low_frequency_layer = LowFrequencyLayer()
        if needs_low_frequency_layer(spectrogram.mdct, inverse_gains):
            block_bytes = math.inf if bitrate is None else bitrate_to_bytes(bitrate, self.duration_seconds)
            max_bytes = _MAX_LOW_FREQUENCY_FRACTION * block_bytes
            self._low_frequency_layer, residual = encode_low_frequency_layer(
                model.tables.values, coded_samples, hop, levels.reference_rms.min(), max_bytes
            )
            spectrogram = Spectrogram.from_hops(split_with_dc_padding(residual, hop, hop))

        self.is_tonal = has_only_tones(spectrogram.core_mdct) and not levels.is_hum.any()
        self._frame_encoder = FrameEncoder(model, spectrogram, inverse_gains, levels.is_inactive, bitrate is not None)

    def create_masker(self, positions: Array, gains: Float64) -> Masker:
        """Return this signal as a masker at the sample indices `positions`, where it is heard with `gains`."""
        frames = np.searchsorted(self._locate_frames()[:-1] + self._mdct.shape[1] // 2, positions)
        return Masker(self.frame_levels.reference_rms[frames], compute_band_powers(self._mdct)[frames], gains)

    def _locate_frames(self) -> Array:
        """Return the index of the sample at the centre of each frame, counting the digital silences too."""
        frame_count, hop = self._mdct.shape
        return locate_coded_samples(hop * np.arange(frame_count), self._silences)

    def encode_payload(self, rate_parameter: int | Array) -> bytes:
        """Return the payload. `rate_parameter` is one value for the block, or an array with one for each frame."""
        attenuations = self.frame_levels.attenuations
        rate_parameters = np.full(len(attenuations), rate_parameter, np.int32)
        np.maximum(rate_parameters - self._rate_reductions, RATE_PARAMETERS.start, out=rate_parameters)
        slices = self._frame_encoder.encode_frames(self._frame_encoder.create_streams(), rate_parameters)
        header = PayloadHeader(self._silences, self._headroom, attenuations, rate_parameters, self._low_frequency_layer)
        return pack_payload(header, slices)


def quantize_peak(peak: float, has_loud_high_band: bool) -> int:
    """Return the headroom field for a clipping threshold of at least `peak`."""
    overshoot_octaves = _HIGH_BAND_OVERSHOOT_OCTAVES * has_loud_high_band
    headroom_octaves = MAX_LOG_LEVEL - overshoot_octaves - math.log2(peak + 1e-300)
    return min(max(int(HEADROOM_UNITS_PER_OCTAVE * headroom_octaves), 0), MAX_HEADROOM)
