"""An escape code within fixed-width rows, for a vector that lies far outside the range of the training rows.

A quantiser that is fitted to the training rows (the *inlier coder*) overloads on such a vector at any number of bits.
It therefore leaves the top 1/64 of the codes unused. From its most significant bit, an escape code has:

    FLAG_BITS ones
    an escape header of 7 bits, which selects a transform that brings the vector into range
    a companded code of the transformed vector

A header below EXPONENT_COUNT divides the vector by 2^header. A higher one subtracts an *outlier offset*, which is one
of the vectors that the model stores for its training data's outliers. `search.rows` decides which vectors to escape.

Normative (bit-exact).
"""

from functools import cached_property

import numpy as np

from mixvox.arrays import Float64, UInt8
from mixvox.entropy.mixed_radix import bits_to_codes, codes_to_bits
from mixvox.models.mixture import GaussianMixture
from mixvox.quantizers.companded_mixture import CompandedMixtureQuantizer
from mixvox.quantizers.trellis_rows import TrellisRows

FLAG_BITS, _HEADER_BITS = 6, 7
_PREFIX_BITS = FLAG_BITS + _HEADER_BITS
EXPONENT_COUNT = MAX_OUTLIER_OFFSETS = 2**_HEADER_BITS // 2
INLIER_SHARE = 1 - 2.0**-FLAG_BITS  # The inlier coder may use this fraction of the codes.
MIN_BITS = 16  # A shorter row would have almost no bits left for the vector.


class OutlierRows:
    """Decodes rows of `bits` bits, each of which is either a code of `inlier_coder` or an escape code.

    `single_gaussian` is a one-component fit to the training rows. `outlier_offsets` is (count, K), with count >= 1.
    """

    def __init__(
        self,
        inlier_coder: TrellisRows | CompandedMixtureQuantizer,
        single_gaussian: GaussianMixture,
        outlier_offsets: Float64,
        bits: int,
    ) -> None:
        self._inlier_coder, self._single_gaussian = inlier_coder, single_gaussian
        self._outlier_offsets, self._bits = outlier_offsets, bits
        flag_mask = self._pack_bits((np.arange(bits) < FLAG_BITS).astype(np.uint8)[None])[0]
        self._flag_byte_indices = np.flatnonzero(flag_mask)
        self._flag_mask = flag_mask[self._flag_byte_indices]

    def decode(self, codes: UInt8) -> Float64:
        """Return the (rows, K) rows of (rows, ⌈bits/8⌉) `codes`."""
        is_escape = (codes[:, self._flag_byte_indices] & self._flag_mask == self._flag_mask).all(axis=1)
        if not is_escape.any():
            return self._inlier_coder.decode(codes)
        rows = np.empty((len(codes), self._single_gaussian.means.shape[1]))
        rows[~is_escape] = self._inlier_coder.decode(codes[~is_escape])
        _, *fields = np.hsplit(self._unpack_bits(codes[is_escape]), [FLAG_BITS, _PREFIX_BITS])
        headers, companded_codes = (bits_to_codes(field[:, ::-1]) for field in fields)
        scales, offsets = self._get_scales_and_offsets(headers[:, 0])
        rows[is_escape] = self._escape_quantizer.decode(companded_codes) * scales + offsets
        return rows

    def _encode_escapes(self, rows: Float64, headers: UInt8) -> UInt8:
        """Return the escape codes of `rows`, given the header of each."""
        scales, offsets = self._get_scales_and_offsets(headers)
        quantizer = self._escape_quantizer
        companded_codes = quantizer.encode((rows - offsets) / scales)
        fields = codes_to_bits(headers[:, None], _HEADER_BITS), codes_to_bits(companded_codes, quantizer.bits)
        flags = np.ones((len(rows), FLAG_BITS), np.uint8)
        return self._pack_bits(np.hstack([flags, *(field[:, ::-1] for field in fields)]))

    def _get_scales_and_offsets(self, headers: UInt8) -> tuple[Float64, Float64]:
        """Return the (rows, 1) scales and (rows, K) offsets of `headers`. Offset indices are clamped to the last."""
        has_offset = (headers >= EXPONENT_COUNT)[:, None]
        offsets = self._outlier_offsets.take(headers % EXPONENT_COUNT, axis=0, mode="clip")
        return np.where(has_offset, 1, np.ldexp(1.0, headers[:, None])), offsets * has_offset

    @cached_property
    def _escape_quantizer(self) -> CompandedMixtureQuantizer:
        """The quantiser of transformed vectors. One component has the training rows' covariance, and one is white."""
        gaussian, dimension = self._single_gaussian, self._single_gaussian.means.shape[1]
        variances = np.vstack([gaussian.variances, np.ones(dimension)])
        bases = np.stack([gaussian.bases[0], np.eye(dimension, dtype=np.float32)])
        mixture = GaussianMixture(np.full(2, 0.5), np.zeros((2, dimension)), variances, bases)
        return CompandedMixtureQuantizer(mixture, self._bits - _PREFIX_BITS)

    def _unpack_bits(self, codes: UInt8) -> UInt8:
        """Return the bits of each code, most significant first.

        Trellis-coded rows are stored big-endian, and companded rows little-endian.
        """
        if isinstance(self._inlier_coder, TrellisRows):
            return np.unpackbits(codes, axis=1, count=self._bits)
        return codes_to_bits(codes, self._bits)[:, ::-1]

    def _pack_bits(self, bit_rows: UInt8) -> UInt8:
        """Return the codes whose bits are `bit_rows`. This is the inverse of `_unpack_bits`."""
        if isinstance(self._inlier_coder, TrellisRows):
            return np.packbits(bit_rows, axis=1)
        return bits_to_codes(bit_rows[:, ::-1])
