"""Training for `gmm` and `ar-gmm`: draw vectors from recordings, fit a mixture to them, and tune the compander."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from mixvox.arrays import Float32, Float64
from mixvox.codecs.base import RateTarget
from mixvox.codecs.papers import analysis, gmm
from mixvox.codecs.papers.gmm import DEFAULT_BITS_PER_SAMPLE, GmmSettings
from mixvox.codecs.registry import load_mono_codec
from mixvox.errors import MixvoxError
from mixvox.models.ar_kmeans import fit_ar_mixture
from mixvox.models.file import ModelFile
from mixvox.models.mixture import fit_mixture
from mixvox.training.job import Metric, ProgressCallback
from mixvox.training.mixture_arrays import get_stored_arrays
from mixvox.training.sampling import sample_rows
from mixvox.units import ceil_div

_MAX_BLOCK_SECONDS = 15  # This is the longest block of a file. Each block is normalised by its own level.
_CANDIDATE_COMPANDER_WIDTHS = (1.45, 1.6, 1.75, 1.9, 2.1, 2.4)  # values of the paper's c_c
# The minimum variance, as a fraction of the mean. Without shape-gain it is lower, because pauses keep their low level.
_SHAPE_VARIANCE_FLOOR, _RAW_VARIANCE_FLOOR = 1e-4, 1e-7


def _ignore_progress(completed: int, total: int, note: str) -> None:
    pass


def split_into_blocks(clip: Float32, sample_rate: int) -> list[Float32]:
    """Return `clip` in parts of equal length, none of them longer than a block of a file."""
    return np.array_split(clip, ceil_div(len(clip), _MAX_BLOCK_SECONDS * sample_rate))


def extract_loudest_block(clip: Float32, sample_rate: int) -> Float32:
    """Return a copy of the block with the highest variance, so that the rest of `clip` can be freed."""
    return max(split_into_blocks(clip, sample_rate), key=lambda block: block.std()).copy()


def draw_vectors(clips: Iterable[Float32], settings: GmmSettings, max_vector_count: int, seed: int = 0) -> Float32:
    """Return up to `max_vector_count` input vectors of the quantiser, drawn from `clips` of any total length.

    With shape-gain, a shape is drawn in proportion to its amplitude. Otherwise pauses would occupy components that
    speech needs.
    """
    warping = settings.get_warping(DEFAULT_BITS_PER_SAMPLE)

    def compute_weighted_vectors(block: Float32) -> tuple[Float64, Float64 | float]:
        vectors, _ = analysis.warp_to_vectors(block, warping, settings.dimension, settings.shape_gain)
        if not settings.shape_gain:
            return vectors, 1
        gain_indices, shapes = analysis.separate_gains(vectors, gmm.compute_gain_table(warping.exponent))
        return shapes, gmm.compute_gain_table(exponent=1)[gain_indices]

    blocks = (block for clip in clips for block in split_into_blocks(clip, settings.sample_rate))
    with np.errstate(divide="ignore"):  # A silent vector has a weight of 0, and is never drawn.
        return sample_rows(map(compute_weighted_vectors, blocks), max_vector_count, seed)


def check_model_limits(settings: GmmSettings, component_count: int, order: int | None = None) -> None:
    """Raise `MixvoxError` if a model file cannot hold a model of this size, so that training fails before it starts."""
    limits = [
        ("sample rate", settings.sample_rate, gmm.SAMPLE_RATE_RANGE),
        ("dimension", settings.dimension, gmm.DIMENSION_RANGE),
        ("number of components", component_count, gmm.COMPONENT_COUNT_RANGE),
        ("dimension times the components", settings.dimension * component_count, range(1, gmm.MAX_VARIANCE_COUNT + 1)),
        ("order", order or 1, gmm.ORDER_RANGE[: settings.dimension - 1]),
    ]
    for name, value, allowed in limits:
        if value not in allowed:
            parity = "even and " if allowed.step == 2 else ""
            raise MixvoxError(f"the {name} must be {parity}from {allowed[0]} to {allowed[-1]}, got {value}")


def fit_gmm_model(
    vectors: Float32,
    settings: GmmSettings,
    component_count: int,
    iteration_count: int,
    seed: int = 0,
    report_progress: ProgressCallback = _ignore_progress,
) -> ModelFile:
    """Return a `gmm` model, fitted by EM to the `vectors` that `draw_vectors` returned for the same `settings`."""
    iterations = count(1)

    def report_iteration(log_likelihood: float) -> None:
        report_progress(next(iterations), iteration_count, f"log likelihood {log_likelihood:.3f}")

    mixture = fit_mixture(
        vectors,
        component_count,
        max_iterations=iteration_count,
        tolerance=0,
        variance_floor=_get_variance_floor(settings),
        prior_row_count=settings.dimension if settings.shape_gain else 0,
        seed=seed,
        on_iteration=report_iteration,
    )
    return ModelFile.from_arrays("gmm", get_stored_arrays(mixture), **settings.to_stored_settings())


def fit_ar_gmm_model(
    vectors: Float32,
    settings: GmmSettings,
    component_count: int,
    order: int,
    iteration_count: int,
    seed: int = 0,
    report_progress: ProgressCallback = _ignore_progress,
) -> ModelFile:
    """Return an `ar-gmm` model, fitted by k-means to the `vectors` that `draw_vectors` returned for `settings`."""
    iterations = count(1)

    def report_iteration(distortion: float) -> None:
        report_progress(next(iterations), iteration_count, f"Itakura-Saito distortion {distortion:.4f}")

    mixture = fit_ar_mixture(
        vectors,
        component_count,
        order,
        iteration_count=iteration_count,
        noise_floor=_get_variance_floor(settings),
        seed=seed,
        on_iteration=report_iteration,
    )
    return ModelFile.from_arrays("ar-gmm", get_stored_arrays(mixture), **settings.to_stored_settings())


def _get_variance_floor(settings: GmmSettings) -> float:
    return _SHAPE_VARIANCE_FLOOR if settings.shape_gain else _RAW_VARIANCE_FLOOR


def compute_mean_score(
    model: ModelFile, clips: Sequence[Float32], metric: Metric, bits_per_sample: float = DEFAULT_BITS_PER_SAMPLE
) -> float:
    """Encode and decode `clips` with `model`, and return the mean of their finite scores, or NaN if there is none."""
    codec, sample_rate = load_mono_codec(model), GmmSettings.from_model(model).sample_rate
    target = RateTarget(bitrate=bits_per_sample * sample_rate / 1000)
    scores = [
        metric(clip, codec.decode(codec.encode(clip, sample_rate, target), len(clip), sample_rate)) for clip in clips
    ]
    return float(np.mean([score for score in scores if np.isfinite(score)] or np.nan))


def tune_compander_width(
    model: ModelFile, clips: Sequence[Float32], metric: Metric, report_progress: ProgressCallback = _ignore_progress
) -> ModelFile:
    """Return `model` with the compander width that scores best at 2 bits per sample, as in Samuelsson's section 4."""
    scores = []
    for width in _CANDIDATE_COMPANDER_WIDTHS:
        scores.append(compute_mean_score(_replace_compander_width(model, width), clips, metric))
        report_progress(len(scores), len(_CANDIDATE_COMPANDER_WIDTHS), f"width {width} scores {scores[-1]:.3f}")
    if np.isnan(scores).all():
        raise MixvoxError(f"cannot tune the compander width: the metric is undefined on all {len(clips)} tuning clips")
    return _replace_compander_width(model, _CANDIDATE_COMPANDER_WIDTHS[np.nanargmax(scores)])


def _replace_compander_width(model: ModelFile, width: float) -> ModelFile:
    settings = replace(GmmSettings.from_model(model), compander_width=width)
    return ModelFile.from_arrays(model.kind, model.arrays, **settings.to_stored_settings())
