"""The companded mixture quantiser (Samuelsson, sections 2.1, 2.2 and 3.1).

Each component has a KLT followed by companded scalar quantisers. The encoder tries every component, and sends the best
result as one index, which identifies both the component and the cells. The choice of component is not normative, and is
in `search.companded`.

Normative (bit-exact).
"""

import math
from functools import cached_property
from itertools import accumulate
from typing import Literal

import numpy as np

from mixvox.arrays import Array, Float32, Float64, Int64, UInt8
from mixvox.entropy import mixed_radix
from mixvox.entropy.mixed_radix import Limbs, add_offset, compose_index, decompose_index, is_less_than
from mixvox.errors import MixvoxError
from mixvox.kernels.compiler import jit
from mixvox.models.mixture import GaussianMixture
from mixvox.quantizers.allocation import allocate, compute_component_scores, compute_component_shares
from mixvox.quantizers.companded import OPTIMAL_WIDTH, quantize_value, reconstruct_value, taper_width
from mixvox.quantizers.search.companded import ComponentSearch
from mixvox.units import bits_to_bytes

Allocation = Literal["equal", "high-rate"]  # Components get equal shares of the indices, or the shares of eq. 9.

_MAX_SCORE_FLOOR = 1 / 64
_MAX_FLOAT_BITS = 999  # Bit counts are limited to this where 2^−bits would underflow.


class CompandedMixtureQuantizer:
    """Codes K-dimensional vectors in exactly `bits` bits each.

    `width` is the compander width c_c. With `taper`, it is reduced in dimensions with few cells, unlike in the paper.
    Eq. 9 gives no index to a component of very small variance. With `keep_narrow`, such a component gets at least one,
    unless indices are scarce. Only the lowest fraction `share` of the indices is used.

    `components` lists the mixture's components that have indices, and `cell_counts` has a row for each of them.
    The pickles of mixvox 0.1 name this class and its module.
    """

    def __init__(
        self,
        mixture: GaussianMixture,
        bits: int,
        allocation: Allocation = "equal",
        width: float = OPTIMAL_WIDTH,
        taper: bool = True,
        keep_narrow: bool = False,
        share: float = 1.0,
    ) -> None:
        weights, variances = mixture.weights, np.ascontiguousarray(mixture.variances, np.float64)
        scores = np.ones(len(weights)) if allocation == "equal" else compute_component_scores(weights, variances)
        if keep_narrow:
            score_for_two_indices = math.ldexp(2 * len(scores), -min(bits, _MAX_FLOAT_BITS))
            scores = np.maximum(scores, min(score_for_two_indices, _MAX_SCORE_FLOOR))
        shares = compute_component_shares(scores, weights, bits, share)
        self.components = active = np.flatnonzero(shares)
        self.bits = bits
        self.cell_counts = allocate(variances[active], bits, shares[active])
        self._scales = np.sqrt(variances[active]) * (taper_width(width, self.cell_counts) if taper else width)
        self._means = np.ascontiguousarray(mixture.means[active], np.float64)
        needs_every_basis = len(mixture.bases) in (1, len(active))
        self._bases = np.ascontiguousarray(mixture.bases if needs_every_basis else mixture.bases[active])
        self._offsets = _compute_index_offsets(self.cell_counts, bits)

    def encode(self, vectors: Array) -> UInt8:
        """Return the (rows, ⌈bits/8⌉) codes of (rows, K) finite `vectors`."""
        vectors = self._check_vectors(vectors)
        indices = np.zeros((len(vectors), self._offsets.shape[1]), np.uint32)
        labels = self.search(vectors)
        _encode_rows(vectors, labels, self._means, self._bases, self._scales, self.cell_counts, self._offsets, indices)
        return mixed_radix.limbs_to_codes(indices, self.bits)

    def decode(self, codes: UInt8) -> Float64:
        """Return the (rows, K) vectors of (rows, ⌈bits/8⌉) `codes`. Every code is valid."""
        code_size = bits_to_bytes(self.bits)
        if codes.ndim != 2 or codes.shape[1] != code_size:
            raise MixvoxError(f"codes of {self.bits} bits must have shape (rows, {code_size}), not {codes.shape}")
        indices = mixed_radix.codes_to_limbs(codes, self.bits)
        return _decode_rows(indices, self._means, self._bases, self._scales, self.cell_counts, self._offsets)

    def search(self, vectors: Array) -> Int64:
        """Return, for each vector, the index into `components` of the one that gives the lowest squared error."""
        return self._component_search.find_best_components(self._check_vectors(vectors))

    @cached_property
    def _component_search(self) -> ComponentSearch:
        return ComponentSearch(self._means, self._bases, self._scales, self.cell_counts, self.bits)

    def _check_vectors(self, vectors: Array) -> Float64:
        """Check the shape of `vectors`, and return them in the array type that the kernels are compiled for."""
        dimension = self._means.shape[1]
        if vectors.ndim != 2 or vectors.shape[1] != dimension:
            raise MixvoxError(f"vectors must have shape (rows, {dimension}), not {vectors.shape}")
        return np.require(vectors, np.float64, ["C", "W"])


def _compute_index_offsets(cell_counts: Int64, bits: int) -> Limbs:
    """Return the first index of each component. Its indices directly follow those of the previous component."""
    size = mixed_radix.count_limb_bytes(bits)
    offsets = accumulate(map(math.prod, cell_counts[:-1].tolist()), initial=0)
    offset_bytes = np.frombuffer(b"".join(offset.to_bytes(size, "little") for offset in offsets), np.uint8)
    return mixed_radix.codes_to_limbs(offset_bytes.reshape(-1, size), bits)


@jit.compile_fastmath
def _encode_rows(
    vectors: Float64,
    labels: Int64,
    means: Float64,
    bases: Float32,
    scales: Float64,
    cell_counts: Int64,
    offsets: Limbs,
    indices: Limbs,
) -> None:
    """Quantise each vector with the component in `labels`, and write its index to `indices`, which must be zero."""
    dimension = vectors.shape[1]
    centred, cells = np.empty(dimension), np.empty(dimension, np.int64)
    for row in range(len(vectors)):
        m = labels[row]
        basis = bases[m % len(bases)]
        for j in range(dimension):
            centred[j] = vectors[row, j] - means[m, j]
        for k in range(dimension):
            coefficient = 0.0
            for j in range(dimension):
                coefficient += basis[k, j] * centred[j]
            cells[k] = quantize_value(coefficient / scales[m, k], cell_counts[m, k])
        compose_index(cells, cell_counts[m], indices[row])
        add_offset(indices[row], offsets[m], 1)


@jit.compile_strict
def _decode_rows(
    indices: Limbs, means: Float64, bases: Float32, scales: Float64, cell_counts: Int64, offsets: Limbs
) -> Float64:
    """Return the vector of each index. This overwrites `indices`."""
    dimension = means.shape[1]
    vectors, cells = np.empty((len(indices), dimension)), np.empty(dimension, np.int64)
    for row in range(len(indices)):
        index, vector = indices[row], vectors[row]
        m, stop = 0, len(offsets)  # A binary search finds the component m whose range contains the index.
        while stop - m > 1:
            middle = (m + stop) // 2
            m, stop = (m, middle) if is_less_than(index, offsets[middle]) else (middle, stop)
        add_offset(index, offsets[m], -1)
        decompose_index(index, cell_counts[m], cells)
        basis = bases[m % len(bases)]
        for j in range(dimension):
            vector[j] = means[m, j]
        for k in range(dimension):
            if cell_counts[m, k] > 1:
                coefficient = scales[m, k] * reconstruct_value(cells[k], cell_counts[m, k])
                for j in range(dimension):
                    vector[j] += coefficient * basis[k, j]
    return vectors
