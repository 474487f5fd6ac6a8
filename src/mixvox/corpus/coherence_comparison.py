"""Decides whether the decoded channels of a microphone array are as coherent as the original ones."""

import numpy as np

from mixvox.arrays import Float32
from mixvox.dsp.coherence import BAND_HZ, CrossSpectra, find_array_channels

# Both limits are more lenient than the encoder's, which decides for each block and not for the whole recording.
_MIN_COHERENCE = 0.3
_MIN_COHERENCE_RATIO = 0.8
_MIN_DUPLICATE_COHERENCE = 0.9999
_MIN_FRAME_COUNT = 16  # an estimate from fewer frames is too noisy to compare


class CoherenceComparison:
    def __init__(self, sample_rate: int, channel_count: int) -> None:
        self._reference, self._decoded = (CrossSpectra(sample_rate, channel_count) for _ in range(2))

    def add_chunks(self, reference: Float32, decoded: Float32) -> None:
        """Add the next samples of both recordings, with shape (samples, channels)."""
        self._reference.add_signals(reference.T)
        self._decoded.add_signals(decoded.T)

    def find_difference(self) -> tuple[float, int, str] | None:
        """Return a score above 1, a channel and a description for the pair that lost most, or None if none did."""
        if self._reference.frame_count < _MIN_FRAME_COUNT:
            return None
        expected, actual = self._reference.compute_coherences(), self._decoded.compute_coherences()
        # The encoder does not count a duplicate channel towards an array.
        distinct = np.flatnonzero(~np.tril(actual > _MIN_DUPLICATE_COHERENCE).any(axis=1))
        channels = distinct[find_array_channels(expected[np.ix_(distinct, distinct)], _MIN_COHERENCE)]
        pairs = [(a, b) for a in channels for b in channels if a < b and expected[a, b] >= _MIN_COHERENCE]
        if not pairs:
            return None
        first, second = pair = min(pairs, key=lambda pair: actual[pair] / expected[pair])
        if (score := (1 - actual[pair] / expected[pair]) / (1 - _MIN_COHERENCE_RATIO)) <= 1:
            return None
        description = (
            f"the coherence of channels {first + 1} and {second + 1} from {BAND_HZ[0]} to {BAND_HZ[1]} Hz is "
            f"{actual[pair]:.2f}, not {expected[pair]:.2f}"
        )
        return float(score), int(first), description
