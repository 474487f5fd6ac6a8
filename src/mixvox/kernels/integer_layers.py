"""Affine layers on 16-bit fixed-point values, which give the same result on every machine and in any order.

Inputs and outputs are Q8 (multiples of 1 / 256), and weights are Q12. A layer sums its products in 32 bits, rounds,
and saturates. Inputs are packed in pairs, as `integer_tiles` requires.

A *row layer* is a dense layer on each row of an array. A *group layer* is a convolution over frequency with a stride of
two bins, on selected groups of LANES bins.

Normative (bit-exact).
"""

from collections.abc import Sequence

import numpy as np

from mixvox.arrays import Array, Int16, Int32, Int64
from mixvox.kernels.compiler.jit import compile_inlined, compile_inlined_view, compile_nonallocating, compile_strict
from mixvox.kernels.integer_tiles import (
    GROUP_OUTPUTS,
    VALUE_BYTES,
    WEIGHT_FRACTION_BITS,
    WORD_BYTES,
    create_row_tile,
    multiply_two_groups,
)
from mixvox.kernels.simd import LANES, allocate_aligned

Q8_ONE, Q12_ONE = 1 << 8, 1 << WEIGHT_FRACTION_BITS
RELU, LINEAR = 0, -(1 << 15)  # activations, as the lower bound of a layer's outputs
ROW_OUTPUTS = 2 * LANES  # a row layer's outputs are padded to a multiple of this

_TILE_ROWS = 6
_CACHED_ROWS = 4 * _TILE_ROWS  # this many input rows stay in the cache while every panel is applied to them
_PANEL_BYTES = VALUE_BYTES * LANES  # of one panel's outputs, and of one group's bins
_LOG2_CURVATURE = 89  # of the parabola that corrects the linear interpolation of log2 within an octave, in Q8
_multiply_one_row, _multiply_six_rows = create_row_tile(1, 2), create_row_tile(_TILE_ROWS, 1)

# A group layer's inputs and outputs are all in one array, whose rows are *planes* of one value per bin. Outputs 2n and
# 2n + 1 go to the even and the odd bins of one plane, where they form a pair of inputs for the next layer.
# The packed layer has a row for each pair of inputs, and then a row of biases. Its last column holds offsets into the
# flattened planes: that of each pair of inputs, and then that of the first output.
type GroupLayer = Int32


def _pack_pairs(weights: Array, output_multiple: int) -> Int32:
    """Convert (inputs + 1, outputs) to (pairs + 1, outputs): two weights in each word, and then the biases.

    The biases include the rounding offset. The outputs are padded to a multiple of `output_multiple`.
    """
    output_count = weights.shape[1]
    padded = np.zeros((len(weights) // 2 + 1, 2, output_count + -output_count % output_multiple), np.int32)
    padded.reshape(-1, padded.shape[2])[: len(weights) - 1, :output_count] = weights[:-1]
    words: Int32 = padded[:, 0] & 0xFFFF | padded[:, 1] << 16
    words[-1, :output_count] = weights[-1].astype(np.int32) * Q8_ONE + Q12_ONE // 2
    return words


def pack_row_layer(weights: Array) -> Int32:
    """Return `weights`, of shape (inputs + 1, outputs) with the biases last, as panels of LANES outputs each."""
    words = _pack_pairs(weights, ROW_OUTPUTS)
    panels = allocate_aligned((words.shape[1] // LANES, len(words), LANES), np.int32)
    panels[:] = words.reshape(len(words), -1, LANES).swapaxes(0, 1)
    return panels


def pack_group_layer(weights: Array, input_offsets: Sequence[int], output_offset: int) -> GroupLayer:
    """Return `weights` as a group layer. The offsets index the flattened planes, and adjacent inputs share a pair."""
    pair_offsets: list[int] = []
    rows = []
    for offset in input_offsets:
        if not pair_offsets or offset != pair_offsets[-1] + 1:
            pair_offsets.append(offset)
        rows.append(2 * len(pair_offsets) - 2 + offset - pair_offsets[-1])
    paired_weights = np.zeros((2 * len(pair_offsets) + 1, weights.shape[1]), weights.dtype)
    paired_weights[[*rows, -1]] = weights
    offset_column = np.array([*pair_offsets, output_offset], np.int32)
    return np.column_stack([_pack_pairs(paired_weights, GROUP_OUTPUTS), offset_column])


@compile_nonallocating
def apply_to_rows(layer: Int32, inputs: Int16, out: Int16, activation: int) -> None:
    """Apply a row layer to each row of `inputs`, into the start of that row of `out`. Rows may have spare columns."""
    pair_count, row_count = layer.shape[1] - 1, len(inputs)
    if inputs.shape[1] < 2 * pair_count or len(out) != row_count or out.shape[1] < LANES * len(layer):
        raise ValueError("the shapes of layer, inputs and out do not match")
    input_address, layer_address = np.int64(inputs.ctypes.data), np.int64(layer.ctypes.data)
    out_address = np.int64(out.ctypes.data)
    row_stride, panel_stride, out_stride = inputs.strides[0], layer.strides[0], out.strides[0]
    tiled_row_count = row_count - row_count % _TILE_ROWS
    for first_row in range(0, tiled_row_count, _CACHED_ROWS):
        for panel in range(len(layer)):
            for t in range(first_row, min(first_row + _CACHED_ROWS, tiled_row_count), _TILE_ROWS):
                rows, weights = input_address + t * row_stride, layer_address + panel * panel_stride
                results = out_address + t * out_stride + _PANEL_BYTES * panel
                operands = rows, row_stride, weights, panel_stride, results, out_stride, pair_count, activation
                _multiply_six_rows(operands)
    for t in range(tiled_row_count, row_count):
        for panel in range(0, len(layer), 2):
            rows, weights = input_address + t * row_stride, layer_address + panel * panel_stride
            results = out_address + t * out_stride + _PANEL_BYTES * panel
            _multiply_one_row((rows, row_stride, weights, panel_stride, results, out_stride, pair_count, activation))


@compile_nonallocating
def apply_to_groups(layer: GroupLayer, planes: Int16, groups: Int64, activation: int) -> None:
    """Apply a group layer to the groups whose indices are in `groups`. `planes` must contain all its offsets."""
    plane_address, layer_stride, plane_stride = np.int64(planes.ctypes.data), layer.strides[0], planes.strides[0]
    pair_count, output_count = len(layer) - 1, layer.shape[1] - 1
    offsets, output_offset = np.int64(layer.ctypes.data) + WORD_BYTES * output_count, layer[pair_count, output_count]
    for n in range(0, len(groups), 2):
        first = plane_address + _PANEL_BYTES * groups[n]
        second = plane_address + _PANEL_BYTES * groups[min(n + 1, len(groups) - 1)]  # an odd last group is repeated
        for output in range(0, output_count, GROUP_OUTPUTS):
            weights = np.int64(layer.ctypes.data) + WORD_BYTES * output
            out = VALUE_BYTES * output_offset + output // 2 * plane_stride
            operands = first, second, offsets, weights, layer_stride, out, plane_stride, pair_count, activation
            multiply_two_groups(operands)


@compile_strict
def allocate_output_row(layer: Int32) -> Int16:
    """Return an uninitialised array for one row of a row layer's outputs."""
    return np.empty((1, LANES * len(layer)), np.int16)


@compile_inlined_view
def append_inputs(inputs: Int16, values: Int16) -> Int16:
    """Copy `values` to the start of `inputs`, and return the remainder of `inputs`."""
    for n in range(len(values)):
        inputs[n] = values[n]
    return inputs[len(values) :]


@compile_inlined
def compute_log2_q8(value: int) -> int:
    """Return log2(value) in Q8 with an error of at most 5 units, for 1 <= value < 2^24."""
    bits = np.float32(np.int32(value)).view(np.int32) >> 15  # the biased exponent, and 8 bits of the mantissa
    fraction = bits & (Q8_ONE - 1)
    correction = (fraction * (Q8_ONE - fraction) * _LOG2_CURVATURE) >> 16
    return np.int32(bits - 127 * Q8_ONE + correction)  # type: ignore[return-value]
