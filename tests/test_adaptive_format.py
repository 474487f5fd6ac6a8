"""The default codec's format: agreement with its specification, random access, stored names and invalid headers."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from reference_decoder import ReferenceDecoder

import mixvox
from mixvox.codecs import registry
from mixvox.codecs.adaptive import decoder, spec
from mixvox.codecs.adaptive.encoder.block import BlockEncoder
from mixvox.codecs.adaptive.model import read_widths
from mixvox.codecs.base import RateTarget
from mixvox.container.layout import FileLayout
from mixvox.entropy.varint import encode_varint
from mixvox.evaluation.metrics import compute_snr
from mixvox.models.file import ModelFile

GOLDEN_DIRECTORY = Path(__file__).with_name("golden")
SPEECH, RATE = soundfile.read(GOLDEN_DIRECTORY.parents[1] / "examples" / "speech.wav", dtype="float32")
MODEL = registry.shipped_model("adaptive")
CODEC = registry.load_mono_codec(MODEL)


def create_varied_speech(sample_rate):
    """Return speech that has two levels and a digital silence, and is long enough for six slices."""
    samples = np.concatenate([SPEECH, np.zeros(7001), SPEECH / 50, SPEECH[:30000]])
    return soxr.resample(samples, RATE, sample_rate).astype("f4")


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(GOLDEN_DIRECTORY.glob("0.2/adaptive*.mxv")) if "blocks" not in path.name],
    ids=lambda path: path.stem,
)
def test_reference_decoder_reproduces_golden_files(path):
    expected, sample_rate = soundfile.read(path.with_suffix(".flac"))
    with path.open("rb") as file:
        layout = FileLayout(file)
        ((payload,),) = (block.channels for block in layout.read_blocks(range(1)))
    tensors = registry.find_bundled_model("adaptive", layout.header.model_hash).arrays
    actual = ReferenceDecoder(tensors, sample_rate).decode(payload, len(expected))
    np.testing.assert_allclose(actual, expected, atol=2 / 32768, rtol=0)


def test_decoder_matches_reference_when_hop_is_shortened_to_avoid_large_prime_factor():
    sample_rate = 47952
    samples = soxr.resample(SPEECH[8000:16000], RATE, sample_rate).astype("f4")
    payload = BlockEncoder(CODEC.packed_model, samples, sample_rate, RateTarget()).encode_payload(0)
    expected = ReferenceDecoder(MODEL.arrays, sample_rate).decode(payload, len(samples))
    np.testing.assert_allclose(CODEC.decode(payload, len(samples), sample_rate), expected, atol=1e-4)
    assert compute_snr(samples, expected) > 8


def test_decoder_matches_reference_when_rate_parameter_changes_within_slice():
    encoder = BlockEncoder(CODEC.packed_model, SPEECH, RATE, RateTarget())
    alternating = -100 + 200 * (np.arange(len(encoder.frame_levels.is_inactive)) // 7 % 2)
    sizes = [len(encoder.encode_payload(rate_parameters)) for rate_parameters in (-100, alternating, 100)]
    assert sizes == sorted(sizes)
    payload = encoder.encode_payload(alternating)
    actual = CODEC.decode(payload, len(SPEECH), RATE)
    assert np.std(actual - SPEECH) < np.std(SPEECH) / 2
    np.testing.assert_allclose(ReferenceDecoder(MODEL.arrays, RATE).decode(payload, len(SPEECH)), actual, atol=1e-4)


@pytest.mark.parametrize(("sample_rate", "dc_offset"), [(8000, 0), (16000, 0), (16000, 0.2), (44100, 0)])
def test_partial_decode_equals_same_range_of_full_decode(sample_rate, dc_offset):
    data, rng = mixvox.encode(create_varied_speech(sample_rate) + dc_offset, sample_rate), np.random.default_rng(0)
    expected, hop = mixvox.decode(data)[0], sample_rate // 100 * 2
    starts_near_slice_boundary = (64 + np.arange(-4, 5)) * hop
    for start in [0, len(expected) - 1, *starts_near_slice_boundary, *rng.integers(len(expected), size=25)]:
        for stop in (start + 1, start + rng.integers(1, 2 * sample_rate)):
            np.testing.assert_array_equal(mixvox.decode(data, start, stop)[0], expected[start:stop])


@pytest.mark.parametrize(
    ("coded_rate", "output_rate"), [(48000, 16000), (48000, 22050), (44100, 8000), (16000, 8000), (47900, 8300)]
)
def test_decode_at_lower_rate_matches_resampling_and_supports_partial_decode(coded_rate, output_rate):
    data = mixvox.encode(create_varied_speech(coded_rate), coded_rate, block_seconds=2)
    expected = soxr.resample(mixvox.decode(data)[0], coded_rate, output_rate)
    actual = mixvox.decode(data, sample_rate=output_rate)[0]
    assert 0 <= len(actual) - len(expected) <= 1 and compute_snr(expected, actual[: len(expected)]) > 35
    for start in (0, 2 * output_rate - 3, 3 * output_rate, len(actual) - 1):
        partial = mixvox.decode(data, start, start + 999, sample_rate=output_rate)[0]
        np.testing.assert_allclose(partial, actual[start : start + 999], atol=1e-6, rtol=0)


def test_partial_decode_parses_only_overlapping_slices(monkeypatch):
    data, parsed_frame_counts, code_frames = mixvox.encode(np.tile(SPEECH, 4), RATE), [], decoder.code_frames

    def record_frame_count(streams, model, frames, high_band):
        parsed_frame_counts.append(len(frames.rate_parameters))
        code_frames(streams, model, frames, high_band)

    monkeypatch.setattr(decoder, "code_frames", record_frame_count)
    for start_seconds in (6.5, 7):
        mixvox.decode(data, int(start_seconds * RATE), int((start_seconds + 1) * RATE))
    assert parsed_frame_counts == [64, 128]


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ([0, 2049], "headroom is 2049; expected at most 2048"),
        ([0, 128, 0, 256], "attenuation is 256; expected at most 255"),
        ([1, 100, 959], "silence from sample 100 to 1059 is invalid; expected at least 960 samples"),
        ([0, 128, 0, 32, 0, 1280, 5, 32], "streams need 5 bytes, but 0 remain"),
    ],
)
def test_decode_names_field_and_value_when_payload_header_is_invalid(fields, expected_message):
    with pytest.raises(mixvox.DamagedError, match=expected_message):
        CODEC.decode(b"".join(map(encode_varint, fields)), RATE, RATE)


def test_widths_are_stored_under_released_setting_names():
    widths = spec.Widths(
        latent_count=8,
        analysis=32,
        initial_prior=64,
        hyper_hidden=96,
        hyper_features=128,
        frame_context=160,
        bin_context=4,
        synthesis=192,
        refinement=12,
    )
    expected = {"side": 8, "analysis": 32, "start": 64, "trunk_in": 96, "trunk": 128, "context": 160}
    expected |= {"bin_context": 4, "synthesis": 192, "refinement": 12}
    assert widths.to_settings() == expected
    assert read_widths(ModelFile.from_arrays(spec.MODEL_KIND, {"unused": np.zeros(1)}, **expected)) == widths


def test_layer_shapes_use_released_tensor_names():
    expected = {name: tensor.shape for name, tensor in MODEL.arrays.items() if not name.endswith("_table")}
    shapes = spec.compute_layer_shapes(read_widths(MODEL))
    assert {name: (input_count + 1, output_count) for name, (input_count, output_count) in shapes.items()} == expected


def test_encode_fails_with_upgrade_step_when_model_is_first_generation():
    path = GOLDEN_DIRECTORY / "0.1" / "own-adaptive.safetensors"
    with pytest.raises(mixvox.MixvoxError, match=r"only decodes.*mixvox train CORPUS --from shipped"):
        mixvox.encode(SPEECH, RATE, model=path)
