"""The packet encoder, for an exact size or for a quality.

With in-band forward error correction (FEC), a packet starts with the previous packet's frames at a lower rate
parameter. The difference is the *FEC rate offset*, and an offset of 0 means that there is no FEC.
"""

import math

import numpy as np

from mixvox.arrays import Float32
from mixvox.codecs.adaptive.bitstream.packet_header import (
    FEC_RATE_OFFSETS,
    PACKET_ATTENUATIONS,
    PACKET_RATE_PARAMETERS,
    PacketHeader,
    code_packet_header,
)
from mixvox.codecs.adaptive.bitstream.payload_header import compute_hop
from mixvox.codecs.adaptive.bitstream.rate_parameter import MIN_RATE_CONDITIONING
from mixvox.codecs.adaptive.encoder.frame_encoder import FrameEncoder
from mixvox.codecs.adaptive.encoder.level_tracker import LevelTracker
from mixvox.codecs.adaptive.encoder.rate_control import (
    PayloadEncoder,
    convert_quality_to_rate_parameter,
    search_rate_parameters,
    should_keep_noise,
)
from mixvox.codecs.adaptive.encoder.spectrogram import Spectrogram
from mixvox.codecs.adaptive.synthesis.scaling import compute_packet_gains
from mixvox.container.settings import ModelSource
from mixvox.dsp.mdct import compute_mdct, get_mdct_plan
from mixvox.kernels.integer_layers import Q8_ONE
from mixvox.packets.adaptive.model import load_packet_model
from mixvox.packets.configuration import PacketConfiguration

# The search for a size ends when a packet uses this fraction of it. From pass _RELAXED_PASS on, less is accepted.
_MIN_UTILIZATION = 0.97
_RELAXED_MIN_UTILIZATION = 0.92
_RELAXED_PASS = 3

_INACTIVE_RATE_PARAMETER = -3 * Q8_ONE // 2
_MIN_RATE_PARAMETER_WITH_FEC = -9 * Q8_ONE // 8  # a packet that would need a lower one is sent without FEC
# If the packet exceeds `size` at MIN_RATE_CONDITIONING, raise the reference level by 1, then 3 octaves to save bits.
_LEVEL_INCREASES_OCTAVES = 0, 1, 3

# The FEC rate offset falls linearly with the natural logarithm of the expected loss.
_REFERENCE_LOSS = 0.1
_FEC_OFFSET_AT_REFERENCE_LOSS = 0.5 * Q8_ONE
_FEC_OFFSET_SLOPE = 0.2 * Q8_ONE


class AdaptivePacketEncoder:
    def __init__(self, configuration: PacketConfiguration, model: ModelSource | None) -> None:
        self._model = load_packet_model(model)
        hop = compute_hop(configuration.sample_rate)
        self._frames_per_packet = configuration.samples_per_packet // hop
        self._packet_seconds = configuration.samples_per_packet / configuration.sample_rate
        self._max_bytes = configuration.sizes[-1]
        # The buffer covers this packet's frames, the previous packet's for FEC, and one context frame for the network.
        buffered_frame_count = 2 * self._frames_per_packet + 1
        self._hops = np.zeros((buffered_frame_count + 1, hop), np.float32)
        self._inverse_gains = np.reciprocal(compute_packet_gains(hop))[:, None].repeat(buffered_frame_count, 1)
        self._level_tracker = LevelTracker(hop)
        self._previous_rate_parameter = 0  # the initial estimate of the next search

    def encode_at_quality(self, samples: Float32, quality: float, expected_loss: float) -> bytes:
        """Return the packet for `samples` at `quality`, or at a lower one if it would exceed the maximum size."""
        mdct = self._append_samples(samples)
        is_inactive = self._level_tracker.is_inactive and not should_keep_noise(quality, None)
        if is_inactive:
            rate_parameter, fec_rate_offset = _INACTIVE_RATE_PARAMETER, 0
        else:
            step = PACKET_RATE_PARAMETERS.step
            rate_parameter = step * round(convert_quality_to_rate_parameter(quality) / step)
            fec_rate_offset = _select_fec_rate_offset(expected_loss)
        encode = self._analyze_packet(mdct, fec_rate_offset, is_inactive, has_size_target=False)
        packet = encode(rate_parameter)
        if len(packet) > self._max_bytes:
            return self._encode_within_size(encode, self._max_bytes, PACKET_RATE_PARAMETERS.start)
        return packet

    def encode_to_size(self, samples: Float32, size: int, expected_loss: float) -> bytes:
        """Return the packet for `samples`, padded with zeros to exactly `size` bytes.

        The range decoder reads zeros past the end of a packet, so the padding changes nothing. If no encoding fits,
        the packet is all zeros, which the decoder treats as lost.
        """
        mdct, packet = self._append_samples(samples), b""
        if fec_rate_offset := _select_fec_rate_offset(expected_loss):
            min_rate_parameter = max(_MIN_RATE_PARAMETER_WITH_FEC, MIN_RATE_CONDITIONING + fec_rate_offset)
            packet = self._encode_within_size(self._analyze_packet(mdct, fec_rate_offset), size, min_rate_parameter)
        for octaves in _LEVEL_INCREASES_OCTAVES:
            if packet:
                break
            encode = self._analyze_packet(mdct, fec_rate_offset=0, level_increase_octaves=octaves)
            packet = self._encode_within_size(encode, size, MIN_RATE_CONDITIONING)
        return packet.ljust(size, b"\0")

    def _append_samples(self, samples: Float32) -> Float32:
        """Shift one packet's `samples` into the buffer, update the level, and return the MDCT of the whole buffer."""
        frame_count = self._frames_per_packet
        self._hops = hops = np.concatenate([self._hops[frame_count:], samples.reshape(frame_count, -1)])
        mdct = compute_mdct(get_mdct_plan(hops.shape[1]), hops, is_mdst=False, stride=1)
        self._level_tracker.process_frames(mdct[-frame_count:], hops[-frame_count:])
        return mdct

    def _analyze_packet(
        self,
        mdct: Float32,
        fec_rate_offset: int,
        is_inactive: bool = False,
        level_increase_octaves: int = 0,
        has_size_target: bool = True,
    ) -> PayloadEncoder:
        """Analyse the newest frames of the buffer, and return a function that encodes them at a rate parameter."""
        coded_count = self._frames_per_packet * (2 if fec_rate_offset else 1)
        analyzed_count = coded_count + 1
        hops = self._hops[-analyzed_count - 1 :]
        attenuation = PACKET_ATTENUATIONS[-1]  # in octaves below full scale, so digital silence takes the last
        if hops.any():
            octaves = -math.log2(self._level_tracker.compute_reference_rms(is_inactive)) - level_increase_octaves
            attenuation = round(min(max(octaves, PACKET_ATTENUATIONS[0]), PACKET_ATTENUATIONS[-1]))
        spectrogram = Spectrogram.from_hops(hops, mdct[-analyzed_count:])
        inverse_gains = self._inverse_gains[attenuation, :analyzed_count]
        encoder = FrameEncoder(
            self._model, spectrogram, inverse_gains, np.full(coded_count, is_inactive), has_size_target
        )

        def encode_packet(rate_parameter: int) -> bytes:
            streams, header = encoder.create_streams(), PacketHeader(True, attenuation, rate_parameter, fec_rate_offset)
            code_packet_header(streams, self._model.tables, header)
            return encoder.encode_frames(streams, header.build_rate_parameters(self._frames_per_packet))[0]

        return encode_packet

    def _encode_within_size(self, encode: PayloadEncoder, max_bytes: int, min_rate_parameter: int) -> bytes:
        """Return the packet with the highest rate parameter that the search finds to fit, or b"" if none fits."""
        candidates = range(min_rate_parameter, PACKET_RATE_PARAMETERS.stop, PACKET_RATE_PARAMETERS.step)
        # Aim at the middle of the accepted sizes. Adding 0.1 or 0.5 puts a packet of that size below `target_bytes`.
        target_bytes = min(max_bytes + 0.1, (1 + _MIN_UTILIZATION) / 2 * max_bytes + 0.5)
        search = search_rate_parameters(
            encode, target_bytes, self._packet_seconds, candidates, self._previous_rate_parameter
        )
        best_packet = b""
        for pass_number, (rate_parameter, packet) in enumerate(search, 1):
            if len(packet) <= max_bytes:
                best_packet, self._previous_rate_parameter = packet, rate_parameter
            min_utilization = _MIN_UTILIZATION if pass_number < _RELAXED_PASS else _RELAXED_MIN_UTILIZATION
            if len(best_packet) >= max_bytes * min_utilization:
                break
        return best_packet


def _select_fec_rate_offset(expected_loss: float) -> int:
    """Return a nonzero element of FEC_RATE_OFFSETS, or 0 if `expected_loss` is 0."""
    if not expected_loss:
        return 0
    offset = _FEC_OFFSET_AT_REFERENCE_LOSS - _FEC_OFFSET_SLOPE * math.log(expected_loss / _REFERENCE_LOSS)
    return FEC_RATE_OFFSETS[min(max(round(offset / FEC_RATE_OFFSETS.step), 1), len(FEC_RATE_OFFSETS) - 1)]
