"""The quality and the bit rate of the default codec, on speech and on the other signals in a recording."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import soxr
from scipy import signal

import mixvox
from mixvox.audio.reader import read_mono
from mixvox.dsp.resample import resample_signal
from mixvox.evaluation.metrics import compute_pesq, compute_snr
from mixvox.evaluation.test_signals import NOISES, SIGNALS, extract_loudest_segment, scale_to_rms_db, synthesize_whisper
from mixvox.kernels import dense

RATE = 16000
SPEECH, SECOND_TALKER = (
    read_mono(Path(__file__).parent.parent / "examples" / name, RATE) for name in ("speech.wav", "second-talker.wav")
)
TIMES_SECONDS = np.arange(RATE) / RATE


def run_round_trip(samples, rate=RATE, **settings):
    """Return the decoded samples, and the file's bit rate in kb/s."""
    data = mixvox.encode(samples, rate, **settings)
    decoded, decoded_rate = mixvox.decode(data)
    assert (decoded.shape, decoded_rate) == (samples.shape, rate)
    return decoded, 8 * len(data) * rate / len(samples) / 1000


def measure_round_trip_snr(samples, rate=RATE, **settings):
    return compute_snr(samples, run_round_trip(samples, rate, **settings)[0])


def test_dense_layers_accumulate_products_in_input_order():
    rng = np.random.default_rng(0)
    weight, inputs = rng.normal(size=(38, 44)).astype(np.float32), rng.normal(size=(48, 37)).astype(np.float32)
    expected = np.tile(weight[-1], (48, 1))
    for k in range(37):
        expected += inputs[:, k, None] * weight[k]
    layer, columns = dense.pack_layer(weight), np.empty((44, 48), np.float32)
    np.testing.assert_array_equal(dense.apply_to_concatenation(layer, dense.LINEAR, inputs[:47])[:, :44], expected[:47])
    dense.apply_to_columns(layer, inputs.T.copy(), columns, dense.RELU)
    np.testing.assert_array_equal(columns.T, expected.clip(min=0))


def test_default_codec_is_adaptive_and_independent_of_level():
    assert mixvox.info(mixvox.encode(SPEECH, RATE)).codec == "adaptive"
    (loud, loud_kbps), (quiet, quiet_kbps) = run_round_trip(SPEECH), run_round_trip(SPEECH / 100)
    assert compute_pesq(SPEECH, loud, RATE) > 4.2
    assert loud_kbps < 14
    assert compute_pesq(SPEECH / 100, quiet, RATE) == pytest.approx(compute_pesq(SPEECH, loud, RATE), abs=0.06)
    assert quiet_kbps == pytest.approx(loud_kbps, rel=0.06)


@pytest.mark.parametrize("rate", [8000, 16000, 48000])
def test_bitrate_is_met_and_snr_rises_with_it(rate):
    samples, snrs_db = resample_signal(SPEECH, RATE, rate), []
    for bitrate in (3, 4.5, 7, 12, 24, 40, 64, 128):
        decoded, actual_kbps = run_round_trip(samples, rate, bitrate=bitrate)
        assert actual_kbps == pytest.approx(bitrate, rel=0.03)
        snrs_db.append(compute_snr(samples, decoded))
    assert snrs_db == sorted(snrs_db)
    assert snrs_db[-2] > 35


def test_bitrate_and_snr_rise_with_quality():
    results = [run_round_trip(SPEECH, quality=quality) for quality in range(11)]
    for (lower_quality, lower_kbps), (higher_quality, higher_kbps) in pairwise(results):
        assert higher_kbps > lower_kbps
        assert compute_snr(SPEECH, higher_quality) > compute_snr(SPEECH, lower_quality)


@pytest.mark.parametrize("rate", [8000, 11025, 22050, 39000, 44100, 96000])
def test_output_has_no_delay_at_any_sample_rate(rate):
    samples = resample_signal(SPEECH[:20001], RATE, rate)
    decoded, _ = run_round_trip(samples, rate)
    assert signal.correlate(decoded, samples).argmax() == len(samples) - 1
    assert compute_snr(samples, decoded) > 10


def test_high_band_keeps_its_energy_at_low_bitrate():
    core_band = resample_signal(SPEECH, RATE, 48000)
    high_pass = signal.butter(8, 8000, "high", fs=48000, output="sos")
    high_band_noise = signal.sosfilt(high_pass, np.random.default_rng(0).normal(size=len(core_band)))
    samples = core_band + 0.03 * high_band_noise * np.convolve(np.abs(core_band), np.ones(1000) / 1000, "same")
    decoded, actual_kbps = run_round_trip(samples, 48000)
    expected, actual = (signal.welch(x, 48000, nperseg=48)[1][8:21] for x in (samples, decoded))
    assert np.abs(10 * np.log10(actual / expected)).max() < 2
    assert actual_kbps < run_round_trip(SPEECH)[1] + 2.5


@pytest.mark.parametrize("rate", [8000, 16000, 48000])
def test_tones_are_preserved_at_any_frequency(rate):
    for frequency_hz in (20, 50, *np.linspace(0.013, 0.497, 12) * rate):
        tone = 0.3 * np.sin(2 * np.pi * frequency_hz * np.arange(rate // 2) / rate)
        assert measure_round_trip_snr(tone, rate) > 15, frequency_hz


TEST_SIGNALS = {
    "dtmf": 0.25
    * (TIMES_SECONDS % 0.2 < 0.1)
    * (np.sin(2 * np.pi * 697 * TIMES_SECONDS) + np.sin(2 * np.pi * 1336 * TIMES_SECONDS)),
    "clicks": 0.8 * (np.arange(RATE) % 3001 == 1000),
    "square": np.sign(np.sin(2 * np.pi * 200 * TIMES_SECONDS + 0.1)),
    "sweep": 0.3 * signal.chirp(TIMES_SECONDS, 20, 1, 7900),
    "constant": np.full(RATE, 0.3),
    "faint steady tone": 1e-3 * np.sin(2 * np.pi * 3000 * np.arange(4 * RATE) / RATE),
    "clipped speech": (30 * SPEECH).clip(-1, 1),
    "speech and hum": SPEECH + 0.1 * np.sin(2 * np.pi * 50 * np.arange(len(SPEECH)) / RATE),
}


@pytest.mark.parametrize("name", TEST_SIGNALS)
def test_nonspeech_is_preserved_without_overshoot(name):
    decoded, _ = run_round_trip(TEST_SIGNALS[name])
    assert compute_snr(TEST_SIGNALS[name], decoded) > 12
    assert np.abs(decoded).max() < 1.05 * np.abs(TEST_SIGNALS[name]).max()


def test_dc_offset_does_not_degrade_speech():
    decoded, _ = run_round_trip(SPEECH + 0.4)
    assert compute_snr(SPEECH, decoded - 0.4) > measure_round_trip_snr(SPEECH) - 1.5


@pytest.mark.parametrize("attenuation_db", [20, 40])
def test_quiet_talker_is_preserved_after_loud_talker(attenuation_db):
    quiet = SPEECH * 10 ** (-attenuation_db / 20)
    decoded, _ = run_round_trip(np.concatenate([SECOND_TALKER * SPEECH.std() / SECOND_TALKER.std(), quiet]))
    assert compute_snr(quiet, decoded[len(SECOND_TALKER) :]) > measure_round_trip_snr(SPEECH) - 2


def test_short_quiet_talkspurt_is_preserved():
    word = SECOND_TALKER[1600:12000] * SPEECH.std() / SECOND_TALKER.std() / 30
    decoded, _ = run_round_trip(np.concatenate([SPEECH[:40000], word, SPEECH[8000:]]))
    assert compute_snr(word, decoded[40000:][: len(word)]) > measure_round_trip_snr(word) - 5


@pytest.mark.parametrize("value", [0, 8 / 32768], ids=["zero", "a-law"])
def test_digital_silence_is_exact_and_takes_few_bytes(value):
    samples = np.concatenate([SPEECH, np.full(8 * RATE + 17, value), SECOND_TALKER])
    assert (run_round_trip(samples)[0][len(SPEECH) : -len(SECOND_TALKER)] == value).all()
    no_gap, short_gap = (np.concatenate([SPEECH, np.full(n, value), SECOND_TALKER]) for n in (0, RATE // 10))
    size, no_gap_size, short_gap_size = (len(mixvox.encode(x, RATE)) for x in (samples, no_gap, short_gap))
    # A gap changes the frame alignment of the second talker, which changes the size by about 1%.
    assert size < short_gap_size + 3 and size < 1.04 * no_gap_size


WHITE_NOISE = np.random.default_rng(0).normal(size=30 * RATE)
BACKGROUNDS = {
    "room": signal.lfilter([1], [1, -0.9], WHITE_NOISE),
    "hum": np.sin(2 * np.pi * 50 * np.arange(len(WHITE_NOISE)) / RATE) + 0.2 * WHITE_NOISE,
    "ticks": WHITE_NOISE + 10 * (np.arange(len(WHITE_NOISE)) % 77777 == 0),
}


@pytest.mark.parametrize("name", BACKGROUNDS)
def test_long_inactive_segment_has_low_bitrate_and_keeps_noise_level(name):
    background = BACKGROUNDS[name] / BACKGROUNDS[name].std() * SPEECH.std() / 100
    decoded, actual_kbps = run_round_trip(np.concatenate([SPEECH, background]))
    assert actual_kbps < 0.4 * run_round_trip(SPEECH)[1]
    assert 20 * np.log10(decoded[-20 * RATE :].std() / background.std()) == pytest.approx(0, abs=3)


@pytest.mark.parametrize("is_whispered", [False, True])
def test_word_near_noise_floor_is_preserved_after_loud_talker(is_whispered):
    rng, word = np.random.default_rng(0), extract_loudest_segment(SECOND_TALKER, RATE // 2)
    samples = scale_to_rms_db(NOISES["pink"](8 * RATE, RATE, rng), -55)
    word_span = slice(6 * RATE, 6 * RATE + len(word))
    samples[: len(SPEECH)] += scale_to_rms_db(SPEECH, -22)
    samples[word_span] += scale_to_rms_db(synthesize_whisper(word, RATE, rng) if is_whispered else word, -52)
    assert compute_snr(samples[word_span], run_round_trip(samples)[0][word_span]) > 4


@pytest.mark.parametrize("name", ["V.23", "V.29 QAM"])
def test_quiet_modem_has_snr_of_loud_modem(name):
    loud = scale_to_rms_db(SIGNALS[name](4 * 8000, 8000, np.random.default_rng(0)), -20)
    assert measure_round_trip_snr(loud / 30, 8000) > max(measure_round_trip_snr(loud, 8000) - 1, 10)


def test_faint_speech_in_noise_is_not_coded_as_inactive():
    noisy = (SPEECH + BACKGROUNDS["room"][: len(SPEECH)] / BACKGROUNDS["room"].std() * SPEECH.std() * 0.7) / 100
    assert measure_round_trip_snr(noisy) > 7


@pytest.mark.parametrize("name", ["white", "pink"])
def test_noisy_speech_has_bounded_bitrate_and_keeps_noise_at_quality_9(name):
    noise = NOISES[name](len(SPEECH), RATE, np.random.default_rng(0))
    noisy = SPEECH + noise * SPEECH.std() / noise.std()
    assert run_round_trip(noisy)[1] < 20
    assert measure_round_trip_snr(noisy, quality=9) > 15


@pytest.mark.parametrize(("name", "level_db"), [("rumble", 20), ("hum", 20), ("offset", 40)])
def test_loud_low_frequency_noise_is_preserved_without_degrading_speech(name, level_db):
    noise = {
        "rumble": signal.sosfilt(signal.butter(4, 30, fs=RATE, output="sos"), WHITE_NOISE[: len(SPEECH)]),
        "hum": np.sin(2 * np.pi * 60 * np.arange(len(SPEECH)) / RATE),
        "offset": np.ones(len(SPEECH)),
    }[name]
    speech = SPEECH / 30
    noise *= speech.std() * 10 ** (level_db / 20) / np.sqrt(np.mean(noise**2))
    high_pass = signal.butter(6, 120, "high", fs=RATE, output="sos")
    clean_snr, noisy_snr = (
        compute_snr(*(signal.sosfiltfilt(high_pass, y) for y in (speech, run_round_trip(speech + x)[0] - x)))
        for x in (0, noise)
    )
    assert noisy_snr > clean_snr - 2
    assert compute_snr(noise, run_round_trip(speech + noise)[0] - speech) > level_db + 10


def test_clicks_keep_their_high_band():
    samples = WHITE_NOISE[:96000] / 1e4 + 0.9 * (np.arange(96000) % 16000 == 8000)
    assert measure_round_trip_snr(samples, 48000) > 12


def test_snr_stays_high_when_bitrate_exceeds_need():
    samples = np.zeros(5 * 48000)
    samples[48000:][:4800] = 0.5 * np.sin(2 * np.pi * 0.3 * np.arange(4800))
    assert measure_round_trip_snr(samples, 48000, bitrate=128) > 100


@pytest.mark.parametrize(("rate", "output_rate", "tone_hz"), [(16000, 8000, 6000), (48000, 16000, 10000)])
def test_sound_above_output_bandwidth_causes_no_click_at_block_boundaries(rate, output_rate, tone_hz):
    phases = 2 * np.pi * np.arange(3 * rate) / rate
    samples = 0.3 * np.cos(tone_hz * phases) + 0.02 * np.sin(300 * phases)
    data = mixvox.encode(samples, rate, block_seconds=1, quality=8)
    expected = soxr.resample(mixvox.decode(data)[0], rate, output_rate)
    error = mixvox.decode(data, sample_rate=output_rate)[0] - expected
    assert np.abs(error[output_rate // 2 : -output_rate // 2]).max() < 0.005


@pytest.mark.parametrize("offset", [0.01, 0.1])
def test_dc_offset_causes_no_noise_burst_at_the_end_of_a_recording(offset):
    noise = 3e-4 * np.random.default_rng(0).normal(size=len(SPEECH) + RATE)
    decoded = mixvox.decode(mixvox.encode(np.pad(SPEECH, (0, RATE)) + offset + noise, RATE))[0]
    assert np.diff(decoded[-RATE // 20 :]).std() < 2 * np.diff(noise).std()
