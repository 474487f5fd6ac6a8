"""Conversion between the training network and a model file, whose weights are 16-bit integers in Q12."""

import numpy as np
import torch

from mixvox.arrays import Array, Int16
from mixvox.codecs.adaptive import spec
from mixvox.codecs.adaptive.model import read_widths
from mixvox.entropy import tables
from mixvox.kernels.integer_layers import Q12_ONE
from mixvox.models.file import ModelFile
from mixvox.training.adaptive.distributions import TABULATED_SHAPES, compute_tail_probability
from mixvox.training.adaptive.network import Network

MAX_WEIGHT = (2**15 - 1) / Q12_ONE
_TOTAL_FREQUENCY = 1 << tables.TABLE_BITS
_OFFSETS_PER_STEP = 8  # the value table has a row for each of these fractions of the mean


def export_model(network: Network) -> ModelFile:
    """Return a model file with the quantised weights of `network`, and tables of the distributions that it assumes."""
    arrays = {}
    for name, parameter in network.named_parameters():
        scaled = parameter.detach().clamp(-MAX_WEIGHT, MAX_WEIGHT) * Q12_ONE
        arrays[name.removesuffix(".weight")] = scaled.round().short().cpu().numpy()
    arrays |= {"value_table": _build_value_table(), "flag_table": _build_flag_table()}
    return ModelFile.from_arrays(spec.MODEL_KIND, arrays, **network.widths.to_settings())


def load_network(model: ModelFile) -> Network:
    """Return a network with the weights of `model`."""
    network = Network(read_widths(model))
    for name, parameter in network.named_parameters():
        weights = model.get_array(name.removesuffix(".weight"), np.float32, *parameter.shape)
        parameter.data.copy_(torch.from_numpy(weights / Q12_ONE))
    return network


def _build_value_table() -> Int16:
    """Return cumulative frequencies with shape VALUE_TABLE_SHAPE. Each frequency is raised by 1, so none is zero."""
    means = torch.arange(tables.OFFSET_COUNT, dtype=torch.float64)[:, None, None, None] / _OFFSETS_PER_STEP
    log_scales = tables.MIN_LOG_SCALE + torch.arange(tables.SCALE_COUNT)[:, None, None] / tables.SCALES_PER_OCTAVE
    edges = (torch.arange(tables.SYMBOL_COUNT) - tables.SYMBOL_COUNT / 2 + 0.5 - means) / log_scales.exp2()
    tails = compute_tail_probability(edges.abs(), TABULATED_SHAPES[:, None])
    cdf: Array = (0.5 + 0.5 * edges.sign() * (1 - tails)).numpy()
    starts = np.rint((cdf - cdf[..., :1]) * (_TOTAL_FREQUENCY - tables.SYMBOL_COUNT)) + np.arange(tables.SYMBOL_COUNT)
    return np.asarray(starts, np.int16)


def _build_flag_table() -> Int16:
    """Return the frequency of a 0 for each logit."""
    logits = (np.arange(tables.LOGIT_COUNT) - tables.LOGIT_COUNT // 2) / tables.ENTRIES_PER_LOGIT
    return np.asarray(np.rint(_TOTAL_FREQUENCY / (1 + 2**logits)), np.int16)
