"""A directory job converts only plain audio and copies every other file. Verification classifies files identically."""

import gzip
import io
import os
import pickle
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile
from commands import create_file, list_file_names, run_command
from passthrough_codec import passthrough_codec  # noqa: F401
from recordings import ID3V2, RANDOM_BYTES, RATE, SPEECH, encode_with_ffmpeg, encode_with_soundfile
from tagged_files import SPEECH_EXCERPT, build_file, build_wav, mux_streams

import mixvox
from mixvox.audio.non_audio import is_non_audio
from mixvox.audio.reader import read_mono
from mixvox.training.corpus import Corpus

MP3 = encode_with_soundfile("MP3", None, SPEECH_EXCERPT)
RECORD = b"\nutterance 7: the words that were said\n"
TEXT = "Viele Grüße aus Köln\n" * 99

# For each file name, a function that returns the file's contents.
NOT_PLAIN_AUDIO = {
    "rows.pkl": lambda: pickle.dumps([{"audio": MP3 + bytes([n]), "text": "words"} for n in range(6)]),
    "old-rows.pkl": lambda: pickle.dumps([MP3 + bytes([n]) for n in range(6)], protocol=3),
    "shard.parquet": lambda: b"PAR1" + (MP3 + RECORD) * 6 + b"PAR1",
    "records.bin": lambda: (MP3 + RECORD) * 6,
    "tagged-records.bin": lambda: ID3V2 + (MP3 + b"!") * 6,
    "last-record.bin": lambda: MP3 + RECORD,
    "wav-records.ark": lambda: (build_wav() + RECORD) * 3,
    "film.mp4": lambda: mux_streams("mp4", "aac", extra_stream="video"),
    "film.m4a": lambda: mux_streams("mp4", "aac", extra_stream="video"),
    "film.mkv": lambda: mux_streams("matroska", "flac", extra_stream="video"),
    "film.ts": lambda: mux_streams("mpegts", "aac", extra_stream="video"),
    "film.avi": lambda: mux_streams("avi", "pcm_s16le", extra_stream="video"),
    "fonts.mka": lambda: mux_streams("matroska", "flac", extra_stream="attachment"),
    "extended.m4a": lambda: encode_with_ffmpeg("ipod", "aac") + struct.pack(">I4s", 8 + len(RECORD), b"text") + RECORD,
    "chained.opus": lambda: build_file("cover.opus") + mux_streams("opus", "libopus", tags={"title": "second"}),
    "hybrid.wv": lambda: encode_with_ffmpeg("wv", "wavpack"),
    "utf-8.al": TEXT.encode,
    "latin-1.al": lambda: TEXT.encode("latin-1"),
    "utf-16.sln": lambda: TEXT.encode("utf-16"),
    "shift-jis.ul": lambda: "会議の記録\n".encode("shift_jis") * 99,
    "terminated.al": lambda: TEXT.encode() + b"\0",
    "cyrillic.al": lambda: "запись\r".encode("cp1251") * 99,
    "japanese.al": lambda: "会議の記録".encode("utf-16"),
    "utf-32.al": lambda: TEXT.encode("utf-32"),
    "digest.al": lambda: RANDOM_BYTES[:999].hex().encode(),
    "old-rows.sln": lambda: pickle.dumps([MP3], protocol=3),
    "two-boxes.m4a": lambda: encode_with_ffmpeg("ipod", "aac") + struct.pack(">I4s", 8 + len(RECORD), b"mdat") + RECORD,
    "lyrics.flac": lambda: mux_streams("flac", "flac", tags={"lyrics": "la" * 600_000}),
    "short.ulaw": lambda: b"hello",
    "photo.raw": lambda: b"II*\0\x08\0\0\0" + RANDOM_BYTES,
    "packed.sln16": lambda: gzip.compress(RANDOM_BYTES),
    "._call.alaw": lambda: b"\0\5\26\7\0\2\0\0" + bytes(4000),
}


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_file("in/a.wav", build_wav())


@pytest.mark.parametrize("name", NOT_PLAIN_AUDIO)
def test_encode_copies_file_that_is_not_plain_audio_and_verify_requires_the_copy(name):
    create_file(f"in/{name}", data := NOT_PLAIN_AUDIO[name]())
    assert "1 other file copied whole (1 " in run_command("encode in -o out")
    assert list_file_names("out") == {"a.mxv", name} and Path("out", name).read_bytes() == data
    run_command("verify out --against in")
    Path("out", name).unlink()
    assert f"out/{name} is missing" in run_command("verify out --against in", expected_status=1)


@pytest.mark.parametrize("name", ["rows.pkl", "old-rows.pkl", "shard.parquet", "utf-8.al", "._call.alaw"])
def test_encode_rejects_explicit_file_that_is_not_audio(name):
    create_file(name, NOT_PLAIN_AUDIO[name]())
    assert "not audio" in run_command(f"encode {name}", expected_status=1)


@pytest.mark.parametrize(
    ("name", "data"),
    [("b.mp3", MP3 + RANDOM_BYTES[:700] + MP3), ("b.mp3", RANDOM_BYTES[:99] + MP3), ("b.bin", MP3), ("b.wav", MP3)],
    ids=len,
)
def test_encode_converts_mp3_with_any_suffix_or_with_extra_bytes_and_mp3_suffix(name, data):
    create_file(f"in/{name}", data)
    run_command("encode in -o out")
    assert list_file_names("out") == {"a.mxv", "b.mxv"}


@pytest.mark.parametrize("subtype", ["ULAW", "ALAW", "PCM_16"])
def test_raw_speech_is_not_classified_as_text_at_any_gain(subtype):
    for gain in (0, *np.geomspace(1e-4, 4, 40)):
        for start in range(0, 40000, 8000):
            samples = (SPEECH[start : start + 4000] * gain).clip(-1, 1)
            data = encode_with_soundfile("RAW", subtype, samples, endian="LITTLE")
            assert not is_non_audio(data), (gain, start)


def test_video_is_converted_and_verified_only_with_extract_audio():
    create_file("in/film.mkv", NOT_PLAIN_AUDIO["film.mkv"]())
    assert "1 with a video stream" in run_command("encode in -o copied --quiet")
    assert "it holds a video stream" in run_command("encode in/film.mkv -o one/ --quiet")
    assert "it holds a video stream" in run_command("encode in -o out --extract-audio --quiet")
    assert list_file_names("out") == {"a.mxv", "film.mxv"}
    for arguments in ("out --against in", "one/film.mxv --against in/film.mkv"):
        assert "give --extract-audio" in run_command(f"verify {arguments}", expected_status=1)
        run_command(f"verify {arguments} --extract-audio")
    run_command("encode in -o out")
    assert list_file_names("out") == {"a.mxv", "film.mxv", "film.mkv"}


def test_training_corpus_contains_only_files_classified_as_audio():
    for name in ("rows.pkl", "utf-8.al", "._call.alaw", "film.mkv"):
        create_file(f"in/{name}", NOT_PLAIN_AUDIO[name]())
    create_file("in/call.ulaw", encode_with_soundfile("RAW", "ULAW"))
    assert [file.name for file in Corpus.from_paths([Path("in")]).files] == ["a.wav", "call.ulaw", "film.mkv"]


def test_read_mono_does_not_cancel_channels_of_opposite_polarity():
    create_file("pair.wav", encode_with_soundfile("WAV", samples=np.stack([SPEECH_EXCERPT, -SPEECH_EXCERPT], axis=1)))
    np.testing.assert_array_equal(read_mono("pair.wav", RATE), SPEECH_EXCERPT)


def test_encode_copies_large_files_in_bounded_memory():
    create_file("in/film.mp4", mux_streams("mp4", "aac", extra_stream="video"))
    create_file("in/shard.parquet", b"PAR1")
    for name in ("film.mp4", "shard.parquet"):
        os.truncate(f"in/{name}", 60 << 20)
    run_command("encode in -o warm-up")  # so that imports are not measured
    tracemalloc.start()
    run_command("encode in -o out")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 15 << 20


def test_encode_rejects_too_many_tags_before_ffmpeg_parses_them():
    comments = [f"name{n}=value".encode() for n in range(80_000)]
    block = struct.pack("<II", 0, len(comments)) + b"".join(struct.pack("<I", len(text)) + text for text in comments)
    flac = encode_with_soundfile("FLAC")
    offset = 42  # after the STREAMINFO block; type 4 is a VORBIS_COMMENT block
    create_file("in/b.flac", flac[:offset] + b"\4" + len(block).to_bytes(3) + block + flac[offset:])
    assert "over 10,000 tags" in run_command("encode in/b.flac", expected_status=1)
    assert "1 with over 10,000 tags" in run_command("encode in -o out")
    with pytest.raises(mixvox.MixvoxError, match="limit of 10,000"):
        mixvox.encode(SPEECH_EXCERPT, RATE, tags={str(n): "" for n in range(10_001)})


def test_encode_summary_reports_reduced_bandwidth():
    soundfile.write(stream := io.BytesIO(), SPEECH_EXCERPT, 48000, format="WAV")
    create_file("in/b.wav", stream.getvalue())
    assert "1 with only the band from 0 to 8 kHz" in run_command("encode in -o out")
