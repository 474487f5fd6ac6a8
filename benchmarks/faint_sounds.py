"""Measure whether the default codec preserves faint words and quiet signals, and the cost of pauses and loud noise.

    python benchmarks/faint_sounds.py DIRECTORY [--trials 2] [--part words]...

Each trial draws its speech from DIRECTORY, and has a sample rate of 8, 16 or 48 kHz. The background "gap" is the
quietest half second of a recording, repeated with its breaths and clicks. The background "room" is stationary noise
with the spectrum of a gap. Some of the recordings must therefore contain a pause that is not digital silence. A word
counts as lost if it is decoded with an SNR below 3 dB.
"""

from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from scipy import signal

import mixvox
from mixvox.dsp.resample import resample_signal
from mixvox.evaluation.metrics import compute_pesq, compute_snr
from mixvox.evaluation.test_signals import NOISES, SIGNALS, extract_loudest_segment, scale_to_rms_db, synthesize_whisper
from mixvox.training.corpus import Corpus

CORPUS_RATE, SAMPLE_RATES = 16000, (8000, 16000, 48000)
BLOCK_SECONDS, TALKSPURT_SECONDS = 10, 3
TALKSPURT_LEVEL_DB, NOISE_LEVEL_RANGE_DB = -22, (-65, -45)
MIN_WORD_SNR_DB = 3
BACKGROUNDS = [*NOISES, "room", "gap"]
LOUD_BACKGROUNDS = ["offset", "rumble", "hum", "buzz"]


class WordPosition(NamedTuple):
    talkspurt_starts: list[float]  # when each loud talkspurt starts, in seconds into the block
    word_start: float | None  # None puts the word at the end of the block


class Word(NamedTuple):
    seconds: float
    snr_db: float  # its level above the background
    is_whispered: bool


WORD_POSITIONS = {
    "after": WordPosition([0], 6),
    "just after": WordPosition([0], 3.5),
    "before": WordPosition([7], 3),
    "between": WordPosition([0, 4.8], 3.6),
    "alone": WordPosition([], 5),
    "first": WordPosition([4], 0),
    "last": WordPosition([2], None),
}
WORDS = {
    "faint": Word(0.6, snr_db=0, is_whispered=False),
    "whispered": Word(0.6, snr_db=3, is_whispered=True),
    "short": Word(0.2, snr_db=6, is_whispered=False),
    "short whisper": Word(0.2, snr_db=8, is_whispered=True),
}


class TrialRunner:
    """Synthesises random test blocks from the speech in a directory, and measures the codec on them."""

    def __init__(self, directory):
        clips = Corpus.from_paths([directory]).read_clips(CORPUS_RATE)
        self.clips = [clip for clip in clips if len(clip) > TALKSPURT_SECONDS * CORPUS_RATE]
        self.rng, self.sample_rates = np.random.default_rng(0), cycle(SAMPLE_RATES)

    def choose_item(self, items):
        return items[self.rng.integers(len(items))]

    def draw_speech(self, seconds, sample_rate):
        clip = resample_signal(self.choose_item(self.clips), CORPUS_RATE, sample_rate)
        return extract_loudest_segment(clip, round(seconds * sample_rate))

    def draw_noise(self, name, length, sample_rate):
        if name in NOISES:
            return NOISES[name](length, sample_rate, self.rng)
        clip, gap_length = self.choose_item(self.clips), CORPUS_RATE // 2
        start = np.argmin(signal.fftconvolve(np.square(clip), np.ones(gap_length), "valid"))
        gap = resample_signal(clip[start : start + gap_length], CORPUS_RATE, sample_rate)
        if gap.std() > clip.std() / 20 or not gap.any():  # This clip has no pause, or its pause is digital silence.
            return self.draw_noise(name, length, sample_rate)
        if name == "room":
            impulse_response = gap * np.hanning(len(gap))
            white_noise = self.rng.normal(size=length + len(impulse_response) - 1)
            return scale_to_rms_db(signal.fftconvolve(white_noise, impulse_response, "valid"))
        return scale_to_rms_db(np.pad(gap, (0, length - len(gap)), "reflect"))

    def draw_block(self, background, talkspurt_starts, sample_rate):
        """Return a block of noise with loud talkspurts added, and the level of the noise in dB."""
        noise_level_db = self.rng.uniform(*NOISE_LEVEL_RANGE_DB)
        block = scale_to_rms_db(self.draw_noise(background, BLOCK_SECONDS * sample_rate, sample_rate), noise_level_db)
        for start in talkspurt_starts:
            talkspurt = scale_to_rms_db(self.draw_speech(TALKSPURT_SECONDS, sample_rate), TALKSPURT_LEVEL_DB)
            block[round(start * sample_rate) :][: len(talkspurt)] += talkspurt
        return block, noise_level_db

    def is_word_lost(self, word, position, background):
        sample_rate = next(self.sample_rates)
        block, noise_level_db = self.draw_block(background, position.talkspurt_starts, sample_rate)
        samples = self.draw_speech(word.seconds, sample_rate)
        if word.is_whispered:
            samples = synthesize_whisper(samples, sample_rate, self.rng)
        start = len(block) - len(samples) if position.word_start is None else round(position.word_start * sample_rate)
        span = slice(start, start + len(samples))
        block[span] += scale_to_rms_db(samples, noise_level_db + word.snr_db)
        return measure_speech_band_snr(block, sample_rate, span) < MIN_WORD_SNR_DB

    def measure_signal_snr(self, name, is_alone):
        """Return the decoded SNR of 2 to 10 s of the signal `name`, which is 10 to 30 dB above the noise."""
        sample_rate = next(self.sample_rates)
        block, noise_level_db = self.draw_block(self.choose_item(BACKGROUNDS), [] if is_alone else [0], sample_rate)
        span = slice(0, None) if is_alone else slice(4 * sample_rate, round(self.rng.uniform(6, 10) * sample_rate))
        samples = SIGNALS[name](len(block[span]), sample_rate, self.rng)
        # The noise under the signal is attenuated by 12 dB.
        block[span] = block[span] / 4 + scale_to_rms_db(samples, noise_level_db - 12 + self.rng.uniform(10, 30))
        return measure_speech_band_snr(block, sample_rate, span)

    def measure_pause_bitrate(self, background, is_alone):
        """Return the bit rate of a pause in kb/s, from the bytes that it adds to any talkspurt before it."""
        sample_rate, speech_seconds = next(self.sample_rates), 0 if is_alone else TALKSPURT_SECONDS
        block, _ = self.draw_block(background, [] if is_alone else [0], sample_rate)
        total_bytes = len(mixvox.encode(block, sample_rate))
        speech_bytes = len(mixvox.encode(block[: speech_seconds * sample_rate], sample_rate))
        return 8 * (total_bytes - speech_bytes) / 1000 / (BLOCK_SECONDS - speech_seconds)

    def measure_background_cost(self, background):
        """Return the loss of PESQ above 90 Hz and the ratio of file sizes, with a background 20 dB above the speech."""
        rate = CORPUS_RATE
        speech = scale_to_rms_db(self.choose_item(self.clips), -45)
        time = np.arange(len(speech)) / rate
        generators = {
            "offset": lambda: np.full(len(speech), 10),  # This one is a further 20 dB louder.
            "rumble": lambda: scale_to_rms_db(apply_filter(self.draw_noise("white", len(time), rate), rate, 30, "low")),
            "hum": lambda: scale_to_rms_db(sum(np.sin(2 * np.pi * 50 * k * time) / k**2 for k in range(1, 6))),
            "buzz": lambda: scale_to_rms_db(sum(np.sin(2 * np.pi * 60 * k * time) / k for k in range(1, 20))),
        }
        mixture = speech + generators[background]() * 10 ** (-25 / 20)
        errors = [apply_filter(run_round_trip(x, rate) - x, rate, 90, "high") for x in (speech, mixture)]
        clean_pesq, mixture_pesq = (compute_pesq(speech, speech + error, rate) for error in errors)
        return clean_pesq - mixture_pesq, len(mixvox.encode(mixture, rate)) / len(mixvox.encode(speech, rate))


def run_round_trip(samples, sample_rate):
    return mixvox.decode(mixvox.encode(samples, sample_rate), dtype="float64")[0]


def apply_filter(samples, sample_rate, cutoff_hz, filter_type):
    return signal.sosfiltfilt(signal.butter(6, cutoff_hz, filter_type, fs=sample_rate, output="sos"), samples)


def measure_speech_band_snr(block, sample_rate, span):
    """Return the decoded SNR of `span` from 150 Hz to 7 kHz, so that hum and high-frequency noise do not dominate."""
    band_hz = 150, min(7000, 0.49 * sample_rate)
    decoded = run_round_trip(block, sample_rate)
    return compute_snr(*(apply_filter(x, sample_rate, band_hz, "band")[span] for x in (block, decoded)))


def benchmark_words(runner, trial_count):
    def count_losses(word, position, background):
        return sum(runner.is_word_lost(word, position, background) for _ in range(trial_count))

    def format_counts(labels, counts):
        return " ".join(f"{label} {count}," for label, count in zip(labels, counts, strict=True))

    print("Words lost, of", trial_count * len(BACKGROUNDS), "in each position")
    for name, word in WORDS.items():
        losses = np.array(
            [[count_losses(word, position, noise) for noise in BACKGROUNDS] for position in WORD_POSITIONS.values()]
        )
        print(f"  {name}:", format_counts(WORD_POSITIONS, losses.sum(axis=1)))
        print("    by noise:", format_counts(BACKGROUNDS, losses.sum(axis=0)))


def print_median_and_worst(measure, names, select_worst, trial_count):
    """For each of `names`, summarise `measure(name, is_alone)` without and then with a loud talkspurt before it."""
    for name in names:
        groups = [[measure(name, is_alone) for _ in range(3 * trial_count)] for is_alone in (True, False)]
        print(f"  {name}:", *(f"{np.median(values):5.1f} {select_worst(values):5.1f}," for values in groups))


def benchmark_signals(runner, trial_count):
    print("SNR of quiet signals in dB, median and worst: alone, then after a loud talkspurt")
    print_median_and_worst(runner.measure_signal_snr, SIGNALS, min, trial_count)


def benchmark_pauses(runner, trial_count):
    print("Pauses in kb/s, median and worst: alone, then after a loud talkspurt")
    print_median_and_worst(runner.measure_pause_bitrate, BACKGROUNDS, max, trial_count)


def benchmark_backgrounds(runner, trial_count):
    print("With a loud background: the mean loss of PESQ, and the ratio of file sizes")
    for name in LOUD_BACKGROUNDS:
        costs = [runner.measure_background_cost(name) for _ in range(3 * trial_count)]
        print(f"  {name}:", *np.mean(costs, axis=0).round(2))


PARTS = {
    "words": benchmark_words,
    "signals": benchmark_signals,
    "pauses": benchmark_pauses,
    "backgrounds": benchmark_backgrounds,
}


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
@click.option("--trials", "trial_count", default=2)
@click.option("--part", "parts", multiple=True, type=click.Choice(PARTS), default=tuple(PARTS))
def main(directory, trial_count, parts):
    runner = TrialRunner(directory)
    for part in parts:
        PARTS[part](runner, trial_count)


if __name__ == "__main__":
    main()
