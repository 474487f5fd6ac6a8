"""The Gaussian and adaptive binary entropy models, and the constrained-entropy quantiser with its rate control.

Equation numbers refer to Ozerov and Kleijn's paper.
"""

import bisect
import itertools
import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

from mixvox.entropy import adaptive_binary, range_coder
from mixvox.errors import MixvoxError
from mixvox.quantizers import rate_distortion, uniform
from mixvox.quantizers.search.step import find_step_for_budget


def generate_gaussian_values(value_count=20_000):
    """Return (value_count / 10, 10) Gaussian values, and the standard deviation of each."""
    rng = np.random.default_rng(0)
    deviations = np.exp(rng.normal(size=(value_count // 10, 10)))
    return rng.normal(size=deviations.shape) * deviations, deviations


@pytest.mark.parametrize("step", [10, 1, 0.1, 1e-3, 1e-9])
def test_coded_size_matches_eq_5(step):
    values, deviations = generate_gaussian_values()
    data = uniform.encode(values, deviations, step)
    decoded = uniform.decode(data, deviations, step)
    np.testing.assert_array_equal(decoded, np.rint(values / step) * step)
    magnitudes = np.abs(decoded)
    probabilities = norm.sf(magnitudes - step / 2, 0, deviations) - norm.sf(magnitudes + step / 2, 0, deviations)
    expected_bits = -np.log2(probabilities).sum()
    assert 8 * len(data) == pytest.approx(expected_bits, rel=1e-3, abs=9)
    assert rate_distortion.compute_code_length(decoded, deviations**2, step) == pytest.approx(expected_bits, rel=1e-6)


def decode_per_specification(data, scales):
    """Yield an index for each of `scales`, using only what docs/formats/mlt.md specifies."""
    density = 1 / (1 + ((np.arange(1536) - 767.5) / 128) ** 2 / 2**29)
    for _ in range(28):
        density *= density
    table = [0, *np.cumsum(density) / np.cumsum(density)[-1], 1]
    stream = itertools.chain(data, itertools.repeat(0))
    range_size, code = 2**56, int.from_bytes(bytes(itertools.islice(stream, 7)))

    def read_symbol(starts):
        nonlocal range_size, code
        unit = range_size >> 24
        symbol = bisect.bisect_right(starts, code // unit) - 1
        range_size, code = unit * (starts[symbol + 1] - starts[symbol]), code - unit * starts[symbol]
        while range_size < 2**40:
            range_size, code = range_size << 16, code << 16 | next(stream) << 8 | next(stream)
        return symbol

    def read_bypass_bits(bit_count):
        value = 0
        for width in [16] * (bit_count // 16) + [bit_count % 16]:
            value = value << width | read_symbol(range(0, 2**24 + 1, 2 ** (24 - width))) if width else value
        return value

    for scale in np.maximum(scales, 1 / 64):
        shift = max(0, math.ceil(math.log2(scale / 8)))
        scale, bias = scale / 2**shift, 2**shift >> 1
        max_symbol, slope = int(6 * scale) + 1, 128 / scale
        intercept = 768 - (bias + 0.5) / 2**shift * slope
        positions = np.clip(np.arange(-max_symbol, max_symbol + 2) * slope + intercept, 0, 1536)
        cdfs = [table[int(x)] + (x - int(x)) * (table[int(x) + 1] - table[int(x)]) for x in positions]
        starts = [int(cdf * (2**24 - 2 * max_symbol - 2)) + n for n, cdf in enumerate(cdfs)]
        symbol = read_symbol([*starts, 2**24]) - max_symbol
        if symbol > max_symbol:
            suffix_bits = sum(iter(lambda: read_bypass_bits(1), 0))
            escape_code = 2**suffix_bits + read_bypass_bits(suffix_bits) - 1
            symbol = (escape_code // 2 + max_symbol + 1) * (-1) ** escape_code
        yield symbol * 2**shift + read_bypass_bits(shift) - bias


def test_specification_is_sufficient_to_decode():
    rng = np.random.default_rng(0)
    scales = np.exp(rng.uniform(-6, 18, 400))
    values = np.rint(rng.standard_cauchy(400) * scales)
    assert list(decode_per_specification(uniform.encode(values, scales, 1), scales)) == values.tolist()


def test_distortion_matches_eq_7():
    values, deviations = generate_gaussian_values()
    data = uniform.encode(values, deviations, 0.01)
    error = np.mean((uniform.decode(data, deviations, 0.01) - values) ** 2)
    intercept = rate_distortion.compute_entropy_intercept(values, deviations**2)
    assert error == pytest.approx(rate_distortion.predict_distortion(8 * len(data) / values.size, intercept), rel=0.02)


def test_intercepts_of_gaussian_match_panter_dite_and_gish_pierce():
    values, variances = norm.ppf((np.arange(1_000_000) + 0.5) / 1_000_000).reshape(-1, 10), np.ones(10)
    panter_dite, gish_pierce = np.pi * np.sqrt(3) / 2, np.pi * np.e / 6
    assert 4 ** rate_distortion.compute_resolution_intercept(values, variances) == pytest.approx(panter_dite, rel=0.01)
    assert 4 ** rate_distortion.compute_entropy_intercept(values, variances) == pytest.approx(gish_pierce, rel=1e-4)


DEVIATIONS = st.floats(0, 1e300) | st.floats(0, 100)


@settings(deadline=None, derandomize=True, max_examples=300)
@given(st.lists(st.tuples(st.floats(-(2.0**60), 2.0**60) | st.floats(-200, 200), DEVIATIONS), min_size=1))
def test_any_value_round_trips_under_any_deviation(pairs):
    values, deviations = np.array(pairs).T
    np.testing.assert_array_equal(uniform.decode(uniform.encode(values, deviations, 1), deviations, 1), np.rint(values))


@settings(deadline=None, derandomize=True)
@given(st.binary(max_size=40) | st.just(b"\xff" * 60), st.lists(DEVIATIONS, min_size=1))
def test_arbitrary_bytes_decode_to_finite_values(data, deviations):
    assert np.isfinite(uniform.decode(data, np.array(deviations), 1)).all()


@pytest.mark.parametrize(
    ("value", "deviation", "step", "parameter_name"),
    [(np.nan, 1, 1, "values"), (1e30, 1, 1, "values"), (0, np.nan, 1, "deviations"), (0, 1, 0, "step")],
)
def test_encode_rejects_invalid_argument(value, deviation, step, parameter_name):
    with pytest.raises(MixvoxError, match=f"^{parameter_name} must"):
        uniform.encode(np.array([value]), np.array([deviation]), step)


@pytest.mark.parametrize("byte_budget", [1, 3, 200, 2000, 8000])
@pytest.mark.parametrize("initial_step", [1e-9, 1, 1e9])
def test_step_search_fills_byte_budget(byte_budget, initial_step):
    values, deviations = generate_gaussian_values(2000)
    encode = partial(uniform.encode, values, deviations)
    step, data = find_step_for_budget(encode, byte_budget, initial_step, 1e-12, values.size)
    assert 0.999 * byte_budget - 2 <= len(data) <= byte_budget
    assert data == encode(step)


def test_adaptive_binary_values_round_trip_at_near_their_entropy():
    rng = np.random.default_rng(0)
    all_values = rng.permutation(np.arange(-adaptive_binary.MAX_MAGNITUDE, adaptive_binary.MAX_MAGNITUDE + 1))
    cases = (all_values, 13), (np.full(4000, -300), 0.05), (rng.choice([0, 0, 8, -16], 4000), 1.53)
    for values, max_bits_per_value in cases:
        state = range_coder.start_encoder()
        buffer = np.empty(adaptive_binary.MAX_BYTES_PER_VALUE * len(values), np.uint8)
        encoder_model, decoder_model = adaptive_binary.create_models(2)
        for value in values:
            adaptive_binary.code_value(False, state, buffer, encoder_model, value)
        data = buffer[: range_coder.finish_encoder(state, buffer)].copy()
        state = range_coder.start_decoder(data)
        assert [adaptive_binary.code_value(True, state, data, decoder_model, 0) for _ in values] == values.tolist()
        assert 8 * len(data) < max_bits_per_value * len(values)
