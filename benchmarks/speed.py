"""Time every feature through every interface, beside the baseline codecs, on the speech in DIRECTORY.

    python benchmarks/speed.py DIRECTORY [--only SECTION]...

It requires Linux, two idle cores, and the libraries that mixvox.evaluation.baseline_codecs lists. The vector quantiser
is timed by vectors.py.
"""

import io
import subprocess
import sys
import tempfile
from collections import deque
from functools import partial
from itertools import product
from pathlib import Path

import click
import soundfile
from threadpoolctl import threadpool_limits
from timing import (
    MIXVOX_EXECUTABLE,
    SAMPLE_RATE,
    SpeechSource,
    limit_cores,
    measure_command_seconds,
    measure_min_seconds,
    print_table,
    run_process,
)

import mixvox
from mixvox.audio.output_formats import OUTPUT_FORMATS
from mixvox.codecs import registry
from mixvox.evaluation.baseline_codecs import AmrNb, AmrWb, Mixvox, Opus

SENTENCE_SECONDS, HOUR_SECONDS = 6, 3600
DURATIONS = {"1 s": 1, "6 s": SENTENCE_SECONDS, "1 h": HOUR_SECONDS}
TINY_FILE_SECONDS, TINY_FILE_COUNT = 0.25, 4000
CROP_STRIDE = 287_653  # in samples; it is not a multiple of a frame or a block, so crops start at varied offsets


def measure_speeds(codec, clips, sample_rate, rounds=5):
    """Return the speeds of encoding and of decoding `clips`, as multiples of real time."""
    coded, seconds = deque(maxlen=len(clips)), sum(map(len, clips)) / sample_rate
    encode_seconds = measure_min_seconds(lambda: coded.extend(map(codec.encode, clips)), rounds)
    decode_seconds = measure_min_seconds(lambda: [codec.decode(packets, len(clips[0])) for packets in coded], rounds)
    return seconds / encode_seconds, seconds / decode_seconds


def benchmark_codecs(speech, scratch_directory):
    """Sentences through the library on one core, as multiples of real time and relative to Opus at 16 kb/s."""

    def generate_rows():
        for rate, *amr in ((48000,), (16000, AmrWb(16000, 12.65)), (8000, AmrNb(8000, 12.2))):
            clips, opus = speech.create_clips(SENTENCE_SECONDS, rate), Opus(rate, 16)
            codecs = [opus, *amr, Mixvox(rate, name="`adaptive`"), Mixvox(rate, 12, name="`adaptive`, 12 kb/s")]
            if rate == 8000:
                paper_codec_names = registry.list_lossy_codec_names()[1:]
                codecs += [Mixvox(rate, 16, name=f"`{name}`, 16 kb/s", codec=name) for name in paper_codec_names]
            speeds = {codec.name: measure_speeds(codec, clips, rate) for codec in codecs}
            opus_encode_speed, opus_decode_speed = speeds[opus.name]
            for name, (encode_speed, decode_speed) in speeds.items():
                ratios = encode_speed / opus_encode_speed, decode_speed / opus_decode_speed
                yield f"{rate // 1000} kHz", name, encode_speed, decode_speed, *ratios

    print_table(["Input", "Codec", "Encode", "Decode", "Encode / Opus", "Decode / Opus"], generate_rows())


def benchmark_sizes(speech, scratch_directory):
    """The default codec on one core, as encode / decode: the library in multiples of real time, commands in seconds."""
    coded_path = scratch_directory / "coded.mxv"

    def measure_library(seconds, rate, channels):
        clips, rounds = speech.create_clips(seconds, rate, channels), 1 if seconds == HOUR_SECONDS else 5
        return "{:,.0f} / {:,.0f}".format(*measure_speeds(Mixvox(rate), clips, rate, rounds))

    def measure_commands(seconds, rate, channels):
        wav_path = speech.write_file(scratch_directory / "speech.wav", seconds, rate, channels)
        commands = ("encode", wav_path, "-o", coded_path), ("decode", coded_path, "-o", wav_path)
        rounds = 1 if seconds == HOUR_SECONDS else 3
        return " / ".join(f"{measure_command_seconds(*command, '-f', rounds=rounds):.2f}" for command in commands)

    interfaces = {"Library": measure_library, "Command": measure_commands}

    def generate_rows():
        for rate, channels in product((8000, 16000, 48000), (1, 2)):
            cases = product(interfaces.values(), DURATIONS.values())
            cells = (measure(seconds, rate, channels) for measure, seconds in cases)
            yield f"{rate // 1000} kHz, {'mono' if channels == 1 else 'stereo'}", *cells

    print_table(["Input", *map(", ".join, product(interfaces, DURATIONS))], generate_rows())


def benchmark_features(speech, scratch_directory):
    """Other operations of the library, at 16 kHz on one core, as multiples of real time."""
    chunk_length = SAMPLE_RATE // 50

    def write_chunks(clip, data):
        with mixvox.Writer(io.BytesIO(), SAMPLE_RATE) as writer:
            for chunk in clip.reshape(-1, chunk_length):
                writer.write(chunk)

    def read_chunks(clip, data):
        with mixvox.Reader(data) as reader:
            deque(reader.blocks(chunk_length), maxlen=0)

    operations = {
        "`encode` at 12 kb/s": lambda clip, data: mixvox.encode(clip, SAMPLE_RATE, bitrate=12),
        "`encode` at quality 9": lambda clip, data: mixvox.encode(clip, SAMPLE_RATE, quality=9),
        "`Writer`, 20 ms at a time": write_chunks,
        "`Reader`, 20 ms at a time": read_chunks,
        "`decode` to 8 kHz": lambda clip, data: mixvox.decode(data, sample_rate=8000),
        "`decode` to 44.1 kHz": lambda clip, data: mixvox.decode(data, sample_rate=44100),
    }
    input_sets = [
        [(clip, mixvox.encode(clip, SAMPLE_RATE)) for clip in speech.create_clips(seconds)]
        for seconds in DURATIONS.values()
    ]

    def measure_speed(operation, inputs):
        seconds = sum(len(clip) for clip, _ in inputs) / SAMPLE_RATE
        rounds = 1 if seconds == HOUR_SECONDS else 5
        return seconds / measure_min_seconds(lambda: [operation(clip, data) for clip, data in inputs], rounds)

    def generate_rows():
        for name, operation in operations.items():
            yield name, *(measure_speed(operation, inputs) for inputs in input_sets)

    print_table(["Operation", *DURATIONS], generate_rows())


def benchmark_formats(speech, scratch_directory):
    """Ten minutes at 16 kHz through the command line on one core, in seconds."""
    wav_path, coded_path = speech.write_file(scratch_directory / "speech.wav", 600), scratch_directory / "coded.mxv"
    run_process(MIXVOX_EXECUTABLE, "encode", wav_path, "-o", coded_path)

    def generate_rows():
        for name, output_format in OUTPUT_FORMATS.items():
            output_path = scratch_directory / f"output{output_format.suffix}"
            commands = ("decode", coded_path, "-o", output_path, "--format", name), ("encode", output_path)
            yield f"`{name}`", *(measure_command_seconds(*command, "--force", rounds=2) for command in commands)

    print_table(["Format", "Decode to it", "Encode from it"], generate_rows())


def benchmark_commands(speech, scratch_directory):
    """Whole commands on a 5 s file, in seconds and relative to `python -c "import numba"`."""
    limit_cores(2)
    wav_path, coded_path = speech.write_file(scratch_directory / "short.wav", 5), scratch_directory / "short.mxv"
    import_seconds = measure_min_seconds(lambda: run_process(sys.executable, "-c", "import numba"), rounds=9)

    def generate_rows():
        yield "`import numba`", import_seconds, 1.0, ""
        for codec_name in registry.list_lossy_codec_names():
            cache_directory = str(scratch_directory / f"{codec_name}-cache")
            for command in (
                ("encode", wav_path, "-o", coded_path, "--force", "-c", codec_name),
                ("decode", coded_path, "-o", scratch_directory / "decoded.wav", "--force"),
            ):
                cold_seconds = measure_command_seconds(*command, rounds=1, NUMBA_CACHE_DIR=cache_directory)
                warm_seconds = measure_command_seconds(*command, NUMBA_CACHE_DIR=cache_directory)
                yield f"`{command[0]}`, `{codec_name}`", warm_seconds, warm_seconds / import_seconds, cold_seconds
        for command in (("info", coded_path), ("--help",)):
            seconds = measure_command_seconds(*command)
            yield f"`{command[0]}`", seconds, seconds / import_seconds, ""

    print_table(["Command", "Seconds", "Ratio", "First run ever"], generate_rows())


def write_clips(clips, directory):
    directory.mkdir()
    for index, clip in enumerate(clips):
        soundfile.write(directory / f"{index}.wav", clip, SAMPLE_RATE)
    return directory


def benchmark_archives(speech, scratch_directory):
    """Jobs at 16 kHz through the command line, in seconds; then one second of an hour, read from Python."""
    root = scratch_directory
    hour_wav, hour_mxv = speech.write_file(root / "hour.wav", HOUR_SECONDS), root / "hour.mxv"
    sentences = write_clips(speech.create_clips(SENTENCE_SECONDS, total_seconds=HOUR_SECONDS), root / "sentences")
    tiny_clips = speech.create_clips(TINY_FILE_SECONDS, total_seconds=TINY_FILE_SECONDS * TINY_FILE_COUNT)
    tiny, tiny_coded = write_clips(tiny_clips, root / "tiny"), root / "tiny-coded"
    limit_cores(2)
    commands = {
        "Encode an hour in one file": ("encode", hour_wav, "-o", hour_mxv, "-f"),
        "Decode it": ("decode", hour_mxv, "-o", root / "decoded.wav", "-f"),
        "Encode an hour in 600 files": ("encode", sentences, "-o", root / "coded", "-f"),
        "The same again, which resumes": ("encode", sentences, "-o", root / "coded"),
        "Decode them": ("decode", root / "coded", "-o", root / "decoded", "-f"),
        "Verify them against their originals": ("verify", root / "coded", "--against", sentences),
        f"Encode {TINY_FILE_COUNT:,} files of {TINY_FILE_SECONDS} s": ("encode", tiny, "-o", tiny_coded, "-f"),
        "Decode those": ("decode", tiny_coded, "-o", root / "tiny-decoded", "-f"),
    }

    def generate_rows():
        for name, command in commands.items():
            serial, parallel = (measure_command_seconds(*command, "-j", jobs, rounds=2) for jobs in (1, 2))
            yield name, serial, parallel, serial / parallel

    print_table(["Job", "One core", "Two cores", "Ratio"], generate_rows())
    read_range, starts = (
        partial(mixvox.read, hour_mxv, threads=1),
        range(0, (HOUR_SECONDS - 1) * SAMPLE_RATE, CROP_STRIDE),
    )
    crop_seconds = measure_min_seconds(lambda: [read_range(i, i + SAMPLE_RATE) for i in starts]) / len(starts)
    real_time_factor = measure_min_seconds(partial(read_range, 0, 200 * SAMPLE_RATE)) / 200
    equivalent_seconds = crop_seconds / real_time_factor
    print(f"\nA crop of 1 s: {1000 * crop_seconds:.1f} ms, as much as {equivalent_seconds:.1f} s of a whole decode")
    print(f"`info`: {1000 * measure_min_seconds(partial(mixvox.info, hour_mxv)):.2f} ms")


def benchmark_packets(speech, scratch_directory):
    """Microseconds for each packet at 16 kb/s, beside Opus."""
    script = Path(__file__).with_name("packets.py")
    for options in (("--rate", "16000", "--frame-ms", "40"), ("--rate", "8000", "--frame-ms", "20")):
        subprocess.run([sys.executable, script, speech.directory, "time", *options], check=True)


def benchmark_training(speech, scratch_directory):
    """`mixvox train` on the directory with one core, in seconds; then EM beside scikit-learn."""

    def generate_rows():
        for codec_name in registry.list_lossy_codec_names():
            options = ("--from", "shipped", "--steps", "50") if codec_name == "adaptive" else ()
            command = "train", speech.directory, "--codec", codec_name, "-o", scratch_directory / codec_name, *options
            yield f"`{' '.join((codec_name, *options))}`", measure_command_seconds(*command, rounds=1)

    print_table(["Model", "Seconds"], generate_rows())
    subprocess.run([sys.executable, Path(__file__).with_name("em.py"), speech.directory], check=True)


# Each function's docstring is printed as the caption of its section.
SECTIONS = {
    "codecs": benchmark_codecs,
    "sizes": benchmark_sizes,
    "features": benchmark_features,
    "formats": benchmark_formats,
    "commands": benchmark_commands,
    "archives": benchmark_archives,
    "packets": benchmark_packets,
    "training": benchmark_training,
}


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
@click.option("--only", "section_names", multiple=True, type=click.Choice(list(SECTIONS)))
def main(directory, section_names):
    speech = SpeechSource(directory)
    for name in section_names or SECTIONS:
        print(f"\n## {name.capitalize()}\n\n{SECTIONS[name].__doc__}\n", flush=True)
        limit_cores(1)
        with tempfile.TemporaryDirectory() as scratch_directory, threadpool_limits(1):
            SECTIONS[name](speech, Path(scratch_directory))


if __name__ == "__main__":
    main()
