"""The pipeline from parsed frames to samples, which files and packets share.

No tool moves a coefficient by more than a few quantiser steps, so the error is bounded whatever the networks output.

Normative (within a tolerance).
"""

from typing import NamedTuple

import numpy as np

from mixvox.arrays import Float32, Int16
from mixvox.codecs.adaptive.bitstream.frames import Frames
from mixvox.codecs.adaptive.bitstream.high_band import HighBand
from mixvox.codecs.adaptive.model import PackedModel, SynthesisLayers
from mixvox.codecs.adaptive.spec import BIN_COUNT, GROUP_COUNT
from mixvox.codecs.adaptive.synthesis.excitation import compute_excitation
from mixvox.codecs.adaptive.synthesis.high_band import synthesize_high_band
from mixvox.codecs.adaptive.synthesis.network import FrameChunk, run_synthesis_network
from mixvox.codecs.adaptive.synthesis.noise_filling import apply_noise_filling
from mixvox.codecs.adaptive.synthesis.post_filter import apply_post_filter
from mixvox.codecs.adaptive.synthesis.refinement import refine_coefficients
from mixvox.dsp import mdct
from mixvox.dsp.mdct import MdctPlan
from mixvox.kernels.compiler.jit import compile_fastmath, compile_nonallocating, compile_strict

# A frame's output depends on this many frames on each side of it: one each through the synthesis network, the harmonic
# excitation and the post-filter.
SYNTHESIS_RADIUS = 3

# The rows of `_State.previous_spectra`: the previous frame's indices, its source band, its MDCT before the post-filter,
# and its final MDCT and MDST. They share an array because each array that Python passes to a kernel slows a packet.
_INDICES, _SOURCE, _UNFILTERED_MDCT, _MDCT, _MDST = range(_SPECTRUM_COUNT := 5)


class _State(NamedTuple):
    """What a `Synthesizer` passes to its kernel in every call."""

    hop: int
    excitation_plan: MdctPlan
    post_filter_plan: MdctPlan
    previous_spectra: Float32
    previous_frame_inputs: Int16  # the synthesis network's inputs from the previous frame


class Synthesizer:
    """Turns consecutive frames into samples. It remembers the last frame of one call for the next call."""

    def __init__(self, model: PackedModel, hop: int, coded_hop: int) -> None:
        """Start from silence. If `hop` is less than `coded_hop`, the output is at a proportionally lower rate."""
        self._layers, self._coded_hop, self._plan = model.synthesis_layers, coded_hop, mdct.get_mdct_plan(hop)
        self._state = _State(
            hop=hop,
            excitation_plan=mdct.get_mdct_plan(BIN_COUNT),
            post_filter_plan=mdct.get_mdct_plan(min(hop, BIN_COUNT)),
            previous_spectra=np.zeros((_SPECTRUM_COUNT, max(hop, BIN_COUNT)), np.float32),
            previous_frame_inputs=np.zeros(GROUP_COUNT + model.widths.latent_count, np.int16),
        )

    def synthesize_frames(
        self, frames: Frames, high_band: HighBand, gains: Float32, frame_range: range, seed: int
    ) -> Float32:
        """Return, for each frame in `frame_range`, a row with the hop of samples that ends at the frame's centre.

        `gains` has the result of `scaling.compute_gains` for each row of `frames`, and `seed` is the seed of row 0's
        random signs. The signal after `frame_range` is treated as silent, which slightly changes the last two frames.
        """
        spectra = _synthesize_spectra(
            self._layers, self._state, frames, high_band, gains, seed, frame_range.start, len(frame_range)
        )
        return self._invert_spectra(*spectra)

    def synthesize_lost_frames(self, concealed_hops: Float32) -> Float32:
        """Return the hops of frames that were lost, overlapped with the previous frame like those of received frames.

        `concealed_hops` has an estimate of each of those hops, and of the hop after them. Not normative.
        """
        previous, hop = self._state.previous_spectra, self._state.hop
        mdct_rows, mdst_rows = np.zeros((2, len(concealed_hops), hop), np.float32)
        mdct_rows[0], mdst_rows[0] = previous[_MDCT, :hop], previous[_MDST, :hop]
        mdct_rows[1:] = mdct.compute_mdct(self._plan, concealed_hops, is_mdst=False, stride=1)

        # The array is replaced, so that a shallow copy of this object can try an estimate without affecting this one.
        previous = previous.copy()
        previous[_SOURCE] = previous[_MDST] = 0
        previous[_UNFILTERED_MDCT, :hop] = previous[_MDCT, :hop] = mdct_rows[-1]
        self._state = self._state._replace(previous_spectra=previous)
        return self._invert_spectra(mdct_rows, mdst_rows)

    def _invert_spectra(self, mdct_rows: Float32, mdst_rows: Float32) -> Float32:
        """Return the hops between the centres of consecutive frames, at the output rate."""
        if self._state.hop < self._coded_hop:
            mdct_rows, mdst_rows = mdct.downsample_spectra(mdct_rows, mdst_rows, self._coded_hop)
        return _sum_inverse_transforms(self._plan, mdct_rows, mdst_rows)


@compile_fastmath
def _synthesize_spectra(
    layers: SynthesisLayers,
    state: _State,
    frames: Frames,
    high_band: HighBand,
    gains: Float32,
    seed: int,
    first_frame: int,
    frame_count: int,
) -> tuple[Float32, Float32]:
    """Run the tools, and return the MDCT and the MDST of the previous frame and of `frame_count` new frames."""
    previous, hop = state.previous_spectra, state.hop
    source = _allocate_padded_rows(previous[_SOURCE], frame_count, BIN_COUNT)
    mdct_rows = _allocate_padded_rows(previous[_UNFILTERED_MDCT], frame_count, hop)

    network_outputs = run_synthesis_network(layers, frames, first_frame, frame_count, state.previous_frame_inputs)
    chunk = FrameChunk(frames, gains, seed, first_frame, network_outputs)
    refined = refine_coefficients(layers.refinement, chunk, previous[_INDICES], source[1:-1])
    excitation = compute_excitation(state.excitation_plan, chunk, source)
    apply_noise_filling(chunk, refined, excitation, mdct_rows[1:-1])
    if high_band.indices.size:
        synthesize_high_band(chunk, high_band, excitation, mdct_rows[1:-1])
    _copy_row(mdct_rows[frame_count], previous[_UNFILTERED_MDCT])  # before the post-filter overwrites it
    core_mdst_rows = apply_post_filter(state.post_filter_plan, chunk, refined.steps, mdct_rows)

    mdst_rows = np.zeros((frame_count + 1, hop), np.float32)
    for n in range(frame_count):
        _copy_row(core_mdst_rows[n], mdst_rows[n + 1])
    # Start the result with the previous frame's final spectra, then save the last frame's for the next call.
    for rows, saved_row in ((mdct_rows, previous[_MDCT]), (mdst_rows, previous[_MDST])):
        _copy_row(saved_row[:hop], rows[0])
        _copy_row(rows[frame_count], saved_row)
    _copy_row(frames.indices[first_frame + frame_count - 1], previous[_INDICES])
    _copy_row(source[frame_count], previous[_SOURCE])
    return mdct_rows[:-1], mdst_rows


@compile_fastmath
def _sum_inverse_transforms(plan: MdctPlan, mdct_rows: Float32, mdst_rows: Float32) -> Float32:
    hops = mdct.compute_imdct(plan, mdct_rows, is_mdst=False)
    mdst_hops = mdct.compute_imdct(plan, mdst_rows, is_mdst=True)
    for n in range(len(hops)):
        for i in range(hops.shape[1]):
            hops[n, i] += mdst_hops[n, i]
    return hops


@compile_strict
def _allocate_padded_rows(previous_row: Float32, row_count: int, bin_count: int) -> Float32:
    """Return `row_count` uninitialised rows, with a copy of `previous_row` before them and a row of zeros after."""
    rows = np.empty((row_count + 2, bin_count), np.float32)
    for k in range(bin_count):
        rows[0, k], rows[row_count + 1, k] = previous_row[k], 0
    return rows


@compile_nonallocating
def _copy_row(values: Float32, out: Float32) -> None:
    """Copy `values` to the start of `out`. Numba would take a second to compile the equivalent slice assignment."""
    for k in range(len(values)):
        out[k] = values[k]
