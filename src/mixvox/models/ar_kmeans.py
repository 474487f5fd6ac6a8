"""The K-means algorithm that fits a mixture of autoregressive Gaussians (Samuelsson, section 3)."""

from collections.abc import Callable

import numpy as np

from mixvox.arrays import Array, Float64, Int64
from mixvox.dsp.linear_prediction import compute_autocorrelation, solve_levinson
from mixvox.models.ar_mixture import ArMixture
from mixvox.models.mixture import check_component_count

_DISTORTIONS_PER_CHUNK = 1 << 18


def fit_ar_mixture(
    vectors: Array,
    component_count: int,
    order: int,
    *,
    iteration_count: int = 40,
    noise_floor: float = 1e-6,
    seed: int | np.random.Generator | None = 0,
    on_iteration: Callable[[float], None] | None = None,
) -> ArMixture:
    """Cluster (rows, K) `vectors` under the Itakura-Saito distortion, and return the clusters' models of this `order`.

    White noise of `noise_floor` times the data's mean power is added, which bounds every spectrum from below.
    `on_iteration` is called with the mean distortion of each iteration.
    """
    check_component_count(component_count, len(vectors))
    rng = np.random.default_rng(seed)
    correlations = compute_autocorrelation(vectors, order) / vectors.shape[1]
    correlations[:, 0] += noise_floor * (correlations[:, 0].mean() or 1)
    min_costs = 1 + np.log(solve_levinson(correlations)[1])  # This is each row's cost under its own optimal model.

    filters, excitations = solve_levinson(correlations[rng.choice(len(vectors), component_count, replace=False)])
    counts = np.ones(component_count)
    for _ in range(iteration_count):
        labels, costs = _assign_clusters(correlations, filters, excitations)
        if on_iteration:
            on_iteration(float(np.mean(costs - min_costs)))
        counts = np.bincount(labels, minlength=component_count).astype(np.float64)
        sums = np.stack([np.bincount(labels, column, component_count) for column in correlations.T], axis=1)
        # Empty clusters are reinitialised from the rows with the highest distortion.
        if len(empty_clusters := np.flatnonzero(counts == 0)):
            worst_rows = np.argsort(min_costs - costs)[: len(empty_clusters)]
            sums[empty_clusters], counts[empty_clusters] = correlations[worst_rows], 1
        filters, excitations = solve_levinson(sums / counts[:, None])
    return ArMixture(counts / counts.sum(), filters, excitations)


def _assign_clusters(correlations: Float64, filters: Float64, excitations: Float64) -> tuple[Int64, Float64]:
    """Return each row's best component, and its cost under that component.

    The cost is the Itakura-Saito distortion plus a term that depends only on the row.
    """
    # The residual energy is the inner product of the row's and the filter's autocorrelations. Each positive lag is
    # doubled to account for the negative one.
    lag_weights = compute_autocorrelation(filters, filters.shape[1] - 1) / excitations[:, None]
    lag_weights[:, 1:] *= 2
    labels, costs = np.empty(len(correlations), np.int64), np.empty(len(correlations))
    rows_per_chunk = max(1, _DISTORTIONS_PER_CHUNK // len(filters))
    for start in range(0, len(correlations), rows_per_chunk):
        chunk = slice(start, start + rows_per_chunk)
        component_costs = correlations[chunk] @ lag_weights.T
        component_costs += np.log(excitations)
        labels[chunk] = component_costs.argmin(axis=1)
        costs[chunk] = component_costs[np.arange(len(component_costs)), labels[chunk]]
    return labels, costs
