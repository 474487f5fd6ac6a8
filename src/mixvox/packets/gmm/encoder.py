"""The packet encoder. Warping runs over the whole stream, so it needs FRAME_RADIUS samples of lookahead."""

import numpy as np

from mixvox.arrays import Float32
from mixvox.dsp.amplitude_warping import FRAME_RADIUS, warp_with_correction
from mixvox.packets.configuration import GMM_CONFIGURATION
from mixvox.packets.gmm.model import FIXED_LEVEL, load_codec_and_warping

_FRAME_LENGTH = GMM_CONFIGURATION.samples_per_packet


class GmmPacketEncoder:
    def __init__(self) -> None:
        self._codec, self._warping = load_codec_and_warping()
        self._input_history = np.zeros(2 * FRAME_RADIUS + _FRAME_LENGTH + FRAME_RADIUS, np.float32)

    def encode_to_size(self, samples: Float32, size: int) -> bytes:
        """Append one frame of `samples` to the stream, and return the next packet, which has `size` bytes."""
        self._input_history = np.append(self._input_history[_FRAME_LENGTH:], samples / FIXED_LEVEL)
        # The correction could use more lookahead than the warping itself. That would add delay and gain little.
        warped = warp_with_correction(self._input_history, self._warping)[2 * FRAME_RADIUS : -FRAME_RADIUS]
        vectors = warped.reshape(-1, self._codec.settings.dimension).astype(np.float64)
        return self._codec.encode_vectors(vectors, size, self._warping.exponent)
