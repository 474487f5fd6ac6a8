"""The Viterbi search for the best path through `trellis`, and a model of the error that it leaves.

Values here are in steps, and variances and errors are in squared steps, unless a function also takes the step. The
points form four *subsets* by their remainder modulo 4. Each branch of the trellis allows the points of one subset.
"""

import math

import numpy as np
from numpy import float32 as f32

from mixvox.arrays import Float32, Float64, Int32
from mixvox.kernels.compiler.jit import compile_inlined, compile_nonallocating, compile_strict
from mixvox.kernels.simd import allocate_stack_record
from mixvox.quantizers.trellis import FEEDBACK_POLYNOMIAL, FORWARD_POLYNOMIAL, MIN_TRELLIS_VARIANCE, STATE_COUNT

MAX_BATCH_ROWS = 32  # This is enough rows to fill the SIMD registers, and few enough to fit in the CPU cache.
GRANULAR_NOISE = 0.26  # This is the mean squared error of a value at high rate.

_SUBSET_COUNT = 4
_RATE_WEIGHT = 0.26  # This is half the Lagrange multiplier: the squared error that one nat is worth.
_MAX_MAGNITUDE = 2.0**52  # float64 cannot represent every integer much beyond this.
_ESCAPE_SQUARE, _ESCAPE_VARIANCES = 12, 30  # A value is an outlier if its square exceeds 12 + 30 × its variance.
_MIN_POINT_VARIANCE_FRACTION, _MIN_POINT_VARIANCE = 0.7, 1e-9

# The error model is fitted to measurements on Gaussians. A value of variance v has GRANULAR_NOISE + a / v + b / v².
_LOW_RATE_ERROR_A, _LOW_RATE_ERROR_B = 0.055, 0.04
# A path of n values has an additional total error of e·n / (n + c), because its first values reach only some states.
_STARTUP_ERROR, _STARTUP_LENGTH = 0.45, 4

_INFINITE_COST = f32(np.inf)
_PATH_COSTS_TYPE = np.dtype([("costs", np.float32, (STATE_COUNT, MAX_BATCH_ROWS))])


@compile_strict
def quantize_rows(values: Float64, variances: Float64, steps: Float64, points: Float64) -> None:
    """Set `points` to the integer multiples of each row's step that minimise the rate-distortion cost.

    The first `len(steps)` rows of each (rows, K) array are used, and there may be at most MAX_BATCH_ROWS.
    """
    row_count, dimension = len(steps), values.shape[1]
    residues, weights = np.empty((dimension, row_count), np.float32), np.empty((dimension, row_count), np.float32)
    # Each row is processed in a contiguous array, so that the loop vectorises, and is copied to or from its column.
    row_residues, row_weights = np.empty(dimension, np.float32), np.empty(dimension, np.float32)
    for n in range(row_count):
        inverse_step, inverse_step_squared = 1 / steps[n], 1 / (steps[n] * steps[n])
        for k in range(dimension):
            value = min(max(values[n, k] * inverse_step, -_MAX_MAGNITUDE), _MAX_MAGNITUDE)
            variance = variances[n, k] * inverse_step_squared
            weight = _compute_error_weight(value, variance)
            points[n, k] = target = value / weight
            row_residues[k] = target - _round_to_subset(target, 0, _SUBSET_COUNT)
            row_weights[k] = weight if variance >= MIN_TRELLIS_VARIANCE else 0.0
        for k in range(dimension):
            residues[k, n], weights[k, n] = row_residues[k], row_weights[k]
    subsets, row_subsets = _find_best_paths(residues, weights), np.empty(dimension, np.int32)
    for n in range(row_count):
        for k in range(dimension):
            row_subsets[k] = subsets[k, n]
        for k in range(dimension):
            target, subset = points[n, k], row_subsets[k]
            if subset >= 0:
                points[n, k] = _round_to_subset(target, subset, _SUBSET_COUNT)
            else:  # A value that bypasses the trellis takes the nearest even point.
                points[n, k] = _round_to_subset(target, 0, 2)


@compile_inlined
def _round_to_subset(value: float, remainder: float, modulus: int) -> float:
    """Return the integer nearest to `value` that is congruent to `remainder` modulo `modulus`."""
    return float(np.rint((value - remainder) / modulus)) * modulus + remainder


@compile_inlined
def _compute_error_weight(value: float, variance: float) -> float:
    """Return w such that a point's rate-distortion cost is w·(point − value / w)², up to a constant.

    The cost has this form because the bits of a point grow as its square. An outlier has w = 1, because it takes the
    entropy coder's escape, whose length hardly grows.
    """
    if value * value >= _ESCAPE_SQUARE + _ESCAPE_VARIANCES * variance:
        return 1.0
    point_variance = max(variance - GRANULAR_NOISE, _MIN_POINT_VARIANCE_FRACTION * variance, _MIN_POINT_VARIANCE)
    return 1 + _RATE_WEIGHT / point_variance


@compile_strict
def _find_best_paths(residues: Float32, weights: Float32) -> Int32:
    """Run the Viterbi algorithm down every column of two (K, rows) arrays at once, and return each point's subset.

    A residue is a target value modulo 4, from −2 to 2. A weight of 0 marks a value that bypasses the trellis, whose
    result is −1.
    """
    dimension, row_count = len(residues), min(residues.shape[1], MAX_BATCH_ROWS)
    decisions, costs = np.empty((dimension, row_count), np.int32), allocate_stack_record(_PATH_COSTS_TYPE).costs
    for state in range(STATE_COUNT):
        for n in range(row_count):
            costs[state, n] = _INFINITE_COST if state else 0
    for k in range(dimension):
        for n in range(row_count):
            decisions[k, n] = _extend_paths(costs, n, residues[k, n], weights[k, n])

    # Trace back from the state of lowest cost. Each decision is overwritten with the subset of its point.
    states = np.zeros(row_count, np.int32)
    for n in range(row_count):
        for state in range(STATE_COUNT):
            states[n] = state if costs[state, n] < costs[states[n], n] else states[n]
    for k in range(dimension - 1, -1, -1):
        for n in range(row_count):
            state, bypass_mask = states[n], -np.int32(weights[k, n] == 0)  # A mask of all ones avoids a branch.
            index_parity = decisions[k, n] >> (state & STATE_COUNT - 1) & 1
            predecessor = _get_predecessor(state, index_parity)
            states[n] = predecessor ^ (predecessor ^ state) & bypass_mask
            decisions[k, n] = (predecessor & 1) + 2 * index_parity | bypass_mask
    return decisions


@compile_inlined
def _get_predecessor(state: int, index_parity: int) -> int:
    """Return the state from which an index of this parity leads to `state`."""
    return state << 1 ^ FEEDBACK_POLYNOMIAL * (2 * state >= STATE_COUNT) ^ FORWARD_POLYNOMIAL * index_parity


@compile_inlined
def _extend_paths(costs: Float32, n: int, residue: np.float32, weight: np.float32) -> int:
    """Extend the paths in column `n` of `costs` by one value (add-compare-select), and return the decisions.

    Bit s of the result is the parity of the index that leads to state s.
    """
    # A value that bypasses the trellis must keep its state, and any other value must take a branch.
    branch_penalty, bypass_penalty = (f32(0), _INFINITE_COST) if weight else (_INFINITE_COST, f32(0))
    subset_errors = (
        _compute_subset_error(residue, 0),
        _compute_subset_error(residue, 1),
        _compute_subset_error(residue, 2),
        _compute_subset_error(residue, -1),
    )
    # A tuple stays in registers, unlike a copied array.
    previous = costs[0, n], costs[1, n], costs[2, n], costs[3, n], costs[4, n], costs[5, n], costs[6, n], costs[7, n]
    decisions = 0
    for state in range(STATE_COUNT):
        point_parity = 2 * state // STATE_COUNT
        even_cost = previous[_get_predecessor(state, 0)] + (weight * subset_errors[point_parity] + branch_penalty)
        odd_cost = previous[_get_predecessor(state, 1)] + (weight * subset_errors[point_parity + 2] + branch_penalty)
        costs[state, n] = min(even_cost, odd_cost, previous[state] + bypass_penalty)
        decisions |= (odd_cost < even_cost) << state
    return decisions


@compile_inlined
def _compute_subset_error(residue: np.float32, subset: int) -> np.float32:
    """Return the squared distance from `residue` to the nearest point of `subset`, which is from −1 to 2."""
    distance = abs(residue - f32(subset))
    return f32(np.square(min(distance, f32(_SUBSET_COUNT) - distance)))


@compile_inlined
def _compute_startup_error(path_length: int) -> float:
    return _STARTUP_ERROR * path_length / (path_length + _STARTUP_LENGTH)


def compute_high_rate_step(mean_squared_error: float, dimension: int) -> float:
    """Return the step that gives `mean_squared_error` in a vector whose values are all coded at high rate."""
    return math.sqrt(mean_squared_error / (GRANULAR_NOISE + _compute_startup_error(dimension) / dimension))


@compile_nonallocating
def predict_error(values: Float64, variances: Float64, step: float) -> float:
    """Return the expected mean squared error of `quantize_rows` for one row.

    The error of each value that bypasses the trellis is exact, and that of the others comes from the error model.
    """
    total, path_length = 0.0, 0
    for k in range(len(values)):
        value, variance = values[k] / step, variances[k] / (step * step)
        if variance >= MIN_TRELLIS_VARIANCE:
            total += GRANULAR_NOISE + (_LOW_RATE_ERROR_A + _LOW_RATE_ERROR_B / variance) / variance
            path_length += 1
        else:
            total += (value - _round_to_subset(value / _compute_error_weight(value, variance), 0, 2)) ** 2
    return float((total + _compute_startup_error(path_length)) * step * step / len(values))
