"""Runs the first seeds of each fuzzer: no input may crash a decoder. CI also runs this with NUMBA_BOUNDSCHECK=1."""

import fuzzing
import pytest
from fuzzing import run_fuzzer

from mixvox.codecs import registry


@pytest.mark.parametrize(
    ("fuzzer", "seed_count"),
    [
        (fuzzing.fuzz_container, 500),
        (fuzzing.fuzz_lossless, 300),
        (fuzzing.fuzz_lossless_restoration, 60),
        (fuzzing.fuzz_stereo, 200),
        (fuzzing.fuzz_vectors, 300),
        (fuzzing.fuzz_audio_reader, 300),
        (fuzzing.fuzz_metadata, 400),
    ],
)
def test_mutated_data_is_decoded_or_rejected(fuzzer, seed_count):
    assert {run_fuzzer(seed, fuzzer) for seed in range(seed_count)} == {True, False}


def test_mutated_packets_decode_to_bounded_samples():
    assert sum(run_fuzzer(seed, fuzzing.fuzz_packets) for seed in range(300)) > 200


@pytest.mark.parametrize("codec_name", registry.list_lossy_codec_names())
def test_mutated_payload_with_valid_crc_is_decoded_or_rejected(codec_name):
    results = [run_fuzzer(seed, fuzzing.fuzz_payload, codec_name) for seed in range(100)]
    assert any(results), "every payload was rejected, so none may have reached the kernels"


@pytest.mark.parametrize("codec_name", registry.list_lossy_codec_names())
def test_mutated_model_with_valid_hash_is_used_or_rejected(codec_name):
    assert {run_fuzzer(seed, fuzzing.fuzz_model, codec_name) for seed in range(30)} == {True, False}
