"""Tests of duplicate channels and of bit allocation among channels, with the passthrough codec."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
from packing import build_test_header, pack_file, parse_file
from passthrough_codec import MODEL, passthrough_codec  # noqa: F401

import mixvox
from mixvox.codecs.block import Block, DuplicateChannel
from mixvox.units import bytes_to_bitrate

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"
SPEECH, OTHER_SPEECH = (
    np.resize(soundfile.read(EXAMPLES_DIRECTORY / name)[0], 32000) for name in ("speech.wav", "second-talker.wav")
)
RATE = 16000
LSB = 2.0**-15  # the least significant bit of int16
DITHER = np.random.default_rng(0).integers(-1, 2, len(SPEECH)) * LSB


def encode_signals(*signals, **settings):
    return mixvox.encode(np.stack(signals, axis=1), RATE, **settings)


def quantize_to_16_bits(signal):
    return np.round(signal / LSB) * LSB


@pytest.mark.parametrize(
    ("duplicate", "tolerance"),
    [
        (SPEECH + DITHER, 1.1 * LSB),
        (quantize_to_16_bits(0.3 * SPEECH), LSB),
        (-1e-4 * SPEECH, 1e-11),
        (0.5 * SPEECH, 0),
    ],
    ids=["dithered", "panned", "float", "exact"],
)
@pytest.mark.parametrize("channel_order", [1, -1])
def test_scaled_duplicate_with_rounding_noise_takes_five_bytes(duplicate, tolerance, channel_order):
    signals = [SPEECH, duplicate][::channel_order]
    data = encode_signals(*signals)
    assert len(data) == len(encode_signals(SPEECH)) + 5
    np.testing.assert_allclose(mixvox.decode(data)[0].T, signals, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "signals",
    [
        (SPEECH, SPEECH + 1e-3 * OTHER_SPEECH),
        (SPEECH, SPEECH + 1e-5 * OTHER_SPEECH),
        (SPEECH, SPEECH + quantize_to_16_bits(2 * LSB * OTHER_SPEECH / np.abs(OTHER_SPEECH).max())),
        (SPEECH, SPEECH + 0.002 * np.eye(1, len(SPEECH), 99)[0]),
        (SPEECH, np.roll(SPEECH, 1)),
        (SPEECH, DITHER),
        (1e-5 * SPEECH, 1e-5 * OTHER_SPEECH),
        (1e-3 * SPEECH, 1e-3 * SPEECH + DITHER),
    ],
)
def test_channels_that_differ_beyond_rounding_are_coded_separately_at_any_level(signals):
    np.testing.assert_array_equal(mixvox.decode(encode_signals(*signals))[0].T, np.float32(signals))


@pytest.mark.parametrize(
    ("signals", "expected_bitrates"),
    [
        ((SPEECH, 0.4 * DITHER), (20, 4)),
        ((SPEECH, 0.03 * OTHER_SPEECH), (12, 12)),
        ((SPEECH, 0.03 * OTHER_SPEECH * (np.arange(32000) // 1000 == 16)), (12, 12)),
        ((1e-4 * SPEECH, 3e-6 * OTHER_SPEECH), (12, 12)),
    ],
    ids=["noise floor", "far end", "one word", "both quiet"],
)
def test_only_near_silent_channel_gets_minimum_bitrate(signals, expected_bitrates):
    data = encode_signals(*signals, bitrate=24)
    _, (block,), *_ = parse_file(data)
    actual_bitrates = [bytes_to_bitrate(len(payload), seconds=2) for payload in block.channels]
    assert actual_bitrates == pytest.approx(expected_bitrates, 0.02)
    assert len(data) == pytest.approx(6000, abs=2)


def test_duplicate_gains_count_towards_bitrate():
    assert len(encode_signals(*np.outer([0.1, 0.2, 0.3, 1], SPEECH), bitrate=24)) == pytest.approx(6000, abs=4)


@pytest.mark.parametrize(
    "channels",
    [
        [None, DuplicateChannel(0, np.nan)],
        [None, DuplicateChannel(0, 1.5)],
        [DuplicateChannel(1, 1), DuplicateChannel(0, 1)],
    ],
)
def test_decode_fails_for_invalid_duplicate_channel(channels):
    data = pack_file(build_test_header(MODEL, RATE, channel_count=2, frame_count=100), [Block(0, True, 100, channels)])
    with pytest.raises(mixvox.DamagedError, match="from 0 s"):
        mixvox.decode(data)
