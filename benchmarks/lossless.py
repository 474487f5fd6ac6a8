"""Measure the size and the speed of the lossless codec beside FLAC and WavPack.

    python benchmarks/lossless.py FILE...

The files are 16-bit audio with one sample rate and channel count. The programs flac, wavpack and wvunpack must be
installed. Sizes count whole files. Speeds are CPU time on one core, for all the files joined so that start-up is minor.
"""

import resource
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import soundfile
from timing import print_table, run_process

import mixvox

# Each baseline's commands to encode and to decode, which both take `INPUT -o OUTPUT`, and its suffix.
BASELINES = {
    "`flac -8`": ("flac -8 -f --no-padding --no-seektable", "flac -d -f", ".flac"),
    "`wavpack -hh`": ("wavpack -hh -y", "wvunpack -y", ".wv"),
    "`wavpack -hh -x6`": ("wavpack -hh -x6 -y", "wvunpack -y", ".wv"),
}


def read_cpu_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def measure_cpu_seconds(function, rounds=3):
    """Return the minimum CPU time of `rounds` calls, with that of their subprocesses."""
    durations = []
    for _ in range(rounds):
        start_seconds = read_cpu_seconds()
        function()
        durations.append(read_cpu_seconds() - start_seconds)
    return min(durations)


def measure_baseline(baseline, clips, sample_rate, directory):
    """Return the total bytes of `clips`, and the CPU seconds to encode and to decode them."""
    encode_command, decode_command, suffix = baseline
    wav_path, coded_path = directory / "clip.wav", directory / f"clip{suffix}"

    def encode_file():
        run_process(*encode_command.split(), wav_path, "-o", coded_path)
        return coded_path.stat().st_size

    def decode_file():
        run_process(*decode_command.split(), coded_path, "-o", wav_path)

    total_bytes = 0
    for clip in clips:
        soundfile.write(wav_path, clip, sample_rate)
        total_bytes += encode_file()
    soundfile.write(wav_path, np.concatenate(clips), sample_rate)
    return total_bytes, measure_cpu_seconds(encode_file), measure_cpu_seconds(decode_file)


def measure_mixvox(clips, sample_rate):
    """Return the same figures as `measure_baseline`, through the library."""

    def encode_samples(samples):
        return mixvox.encode(samples, sample_rate, codec="lossless", threads=1)

    data = encode_samples(joined := np.concatenate(clips))
    return (
        sum(len(encode_samples(clip)) for clip in clips),
        measure_cpu_seconds(lambda: encode_samples(joined)),
        measure_cpu_seconds(lambda: mixvox.decode(data, dtype="int16", threads=1)),
    )


@click.command(help=__doc__)
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def main(paths):
    clips, sample_rates = zip(*(soundfile.read(path, dtype="int16") for path in paths), strict=True)
    (sample_rate,) = set(sample_rates)
    seconds, sample_count = sum(map(len, clips)) / sample_rate, sum(clip.size for clip in clips)
    results = {"`lossless`": measure_mixvox(clips, sample_rate)}
    with tempfile.TemporaryDirectory() as directory:
        for name, baseline in BASELINES.items():
            results[name] = measure_baseline(baseline, clips, sample_rate, Path(directory))
    flac_bytes = results["`flac -8`"][0]
    rows = (
        (name, 8 * size / sample_count, f"{size / flac_bytes:.3f}", seconds / encode_seconds, seconds / decode_seconds)
        for name, (size, encode_seconds, decode_seconds) in results.items()
    )
    print(f"{len(clips)} files, {seconds:.0f} s. Speeds are in times real time.")
    print_table(["Codec", "Bits per sample", "Of FLAC's bytes", "Encode", "Decode"], rows)


if __name__ == "__main__":
    main()
