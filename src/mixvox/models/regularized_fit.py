"""Fitting a mixture to arbitrary data, with regularisation that is tuned on hold-out rows which EM does not see.

When there are few rows for the dimension, a sample covariance overestimates its large eigenvalues and underestimates
its small ones. A quantiser then allocates no bits to directions in which new vectors do vary.
"""

import math
from dataclasses import replace

import numpy as np

from mixvox.arrays import Array, Int64
from mixvox.models.gain import estimate_cr_mdl_variances
from mixvox.models.mixture import GaussianMixture, fit_mixture
from mixvox.units import ceil_div

_MAX_TRAINING_ROWS = 200_000
_HOLDOUT_DIVISOR, _MAX_HOLDOUT_ROWS = 10, 4000  # One distinct row in ten is held out, up to the maximum.
_MIN_ROWS_PER_COMPONENT = 8
_SHRINKAGE_STRENGTHS = (2, 1 / 2, 1 / 8, 1 / 32, 1 / 128)  # Each is the prior's weight, in rows per dimension.
_EM_TOLERANCE = 3e-4  # The unit is nats per dimension. It is loose, because EM runs once for each shrinkage strength.
_MIN_VARIANCE_RATIO = 1e-9  # The ratio is to the mixture's largest variance.
_MAX_DUPLICATE_FRACTION = 1 / 50  # The duplicates of one row count as at most this fraction of all rows.

# A training set is small if it has fewer distinct rows than either of these limits. Its variances are then inflated.
_SMALL_SET_ROWS, _SMALL_SET_ROWS_PER_DIMENSION = 64, 8
_DOUBLING_ROW_COUNT = 12  # The inflation factor is 2 at this number of distinct rows.
_MAX_INFLATION = 2.5
_MIN_POOLED_VALUES = 24  # The smallest variance of a small set is an average over at least this many hold-out values.


def fit_regularized_mixture(vectors: Array, max_component_count: int, rng: np.random.Generator) -> GaussianMixture:
    """Fit a mixture to two or more (rows, K) `vectors`. Each component's variances are in decreasing order.

    The duplicates of a row give no evidence about new rows, so they are held out together. A row whose frequency is at
    least half of a component's average weight becomes a point mass: a component of minimal variance.
    """
    sample = vectors[rng.permutation(len(vectors))[:_MAX_TRAINING_ROWS]]
    row_indices, counts = _find_distinct_rows(sample)
    distinct_count = len(row_indices)

    # Frequent rows become point masses and count once in EM. The weight of any other duplicated row is limited.
    frequent = np.argsort(-counts, kind="stable")[: max_component_count - 1]
    frequent = frequent[counts[frequent] >= max(len(sample) / (2 * max_component_count), _MIN_ROWS_PER_COMPONENT)]
    points, point_weights = sample[row_indices[frequent]], counts[frequent] / len(sample)
    counts[frequent] = 1
    counts = np.minimum(counts, math.ceil(_MAX_DUPLICATE_FRACTION * counts.sum()))

    # The rows were shuffled, so the first distinct ones are a random sample to hold out.
    holdout_count = min(ceil_div(distinct_count, _HOLDOUT_DIVISOR), _MAX_HOLDOUT_ROWS)
    holdout, training = slice(holdout_count), slice(holdout_count if distinct_count > 1 else 0, None)
    holdout_rows, training_rows = (sample[row_indices[split].repeat(counts[split])] for split in (holdout, training))
    supported_component_count = len(row_indices[training]) // _MIN_ROWS_PER_COMPONENT
    component_count = max(1, min(max_component_count - len(points), supported_component_count))
    mixture = _fit_with_best_shrinkage(training_rows, holdout_rows, component_count, counts[training].mean(), rng)
    if _is_small_set(distinct_count, vectors.shape[1]):
        mixture = _inflate_variances(mixture, distinct_count, holdout_count)
    return _add_point_masses(mixture, points, point_weights) if len(points) else mixture


def refine_variances(mixture: GaussianMixture, vectors: Array) -> GaussianMixture:
    """Return `mixture` with the CR-MDL variances of `vectors`, which suit companded quantisers.

    Ozerov and Kleijn propose this as further work. A component with fewer than two distinct rows per dimension is
    unchanged, because its rows underestimate its variances.
    """
    row_indices, _ = _find_distinct_rows(vectors)
    if _is_small_set(len(row_indices), vectors.shape[1]):
        return mixture
    labels, variances = mixture.compute_log_joint(vectors).argmax(axis=1), mixture.variances.copy()
    for m in np.flatnonzero(np.bincount(labels[row_indices]) >= max(2 * vectors.shape[1], _MIN_ROWS_PER_COMPONENT)):
        variances[m] = estimate_cr_mdl_variances((vectors[labels == m] - mixture.means[m]) @ mixture.bases[m].T)
    return replace(mixture, variances=np.maximum(variances, _MIN_VARIANCE_RATIO * mixture.variances.max()))


def _find_distinct_rows(vectors: Array) -> tuple[Int64, Int64]:
    """Return the index of the first occurrence of each distinct row, in increasing order, and the row's count."""
    row_bytes = np.ascontiguousarray(vectors).view((np.void, vectors.itemsize * vectors.shape[1]))
    _, row_indices, counts = np.unique(row_bytes[:, 0], return_index=True, return_counts=True)
    order = row_indices.argsort()
    return row_indices[order], counts[order]


def _is_small_set(distinct_count: int, dimension: int) -> bool:
    return distinct_count < max(_SMALL_SET_ROWS, _SMALL_SET_ROWS_PER_DIMENSION * dimension)


def _fit_with_best_shrinkage(
    rows: Array, holdout_rows: Array, component_count: int, mean_multiplicity: float, rng: np.random.Generator
) -> GaussianMixture:
    """Shrink the covariances towards their mean, and reduce the shrinkage for as long as the hold-out likelihood rises.

    `mean_multiplicity` is the mean number of times that a distinct row occurs in `rows`.
    """
    mixture, prior_covariance = None, None
    best_mixture, best_log_likelihood = None, -math.inf
    for strength in _SHRINKAGE_STRENGTHS:
        mixture = fit_mixture(
            rows,
            component_count,
            tolerance=_EM_TOLERANCE,
            prior_row_count=strength * rows.shape[1] * mean_multiplicity,
            prior_covariance=prior_covariance,
            initial_mixture=mixture,
            seed=rng,
        )
        calibrated = _calibrate_variances(mixture, holdout_rows)
        log_likelihood = calibrated.compute_log_density(holdout_rows).mean()
        if best_mixture is not None and log_likelihood < best_log_likelihood:
            return best_mixture
        best_mixture, best_log_likelihood = calibrated, log_likelihood
        prior_covariance = np.tensordot(mixture.weights, mixture.compute_covariances(), 1)
    return calibrated


def _calibrate_variances(mixture: GaussianMixture, holdout_rows: Array) -> GaussianMixture:
    """Scale the k-th eigenvalue of every component by one factor for each k, to match the variance of the hold-out."""
    from scipy.optimize import isotonic_regression

    labels = mixture.compute_log_joint(holdout_rows).argmax(axis=1)
    whitened_energy = np.ones(holdout_rows.shape[1])  # The initial 1 is a pseudo-row that agrees with the model.
    for m in np.unique(labels):
        coefficients = (holdout_rows[labels == m] - mixture.means[m]) @ mixture.bases[m].T
        whitened_energy += np.square(coefficients).sum(axis=0) / mixture.variances[m]
    geometric_means = np.exp(mixture.weights @ np.log(mixture.variances))
    measured = isotonic_regression(geometric_means * whitened_energy / (len(holdout_rows) + 1), increasing=False).x
    # The running maximum keeps each component's variances in decreasing order.
    variances = np.maximum.accumulate((mixture.variances * measured / geometric_means)[:, ::-1], axis=1)[:, ::-1]
    return replace(mixture, variances=np.maximum(variances, _MIN_VARIANCE_RATIO * variances.max()))


def _inflate_variances(mixture: GaussianMixture, distinct_count: int, holdout_count: int) -> GaussianMixture:
    """Increase the variances to allow for the sampling error of a small set.

    An overestimate wastes about one bit, whereas an underestimate makes the quantiser overload.
    """
    min_variances = mixture.variances[:, -ceil_div(_MIN_POOLED_VALUES, holdout_count) :].mean(axis=1, keepdims=True)
    inflation = min(1 + _DOUBLING_ROW_COUNT / distinct_count, _MAX_INFLATION)
    return replace(mixture, variances=np.maximum(mixture.variances, min_variances) * inflation)


def _add_point_masses(mixture: GaussianMixture, points: Array, point_weights: Array) -> GaussianMixture:
    """Return `mixture` with an additional component of minimal variance at each of `points`."""
    remaining_weight = max(1 - point_weights.sum(), _MAX_DUPLICATE_FRACTION)
    return GaussianMixture(
        np.append(remaining_weight * mixture.weights, point_weights) / (remaining_weight + point_weights.sum()),
        np.vstack([mixture.means, points]),
        np.vstack([mixture.variances, np.full(points.shape, _MIN_VARIANCE_RATIO * mixture.variances.max())]),
        np.concatenate([mixture.bases, mixture.bases[:1].repeat(len(points), axis=0)]),
    )
