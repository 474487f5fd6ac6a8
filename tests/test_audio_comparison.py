"""`compare_audio` accepts the losses of the codecs, and detects audio that was altered in any other way."""

from itertools import cycle

import numpy as np
import pytest
from recordings import RATE, SPEECH

import mixvox
from mixvox.corpus.audio_comparison import AudioStream, Tolerance, compare_audio
from mixvox.dsp.resample import resample_signal
from mixvox.evaluation.test_signals import NOISES, scale_to_rms_db

BACKGROUND_NOISE = np.random.default_rng(0).normal(0, 0.001, (12 * RATE, 2)).astype(np.float32)
# A telephone call of two channels. The first has speech at 0 s and at 9 s, and the second at 4 s.
CALL = BACKGROUND_NOISE.copy()
for start, channel, speech in ((0, 0, SPEECH), (4 * RATE, 1, SPEECH[::-1]), (9 * RATE, 0, SPEECH)):
    CALL[start : start + len(speech), channel] += speech


def find_difference(original, decoded, info, original_chunk_count=1):
    """Return the description of the difference, or None. The two streams are split into chunks differently."""
    reference_stream = AudioStream(RATE, original.shape[1], np.array_split(original, original_chunk_count))
    decoded_stream = AudioStream(RATE, decoded.shape[1], np.array_split(decoded, 7))
    return compare_audio(reference_stream, decoded_stream, Tolerance.from_info(info)).difference


@pytest.fixture(scope="module")
def decoded_call():
    """The decoded samples of CALL, and the `Info` of its encoding."""
    data = mixvox.encode(CALL, RATE)
    return mixvox.decode(data)[0], mixvox.info(data)


def test_compare_passes_when_default_codec_replaces_noise_in_pauses(decoded_call):
    decoded, info = decoded_call
    pause = slice(5 * RATE, 7 * RATE), 0
    assert np.corrcoef(CALL[pause], decoded[pause])[0, 1] < 0.5
    assert find_difference(np.tile(CALL, (3, 1)), np.tile(decoded, (3, 1)), info, original_chunk_count=100) is None


@pytest.mark.parametrize("settings", [{"quality": 1}, {"codec": "gmm"}, {"codec": "mlt"}])
def test_compare_passes_for_low_quality_and_paper_codecs(settings):
    data = mixvox.encode(SPEECH, RATE, **settings)
    assert find_difference(SPEECH[:, None], mixvox.decode(data)[0][:, None], mixvox.info(data)) is None


@pytest.mark.parametrize(
    ("start", "channel", "alter_samples"),
    [
        (9.7, 0, np.zeros_like),
        (1.3, 1, np.zeros_like),  # in a pause
        (9.7, 0, lambda x: np.roll(x, RATE // 100)),
        (4.9, 1, lambda x: np.roll(x, RATE // 5)),
        (0.4, 0, lambda x: np.roll(x, -RATE)),
        (4.9, 1, lambda x: x / 4),
    ],
)
def test_compare_reports_time_and_channel_of_one_altered_second(start, channel, alter_samples, decoded_call):
    decoded, info = decoded_call[0].copy(), decoded_call[1]
    second = slice(round(start * RATE), round((start + 1) * RATE))
    decoded[second, channel] = alter_samples(decoded[:, channel])[second]
    seconds, _, position = find_difference(CALL, decoded, info).removeprefix("its sound differs at ").partition(" s ")
    assert start - 0.5 <= float(seconds) <= start + 1 and position == f"in channel {channel + 1}"


def test_compare_fails_when_channel_order_length_or_channel_count_differs(decoded_call):
    decoded, info = decoded_call
    assert "sound differs" in find_difference(CALL, decoded[:, ::-1], info)
    assert "length differs" in find_difference(CALL, decoded[:-1], info)
    assert "channel count differs" in find_difference(CALL, decoded[:, :1], info)


def compute_score(original, coded_samples, rate, **settings):
    """Return the score of `original` against the encoding of `coded_samples`."""
    data = mixvox.encode(coded_samples, rate, **settings)
    streams = (AudioStream(rate, 1, [np.float32(samples)[:, None]]) for samples in (original, mixvox.decode(data)[0]))
    return compare_audio(*streams, Tolerance.from_info(mixvox.info(data))).score


def synthesize_tones(frequencies_hz, seconds, rate):
    return np.sin(2 * np.pi * np.outer(frequencies_hz, np.arange(round(seconds * rate)) / rate)).sum(axis=0)


# The frequencies in Hz of DTMF digits in adjacent rows, and in adjacent columns, of the keypad.
DTMF_DIGIT_PAIRS = [
    ((697, 1336), (770, 1336)),
    ((852, 1209), (770, 1209)),
    ((852, 1633), (941, 1633)),
    ((697, 1209), (697, 1336)),
    ((770, 1477), (770, 1336)),
    ((941, 1477), (941, 1633)),
]


@pytest.mark.parametrize("speech_gain", [0, 1], ids=["alone", "over speech"])
@pytest.mark.parametrize(("digits", "rate"), list(zip(DTMF_DIGIT_PAIRS, cycle([8000, 16000, 44100]))))
def test_compare_fails_when_dtmf_digit_differs(digits, rate, speech_gain):
    background = speech_gain * scale_to_rms_db(resample_signal(SPEECH, RATE, rate), -26)
    background += np.random.default_rng(0).normal(0, 1e-3, len(background))
    start = round((1 + digits[0][0] / 1e4) * rate)  # varies the alignment with the analysis frames
    samples_with_digit, samples_with_other_digit = background.copy(), background.copy()
    for samples, frequencies_hz in zip((samples_with_digit, samples_with_other_digit), digits, strict=True):
        tones = 0.1 * synthesize_tones(frequencies_hz, 0.04, rate)
        samples[start : start + len(tones)] += tones
    assert compute_score(samples_with_digit, samples_with_digit, rate) < 1
    assert compute_score(samples_with_other_digit, samples_with_digit, rate) > 1


# Each function adds a signal at about −12 dBFS before, after or over its argument.
LOUD_SCENES = {
    "after a tone": lambda x: np.concatenate([0.35 * synthesize_tones([1000], 1.01, RATE), x]),
    "before a talker": lambda x: np.concatenate([x, scale_to_rms_db(SPEECH[8000:24000], -18)]),
    "under a high tone": lambda x: x + 0.35 * synthesize_tones([5003], len(x) / RATE, RATE),
    "under a low tone": lambda x: x + 0.35 * synthesize_tones([1003], len(x) / RATE, RATE),
}


@pytest.mark.parametrize("level_db", [-58, -72])
@pytest.mark.parametrize("scene", LOUD_SCENES)
def test_compare_fails_when_quiet_speech_beside_loud_sound_is_lost(scene, level_db):
    speech, create_scene = scale_to_rms_db(SPEECH[4000:28000], level_db), LOUD_SCENES[scene]
    noise = scale_to_rms_db(NOISES["pink"](len(speech), RATE, np.random.default_rng(0)), level_db)
    assert compute_score(create_scene(speech), create_scene(speech), RATE) < 1
    for replacement in (0 * speech, noise):
        assert compute_score(create_scene(speech), create_scene(replacement), RATE) > 1


@pytest.mark.parametrize("quality", [0, 5])
@pytest.mark.parametrize("name", NOISES)
def test_compare_passes_when_background_is_coded_as_other_noise(name, quality):
    samples = scale_to_rms_db(NOISES[name](6 * RATE, RATE, np.random.default_rng(0)), -50)
    samples[: len(SPEECH)] += scale_to_rms_db(SPEECH, -22)
    assert compute_score(samples, samples, RATE, quality=quality) < 1


def test_compare_passes_when_quiet_harmonic_residue_in_pause_is_coded_as_noise():
    residue = scale_to_rms_db(SPEECH[8000:24000], -88)
    noise = scale_to_rms_db(NOISES["pink"](len(residue), RATE, np.random.default_rng(0)), -88)
    original, coded = (np.concatenate([scale_to_rms_db(SPEECH, -28), pause]) for pause in (residue, noise))
    assert compute_score(original, coded, RATE) < 1


@pytest.mark.parametrize(
    ("rate", "frequency_hz", "settings"),
    [(1000, 110, {}), (8000, 3700, {}), (48000, 21400, {"bitrate": 12}), (16000, 6400, {"codec": "gmm"})],
)
def test_compare_passes_when_tone_is_outside_compared_bands(rate, frequency_hz, settings):
    samples = scale_to_rms_db(resample_signal(SPEECH, RATE, rate), -45)
    samples += 0.2 * synthesize_tones([frequency_hz], 4, rate)[: len(samples)]
    assert compute_score(samples, samples, rate, **settings) < 1
