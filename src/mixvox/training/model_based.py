"""Training for `ar-klt` and `mlt`. Both take clips at the codecs' sample rate of 8 kHz."""

from collections.abc import Iterable

import numpy as np

from mixvox.arrays import Float32
from mixvox.codecs.papers import ar_klt, mlt
from mixvox.codecs.papers.model_based import MIN_VARIANCE
from mixvox.dsp.mdct import compute_signal_mdct
from mixvox.errors import MixvoxError
from mixvox.models.file import ModelFile
from mixvox.models.gain import ml_gain
from mixvox.models.mixture import fit_mixture
from mixvox.models.regularized_fit import refine_variances
from mixvox.training.mixture_arrays import get_stored_arrays
from mixvox.training.sampling import sample_rows

_LSF_VARIANCE_FLOOR = 1e-3  # as a fraction of the mean variance
_WEIGHTING_ITERATION_COUNT = 10
# The minimum weighting, as a fraction of the median. Resampling leaves the highest bins of the training clips empty,
# but other recordings may have energy there.
_WEIGHTING_FLOOR = 0.1


def fit_ar_klt_model(clips: Iterable[Float32], component_count: int, max_vector_count: int, seed: int = 0) -> ModelFile:
    """Return an `ar-klt` model, which is the mixture that quantises line spectral frequencies."""
    allowed = ar_klt.COMPONENT_COUNT_RANGE
    if component_count not in allowed:
        raise MixvoxError(f"the number of components must be from {allowed[0]} to {allowed[-1]}, got {component_count}")
    lsf = sample_rows(((ar_klt.estimate_block_lsf(clip), 1) for clip in clips), max_vector_count, seed)
    mixture = fit_mixture(
        lsf, component_count, variance_floor=_LSF_VARIANCE_FLOOR, prior_row_count=ar_klt.AR_ORDER, seed=seed
    )
    return ModelFile.from_arrays("ar-klt", get_stored_arrays(refine_variances(mixture, lsf)))


def fit_mlt_model(clips: Iterable[Float32], max_vector_count: int, seed: int = 0) -> ModelFile:
    """Return an `mlt` model, which is the maximum-likelihood frequency weighting.

    The weighting and the gains of the non-silent frames are estimated alternately.
    """
    spectrograms = (compute_signal_mdct(clip, mlt.HOP_LENGTH) for clip in clips)
    batches = ((spectrogram[spectrogram.any(axis=1)], 1) for spectrogram in spectrograms)
    frames = sample_rows(batches, max_vector_count, seed).astype(np.float64)
    weighting = np.ones(mlt.HOP_LENGTH)
    for _ in range(_WEIGHTING_ITERATION_COUNT):
        gains = ml_gain(frames / np.sqrt(weighting))
        weighting = np.mean(np.square(frames / gains[:, None]), axis=0)
        weighting /= weighting.mean()
        weighting = np.maximum(weighting, max(_WEIGHTING_FLOOR * np.median(weighting), MIN_VARIANCE))
    return ModelFile.from_arrays("mlt", {"weighting": weighting})
