"""The commands, run in this process with a lossless passthrough codec."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from commands import run_command
from passthrough_codec import (
    MODEL,
    generate_pcm_noise,
    passthrough_codec,  # noqa: F401
)

import mixvox
from mixvox.cli import console

SAMPLES = generate_pcm_noise(24500, 2)


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("a.wav", SAMPLES, 8000)


def run_cli(command_line, expected_status=0):
    return run_command(command_line, expected_status, jobs=None)


def read_all_files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def flip_bit(path, byte_offset):
    data = bytearray(Path(path).read_bytes())
    data[byte_offset] ^= 1
    Path(path).write_bytes(data)


def test_encode_decode_and_info_round_trip_a_file_and_a_time_range():
    assert "3.06 s, 8000 Hz, 2 channels" in run_cli("encode a.wav --block-seconds 1")
    run_cli("decode a.mxv -o b.wav")
    run_cli("decode a.mxv -o part.FLAC --start 0.5 --stop 0:02.25 --bits 24")
    np.testing.assert_array_equal(soundfile.read("b.wav")[0], SAMPLES)
    np.testing.assert_array_equal(soundfile.read("part.FLAC")[0], SAMPLES[4000:18000])
    assert (soundfile.info("part.FLAC").format, soundfile.info("part.FLAC").subtype) == ("FLAC", "PCM_24")
    info = json.loads(run_cli("info --json a.mxv"))
    assert (info["frames"], info["size"]) == (24500, Path("a.mxv").stat().st_size)


def test_encode_reports_reduced_bandwidth_and_truncated_input():
    soundfile.write("wide.wav", SAMPLES, 48000)
    Path("cut.wav").write_bytes(Path("a.wav").read_bytes()[:32044])
    assert "keeps the band from 0 to 8 kHz" in run_cli("encode wide.wav")
    assert run_cli("encode cut.wav --quiet") == "mixvox: warning: cut.wav: truncated after 1.00 s\n"


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("encode missing.wav", "missing.wav: No such file"),
        ("encode empty.wav", "empty.wav: the file is empty"),
        ("encode 'bad\nname.wav'", r"bad\nname.wav: not audio"),
        ("encode a.wav -o b.mxv --bitrate 1", "4 to 64 kb/s"),
        ("encode a.wav -o b.mxv --option order=up", "forward or backward"),
        ("encode a.wav -o b.mxv --option threads=2", "no option 'threads'"),
        ("encode a.wav -o b.mxv --model a.wav", "not a mixvox model"),
        ("encode a.wav -o nowhere/b.mxv", "nowhere/b.mxv: No such file"),
        ("encode a.wav", "a.mxv exists; add --force"),
        ("encode a.wav -o link --force", "is the input"),
        ("encode a.wav --model my.st -o my.st -f", "my.st is the model"),
        ("decode a.mxv --model my.st -o ./my.st -f", "my.st is the model"),
        ("compare a.wav --model my.st -o my.st -f", "my.st is the model"),
        ("encode https://example.org/a.wav", "https://example.org/a.wav is a URL"),
        ("encode . -o s3://bucket/out", "s3://bucket/out is a URL"),
        ("encode a.wav -o b.mxv --track 2", "no audio track 2"),
        ("train a.wav --from my.st -o my.st -f", "my.st is the initial model"),
        ("train a.wav --checkpoint new -o ./new", "new is the checkpoint"),
        ("train a.wav --codec gmm -o new/", "new/ names a directory"),
        ("decode short.mxv --salvage", "no block is intact"),
        ("encode a.mxv -o b.mxv", "already a .mxv file"),
        ("encode . -o a.wav", "must name a directory"),
        ("decode a.mxv", "a.wav exists"),
        ("decode a.wav -o b.wav", "not a .mxv file"),
        ("decode a.mxv -o b.wav --start 4", "not before its end"),
        ("decode a.mxv -o b.flac --bits 32", "FLAC holds"),
        ("info empty.wav", "the file is empty"),
    ],
)
def test_invalid_command_prints_one_line_and_changes_no_file(command_line, expected_message):
    mixvox.write("a.mxv", SAMPLES, 8000)
    Path("short.mxv").write_bytes(mixvox.encode(SAMPLES, 8000, block_seconds=1)[:999])
    Path("my.st").write_bytes(MODEL.data)
    Path("empty.wav").touch()
    Path("bad\nname.wav").write_text("<html>404</html>")
    Path("link").symlink_to("a.wav")
    original_files = read_all_files()
    (message,) = run_cli(command_line, expected_status=1).splitlines()
    assert expected_message in message
    assert read_all_files() == original_files


@pytest.mark.parametrize("options", ["-o b.ogg", "--start soon", "--start nan", "--start 2 --stop 1"])
def test_usage_error_prints_one_line(options):
    assert len(run_cli(f"decode a.mxv {options}", expected_status=2).splitlines()) == 1


@pytest.mark.parametrize(
    "command_line", ["decode a.mxv -o b.flac --format wav", "decode a.mxv -o b.mxv", "encode a.wav -o b.WAV"]
)
def test_output_with_suffix_of_another_format_is_rejected(command_line):
    run_cli("encode a.wav")
    assert "another format's name" in run_cli(command_line, expected_status=2)
    assert set(read_all_files()) == {"a.wav", "a.mxv"}


def test_decode_warns_of_clipping_unless_output_is_float():
    mixvox.write("loud.mxv", 8 * SAMPLES, 8000)
    assert "2.2 times full scale were clipped" in run_cli("decode loud.mxv --quiet")
    assert not run_cli("decode loud.mxv --quiet --bits 32 --force")


def test_output_with_trailing_slash_is_a_directory():
    run_cli("encode a.wav -o new/")
    run_cli("decode new/a.mxv -o new/deep.flac/")
    assert set(read_all_files()) == {"a.wav", "new/a.mxv", "new/deep.flac/a.wav"}


def test_verify_lists_every_corrupt_block_and_salvage_decodes_the_others():
    run_cli("encode a.wav --block-seconds 1")
    assert "no damage" in run_cli("verify a.mxv")
    flip_bit("a.mxv", 1000)
    flip_bit("a.mxv", -1000)
    for command_line in ("verify a.mxv", "verify . --quick"):
        assert "a.mxv: damaged from 0 s to 1 s; damaged from 2 s to 3.062 s" in run_cli(command_line, expected_status=1)
    assert "from 0 s to 1 s" in run_cli("decode a.mxv -o b.wav", expected_status=1)
    assert not Path("b.wav").exists()
    assert run_cli("decode a.mxv -o b.wav --salvage").count("warning") == 2
    np.testing.assert_array_equal(soundfile.read("b.wav")[0], SAMPLES * (np.arange(24500) // 8000 == 1)[:, None])


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_shown_on_a_terminal_and_in_a_log(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(console, "BAR_DELAY_SECONDS", 0)
    monkeypatch.setattr(console, "LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    with console.Progress("[bold]Working", 4) as progress:
        progress.add_completed()
        console.print_message("[/a name]")
    output = capsys.readouterr().err
    assert "[bold]Working" in output and "25%" in output and "[/a name]" in output
    assert console.Progress.active_bar is None
