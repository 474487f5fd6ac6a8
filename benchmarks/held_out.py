"""Compare mixvox with Opus by DNSMOS P.808, a metric that no training loss resembles and no setting was tuned for.

    python benchmarks/held_out.py DIRECTORY [--opus KBPS]... [--share 0.6]

For each file, mixvox gets the fraction --share of the bits that Opus used. DNSMOS predicts a mean opinion score without
a reference signal. Each difference is printed with its standard error over the files.
"""

from pathlib import Path

import click
import numpy as np
from speechmos import dnsmos

from mixvox.evaluation.baseline_codecs import Mixvox, Opus
from mixvox.training.corpus import Corpus

SAMPLE_RATE = 16000


def compute_dnsmos_scores(clips):
    return np.array([dnsmos.run(clip.clip(-1, 1), SAMPLE_RATE)["p808_mos"] for clip in clips])


def print_difference(mixvox_scores, opus_scores):
    differences = mixvox_scores - opus_scores
    standard_error = np.std(differences, ddof=1) / len(differences) ** 0.5
    means = f"mixvox {mixvox_scores.mean():.2f}, Opus {opus_scores.mean():.2f}"
    print(f"  DNSMOS P.808: {means}, difference {differences.mean():+.2f} ± {standard_error:.2f}")


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
@click.option("--opus", "opus_bitrates", multiple=True, type=float, default=(9, 12, 16))
@click.option("--share", "bitrate_ratio", default=0.6)
def main(directory, opus_bitrates, bitrate_ratio):
    clips = list(Corpus.from_paths([directory]).read_clips(SAMPLE_RATE))
    durations = np.array([len(clip) / SAMPLE_RATE for clip in clips])
    print(f"Originals: DNSMOS {compute_dnsmos_scores(clips).mean():.2f}")
    for opus_bitrate in opus_bitrates:
        opus_clips, opus_bits = zip(*map(Opus(SAMPLE_RATE, opus_bitrate).run_round_trip, clips), strict=True)
        codecs = [Mixvox(SAMPLE_RATE, bitrate) for bitrate in bitrate_ratio * np.array(opus_bits) / durations / 1000]
        mixvox_clips, mixvox_bits = zip(*map(Mixvox.run_round_trip, codecs, clips, strict=True), strict=True)
        mixvox_kbps, opus_kbps = np.sum([mixvox_bits, opus_bits], axis=1) / durations.sum() / 1000
        print(f"mixvox at {mixvox_kbps:.1f} kb/s, Opus at {opus_kbps:.1f}")
        print_difference(compute_dnsmos_scores(mixvox_clips), compute_dnsmos_scores(opus_clips))


if __name__ == "__main__":
    main()
