"""The learned losses, the ripple term and the rate feedback. Whisper has random weights here."""

import numpy as np
import pytest

import mixvox

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from test_adaptive_training import BUNDLED_MODEL, RATE, SPEECH, create_batch, ignore_progress  # noqa: E402

from mixvox.training.adaptive import background_sounds, export, learned_losses, loss, trainer  # noqa: E402
from mixvox.training.adaptive.augmentation import CLIP_LENGTH  # noqa: E402
from mixvox.training.adaptive.discriminator import Discriminator  # noqa: E402
from mixvox.training.adaptive.rate_feedback import RateFeedback  # noqa: E402
from mixvox.training.adaptive.whisper_distance import WhisperDistance  # noqa: E402


@pytest.fixture
def small_whisper(monkeypatch):
    def create_model(name, encoder_layers, decoder_layers, dtype):
        torch.manual_seed(0)
        sizes = {"d_model": 24, "encoder_ffn_dim": 32, "max_source_positions": 100, "init_std": 0.2}
        config = transformers.WhisperConfig(encoder_layers=encoder_layers, decoder_layers=decoder_layers, **sizes)
        return transformers.WhisperModel(config)

    monkeypatch.setattr(transformers.WhisperModel, "from_pretrained", create_model)


def test_whisper_features_match_transformers(small_whisper):
    distance, samples = WhisperDistance(), SPEECH[: 2 * RATE]
    extractor = transformers.WhisperFeatureExtractor(chunk_length=2)
    expected_input = extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    log_mel = distance._compute_log_mel(torch.from_numpy(np.pad(samples, 200, "reflect"))[None] / 0.05)[..., :-1]
    log_mel = log_mel.maximum(log_mel.max() - 8)
    torch.testing.assert_close(log_mel / 4 + 1, expected_input, atol=3e-3, rtol=0)
    actual = distance.encoder.layer_norm(distance._compute_features(log_mel)[-1])
    torch.testing.assert_close(actual, distance.encoder(expected_input).last_hidden_state, atol=1e-2, rtol=0)


def test_whisper_download_failure_raises_error_with_remedy(monkeypatch):
    def fail_download(*arguments, **keywords):
        raise OSError("no connection")

    monkeypatch.setattr(transformers.WhisperModel, "from_pretrained", fail_download)
    with pytest.raises(mixvox.MixvoxError, match=r"cannot download openai/whisper-base.*HF_HOME"):
        WhisperDistance()


def test_discriminator_learns_to_score_noisy_speech_lower():
    torch.manual_seed(0)
    discriminator, original = Discriminator(), create_batch(0).samples[:, :6000]
    optimizer = torch.optim.Adam(discriminator.parameters(), 3e-3)
    for _ in range(25):
        optimizer.zero_grad()
        discriminator(original, original + 0.1 * torch.randn_like(original)).hinge.sum().backward()
        optimizer.step()
    identical, noisy = (discriminator(original, original + level * torch.randn_like(original)) for level in (0, 0.1))
    assert identical.adversarial == identical.feature_matching == 0 and noisy.adversarial > 1 and noisy.hinge < 1


def test_learned_losses_fade_out_as_rate_rises():
    batches = [create_batch(rate_parameter) for rate_parameter in (-100, 110, 230)]
    low, middle, high = (learned_losses.compute_clip_weights(batch).item() for batch in batches)
    assert low == 1 and 0.2 < middle < 0.8 and high == 0


def test_ripple_equals_mean_square_of_comb_and_ignores_tilt():
    batch = create_batch(0)
    noise = np.random.default_rng(0).normal(size=batch.samples.shape[1])
    frequencies_hz = np.fft.rfftfreq(len(noise), 1 / RATE)

    def compute_ripple(gains_db):
        filtered = np.fft.irfft(np.fft.rfft(noise) * 10 ** (gains_db / 20))
        original, decoded = (torch.tensor(x[None], dtype=torch.float32) for x in (noise, filtered))
        return loss.compute_ripple(batch._replace(samples=original), decoded).item()

    assert compute_ripple(np.cos(2 * np.pi * frequencies_hz / 208)) == pytest.approx(0.5, rel=0.2)
    assert compute_ripple(frequencies_hz / 1000) < 0.002


@pytest.mark.parametrize("bit_ratio", [0.8, 1.25])
def test_rate_feedback_opposes_rate_error_only_at_that_rate(bit_ratio):
    feedback = RateFeedback(export.load_network(BUNDLED_MODEL))
    batch, other_batch = create_batch(0), create_batch(250)
    before, other_before = (feedback.compute_rate_factors(x).item() for x in (batch, other_batch))
    feedback.update_offsets(batch, bit_ratio * feedback.reference.encode(batch).bits)
    assert np.sign(feedback.compute_rate_factors(batch).item() - before) == np.sign(bit_ratio - 1)
    assert feedback.compute_rate_factors(other_batch).item() == other_before


def test_background_sounds_have_clip_length_and_about_unit_level():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        laughter = background_sounds.synthesize_laughter(np.float64(SPEECH[:CLIP_LENGTH]), rng)
        for sound in (
            laughter,
            background_sounds.synthesize_typing(rng),
            background_sounds.synthesize_music(rng),
        ):
            assert sound.shape == (CLIP_LENGTH,) and 0.1 < np.abs(sound).max() < 30


def test_run_with_learned_losses_resumes_to_same_model(small_whisper, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_WARM_UP_STEPS", 1)

    def run_training(checkpoint, report=ignore_progress, has_learned_losses=True):
        training = trainer.Trainer(1, 3, BUNDLED_MODEL, learned_losses=has_learned_losses, batch_size=2)
        return training.train_model([SPEECH], checkpoint, report).hash

    def interrupt_run(step, *rest):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_training(tmp_path / "run.pt", interrupt_run)
    assert run_training(tmp_path / "run.pt") == run_training(None) != run_training(None, has_learned_losses=False)
