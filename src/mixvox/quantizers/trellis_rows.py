"""Trellis-coded vectors in rows of a fixed width. Each row is a separate range-coded stream.

A row holds a label, a gain index and the trellis-coded coefficients. The encoder, which is in `search.rows`, selects
the smallest gain at which the row fits. In high dimensions, the distortion is within 1 dB of that of a
`trellis_stream`, whereas companding each dimension loses up to 4 dB.

Normative (bit-exact).
"""

from typing import NamedTuple

import numpy as np

from mixvox.arrays import Float64, Int64, UInt8
from mixvox.entropy import gaussian, range_coder
from mixvox.entropy.gaussian import BATCH_SIZE
from mixvox.kernels.compiler import jit
from mixvox.kernels.elementary import compute_exp
from mixvox.quantizers import trellis
from mixvox.quantizers.trellis_mixture import TrellisMixture, read_label

# The gain index is coded under a Gaussian with the standard deviation `index_scale`. With the standardised index
# z = gain_index / index_scale, the gain is exp(LOG_GAIN_SCALE · sinh(z)). Gains are thus closely spaced near 1, yet
# cover outliers.
LOG_GAIN_SCALE = 0.18
MAX_STANDARDIZED_INDEX = 7.5
INDEX_SCALE_PER_DIMENSION = 0.14  # With this scale, one gain index changes a row's size by about two bits.
_MIN_INDEX_SCALE = 2
# This fraction of the log gain scales the coefficients. The rest increases the step, so that any row eventually fits.
COEFFICIENT_GAIN_FRACTION = 0.75
_TYPICAL_GAIN_BITS = 6

MIN_BITS = 80  # The least probable label and gain take 64 bits, and a shorter row is no better than a companded one.
_MIN_ACTIVE_DIMENSIONS = 16  # If fewer dimensions get bits, the gain costs more than it saves.


class RowTables(NamedTuple):
    """The parameters with which the rows of each component are coded."""

    label_starts: Int64  # (M + 1,): the cumulative frequencies of the labels
    variances: Float64  # (M, K)
    steps: Float64  # (M,): the step at a gain of 1
    index_scales: Float64  # (M,): the standard deviation of the gain index


class TrellisRows:
    """Decodes big-endian rows of `bits` bits, which use only the lowest fraction `share` of the codes.

    `is_suitable` says whether to use this coder instead of a companded one. `step` is that of a stream with the same
    mean bits per row. The pickles of mixvox 0.1 name this class and its module.
    """

    def __init__(self, mixture: TrellisMixture, bits: int, share: float = 1.0) -> None:
        self._mixture, self._bits, self.step = mixture, bits, mixture.find_step_for_bits(bits)
        budgets = zip(mixture.variances, bits - _TYPICAL_GAIN_BITS - mixture.label_bits, strict=True)
        steps = np.array([trellis.find_step_for_bits(row[None], np.ones(1), budget) for row, budget in budgets])
        active_counts = np.count_nonzero(mixture.variances > (trellis.WATER_LEVEL * steps * steps)[:, None], axis=1)
        label_starts = (mixture.label_starts * share).astype(np.int64)
        index_scales = np.maximum(INDEX_SCALE_PER_DIMENSION * active_counts, _MIN_INDEX_SCALE)
        self._tables = RowTables(label_starts, mixture.variances, steps, index_scales)
        weighted_count = np.diff(mixture.label_starts) @ active_counts  # Integers make this identical on every machine.
        self.is_suitable = bits >= MIN_BITS and weighted_count >= _MIN_ACTIVE_DIMENSIONS * range_coder.TOTAL_FREQUENCY

    def decode(self, codes: UInt8) -> Float64:
        """Return the (rows, K) rows of (rows, ⌈bits/8⌉) `codes`. Every code is valid."""
        coefficients, labels = np.empty((len(codes), self._mixture.dimension)), np.empty(len(codes), np.int64)
        _read_rows(np.array(codes, order="C"), self._tables, coefficients, labels)
        return self._mixture.reconstruct_rows(coefficients, labels)


@jit.compile_nonallocating
def compute_gain_and_step(standardized_index: float, base_step: float) -> tuple[float, float]:
    """Return the gain of a row's coefficients and the row's step. `base_step` is the step at a gain index of 0."""
    log_gain = LOG_GAIN_SCALE * (compute_exp(standardized_index) - compute_exp(-standardized_index)) / 2
    step = base_step * compute_exp(log_gain * (1 - COEFFICIENT_GAIN_FRACTION))
    return compute_exp(log_gain * COEFFICIENT_GAIN_FRACTION), step


@jit.compile_strict
def _read_rows(codes: UInt8, tables: RowTables, coefficients: Float64, labels: Int64) -> None:
    """Decode each of `codes` into a row of `coefficients` and an element of `labels`."""
    dimension = coefficients.shape[1]
    coder_states = np.empty((BATCH_SIZE, range_coder.STATE_SIZE), np.int64)
    relative_variances = np.empty((dimension, BATCH_SIZE))
    gains, steps = np.empty(BATCH_SIZE), np.empty(BATCH_SIZE)
    for start in range(0, len(codes), BATCH_SIZE):
        batch_codes, points = codes[start : start + BATCH_SIZE], coefficients[start : start + BATCH_SIZE]
        for n, code in enumerate(batch_codes):
            coder_state = coder_states[n]
            range_coder.restart_decoder(coder_state, code)
            labels[start + n] = m = read_label(coder_state, code, tables.label_starts)
            gain_index = gaussian.decode_index(coder_state, code, 0.0, tables.index_scales[m])
            standardized = gain_index / tables.index_scales[m]
            standardized = min(max(standardized, -MAX_STANDARDIZED_INDEX), MAX_STANDARDIZED_INDEX)
            gains[n], steps[n] = compute_gain_and_step(standardized, tables.steps[m])
            inverse_step_squared, variances = 1 / (steps[n] * steps[n]), tables.variances[m]
            for k in range(dimension):
                relative_variances[k, n] = variances[k] * inverse_step_squared
        trellis.read_point_batch(coder_states, batch_codes, relative_variances, points)
        for n in range(len(batch_codes)):
            step, gain = steps[n], gains[n]
            for k in range(dimension):
                points[n, k] = points[n, k] * step * gain
