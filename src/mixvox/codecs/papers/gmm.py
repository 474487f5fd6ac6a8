"""Samuelsson's waveform coders, `gmm` and `ar-gmm`.

The signal passes through spectral amplitude warping (SAW) and is split into vectors of K samples. Each vector is coded
as a 5-bit gain index and one index of the companded mixture quantiser. docs/formats/gmm.md specifies the payload and
the model files.

Normative (bit-exact).
"""

import struct
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np

from mixvox.arrays import Float32, Float64, UInt8
from mixvox.codecs.base import RateTarget
from mixvox.codecs.papers import analysis
from mixvox.codecs.per_channel.mono_codec import MonoCodec
from mixvox.dsp.amplitude_warping import Warping, warp_spectrum
from mixvox.entropy.mixed_radix import bits_to_codes, codes_to_bits
from mixvox.errors import DamagedError
from mixvox.models.ar_mixture import ArMixture
from mixvox.models.file import ModelFile
from mixvox.models.mixture import GaussianMixture
from mixvox.models.mixture_io import VARIANCE_RANGE, read_mixture
from mixvox.quantizers.companded import OPTIMAL_WIDTH
from mixvox.quantizers.companded_mixture import Allocation, CompandedMixtureQuantizer
from mixvox.units import bits_to_bytes, ceil_div

# These rates include the gain indices.
MIN_BITS_PER_SAMPLE, DEFAULT_BITS_PER_SAMPLE, MAX_BITS_PER_SAMPLE = 0.5, 2, 8

# The limits of a model file.
SAMPLE_RATE_RANGE = range(8000, 96001)
DIMENSION_RANGE = range(16, 513, 2)
COMPONENT_COUNT_RANGE = range(1, 4097)
ORDER_RANGE = range(1, 65)
MAX_VARIANCE_COUNT = 1 << 18  # the component count times the dimension
_COMPANDER_WIDTH_RANGE = 0.1, 10
_WEIGHT_RANGE = 1e-30, 1
_FILTER_COEFFICIENT_RANGE = -1e6, 1e6

# Perceptual constants. A curve is piecewise linear, and is given as rates in bits per sample and the values at them.
# The paper's exponent is ½. It rises with the rate here, so that the error of SAW stays below the quantisation noise.
_SAW_EXPONENT_CURVE = (3, 8), (0.5, 0.8)
_SAW_TILT = 0.2  # This moves some of the noise from low frequencies to high ones.
# The post-filter is needed only at rates where the noise exceeds the valleys of the spectrum.
_POST_FILTER_CONTRAST_CURVE = (1, 2, 4), (0.12, 0.06, 0)

_GAIN_BITS = 5
_GAIN_RATIO = 2.0**0.5  # Adjacent gains are 3 dB apart before warping, so the table spans 90 dB.
_LEVEL_FIELD = struct.Struct("<f")
_MAX_LEVEL = 1e6  # No valid input gives a level this high.
_MAX_WARPED_SAMPLE = 1e4  # This keeps the inverse warp finite for any model.
_RMS_EPSILON = 1e-30  # This prevents a division by zero.
_MAX_CACHED_VARIANCE_COUNT = 8 * MAX_VARIANCE_COUNT  # summed over the cached quantisers of one model


@dataclass(frozen=True)
class GmmSettings:
    """The contents of a model file other than its mixture. The strings in the methods are the stored names."""

    sample_rate: int = 8000
    dimension: int = 32  # K, the samples in a vector
    saw: bool = True  # whether spectral amplitude warping is applied
    shape_gain: bool = True  # whether each vector's gain is coded separately from its shape
    allocation: Allocation = "equal"  # how the components share the indices
    compander_width: float = OPTIMAL_WIDTH  # the paper's c_c

    @classmethod
    def from_model(cls, model: ModelFile) -> Self:
        """Return the validated settings of `model`."""

        def get_setting(name: str, allowed_values: Sequence[object]) -> Any:
            value = model.settings.get(name)
            if type(value) is not type(allowed_values[0]) or value not in allowed_values:  # Python has 1 == True.
                raise model.create_entry_error(name)
            return value

        return cls(
            sample_rate=get_setting("sample_rate", SAMPLE_RATE_RANGE),
            dimension=get_setting("dimension", DIMENSION_RANGE),
            saw=get_setting("saw", (False, True)),
            shape_gain=get_setting("shape_gain", (False, True)),
            allocation=get_setting("allocation", ("equal", "high-rate")),
            compander_width=model.get_number("width", *_COMPANDER_WIDTH_RANGE),
        )

    def to_stored_settings(self) -> dict[str, Any]:
        """Return the settings by their names in a model file."""
        return {
            "sample_rate": self.sample_rate,
            "dimension": self.dimension,
            "saw": self.saw,
            "shape_gain": self.shape_gain,
            "allocation": self.allocation,
            "width": self.compander_width,
        }

    def get_warping(self, bits_per_sample: float) -> Warping:
        """Return the warping that precedes the quantiser. It is the identity without SAW."""
        return Warping(float(np.interp(bits_per_sample, *_SAW_EXPONENT_CURVE)), _SAW_TILT) if self.saw else Warping()

    def get_post_filter_contrast(self, bits_per_sample: float) -> float:
        """Return the strength of the decoder's post-filter. At 0 it has no effect."""
        return float(np.interp(bits_per_sample, *_POST_FILTER_CONTRAST_CURVE)) if self.saw else 0


def compute_gain_table(exponent: float) -> Float64:
    """Return the gain for each index, in a signal warped with `exponent`: 0, and then a geometric series up to 1."""
    return np.append(0, _GAIN_RATIO ** (exponent * np.arange(2 - 2**_GAIN_BITS, 1)))


def _apply_gains(gain_indices: UInt8, shapes: Float64, exponent: float) -> Float64:
    """Return the vectors with these gains and decoded `shapes`.

    Coarse quantisation shrinks a shape, so each is first rescaled until the vector's RMS lies in its gain's cell. The
    lowest non-zero gain is exempt, because its cell extends further down.
    """
    max_rms = _GAIN_RATIO ** (exponent / 2)
    rms = np.sqrt(np.vecdot(shapes, shapes) / shapes.shape[1]) + _RMS_EPSILON
    corrections = np.where(gain_indices > 1, rms.clip(1 / max_rms, max_rms) / rms, 1)
    vectors: Float64 = shapes * (compute_gain_table(exponent)[gain_indices] * corrections)[:, None]
    return vectors


def _compute_byte_count(sample_count: int, bits_per_sample: float) -> int:
    return bits_to_bytes(round(sample_count * bits_per_sample))


class MixtureCodec(MonoCodec):
    """The base class of `gmm` and `ar-gmm`, which differ only in how the model file gives the mixture.

    A payload is the block's level and then the coded vectors. Its size alone determines the bits of each vector.
    """

    def __init__(self, model: ModelFile) -> None:
        super().__init__(model)
        self.settings = settings = GmmSettings.from_model(model)
        weights = model.get_bounded_array("weights", *_WEIGHT_RANGE, COMPONENT_COUNT_RANGE)
        if len(weights) * settings.dimension > MAX_VARIANCE_COUNT:
            raise model.create_entry_error("weights")
        self.mixture = mixture = self._read_mixture(weights, settings.dimension)
        self._gain_bits = _GAIN_BITS if settings.shape_gain else 0
        # Each index width has its own quantiser, whose memory is proportional to the number of variances.
        self._get_quantizer = lru_cache(_MAX_CACHED_VARIANCE_COUNT // mixture.variances.size)(
            lambda bits: CompandedMixtureQuantizer(mixture, bits, settings.allocation, settings.compander_width)
        )

    @abstractmethod
    def _read_mixture(self, weights: Float64, dimension: int) -> GaussianMixture: ...

    def get_bitrate_range(self) -> tuple[float, float]:
        sample_rate_khz = self.settings.sample_rate / 1000
        return MIN_BITS_PER_SAMPLE * sample_rate_khz, MAX_BITS_PER_SAMPLE * sample_rate_khz

    def get_coded_rate(self, sample_rate: int) -> int:
        return self.settings.sample_rate

    def encode(self, samples: Float32, coded_rate: int, target: RateTarget) -> bytes:
        settings = self.settings
        padded_count = ceil_div(len(samples), settings.dimension) * settings.dimension
        bits_per_sample = DEFAULT_BITS_PER_SAMPLE if target.bitrate is None else 1000 * target.bitrate / coded_rate
        byte_count = _compute_byte_count(padded_count, bits_per_sample)
        warping = settings.get_warping(8 * byte_count / padded_count)  # at the rate that the decoder will compute
        vectors, level = analysis.warp_to_vectors(samples, warping, settings.dimension, settings.shape_gain)
        return _LEVEL_FIELD.pack(level) + self.encode_vectors(vectors, byte_count, warping.exponent)

    def decode(self, payload: bytes, sample_count: int, coded_rate: int) -> Float32:
        vector_count = ceil_div(sample_count, self.settings.dimension)
        padded_count = vector_count * self.settings.dimension
        min_size = _LEVEL_FIELD.size + _compute_byte_count(padded_count, MIN_BITS_PER_SAMPLE)
        max_size = _LEVEL_FIELD.size + _compute_byte_count(padded_count, MAX_BITS_PER_SAMPLE)
        if not min_size <= len(payload) <= max_size:
            raise DamagedError(
                f"payload size is {len(payload)} bytes; expected {min_size} to {max_size} for {sample_count} samples"
            )
        (level,) = _LEVEL_FIELD.unpack_from(payload)
        if not 0 <= level <= _MAX_LEVEL:
            raise DamagedError(f"block level is {level:g}; expected 0 to {_MAX_LEVEL:g}")

        data = payload[_LEVEL_FIELD.size :]
        bits_per_sample = 8 * len(data) / padded_count
        warping = self.settings.get_warping(bits_per_sample)
        warped = self.decode_vectors(data, vector_count, warping.exponent)
        inverse_warping = warping.get_inverse(self.settings.get_post_filter_contrast(bits_per_sample))
        return warp_spectrum(warped, *inverse_warping)[:sample_count] * np.float32(level)

    def encode_vectors(self, vectors: Float64, byte_count: int, exponent: float) -> bytes:
        """Return exactly `byte_count` bytes for the (count, K) `vectors` of a signal warped with `exponent`."""
        gain_indices = np.zeros(len(vectors), np.uint8)
        if self.settings.shape_gain:
            gain_indices, vectors = analysis.separate_gains(vectors, compute_gain_table(exponent))
        group_bits = []
        for rows, index_bits in self._allocate_index_bits(len(vectors), byte_count):
            gain_fields = codes_to_bits(gain_indices[rows, None], self._gain_bits)
            index_fields = codes_to_bits(self._get_quantizer(index_bits).encode(vectors[rows]), index_bits)
            group_bits.append(np.hstack([gain_fields, index_fields]).ravel())
        return np.packbits(np.concatenate(group_bits), bitorder="little").tobytes()

    def decode_vectors(self, data: bytes, vector_count: int, exponent: float) -> Float32:
        """Return the concatenated vectors, which are still warped. The caller has validated the size of `data`."""
        unread_bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
        vectors = np.empty((vector_count, self.settings.dimension), np.float32)
        for rows, index_bits in self._allocate_index_bits(vector_count, len(data)):
            bits_per_vector = self._gain_bits + index_bits
            group_bits, unread_bits = np.split(unread_bits, [(rows.stop - rows.start) * bits_per_vector])
            gain_fields, index_fields = np.hsplit(group_bits.reshape(-1, bits_per_vector), [self._gain_bits])
            shapes = self._get_quantizer(index_bits).decode(bits_to_codes(index_fields))
            if self.settings.shape_gain:
                vectors[rows] = _apply_gains(bits_to_codes(gain_fields)[:, 0], shapes, exponent)
            else:
                vectors[rows] = shapes
        return vectors.ravel().clip(-_MAX_WARPED_SAMPLE, _MAX_WARPED_SAMPLE)

    def _allocate_index_bits(self, vector_count: int, byte_count: int) -> list[tuple[slice, int]]:
        """Return one or two groups of consecutive vectors, each with the width in bits of its quantiser indices.

        If the bits do not divide evenly among the vectors, each vector of the first group gets one more.
        """
        bits_per_vector, remainder = divmod(8 * byte_count, vector_count)
        index_bits = bits_per_vector - self._gain_bits
        groups = [(slice(0, remainder), index_bits + 1), (slice(remainder, vector_count), index_bits)]
        return groups if remainder else groups[1:]


class GmmCodec(MixtureCodec):
    """The codec `gmm`, whose components have full covariance matrices."""

    def _read_mixture(self, weights: Float64, dimension: int) -> GaussianMixture:
        return read_mixture(self.model, len(weights), dimension)


class ArGmmCodec(MixtureCodec):
    """The codec `ar-gmm`, whose components are autoregressive processes."""

    def _read_mixture(self, weights: Float64, dimension: int) -> GaussianMixture:
        tap_count_range = range(ORDER_RANGE.start + 1, ORDER_RANGE.stop + 1)
        filters = self.model.get_bounded_array("filters", *_FILTER_COEFFICIENT_RANGE, len(weights), tap_count_range)
        excitation_variances = self.model.get_bounded_array("excitations", *VARIANCE_RANGE, len(weights))
        mixture = ArMixture(weights, filters, excitation_variances).to_gaussian_mixture(dimension)
        np.clip(mixture.variances, *VARIANCE_RANGE, out=mixture.variances)
        return mixture
