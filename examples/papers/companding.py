"""Samuelsson's companded mixture quantiser (eq. 3 to 6) in plain NumPy, checked against mixvox.

Each component applies its KLT to a vector. Each coefficient is then compressed with the normal CDF Φ, quantised
uniformly, and expanded with Φ⁻¹. The encoder selects the component with the lowest error. The plot shows the
reconstruction points that a mixture of two components uses.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import norm

from mixvox.models.mixture import GaussianMixture
from mixvox.quantizers.companded_mixture import CompandedMixtureQuantizer

BITS = 8
COMPANDER_WIDTH = np.sqrt(3)  # This is the paper's c, which is optimal at high rate.


def quantize_with_component(vectors, mean, basis, variances, cell_counts):
    """Return the reconstruction of each vector by one component's quantiser."""
    scales = COMPANDER_WIDTH * np.sqrt(variances)
    coefficients = (vectors - mean) @ basis.T
    cells = np.minimum(np.floor(cell_counts * norm.cdf(coefficients / scales)), cell_counts - 1)  # eq. 3 and 4
    return mean + (scales * norm.ppf((cells + 0.5) / cell_counts)) @ basis  # eq. 5 and 6


def main(plot_path="companding.png"):
    bases = np.array([[[0.8, 0.6], [-0.6, 0.8]], [[0, 1], [1, 0]]], np.float32)
    mixture = GaussianMixture(np.full(2, 0.5), np.array([[-1.0, 0], [2, 0]]), np.array([[2, 0.1], [1, 0.25]]), bases)
    vectors = mixture.sample(2000, np.random.default_rng(0))
    quantizer = CompandedMixtureQuantizer(mixture, BITS, taper=False)

    components = zip(mixture.means, mixture.bases, mixture.variances, quantizer.cell_counts, strict=True)
    candidates = np.array([quantize_with_component(vectors, *component) for component in components])
    labels = np.square(candidates - vectors).sum(axis=2).argmin(axis=0)
    points = candidates[labels, np.arange(len(vectors))]
    is_match = np.isclose(quantizer.decode(quantizer.encode(vectors)), points, atol=1e-5).all(axis=1)
    assert is_match.mean() > 0.98  # The search in mixvox is approximate, so it can break a near tie differently.

    axes = (figure := Figure(layout="constrained")).subplots()
    axes.scatter(*vectors.T, 2, "lightgrey")
    axes.scatter(*points.T, 8, labels, cmap="coolwarm")
    axes.set(aspect="equal", title=f"{BITS} bits, with {quantizer.cell_counts.tolist()} cells")
    figure.savefig(plot_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
