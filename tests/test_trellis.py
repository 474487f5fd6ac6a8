"""Trellis-coded quantisation of one vector: the Viterbi search, and the entropy coding of its points."""

import itertools

import numpy as np
import pytest

from mixvox.entropy import gaussian, range_coder
from mixvox.quantizers import trellis
from mixvox.quantizers.search.trellis import MAX_BATCH_ROWS, quantize_rows


def encode_and_decode(values, variances, step):
    """Return the decoded values and the size of their stream in bits, after checking that the points round-trip."""
    points, decoded = np.empty_like(values), np.empty_like(values)
    coder_state, buffer = range_coder.start_encoder(), np.empty(gaussian.MAX_BYTES_PER_INDEX * len(values), np.uint8)
    quantize_rows(values[None], variances[None], np.array([step]), points[None])
    trellis.write_points(coder_state, buffer, points, variances, step)
    data = buffer[: range_coder.finish_encoder(coder_state, buffer)].copy()
    trellis.read_values(range_coder.start_decoder(data), data, decoded, variances, step)
    np.testing.assert_array_equal(decoded, points * step)
    return decoded, 8 * len(data)


@pytest.mark.parametrize("bits_per_value", [0.5, 1, 2, 4, 12])
def test_error_on_gaussian_is_near_rate_distortion_bound(bits_per_value):
    values, variances = np.random.default_rng(0).normal(size=20_000), np.ones(20_000)
    step = trellis.find_step_for_bits(np.ones((1, 1)), np.ones(1), bits_per_value)
    decoded, bits = encode_and_decode(values, variances, step)
    assert bits / len(values) == pytest.approx(bits_per_value, abs=0.07)
    assert 0 < 10 * np.log10(np.mean((decoded - values) ** 2) / values.var() * 4 ** (bits / len(values))) < 0.75


def test_viterbi_search_matches_exhaustive_search():
    def compute_path_error(values, index_parities):
        state = error = 0
        for value, parity in zip(values, index_parities, strict=True):
            error += ((value - (state & 1) - 2 * parity + 2) % 4 - 2) ** 2
            state = (state ^ 0o13 * (state & 1) ^ 0o04 * parity) >> 1
        return error

    for values in np.random.default_rng(0).normal(0, 10, (10, 8)):
        decoded, _ = encode_and_decode(values, np.full(8, 1e12), 1.0)
        expected = min(compute_path_error(values, parities) for parities in itertools.product((0, 1), repeat=8))
        assert np.sum((decoded - values) ** 2) == pytest.approx(expected)


def test_outliers_are_reconstructed_in_dimensions_of_zero_variance():
    values = np.array([1e6, 0, -50, 3, 1e12])
    decoded, _ = encode_and_decode(values, np.array([0, 1, 1e-9, 4, 1]), 1.0)
    assert np.abs(decoded - values).max() <= 2


def test_points_are_independent_of_batch():
    rng = np.random.default_rng(0)
    variances, steps = np.exp(rng.normal(0, 3, (MAX_BATCH_ROWS, 50))), rng.uniform(0.3, 3, MAX_BATCH_ROWS)
    values, points = rng.normal(size=variances.shape) * np.sqrt(variances), np.empty_like(variances)
    quantize_rows(values, variances, steps, points)
    for row, row_variances, step, row_points in zip(values, variances, steps, points, strict=True):
        np.testing.assert_array_equal(encode_and_decode(row, row_variances, step)[0], row_points * step)
