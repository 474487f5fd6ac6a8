"""The companded quantisers, their bit allocation and their theory, against Samuelsson's equations in plain NumPy."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import ndtr, ndtri

from mixvox.entropy import mixed_radix
from mixvox.errors import MixvoxError
from mixvox.kernels import elementary
from mixvox.models.ar_mixture import ArMixture
from mixvox.models.mixture import GaussianMixture
from mixvox.quantizers.allocation import MAX_CELLS, allocate, compute_component_scores, compute_component_shares
from mixvox.quantizers.companded import OPTIMAL_WIDTH, quantize_array, reconstruct_array, taper_width
from mixvox.quantizers.companded_mixture import CompandedMixtureQuantizer
from mixvox.quantizers.high_rate import compute_distortion_bounds
from mixvox.units import bits_to_bytes

DETERMINISTIC = settings(deadline=None, derandomize=True, max_examples=60)
PANTER_DITE = math.sqrt(3) * math.pi / 2  # The high-rate distortion of a unit Gaussian is this over N².


def create_random_mixture(component_count, dimension):
    rng = np.random.default_rng(component_count)
    factors = rng.normal(size=(component_count, dimension, dimension)) * rng.uniform(0.3, 1, (component_count, 1, 1))
    means = rng.normal(size=(component_count, dimension))
    covariances = factors @ factors.mT + np.eye(dimension) / 20
    return GaussianMixture.from_covariances(rng.dirichlet([5] * component_count), means, covariances)


def quantize_and_reconstruct(values, cell_counts, width):
    return reconstruct_array(quantize_array(values, cell_counts, width), cell_counts, width)


def convert_code_to_integer(code):
    return int.from_bytes(code.tobytes(), "little")


def test_bit_exact_elementary_functions_match_libm():
    for x in np.geomspace(1e-300, 1e300, 101):
        assert elementary.compute_log(x) == pytest.approx(math.log(x), rel=1e-15, abs=1e-15)
    for x in np.linspace(-30, 30, 601) + 0.0123:
        assert elementary.compute_exp(x) == pytest.approx(math.exp(x), rel=1e-14)
        assert elementary.compute_cos_cycles(x) == pytest.approx(math.cos(2 * math.pi * x), abs=1e-13)


@pytest.mark.parametrize("cell_count", [1, 2, 3, 10, 1001, 1 << 20])
def test_scalar_quantizer_matches_eq_3_to_6(cell_count):
    values = np.random.default_rng(0).normal(0, 2, 2000)
    cells = quantize_array(values, cell_count, 1.4)
    assert np.array_equal(cells, np.floor(cell_count * ndtr(values / 1.4)))
    expected = 1.4 * ndtri((cells + 0.5) / cell_count)
    np.testing.assert_allclose(reconstruct_array(cells, cell_count, 1.4), expected, atol=1e-9)


def test_scalar_quantizer_is_accurate_in_both_tails():
    values = np.array([-np.inf, -9.0, 9.0, 1e300])
    cells = quantize_array(values, MAX_CELLS)
    assert cells[[0, 3]].tolist() == [0, MAX_CELLS - 1]
    points = reconstruct_array(cells, MAX_CELLS)
    assert np.array_equal(points, -points[::-1])
    assert points[0] == pytest.approx(OPTIMAL_WIDTH * ndtri(0.5 / MAX_CELLS), rel=1e-14)
    assert points[2] == pytest.approx(9, abs=1e-3)


@pytest.mark.parametrize(
    ("cell_count", "lloyd_max_error"),
    [(2, 0.3634), (3, 0.1902), (4, 0.1175), (8, 0.03454), (16, 0.009497), (1024, PANTER_DITE / 4**10)],
)
def test_tapered_compander_error_is_near_lloyd_max(cell_count, lloyd_max_error):
    values = ndtri((np.arange(200_000) + 0.5) / 200_000)
    points = quantize_and_reconstruct(values, cell_count, taper_width(OPTIMAL_WIDTH, cell_count))
    assert np.mean((values - points) ** 2) == pytest.approx(lloyd_max_error, 0.07)


@DETERMINISTIC
@given(st.lists(st.floats(1e-6, 1e6), min_size=1, max_size=60), st.floats(0, 18), st.floats(0.01, 1))
def test_cell_counts_fit_and_nearly_fill_their_share(variances, bits_per_dimension, share):
    bits = 7 + int(bits_per_dimension * len(variances))
    cell_counts = allocate(np.array([variances]), bits, share)[0].tolist()
    available_to_used_ratio = Fraction(share) * 2**bits / math.prod(cell_counts)
    assert min(cell_counts) >= 1
    assert available_to_used_ratio >= 1
    assert available_to_used_ratio < 1.02 + 1 / max(cell_counts) or max(cell_counts) > MAX_CELLS / 2


def test_cell_counts_match_eq_10_at_high_rate():
    variances = np.geomspace(1, 1000, 16)
    expected = 12 + np.log2(variances / np.exp(np.log(variances).mean())) / 2
    np.testing.assert_allclose(np.log2(allocate(variances[None], 12 * 16)[0]), expected, atol=0.01)
    assert allocate(np.ones((1, 80)), 80 * 16).tolist() == [[65536] * 80]
    assert allocate(np.array([[1.0, 1, 1, 0]]), 2).tolist() == [[2, 2, 1, 1]]


def test_cell_counts_are_near_exhaustive_optimum_at_low_rate():
    variances, candidates = np.array([9.0, 3, 1, 0.2]), np.array(list(itertools.product(range(1, 17), repeat=4)))
    for bits in range(9):
        actual_distortion, min_distortion = (
            (variances * 2.72 / (cell_counts * (cell_counts + 1.72))).sum(axis=1).min()
            for cell_counts in (allocate(variances[None], bits), candidates[candidates.prod(axis=1) <= 2**bits])
        )
        assert actual_distortion <= 1.12 * min_distortion


def test_component_shares_match_eq_9():
    mixture = create_random_mixture(5, 6)
    expected = (mixture.weights * mixture.variances.prod(axis=1) ** (1 / 6)) ** (6 / 8)
    shares = compute_component_shares(compute_component_scores(mixture.weights, mixture.variances), mixture.weights, 30)
    np.testing.assert_allclose(shares, expected / expected.sum())


RADICES = st.sampled_from([1, 2, 3, 77, 65537, MAX_CELLS - 1, MAX_CELLS])


@DETERMINISTIC
@given(st.lists(RADICES, min_size=1, max_size=200), st.randoms())
def test_mixed_radix_code_is_integer_of_eq_8(radices, random):
    digits = np.array([[random.randrange(radix) for radix in radices], [radix - 1 for radix in radices]])
    bits = (math.prod(radices) - 1).bit_length()
    codes = mixed_radix.pack_digits(digits, np.array(radices), bits)
    for code, row in zip(codes, digits.tolist(), strict=True):
        assert convert_code_to_integer(code) == sum(digit * math.prod(radices[:k]) for k, digit in enumerate(row))
    data = mixed_radix.join_codes(codes, bits)
    assert len(data) == bits_to_bytes(2 * bits)
    split_codes = mixed_radix.split_codes(data, 2, bits)
    assert np.array_equal(mixed_radix.unpack_digits(split_codes, np.array(radices), bits), digits)


AR_MIXTURE = ArMixture(np.ones(3) / 3, np.array([[1, -0.9], [1, 0.5], [1, 0]]), np.array([0.3, 1, 2]))


@pytest.mark.parametrize(
    "mixture", [create_random_mixture(7, 10), AR_MIXTURE.to_gaussian_mixture(16)], ids=["full", "ar"]
)
@pytest.mark.parametrize("allocation", ["equal", "high-rate"])
@pytest.mark.parametrize("bits", [13, 40, 100, 180])
def test_mixture_quantizer_matches_eq_2_to_8(mixture, allocation, bits):
    vectors = mixture.sample(300, np.random.default_rng(0))
    quantizer = CompandedMixtureQuantizer(mixture, bits, allocation, width=1.6, taper=False)
    candidates, indices, index_offset = [], [], 0
    for m, cell_counts in enumerate(quantizer.cell_counts):
        basis, deviations = mixture.bases[m % len(mixture.bases)], np.sqrt(mixture.variances[m])
        compressed = ndtr((vectors - mixture.means[m]) @ basis.T / deviations / 1.6)
        cells = np.minimum(np.floor(cell_counts * compressed), cell_counts - 1)
        candidates.append(deviations * 1.6 * ndtri((cells + 0.5) / cell_counts) @ basis + mixture.means[m])
        digit_weights = np.cumprod([1, *cell_counts.tolist()], dtype=object)
        indices.append(index_offset + cells.astype(int).astype(object) @ digit_weights[:-1])
        index_offset += digit_weights[-1]
    errors = np.square(candidates - vectors).sum(axis=2)
    labels, row_indices = quantizer.search(vectors), np.arange(len(vectors))

    assert index_offset <= 2**bits
    assert np.mean(labels == errors.argmin(axis=0)) > 0.97
    assert errors[labels, row_indices].mean() <= 1.002 * errors.min(axis=0).mean()
    codes = quantizer.encode(vectors)
    assert [convert_code_to_integer(code) for code in codes] == np.array(indices)[labels, row_indices].tolist()
    np.testing.assert_allclose(quantizer.decode(codes), np.array(candidates)[labels, row_indices], atol=1e-7)


@pytest.mark.parametrize("allocation", ["equal", "high-rate"])
@pytest.mark.parametrize("bits", [0, 1, 2, 3, 8, 11])
def test_every_index_decodes_and_no_code_exceeds_bits(allocation, bits):
    quantizer = CompandedMixtureQuantizer(create_random_mixture(5, 4), bits, allocation)
    codes = np.arange(2**bits, dtype="<u2")[:, None].view(np.uint8)[:, : bits_to_bytes(bits)]
    points = quantizer.decode(codes)
    assert len(np.unique(points, axis=0)) == quantizer.cell_counts.prod(axis=1).sum() > 2**bits / 2
    np.testing.assert_allclose(quantizer.decode(quantizer.encode(points)), points)
    outlier_codes = quantizer.encode(np.random.default_rng(0).standard_cauchy((500, 4)) ** 9)
    assert max(map(convert_code_to_integer, outlier_codes)) < 2**bits


def test_search_is_accurate_when_one_dimension_has_too_many_cells_for_float32():
    mixture = create_random_mixture(7, 10)
    mixture.variances[:, 0] *= 1e8
    quantizer, vectors = CompandedMixtureQuantizer(mixture, 60), mixture.sample(1000, np.random.default_rng(0))
    errors = []
    for m, cell_counts in enumerate(quantizer.cell_counts):
        coefficients = (vectors - mixture.means[m]) @ mixture.bases[m].T
        scales = np.sqrt(mixture.variances[m]) * taper_width(OPTIMAL_WIDTH, cell_counts)
        errors.append(np.square(coefficients - quantize_and_reconstruct(coefficients, cell_counts, scales)).sum(axis=1))
    assert len(errors) == len(mixture.weights)
    assert quantizer.cell_counts[:, 0].min() > 1 << 16
    assert np.mean(quantizer.search(vectors) == np.argmin(errors, axis=0)) > 0.99


def test_codes_are_independent_of_batch():
    mixture = create_random_mixture(7, 10)
    quantizer, vectors = CompandedMixtureQuantizer(mixture, 50), mixture.sample(200, np.random.default_rng(0))
    batch_codes = [quantizer.encode(batch) for batch in np.split(vectors, [0, 1, 70])]
    assert np.array_equal(np.vstack(batch_codes), quantizer.encode(vectors))


def test_encode_and_decode_reject_wrong_shapes():
    quantizer = CompandedMixtureQuantizer(create_random_mixture(2, 4), 20)
    with pytest.raises(MixvoxError, match=r"\(rows, 4\)"):
        quantizer.encode(np.zeros((3, 5)))
    with pytest.raises(MixvoxError, match=r"\(rows, 3\)"):
        quantizer.decode(np.zeros((3, 2), np.uint8))


@pytest.mark.parametrize("bits_per_dimension", [8, 16])
def test_distortion_on_gaussian_matches_high_rate_theory(bits_per_dimension):
    mixture = create_random_mixture(1, 8)
    vectors = mixture.sample(20_000, np.random.default_rng(0))
    quantizer = CompandedMixtureQuantizer(mixture, 8 * bits_per_dimension)
    expected = PANTER_DITE * np.exp(np.log(mixture.variances).mean()) / 4**bits_per_dimension
    assert np.mean((quantizer.decode(quantizer.encode(vectors)) - vectors) ** 2) == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize("k", [1, 8, 32])
def test_lower_bound_matches_closed_form_for_one_gaussian(k):
    mixture = create_random_mixture(1, k)
    vectors = mixture.sample(100_000, np.random.default_rng(0))
    bounds = compute_distortion_bounds(mixture, vectors, 4 * k, sample_count=100)
    sphere_coefficient = math.gamma(k / 2 + 1) ** (2 / k) / ((k + 2) * math.pi)
    zador_factor = 2 * math.pi * ((k + 2) / k) ** (k / 2 + 1) * np.exp(np.log(mixture.variances).mean()) / 4**4
    assert bounds.spherical == pytest.approx(sphere_coefficient * zador_factor, rel=0.1 if k == 1 else 0.01)


def test_upper_bound_matches_distortion_of_random_codebook():
    rng, k = np.random.default_rng(0), 4
    mixture = GaussianMixture(np.ones(2) / 2, np.zeros((2, k)), np.ones((2, k)), np.eye(k, dtype=np.float32)[None])
    vectors, codebook = rng.normal(size=(3000, k)), rng.normal(0, math.sqrt((k + 2) / k), (2048, k))
    errors = (np.square(codebook).sum(axis=1) - 2 * vectors @ codebook.T).min(axis=1) + np.square(vectors).sum(axis=1)
    assert errors.mean() / k == pytest.approx(compute_distortion_bounds(mixture, vectors, 11).random, rel=0.05)
