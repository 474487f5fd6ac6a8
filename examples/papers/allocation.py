"""Bit allocation between dimensions (Samuelsson, eq. 10) in plain NumPy, checked against mixvox.

Each dimension gets cells in proportion to its standard deviation, so that all have the same error. A dimension that
would get less than one cell gets exactly one, and the bits are allocated again among the others. mixvox differs
slightly, because its cell counts must be integers.
"""

import sys

import numpy as np
from matplotlib.figure import Figure

from mixvox.quantizers.allocation import allocate

VARIANCES = 0.6 ** np.arange(16)


def allocate_bits(variances, total_bits):
    """Return the bits of each dimension. `variances` must be in decreasing order."""
    bits = total_bits / len(variances) + (np.log2(variances) - np.log2(variances).mean()) / 2  # eq. 10
    return bits if bits[-1] >= 0 else np.append(allocate_bits(variances[:-1], total_bits), 0)


def main(plot_path="allocation.png"):
    axes = (figure := Figure(layout="constrained")).subplots()
    for total_bits in (16, 48, 128):
        expected, actual = allocate_bits(VARIANCES, total_bits), np.log2(allocate(VARIANCES[None], total_bits)[0])
        assert total_bits - 0.5 < actual.sum() <= total_bits
        assert np.abs(actual - expected).max() < (0.1 if total_bits == 128 else 1)  # Eq. 10 assumes a high rate.
        (line,) = axes.plot(expected, label=f"{total_bits} bits")
        axes.plot(actual, "o", color=line.get_color())
    axes.set(xlabel="Dimension", ylabel="Bits", title="Eq. 10 as lines, and mixvox as points")
    axes.legend()
    figure.savefig(plot_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
