"""Spectral amplitude warping (SAW), and the codecs `gmm` and `ar-gmm` that use it."""

import math
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import ndtri

import mixvox
from mixvox.codecs.base import RateTarget
from mixvox.codecs.papers.gmm import GmmSettings
from mixvox.codecs.registry import load_mono_codec, shipped_model
from mixvox.dsp.amplitude_warping import Warping, warp_spectrum, warp_with_correction
from mixvox.evaluation.metrics import compute_raw_pesq, compute_snr
from mixvox.models.file import ModelFile

for_both_codecs = pytest.mark.parametrize("codec", ["gmm", "ar-gmm"])


@pytest.fixture(scope="module")
def speech():
    samples, rate = soundfile.read(Path(__file__).parents[1] / "examples/speech.wav", dtype="float32")
    return soxr.resample(samples, rate, 8000)


def run_round_trip(samples, codec, bitrate):
    return mixvox.decode(mixvox.encode(samples, 8000, codec=codec, bitrate=bitrate))[0]


def compute_reference_warp(samples, exponent, tilt=0, contrast=0):
    """Follow the section "Undoing SAW" of docs/formats/gmm.md, with one FFT for each frame."""
    time = np.arange(256) + 0.5
    frames = sliding_window_view(np.pad(samples.astype(float), (128, 128 + -len(samples) % 32)), 256)[::32]
    spectra = np.fft.rfft(frames * np.minimum(1, np.minimum(time, 256 - time) / 96), norm="ortho")
    spectra *= (np.abs(spectra) + 1e-20) ** (exponent - 1)
    power = np.abs(spectra) ** 2 + 1e-30
    power[:, 0] = power[:, -1] = power[:, 0] + power[:, -1]
    spectra *= np.sqrt(
        power**contrast * power[:, 1:].sum(1)[:, None] / (power[:, 1:] ** (1 + contrast)).sum(1)[:, None]
    )
    spectra *= np.exp(tilt * np.cos(np.linspace(0, np.pi, 129)))
    centres = np.fft.irfft(spectra, norm="ortho")[:, 96:160] * np.sin(np.pi * time[:64] / 64) ** 2
    return (centres[:-1, 32:] + centres[1:, :32]).ravel()[: len(samples)]


@pytest.mark.parametrize("warping", [(0.5,), (2,), (0.7, 0.2), (2, -0.4, 0.12)])
@pytest.mark.parametrize("length", [1, 4096, 9001])
def test_warp_spectrum_matches_fft_reference(speech, warping, length):
    samples = speech[5000 : 5000 + length]
    assert compute_snr(compute_reference_warp(samples, *warping), warp_spectrum(samples, *warping)) > 80


def test_warp_correction_raises_round_trip_snr(speech):
    assert 16 < compute_snr(speech, warp_spectrum(warp_spectrum(speech, 0.5), 2)) < 24
    for exponent, min_snr in [(0.5, 29), (0.7, 50)]:
        warping = Warping(exponent, 0.2)
        restored = warp_spectrum(warp_with_correction(speech, warping), *warping.get_inverse())
        assert compute_snr(speech, restored) > min_snr


def compute_reference_cell_counts(variances, index_count):
    """Follow the section "Cell counts" of docs/formats/gmm.md, for a component that has `index_count` indices."""

    def compute_counts(water_level):
        return np.clip(np.sqrt(variances) / water_level - 0.6, 1, 2**31).astype(int)

    high, low = np.sqrt(variances.max()) * np.array([1, 2.0**-128])
    for _ in range(48):
        middle = math.sqrt(low) * math.sqrt(high)
        high, low = (middle, low) if math.prod(compute_counts(middle).tolist()) <= index_count else (high, middle)
        if compute_counts(low).sum() - compute_counts(high).sum() <= 1:
            break
    n = compute_counts(high)
    for _ in range(2 * len(n) + 32):
        increased = n + 1 + n // 64
        fits = math.prod(n.tolist()) * increased.astype(object) <= index_count * n.astype(object)
        if not fits.any():
            break
        best = np.argmax(fits * variances * (n + 1.36) * (n + 0.5) / (n * (n + 1.72) * (n + 1) * (n + 2.72)))
        n[best] = increased[best]
    return n


@pytest.mark.parametrize(("bitrate", "exponent", "contrast"), [(8, 0.5, 0.12), (13.7, 0.5, 0.0773), (48, 0.68, 0)])
def test_decoder_matches_reference_written_from_format_page(speech, bitrate, exponent, contrast):
    codec, samples = load_mono_codec(shipped_model("gmm")), speech[4000:7200]
    payload = codec.encode(samples, 8000, RateTarget(bitrate=bitrate))
    mixture, width, count = codec.mixture, codec.model.settings["width"], len(samples) // 32
    stream, (bits, remainder) = int.from_bytes(payload[4:], "little"), divmod(8 * len(payload[4:]), count)
    # The 64 components share the indices equally, and the gain takes 5 bits.
    cell_counts_by_size = {
        size: [compute_reference_cell_counts(row, 2 ** (size - 5) // 64) for row in mixture.variances]
        for size in (bits, bits + 1)
    }
    vectors = []
    for size in [bits + 1] * remainder + [bits] * (count - remainder):
        stream, field = divmod(stream, 2**size)
        (index, gain_index), m = divmod(field, 32), 0
        while index >= (codebook_size := np.prod(cell_counts_by_size[size][m], dtype=object)):
            index, m = index - codebook_size, m + 1
        cell_counts = cell_counts_by_size[size][m]
        cells = (index // np.cumprod([1, *cell_counts[:-1].tolist()], dtype=object) % cell_counts).astype(int)
        tapered_width = width * (cell_counts + 2) / (cell_counts + 4)
        values = np.sqrt(mixture.variances[m]) * tapered_width * ndtri((cells + 0.5) / cell_counts)
        shape, step = mixture.means[m] + values @ mixture.bases[m], 2 ** (exponent / 2)
        norm = np.sqrt(np.mean(shape**2))
        shape *= np.clip(norm, step**-0.5, step**0.5) / norm if gain_index > 1 else gain_index
        vectors.append(shape * step ** (gain_index - 31))
    level = np.frombuffer(payload[:4], "<f4")
    expected = level * compute_reference_warp(np.concatenate(vectors), 1 / exponent, -0.2 / exponent, contrast)
    assert compute_snr(expected, codec.decode(payload, len(samples), 8000)) > 70


@pytest.mark.parametrize(("codec", "min_scores"), [("gmm", [2.85, 3.9, 4.25]), ("ar-gmm", [2.6, 3.75, 4.2])])
def test_bundled_models_reach_minimum_pesq(speech, codec, min_scores):
    for bitrate, min_score in zip([8, 16, 24], min_scores, strict=True):
        assert compute_raw_pesq(speech, run_round_trip(speech, codec, bitrate)) > min_score


@for_both_codecs
def test_snr_increases_with_bitrate(speech, codec):
    snrs = [compute_snr(speech, run_round_trip(speech, codec, bitrate)) for bitrate in range(4, 65, 4)]
    assert np.diff(snrs).min() > 1.5
    assert snrs[-1] > 48


@for_both_codecs
@pytest.mark.parametrize("bitrate", [4, 13.7, 16, 63.99])
def test_payload_size_is_bit_budget_plus_level_field(speech, codec, bitrate):
    payload = load_mono_codec(shipped_model(codec)).encode(speech[:16000], 8000, RateTarget(bitrate=bitrate))
    assert len(payload) == 4 + np.ceil(round(2000 * bitrate) / 8)


@for_both_codecs
def test_snr_is_independent_of_input_level(speech, codec):
    snrs = [
        compute_snr(speech, run_round_trip(speech * scale, codec, 16).astype(float) / scale)
        for scale in (1e-30, 0.01, 1, 90)
    ]
    assert np.ptp(snrs) < 0.2


def test_quiet_speech_after_loud_speech_keeps_its_snr_and_silence_stays_zero(speech):
    decoded = run_round_trip(np.concatenate([speech, np.zeros(2000, np.float32), speech / 100]), "gmm", 16)
    assert compute_snr(speech / 100, decoded[-len(speech) :]) > compute_snr(speech, decoded[: len(speech)]) - 1
    assert not decoded[len(speech) + 600 : len(speech) + 1400].any()


TIME = np.arange(4000)
SIGNALS = {
    "tone": np.sin(0.9 * TIME),
    "hum": np.sin(2 * np.pi * 50 / 8000 * TIME),
    "top of the band": np.sin(3.0 * TIME),
    "offset": np.ones(4000),
    "clicks": 1.0 * (TIME % 700 == 300),
    "square": np.sign(np.sin(0.1 * TIME)),
    "noise": np.random.default_rng(0).uniform(-1, 1, 4000),
}


@for_both_codecs
@pytest.mark.parametrize("name", SIGNALS)
def test_non_speech_signals_reach_minimum_snr(codec, name):
    assert compute_snr(SIGNALS[name], run_round_trip(SIGNALS[name], codec, 16)) > 4
    assert compute_snr(SIGNALS[name], run_round_trip(SIGNALS[name], codec, 64)) > 20


@for_both_codecs
@pytest.mark.parametrize(
    "payload", [b"", bytes(4 + 63), bytes(4 + 1025), b"\xff" * 200, np.float32(-1).tobytes() + bytes(200)]
)
def test_decode_raises_damaged_error_for_invalid_size_or_level(codec, payload):
    with pytest.raises(mixvox.DamagedError):
        load_mono_codec(shipped_model(codec)).decode(payload, 1024, 8000)


@pytest.mark.parametrize(
    "change", [{"dimension": 33}, {"sample_rate": 8000.0}, {"saw": 1}, {"allocation": []}, {"width": 0}]
)
def test_model_with_invalid_setting_is_rejected_by_name(change):
    model = shipped_model("ar-gmm")
    with pytest.raises(mixvox.MixvoxError, match=next(iter(change))):
        load_mono_codec(ModelFile.from_arrays(model.kind, model.arrays, **(model.settings | change)))


def test_settings_map_to_and_from_their_stored_names():
    stored = {"sample_rate": 16000, "dimension": 64, "saw": False, "shape_gain": True, "allocation": "high-rate"}
    stored |= {"width": 2.5}
    settings = GmmSettings(16000, 64, saw=False, shape_gain=True, allocation="high-rate", compander_width=2.5)
    assert settings.to_stored_settings() == stored
    assert GmmSettings.from_model(ModelFile.from_arrays("gmm", shipped_model("gmm").arrays, **stored)) == settings
