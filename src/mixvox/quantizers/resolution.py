"""The constrained-resolution (fixed-rate) quantiser for a sequence of Gaussian models (Ozerov and Kleijn, eq. 1-3).

Vectors are in the KLT domain. Model n has the variances gains[n]² × shapes[n], or gains[n]² × shapes[0] if there is
only one shape. The bit allocation depends on the shape alone. The `ar-klt` and `mlt` codecs store these codes.

Normative (bit-exact).
"""

import numpy as np

from mixvox.arrays import Float64
from mixvox.entropy import mixed_radix
from mixvox.quantizers import companded
from mixvox.quantizers.allocation import allocate


def encode(values: Float64, shapes: Float64, gains: Float64, bits: int) -> bytes:
    """Quantise (vectors, K) `values` to `bits` bits per vector, and return the concatenated codes."""
    cell_counts, deviations = allocate(shapes, bits), gains[:, None] * np.sqrt(shapes)
    cells = companded.quantize_array(values / np.where(deviations > 0, deviations, np.inf), cell_counts)
    return mixed_radix.join_codes(mixed_radix.pack_digits(cells, cell_counts, bits), bits)


def decode(data: bytes, shapes: Float64, gains: Float64, bits: int) -> Float64:
    """Return the (vectors, K) values that `encode` coded with the same `shapes`, `gains` and `bits`."""
    cell_counts = allocate(shapes, bits)
    cells = mixed_radix.unpack_digits(mixed_radix.split_codes(data, len(gains), bits), cell_counts, bits)
    return companded.reconstruct_array(cells, cell_counts) * (gains[:, None] * np.sqrt(shapes))
