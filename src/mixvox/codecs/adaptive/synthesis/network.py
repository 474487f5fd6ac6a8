"""The synthesis network, which computes the spectral curves and temporal gains that control the other tools.

Unlike the entropy models, it reads the following frame as well as the previous one, and it ignores slice boundaries.

Normative (within a tolerance).
"""

from typing import NamedTuple

import numpy as np

from mixvox.arrays import Float32, Int16
from mixvox.codecs.adaptive import spec
from mixvox.codecs.adaptive.bitstream.frames import Frames, normalize_lag
from mixvox.codecs.adaptive.bitstream.rate_parameter import compute_operating_point
from mixvox.codecs.adaptive.model import SynthesisLayers
from mixvox.codecs.adaptive.spec import GROUP_COUNT, KNOT_COUNT
from mixvox.kernels.compiler.jit import compile_strict
from mixvox.kernels.integer_layers import LINEAR, RELU, append_inputs, apply_to_rows
from mixvox.kernels.simd import LANES

# The indices of the curves. Curve c takes the KNOT_COUNT outputs from c × KNOT_COUNT on.
CURVE_COUNT = len(spec.REFINEMENT_CURVES + spec.POST_FILTER_CURVES)
(
    # For noise filling.
    NOISE_LEVEL,
    NOISE_COMB_STRENGTH,
    VOICING,
    # For refinement.
    SOURCE_WEIGHT,
    MAGNITUDE_CORRECTION,
    NEIGHBOUR_WEIGHT_1,
    NEIGHBOUR_WEIGHT_2,
    # For the post-filter.
    TARGET_LEVEL,
    NARROW_WEIGHT,
    WIDE_WEIGHT,
    CONTRAST,
) = range(CURVE_COUNT)
TEMPORAL_GAINS_OFFSET = CURVE_COUNT * KNOT_COUNT  # the excitation's temporal gains follow the curves


class FrameChunk(NamedTuple):
    """The input of every tool: consecutive frames that are synthesised together.

    In the tools, n is a frame's index in the chunk, and t = `first_frame` + n is its row in `frames` and `gains`.
    """

    frames: Frames
    gains: Float32  # the result of `scaling.compute_gains` for each row of `frames`
    seed: int  # of the random signs of row 0 of `frames`
    first_frame: int
    network_outputs: Int16  # one row in Q8 for each frame of the chunk


@compile_strict
def run_synthesis_network(
    layers: SynthesisLayers, frames: Frames, first_frame: int, frame_count: int, previous_frame_inputs: Int16
) -> Int16:
    """Return the network's outputs for `frame_count` rows of `frames`, from `first_frame` on.

    `previous_frame_inputs` holds the group magnitudes and the latents of the frame before those. It is overwritten with
    the last frame's, for the next call.
    """
    latent_count, hidden_width = frames.latents.shape[1], LANES * len(layers.hidden)
    feature_count = frames.hyper_features.shape[1] - latent_count
    frame_input_count = feature_count + GROUP_COUNT
    input_count = 2 * frame_input_count + len(previous_frame_inputs) + spec.SYNTHESIS_CONDITION_COUNT
    inputs = np.zeros((frame_count, input_count), np.int16)
    hidden = np.zeros((frame_count, hidden_width + latent_count), np.int16)
    outputs = np.empty((frame_count, LANES * len(layers.output)), np.int16)

    for n in range(frame_count):
        t = first_frame + n
        features, latents = frames.hyper_features[t, :feature_count], frames.hyper_features[t, feature_count:]
        append_inputs(append_inputs(inputs[n], features), frames.group_magnitudes[t])
        if t + 1 < len(frames.indices):
            next_features = frames.hyper_features[t + 1, :feature_count]
            append_inputs(append_inputs(inputs[n, frame_input_count:], next_features), frames.group_magnitudes[t + 1])
        conditions = append_inputs(inputs[n, 2 * frame_input_count :], previous_frame_inputs)
        conditions[0] = normalize_lag(frames.pitch_lags[t])
        conditions[1] = compute_operating_point(frames.rate_parameters[t]).log_step_offset >> 2

        append_inputs(hidden[n, hidden_width:], latents)  # a skip connection to the output layer
        append_inputs(append_inputs(previous_frame_inputs, frames.group_magnitudes[t]), latents)

    apply_to_rows(layers.hidden, inputs, hidden, RELU)
    apply_to_rows(layers.output, hidden, outputs, LINEAR)
    return outputs
