"""Gaussian and autoregressive mixtures, and the algorithms that fit them."""

import dataclasses

import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import scipy.stats
import sklearn.mixture

from mixvox.dsp.linear_prediction import compute_autocorrelation, solve_levinson
from mixvox.errors import MixvoxError
from mixvox.models.ar_kmeans import fit_ar_mixture
from mixvox.models.ar_mixture import ArMixture
from mixvox.models.mixture import GaussianMixture, fit_mixture


@pytest.fixture(scope="module")
def true_mixture():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(4, 6, 6))
    return GaussianMixture.from_covariances(
        np.array([0.1, 0.2, 0.3, 0.4]), 100 + 2 * rng.normal(size=(4, 6)), factors @ factors.mT + np.eye(6) / 10
    )


def test_field_names_equal_stored_tensor_names():
    assert [field.name for field in dataclasses.fields(GaussianMixture)] == ["weights", "means", "variances", "bases"]
    assert [field.name for field in dataclasses.fields(ArMixture)] == ["weights", "filters", "excitations"]


def test_log_density_matches_scipy(true_mixture):
    vectors = true_mixture.sample(300, np.random.default_rng(1))
    components = zip(true_mixture.weights, true_mixture.means, true_mixture.compute_covariances(), strict=True)
    expected_density = sum(
        weight * scipy.stats.multivariate_normal(mean, covariance).pdf(vectors)
        for weight, mean, covariance in components
    )
    np.testing.assert_allclose(true_mixture.compute_log_density(vectors), np.log(expected_density), atol=1e-3)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_em_matches_scikit_learn_from_same_initial_mixture(true_mixture):
    vectors = true_mixture.sample(4000, np.random.default_rng(1))
    initial = fit_mixture(vectors, 4, max_iterations=1)
    actual = fit_mixture(vectors, 4, max_iterations=15, tolerance=0, initial_mixture=initial)
    expected = sklearn.mixture.GaussianMixture(
        4,
        max_iter=15,
        tol=0,
        init_params="random",
        weights_init=initial.weights,
        means_init=initial.means,
        precisions_init=np.linalg.inv(initial.compute_covariances()),
    ).fit(vectors)
    np.testing.assert_allclose(actual.weights, expected.weights_, atol=1e-3)
    np.testing.assert_allclose(actual.means, expected.means_, atol=0.01)
    np.testing.assert_allclose(actual.compute_covariances(), expected.covariances_, atol=0.03)
    assert actual.compute_log_density(vectors).mean() == pytest.approx(expected.score(vectors), abs=1e-3)


def test_em_is_deterministic_and_converges_monotonically_to_true_likelihood(true_mixture):
    vectors, log_likelihoods = true_mixture.sample(4000, np.random.default_rng(1)), []
    fitted = fit_mixture(vectors, 6, seed=3, on_iteration=log_likelihoods.append)
    assert np.diff(log_likelihoods).min() > -1e-4
    assert log_likelihoods[-1] == pytest.approx(true_mixture.compute_log_density(vectors).mean(), abs=0.05)
    assert np.array_equal(fitted.bases, fit_mixture(vectors, 6, seed=3).bases)


def test_em_reinitializes_empty_component(true_mixture):
    vectors = true_mixture.sample(2000, np.random.default_rng(1))
    initial = dataclasses.replace(true_mixture, means=true_mixture.means + 1e3 * np.eye(4, 6)[:, :1])
    assert fit_mixture(vectors, 4, initial_mixture=initial).weights.min() > 0.02


DEGENERATE_DATA = {
    "one dimension": lambda rng: rng.normal(size=(50, 1)),
    "constant columns": lambda rng: rng.normal(size=(200, 5)) * [1, 0, 1, 0, 0] + 7,
    "two distinct rows": lambda rng: np.tile(rng.integers(256, size=(2, 9), dtype=np.uint8), (20, 1)),
    "all zeros": lambda rng: np.zeros((9, 3)),
    "fewer rows than dimensions": lambda rng: rng.normal(size=(8, 301)).astype(np.float32),
    "tiny, with an outlier": lambda rng: 1e-30 * np.vstack([rng.normal(size=(500, 40)), np.full((1, 40), 1e6)]),
}


@pytest.mark.parametrize("name", DEGENERATE_DATA)
def test_em_returns_valid_mixture_for_degenerate_data(name):
    vectors = DEGENERATE_DATA[name](np.random.default_rng(0))
    mixture = fit_mixture(vectors, 8, max_iterations=10, variance_floor=1e-5)
    assert mixture.weights.min() > 0
    assert mixture.variances.min() > 0.99e-5 * vectors.var(axis=0, dtype=float).mean()
    assert np.isfinite(mixture.compute_log_density(vectors)).all()


def test_prior_covariance_has_weight_of_prior_row_count():
    vectors = np.random.default_rng(0).normal(size=(30, 3))
    fitted = fit_mixture(vectors, 1, prior_row_count=10, prior_covariance=5 * np.eye(3))
    expected = (30 * np.cov(vectors.T, ddof=0) + 50 * np.eye(3)) / 40
    np.testing.assert_allclose(fitted.compute_covariances()[0], expected, atol=1e-4)


def test_fit_rejects_fewer_vectors_than_components():
    with pytest.raises(MixvoxError, match="3 vectors cannot fit 4"):
        fit_mixture(np.eye(3), 4)
    with pytest.raises(MixvoxError, match="3 vectors cannot fit 4"):
        fit_ar_mixture(np.eye(3), 4, 1)


def test_levinson_solves_normal_equations_and_accepts_silence():
    frames = np.random.default_rng(0).normal(size=(3, 100)).cumsum(axis=1) * [[1], [1e-6], [0]]
    correlations = compute_autocorrelation(frames, 6)
    np.testing.assert_allclose(correlations[0], np.correlate(frames[0], frames[0], "full")[99:106])
    filters, errors = solve_levinson(correlations)
    for row in (0, 1):
        expected = scipy.linalg.solve_toeplitz(correlations[row, :-1], -correlations[row, 1:])
        np.testing.assert_allclose(filters[row, 1:], expected, atol=1e-9)
        assert errors[row] == pytest.approx(np.square(np.convolve(frames[row], filters[row])).sum())
    assert (filters[2].tolist(), errors[2]) == ([1, 0, 0, 0, 0, 0, 0], 0)


FILTERS = np.array([[1, -1.2, 0.6], [1, 0.9, 0.4]])


def generate_ar_vectors(filter_coefficients, excitation_deviation, vector_count):
    noise = np.random.default_rng(vector_count).normal(0, excitation_deviation, vector_count * 256)
    return scipy.signal.lfilter([1], filter_coefficients, noise).reshape(vector_count, 256)


def test_k_means_recovers_two_ar_processes():
    vectors = np.vstack([generate_ar_vectors(FILTERS[0], 1, 300), generate_ar_vectors(FILTERS[1], 3, 100)])
    distortions = []
    fitted = fit_ar_mixture(vectors, 2, 2, iteration_count=8, on_iteration=distortions.append)
    order = np.argsort(fitted.excitations)
    np.testing.assert_allclose(fitted.filters[order], FILTERS, atol=0.03)
    np.testing.assert_allclose(fitted.excitations[order], [1, 9], rtol=0.06)
    np.testing.assert_allclose(fitted.weights[order], [0.75, 0.25])
    assert np.diff(distortions).max() < 1e-12 < distortions[-1]


def test_real_dft_coefficients_have_variances_of_eq_13():
    mixture = ArMixture(np.ones(1), FILTERS[1:], np.array([4.0])).to_gaussian_mixture(256)
    basis = mixture.bases[0]
    np.testing.assert_allclose(basis @ basis.T, np.eye(256), atol=1e-6)
    np.testing.assert_allclose(mixture.variances[0, :129], 4 / np.abs(np.fft.rfft(FILTERS[1], 256)) ** 2, rtol=1e-12)
    coefficients = generate_ar_vectors(FILTERS[1], 2, 3000) @ basis.T
    np.testing.assert_allclose(coefficients.var(axis=0), mixture.variances[0], rtol=0.15)
