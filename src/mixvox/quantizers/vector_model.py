"""The model file of a `MixtureQuantizer`, and the coder that it implies for each number of bits.

The coders work on *rows*, which are standardised vectors: row = (vector − centre) / scale. The file holds:

    weights, means, variances, bases   the mixture of the rows
    companded_variances                its CR-MDL variances, for the companded quantiser
    single_weights, single_means, …    one Gaussian that is fitted to the rows
    single_wins                        for codes of 1, 2, … bits, whether that Gaussian replaces the mixture
    centre; the setting `spread`       the centre and the scale
    bounds                             the minimum and the maximum of each column of the training vectors
    anchors                            the outlier offsets (see `outlier_rows`)

Normative (bit-exact) in the selection of a coder, and within a tolerance in the conversion of rows to vectors.
"""

from dataclasses import replace

import numpy as np

from mixvox.arrays import Array, Float64
from mixvox.errors import MixvoxError
from mixvox.kernels.compiler import jit
from mixvox.models.file import ModelFile
from mixvox.models.mixture import GaussianMixture
from mixvox.models.mixture_io import VARIANCE_RANGE, read_mixture
from mixvox.quantizers import outlier_rows
from mixvox.quantizers.companded_mixture import CompandedMixtureQuantizer
from mixvox.quantizers.search.rows import OutlierRowEncoder, TrellisRowEncoder
from mixvox.quantizers.trellis_mixture import MAX_COMPONENTS, TrellisMixture

KIND = "vectors-2"
LEGACY_KIND = "vectors"  # The models of mixvox 0.1 have no outlier offsets, and reserve no escape codes.
MAX_DIMENSION = 4096
MAX_BITS = 32 * MAX_DIMENSION
MAX_BITS_PER_DIMENSION = 24  # This is the precision of float32 eigenvectors. A wider row is padded.
MAX_VALUE = 1e100
MAX_DEVIATIONS = 1e15  # This limit on the values of a row keeps their squares within float32.

_SCALE_RANGE = 1e-200, 10 * MAX_VALUE
_MAX_SINGLE_GAUSSIAN_BITS = 24
_MAX_NOISE_STEPS = 2  # Quantisation moves a value by at most about this many steps.

type RowCoder = TrellisRowEncoder | CompandedMixtureQuantizer | OutlierRowEncoder


class VectorModel:
    """The validated contents of a model file."""

    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self.mixture = read_mixture(file, range(1, MAX_COMPONENTS + 1), range(1, MAX_DIMENSION + 1))
        self.component_count, self.dimension = shape = self.mixture.means.shape
        self.trellis_mixture = TrellisMixture(self.mixture)
        companded_variances = file.get_bounded_array("companded_variances", *VARIANCE_RANGE, *shape)
        self._companded_mixture = replace(self.mixture, variances=companded_variances)
        self._single_gaussian = read_mixture(file, 1, self.dimension, "single_")
        self._prefers_single_gaussian = file.get_array("single_wins", np.bool_, range(_MAX_SINGLE_GAUSSIAN_BITS + 1))
        self.scale = file.get_number("spread", *_SCALE_RANGE)
        self.centre = file.get_bounded_array("centre", -MAX_VALUE, MAX_VALUE, self.dimension)
        self._vector_bounds = file.get_bounded_array("bounds", -MAX_VALUE, MAX_VALUE, 2, self.dimension)
        self.row_bounds = (self._vector_bounds - self.centre) / self.scale
        self._outlier_offsets = None
        if file.kind != LEGACY_KIND:
            offsets_shape = range(1, outlier_rows.MAX_OUTLIER_OFFSETS + 1), self.dimension
            self._outlier_offsets = file.get_bounded_array("anchors", -MAX_DEVIATIONS, MAX_DEVIATIONS, *offsets_shape)

    def create_row_coder(self, bits: int) -> tuple[RowCoder, float]:
        """Return the coder for fixed rows of `bits` bits, and the step at which a stream has about the same rate."""
        outlier_offsets = self._outlier_offsets if bits >= outlier_rows.MIN_BITS else None
        share = 1.0 if outlier_offsets is None else outlier_rows.INLIER_SHARE
        trellis_coder = TrellisRowEncoder(self.trellis_mixture, bits, share)
        inlier_coder: TrellisRowEncoder | CompandedMixtureQuantizer = trellis_coder
        if not trellis_coder.is_suitable:
            is_single = bits <= len(self._prefers_single_gaussian) and self._prefers_single_gaussian[bits - 1]
            mixture = self._single_gaussian if is_single else self._companded_mixture
            inlier_coder = create_companded_coder(mixture, bits, share)
        if outlier_offsets is None:
            return inlier_coder, trellis_coder.step
        coder = OutlierRowEncoder(inlier_coder, self._single_gaussian, outlier_offsets, bits, self.row_bounds)
        return coder, trellis_coder.step

    def standardize_vectors(self, vectors: Array) -> Float64:
        """Return the rows for (rows, K) `vectors`."""
        centred = np.subtract(vectors, self.centre, dtype=np.float64, order="C")
        if (peak := max(centred.max(initial=0), -centred.min(initial=0))) > MAX_DEVIATIONS * self.scale:
            raise MixvoxError(
                f"a vector is {float(peak) / self.scale:.3g} standard deviations from the training rows, "
                f"which is over the limit of {MAX_DEVIATIONS:g}"
            )
        return np.divide(centred, self.scale, out=centred)

    def restore_vectors(self, rows: Float64, step: float) -> Float64:
        """Convert decoded `rows` to vectors in place, and return them.

        A value outside its column's training range moves towards it, by no more than quantisation with this `step`
        could have moved it.
        """
        max_corrections = np.full(len(rows), _MAX_NOISE_STEPS * step * self.scale)
        _unstandardize_and_clip(rows, self.scale, self.centre, self._vector_bounds, max_corrections)
        return rows

    def restore_flagged_vectors(self, rows: Float64, is_out_of_range: Array) -> Float64:
        """Convert decoded `rows` to vectors in place, and return them.

        A row is clipped to the training range unless its element of `is_out_of_range` is set.
        """
        max_corrections = np.where(is_out_of_range, 0, np.inf)
        _unstandardize_and_clip(rows, self.scale, self.centre, self._vector_bounds, max_corrections)
        return rows


@jit.compile_nonallocating
def _unstandardize_and_clip(
    rows: Float64, scale: float, centre: Float64, bounds: Float64, max_corrections: Float64
) -> None:
    """Convert `rows` to vectors in place. The values of row n move towards `bounds` by at most `max_corrections[n]`."""
    for n in range(len(rows)):
        row, max_correction = rows[n], max_corrections[n]
        for k in range(len(row)):
            value = row[k] * scale + centre[k]
            clipped = min(max(value, bounds[0, k]), bounds[1, k])
            row[k] = min(max(clipped, value - max_correction), value + max_correction)


def create_companded_coder(mixture: GaussianMixture, bits: int, share: float = 1.0) -> CompandedMixtureQuantizer:
    """Return the companded quantiser for rows of `bits` bits, which uses the lowest fraction `share` of the codes."""
    return CompandedMixtureQuantizer(mixture, bits, "high-rate", keep_narrow=True, share=share)
