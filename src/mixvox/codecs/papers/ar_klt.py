"""The codec `ar-klt`: the Karhunen-Loève transform (KLT) of an autoregressive model (Ozerov and Kleijn, section 4.1.1).

An autoregressive (AR) model is sent every 20 ms, as line spectral frequencies (LSFs) that the companded mixture
quantiser codes. Each 5 ms frame is projected on the eigenvectors of the interpolated model's covariance matrix.
docs/formats/ar-klt.md specifies it.

Normative (bit-exact).
"""

import math

import numpy as np

from mixvox.arrays import Float32, Float64
from mixvox.codecs.papers import analysis
from mixvox.codecs.papers.model_based import MIN_VARIANCE, ModelBasedCodec, Transform
from mixvox.dsp.eigen import decompose_symmetric
from mixvox.dsp.line_spectra import convert_lsf_to_autocorrelation
from mixvox.entropy import mixed_radix
from mixvox.models.file import ModelFile
from mixvox.models.mixture_io import read_mixture
from mixvox.quantizers.companded_mixture import CompandedMixtureQuantizer
from mixvox.units import bits_to_bytes, ceil_div

FRAME_LENGTH = 40
AR_ORDER = 10
COMPONENT_COUNT_RANGE = range(1, 1025)  # of the mixture that quantises the LSFs
_HALF_FRAME = FRAME_LENGTH // 2
_FRAMES_PER_AR_MODEL = 4
_BITS_PER_AR_MODEL = 24
_MIN_LSF_GAP = 0.002  # in cycles per sample, which is 16 Hz
_NYQUIST_FREQUENCY = 0.5  # in cycles per sample


def _count_ar_models(sample_count: int) -> int:
    """Return the number of AR models. One is centred on every fourth frame, until one is at or after the last frame."""
    return ceil_div((sample_count - 1) // FRAME_LENGTH, _FRAMES_PER_AR_MODEL) + 1


def estimate_block_lsf(samples: Float32) -> Float64:
    """Return the unquantised LSFs of each AR model of a block, with the shape (models, `AR_ORDER`)."""
    hop_length = _FRAMES_PER_AR_MODEL * FRAME_LENGTH
    return analysis.estimate_lsf(samples, AR_ORDER, FRAME_LENGTH, hop_length, _count_ar_models(len(samples)))


def _stabilize_lsf(lsf: Float64) -> Float64:
    """Return each row of `lsf` in ascending order, at least `_MIN_LSF_GAP` apart and from both ends of the band."""
    min_lsf = _MIN_LSF_GAP * np.arange(1, AR_ORDER + 1)
    excess = np.maximum.accumulate(np.sort(lsf, axis=1) - min_lsf, axis=1)
    return np.asarray(excess.clip(0, _NYQUIST_FREQUENCY - _MIN_LSF_GAP - min_lsf[-1]) + min_lsf)


def _interpolate_lsf(model_lsf: Float64, frame_count: int) -> Float64:
    """Return the LSFs of each frame, interpolated linearly between those of the AR models."""
    model_indices, frame_offsets = np.divmod(np.arange(frame_count), _FRAMES_PER_AR_MODEL)
    previous, following = model_lsf[model_indices], model_lsf[model_indices + (frame_offsets > 0)]
    return np.asarray(previous + (frame_offsets / _FRAMES_PER_AR_MODEL)[:, None] * (following - previous))


class _KarhunenLoeveTransform:
    """The eigenvectors of each frame's Toeplitz covariance matrix, from (frames, `FRAME_LENGTH`) autocorrelations.

    Each eigenvector is even or odd about the frame's centre, so the problem splits into two of half the size.
    """

    def __init__(self, autocorrelations: Float64) -> None:
        row, column = np.indices((_HALF_FRAME, _HALF_FRAME))
        toeplitz = autocorrelations.take(abs(row - column), axis=1)
        hankel = autocorrelations.take(row + column + 1, axis=1)
        # The axes are frame, parity (even, then odd), eigenvector and sample.
        self._bases = np.empty((len(autocorrelations), 2, _HALF_FRAME, _HALF_FRAME))
        np.add(toeplitz, hankel, out=self._bases[:, 0])
        np.subtract(toeplitz, hankel, out=self._bases[:, 1])
        # This replaces each matrix with its eigenvectors.
        eigenvalues = decompose_symmetric(self._bases.reshape(-1, _HALF_FRAME, _HALF_FRAME))
        self.unit_variances = np.maximum(eigenvalues.reshape(-1, FRAME_LENGTH), MIN_VARIANCE)

    def compute_coefficients(self, samples: Float32) -> Float64:
        frames = np.pad(samples.astype(np.float64), (0, -len(samples) % FRAME_LENGTH)).reshape(-1, FRAME_LENGTH)
        second_half, reversed_first_half = frames[:, _HALF_FRAME:], frames[:, _HALF_FRAME - 1 :: -1]
        folded = np.stack([second_half + reversed_first_half, second_half - reversed_first_half], axis=1) / math.sqrt(2)
        return np.asarray(np.einsum("nhki,nhi->nhk", self._bases, folded)).reshape(-1, FRAME_LENGTH)

    def reconstruct_samples(self, coefficients: Float64, sample_count: int) -> Float64:
        even, odd = np.einsum("nhki,nhk->hni", self._bases, coefficients.reshape(-1, 2, _HALF_FRAME)) / math.sqrt(2)
        return np.hstack([(even - odd)[:, ::-1], even + odd]).reshape(-1)[:sample_count]


class ArKltCodec(ModelBasedCodec):
    """The transform's parameters are one quantiser index for each AR model."""

    frame_length = FRAME_LENGTH

    def __init__(self, model: ModelFile) -> None:
        super().__init__(model)
        mixture = read_mixture(model, COMPONENT_COUNT_RANGE, AR_ORDER)
        self._lsf_quantizer = CompandedMixtureQuantizer(mixture, _BITS_PER_AR_MODEL, "high-rate")

    def count_frames(self, sample_count: int) -> int:
        return ceil_div(sample_count, FRAME_LENGTH)

    def encode_transform_parameters(self, samples: Float32) -> bytes:
        return mixed_radix.join_codes(self._lsf_quantizer.encode(estimate_block_lsf(samples)), _BITS_PER_AR_MODEL)

    def count_parameter_bytes(self, sample_count: int) -> int:
        return bits_to_bytes(_count_ar_models(sample_count) * _BITS_PER_AR_MODEL)

    def create_transform(self, parameters: bytes, sample_count: int) -> Transform:
        codes = mixed_radix.split_codes(parameters, _count_ar_models(sample_count), _BITS_PER_AR_MODEL)
        model_lsf = _stabilize_lsf(self._lsf_quantizer.decode(codes))
        frame_lsf = _interpolate_lsf(model_lsf, self.count_frames(sample_count))
        return _KarhunenLoeveTransform(convert_lsf_to_autocorrelation(frame_lsf, FRAME_LENGTH))
