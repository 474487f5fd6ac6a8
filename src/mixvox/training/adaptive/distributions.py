"""The parametric distributions of the entropy models. `export` tabulates them for the range coder."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from mixvox.codecs.adaptive import spec
from mixvox.entropy import tables
from mixvox.training.adaptive.layers import soft_clip

_MAX_LOG_SCALE = 20
# A heavy tail models the escape code, and provides a gradient where the main distribution has none.
_ESCAPE_PROBABILITY = 6e-5
_ESCAPE_DECAY = 0.01


def convert_output_to_shape(output: Tensor) -> Tensor:
    """Return the shape parameter, between 0 and 1, for a network's `output`."""
    return 0.5 + 0.5 * soft_clip(output)


TABULATED_SHAPES = convert_output_to_shape(torch.linspace(-2, 2, tables.SHAPE_COUNT, dtype=torch.float64))
LATENT_SHAPE = float(TABULATED_SHAPES[spec.LATENT_SHAPE_INDEX])
LAPLACIAN_SHAPE = 0


def compute_tail_probability(distance: Tensor, shape: Tensor | float) -> Tensor:
    """Return the probability of a value more than `distance` scales from the mean, on either side.

    The distribution is Laplacian at a `shape` of 0, and nearly Gaussian at ½.
    """
    return (-distance * (1 + shape * distance)).exp()


def compute_value_bits(distance: Tensor, log_scale: Tensor, shape: Tensor | float) -> Tensor:
    """Return the bits of an integer that is `distance` from the mean."""
    inverse_scale = (-log_scale.clamp(tables.MIN_LOG_SCALE, _MAX_LOG_SCALE)).exp2()
    inner_edge, outer_edge = (distance - 0.5) * inverse_scale, (distance + 0.5) * inverse_scale
    inner_tail = compute_tail_probability(inner_edge.abs(), shape)
    outer_tail = compute_tail_probability(outer_edge, shape)
    probability = 0.5 * (torch.where(inner_edge < 0, 2 - inner_tail, inner_tail) - outer_tail)
    escape = _ESCAPE_PROBABILITY * inverse_scale.clamp(max=1) / (1 + _ESCAPE_DECAY * outer_edge * outer_edge)
    return -(probability + escape).log2()


def compute_flag_bits(logit: Tensor, flag: Tensor) -> Tensor:
    """Return the bits of a `flag`, which is 0 or 1. `logit` is the base-2 log odds of 1."""
    return functional.softplus(math.log(2) * logit * (1 - 2 * flag)) / math.log(2)
