"""The constants of the default codec and the shapes of its networks, which the encoder, decoder and training share.

Logarithms are to base 2. A log step or log magnitude is that of an amplitude relative to the frame's reference level.
Q8 is the fixed-point format of the networks' values, in which the integer 256 represents 1.
A *hop* is the number of samples between two MDCT frames, and `hops` is a signal with one row of that many samples.

Normative (bit-exact).
"""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

MODEL_KIND = "adaptive-2"

# The networks code the *core band*, which is the spectrum up to 8 kHz at any sample rate.
SAMPLE_RATE = 16000  # the rate at which the core band is the whole spectrum
BIN_COUNT = 320  # the core band's MDCT bins, and the hop at SAMPLE_RATE: bins are 25 Hz wide and frames 20 ms apart
GROUP_SIZE = 16  # bins that share one flag, which marks the group as *significant* if any of its indices is not 0
GROUP_COUNT = BIN_COUNT // GROUP_SIZE
PREDICTED_GROUPS = 4  # the groups under 1.6 kHz, in which each index is coded around a predicted mean
REFINED_GROUPS = 10  # the groups under 4 kHz, on which the refinement network runs
SOURCE_BINS = 160  # the bins under 4 kHz, from which the harmonic excitation is derived
SLICE_FRAMES = 64  # frames in a *slice*, which is parsed independently: the entropy models are reset at its start

# A *spectral curve* is interpolated linearly between its values at these bins, which are spaced like auditory filters.
KNOTS = tuple(accumulate([2] * 4 + [4] * 8 + [8] * 7 + [16] * 10 + [32] * 2, initial=0))
KNOT_COUNT = len(KNOTS)
GAIN_KNOT_COUNT = 9  # the knots of a temporal gain, which are spaced evenly over a frame's window of two hops

# A pitch lag is a period in samples at SAMPLE_RATE. The range is from 500 Hz down to 56 Hz.
MIN_LAG = 32
LAG_BITS = 8
INITIAL_LAG = 112  # the lag that is assumed before a slice
MAX_LAG_DELTA = 14  # the encoder codes a lag as an absolute value if it changes by more; not normative

LOG_STEP_LIMITS = -14, 6  # the minimum and maximum log step that the hyper-decoder may choose
INITIAL_LOG_MAGNITUDE = -6  # the log magnitude that is assumed for every bin before a slice
INITIAL_PRIOR_PASSES = 4  # a slice's first latents are coded in this many parts, each conditioned on the earlier parts
LATENT_SHAPE_INDEX = 2  # the shape parameter of the latents' distribution, as in `entropy.tables`
# A running average gives the newest frame the weight 2^−shift.
LATENT_AVERAGE_SHIFT = 3
MAGNITUDE_AVERAGE_SHIFT = 2


class Widths(NamedTuple):
    """The networks' sizes. Each model file stores its own, so a larger model needs no new decoder."""

    latent_count: int = 32
    analysis: int = 256
    initial_prior: int = 96
    hyper_hidden: int = 256  # the hyper-decoder's first hidden layer
    hyper_features: int = 192  # its second, whose outputs the context model and the synthesis network also read
    frame_context: int = 128
    bin_context: int = 24
    synthesis: int = 160
    refinement: int = 16

    def to_settings(self) -> dict[str, int]:
        """Return the widths under the names that a model file stores."""
        return {SETTING_NAMES[field]: width for field, width in self._asdict().items()}


# For each field of `Widths`, the name of the setting that stores it. The stored names can never change.
SETTING_NAMES = {
    "latent_count": "side",
    "analysis": "analysis",
    "initial_prior": "start",
    "hyper_hidden": "trunk_in",
    "hyper_features": "trunk",
    "frame_context": "context",
    "bin_context": "bin_context",
    "synthesis": "synthesis",
    "refinement": "refinement",
}

# The spectral curves that the frame context network outputs, in order, with KNOT_COUNT values each.
CONTEXT_CURVES = "log_scale", "comb_strength", "context_feature", "prediction_feature"
# Those of the synthesis network: first for refinement and noise filling, then for the post-filter.
REFINEMENT_CURVES = (
    "noise_level",
    "noise_comb_strength",
    "voicing",
    "source_weight",
    "magnitude_correction",
    "neighbour_weight_1",
    "neighbour_weight_2",
)
POST_FILTER_CURVES = "target_level", "narrow_weight", "wide_weight", "contrast"

# A *bin network* runs on each bin with the same weights, like a convolution over frequency. It is two of the
# group layers of `kernels.integer_layers`. It reads from *planes*, which are rows of one feature for every bin, with a
# margin of zeros at each end. Those that are not named after a curve or a magnitude are:
#   comb                    a cosine whose peaks are the harmonics of the pitch lag
#   detuning                the signed distance from the nearest harmonic to the bin
#   position                the bin's position among KNOTS
#   even_sum                the log of the sum of the magnitudes of the group's even indices
#   log_step_reduction      how far the log step is below the one that the hyper-decoder chose
#   significant_neighbours  how many of the two adjacent groups are significant
PLANE_MARGIN = GROUP_SIZE
PLANE_SIZE = BIN_COUNT + 2 * PLANE_MARGIN

# A bin network's inputs, in order. Each *tap* is the name of a plane and an offset in bins from the current bin.
type Taps = tuple[tuple[str, int], ...]


def _build_taps(**offsets_by_plane: Iterable[int]) -> Taps:
    return tuple((plane, offset) for plane, offsets in offsets_by_plane.items() for offset in offsets)


_SAME_BIN = (0,)

# The context networks give an index's log scale and shape. Even bins are coded first, so only the network for odd bins
# reads the current frame's indices.
_COMMON_CONTEXT_TAPS = _build_taps(
    previous_magnitude=range(-2, 3),
    average_magnitude=range(-1, 2),
    comb=_SAME_BIN,
    log_scale=_SAME_BIN,
    context_feature=_SAME_BIN,
    log_step_reduction=_SAME_BIN,
    position=_SAME_BIN,
    significant_neighbours=_SAME_BIN,
)
CONTEXT_TAPS = {
    "even": _COMMON_CONTEXT_TAPS,
    "odd": _COMMON_CONTEXT_TAPS + _build_taps(even_magnitude=(-3, -1, 1, 3), even_sum=_SAME_BIN),
}

# An index's mean is a linear prediction from the signed indices at MEAN_TAPS. The prediction coefficients are called
# *gates*, and the gate networks compute them from GATE_TAPS.
_COMMON_GATE_TAPS = _build_taps(
    previous_magnitude=range(-2, 3),
    log_scale=_SAME_BIN,
    position=_SAME_BIN,
    prediction_feature=_SAME_BIN,
    detuning=_SAME_BIN,
    previous_detuning=_SAME_BIN,
    log_step_change=_SAME_BIN,
)
GATE_TAPS = {"even": _COMMON_GATE_TAPS, "odd": _COMMON_GATE_TAPS + _build_taps(even_magnitude=(-1, 1))}
_COMMON_MEAN_TAPS = _build_taps(previous_indices=range(-3, 4))
MEAN_TAPS = {"even": _COMMON_MEAN_TAPS, "odd": _COMMON_MEAN_TAPS + _build_taps(indices=(-3, -1, 1, 3))}

# The refinement network runs on even bins only, and its outputs serve both that bin and the odd bin above it.
REFINEMENT_TAPS = _build_taps(
    magnitude=range(-2, 4),
    previous_magnitude=range(-1, 3),
    comb=(0, 1),
    magnitude_correction=_SAME_BIN,
    noise_level=_SAME_BIN,
    position=_SAME_BIN,
)

# The names of the input planes, in the order in which the kernels lay them out.
CONTEXT_PLANES = tuple(dict(CONTEXT_TAPS["odd"] + _COMMON_GATE_TAPS))
REFINEMENT_PLANES = tuple(dict(REFINEMENT_TAPS))

# The sizes of the analysis network's inputs and outputs. Only the encoder runs it, but every model file holds it.
TIME_FEATURE_COUNT = 32
FEATURE_COUNT = KNOT_COUNT + BIN_COUNT + TIME_FEATURE_COUNT + GROUP_COUNT + 2  # the last 2 are the lag and its delta
ROUNDING_WEIGHT_COUNT = 6

# The numbers of scalar inputs, such as the rate conditioning, that follow each network's vector inputs.
ANALYSIS_CONDITION_COUNT = 4  # rate, bandwidth, inactivity and slice start
INITIAL_PRIOR_CONDITION_COUNT = 2
HYPER_DECODER_CONDITION_COUNT = 4
FRAME_CONTEXT_CONDITION_COUNT = 4
SYNTHESIS_CONDITION_COUNT = 2

LAG_PARAMETER_COUNT = 2  # the hyper-decoder's outputs that give the pitch lag's distribution


def compute_layer_shapes(widths: Widths) -> Mapping[str, tuple[int, int]]:
    """Return each layer's (input count, output count), by the name of its tensor in a model file."""
    latents, analysis, features = widths.latent_count, widths.analysis, widths.hyper_features
    synthesis_outputs = len(REFINEMENT_CURVES + POST_FILTER_CURVES) * KNOT_COUNT + 2 * GAIN_KNOT_COUNT
    shapes = {
        # The analysis network.
        "analysis_in": (FEATURE_COUNT, analysis),
        "analysis_context": (3 * analysis, analysis),
        "analysis_rated": (analysis + ANALYSIS_CONDITION_COUNT, analysis),
        "analysis_out": (analysis + KNOT_COUNT, latents + KNOT_COUNT + ROUNDING_WEIGHT_COUNT),
        # The initial prior.
        "start_in": (latents + INITIAL_PRIOR_CONDITION_COUNT, widths.initial_prior),
        "start_out": (widths.initial_prior, 2 * latents),
        # The hyper-decoder.
        "trunk_in": (4 * latents + HYPER_DECODER_CONDITION_COUNT, widths.hyper_hidden),
        "trunk": (widths.hyper_hidden, features),
        "trunk_out": (features + latents, KNOT_COUNT + LAG_PARAMETER_COUNT + 2 * latents),
        # The frame context network.
        "context_in": (features + GROUP_COUNT + FRAME_CONTEXT_CONDITION_COUNT, widths.frame_context),
        "context_out": (widths.frame_context, len(CONTEXT_CURVES) * KNOT_COUNT + 2 * GROUP_COUNT),
        # The synthesis network reads the group magnitudes of the previous, the current and the next frame.
        "synthesis_in": (2 * features + 3 * GROUP_COUNT + latents + SYNTHESIS_CONDITION_COUNT, widths.synthesis),
        "synthesis_out": (widths.synthesis + latents, synthesis_outputs),
        # The refinement network has two outputs for each bin of a pair.
        "refinement_in": (len(REFINEMENT_TAPS), widths.refinement),
        "refinement_out": (widths.refinement, 4),
    }
    # The context networks output a log scale and a shape. The gate networks output gates and a log scale correction.
    for parity, taps in CONTEXT_TAPS.items():
        shapes[f"{parity}_in"] = len(taps), widths.bin_context
        shapes[f"{parity}_out"] = widths.bin_context, 2
        shapes[f"{parity}_gates_in"] = len(GATE_TAPS[parity]), widths.bin_context
        shapes[f"{parity}_gates_out"] = widths.bin_context, len(MEAN_TAPS[parity]) + 1
    return shapes
