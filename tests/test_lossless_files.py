"""With the lossless codec, the commands restore the bytes of a PCM file, and verification demands equal samples."""

import io
from pathlib import Path

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner
from commands import create_file, list_file_names, run_command
from recordings import ID3V2, RANDOM_BYTES, RATE, encode_with_ffmpeg, encode_with_soundfile
from tagged_files import MARKER, PCM_FILES, SPEECH_EXCERPT, build_file, build_padded_wav, build_wav, pack_chunk

import mixvox
from mixvox import cli

ALL_CODES = bytes(range(256)) * 4
SHORT_SPEECH = SPEECH_EXCERPT[:3000]


def replace_samples(data, byte_count=4800):
    """Return a file that ends with its samples, with random bits in place of the last of them."""
    return data[:-byte_count] + RANDOM_BYTES[:byte_count]


def build_random_file(file_format, subtype, channel_count=2, **options):
    samples = np.tile(SHORT_SPEECH[:, None], channel_count)
    return replace_samples(encode_with_soundfile(file_format, subtype, samples, **options))


def set_data_size(wav, size):
    offset = wav.index(b"data") + 4
    return wav[:offset] + size.to_bytes(4, "little") + wav[offset + 4 :]


def build_original_files():
    wav = build_wav(samples=SHORT_SPEECH)
    subtypes = "PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW"
    files = {name: build_file(name) for name in PCM_FILES}
    files |= {f"{subtype}.wav": build_random_file("WAV", subtype) for subtype in subtypes}
    files |= {f"{subtype}.aiff": build_random_file("AIFF", subtype) for subtype in ("PCM_S8", *subtypes[1:])}
    files |= {f"{subtype}.sph": build_random_file("NIST", subtype) for subtype in ("PCM_16", "ULAW", "ALAW")}
    return files | {
        "big-endian.wav": build_random_file("WAV", "FLOAT", endian="BIG"),
        "surround.wav": build_random_file("WAVEX", "PCM_24", 6),
        "many-channels.wav": build_random_file("WAV", "ULAW", 11),
        "data-in-padding.wav": replace_samples(build_padded_wav(20, 24, is_extensible=True)),
        "stale.wav": set_data_size(wav, 1000),
        "unfinished.wav": set_data_size(wav, 0),
        "streamed.wav": set_data_size(wav, 0xFFFFFFFF),
        "truncated.wav": wav[:-1001],
        "zero-tail.wav": wav + bytes(7),
        "junk.wav": build_wav(before=pack_chunk(b"JUNK", bytes(28)), samples=SHORT_SPEECH),
        "no-pad-byte.wav": build_wav(subtype="PCM_U8", samples=SHORT_SPEECH[1:])[:-1],
        "leading-tag.wav": ID3V2 + wav,
        "empty.wav": build_wav(samples=SHORT_SPEECH[:0]),
        "codes.ulaw": ALL_CODES,
        "codes.alaw": ALL_CODES,
        "odd.sln": wav[45:],
    }


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def round_trip_directory(files, options=""):
    """Encode, verify and restore `files`, and then resume both jobs. Return the names of the coded directory."""
    for name, data in files.items():
        create_file(f"originals/{name}", data)
    for _ in range(2):
        run_command(f"encode originals -o coded -c lossless {options}")
        run_command("decode coded -o restored --format original")
    run_command(f"verify coded --against originals {options}")
    return list_file_names("coded")


def list_changed_files(files):
    return [name for name, data in files.items() if Path("restored", name).read_bytes() != data]


def test_pcm_files_are_restored_byte_for_byte():
    files = build_original_files()
    assert {Path(name).suffix for name in round_trip_directory(files)} == {".mxv"}
    assert not list_changed_files(files)


@pytest.mark.parametrize("options", ["", "--only-audio"])
def test_directory_job_copies_lossy_files(options):
    files = {name: build_file(name) for name in ("cover.mp3", "adpcm.wav", "two.m4a")} | {"cover.wav": build_wav()}
    assert round_trip_directory(files, options) == files.keys() - {"cover.wav"} | {"cover.wav.mxv"}
    assert not list_changed_files(files)
    create_file("coded/cover.mp3", files["cover.mp3"][:-1])
    assert "cover.mp3 differ" in run_command(f"verify coded --against originals {options}", 1)


def test_directory_job_copies_files_that_it_could_not_restore():
    low_aligned = build_padded_wav(24, 32, is_extensible=False, is_low_aligned=True)
    zero_extended = bytearray(low_aligned)
    zero_extended[47::4] = bytes(len(SPEECH_EXCERPT))
    files = {
        "concatenated.wav": 2 * build_wav(),
        "zero-extended.wav": bytes(zero_extended),
        "64-bit.wav": encode_with_ffmpeg("wav", "pcm_s64le", SHORT_SPEECH),
        "8-bit.flac": encode_with_soundfile("FLAC", "PCM_S8", SHORT_SPEECH),
    }
    assert round_trip_directory(files | {"plain.wav": build_wav()}) == {*files, "plain.mxv"}


def test_flac_is_restored_with_its_samples_and_metadata():
    assert round_trip_directory({"cover.flac": build_file("cover.flac")}) == {"cover.mxv"}
    original, restored = (Path(directory, "cover.flac") for directory in ("originals", "restored"))
    np.testing.assert_array_equal(*(soundfile.read(path, dtype="int32")[0] for path in (original, restored)))
    assert MARKER.encode() in restored.read_bytes()


@pytest.mark.parametrize(
    ("name", "original", "changed"),
    [
        ("a.wav", (wav := build_random_file("WAV", "PCM_32")), wav[:-4] + bytes([wav[-4] ^ 1]) + wav[-3:]),
        ("a.ulaw", ALL_CODES, ALL_CODES.replace(b"\x7f", b"\xff", 1)),
    ],
    ids=["lowest bit", "other zero"],
)
def test_verification_detects_the_smallest_change(name, original, changed):
    create_file(name, original)
    run_command(f"encode {name} -c lossless")
    run_command(f"verify a.mxv --against {name}")
    create_file(name, changed)
    assert "samples differ at frame" in run_command(f"verify a.mxv --against {name}", 1)


def test_piped_wav_is_restored():
    wav = build_random_file("WAV", "PCM_32")
    coded = CliRunner().invoke(cli.mixvox, ["encode", "-", "-o", "-", "-c", "lossless"], input=wav).stdout_bytes
    decode_arguments = ["decode", "-", "-o", "-", "--format", "original"]
    assert CliRunner().invoke(cli.mixvox, decode_arguments, input=coded).stdout_bytes == wav


@pytest.mark.parametrize("dtype", ["int16", "int32", "float32", "float64"])
def test_decode_command_keeps_the_sample_format_of_an_array(dtype):
    samples = np.frombuffer(RANDOM_BYTES, dtype)
    mixvox.write("a.mxv", samples, RATE, codec="lossless")
    run_command("decode a.mxv")
    assert soundfile.read(io.BytesIO(Path("a.wav").read_bytes()), dtype=dtype)[0].tobytes() == samples.tobytes()
    assert ("rounded to 24 bits" in run_command("decode a.mxv -o a.flac")) == (dtype != "int16")
