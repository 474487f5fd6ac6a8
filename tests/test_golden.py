"""Tests that each release's golden files decode as they did then. CI repeats them with other CPU and BLAS kernels."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import soundfile

import mixvox
from mixvox.codecs import registry

GOLDEN_DIRECTORY = Path(__file__).with_name("golden")


def parametrize_golden_files(pattern):
    paths = sorted(GOLDEN_DIRECTORY.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}/{path.stem}")


def assert_samples_close(actual, expected):
    """Allow 2 LSB, since synthesis may round differently. A parsing error would turn all later samples to noise."""
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.astype(int), expected, atol=2, rtol=0)


def assert_codes_decode(quantizer, path):
    with np.load(path) as stored:
        for name in (name for name in stored if not name.startswith("decoded")):
            kind, _, bits = name.partition("-")
            codes = stored[name]
            decoded = quantizer.decode(codes, int(bits)) if kind == "rows" else quantizer.decode_stream(codes.tobytes())
            np.testing.assert_allclose(decoded, stored[f"decoded-{name}"], rtol=1e-9, atol=1e-9, err_msg=name)


def test_every_codec_has_a_golden_file():
    assert {mixvox.info(path).codec for path in GOLDEN_DIRECTORY.glob("*/*.mxv")} == set(registry.list_codec_names())


@parametrize_golden_files("lossless-*.npy")
def test_golden_lossless_recording_decodes_to_stored_bits(path):
    expected = np.load(path)
    assert mixvox.read(path.with_suffix(".mxv"), dtype=expected.dtype)[0].tobytes() == expected.tobytes()


@parametrize_golden_files("*.flac")
def test_golden_recording_decodes_to_stored_samples(path):
    path = path.with_suffix(".mxv")
    expected, expected_rate = soundfile.read(path.with_suffix(".flac"), dtype="int16")
    model = path.with_name(path.name.replace("-apart.mxv", ".safetensors")) if "-apart" in path.name else None
    samples, actual_rate = mixvox.read(path, dtype="int16", model=model)
    assert actual_rate == expected_rate
    assert_samples_close(samples, expected)


@parametrize_golden_files("packets.npz")
def test_golden_gmm_packets_decode_to_stored_samples(path):
    decoder = mixvox.PacketDecoder("int16")
    with np.load(path) as stored:
        packets = np.split(stored["data"], np.cumsum(stored["sizes"])[:-1])
        decoded = [decoder.decode(packet.tobytes() or None) for packet in packets]
        assert_samples_close(np.array(decoded), stored["decoded"])


@parametrize_golden_files("adaptive-packets.npz")
def test_golden_adaptive_packets_decode_to_stored_samples(path):
    with np.load(path) as stored:
        for name in (name for name in stored if not name.startswith("decoded")):
            (rate, frame_ms), packets = map(int, name.split("-")), list(map(bytes, stored[name]))
            decoder = mixvox.PacketDecoder("int16", codec="adaptive", sample_rate=rate, frame_ms=frame_ms)
            decoded = [  # packet 2 is lost, and is recovered from the in-band FEC in packet 3
                decoder.decode(None, packets[3]) if index == 2 else decoder.decode(packet)
                for index, packet in enumerate(packets)
            ]
            assert_samples_close(np.array(decoded), stored[f"decoded-{name}"])


@parametrize_golden_files("vectors.npz")
def test_golden_vector_model_decodes_stored_codes(path):
    assert_codes_decode(mixvox.MixtureQuantizer.load(path.with_suffix(".safetensors")), path)


@parametrize_golden_files("*.pickle")
def test_golden_pickled_quantizer_decodes_stored_codes(path):
    quantizer = pickle.loads(path.read_bytes())
    assert quantizer.get_params() == {"n_components": 3, "random_state": 0}
    assert_codes_decode(quantizer, path.with_name("vectors.npz"))
