"""The encoder's choice of a pair's delay, segments and angles.

At high rates, the bits of two signals grow with the sum of their log powers (Huang and Schultheiss, 1963). The *cost*
of an angle in one tick is how far it raises that sum, and a Viterbi search finds the angles with the lowest total. The
sum is taken in several bands, so that a hum or a beep in both channels cannot outweigh a talker in one.
"""

import math
from itertools import pairwise

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Float32, Int64
from mixvox.codecs.adaptive.bitstream.payload_header import compute_hop
from mixvox.codecs.adaptive.encoder.segments import apply_dilation, dilate_mask
from mixvox.codecs.stereo.rotation import compute_offsets
from mixvox.codecs.stereo.syntax import ANGLE_STEPS, ANGLES, TICKS_PER_SECOND, PairHeader, compute_max_delay
from mixvox.dsp.mdct import compute_signal_mdct
from mixvox.kernels.compiler.jit import compile_fastmath
from mixvox.kernels.elementary import approximate_log2
from mixvox.units import ceil_div

_MAX_ANALYSIS_RATE = 16000  # covariances need no anti-aliasing filter, so a higher rate is simply subsampled
_BAND_STARTS_HZ = np.array([100, 400, 700, 1100, 1600, 2300, 3200, 4500])
_POWER_EPSILON = 1e-30

# A quarter turn only exchanges the two signals, so the candidates span that. They are denser near its ends, where one
# channel is far weaker than the other and the cost changes quickly. Candidate 0 codes the channels independently.
_CANDIDATE_ANGLES = np.pi / 4 * (1 - np.cos(np.pi * np.arange(32) / 32))
_CANDIDATE_PHASORS = np.array([np.cos(2 * _CANDIDATE_ANGLES), np.sin(2 * _CANDIDATE_ANGLES)], np.float32)

# Costs are natural logarithms of power, averaged over the bands.
_NOISE_FLOOR_RATIO = 10 ** (-35 / 10)  # a signal this far below the local peak power takes no bits
_PEAK_RADIUS_TICKS = TICKS_PER_SECOND // 2
_MIN_GAIN_PER_TICK = 0.05  # independent coding is preferred, because none of its noise changes channel
# Where a rotation spreads a band's sound over both signals, its coding noise leaks into the channel that lacked it.
_LOSS_WEIGHT = f32(2)
_SEGMENT_COST = 8.0
_SILENCE_RADIUS_TICKS = 3

_DELAY_FRAME_COUNT = 10  # the loudest frames, each of two ticks, in which the delay is measured
_MIN_DELAY_CORRELATION = 0.15


def analyze_pair(first: Float32, second: Float32, sample_rate: int) -> PairHeader:
    """Return the header with the lowest cost. It has no segments if the channels are best coded independently."""
    if len(first) < 2 * sample_rate // TICKS_PER_SECOND:
        return PairHeader()
    header, gain = _select_angles(first, second, 0, sample_rate)
    if delay := _estimate_delay(first, second, sample_rate):
        delayed_header, delayed_gain = _select_angles(first, second, delay, sample_rate)
        if delayed_gain > gain + _SEGMENT_COST:
            header = delayed_header
    return header if any(header.angles) else PairHeader()


def align_channels(first: Float32, second: Float32, delay: int) -> Float32:
    """Return a new array with a row for each channel, shifted by its offset and padded with zeros."""
    aligned = np.zeros((2, len(first) + abs(delay)), np.float32)
    for row, channel, offset in zip(aligned, (first, second), compute_offsets(delay), strict=True):
        row[offset : offset + len(channel)] = channel
    return aligned


def _estimate_delay(first: Float32, second: Float32, sample_rate: int) -> int:
    """Return the lag at which the whitened cross-correlation peaks (Knapp and Carter, 1976), or 0 if none does."""
    frame_length, max_delay = 2 * sample_rate // TICKS_PER_SECOND, compute_max_delay(sample_rate)
    frames = [x[: len(x) // frame_length * frame_length].reshape(-1, frame_length) for x in (first, second)]
    loudest = np.argsort(np.minimum(*(np.vecdot(x, x) for x in frames)))[-_DELAY_FRAME_COUNT:]
    window, fft_length = np.hanning(frame_length).astype(np.float32), 1 << frame_length.bit_length()
    spectra = [np.fft.rfft(x[loudest] * window, fft_length, norm="ortho") for x in frames]
    cross_spectrum = np.vecdot(spectra[0].T, spectra[1].T)
    powers = [np.vecdot(spectrum.T, spectrum.T).real.astype(np.float64) for spectrum in spectra]
    correlation = np.fft.irfft(cross_spectrum / np.sqrt(powers[0] * powers[1] + _POWER_EPSILON**2))
    lags = np.arange(-max_delay, max_delay + 1)
    lag = int(lags[np.abs(correlation[lags]).argmax()])
    return lag if abs(correlation[lag]) >= _MIN_DELAY_CORRELATION else 0


def _select_angles(first: Float32, second: Float32, delay: int, sample_rate: int) -> tuple[PairHeader, float]:
    """Return the best header with `delay`, and how far its cost is below that of independent coding."""
    first_powers, second_powers, cross_powers = _compute_covariances(first, second, delay, sample_rate)
    half_powers = (first_powers + second_powers) / 2
    floored_powers = half_powers + _NOISE_FLOOR_RATIO * apply_dilation(half_powers, _PEAK_RADIUS_TICKS) + _POWER_EPSILON

    # At angle θ, the powers of the two signals are half_power ± phasor · (cos 2θ, sin 2θ).
    phasors = np.stack([(first_powers - second_powers) / 2, cross_powers], axis=-1) / floored_powers[..., None]
    costs = _compute_costs(phasors, _CANDIDATE_PHASORS)
    costs[:, 1:] += _MIN_GAIN_PER_TICK * (half_powers / floored_powers).mean(axis=1, keepdims=True)
    # Digital silence in only one channel must stay exact, also during the change of angle next to it.
    has_one_silence = first_powers.any(axis=1) != second_powers.any(axis=1)
    costs[dilate_mask(has_one_silence, _SILENCE_RADIUS_TICKS), 1:] += 4 * _SEGMENT_COST

    path, total_cost = _search_path(costs)
    start_ticks = [0, *(np.flatnonzero(np.diff(path)) + 1).tolist()]
    angles = [
        _refine_angle(phasors[start:stop], _CANDIDATE_ANGLES[path[start]]) if path[start] else 0
        for start, stop in pairwise([*start_ticks, len(path)])
    ]
    return PairHeader(delay, tuple(start_ticks), tuple(angles)), -total_cost


def _refine_angle(phasors: Float32, angle: float) -> int:
    """Return the quantised angle near `angle` with the lowest cost, or its normal if that has more of the power."""
    fine_angles = np.rint(angle * ANGLE_STEPS / math.pi) + np.arange(-6, 7)
    radians = fine_angles * (2 * math.pi / ANGLE_STEPS)
    candidates = np.array([np.cos(radians), np.sin(radians)], np.float32)
    best = _compute_costs(phasors, candidates).sum(axis=0).argmin()
    is_side_stronger = phasors.sum(axis=(0, 1)) @ candidates[:, best] < 0
    quantized = int(fine_angles[best]) + (ANGLE_STEPS // 2 if is_side_stronger else 0)
    return ANGLES[(quantized - ANGLES.start) % ANGLE_STEPS]


def _compute_covariances(first: Float32, second: Float32, delay: int, sample_rate: int) -> Float32:
    """Return (3, ticks, bands): the energy of each aligned channel, and their inner product."""
    stride = ceil_div(sample_rate, _MAX_ANALYSIS_RATE)
    hop = compute_hop(sample_rate // stride)
    spectra = []
    for channel, offset in zip((first, second), compute_offsets(delay), strict=True):
        # The first difference removes DC, and keeps a loud hum from leaking into the higher bands.
        subsampled = channel[abs(delay) - offset : len(channel) - offset : stride]
        spectra.append(compute_signal_mdct(np.diff(subsampled), hop))
    band_starts = _BAND_STARTS_HZ * 2 * hop * stride // sample_rate
    x, y = spectra
    sums = np.add.reduceat([x * x, y * y, x * y], band_starts[band_starts < hop], axis=2)
    tick_centres = (np.arange(len(first) * TICKS_PER_SECOND // sample_rate) + 0.5) * sample_rate / TICKS_PER_SECOND
    earlier_frames = (tick_centres / (hop * stride)).astype(int).clip(max=len(x) - 2)
    return np.asarray(sums[:, earlier_frames] + sums[:, earlier_frames + 1])


@compile_fastmath
def _compute_costs(phasors: Float32, candidates: Float32) -> Float32:
    """Return (ticks, candidates) costs for (ticks, bands, 2) `phasors`. Each column of `candidates` is a phasor."""
    tick_count, band_count, _ = phasors.shape
    costs, scale = np.zeros((tick_count, candidates.shape[1]), f32), f32(math.log(2) / band_count)
    for tick in range(tick_count):
        for band in range(band_count):
            real, imaginary = phasors[tick, band, 0], phasors[tick, band, 1]
            independent_cost = approximate_log2(f32(1) - real * real)
            for n in range(candidates.shape[1]):
                imbalance = real * candidates[0, n] + imaginary * candidates[1, n]
                cost = approximate_log2(f32(1) - imbalance * imbalance) - independent_cost
                costs[tick, n] += scale * max(cost, _LOSS_WEIGHT * cost)
    return costs


@compile_fastmath
def _search_path(costs: Float32) -> tuple[Int64, float]:
    """Return each tick's candidate on the path with the lowest total of `costs` and _SEGMENT_COST, and that total."""
    tick_count, candidate_count = costs.shape
    totals, predecessors = np.zeros(candidate_count), np.empty(costs.shape, np.int64)
    best = 0
    for tick in range(tick_count):
        switching_total, previous_best = totals[best] + _SEGMENT_COST, best
        for candidate in range(candidate_count):
            predecessors[tick, candidate] = candidate if totals[candidate] <= switching_total else previous_best
            totals[candidate] = min(totals[candidate], switching_total) + costs[tick, candidate]
        for candidate in range(candidate_count):
            if candidate == 0 or totals[candidate] < totals[best]:
                best = candidate
    path, total = np.empty(tick_count, np.int64), totals[best]
    for tick in range(tick_count - 1, -1, -1):
        path[tick], best = best, predecessors[tick, best]
    return path, total
