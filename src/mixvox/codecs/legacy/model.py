"""The layers of a legacy model file that decoding needs, validated and packed for the kernels.

Layers keep the names of their stored tensors. The widths of the hidden layers come from those tensors' shapes.

Normative (bit-exact).
"""

import numpy as np

from mixvox.arrays import Array, Float32
from mixvox.codecs.legacy import spec
from mixvox.codecs.legacy.spec import BIN_COUNT, KNOT_COUNT
from mixvox.codecs.legacy.two_gaussians import PARAMETER_COUNT
from mixvox.kernels import dense
from mixvox.kernels.simd import allocate_aligned
from mixvox.models.file import ModelFile
from mixvox.units import ceil_div

# The allowed widths of a hidden layer that runs once a frame, and of one that runs on every bin.
_FRAME_LAYER_WIDTHS = range(32, 1025, 32)
_BIN_LAYER_WIDTHS = range(8, 129, 4)
_LATENT_COUNTS = range(8, 129, 8)

_CONDITION_COUNT = 2  # the inputs that `latents._build_conditions` returns
_NON_MEAN_PARAMETER_COUNT = PARAMETER_COUNT - 1  # of a mixture
_SYNTHESIS_CURVE_COUNT = 7  # for a pair of frames: four for refinement, and three for the post-filter
_COLUMN_OUTPUT_MULTIPLE = 4  # `dense.apply_to_columns` computes this many outputs at a time

# How many inputs each bin network has besides its neighbours. The kernel that runs the network lists them.
_CONTEXT_FEATURE_COUNT = 6
_PREDICTOR_FEATURE_COUNT = 6
_REFINEMENT_FEATURE_COUNT = 6
_SHARPENING_FEATURE_COUNT = 4


class Layers:
    """`layers[name]` is a packed layer, and `layers.output_counts[name]` is its number of outputs."""

    def __init__(self, model: ModelFile) -> None:
        self._model = model
        self._packed_layers: dict[str, Float32] = {}
        self.output_counts: dict[str, int] = {}
        self.latent_count = int(model.get_number("side", _LATENT_COUNTS[0], _LATENT_COUNTS[-1]))
        if self.latent_count not in _LATENT_COUNTS:
            raise model.create_entry_error("side")
        self.bin_positions = model.get_array("position", np.float32, BIN_COUNT)  # the networks' frequency input
        self._add_layer("curve", KNOT_COUNT, BIN_COUNT)  # interpolates from the knots to the bins
        self._add_layer("pool", BIN_COUNT, KNOT_COUNT)  # averages the bins around each knot
        self._add_latent_layers()
        self._add_coefficient_layers()
        self._add_synthesis_layers()

    def __getitem__(self, name: str) -> Float32:
        return self._packed_layers[name]

    def apply_relu(self, name: str, *inputs: Float32) -> Float32:
        """Return the rectified outputs of layer `name` for each row of `inputs`, which are concatenated."""
        return dense.apply_to_concatenation(self[name], dense.RELU, *inputs)

    def apply_linear(self, name: str, *inputs: Float32) -> Float32:
        """Return the outputs of layer `name` for each row of `inputs`, which are concatenated."""
        return dense.apply_to_concatenation(self[name], dense.LINEAR, *inputs)

    def interpolate_curves(self, knot_values: Array) -> Float32:
        """Return a row of BIN_COUNT values for every KNOT_COUNT consecutive `knot_values`."""
        return self.apply_linear("curve", knot_values.reshape(-1, KNOT_COUNT))

    def allocate_inputs(self, name: str, bin_count: int) -> Float32:
        """Return zeros of the shape (inputs, `bin_count`), for running layer `name` with `dense.apply_to_columns`."""
        return allocate_aligned((self[name].shape[1] - 1, bin_count))

    def allocate_outputs(self, name: str, bin_count: int) -> Float32:
        """Return an array that `dense.apply_to_columns` can write the outputs of layer `name` to."""
        row_count = _COLUMN_OUTPUT_MULTIPLE * ceil_div(self.output_counts[name], _COLUMN_OUTPUT_MULTIPLE)
        return allocate_aligned((row_count, bin_count))

    def _add_layer(self, name: str, input_count: int, output_count: int | range) -> int:
        """Validate and pack the tensor `name`, and return its number of outputs."""
        weights = self._model.get_array(name, np.float32, input_count + 1, output_count)
        self._packed_layers[name], self.output_counts[name] = dense.pack_layer(weights), weights.shape[1]
        return self.output_counts[name]

    def _add_bin_network(self, name: str, input_count: int, output_count: int) -> None:
        width = self._add_layer(f"{name}.hidden", input_count, _BIN_LAYER_WIDTHS)
        self._add_layer(f"{name}.out", width, output_count)

    def _add_latent_layers(self) -> None:
        """Add the latents' prior, and the hyper-decoder, whose tensors are named `envelope_*`."""
        latent_count = self.latent_count
        history_size = (spec.LATENT_HISTORY_PAIRS + 1) * latent_count
        width = self._add_layer("prior_in", history_size + _CONDITION_COUNT, _FRAME_LAYER_WIDTHS)
        width = self._add_layer("prior_hidden", width, _FRAME_LAYER_WIDTHS)
        self._add_layer("prior_out", width + latent_count, PARAMETER_COUNT * latent_count)

        width = self._add_layer("envelope_in", 3 * latent_count + _CONDITION_COUNT, _FRAME_LAYER_WIDTHS)
        width = self._add_layer("envelope_hidden", width, _FRAME_LAYER_WIDTHS)
        self._add_layer("envelope_out", width + latent_count, 2 * KNOT_COUNT)

    def _add_coefficient_layers(self) -> None:
        width = self._add_layer("frame_past", BIN_COUNT, _FRAME_LAYER_WIDTHS)
        self._add_layer("frame_side", self.output_counts["envelope_hidden"], 2 * width)
        self._add_layer("frame_out", width, BIN_COUNT)

        # The layers for even bins may have any allowed widths, and those for odd bins must have the same.
        context_width: int | range = _BIN_LAYER_WIDTHS
        factor_count: int | range = _FRAME_LAYER_WIDTHS
        predictor_width: int | range = _BIN_LAYER_WIDTHS
        for parity in (0, 1):
            input_count = len(spec.CONTEXT_NEIGHBOURS[parity]) + _CONTEXT_FEATURE_COUNT
            context_width = self._add_layer(f"context.{parity}.hidden", input_count, context_width)
            self._add_layer(f"context.{parity}.out", context_width, _NON_MEAN_PARAMETER_COUNT)

            tap_count = len(spec.PREDICTOR_NEIGHBOURS[parity])
            input_count = tap_count + _PREDICTOR_FEATURE_COUNT
            factor_count = self._add_layer(f"predictor.{parity}.factors", input_count, factor_count)
            predictor_width = self._add_layer(f"predictor.{parity}.hidden", factor_count // 2, predictor_width)
            self._add_layer(f"predictor.{parity}.out", predictor_width, _NON_MEAN_PARAMETER_COUNT + tap_count)

    def _add_synthesis_layers(self) -> None:
        input_count = self.output_counts["envelope_hidden"] + 2 * KNOT_COUNT
        width = self._add_layer("refine_in", input_count, _FRAME_LAYER_WIDTHS)
        self._add_layer("refine_context", 3 * width, width)
        self._add_layer("refine_out", width + self.latent_count, _SYNTHESIS_CURVE_COUNT * KNOT_COUNT)
        self._add_bin_network("refining", len(spec.REFINEMENT_NEIGHBOURS) + _REFINEMENT_FEATURE_COUNT, output_count=3)
        self._add_bin_network("sharpening", len(spec.SHARPENING_NEIGHBOURS) + _SHARPENING_FEATURE_COUNT, output_count=1)
