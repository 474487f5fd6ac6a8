"""Restoring an encoded directory tree: its names, containers, sample formats and metadata.

These tests use a lossless passthrough codec, so restored PCM files can be compared byte for byte.
"""

import io
import json
import os
import shutil
import struct
import zlib
from pathlib import Path
from types import SimpleNamespace

import av
import mutagen
import numpy as np
import pytest
import soundfile
from commands import create_file, list_file_names, run_command
from passthrough_codec import (
    ReadCountingStream,
    passthrough_codec,  # noqa: F401
)
from recordings import RANDOM_BYTES, RATE, SPEECH, encode_with_soundfile
from tagged_files import (
    CHAPTERS,
    COMPRESSED_FILES,
    COVER,
    MARKER,
    PCM_FILES,
    SPEECH_EXCERPT,
    build_file,
    build_wav,
    mux_streams,
    pack_chunk,
)

import mixvox
from mixvox.audio.containers import base
from mixvox.audio.foreign_metadata import extract_metadata
from mixvox.audio.reader import open_audio, read_audio
from mixvox.audio.source_info import SourceInfo
from mixvox.container import settings
from mixvox.container.syntax import chunks, provenance
from mixvox.evaluation.metrics import compute_snr


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def round_trip_tree():
    """Encode "in" to "out", verify it, and restore it to "back". Return the output of the last command."""
    run_command("encode in -o out")
    run_command("verify out --against in")
    return run_command("decode out -o back --format original")


def list_chapters(path):
    """Return each chapter's start in seconds, and its title."""
    with av.open(path) as container:
        return [
            (round(float(chapter["start"] * chapter["time_base"]), 2), chapter["metadata"]["title"])
            for chapter in container.chapters()
        ]


def describe_with_ffmpeg(path):
    """Return the container, streams, tags and chapters that FFmpeg reports for `path`."""
    with av.open(path) as container:
        muxer_tags = ("compatible_brands", "encoder")  # These describe the program that wrote the file.
        streams = [
            (stream.cctx and stream.cctx.name, stream.language, stream.disposition) for stream in container.streams
        ]
        tags = {name: value for name, value in container.metadata.items() if name.lower() not in muxer_tags}
        return container.format.name, streams, tags, [chapter.get("metadata") for chapter in container.chapters()]


@pytest.mark.parametrize("name", PCM_FILES)
def test_pcm_file_is_restored_byte_for_byte(name):
    create_file(f"in/{name}", build_file(name))
    round_trip_tree()
    assert [path.suffix for path in Path("out").iterdir()] == [".mxv"]
    assert Path("back", name).read_bytes() == build_file(name)
    assert "1 already there" in run_command("decode out -o back --format original")


@pytest.mark.parametrize("name", COMPRESSED_FILES)
def test_compressed_file_is_restored_with_metadata_and_aligned_audio(name):
    create_file(original := f"in/{name}", build_file(name))
    assert "warning" not in round_trip_tree()
    assert (b"Interview" in Path("back", name).read_bytes()) == (b"Interview" in build_file(name))
    assert list_file_names("back") == {name} and name not in list_file_names("out")
    restored = f"back/{name}"
    assert MARKER.encode() in Path(restored).read_bytes()
    assert (COVER in Path(restored).read_bytes()) == (COVER in build_file(name))
    assert describe_with_ffmpeg(restored) == describe_with_ffmpeg(original)
    if (expected_file := mutagen.File(original)) is not None:
        assert dict(mutagen.File(restored)) == dict(expected_file)
    for track in range(2 if name.startswith("two") else 1):
        with open_audio(original, track) as expected_reader, open_audio(restored, track) as reader:
            expected, actual = expected_reader.read().ravel(), reader.read().ravel()
            assert 0 <= len(actual) - len(expected) <= 2048 and compute_snr(expected, actual[: len(expected)]) > 12
            assert reader.sample_format == expected_reader.sample_format
    assert "1 already there" in run_command("decode out -o back --format original")


def test_first_header_is_extracted_when_pipe_has_short_wav_then_long_wav():
    note_chunk = pack_chunk(b"iXML", b"note")
    short_samples, long_samples = SPEECH[:800], np.tile(SPEECH, 9)
    data = build_wav(before=note_chunk, samples=short_samples) + build_wav(samples=long_samples)
    with open_audio(SimpleNamespace(read=io.BytesIO(data).read)) as reader:
        assert note_chunk in extract_metadata(reader)["header"]
        np.testing.assert_array_equal(reader.read()[:, 0], np.concatenate([short_samples, long_samples]))


def test_restored_ogg_pages_are_accepted_by_libogg():
    create_file("in/a.ogg", build_file("stereo.ogg"))
    round_trip_tree()
    assert soundfile.read("back/a.ogg")[0].shape == (len(SPEECH_EXCERPT), 2)


def test_tree_is_restored_with_colliding_names_empty_directories_and_links():
    for name in ("a.wav", "A.wav", "a.flac", "caf\u00e9.wav", "cafe\u0301.wav", "c", "c.wav", os.fsdecode(b"\xe9.wav")):
        file_format = "FLAC" if name.endswith("flac") else "WAV"
        create_file(f"in/deep/{name}", encode_with_soundfile(file_format, samples=SPEECH_EXCERPT[: 999 + len(name)]))
    create_file("in/deep/a.txt", b"words")
    Path("in/empty/nested").mkdir(parents=True)
    Path("in/alias").symlink_to("deep")
    round_trip_tree()
    assert list_file_names("back") == list_file_names("in") and Path("back/empty/nested").is_dir()
    assert Path("back/alias").readlink() == Path("deep")
    wav_and_text_names = [name for name in list_file_names("in") if "flac" not in name]
    assert all(Path("back", name).read_bytes() == Path("in", name).read_bytes() for name in wav_and_text_names)
    shutil.rmtree("out/empty")
    assert "empty directory out/empty/nested is missing" in run_command("verify out --against in", expected_status=1)


def test_restore_falls_back_to_wav_with_warning_when_codec_has_no_encoder():
    create_file("in/gsm.wav", build_wav(before=pack_chunk(b"iXML", MARKER.encode()), subtype="GSM610"))
    create_file("in/call.amr", b"#!AMR\n" + (b"\x3c" + bytes(31)) * 20)
    mixvox.write("in/array.mxv", SPEECH_EXCERPT, RATE)
    output = round_trip_tree()
    assert "no encoder for amr_nb" in output and "does not record its original format" in output
    assert {soundfile.info(path).subtype for path in Path("back").iterdir()} == {"PCM_16"}
    assert list_file_names("back") == {"gsm.wav", "call.wav", "array.wav"}
    assert MARKER.encode() in Path("back/gsm.wav").read_bytes()


def test_restore_reports_missing_track():
    create_file("in/two.mka", build_file("two.mka"))
    run_command("encode in -o out")
    Path("out/two.track2.mxv").unlink()
    assert "track 1 of 2" in run_command("decode out -o back --format original")


def test_original_keeps_its_name_when_an_earlier_mxv_stores_the_same_name():
    create_file("in/a.wav", build_wav())
    run_command("encode in/a.wav")
    assert "stored name, a.wav, is taken" in round_trip_tree()
    assert list_file_names("back") == {"a.wav", "a.mxv.wav"}


def test_renamed_original_fails_verification_and_is_not_resumed():
    create_file("in/a.wav", build_wav())
    run_command("encode in -o out")
    Path("in/a.wav").rename("in/b.wav")
    Path("out/a.mxv").rename("out/b.mxv")
    for command in ("verify out --against in", "encode in -o out"):
        assert "stores the name a.wav" in run_command(command, expected_status=1)


def test_decode_is_not_resumed_when_existing_metadata_or_chapters_differ():
    create_file("in/a.wav", build_wav(before=pack_chunk(b"iXML", b"old!")))
    create_file("in/b.mp3", mux_streams("mp3", "libmp3lame", chapters=CHAPTERS))
    round_trip_tree()
    run_command("decode out -o mp3 --format mp3")
    output = run_command("decode out -o mp3 --format mp3 --no-tags", expected_status=1)
    assert "b.mp3 exists, but it has other" in output
    create_file("in/a.wav", build_wav(before=pack_chunk(b"iXML", b"new!")))
    run_command("encode in -o out --force")
    assert "a.wav exists, but it has other" in run_command("decode out -o back --format original", expected_status=1)


def test_stale_header_is_restored_with_correct_sizes():
    wav = build_wav(before=pack_chunk(b"iXML", b"note"))
    size_offset = wav.index(b"data") + 4
    create_file("in/a.wav", wav[:size_offset] + struct.pack("<I", 2000) + wav[size_offset + 4 :])
    round_trip_tree()
    assert Path("back/a.wav").read_bytes() == wav


@pytest.mark.parametrize("repeat_count", [1, 12], ids=["one block", "several blocks"])
@pytest.mark.parametrize(
    ("file_format", "subtype"), [("WAV", "PCM_16"), ("WAVEX", "PCM_24"), ("WAV", "FLOAT"), ("FLAC", None)]
)
def test_source_without_metadata_adds_small_overhead_and_no_critical_chunk(
    file_format, subtype, repeat_count, monkeypatch
):
    samples = np.tile(SPEECH_EXCERPT, repeat_count)
    create_file("talk.audio", encode_with_soundfile(file_format, subtype, samples))
    run_command("encode talk.audio")
    assert Path("talk.mxv").stat().st_size - len(mixvox.encode(samples, RATE)) <= 16 + len("talk.audio")
    monkeypatch.setattr(chunks, "_KNOWN_TYPES", frozenset({1, 2, 3, 4, 6}))  # the chunk types that 0.2.0 knows
    np.testing.assert_array_equal(mixvox.read("talk.mxv")[0], samples)
    run_command("decode talk.mxv -o back/ --format original")
    restored_info = soundfile.info("back/talk.audio")
    assert (restored_info.format, restored_info.subtype) == (file_format, subtype or "PCM_16")


def test_info_reports_metadata_size_and_range_read_skips_metadata():
    create_file("a.wav", build_wav(before=pack_chunk(b"blob", np.random.default_rng(0).bytes(500_000))))
    run_command("encode a.wav --tag a=b")
    assert 500_000 < json.loads(run_command("info --json a.mxv", jobs=None))["metadata_bytes"] < 501_000
    assert "from a.wav, s16; metadata 500," in run_command("info a.mxv", jobs=None)
    mixvox.read(stream := ReadCountingStream(Path("a.mxv").read_bytes()), 0, 100)
    assert stream.bytes_read < SPEECH_EXCERPT.nbytes + 2000


def test_corrupt_metadata_fails_verification_but_audio_still_decodes():
    create_file("a.wav", build_wav(before=pack_chunk(b"blob", RANDOM_BYTES)))
    run_command("encode a.wav")
    create_file("a.mxv", Path("a.mxv").read_bytes().replace(RANDOM_BYTES[5000:5010], bytes(10)))
    for command in ("verify a.mxv --quick", "verify a.mxv --against a.wav", "decode a.mxv -o back/ --format original"):
        assert "the metadata is damaged" in run_command(command, expected_status=1)
    np.testing.assert_array_equal(mixvox.read("a.mxv")[0], SPEECH_EXCERPT)
    run_command("decode a.mxv -o back/ --format original --salvage")
    np.testing.assert_array_equal(soundfile.read("back/a.wav")[0], SPEECH_EXCERPT)


@pytest.mark.parametrize("name", ["before.wav", "cover.flac", "cover.mp3", "book.m4b", "two.mka", "apple.aiff"])
def test_no_tags_stores_neither_metadata_nor_the_name(name):
    create_file(f"in/{name}", build_file(name))
    run_command("encode in -o out --no-tags")
    for path in Path("out").iterdir():
        info = mixvox.info(path)
        assert (info.tags, info.metadata_bytes, info.source_name) == ({}, 0, None)
        assert Path(name).stem.encode() not in path.read_bytes()[:200]
    assert "give --no-tags" in run_command("verify out --against in", expected_status=1)
    run_command("verify out --against in --no-tags")
    run_command("decode out -o back --format original")
    assert list_file_names("back") == {name} and MARKER.encode() not in Path("back", name).read_bytes()


def test_archive_with_no_metadata_fails_verification_and_is_not_resumed():
    create_file("in/note.wav", build_wav(after=pack_chunk(b"iXML", b"<BWFXML/>")))
    create_file("in/plain.wav", build_wav())
    Path("out").mkdir()
    for name in ("note", "plain"):
        mixvox.write(f"out/{name}.mxv", SPEECH_EXCERPT, RATE)  # as 0.2.0 stored them
    for command in ("verify out --against in", "encode in -o out"):
        error, summary, *_ = run_command(command, expected_status=1).splitlines()
        assert "note.mxv" in error and "the chunks iXML" in error and "--force" in error and "1 failed" in summary
    run_command("encode in -o out --force")
    run_command("verify out --against in")
    create_file("in/note.wav", build_wav(after=pack_chunk(b"iXML", b"<CHANGE/>")))
    assert "differs from its original's" in run_command("verify out --against in", expected_status=1)


def test_file_is_copied_when_metadata_exceeds_limit(monkeypatch):
    monkeypatch.setattr(base, "MAX_METADATA_BYTES", 10_000)
    create_file("in/a.wav", build_wav(before=pack_chunk(b"blob", RANDOM_BYTES)))
    assert "MiB of metadata" in run_command("encode in -o out")
    assert list_file_names("out") == {"a.wav"}


@pytest.mark.parametrize("name", ["../escaped.wav", "{tmp_path}/escaped.wav", "..", "a/b.wav", "a\0.wav"])
@pytest.mark.parametrize("omission", ["", "tags"])
def test_stored_name_stays_inside_the_output_directory(name, omission, tmp_path):
    source = SourceInfo(name.format(tmp_path=tmp_path), "wav", "pcm_s16le", "s16", omission=omission)
    create_file("deep/out/x.mxv", mixvox.encode(SPEECH_EXCERPT, RATE, source=source))
    run_command("decode deep/out -o deep/tree --format original")
    run_command("decode deep/out/x.mxv -o deep/single/ --format original")
    assert {str(Path(name).parent) for name in list_file_names("deep")} == {"out", "tree", "single"}
    assert len(list_file_names(".")) == 3


def test_files_with_same_stored_name_do_not_overwrite_each_other():
    for index in (1, 2):
        create_file("call.wav", encode_with_soundfile("WAV", samples=SPEECH_EXCERPT[: 1000 * index]))
        Path("out").mkdir(exist_ok=True)
        run_command(f"encode call.wav -o out/{index}.mxv")
    run_command("decode out -o back --format original --force")
    assert {name: soundfile.info(f"back/{name}").frames for name in list_file_names("back")} == {
        "1.wav": 1000,
        "2.wav": 2000,
    }


def test_stored_metadata_decompresses_only_to_its_limit(monkeypatch):
    oversized_section = chunks.pack_text("header") + b"\xff\xff\xff\x7f" + bytes(provenance.MAX_UNPACKED_BYTES)
    zlib_bomb = zlib.compress(oversized_section, 1)
    monkeypatch.setattr(settings, "pack_sections", lambda sections: zlib_bomb)
    mixvox.write("a.mxv", SPEECH_EXCERPT, RATE)
    with pytest.raises(mixvox.DamagedError, match="over the limit"):
        provenance.parse_sections(zlib_bomb)
    assert "the metadata is damaged" in run_command("decode a.mxv", expected_status=1)


@pytest.mark.parametrize(("options", "expected"), [("--start 1", 176_000), ("--start 0.5 --rate 48000", 504_000)])
def test_export_adjusts_timecode_for_start_and_sample_rate(options, expected):
    create_file("a.wav", build_wav(before=pack_chunk(b"bext", struct.pack("<338xQ256x", 160_000))))
    run_command("encode a.wav")
    run_command(f"decode a.mxv -o b.wav {options}")
    assert struct.unpack_from("<Q", Path("b.wav").read_bytes().partition(b"bext")[2], 4 + 338) == (expected,)
    assert "metadata wrong" in run_command(f"decode a.mxv --format original -o c/ {options}", expected_status=2)


@pytest.mark.parametrize("suffix", ["m4b", "mp3", "opus", "flac"])
def test_export_adjusts_chapters_when_trimmed(suffix):
    create_file("book.m4b", build_file("book.m4b"))
    run_command("encode book.m4b")
    run_command(f"decode book.mxv -o full.{suffix}")
    run_command(f"decode book.mxv -o trimmed.{suffix} --start 0.6 --stop 1.2")
    assert list_chapters(f"full.{suffix}") == [(start, title) for start, _, title in CHAPTERS]
    assert list_chapters(f"trimmed.{suffix}") == [(0, "Middle"), (0.4, "Ending")]


def test_m4a_export_keeps_its_itunes_items_beside_a_custom_tag():
    create_file("book.m4b", build_file("book.m4b"))
    run_command("encode book.m4b --tag speaker=Ada --tag title=Talk")
    run_command("decode book.mxv -o trimmed.m4a --start 0.5")
    items = mutagen.File("trimmed.m4a")
    assert (items["\xa9nam"], items["covr"], items["stik"]) == (["Talk"], [COVER], [2])
    assert items["----:com.apple.iTunes:speaker"] == [b"Ada"] and items["\xa9ART"] == ["First", MARKER]
    assert items.keys() - mutagen.File("book.m4b").keys() == {"\xa9nam", "----:com.apple.iTunes:speaker"}


def test_opus_export_drops_replaygain():
    mixvox.write("a.mxv", SPEECH_EXCERPT, RATE, tags={"REPLAYGAIN_TRACK_GAIN": "-7 dB", "title": "a"})
    run_command("decode a.mxv -o a.opus")
    assert set(mutagen.File("a.opus")) - {"encoder"} == {"title"}


@pytest.mark.parametrize(
    ("subtype", "gain", "suffix", "expected_subtype"),
    [
        ("FLOAT", 1.4 / np.abs(SPEECH).max(), "wav", "FLOAT"),
        ("DOUBLE", 1, "wav", "DOUBLE"),
        ("PCM_32", 1e-5, "wav", "PCM_32"),
        ("PCM_24", 1e-4, "wav", "PCM_24"),
        ("PCM_24", 1e-4, "flac", "PCM_24"),
        ("ULAW", 1, "wav", "PCM_16"),
    ],
)
def test_export_keeps_the_sample_format_of_the_source(subtype, gain, suffix, expected_subtype):
    create_file("a.w64", encode_with_soundfile("W64", subtype, SPEECH * gain))
    run_command("encode a.w64")
    assert not run_command(f"decode a.mxv -o b.{suffix} --quiet")
    assert soundfile.info(f"b.{suffix}").subtype == expected_subtype
    np.testing.assert_array_equal(soundfile.read(f"b.{suffix}")[0], soundfile.read("a.w64")[0])
    run_command(f"decode a.mxv -o c.{suffix} --bits 16")
    assert soundfile.info(f"c.{suffix}").subtype == "PCM_16"


def test_float_peaks_that_flac_clips_are_reported():
    create_file("a.wav", encode_with_soundfile("WAV", "FLOAT", SPEECH * 1.1 / np.abs(SPEECH).max()))
    run_command("encode a.wav")
    assert "1.1 times full scale were clipped" in run_command("decode a.mxv -o b.flac")


def test_caf_is_restored_with_its_original_channel_order():
    samples = np.stack([SPEECH_EXCERPT, SPEECH_EXCERPT[::-1], -SPEECH_EXCERPT / 2], axis=1)
    caf = encode_with_soundfile("CAF", "FLOAT", samples)
    centre_left_right_chunk = b"chan" + struct.pack(">qIII", 12, 114 << 16 | 3, 0, 0)
    create_file("in/a.caf", caf[:52] + centre_left_right_chunk + caf[52:])
    round_trip_tree()
    np.testing.assert_array_equal(read_audio("in/a.caf")[0][:, 2], SPEECH_EXCERPT)
    np.testing.assert_array_equal(soundfile.read(io.BytesIO(Path("back/a.caf").read_bytes()))[0], samples)


def test_directory_functions_return_each_outcome():
    for index in range(5):
        create_file(f"in/{index}.wav", build_file("before.wav"))
    create_file("in/bad.wav", b"text")
    create_file("in/notes.txt", b"words")
    outcomes = mixvox.encode_directory("in", Path("out"), block_seconds=7, tags={"set": "a"}, jobs=2)
    assert [outcome.status for outcome in outcomes] == [*["done"] * 5, "failed", "copied"]
    assert (outcomes[0].source, outcomes[0].outputs) == (Path("in/0.wav"), [Path("out/0.mxv")])
    assert "not audio" in outcomes[5].error and outcomes[6].reason == "not audio"
    assert (mixvox.info("out/0.mxv").settings["block_seconds"], mixvox.info("out/0.mxv").tags["set"]) == (7, "a")
    assert [outcome.source.name for outcome in mixvox.verify_directory("out", "in") if not outcome.ok] == ["bad.wav"]
    assert all(outcome.ok for outcome in mixvox.verify_directory("out"))
    assert all(outcome.ok for outcome in mixvox.decode_directory("out", "back", format="original"))
    assert Path("back/3.wav").read_bytes() == build_file("before.wav")
    with pytest.raises(mixvox.MixvoxError, match="block_seconds"):
        mixvox.encode_directory("in", "other", block_seconds=11)
    with pytest.raises(TypeError, match="sample_rate"):
        mixvox.decode_directory("out", "other", sample_rate=8000)
