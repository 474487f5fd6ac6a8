"""The training network's agreement with the compiled codec, and the loss, the optimiser and the training loop."""

from pathlib import Path

import numpy as np
import pytest

import mixvox
from mixvox.audio.reader import read_mono
from mixvox.codecs import registry
from mixvox.codecs.adaptive.bitstream.frames import Frames
from mixvox.codecs.adaptive.bitstream.high_band import HighBand
from mixvox.codecs.adaptive.bitstream.slices import SliceStreams
from mixvox.codecs.adaptive.bitstream.syntax import code_frames
from mixvox.codecs.adaptive.encoder.analysis import CoreBandAnalysis
from mixvox.codecs.adaptive.encoder.features import compute_features
from mixvox.codecs.adaptive.encoder.reference_level import measure_speech_rms
from mixvox.codecs.adaptive.model import PackedModel
from mixvox.codecs.adaptive.spec import BIN_COUNT, SLICE_FRAMES
from mixvox.codecs.adaptive.synthesis.random_signs import generate_random_sign
from mixvox.codecs.adaptive.synthesis.synthesizer import Synthesizer
from mixvox.dsp.mdct import compute_signal_imdct, compute_signal_mdct, compute_signal_mdst_magnitude
from mixvox.evaluation.metrics import compute_snr

torch = pytest.importorskip("torch")

from mixvox.training import configurations  # noqa: E402
from mixvox.training.adaptive import (  # noqa: E402
    analysis,
    dataset,
    entropy_model,
    export,
    loss,
    soap,
    stft,
    synthesis,
    trainer,
)

RATE = 16000
SPEECH = read_mono(Path(__file__).parent.parent / "examples" / "speech.wav", RATE)
CLIP = SPEECH[4000:][: (SLICE_FRAMES + 1) * BIN_COUNT] / np.float32(measure_speech_rms(SPEECH, RATE))
SIGNS = np.array([[[generate_random_sign(0, t, n) for n in range(2 * BIN_COUNT)] for t in range(-1, SLICE_FRAMES)]])
BUNDLED_MODEL = registry.shipped_model("adaptive")


def ignore_progress(*progress):
    pass


def create_batch(rate_parameters, bin_count=BIN_COUNT):
    """Return a batch with CLIP alone, and the decoder's random signs. `rate_parameters` are repeated for all frames."""
    clip = dataset.Clip(CLIP, np.resize(rate_parameters, SLICE_FRAMES), bin_count=bin_count)
    return dataset.collate_clips([clip], SIGNS[..., :BIN_COUNT], SIGNS[:, 1:, BIN_COUNT:])


def run_kernels(rate_parameters, bin_count):
    """Return the frames, the number of bits and the decoded hops that the compiled codec gives for CLIP."""
    model, gains = PackedModel(BUNDLED_MODEL), np.ones(SLICE_FRAMES, np.float32)
    band_mask = np.arange(BIN_COUNT) < bin_count
    mdct = compute_signal_mdct(CLIP, BIN_COUNT)[1:-1] * band_mask
    mdst = compute_signal_mdst_magnitude(CLIP, BIN_COUNT)[1:-1] * band_mask
    features = compute_features(mdct, mdst, CLIP, gains, np.arange(SLICE_FRAMES) == 0)
    core_analysis = CoreBandAnalysis(model, mdct, gains, features, np.zeros(SLICE_FRAMES, bool))
    frames = Frames.create_empty(model.widths, bin_count, np.resize(np.int32(rate_parameters), SLICE_FRAMES))
    high_band, streams = HighBand.create_empty(SLICE_FRAMES, bin_count), SliceStreams.create_writer(SLICE_FRAMES, 4000)
    core_analysis.select_latents(frames)
    code_frames(streams, model, frames, high_band, lambda: core_analysis.select_indices(frames))
    hops = Synthesizer(model, bin_count, bin_count).synthesize_frames(frames, high_band, gains, range(SLICE_FRAMES), 0)
    return frames, 8 * len(streams.finish_streams()[0]), hops[1:]


@pytest.mark.parametrize(
    ("rate_parameters", "bin_count"), [(-500, 320), (50, 320), (50, 160), ([0, 0, 90], 220), (640, 320)]
)
def test_kernels_match_network_in_symbols_bits_and_samples(rate_parameters, bin_count):
    frames, actual_bits, actual_hops = run_kernels(rate_parameters, bin_count)
    network = export.load_network(BUNDLED_MODEL).requires_grad_(False)
    batch = create_batch(rate_parameters, bin_count)

    # A value at the edge of a cell may round the other way, so each stage of the network is given the kernels' symbols.
    latents, indices = torch.tensor(frames.latents[None]).float(), torch.tensor(frames.indices.T[:, None])
    unrounded_latents, rounding_parameters = analysis.run_analysis_network(network, batch)
    assert (unrounded_latents - latents).abs().max() < 0.7
    parameters, latent_bits, lag_bits = entropy_model.code_latents(network, latents, batch)
    unrounded_indices = analysis.compute_unrounded_indices(network, batch, parameters, rounding_parameters)
    is_mismatch = (unrounded_indices - indices).abs() > 0.55 + 0.02 * indices.abs()
    assert is_mismatch.float().mean() < 0.01
    flag_bits, index_bits = entropy_model.code_coefficients(network, indices, parameters, batch)
    assert actual_bits == pytest.approx((latent_bits + lag_bits + flag_bits + index_bits).sum().item(), rel=0.015)

    expected_hops = synthesis.synthesize_samples(network, indices, parameters, batch).numpy().reshape(-1, BIN_COUNT)
    if bin_count == BIN_COUNT:
        assert np.quantile([compute_snr(*pair) for pair in zip(expected_hops, actual_hops, strict=True)], 0.1) > 30
    else:
        expected_mdct = compute_signal_mdct(expected_hops.ravel(), BIN_COUNT)[1:-1, :bin_count]
        assert compute_snr(expected_mdct, compute_signal_mdct(actual_hops.ravel(), bin_count)[1:-1]) > 30


def test_stft_gradient_matches_pytorch():
    samples, weights = torch.randn(2, 700, requires_grad=True), torch.randn(2, 2, 19, 48)
    (actual,) = torch.autograd.grad((torch.stack(stft.compute_stft(samples, 96, 32)) * weights).sum(), samples)
    window = torch.hann_window(96) / 6
    reference = torch.stft(samples, 96, 32, window=window, center=False, return_complex=True)[:, :-1].mT
    (expected,) = torch.autograd.grad((torch.stack([reference.real, reference.imag]) * weights).sum(), samples)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_loss_detects_voiced_speech_replaced_by_noise_of_same_power():
    batch, distortion, rng = create_batch(0), loss.Distortion(), np.random.default_rng(0)
    spectrum = np.fft.rfft(CLIP)
    is_high_bin = np.fft.rfftfreq(len(CLIP), 1 / RATE) > 700
    shifted = np.fft.irfft(spectrum * np.where(is_high_bin, 1j, 1))  # still voiced, though no longer the same waveform
    coefficients = compute_signal_mdct(CLIP, 64)
    coefficients[:, 6:] *= rng.choice([-1, 1], coefficients[:, 6:].shape)
    voiced, noisy = (
        distortion(batch, torch.tensor(np.float32(x[None, BIN_COUNT:-BIN_COUNT])))
        for x in (shifted, compute_signal_imdct(coefficients, len(CLIP)))
    )
    assert noisy["periodicity"] > 5 * voiced["periodicity"] and noisy["pitch_pulses"] > 3 * voiced["pitch_pulses"]


def test_fine_tuning_rejects_legacy_model():
    legacy_model = Path(__file__).parent / "golden/0.1/own-adaptive.safetensors"
    with pytest.raises(mixvox.MixvoxError, match="--from shipped"):
        configurations.AdaptiveConfiguration(initial_model=str(legacy_model)).train_model(None)


def test_export_inverts_load():
    for name, array in export.export_model(export.load_network(BUNDLED_MODEL)).arrays.items():
        np.testing.assert_allclose(array, BUNDLED_MODEL.arrays[name], atol=name.endswith("table"), rtol=0)


def test_every_loss_term_is_near_zero_for_identical_signal_and_rises_with_noise():
    batch, distortion = create_batch(0), loss.Distortion()
    noise = torch.randn(batch.samples.shape, generator=torch.Generator().manual_seed(0))
    clean, low_noise, high_noise = (distortion(batch, batch.samples + level * noise) for level in (0, 0.03, 0.3))
    for name in loss.TERM_WEIGHTS:
        assert clean[name].abs() < 0.02 * low_noise[name] < 0.02 * high_noise[name], name


def test_soap_solves_ill_conditioned_regression():
    torch.manual_seed(0)
    inputs = torch.randn(200, 12) * torch.logspace(0, -2, 12) @ torch.linalg.qr(torch.randn(12, 12)).Q
    true_weight, weight = torch.randn(12, 5), torch.zeros(12, 5, requires_grad=True)
    optimizer = soap.Soap([weight], torch.float32)
    for step in range(1, 501):
        weight.grad = None
        (inputs @ (weight - true_weight)).square().mean().backward()
        optimizer.step(step, 0.1 * (1 - step / 500))
    assert (weight - true_weight).norm() < 0.05 * true_weight.norm()


def test_interrupted_run_resumes_to_same_model(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_CHECKPOINT_INTERVAL", 2)
    monkeypatch.setattr(trainer, "_WARM_UP_STEPS", 1)  # otherwise four steps would change no quantised weight

    def run_training(checkpoint, report=ignore_progress, seed=1):
        return trainer.Trainer(seed, 4, BUNDLED_MODEL).train_model([SPEECH], checkpoint, report)

    def interrupt_run(step, *arguments):
        if step == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_training(tmp_path / "run.pt", interrupt_run)
    steps = []
    resumed = run_training(tmp_path / "run.pt", lambda step, *arguments: steps.append(step))
    assert steps == [3, 4]
    assert resumed.hash == run_training(None).hash != BUNDLED_MODEL.hash
    assert compute_snr(SPEECH, mixvox.decode(mixvox.encode(SPEECH, RATE, model=resumed))[0]) > 10
    with pytest.raises(mixvox.MixvoxError, match="other recordings or options"):
        run_training(tmp_path / "run.pt", seed=2)


def test_checkpoint_keeps_its_stored_keys(tmp_path):
    trainer.Trainer(1, 1, BUNDLED_MODEL).train_model([SPEECH], tmp_path / "run.pt", ignore_progress)
    state = torch.load(tmp_path / "run.pt", weights_only=True)
    assert set(state) == {"network", "optimizer", "job", "done"}
    assert state["job"] == [1, 1, BUNDLED_MODEL.hash, False, False, len(SPEECH)]
    assert set(state["network"]) == {f"{name}.weight" for name in BUNDLED_MODEL.arrays if not name.endswith("_table")}
    assert set(state["optimizer"][0]) == {"mean", "variance", "rows", "columns", "left", "right"}
