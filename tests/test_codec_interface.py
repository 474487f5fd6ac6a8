"""A new codec needs only its own class and an entry in the registry. This one has no model, and stores integers."""

import numpy as np
import pytest

import mixvox
from mixvox.codecs import registry
from mixvox.codecs.base import Codec

SAMPLE_RATE = 8000


class RawPcmCodec(Codec):
    """Stores the sample size, and then all channels interleaved, as one payload."""

    def encode_block(self, block, samples, rates, target):
        payload = bytes([samples.itemsize]) + samples.astype(samples.dtype.newbyteorder("<")).tobytes()
        return [payload, *[None] * (samples.shape[1] - 1)]

    def decode_block(self, block, frame_range, rates, decoding_rate):
        payload = block.channels[0]
        return np.frombuffer(payload[1:], f"<i{payload[0]}").reshape(block.frame_count, -1).copy()


@pytest.fixture(autouse=True)
def registered_codec(monkeypatch):
    entry = registry.CodecEntry(100, "raw-pcm", None, f"{__name__}.RawPcmCodec")
    monkeypatch.setattr(registry, "ENTRIES", (*registry.ENTRIES, entry))


def generate_samples(dtype, frame_count=27_001):
    limits = np.iinfo(dtype)
    return np.random.default_rng(0).integers(limits.min, limits.max, (frame_count, 3), dtype, endpoint=True)


@pytest.mark.parametrize("dtype", [np.int16, np.int32])
def test_integer_samples_round_trip_exactly_through_blocks_ranges_and_chunks(dtype, tmp_path):
    expected, path = generate_samples(dtype), tmp_path / "raw.mxv"
    with mixvox.Writer(path, SAMPLE_RATE, channels=3, codec="raw-pcm", block_seconds=1) as writer:
        for chunk in np.array_split(expected, 7):
            writer.write(chunk)

    np.testing.assert_array_equal(mixvox.read(path, dtype=dtype)[0], expected, strict=True)
    np.testing.assert_array_equal(mixvox.read(path, 7990, 16_010, dtype)[0], expected[7990:16_010])
    np.testing.assert_array_equal(np.concatenate(list(mixvox.blocks(path, 5000, dtype=dtype))), expected)
    assert expected.nbytes < path.stat().st_size < expected.nbytes + 200  # no padding, and no conversion


def test_integer_samples_are_converted_to_the_requested_dtype():
    samples = generate_samples(np.int16)
    data = mixvox.encode(samples, SAMPLE_RATE, codec="raw-pcm")
    np.testing.assert_array_equal(mixvox.decode(data)[0], np.float32(samples / 32768), strict=True)
    np.testing.assert_array_equal(mixvox.decode(data, dtype="int32")[0], samples.astype(np.int32) << 16)


def test_integer_samples_are_resampled_on_request():
    def generate_tone(sample_rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(sample_rate) / sample_rate)

    samples = np.int16(32768 * generate_tone(SAMPLE_RATE))
    actual, _ = mixvox.decode(mixvox.encode(samples, SAMPLE_RATE, codec="raw-pcm"), sample_rate=16000)
    np.testing.assert_allclose(actual[500:-500], generate_tone(16000)[500:-500], atol=1e-4)


def test_info_reports_no_model():
    info = mixvox.info(mixvox.encode(generate_samples(np.int16), SAMPLE_RATE, codec="raw-pcm"))
    assert (info.codec, info.model, info.channels) == ("raw-pcm", None, 3)


@pytest.mark.parametrize("keyword", ["quality", "bitrate"])
def test_encode_rejects_a_rate_target_when_codec_has_no_rate_control(keyword):
    with pytest.raises(mixvox.MixvoxError, match=f"raw-pcm .*{keyword}=5"):
        mixvox.encode(generate_samples(np.int16), SAMPLE_RATE, codec="raw-pcm", **{keyword: 5})


def test_chunks_of_different_sample_formats_encode_as_their_float_values(tmp_path):
    samples = generate_samples(np.int16, 4000)[:, 0] // 8
    with mixvox.Writer(tmp_path / "mixed.mxv", SAMPLE_RATE, codec="mlt") as writer:
        writer.write(samples[:1000])
        writer.write(samples[1000:2000] / 32768)
        writer.write((samples[2000:].astype(np.int32) << 16).astype(">i4"))
    assert (tmp_path / "mixed.mxv").read_bytes() == mixvox.encode(samples, SAMPLE_RATE, codec="mlt")
