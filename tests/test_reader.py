"""Tests of `mixvox.Reader`, resampling, partial decoding of blocks and remote files, with the passthrough codec."""

import io
import multiprocessing
import os
import pickle
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import fsspec
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from passthrough_codec import MODEL, PassthroughCodec, generate_pcm_noise, passthrough_codec  # noqa: F401

import mixvox
from mixvox import DamagedError, MixvoxError
from mixvox.codecs import registry
from mixvox.codecs.per_channel.wrapper import PerChannelCodec

RATE = 8000
TOLERANCE = 3e-6  # a tenth of the least significant bit of int16

deterministic_examples = settings(derandomize=True, deadline=None, database=None, max_examples=50)


def encode_file(samples, rate=RATE):
    return mixvox.encode(samples, rate, block_seconds=1)


class LoggingCodec(PassthroughCodec):
    """Logs the range of samples that each call decodes. Its gain of 0.9 makes the boundary correction non-zero."""

    def __init__(self, model, decoded_ranges):
        super().__init__(model)
        self.decoded_ranges = decoded_ranges

    def decode(self, payload, sample_count, coded_rate):
        self.decoded_ranges.append(range(sample_count))
        return super().decode(payload, sample_count, coded_rate) * 0.9


class RandomAccessLoggingCodec(LoggingCodec):
    def decode_range(self, payload, sample_count, coded_rate, sample_range, output_rate):
        self.decoded_ranges.append(sample_range)
        return PassthroughCodec.decode(self, payload, sample_count, coded_rate)[sample_range] * 0.9


@pytest.fixture
def install_codec(monkeypatch):
    """Return a function that makes a logging codec decode every file, and returns that codec's log."""

    def install_codec_class(codec_class):
        ranges = []
        monkeypatch.setattr(registry, "load_codec", lambda entry, model: PerChannelCodec(codec_class(model, ranges)))
        return ranges

    return install_codec_class


OPERATIONS = st.lists(
    st.tuples(st.just("seek"), st.integers(-5000, 5000), st.sampled_from([os.SEEK_SET, os.SEEK_CUR, os.SEEK_END]))
    | st.tuples(st.just("read"), st.integers(-1, 1500), st.sampled_from(["int16", "float64"]), st.booleans())
    | st.tuples(st.just("blocks"), st.integers(50, 900), st.integers(0, 49), st.integers(-1, 2000), st.just("float32")),
    max_size=12,
)


@pytest.mark.parametrize("channel_count", [None, 2])
@deterministic_examples
@given(OPERATIONS)
def test_reader_matches_soundfile_for_any_seeks_and_reads(channel_count, operations):
    samples = generate_pcm_noise(4300, channel_count)
    soundfile.write(wav := io.BytesIO(), np.int16(samples * 32768), 1000, format="WAV")
    wav.seek(0)
    with mixvox.Reader(encode_file(samples, 1000)) as reader, soundfile.SoundFile(wav) as reference:
        assert all(getattr(reader, name) == getattr(reference, name) for name in ("frames", "samplerate", "channels"))
        assert len(reader) == len(samples)
        for method, *arguments in operations:
            if method == "seek" and not 0 <= (0, reference.tell(), 4300)[arguments[1]] + arguments[0] <= 4300:
                with pytest.raises(MixvoxError, match="cannot seek"):
                    reader.seek(*arguments)
                continue
            actual, expected = (getattr(file, method)(*arguments) for file in (reader, reference))
            pairs = zip(list(actual), list(expected), strict=True) if method == "blocks" else [(actual, expected)]
            for pair in pairs:
                np.testing.assert_array_equal(*pair, strict=True)
            assert reader.tell() == reference.tell()
    assert reader.closed


def test_closed_reader_raises_and_leaves_callers_file_open(tmp_path):
    (path := tmp_path / "a.mxv").write_bytes(encode_file(generate_pcm_noise(900)))
    with path.open("rb") as file:
        with mixvox.Reader(file) as reader:
            assert reader.info == mixvox.info(path)
        assert not file.closed
    reader.close()
    for method in (reader.read, reader.tell):
        with pytest.raises(MixvoxError, match=r"a\.mxv: the reader is closed"):
            method()


@pytest.mark.parametrize("source_type", [str, bytes, bytearray, memoryview])
def test_pickled_reader_keeps_position_and_keywords_after_chdir(source_type, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "find_bundled_model", lambda name, model_hash: None)
    data = encode_file(generate_pcm_noise(3 * RATE, 2))
    (tmp_path / "a.mxv").write_bytes(data)
    (tmp_path / "model.safetensors").write_bytes(MODEL.data)
    keywords = {"sample_rate": 4000, "model": "model.safetensors"}
    expected, _ = mixvox.read(data, **keywords)
    with mixvox.Reader("a.mxv" if source_type is str else source_type(data), **keywords) as reader:
        reader.read(100)
        reader.read(100)  # consecutive reads leave a generator in the reader
        monkeypatch.chdir(tmp_path.parent)
        with pickle.loads(pickle.dumps(reader)) as copy, pickle.loads(pickle.dumps(copy)) as second_copy:
            for each_reader in (copy, second_copy, reader):
                np.testing.assert_allclose(each_reader.read(), expected[200:], atol=TOLERANCE, strict=True)


def test_pickling_fails_for_file_object_and_closed_reader(tmp_path):
    (path := tmp_path / "a.mxv").write_bytes(encode_file(generate_pcm_noise(900)))
    with path.open("rb") as file, mixvox.Reader(file) as reader, pytest.raises(MixvoxError, match="path or bytes"):
        pickle.dumps(reader)
    with mixvox.Reader(path) as reader:
        pass
    with pytest.raises(MixvoxError, match="closed"):
        pickle.dumps(reader)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("source_type", ["path", "buffered", "unbuffered"])
def test_forked_processes_read_one_reader_concurrently(source_type, tmp_path):
    samples = generate_pcm_noise(40 * RATE)
    (path := tmp_path / "a.mxv").write_bytes(encode_file(samples))

    def check_crops(starts):
        for start in starts:
            reader.seek(start)
            np.testing.assert_array_equal(reader.read(100), samples[start : start + 100])

    with (
        path.open("rb", buffering=-(source_type == "buffered")) as file,
        mixvox.Reader(path if source_type == "path" else file) as reader,
    ):
        path.unlink()  # the processes must use the open file
        starts = np.random.default_rng(0).integers(0, len(samples) - 100, (4, 1000))
        processes = [multiprocessing.get_context("fork").Process(target=check_crops, args=[row]) for row in starts]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        assert [process.exitcode for process in processes] == [0] * 4
        check_crops(starts[0])


@pytest.mark.parametrize("sample_rate", [None, 11025])
@pytest.mark.parametrize("start_seconds", [0, 0.5, 0.995])
def test_short_consecutive_reads_decode_each_block_once(install_codec, sample_rate, start_seconds):
    data, decoded_ranges = encode_file(generate_pcm_noise(4 * RATE)), install_codec(LoggingCodec)
    with mixvox.Reader(data, sample_rate=sample_rate) as reader:
        start = reader.seek(round(start_seconds * reader.samplerate))
        actual = np.concatenate([reader.read(160) for _ in range(300)])
    assert len(decoded_ranges) == 4
    np.testing.assert_allclose(actual, mixvox.read(data, start, sample_rate=sample_rate)[0], atol=TOLERANCE)


def test_modifying_returned_array_does_not_affect_later_reads():
    samples = generate_pcm_noise(3 * RATE)
    with mixvox.Reader(encode_file(samples)) as reader:
        for count in (100, RATE, RATE, 100):
            reader.seek(0)
            np.testing.assert_array_equal(actual := reader.read(count), samples[:count])
            actual[:] = 0


def test_reader_continues_after_corrupt_block():
    samples = generate_pcm_noise(3 * RATE)
    data = bytearray(encode_file(samples))
    data[6 * RATE] ^= 1
    with mixvox.Reader(data) as reader:
        with pytest.raises(DamagedError, match="from 1 s to 2 s"):
            list(reader.blocks(1000))
        assert reader.tell() == RATE
        reader.seek(2 * RATE)
        np.testing.assert_array_equal(reader.read(), samples[2 * RATE :])
    samples[RATE : 2 * RATE] = 0
    with mixvox.Reader(data, salvage=True) as reader, pytest.warns(UserWarning, match="from 1 s to 2 s") as warnings:
        np.testing.assert_array_equal(np.concatenate(list(reader.blocks(1000))), samples)
    assert len(warnings) == 1


@pytest.mark.parametrize("rate", [RATE, 22050])  # 22050 Hz is resampled to the coded rate
def test_partial_decode_matches_full_decode_at_block_boundary(install_codec, rate):
    left = generate_pcm_noise(3 * rate)
    data = encode_file(np.stack([left, -left, generate_pcm_noise(3 * rate, seed=1)], axis=1), rate)
    install_codec(LoggingCodec)
    expected, _ = mixvox.decode(data)
    install_codec(RandomAccessLoggingCodec)
    for start in range(rate - 12, rate + 12):
        for count in (1, 5, rate - 3):
            np.testing.assert_array_equal(mixvox.decode(data, start, start + count)[0], expected[start : start + count])


def test_random_access_codec_decodes_only_requested_range(install_codec):
    data, decoded_ranges = encode_file(generate_pcm_noise(3 * RATE)), install_codec(RandomAccessLoggingCodec)
    mixvox.read(data, RATE + 1000, RATE + 2000)
    with mixvox.Reader(data) as reader:
        reader.seek(RATE + 1000)
        reader.read(1000)
    padding = RATE // 100
    assert decoded_ranges == [range(padding + 1000, padding + 2000)] * 2
    mixvox.read(data, 1000, 1500, sample_rate=2000)
    assert 2000 < len(decoded_ranges[-1]) < 3200


@pytest.mark.parametrize(("rate", "output_rate"), [(16000, 8000), (8000, 44100), (16000, 7001), (11025, 16000)])
def test_resampling_preserves_timing_and_passband_across_blocks(rate, output_rate):
    def generate_tones(rate, frequencies_hz):
        seconds = np.arange(4 * rate) / rate
        return sum(0.3 * np.sin(2 * np.pi * frequency_hz * seconds) for frequency_hz in frequencies_hz)

    stopband_hz = [5000] if output_rate < rate else []
    data = encode_file(generate_tones(rate, [440.3, 2001.7, *stopband_hz]), rate)
    samples, actual_rate = mixvox.read(data, sample_rate=output_rate)
    assert (actual_rate, len(samples)) == (output_rate, 4 * output_rate)
    errors = np.abs(samples - generate_tones(output_rate, [440.3, 2001.7]))
    assert errors[output_rate // 20 : -output_rate // 20].max() < 2e-4


@deterministic_examples
@given(st.sampled_from([1000, 4000, 7999, 22050, 48000]), st.floats(-1, 1), st.floats(0, 1), st.integers(300, 9000))
def test_resampled_range_matches_slice_of_full_decode(output_rate, start, stop, size):
    data = encode_file(generate_pcm_noise(3 * RATE + 77, 2))
    expected, _ = mixvox.read(data, sample_rate=output_rate)
    start, stop = round(start * len(expected)), round(stop * len(expected))
    chunked = np.concatenate([expected[:0], *mixvox.blocks(data, size, start, stop, sample_rate=output_rate)])
    for actual in (mixvox.read(data, start, stop, sample_rate=output_rate)[0], chunked):
        np.testing.assert_allclose(actual, expected[start:stop], atol=TOLERANCE, rtol=0, strict=True)


@pytest.mark.parametrize(("frame_count", "expected"), [(0, 0), (1, 1), (8, 1), (9, 2)])
def test_resampled_length_is_rounded_up(frame_count, expected):
    with mixvox.Reader(encode_file(generate_pcm_noise(frame_count)), sample_rate=1000) as reader:
        assert (reader.frames, len(reader.read()), reader.info.frames) == (expected, expected, frame_count)


def test_read_rejects_sample_rate_out_of_range():
    with pytest.raises(MixvoxError, match="from 1000 to 192000, not 16"):
        mixvox.read(encode_file(generate_pcm_noise(9)), sample_rate=16)


def test_range_read_over_http_takes_four_small_requests():
    samples, response_sizes = generate_pcm_noise(600_000), []
    data = encode_file(samples, 1000)

    class RangeRequestHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("Content-Length", len(data))
            self.end_headers()

        def do_GET(self):
            first_byte, last_byte = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
            response_sizes.append(last_byte + 1 - first_byte)
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first_byte}-{last_byte}/{len(data)}")
            self.send_header("Content-Length", response_sizes[-1])
            self.end_headers()
            self.wfile.write(data[first_byte : last_byte + 1])

    with HTTPServer(("127.0.0.1", 0), RangeRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            filesystem, path = fsspec.url_to_fs(f"http://127.0.0.1:{server.server_port}/a.mxv")
            with filesystem.open(path, cache_type="none") as file:
                np.testing.assert_array_equal(mixvox.read(file, 300_500, 302_500)[0], samples[300_500:302_500])
                assert (len(response_sizes), sum(response_sizes) < 15_000) == (4, True)
                with mixvox.Reader(file) as reader:
                    reader.seek(-100, os.SEEK_END)
                    np.testing.assert_array_equal(reader.read(), samples[-100:])
        finally:
            server.shutdown()
