"""The experiments of "Optimal parameter estimation for model-based quantization" (Ozerov and Kleijn, 2009).

A `scheme` is "AR-KLT" or "MLT-FFW". In the scenarios, CR is constrained resolution and CE is constrained entropy. Every
clip is normalised to unit power. As in the paper, the rate excludes side information and the gains are not quantised.
"""

import math
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

from mixvox.arrays import Float64
from mixvox.codecs.papers.ar_klt import ArKltCodec
from mixvox.codecs.papers.mlt import MltCodec
from mixvox.codecs.papers.model_based import GAIN_ESTIMATORS, SAMPLE_RATE
from mixvox.evaluation.baseline_codecs import Mixvox
from mixvox.evaluation.metrics import compute_snr
from mixvox.evaluation.papers.experiment_run import Experiment, ExperimentRun
from mixvox.models.file import ModelFile
from mixvox.quantizers import rate_distortion, resolution, uniform
from mixvox.quantizers.search.step import find_step_for_budget
from mixvox.training.model_based import fit_ar_klt_model, fit_mlt_model

# For each scheme, the gain of CR-MDL over ML in dB that the paper's text gives: in theory, and measured.
PUBLISHED_GAINS = {
    "AR-KLT": ("about 1", "at least 0.5 at all rates"),
    "MLT-FFW": ("about 43", "about 43 from 15 bits up"),
}
# The options `constraint` and `criterion` of each scenario.
SCENARIOS = {"CR, ML": ("resolution", "ml"), "CR, CR-MDL": ("resolution", "cr-mdl"), "CE, ML": ("entropy", "ml")}
RATES = (2, 4, 8, 12, 16)  # in bits per sample
_LSF_COMPONENT_COUNT = 32
_MIN_STEP = 2.0**-40


def list_experiments(run: ExperimentRun) -> Iterator[Experiment]:
    for scheme in PUBLISHED_GAINS:
        for scenario, (constraint, criterion) in SCENARIOS.items():
            yield f"{scheme} {scenario}", partial(_measure_curves, run, scheme, constraint, criterion)


def _get_model(run: ExperimentRun, scheme: str) -> ModelFile:
    vector_count = run.size.vector_count
    if scheme == "AR-KLT":
        return run.load_or_fit_model(
            "ar-klt", lambda: fit_ar_klt_model(run.train_clips, _LSF_COMPONENT_COUNT, vector_count)
        )
    return run.load_or_fit_model("mlt", lambda: fit_mlt_model(run.train_clips, vector_count))


@lru_cache(maxsize=1)
def _transform_test_clips(run: ExperimentRun, scheme: str) -> tuple[Float64, Float64]:
    """Return the coefficients of all non-silent test frames and their variances at unit gain, both as (frames, K)."""
    codec = (ArKltCodec if scheme == "AR-KLT" else MltCodec)(_get_model(run, scheme))
    coefficients, unit_variances = [], []
    for clip in run.test_clips:
        transform = codec.create_transform(codec.encode_transform_parameters(clip), len(clip))
        frames = transform.compute_coefficients(clip) / math.sqrt(np.mean(np.square(clip, dtype=np.float64)))
        has_signal = frames.any(axis=1)
        coefficients.append(frames[has_signal])
        unit_variances.append(np.broadcast_to(transform.unit_variances, frames.shape)[has_signal])
    return np.concatenate(coefficients), np.concatenate(unit_variances)


def _measure_curves(run: ExperimentRun, scheme: str, constraint: str, criterion: str) -> dict[str, list[float]]:
    """Return these lists, with one value for each of `RATES`.

    measured: The distortion in dB.
    theory: The distortion in dB that eq. 7 predicts.
    file: The distortion in dB of .mxv files at the same total rate, which includes their side information.
    size: The coded size divided by the ideal code length of eq. 5. It is empty for constrained resolution.
    """
    coefficients, unit_variances = _transform_test_clips(run, scheme)
    gains = GAIN_ESTIMATORS[criterion](coefficients / np.sqrt(unit_variances))
    deviations = gains[:, None] * np.sqrt(unit_variances)
    variances = deviations**2
    if constraint == "entropy":
        intercept = rate_distortion.compute_entropy_intercept(coefficients, variances)
    else:
        intercept = rate_distortion.compute_resolution_intercept(coefficients, variances)

    curves: dict[str, list[float]] = {"measured": [], "theory": [], "file": [], "size": []}
    for rate in RATES:
        predicted, bits_per_frame = rate_distortion.predict_distortion(rate, intercept), rate * coefficients.shape[1]
        if constraint == "entropy":
            encode_at_step = partial(uniform.encode, coefficients, deviations)
            byte_budget = bits_per_frame * len(coefficients) // 8
            initial_step = math.sqrt(12 * predicted)  # A uniform quantiser's distortion is step² / 12.
            step, data = find_step_for_budget(encode_at_step, byte_budget, initial_step, _MIN_STEP, coefficients.size)
            decoded = uniform.decode(data, deviations, step)
            curves["size"].append(8 * len(data) / rate_distortion.compute_code_length(decoded, variances, step))
            predicted = rate_distortion.predict_distortion(8 * len(data) / coefficients.size, intercept)
        else:
            data = resolution.encode(coefficients, unit_variances, gains, bits_per_frame)
            decoded = resolution.decode(data, unit_variances, gains, bits_per_frame)
        curves["measured"].append(10 * math.log10(np.mean(np.square(decoded - coefficients))))
        curves["theory"].append(10 * math.log10(predicted))
        curves["file"].append(_measure_file_distortion(run, scheme, rate, constraint=constraint, criterion=criterion))
    return curves


def _measure_file_distortion(run: ExperimentRun, scheme: str, bits_per_sample: int, **options: Any) -> float:
    """Return the distortion in dB of the test clips, each coded as a .mxv file with the codec `options`."""
    codec = Mixvox(SAMPLE_RATE, bits_per_sample * SAMPLE_RATE / 1000, model=_get_model(run, scheme), **options)
    distortions = [10 ** (-compute_snr(clip, codec.run_round_trip(clip)[0]) / 10) for clip in run.test_clips]
    return 10 * math.log10(np.average(distortions, weights=[len(clip) for clip in run.test_clips]))
