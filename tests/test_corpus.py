"""Encoding a corpus with the default codec, verifying it against its originals, and exporting it to other formats."""

import io
import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import soxr
from commands import create_file, list_file_names, run_command
from recordings import ID3V1, RATE, SPEECH, encode_with_ffmpeg, encode_with_soundfile, export_samples

import mixvox
from mixvox.audio.output_formats import OUTPUT_FORMATS
from mixvox.audio.reader import open_audio, read_audio
from mixvox.evaluation.metrics import compute_snr

CALL = np.stack([np.tile(SPEECH, 2), np.tile(SPEECH[::-1], 2)], axis=1)
OTHER_FILES = {"book/1.trans.txt", ".hidden/notes", "._a.wav", "empty"}


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_file("in/a.wav", encode_with_soundfile("WAV"))


@pytest.fixture
def archive():
    """The summary that is printed when a tree with several tracks and other files is encoded from in/ to out/."""
    create_file("in/book/call.flac", encode_with_soundfile("FLAC", samples=CALL))
    create_file("in/film.mka", encode_with_ffmpeg("matroska", "flac", SPEECH, SPEECH[::-1].copy()))
    for name in OTHER_FILES:
        create_file(f"in/{name}", b"" if name == "empty" else f"text in {name}\n".encode())
    return run_command("encode in -o out")


def read_json_rows(command_line, expected_status):
    """Run a command with --json, and return its rows by path."""
    lines = run_command(f"{command_line} --json", expected_status).splitlines()
    rows = (json.loads(line) for line in lines if line.startswith("{"))
    return {row["path"]: row for row in rows}


def read_tags(path):
    with av.open(path) as container:
        tags = container.streams.audio[0].metadata | container.metadata
    return {name.lower(): value for name, value in tags.items()}


def build_wav_with_chunks(*chunks):
    """Return a WAV file with `chunks`, which are (identifier, body) pairs, before its data chunk."""
    wav = encode_with_soundfile("WAV")
    chunk_bytes = b"".join(name + struct.pack("<I", len(body)) + body + bytes(len(body) % 2) for name, body in chunks)
    return b"RIFF" + struct.pack("<I", len(wav) + len(chunk_bytes) - 8) + wav[8:36] + chunk_bytes + wav[36:]


def test_encode_and_decode_copy_other_files_and_preserve_modification_times(archive):
    assert "4 other files" in archive
    assert list_file_names("out") == OTHER_FILES | {"a.mxv", "book/call.mxv", "film.mxv", "film.track2.mxv"}
    for name in ("a.mxv", "empty"):
        os.utime(f"out/{name}", (0, 1_000_000_000))
    run_command("decode out -o back --format flac")
    assert all(Path("back", name).read_bytes() == Path("in", name).read_bytes() for name in OTHER_FILES)
    assert Path("out/book/call.mxv").stat().st_mtime_ns == Path("in/book/call.flac").stat().st_mtime_ns
    assert [Path("back", name).stat().st_mtime for name in ("a.flac", "empty")] == [1_000_000_000] * 2
    assert "7 already there" in run_command("encode in -o out")
    assert "4 left out" in run_command("encode in -o bare --only-audio --quiet")
    assert not list_file_names("bare") & OTHER_FILES
    run_command("decode out -o plain --only-audio")
    assert not list_file_names("plain") & OTHER_FILES


def test_resumed_encode_fails_when_quality_or_codec_differs():
    run_command("encode in -o out -q 0")
    assert "made with quality=0.0, not quality=9.0" in run_command("encode in -o out -q 9", expected_status=1)
    assert "not codec=gmm" in run_command("encode in -o out -c gmm", expected_status=1)


def test_encode_fails_without_force_when_copied_file_differs():
    create_file("in/a.txt", b"one")
    run_command("encode in -o out")
    create_file("in/a.txt", b"two")
    assert "out/a.txt exists" in run_command("encode in -o out", expected_status=1)
    run_command("encode in -o out --force")
    assert Path("out/a.txt").read_bytes() == b"two"


def test_copy_never_overwrites_input_or_converted_output():
    create_file("in/a.txt", b"outer")
    create_file("in/in/a.txt", b"inner")
    for output in ("in", "in/coded", "in/coded"):
        run_command(f"encode in -o {output} --force")
    assert "among the inputs" in run_command("encode in -o . --force", expected_status=1)
    assert Path("in/a.txt").read_bytes() == b"outer" and not Path("in/coded/coded").exists()
    assert "left out (.wav)" in run_command("decode in -o back --force")
    assert 5 < compute_snr(SPEECH, soundfile.read("back/a.wav")[0]) < 50


def test_verify_passes_and_reports_scores_when_archive_is_intact(archive):
    summary, _, *score_lines = run_command("verify out --against in").splitlines()
    assert summary.startswith("3 files done") and summary.endswith("4 other files")
    scores = [float(line.split()[0]) for line in score_lines]
    assert len(scores) == 3 and scores == sorted(scores, reverse=True) and 0 < scores[0] < 0.8
    rows = read_json_rows("verify out --against in", 0)
    assert len(rows) == 7 and all(row["ok"] for row in rows.values())
    assert rows["in/film.mka"]["coded"] == ["out/film.mxv", "out/film.track2.mxv"]
    for coded in ("out", "out/film.mxv"):
        run_command(f"verify {coded} --against in/film.mka")
    run_command("verify out/film.track2.mxv --against in/film.mka --track 2")


def replace_with_link_to_original(path):
    Path(path).unlink()
    Path(path).symlink_to(Path("in/empty").absolute())


@pytest.mark.parametrize(
    ("original", "output", "corrupt_output", "expected_text"),
    [
        ("a.wav", "a.mxv", os.remove, "is missing"),
        ("film.mka", "film.track2.mxv", os.remove, "is missing"),
        ("film.mka", "film.track2.mxv", lambda path: shutil.copy("out/film.mxv", path), "sound differs"),
        ("a.wav", "a.mxv", lambda path: os.truncate(path, 2000), "a.mxv"),
        ("a.wav", "a.mxv", lambda path: mixvox.write(path, SPEECH[:-1], RATE), "length differs"),
        ("a.wav", "a.mxv", lambda path: mixvox.write(path, SPEECH, 2 * RATE), "sample rate"),
        ("book/call.flac", "book/call.mxv", lambda path: mixvox.write(path, CALL[:, ::-1], RATE), "sound differs"),
        ("book/1.trans.txt", "book/1.trans.txt", lambda path: create_file(path, b"other"), "the contents of"),
        (".hidden/notes", ".hidden/notes", os.remove, "--only-audio"),
        ("empty", "empty", replace_with_link_to_original, "only a link"),
    ],
)
def test_verify_fails_only_for_original_whose_output_is_corrupted(
    original, output, corrupt_output, expected_text, archive
):
    corrupt_output(f"out/{output}")
    ((path, row),) = (item for item in read_json_rows("verify out --against in", 1).items() if not item[1]["ok"])
    assert path == f"in/{original}" and expected_text in row["problem"]


def test_verify_reports_time_and_channel_of_silenced_second():
    create_file("call.flac", encode_with_soundfile("FLAC", samples=CALL))
    silenced = CALL.copy()
    silenced[4 * RATE : 5 * RATE, 1] = 0
    mixvox.write("call.mxv", silenced, RATE)
    (row,) = read_json_rows("verify call.mxv --against call.flac", 1).values()
    assert row["score"] > 1 and 3.5 <= row["seconds"] <= 5 and row["channel"] == 2


@pytest.mark.parametrize("suffix", ["wav", "flac", "opus", "mp3", "m4a"])
@pytest.mark.parametrize("extra_tags", [{}, {"caller": "+44 20 7946 0000\nsecond line"}])
def test_tags_survive_encode_and_decode_in_every_format(suffix, extra_tags):
    with soundfile.SoundFile("talk.flac", "w", RATE, 1) as file:
        file.title, file.artist, file.date = "Zażółć", "replaced", "2026"
        file.write(SPEECH)
    tag_options = " ".join(f"--tag '{name}={value}'" for name, value in extra_tags.items())
    run_command(f"encode talk.flac --tag ARTIST=a=b {tag_options}")
    expected = {"title": "Zażółć", "artist": "a=b", "date": "2026"} | extra_tags
    assert {name.lower(): value for name, value in mixvox.info("talk.mxv").tags.items()} == expected
    run_command(f"decode talk.mxv -o back.{suffix}")
    assert read_tags(f"back.{suffix}").items() >= expected.items()
    with open_audio(f"back.{suffix}") as reader:
        assert 0 <= len(reader.read()) * RATE / reader.sample_rate - len(SPEECH) < 1024 and not reader.warnings
    run_command(f"encode back.{suffix}")
    assert {name.lower(): value for name, value in mixvox.info("back.mxv").tags.items()} == expected
    run_command(f"decode talk.mxv -o bare.{suffix} --no-tags")
    assert "title" not in read_tags(f"bare.{suffix}")


def test_encode_reads_tags_that_follow_the_audio():
    with soundfile.SoundFile("late.wav", "w", RATE, 1) as file:
        file.write(SPEECH)
        file.title = "title"
    mp3 = encode_with_ffmpeg("mp3", "libmp3lame", options={"id3v2_version": "0"})
    create_file("old.mp3", mp3 + ID3V1)
    for name in ("late.wav", "old.mp3"):
        run_command(f"encode {name} -f -o x.mxv")
        assert mixvox.info("x.mxv").tags["title"] == "title"


@pytest.mark.parametrize("output_format", ["opus", "m4a"])
@pytest.mark.parametrize(("channels", "layout"), [*((n, None) for n in range(3, 9)), (6, "5.1"), (8, "7.1")])
def test_lossy_export_preserves_level_and_order_of_channels(output_format, channels, layout):
    frequencies_hz = 300 + 200 * np.arange(channels)
    if layout:
        frequencies_hz[3] = 60  # the low-frequency effects channel
    tones = 0.3 * np.sin(2 * np.pi * np.arange(RATE // 2)[:, None] * frequencies_hz / RATE)
    mixvox.write("a.mxv", tones, RATE, channel_layout=layout)
    if output_format == "m4a" and channels > 5 and not layout:
        assert "subwoofer" in run_command("decode a.mxv -o a.m4a", expected_status=1)
        return
    run_command(f"decode a.mxv -o a.{output_format}")
    samples, rate = read_audio(f"a.{output_format}")
    assert np.abs(np.fft.rfft(samples, rate, axis=0)).argmax(axis=0).tolist() == frequencies_hz.tolist()
    assert samples.std(axis=0).min() > 0.15


def test_verify_fails_when_loud_tone_above_speech_band_is_missing():
    speech = soxr.resample(SPEECH, RATE, 48000)
    tone = 0.1 * np.sin(1.5 * np.arange(len(speech)))  # at 11.5 kHz
    create_file("a.flac", encode_with_soundfile("FLAC", samples=speech + tone, rate=48000))
    mixvox.write("a.mxv", speech, 48000)
    assert "sound differs" in run_command("verify a.mxv --against a.flac", expected_status=1)
    run_command("encode a.flac --force")
    run_command("verify a.mxv --against a.flac")


def test_resumed_decode_skips_near_silent_alaw_output():
    Path("coded").mkdir()
    mixvox.write("coded/a.mxv", np.random.default_rng(0).integers(-1, 2, RATE, np.int16), RATE)
    assert ["1 already there" in run_command("decode coded -o out --format alaw") for _ in range(2)] == [False, True]


def test_no_tags_option_keeps_only_tags_from_command_line():
    create_file("a.wav", build_wav_with_chunks((b"LIST", b"INFOINAM\6\0\0\0Caf\xe9\0\0ISFT\4\0\0\0sox\0")))
    run_command("encode a.wav")
    assert mixvox.info("a.mxv").tags == {"title": "Café"}  # read as Windows-1252; the software tag is dropped
    run_command("encode a.wav --force --no-tags --tag x=y")
    assert mixvox.info("a.mxv").tags == {"x": "y"}


@pytest.mark.parametrize("comment", [[], [(b"LIST", b"INFOICMT\6\0\0\0plain\0")]])
def test_broadcast_wav_fields_survive_encode_and_decode(comment):
    fields = struct.pack("<256s32s32s10s8sQ", b"Call 17", b"Recorder", b"ref", b"2026-03-04", b"12:30:00", 720_000_000)
    create_file("a.wav", build_wav_with_chunks((b"bext", fields.ljust(602, b"\0")), *comment))
    run_command("encode a.wav")
    tags = mixvox.info("a.mxv").tags
    assert {"Call 17", "2026-03-04", "12:30:00", *["plain"] * len(comment)} <= set(tags.values())
    run_command("decode a.mxv -o back.wav")
    assert Path("back.wav").read_bytes().partition(b"bext")[2][4:].startswith(fields)
    run_command("encode back.wav")
    assert mixvox.info("back.mxv").tags == tags


def test_encode_rejects_oversized_tags_and_suggests_no_tags():
    with av.open("long.flac", "w") as container:
        container.metadata["lyrics"] = "la" * 600_000
        stream = container.add_stream("flac", RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(SPEECH[None], "flt", "mono")
        frame.sample_rate = RATE
        container.mux([*stream.encode(frame), *stream.encode()])
    assert "1 MiB; --no-tags" in run_command("encode long.flac", expected_status=1)
    run_command("encode long.flac --no-tags")


@pytest.mark.parametrize(
    ("output_format", "suffix", "stored_rate", "expected_rate"),
    [
        ("opus", "opus", 11025, 48000),
        ("mp3", "mp3", 8000, 8000),
        ("mp3", "mp3", 96000, 48000),
        ("m4a", "m4a", 44100, 44100),
        ("ulaw", "wav", 16000, 8000),
        ("alaw", "wav", 48000, 8000),
    ],
)
def test_lossy_export_is_time_aligned_and_is_skipped_on_resume(output_format, suffix, stored_rate, expected_rate):
    Path("coded").mkdir()
    mixvox.write("coded/call.mxv", soxr.resample(CALL[: RATE * 2], RATE, stored_rate), stored_rate, quality=7)
    run_command(f"decode coded -o out --format {output_format}")
    actual, actual_rate = read_audio(f"out/call.{suffix}")
    expected, _ = mixvox.read("coded/call.mxv", sample_rate=expected_rate)
    assert actual_rate == expected_rate and 0 <= len(actual) - len(expected) < 1024
    assert compute_snr(expected.ravel(), actual[: len(expected)].ravel()) > 10
    if suffix == "wav":
        assert soundfile.info("out/call.wav").subtype == output_format.upper()
    assert "1 already there" in run_command(f"decode coded -o out --format {output_format}")


@pytest.mark.parametrize("output_format", OUTPUT_FORMATS)
def test_piped_output_equals_file_output_in_every_format(output_format):
    mixvox.write("a.mxv", SPEECH, RATE, tags={"title": "piped", "caller": "Ada"})
    path = Path(f"file{OUTPUT_FORMATS[output_format].suffix}")
    run_command(f"decode a.mxv -o {path} --format {output_format}")
    command = [Path(sys.executable).with_name("mixvox"), "decode", "a.mxv", "-o", "-", "--format", output_format]
    assert subprocess.run(command, capture_output=True, check=True).stdout == path.read_bytes()
    with av.open(path) as container:
        assert container.duration / av.time_base == pytest.approx(len(SPEECH) / RATE, abs=0.01)


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("rate", [8000, 11025, 16000, 24000, 32000, 44100, 48000])
def test_mp3_export_is_time_aligned_when_read_by_libsndfile(rate, channels):
    samples = np.tile(np.tile(SPEECH, 2)[:, None], channels)
    decoded, _ = soundfile.read(io.BytesIO(export_samples(samples, rate, "mp3")), always_2d=True)
    assert decoded.shape == samples.shape and compute_snr(samples.ravel(), decoded.ravel()) > 15


def test_decode_resamples_requested_time_range():
    mixvox.write("a.mxv", SPEECH, RATE)
    run_command("decode a.mxv -o part.wav --rate 11025 --start 1 --stop 2 --bits 32")
    samples, rate = soundfile.read("part.wav")
    expected = soxr.resample(mixvox.read("a.mxv")[0], RATE, rate)[rate : 2 * rate]
    assert rate == 11025 and compute_snr(expected, samples) > 35


@pytest.mark.parametrize(
    ("options", "expected_status", "expected_text"),
    [
        ("-o b.opus --rate 44100", 1, "no sample rate of 44100"),
        ("-o b.mp3 --bits 24", 2, "--bits 24 requires the format wav or flac"),
        ("-o b.wav --start 2 --stop 1", 2, "got --start 2, --stop 1"),
        ("-o b.wav --format original --rate 8000", 2, "cannot be used with --rate 8000"),
        ("-o b.mp3", 1, "MP3 holds up to 2 channels"),
        ("-o b.ulaw", 2, "another format's name"),
        ("-o b.wav --rate 5", 1, "sample_rate"),
    ],
)
def test_decode_rejects_options_that_output_format_does_not_support(options, expected_status, expected_text):
    mixvox.write("a.mxv", np.tile(SPEECH[:4000, None], 3), RATE)
    assert expected_text in run_command(f"decode a.mxv {options}", expected_status)
    assert not list(Path().glob("b.*"))
