"""Packets of the `gmm` codec, which is the default of `PacketEncoder` and `PacketDecoder`."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

import mixvox
from mixvox.evaluation.metrics import compute_raw_pesq, compute_snr

LAG = mixvox.PacketDecoder.lag


@pytest.fixture(scope="module")
def frames():
    samples, rate = soundfile.read(Path(__file__).parents[1] / "examples/speech.wav", dtype="float32")
    return soxr.resample(samples, rate, 8000)[: 140 * 160].reshape(-1, 160)


def encode_frames(frames, sizes):
    encoder = mixvox.PacketEncoder()
    return [encoder.encode(frame, size) for frame, size in zip(frames, np.resize(sizes, len(frames)), strict=True)]


def decode_packets(packets, lost_indices=(), dtype="float32"):
    decoder = mixvox.PacketDecoder(dtype)
    return np.array([decoder.decode(None if n in lost_indices else packet) for n, packet in enumerate(packets)])


def measure_aligned(metric, frames, decoded):
    """Return `metric` of the input and the output, after compensating for the delay."""
    return metric(frames.ravel()[:-LAG], decoded.ravel()[LAG:])


def test_packets_have_requested_size(frames):
    sizes = np.random.default_rng(0).permutation(mixvox.PacketEncoder.sizes)
    packets = encode_frames(np.resize(frames, (len(sizes), 160)), sizes)
    assert [len(packet) for packet in packets] == sizes.tolist()
    assert measure_aligned(compute_snr, frames, decode_packets(packets)[: len(frames)]) > 12


def test_delay_is_52_ms_and_snr_rises_with_size(frames):
    assert (LAG + 160) / 8 == 52
    outputs = [decode_packets(encode_frames(frames, size)) for size in (10, 20, 40, 80)]
    snrs_db = [measure_aligned(compute_snr, frames, decoded) for decoded in outputs]
    assert np.diff(snrs_db).min() > 3
    assert snrs_db[-1] > 22


@pytest.mark.parametrize("scale", [0.02, 1, 3])
def test_pesq_is_high_at_any_level(frames, scale):
    decoded = decode_packets(encode_frames(frames * scale, 40))
    assert measure_aligned(compute_raw_pesq, frames * scale, decoded) > 3.95


def test_loss_changes_only_16_ms_on_each_side(frames):
    packets = encode_frames(frames, [40, 23, 57])
    changed = np.flatnonzero(decode_packets(packets) != decode_packets(packets, lost_indices={50})) - LAG
    start = 50 * 160 - LAG // 2  # of the lost packet's samples in the input
    assert start - 128 <= changed.min() < changed.max() < start + 160 + 128


def test_concealment_scores_above_silence(frames):
    packets, lost_indices = encode_frames(frames, 40), range(5, 140, 10)
    silenced = [bytes(40) if n in lost_indices else packet for n, packet in enumerate(packets)]
    concealed_pesq = measure_aligned(compute_raw_pesq, frames, decode_packets(packets, lost_indices))
    assert concealed_pesq > measure_aligned(compute_raw_pesq, frames, decode_packets(silenced)) + 0.3


def test_concealment_fades_out_in_long_loss_and_is_silent_for_first_packet(frames):
    decoded = decode_packets(encode_frames(frames, 40), lost_indices={0, *range(50, 140)}, dtype="int16")
    assert decoded[51].any()
    assert not decoded[0].any()
    assert not decoded[80:].any()


def test_decode_accepts_random_bytes_of_valid_size():
    rng = np.random.default_rng(0)
    assert np.isfinite(decode_packets([rng.bytes(size) for size in mixvox.PacketDecoder.sizes])).all()


def test_invalid_arguments_raise_specific_errors():
    encoder = mixvox.PacketEncoder()
    for size in (9, 161, 20.5):
        with pytest.raises(mixvox.MixvoxError, match="integer from 10 to 160 bytes"):
            encoder.encode(np.zeros(160), size)
    with pytest.raises(mixvox.MixvoxError, match="160 samples"):
        encoder.encode(np.zeros(320), 40)
    with pytest.raises(mixvox.MixvoxError, match=r"not bytes.*frombuffer"):
        encoder.encode(bytes(320), 40)
    with pytest.raises(mixvox.DamagedError, match="3 bytes"):
        mixvox.PacketDecoder().decode(b"abc")
