"""The representations of a signal that the encoder's stages share, so that each is computed once."""

from typing import NamedTuple, Self

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Float32
from mixvox.codecs.adaptive.spec import BIN_COUNT
from mixvox.dsp.mdct import compute_imdct, compute_mdct, get_mdct_plan, split_into_hops
from mixvox.kernels.compiler.jit import compile_fastmath, compile_fastmath_nonallocating

# A frame is *sparse*, and may be a click, if at most 5% of its samples are within 30 dB of its peak.
_MAX_SPARSE_FRACTION = 0.05
_SPARSE_THRESHOLD_RATIO = f32(10 ** (-30 / 20))
_MIN_DC_FRACTION = 0.8  # of the energy at an end of the signal
_CHUNK_LENGTH = 64  # samples are counted in chunks, because one or two chunks show that most frames are not sparse


class Spectrogram(NamedTuple):
    """Frame t covers hops t and t + 1. The *core band* ends at 8 kHz, and is the only input of the networks."""

    hops: Float32  # the samples, with shape (frames + 1, hop)
    mdct: Float32  # with shape (frames, hop)
    core_mdct: Float32  # with shape (frames, BIN_COUNT)
    core_hops: Float32  # the core band at 16 kHz with its energy unchanged, with shape (frames + 1, BIN_COUNT)
    peak: float  # the largest magnitude of a sample
    sparse_peaks: Float32  # the largest magnitude in each sparse frame, and 0 for the other frames

    @classmethod
    def from_hops(cls, hops: Float32, mdct: Float32 | None = None) -> Self:
        """Analyse `hops`. Pass their transform as `mdct` if it is already computed."""
        if mdct is None:
            mdct = compute_mdct(get_mdct_plan(hops.shape[1]), hops, is_mdst=False, stride=1)
        core_mdct = extract_core_band(mdct)
        return cls(hops, mdct, core_mdct, _resample_to_core_rate(hops, core_mdct), *_measure_peaks(hops))


def split_with_dc_padding(samples: Float32, hop: int, edge_length: int) -> Float32:
    """Return `split_into_hops(samples, hop)`, but pad an end with its mean if DC dominates its `edge_length` samples.

    A step from the offset to zero would be coded as a click, whose noise spreads into the signal. The decoder discards
    the padding.
    """
    hops = split_into_hops(samples, hop)
    padded = hops.reshape(-1)
    if len(samples) >= edge_length:
        for edge, padding in (
            (samples[:edge_length], padded[:hop]),
            (samples[-edge_length:], padded[hop + len(samples) :]),
        ):
            if (mean := edge.sum() / edge_length) ** 2 * edge_length > _MIN_DC_FRACTION * (edge @ edge):
                padding[:] = mean
    return hops


def extract_core_band(coefficients: Float32) -> Float32:
    """Return the lowest BIN_COUNT bins of each frame, padded with zeros if the sample rate is below 16 kHz."""
    if coefficients.shape[1] == BIN_COUNT:
        return coefficients
    core_band = np.zeros((len(coefficients), BIN_COUNT), np.float32)
    core_band[:, : coefficients.shape[1]] = coefficients[:, :BIN_COUNT]
    return core_band


def _resample_to_core_rate(hops: Float32, core_mdct: Float32) -> Float32:
    """Return the core band of `hops` at 16 kHz, by an inverse transform of `core_mdct`."""
    hop = hops.shape[1]
    if hop == BIN_COUNT:
        return hops
    # The first hop and the last each need one more frame to cancel their aliasing. Its outer half is zero.
    outer_hops = np.zeros((4, hop), np.float32)
    outer_hops[1], outer_hops[2] = hops[0], hops[-1]
    outer_frames = extract_core_band(compute_mdct(get_mdct_plan(hop), outer_hops, is_mdst=False, stride=2))
    frames = np.concatenate([outer_frames[:1], core_mdct, outer_frames[1:]])
    return compute_imdct(get_mdct_plan(BIN_COUNT), frames, is_mdst=False)


@compile_fastmath
def _measure_peaks(hops: Float32) -> tuple[float, Float32]:
    """Return the fields `peak` and `sparse_peaks` of a `Spectrogram`."""
    peak, sparse_peaks, previous_peak_bits = 0.0, np.zeros(len(hops) - 1, f32), np.int32(0)
    for t, hop_samples in enumerate(hops):
        # Non-negative floats have the same order as their bit patterns, and an integer maximum is vectorised.
        peak_bits = np.int32(0)
        for n in range(len(hop_samples)):
            peak_bits = max(peak_bits, f32(abs(hop_samples[n])).view(np.int32))
        frame_peak = np.int32(max(peak_bits, previous_peak_bits)).view(f32)
        previous_peak_bits = peak_bits
        peak = max(peak, float(frame_peak))
        if t and _is_sparse(hops[t - 1], hop_samples, _SPARSE_THRESHOLD_RATIO * frame_peak):
            sparse_peaks[t - 1] = frame_peak
    return peak, sparse_peaks


@compile_fastmath_nonallocating
def _is_sparse(first_hop: Float32, second_hop: Float32, threshold: np.float32) -> bool:
    """Return whether at most _MAX_SPARSE_FRACTION of a frame's samples exceed `threshold` in magnitude."""
    count, max_count = np.int32(0), _MAX_SPARSE_FRACTION * 2 * len(first_hop)
    for start in range(0, len(first_hop), _CHUNK_LENGTH):
        first, second = first_hop[start : start + _CHUNK_LENGTH], second_hop[start : start + _CHUNK_LENGTH]
        for n in range(len(first)):
            count += np.int32(np.int32(abs(first[n]) > threshold) + np.int32(abs(second[n]) > threshold))
        if count > max_count:
            return False
    return True
