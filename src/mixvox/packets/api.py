"""The public packet encoder and decoder. They validate their arguments and delegate to the selected codec.

A codec's module is imported only when it is selected, because loading its kernels takes time.
"""

from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mixvox.arrays import Array, Float32
from mixvox.audio.samples import check_output_dtype, convert_to_float
from mixvox.container.settings import ModelSource, check_quality
from mixvox.dsp.pcm import convert_samples
from mixvox.errors import MixvoxError
from mixvox.packets.configuration import GMM_CONFIGURATION, create_configuration


class _DecoderBackend(Protocol):
    def decode(self, packet: bytes | None, following: bytes | None, /) -> Float32: ...


class _Endpoint:
    """The attributes that the encoder and the decoder share. The class attributes are those of `gmm`."""

    sample_rate = GMM_CONFIGURATION.sample_rate
    """The sample rate in Hz."""
    frame_length = GMM_CONFIGURATION.samples_per_packet
    """The number of samples in a packet."""
    sizes = GMM_CONFIGURATION.sizes
    """The valid packet sizes, in bytes."""
    lag = GMM_CONFIGURATION.algorithmic_delay
    """The offset in samples of the decoder's output from the encoder's input. The total delay is this plus a frame."""

    def __init__(self, codec: str, sample_rate: int | None, frame_ms: int | None, model: ModelSource | None) -> None:
        self._configuration = create_configuration(codec, sample_rate, frame_ms)
        self.sample_rate, self.frame_length, self.sizes, self.lag = self._configuration
        if codec == "gmm" and model is not None:
            raise _create_unsupported_error("model")


class PacketEncoder(_Endpoint):
    """Encodes one mono stream, one packet at a time.

        packet = encoder.encode(frame, size=40)

    `expected_loss` is the fraction of packets that the link is expected to lose. If it is above 0, a packet also
    contains a low-rate copy of the previous one (in-band forward error correction), unless it is too small or holds
    only background noise. It may be changed between packets.
    """

    def __init__(
        self,
        *,
        codec: str = "gmm",
        sample_rate: int | None = None,
        frame_ms: int | None = None,
        expected_loss: float = 0,
        model: ModelSource | None = None,
    ) -> None:
        super().__init__(codec, sample_rate, frame_ms, model)
        if codec == "gmm":
            from mixvox.packets.gmm.encoder import GmmPacketEncoder

            self._gmm_encoder, self._adaptive_encoder = GmmPacketEncoder(), None
        else:
            from mixvox.packets.adaptive.encoder import AdaptivePacketEncoder

            self._adaptive_encoder = AdaptivePacketEncoder(self._configuration, model)
        self.expected_loss = expected_loss

    @property
    def expected_loss(self) -> float:
        return self._expected_loss

    @expected_loss.setter
    def expected_loss(self, fraction: float) -> None:
        if not 0 <= fraction < 1:
            raise MixvoxError(f"expected_loss must be a fraction of the packets, from 0 to under 1: got {fraction:g}")
        if fraction and not self._adaptive_encoder:
            raise _create_unsupported_error(f"expected_loss={fraction:g}")
        self._expected_loss = fraction

    def encode(self, frame: ArrayLike, size: int | None = None, *, quality: float | None = None) -> bytes:
        """Return the packet for the next `frame_length` samples, given as floats with full scale 1, int16 or int32.

        Pass either `size`, for a packet of exactly that many bytes, or a `quality` from 0 to 10, for a variable size.
        """
        samples = self._convert_frame(frame)
        if (size is None) == (quality is None):
            raise MixvoxError(f"a packet requires either size or quality: got size={size}, quality={quality}")
        if quality is not None:
            if not self._adaptive_encoder:
                raise _create_unsupported_error(f"quality={quality}")
            check_quality(quality)
            return self._adaptive_encoder.encode_at_quality(samples, quality, self._expected_loss)
        if size is None or size not in self.sizes:
            raise MixvoxError(f"size must be an integer from {self.sizes[0]} to {self.sizes[-1]} bytes: got {size!r}")
        if self._adaptive_encoder:
            return self._adaptive_encoder.encode_to_size(samples, int(size), self._expected_loss)
        return self._gmm_encoder.encode_to_size(samples, int(size))

    def _convert_frame(self, frame: ArrayLike) -> Float32:
        """Return `frame` as `frame_length` floats, or raise if its type or shape is invalid."""
        if isinstance(frame, bytes | bytearray):
            raise MixvoxError(
                "frame must be an array of samples, not bytes; for 16-bit PCM, pass np.frombuffer(frame, '<i2')"
            )
        samples = convert_to_float(frame)
        if samples.shape != (self.frame_length, 1):
            raise MixvoxError(
                f"frame must be {self.frame_length} samples of one channel at {self.sample_rate // 1000} kHz: "
                f"got shape {np.shape(frame)}"
            )
        return samples[:, 0]


class PacketDecoder(_Endpoint):
    """Decodes the stream of a `PacketEncoder` with the same keywords. Call `decode` once for every packet, in order."""

    def __init__(
        self,
        dtype: DTypeLike = "float32",
        *,
        codec: str = "gmm",
        sample_rate: int | None = None,
        frame_ms: int | None = None,
        model: ModelSource | None = None,
    ) -> None:
        super().__init__(codec, sample_rate, frame_ms, model)
        self._dtype = check_output_dtype(dtype)
        self._backend: _DecoderBackend
        if codec == "gmm":
            from mixvox.packets.gmm.decoder import GmmPacketDecoder

            self._backend = GmmPacketDecoder()
        else:
            from mixvox.packets.adaptive.decoder import AdaptivePacketDecoder

            self._backend = AdaptivePacketDecoder(self._configuration, model)

    def decode(self, packet: bytes | None, following: bytes | None = None) -> Array:
        """Return the next `frame_length` samples. Pass None for a lost packet, which is then concealed.

        If the packet after a lost one has arrived, pass it as `following`: it may contain a copy of the lost one. It
        must still be passed as `packet` in the next call.
        """
        return convert_samples(self._backend.decode(packet, following), self._dtype)


def _create_unsupported_error(argument: str) -> MixvoxError:
    return MixvoxError(f'{argument} requires codec="adaptive": got codec="gmm"')
