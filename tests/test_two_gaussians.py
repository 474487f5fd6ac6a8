"""The legacy codec's decoder for mixtures of two Gaussians.

A range decoder that reads random bytes samples from its own model, so these tests need no encoder.
"""

import numpy as np
import pytest
from scipy.stats import kstest, norm

from mixvox.codecs.legacy import two_gaussians
from mixvox.entropy import range_coder


def decode_random_bytes(rng, mixtures):
    values = np.zeros(len(mixtures[0]), np.float32)
    stream = rng.integers(256, size=16 * len(values), dtype=np.uint8)
    two_gaussians.decode_values(range_coder.start_decoder(stream), stream, values, np.float32(mixtures))
    return values


@pytest.mark.parametrize("log_scale", [-2, 0, 3, 12])
def test_decoded_values_follow_the_mixture_when_bytes_are_random(log_scale):
    rng, count = np.random.default_rng(0), 20_000
    means, offsets, weight_parameters = rng.normal(0, 5, count), rng.uniform(-1, 1, count), rng.normal(size=count)
    first_scales, second_scales = 2 ** (log_scale - offsets - 0.5), 2 ** (log_scale + offsets + 0.5)
    weights = (1 + weight_parameters / np.hypot(1, weight_parameters)) / 2
    values = decode_random_bytes(rng, [means, np.full(count, log_scale), offsets, weight_parameters])
    lower_cdf, upper_cdf = (
        weights * norm.cdf(edges, means, first_scales) + (1 - weights) * norm.cdf(edges, means, second_scales)
        for edges in (values - 0.5, values + 0.5)
    )
    assert kstest(rng.uniform(lower_cdf, upper_cdf), "uniform").statistic < 0.012


def test_decoded_values_are_bounded_integers_when_parameters_are_extreme():
    rng = np.random.default_rng(0)
    values = decode_random_bytes(rng, rng.choice([0, 1, -30, 30, 1e30, -1e30, np.inf, np.nan], (4, 3000)))
    assert (values == np.rint(values)).all() and np.abs(values).max() <= two_gaussians.MAX_VALUE
