"""Ozerov and Kleijn's codecs, `ar-klt` and `mlt`, and the linear algebra and quantisers that they use."""

from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.linalg import toeplitz
from scipy.signal import lfilter
from scipy.stats import norm

import mixvox
from mixvox import cli
from mixvox.audio.reader import read_mono
from mixvox.codecs.papers import ar_klt
from mixvox.dsp import line_spectra, linear_prediction
from mixvox.dsp.eigen import decompose_symmetric
from mixvox.evaluation.metrics import compute_snr
from mixvox.quantizers import rate_distortion, resolution

EXAMPLES = Path(__file__).parent.parent / "examples"
SPEECH = read_mono(EXAMPLES / "speech.wav", 8000)
for_both_codecs = pytest.mark.parametrize("codec", ["ar-klt", "mlt"])
for_both_constraints = pytest.mark.parametrize("constraint", ["entropy", "resolution"])


def compute_round_trip_snr(samples, **settings):
    return compute_snr(samples, mixvox.decode(mixvox.encode(samples, 8000, **settings))[0])


def test_symmetric_decomposition_matches_lapack():
    noise = np.random.default_rng(0).normal(size=(20, 20))
    degenerate = [
        np.eye(20),
        np.zeros((20, 20)),
        np.ones((20, 20)),
        np.eye(20)[::-1],
        toeplitz(0.9999 ** np.arange(20)),
    ]
    matrices = np.array([noise + noise.T, *degenerate] * 7)  # more than one SIMD batch
    values = decompose_symmetric(bases := matrices.copy())
    for matrix, batched_eigenvalues in zip(matrices, values, strict=True):
        np.testing.assert_array_equal(decompose_symmetric(matrix[None].copy())[0], batched_eigenvalues)
    np.testing.assert_allclose(np.sort(values), np.linalg.eigvalsh(matrices), atol=1e-12)
    np.testing.assert_allclose(bases @ bases.mT - np.eye(20), 0, atol=1e-13)
    np.testing.assert_allclose(bases.mT @ (values[:, :, None] * bases), matrices, atol=1e-12)


def test_lsf_match_their_definition_and_convert_to_the_models_autocorrelation():
    poles = np.array([0.98, 0.9, 0.95, 0.5, 0.8]) * np.exp(1j * np.array([0.2, 0.7, 1.5, 2.1, 2.9]))
    taps = np.poly([*poles, *poles.conj()]).real
    padded = np.append(taps, 0)
    angles = np.angle([*np.roots(padded + padded[::-1]), *np.roots(padded - padded[::-1])])
    frequencies = linear_prediction.convert_filters_to_lsf(taps[None])
    np.testing.assert_allclose(2 * np.pi * frequencies[0], np.sort(angles[(angles > 0.01) & (angles < 3.13)]))
    response = lfilter([1], taps, np.eye(1, 3000)[0])
    expected = np.correlate(response, response, "full")[2999:3039] / (response @ response)
    np.testing.assert_allclose(line_spectra.convert_lsf_to_autocorrelation(frequencies, 40)[0], expected, atol=1e-9)


def test_autocorrelation_is_bounded_for_arbitrary_lsf():
    frequencies = np.vstack([np.random.default_rng(0).uniform(0, 0.5, (50, 10)), np.zeros(10), np.full(10, 0.1)])
    assert np.abs(line_spectra.convert_lsf_to_autocorrelation(frequencies, 40)).max() < 1.001


def test_klt_diagonalizes_the_ar_covariance():
    correlations = line_spectra.convert_lsf_to_autocorrelation(ar_klt.estimate_block_lsf(SPEECH)[60:61], 40)
    transform = ar_klt._KarhunenLoeveTransform(correlations.repeat(40, axis=0))
    columns = transform.compute_coefficients(np.eye(40).ravel())
    np.testing.assert_allclose(columns * transform.unit_variances[0] @ columns.T, toeplitz(correlations[0]), atol=1e-11)
    np.testing.assert_allclose(transform.reconstruct_samples(columns, 1600), np.eye(40).ravel(), atol=1e-12)


def test_constrained_resolution_matches_equations_1_to_3_and_7():
    rng, unit_variances = np.random.default_rng(0), 4.0 ** np.array([[2, 1, -1, -2]])
    gains = rng.uniform(1, 2, 20_000)
    deviations = gains[:, None] * np.sqrt(unit_variances)
    values = rng.normal(size=deviations.shape) * deviations * 0.8
    data = resolution.encode(values, unit_variances, gains, 48)
    assert len(data) == 6 * len(values)
    error = np.mean((resolution.decode(data, unit_variances, gains, 48) - values) ** 2)
    cell_counts = 2**12 * np.sqrt(unit_variances)
    cells = np.floor(norm.cdf(values / deviations / 3**0.5) * cell_counts)
    expected = norm.ppf((cells + 0.5) / cell_counts) * 3**0.5 * deviations
    assert error == pytest.approx(np.mean((expected - values) ** 2), rel=0.02)
    intercept = rate_distortion.compute_resolution_intercept(values, deviations**2)
    assert error == pytest.approx(rate_distortion.predict_distortion(12, intercept), rel=0.02)


@for_both_codecs
@for_both_constraints
def test_files_meet_the_bitrate_and_gain_6_db_per_bit(codec, constraint):
    snrs = []
    for bitrate in (4, 16, 64, 96):
        data = mixvox.encode(SPEECH, 8000, codec=codec, bitrate=bitrate, constraint=constraint)
        assert bitrate - 0.25 < 64 * len(data) / len(SPEECH) <= bitrate
        snrs.append(compute_snr(SPEECH, mixvox.decode(data)[0]))
    assert snrs == sorted(snrs)
    assert snrs[3] - snrs[2] == pytest.approx(24.1, abs=0.6)


@pytest.mark.parametrize(("codec", "min_gain_db"), [("ar-klt", 0.1), ("mlt", 10)])
def test_default_criterion_is_the_best_for_each_constraint(codec, min_gain_db):
    def compute_snrs(constraint):
        choices = [{}, {"criterion": "ml"}, {"criterion": "cr-mdl"}]
        return [
            compute_round_trip_snr(SPEECH, codec=codec, bitrate=128, constraint=constraint, **choice)
            for choice in choices
        ]

    default, ml, cr_mdl = compute_snrs("resolution")
    assert default == cr_mdl > ml + min_gain_db
    default, ml, cr_mdl = compute_snrs("entropy")
    assert 0 <= default - ml < (ml - cr_mdl) / 2  # Storing an explicit option uses a few bytes of the budget.


@for_both_codecs
@for_both_constraints
def test_tones_steps_and_silence_round_trip_at_any_level(codec, constraint):
    time = np.arange(4000)
    signal = np.concatenate([np.sin(time), np.zeros(4000), np.ones(4000), (-1.0) ** time, time % 500 == 0]) / 2
    for level in (1, 1e-20):
        decoded, _ = mixvox.decode(mixvox.encode(level * signal, 8000, codec=codec, bitrate=96, constraint=constraint))
        assert compute_snr(level * signal, decoded) > 30
        assert not decoded[4200:7800].any()


@for_both_codecs
def test_model_trained_on_the_recording_has_higher_snr_than_bundled_model(codec, tmp_path):
    model_path = tmp_path / "model"
    arguments = ["train", str(EXAMPLES / "speech.wav"), "--codec", codec, "-o", str(model_path)]
    assert CliRunner().invoke(cli.mixvox, arguments).exit_code == 0
    decoded, _ = mixvox.decode(mixvox.encode(SPEECH, 8000, model=model_path, embed_model=False), model=model_path)
    assert compute_snr(SPEECH, decoded) > compute_round_trip_snr(SPEECH, codec=codec)
