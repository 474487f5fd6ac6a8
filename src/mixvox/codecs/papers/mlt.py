"""The codec `mlt`: a modulated lapped transform with fixed frequency weighting (Ozerov and Kleijn, section 4.1.2).

The transform is an MDCT with a sine window, and the weighting gives all frames the same variances at unit gain.
docs/formats/mlt.md specifies it.

Normative (bit-exact).
"""

from dataclasses import dataclass

import numpy as np

from mixvox.arrays import Float32, Float64
from mixvox.codecs.papers.model_based import MIN_VARIANCE, ModelBasedCodec, Transform
from mixvox.dsp import mdct
from mixvox.models.file import ModelFile

HOP_LENGTH = 80  # 10 ms
_MAX_VARIANCE = HOP_LENGTH  # The mean of the weighting is about 1.
_MAX_COEFFICIENT = 1e30  # This keeps the coefficients of any payload finite in float32.


@dataclass
class _MdctTransform:
    unit_variances: Float64

    def compute_coefficients(self, samples: Float32) -> Float64:
        return mdct.compute_signal_mdct(samples, HOP_LENGTH).astype(np.float64)

    def reconstruct_samples(self, coefficients: Float64, sample_count: int) -> Float64:
        clipped = coefficients.clip(-_MAX_COEFFICIENT, _MAX_COEFFICIENT)
        return mdct.compute_signal_imdct(clipped, sample_count).astype(np.float64)


class MltCodec(ModelBasedCodec):
    """The transform is fixed, so it has no parameters in the payload."""

    frame_length = HOP_LENGTH

    def __init__(self, model: ModelFile) -> None:
        super().__init__(model)
        weighting = model.get_bounded_array("weighting", MIN_VARIANCE, _MAX_VARIANCE, HOP_LENGTH)
        self._transform = _MdctTransform(weighting[None])

    def count_frames(self, sample_count: int) -> int:
        return mdct.count_mdct_frames(sample_count, HOP_LENGTH)

    def encode_transform_parameters(self, samples: Float32) -> bytes:
        return b""

    def count_parameter_bytes(self, sample_count: int) -> int:
        return 0

    def create_transform(self, parameters: bytes, sample_count: int) -> Transform:
        return self._transform
