"""The interface of a single-channel codec, which `PerChannelCodec` wraps."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from mixvox.arrays import Float32
from mixvox.codecs.base import RateTarget
from mixvox.models.file import ModelFile

# Both are keyed by channel index, and omit the channels that are silent or are duplicates.
type Signals = dict[int, Float32]
type Payloads = dict[int, bytes]


class MonoCodec(ABC):
    """Codes one channel of one block as float32. A payload depends on no other, and holds its own rate and options.

    Instances keep no state between calls, so threads share them. The constructor validates the whole model.
    """

    has_quality_scale: ClassVar[bool] = False
    options: ClassVar[Mapping[str, tuple[str, ...]]] = {}  # the allowed values of each encoding option

    def __init__(self, model: ModelFile) -> None:
        self.model = model

    @abstractmethod
    def get_bitrate_range(self) -> tuple[float, float]:
        """Return the minimum and maximum bit rate, in kb/s."""

    @abstractmethod
    def get_coded_rate(self, sample_rate: int) -> int:
        """Return the sample rate to which the wrapper must resample a recording of `sample_rate`."""

    @abstractmethod
    def encode(self, samples: Float32, coded_rate: int, target: RateTarget, /) -> bytes:
        """Return the payload for one or more finite samples of any level. The caller has validated `target`."""

    @abstractmethod
    def decode(self, payload: bytes, sample_count: int, coded_rate: int, /) -> Float32:
        """Return `sample_count` finite samples or raise `DamagedError`, whatever bytes `payload` holds."""

    def decode_range(
        self, payload: bytes, sample_count: int, coded_rate: int, sample_range: range, decoding_rate: int, /
    ) -> Float32:
        """Return the non-empty `sample_range` of the decoded signal. A codec overrides this if it has random access.

        `sample_range` counts samples at `decoding_rate`, which `get_decoding_rate` returned. The result must equal that
        slice of the result for the whole range at the same rate.
        """
        return self.decode(payload, sample_count, coded_rate)[sample_range.start : sample_range.stop]

    def encode_signals(self, signals: Signals, coded_rate: int, targets: Mapping[int, RateTarget], /) -> Payloads:
        """Return the result of `encode` for each channel. A codec overrides this to code channels jointly."""
        return {index: self.encode(signal, coded_rate, targets[index]) for index, signal in signals.items()}

    def decode_signals(
        self, payloads: Payloads, sample_count: int, coded_rate: int, sample_range: range, decoding_rate: int, /
    ) -> Signals:
        """Return the result of `decode_range` for each channel. A codec overrides this with `encode_signals`."""
        return {
            index: self.decode_range(payload, sample_count, coded_rate, sample_range, decoding_rate)
            for index, payload in payloads.items()
        }

    def get_decoding_rate(self, coded_rate: int, requested_rate: int) -> int:
        """Return `coded_rate`, or a multiple of 100 Hz from `requested_rate` upwards that decodes faster."""
        return coded_rate

    @property
    def has_random_access(self) -> bool:
        """Whether `decode_range` is faster than `decode` for a short range."""
        return type(self).decode_range is not MonoCodec.decode_range
