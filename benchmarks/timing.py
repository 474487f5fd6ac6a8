"""Helpers that the speed benchmarks share: timers, subprocesses, Markdown tables, and speech of any duration."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import soundfile

from mixvox.dsp.resample import resample_signal
from mixvox.training.corpus import Corpus

SAMPLE_RATE, FULL_BAND_RATE = 16000, 48000
ALL_CORES = sorted(os.sched_getaffinity(0))
MIXVOX_EXECUTABLE = Path(sys.executable).with_name("mixvox")


def limit_cores(core_count):
    os.sched_setaffinity(0, ALL_CORES[:core_count])


def measure_min_seconds(function, rounds=5):
    """Return the minimum wall time of `rounds` calls, which excludes compilation and most interference."""
    durations = []
    for _ in range(rounds):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def run_process(*command, **environment):
    subprocess.run(list(map(str, command)), check=True, capture_output=True, env=os.environ | environment)


def measure_command_seconds(*arguments, rounds=5, **environment):
    """Return the minimum wall time of `mixvox ARGUMENTS`, with `environment` added to its variables."""
    return measure_min_seconds(lambda: run_process(MIXVOX_EXECUTABLE, *arguments, **environment), rounds)


def print_table(header, rows):
    """Print a Markdown table. Each row is printed as soon as `rows` yields it."""
    for row in (header, ["---"] * len(header)):
        print("|", " | ".join(row), "|")
    for row in rows:
        cells = (f"{cell:,.{2 if cell < 20 else 0}f}" if isinstance(cell, float) else str(cell) for cell in row)
        print("|", " | ".join(cells), "|", flush=True)


class SpeechSource:
    """All the recordings in a directory, concatenated, and repeated or truncated to any duration."""

    def __init__(self, directory):
        self.directory = directory
        self._samples = np.concatenate(list(Corpus.from_paths([directory]).read_clips(FULL_BAND_RATE)))

    def create_clips(self, seconds, sample_rate=SAMPLE_RATE, channels=1, total_seconds=60):
        """Return int16 clips of `seconds` each and about `total_seconds` in all. Each channel has another offset."""
        pcm = np.int16((resample_signal(self._samples, FULL_BAND_RATE, sample_rate) * 32768).clip(-32768, 32767))
        shifted = np.stack([np.roll(pcm, channel * len(pcm) // channels) for channel in range(channels)], axis=1)
        clips = np.resize(shifted, (max(int(total_seconds / seconds), 1), round(seconds * sample_rate), channels))
        return list(clips[..., 0] if channels == 1 else clips)

    def write_file(self, path, seconds, sample_rate=SAMPLE_RATE, channels=1):
        """Write one clip to `path`, and return `path`."""
        soundfile.write(path, self.create_clips(seconds, sample_rate, channels, total_seconds=0)[0], sample_rate)
        return path
