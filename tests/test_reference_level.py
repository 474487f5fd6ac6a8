"""The encoder's reference level, voice activity and noise floor, on synthetic mixtures with known contents."""

from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage, signal

from mixvox.audio.reader import read_mono
from mixvox.codecs.adaptive.encoder.reference_level import measure_segment_levels, measure_speech_rms
from mixvox.codecs.adaptive.encoder.segments import SEGMENTS_PER_SECOND, apply_opening
from mixvox.dsp.resample import resample_signal
from mixvox.evaluation.test_signals import NOISES, SIGNALS, extract_loudest_segment, scale_to_rms_db, synthesize_whisper

RATE = 16000
SPEECH, SECOND_TALKER = (
    read_mono(Path(__file__).parent.parent / "examples" / name, RATE) for name in ("speech.wav", "second-talker.wav")
)
SPEECH_DB, NOISE_DB = -22, -58
HUM_NAMES = "50 Hz hum", "60 Hz buzz"

every_rate = pytest.mark.parametrize("rate", [8000, 16000, 48000])


def pair_with_sample_rates(names):
    return list(zip(names, cycle([8000, 16000, 48000])))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def synthesize_mixture(noise, rate, rng, speech_times=(), seconds=8):
    """Return the named noise, with 2 s of loud speech that starts at each of `speech_times`, in seconds."""
    samples = scale_to_rms_db(NOISES[noise](seconds * rate, rate, rng), NOISE_DB)
    for start_seconds in speech_times:
        speech = extract_loudest_segment(resample_signal(SPEECH, RATE, rate), 2 * rate)
        add_sound(samples, rate, start_seconds, scale_to_rms_db(speech, SPEECH_DB))
    return samples


def add_sound(samples, rate, start_seconds, sound):
    """Add `sound` to `samples` at `start_seconds`, and return the slice of segments that it covers."""
    samples[round(start_seconds * rate) :][: len(sound)] += sound
    stop_seconds = start_seconds + len(sound) / rate
    return slice(round(start_seconds * SEGMENTS_PER_SECOND), round(stop_seconds * SEGMENTS_PER_SECOND))


def measure_levels_db(samples, rate):
    """Return each segment's reference level in dBFS, its inactivity flag, and its noise floor in dBFS."""
    level, is_inactive, floor, _ = measure_segment_levels(samples.astype(np.float32), rate)
    return 20 * np.log10(level), is_inactive, 20 * np.log10(floor)


@pytest.mark.parametrize("rate", [8000, 11025, 16000, 44100])
def test_single_talker_has_constant_level_and_no_inactive_segment(rate):
    samples = resample_signal(SPEECH, RATE, rate)
    powers = samples[: len(samples) // (rate // 20) * (rate // 20)].reshape(-1, rate // 20).var(axis=1)
    expected = 10 * np.log10(powers[powers > powers.mean() / 100].mean())
    level, is_inactive, _ = measure_levels_db(samples, rate)
    assert level == pytest.approx(expected, abs=0.2)
    assert 20 * np.log10(measure_speech_rms(samples, rate)) == pytest.approx(expected, abs=0.2)
    assert not is_inactive.any()


@every_rate
@pytest.mark.parametrize("noise", [name for name in NOISES if name not in HUM_NAMES])
def test_stationary_noise_is_inactive(noise, rate, rng):
    assert measure_levels_db(synthesize_mixture(noise, rate, rng), rate)[1].all()
    level, is_inactive, _ = measure_levels_db(synthesize_mixture(noise, rate, rng, [0]), rate)
    assert not is_inactive[: round(2.1 * SEGMENTS_PER_SECOND)].any()
    assert is_inactive[round(2.3 * SEGMENTS_PER_SECOND) :].all()
    assert np.ptp(level) == 0


def test_loud_noise_is_active(rng):
    level, is_inactive, _ = measure_levels_db(scale_to_rms_db(rng.normal(size=3 * RATE), -30), RATE)
    assert not is_inactive.any()
    assert level == pytest.approx(-30, abs=0.2)


def test_noise_is_inactive_despite_step_or_drift(rng):
    for gain in (np.repeat([1, 4], 4 * RATE), np.geomspace(1, 2, 8 * RATE)):
        assert measure_levels_db(gain * synthesize_mixture("pink", RATE, rng), RATE)[1].mean() > 0.85


def test_idle_a_law_line_is_inactive(rng):
    assert measure_levels_db(rng.choice([-8, 8], 64000) / 32768, 8000)[1].all()


@every_rate
@pytest.mark.parametrize("noise", HUM_NAMES)
def test_hum_is_active_with_level_25_db_above_it(noise, rate, rng):
    level, is_inactive, _ = measure_levels_db(synthesize_mixture(noise, rate, rng), rate)
    assert not is_inactive.any()
    assert level == pytest.approx(NOISE_DB + 25, abs=1)


# The start times in seconds of the loud speech, and of the faint word.
WORD_POSITIONS = {
    "after": ([0], 5),
    "before": ([6], 3),
    "between": ([0, 3.8], 2.6),
    "alone": ([], 4),
    "first": ([3], 0),
    "last": ([0], 7.4),
}


@pytest.mark.parametrize(("noise", "rate"), pair_with_sample_rates(NOISES))
@pytest.mark.parametrize("kind", ["voiced", "whispered", "short"])
def test_word_at_noise_level_gets_own_level(kind, noise, rate, rng):
    word_length = round((0.2 if kind == "short" else 0.6) * rate)
    word = extract_loudest_segment(resample_signal(SECOND_TALKER, RATE, rate), word_length)
    word = word if kind == "voiced" else synthesize_whisper(word, rate, rng)
    for position, (speech_times, start_seconds) in WORD_POSITIONS.items():
        samples = synthesize_mixture(noise, rate, rng, speech_times)
        segments = add_sound(samples, rate, start_seconds, scale_to_rms_db(word, NOISE_DB + 2))
        level, is_inactive, _ = measure_levels_db(samples, rate)
        assert np.median(level[segments]) < NOISE_DB + 15, position
        inactive_energy = np.square(word) @ is_inactive[segments].repeat(rate // SEGMENTS_PER_SECOND)
        assert inactive_energy < 0.02 * len(word), position


def test_three_talkers_get_separate_levels(rng):
    samples = synthesize_mixture("white", RATE, rng, seconds=9) / 100
    talkspurts = {
        level_db: add_sound(samples, RATE, 3 * index, scale_to_rms_db(SPEECH[: 3 * RATE], level_db))
        for index, level_db in enumerate([-20, -40, -62])
    }
    level = measure_levels_db(samples, RATE)[0]
    for level_db, segments in talkspurts.items():
        assert np.median(level[segments]) == pytest.approx(level_db, abs=3.5)


def test_breath_between_phrases_does_not_change_level(rng):
    samples = synthesize_mixture("pink", RATE, rng, [0, 2.9])
    breath = extract_loudest_segment(NOISES["telephone"](RATE, RATE, rng), RATE // 2)
    add_sound(samples, RATE, 2.3, scale_to_rms_db(breath, SPEECH_DB - 25))
    assert np.ptp(measure_levels_db(samples, RATE)[0]) == 0


@pytest.mark.parametrize(("name", "rate"), pair_with_sample_rates(SIGNALS))
@pytest.mark.parametrize("speech_times", [[], [0]], ids=["alone", "after speech"])
def test_quiet_tone_or_modem_is_active_and_excluded_from_noise_floor(name, speech_times, rate, rng):
    samples = synthesize_mixture("white", rate, rng, speech_times, 10) * (1 if speech_times else 0.1)
    start = 3 if speech_times else 0
    segments = add_sound(samples, rate, start, scale_to_rms_db(SIGNALS[name]((10 - start) * rate, rate, rng), -42))
    level, is_inactive, floor = (values[segments] for values in measure_levels_db(samples, rate))
    assert not is_inactive.any()
    assert np.percentile(level, 90) < -42 + 3
    assert np.median(floor) < -42 - 10


@every_rate
@pytest.mark.parametrize("name", ["offset", "rumble", *HUM_NAMES])
def test_loud_low_frequency_background_does_not_set_level(name, rate, rng):
    speech = scale_to_rms_db(resample_signal(SPEECH, RATE, rate), -50)
    background = np.full(len(speech), 0.5) if name == "offset" else NOISES[name](len(speech), rate, rng) / 100
    level = measure_levels_db(speech + background, rate)[0]
    assert np.median(level) == pytest.approx(measure_levels_db(speech, rate)[0][0], abs=4)


@pytest.mark.parametrize("noise", ["white", "pink", "brown"])
@pytest.mark.parametrize("level_db", [-25, -32, -42])
def test_noise_floor_matches_noise_under_speech(noise, level_db, rng):
    samples = scale_to_rms_db(NOISES[noise](len(SPEECH), RATE, rng), level_db)
    expected = 20 * np.log10(signal.sosfiltfilt(signal.butter(4, 250, "high", fs=RATE, output="sos"), samples).std())
    level, _, floor = measure_levels_db(samples + scale_to_rms_db(SPEECH, SPEECH_DB), RATE)
    assert floor == pytest.approx(expected, abs=3)
    assert np.ptp(level) == 0


@pytest.mark.parametrize("rate", [8000, 11025, 192000])
@pytest.mark.filterwarnings("error")
def test_levels_are_finite_for_any_length_and_signal(rate, rng):
    n = rate // SEGMENTS_PER_SECOND  # the length of a segment
    for length in (1, 2, n - 1, n, n + 1, 10 * n + 1, 11 * n, 45 * n + 7):
        noise, positions = rng.normal(size=length), np.arange(length)
        impulse, late_onset = positions == 0, noise * (positions > length / 2)
        for samples in (noise, noise * 1e-30, 0 * noise, 0 * noise + 0.3, impulse, late_onset):
            for values in measure_levels_db(samples, rate):
                assert values.shape == (-(-length // n),)
                assert np.isfinite(values).all()


@pytest.mark.parametrize("width", [1, 3, 7, 21])
def test_apply_opening_matches_scipy(width, rng):
    values = rng.random(100)
    np.testing.assert_array_equal(apply_opening(values, width), ndimage.grey_opening(values, width, mode="constant"))
