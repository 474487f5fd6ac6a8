"""The ML and CR-MDL estimators, against numerical minimisation of Ozerov and Kleijn's criteria."""

import numpy as np
import pytest
from scipy.optimize import minimize, minimize_scalar
from scipy.special import logsumexp

from mixvox.models.gain import cr_mdl_gain, estimate_cr_mdl_variances, ml_gain


@pytest.mark.parametrize("dimension", [1, 2, 40, 80, 1000])
def test_cr_mdl_gain_minimizes_eq_14(dimension):
    def evaluate_criterion(log_gain, row):
        return 2 * log_gain + logsumexp(row**2 / (3 * np.exp(2 * log_gain)))

    rng, shape = np.random.default_rng(dimension), (3, dimension)
    rows = np.vstack([rng.normal(size=shape), rng.standard_cauchy(shape), np.ones(dimension), np.eye(1, dimension)])
    for row, gain in zip(rows, cr_mdl_gain(rows), strict=True):
        optimum = minimize_scalar(evaluate_criterion, args=(row,), bounds=(-9, 12))
        assert gain == pytest.approx(np.exp(optimum.x), rel=1e-4)


@pytest.mark.parametrize("estimate_gain", [ml_gain, cr_mdl_gain])
def test_gain_is_proportional_to_scale_without_overflow(estimate_gain):
    scales = np.array([0, 1e-300, 1, 1e300])
    row = np.random.default_rng(0).laplace(size=80)
    with np.errstate(all="raise"):
        np.testing.assert_allclose(estimate_gain(scales[:, None] * row), scales * estimate_gain(row[None]), rtol=1e-5)


def test_ml_gain_is_root_mean_square():
    assert ml_gain(np.array([[3.0, -4.0, 0, 0]])) == pytest.approx([2.5])


def test_cr_mdl_variances_minimize_eq_12():
    def evaluate_criterion(log_variances):
        return log_variances.mean() + logsumexp(rows**2 / (3 * np.exp(log_variances)))

    rows = np.random.default_rng(0).laplace(size=(500, 4)) * [5, 1, 1, 0.01]
    optimum = minimize(evaluate_criterion, np.log(4 * rows.var(axis=0)))
    np.testing.assert_allclose(estimate_cr_mdl_variances(rows), np.exp(optimum.x), rtol=2e-3)
    assert estimate_cr_mdl_variances(rows * [1, 0, 1, 1])[1] == 0
