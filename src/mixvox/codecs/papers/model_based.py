"""The structure that Ozerov and Kleijn's two codecs, `ar-klt` and `mlt`, share.

An orthonormal transform gives frames of K coefficients, which are modelled as independent Gaussians with one gain per
frame. They are quantised under constrained entropy (one step size and a range coder) or constrained resolution (the
same number of bits for each frame). docs/formats/mlt.md specifies the payload.

Normative (bit-exact).
"""

import math
import struct
from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Protocol

import numpy as np

from mixvox.arrays import Float32, Float64
from mixvox.codecs.base import RateTarget
from mixvox.codecs.papers import analysis
from mixvox.codecs.per_channel.mono_codec import MonoCodec
from mixvox.entropy import mixed_radix
from mixvox.errors import DamagedError
from mixvox.models.gain import cr_mdl_gain, ml_gain
from mixvox.quantizers import resolution, uniform
from mixvox.units import bits_to_bytes

SAMPLE_RATE = 8000
GAIN_ESTIMATORS = {"ml": ml_gain, "cr-mdl": cr_mdl_gain}  # by the value of the option `criterion`
MIN_VARIANCE = 1e-9  # at unit gain, where the mean variance is about 1

_OPTIMAL_CRITERIA = {"entropy": "ml", "resolution": "cr-mdl"}  # for each constraint, by the paper's section 3.2
# These rates include the side information.
_MIN_BITS_PER_SAMPLE, _DEFAULT_BITS_PER_SAMPLE, _MAX_BITS_PER_SAMPLE = 0.5, 2, 20
# The headers of a short block may exceed its budget. Its coefficients then still get this fraction of the rate.
_MIN_COEFFICIENT_RATE_FRACTION = 1 / 4

_GAIN_BITS = 5
# The gains are 0, and then steps of 3 dB up to 1. They determine the entropy coder's probabilities, so they are
# computed without pow(), whose rounding depends on the platform.
_GAIN_TABLE = np.append(0, np.sqrt(np.ldexp(1.0, np.arange(2 - 2**_GAIN_BITS, 1))))
# The header holds the level, which is the block's largest gain, and then the step size relative to the level. A step
# of 0 signals constrained resolution.
_HEADER = struct.Struct("<ff")
_MIN_LEVEL, _MAX_LEVEL = 2.0**-120, 2.0**40
_MIN_STEP, _MAX_STEP = 2.0**-30, 2.0**40
_MAX_SAMPLE = 1e6  # This keeps the output finite for any payload.


class Transform(Protocol):
    """An orthonormal transform from a block of samples to coefficients of the shape (frames, K)."""

    unit_variances: Float64  # the coefficients' variances at unit gain: (frames, K), or (1, K) if all frames share them

    def compute_coefficients(self, samples: Float32) -> Float64: ...

    def reconstruct_samples(self, coefficients: Float64, sample_count: int) -> Float64: ...


class ModelBasedCodec(MonoCodec):
    """A payload is the header, the transform's parameters, the gain indices and the coded coefficients."""

    options: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "constraint": tuple(_OPTIMAL_CRITERIA),
        "criterion": tuple(GAIN_ESTIMATORS),
    }
    frame_length: ClassVar[int]  # K

    @abstractmethod
    def count_frames(self, sample_count: int) -> int: ...

    @abstractmethod
    def encode_transform_parameters(self, samples: Float32) -> bytes:
        """Return the side information from which `create_transform` derives the transform for `samples`."""

    @abstractmethod
    def count_parameter_bytes(self, sample_count: int) -> int:
        """Return the size of the result of `encode_transform_parameters`."""

    @abstractmethod
    def create_transform(self, parameters: bytes, sample_count: int) -> Transform:
        """Return the transform. For any `parameters`, its `unit_variances` must be bit-identical on every machine."""

    def get_bitrate_range(self) -> tuple[float, float]:
        return _MIN_BITS_PER_SAMPLE * SAMPLE_RATE / 1000, _MAX_BITS_PER_SAMPLE * SAMPLE_RATE / 1000

    def get_coded_rate(self, sample_rate: int) -> int:
        return SAMPLE_RATE

    def encode(self, samples: Float32, coded_rate: int, target: RateTarget) -> bytes:
        constraint = target.options.get("constraint", "entropy")
        estimate_gains = GAIN_ESTIMATORS[target.options.get("criterion", _OPTIMAL_CRITERIA[constraint])]
        parameters = self.encode_transform_parameters(samples)
        transform = self.create_transform(parameters, len(samples))
        coefficients, unit_variances = transform.compute_coefficients(samples), transform.unit_variances
        exact_gains = estimate_gains((coefficients / np.sqrt(unit_variances)).astype(np.float32))
        level, gain_indices = analysis.quantize_frame_gains(exact_gains, _GAIN_TABLE, _MIN_LEVEL)
        coefficients /= level
        side_information = parameters + mixed_radix.join_codes(gain_indices[:, None], _GAIN_BITS)

        bits_per_sample = _DEFAULT_BITS_PER_SAMPLE if target.bitrate is None else 1000 * target.bitrate / coded_rate
        bytes_per_sample = bits_per_sample / 8
        byte_budget = max(
            int(bytes_per_sample * len(samples) - target.overhead_bytes) - _HEADER.size - len(side_information),
            math.ceil(bytes_per_sample * coefficients.size * _MIN_COEFFICIENT_RATE_FRACTION),
        )
        gains = _GAIN_TABLE[gain_indices]
        if constraint == "resolution":
            bits_per_frame = 8 * byte_budget // len(coefficients)
            step, data = 0.0, resolution.encode(coefficients, unit_variances, gains, bits_per_frame)
        else:
            deviations = gains[:, None] * np.sqrt(unit_variances)
            step, data = analysis.encode_within_budget(coefficients, deviations, byte_budget, _MIN_STEP)
        return _HEADER.pack(level, step) + side_information + data

    def decode(self, payload: bytes, sample_count: int, coded_rate: int) -> Float32:
        frame_count = self.count_frames(sample_count)
        gains_offset = _HEADER.size + self.count_parameter_bytes(sample_count)
        data_offset = gains_offset + bits_to_bytes(frame_count * _GAIN_BITS)
        bits_per_frame = 8 * (len(payload) - data_offset) // frame_count
        max_bits_per_frame = _MAX_BITS_PER_SAMPLE * self.frame_length
        if not 0 <= bits_per_frame <= max_bits_per_frame:
            raise DamagedError(
                f"payload size is {len(payload)} bytes; expected {data_offset} bytes of side information "
                f"and at most {max_bits_per_frame} bits for each of {frame_count} frames"
            )
        level, step = _HEADER.unpack_from(payload)
        if not _MIN_LEVEL <= level <= _MAX_LEVEL:
            raise DamagedError(f"block level is {level:g}; expected {_MIN_LEVEL:g} to {_MAX_LEVEL:g}")
        if not (_MIN_STEP <= step <= _MAX_STEP or (step == 0 and bits_per_frame)):
            raise DamagedError(
                f"step size is {step:g} with {bits_per_frame} bits per frame; "
                f"expected {_MIN_STEP:g} to {_MAX_STEP:g}, or 0 with at least 1 bit"
            )

        transform = self.create_transform(payload[_HEADER.size : gains_offset], sample_count)
        gain_indices = mixed_radix.split_codes(payload[gains_offset:data_offset], frame_count, _GAIN_BITS)[:, 0]
        gains, data = _GAIN_TABLE[gain_indices], payload[data_offset:]
        if step:
            coefficients = uniform.decode(data, gains[:, None] * np.sqrt(transform.unit_variances), step)
        else:
            coefficients = resolution.decode(data, transform.unit_variances, gains, bits_per_frame)
        samples = level * transform.reconstruct_samples(coefficients, sample_count)
        return np.asarray(np.clip(samples, -_MAX_SAMPLE, _MAX_SAMPLE), np.float32)
