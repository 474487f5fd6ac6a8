"""The lossless codec returns every bit of an array, at close to the entropy of signals for which that is known."""

import io
from pathlib import Path

import numpy as np
import pytest
import soundfile
from packing import find_block_offsets, pack_file, parse_file
from recordings import RATE, SPEECH, encode_with_soundfile
from reference_lossless_decoder import decode_payload

import mixvox
from mixvox.container import encoder
from mixvox.container.syntax.structures import MAX_BLOCK_BYTES
from mixvox.dsp import g711

DTYPES = np.int16, np.int32, np.float32, np.float64
PCM = np.int16(SPEECH * 32768)
GOLDEN_PATHS = sorted(Path(__file__).with_name("golden").glob("*/lossless-*.mxv"))


def encode_and_check(samples, sample_rate=RATE, **settings):
    """Return the file for `samples`, after asserting that it decodes to the same bits."""
    data = mixvox.encode(samples, sample_rate, codec="lossless", **settings)
    decoded, _ = mixvox.decode(data, dtype=samples.dtype)
    assert len(decoded) == len(samples)
    assert decoded.tobytes() == samples.tobytes()
    return data


def generate_segment(rng, dtype, length):
    """Return a signal of a random kind, from those that stress the predictor or the representation of floats."""
    is_float = np.dtype(dtype).kind == "f"
    limits = np.finfo(dtype) if is_float else np.iinfo(dtype)
    extremes = [0, 1, -1, limits.min, limits.max]
    if is_float:
        extremes += [-0.0, np.inf, -np.inf, np.nan, limits.smallest_subnormal, limits.smallest_normal]
    extremes, full_scale = np.array(extremes, dtype), 1 if is_float else limits.max
    random_bits = np.frombuffer(rng.bytes(length * np.dtype(dtype).itemsize), dtype)  # with NaNs of any payload
    level = 2.0 ** rng.uniform(limits.minexp - 20, limits.maxexp - 1) if is_float else full_scale * rng.random() ** 8
    speech = SPEECH[8000:][:length].astype(np.float64)
    segments = (
        np.resize(rng.choice(extremes, rng.integers(1, 4)), length),  # constant or alternating
        rng.choice(extremes, length),
        random_bits,
        np.where(rng.random(length) < 0.02, random_bits, (full_scale * speech).astype(dtype)),
        np.where(rng.random(length) < 0.02, rng.choice(extremes, length), 0),
        level * speech,
        level * np.sin(rng.random() * np.arange(length)),
        rng.choice(g711.MULAW_VALUES, length).astype(np.float64) / 32768 * (full_scale + (not is_float)),
    )
    return segments[rng.integers(len(segments))].astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_mixtures_of_extreme_signals_round_trip(dtype):
    for seed in range(150):
        rng = np.random.default_rng(seed)
        lengths = [seed] if seed < 40 else rng.integers(1, 500, rng.integers(1, 4))
        channels = [
            np.concatenate([generate_segment(rng, dtype, length) for length in lengths])
            for _ in range(rng.integers(1, 4))
        ]
        samples = np.stack(channels, axis=1)
        assert len(encode_and_check(samples, 1000)) < samples.nbytes + 70, f"seed {seed}"


@pytest.mark.parametrize("dtype", [np.int16, np.int32])
def test_ill_conditioned_signals_of_the_maximum_slice_length_compress(dtype):
    full_scale, times = np.iinfo(dtype).max, np.arange(1 << 16)
    for signal in (np.ones(len(times)), (-1.0) ** times, np.sin(0.1 * times)):
        samples = (full_scale * signal).astype(dtype)
        assert len(encode_and_check(samples, 48000)) < samples.nbytes / 6


def test_autoregressive_process_takes_close_to_its_entropy():
    samples, deviation = np.zeros(32000), 100
    for index, innovation in enumerate(np.random.default_rng(0).normal(0, deviation, len(samples))):
        samples[index] = round(1.8 * samples[index - 1] - 0.9 * samples[index - 2] + innovation)
    entropy_bits = np.log2(deviation * np.sqrt(2 * np.pi * np.e))
    assert 0 < 8 * len(encode_and_check(np.int16(samples))) / len(samples) - entropy_bits < 0.15


def test_speech_is_smaller_than_flac():
    assert len(encode_and_check(PCM)) < 0.95 * len(encode_with_soundfile("FLAC", None, PCM, compression_level=1))


def test_16_bit_values_take_the_same_size_in_every_sample_format():
    arrays = PCM, PCM.astype(np.int32), PCM.astype(np.int32) << 16, np.float32(PCM / 32768), PCM / 32768
    assert len({len(encode_and_check(samples)) for samples in arrays}) == 1


def test_silent_duplicate_and_correlated_channels_are_nearly_free():
    mono_size = len(encode_and_check(PCM))
    assert len(encode_and_check(np.stack([0 * PCM, PCM, PCM], axis=1))) < mono_size + 30
    assert len(encode_and_check(np.stack([PCM, PCM[::-1] // 4096, -np.roll(PCM, 3)], axis=1))) < 1.1 * mono_size
    assert len(encode_and_check(np.zeros(60 * RATE, np.int16))) < 800
    assert len(encode_and_check(np.insert(PCM, 20000, np.zeros(RATE, np.int16)))) < mono_size + 400


@pytest.mark.parametrize(("subtype", "values"), [("ULAW", g711.MULAW_VALUES), ("ALAW", g711.ALAW_VALUES)])
def test_g711_values_match_libsndfile_and_take_fewer_bits_than_their_codes(subtype, values):
    def decode_codes(codes):
        return soundfile.read(
            io.BytesIO(codes), dtype="int16", samplerate=RATE, channels=1, subtype=subtype, format="RAW"
        )[0]

    np.testing.assert_array_equal(values, decode_codes(bytes(range(256))))
    codes = encode_with_soundfile("RAW", subtype)
    assert len(encode_and_check(decode_codes(codes))) < 0.6 * len(codes)


@pytest.mark.parametrize("path", GOLDEN_PATHS, ids=lambda path: path.stem)
def test_decoder_that_follows_the_format_page_returns_the_golden_samples(path):
    _, (block,), *_ = parse_file(path.read_bytes())
    assert decode_payload(block.channels[0]).tobytes() == np.load(path.with_suffix(".npy")).tobytes()


def test_ranges_across_slices_and_blocks_equal_the_input():
    data = encode_and_check(PCM, 2000, threads=2)
    for start, stop in ((0, 1), (3999, 4001), (4000, 8000), (19999, 28001), (len(PCM) - 1, None)):
        np.testing.assert_array_equal(mixvox.decode(data, start, stop, "int16")[0], PCM[start:stop])


def test_chunks_of_different_sample_formats_keep_their_values():
    chunks = np.int16([1, -32768]), np.int32([2**31 - 1, 1]), np.float32([0.1])
    with mixvox.Writer(stream := io.BytesIO(), RATE, codec="lossless") as writer:
        for chunk in chunks:
            writer.write(chunk)
    expected = [2**-15, -1, 1 - 2**-31, 2**-31, float(chunks[2][0])]
    assert mixvox.decode(stream.getvalue(), dtype="float64")[0].tolist() == expected


@pytest.mark.filterwarnings("error")
def test_non_finite_samples_convert_to_other_formats():
    data = mixvox.encode([np.nan, np.inf, -1e300, 0.5], RATE, codec="lossless")
    assert mixvox.decode(data, dtype="int16")[0].tolist() == [0, 32767, -32768, 16384]
    np.testing.assert_array_equal(mixvox.decode(data)[0], [np.nan, np.inf, -np.inf, 0.5])


def test_checksum_detects_wrong_samples_in_a_block_with_a_valid_crc():
    header, (block,), *_ = parse_file(encode_and_check(PCM))
    payload = bytearray(block.channels[0])
    payload[-3] ^= 1
    data = pack_file(header, [block._replace(channels=[bytes(payload)])])
    np.testing.assert_array_equal(mixvox.decode(data, 0, 100, "int16")[0], PCM[:100])  # from another slice
    with pytest.raises(mixvox.DamagedError):
        mixvox.decode(data)


def test_salvage_returns_the_other_blocks_exactly():
    data = bytearray(encode_and_check(PCM, block_seconds=1))
    data[find_block_offsets(data)[1] + 100] ^= 1
    with pytest.warns(UserWarning):
        samples, _ = mixvox.decode(bytes(data), dtype="int16", salvage=True)
    np.testing.assert_array_equal(samples, np.where(np.arange(len(PCM)) // RATE == 1, 0, PCM))


@pytest.mark.parametrize("keyword", ["quality", "bitrate"])
def test_encode_rejects_a_rate_target(keyword):
    with pytest.raises(mixvox.MixvoxError, match=f"lossless .*{keyword}=5"):
        mixvox.encode(PCM, RATE, codec="lossless", **{keyword: 5})


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float16])
def test_encode_rejects_other_sample_formats(dtype):
    with pytest.raises(mixvox.MixvoxError, match=dtype.__name__):
        mixvox.encode(np.ones(10, dtype), RATE, codec="lossless")


@pytest.mark.parametrize(("sample_rate", "channel_count"), [(48000, 8), (48000, 32), (192000, 8), (192000, 29)])
def test_blocks_are_as_long_as_incompressible_samples_allow(sample_rate, channel_count):
    data = mixvox.encode(np.zeros((1, channel_count)), sample_rate, codec="lossless")
    bytes_per_second = 1.5 * 8 * sample_rate * channel_count  # the last block may be half as long again
    assert mixvox.info(data).settings["block_seconds"] == min(MAX_BLOCK_BYTES // bytes_per_second, 10)


def test_block_over_the_size_limit_is_an_error_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "_MAX_PAYLOAD_BYTES", 1000)
    with pytest.raises(mixvox.MixvoxError, match="over the limit of 1,000"):
        mixvox.write(tmp_path / "large.mxv", PCM, RATE, codec="lossless")
    assert not list(tmp_path.iterdir())
