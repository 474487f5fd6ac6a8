"""Write the golden files: an example of everything that mixvox stores, with its decoded output on this machine.

The output of every release must remain decodable, so this script never replaces a file. Each release has a directory:

    python tests/golden/write.py tests/golden/0.2
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import soundfile
import soxr

import mixvox
from mixvox.codecs import registry
from mixvox.dsp import g711

SPEECH, SPEECH_RATE = soundfile.read(Path(__file__).parents[2] / "examples" / "speech.wav", dtype="float32")
ROW_BITS = (2, 13, 48, 79, 96, 256, 1000)  # these reach the single-Gaussian, companded and trellis coders, and padding
STREAM_TARGETS = {
    "short": {"bits": 3},
    "middle": {"bits": 20},
    "long": {"bits": 128},
    "distortion": {"distortion": 0.01},
}


def extract_speech(rate, seconds):
    return soxr.resample(SPEECH, SPEECH_RATE, rate)[rate // 2 :][: int(seconds * rate)]


def generate_recordings(model_paths):
    """Yield the file stem, the samples, their rate and the encoding settings of each golden recording."""
    for name in registry.list_lossy_codec_names():
        codec = registry.load_mono_codec(registry.shipped_model(name))
        yield name, extract_speech(16000, 1), 16000, {"codec": name}
        for label, bitrate in zip(("lowest", "highest"), codec.get_bitrate_range(), strict=True):
            yield f"{name}-{label}", extract_speech(8000, 0.4), 8000, {"codec": name, "bitrate": bitrate}
        for option, values in codec.options.items() if name != "adaptive" else ():  # its option is for arrays
            for value in values:
                yield f"{name}-{option}-{value}", extract_speech(8000, 0.4), 8000, {"codec": name, option: value}
    yield "adaptive-full-band", extract_speech(44100, 0.5), 44100, {}
    speech_with_tone = extract_speech(48000, 0.25) + 0.02 * np.sin(1.5 * np.arange(12000))
    yield "adaptive-upper-tone", speech_with_tone, 48000, {"quality": 7}
    talkspurts = np.concatenate([extract_speech(8000, 0.5), np.full(800, 8 / 32768), extract_speech(8000, 2) / 20])
    yield "adaptive-silence-and-levels", talkspurts, 8000, {}
    hum = 0.3 * np.sin(2 * np.pi * 50 * np.arange(6400) / 8000)
    yield "adaptive-bass", extract_speech(8000, 0.8) + hum, 8000, {}
    yield "adaptive-blocks", extract_speech(8000, 2.4), 8000, {"block_seconds": 1}
    speech = extract_speech(8000, 1)
    yield "stereo-independent", np.stack([speech, speech[::-1]], axis=1), 8000, {}
    angles = np.repeat([0.3, -0.7, 0], [3000, 3000, 2000])
    yield "stereo-segments", np.stack([speech * np.cos(angles), speech * np.sin(angles)], axis=1), 8000, {}
    speech = extract_speech(22050, 0.5)
    yield "stereo-delay", np.stack([0.7 * speech[:-9], speech[9:]], axis=1), 22050, {"bitrate": 30}
    mono = extract_speech(11025, 1.6)
    three_channels = np.stack([mono, 0 * mono, -mono], axis=1)
    yield "blocks-and-channels", three_channels, 11025, {"codec": "mlt", "block_seconds": 1}
    yield "scaled-copy", np.outer(extract_speech(8000, 0.4), [-0.3, 1, 0.6]), 8000, {"codec": "mlt"}
    for model in model_paths:
        yield f"{model.stem}-embedded", extract_speech(8000, 0.4), 8000, {"model": model}
        yield f"{model.stem}-apart", extract_speech(8000, 0.4), 8000, {"model": model, "embed_model": False}


def write_recordings(directory):
    """Write the .mxv files. Each own-CODEC.safetensors in `directory` is a custom model from `mixvox train`."""
    for name, samples, rate, settings in generate_recordings(sorted(directory.glob("own-*.safetensors"))):
        if not (path := directory / f"{name}.mxv").exists():
            mixvox.write(path, samples, rate, **settings)
            decoded, _ = mixvox.read(path, dtype="int16", model=settings.get("model"))
            soundfile.write(path.with_suffix(".flac"), decoded, rate)


def generate_lossless_recordings():
    """Yield the file stem and the samples, at 8 kHz, of recordings that cover all of the lossless syntax."""
    speech, noise = extract_speech(8000, 2.01), np.random.default_rng(0).integers(-(2**31), 2**31, 600, np.int32)
    yield "speech", np.int16(speech * 32768)
    yield "covariance-reset", np.concatenate([np.full(8000, 9, np.int16), np.int16(speech[:300] * 32768)])
    speech = speech[:600]
    pcm, silence = np.int32(speech * 2**23) << 8, np.zeros(600, np.int32)
    tone = np.int32(2e9 * np.sin(0.1 * np.arange(600)))
    clicks = np.where(np.arange(600) % 150 == 149, noise, 0)
    yield "channels", np.stack([pcm, silence, pcm, noise, np.roll(pcm, 2) // 3, tone, clicks], axis=1)
    for name, values in (("mulaw", g711.MULAW_VALUES), ("alaw", g711.ALAW_VALUES)):
        nearest_values = values[np.abs(32768 * speech[:, None] - values).argmin(axis=1)]
        yield name, np.concatenate([nearest_values, values]) / 32768
    for dtype in (np.float32, np.float64):
        exceptions = np.array([0, -0.0, np.inf, -np.inf, np.nan, np.finfo(dtype).smallest_subnormal], dtype)
        yield dtype.__name__, np.concatenate([speech * dtype(0.7), exceptions])


def write_lossless_recordings(directory):
    """Write each .mxv file with the very samples that it was given, in a .npy file."""
    for name, samples in generate_lossless_recordings():
        if not (path := directory / f"lossless-{name}.mxv").exists():
            mixvox.write(path, samples, 8000, codec="lossless")
            np.save(path.with_suffix(".npy"), samples)


def write_packets(path):
    """Write gmm packets of varying sizes. A size of 0 denotes a lost packet."""
    frames = extract_speech(8000, 0.8).reshape(-1, 160)
    sizes = np.resize([40, 10, 23, 160, 61, 40, 17], len(frames))
    encoder, decoder = mixvox.PacketEncoder(), mixvox.PacketDecoder("int16")
    packets = [encoder.encode(frame, size) for frame, size in zip(frames, sizes, strict=True)]
    packets[20] = packets[30] = packets[31] = b""
    decoded = [decoder.decode(packet or None) for packet in packets]
    data = np.frombuffer(b"".join(packets), np.uint8)
    np.savez_compressed(path, data=data, sizes=[len(packet) for packet in packets], decoded=decoded)


def write_adaptive_packets(path):
    """Write a packet stream for three configurations. Packet 2 is lost, and is recovered from the FEC in packet 3."""
    arrays = {}
    for rate, frame_ms in ((8000, 20), (16000, 40), (48000, 60)):
        settings = {"codec": "adaptive", "sample_rate": rate, "frame_ms": frame_ms}
        encoder = mixvox.PacketEncoder(**settings, expected_loss=0.1)
        decoder = mixvox.PacketDecoder("int16", **settings)
        frames = extract_speech(rate, 1)[: 6 * encoder.frame_length].reshape(6, -1)
        packets = [
            encoder.encode(frame, bitrate * frame_ms // 8)
            for frame, bitrate in zip(frames, (12, 8, 16, 24, 64, 10), strict=True)
        ]
        decoded = [
            decoder.decode(None, packets[3]) if index == 2 else decoder.decode(packet)
            for index, packet in enumerate(packets)
        ]
        padded = [np.frombuffer(packet.ljust(8 * frame_ms, b"\0"), np.uint8) for packet in packets]
        arrays |= {f"{rate}-{frame_ms}": padded, f"decoded-{rate}-{frame_ms}": decoded}
    np.savez_compressed(path, **arrays)


def write_vectors(path):
    """Write a vector model, its pickles, and codes of every kind. The last two test rows are outliers."""
    rng = np.random.default_rng(0)
    means, mixing_matrices = 2 * rng.normal(size=(3, 24)), rng.normal(size=(3, 24, 24)) / 5
    labels = rng.integers(3, size=1012)
    rows = means[labels] + np.einsum("nij,nj->ni", mixing_matrices[labels], rng.normal(size=(1012, 24)))
    training_rows, test_rows = rows[:1000], rows[1000:] * np.repeat([1, 5, 100], [10, 1, 1])[:, None]
    quantizer = mixvox.MixtureQuantizer(n_components=3, random_state=0).fit(training_rows)
    quantizer.save(path.with_suffix(".safetensors"))
    arrays = {}
    for bits in ROW_BITS:
        arrays[f"rows-{bits}"] = codes = quantizer.encode(test_rows, bits)
        arrays[f"decoded-rows-{bits}"] = quantizer.decode(codes, bits)
        if bits in (48, 256):  # a quantiser caches its last coder, and these sizes use one of each kind
            path.with_name(f"{path.stem}-after-{bits}-bits.pickle").write_bytes(pickle.dumps(quantizer))
    for name, target in STREAM_TARGETS.items():
        stream = quantizer.encode_stream(test_rows, **target)
        arrays[f"stream-{name}"] = np.frombuffer(stream, np.uint8)
        arrays[f"decoded-stream-{name}"] = quantizer.decode_stream(stream)
    np.savez_compressed(path, **arrays)


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    directory.mkdir(exist_ok=True)
    write_recordings(directory)
    write_lossless_recordings(directory)
    writers = {
        "packets.npz": write_packets,
        "adaptive-packets.npz": write_adaptive_packets,
        "vectors.npz": write_vectors,
    }
    for name, write_file in writers.items():
        if not (directory / name).exists():
            write_file(directory / name)
