"""The interface between the container and every codec. CONTRIBUTING.md describes how to add a codec."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

from mixvox.arrays import Array
from mixvox.codecs.block import Block, ChannelData, SampleRates

DEFAULT_QUALITY = 5  # for a codec that has a quality scale


@dataclass(frozen=True)
class RateTarget:
    """The bit rate or the quality at which to encode one block. With neither, the codec uses its default."""

    bitrate: float | None = None  # in kb/s
    quality: float | None = None
    overhead_bytes: float = 0  # bytes outside the payload that count against `bitrate`
    options: Mapping[str, str] = field(default_factory=dict)


class Codec(ABC):
    """Encodes and decodes one block, with all its channels. Each block decodes independently of the others.

    A subclass must implement `encode_block` and `decode_block`. The other members default to a codec with no rate
    control, padding, resampling or random access. Instances keep no state between calls, so threads share them.
    """

    has_quality_scale = False
    options: Mapping[str, tuple[str, ...]] = MappingProxyType({})  # the allowed values of each encoding option

    @abstractmethod
    def encode_block(
        self, block: Block, samples: Array, rates: SampleRates, target: RateTarget, /
    ) -> Sequence[ChannelData]:
        """Return the data to store for each channel of `block`.

        `samples` has shape (frames, channels) and includes the frames of `get_padding`. It has the caller's sample
        format: int16, int32, or floating point with full scale 1. `target` applies to all channels together. A codec
        that codes channels jointly returns their payload for the first of them, and None for the others.
        """

    @abstractmethod
    def decode_block(self, block: Block, frame_range: range, rates: SampleRates, decoding_rate: int, /) -> Array:
        """Return a new array of shape (frames, channels), of int16, int32 or finite float32 samples.

        `frame_range` counts from the block's first frame at `decoding_rate`, which `get_decoding_rate` returned. It is
        the whole block unless `has_random_access`. Invalid payloads raise `DamagedError` and no other exception.
        """

    def get_bitrate_range(self) -> tuple[float, float] | None:
        """Return the minimum and maximum bit rate of one channel in kb/s, or None if the codec takes no bit rate."""
        return None

    def get_coded_rate(self, sample_rate: int) -> int:
        """Return the sample rate at which the codec represents a recording of `sample_rate`."""
        return sample_rate

    def get_padding(self, block: Block, sample_rate: int) -> tuple[int, int]:
        """Return how many frames of the previous block and of the next block `encode_block` requires."""
        return 0, 0

    def has_random_access(self, rates: SampleRates) -> bool:
        """Return whether part of a block decodes faster than the whole block, to exactly the same samples."""
        return False

    def get_decoding_rate(self, rates: SampleRates, requested_rate: int) -> int:
        """Return `rates.sample`, or a lower rate of at least `requested_rate` if that decodes faster."""
        return rates.sample
