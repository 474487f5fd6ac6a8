"""Fitting the model of a `MixtureQuantizer`. `vector_model` describes the file that this produces."""

import math

import numpy as np

from mixvox.arrays import Array, Float32, Float64
from mixvox.errors import MixvoxError
from mixvox.models.file import ModelFile
from mixvox.models.mixture import GaussianMixture, fit_mixture
from mixvox.models.mixture_io import get_mixture_arrays
from mixvox.models.outliers import find_outliers
from mixvox.models.regularized_fit import fit_regularized_mixture, refine_variances
from mixvox.quantizers.outlier_rows import MAX_OUTLIER_OFFSETS
from mixvox.quantizers.vector_model import KIND, MAX_DEVIATIONS, MAX_DIMENSION, MAX_VALUE, create_companded_coder
from mixvox.units import ceil_div

DISTORTION_SAMPLE_VALUES = 1 << 17  # A distortion is estimated from about this many values.

_MAX_BASIS_VALUES = 1 << 27  # This is 512 MiB of float32.
_MIXTURE_ADVANTAGE_BITS = 6  # With this many bits beyond those of a label, a mixture is better than one Gaussian.


def fit_model(vectors: Array, component_count: int, rng: np.random.Generator) -> ModelFile:
    """Return a model with at most `component_count` components for (rows, features) finite `vectors`."""
    _check_training_data(vectors, component_count)
    is_outlier = find_outliers(vectors)
    outliers, inliers = vectors[is_outlier], vectors[~is_outlier]
    bounds = np.array([inliers.min(axis=0), inliers.max(axis=0)], np.float64)
    centre = inliers.mean(axis=0, dtype=np.float64).clip(*bounds)  # Clipping makes a constant column's mean exact.
    centred = inliers - centre
    scale = math.sqrt(np.vdot(centred, centred) / centred.size) or 1.0
    rows = np.divide(centred, scale, out=centred).astype(np.float32)

    mixture = fit_regularized_mixture(rows, component_count, rng)
    companded_mixture, single_gaussian = refine_variances(mixture, rows), fit_mixture(rows, 1, max_iterations=1)
    sample_rows = rows[:: ceil_div(rows.size, DISTORTION_SAMPLE_VALUES)]
    arrays = {
        **get_mixture_arrays(mixture),
        **get_mixture_arrays(single_gaussian, "single_"),
        "companded_variances": companded_mixture.variances,
        "single_wins": _compare_with_single_gaussian(single_gaussian, companded_mixture, sample_rows),
        "centre": centre,
        "bounds": bounds,
        "anchors": _select_outlier_offsets((outliers - centre) / scale, (bounds - centre) / scale),
    }
    return ModelFile.from_arrays(KIND, arrays, spread=scale)


def _check_training_data(vectors: Array, component_count: int) -> None:
    row_count, dimension = vectors.shape
    if row_count < 2 or not 1 <= dimension <= MAX_DIMENSION:
        raise MixvoxError(f"fit needs 2 or more rows of 1 to {MAX_DIMENSION} features, not shape {vectors.shape}")
    if component_count * dimension**2 > _MAX_BASIS_VALUES:
        raise MixvoxError(
            f"a model with n_components={component_count} and {dimension} features would be over 512 MiB; "
            "use fewer components, or split the vectors"
        )
    if (peak := max(float(vectors.max()), -float(vectors.min()))) > MAX_VALUE:
        raise MixvoxError(f"the vectors contain a magnitude of {peak:g}, which is over the limit of {MAX_VALUE:g}")


def _select_outlier_offsets(outliers: Float64, bounds: Float64) -> Float64:
    """Return the distinct `outliers` with their in-range values set to zero, in decreasing order of total energy.

    Any row that has the same sentinel in the same column is then an offset plus an ordinary row. `bounds` are the
    (2, K) minima and maxima of the other rows. If there are no outliers, the result is one row of zeros.
    """
    outliers = outliers[np.abs(outliers).max(axis=1) <= MAX_DEVIATIONS]
    low, high = bounds + (bounds[1] - bounds[0]) * [[-1], [1]]  # A value just outside the bounds counts as in range.
    extreme_values = np.where((outliers < low) | (outliers > high), outliers, 0)
    offsets, counts = np.unique(extreme_values, axis=0, return_counts=True)
    selected = np.argsort(-counts * np.vecdot(offsets, offsets))[:MAX_OUTLIER_OFFSETS]
    return offsets[selected] if len(offsets) else np.zeros_like(bounds[:1])


def _compare_with_single_gaussian(single_gaussian: GaussianMixture, mixture: GaussianMixture, rows: Float32) -> Array:
    """Return, for codes of 1, 2, … bits, whether `single_gaussian` codes `rows` with less error than `mixture`.

    That can happen in short codes, where each of the mixture's components gets only a few indices.
    """

    def measure_error(model: GaussianMixture, bits: int) -> float:
        coder = create_companded_coder(model, bits)
        return float(np.square(coder.decode(coder.encode(rows)) - rows).sum())

    bit_counts = range(1, len(mixture.weights).bit_length() + _MIXTURE_ADVANTAGE_BITS)
    return np.array([measure_error(single_gaussian, bits) < measure_error(mixture, bits) for bits in bit_counts])
