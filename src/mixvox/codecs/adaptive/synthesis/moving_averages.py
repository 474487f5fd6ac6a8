"""Smoothing of a spectrum over frequency, with a narrow and a wide rectangular window.

Normative (within a tolerance).
"""

from numpy import float32 as f32

from mixvox.arrays import Float32
from mixvox.codecs.adaptive.spec import BIN_COUNT
from mixvox.kernels.compiler.jit import compile_inlined_view, compile_nonallocating

# The sums in `_average_bins` are unrolled for these two lengths.
NARROW_WINDOW_BINS = 5
WIDE_WINDOW_BINS = 25

AVERAGE_SCRATCH_SHAPE = 3, 2 * BIN_COUNT

_NARROW_WEIGHT = f32(1 / NARROW_WINDOW_BINS)
_WIDE_WEIGHT = f32(NARROW_WINDOW_BINS / WIDE_WINDOW_BINS)


@compile_inlined_view
def compute_moving_averages(values: Float32, scratch: Float32) -> tuple[Float32, Float32]:
    """Return the narrow and the wide centred moving average of BIN_COUNT `values`, which are mirrored at both ends.

    Both results are views of `scratch`, which has the shape AVERAGE_SCRATCH_SHAPE.
    """
    _average_bins(values, scratch[0], scratch[1], scratch[2])
    return scratch[1, (WIDE_WINDOW_BINS - NARROW_WINDOW_BINS) // 2 :], scratch[2]


@compile_nonallocating
def _average_bins(values: Float32, padded: Float32, narrow: Float32, wide: Float32) -> None:
    """Compute each wide average from five narrow ones, so `narrow` extends past both ends of `values`."""
    radius = WIDE_WINDOW_BINS // 2
    for k in range(BIN_COUNT):
        padded[radius + k] = values[k]
    for k in range(radius):
        padded[radius - 1 - k], padded[radius + BIN_COUNT + k] = values[k], values[BIN_COUNT - 1 - k]
    for k in range(BIN_COUNT + WIDE_WINDOW_BINS - NARROW_WINDOW_BINS):
        narrow[k] = (padded[k] + padded[k + 1] + padded[k + 2] + padded[k + 3] + padded[k + 4]) * _NARROW_WEIGHT
    for k in range(BIN_COUNT):
        wide[k] = (narrow[k] + narrow[k + 5] + narrow[k + 10] + narrow[k + 15] + narrow[k + 20]) * _WIDE_WEIGHT
