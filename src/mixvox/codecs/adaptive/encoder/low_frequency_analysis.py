"""The decision to code loud rumble, hum or DC in the low-frequency layer, and the quantisation of that layer."""

import math

import numpy as np

from mixvox.arrays import Float32, Int16
from mixvox.codecs.adaptive.bitstream.low_frequency_layer import (
    LOW_FREQUENCY_BIN_COUNT,
    LOW_FREQUENCY_HOP_FACTOR,
    LowFrequencyLayer,
    write_low_frequency_indices,
)
from mixvox.codecs.adaptive.bitstream.payload_header import ATTENUATION_UNITS_PER_OCTAVE
from mixvox.codecs.adaptive.encoder.level_quantizer import quantize_levels
from mixvox.codecs.adaptive.encoder.spectrogram import split_with_dc_padding
from mixvox.codecs.adaptive.spec import BIN_COUNT
from mixvox.codecs.adaptive.synthesis.low_frequency_layer import synthesize_low_frequency_layer
from mixvox.codecs.adaptive.synthesis.scaling import compute_gains
from mixvox.dsp.mdct import compute_mdct, get_mdct_plan

_RUMBLE_BIN_COUNT = 3  # up to 75 Hz, which is below the pitch of a voice
_MIN_RUMBLE_POWER = 0.5  # relative to the reference level. Below it, the layer takes more bits than it saves
_STEP_TO_LEVEL_RATIO = 1.5  # the ordinary frames code the residual that this step leaves
_MIN_STEP_TO_RMS_RATIO = 1 / 16  # relative to the layer's own RMS. It bounds the layer's bit rate


def needs_low_frequency_layer(mdct: Float32, inverse_gains: Float32) -> bool:
    """Return whether the lowest bins of `mdct` are loud. `inverse_gains` scale each frame to a reference level of 1."""
    rumble_energy = np.square(mdct[:, :_RUMBLE_BIN_COUNT] * inverse_gains[:, None]).sum()
    return bool(rumble_energy > _MIN_RUMBLE_POWER * BIN_COUNT * len(mdct))


def encode_low_frequency_layer(
    value_table: Int16, samples: Float32, hop: int, reference_rms: float, max_bytes: float
) -> tuple[LowFrequencyLayer, Float32]:
    """Return the layer, and the residual: `samples` minus the decoded layer.

    The step is doubled until the layer fits in `max_bytes`. If every index is then zero, the layer is empty.
    """
    long_hops = split_with_dc_padding(samples, LOW_FREQUENCY_HOP_FACTOR * hop, hop)
    spectra = compute_mdct(get_mdct_plan(long_hops.shape[1]), long_hops, is_mdst=False, stride=1)
    coefficients = spectra[:, :LOW_FREQUENCY_BIN_COUNT]
    layer_rms = math.sqrt(np.square(coefficients, dtype=np.float64).sum() / len(samples))
    min_step = max(_STEP_TO_LEVEL_RATIO * reference_rms, _MIN_STEP_TO_RMS_RATIO * layer_rms)
    for attenuation in range(int(quantize_levels(np.array(min_step))), -1, -ATTENUATION_UNITS_PER_OCTAVE):
        step = float(compute_gains(np.array(attenuation), hop))
        indices = np.rint(coefficients / np.float32(step))
        stream = write_low_frequency_indices(value_table, indices) if indices.any() else b""
        if not stream:
            break
        if len(stream) <= max_bytes:
            decoded = synthesize_low_frequency_layer(indices, step, hop).ravel()[: len(samples)]
            return LowFrequencyLayer(stream, attenuation), samples - decoded
    return LowFrequencyLayer(), samples
