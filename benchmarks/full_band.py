"""Measure how closely mixvox and Opus preserve the energy of each 1 kHz band up to 16 kHz, and at what bit rate.

    python benchmarks/full_band.py DIRECTORY

DIRECTORY holds speech at 44.1 or 48 kHz.
"""

from pathlib import Path

import click
import numpy as np
from scipy.signal import welch

from mixvox.audio.reader import read_audio
from mixvox.evaluation.baseline_codecs import Mixvox, Opus
from mixvox.training.corpus import Corpus

BAND_WIDTH_HZ, BAND_COUNT = 1000, 16
OPUS_BITRATES = 12, 14, 16, 20, 24, 32


def compute_band_powers_db(samples, sample_rate):
    frequencies_hz, power = welch(samples, sample_rate, nperseg=2048)
    return 10 * np.log10(np.bincount((frequencies_hz // BAND_WIDTH_HZ).astype(int), power)[:BAND_COUNT] + 1e-30)


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
def main(directory):
    clips = [(samples.mean(axis=1), rate) for samples, rate in map(read_audio, Corpus.from_paths([directory]).files)]
    seconds = sum(len(clip) / rate for clip, rate in clips)
    cases = [("mixvox, default", Mixvox, None), *(("Opus", Opus, bitrate) for bitrate in OPUS_BITRATES)]
    for name, codec_class, bitrate in cases:
        errors_db, total_bits = [], 0
        for clip, rate in clips:
            decoded, bit_count = codec_class(rate, bitrate).run_round_trip(clip)
            errors_db.append(np.abs(compute_band_powers_db(decoded, rate) - compute_band_powers_db(clip, rate)).max())
            total_bits += bit_count
        errors = f"{np.mean(errors_db):.1f} dB on average, and {max(errors_db):.1f} in the worst file"
        print(f"{name} at {total_bits / seconds / 1000:.1f} kb/s: the error of the worst band is {errors}")


if __name__ == "__main__":
    main()
