"""mixvox and the baseline codecs Opus and AMR behind one interface, so that the same code measures all of them.

The size of mixvox's output is that of a whole file, and that of a baseline codec counts only its packets, so every
comparison favours the baseline. They are called through their C libraries, whose Debian packages are libopus0,
libopencore-amrnb0, libopencore-amrwb0 and libvo-amrwbenc0. The environment variable OPUS_LIBRARY selects another
libopus.
"""

import ctypes
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_void_p
from ctypes.util import find_library
from functools import cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mixvox.arrays import Array, Float32
from mixvox.audio.samples import convert_to_float
from mixvox.container.reader import decode
from mixvox.container.writer import encode
from mixvox.dsp.pcm import convert_samples
from mixvox.dsp.resample import compute_resampled_length, resample_signal
from mixvox.errors import MixvoxError
from mixvox.models.file import ModelFile


class MeasuredCodec(ABC):
    """One codec at one setting. It takes mono audio at any sample rate, and decodes it without delay."""

    name: str

    @abstractmethod
    def encode(self, samples: Array) -> list[bytes]:
        """Return the packets for `samples`."""

    @abstractmethod
    def decode(self, packets: list[bytes], sample_count: int) -> Float32: ...

    def count_bits(self, packets: list[bytes]) -> int:
        return 8 * sum(map(len, packets))

    def run_round_trip(self, samples: Array) -> tuple[Float32, int]:
        """Encode and decode `samples`, and return the decoded samples and the number of coded bits."""
        packets = self.encode(samples)
        return self.decode(packets, len(samples)), self.count_bits(packets)


class Mixvox(MeasuredCodec):
    """Its single packet is a whole .mxv file with no embedded model. `settings` are passed to `mixvox.encode`."""

    def __init__(
        self,
        sample_rate: int,
        bitrate: float | None = None,
        *,
        name: str = "mixvox",
        model: ModelFile | None = None,
        threads: int | None = None,
        **settings: Any,
    ) -> None:
        self.name, self._sample_rate, self._model, self._threads = name, sample_rate, model, threads
        self._settings = {"bitrate": bitrate, "embed_model": False, **settings}

    def encode(self, samples: Array) -> list[bytes]:
        return [encode(samples, self._sample_rate, model=self._model, threads=self._threads, **self._settings)]

    def decode(self, packets: list[bytes], sample_count: int) -> Float32:
        return decode(packets[0], model=self._model, threads=self._threads)[0]


@cache
def _load_library(name: str) -> ctypes.CDLL:
    path = os.environ.get("OPUS_LIBRARY") if name == "opus" else None
    if not (path := path or find_library(name)):
        raise MixvoxError(f"lib{name} is not installed")
    return ctypes.CDLL(path)


def _bind_function(library_name: str, name: str, result_type: Any, *argument_types: Any) -> Callable[..., Any]:
    """Return the C function `name`, which raises `MixvoxError` if its result is a null pointer or negative."""

    def check_result(result: Any, *_: object) -> Any:
        if result_type is not None and (result is None or (result_type is c_int and result < 0)):
            raise MixvoxError(f"lib{library_name} failed: {name} returned {'null' if result is None else result}")
        return result

    function = _load_library(library_name)[name]
    function.restype, function.argtypes, function.errcheck = result_type, argument_types, check_result
    return function


class _CoderFunctions(NamedTuple):
    """The C functions of an encoder or of a decoder."""

    create_state: Callable[..., Any]
    code_packet: Callable[..., Any]
    destroy_state: Callable[..., Any]

    @contextmanager
    def open_state(self, *arguments: object) -> Iterator[int]:
        state = self.create_state(*arguments)
        try:
            yield state
        finally:
            self.destroy_state(state)


class _LibraryCodec(MeasuredCodec):
    """A C library that codes frames of int16 samples at `coded_rate`, with `delay_samples` of delay at that rate.

    The constructor of a subclass raises `MixvoxError` if its library is not installed.
    """

    _encoder: _CoderFunctions
    _decoder: _CoderFunctions

    def __init__(self, sample_rate: int, coded_rate: int, packet_ms: int, delay_samples: int) -> None:
        self._sample_rate, self._coded_rate = sample_rate, coded_rate
        self._frame_length, self._delay_samples = coded_rate * packet_ms // 1000, delay_samples

    def encode(self, samples: Array) -> list[bytes]:
        resampled = resample_signal(convert_to_float(samples)[:, 0], self._sample_rate, self._coded_rate)
        pcm = convert_samples(resampled, np.dtype(np.int16))
        padded = np.pad(pcm, (0, self._delay_samples + -(len(pcm) + self._delay_samples) % self._frame_length))
        return self._encode_frames(self._get_frame_addresses(padded))

    def decode(self, packets: list[bytes], sample_count: int) -> Float32:
        pcm = np.zeros(len(packets) * self._frame_length, np.int16)
        self._decode_frames(packets, self._get_frame_addresses(pcm))
        coded_count = compute_resampled_length(sample_count, self._sample_rate, self._coded_rate)
        aligned = convert_to_float(pcm[self._delay_samples :][:coded_count])[:, 0]
        return resample_signal(aligned, self._coded_rate, self._sample_rate)[:sample_count]

    def _get_frame_addresses(self, pcm: Array) -> range:
        """Return the memory address of each frame of `pcm`, which the caller must keep alive."""
        return range(pcm.ctypes.data, pcm.ctypes.data + pcm.nbytes, self._frame_length * pcm.itemsize)

    @abstractmethod
    def _encode_frames(self, frame_addresses: range) -> list[bytes]: ...

    @abstractmethod
    def _decode_frames(self, packets: list[bytes], frame_addresses: range) -> None: ...


class Opus(_LibraryCodec):
    """libopus at the settings that score best on speech: VoIP mode, unconstrained VBR, complexity 10, 60 ms packets."""

    # These values are from opus_defines.h.
    _APPLICATION_VOIP, _SIGNAL_VOICE = 2048, 3001
    _SET_BITRATE, _SET_VBR, _SET_COMPLEXITY, _SET_VBR_CONSTRAINT, _SET_SIGNAL = 4002, 4006, 4010, 4020, 4024
    _MAX_PACKET_BYTES = 4000  # the buffer size that its documentation recommends
    _SAMPLE_RATES = (8000, 12000, 16000, 24000, 48000)
    _DELAY_MICROSECONDS = 6500

    def __init__(self, sample_rate: int, bitrate: float) -> None:
        coded_rate = next((rate for rate in self._SAMPLE_RATES if rate >= sample_rate), self._SAMPLE_RATES[-1])
        delay_samples = coded_rate * self._DELAY_MICROSECONDS // 1_000_000
        super().__init__(sample_rate, coded_rate, packet_ms=60, delay_samples=delay_samples)
        self.name = _bind_function("opus", "opus_get_version_string", c_char_p)().decode().replace("libopus", "Opus")
        self._encoder = _CoderFunctions(
            _bind_function("opus", "opus_encoder_create", c_void_p, c_int, c_int, c_int, c_void_p),
            _bind_function("opus", "opus_encode", c_int, c_void_p, c_void_p, c_int, c_void_p, c_int),
            _bind_function("opus", "opus_encoder_destroy", None, c_void_p),
        )
        self._decoder = _CoderFunctions(
            _bind_function("opus", "opus_decoder_create", c_void_p, c_int, c_int, c_void_p),
            _bind_function("opus", "opus_decode", c_int, c_void_p, c_char_p, c_int, c_void_p, c_int, c_int),
            _bind_function("opus", "opus_decoder_destroy", None, c_void_p),
        )
        # This function is variadic. Apple silicon passes variadic arguments differently from fixed ones, so only the
        # fixed ones are declared.
        self._set_encoder_option = _bind_function("opus", "opus_encoder_ctl", c_int, c_void_p, c_int)
        self._encoder_options = {
            self._SET_BITRATE: round(bitrate * 1000),
            self._SET_VBR: 1,
            self._SET_VBR_CONSTRAINT: 0,
            self._SET_COMPLEXITY: 10,
            self._SET_SIGNAL: self._SIGNAL_VOICE,
        }

    def _encode_frames(self, frame_addresses: range) -> list[bytes]:
        buffer, encode_frame = ctypes.create_string_buffer(self._MAX_PACKET_BYTES), self._encoder.code_packet
        with self._encoder.open_state(self._coded_rate, 1, self._APPLICATION_VOIP, None) as state:
            for request, value in self._encoder_options.items():
                self._set_encoder_option(state, request, c_int(value))
            return [
                ctypes.string_at(buffer, encode_frame(state, address, self._frame_length, buffer, len(buffer)))
                for address in frame_addresses
            ]

    def _decode_frames(self, packets: list[bytes], frame_addresses: range) -> None:
        with self._decoder.open_state(self._coded_rate, 1, None) as state:
            for packet, address in zip(packets, frame_addresses, strict=True):
                self._decoder.code_packet(state, packet, len(packet), address, self._frame_length, 0)


class OpusStream(Opus):
    """One stream of packets of `packet_bytes` each, with in-band FEC if `expected_loss` > 0. Close it after use.

    `frame_length` and `lag` have the same meaning as in `mixvox.PacketEncoder`.
    """

    _SET_INBAND_FEC, _SET_PACKET_LOSS_PERCENT = 4012, 4014

    def __init__(self, sample_rate: int, frame_ms: int, packet_bytes: int, expected_loss: float) -> None:
        super().__init__(sample_rate, 8 * packet_bytes / frame_ms)
        self.frame_length, self.lag = sample_rate * frame_ms // 1000, self._delay_samples
        self._buffer = ctypes.create_string_buffer(packet_bytes)
        self._encoder_state = self._encoder.create_state(sample_rate, 1, self._APPLICATION_VOIP, None)
        self._decoder_state = self._decoder.create_state(sample_rate, 1, None)
        stream_options = {
            self._SET_VBR: 0,
            self._SET_INBAND_FEC: expected_loss > 0,
            self._SET_PACKET_LOSS_PERCENT: round(100 * expected_loss),
        }
        for request, value in (self._encoder_options | stream_options).items():
            self._set_encoder_option(self._encoder_state, request, c_int(value))

    def encode_frame(self, frame: Array) -> bytes:
        """Return the packet for one `frame` of int16 samples."""
        buffer = self._buffer
        size = self._encoder.code_packet(self._encoder_state, frame.ctypes.data, len(frame), buffer, len(buffer))
        return buffer.raw[:size]

    def decode_packet(self, packet: bytes | None, next_packet: bytes | None) -> Array:
        """Return one frame of int16 samples. If `packet` was lost, use the FEC data in `next_packet`, or conceal it."""
        frame, data = np.empty(self.frame_length, np.int16), packet or next_packet or b""
        self._decoder.code_packet(self._decoder_state, data, len(data), frame.ctypes.data, len(frame), packet is None)
        return frame

    def close(self) -> None:
        self._encoder.destroy_state(self._encoder_state)
        self._decoder.destroy_state(self._decoder_state)


class _AmrCodec(_LibraryCodec):
    BITRATES: ClassVar[tuple[float, ...]]  # in kb/s, by mode number
    _PACKET_MS, _MAX_PACKET_BYTES = 20, 128
    _ENCODE_SIGNATURE = c_int, c_void_p, c_int, c_void_p, c_void_p, c_int  # size = f(state, mode, frame, packet, flag)
    _DECODE_SIGNATURE = None, c_void_p, c_char_p, c_void_p, c_int  # f(state, packet, frame, flag)
    _encoder_state_arguments: ClassVar[tuple[int, ...]] = ()

    def __init__(self, sample_rate: int, bitrate: float, coded_rate: int, delay_samples: int) -> None:
        super().__init__(sample_rate, coded_rate, self._PACKET_MS, delay_samples)
        if bitrate not in self.BITRATES:
            raise MixvoxError(f"bitrate for {self.name} must be one of {self.BITRATES} kb/s, got {bitrate:g}")
        self._bitrate = bitrate

    def count_bits(self, packets: list[bytes]) -> int:
        """Return the speech bits alone, without the header byte and the padding that the libraries add."""
        return round(self._bitrate * self._PACKET_MS) * len(packets)

    def _encode_frames(self, frame_addresses: range) -> list[bytes]:
        mode, buffer = self.BITRATES.index(self._bitrate), ctypes.create_string_buffer(self._MAX_PACKET_BYTES)
        with self._encoder.open_state(*self._encoder_state_arguments) as state:
            return [
                ctypes.string_at(buffer, self._encoder.code_packet(state, mode, address, buffer, 0))
                for address in frame_addresses
            ]

    def _decode_frames(self, packets: list[bytes], frame_addresses: range) -> None:
        with self._decoder.open_state() as state:
            for packet, address in zip(packets, frame_addresses, strict=True):
                self._decoder.code_packet(state, packet, address, 0)


class AmrNb(_AmrCodec):
    """AMR at 8 kHz. Its 12.2 kb/s mode is GSM's enhanced full rate codec, EFR."""

    name = "AMR-NB"
    BITRATES = (4.75, 5.15, 5.9, 6.7, 7.4, 7.95, 10.2, 12.2)
    _encoder_state_arguments = (0,)  # This disables discontinuous transmission.

    def __init__(self, sample_rate: int, bitrate: float) -> None:
        super().__init__(sample_rate, bitrate, coded_rate=8000, delay_samples=40)
        self._encoder = _CoderFunctions(
            _bind_function("opencore-amrnb", "Encoder_Interface_init", c_void_p, c_int),
            _bind_function("opencore-amrnb", "Encoder_Interface_Encode", *self._ENCODE_SIGNATURE),
            _bind_function("opencore-amrnb", "Encoder_Interface_exit", None, c_void_p),
        )
        self._decoder = _CoderFunctions(
            _bind_function("opencore-amrnb", "Decoder_Interface_init", c_void_p),
            _bind_function("opencore-amrnb", "Decoder_Interface_Decode", *self._DECODE_SIGNATURE),
            _bind_function("opencore-amrnb", "Decoder_Interface_exit", None, c_void_p),
        )


class AmrWb(_AmrCodec):
    """AMR at 16 kHz."""

    name = "AMR-WB"
    BITRATES = (6.6, 8.85, 12.65, 14.25, 15.85, 18.25, 19.85, 23.05, 23.85)

    def __init__(self, sample_rate: int, bitrate: float) -> None:
        super().__init__(sample_rate, bitrate, coded_rate=16000, delay_samples=95)
        self._encoder = _CoderFunctions(
            _bind_function("vo-amrwbenc", "E_IF_init", c_void_p),
            _bind_function("vo-amrwbenc", "E_IF_encode", *self._ENCODE_SIGNATURE),
            _bind_function("vo-amrwbenc", "E_IF_exit", None, c_void_p),
        )
        self._decoder = _CoderFunctions(
            _bind_function("opencore-amrwb", "D_IF_init", c_void_p),
            _bind_function("opencore-amrwb", "D_IF_decode", *self._DECODE_SIGNATURE),
            _bind_function("opencore-amrwb", "D_IF_exit", None, c_void_p),
        )
