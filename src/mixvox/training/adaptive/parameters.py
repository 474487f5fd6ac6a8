"""The trainable layers of the differentiable codec, and the constant tables that its stages share."""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from mixvox.codecs.adaptive import spec
from mixvox.codecs.adaptive.spec import BIN_COUNT, KNOT_COUNT, Widths
from mixvox.training.adaptive.layers import Dense, project_to_plane


class CodecParameters(nn.Module):
    """Each layer's name is stored: it is a key in checkpoints, and the name of a tensor in model files."""

    knot_interpolation: Tensor  # (BIN_COUNT, KNOT_COUNT)
    bin_positions: Tensor  # a plane: the position of each bin among the knots, from 0 to 1
    latent_passes: Tensor  # the pass of the initial prior in which each latent is coded
    gain_interpolation: Tensor  # (GAIN_KNOT_COUNT, window length)
    mdct_basis: Tensor  # (BIN_COUNT, window length)
    mdst_basis: Tensor

    def __init__(self, widths: Widths) -> None:
        super().__init__()
        self.widths = widths
        for name, shape in spec.compute_layer_shapes(widths).items():
            self.add_module(name, Dense(*shape, _get_initial_gain(name)))

        window_length = 2 * BIN_COUNT
        bins, times = np.arange(BIN_COUNT), np.arange(window_length)
        knot_interpolation = np.array([np.interp(bins, spec.KNOTS, row) for row in np.eye(KNOT_COUNT)]).T
        gain_knots = np.linspace(0, window_length, spec.GAIN_KNOT_COUNT)
        window = (2 / BIN_COUNT) ** 0.5 * np.sin(np.pi * (times + 0.5) / window_length)
        phases = np.pi / BIN_COUNT * (times + 0.5 + BIN_COUNT / 2) * (bins[:, None] + 0.5)
        tables = {
            "knot_interpolation": knot_interpolation,
            "bin_positions": (knot_interpolation @ np.arange(KNOT_COUNT) / KNOT_COUNT)[:, None, None],
            "latent_passes": np.arange(widths.latent_count) * spec.INITIAL_PRIOR_PASSES // widths.latent_count,
            "gain_interpolation": [np.interp(times, gain_knots, row) for row in np.eye(spec.GAIN_KNOT_COUNT)],
            "mdct_basis": window * np.cos(phases),
            "mdst_basis": window * np.sin(phases),
        }
        for name, table in tables.items():
            buffer = torch.tensor(np.array(table), dtype=torch.float32).contiguous()
            self.register_buffer(name, buffer, persistent=False)

    def get_layer(self, name: str) -> Dense:
        return cast(Dense, self._modules[name])

    def interpolate_curve(self, knot_values: Tensor) -> Tensor:
        """Return the plane that linearly interpolates each frame's KNOT_COUNT `knot_values`."""
        return project_to_plane(self.knot_interpolation, knot_values)


def _get_initial_gain(layer_name: str) -> float:
    """Return the gain of a layer's random initial weights. Most output layers start near zero."""
    if layer_name in ("analysis_context", "analysis_out"):
        return 0.5
    return 0.1 if layer_name.endswith("_out") else 1
