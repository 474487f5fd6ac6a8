"""Metrics, baseline codecs and the comparison page."""

import base64
import io
import math
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pesq
import pytest
import soundfile
from click.testing import CliRunner

from mixvox import MixvoxError, cli
from mixvox.audio.reader import read_mono
from mixvox.evaluation import baseline_codecs, metrics

EXAMPLE = Path(__file__).parent.parent / "examples" / "speech.wav"
SPEECH = read_mono(EXAMPLE, 8000)
NOISY = SPEECH + np.random.default_rng(0).normal(0, np.sqrt(np.mean(SPEECH**2)) / 10, len(SPEECH))


def test_metrics_match_known_values():
    assert metrics.compute_snr(SPEECH, NOISY) == pytest.approx(20, abs=0.1)
    assert metrics.compute_pesq(SPEECH, NOISY, 8000) == pytest.approx(pesq.pesq(8000, SPEECH, NOISY, "nb"), abs=1e-3)
    assert metrics.compute_raw_pesq(SPEECH, SPEECH) == pytest.approx(4.5, abs=1e-3)
    assert metrics.compute_estoi(SPEECH, SPEECH, 8000) == pytest.approx(1)
    assert metrics.compute_pesq(SPEECH, 0 * SPEECH, 8000) < 1.1


@pytest.mark.parametrize("samples", [np.zeros(16000), SPEECH[9000:9100], SPEECH[:0]])
def test_metrics_are_nan_with_too_little_speech(samples):
    assert math.isnan(metrics.compute_pesq(samples, samples, 8000))
    assert math.isnan(metrics.compute_estoi(samples, samples, 8000))


def test_pesq_handles_more_utterances_than_its_reference_code():
    words = np.tile(np.append(SPEECH[12000:14400], np.zeros(2400)), 70)
    assert metrics.compute_pesq(words, words, 8000) > 4.5


def create_codec_or_skip(codec_class, sample_rate, bitrate):
    try:
        return codec_class(sample_rate, bitrate)
    except MixvoxError as error:
        pytest.skip(str(error))


def test_libopus_error_codes_raise_mixvox_error():
    with pytest.raises(MixvoxError, match="opus_encoder_ctl returned -1"):
        create_codec_or_skip(baseline_codecs.Opus, 8000, 0).encode(SPEECH)
    with pytest.raises(MixvoxError, match="opus_decode returned -4"):  # RFC 6716 forbids a frame count of 0.
        create_codec_or_skip(baseline_codecs.Opus, 8000, 12).decode([b"\x03\x00"], 480)


@pytest.mark.parametrize(
    ("codec_class", "bitrate"),
    [
        (baseline_codecs.Mixvox, 16),
        (baseline_codecs.Opus, 24),
        (baseline_codecs.AmrNb, 12.2),
        (baseline_codecs.AmrWb, 23.85),
    ],
)
def test_measured_codec_returns_aligned_speech_near_requested_bitrate(codec_class, bitrate):
    speech = read_mono(EXAMPLE, 22050)
    decoded, bit_count = create_codec_or_skip(codec_class, 22050, bitrate).run_round_trip(speech)
    assert bit_count / len(speech) * 22.05 == pytest.approx(bitrate, rel=0.15)
    # Opus and AMR high-pass their input, which shifts the phase of the lowest harmonics, so those are excluded.
    passband = np.fft.rfftfreq(len(speech), 1 / 22050) > 800
    cross_correlation = np.fft.irfft(np.fft.rfft(decoded) * np.fft.rfft(speech).conj() * passband)
    assert abs(np.fft.fftshift(cross_correlation).argmax() - len(speech) // 2) <= 2


class ParsedPage(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_page_is_self_contained_and_escapes_file_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "<svg onload=alert(1)> $players &amp;.wav"
    soundfile.write(name, SPEECH, 8000)
    soundfile.write("silence.wav", np.zeros(4000), 8000)
    result = CliRunner().invoke(cli.mixvox, ["compare", ".", "-b", "12"], catch_exceptions=False)
    assert result.exit_code == 0
    page = ParsedPage(Path("report.html").read_text("utf-8"))
    assert name in page.text and "Files with speech: 1." in page.text and "not scored" in page.text
    assert "svg" not in {tag for tag, _ in page.elements}
    assert all(attributes.get("src", "data:").startswith("data:") for _, attributes in page.elements)
    original, coded, *_ = (
        soundfile.read(io.BytesIO(base64.b64decode(attributes["src"].partition(",")[2])))[0]
        for tag, attributes in page.elements
        if tag == "audio"
    )
    assert metrics.compute_snr(SPEECH, original) > 50 > metrics.compute_snr(SPEECH, coded) > 5
