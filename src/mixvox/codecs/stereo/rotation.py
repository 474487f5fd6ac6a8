"""The time-varying rotation between a pair of channels and their main and side signals.

A rotation is orthogonal, so it never amplifies coding noise. The angle moves linearly for one tick around the start of
each segment, so that the noise has no discontinuity.

Normative (within a tolerance).
"""

import math

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Float32, Float64
from mixvox.codecs.stereo.syntax import ANGLE_STEPS, TICKS_PER_SECOND, PairHeader
from mixvox.kernels.compiler.jit import compile_nonallocating


def compute_offsets(delay: int) -> tuple[int, int]:
    """Return the samples by which each channel is shifted later, so that the two are aligned."""
    return max(delay, 0), max(-delay, 0)


def rotate_to_main_and_side(first: Float32, second: Float32, header: PairHeader, sample_rate: int) -> None:
    """Replace two whole, aligned channels with their main and side signals."""
    positions, angles = _compute_knots(header, sample_rate)
    _rotate_samples(first, second, 0, positions, angles)


def rotate_to_channels(main: Float32, side: Float32, start: int, header: PairHeader, sample_rate: int) -> None:
    """Replace the main and side signals, from sample `start` on, with the aligned channels."""
    positions, angles = _compute_knots(header, sample_rate)
    _rotate_samples(main, side, start, positions, -angles)


def _compute_knots(header: PairHeader, sample_rate: int) -> tuple[Float64, Float64]:
    """Return the sample positions and the values in radians between which the angle is linear: two for each segment."""
    edges = np.array([*header.start_ticks, 2.0**30])
    ticks = np.column_stack([edges[:-1] + 0.5, edges[1:] - 0.5]).ravel()
    ticks[0] = 0
    return ticks * sample_rate / TICKS_PER_SECOND, np.repeat(header.angles, 2) * (math.pi / ANGLE_STEPS)


@compile_nonallocating
def _rotate_samples(first: Float32, second: Float32, start: int, positions: Float64, angles: Float64) -> None:
    for knot in range(len(positions) - 1):
        span_start, span_stop = (
            min(max(math.ceil(positions[knot]) - start, 0), len(first)),
            min(max(math.ceil(positions[knot + 1]) - start, 0), len(first)),
        )
        x, y = first[span_start:span_stop], second[span_start:span_stop]
        if angles[knot] == angles[knot + 1]:
            cosine, sine = f32(math.cos(angles[knot])), f32(math.sin(angles[knot]))
            for n in range(len(x)):
                x[n], y[n] = cosine * x[n] + sine * y[n], cosine * y[n] - sine * x[n]
            continue
        slope = (angles[knot + 1] - angles[knot]) / (positions[knot + 1] - positions[knot])
        for n in range(len(x)):
            angle = angles[knot] + slope * (start + span_start + n - positions[knot])
            cosine, sine = f32(math.cos(angle)), f32(math.sin(angle))
            x[n], y[n] = cosine * x[n] + sine * y[n], cosine * y[n] - sine * x[n]
