"""The packet decoder. It uses a packet's own frames, or else the next packet's FEC frames, or else concealment.

Concealment is not part of the format, and may change.

Normative (within a tolerance).
"""

from copy import copy

import numpy as np

from mixvox.arrays import Float32
from mixvox.codecs.adaptive.bitstream.frames import Frames
from mixvox.codecs.adaptive.bitstream.high_band import HighBand
from mixvox.codecs.adaptive.bitstream.packet_header import PacketHeader, code_packet_header
from mixvox.codecs.adaptive.bitstream.payload_header import compute_hop
from mixvox.codecs.adaptive.bitstream.slices import SliceStreams
from mixvox.codecs.adaptive.bitstream.syntax import code_frames
from mixvox.codecs.adaptive.spec import BIN_COUNT
from mixvox.codecs.adaptive.synthesis.random_signs import SIGNS_PER_FRAME
from mixvox.codecs.adaptive.synthesis.scaling import compute_packet_gains
from mixvox.codecs.adaptive.synthesis.synthesizer import Synthesizer
from mixvox.container.settings import ModelSource
from mixvox.dsp.output_history import clip_and_update_history
from mixvox.packets.adaptive.model import load_packet_model
from mixvox.packets.concealment import extrapolate_signal
from mixvox.packets.configuration import PacketConfiguration

_HISTORY_HOPS = 2  # the output in which concealment searches for a pitch period
_SEED_MODULUS = 1 << 32


class AdaptivePacketDecoder:
    def __init__(self, configuration: PacketConfiguration, model: ModelSource | None) -> None:
        self._model = load_packet_model(model)
        self._sample_rate, self._hop = configuration.sample_rate, compute_hop(configuration.sample_rate)
        self._frames_per_packet = configuration.samples_per_packet // self._hop
        self._synthesizer = Synthesizer(self._model, self._hop, self._hop)
        # One row for each packet attenuation, with a gain for each FEC frame and each primary frame.
        self._gains = compute_packet_gains(self._hop)[:, None].repeat(2 * self._frames_per_packet, 1)
        self._output_history = np.zeros(_HISTORY_HOPS * self._hop, np.float32)
        self._seed = 0  # of the random signs of the next frame

    def decode(self, packet: bytes | None, following: bytes | None) -> Float32:
        """Return the samples of `packet`. If it is None or has no audio, use the FEC in `following`, or conceal."""
        hops = self._decode_frames(packet, use_fec=False)
        if hops is None:
            hops = self._decode_frames(following, use_fec=True)
        if hops is None:
            hops = self._conceal_loss()
        samples = hops.ravel()
        clip_and_update_history(samples, self._output_history)
        self._seed = (self._seed + self._frames_per_packet * SIGNS_PER_FRAME) % _SEED_MODULUS
        return samples

    def _decode_frames(self, packet: bytes | None, use_fec: bool) -> Float32 | None:
        """Return the hops of the primary frames of `packet`, or of its FEC frames. Return None if it has none."""
        if packet is None:
            return None
        streams = SliceStreams.create_reader([packet])
        header = code_packet_header(streams, self._model.tables, PacketHeader())
        if not header.has_audio or (use_fec and not header.fec_rate_offset):
            return None
        rate_parameters = header.build_rate_parameters(self._frames_per_packet)
        frames = Frames.create_empty(self._model.widths, min(self._hop, BIN_COUNT), rate_parameters)
        high_band = HighBand.create_empty(len(rate_parameters), self._hop)
        code_frames(streams, self._model, frames, high_band)

        first_frame = 0 if use_fec else len(rate_parameters) - self._frames_per_packet
        frame_range = range(first_frame, first_frame + self._frames_per_packet)
        gains, seed = self._gains[header.attenuation], self._seed - first_frame * SIGNS_PER_FRAME
        return self._synthesizer.synthesize_frames(frames, high_band, gains, frame_range, seed)

    def _conceal_loss(self) -> Float32:
        """Return the hops of a lost packet, extrapolated in two passes.

        The last decoded frame overlaps the gap, and dominates the first `hop // 2` samples of a trial synthesis. The
        second pass extrapolates from those samples.
        """
        history, hop = self._output_history, self._hop
        sample_count = (self._frames_per_packet + 1) * hop
        estimate = extrapolate_signal(history, sample_count, self._sample_rate)
        trial_hops = copy(self._synthesizer).synthesize_lost_frames(estimate.reshape(-1, hop))
        prefix = trial_hops[0, : hop // 2].clip(-1, 1)
        extended_history = np.concatenate([history[len(prefix) :], prefix])
        remainder = extrapolate_signal(extended_history, sample_count - len(prefix), self._sample_rate)
        return self._synthesizer.synthesize_lost_frames(np.concatenate([prefix, remainder]).reshape(-1, hop))
