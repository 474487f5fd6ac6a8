"""Many trellis-coded rows in one range-coded stream. The encoder is in `search.stream`.

Each row holds a label, its `RowParameters` and the trellis-coded coefficients. The parameters adapt the model to a row
that does not match it. They are coded under adaptive models, so they cost almost no bits where the rows agree on them.
The streams of mixvox 0.1 have no parameters, which is equivalent to all of them being 0.

Normative (bit-exact).
"""

from typing import NamedTuple

import numpy as np

from mixvox.arrays import Array, Float64, Int16, Int64, UInt8
from mixvox.entropy import adaptive_binary, range_coder
from mixvox.kernels.compiler import jit
from mixvox.kernels.elementary import LN2, compute_exp
from mixvox.quantizers import trellis
from mixvox.quantizers.trellis_mixture import TrellisMixture, read_label

# Ratios of variances and of steps are coded as integers on logarithmic scales.
VARIANCE_UNITS_PER_OCTAVE, STEP_UNITS_PER_OCTAVE = 2, 8
MAX_VARIANCE_INDEX, MAX_STEP_OFFSET = 128 * VARIANCE_UNITS_PER_OCTAVE, 64 * STEP_UNITS_PER_OCTAVE
BASE_FLOOR = 0.25  # The unit is the squared step. A lower variance floor would have no effect.


class RowParameters(NamedTuple):
    """The side information of one row, in the order in which it is stored."""

    gain_index: int  # The component's variances are multiplied by this log-scale ratio.
    floor_index: int  # Unless this is 0, BASE_FLOOR times this log-scale ratio is added to each variance.
    step_offset: int  # The row's step is the stream's divided by this log-scale ratio.
    is_out_of_range: int  # This is 1 if the row exceeds the range of the training rows, and must not be clipped to it.


# There is an adaptive model for each parameter, and one for a flag that is 0 if all of them are 0 and are omitted.
MODEL_COUNT = len(RowParameters._fields) + 1


def decode_rows(
    mixture: TrellisMixture, data: bytes, row_count: int, step: float, has_parameters: bool
) -> tuple[Float64, Array]:
    """Return the (row_count, K) rows in `data`, and a boolean array of their `is_out_of_range` flags."""
    coefficients, labels = np.empty((row_count, mixture.dimension)), np.empty(row_count, np.int64)
    is_out_of_range = np.empty(row_count, bool)
    buffer = np.frombuffer(data, np.uint8).copy()
    models = adaptive_binary.create_models(MODEL_COUNT if has_parameters else 0)
    _read_rows(buffer, models, mixture.label_starts, mixture.variances, step, coefficients, labels, is_out_of_range)
    return mixture.reconstruct_rows(coefficients, labels), is_out_of_range


@jit.compile_nonallocating
def code_row_parameters(
    is_reading: bool, coder_state: Int64, buffer: UInt8, models: Int16, parameters: RowParameters
) -> RowParameters:
    """Write `parameters` or read them, and return them. `models` are the MODEL_COUNT adaptive binary models."""
    gain_index, floor_index, step_offset, is_out_of_range = parameters
    is_any_nonzero = (gain_index or floor_index or step_offset or is_out_of_range) != 0
    if not adaptive_binary.code_value(is_reading, coder_state, buffer, models[0], int(is_any_nonzero)):
        return RowParameters(0, 0, 0, 0)
    return RowParameters(
        adaptive_binary.code_value(is_reading, coder_state, buffer, models[1], gain_index),
        adaptive_binary.code_value(is_reading, coder_state, buffer, models[2], floor_index),
        adaptive_binary.code_value(is_reading, coder_state, buffer, models[3], step_offset),
        adaptive_binary.code_value(is_reading, coder_state, buffer, models[4], is_out_of_range),
    )


@jit.compile_nonallocating
def _dequantize_ratio(index: int, max_index: int, units_per_octave: int) -> float:
    """Return 2^(index / units_per_octave), with `index` clamped to ±max_index."""
    return compute_exp(min(max(index, -max_index), max_index) * LN2 / units_per_octave) if index else 1.0


@jit.compile_nonallocating
def compute_row_step(stream_step: float, step_offset: int) -> float:
    """Return the step of a row. A positive `step_offset` makes it smaller than `stream_step`."""
    return stream_step / _dequantize_ratio(step_offset, MAX_STEP_OFFSET, STEP_UNITS_PER_OCTAVE)


@jit.compile_nonallocating
def dequantize_gain_and_floor(gain_index: int, floor_index: int) -> tuple[float, float]:
    """Return the factor for a row's variances, and the floor that is added to them, in squared steps."""
    floor = 0.0
    if floor_index:
        floor = BASE_FLOOR * _dequantize_ratio(floor_index, MAX_VARIANCE_INDEX, VARIANCE_UNITS_PER_OCTAVE)
    return _dequantize_ratio(gain_index, MAX_VARIANCE_INDEX, VARIANCE_UNITS_PER_OCTAVE), floor


@jit.compile_nonallocating
def adapt_variances(
    variances: Float64, gain_index: int, floor_index: int, row_step: float, adapted_variances: Float64
) -> None:
    """Set `adapted_variances` to those under which a row is coded, given its component's `variances`."""
    gain, floor = dequantize_gain_and_floor(gain_index, floor_index)
    for k in range(len(variances)):
        adapted_variances[k] = variances[k] * gain + floor * row_step * row_step


@jit.compile_strict
def _read_rows(
    buffer: UInt8,
    models: Int16,
    label_starts: Int64,
    variances: Float64,
    stream_step: float,
    coefficients: Float64,
    labels: Int64,
    is_out_of_range: Array,
) -> None:
    """Decode the stream in `buffer` into the last three arrays. `models` is empty if the rows have no parameters."""
    coder_state, parameters = range_coder.start_decoder(buffer), RowParameters(0, 0, 0, 0)
    adapted_variances = np.empty(coefficients.shape[1])
    for n in range(len(labels)):
        labels[n] = read_label(coder_state, buffer, label_starts)
        if len(models):
            parameters = code_row_parameters(True, coder_state, buffer, models, parameters)
        is_out_of_range[n] = parameters.is_out_of_range != 0
        gain_index, floor_index, step_offset, _ = parameters
        row_step = compute_row_step(stream_step, step_offset)
        adapt_variances(variances[labels[n]], gain_index, floor_index, row_step, adapted_variances)
        trellis.read_values(coder_state, buffer, coefficients[n], adapted_variances, row_step)
