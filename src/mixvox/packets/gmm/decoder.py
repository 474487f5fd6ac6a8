"""The packet decoder. Inverse warping runs over the whole stream, so it needs FRAME_RADIUS samples of lookahead.

Concealment is not part of the format, and may change.

Normative (within a tolerance).
"""

import numpy as np

from mixvox.arrays import Float32
from mixvox.dsp.amplitude_warping import FRAME_RADIUS, warp_spectrum
from mixvox.errors import DamagedError
from mixvox.packets.concealment import crossfade_to_following, extrapolate_signal
from mixvox.packets.configuration import GMM_CONFIGURATION
from mixvox.packets.gmm.model import FIXED_LEVEL, load_codec_and_warping

_SAMPLE_RATE = GMM_CONFIGURATION.sample_rate
_FRAME_LENGTH = GMM_CONFIGURATION.samples_per_packet
_SIZES = GMM_CONFIGURATION.sizes


class GmmPacketDecoder:
    def __init__(self) -> None:
        self._codec, self._warping = load_codec_and_warping()
        self._warped_history = np.zeros(2 * FRAME_RADIUS + _FRAME_LENGTH, np.float32)
        self._post_filter_contrast = 0.0
        self._was_previous_lost = False

    def decode(self, packet: bytes | None, following: bytes | None) -> Float32:
        """Return the next frame of samples. `following` is ignored, because these packets have no FEC."""
        history, settings = self._warped_history[_FRAME_LENGTH:], self._codec.settings
        if packet is None:
            frame = extrapolate_signal(history, _FRAME_LENGTH, _SAMPLE_RATE)
        elif len(packet) in _SIZES:
            frame = self._codec.decode_vectors(packet, _FRAME_LENGTH // settings.dimension, self._warping.exponent)
            self._post_filter_contrast = settings.get_post_filter_contrast(8 * len(packet) / _FRAME_LENGTH)
            if self._was_previous_lost:  # the end of the concealed frame has not been output yet
                history[-FRAME_RADIUS:] = crossfade_to_following(history[-FRAME_RADIUS:], frame, _SAMPLE_RATE)
        else:
            raise DamagedError(
                f"packet has {len(packet)} bytes: expected {_SIZES[0]} to {_SIZES[-1]}, or None for a lost packet"
            )
        self._warped_history = np.append(history, frame)
        self._was_previous_lost = packet is None
        unwarped = warp_spectrum(self._warped_history, *self._warping.get_inverse(self._post_filter_contrast))
        return unwarped[FRAME_RADIUS:-FRAME_RADIUS] * np.float32(FIXED_LEVEL)
