"""The reader returns all the audio of any input, with the correct timing, or raises an error."""

import io
import mmap
import os
import re
import struct
import tarfile
import threading
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
import soxr
from recordings import (
    APE,
    ID3V1,
    ID3V2,
    LYRICS3,
    RANDOM_BYTES,
    RATE,
    SPEECH,
    encode_with_ffmpeg,
    encode_with_soundfile,
    export_samples,
)
from scipy import signal
from tagged_files import build_padded_wav

import mixvox
from mixvox import MixvoxError
from mixvox.audio.containers import pcm_header
from mixvox.audio.raw_formats import RawFormat
from mixvox.audio.reader import open_audio
from mixvox.audio.reading import opening
from mixvox.files.streams import can_seek

SPEECH_SECONDS = len(SPEECH) / RATE
CORRELATION_RATE = 4000
SOUNDFILE_FORMATS = "WAV", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC", "OGG", "MP3"
FORMATS = {  # each with the function that encodes it, and that function's arguments
    **{file_format: (encode_with_soundfile, file_format) for file_format in SOUNDFILE_FORMATS},
    "ADPCM": (encode_with_soundfile, "WAV", "IMA_ADPCM"),
    "Opus": (encode_with_soundfile, "OGG", "OPUS"),
    "AAC": (encode_with_ffmpeg, "adts", "aac"),
    "M4A": (encode_with_ffmpeg, "ipod", "aac"),
    "MKA": (encode_with_ffmpeg, "matroska", "flac"),
    "TS": (encode_with_ffmpeg, "mpegts", "aac"),
    "WavPack": (encode_with_ffmpeg, "wv", "wavpack"),
}


class ReadResult(NamedTuple):
    samples: np.ndarray
    sample_rate: int
    warnings: list[str]


@cache
def encode_speech(file_format):
    """Return the bytes of `SPEECH` in one of `FORMATS`."""
    encode, *arguments = FORMATS[file_format]
    return encode(*arguments)


def read_input(file, **keywords):
    with open_audio(file, **keywords) as reader:
        return ReadResult(reader.read(), reader.sample_rate, reader.warnings)


def read_through_pipe(data, **keywords):
    def write_data():
        with os.fdopen(write_descriptor, "wb") as pipe:
            pipe.write(data)

    read_descriptor, write_descriptor = os.pipe()
    threading.Thread(target=write_data, daemon=True).start()
    with os.fdopen(read_descriptor, "rb") as pipe:
        return read_input(pipe, **keywords)


def find_speech_starts(result):
    """Return the times in seconds at which `SPEECH` starts in the first channel, by normalised cross-correlation."""
    samples = soxr.resample(result.samples[:, 0], result.sample_rate, CORRELATION_RATE)
    template = soxr.resample(SPEECH, RATE, CORRELATION_RATE)[CORRELATION_RATE:9000]  # It starts 1 s into the speech.
    energy = signal.fftconvolve(samples**2, np.ones(len(template)), "valid").clip(1e-4) * (template @ template)
    correlation = signal.correlate(samples, template, "valid") / np.sqrt(energy)
    peaks, _ = signal.find_peaks(correlation, 0.9, distance=CORRELATION_RATE)
    return list(peaks / CORRELATION_RATE - 1)


def assert_speech_timing(result, expected_starts, expected_seconds):
    """Assert the start times of the speech and the total duration, allowing for the padding of lossy formats."""
    assert find_speech_starts(result) == pytest.approx(expected_starts, abs=0.2)
    assert len(result.samples) / result.sample_rate == pytest.approx(expected_seconds + 0.12, abs=0.13)
    assert np.abs(result.samples).max() < 1.3 * np.abs(SPEECH).max()  # A tag decoded as audio would be louder.


def assert_speech_repeats(result, repeat_count):
    """Assert that `result` is `SPEECH`, `repeat_count` times in succession."""
    expected_starts = [index * SPEECH_SECONDS for index in range(repeat_count)]
    assert_speech_timing(result, expected_starts, repeat_count * SPEECH_SECONDS)


@pytest.mark.parametrize("file_format", FORMATS)
def test_concatenated_files_are_read_in_order(file_format):
    file, wav, mp3 = encode_speech(file_format), encode_speech("WAV"), encode_speech("MP3")
    for data in (file + file, file + wav, wav + file, file + ID3V2 + mp3):
        assert_speech_repeats(actual := read_input(data), 2)
        assert not actual.warnings


@pytest.mark.parametrize("file_format", ["WAV", "FLAC", "OGG", "M4A", "AAC"])
def test_mp3_frames_after_another_format_are_read(file_format):
    assert_speech_repeats(read_input(encode_speech(file_format) + encode_speech("MP3")), 2)


@pytest.mark.parametrize("file_format", FORMATS)
def test_leading_and_trailing_tags_are_not_decoded_as_audio(file_format):
    expected = read_input(encode_speech(file_format)).samples
    for data in (encode_speech(file_format) + APE + LYRICS3 + ID3V1, ID3V2 + encode_speech(file_format) + ID3V2):
        np.testing.assert_array_equal((actual := read_input(data)).samples, expected)
        assert not actual.warnings


@pytest.mark.parametrize("file_format", ["WAV", "AIFF", "FLAC", "OGG", "MP3", "AAC", "M4A"])
def test_trailing_zero_padding_is_not_decoded_as_audio(file_format):
    assert_speech_timing(actual := read_input(encode_speech(file_format) + bytes(5000)), [0], SPEECH_SECONDS)
    assert not actual.warnings


def test_chunks_after_the_samples_are_not_decoded_as_audio():
    chunks = b"iXML" + struct.pack("<I", 5001) + RANDOM_BYTES[:5001] + b"\0cue " + struct.pack("<II", 4, 0)
    np.testing.assert_array_equal(read_input(encode_speech("WAV") + chunks).samples[:, 0], SPEECH)


@pytest.mark.parametrize("declared_frames", [0, RATE])
@pytest.mark.parametrize(
    ("file_format", "subtype"),
    [
        *((file_format, "PCM_16") for file_format in ("WAV", "RF64", "W64", "AIFF", "CAF")),
        ("WAVEX", "PCM_24"),
        ("WAV", "MS_ADPCM"),
    ],
)
def test_all_samples_are_read_when_header_is_stale(file_format, subtype, declared_frames):
    complete_file = encode_with_soundfile(file_format, subtype)
    with soundfile.SoundFile(stream := io.BytesIO(), "w", RATE, 1, subtype, format=file_format) as file:
        file.write(SPEECH[:declared_frames])
        unfinalized_header = stream.getvalue()
    header = stream.getvalue()[: 4096 if file_format == "CAF" else 200] if declared_frames else unfinalized_header
    actual = read_input(header + complete_file[len(header) :] + ID3V1)
    np.testing.assert_array_equal(actual.samples, read_input(complete_file).samples)
    assert not declared_frames or "stale" in actual.warnings[0]


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(
    ("valid_bits", "container_bits", "is_extensible", "is_low_aligned"),
    [
        *(
            (*bits, is_extensible, False)
            for bits in ((16, 24), (16, 32), (20, 24), (20, 32), (24, 32))
            for is_extensible in (True, False)
        ),
        (24, 32, False, True),
        (16, 32, True, True),
    ],
)
def test_padded_wav_samples_are_read_exactly(valid_bits, container_bits, is_extensible, is_low_aligned, channels):
    samples = np.stack([SPEECH, -SPEECH][:channels], axis=1)
    data = build_padded_wav(
        valid_bits, container_bits, is_extensible=is_extensible, is_low_aligned=is_low_aligned, samples=samples
    )
    np.testing.assert_array_equal(read_input(data).samples, samples)


def test_wav_is_rejected_when_frame_size_contradicts_sample_format():
    data = encode_with_soundfile("WAV")
    with pytest.raises(MixvoxError, match="frames of 4 bytes"):
        read_input(data[:28] + struct.pack("<IH", 4 * RATE, 4) + data[34:])
    np.testing.assert_array_equal(read_input(data[:32] + struct.pack("<H", 4) + data[34:]).samples[:, 0], SPEECH)


@pytest.mark.parametrize("missing_frames", [1, 2, 40])
def test_no_samples_are_dropped_when_xing_frame_count_is_too_low(missing_frames):
    data = encode_with_ffmpeg("mp3", "libmp3lame", rate=48000)
    offset = data.index(b"Info") + 8
    wrong_frame_count = int.from_bytes(data[offset : offset + 4]) - missing_frames
    expected = read_input(data).samples
    actual = read_input(data[:offset] + wrong_frame_count.to_bytes(4) + data[offset + 4 :]).samples
    np.testing.assert_array_equal(actual[: len(expected)], expected)


def test_last_packet_of_alac_in_caf_is_not_trimmed():
    for data in (encode_with_ffmpeg("caf", "alac"), encode_with_soundfile("CAF", "ALAC_16")):
        np.testing.assert_allclose(read_input(data).samples[:, 0], SPEECH, atol=2**-15)


def test_m4a_is_rejected_when_index_does_not_cover_all_audio():
    with pytest.raises(MixvoxError, match="may be more audio"):
        read_input(encode_speech("M4A") + encode_speech("M4A")[3000:12000])


def test_piped_wav_is_read_past_its_placeholder_size(monkeypatch):
    monkeypatch.setattr(pcm_header, "PLACEHOLDER_SIZES", [range(40000, 40001)])  # instead of 2 GiB
    for samples in (SPEECH, SPEECH * (np.arange(len(SPEECH)) < 9000)):
        data = encode_with_soundfile("WAV", samples=samples)
        actual = read_through_pipe(data[:40] + struct.pack("<I", 40000) + data[44:])
        np.testing.assert_array_equal(actual.samples[:, 0], samples)
        assert not actual.warnings


def test_piped_wav_keeps_silence_longer_than_lookahead_after_stale_header():
    wav, silence_bytes = encode_speech("WAV"), 17 << 20
    actual = read_through_pipe(wav + bytes(silence_bytes) + wav[44:])
    assert len(actual.samples) == 2 * len(SPEECH) + silence_bytes // 2


def test_piped_concatenated_files_are_read_unless_sample_rate_increases():
    wav = encode_speech("WAV")
    unknown_size_wav = wav[:40] + b"\xff" * 4 + wav[44:]
    assert_speech_repeats(read_through_pipe(wav + ID3V2 + unknown_size_wav + unknown_size_wav), 3)
    for file_format in ("FLAC", "M4A", "MP3"):
        assert_speech_repeats(read_through_pipe(wav + encode_speech(file_format)), 2)
    with pytest.raises(MixvoxError, match="not through a pipe"):
        read_through_pipe(wav + encode_with_soundfile("WAV", rate=48000))


@pytest.mark.parametrize(
    "edit_wav",
    [lambda wav: wav, lambda wav: wav[:-9001], lambda wav: wav + wav[44:30000], lambda wav: wav + wav],
    ids=["intact", "truncated", "stale", "concatenated"],
)
def test_large_packets_give_same_samples_and_warnings_as_default_packets(edit_wav, monkeypatch):
    expected = read_input(data := edit_wav(encode_speech("WAV")))
    monkeypatch.setattr(opening, "LARGE_FILE_BYTES", 0)
    np.testing.assert_array_equal((actual := read_input(data)).samples, expected.samples)
    assert actual.warnings == expected.warnings


def test_concatenated_files_are_rejected_when_sample_rate_ratio_exceeds_limit():
    with pytest.raises(MixvoxError, match="rates of 2 and 16000 Hz"):
        read_input(encode_with_soundfile("WAV", rate=2) + encode_speech("WAV"))


def test_chained_vorbis_streams_are_decoded_with_their_own_headers():
    streams = [encode_with_soundfile("OGG", compression_level=level) for level in (0.9, 0.1)]
    expected = np.concatenate([read_input(stream).samples for stream in streams])
    np.testing.assert_array_equal(read_input(b"".join(streams)).samples, expected)


@pytest.mark.parametrize("file_format", ["MP3", "AAC"])
@pytest.mark.parametrize("junk_size", [3, 700, 20000])
def test_junk_bytes_between_frames_are_skipped_without_losing_audio(file_format, junk_size):
    data = encode_speech(file_format) + RANDOM_BYTES[:junk_size]
    assert_speech_repeats(read_input(data + data), 2)


def test_tag_between_aac_frames_duplicates_no_frame():
    aac = encode_speech("AAC")
    assert len(read_input(aac + ID3V2 + aac).samples) == 2 * len(read_input(aac).samples)


@pytest.mark.parametrize("file_format", ["MP3", "AAC", "M4A"])
def test_corrupt_lossy_audio_gives_a_warning_and_keeps_its_timing(file_format):
    data, offset = encode_speech(file_format), len(encode_speech(file_format)) // 8
    actual = read_input(data[:offset] + b"\x55" * 90 + RANDOM_BYTES[:150] + data[offset + 240 :])
    assert find_speech_starts(actual) == pytest.approx(find_speech_starts(read_input(data)), abs=0.08)
    assert actual.warnings


def test_aac_is_rejected_when_long_tail_is_undecodable():
    corrupt_data = bytearray(encode_speech("AAC"))
    for sync_word in re.finditer(re.escape(encode_speech("AAC")[:3]), encode_speech("AAC")):
        corrupt_data[sync_word.end() + 4 : sync_word.end() + 24] = b"\x55" * 20
    for tail in (corrupt_data, RANDOM_BYTES.replace(b"\xff", b"") * 14):
        with pytest.raises(MixvoxError, match="damaged at 3"):
            read_input(encode_speech("AAC") + tail)


@pytest.mark.parametrize(("file_format", "codec"), [("ogg", "flac"), ("matroska", "flac")])
def test_signature_nested_in_a_header_does_not_start_a_new_file(file_format, codec):
    two_track_file = encode_with_ffmpeg(file_format, codec, SPEECH, SPEECH)
    assert_speech_repeats(read_input(two_track_file * 2, track_index=1), 2)


def test_m4a_is_rejected_when_undecodable_packets_exceed_limit():
    data = encode_speech("M4A")
    with pytest.raises(MixvoxError, match="aac data cannot be decoded"):
        read_input(data[:2000] + b"\x55" * (len(data) - 5000) + data[-3000:])


@pytest.mark.parametrize("file_format", ["AAC", "FLAC", "WAV", "OGG"])
def test_truncation_within_a_frame_gives_a_warning_and_next_file_is_read(file_format):
    actual = read_input(encode_speech(file_format)[:-101] + encode_speech("WAV"))
    np.testing.assert_array_equal(actual.samples[-len(SPEECH) :, 0], SPEECH)
    assert "truncated" in actual.warnings[0]


@pytest.mark.parametrize("file_format", ["mp3", "adts", "wav"])
@pytest.mark.parametrize("direction", [1, -1])
def test_format_change_keeps_highest_sample_rate_and_all_channels(file_format, direction):
    codec = {"mp3": "libmp3lame", "adts": "aac", "wav": "pcm_s16le"}[file_format]
    muxer_options = {"write_xing": "0", "id3v2_version": "0"} if file_format == "mp3" else None
    tone = 0.1 * np.sin(2 * np.pi * 7000 / RATE * np.arange(len(SPEECH), dtype=np.float32))
    stereo = np.stack([SPEECH, tone], axis=1)
    mono_file = encode_with_ffmpeg(file_format, codec, rate=8000, options=muxer_options)
    stereo_file = encode_with_ffmpeg(file_format, codec, stereo, rate=32000, layout="stereo", options=muxer_options)
    actual = read_input(b"".join([mono_file, stereo_file][::direction]))
    assert (actual.sample_rate, actual.samples.shape[1]) == (32000, 2)
    assert find_speech_starts(actual) == pytest.approx([0.1, SPEECH_SECONDS + 0.2], abs=0.21)
    assert actual.samples[::direction][-2 * 32000 : -32000, 1].std() == pytest.approx(tone.std(), rel=0.1)


@pytest.mark.parametrize(
    ("file_format", "codec"), [("webm", "libopus"), ("matroska", "flac"), ("ipod", "aac"), ("mpegts", "aac")]
)
def test_timestamp_gap_is_filled_with_silence(file_format, codec):
    assert_speech_timing(actual := read_input(encode_with_ffmpeg(file_format, codec, gap=5)), [5], SPEECH_SECONDS + 5)
    assert not actual.samples[actual.sample_rate : 5 * actual.sample_rate].any()


def test_timestamp_gap_over_the_limit_is_rejected():
    with pytest.raises(MixvoxError, match="12 hours at most"):
        read_input(encode_with_ffmpeg("webm", "libopus", gap=10**6))


@pytest.mark.parametrize(
    ("build_data", "codec"),
    [
        (
            lambda: encode_speech("NIST").replace(b"-s3 pcm", b"-s27 ulaw,embedded-shorten-v2.00"),
            "ulaw,embedded-shorten",
        ),
        (lambda: encode_with_soundfile("WAV", "NMS_ADPCM_32"), "NMS ADPCM"),
        (lambda: encode_with_soundfile("WAV", "G721_32"), "G.721"),
        (lambda: encode_with_soundfile("AU", "G723_24"), "G.723"),
        (lambda: encode_with_soundfile("AIFF", "DWVW_16"), "DWVW"),
        (lambda: encode_with_ffmpeg("mov", "pcm_s16le").replace(b"sowt", b"qqqq"), "qqqq"),
    ],
)
def test_error_names_the_unsupported_codec(build_data, codec):
    with pytest.raises(MixvoxError, match=codec):
        read_input(build_data())


@pytest.mark.parametrize(
    ("suffix", "subtype", "rate"),
    [("ulaw", "ULAW", 8000), ("AL", "ALAW", 8000), ("sln", "PCM_16", 8000), ("sln16", "PCM_16", 16000)],
)
def test_raw_format_is_inferred_from_suffix(suffix, subtype, rate, tmp_path):
    (path := tmp_path / f"call.{suffix}").write_bytes(encode_with_soundfile("RAW", subtype, endian="LITTLE"))
    expected = soundfile.read(path, samplerate=rate, channels=1, subtype=subtype, endian="LITTLE", format="RAW")[0]
    np.testing.assert_array_equal((actual := read_input(path)).samples[:, 0], expected)
    assert (actual.sample_rate, actual.warnings) == (rate, [])


def test_raw_g722_and_single_frame_gsm_are_read(tmp_path):
    (tmp_path / "a.g722").write_bytes(encode_with_ffmpeg("g722", "g722"))
    assert_speech_timing(read_input(tmp_path / "a.g722"), [0], SPEECH_SECONDS)
    (tmp_path / "a.gsm").write_bytes(encode_with_soundfile("RAW", "GSM610")[:33])
    assert read_input(tmp_path / "a.gsm").samples.shape == (160, 1)


def test_raw_suffix_requires_format_options_unless_file_has_a_header(tmp_path):
    stereo = np.stack([SPEECH, -SPEECH], axis=1)
    (path := tmp_path / "a.raw").write_bytes(data := encode_with_soundfile("RAW", "PCM_24", stereo, endian="BIG"))
    with pytest.raises(MixvoxError, match="--raw-coding, --raw-rate and --raw-channels"):
        read_input(path)
    raw_format = RawFormat("s24be", 11025, 2)
    for actual in (read_input(path, raw_format=raw_format), read_through_pipe(data, raw_format=raw_format)):
        np.testing.assert_array_equal(actual.samples, stereo)
        assert actual.sample_rate == 11025
    path.write_bytes(encode_speech("FLAC"))
    assert read_input(path, raw_format=raw_format).sample_rate == RATE


@pytest.mark.parametrize("file_format", ["wav", "flac"])
@pytest.mark.parametrize(
    ("stored_layout", "expected_layout", "expected_order"),
    [
        (None, "3.0", [0, 1, 2]),
        ("2.1", "2.1", [0, 1, 2]),
        ("FC+FL+FR", "3.0", [1, 2, 0]),
        ("nonsense", "3.0", [0, 1, 2]),
    ],
)
def test_export_preserves_channel_positions(file_format, stored_layout, expected_layout, expected_order):
    samples = np.stack([SPEECH, -SPEECH, SPEECH[::-1]], axis=1)
    with open_audio(export_samples(samples, RATE, file_format, channel_layout=stored_layout)) as reader:
        assert reader.channel_layout == expected_layout
        np.testing.assert_array_equal(reader.read(), samples[:, expected_order])


def test_read_accepts_minimal_binary_file_objects_and_rejects_text_files(tmp_path):
    data = mixvox.encode(SPEECH[:8000], RATE, codec="mlt")
    expected = mixvox.decode(data)[0]
    (path := tmp_path / "a.mxv").write_bytes(data)
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(path, "a.mxv")
    with tarfile.open(tmp_path / "a.tar", "r|") as tar, path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        for stream in (tar.extractfile(tar.next()), mapped, SimpleNamespace(read=io.BytesIO(data).read)):
            np.testing.assert_array_equal(mixvox.read(stream)[0], expected)
    with path.open() as text_file, pytest.raises(MixvoxError, match="binary file object"):
        mixvox.read(text_file)


def test_stream_is_read_sequentially_when_seek_fails():
    class HttpStream(io.BytesIO):
        def seek(self, *arguments):
            raise ValueError("Cannot seek streaming HTTP file")

    class HttpFileWithoutRanges(io.BytesIO):
        def read(self, count=-1):
            if self.tell():
                raise ValueError("The HTTP server doesn't appear to support range requests")
            return super().read(count)

    data = mixvox.encode(SPEECH, RATE, codec="mlt")
    for stream in (HttpStream(data), HttpFileWithoutRanges(data)):
        np.testing.assert_array_equal(mixvox.read(stream)[0], mixvox.decode(data)[0])


def test_can_seek_is_false_for_pipe_that_claims_to_be_seekable():
    class WindowsFileIO(io.FileIO):
        def seekable(self):
            return True

    read_descriptor, write_descriptor = os.pipe()
    with WindowsFileIO(read_descriptor) as pipe, io.FileIO(write_descriptor, "w"), WindowsFileIO(__file__) as file:
        assert (can_seek(pipe), can_seek(file)) == (False, True)


@pytest.mark.parametrize("url", ["https://example.org/a.mxv", Path("s3://bucket/a.mxv"), "simplecache::gs://b/a.mxv"])
def test_url_is_rejected_with_advice_to_use_fsspec(url):
    for operation in (mixvox.read, lambda file: mixvox.write(file, SPEECH, RATE)):
        with pytest.raises(MixvoxError, match=r"a\.mxv: this is a URL.*fsspec"):
            operation(url)
