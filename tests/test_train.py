"""`mixvox train`, for the papers' codecs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

import mixvox
from mixvox import cli
from mixvox.codecs import registry
from mixvox.evaluation.metrics import compute_snr
from mixvox.models.file import ModelFile
from mixvox.training.corpus import Corpus

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"


def run_train(corpus_path, model_path, options):
    return CliRunner().invoke(cli.mixvox, ["train", str(corpus_path), "-o", str(model_path), *options.split()])


@pytest.mark.parametrize("options", ["--tune pesq", "--no-saw", "--no-saw --no-shape-gain --allocation high-rate"])
def test_trained_gmm_model_codes_speech(tmp_path, options):
    result = run_train(EXAMPLES, tmp_path / "model", f"--codec gmm --components 4 --steps 5 {options}")
    assert result.exit_code == 0, result.output
    speech, rate = mixvox.decode(mixvox.encode(*soundfile.read(EXAMPLES / "speech.wav"), codec="gmm", bitrate=64))
    decoded, _ = mixvox.decode(mixvox.encode(speech, rate, model=tmp_path / "model", bitrate=24))
    assert compute_snr(speech, decoded) > 17


@pytest.mark.parametrize("codec", ["gmm", "ar-gmm"])
def test_seed_determines_the_model(tmp_path, codec):
    for name, seed in zip("abc", (1, 1, 2), strict=True):
        run_train(EXAMPLES / "speech.wav", tmp_path / name, f"--codec {codec} --components 3 --steps 2 --seed {seed}")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() != (tmp_path / "c").read_bytes()


GMM_SETTING_NAMES = {"sample_rate", "dimension", "saw", "shape_gain", "allocation", "width"}


@pytest.mark.parametrize(
    ("options", "expected_array_names", "expected_setting_names"),
    [
        ("--codec gmm --components 3 --steps 2", {"weights", "means", "variances", "bases"}, GMM_SETTING_NAMES),
        ("--codec ar-gmm --components 3 --steps 2", {"weights", "filters", "excitations"}, GMM_SETTING_NAMES),
        ("--codec ar-klt --components 2", {"weights", "means", "variances", "bases"}, set()),
        ("--codec mlt", {"weighting"}, set()),
    ],
)
def test_trained_model_has_the_stored_names_of_its_format(
    tmp_path, options, expected_array_names, expected_setting_names
):
    run_train(EXAMPLES / "speech.wav", tmp_path / "model", options)
    model = ModelFile.load(tmp_path / "model")
    assert (set(model.arrays), set(model.settings)) == (expected_array_names, expected_setting_names)


def test_small_model_trained_on_tones_codes_the_full_band(tmp_path):
    time = np.arange(11025) / 44100
    tones = np.concatenate([np.sin(2 * np.pi * frequency_hz * time) / 2 for frequency_hz in (440, 2000, 6000, 11000)])
    soundfile.write(tmp_path / "tones.wav", tones, 44100)
    run_train(
        tmp_path / "tones.wav", tmp_path / "model", "--codec ar-gmm --sample-rate 44100 --components 8 --dimension 256"
    )
    data = mixvox.encode(tones, 44100, model=tmp_path / "model", bitrate=44)
    assert mixvox.info(data).embedded_bytes < 1200
    assert compute_snr(tones, mixvox.decode(data)[0]) > 15


@pytest.mark.parametrize(
    ("amplitude", "options", "expected_message"),
    [
        (0, "--codec gmm", "only silence"),
        (0.1, "--codec gmm", "25 vectors cannot fit 64 components"),
        (0.1, "--codec gmm --order 4", "--order does not apply to --codec gmm"),
        (0.1, "--codec ar-gmm --dimension 33", "even and from 16 to 512"),
        (0.1, "--codec gmm --sample-rate 100", "from 8000 to 96000"),
    ],
)
def test_invalid_training_job_prints_one_line_and_writes_no_model(tmp_path, amplitude, options, expected_message):
    soundfile.write(tmp_path / "a.wav", np.full(800, amplitude, np.float32), 8000)
    result = run_train(tmp_path, tmp_path / "model", options)
    assert result.exit_code == 1
    assert expected_message in result.stderr.splitlines()[-1]
    assert [path.name for path in tmp_path.iterdir()] == ["a.wav"]


def test_train_does_not_overwrite_existing_model_or_corpus_file(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.ones(800) / 2, 8000)
    (tmp_path / "model").write_text("old")
    assert "--force" in run_train(tmp_path, tmp_path / "model", "--codec gmm").stderr
    assert "in the corpus" in run_train(tmp_path, tmp_path / "a.wav", "--codec gmm --force").stderr


def test_corpus_includes_each_timit_sentence_once(tmp_path):
    speaker = tmp_path / "TRAIN/DR1/FCJF0"
    speaker.mkdir(parents=True)
    for name, file_format in [("SA1.WAV", "NIST"), ("SA1.WAV.wav", "WAV"), ("SX37.WAV", "NIST")]:
        soundfile.write(speaker / name, np.ones(1600) / 2, 16000, "PCM_16", format=file_format)
    for suffix in ("PHN", "TXT", "WRD"):
        (speaker / f"SA1.{suffix}").write_text("0 1600 h#\n")
    assert [len(clip) for clip in Corpus.from_paths([tmp_path]).read_clips(8000)] == [800, 800]


def test_documented_script_for_replacing_bundled_models_preserves_the_old_ones(tmp_path):
    shutil.copytree(Path(mixvox.__file__).parent, tmp_path / "src/mixvox", ignore=shutil.ignore_patterns("__pycache__"))
    script = re.search(r"^shipped=.*?^done$", (ROOT / "docs/training.md").read_text("utf-8"), re.DOTALL | re.MULTILINE)[
        0
    ]
    environment = os.environ | {"PYTHONPATH": "src", "PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, check=True)
    stored_models = {path.name: path.read_bytes() for path in (tmp_path / "src/mixvox/codecs/shipped").iterdir()}
    for name in registry.list_lossy_codec_names():
        model = registry.shipped_model(name)
        assert stored_models[f"{name}-{model.hash}.safetensors"] == model.data
