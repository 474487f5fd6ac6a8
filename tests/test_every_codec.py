"""Tests of the guarantees that `mixvox.encode` and `mixvox.decode` give for every registered codec."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import mixvox
from mixvox.audio.reader import read_mono
from mixvox.codecs import registry
from mixvox.evaluation.metrics import compute_snr

SPEECH = read_mono(Path(__file__).parent.parent / "examples" / "speech.wav", 8000)

pytestmark = pytest.mark.parametrize("codec", registry.list_codec_names())


def encode_and_decode(codec, start, threads=2):
    data = mixvox.encode(SPEECH[start:][:13000], 8000, codec=codec, block_seconds=1, threads=threads)
    return data, mixvox.decode(data, threads=threads)[0].tobytes()


def test_multi_block_file_meets_bitrate_and_range_matches_full_decode(codec):
    if codec not in registry.list_lossy_codec_names():
        pytest.skip("the codec takes no bit rate")
    data = mixvox.encode(SPEECH, 8000, codec=codec, bitrate=24, block_seconds=1)
    decoded, _ = mixvox.decode(data)
    # Some codecs do not count the padding and the container against the bit rate.
    assert mixvox.info(data).bitrate == pytest.approx(24, rel=0.05)
    assert compute_snr(SPEECH, decoded) > 12
    np.testing.assert_array_equal(mixvox.decode(data, 7990, 16010)[0], decoded[7990:16010])


@pytest.mark.parametrize(("sample_rate", "tolerance"), [(None, 0), (4000, 1e-6)])
def test_range_inside_block_matches_full_decode(codec, sample_rate, tolerance):
    data = mixvox.encode(SPEECH, 8000, codec=codec)
    decoded, rate = mixvox.decode(data, sample_rate=sample_rate)
    for start, stop in ((rate - 5, rate + 5), (rate * 3 // 2, len(decoded))):
        crop, _ = mixvox.decode(data, start, stop, sample_rate=sample_rate)
        np.testing.assert_allclose(crop, decoded[start:stop], atol=tolerance, rtol=0)


@pytest.mark.parametrize("rate", [8000, 44100])
def test_round_trip_preserves_length_and_level_of_short_and_extreme_signals(codec, rate):
    rng = np.random.default_rng(0)
    for samples in ([0.5], rng.normal(0, 0.1, 33), np.full(500, 1e-42), np.full(500, -128.0), np.eye(900)[450]):
        decoded, _ = mixvox.decode(mixvox.encode(samples, rate, codec=codec))
        assert decoded.shape == np.shape(samples)
        assert np.abs(decoded).max() < 4 * np.abs(samples).max() + 1e-5


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_and_forked_processes_match_single_thread(codec):
    cases = [(codec, start) for start in (0, 500, 1000)]
    expected = [encode_and_decode(*case, threads=1) for case in cases]
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(encode_and_decode, *zip(*cases, strict=True))) == expected
    with multiprocessing.get_context("fork").Pool(1) as processes:
        assert processes.apply_async(encode_and_decode, cases[0]).get(60) == expected[0]
