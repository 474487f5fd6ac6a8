"""The encoders of fixed-width rows, which search for a row's gain and decide whether to escape an outlier."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from mixvox.arrays import Float64, Int64, UInt8
from mixvox.entropy import gaussian, range_coder
from mixvox.kernels.compiler import jit
from mixvox.kernels.elementary import LN2, compute_log
from mixvox.models.mixture import GaussianMixture
from mixvox.quantizers import trellis
from mixvox.quantizers.companded_mixture import CompandedMixtureQuantizer
from mixvox.quantizers.outlier_rows import EXPONENT_COUNT, OutlierRows
from mixvox.quantizers.search.components import analyze_rows, compute_clipping_errors
from mixvox.quantizers.search.trellis import MAX_BATCH_ROWS, quantize_rows
from mixvox.quantizers.trellis_mixture import write_label
from mixvox.quantizers.trellis_rows import (
    COEFFICIENT_GAIN_FRACTION,
    INDEX_SCALE_PER_DIMENSION,
    LOG_GAIN_SCALE,
    MAX_STANDARDIZED_INDEX,
    RowTables,
    TrellisRows,
    compute_gain_and_step,
)
from mixvox.units import bits_to_bytes

_MAX_TRIALS = 4  # After this many trials, the search ends with the smallest gain that has fitted, if any has.
_MAX_UNUSED_BITS = 1  # A trial that leaves no more bits unused is final, because the next gain needs about two more.
_MIN_ENERGY = 1e-9
_OUTLIER_MARGIN = 0.05  # An escape is considered if a value is outside the training range by this fraction of it.
_MAX_ESCAPE_PEAK = 2.5  # One candidate exponent scales a row's peak below this, so that it does not overload.

# This is the state of one row's search. The gain index on trial lies strictly between the highest index at which the
# row is known to overflow and the lowest at which it is known to fit. `log_gain` is the estimate for the next trial.
_GAIN_SEARCH_TYPE = np.dtype(
    [(name, np.int64) for name in ("row_index", "overflowing_index", "gain_index", "fitting_index", "trial_count")]
    + [("log_gain", np.float64)]
)
type _GainSearch = Any  # A record of _GAIN_SEARCH_TYPE.


class TrellisRowEncoder(TrellisRows):
    """Adds the encoder to `TrellisRows`."""

    def encode(self, rows: Float64) -> UInt8:
        """Return the (rows, ⌈bits/8⌉) codes of (rows, K) `rows`."""
        codes = np.zeros((len(rows), bits_to_bytes(self._bits)), np.uint8)
        coefficients, labels = analyze_rows(self._mixture, rows, self.step)
        _write_rows(coefficients, labels, self._tables, self._bits, codes)
        return codes


class OutlierRowEncoder(OutlierRows):
    """Adds the encoder to `OutlierRows`. `bounds` are the (2, K) minima and maxima of the training rows."""

    _inlier_coder: TrellisRowEncoder | CompandedMixtureQuantizer

    def __init__(
        self,
        inlier_coder: TrellisRowEncoder | CompandedMixtureQuantizer,
        single_gaussian: GaussianMixture,
        outlier_offsets: Float64,
        bits: int,
        bounds: Float64,
    ) -> None:
        super().__init__(inlier_coder, single_gaussian, outlier_offsets, bits)
        margins = _OUTLIER_MARGIN * (bounds[1] - bounds[0])
        self._inlier_bounds = np.array([bounds[0] - margins, bounds[1] + margins])

    def encode(self, rows: Float64) -> UInt8:
        """Return the (rows, ⌈bits/8⌉) codes of (rows, K) `rows`."""
        codes = self._inlier_coder.encode(rows)
        if (outliers := compute_clipping_errors(rows, self._inlier_bounds).nonzero()[0]).size:
            # The inlier code of most of these rows already has less error than any escape code could have.
            outliers = outliers[self._measure_errors(rows[outliers], codes[outliers]) > self._min_escape_error]
        if outliers.size:
            codes[outliers] = self._select_best_codes(rows[outliers], codes[outliers])
        return codes

    def _measure_errors(self, rows: Float64, codes: UInt8) -> Float64:
        return np.asarray(np.square(self.decode(codes) - rows).sum(axis=1))

    @cached_property
    def _min_escape_error(self) -> float:
        """The approximate squared error of a training row's escape code: each variance over its squared cell count."""
        cell_counts = self._escape_quantizer.cell_counts[0].astype(np.float64)
        return float(np.sum(self._single_gaussian.variances[0] / cell_counts**2))

    def _select_best_codes(self, rows: Float64, inlier_codes: UInt8) -> UInt8:
        """Return, for each row, the code with the lowest error among its inlier code and a few escape codes."""
        log_rms = np.log2(np.mean(rows * rows, axis=1).clip(min=1)) / 2
        log_peak = np.log2((np.abs(rows).max(axis=1) / _MAX_ESCAPE_PEAK).clip(min=1))
        header_choices = [np.floor(log_rms), np.ceil(log_rms), np.ceil(log_peak)]
        if self._outlier_offsets.any():
            distances = [np.square(rows - offset).sum(axis=1) for offset in self._outlier_offsets]
            header_choices.append(EXPONENT_COUNT + np.argmin(distances, axis=0))
        candidates = [inlier_codes]
        candidates += (self._encode_escapes(rows, headers.astype(np.uint8)) for headers in header_choices)
        errors = [self._measure_errors(rows, codes) for codes in candidates]
        return np.asarray(np.array(candidates)[np.argmin(errors, axis=0), np.arange(len(rows))])


@jit.compile_strict
def _write_rows(coefficients: Float64, labels: Int64, tables: RowTables, bits: int, codes: UInt8) -> None:
    """Search for each row's gain, and write the row's code of at most `bits` bits to `codes`.

    Each iteration runs one trial for a batch of rows. When a row's search ends, the next row takes its slot.
    """
    searches, steps = np.empty(MAX_BATCH_ROWS, _GAIN_SEARCH_TYPE), np.empty(MAX_BATCH_ROWS)
    shape = min(MAX_BATCH_ROWS, len(coefficients)), coefficients.shape[1]
    scaled_coefficients, variances, points = np.empty(shape), np.empty(shape), np.empty(shape)
    buffer = np.empty(gaussian.MAX_BYTES_PER_INDEX * (shape[1] + 2), np.uint8)  # The 2 is the label and the gain.
    next_row = active_count = 0
    while active_count or next_row < len(labels):
        while active_count < MAX_BATCH_ROWS and next_row < len(labels):
            _start_search(searches[active_count], next_row, coefficients[next_row], labels[next_row], tables)
            next_row, active_count = next_row + 1, active_count + 1

        # Quantise each active row with the untested gain that is nearest to its estimate.
        for n in range(active_count):
            search, m = searches[n], labels[searches[n].row_index]
            gain_index = round(tables.index_scales[m] * math.asinh(search.log_gain / LOG_GAIN_SCALE))
            search.gain_index = min(max(gain_index, search.overflowing_index + 1), search.fitting_index - 1)
            gain, steps[n] = compute_gain_and_step(search.gain_index / tables.index_scales[m], tables.steps[m])
            search.log_gain = compute_log(gain) / COEFFICIENT_GAIN_FRACTION
            inverse_gain, row = 1 / gain, coefficients[search.row_index]
            for k in range(len(row)):
                scaled_coefficients[n, k], variances[n, k] = row[k] * inverse_gain, tables.variances[m, k]
        quantize_rows(scaled_coefficients, variances, steps[:active_count], points)

        # Entropy-code each row, and store the code if it fits. The order is reversed so that slots can be reused.
        for n in range(active_count - 1, -1, -1):
            search, m, coder_state = searches[n], labels[searches[n].row_index], range_coder.start_encoder()
            write_label(coder_state, buffer, tables.label_starts, m)
            gaussian.encode_index(coder_state, buffer, search.gain_index, 0.0, tables.index_scales[m])
            trellis.write_points(coder_state, buffer, points[n], variances[n], steps[n])
            size = range_coder.finish_encoder(coder_state, buffer)
            excess_bits = _count_significant_bits(buffer, size) - bits
            if excess_bits <= 0:
                for i in range(codes.shape[1]):
                    codes[search.row_index, i] = buffer[i] if i < size else 0
            if not _update_search(search, excess_bits, tables.index_scales[m]):
                active_count -= 1
                searches[n] = searches[active_count]


@jit.compile_nonallocating
def _start_search(search: _GainSearch, row_index: int, coefficients: Float64, label: int, tables: RowTables) -> None:
    max_index = int(MAX_STANDARDIZED_INDEX * tables.index_scales[label])
    search.row_index, search.trial_count = row_index, 0
    search.overflowing_index, search.fitting_index = -max_index // 2, max_index + 1
    search.log_gain = _estimate_log_gain(coefficients, tables.variances[label], tables.steps[label])


@jit.compile_nonallocating
def _update_search(search: _GainSearch, excess_bits: int, index_scale: float) -> bool:
    """Record a trial whose code was `excess_bits` longer than a row, and return whether another trial is needed."""
    if excess_bits > 0:
        search.overflowing_index = search.gain_index
    else:
        search.fitting_index = search.gain_index
    search.trial_count += 1
    # The correction grows with each trial after the third, so that a row which is far from fitting converges.
    search.log_gain += excess_bits * LN2 * INDEX_SCALE_PER_DIMENSION / index_scale * max(1, search.trial_count - 2)
    has_fitted = search.fitting_index <= MAX_STANDARDIZED_INDEX * index_scale
    has_converged = -_MAX_UNUSED_BITS <= excess_bits <= 0 or search.overflowing_index + 1 >= search.fitting_index
    return not has_converged and (search.trial_count < _MAX_TRIALS or not has_fitted)


@jit.compile_nonallocating
def _estimate_log_gain(coefficients: Float64, variances: Float64, step: float) -> float:
    """Return the maximum-likelihood log gain of a row, with each variance floored at the water level."""
    water_level, energy, expected_energy = trellis.WATER_LEVEL * step * step, _MIN_ENERGY, 0.0
    for k in range(len(coefficients)):
        energy += coefficients[k] ** 2 / max(variances[k], water_level)
        expected_energy += min(variances[k] / water_level, 1.0)
    return compute_log(energy / expected_energy) / 2


@jit.compile_nonallocating
def _count_significant_bits(buffer: UInt8, size: int) -> int:
    """Return the length in bits of a stream of `size` bytes without its trailing zeros, which the decoder supplies."""
    bit_count = 8 * size
    while bit_count and not buffer[size - 1] >> (8 * size - bit_count) & 1:
        bit_count -= 1
    return bit_count
