"""A loud tone, click or ultrasound does not degrade the speech next to it or under it, and is itself preserved."""

from itertools import cycle

import numpy as np
import pytest
from recordings import RATE, SPEECH
from scipy import signal

import mixvox
from mixvox.dsp.resample import resample_signal
from mixvox.evaluation.metrics import compute_snr
from mixvox.evaluation.test_signals import extract_loudest_segment, scale_to_rms_db

SENTENCE = SPEECH[3200:-2400]


def run_round_trip(samples, rate=RATE, **settings):
    """Return the decoded samples and the size of the file."""
    data = mixvox.encode(samples, rate, **settings)
    return mixvox.decode(data)[0], len(data)


def synthesize_tones(frequencies_hz, length, rate):
    return np.sin(2 * np.pi * np.outer(frequencies_hz, np.arange(length) / rate)).mean(axis=0)


def synthesize_noise(cutoff_hz, length, rate):
    spectrum = np.fft.rfft(np.random.default_rng(0).normal(size=length))
    return np.fft.irfft(spectrum * (np.fft.rfftfreq(length, 1 / rate) > cutoff_hz), length)


def compute_core_snr(expected, actual, rate):
    """Return the SNR below 8 kHz. The ends are excluded, because a truncated ultrasound makes a click there."""
    return compute_snr(*(resample_signal(np.float32(x), rate, RATE)[800:-800] for x in (expected, actual)))


INTERFERERS = {
    "line-up tone": lambda rate: synthesize_tones([1000], rate + 77, rate),
    "low tone": lambda rate: synthesize_tones([100], 2 * rate + 77, rate),
    "ring tone": lambda rate: synthesize_tones([440, 480], rate + 77, rate),
    "beep": lambda rate: synthesize_tones([2000], rate // 7, rate),
    "DTMF": lambda rate: np.tile(np.pad(synthesize_tones([697, 1209], rate // 17, rate), (0, rate // 17)), 5),
    "sweep": lambda rate: signal.chirp(np.arange(rate) / rate, 50, 1, 3500, "logarithmic"),
    "chime": lambda rate: synthesize_tones([880], rate, rate) * np.geomspace(1, 0.003, rate),
}


@pytest.mark.parametrize("level_db", [-30, -75])
@pytest.mark.parametrize("split_seconds", [0, 1, 9], ids=["before", "between", "after"])
@pytest.mark.parametrize(("name", "rate"), list(zip(INTERFERERS, cycle([16000, 8000, 48000]))))
def test_encode_keeps_speech_next_to_loud_interferer(name, rate, split_seconds, level_db):
    speech = scale_to_rms_db(resample_signal(SENTENCE, RATE, rate), level_db)
    interferer = 0.7 * INTERFERERS[name](rate)
    start, radius = min(split_seconds * rate, len(speech)), rate // 20
    samples = np.concatenate([speech[:start], interferer, speech[start:]])
    decoded, size = run_round_trip(samples, rate)
    alone, alone_size = run_round_trip(speech, rate)
    is_measured = np.abs(np.arange(len(speech)) - start) > radius  # excludes the frames that overlap the interferer
    decoded_speech = np.delete(decoded, slice(start, start + len(interferer)))
    expected_snr = compute_snr(speech[is_measured], alone[is_measured])
    assert compute_snr(speech[is_measured], decoded_speech[is_measured]) > expected_snr - 2
    assert compute_snr(interferer, decoded[start : start + len(interferer)]) > 15
    assert size < 1.7 * alone_size


@pytest.mark.parametrize("frequency_hz", [3503, 6001])
def test_encode_keeps_speech_under_loud_tone(frequency_hz):
    speech, tone = scale_to_rms_db(SENTENCE, -60), 0.5 * synthesize_tones([frequency_hz], len(SENTENCE), RATE)
    low_pass = signal.butter(8, 2500, fs=RATE, output="sos")
    decoded = run_round_trip(speech + tone)[0] - tone
    assert compute_snr(*(signal.sosfiltfilt(low_pass, x)[1600:-1600] for x in (speech, decoded))) > 10


def test_encode_keeps_short_word_far_below_adjacent_talker():
    word = scale_to_rms_db(extract_loudest_segment(SPEECH, RATE // 2), -70)
    decoded, _ = run_round_trip(np.concatenate([scale_to_rms_db(extract_loudest_segment(SPEECH, 2 * RATE), -18), word]))
    assert compute_snr(word[1600:], decoded[-len(word) :][1600:]) > 8


@pytest.mark.parametrize("settings", [{}, {"bitrate": 12}, {"bitrate": 64}], ids=str)
@pytest.mark.parametrize(
    ("rate", "synthesize", "frequency_hz"),
    [
        (44100, synthesize_noise, 17300),
        (48000, synthesize_noise, 20000),
        (96000, synthesize_noise, 28000),
        (192000, synthesize_noise, 40000),
        (48000, synthesize_tones, 21003),
    ],
)
def test_encode_keeps_speech_under_ultrasound(rate, synthesize, frequency_hz, settings):
    speech = scale_to_rms_db(resample_signal(SENTENCE, RATE, rate), -55)
    ultrasound = scale_to_rms_db(synthesize(frequency_hz, len(speech), rate), -20)
    (alone, alone_size), (decoded, size) = (run_round_trip(x, rate, **settings) for x in (speech, speech + ultrasound))
    assert compute_core_snr(speech, decoded, rate) > compute_core_snr(speech, alone, rate) - 3
    assert size < 1.6 * alone_size
    assert 20 * np.log10(decoded.std()) == pytest.approx(-20, abs=6)  # energies are coded in steps of 6 dB


def test_encode_keeps_waveform_of_ultrasonic_noise_at_quality_10():
    samples = scale_to_rms_db(synthesize_noise(20000, 48000, 48000), -20)
    assert compute_snr(samples, run_round_trip(samples, 48000, quality=10)[0]) > 15


@pytest.mark.parametrize("rate", [8000, 22050, 48000, 192000])
@pytest.mark.parametrize(
    ("spacing_seconds", "amplitudes", "settings"),
    [
        (0.5, [0.9], {}),
        (0.5, [0.9], {"quality": 0}),
        (0.5, [0.9], {"bitrate": 48}),
        (0.013, [-0.5], {}),
        (0.0777, [0.9, 0.02, -0.2], {}),
    ],
)
def test_encode_keeps_amplitude_of_clicks_in_silence(spacing_seconds, amplitudes, settings, rate):
    samples = np.zeros(2 * rate)
    positions = np.arange(101, len(samples), round(spacing_seconds * rate) + 3)
    samples[positions] = np.resize(amplitudes, len(positions))
    decoded, _ = run_round_trip(samples, rate, **settings)
    assert decoded[positions] / samples[positions] == pytest.approx(1, abs=0.3)


def test_encode_leaves_bits_for_speech_when_low_frequency_layer_is_large():
    """The faint talkspurt lowers the layer's step, so without a limit the layer would take most of the bytes."""
    samples = np.concatenate([scale_to_rms_db(SENTENCE, -22), scale_to_rms_db(SENTENCE[:RATE], -65)])
    rumble = signal.sosfilt(
        signal.butter(4, 80, fs=RATE, output="sos"), np.random.default_rng(0).normal(size=len(samples))
    )
    samples += scale_to_rms_db(rumble, -55)
    assert compute_snr(samples, run_round_trip(samples, bitrate=4)[0]) > 3


def run_packet_round_trip(samples, rate):
    """Return the decoded samples and the size of all packets, at quality 5."""
    encoder, decoder = (end(codec="adaptive", sample_rate=rate) for end in (mixvox.PacketEncoder, mixvox.PacketDecoder))
    length = encoder.frame_length
    frames = np.pad(samples, (0, 2 * length - len(samples) % length)).reshape(-1, length)
    packets = [encoder.encode(frame, quality=5) for frame in frames]
    decoded = np.concatenate([decoder.decode(packet) for packet in packets])
    return decoded[encoder.lag :][: len(samples)], sum(map(len, packets))


def test_packet_encoder_keeps_speech_after_loud_tone():
    speech = scale_to_rms_db(SENTENCE[:RATE], -55)
    decoded, _ = run_packet_round_trip(np.concatenate([0.7 * INTERFERERS["line-up tone"](RATE), speech]), RATE)
    expected_snr = compute_snr(speech[1600:], run_packet_round_trip(speech, RATE)[0][1600:])
    assert compute_snr(speech[1600:], decoded[-RATE:][1600:]) > expected_snr - 2


def test_packet_encoder_spends_few_bits_on_ultrasonic_noise():
    speech = scale_to_rms_db(resample_signal(SENTENCE, RATE, 48000), -50)
    noise = scale_to_rms_db(synthesize_noise(20500, len(speech), 48000), -20)
    assert run_packet_round_trip(speech + noise, 48000)[1] < 1.3 * run_packet_round_trip(speech, 48000)[1]
