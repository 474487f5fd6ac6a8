"""The order of the symbols in a slice, which files and packets share.

Normative (bit-exact).
"""

from collections.abc import Callable

from mixvox.codecs.adaptive.bitstream.coefficients import code_coefficients
from mixvox.codecs.adaptive.bitstream.frames import Frames
from mixvox.codecs.adaptive.bitstream.high_band import HighBand, code_high_band
from mixvox.codecs.adaptive.bitstream.latents import code_latents
from mixvox.codecs.adaptive.bitstream.slices import SliceStreams
from mixvox.codecs.adaptive.model import PackedModel


def code_frames(
    streams: SliceStreams,
    model: PackedModel,
    frames: Frames,
    high_band: HighBand,
    quantize_coefficients: Callable[[], None] = lambda: None,
) -> None:
    """Write the symbols in `frames` and `high_band` to `streams`, or read them from `streams`.

    The latents determine the quantiser steps. An encoder therefore passes `quantize_coefficients`, which is called once
    `frames.log_steps` is known, and must set `frames.indices`.
    """
    code_latents(streams, model.latent_layers, model.tables, frames)
    quantize_coefficients()
    code_coefficients(streams, model.coefficient_layers, model.tables, frames)
    if high_band.indices.size:
        code_high_band(streams, model.tables, high_band)
