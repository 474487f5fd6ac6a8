"""High-rate bounds on the distortion of the best vector quantiser for a mixture (Samuelsson, section 2.3)."""

import math
from typing import NamedTuple

import numpy as np

from mixvox.arrays import Array
from mixvox.models.mixture import GaussianMixture


class DistortionBounds(NamedTuple):
    """Mean squared errors per sample. The experiments' result files use the field names as keys."""

    spherical: float  # The lower bound, for spherical cells.
    random: float  # The upper bound, for a random codebook.


def compute_distortion_bounds(
    mixture: GaussianMixture, vectors: Array, bits: float, *, sample_count: int = 20_000, seed: int = 0
) -> DistortionBounds:
    """Evaluate eq. 12 on (rows, K) `vectors` at `bits` bits per vector, for a point density ∝ p^(K/(K+2)).

    The paper omits the normaliser of that density. It is estimated here by importance sampling, from `sample_count`
    samples of a widened mixture. That mixture equals the point density when the components do not overlap.
    """
    k = mixture.means.shape[1]
    exponent = k / (k + 2)
    log_weights = exponent * np.log(mixture.weights) + np.log(mixture.variances).sum(axis=1) / (k + 2)
    weights = np.exp(log_weights - np.logaddexp.reduce(log_weights))
    proposal = GaussianMixture(weights, mixture.means, mixture.variances / exponent, mixture.bases)
    samples = proposal.sample(sample_count, np.random.default_rng(seed))
    log_ratios = exponent * mixture.compute_log_density(samples) - proposal.compute_log_density(samples)
    log_normalizer = _compute_log_mean_exp(log_ratios)

    log_integral = _compute_log_mean_exp(-2 / (k + 2) * mixture.compute_log_density(vectors))
    log_unit_ball_volume = k / 2 * math.log(math.pi) - math.lgamma(k / 2 + 1)
    common_factor = math.exp(2 / k * (log_normalizer - bits * math.log(2) - log_unit_ball_volume) + log_integral)
    return DistortionBounds(common_factor / (k + 2), common_factor * math.gamma(1 + 2 / k) / k)


def _compute_log_mean_exp(values: Array) -> float:
    return float(np.logaddexp.reduce(values) - math.log(len(values)))
