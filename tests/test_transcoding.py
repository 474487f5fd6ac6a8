"""`mixvox encode` of .mxv files: transcoding or copying them, resuming, and verifying the outputs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import create_file, list_file_names, run_command
from recordings import RATE, SPEECH
from tagged_files import MARKER, build_file

import mixvox
from mixvox.codecs import registry
from mixvox.container.decoder import open_decoder
from mixvox.models.file import ModelFile

ORIGINAL_NAMES = {"after.wav", "call.sln16", "cover.flac", "two.mka"}
TAGS = {"title": MARKER}


@pytest.fixture(autouse=True)
def create_archive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_file("archive/a.mxv", mixvox.encode(SPEECH, RATE, quality=8, tags=TAGS))


def create_lossless_archive():
    for name in ORIGINAL_NAMES:
        create_file(f"originals/{name}", build_file(name))
    run_command("encode originals -o lossless -c lossless")


def assert_same_bytes(first_path, second_path):
    assert Path(first_path).read_bytes() == Path(second_path).read_bytes()


def test_file_is_encoded_from_its_decoded_samples():
    mixvox.write("b.mxv", np.stack([SPEECH, SPEECH[::-1]], 1), RATE, quality=8, tags=TAGS, channel_layout="FC+LFE")
    run_command("encode b.mxv -o c.mxv -q 3 --tag a=b")
    expected = mixvox.encode(*mixvox.read("b.mxv"), quality=3, tags=TAGS | {"a": "b"}, channel_layout="FC+LFE")
    assert Path("c.mxv").read_bytes() == expected


@pytest.mark.parametrize("quality", [3, 8])
def test_pipe_gives_the_same_output_as_file(quality):
    run_command(f"encode archive/a.mxv -o b.mxv -q {quality}")
    command = [sys.executable, "-c", "from mixvox.cli import main; main()", "encode", "-", "-q", str(quality)]
    result = subprocess.run(command, input=Path("archive/a.mxv").read_bytes(), capture_output=True, check=True)
    assert result.stdout == Path("b.mxv").read_bytes()


def test_lossless_archive_gives_a_first_generation_that_restores_the_tree():
    create_lossless_archive()
    run_command("encode lossless -o out -q 3")
    run_command("encode originals -o direct -q 3")
    run_command("verify out --against lossless")
    run_command("verify out --against originals")
    for directory in ("out", "direct"):
        run_command(f"decode {directory} -o {directory}-restored --format original")
    assert list_file_names("out-restored") == ORIGINAL_NAMES
    for name in ORIGINAL_NAMES - {"two.mka"}:
        assert_same_bytes(f"out-restored/{name}", f"direct-restored/{name}")
    for name in list_file_names("direct"):
        with open_decoder(f"out/{name}") as actual, open_decoder(f"direct/{name}") as expected:
            assert (actual.source, actual.read_metadata()) == (expected.source, expected.read_metadata())


def test_lossless_file_stays_exact_with_another_block_length():
    create_lossless_archive()
    run_command("encode lossless -o out -c lossless --block-seconds 1")
    assert mixvox.info("out/after.mxv").settings == {"block_seconds": 1}
    run_command("verify out --against lossless")
    run_command("decode out -o restored --format original")
    assert_same_bytes("restored/after.wav", "originals/after.wav")


def test_no_tags_removes_tags_metadata_and_names():
    create_lossless_archive()
    run_command("encode lossless -o out -q 3 --no-tags")
    for info in map(mixvox.info, Path("out").iterdir()):
        assert (info.tags, info.metadata_bytes, info.source_name) == ({}, 0, None)
    run_command("verify out --against lossless --no-tags")
    assert "5 failed" in run_command("verify out --against lossless", 1)
    assert "5 failed" in run_command("encode lossless -o out -q 3", 1)
    run_command("decode out -o restored --format original")
    assert list_file_names("restored") == ORIGINAL_NAMES


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("", "1 file done"),
        ("--no-tags", "copied with its tags unchanged"),
        ("-q 8", "1 with the requested settings"),
        ("-c lossless --only-audio", "1 with lossy audio"),
    ],
)
def test_directory_job_copies_file(options, expected_message):
    assert expected_message in run_command(f"encode archive -o out {options}")
    assert_same_bytes("out/a.mxv", "archive/a.mxv")
    assert "1 already there" in run_command(f"encode archive -o out {options}")
    run_command("verify out --against archive")


def test_file_with_requested_settings_is_copied_unless_its_tags_change():
    assert "copied unchanged" in run_command("encode archive/a.mxv -o b.mxv -q 8")
    assert_same_bytes("b.mxv", "archive/a.mxv")
    assert "only to change its tags" in run_command("encode archive/a.mxv -o c.mxv -q 8 --no-tags")
    assert not mixvox.info("c.mxv").tags


def test_larger_output_of_lossy_input_has_a_warning():
    assert "cannot have a higher quality" in run_command("encode archive/a.mxv -o b.mxv -q 10")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("archive/a.mxv -o b.mxv", "to transcode it, give --quality"),
        ("archive/a.mxv -o b.mxv -c lossless", "lossy audio"),
        ("archive/a.mxv -o b.mxv -q 3 --track 2", "one audio track"),
        ("archive/a.mxv -q 3 --force", "is the input"),
        ("archive -o archive -q 3 --force", "no audio"),
        ("archive -o links -q 3 --force", "is the input"),
    ],
)
def test_invalid_request_changes_no_file(arguments, expected_message):
    data = Path("archive/a.mxv").read_bytes()
    Path("links").mkdir()
    os.link("archive/a.mxv", "links/a.mxv")
    assert expected_message in run_command(f"encode {arguments}", 1)
    assert list_file_names(".") == {"archive/a.mxv", "links/a.mxv"}
    assert Path("archive/a.mxv").read_bytes() == data


@pytest.mark.parametrize("arguments", ["archive/a.mxv -q 3", "archive/a.mxv -q 8", "archive -q 3"])
def test_corrupt_input_is_an_error(arguments):
    data = bytearray(mixvox.encode(SPEECH, RATE, quality=8, block_seconds=1))
    data[len(data) // 2] ^= 1
    create_file("archive/a.mxv", data)
    assert "damaged" in run_command(f"encode {arguments} --block-seconds 1 -o out/", 1)
    assert not list_file_names("out")


def test_resuming_detects_other_settings_tags_and_input():
    (outcome,) = mixvox.encode_directory("archive", "out", quality=3, jobs=1)
    assert (outcome.status, mixvox.info("out/a.mxv").settings["quality"]) == ("done", 3)
    assert "1 already there" in run_command("encode archive -o out -q 3")
    assert "quality=3.0, not quality=4.0" in run_command("encode archive -o out -q 4", 1)
    assert "lacks the tags a" in run_command("encode archive -o out -q 3 --tag a=b", 1)
    assert "contents differ" in run_command("encode archive -o out", 1)
    mixvox.write("archive/a.mxv", SPEECH[::-1], RATE, quality=8, tags=TAGS)
    assert "other input" in run_command("encode archive -o out -q 3", 1)
    run_command("encode archive -o out -q 3 --force")


def test_resuming_compares_audio_of_output_without_fingerprint():
    run_command("encode archive/a.mxv -o out/ -q 3")
    assert "1 already there" in run_command("encode archive -o out -q 3")
    mixvox.write("out/a.mxv", SPEECH[::-1], RATE, quality=3, tags=TAGS)
    assert "sound differs" in run_command("encode archive -o out -q 3", 1)


@pytest.mark.parametrize(
    ("samples", "keywords", "expected_message"),
    [
        (SPEECH[::-1], {"tags": TAGS}, "sound differs"),
        (SPEECH[:-1], {"tags": TAGS}, "length differs"),
        (SPEECH, {}, "lacks the tags title"),
        (SPEECH, {"tags": TAGS, "channel_layout": "FL"}, "channel layout"),
        (SPEECH, {"tags": TAGS, "codec": "lossless"}, "samples differ"),
    ],
)
def test_verification_rejects_wrong_output(samples, keywords, expected_message):
    run_command("encode archive -o out -q 3")
    run_command("verify out --against archive")
    mixvox.write("out/a.mxv", samples, RATE, **keywords)
    assert expected_message in run_command("verify out --against archive", 1)
    assert expected_message in run_command("verify out/a.mxv --against archive/a.mxv", 1)


def test_verification_rejects_another_track():
    create_lossless_archive()
    run_command("encode lossless -o out -q 3")
    shutil.copy("out/two.mxv", "out/two.track2.mxv")
    assert "track number" in run_command("verify out --against lossless --no-tags", 1)


def test_input_is_decoded_with_its_embedded_model():
    bundled_model = registry.shipped_model(registry.DEFAULT_NAME)
    model = ModelFile.from_arrays(bundled_model.kind, bundled_model.arrays, **bundled_model.settings, variant=1)
    mixvox.write("archive/a.mxv", SPEECH, RATE, model=model)
    run_command("encode archive -o out -q 5")
    info = mixvox.info("out/a.mxv")
    assert (info.model, info.embedded_bytes) == (bundled_model.hash, 0)
    run_command("verify out --against archive")
