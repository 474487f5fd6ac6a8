"""Detection of channels that need no payload, because they are silent or are scaled duplicates. Encoder only."""

import numpy as np

from mixvox.arrays import Array, Float32
from mixvox.codecs.block import IMPLICIT_GAINS, ChannelData, DuplicateChannel

# A duplicate may differ from its scaled source by rounding noise only. That is either float32 rounding,
_FLOAT_ROUNDING_ENERGY_RATIO = 2.0**-46
# or 16-bit dither in both channels, which has a low peak, a low relative energy and a white spectrum.
_MAX_RESIDUAL_PEAK = 3 / 32768
_MAX_RESIDUAL_ENERGY_RATIO = 1e-4
_MAX_RESIDUAL_AUTOCORRELATION = 0.2

_MIN_SCALED_FRAME_COUNT = 16  # shorter signals can be proportional by coincidence


def classify_channels(signals: Float32) -> list[ChannelData]:
    """Return, for each row of `signals`, None if it is silent, a `DuplicateChannel`, or b"" if it must be coded.

    Of two proportional channels, the one with less energy is the duplicate, so that its gain is within ±1.
    """
    energies = [_compute_inner_product(signal, signal) for signal in signals]
    channels: list[ChannelData] = [None] * len(signals)
    coded_indices: list[int] = []
    for index in sorted(np.flatnonzero(energies).tolist(), key=lambda index: -energies[index]):
        for source in coded_indices:
            if gain := _find_duplicate_gain(signals[index], energies[index], signals[source], energies[source]):
                channels[index] = DuplicateChannel(source, gain)
                break
        else:
            channels[index] = b""
            coded_indices.append(index)
    return channels


def _find_duplicate_gain(signal: Float32, energy: float, source: Float32, source_energy: float) -> float | None:
    """Return the gain that converts `source` to `signal`, or None if the residual would exceed rounding noise."""
    if len(signal) < _MIN_SCALED_FRAME_COUNT:
        return next((gain for gain in IMPLICIT_GAINS if np.array_equal(signal, gain * source)), None)
    gain = _compute_inner_product(signal, source) / source_energy
    if gain**2 * source_energy < (1 - _MAX_RESIDUAL_ENERGY_RATIO) * energy:
        return None
    residual = signal - np.float64(gain) * source
    residual_energy = _compute_inner_product(residual, residual)
    is_rounding_noise = residual_energy <= _FLOAT_ROUNDING_ENERGY_RATIO * energy or (
        np.abs(residual).max() <= _MAX_RESIDUAL_PEAK
        and abs(_compute_inner_product(residual[1:], residual[:-1])) <= _MAX_RESIDUAL_AUTOCORRELATION * residual_energy
    )
    return float(np.float32(gain)) if is_rounding_noise else None


def _compute_inner_product(first: Array, second: Array) -> float:
    return float(np.einsum("n,n", first, second, dtype=np.float64))
