"""Synthetic noises, whispers and data signals, with which tests and benchmarks check what a codec preserves.

Every signal has an RMS of 1. Use `scale_to_rms_db` to set another level.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy import signal

from mixvox.arrays import Array, Float64

type SignalGenerator = Callable[[int, int, Generator], Float64]  # takes a sample count and a sample rate

_FADE_FRACTION = 0.1  # of a segment's length, for its fade-in and fade-out together
_MIN_NOISE_FREQUENCY_HZ = 20  # A noise spectrum is flat below this, so that it stays finite at 0 Hz.


def scale_to_rms_db(samples: Array, decibels: float = 0) -> Float64:
    """Return `samples`, scaled to an RMS of `decibels` relative to full scale."""
    return np.asarray(samples / np.sqrt(np.mean(np.square(samples))) * 10 ** (decibels / 20), np.float64)


def extract_loudest_segment(samples: Array, length: int) -> Float64:
    """Return the `length` consecutive samples that have the most energy, faded in and out."""
    start = np.argmax(signal.fftconvolve(np.square(samples), np.ones(length), "valid"))
    return scale_to_rms_db(samples[start : start + length] * signal.windows.tukey(length, _FADE_FRACTION))


def synthesize_whisper(speech: Array, sample_rate: int, rng: Generator) -> Float64:
    """Return noise with the formants of `speech`. The frames of 6 ms are too short to resolve its harmonics."""
    hop_length = sample_rate // 500  # 2 ms
    transform = signal.ShortTimeFFT.from_window("hann", sample_rate, 3 * hop_length, 2 * hop_length)
    envelope = np.abs(transform.stft(np.diff(speech, prepend=0)))
    return scale_to_rms_db(transform.istft(envelope * transform.stft(rng.normal(size=len(speech))), k1=len(speech)))


def _create_noise_generator(get_amplitudes: Callable[[Float64], Array]) -> SignalGenerator:
    """Return a generator of Gaussian noise, whose spectrum `get_amplitudes` gives at frequencies in Hz."""

    def generate_noise(length: int, sample_rate: int, rng: Generator) -> Float64:
        frequencies_hz = np.fft.rfftfreq(length, 1 / sample_rate).clip(_MIN_NOISE_FREQUENCY_HZ)
        spectrum = np.fft.rfft(rng.normal(size=length)) * get_amplitudes(frequencies_hz)
        return scale_to_rms_db(np.fft.irfft(spectrum, length))

    return generate_noise


def _synthesize_tones(frequencies_hz: Array, length: int, sample_rate: int, amplitudes: Array | float = 1) -> Float64:
    """Return a sum of sines. `frequencies_hz` has the shape (tones, 1), or (tones, `length`) if they vary in time."""
    phases = 2 * np.pi * np.cumsum(np.broadcast_to(frequencies_hz, (len(frequencies_hz), length)), axis=1) / sample_rate
    return scale_to_rms_db((amplitudes * np.sin(phases)).sum(axis=0))


def _create_hum_generator(fundamental_hz: float, harmonic_count: int) -> SignalGenerator:
    """Return a generator of mains hum: harmonics that fall by 6 dB per octave, 20 dB above white noise."""
    harmonic_numbers = np.arange(1, harmonic_count + 1)[:, None]

    def generate_hum(length: int, sample_rate: int, rng: Generator) -> Float64:
        harmonics = _synthesize_tones(fundamental_hz * harmonic_numbers, length, sample_rate, 1 / harmonic_numbers)
        return scale_to_rms_db(harmonics + rng.normal(size=length) / 10)

    return generate_hum


def _create_fsk_generator(alphabet_hz: list[list[float]], baud: float) -> SignalGenerator:
    """Return a generator of frequency-shift keying, with each symbol a random frequency set of `alphabet_hz`."""

    def generate_fsk(length: int, sample_rate: int, rng: Generator) -> Float64:
        symbol_indices = (np.arange(length) * baud / sample_rate).astype(int)
        symbols = rng.choice(np.array(alphabet_hz), symbol_indices[-1] + 1)
        return _synthesize_tones(symbols[symbol_indices].T, length, sample_rate)

    return generate_fsk


def _create_qam_generator(constellation: Array, baud: int, carrier_hz: int, roll_off: float) -> SignalGenerator:
    """Return a generator of random points of `constellation`, with root-raised-cosine pulses."""

    def generate_qam(length: int, sample_rate: int, rng: Generator) -> Float64:
        seconds = length // sample_rate + 1  # This gives an integer number of symbols and of samples.
        symbol_spectrum = np.fft.fft(rng.choice(constellation, baud * seconds))
        symbol_count = len(symbol_spectrum)
        bins_from_carrier = np.arange(sample_rate * seconds // 2 + 1) - carrier_hz * seconds
        # This is 0 in the passband and 1 in the stopband.
        transition = ((np.abs(bins_from_carrier) / symbol_count - 0.5) / roll_off + 0.5).clip(0, 1)
        spectrum = symbol_spectrum[bins_from_carrier % symbol_count] * np.cos(np.pi / 2 * transition)
        return scale_to_rms_db(np.fft.irfft(spectrum)[:length])

    return generate_qam


def _create_square_constellation(points_per_axis: int) -> Array:
    axis = np.arange(points_per_axis) - (points_per_axis - 1) / 2
    return np.ravel(axis[:, None] + 1j * axis)


# Stationary backgrounds, which carry no information. In the spectra, f is the frequency in Hz.
NOISES: dict[str, SignalGenerator] = {
    "white": _create_noise_generator(np.ones_like),
    "pink": _create_noise_generator(lambda f: f**-0.5),
    "brown": _create_noise_generator(lambda f: 1 / f),
    "telephone": _create_noise_generator(lambda f: (1 + (300 / f) ** 8 + (f / 3400) ** 24) ** -0.5),
    "rumble": _create_noise_generator(lambda f: (1 + (f / 80) ** 8) ** -0.5 + 1e-3),
    "50 Hz hum": _create_hum_generator(49.95, harmonic_count=5),
    "60 Hz buzz": _create_hum_generator(60.04, harmonic_count=40),
}

_DTMF_ALPHABET_HZ: list[list[float]] = [[low, high] for low in (697, 770, 852, 941) for high in (1209, 1336, 1477)]
_MAJOR_TRIADS_HZ = [[root, 1.26 * root, 1.5 * root] for root in (196, 220, 262, 294)]
_8PSK_CONSTELLATION = np.exp(2j * np.pi * np.arange(8) / 8)

# Tones and modem signals, which carry information although some of them resemble stationary noise.
SIGNALS: dict[str, SignalGenerator] = {
    "tone": _create_fsk_generator([[1000]], baud=1),
    "dial tone": _create_fsk_generator([[350, 440]], baud=1),
    "DTMF": _create_fsk_generator(_DTMF_ALPHABET_HZ, baud=10),
    "chords": _create_fsk_generator(_MAJOR_TRIADS_HZ, baud=0.8),
    "V.21": _create_fsk_generator([[980], [1180]], baud=300),
    "V.23": _create_fsk_generator([[1300], [2100]], baud=1200),
    "V.22 PSK": _create_qam_generator(_create_square_constellation(2), baud=600, carrier_hz=1200, roll_off=0.75),
    "V.27 PSK": _create_qam_generator(_8PSK_CONSTELLATION, baud=1600, carrier_hz=1800, roll_off=0.5),
    "V.29 QAM": _create_qam_generator(_create_square_constellation(4), baud=2400, carrier_hz=1700, roll_off=0.25),
    "V.34 QAM": _create_qam_generator(_create_square_constellation(32), baud=3429, carrier_hz=1959, roll_off=0.1),
    "OFDM": _create_noise_generator(lambda f: (f > 500) & (f < 2800)),
}
