"""The small networks of refinement and of the post-filter, which run on every bin of a frame with the same weights.

They read a bin's neighbours from a *plane*, which is an array of the shape (frames, bins) with margins of zeros.

Normative (within a tolerance).
"""

from typing import NamedTuple, Self

import numpy as np

from mixvox.arrays import Float32, Int64
from mixvox.codecs.legacy.model import Layers
from mixvox.codecs.legacy.spec import Neighbours, OperatingPoint
from mixvox.kernels.compiler.jit import compile_nonallocating
from mixvox.kernels.dense import LINEAR, RELU, apply_to_columns

PLANE_MARGIN = 4  # bins on each side of a plane, which also has one extra frame at each end


class BinNetwork(NamedTuple):
    """Two layers, and their activations for one frame, with a column for each bin.

    The features are the neighbours, then the caller's features of the bin, then its position and the rate conditioning.
    """

    hidden_layer: Float32
    output_layer: Float32
    neighbour_offsets: Int64  # each neighbour's (row, column) in a plane, for bin 0 of frame 0
    features: Float32
    neighbour_features: Float32  # a view of `features`, which `gather_neighbours` sets
    bin_features: Float32  # a view of `features`, which the caller sets
    hidden: Float32
    outputs: Float32

    @classmethod
    def from_layers(
        cls, layers: Layers, name: str, neighbours: Neighbours, bin_positions: Float32, point: OperatingPoint
    ) -> Self:
        """Return the network whose tensors are `{name}.hidden` and `{name}.out`, for the bins at `bin_positions`."""
        hidden_name, output_name, bin_count = f"{name}.hidden", f"{name}.out", len(bin_positions)
        features = layers.allocate_inputs(hidden_name, bin_count)
        features[-2], features[-1] = bin_positions, point.rate_conditioning
        return cls(
            hidden_layer=layers[hidden_name],
            output_layer=layers[output_name],
            neighbour_offsets=np.array([(1 - age, PLANE_MARGIN + offset) for age, offset in neighbours]),
            features=features,
            neighbour_features=features[: len(neighbours)],
            bin_features=features[len(neighbours) : -2],
            hidden=layers.allocate_outputs(hidden_name, bin_count),
            outputs=layers.allocate_outputs(output_name, bin_count),
        )


def allocate_plane(frame_count: int, bin_count: int) -> Float32:
    """Return a plane of zeros, including its margins."""
    return np.zeros((frame_count + 2, bin_count + 2 * PLANE_MARGIN), np.float32)


@compile_nonallocating
def gather_neighbours(network: BinNetwork, plane: Float32, t: int) -> None:
    """Copy the neighbours of frame `t`'s bins from `plane` to the network's features."""
    offsets = network.neighbour_offsets
    for n in range(len(offsets)):
        source, feature = plane[t + offsets[n, 0], offsets[n, 1] :], network.neighbour_features[n]
        for k in range(len(feature)):
            feature[k] = source[k]


@compile_nonallocating
def run_bin_network(network: BinNetwork) -> None:
    """Compute `network.outputs` from `network.features`."""
    apply_to_columns(network.hidden_layer, network.features, network.hidden, RELU)
    apply_to_columns(network.output_layer, network.hidden, network.outputs, LINEAR)
