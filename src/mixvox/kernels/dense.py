"""Affine layers in float32 that give identical results on every machine. The legacy decoder uses them.

Each output starts at its bias and adds one product at a time, in the order of the inputs.

Normative (bit-exact).
"""

import numpy as np

from mixvox.arrays import Array, Float32
from mixvox.kernels.compiler.jit import compile_nonallocating
from mixvox.kernels.simd import LANES, allocate_aligned
from mixvox.kernels.tiles import create_tile

RELU, LINEAR = np.float32(0), np.float32(-np.inf)  # activations, as the lower bound of a layer's outputs

_FLOAT_BYTES = 4
_VECTOR_BYTES = _FLOAT_BYTES * LANES
_TILE_ROWS = 4
_CACHED_ROWS = 32  # this many input rows stay in the cache while every panel is applied to them

_multiply_four_frames = create_tile(_TILE_ROWS, 2, bias_in="vectors")
_multiply_one_frame = create_tile(1, 2, bias_in="vectors")
_multiply_four_outputs = create_tile(_TILE_ROWS, 1, bias_in="scalars")


def pack_layer(weights: Array) -> Float32:
    """Return `weights`, of shape (inputs + 1, outputs) with the biases last, as panels of LANES outputs each.

    The outputs are padded with zeros to an even number of panels.
    """
    padded = np.pad(weights, ((0, 0), (0, -weights.shape[1] % (2 * LANES))))
    panels = allocate_aligned((padded.shape[1] // LANES, len(weights), LANES))
    panels[:] = padded.reshape(len(weights), -1, LANES).swapaxes(0, 1)
    return panels


@compile_nonallocating
def apply_to_rows(layer: Float32, inputs: Float32, out: Float32, activation: np.float32) -> None:
    """Apply `layer` to each row of `inputs` (frames, inputs), and store the results in `out` (frames, outputs)."""
    frame_count, input_count = inputs.shape
    if layer.shape[1] != input_count + 1 or out.shape != (frame_count, LANES * len(layer)):
        raise ValueError("the shapes of layer, inputs and out do not match")
    input_address, layer_address = np.intp(inputs.ctypes.data), np.intp(layer.ctypes.data)
    out_address = np.intp(out.ctypes.data)
    input_stride, panel_stride, out_stride = inputs.strides[0], layer.strides[0], out.strides[0]
    for first_frame in range(0, frame_count, _CACHED_ROWS):
        for panel in range(0, len(layer), 2):
            t, stop = first_frame, min(first_frame + _CACHED_ROWS, frame_count)
            while t < stop:
                scalars = input_address + t * input_stride, input_stride, _FLOAT_BYTES
                vectors = layer_address + panel * panel_stride, panel_stride, _VECTOR_BYTES
                results = out_address + t * out_stride + _VECTOR_BYTES * panel, out_stride, _VECTOR_BYTES
                if t + _TILE_ROWS <= stop:
                    _multiply_four_frames(scalars, vectors, results, input_count, activation)
                    t += _TILE_ROWS
                else:
                    _multiply_one_frame(scalars, vectors, results, input_count, activation)
                    t += 1


@compile_nonallocating
def apply_to_columns(layer: Float32, inputs: Float32, out: Float32, activation: np.float32) -> None:
    """Apply `layer` to each column of `inputs` (inputs or more, bins), and store the results in `out` (outputs, bins).

    The number of outputs is a multiple of 4, and the number of bins a multiple of LANES.
    """
    input_count, (output_count, bin_count) = layer.shape[1] - 1, out.shape
    if input_count > len(inputs) or inputs.shape[1] != bin_count or bin_count % LANES:
        raise ValueError("the shapes of layer, inputs and out do not match")
    if output_count % _TILE_ROWS or output_count > LANES * len(layer):
        raise ValueError("the shapes of layer and out do not match")
    input_address, layer_address = np.intp(inputs.ctypes.data), np.intp(layer.ctypes.data)
    out_address, row_stride = np.intp(out.ctypes.data), _FLOAT_BYTES * bin_count
    for output in range(0, output_count, _TILE_ROWS):
        weight_address = layer_address + output // LANES * layer.strides[0] + output % LANES * _FLOAT_BYTES
        scalars = weight_address, _FLOAT_BYTES, _VECTOR_BYTES
        for k in range(0, bin_count, LANES):
            vectors = input_address + _FLOAT_BYTES * k, 0, row_stride
            results = out_address + output * row_stride + _FLOAT_BYTES * k, row_stride, 0
            _multiply_four_outputs(scalars, vectors, results, input_count, activation)


def apply_to_concatenation(layer: Float32, activation: np.float32, *arrays: Float32) -> Float32:
    """Return `layer` applied to the rows of `arrays`, concatenated along their columns."""
    inputs = np.ascontiguousarray(arrays[0]) if len(arrays) == 1 else np.concatenate(arrays, axis=1)
    out = np.empty((len(inputs), LANES * len(layer)), np.float32)
    apply_to_rows(layer, inputs, out, activation)
    return out


def get_neighbour_rows(rows: Float32) -> tuple[Float32, Float32, Float32]:
    """Return each row's predecessor, the row itself and its successor, with zeros beyond the ends."""
    padded = np.zeros((len(rows) + 2, rows.shape[1]), np.float32)
    padded[1:-1] = rows
    return padded[:-2], rows, padded[2:]
