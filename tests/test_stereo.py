"""Tests of joint stereo, of microphone arrays, and of reading chosen channels."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from commands import run_command
from packing import pack_file, parse_file
from reference_decoder import ReferenceDecoder
from reference_stereo_decoder import decode_pair
from scipy import signal

import mixvox
from mixvox.codecs import registry
from mixvox.codecs.adaptive.codec import AdaptiveCodec
from mixvox.codecs.stereo.analysis import analyze_pair
from mixvox.evaluation.metrics import compute_snr

TESTS_DIRECTORY = Path(__file__).parent
RATE = 16000
SPEECH, OTHER_SPEECH = (
    np.resize(soundfile.read(TESTS_DIRECTORY.parent / "examples" / name)[0], 3 * RATE)
    for name in ("speech.wav", "second-talker.wav")
)
IS_FIRST_TURN = np.arange(len(SPEECH)) < 1.51 * RATE


def add_noise(samples, level_db=-70):
    return samples + 10 ** (level_db / 20) * np.random.default_rng(0).normal(size=samples.shape)


def delay_signal(samples, sample_count):
    return np.concatenate([np.zeros(sample_count), samples[: len(samples) - sample_count]])


def create_array(channel_count=4, speech=SPEECH):
    return add_noise(np.stack([delay_signal(speech, 3 * index) for index in range(channel_count)], axis=1), -90)


PANNED_TALKERS = add_noise(
    np.outer(SPEECH * IS_FIRST_TURN, (0.95, 0.3)) + np.outer(OTHER_SPEECH * ~IS_FIRST_TURN, (0.4, 0.9))
)
SCENES = {
    "centre": add_noise(np.outer(SPEECH, (1, 0.9))),
    "inverted": add_noise(np.outer(SPEECH, (-0.7, 1))),
    "panned": PANNED_TALKERS,
    "spaced": add_noise(np.stack([0.8 * delay_signal(SPEECH, 11), SPEECH], axis=1)),
}


def run_round_trip(samples, rate=RATE, **settings):
    return mixvox.decode(mixvox.encode(samples, rate, **settings))[0]


def measure_coherence(first, second, rate=RATE):
    frequencies_hz, coherences = signal.coherence(first, second, rate, nperseg=512)
    return coherences[(frequencies_hz >= 2000) & (frequencies_hz <= min(6000, 0.45 * rate))].mean()


@pytest.mark.parametrize("scene", SCENES)
def test_pair_keeps_direction_and_snr_with_fewer_bits_than_independent_channels(scene):
    samples = SCENES[scene]
    data, independent = mixvox.encode(samples, RATE), [mixvox.encode(channel, RATE) for channel in samples.T]
    decoded = mixvox.decode(data)[0]
    assert len(data) < 0.75 * sum(map(len, independent))
    assert measure_coherence(*decoded.T) == pytest.approx(measure_coherence(*samples.T), abs=0.1)
    for original, actual, independent_data in zip(samples.T, decoded.T, independent, strict=True):
        assert compute_snr(original, actual) > compute_snr(original, mixvox.decode(independent_data)[0]) - 1.5


def test_analysis_finds_each_talkers_angle_and_the_delay():
    header = analyze_pair(*PANNED_TALKERS.T.astype("f4", order="C"), RATE)
    expected_angles = np.arctan2([0.3, 0.9], [0.95, 0.4]) * 512 / np.pi
    np.testing.assert_allclose([header.angles[0], header.angles[-1]], expected_angles, atol=2)
    assert analyze_pair(*SCENES["spaced"].T.astype("f4", order="C"), RATE).delay == -11


def test_parties_of_a_call_decode_as_if_each_were_coded_alone():
    call = add_noise(np.stack([SPEECH * IS_FIRST_TURN, 0.1 * OTHER_SPEECH * ~IS_FIRST_TURN], axis=1), -75)
    np.testing.assert_array_equal(run_round_trip(call), np.stack([run_round_trip(x) for x in call.T], axis=1))


@pytest.mark.parametrize(("frequency_hz", "amplitude"), [(50, 0.2), (1400, 0.1)], ids=["hum", "beep"])
def test_tone_in_both_channels_does_not_leak_a_talker_into_the_idle_channel(frequency_hz, amplitude):
    tone = amplitude * np.sin(2 * np.pi * frequency_hz * np.arange(len(SPEECH)) / RATE)
    call = add_noise(np.stack([SPEECH + tone, tone], axis=1))
    high_pass = signal.butter(12, 2200, "high", fs=RATE, output="sos")
    expected, actual = (
        signal.sosfilt(high_pass, x[:, 1])[RATE // 4 : -RATE // 4].std() for x in (call, run_round_trip(call))
    )
    assert actual < 2 * expected


def test_faint_dtmf_in_one_channel_of_a_pair_is_preserved():
    times = np.arange(len(SPEECH)) / RATE
    digits = 0.005 * (np.sin(2 * np.pi * 770 * times) + np.sin(2 * np.pi * 1336 * times)) * (times % 0.2 < 0.1)
    samples = add_noise(np.stack([SPEECH, 0.7 * SPEECH + digits], axis=1))
    difference = (run_round_trip(samples) @ (-0.7, 1)).reshape(-1, RATE // 5)
    digits = digits.reshape(difference.shape)
    assert (np.vecdot(difference, digits) / np.vecdot(digits, digits)).min() > 0.5


def test_pair_is_detected_after_an_unrelated_channel():
    decoded = run_round_trip(np.column_stack([OTHER_SPEECH, SCENES["centre"]]))
    assert measure_coherence(*decoded.T[1:]) > 0.9 * measure_coherence(*SCENES["centre"].T)


def test_faint_party_keeps_its_snr_while_the_loud_party_leaks_into_its_channel():
    call = np.stack([SPEECH, 0.03 * (OTHER_SPEECH + SPEECH)], axis=1)
    expected_snr = compute_snr(call[:, 1], run_round_trip(call[:, 1]))
    assert compute_snr(call[:, 1], run_round_trip(call)[:, 1]) > expected_snr - 3


def test_clipped_pair_does_not_exceed_its_peak():
    samples = np.clip(np.outer(SPEECH, (12, 7)), -1, 1)
    assert analyze_pair(*samples.T.astype("f4", order="C"), RATE).angles
    assert np.abs(run_round_trip(samples)).max() <= 1.05


def test_digital_silence_in_one_channel_stays_exact():
    samples, gap = SCENES["centre"].copy(), slice(RATE, RATE + RATE // 4)
    samples[gap, 1] = 0
    assert not run_round_trip(samples)[gap, 1].any()


@pytest.mark.parametrize("direction", [(1, 0), (1, -1), (1, 1)])
def test_faint_word_between_centred_phrases_is_preserved_from_any_direction(direction):
    word = np.outer(0.02 * OTHER_SPEECH[RATE // 2 : 3 * RATE // 2], direction)
    phrase, pause = np.outer(SPEECH, (1, 1)), np.zeros((RATE, 2))
    samples = add_noise(np.concatenate([phrase, pause, word, pause, phrase]), -90)
    span = slice(4 * RATE, 5 * RATE)
    assert compute_snr(samples[span], run_round_trip(samples)[span]) > 8


@pytest.mark.parametrize(("rate", "bitrate"), [(6000, 8), (8000, 6), (22050, 20), (44100, 64), (96000, 200)])
@pytest.mark.parametrize("scene", ["panned", "spaced"])
def test_pair_meets_bitrate_and_is_more_accurate_than_independent_channels(scene, rate, bitrate):
    samples = soxr.resample(SCENES[scene], RATE, rate)
    data = mixvox.encode(samples, rate, bitrate=bitrate)
    assert mixvox.info(data).bitrate == pytest.approx(bitrate, rel=0.03)
    independent = np.stack([run_round_trip(channel, rate, bitrate=bitrate / 2) for channel in samples.T], axis=1)
    assert compute_snr(samples, mixvox.decode(data)[0]) > compute_snr(samples, independent) + 1


@pytest.mark.parametrize("frame_count", [1, 15, 639, 640, 641, 961])
def test_short_pair_round_trips(frame_count):
    samples = SCENES["spaced"][RATE : RATE + frame_count]
    assert compute_snr(samples, run_round_trip(samples, quality=10)) > 20


@pytest.mark.parametrize("scene", ["panned", "spaced"])
@pytest.mark.parametrize(("output_rate", "tolerance"), [(16000, 0), (8000, 1e-5)])
def test_range_equals_slice_of_full_decode(scene, output_rate, tolerance):
    data = mixvox.encode(SCENES[scene], RATE, block_seconds=1)
    expected = mixvox.decode(data, sample_rate=output_rate)[0]
    assert compute_snr(soxr.resample(SCENES[scene], RATE, output_rate), expected) > 10
    for start_seconds, stop_seconds in [(0, 0.001), (0.999, 1.001), (1.4, 1.507), (1.507, 3)]:
        start, stop = int(start_seconds * output_rate), int(stop_seconds * output_rate)
        actual = mixvox.decode(data, start, stop, sample_rate=output_rate)[0]
        np.testing.assert_allclose(actual, expected[start:stop], atol=tolerance, rtol=0)


def test_changes_of_angle_and_of_block_cause_no_click():
    times = np.arange(3 * RATE) / RATE
    angles = np.pi / 2 * times / 3
    samples = 0.3 * np.sin(2 * np.pi * 200 * times)[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    assert len(analyze_pair(*samples.T.astype("f4", order="C"), RATE).angles) > 2
    high_pass = signal.butter(8, 3000, "high", fs=RATE, output="sos")
    error = signal.sosfilt(high_pass, run_round_trip(samples, block_seconds=1) - samples, axis=0)
    assert np.abs(error[RATE // 4 : -RATE // 4]).max() < 2e-3


@pytest.mark.parametrize("path", sorted(TESTS_DIRECTORY.glob("golden/*/stereo-*.mxv")), ids=lambda path: path.stem)
def test_reference_decoder_reproduces_golden_files(path):
    expected, rate = soundfile.read(path.with_suffix(".flac"))
    header, (block,), *_ = parse_file(path.read_bytes())
    tensors = registry.find_bundled_model("adaptive", header.model_hash).arrays

    def decode_payload(payload, sample_count):
        return ReferenceDecoder(tensors, rate).decode(payload, sample_count)

    actual = decode_pair(decode_payload, *block.channels, len(expected), rate)
    np.testing.assert_allclose(actual, expected, atol=2 / 32768, rtol=0)


def test_pair_with_no_second_payload_is_corrupt():
    header, (block,), *_ = parse_file(mixvox.encode(SCENES["centre"], RATE))
    with pytest.raises(mixvox.DamagedError) as error_info:
        mixvox.decode(pack_file(header, [block._replace(channels=[block.channels[0], None])]))
    assert "channel 1 has no payload" in str(error_info.value.__cause__)


@pytest.mark.parametrize(("rate", "has_weak_treble"), [(16000, False), (16000, True), (8000, False), (48000, False)])
def test_array_keeps_its_coherence_by_default(rate, has_weak_treble):
    speech = signal.sosfilt(signal.butter(2, 1000, fs=RATE, output="sos"), SPEECH) if has_weak_treble else SPEECH
    samples = soxr.resample(create_array(3, speech), RATE, rate)
    decoded = run_round_trip(samples, rate)
    for pair in ([0, 1], [1, 2], [0, 2]):
        assert measure_coherence(*decoded.T[pair], rate) > 0.9 * measure_coherence(*samples.T[pair], rate)


def test_only_an_array_with_no_requested_rate_gets_more_bits():
    def compute_size_ratio(samples):
        return len(mixvox.encode(samples, RATE)) / len(mixvox.encode(samples, RATE, quality=5))

    assert compute_size_ratio(create_array()) > 3
    assert compute_size_ratio(np.stack([SPEECH, OTHER_SPEECH, SPEECH[::-1]], axis=1)) < 1.01
    assert compute_size_ratio(np.column_stack([SCENES["centre"], SCENES["centre"][::-1]])) < 1.01
    with pytest.raises(mixvox.MixvoxError, match="needs a variable bit rate: got bitrate=30"):
        mixvox.encode(create_array(), RATE, bitrate=30, coherence="keep")


def test_commands_report_and_verify_coherence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("array.wav", create_array(), RATE)
    assert "microphone array" in run_command("encode array.wav")
    run_command("verify array.mxv --against array.wav")

    # These blocks sound the same, and are labelled as coherent, but each channel has its own noise filling.
    assert "microphone array" not in run_command("encode array.wav -q 5 -o incoherent.mxv")
    header, blocks, *_ = parse_file(Path("incoherent.mxv").read_bytes())
    Path("array.mxv").write_bytes(pack_file(header._replace(options=[("coherence", "keep")]), blocks))
    assert "the coherence of channels" in run_command("verify array.mxv --against array.wav", 1)


@pytest.mark.parametrize(
    ("channels", "expected_payload_count"), [([0], 2), ([1], 2), ([2], 1), ([3], 1), ([4], 1), ([5], 0), ([3, 0, 3], 3)]
)
def test_reading_chosen_channels_decodes_only_the_payloads_they_need(channels, expected_payload_count, monkeypatch):
    samples = np.column_stack([PANNED_TALKERS, SPEECH, OTHER_SPEECH, -SPEECH, 0 * SPEECH])
    data = mixvox.encode(samples, RATE, quality=5)
    expected = mixvox.decode(data, 1000, 30000)[0][:, channels].squeeze()
    calls, decode_range = [], AdaptiveCodec.decode_range
    monkeypatch.setattr(AdaptiveCodec, "decode_range", lambda *args: calls.append(args) or decode_range(*args))
    np.testing.assert_array_equal(mixvox.decode(data, 1000, 30000, channels=channels)[0], expected)
    assert len(calls) == expected_payload_count


@pytest.mark.parametrize("codec", ["adaptive", "mlt", "lossless"])
def test_reader_and_blocks_return_chosen_channels_with_any_codec(codec):
    data = mixvox.encode(PANNED_TALKERS, RATE, codec=codec, block_seconds=1)
    expected = mixvox.decode(data, sample_rate=8000)[0][:, 1]
    with mixvox.Reader(data, channels=[1], sample_rate=8000) as reader:
        assert (reader.channels, reader.info.channels) == (1, 2)
        np.testing.assert_allclose(np.concatenate(list(reader.blocks(700))), expected, atol=1e-5)
    chunks = list(mixvox.blocks(data, 700, channels=[1], sample_rate=8000))
    np.testing.assert_allclose(np.concatenate(chunks), expected, atol=1e-5)


@pytest.mark.parametrize("channels", [[], [2], [-1], 1, ["0"]])
def test_read_rejects_invalid_channels(channels):
    with pytest.raises(mixvox.MixvoxError, match="channel"):
        mixvox.decode(mixvox.encode(np.zeros((10, 2)), RATE), channels=channels)
