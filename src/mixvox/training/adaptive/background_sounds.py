"""Synthetic versions of the sounds behind the speech in a podcast. Each has an RMS of about 1 while it is active."""

import numpy as np
import scipy.signal
import soxr
from numpy.random import Generator

from mixvox.arrays import Float64
from mixvox.codecs.adaptive.spec import SAMPLE_RATE
from mixvox.training.adaptive.augmentation import (
    CLIP_LENGTH,
    apply_filter,
    draw_equalization,
    synthesize_noise,
    synthesize_notes,
)

_SYLLABLE_LENGTH = SAMPLE_RATE // 7


def synthesize_typing(rng: Generator) -> Float64:
    """Return key presses, each followed by a softer release."""
    presses = np.cumsum(rng.uniform(0.06, 0.3, 20)) - rng.uniform(0, 0.3)
    times = np.concatenate([presses, presses + rng.uniform(0.04, 0.09, len(presses))])
    amplitudes = rng.lognormal(0, 0.4, len(times)) * np.repeat([1, 0.4], len(presses))
    impulses = np.histogram(times * SAMPLE_RATE, CLIP_LENGTH, (0, CLIP_LENGTH), weights=amplitudes)[0]
    return _excite_resonator(impulses, rng.uniform(15, 150), rng)


def synthesize_clicks(rng: Generator) -> Float64:
    """Return a few mouth or mouse clicks."""
    impulses = np.zeros(CLIP_LENGTH)
    impulses[rng.integers(CLIP_LENGTH, size=3)] = rng.normal(size=3) * (rng.random(3) < 0.7)
    return _excite_resonator(impulses, 10 ** rng.uniform(-0.5, 1.5), rng)


def synthesize_laughter(speech: Float64, rng: Generator) -> Float64:
    """Return the loudest syllable of `speech`, repeated 4 to 6 times a second with noise and a falling pitch."""
    start = np.clip(np.abs(speech).argmax() - _SYLLABLE_LENGTH // 2, 0, CLIP_LENGTH - _SYLLABLE_LENGTH)
    syllable = speech[start : start + _SYLLABLE_LENGTH]
    breath = synthesize_noise(rng) * rng.uniform(0.05, 0.4)
    speed, period = rng.uniform(1.2, 1.7), int(SAMPLE_RATE / rng.uniform(4, 6))
    laughter = np.zeros(CLIP_LENGTH)
    for index, position in enumerate(range(rng.integers(CLIP_LENGTH // 2), CLIP_LENGTH - period, period)):
        burst = soxr.resample(syllable, max(speed * 0.96**index, 1), 1) / (syllable.std() + 1e-9)
        span = slice(position, position + len(burst))
        laughter[span] = (burst + breath[span]) * np.hanning(len(burst)) * 0.85**index
    return laughter


def synthesize_music(rng: Generator) -> Float64:
    """Return notes, half of the time with a drum on a steady beat."""
    notes, beats = synthesize_notes(rng), np.zeros(CLIP_LENGTH)
    period = int(SAMPLE_RATE * rng.uniform(0.2, 0.6))
    beats[rng.integers(period) :: period] = rng.uniform(0.3, 2) * (rng.random() < 0.5)
    return notes / float(notes.std() + 1e-9) + _excite_resonator(beats, rng.uniform(150, 900), rng)


def _excite_resonator(impulses: Float64, decay_length: float, rng: Generator) -> Float64:
    """Return `impulses`, convolved with coloured noise that decays by 1/e in `decay_length` samples."""
    times = np.arange(int(6 * decay_length) + 1)
    noise = apply_filter(rng.normal(size=CLIP_LENGTH), draw_equalization(rng, 8))
    response = noise[times] / noise.std() * np.exp(-times / decay_length)
    return np.asarray(scipy.signal.fftconvolve(impulses, response)[:CLIP_LENGTH])
