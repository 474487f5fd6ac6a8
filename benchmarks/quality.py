"""Compare the default codec with Opus on the speech in DIRECTORY: scores against bit rate, and the ratio of bit rates.

    python benchmarks/quality.py DIRECTORY [--rate 8000] [--plot FILE.svg]

For each Opus setting and each metric, the bit rate with the same mean score is interpolated on mixvox's curve. The
"share of Opus's bits" is the geometric mean of those ratios. mixvox's sizes are whole files, and Opus's are its
packets alone.
"""

from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import click
import numpy as np
from visqol import VisqolApi

from mixvox.dsp.resample import resample_signal
from mixvox.evaluation.baseline_codecs import Mixvox, Opus
from mixvox.evaluation.metrics import compute_estoi, compute_pesq
from mixvox.training.corpus import Corpus

OPUS_BITRATES = {8000: (6, 8, 12, 16), 16000: (9, 12, 16, 24)}  # by sample rate
MIXVOX_BITRATES = (3, 4.5, 6.5, 9, 13, 18, 26, 40)
METRIC_NAMES = ("PESQ", "ESTOI", "ViSQOL")
VISQOL_SAMPLE_RATE = 16000


@cache
def load_visqol():
    api = VisqolApi()
    api.create(mode="speech", use_lattice_model=True)
    return api


def measure_point(codec_class, clips, sample_rate, bitrate):
    """Return the measured bit rate in kb/s, then the mean of each metric, and then the minimum of each."""
    codec, scores, total_bits = codec_class(sample_rate, bitrate), [], 0
    for clip in clips:
        decoded, bit_count = codec.run_round_trip(clip)
        resampled = (resample_signal(x, sample_rate, VISQOL_SAMPLE_RATE).astype(np.float64) for x in (clip, decoded))
        visqol = load_visqol().measure_from_arrays(*resampled, VISQOL_SAMPLE_RATE).moslqo
        scores.append((compute_pesq(clip, decoded, sample_rate), compute_estoi(clip, decoded, sample_rate), visqol))
        total_bits += bit_count
    measured_bitrate = total_bits * sample_rate / sum(map(len, clips)) / 1000
    return [measured_bitrate, *np.nanmean(scores, axis=0), *np.nanmin(scores, axis=0)]


def compute_bitrate_ratio(mixvox_points, opus_points, column):
    """Return the geometric mean of mixvox's bit rate over Opus's, at equal scores in `column`. Column 0 is the rate."""
    # Where mixvox's curve is not monotonic, the lower score is used.
    monotonic_scores = np.minimum.accumulate(mixvox_points[::-1, column])[::-1]
    log_bitrates = np.interp(opus_points[:, column], monotonic_scores, np.log(mixvox_points[:, 0]), right=np.inf)
    return np.exp(np.mean(log_bitrates - np.log(opus_points[:, 0])))


def plot_curves(curves, path):
    from matplotlib.figure import Figure

    figure = Figure((9, 2.8), layout="constrained")
    for column, axes in enumerate(figure.subplots(1, len(METRIC_NAMES)), 1):
        for name, points in curves.items():
            axes.semilogx(points[:, 0], points[:, column], "o-", markersize=4, label=name)
        ticks = (3, 6, 12, 24)
        axes.set(title=METRIC_NAMES[column - 1], xlabel="kb/s", xticks=ticks, xticklabels=ticks)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path)


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
@click.option("--rate", "sample_rate", type=click.Choice(list(OPUS_BITRATES)), default=16000)
@click.option("--plot", "plot_path", type=click.Path(path_type=Path))
def main(directory, sample_rate, plot_path):
    clips = list(Corpus.from_paths([directory]).read_clips(sample_rate))
    measure_mixvox, measure_opus = (partial(measure_point, codec, clips, sample_rate) for codec in (Mixvox, Opus))
    with ProcessPoolExecutor() as pool:
        *constant_rate_points, default_point = pool.map(measure_mixvox, (*MIXVOX_BITRATES, None))
        opus_points = np.array(list(pool.map(measure_opus, OPUS_BITRATES[sample_rate])))
    mixvox_points = np.array(constant_rate_points)
    curves = {"mixvox": mixvox_points, Opus(sample_rate, 16).name: opus_points}
    for name, points in (curves | {"mixvox, default": [default_point]}).items():
        for bitrate, *scores in points:
            means, minimums = np.split(np.array(scores), 2)
            cells = (f"{mean:.3f} ({minimum:.2f})" for mean, minimum in zip(means, minimums, strict=True))
            print(f"| {name} | {bitrate:.1f} |", " | ".join(cells), "|")
    ratios = {name: compute_bitrate_ratio(mixvox_points, opus_points, i) for i, name in enumerate(METRIC_NAMES, 1)}
    print("Share of Opus's bits:", *(f"{name} {ratio:.2f}" for name, ratio in ratios.items()))
    if plot_path:
        plot_curves(curves, plot_path)


if __name__ == "__main__":
    main()
