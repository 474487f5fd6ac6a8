"""The tables that the trellis coders derive from a Gaussian mixture.

Both trellis coders code a row as the label of a component, followed by its coefficients in that component's KLT domain.

Normative (bit-exact) in the labels and steps, and within a tolerance in the inverse KLT.
"""

from functools import cached_property

import numpy as np

from mixvox.arrays import Float32, Float64, Int64, UInt8
from mixvox.entropy import range_coder
from mixvox.kernels.compiler import jit
from mixvox.kernels.elementary import LN2, compute_log
from mixvox.kernels.simd import LANES, allocate_aligned
from mixvox.models.mixture import GaussianMixture
from mixvox.quantizers import trellis
from mixvox.units import ceil_div

MAX_COMPONENTS = 1024

_MAX_LABEL_BITS = 12
_MIN_LABEL_FREQUENCY = range_coder.TOTAL_FREQUENCY >> _MAX_LABEL_BITS


class TrellisMixture:
    """A mixture for rows of about unit variance. Each component's variances must be positive and in decreasing order.

    The pickles of mixvox 0.1 name this class and its module.
    """

    def __init__(self, mixture: GaussianMixture) -> None:
        self.means, self.bases = mixture.means.astype(np.float32), mixture.bases
        self.variances = np.ascontiguousarray(mixture.variances)
        self.dimension = self.means.shape[1]

        # The range coder's interval for the label m is [label_starts[m], label_starts[m + 1]).
        cumulative_weights = np.cumsum(np.concatenate([[0], mixture.weights]))
        unreserved_frequency = range_coder.TOTAL_FREQUENCY - _MIN_LABEL_FREQUENCY * len(self.means)
        weighted_starts = (cumulative_weights / cumulative_weights[-1] * unreserved_frequency).astype(np.int64)
        self.label_starts = weighted_starts + _MIN_LABEL_FREQUENCY * np.arange(len(cumulative_weights))
        self.label_probabilities = np.diff(self.label_starts) / range_coder.TOTAL_FREQUENCY
        self.label_bits = np.array([-compute_log(probability) / LN2 for probability in self.label_probabilities])

    @cached_property
    def transposed_bases(self) -> Float32:
        """The bases for the forward KLT: an eigenvector in each column, padded with zeros to a multiple of LANES."""
        transposed = allocate_aligned((len(self.bases), self.dimension, LANES * ceil_div(self.dimension, LANES)))
        transposed[:, :, : self.dimension] = self.bases.mT
        return transposed

    def find_step_for_bits(self, bits: float) -> float:
        """Return the step at which vectors drawn from the mixture take about `bits` bits each, including the label."""
        coefficient_bits = bits - self.label_probabilities @ self.label_bits
        return trellis.find_step_for_bits(self.variances, self.label_probabilities, coefficient_bits)

    def reconstruct_rows(self, coefficients: Float64, labels: Int64) -> Float64:
        """Return the rows whose (rows, K) `coefficients` are in the KLT domains of the components in `labels`."""
        return _apply_inverse_klt(coefficients, labels, labels.argsort(), self.means, self.bases)


@jit.compile_fastmath
def _apply_inverse_klt(coefficients: Float64, labels: Int64, order: Int64, means: Float32, bases: Float32) -> Float64:
    """Return each row's mean plus its weighted eigenvectors. `order` sorts the labels, so that a basis stays in cache.

    Coefficients of zero are skipped, and each pass over a row adds four eigenvectors.
    """
    rows, dimension = np.empty_like(coefficients), coefficients.shape[1]
    indices, values = np.zeros(dimension + 4, np.uint64), np.empty(dimension + 4)  # These list the non-zero ones.
    for n in order:
        row, basis, nonzero_count = rows[n], bases[labels[n]], 0
        for k in range(dimension):
            row[k], indices[nonzero_count], values[nonzero_count] = means[labels[n], k], k, coefficients[n, k]
            nonzero_count += coefficients[n, k] != 0
        for i in range(nonzero_count, nonzero_count + 4):
            values[i] = 0
        for i in range(0, nonzero_count, 4):
            vector0, vector1 = basis[indices[i]], basis[indices[i + 1]]
            vector2, vector3 = basis[indices[i + 2]], basis[indices[i + 3]]
            value0, value1, value2, value3 = values[i], values[i + 1], values[i + 2], values[i + 3]
            for j in range(dimension):
                row[j] += value0 * vector0[j] + value1 * vector1[j] + value2 * vector2[j] + value3 * vector3[j]
    return rows


@jit.compile_inlined
def write_label(coder_state: Int64, buffer: UInt8, label_starts: Int64, label: int) -> None:
    """Write a component's `label` under the cumulative frequencies `label_starts`."""
    range_coder.encode_interval(coder_state, buffer, label_starts[label], label_starts[label + 1])


@jit.compile_nonallocating
def read_label(coder_state: Int64, buffer: UInt8, label_starts: Int64) -> int:
    """Read and return the label that `write_label` wrote."""
    target, label = range_coder.peek_target(coder_state), 0
    while label + 2 < len(label_starts) and label_starts[label + 1] <= target:
        label += 1
    range_coder.consume_interval(coder_state, buffer, label_starts[label], label_starts[label + 1])
    return label
