"""The lhotse backend and the rewriting of manifests, tested with the real lhotse."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from commands import run_command
from recordings import RATE, SPEECH

import mixvox

lhotse = pytest.importorskip("lhotse")

from lhotse.dataset import K2SpeechRecognitionDataset, SimpleCutSampler  # noqa: E402
from lhotse.dataset.input_strategies import AudioSamples  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

from mixvox.codecs.registry import shipped_model  # noqa: E402
from mixvox.integrations.lhotse import point_at, use_mixvox  # noqa: E402
from mixvox.models.file import ModelFile  # noqa: E402


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    """The cuts of a tree in flac/ with the layout of LibriSpeech, which has been encoded to coded/."""
    monkeypatch.chdir(tmp_path)
    chapter = Path("flac/dev-clean/19/198")
    chapter.mkdir(parents=True)
    for n in range(3):
        soundfile.write(chapter / f"19-198-000{n}.flac", SPEECH[n * 4000 :], RATE)
    (chapter / "19-198.trans.txt").write_text("".join(f"19-198-000{n} WORDS {n}\n" for n in range(3)))
    run_command("encode flac -o coded")
    with lhotse.audio_backend("default"):
        use_mixvox()
        manifests = lhotse.recipes.prepare_librispeech("flac", dataset_parts="dev-clean")["dev-clean"]
        yield lhotse.CutSet.from_manifests(manifests["recordings"], manifests["supervisions"])


def test_recording_loads_same_samples_as_mixvox_read_from_path_or_bytes():
    mixvox.write("call.mxv", np.stack([SPEECH, SPEECH[::-1]], axis=1), RATE)
    expected = mixvox.read("call.mxv")[0].T
    for recording in (
        lhotse.Recording.from_file("call.mxv"),
        lhotse.Recording.from_bytes(Path("call.mxv").read_bytes(), "x"),
    ):
        assert (recording.num_channels, recording.num_samples, recording.sampling_rate) == (2, len(SPEECH), RATE)
        np.testing.assert_array_equal(recording.load_audio(), expected)
        excerpt = recording.load_audio(channels=1, offset=0.5, duration=1.25)
        np.testing.assert_array_equal(excerpt, expected[1:, 8000:28000])


def test_backend_delegates_other_formats(corpus):
    cut = next(iter(corpus.sort_by_duration()))
    np.testing.assert_array_equal(cut.move_to_memory().load_audio()[0], SPEECH)
    np.testing.assert_array_equal(cut.save_audio("copy.wav").load_audio()[0], SPEECH)


def test_point_at_gives_loadable_cuts_after_originals_are_removed(corpus):
    Path("flac").rename("gone")
    cuts = point_at(corpus + corpus.pad(duration=5), "flac", "coded")
    dataset = K2SpeechRecognitionDataset(input_strategy=AudioSamples(), return_cuts=True)
    sampler = SimpleCutSampler(cuts, max_cuts=6)
    (batch,) = DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=1, worker_init_fn=use_mixvox)
    assert sorted(batch["supervisions"]["text"]) == [f"WORDS {n // 2}" for n in range(6)]
    for samples, text in zip(batch["inputs"], batch["supervisions"]["text"], strict=True):
        expected = mixvox.read(f"coded/dev-clean/19/198/19-198-000{text[-1]}.mxv")[0]
        np.testing.assert_array_equal(samples[: len(expected)], expected)


def test_point_at_fails_when_no_file_matches_or_mxv_file_is_missing(corpus):
    recordings = lhotse.RecordingSet.from_recordings(cut.recording for cut in corpus)
    rewritten = point_at(recordings, "flac", "coded")
    assert {Path(recording.sources[0].source).suffix for recording in rewritten} == {".mxv"}
    with pytest.raises(mixvox.MixvoxError, match="no file under originals='coded'"):
        point_at(recordings, "coded", "flac")
    Path("coded/dev-clean/19/198/19-198-0001.mxv").unlink()
    with pytest.raises(mixvox.MixvoxError, match=r"0001\.mxv is missing"):
        point_at(recordings, "flac", "coded")


def test_point_at_loads_exact_samples_from_a_lossless_job_and_its_copies():
    Path("mixed").mkdir()
    for name in ("exact.wav", "copied.mp3"):
        soundfile.write(f"mixed/{name}", SPEECH, RATE)
    recordings = lhotse.RecordingSet.from_recordings(map(lhotse.Recording.from_file, Path("mixed").iterdir()))
    expected = [recording.load_audio(offset=1, duration=1) for recording in recordings]
    mixvox.encode_directory("mixed", "lossless", codec="lossless", jobs=1)
    Path("mixed").rename("removed")
    actual = [recording.load_audio(offset=1, duration=1) for recording in point_at(recordings, "mixed", "lossless")]
    np.testing.assert_array_equal(actual, expected)


def compute_snr_db(actual, expected):
    assert actual.shape == expected.shape
    return 10 * np.log10(np.sum(expected**2) / np.sum((actual - expected) ** 2))


def create_opus_recording(sample_rate):
    """Return an Opus recording that lhotse reads at `sample_rate`, after mixvox has encoded it at 48 kHz."""
    Path("opus").mkdir()
    soundfile.write("opus/a.opus", soxr.resample(SPEECH, RATE, sample_rate), sample_rate, "OPUS", format="OGG")
    run_command("encode opus -o opus-coded --quality 10")
    assert mixvox.info("opus-coded/a.mxv").sample_rate == 48000
    return lhotse.Recording.from_file("opus/a.opus")


@pytest.mark.parametrize("sample_rate", [8000, 16000])
def test_point_at_keeps_rate_duration_and_audio_of_opus_cuts(sample_rate):
    cut = create_opus_recording(sample_rate).to_cut()
    excerpt = cut.truncate(offset=1, duration=0.1)  # so short that lhotse would not detect a wrong sample count
    transformed = [cut.resample(22050), cut.perturb_speed(1.1), excerpt.resample(48000), excerpt.pad(duration=1)]
    originals = lhotse.CutSet.from_cuts([cut, excerpt, *transformed])
    point_at(originals, "opus", "opus-coded").to_file("cuts.jsonl")
    for actual, expected in zip(lhotse.load_manifest("cuts.jsonl"), originals, strict=True):
        assert (actual.sampling_rate, actual.duration) == (expected.sampling_rate, expected.duration)
        assert compute_snr_db(actual.load_audio(), expected.load_audio()) > 10


def test_point_at_rejects_recording_whose_sources_get_different_rates():
    recording = create_opus_recording(RATE)
    recording.sources.append(lhotse.AudioSource("file", [1], "flac/dev-clean/19/198/19-198-0000.flac"))
    with pytest.raises(mixvox.MixvoxError, match="16000, 48000"):
        point_at(lhotse.RecordingSet.from_recordings([recording]), "opus", "opus-coded")


@pytest.mark.parametrize("fault", ["corrupt", "truncated", "empty", "missing"])
def test_fault_tolerant_loader_skips_unreadable_file(fault, corpus):
    path = Path("coded/dev-clean/19/198/19-198-0001.mxv")
    data = path.read_bytes()
    path.write_bytes({"corrupt": data[:1000] + bytes(50) + data[1050:], "truncated": data[:1000]}.get(fault, b""))
    cuts = point_at(corpus, "flac", "coded")
    if fault == "missing":
        path.unlink()
    dataset = K2SpeechRecognitionDataset(input_strategy=AudioSamples(fault_tolerant=True))
    assert sorted(dataset[cuts]["supervisions"]["text"]) == ["WORDS 0", "WORDS 2"]
    with pytest.raises(lhotse.audio.AudioLoadingError, match=path.name):
        K2SpeechRecognitionDataset(input_strategy=AudioSamples())[cuts]


def round_trip_shar(cuts, directory, audio_format="original"):
    Path(directory).mkdir()
    lhotse.CutSet.from_cuts(cuts).to_shar(directory, {"recording": audio_format}, compress_jsonl=False)
    # lhotse cannot export the Path that it adds to each cut's custom fields.
    return [lhotse.fastcopy(cut, custom=None) for cut in lhotse.CutSet.from_shar(in_dir=directory)]


def test_shar_with_original_format_stores_whole_files_unchanged(corpus):
    cuts = list(point_at(corpus, "flac", "coded"))
    expected = [Path(cut.recording.sources[0].source).read_bytes() for cut in cuts]
    for directory in ("from-files", "from-memory"):
        cuts = round_trip_shar(cuts, directory)
        assert [cut.recording.sources[0].source for cut in cuts] == expected
    for cut, data in zip(round_trip_shar(cuts, "as-flac", "flac"), expected, strict=True):
        np.testing.assert_allclose(cut.load_audio()[0], mixvox.decode(data)[0], atol=2**-15)


def test_shar_with_original_format_encodes_excerpts_and_transformed_cuts():
    mixvox.write("call.mxv", np.stack([SPEECH, SPEECH[::-1]], axis=1), RATE)
    cut = lhotse.Recording.from_file("call.mxv").to_cut()
    cuts = [cut.truncate(duration=1), cut.perturb_volume(0.25), cut.with_channels(1)]
    for actual, expected in zip(round_trip_shar(cuts, "shar"), cuts, strict=True):
        assert actual.recording.source_format == "mxv"
        assert compute_snr_db(actual.load_audio(), expected.load_audio()) > 15


@pytest.mark.parametrize("start_method", sorted({"spawn", "forkserver"} & set(multiprocessing.get_all_start_methods())))
def test_worker_processes_inherit_backend_and_model(start_method):
    bundled = shipped_model("adaptive")
    custom = ModelFile.from_arrays(bundled.kind, bundled.arrays, **bundled.settings, own=1)  # has a different hash
    Path("own.safetensors").write_bytes(custom.data)
    mixvox.write("own.mxv", SPEECH, RATE, model="own.safetensors", embed_model=False)
    use_mixvox(model="own.safetensors")
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as pool:  # as lhotse's num_jobs does
        samples = pool.submit(lhotse.Recording.from_file("own.mxv").load_audio).result()
    np.testing.assert_array_equal(samples[0], mixvox.read("own.mxv", model="own.safetensors")[0])
