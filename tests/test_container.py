"""Tests of the public functions that write, describe and read .mxv files, with the passthrough codec."""

import io
import json
import pickle
import tracemalloc
from dataclasses import asdict
from functools import cache

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from packing import build_test_header, convert_to_version, pack_file
from passthrough_codec import MODEL, PassthroughCodec, ReadCountingStream, generate_pcm_noise, passthrough_codec  # noqa: F401

import mixvox
from mixvox import MixvoxError
from mixvox.cli.info import command as info_command
from mixvox.codecs import registry
from mixvox.codecs.adaptive.spec import MODEL_KIND
from mixvox.codecs.block import Block
from mixvox.models.file import ModelFile

RATE = 1000
FINGERPRINT = "0123456789abcdef"


def encode_multi_block_file(frame_count=4300, channel_count=None):
    """Return noise, and its file with blocks of 1 s."""
    samples = generate_pcm_noise(frame_count, channel_count)
    return samples, mixvox.encode(samples, RATE, block_seconds=1)


class UnseekableStream(io.BytesIO):
    def seekable(self):
        return False

    def seek(self, *_):
        raise OSError("a pipe cannot seek")


@pytest.mark.parametrize("frame_count", [0, 1, 999, 1000, 1500, 1501, 2000, 2500, 2501, 7345])
@pytest.mark.parametrize(("channel_count", "threads"), [(None, 1), (3, 3)])
def test_round_trip_is_exact_for_any_length(frame_count, channel_count, threads):
    samples = generate_pcm_noise(frame_count, channel_count)
    data = mixvox.encode(samples, RATE, block_seconds=1, threads=threads)
    decoded, rate = mixvox.decode(data, threads=threads)
    np.testing.assert_array_equal(decoded, samples, strict=True)
    assert (rate, mixvox.info(data).frames) == (RATE, frame_count)


@pytest.mark.parametrize("rate", [22050, 39001, 44100, 96000])
def test_resampled_blocks_have_no_delay_or_discontinuity(rate):
    seconds = np.arange(int(3.7 * rate) + 1) / rate
    tones = 0.4 * np.sin(2 * np.pi * 440.3 * seconds) + 0.4 * np.sin(2 * np.pi * 6001.7 * seconds)
    data = mixvox.encode(tones, rate, block_seconds=1)
    assert np.abs(mixvox.decode(data)[0] - tones)[rate // 50 : -rate // 50].max() < 2e-4  # the passband ripple
    assert mixvox.info(data).bandwidth == 8000


def test_boundary_correction_smooths_blocks_with_different_errors(monkeypatch):
    block_errors, decode = iter([0.1, -0.1, 0.1]), PassthroughCodec.decode
    monkeypatch.setattr(PassthroughCodec, "decode", lambda *arguments: decode(*arguments) + next(block_errors))
    decoded, _ = mixvox.decode(mixvox.encode(np.full(48000, 0.5), 16000, block_seconds=1), threads=1)
    assert np.ptp(decoded) == pytest.approx(0.2)
    assert np.abs(np.diff(decoded)).max() < 0.011


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.integers(-5000, 5000), st.none() | st.integers(-5000, 5000), st.integers(1, 3000))
def test_read_and_blocks_match_slice_of_full_decode(start, stop, size):
    samples, data = encode_multi_block_file(channel_count=2)
    np.testing.assert_array_equal(mixvox.read(data, start, stop)[0], samples[start:stop], strict=True)
    chunks = list(mixvox.blocks(data, size, start, stop))
    assert [len(chunk) for chunk in chunks[:-1]] == [size] * (len(chunks) - 1)
    np.testing.assert_array_equal(np.concatenate([samples[:0], *chunks]), samples[start:stop])


@cache
def encode_long_file(version, seconds):
    return convert_to_version(version, encode_multi_block_file(seconds * RATE)[1])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("seconds", [1, 20, 1000])
@pytest.mark.parametrize("range_fractions", [(0, 0.001), (0.5, 0.501), (0.999, 1), (0.1, 0.7), (0, 1)])
def test_range_read_takes_up_to_four_reads_and_few_extra_bytes(version, seconds, range_fractions):
    start, stop = (round(fraction * seconds * RATE) for fraction in range_fractions)
    stream = ReadCountingStream(encode_long_file(version, seconds))
    np.testing.assert_array_equal(mixvox.read(stream, start, stop)[0], generate_pcm_noise(seconds * RATE)[start:stop])
    block_count = (stop - 1) // RATE - start // RATE + 1
    assert stream.read_count <= 4
    assert stream.bytes_read < 4150 * block_count + 2100 + (4 * seconds if version == 1 else 0)


def test_info_reads_only_start_and_end_of_file():
    assert mixvox.info(stream := ReadCountingStream(encode_long_file(2, 1000))).duration == 1000
    assert (stream.read_count, stream.bytes_read) == (2, 2048)


@pytest.mark.parametrize("seconds", [1, 300])
@pytest.mark.parametrize("has_embedded_model", [False, True])
def test_large_tags_and_embedded_model_add_no_read(seconds, has_embedded_model):
    model = ModelFile.from_arrays(MODEL_KIND, {"weights": np.ones(5000)}) if has_embedded_model else None
    samples = generate_pcm_noise(seconds * RATE)
    data = mixvox.encode(samples, RATE, block_seconds=1, model=model, tags={"lyrics": "la" * 9000})
    for start in (0, seconds * RATE // 2):
        mixvox.read(stream := ReadCountingStream(data), start, start + 10)
        assert stream.read_count <= 4


def test_read_handles_stream_that_returns_short_reads():
    class ShortReadStream(io.BytesIO):
        def read(self, count):
            return super().read(min(count, 100))

    samples, data = encode_multi_block_file()
    np.testing.assert_array_equal(mixvox.read(ShortReadStream(data))[0], samples)


def test_writer_matches_encode_when_caller_reuses_chunk_buffer():
    samples, data = encode_multi_block_file()
    buffer = np.empty(333, np.float32)
    with mixvox.Writer(pipe := UnseekableStream(), RATE, block_seconds=1) as writer:
        for chunk in np.split(samples, range(333, len(samples), 333)):
            buffer[: len(chunk)] = chunk
            writer.write(buffer[: len(chunk)])
    assert pipe.getvalue() == data
    assert writer.info == mixvox.info(data)
    with pytest.raises(MixvoxError, match="closed"):
        writer.write(buffer)


def test_writer_and_blocks_use_constant_memory(tmp_path):
    def measure_peak_bytes(seconds):
        tracemalloc.start()
        with mixvox.Writer(tmp_path / "long.mxv", 8000, threads=1) as writer:
            for _ in range(seconds // 10):
                writer.write(chunk)
        assert sum(map(len, mixvox.blocks(tmp_path / "long.mxv", 8000, threads=1))) == 8000 * seconds
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    chunk = generate_pcm_noise(80000)
    assert measure_peak_bytes(120) * 1.2 > measure_peak_bytes(900)


def test_read_accepts_paths_file_objects_pipes_and_bytes(tmp_path):
    samples, data = encode_multi_block_file()
    mixvox.write(path := tmp_path / "a.mxv", samples, RATE, block_seconds=1)
    with path.open("rb") as file:
        for source in (path, str(path), file, file, UnseekableStream(data), bytearray(data), memoryview(data)):
            np.testing.assert_array_equal(mixvox.read(source, 1500, 2500)[0], samples[1500:2500])


def test_failed_write_preserves_existing_file_and_leaves_no_temporary_file(tmp_path):
    (path := tmp_path / "a.mxv").write_bytes(b"previous")
    with pytest.raises(MixvoxError, match="NaN"):
        mixvox.write(path, np.append(generate_pcm_noise(5000), np.nan), RATE, block_seconds=1)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("a.mxv", b"previous")]


def test_silent_and_duplicate_channels_take_one_byte_each():
    mono = generate_pcm_noise(900)
    samples = np.stack([0 * mono, mono, -mono, mono], axis=1)
    data = mixvox.encode(samples, RATE)
    assert len(data) == len(mixvox.encode(mono, RATE)) + 3
    np.testing.assert_array_equal(mixvox.decode(data)[0], samples)


def encode_with_fingerprint(samples, rate, **settings):
    with mixvox.Writer(pipe := UnseekableStream(), rate, samples.shape[1], **settings) as writer:
        writer.write(samples)
        writer.fingerprint = FINGERPRINT
    assert writer.info == mixvox.info(pipe.getvalue())
    return pipe.getvalue()


def test_single_block_file_has_small_container_overhead(monkeypatch):
    monkeypatch.setattr(PassthroughCodec, "encode", lambda *_: bytes(4000))
    monkeypatch.setattr(PassthroughCodec, "options", {"constraint": ["resolution"], "criterion": ["cr-mdl"]})
    assert len(mixvox.encode(generate_pcm_noise(80000), 16000, bitrate=4)) - 4000 == 25
    settings = {"bitrate": 13.7, "block_seconds": 2, "constraint": "resolution", "criterion": "cr-mdl"}
    stereo_data = encode_with_fingerprint(generate_pcm_noise(3 * 48000, 2), 48000, channel_layout="stereo", **settings)
    assert len(stereo_data) - 8000 <= 48


@pytest.mark.parametrize(("seconds", "rate", "channel_count"), [(3, 8000, 1), (3, 44100, 2), (31, 8000, 2)])
def test_bitrate_includes_container_and_excludes_tags(seconds, rate, channel_count):
    samples = generate_pcm_noise(seconds * rate, channel_count)
    untagged, tagged = (
        encode_with_fingerprint(samples, rate, bitrate=12, tags=tags) for tags in ({}, {"a": "b" * 500})
    )
    for data in (mixvox.encode(samples, rate, bitrate=12), untagged):
        assert len(data) == pytest.approx(1500 * seconds, abs=2 + seconds // 5)
    assert len(tagged) - len(untagged) == pytest.approx(515, abs=10)


@pytest.mark.parametrize("frame_count", [0, 900, 4300])
def test_info_returns_tags_layout_settings_and_fingerprint(frame_count):
    tags = {"title": "Grüße 你好\n\0\x1b[2J", "": "", "mono": "stereo", "notes": "x" * 5000}
    settings = {"order": "backward", "block_seconds": 1}
    samples = generate_pcm_noise(frame_count, 3)
    data = encode_with_fingerprint(samples, RATE, tags=tags, channel_layout="FL+FR+FC", **settings)
    info = mixvox.info(data)
    assert (info.tags, info.channel_layout) == (tags, "FL+FR+FC")
    assert (info.settings, info.fingerprint) == (settings, FINGERPRINT)
    assert {info, mixvox.info(data), pickle.loads(pickle.dumps(info))} == {info}
    assert json.loads(json.dumps(asdict(info)))["tags"] == tags
    assert mixvox.decode(data)[0].shape == (frame_count, 3)


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ({}, {"quality": 5}),
        *[({"quality": quality},) * 2 for quality in (0, 0.001, 7.25, 10)],
        *[({"bitrate": bitrate},) * 2 for bitrate in (4, 13.7, 40, 63.999)],
        ({"bitrate": 40 / 3}, {"bitrate": 13.333}),
    ],
)
def test_quality_and_bitrate_are_stored_with_three_decimals(requested, expected, monkeypatch):
    monkeypatch.setattr(PassthroughCodec, "has_quality_scale", True)
    info = mixvox.info(mixvox.encode(generate_pcm_noise(900), RATE, **requested))
    assert (info.settings, info.tags, info.channel_layout) == ({**expected, "block_seconds": 10}, {}, None)


def test_fingerprint_is_validated_and_may_be_set_before_or_after_writing():
    samples = generate_pcm_noise(4300, 1)
    with mixvox.Writer(pipe := UnseekableStream(), RATE, block_seconds=1, bitrate=8) as writer:
        for invalid_value in ("", "abc", "xy", "00" * 33, b"00"):
            with pytest.raises(MixvoxError, match="hexadecimal"):
                writer.fingerprint = invalid_value
        writer.fingerprint = FINGERPRINT
        writer.write(samples)
    assert pipe.getvalue() == encode_with_fingerprint(samples, RATE, block_seconds=1, bitrate=8)
    with pytest.raises(MixvoxError, match="closed"):
        writer.fingerprint = "00"


def test_info_command_prints_optional_fields_and_escapes_tags(tmp_path):
    tags = {"title\r": "one\ntwo\x1b[2J\x9b\u202e é"}
    (path := tmp_path / "a.mxv").write_bytes(
        encode_with_fingerprint(generate_pcm_noise(900, 2), RATE, bitrate=12, tags=tags, channel_layout="stereo")
    )
    text_output, json_output = (
        CliRunner().invoke(info_command, [str(path), *options], color=True).output for options in ([], ["--json"])
    )
    assert text_output.split("; ")[-4:] == [
        "made with bitrate=12, block_seconds=10",
        "layout stereo",
        f"fingerprint {FINGERPRINT}",
        r"tags title\r='one\ntwo\x1b[2J\x9b\u202e é'" + "\n",
    ]
    assert json_output.isascii()
    assert json.loads(json_output).items() >= asdict(mixvox.info(path)).items()


def test_integer_samples_are_scaled_and_saturated():
    pcm = np.array([-32768, -1, 0, 32767], np.int16)
    for samples in (pcm, pcm.astype(">i2"), pcm.astype(np.int32) << 16, pcm / 32768, list(pcm / 32768)):
        np.testing.assert_array_equal(mixvox.decode(mixvox.encode(samples, RATE), dtype="int16")[0], pcm, strict=True)
    overloaded = mixvox.encode([-4, -1, 1, 4.0], RATE)
    assert mixvox.decode(overloaded, dtype="int16")[0].tolist() == [-32768, -32768, 32767, 32767]
    assert mixvox.decode(overloaded, dtype="int32")[0].tolist() == [-(2**31), -(2**31), 2**31 - 1, 2**31 - 1]
    assert mixvox.decode(overloaded, dtype="float64")[0].tolist() == [-4, -1, 1, 4]


@pytest.mark.parametrize(
    ("samples", "rate", "keywords", "message"),
    [
        (generate_pcm_noise(2, 500), RATE, {}, r"transpose a \(channels, frames\)"),
        (np.zeros((5, 2, 2)), RATE, {}, "shape"),
        (np.array([0, np.inf]), RATE, {}, "NaN or infinity"),
        (np.arange(9), RATE, {}, "int64"),
        (generate_pcm_noise(99) * 32768, RATE, {}, "full scale 1"),
        (generate_pcm_noise(9), 0, {}, "sample_rate must be from 1000 to 192000"),
        (generate_pcm_noise(9), 8000.5, {}, "sample_rate must be an integer, not 8000.5"),
        (generate_pcm_noise(9), RATE, {"bitrate": 100}, "4 to 64 kb/s"),
        (generate_pcm_noise(9), RATE, {"bitrate": np.nan}, "nan kb/s is out of range"),
        (generate_pcm_noise(9, 3), RATE, {"bitrate": 8}, "too low for 3 different channels"),
        (generate_pcm_noise(9), RATE, {"bitrate": 8, "quality": 3}, "mutually exclusive: got quality=3, bitrate=8"),
        (generate_pcm_noise(9), RATE, {"quality": 3}, "no quality scale"),
        (generate_pcm_noise(9), RATE, {"bit_rate": 8}, "no option 'bit_rate'"),
        (generate_pcm_noise(9), RATE, {"order": "sideways"}, "forward or backward"),
        (generate_pcm_noise(9), RATE, {"block_seconds": 0}, "from 1 to 10"),
        (generate_pcm_noise(9), RATE, {"tags": {"track": 1}}, "must be strings"),
        (generate_pcm_noise(9), RATE, {"tags": "title"}, "must be a dictionary"),
        (generate_pcm_noise(9), RATE, {"tags": {"title": "\udcff"}}, "not valid Unicode"),
        (generate_pcm_noise(9), RATE, {"tags": {"lyrics": "é" * 2**19}}, "limit of 1 MiB"),
        (generate_pcm_noise(9), RATE, {"channel_layout": "stereo"}, "for 2 channels, not 1"),
        (generate_pcm_noise(9), RATE, {"channel_layout": "surround"}, "must be a layout such as .* not 'surround'"),
    ],
)
def test_encode_error_describes_invalid_argument(samples, rate, keywords, message):
    with pytest.raises(MixvoxError, match=message):
        mixvox.encode(samples, rate, **keywords)


def test_encode_passes_options_to_codec():
    assert mixvox.decode(mixvox.encode([0.25, 0.5], RATE, order="backward"))[0].tolist() == [0.5, 0.25]


def test_decode_fails_when_output_exceeds_array_limit():
    blocks = [Block(index, index == 99, 1920000, [None] * 32) for index in range(100)]
    header = build_test_header(MODEL, 192000, channel_count=32, block_seconds=10)
    data = pack_file(header, blocks, frame_count=192_000_000)
    assert mixvox.info(data).duration == 1000
    with pytest.raises(MixvoxError, match="by range, or in blocks"):
        mixvox.decode(data)


def test_custom_model_is_embedded_or_identified_by_hash(tmp_path):
    custom_model, other_model = (
        ModelFile.from_arrays(MODEL_KIND, {"weights": np.full(500, value)}) for value in (1, 2)
    )
    (path := tmp_path / "custom.safetensors").write_bytes(custom_model.data)
    samples = generate_pcm_noise(2000)
    embedded, external = (mixvox.encode(samples, RATE, model=path, embed_model=embed) for embed in (True, False))
    assert (mixvox.info(embedded).embedded_bytes, mixvox.info(external).embedded_bytes) == (len(custom_model.data), 0)
    corrupt = embedded[:999] + b"?" + embedded[1000:]
    for data, model in ((embedded, None), (external, path), (corrupt, path)):
        np.testing.assert_array_equal(mixvox.decode(data, model=model)[0], samples)
    for data, model, message in (
        (external, None, ""),
        (external, other_model, other_model.hash),
        (corrupt, None, "damaged"),
    ):
        with pytest.raises(MixvoxError, match=f"{custom_model.hash}.*{message}"):
            mixvox.decode(data, model=model)


def test_decoder_finds_replaced_bundled_model_by_hash(tmp_path, monkeypatch):
    old_model = ModelFile.from_arrays(MODEL_KIND, {"weights": np.ones(1)})
    data = mixvox.encode([0.5], RATE, model=old_model, embed_model=False)
    (tmp_path / f"{registry.DEFAULT_NAME}-{old_model.hash}.safetensors").write_bytes(old_model.data)
    monkeypatch.setattr(registry, "BUNDLED_MODEL_DIRECTORY", tmp_path)
    assert mixvox.decode(data)[0].tolist() == [0.5]
