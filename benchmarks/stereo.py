"""Compare joint stereo with two independent mono files, at the default quality.

    python benchmarks/stereo.py DIRECTORY [STEREO_FILE...]

DIRECTORY holds mono speech, from which stereo scenes are made.
"""

from pathlib import Path

import click
import numpy as np
from scipy.signal import coherence, fftconvolve

import mixvox
from mixvox.audio.reader import read_audio
from mixvox.evaluation.metrics import compute_snr
from mixvox.training.corpus import Corpus

RATE = 48000
NOISE_RATIO = 10 ** (-50 / 20)
COHERENCE_RANGE_HZ = 1000, 8000


def create_scenes(speech, rng):
    """Return the name and the two channels of each scene, with independent faint noise in each channel."""
    angles = np.where(np.arange(len(speech)) // (2 * RATE) % 2, 0.3, 1.2)
    responses = 0.005 * rng.normal(size=(2, RATE // 4)) * np.exp(-np.arange(RATE // 4) / (0.03 * RATE))
    responses[0, 0], responses[1, 20] = 1, 0.7
    scenes = {
        "A centred voice": [speech, speech],
        "A voice that changes sides": [speech * np.cos(angles), speech * np.sin(angles)],
        "Two spaced microphones in a room": [fftconvolve(speech, response)[: len(speech)] for response in responses],
    }
    noise = NOISE_RATIO * speech.std() * rng.normal(size=(len(speech), 2))
    return [(name, np.column_stack(channels) + noise) for name, channels in scenes.items()]


def compute_coherence_error(original, decoded, rate):
    """Return the mean absolute change in the channels' magnitude-squared coherence."""
    (frequencies_hz, expected), (_, actual) = (coherence(*x.T, rate, nperseg=1024) for x in (original, decoded))
    return np.abs(actual - expected)[slice(*np.searchsorted(frequencies_hz, COHERENCE_RANGE_HZ))].mean()


def measure_recording(samples, rate):
    """Return the bit rate, the SNR and the coherence error, for joint and then for independent coding."""
    rows = []
    for parts in ([samples], samples.T):
        files = [mixvox.encode(part, rate) for part in parts]
        decoded = np.column_stack([mixvox.decode(data)[0] for data in files])
        bitrate = sum(mixvox.info(data).bitrate for data in files)
        rows.append((bitrate, compute_snr(samples, decoded), compute_coherence_error(samples, decoded, rate)))
    return np.array(rows)


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
@click.argument("stereo_files", nargs=-1, type=click.Path(exists=True, path_type=Path))
def main(directory, stereo_files):
    results, rng = {}, np.random.default_rng(0)
    for speech in Corpus.from_paths([directory]).read_clips(RATE):
        for name, samples in create_scenes(speech, rng):
            results.setdefault(name, []).append(measure_recording(samples, RATE))
    for path in stereo_files:
        results.setdefault("The stereo files", []).append(measure_recording(*read_audio(path)))
    print("| Recording | kb/s | SNR, dB | Coherence error |\n| --- | --- | --- | --- |")
    for name, rows in results.items():
        cells = (
            f"{joint:.{digits}f} / {independent:.{digits}f}"
            for (joint, independent), digits in zip(np.mean(rows, axis=0).T, (1, 1, 2), strict=True)
        )
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
