"""Packets of the default codec: exact sizes, level tracking, loss and invalid arguments."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from pesq import pesq
from recordings import RATE, SPEECH
from reference_decoder import ReferenceDecoder

import mixvox
from mixvox.codecs import registry
from mixvox.evaluation.metrics import compute_snr

ROOT = Path(__file__).parents[1]
RNG = np.random.default_rng(0)


class Link:
    """Encodes and decodes whole signals, with a new encoder or decoder for each call."""

    def __init__(self, rate=RATE, frame_ms=40, **keywords):
        self.keywords = {"codec": "adaptive", "sample_rate": rate, "frame_ms": frame_ms, **keywords}
        self.frame_length, self.lag = rate * frame_ms // 1000, rate // 50

    def encode(self, samples, sizes=None, expected_loss=0, **target):
        """Return the packets. `sizes` is one size, or a list that is repeated."""
        encoder = mixvox.PacketEncoder(**self.keywords, expected_loss=expected_loss)
        padding = self.lag + -(len(samples) + self.lag) % self.frame_length
        frames = np.pad(samples, (0, padding)).reshape(-1, self.frame_length)
        return [encoder.encode(*pair, **target) for pair in zip(frames, np.resize(sizes, len(frames)), strict=True)]

    def decode(self, packets, lost_indices=(), use_fec=True):
        """Return the samples, aligned with the encoder's input."""
        decoder = mixvox.PacketDecoder(**self.keywords)
        received = [None if n in lost_indices else packet for n, packet in enumerate(packets)]
        pairs = zip(received, [*received[1:], None], strict=True)
        frames = [decoder.decode(packet, following=following if use_fec else None) for packet, following in pairs]
        return np.concatenate(frames)[self.lag :]


def compute_wideband_pesq(original, decoded):
    return pesq(RATE, original, decoded[: len(original)], "wb")


@pytest.mark.parametrize(("rate", "frame_ms"), [(8000, 20), (16000, 40), (24000, 60), (48000, 20)])
@pytest.mark.parametrize("expected_loss", [0, 0.1])
def test_packets_have_requested_size_and_snr_rises_with_size(rate, frame_ms, expected_loss):
    link, speech = Link(rate, frame_ms), soxr.resample(SPEECH[8000:32000], RATE, rate)
    encoder = mixvox.PacketEncoder(**link.keywords)
    assert (encoder.frame_length, encoder.lag, encoder.sizes[0]) == (link.frame_length, link.lag, frame_ms // 2)
    sizes = [encoder.sizes[0], encoder.sizes[-1], *RNG.choice(encoder.sizes, 7)]
    packets = link.encode(speech, sizes, expected_loss)
    assert [len(packet) for packet in packets] == np.resize(sizes, len(packets)).tolist()
    outputs = [link.decode(link.encode(speech, kbps * frame_ms // 8, expected_loss)) for kbps in (4, 16, 64)]
    snrs_db = [compute_snr(speech, decoded[: len(speech)]) for decoded in outputs]
    assert snrs_db[0] > -1 and np.diff(snrs_db).min() > 5 and snrs_db[-1] > 22


@pytest.mark.parametrize(("rate", "frame_ms", "expected_loss"), [(16000, 40, 0), (8000, 20, 0.1), (24000, 60, 0)])
def test_decoder_matches_reference_decoder(rate, frame_ms, expected_loss):
    link = Link(rate, frame_ms)
    packets = link.encode(soxr.resample(SPEECH[8000:16000], RATE, rate), [70, 40, 150], expected_loss)
    expected = ReferenceDecoder(registry.load_streaming_model().arrays, rate).decode_packets(packets, frame_ms // 20)
    np.testing.assert_allclose(link.decode(packets), expected[link.lag :], atol=1e-4, rtol=0)


@pytest.mark.parametrize("level_db", [-66, -40, -15])
@pytest.mark.parametrize("target", [{"sizes": 80}, {"quality": 5}])
def test_level_tracks_second_talker_after_loud_talker(level_db, target):
    loud_talker = SPEECH / np.abs(SPEECH).max()
    second_talker = (np.tile(SPEECH, 2) / SPEECH.std() * 10 ** (level_db / 20)).clip(-1, 1)
    decoded = Link().decode(Link().encode(np.concatenate([loud_talker, second_talker]), **target))
    assert compute_wideband_pesq(second_talker[len(SPEECH) :], decoded[2 * len(SPEECH) :]) > 4


def test_quality_sets_size_of_speech_packets_and_inactive_packets_are_small():
    noise = RNG.normal(0, 1e-3, 2 * RATE)
    samples = np.concatenate([noise, SPEECH, noise, 0 * noise])
    low_quality, high_quality = (Link().encode(samples, quality=quality) for quality in (2, 7))
    sizes, times_seconds = np.array([len(packet) for packet in high_quality]), np.arange(len(high_quality)) / 25
    assert sizes[50:120].mean() > 1.8 * np.mean([len(packet) for packet in low_quality[50:120]]) > 30
    end = len(samples) / RATE
    for start, stop in ((1, 1.9), (end - 2.8, end - 2.1), (end - 1.5, end)):
        assert sizes[(start < times_seconds) & (times_seconds < stop)].mean() < 9
    decoded = Link().decode(high_quality)
    assert 0.6 < decoded[RATE : 2 * RATE - 999].std() / 1e-3 < 1.5 and np.abs(decoded[-RATE:]).max() < 1e-5


@pytest.mark.parametrize("frequency_hz", [425, 1200, 3000])
def test_faint_tone_is_not_coded_as_inactive(frequency_hz):
    tone = 0.003 * np.sin(2 * np.pi * frequency_hz * np.arange(3 * RATE) / RATE)
    decoded = Link().decode(Link().encode(np.concatenate([SPEECH, tone]), quality=5))
    assert compute_snr(tone[2 * RATE :], decoded[len(SPEECH) :][2 * RATE : 3 * RATE]) > 12


@pytest.mark.parametrize("use_fec", [False, True])
def test_output_is_bit_exact_again_80_ms_after_loss(use_fec):
    link = Link()
    packets = link.encode(SPEECH, [60, 45, 90], expected_loss=0.1)
    changed = np.flatnonzero(link.decode(packets) != link.decode(packets, {30}, use_fec)) + link.lag
    assert 30 * link.frame_length <= changed.min() < changed.max() < 31 * link.frame_length + 4 * link.lag


def test_fec_scores_above_concealment_and_concealment_above_silence():
    link, lost_indices = Link(), range(4, 75, 7)
    packets = link.encode(SPEECH, 80, expected_loss=0.1)
    silenced = link.decode(packets)
    for n in lost_indices:
        silenced[n * link.frame_length - link.lag // 2 :][: link.frame_length] = 0
    concealed, recovered = (link.decode(packets, lost_indices, use_fec) for use_fec in (False, True))
    scores = [compute_wideband_pesq(SPEECH, decoded) for decoded in (silenced, concealed, recovered)]
    assert np.diff(scores).min() > 0.3 and scores[-1] > 3.6


def test_concealment_fades_out_in_long_loss_and_is_silent_for_first_packet():
    decoded = Link().decode(Link().encode(SPEECH, 60), {0, *range(25, 99)})
    assert not decoded[:320].any() and decoded[25 * 640 :].any() and np.abs(decoded[60 * 640 :]).max() < 1e-4


@pytest.mark.parametrize("rate", [8000, 48000])
def test_full_scale_signals_fit_minimum_packet_size(rate):
    link, positions = Link(rate, 20), np.arange(rate // 4)
    noise, square_wave = RNG.uniform(-1, 1, len(positions)), np.sign(np.sin(positions / 9))
    for samples in (noise, square_wave, 1.0 * (positions % 999 == 0), np.full(len(positions), 100.0)):
        packets = link.encode(samples, 10, expected_loss=0.3)
        assert {len(packet) for packet in packets} == {10} and np.abs(link.decode(packets)).max() <= 1


def test_minimum_size_packets_have_audio_and_quality_10_respects_maximum_size():
    assert all(map(any, Link(frame_ms=20).encode(SPEECH, 10)))
    assert max(map(len, Link(48000).encode(RNG.uniform(-1, 1, 9600), quality=10))) in range(500, 641)


def test_packets_have_little_padding_when_level_changes_abruptly():
    gated_speech = SPEECH * np.where(np.arange(len(SPEECH)) // 2500 % 2, 1, 0.003)
    assert min(len(packet.rstrip(b"\0")) for packet in Link().encode(gated_speech, 120)[:-1]) > 0.8 * 120


def test_model_keyword_selects_model():
    link = Link(model=registry.BUNDLED_MODEL_DIRECTORY / "adaptive.safetensors")
    packets = link.encode(SPEECH, 120)
    same_model_snr, default_model_snr = (compute_snr(SPEECH, x.decode(packets)[: len(SPEECH)]) for x in (link, Link()))
    assert same_model_snr > 10 > default_model_snr


@pytest.mark.parametrize(
    ("keywords", "expected_message"),
    [
        ({"sample_rate": 16000}, 'sample_rate must be 8000.*got 16000.*codec="adaptive"'),
        ({"frame_ms": 40}, 'frame_ms must be 20.*got 40.*codec="adaptive"'),
        ({"expected_loss": 0.1}, 'expected_loss=0.1 requires codec="adaptive"'),
        ({"codec": "mlt"}, "'gmm' or 'adaptive'"),
        ({"codec": "adaptive", "sample_rate": 44100}, "8000, 16000, 24000, 48000"),
        ({"codec": "adaptive", "frame_ms": 30}, "20, 40, 60"),
        ({"codec": "adaptive", "expected_loss": 10}, "fraction of the packets"),
        ({"codec": "adaptive", "model": registry.BUNDLED_MODEL_DIRECTORY / "mlt.safetensors"}, "not 'adaptive'"),
        ({"codec": "adaptive", "model": ROOT / "tests/golden/0.1/own-adaptive.safetensors"}, "only decodes"),
    ],
)
def test_constructor_rejects_invalid_keywords(keywords, expected_message):
    with pytest.raises(mixvox.MixvoxError, match=expected_message):
        mixvox.PacketEncoder(**keywords)


@pytest.mark.parametrize(
    ("target", "expected_message"),
    [({}, "either"), ({"size": 40, "quality": 5}, "either"), ({"size": 19}, "20 to 640"), ({"quality": 11}, "0 to 10")],
)
def test_encode_rejects_invalid_size_or_quality(target, expected_message):
    with pytest.raises(mixvox.MixvoxError, match=expected_message):
        mixvox.PacketEncoder(codec="adaptive").encode(np.zeros(640), **target)


def test_call_example_writes_output_of_input_length(tmp_path):
    """The number of late packets depends on the machine's timing, so the quality is not asserted."""
    runpy.run_path(ROOT / "examples" / "call.py")["main"](str(tmp_path / "received.wav"))
    received, rate = soundfile.read(tmp_path / "received.wav")
    assert (rate, len(received)) == (RATE, len(SPEECH)) and received.any()
