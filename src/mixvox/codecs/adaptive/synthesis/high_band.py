"""Synthesis of the high band, above 8 kHz: bandwidth extension, or dequantisation where coefficients were coded.

Normative (within a tolerance).
"""

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Float32
from mixvox.codecs.adaptive.bitstream.high_band import HighBand
from mixvox.codecs.adaptive.bitstream.rate_parameter import OperatingPoint, compute_operating_point
from mixvox.codecs.adaptive.spec import BIN_COUNT, KNOT_COUNT
from mixvox.codecs.adaptive.synthesis.network import VOICING, FrameChunk
from mixvox.codecs.adaptive.synthesis.random_signs import generate_random_sign
from mixvox.codecs.adaptive.synthesis.scaling import Q8_TO_FLOAT
from mixvox.kernels.compiler.jit import compile_fastmath_nonallocating, compile_inlined
from mixvox.kernels.elementary import approximate_exp2
from mixvox.kernels.integer_layers import Q8_ONE

# Bandwidth extension repeats this many of the excitation's top bins. A shift by an even number of bins preserves the
# temporal envelope, and therefore the pitch pulses.
_PATCH_BINS = BIN_COUNT // 2
_VOICING_OUTPUT = (VOICING + 1) * KNOT_COUNT - 2  # the voicing curve's second-highest knot serves the whole high band
_MAX_LOG_RMS = f32(16)  # above any real signal, and low enough that a corrupt payload cannot cause an overflow


@compile_fastmath_nonallocating
def synthesize_high_band(chunk: FrameChunk, high_band: HighBand, excitation: Float32, out: Float32) -> None:
    """Write the coefficients from bin BIN_COUNT upwards to each row of `out`, given the whitened `excitation`."""
    for n in range(len(out)):
        t, coefficients = chunk.first_frame + n, out[n]
        voicing = f32(2) * Q8_TO_FLOAT * f32(chunk.network_outputs[n, _VOICING_OUTPUT]) + f32(1)
        patch_source = excitation[n, BIN_COUNT - _PATCH_BINS :]
        inverse_rms = f32(1) / np.sqrt(f32(1) + voicing * voicing)
        for start in range(BIN_COUNT, len(coefficients), _PATCH_BINS):
            patch = coefficients[start : start + _PATCH_BINS]
            for k in range(len(patch)):
                harmonic = voicing * patch_source[k]
                patch[k] = inverse_rms * (harmonic + generate_random_sign(chunk.seed, t, BIN_COUNT + start + k))
        point = compute_operating_point(chunk.frames.rate_parameters[t])
        _scale_subbands(high_band, t, point, chunk.gains[t], coefficients[BIN_COUNT:])


@compile_fastmath_nonallocating
def _scale_subbands(high_band: HighBand, t: int, point: OperatingPoint, gain: np.float32, spectrum: Float32) -> None:
    """Scale each subband of a unit-power `spectrum` to its energy in frame `t`, or replace it with its coded values."""
    edges = high_band.band_edges
    for band in range(len(edges) - 1):
        subband, indices = spectrum[edges[band] : edges[band + 1]], high_band.indices[t, edges[band] :]
        rms, step = compute_rms_and_step(point, high_band.energy_indices[t, band], high_band.resolutions[t, band])
        if high_band.resolutions[t, band]:
            for k in range(len(subband)):
                subband[k] = gain * step * indices[k]
        else:
            for k in range(len(subband)):
                subband[k] *= gain * rms


@compile_inlined
def compute_energy_scale(point: OperatingPoint) -> tuple[np.float32, np.float32]:
    """Return the log RMS at the origin of the energy scale, and the octaves in one unit of energy.

    At higher bit rates the scale starts lower and has finer units.
    """
    conditioning, log_step_offset = point.rate_conditioning / Q8_ONE, point.log_step_offset / Q8_ONE
    min_log_rms = -11.5 - 4 * conditioning - 2.5 * min(log_step_offset, 6)
    octaves_per_unit = 1 - min(conditioning, 0.25) + 0.5 * max(-conditioning, 0)
    return f32(min_log_rms), f32(octaves_per_unit)


@compile_inlined
def compute_rms_and_step(point: OperatingPoint, energy: int, resolution: int) -> tuple[np.float32, np.float32]:
    """Return a subband's RMS and quantiser step on the networks' scale.

    At `resolution` 1 the step equals the RMS, and each further unit makes it 3 dB smaller.
    """
    min_log_rms, octaves_per_unit = compute_energy_scale(point)
    rms = approximate_exp2(min(min_log_rms + octaves_per_unit * f32(energy), _MAX_LOG_RMS)) if energy else f32(0)
    return rms, rms * approximate_exp2(f32(0.5) * f32(1 - resolution))
