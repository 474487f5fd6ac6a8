"""`mixvox reproduce`."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

from mixvox import cli

EXAMPLES = Path(__file__).parent.parent / "examples"


def run_reproduce(*arguments):
    return CliRunner().invoke(cli.mixvox, ["reproduce", *map(str, arguments), "--quick"])


@pytest.fixture
def timit_directory(tmp_path):
    """Create a tree with the layout of TIMIT: SPHERE files named .WAV, beside their transcripts."""
    talkers = [soundfile.read(EXAMPLES / name, dtype="int16")[0] for name in ("speech.wav", "second-talker.wav")]
    sentences = {f"TRAIN/DR1/MAAA0/SX{n}": np.concatenate(talkers)[7 * n :] for n in range(3)}
    for name, samples in (sentences | {"TEST/DR1/MBBB0/SA1": talkers[0][1:]}).items():
        path = tmp_path / "corpus" / "TIMIT" / f"{name}.WAV"
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, samples, 16000, format="NIST")
        path.with_suffix(".TXT").write_text("0 1 words")
    return tmp_path / "corpus"


def test_quick_run_on_timit_writes_report_and_resumes(timit_directory, tmp_path):
    output = tmp_path / "out"
    assert run_reproduce(timit_directory, timit_directory, "-o", output).exit_code == 0
    saved = json.loads((output / "results.json").read_text())
    results, report = saved["results"], (output / "report.md").read_text("utf-8")
    assert "0.2 min of speech and measured on 3 s" in report
    assert f"| full | 64 | {results['table 1 full 64'][0]:.2f} (3.5) |" in report
    assert all((output / f"figure-{n}.png").read_bytes().startswith(b"\x89PNG") for n in (1, 2, 3))
    # A resumed run finds its models by these names.
    for name in ("full-8-saw-raw_pesq", "ar-64-raw-snr", "ar-klt", "mlt"):
        assert (output / f"models/{name}.safetensors").is_file() and f"model {name}" in results
    table = np.array([scores for name, scores in results.items() if name.startswith("table 1")])
    assert table.shape == (8, 3)
    assert (np.diff(table) > 0).all()
    assert results["MLT-FFW CR, ML"]["measured"][-1] - results["MLT-FFW CR, CR-MDL"]["measured"][-1] > 20
    for scheme in ("AR-KLT", "MLT-FFW"):
        curve = results[f"{scheme} CE, ML"]
        np.testing.assert_allclose(curve["measured"][2:], curve["theory"][2:], atol=0.2)
        np.testing.assert_allclose(curve["size"][2:], 1, atol=0.005)

    removed_result, results["table 1 full 8"] = results.pop("table 1 AR 64"), [9, 9, 9]
    (output / "results.json").write_text(json.dumps(saved))
    assert run_reproduce(timit_directory, timit_directory, "-o", output).exit_code == 0
    assert json.loads((output / "results.json").read_text())["results"] == results | {"table 1 AR 64": removed_result}
    assert "another TEST" in run_reproduce(timit_directory, EXAMPLES, "-o", output).stderr


def test_reproduce_rejects_overlapping_or_short_corpora_and_non_empty_output(timit_directory, tmp_path):
    assert "in common" in run_reproduce(EXAMPLES, EXAMPLES, "-o", tmp_path / "out").stderr
    assert "needs 10 s" in run_reproduce(EXAMPLES, timit_directory, "-o", tmp_path / "out").stderr
    assert "other files" in run_reproduce(timit_directory, timit_directory, "-o", tmp_path).stderr
    assert not (tmp_path / "out").exists()
