"""Ozerov and Kleijn's CR-MDL (eq. 14) against maximum likelihood (eq. 10) in plain NumPy, checked against mixvox.

Speech has heavier tails than a Gaussian, and a compander's cells are wide in the tails, so the maximum-likelihood model
is too narrow. CR-MDL (constrained-resolution minimum description length) selects the standard deviation at which
high-rate theory predicts the lowest error.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import norm

from mixvox.models.gain import cr_mdl_gain, ml_gain

VALUES, CELL_COUNT = np.random.default_rng(0).laplace(size=20_000), 2**16
SIGMAS = np.geomspace(1.3, 5, 150)[:, None]


def main(plot_path="cr_mdl.png"):
    predicted = np.mean(2 * np.pi * 3 * SIGMAS**2 * np.exp(VALUES**2 / (3 * SIGMAS**2)), axis=1) / (12 * CELL_COUNT**2)
    cells = np.floor(CELL_COUNT * norm.cdf(VALUES, scale=np.sqrt(3) * SIGMAS))
    measured = np.mean((norm.ppf((cells + 0.5) / CELL_COUNT, scale=np.sqrt(3) * SIGMAS) - VALUES) ** 2, axis=1)

    ml_sigma = np.sqrt(np.mean(VALUES**2))  # eq. 10
    cr_mdl_sigma = SIGMAS[predicted.argmin(), 0]  # the minimum of eq. 14
    assert np.allclose([ml_sigma, cr_mdl_sigma], [ml_gain(VALUES[None])[0], cr_mdl_gain(VALUES[None])[0]], rtol=0.005)
    assert np.interp(cr_mdl_sigma, SIGMAS[:, 0], measured) < np.interp(ml_sigma, SIGMAS[:, 0], measured)

    axes = (figure := Figure(layout="constrained")).subplots()
    axes.plot(SIGMAS, 10 * np.log10(measured), ".", color="lightgrey", label="Measured")
    axes.plot(SIGMAS, 10 * np.log10(predicted), label="High-rate theory")
    axes.axvline(ml_sigma, color="red", label="Maximum likelihood")
    axes.axvline(cr_mdl_sigma, color="green", label="CR-MDL")
    axes.set(xlabel="The model's standard deviation", ylabel="Mean squared error, dB", title="Laplacian values")
    axes.legend()
    figure.savefig(plot_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
