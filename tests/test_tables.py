"""Values that are coded under stored tables round-trip, and cost their information content."""

import numpy as np
import pytest
import scipy.stats

from mixvox.entropy import range_coder, tables

SHAPE_INDEX = 3


def build_gaussian_table():
    """Return a value table in which each row is the Gaussian of its offset and scale, whatever its shape index."""
    offsets, scales, _, symbols = np.indices(tables.VALUE_TABLE_SHAPE)
    cdf = scipy.stats.norm.cdf(symbols - 15.5, offsets / 8, 2 ** (tables.MIN_LOG_SCALE + scales / 8))
    return (np.rint((cdf - cdf[..., :1]) * (2**15 - 32)) + symbols).astype(np.int16).ravel()


def measure_coded_bits(values, means, log_scale):
    """Return the size in bits of a stream of `values`, after checking that they round-trip."""
    table, buffer = build_gaussian_table(), np.empty(tables.MAX_BYTES_PER_VALUE * len(values), np.uint8)
    writer = tables.Coder(False, range_coder.start_encoder(), buffer)
    for value, mean in zip(values, means, strict=True):
        tables.code_value_with_mean(writer, table, mean, log_scale, SHAPE_INDEX, value)
    data = buffer[: range_coder.finish_encoder(writer.state, buffer)]
    reader = tables.Coder(True, range_coder.start_decoder(data), data)
    assert [tables.code_value_with_mean(reader, table, mean, log_scale, SHAPE_INDEX, 0) for mean in means] == values
    return 8 * len(data)


@pytest.mark.parametrize("scale", [0.25, 1, 64, 4096])
def test_gaussian_values_cost_their_information_content(scale):
    rng = np.random.default_rng(0)
    means_q8 = rng.integers(-9999, 9999, 2000)
    values = np.rint(rng.normal(means_q8 / 256, scale)).astype(int)
    lower_cdf, upper_cdf = scipy.stats.norm.cdf(values + np.array([[-0.5], [0.5]]), means_q8 / 256, scale)
    bits = measure_coded_bits(values.tolist(), means_q8.tolist(), round(256 * np.log2(scale)))
    assert bits == pytest.approx(-np.log2(upper_cdf - lower_cdf).sum(), rel=0.03)


@pytest.mark.parametrize("log_scale", [-9999, 0, 2000, 30000])
def test_any_value_round_trips_under_any_scale(log_scale):
    values, means_q8 = [0, 15, 16, -16, 999, -(10**6), 2**39, -(2**39)], [0, 100, -100, 128] * 2
    assert measure_coded_bits(values, means_q8, log_scale) <= 8 * tables.MAX_BYTES_PER_VALUE * len(values)
