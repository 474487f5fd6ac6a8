"""The experiments of "Waveform quantization of speech using Gaussian mixture models" (Samuelsson, 2004).

A `covariance` is "full" for the codec `gmm`, or "AR" for `ar-gmm`.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
from scipy.special import logsumexp

from mixvox.arrays import Float32
from mixvox.codecs.papers.gmm import ArGmmCodec, GmmCodec, GmmSettings
from mixvox.codecs.papers.model_based import SAMPLE_RATE
from mixvox.dsp.amplitude_warping import warp_spectrum
from mixvox.errors import MixvoxError
from mixvox.evaluation.baseline_codecs import AmrNb
from mixvox.evaluation.metrics import compute_raw_pesq, compute_snr
from mixvox.evaluation.papers.experiment_run import Experiment, ExperimentRun
from mixvox.models.file import ModelFile
from mixvox.quantizers.high_rate import compute_distortion_bounds
from mixvox.training import gmm
from mixvox.training.job import Metric

# The raw PESQ scores of Table 1 at 1, 2 and 3 bits per sample, by covariance and number of components.
PUBLISHED_TABLE_1 = {
    ("full", 8): (3.2, 3.9, 4.3),
    ("full", 16): (3.4, 4.0, 4.3),
    ("full", 32): (3.4, 4.1, 4.4),
    ("full", 64): (3.5, 4.2, 4.4),
    ("AR", 64): (2.9, 3.9, 4.3),
    ("AR", 128): (3.0, 4.0, 4.3),
    ("AR", 256): (3.0, 4.0, 4.3),
    ("AR", 512): (3.2, 4.1, 4.3),
}
# The raw PESQ scores in the text of sections 2.4 and 4. The labels are also keys of results.json.
PUBLISHED_SCORES = {
    "Raw vectors, 2 bits a sample": 3.1,
    "Shape-gain, 2 bits a sample": 3.6,
    "SAW and its inverse alone": 4.4,
    "Shape-gain and SAW, 12.2 kb/s": 4.1,
    "GSM EFR, 12.2 kb/s": 4.1,
}

_DIMENSIONS = {"full": 32, "AR": 128}
_AR_ORDER = 16
_SAW_EXPONENT = 0.5
_EFR_BITRATE = 12.2  # kb/s
_FIGURE_1_BITS_PER_SAMPLE = 4
_BOUND_SAMPLE_COUNT = 4000  # for the Monte Carlo estimate in the distortion bounds

# The keys of these two tables are part of the names of the saved models.
_PREPROCESSING_SETTINGS: dict[str, dict[str, Any]] = {
    "raw": {"saw": False, "shape_gain": False, "allocation": "high-rate"},
    "shape-gain": {"saw": False},
    "saw": {},
}
_TUNING_METRICS: dict[str, Metric] = {"raw_pesq": compute_raw_pesq, "snr": compute_snr}


def list_experiments(run: ExperimentRun) -> Iterator[Experiment]:
    for covariance, component_count in PUBLISHED_TABLE_1:
        measure_row = partial(_measure_pesq, run, covariance, component_count, "saw", 1, 2, 3)
        yield f"table 1 {covariance} {component_count}", measure_row
    measurements = (
        partial(_measure_pesq, run, "full", 64, "raw", 2),
        partial(_measure_pesq, run, "full", 64, "shape-gain", 2),
        lambda: [_compute_mean_pesq(run, _warp_and_unwarp)],
        partial(_measure_pesq, run, "full", 64, "saw", 1000 * _EFR_BITRATE / SAMPLE_RATE),
        partial(_measure_efr_pesq, run),
    )
    yield from zip(PUBLISHED_SCORES, measurements, strict=True)
    for covariance, component_count in PUBLISHED_TABLE_1:
        measure_point = partial(_measure_figure_1_point, run, covariance, component_count)
        yield f"figure 1 {covariance} {component_count}", measure_point


@lru_cache(maxsize=1)
def _draw_training_vectors(run: ExperimentRun, settings: GmmSettings) -> Float32:
    return gmm.draw_vectors(run.train_clips, settings, run.size.vector_count)


def _get_model(
    run: ExperimentRun, covariance: str, component_count: int, preprocessing: str, metric_name: str
) -> ModelFile:
    def fit_model() -> ModelFile:
        settings = GmmSettings(SAMPLE_RATE, _DIMENSIONS[covariance], **_PREPROCESSING_SETTINGS[preprocessing])
        vectors, iteration_count = _draw_training_vectors(run, settings), run.size.iteration_count
        if covariance == "full":
            model = gmm.fit_gmm_model(vectors, settings, component_count, iteration_count)
        else:
            model = gmm.fit_ar_gmm_model(vectors, settings, component_count, _AR_ORDER, iteration_count)
        if not run.tuning_clips:
            return model
        return gmm.tune_compander_width(model, run.tuning_clips, _TUNING_METRICS[metric_name])

    return run.load_or_fit_model(f"{covariance}-{component_count}-{preprocessing}-{metric_name}".lower(), fit_model)


def _measure_pesq(
    run: ExperimentRun, covariance: str, component_count: int, preprocessing: str, *bits_per_sample: float
) -> list[float]:
    """Return the mean raw PESQ of one model at each rate in `bits_per_sample`."""
    model = _get_model(run, covariance, component_count, preprocessing, "raw_pesq")
    return [gmm.compute_mean_score(model, run.test_clips, compute_raw_pesq, rate) for rate in bits_per_sample]


def _compute_mean_pesq(run: ExperimentRun, process_clip: Callable[[Float32], Float32]) -> float:
    return float(np.nanmean([compute_raw_pesq(clip, process_clip(clip)) for clip in run.test_clips]))


def _warp_and_unwarp(clip: Float32) -> Float32:
    return warp_spectrum(warp_spectrum(clip / np.abs(clip).max(), _SAW_EXPONENT), 1 / _SAW_EXPONENT)


def _measure_efr_pesq(run: ExperimentRun) -> list[float] | None:
    """Return the mean raw PESQ of GSM EFR, or None if its library is not installed."""
    try:
        efr = AmrNb(SAMPLE_RATE, _EFR_BITRATE)
    except MixvoxError:
        return None
    return [_compute_mean_pesq(run, lambda clip: efr.run_round_trip(clip)[0])]


def _measure_figure_1_point(run: ExperimentRun, covariance: str, component_count: int) -> dict[str, float]:
    """Return a model's parameter count, and the median clip's SNR in dB as measured and by the bounds of eq. 12.

    The paper averages over all its speech, but a single unlikely vector can dominate that mean.
    """
    model, dimension = _get_model(run, covariance, component_count, "raw", "snr"), _DIMENSIONS[covariance]
    codec = (GmmCodec if covariance == "full" else ArGmmCodec)(model)

    def compute_log_distortion(vectors: Float32) -> float:
        """Return the logarithm of the factor of eq. 12 that depends on the data."""
        log_densities = codec.mixture.compute_log_density(vectors)
        return float(logsumexp(-2 / (dimension + 2) * log_densities, b=1 / len(vectors)))

    clip_vectors = [gmm.draw_vectors([clip], codec.settings, len(clip)) for clip in run.test_clips]  # at unit power
    median_vectors = sorted(clip_vectors, key=compute_log_distortion)[len(clip_vectors) // 2]
    bits_per_vector = _FIGURE_1_BITS_PER_SAMPLE * dimension
    bounds = compute_distortion_bounds(codec.mixture, median_vectors, bits_per_vector, sample_count=_BOUND_SAMPLE_COUNT)
    snrs = [gmm.compute_mean_score(model, [clip], compute_snr, _FIGURE_1_BITS_PER_SAMPLE) for clip in run.test_clips]
    # Beside its weight, a component has a mean and a symmetric matrix, or a filter and an excitation variance.
    density_parameter_count = dimension + dimension * (dimension + 1) // 2 if covariance == "full" else _AR_ORDER + 1
    return {
        "parameters": component_count * (1 + density_parameter_count),
        "measured": float(np.median(snrs)),
        "random": -10 * math.log10(bounds.random),
        "spherical": -10 * math.log10(bounds.spherical),
    }
