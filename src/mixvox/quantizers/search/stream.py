"""The encoder of a `trellis_stream`. Every decision for a row depends only on that row and on the stream's step."""

import math

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Float32, Float64, Int16, Int64, UInt8
from mixvox.entropy import adaptive_binary, gaussian, range_coder
from mixvox.kernels.compiler import jit
from mixvox.kernels.elementary import LN2, approximate_log2
from mixvox.quantizers import trellis
from mixvox.quantizers.search.components import analyze_rows, compute_clipping_errors
from mixvox.quantizers.search.trellis import (
    GRANULAR_NOISE,
    MAX_BATCH_ROWS,
    compute_high_rate_step,
    predict_error,
    quantize_rows,
)
from mixvox.quantizers.trellis_mixture import TrellisMixture, write_label
from mixvox.quantizers.trellis_stream import (
    BASE_FLOOR,
    MAX_STEP_OFFSET,
    MAX_VARIANCE_INDEX,
    MODEL_COUNT,
    STEP_UNITS_PER_OCTAVE,
    VARIANCE_UNITS_PER_OCTAVE,
    RowParameters,
    adapt_variances,
    code_row_parameters,
    compute_row_step,
    dequantize_gain_and_floor,
)

_TARGET_FRACTION = 0.95  # The stream's step targets this fraction of the distortion, so few rows need a step offset.
_MAX_NORM_STEPS = 2.0**44  # This limits a row's norm in steps, because a float64 KLT resolves little more.
_MAX_CLIPPING_ERROR = 0.01 * GRANULAR_NOISE  # A row is out of range if clipping would add more, in squared steps.
_PARAMETER_BITS = 8.0  # This is about the cost of a non-zero gain or floor when few rows have one.
_MIN_SAVING_BITS = 0.25  # A smaller saving does not justify a parameter value that other rows may not share.
_MIN_GAIN_INDEX = -MAX_VARIANCE_INDEX  # This leaves only the floor, so the row is coded as white noise.
_STRIDE_DIMENSION = 24  # The stride of the variance search is proportional to √(_STRIDE_DIMENSION / dimension).
_MAX_FLOAT32_VARIANCE = f32(1e36)
_EPSILON = 1e-300  # This keeps logarithms finite.

# These bound the cost of a stream in which every coefficient is zero, apart from its labels.
_TERMINATION_BITS, _ZERO_ROW_BITS = 32, 0.5


def find_step_for_distortion(mixture: TrellisMixture, distortion: float) -> float:
    """Return the float32 step at which rows drawn from `mixture` have a mean squared error just below `distortion`."""
    step = compute_high_rate_step(_TARGET_FRACTION * distortion, mixture.dimension)
    max_error = (1 + _TARGET_FRACTION) / 2 * distortion
    # Coefficients that get few bits have more error than high-rate theory predicts.
    while _predict_mixture_error(mixture.variances, mixture.label_probabilities, step) > max_error:
        step = compute_row_step(step, 1)
    return float(np.float32(step))


@jit.compile_strict
def _predict_mixture_error(variances: Float64, probabilities: Float64, step: float) -> float:
    error = 0.0
    for m in range(len(probabilities)):
        error += probabilities[m] * predict_error(np.sqrt(variances[m]), variances[m], step)
    return error


class StreamEncoder:
    """Analyses `rows` once, and then codes them at any step near `step`.

    `bounds` are the (2, K) minima and maxima of the training rows.
    """

    def __init__(self, mixture: TrellisMixture, rows: Float64, bounds: Float64, step: float) -> None:
        self._mixture = mixture
        self._coefficients, self._labels = analyze_rows(mixture, rows, step)
        self._clipping_errors = compute_clipping_errors(rows, bounds)

    def compute_min_budget_bits(self) -> float:
        """Return an upper bound on the stream's bits at a step so large that every coefficient is quantised to zero."""
        adaptation_bits = 1 + math.log2(len(self._labels) + 1) / 2
        row_bits = float(np.sum(self._mixture.label_bits[self._labels] + _ZERO_ROW_BITS))
        return row_bits + adaptation_bits + _TERMINATION_BITS

    def can_resolve_step(self, step: float) -> bool:
        """Return whether every row is small enough to be coded with `step`, and so needs no larger step of its own."""
        return bool(np.vecdot(self._coefficients, self._coefficients).max() <= (_MAX_NORM_STEPS * step) ** 2)

    def encode(self, step: float, distortion: float = math.inf) -> bytes:
        """Return the payload. A row gets a smaller step if its mean squared error would exceed `distortion`."""
        mixture, (row_count, dimension) = self._mixture, self._coefficients.shape
        max_parameter_bytes = adaptive_binary.MAX_BYTES_PER_VALUE * MODEL_COUNT
        max_row_bytes = gaussian.MAX_BYTES_PER_INDEX * (dimension + 1) + max_parameter_bytes
        buffer = np.empty(max_row_bytes * (row_count + 1), np.uint8)
        models = adaptive_binary.create_models(MODEL_COUNT)
        analysis = self._coefficients, self._labels, self._clipping_errors
        size = _write_rows(*analysis, mixture.label_starts, mixture.variances, step, distortion, models, buffer)
        return buffer[:size].tobytes()


@jit.compile_strict
def _write_rows(
    coefficients: Float64,
    labels: Int64,
    clipping_errors: Float64,
    label_starts: Int64,
    variances: Float64,
    stream_step: float,
    distortion: float,
    models: Int16,
    buffer: UInt8,
) -> int:
    """Write every row to `buffer`, and return the size of the stream in bytes."""
    coder_state = range_coder.start_encoder()
    shape = min(MAX_BATCH_ROWS, len(coefficients)), coefficients.shape[1]
    adapted_variances, points, scratch = np.empty(shape), np.empty(shape), np.empty((2, shape[1]), np.float32)
    gain_indices, floor_indices = np.empty(shape[0], np.int64), np.empty(shape[0], np.int64)
    step_offsets, steps = np.empty(shape[0], np.int64), np.empty(shape[0])
    for start in range(0, len(labels), MAX_BATCH_ROWS):
        batch_labels = labels[start : start + MAX_BATCH_ROWS]
        for n, m in enumerate(batch_labels):
            gain_indices[n], floor_indices[n], step_offsets[n] = _select_row_parameters(
                coefficients[start + n], variances[m], stream_step, distortion, scratch, adapted_variances[n]
            )
            steps[n] = compute_row_step(stream_step, step_offsets[n])
        quantize_rows(coefficients[start:], adapted_variances, steps[: len(batch_labels)], points)
        for n, m in enumerate(batch_labels):
            is_out_of_range = int(clipping_errors[start + n] > _MAX_CLIPPING_ERROR * steps[n] * steps[n])
            parameters = RowParameters(gain_indices[n], floor_indices[n], step_offsets[n], is_out_of_range)
            write_label(coder_state, buffer, label_starts, m)
            code_row_parameters(False, coder_state, buffer, models, parameters)
            trellis.write_points(coder_state, buffer, points[n], adapted_variances[n], steps[n])
    return range_coder.finish_encoder(coder_state, buffer)


@jit.compile_nonallocating
def _select_row_parameters(
    row: Float64, variances: Float64, stream_step: float, distortion: float, scratch: Float32, adapted: Float64
) -> tuple[int, int, int]:
    """Return (gain_index, floor_index, step_offset) for a `row` of coefficients, and set its `adapted` variances."""
    max_step_offset = _compute_max_step_offset(row, stream_step)
    step_offset = min(max_step_offset, 0)
    while True:
        step = compute_row_step(stream_step, step_offset)
        gain_index, floor_index = _search_gain_and_floor(row, variances, step, scratch)
        adapt_variances(variances, gain_index, floor_index, step, adapted)
        if step_offset >= max_step_offset or distortion == math.inf or predict_error(row, adapted, step) <= distortion:
            return gain_index, floor_index, step_offset
        step_offset += 1


@jit.compile_fastmath
def _compute_max_step_offset(row: Float64, stream_step: float) -> int:
    """Return the highest step offset at which the norm of `row` is at most _MAX_NORM_STEPS steps."""
    energy = _EPSILON
    for k in range(len(row)):
        energy += row[k] * row[k]
    headroom_octaves = math.log2(_MAX_NORM_STEPS * stream_step / math.sqrt(energy))
    return min(math.floor(STEP_UNITS_PER_OCTAVE * headroom_octaves), MAX_STEP_OFFSET)


@jit.compile_fastmath
def _search_gain_and_floor(row: Float64, variances: Float64, step: float, scratch: Float32) -> tuple[int, int]:
    """Return the (gain_index, floor_index) of lowest cost, by coordinate descent from the best of a few estimates.

    `scratch` is a (2, K) buffer.
    """
    squares, relative_variances, inverse_step_squared = scratch[0], scratch[1], 1 / (step * step)
    energy = whitened_energy = expected_whitened_energy = 0.0
    for k in range(len(row)):
        square, variance = row[k] * row[k] * inverse_step_squared, variances[k] * inverse_step_squared
        squares[k], relative_variances[k] = square, variance
        energy += square
        whitened_energy += square / max(variance, GRANULAR_NOISE)
        expected_whitened_energy += min(variance / GRANULAR_NOISE, 1.0)

    # A short row gives an imprecise estimate of a variance, so it uses a coarser grid, whose indices cost fewer bits.
    stride = max(round(VARIANCE_UNITS_PER_OCTAVE * math.sqrt(_STRIDE_DIMENSION / len(row)) / LN2), 1)
    ml_gain_index = _quantize_variance_ratio(whitened_energy / expected_whitened_energy, stride)
    white_floor_index = max(_quantize_variance_ratio(energy / len(row) / BASE_FLOOR, stride), 0)
    gain_index, floor_index, min_cost = 0, 0, _compute_cost(squares, relative_variances, 0, 0)
    for trial_gain, trial_floor in ((ml_gain_index, 0), (0, stride), (_MIN_GAIN_INDEX, white_floor_index)):
        cost = _compute_cost(squares, relative_variances, trial_gain, trial_floor)
        if cost < min_cost:
            gain_index, floor_index, min_cost = trial_gain, trial_floor, cost
    if not (gain_index or floor_index):
        return 0, 0

    for delta in (8 * stride, 2 * stride, stride):
        has_improved = True
        while has_improved:
            has_improved = False
            for gain_delta, floor_delta in ((delta, 0), (-delta, 0), (0, delta), (0, -delta)):
                trial_gain = min(max(gain_index + gain_delta, -MAX_VARIANCE_INDEX), MAX_VARIANCE_INDEX)
                trial_floor = min(max(floor_index + floor_delta, 0), MAX_VARIANCE_INDEX)
                cost = _compute_cost(squares, relative_variances, trial_gain, trial_floor)
                if cost < min_cost - _MIN_SAVING_BITS:
                    gain_index, floor_index, min_cost, has_improved = trial_gain, trial_floor, cost, True
    return gain_index, floor_index


@jit.compile_fastmath
def _quantize_variance_ratio(ratio: float, stride: int) -> int:
    """Return the log-scale index that is nearest to `ratio` among the multiples of `stride`."""
    index = stride * round(VARIANCE_UNITS_PER_OCTAVE * math.log2(ratio + _EPSILON) / stride)
    return min(max(index, -MAX_VARIANCE_INDEX), MAX_VARIANCE_INDEX)


@jit.compile_fastmath
def _compute_cost(squares: Float32, relative_variances: Float32, gain_index: int, floor_index: int) -> float:
    """Return a row's rate-distortion cost in bits, up to a constant. Both arrays are in squared steps."""
    gain, floor = dequantize_gain_and_floor(gain_index, floor_index)
    gain_float32, floor_float32 = min(f32(gain), _MAX_FLOAT32_VARIANCE), min(f32(floor), _MAX_FLOAT32_VARIANCE)
    total = f32(0)
    for k in range(len(squares)):
        # A dimension whose variance is below the granular noise gets no bits, so its whole value is error.
        variance = max(relative_variances[k] * gain_float32 + floor_float32, f32(GRANULAR_NOISE))
        clamped_variance = min(variance, _MAX_FLOAT32_VARIANCE)
        total += approximate_log2(clamped_variance) + squares[k] / clamped_variance * f32(1 / LN2)
    return float(total) / 2 + _PARAMETER_BITS * ((gain_index != 0) + (floor_index != 0))
