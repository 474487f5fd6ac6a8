"""Spectral amplitude warping (Lefebvre and Laflamme, 1997), with the windows of Samuelsson's section 2.4.

Every 32 samples, 256 are taken under a trapezoid, their spectral magnitudes are raised to a power, and the middle 64 of
the result are overlap-added under a Hann window. A power of ½ flattens the spectrum before a coder, and a power of 2
restores it afterwards, which gives the coder's white noise the shape of the speech.

Frames overlap so much that the transforms are most of a decoder's work. Folding a frame twice by symmetry
reduces its DFT to four small matrix products, which are several times as fast as an FFT.

Normative (within a tolerance).
"""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from mixvox.arrays import Float32
from mixvox.kernels.compiler import jit
from mixvox.kernels.elementary import approximate_exp2, approximate_log2
from mixvox.kernels.matmul import multiply_matrices
from mixvox.kernels.simd import copy_aligned
from mixvox.units import ceil_div

HOP = 32
FRAME_RADIUS = 128  # half a frame: an input sample affects the output up to this distance
_RAMP_LENGTH = 96  # samples in each side of the trapezoid
_QUARTER_FRAME = FRAME_RADIUS // 2
_CHUNK_LENGTH = 128 * HOP  # samples that are processed together, so that they fit in the cache
_POWER_FLOOR = np.float32(1e-30)  # added to a power, so that its logarithm is finite


# A folded frame has four parts: the cosines and the sines of the even bins, then those of the odd bins. Bin 0 has no
# sine and the last bin has no cosine, so the last bin's sine is stored at the index of bin 0's.


class _Tables(NamedTuple):
    trapezoid: Float32  # both windows run from the frame's middle outwards
    hann: Float32
    dft: Float32  # (4, _QUARTER_FRAME, _QUARTER_FRAME): a matrix for each part
    inverse: Float32  # (4, _QUARTER_FRAME, HOP)


@cache
def _get_tables() -> _Tables:
    time = np.arange(FRAME_RADIUS) + 0.5
    trapezoid, hann = np.minimum(1, (FRAME_RADIUS - time) / _RAMP_LENGTH), np.cos(np.pi * time[:HOP] / (2 * HOP)) ** 2
    angles = np.pi / FRAME_RADIUS * np.outer(time[:_QUARTER_FRAME], np.arange(FRAME_RADIUS))
    dft = np.stack([wave(angles[:, parity::2]) for parity in (0, 1) for wave in (np.cos, np.sin)])
    dft[1, :, 0] = np.sin(np.pi * time[:_QUARTER_FRAME])
    inverse = 2 * dft[:, :HOP].mT
    inverse[:2, 0] /= 2
    unitary = np.float32((2 * FRAME_RADIUS) ** -0.5)
    return _Tables(
        copy_aligned(trapezoid), copy_aligned(hann), copy_aligned(dft * unitary), copy_aligned(inverse * unitary)
    )


@lru_cache(maxsize=16)
def _get_tilted_inverse(tilt: float) -> Float32:
    bins = 2 * np.arange(_QUARTER_FRAME) + np.array([[0], [0], [1], [1]])
    bins[1, 0] = FRAME_RADIUS
    return copy_aligned(
        _get_tables().inverse * np.exp(tilt * np.cos(np.pi / FRAME_RADIUS * bins), dtype=np.float32)[:, :, None]
    )


@jit.compile_fastmath
def _transform_parts(parts: Float32, matrices: Float32) -> Float32:
    """Return each of the four parts multiplied by its matrix."""
    products = np.empty((len(parts), parts.shape[1], matrices.shape[2]), np.float32)
    for part in range(len(parts)):
        multiply_matrices(parts[part], matrices[part], products[part])
    return products


@jit.compile_fastmath
def _fold_frames(forwards: Float32, backwards: Float32, window: Float32, folded: Float32) -> None:
    """Window and fold each frame of `forwards`. `backwards` is a reversed copy, so that all loads are ascending."""
    inner, outer = window[:_QUARTER_FRAME], window[::-1].copy()
    for frame in range(folded.shape[1]):
        later, earlier = forwards[frame * HOP :], backwards[len(backwards) - frame * HOP - 2 * FRAME_RADIUS :]
        for n in range(_QUARTER_FRAME):
            right, left, first, last = later[FRAME_RADIUS + n], earlier[FRAME_RADIUS + n], later[n], earlier[n]
            inner_even, inner_odd = (right + left) * inner[n], (right - left) * inner[n]
            outer_even, outer_odd = (last + first) * outer[n], (last - first) * outer[n]
            folded[0, frame, n], folded[1, frame, n] = inner_even + outer_even, inner_odd - outer_odd
            folded[2, frame, n], folded[3, frame, n] = inner_even - outer_even, inner_odd + outer_odd


@jit.compile_fastmath_inlined
def _compute_gain(power: np.float32, power_exponent: np.float32) -> np.float32:
    return approximate_exp2(power_exponent * approximate_log2(power + _POWER_FLOOR))


@jit.compile_fastmath
def _raise_magnitudes(spectra: Float32, exponent: float) -> None:
    power_exponent = np.float32((exponent - 1) / 2)
    real_bins = spectra[:2, :, 0].copy()
    for part in (0, 2):
        cosines, sines = spectra[part].ravel(), spectra[part + 1].ravel()
        for n in range(len(cosines)):
            gain = _compute_gain(cosines[n] * cosines[n] + sines[n] * sines[n], power_exponent)
            cosines[n] *= gain
            sines[n] *= gain
    for part in range(2):
        for frame in range(spectra.shape[1]):
            value = real_bins[part, frame]
            spectra[part, frame, 0] = value * _compute_gain(value * value, power_exponent)


@jit.compile_fastmath
def _apply_post_filter(spectra: Float32, contrast: float) -> None:
    """Deepen the spectral valleys, where a low bit rate leaves more noise than speech, and keep each frame's energy."""
    gains, power_exponent = np.empty((2, _QUARTER_FRAME), np.float32), np.float32(contrast / 2)
    for frame in range(spectra.shape[1]):
        input_energy = output_energy = _POWER_FLOOR
        for parity in range(2):
            cosines, sines = spectra[2 * parity, frame], spectra[2 * parity + 1, frame]
            for n in range(len(cosines)):
                power = cosines[n] * cosines[n] + sines[n] * sines[n]
                gains[parity, n] = gain = _compute_gain(power, power_exponent)
                input_energy, output_energy = input_energy + power, output_energy + power * gain * gain
        scale = np.sqrt(input_energy / output_energy)
        for part in range(4):
            for n in range(spectra.shape[2]):
                spectra[part, frame, n] *= gains[part // 2, n] * scale


@jit.compile_fastmath
def _overlap_add(parts: Float32, hann: Float32, samples: Float32) -> None:
    for frame in range(parts.shape[1] - 1):
        hop, after = samples[frame * HOP :], frame + 1
        for n in range(HOP):
            hop[HOP - 1 - n] = hann[n] * (
                parts[0, after, n] - parts[1, after, n] + parts[2, after, n] - parts[3, after, n]
            )
        for n in range(HOP):
            hop[n] += hann[n] * (parts[0, frame, n] + parts[1, frame, n] + parts[2, frame, n] + parts[3, frame, n])


def warp_spectrum(samples: Float32, exponent: float, tilt: float = 0, contrast: float = 0) -> Float32:
    """Raise short-time spectral magnitudes to `exponent`, from ½ to 2. `samples` are within ±1e4.

    In addition to the paper, the magnitudes are then raised to 1 + `contrast` at the same energy, and multiplied by
    exp(`tilt`·cos ω).
    """
    if (exponent, tilt, contrast) == (1, 0, 0):
        return samples
    trapezoid, hann, dft, _ = _get_tables()
    warped = np.empty(ceil_div(len(samples), HOP) * HOP, np.float32)
    padded = np.zeros(len(warped) + 2 * FRAME_RADIUS, np.float32)
    padded[FRAME_RADIUS : FRAME_RADIUS + len(samples)] = samples
    for start in range(0, len(warped), _CHUNK_LENGTH):
        result, chunk = warped[start : start + _CHUNK_LENGTH], padded[start : start + _CHUNK_LENGTH + 2 * FRAME_RADIUS]
        folded = np.empty((4, len(result) // HOP + 1, _QUARTER_FRAME), np.float32)
        _fold_frames(chunk, chunk[::-1].copy(), trapezoid, folded)
        spectra = _transform_parts(folded, dft)
        _raise_magnitudes(spectra, float(exponent))
        if contrast:
            _apply_post_filter(spectra, float(contrast))
        _overlap_add(_transform_parts(spectra, _get_tilted_inverse(tilt)), hann, result)
    return warped[: len(samples)]


class Warping(NamedTuple):
    """The parameters of `warp_spectrum`."""

    exponent: float = 1
    tilt: float = 0
    contrast: float = 0

    def get_inverse(self, contrast: float = 0) -> Warping:
        return Warping(1 / self.exponent, -self.tilt / self.exponent, contrast)


def warp_with_correction(samples: Float32, warping: Warping) -> Float32:
    """Apply `warp_spectrum`, and compensate for the error that the decoder's inverse warping will make.

    As published, a round trip at a power of ½ has an SNR of 20 dB. This raises it to 32 dB, and to 54 dB at 0.7.
    """
    warped = warp_spectrum(samples, *warping)
    return warped + (warped - warp_spectrum(warp_spectrum(warped, *warping.get_inverse()), *warping))
