"""Reading and writing other audio formats, with libsndfile as the independent reference."""

import io
from pathlib import Path

import numpy as np
import pytest
import soundfile
from recordings import RATE, SPEECH, encode_with_soundfile, export_samples

from mixvox import MixvoxError
from mixvox.audio.reader import open_audio, read_audio


def read_with_warnings(data):
    """Return the samples and the warnings of the file that `data` holds."""
    with open_audio(data) as reader:
        return reader.read(), reader.warnings


@pytest.mark.parametrize(
    ("file_format", "subtype", "channels"),
    [
        *(("WAV", subtype, 1) for subtype in ("PCM_U8", "PCM_16", "PCM_32", "DOUBLE", "ULAW", "GSM610")),
        ("WAVEX", "PCM_24", 12),
        ("RF64", "FLOAT", 2),
        ("NIST", "PCM_16", 1),
        ("AIFF", "PCM_16", 2),
        ("FLAC", "PCM_24", 8),
        ("OGG", "VORBIS", 2),
        ("MP3", None, 1),
    ],
)
def test_decoded_samples_match_libsndfile(file_format, subtype, channels):
    input_samples = np.stack([np.roll(SPEECH, 999 * channel) for channel in range(channels)], axis=1)
    data = encode_with_soundfile(file_format, subtype, input_samples)
    actual, warnings = read_with_warnings(data)
    expected = soundfile.read(io.BytesIO(data), -1 if subtype != "GSM610" else len(SPEECH), always_2d=True)[0]
    assert not warnings
    assert len(actual) >= len(SPEECH)
    tolerance = 0.02 if subtype == "GSM610" else 1e-4
    np.testing.assert_allclose(actual[: len(SPEECH)], expected[: len(SPEECH)], atol=tolerance)


@pytest.mark.parametrize("file_format", ["WAV", "RF64", "W64", "AIFF", "AU", "NIST", "OGG", "MP3", "FLAC"])
def test_truncated_file_yields_remaining_samples_and_a_warning(file_format):
    data = encode_with_soundfile(file_format)
    samples, warnings = read_with_warnings(data[: len(data) * 3 // 4 | 1])
    assert 0 < len(samples) < len(SPEECH)
    assert "truncated" in warnings[0]


def test_wav_with_unknown_size_fields_is_read_without_warning():
    data = encode_with_soundfile("WAV")
    samples, warnings = read_with_warnings(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:])
    assert (len(samples), warnings) == (len(SPEECH), [])


def test_samples_are_read_when_a_tag_is_not_utf8():
    with soundfile.SoundFile(stream := io.BytesIO(), "w", RATE, 1, format="WAV") as file:
        file.title = "caf?"
        file.write(SPEECH)
    assert b"caf?" in stream.getvalue()[:100]
    samples, _ = read_with_warnings(stream.getvalue().replace(b"caf?", "café".encode("latin-1"), 1))
    np.testing.assert_array_equal(samples[:, 0], SPEECH)


def test_corrupt_flac_is_rejected():
    data = encode_with_soundfile("FLAC")
    # The last frame is excluded, because corruption there cannot be distinguished from truncation.
    for offset in range(len(data) // 20, len(data) * 19 // 20, len(data) // 20):
        with pytest.raises(MixvoxError, match="damaged"):
            read_with_warnings(data[:offset] + bytes([data[offset] ^ 4]) + data[offset + 1 :])


def test_amr_dtx_frames_keep_their_duration():
    speech, comfort_noise, no_data = b"\x3c" + bytes(31), b"\x44" + bytes(5), b"\x7c"
    samples, warnings = read_with_warnings(b"#!AMR\n" + speech * 20 + comfort_noise + no_data * 9 + speech * 20)
    assert (len(samples), warnings) == (8000, [])


def test_file_name_is_not_a_protocol_and_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("take-10:30.mp3", "plain.wav"):
        Path(name).write_bytes(encode_with_soundfile("WAV"))
    assert len(read_audio("take-10:30.mp3")[0]) == len(SPEECH)
    Path("list.wav").write_text("ffconcat version 1.0\nfile plain.wav\n")
    with pytest.raises(MixvoxError, match=r"list\.wav: not audio"):
        read_audio("list.wav")


@pytest.mark.parametrize(
    ("file_format", "bit_depth", "channels"),
    [("wav", 16, 1), ("wav", 24, 7), ("wav", 32, 11), ("flac", 16, 8), ("flac", 24, 3)],
)
def test_exported_samples_are_read_back_by_libsndfile(file_format, bit_depth, channels):
    samples = np.random.default_rng(0).uniform(-1.5, 1.5, (9001, channels)).astype(np.float32)
    data = export_samples(samples, 22050, file_format, bit_depth)
    actual, sample_rate = soundfile.read(io.BytesIO(data), always_2d=True)
    assert sample_rate == 22050
    expected = samples if bit_depth == 32 else samples.clip(-1, 1)
    np.testing.assert_allclose(actual, expected, atol=2.0 ** (1 - bit_depth), rtol=0)
