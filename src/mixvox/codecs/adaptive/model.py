"""A model file's layers and probability tables, validated and packed for the kernels.

The kernels check no bounds, so every shape is checked here. This module also maps the stored tensor names, which can
never change, to the names that the code uses.

Normative (bit-exact).
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mixvox.arrays import Array, Int16, Int32, Int64
from mixvox.codecs.adaptive import spec
from mixvox.codecs.adaptive.spec import PLANE_MARGIN, PLANE_SIZE, Widths
from mixvox.entropy import tables
from mixvox.kernels.compiler.jit import compile_inlined, compile_inlined_view, compile_nonallocating
from mixvox.kernels.integer_layers import (
    LINEAR,
    RELU,
    ROW_OUTPUTS,
    GroupLayer,
    apply_to_groups,
    pack_group_layer,
    pack_row_layer,
)
from mixvox.kernels.integer_tiles import GROUP_OUTPUTS
from mixvox.kernels.simd import allocate_aligned
from mixvox.models.file import ModelFile

# The values that each field of `Widths` may have. Fields that are not listed belong to networks that run once a frame.
_FRAME_NETWORK_WIDTHS = range(ROW_OUTPUTS, 1025, ROW_OUTPUTS)
_BIN_NETWORK_WIDTHS = range(GROUP_OUTPUTS, 129, GROUP_OUTPUTS)
_ALLOWED_WIDTHS = {
    "latent_count": range(8, 129, 8),
    "bin_context": _BIN_NETWORK_WIDTHS,
    "refinement": _BIN_NETWORK_WIDTHS,
}

# A bin network's hidden layer and output layer. They work on one array of planes, which holds the input planes that
# `spec` lists, then the outputs, and then the hidden values. The network runs once for each pair of bins, so a plane of
# outputs or of hidden values interleaves two of them: one at the pair's even bin, and the next at its odd bin.
type BinNetwork = tuple[GroupLayer, GroupLayer]


class ProbabilityTables(NamedTuple):
    """The entropy coder's tables, flattened as `entropy.tables` requires."""

    values: Int16
    flags: Int16


class AnalysisLayers(NamedTuple):
    """The analysis network, with which the encoder chooses the latents and the rounding offsets."""

    input_layer: Int32
    context_layer: Int32
    conditioning_layer: Int32
    output_layer: Int32


class LatentLayers(NamedTuple):
    """The initial prior and the hyper-decoder, which `bitstream.latents` runs."""

    initial_prior_hidden: Int32
    initial_prior_output: Int32
    hyper_hidden: Int32
    hyper_features: Int32
    hyper_output: Int32


class ParityNetworks(NamedTuple):
    """The two bin networks that model the even bins, or the two that model the odd bins."""

    context: BinNetwork
    gates: BinNetwork


class CoefficientLayers(NamedTuple):
    """The context model, which `bitstream.coefficients` runs."""

    frame_hidden: Int32
    frame_output: Int32
    even: ParityNetworks
    odd: ParityNetworks


class SynthesisLayers(NamedTuple):
    """The two layers that `synthesis.network` runs, and the bin network of `synthesis.refinement`."""

    hidden: Int32
    output: Int32
    refinement: BinNetwork


class PackedModel:
    """All that the encoder and the decoder need from a model file. The constructor rejects an invalid file."""

    def __init__(self, file: ModelFile) -> None:
        self.widths = read_widths(file)
        weights = {
            name: file.get_array(name, np.int16, input_count + 1, output_count)
            for name, (input_count, output_count) in spec.compute_layer_shapes(self.widths).items()
        }
        self.analysis_layers = AnalysisLayers(
            input_layer=pack_row_layer(weights["analysis_in"]),
            context_layer=pack_row_layer(weights["analysis_context"]),
            conditioning_layer=pack_row_layer(weights["analysis_rated"]),
            output_layer=pack_row_layer(weights["analysis_out"]),
        )
        self.latent_layers = LatentLayers(
            initial_prior_hidden=pack_row_layer(weights["start_in"]),
            initial_prior_output=pack_row_layer(weights["start_out"]),
            hyper_hidden=pack_row_layer(weights["trunk_in"]),
            hyper_features=pack_row_layer(weights["trunk"]),
            hyper_output=pack_row_layer(weights["trunk_out"]),
        )
        self.coefficient_layers = CoefficientLayers(
            frame_hidden=pack_row_layer(weights["context_in"]),
            frame_output=pack_row_layer(weights["context_out"]),
            even=_pack_parity_networks(weights, "even", parity=0),
            odd=_pack_parity_networks(weights, "odd", parity=1),
        )
        refinement_offsets = _locate_taps(spec.REFINEMENT_TAPS, spec.REFINEMENT_PLANES, parity=0)
        self.synthesis_layers = SynthesisLayers(
            hidden=pack_row_layer(weights["synthesis_in"]),
            output=pack_row_layer(weights["synthesis_out"]),
            refinement=_pack_bin_network(weights, "refinement", refinement_offsets, len(spec.REFINEMENT_PLANES)),
        )
        self.tables = _read_probability_tables(file)


def read_widths(file: ModelFile) -> Widths:
    """Return the widths in the settings of `file`, or raise an error that names the first invalid one."""
    widths = {}
    for field, setting_name in spec.SETTING_NAMES.items():
        width = file.settings.get(setting_name)
        if type(width) is not int or width not in _ALLOWED_WIDTHS.get(field, _FRAME_NETWORK_WIDTHS):
            raise file.create_entry_error(setting_name)
        widths[field] = width
    return Widths(**widths)


def _read_probability_tables(file: ModelFile) -> ProbabilityTables:
    flags = file.get_bounded_array("flag_table", 1, np.iinfo(np.int16).max, tables.LOGIT_COUNT).astype(np.int16)
    values = allocate_aligned(tables.VALUE_TABLE_SHAPE, np.int16)
    values[:] = file.get_array("value_table", np.int16, *values.shape)
    if not tables.is_valid_table(values):
        raise file.create_entry_error("value_table")
    return ProbabilityTables(values.ravel(), flags)


def _pack_parity_networks(weights: Mapping[str, Array], name: str, parity: int) -> ParityNetworks:
    """Pack the networks of one parity, so that the gates' outputs follow the context network's output plane."""
    context_offsets = _locate_taps(spec.CONTEXT_TAPS[name], spec.CONTEXT_PLANES, parity)
    gate_offsets = _locate_taps(spec.GATE_TAPS[name], spec.CONTEXT_PLANES, parity)
    return ParityNetworks(
        context=_pack_bin_network(weights, name, context_offsets, len(spec.CONTEXT_PLANES)),
        gates=_pack_bin_network(weights, f"{name}_gates", gate_offsets, len(spec.CONTEXT_PLANES) + 1),
    )


def _locate_taps(taps: spec.Taps, plane_names: tuple[str, ...], parity: int) -> list[int]:
    """Return each tap's offset in the flattened planes, when the current bin is bin `parity`."""
    return [plane_names.index(name) * PLANE_SIZE + PLANE_MARGIN + parity + offset for name, offset in taps]


def _pack_bin_network(weights: Mapping[str, Array], name: str, tap_offsets: list[int], output_plane: int) -> BinNetwork:
    """Pack the tensors `{name}_in` and `{name}_out`, to read `tap_offsets` and to write from `output_plane` on."""
    hidden_weights, output_weights = weights[f"{name}_in"], weights[f"{name}_out"]
    output_offset = output_plane * PLANE_SIZE + PLANE_MARGIN
    hidden_offset = output_offset + max(output_weights.shape[1], GROUP_OUTPUTS) // 2 * PLANE_SIZE
    hidden_offsets = [hidden_offset + n // 2 * PLANE_SIZE + n % 2 for n in range(hidden_weights.shape[1])]
    return (
        pack_group_layer(hidden_weights, tap_offsets, hidden_offset),
        pack_group_layer(output_weights, hidden_offsets, output_offset),
    )


@compile_inlined
def count_planes(network: BinNetwork) -> int:
    """Return how many planes `network` needs for its inputs, outputs and hidden values together."""
    hidden_layer = network[0]
    # A packed layer's last entry is the offset of its outputs, and its other columns are one for each output.
    return int(hidden_layer[-1, -1] // PLANE_SIZE + hidden_layer.shape[1] // 2)


@compile_inlined_view
def get_plane(planes: Int16, plane_index: int) -> Int16:
    """Return a view of one plane that starts at bin 0, after the leading margin."""
    return planes[plane_index, PLANE_MARGIN:]


@compile_nonallocating
def run_bin_network(network: BinNetwork, planes: Int16, groups: Int64) -> None:
    """Write the outputs of `network` into `planes`, for the groups whose indices are in `groups`."""
    apply_to_groups(network[0], planes, groups, RELU)
    apply_to_groups(network[1], planes, groups, LINEAR)
