"""Gaussian mixtures with full covariances (Samuelsson, eq. 1), and the expectation-maximisation (EM) that fits them.

Both steps of EM are float32 matrix products, and neither needs much more memory than the data and the model. The E step
whitens a chunk of rows at a time, and the M step visits only the rows for which a component has some responsibility.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from mixvox.arrays import Array, Float32, Float64
from mixvox.errors import MixvoxError

_VALUES_PER_CHUNK = 1 << 17  # The E step holds this many whitened values at once, so that they fit in the CPU cache.
_MIN_ROWS_PER_CHUNK = 256  # With fewer rows, memory bandwidth would limit the matrix product.
_MIN_RESPONSIBILITY = 1e-4  # The M step ignores a smaller responsibility.
_MIN_COMPONENT_ROWS = 0.5  # A component whose responsibilities total less than this is empty.
_SEEDING_ROWS_PER_COMPONENT = 100  # k-means++ selects the initial centres from a sample of this size.
_MIN_SEEDING_DISTANCE = np.float64(1e-30)  # This keeps the probabilities defined when all rows are equal.
_MIN_FLOAT32_EXPONENT = -80  # exp(−80) is a normal float32, and arithmetic on subnormal numbers is slow.
_MIN_EIGENVALUE_RATIO = 1e-14  # The ratio is to the component's largest eigenvalue.
_SCATTER_ROUNDING_ERROR = 2e-7  # This is the error of a float32 scatter matrix, relative to its trace.


@dataclass(frozen=True, eq=False)
class GaussianMixture:
    """M Gaussians in K dimensions, each given by the eigenvectors (its KLT) and eigenvalues of its covariance.

    Model files use the field names as tensor names, and the pickles of mixvox 0.1 name this class and its module.
    """

    weights: Float64  # (M,)
    means: Float64  # (M, K)
    variances: Float64  # (M, K): the eigenvalues
    bases: Float32  # (M, K, K), with an eigenvector in each row; or (1, K, K) if all components share one basis

    @classmethod
    def from_covariances(cls, weights: Float64, means: Float64, covariances: Float64) -> Self:
        """Return the mixture with these (M, K, K) `covariances`. Each component's variances are in decreasing order."""
        eigenvalues, eigenvector_columns = np.linalg.eigh(covariances)
        bases = np.ascontiguousarray(eigenvector_columns[:, :, ::-1].mT, np.float32)
        return cls(weights, means, np.maximum(eigenvalues[:, ::-1], _MIN_EIGENVALUE_RATIO * eigenvalues[:, -1:]), bases)

    def compute_covariances(self) -> Float64:
        """Return the (M, K, K) covariance matrices."""
        covariances: Float64 = self.bases.mT @ (self.variances[:, :, None] * self.bases)
        return covariances

    def compute_log_joint(self, vectors: Array) -> Float32:
        """Return log(ρ_m p_m(x)) for each of (rows, K) `vectors` and each component, with shape (rows, M)."""
        centre, scale = self.weights @ self.means, np.sqrt(self.variances.mean())
        whitening = self.bases * (scale / np.sqrt(self.variances))[:, :, None]
        rows, means = ((vectors - centre) / scale).astype(np.float32), (self.means - centre) / scale
        return _compute_log_joint(rows, self.weights, means, whitening, np.log(self.variances).sum(1))

    def compute_log_density(self, vectors: Array) -> Float64:
        """Return log p(x) for each of (rows, K) `vectors`."""
        return _convert_to_responsibilities(self.compute_log_joint(vectors))

    def sample(self, count: int, rng: np.random.Generator) -> Float64:
        """Return (count, K) random vectors from the mixture, grouped by component."""
        row_counts = rng.multinomial(count, self.weights / self.weights.sum())
        components = enumerate(zip(row_counts, self.means, self.variances, strict=True))
        return np.concatenate(
            [
                rng.normal(0, np.sqrt(variances), (row_count, len(mean))) @ self.bases[m % len(self.bases)] + mean
                for m, (row_count, mean, variances) in components
            ]
        )


def check_component_count(component_count: int, vector_count: int) -> None:
    """Raise `MixvoxError` unless 1 <= component_count <= vector_count."""
    if not 1 <= component_count <= vector_count:
        raise MixvoxError(
            f"{vector_count} vectors cannot fit {component_count} components; use more data or fewer components"
        )


def fit_mixture(
    vectors: Array,
    component_count: int,
    *,
    max_iterations: int = 100,
    tolerance: float = 1e-4,
    variance_floor: float = 1e-6,
    prior_row_count: float = 0,
    prior_covariance: Float64 | None = None,
    initial_mixture: GaussianMixture | None = None,
    seed: int | np.random.Generator | None = 0,
    on_iteration: Callable[[float], None] | None = None,
) -> GaussianMixture:
    """Fit a mixture to (rows, K) finite `vectors` by EM, starting from `initial_mixture` or else from k-means++.

    EM stops when an iteration gains less than `tolerance` nats per dimension. No eigenvalue is below `variance_floor`
    times the data's mean variance. Each covariance is shrunk towards `prior_covariance` (by default, the covariance of
    all rows) with the weight of `prior_row_count` rows. `on_iteration` is called with each mean log likelihood.
    """
    check_component_count(component_count, len(vectors))
    rng, dimension = np.random.default_rng(seed), vectors.shape[1]
    centre = vectors.mean(axis=0, dtype=np.float64)
    scale = np.sqrt(vectors.var(axis=0, dtype=np.float64).mean()) or 1.0
    rows = np.ascontiguousarray((vectors - centre) / scale, np.float32)
    prior = (rows.T @ rows).astype(np.float64) / len(rows) if prior_covariance is None else prior_covariance / scale**2

    if initial_mixture is None:
        responsibilities = _initialize_responsibilities(rows, component_count, rng)
    else:
        responsibilities = initial_mixture.compute_log_joint(vectors)
        _convert_to_responsibilities(responsibilities)
    previous_log_likelihood = -np.inf
    for _ in range(max(1, max_iterations)):
        # The M step.
        _reinitialize_empty_components(responsibilities, rows, rng)
        moments = zip(*_compute_moments(rows, responsibilities), strict=True)
        counts, means, scatters = (np.array(moment, np.float64) for moment in moments)
        weights = counts / counts.sum()
        covariances = (scatters + prior_row_count * prior) / (counts + prior_row_count)[:, None, None]
        factors = _regularize_and_factorize(covariances, variance_floor)

        # The E step.
        log_determinants = 2 * np.log(np.einsum("mkk->mk", factors)).sum(axis=1)
        responsibilities = _compute_log_joint(rows, weights, means, np.linalg.inv(factors), log_determinants)
        log_likelihood = _convert_to_responsibilities(responsibilities).mean() - dimension * np.log(scale)
        if on_iteration:
            on_iteration(float(log_likelihood))
        if abs(log_likelihood - previous_log_likelihood) < tolerance * dimension:
            break
        previous_log_likelihood = log_likelihood
    return GaussianMixture.from_covariances(weights, means * scale + centre, covariances * scale**2)


def _compute_log_joint(
    rows: Float32, weights: Float64, means: Float64, whitening: Array, log_determinants: Array
) -> Float32:
    """Return the (rows, M) log joint densities. `whitening` is (M, K, K), and maps each component to unit variance."""
    component_count, dimension = means.shape
    # In homogeneous coordinates, one matrix product both subtracts the means and whitens.
    affine = np.concatenate([whitening, -whitening @ means[:, :, None]], axis=2, dtype=np.float32)
    components_per_group = max(1, _VALUES_PER_CHUNK // (_MIN_ROWS_PER_CHUNK * dimension))
    rows_per_chunk = max(_MIN_ROWS_PER_CHUNK, _VALUES_PER_CHUNK // (component_count * dimension))
    log_joint = np.empty((component_count, len(rows)), np.float32)  # It first holds the squared Mahalanobis distances.
    for start in range(0, len(rows), rows_per_chunk):
        chunk = rows[start : start + rows_per_chunk]
        columns = np.ones((dimension + 1, len(chunk)), np.float32)
        columns[:-1] = chunk.T
        for m in range(0, component_count, components_per_group):
            group = slice(m, m + components_per_group)
            whitened = (affine[group].reshape(-1, dimension + 1) @ columns).reshape(-1, dimension, len(chunk))
            np.einsum("mkn,mkn->mn", whitened, whitened, out=log_joint[group, start : start + rows_per_chunk])
    log_joint *= -0.5
    log_joint += (np.log(weights) - (log_determinants + dimension * np.log(2 * np.pi)) / 2).astype(np.float32)[:, None]
    return log_joint.T


def _convert_to_responsibilities(log_joint: Float32) -> Float64:
    """Convert (rows, M) log joint densities to responsibilities in place, and return the log density of each row."""
    peak = log_joint.max(axis=1, keepdims=True)
    log_joint -= peak
    responsibilities = np.exp(np.maximum(log_joint, _MIN_FLOAT32_EXPONENT, out=log_joint), out=log_joint)
    total = responsibilities.sum(axis=1, keepdims=True)
    responsibilities /= total
    return np.asarray(peak.astype(np.float64) + np.log(total))[:, 0]


def _initialize_responsibilities(rows: Float32, component_count: int, rng: np.random.Generator) -> Float32:
    """Assign each row wholly to the nearest of the centres that k-means++ selects (Arthur and Vassilvitskii, 2007)."""
    candidates = rows[rng.permutation(len(rows))[: _SEEDING_ROWS_PER_COMPONENT * component_count]]
    centres, min_distances = [candidates[0]], np.full(len(candidates), np.inf)
    for _ in range(component_count - 1):
        distances = np.square(candidates - centres[-1]).sum(axis=1) + _MIN_SEEDING_DISTANCE
        min_distances = np.minimum(min_distances, distances)
        centres.append(candidates[rng.choice(len(candidates), p=min_distances / min_distances.sum())])
    scores = rows @ np.transpose(centres) - np.square(centres).sum(axis=1) / 2  # The nearest centre scores highest.
    return np.asarray(np.arange(component_count)[:, None] == scores.argmax(axis=1), np.float32).T


def _reinitialize_empty_components(responsibilities: Float32, rows: Float32, rng: np.random.Generator) -> None:
    """Give each empty component half of the largest component's rows, split by a random hyperplane, in place."""
    counts = responsibilities.sum(axis=0)
    for empty_component in np.flatnonzero(counts < _MIN_COMPONENT_ROWS):
        largest = responsibilities[:, counts.argmax()]
        projections = rows @ rng.standard_normal(rows.shape[1], np.float32)
        # Rows on the hyperplane, such as identical rows, are shared equally between the two components.
        transferred = largest * (1 + np.sign(projections - np.median(projections[largest >= largest.max() / 2]))) / 2
        largest -= transferred
        responsibilities[:, empty_component] += transferred
        counts = responsibilities.sum(axis=0)


def _compute_moments(rows: Float32, responsibilities: Float32) -> Iterator[tuple[float, Float32, Float32]]:
    """Yield each component's total responsibility, mean, and scatter matrix about that mean."""
    for column in responsibilities.T:
        member_indices = np.flatnonzero(column >= min(_MIN_RESPONSIBILITY, column.max()))
        members, member_weights = rows.take(member_indices, axis=0), column[member_indices]
        count = member_weights.sum()
        mean = member_weights @ members / count
        members -= mean
        members *= np.sqrt(member_weights)[:, None]
        yield float(count), mean, members.T @ members


def _regularize_and_factorize(covariances: Float64, variance_floor: float) -> Array:
    """Increase the diagonals of `covariances` in place to make them positive definite. Return the Cholesky factors."""
    diagonals = np.einsum("mkk->mk", covariances)  # This is a writable view.
    diagonals += variance_floor + _SCATTER_ROUNDING_ERROR * diagonals.sum(axis=1, keepdims=True)
    try:
        return np.linalg.cholesky(covariances)
    except np.linalg.LinAlgError:  # Duplicate rows have identical rounding errors, which accumulate beyond that bound.
        diagonals += variance_floor - 2 * np.minimum(np.linalg.eigvalsh(covariances)[:, :1], 0)
        return np.linalg.cholesky(covariances)
