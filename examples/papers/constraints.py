"""Ozerov and Kleijn's two quantisers (eq. 1 to 6) in plain NumPy, checked against high-rate theory (eq. 7) and mixvox.

Under constrained resolution, every value takes the same number of bits. Under constrained entropy, every cell has the
same width, and an improbable value takes more bits. On a Gaussian both gain 6 dB per bit, and constrained entropy has
2.8 dB less error.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import norm

from mixvox.quantizers import resolution, uniform

VALUES, BIT_COUNTS = np.random.default_rng(0).normal(size=(50_000, 1)), np.arange(1, 8)


def quantize_at_constrained_resolution(bits):
    """Return the rate in bits per value, and the reconstructed values."""
    cells = np.floor(2**bits * norm.cdf(VALUES / np.sqrt(3)))
    points = np.sqrt(3) * norm.ppf((cells + 0.5) / 2**bits)  # eq. 1 to 3
    shapes, gains = np.ones((1, 1)), np.ones(len(VALUES))
    data = resolution.encode(VALUES, shapes, gains, int(bits))
    assert np.allclose(resolution.decode(data, shapes, gains, int(bits)), points)
    return bits, points


def quantize_at_constrained_entropy(bits):
    """Return the rate in bits per value, which is close to `bits`, and the reconstructed values."""
    step, deviations = np.sqrt(2 * np.pi * np.e) / 2**bits, np.ones_like(VALUES)
    points = step * np.round(VALUES / step)  # eq. 4
    entropy = -np.log2(norm.cdf(points + step / 2) - norm.cdf(points - step / 2)).mean()  # eq. 5
    data = uniform.encode(VALUES, deviations, step)
    assert np.allclose(uniform.decode(data, deviations, step), points)
    assert abs(8 * len(data) / len(VALUES) - entropy) < 0.01
    return entropy, points


# Each quantiser, with the error that high-rate theory extrapolates to 0 bits for a unit Gaussian (eq. 8 and 9).
QUANTIZERS = {
    "Constrained resolution": (quantize_at_constrained_resolution, np.sqrt(3) * np.pi / 2),
    "Constrained entropy": (quantize_at_constrained_entropy, np.pi * np.e / 6),
}


def main(plot_path="constraints.png"):
    axes = (figure := Figure(layout="constrained")).subplots()
    for name, (quantize, zero_rate_error) in QUANTIZERS.items():
        results = map(quantize, BIT_COUNTS)
        rates, errors = np.transpose([(rate, np.mean((points - VALUES) ** 2)) for rate, points in results])
        measured_db, predicted_db = 10 * np.log10([errors, zero_rate_error / 4**rates])  # eq. 7
        assert abs(measured_db[-1] - predicted_db[-1]) < 0.2
        (line,) = axes.plot(rates, predicted_db, label=name)
        axes.plot(rates, measured_db, "o", color=line.get_color())
    axes.set(xlabel="Bits per value", ylabel="Mean squared error, dB", title="Theory as lines, measurements as points")
    axes.legend()
    figure.savefig(plot_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
