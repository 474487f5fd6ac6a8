"""Synthetic non-speech signals, and the filters that augment speech. Every signal has CLIP_LENGTH samples.

The order of the random draws determines the training data for a seed.
"""

import numpy as np
import scipy.fft
import scipy.signal
from numpy.random import Generator

from mixvox.arrays import Float64
from mixvox.codecs.adaptive.spec import BIN_COUNT, SAMPLE_RATE, SLICE_FRAMES

CLIP_LENGTH = (SLICE_FRAMES + 1) * BIN_COUNT  # the samples that the frames of one entropy slice cover
FREQUENCIES_HZ = np.fft.rfftfreq(CLIP_LENGTH, 1 / SAMPLE_RATE)  # at which a frequency response is given

_TIMES_SECONDS = np.arange(CLIP_LENGTH) / SAMPLE_RATE
_EQUALIZER_KNOTS_HZ = 0, 150, 500, 1500, 4000, 8000
_MAX_PHASE = 7  # in radians, which is at least one cycle
_HUM_HARMONIC_COUNT = 5
_MAX_NOTE_HARMONICS = 12
_MAX_NOTE_FREQUENCY_HZ = 7900
_MIN_NOTE_LENGTH = 2000
_CLICK_RESPONSE_LENGTH = 800


def synthesize_nonspeech(rng: Generator) -> Float64:
    """Return notes, tones, clicks or noise at unit RMS, with faint noise and sometimes a DC offset."""
    synthesizers = [synthesize_notes] * 2 + [_synthesize_tones] * 2 + [_synthesize_clicks, synthesize_noise]
    samples = synthesizers[rng.integers(len(synthesizers))](rng)
    samples = samples / (samples.std() + 1e-9) + synthesize_noise(rng) * 10 ** rng.uniform(-4.5, -1.5)
    return np.asarray(samples + rng.normal() * (rng.random() < 0.1))


def synthesize_stationary_background(rng: Generator) -> Float64:
    """Return the content of an inactive clip at unit RMS: noise, sometimes with DC, hum or rumble."""
    samples = synthesize_noise(rng) + synthesize_low_frequency_noise(rng) * rng.uniform(0, 3) * (rng.random() < 0.3)
    return samples / float(samples.std())


def synthesize_low_frequency_noise(rng: Generator) -> Float64:
    """Return a DC offset, mains hum or rumble."""
    match rng.integers(3):
        case 0:
            return np.full(CLIP_LENGTH, rng.choice([-1.0, 1.0]))
        case 1:
            harmonics, mains_hz = np.arange(1, _HUM_HARMONIC_COUNT + 1)[:, None], rng.choice([50, 60])
            phases = _MAX_PHASE * rng.random(harmonics.shape)
            partials = np.sin(2 * np.pi * mains_hz * harmonics * _TIMES_SECONDS + phases)
            return np.asarray((partials * harmonics ** -rng.uniform(1, 5)).sum(axis=0))
        case _:
            white_noise, cutoff_hz = rng.normal(size=CLIP_LENGTH), rng.uniform(15, 60)
            rumble = apply_filter(white_noise, 1 / (1 + (FREQUENCIES_HZ / cutoff_hz) ** 4))
            return rumble / float(rumble.std())


def _synthesize_tones(rng: Generator) -> Float64:
    """Return one to three steady or swept tones, sometimes clipped to a square wave or keyed on and off."""
    samples = np.zeros(CLIP_LENGTH)
    for _ in range(rng.integers(1, 4)):
        frequency_hz = rng.uniform(20, 7990) if rng.random() < 0.6 else 10 ** rng.uniform(1.3, 3.5)
        chirp_rate = rng.normal(0, 1000) * (rng.random() < 0.25)
        phases = 2 * np.pi * (frequency_hz + chirp_rate * _TIMES_SECONDS) * _TIMES_SECONDS
        samples += rng.uniform(0.3, 1) * np.sin(phases + rng.uniform(0, _MAX_PHASE))
    if rng.random() < 0.1:
        samples = np.sign(samples)
    if rng.random() < 0.3:
        samples = samples * (np.sin(rng.uniform(5, 60) * _TIMES_SECONDS) > 0)
    return samples


def synthesize_notes(rng: Generator) -> Float64:
    """Return two to six overlapping harmonic notes that decay."""
    samples = np.zeros(CLIP_LENGTH)
    for _ in range(rng.integers(2, 7)):
        pitch_hz = 10 ** rng.uniform(1.7, 3.2)
        start = rng.integers(CLIP_LENGTH - _MIN_NOTE_LENGTH) * (rng.random() < 0.8)
        harmonics = np.arange(1, min(_MAX_NOTE_HARMONICS, int(_MAX_NOTE_FREQUENCY_HZ / pitch_hz)) + 1)
        times = _TIMES_SECONDS[: CLIP_LENGTH - start].astype(np.float32)
        partials = np.sin((2 * np.pi * pitch_hz * harmonics).astype(np.float32)[:, None] * times)
        amplitudes = rng.normal(size=len(harmonics)) * harmonics ** -rng.uniform(0.3, 2)
        samples[start:] += amplitudes @ partials * np.exp(-times * rng.uniform(0, 10))
    return samples


def _synthesize_clicks(rng: Generator) -> Float64:
    """Return random impulses, convolved with a burst of decaying noise."""
    impulses = np.zeros(CLIP_LENGTH)
    positions = rng.integers(CLIP_LENGTH, size=rng.integers(2, 20))
    impulses[positions] = rng.normal(size=len(positions))
    burst, decay_length = rng.normal(size=_CLICK_RESPONSE_LENGTH), 10 ** rng.uniform(-1, 2.3)
    response = burst * np.exp(-np.arange(_CLICK_RESPONSE_LENGTH) / decay_length)
    return np.asarray(scipy.signal.fftconvolve(impulses, response)[:CLIP_LENGTH])


def synthesize_noise(rng: Generator) -> Float64:
    """Return Gaussian noise at unit RMS, with a random equalisation and spectral tilt."""
    white_noise = rng.normal(size=CLIP_LENGTH)
    samples = apply_filter(white_noise, draw_equalization(rng, 6) * (FREQUENCIES_HZ + 50) ** -rng.uniform(0, 1.2))
    return samples / float(samples.std())


def draw_equalization(rng: Generator, deviation_db: float) -> Float64:
    """Return a smooth random frequency response, whose gain at each knot has this standard deviation."""
    gains = 10 ** (rng.normal(0, deviation_db, len(_EQUALIZER_KNOTS_HZ)) / 20)
    return np.asarray(np.interp(FREQUENCIES_HZ, _EQUALIZER_KNOTS_HZ, gains))


def apply_filter(samples: Float64, response: Float64) -> Float64:
    """Return `samples`, circularly filtered by a zero-phase `response` at FREQUENCIES_HZ."""
    return np.asarray(scipy.fft.irfft(scipy.fft.rfft(samples) * response))


def match_rms(samples: Float64, reference: Float64) -> Float64:
    """Return `samples`, scaled to the standard deviation of `reference`."""
    return samples * float(reference.std() / (samples.std() + 1e-9))
