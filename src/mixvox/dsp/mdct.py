"""The orthonormal MDCT with a sine window, which is the modulated lapped transform (Malvar, 1990), and its MDST.

A *hop* is the distance between frames, and also a row of that many samples. It is even. Frame t covers the samples
[(t − 1)·hop, (t + 1)·hop), so a signal has one frame more than it has hops.

Normative (within a tolerance).
"""

from functools import lru_cache

import numpy as np

from mixvox.arrays import Array, Float32
from mixvox.dsp.dct import DctFactors, allocate_dct_scratch, compute_dct, compute_dct_factors
from mixvox.kernels.compiler.jit import compile_fastmath
from mixvox.units import ceil_div

type MdctPlan = tuple[Float32, DctFactors]  # the rising and the falling half of the window, and the DCT's factors

# A fit to the low-pass filter of `resample_signal`, as fractions of the output's Nyquist frequency.
_ROLL_OFF_CENTRE, _ROLL_OFF_WIDTH = 0.9565, 0.0128


def count_mdct_frames(sample_count: int, hop: int) -> int:
    return ceil_div(sample_count, hop) + 1


@lru_cache(maxsize=8)
def get_mdct_plan(hop: int) -> MdctPlan:
    rising = np.sin(np.pi * (np.arange(hop) + 0.5) / (2 * hop))
    return np.array([rising, rising[::-1]], np.float32), compute_dct_factors(hop)


def compute_signal_mdct(samples: Array, hop: int) -> Float32:
    """Return the MDCT coefficients of a whole signal, with shape (frames, hop)."""
    return compute_mdct(get_mdct_plan(hop), split_into_hops(samples, hop), is_mdst=False, stride=1)


def compute_signal_mdst_magnitude(samples: Array, hop: int) -> Float32:
    """Return the magnitudes of the MDST. With the MDCT, they give a power spectrum that is independent of phase."""
    return np.abs(compute_mdct(get_mdct_plan(hop), split_into_hops(samples, hop), is_mdst=True, stride=1))


def compute_signal_imdct(coefficients: Array, sample_count: int) -> Float32:
    """Return the signal whose `compute_signal_mdct` is `coefficients`."""
    rows = np.ascontiguousarray(coefficients, np.float32)
    return compute_imdct(get_mdct_plan(rows.shape[1]), rows, is_mdst=False).ravel()[:sample_count]


def split_into_hops(samples: Array, hop: int) -> Float32:
    """Return a row for each hop that any frame covers, with zeros outside the signal."""
    hops = np.zeros((count_mdct_frames(len(samples), hop) + 1, hop), np.float32)
    hops.reshape(-1)[hop : hop + len(samples)] = samples
    return hops


def downsample_spectra(mdct: Float32, mdst: Float32, hop: int) -> tuple[Float32, Float32]:
    """Convert the lowest bins of frames with this `hop` into spectra whose shorter inverse is the resampled signal.

    The sum of the inverse MDCT and the inverse MDST of the results is that signal. The basis functions start half a
    sample before the first sample, which is a longer time at a lower rate, so the phase of each bin is rotated.
    """
    direct_gains, cross_gains = _get_downsampling_gains(hop, mdct.shape[1])
    return direct_gains * mdct + cross_gains * mdst, direct_gains * mdst - cross_gains * mdct


@lru_cache(maxsize=16)
def _get_downsampling_gains(hop: int, bin_count: int) -> tuple[Float32, Float32]:
    frequencies = (np.arange(bin_count) + 0.5) / bin_count
    gains = 0.5 - 0.5 * np.tanh((frequencies - _ROLL_OFF_CENTRE) / _ROLL_OFF_WIDTH)
    phases = np.pi * frequencies * (1 - bin_count / hop) / 2
    direct_gains, cross_gains = gains * np.cos(phases), gains * np.sin(phases) * (-1) ** np.arange(bin_count)
    return direct_gains.astype(np.float32), cross_gains.astype(np.float32)


@compile_fastmath
def compute_mdct(plan: MdctPlan, hops: Float32, is_mdst: bool, stride: int) -> Float32:
    """Return the MDCT of the frames that start at every `stride`th row of `hops`, or their MDST up to sign.

    Each windowed hop is folded about its middle, and a DCT-IV follows. The MDST is the MDCT of the reversed frame.
    """
    rising, falling, half = plan[0][0], plan[0][1], plan[0].shape[1] // 2
    scratch = allocate_dct_scratch(plan[1])
    rows, last = np.empty(((len(hops) - 2) // stride + 1, 2 * half), np.float32), np.uint64(2 * half - 1)
    for t in range(len(rows)):
        first, second = hops[stride * t + is_mdst], hops[stride * t + 1 - is_mdst]
        folded_second, folded_first = rows[t], rows[t, half:]
        if is_mdst:
            for n in range(half):
                folded_first[n] = first[last - np.uint64(n)] * rising[n] - first[n] * falling[n]
        else:
            for n in range(half):
                folded_first[n] = first[n] * rising[n] - first[last - np.uint64(n)] * falling[n]
        upper, middle = second[half:], np.uint64(half - 1)
        upper_window, lower_window = (rising[half:], falling[half:]) if is_mdst else (falling[half:], rising[half:])
        for n in range(half):
            folded_second[n] = -upper[n] * upper_window[n] - second[middle - np.uint64(n)] * lower_window[n]
        compute_dct(rows[t], plan[1], scratch, rows[t])
    return rows


@compile_fastmath
def compute_imdct(plan: MdctPlan, coefficients: Float32, is_mdst: bool) -> Float32:
    """Return the overlap-added hops between consecutive frames: one fewer than the rows of `coefficients`.

    Rows may be longer than the plan's hop, and the excess is ignored.
    """
    rising, falling, half = plan[0][0], plan[0][1], plan[0].shape[1] // 2
    scratch = allocate_dct_scratch(plan[1])
    hops, folded = np.empty((len(coefficients) - 1, 2 * half), np.float32), np.empty((2, 2 * half), np.float32)
    middle, sign = np.uint64(half - 1), np.float32(-1 if is_mdst else 1)
    head_window, tail_window = (falling, rising) if is_mdst else (rising, falling)
    compute_dct(coefficients[0], plan[1], scratch, folded[0])
    for t in range(len(hops)):
        # A hop is the sum of the head of the next frame and the tail of this one, each unfolded and windowed.
        compute_dct(coefficients[t + 1], plan[1], scratch, folded[(t + 1) % 2])
        head, tail = folded[(t + 1 - is_mdst) % 2, half:], folded[(t + is_mdst) % 2]
        lower, upper = hops[t], hops[t, half:]
        upper_head_window, upper_tail_window = head_window[half:], tail_window[half:]
        for n in range(half):
            lower[n] = sign * head[n] * head_window[n] - tail[middle - np.uint64(n)] * tail_window[n]
        for n in range(half):
            upper[n] = -sign * head[middle - np.uint64(n)] * upper_head_window[n] - tail[n] * upper_tail_window[n]
    return hops
