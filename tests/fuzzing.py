"""Seeded mutation fuzzers for everything that mixvox parses. The only permitted exception is `MixvoxError`.

Each `fuzz_` function takes a random generator, and returns whether its mutated input was still decoded.

test_fuzzing.py runs the first seeds. For a longer pass, with Numba's bounds checks on:

    NUMBA_BOUNDSCHECK=1 python tests/fuzzing.py --seconds 600
"""

import argparse
import faulthandler
import io
import itertools
import json
import time
import warnings
import zlib
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import recordings
from packing import pack_file, parse_file
from tagged_files import COMPRESSED_FILES, PCM_FILES, build_file

import mixvox
from mixvox.audio.containers.mpeg_audio import is_only_frames
from mixvox.audio.reader import open_audio, read_mono
from mixvox.audio.source_info import SourceInfo
from mixvox.codecs import registry
from mixvox.codecs.block import Block, DuplicateChannel
from mixvox.codecs.lossless.bitstream import slices
from mixvox.container.syntax import chunks, provenance, version2
from mixvox.corpus.classification import LOSSY_AUDIO, InputOptions, classify_file
from mixvox.corpus.decoding import DecodeOptions, decode_file
from mixvox.corpus.encoding import EncodeOptions, encode_file
from mixvox.entropy.varint import encode_varint
from mixvox.models.file import ModelFile
from mixvox.quantizers import vector_stream
from mixvox.units import bits_to_bytes

GOLDEN_DIRECTORY = Path(__file__).with_name("golden")
SPEECH = read_mono(Path(__file__).parent.parent / "examples" / "speech.wav", 16000)[20000:22000]
EDGE_VALUES = (0, 1, 2, 3, 7, 31, 32, 33, 127, 128, 255, 256, 1000, 8000, 65535, 192000, 2**20, 2**27, 2**31, 2**63)
PACKED_TAGS = chunks.pack_pairs([("title", "stereo"), ("ml", "é" * 70)])
TIMEOUT_SECONDS = 120  # for one case, which may have to compile kernels


def pick_one(rng, choices):
    return choices[rng.integers(len(choices))]


def mutate_bytes(rng, data):
    """Return `data` with bytes overwritten, inserted, deleted or truncated, often in the header fields at its start."""
    offset = int(rng.integers(len(data) + 1) if rng.random() < 0.6 else rng.integers(8))
    count = int(2 ** rng.uniform(0, 11))
    filler = pick_one(rng, (rng.bytes(count), rng.bytes(1), bytes(count), b"\xff" * count, data[:count]))
    suffix = data[offset:]
    return data[:offset] + pick_one(rng, (filler + suffix[len(filler) :], filler + suffix, suffix[count:], filler, b""))


def list_option_combinations(codec_name):
    options = registry.load_mono_codec(registry.shipped_model(codec_name)).options
    options = {name: values for name, values in options.items() if name != "coherence"}  # it excludes a bit rate
    return [dict(zip(options, values, strict=True)) for values in itertools.product(*options.values())]


def pick_settings(rng, codec_name):
    min_bitrate, max_bitrate = registry.load_mono_codec(registry.shipped_model(codec_name)).get_bitrate_range()
    bitrate = pick_one(rng, (min_bitrate, 16, max_bitrate))
    return {"bitrate": bitrate, **pick_one(rng, list_option_combinations(codec_name))}


@cache
def encode_valid_block(codec_name, rate, **settings):
    header, (block,), *_ = parse_file(mixvox.encode(SPEECH, rate, codec=codec_name, **settings))
    return header, block


def pick_golden_block(rng):
    """Return the header and block of a golden file, to cover the default codec's rare syntax and first generation."""
    header, blocks, *_ = parse_file(pick_one(rng, sorted(GOLDEN_DIRECTORY.glob("*/adaptive*.mxv"))).read_bytes())
    return pick_golden_block(rng) if header.is_multi_block else (header, blocks[0])


def try_decode(data, **keywords):
    """Return whether `data` decodes, and assert that its samples are then finite."""
    try:
        samples, _ = mixvox.decode(data, **keywords)
    except mixvox.MixvoxError:
        return False
    assert np.isfinite(samples).all()
    return True


def fuzz_payload(rng, codec_name):
    """Decode a mutated payload that has a valid CRC."""
    rate = pick_one(rng, (8000, 16000, 44100))
    header, block = encode_valid_block(codec_name, rate, **pick_settings(rng, codec_name))
    if codec_name == registry.DEFAULT_NAME and rng.random() < 0.6:
        header, block = pick_golden_block(rng)
    (payload,) = block.channels
    header = header._replace(frame_count=pick_one(rng, (1, 33, 4001, *[header.frame_count] * 5)))
    keywords = pick_one(rng, ({}, {}, {"start": 700, "stop": 900}, {"sample_rate": 4000}))
    return try_decode(pack_file(header, [block._replace(channels=[mutate_bytes(rng, payload)])]), **keywords)


def fuzz_stereo(rng):
    """Decode a pair of channels in which one payload, or the pair header, is mutated."""
    header, (block,), *_ = parse_file(pick_one(rng, sorted(GOLDEN_DIRECTORY.glob("*/stereo-*.mxv"))).read_bytes())
    channels, index = list(block.channels), pick_one(rng, (0, 0, 0, 1))
    channels[index] = pick_one(rng, (None, *[mutate_bytes(rng, channels[index])] * 9))
    header = header._replace(frame_count=pick_one(rng, (1, 33, *[header.frame_count] * 5)))
    keywords = pick_one(rng, ({}, {"start": 700, "stop": 900}, {"sample_rate": 8000}, {"channels": [1]}))
    return try_decode(pack_file(header, [block._replace(channels=channels)]), **keywords)


def mutate_lossless_channel(rng, record):
    """Return a slice in which one channel is mutated, but the framing is valid."""
    channels = list(slices.parse_records(record.body[5:]))
    mode, data = channels[index := rng.integers(len(channels))]
    channels[index] = pick_one(rng, (mode, mode, mode, *range(5))), mutate_bytes(rng, data)
    return record._replace(body=record.body[:5] + slices.pack_records(channels))


def fuzz_lossless(rng):
    """Decode a mutated lossless payload that has a valid block CRC. Its own checksums must reject any wrong sample."""
    path = pick_one(rng, sorted(GOLDEN_DIRECTORY.glob("*/lossless-*.mxv")))
    header, (block,), *_ = parse_file(path.read_bytes())
    payload, *other_channels = block.channels
    if rng.random() < 0.3:
        payload = mutate_bytes(rng, payload)
    else:
        payload = slices.pack_records(mutate_lossless_channel(rng, record) for record in slices.parse_records(payload))
    expected = np.load(path.with_suffix(".npy"))
    try:
        data = pack_file(header, [block._replace(channels=[payload, *other_channels])])
        samples, _ = mixvox.decode(data, dtype=expected.dtype)
    except mixvox.MixvoxError:
        return False
    assert samples.tobytes() == expected.tobytes()
    return True


def mutate_array(rng, array):
    if rng.random() < 0.2:
        reshaped = (array[1:], array[:0], array[..., 1:], array[..., :1], array.T, np.concatenate([array] * 2))
        return pick_one(rng, (*reshaped, array.ravel(), array.astype(np.int64), array.astype(np.float64)))
    if array.dtype == bool:
        return ~array
    limits = np.finfo(array.dtype) if array.dtype.kind == "f" else np.iinfo(array.dtype)
    values = (0, 1, -1, limits.min, limits.max, getattr(limits, "smallest_subnormal", 2), 1e9, 1e-9, 1e3, np.nan)
    value = np.array(pick_one(rng, values)).astype(array.dtype)
    mask = rng.random(array.shape) < pick_one(rng, (1 / max(array.size, 1), 0.1, 1))
    return np.where(mask, pick_one(rng, (value, array * value)), array).astype(array.dtype)


def mutate_model(rng, valid_model):
    """Return the bytes of `valid_model` with mutated arrays or settings."""
    arrays, settings = dict(valid_model.arrays), dict(valid_model.settings)
    for _ in range(pick_one(rng, (1, 1, 2))):
        if settings and rng.random() < 0.3:
            value = pick_one(rng, (*EDGE_VALUES, -1, 0.5, 1e-300, np.nan, True, "x", None, [1]))
            settings[pick_one(rng, sorted(settings))] = value
        else:
            key = pick_one(rng, sorted(arrays))
            arrays[key] = mutate_array(rng, np.atleast_1d(arrays[key]))
    data = ModelFile.from_arrays(valid_model.kind, arrays, **settings).data
    return mutate_bytes(rng, data) if rng.random() < 0.1 else data


def fuzz_model(rng, codec_name):
    """Encode and decode with a mutated model that has a valid hash."""
    rate, settings = pick_one(rng, (8000, 16000)), pick_settings(rng, codec_name)
    header, block = encode_valid_block(codec_name, rate, **settings)
    if codec_name == registry.DEFAULT_NAME and rng.random() < 0.5:
        header, block = pick_golden_block(rng)
    data = mutate_model(rng, registry.find_bundled_model(codec_name, header.model_hash))
    header = header._replace(model_hash=ModelFile.compute_hash(data))
    with suppress(mixvox.MixvoxError):
        try_decode(mixvox.encode(SPEECH, rate, model=ModelFile.from_bytes(data), **settings))
    return try_decode(pack_file(header, [block], data))


def forge_file(rng):
    """Return a file in either version that has valid CRCs, but may have invalid fields, chunks or index entries."""
    header, valid_block = encode_valid_block(registry.DEFAULT_NAME, 8000)
    if rng.random() < 0.8:
        header = header._replace(sample_rate=1000, channel_count=2, block_seconds=1, frame_count=None)
    header = header._replace(version=pick_one(rng, (1, 2, 2)))
    block_count, frame_count = (3, 3200) if header.is_multi_block else (1, 0)
    channels = [None, DuplicateChannel(0, -1)][: header.channel_count]
    blocks = [Block(index, index == block_count - 1, 1200, channels) for index in range(block_count)]
    tags = pick_one(rng, (b"", PACKED_TAGS))
    for _ in range(rng.integers(3)):
        value, block_index = pick_one(rng, EDGE_VALUES), rng.integers(block_count)
        match pick_one(rng, ("header", "block", "channel", "order", "length", "tags")):
            case "header":
                fields = {"channel_count": value % 32 + 1, "block_seconds": value % 16}
                fields |= dict.fromkeys(("sample_rate", "coded_rate", "frame_count", "quality", "bitrate"), value)
                header = header._replace(**dict([pick_one(rng, sorted(fields.items()))]))
            case "block":
                fields = pick_one(rng, ({"block_index": value}, {"frame_count": value}, {"is_last": value & 1}))
                blocks[block_index] = blocks[block_index]._replace(**fields)
            case "channel":
                duplicate = DuplicateChannel(value, pick_one(rng, (1, 0.5, 3e38, np.nan)))
                channel = pick_one(rng, (duplicate, *valid_block.channels))
                blocks[block_index] = blocks[block_index]._replace(channels=[channel] * 2)
            case "order":
                blocks = [blocks[index] for index in rng.integers(block_count, size=block_count)]
            case "length":
                frame_count = value
            case "tags":
                tags = mutate_bytes(rng, PACKED_TAGS)
    pack_chunks, pack_index_and_footer = chunks.pack_chunks, version2.FilePacker.pack_index_and_footer

    def pack_forged_chunks(bodies):
        chunk_type = pick_one(rng, range(9))
        body = pick_one(rng, (rng.bytes(5), PACKED_TAGS, encode_varint(pick_one(rng, EDGE_VALUES))))
        return pick_one(rng, (pack_chunks(bodies | {chunk_type: body}), mutate_bytes(rng, pack_chunks(bodies))))

    def pack_forged_index(packer, frame_count):
        entry_offset = version2.count_index_bytes(int(rng.integers(block_count)))
        packer._packed_index[entry_offset : entry_offset + 8] = pick_one(rng, EDGE_VALUES).to_bytes(8, "little")
        return pack_index_and_footer(packer, frame_count)

    patches = (
        patch.object(chunks, "pack_chunks", pack_forged_chunks),
        patch.object(version2.FilePacker, "pack_index_and_footer", pack_forged_index),
    )
    with pick_one(rng, (*patches, *[nullcontext()] * 4)):
        return pack_file(header, blocks, frame_count=frame_count, tags=tags)


def fuzz_container(rng):
    """Read a forged file, which may also be spliced with part of another and have mutated bytes."""
    data = forge_file(rng)
    if rng.random() < 0.2:
        second_file = forge_file(rng)
        end_offset = pick_one(rng, (None, rng.integers(len(data))))
        start_offset = pick_one(rng, (0, rng.integers(len(second_file))))
        data = data[:end_offset] + second_file[start_offset:]
    data = mutate_bytes(rng, data) if rng.random() < 0.4 else data
    with suppress(mixvox.MixvoxError):
        json.dumps(asdict(mixvox.info(data)))
    try_decode(data, salvage=True, start=int(rng.integers(4000)), sample_rate=pick_one(rng, (None, 1001)))
    return try_decode(data)


@cache
def encode_valid_packets(rate, frame_ms, size):
    encoder = mixvox.PacketEncoder(codec="adaptive", sample_rate=rate, frame_ms=frame_ms, expected_loss=0.1)
    return [encoder.encode(frame, size) for frame in np.resize(SPEECH, (3, encoder.frame_length))]


def fuzz_packets(rng):
    """Decode mutated and lost packets, and return whether any output sample is non-zero."""
    assert np.isfinite(mixvox.PacketDecoder().decode(rng.bytes(pick_one(rng, mixvox.PacketDecoder.sizes)))).all()
    rate, frame_ms = pick_one(rng, (8000, 16000, 48000)), pick_one(rng, (20, 60))
    decoder = mixvox.PacketDecoder(codec="adaptive", sample_rate=rate, frame_ms=frame_ms)
    packets = [mutate_bytes(rng, packet) for packet in encode_valid_packets(rate, frame_ms, pick_one(rng, (30, 300)))]
    # The arguments are a received packet, a lost packet whose successor was received, or a lost packet alone.
    calls = [pick_one(rng, ((packet, None), (packet, None), (None, packet), (None, None))) for packet in packets * 2]
    decoded = np.array([decoder.decode(*arguments) for arguments in calls])
    assert decoded.shape == (6, decoder.frame_length) and np.abs(decoded).max() <= 1
    return bool(decoded.any())


def fuzz_vectors(rng):
    """Decode random rows and a mutated stream with a valid CRC, using a valid or mutated model of any release."""
    path = pick_one(rng, sorted(GOLDEN_DIRECTORY.glob("*/vectors.safetensors")))
    valid_model, quantizer = ModelFile.load(path), mixvox.MixtureQuantizer.load(path)
    with np.load(path.with_suffix(".npz")) as stored:
        data = stored[pick_one(rng, [name for name in stored if name.startswith("stream")])].tobytes()
    stream = vector_stream.unpack_stream(data, valid_model.hash)
    bits = pick_one(rng, (1, 2, 13, 16, 48, 79, 96, 256, 570, 1000))
    model = mutate_model(rng, valid_model) if rng.random() < 0.5 else valid_model.data
    changes = [{"payload": mutate_bytes(rng, stream.payload)}, {"row_count": pick_one(rng, EDGE_VALUES[:12])}]
    parameter = stream.parameter * 2.0 ** rng.integers(-40, 40)
    changes.append({"parameter": parameter, "kind": pick_one(rng, list(vector_stream.PayloadKind))})
    try:
        quantizer.__setstate__(quantizer.get_params() | {"_model": model})
        codes = rng.integers(256, size=(40, bits_to_bytes(bits)), dtype=np.uint8) | pick_one(rng, (0, 0, 0xFC))
        vectors = quantizer.decode(codes, bits)
        assert np.isfinite(vectors).all()
        quantizer.search(vectors[:2], quantizer.encode(vectors, bits), bits)
        forged = vector_stream.pack_stream(stream._replace(**pick_one(rng, changes)), ModelFile.compute_hash(model))
        assert np.isfinite(quantizer.decode_stream(forged)).all()
    except mixvox.MixvoxError:
        return False
    return True


@cache
def encode_audio_files():
    speech, rate = recordings.SPEECH[8000:16000], recordings.RATE
    formats = ("WAV", "PCM_16"), ("WAV", "IMA_ADPCM"), ("RF64", "FLOAT"), ("W64", None), ("AIFF", None), ("CAF", None)
    codecs = {"flac": "flac", "mp3": "libmp3lame", "adts": "aac", "ogg": "libopus", "mp4": "aac", "webm": "libopus"}
    formats += ("AU", "ULAW"), ("NIST", None)
    codecs |= {"mpegts": "mp2"}
    files = [recordings.encode_with_soundfile(file_format, subtype, speech, rate) for file_format, subtype in formats]
    return files + [recordings.encode_with_ffmpeg(file_format, codec, speech) for file_format, codec in codecs.items()]


def fuzz_audio_reader(rng):
    """Read a concatenation of mutated audio files and tags."""
    tags = recordings.ID3V2, recordings.APE, recordings.ID3V1, recordings.LYRICS3
    files = encode_audio_files()
    parts = [pick_one(rng, pick_one(rng, (files, files, tags))) for _ in range(pick_one(rng, (1, 1, 2, 3)))]
    for _ in range(pick_one(rng, (1, 1, 4))):
        index, offset = rng.integers(len(parts)), pick_one(rng, (0, 0, rng.integers(100)))
        parts[index] = parts[index][:offset] + mutate_bytes(rng, parts[index][offset:])
    try:
        with open_audio(b"".join(parts)) as reader:
            assert np.isfinite(reader.read(seconds=20)).all()
    except mixvox.MixvoxError:
        return False
    return True


def mutate_near_ends(rng, data):
    """Return `data` with a few bytes overwritten near either end, where size fields and names are.

    That shifts no offsets, so it reaches deeper into a parser. A third of the calls use `mutate_bytes` instead.
    """
    changed = bytearray(data)
    for _ in range(pick_one(rng, (1, 2, 8)) * bool(data)):
        offset = int(rng.integers(min(len(data), pick_one(rng, (64, 700, 5000))))) * pick_one(rng, (1, -1))
        changed[offset] = pick_one(rng, (0, 1, 0x7F, 0x80, 0xFF, int(rng.integers(256))))
    return pick_one(rng, (bytes(changed), bytes(changed), mutate_bytes(rng, data)))


def fuzz_metadata(rng):
    """Classify a mutated file that has tags, and then restore it from mutated stored metadata."""
    name = pick_one(rng, sorted((PCM_FILES | COMPRESSED_FILES).keys() - {"call.sln16"}))
    data = pick_one(rng, (build_file(name), mutate_near_ends(rng, build_file(name))))
    try:
        with classify_file(io.BytesIO(data), InputOptions(), is_explicit=True) as classification:
            reader, sections = classification.reader, dict(classification.metadata)
            is_only_frames(reader.first_file.read_at, len(data))
            source = SourceInfo(name, reader.first_file.format, reader.codec, reader.sample_format or "")
        if sections and rng.random() < 0.8:
            key = pick_one(rng, sorted(sections))
            sections[key] = mutate_near_ends(rng, sections[key])
        packed_source, packed_sections = provenance.pack_source(source), provenance.pack_sections(sections)
        source = provenance.parse_source(pick_one(rng, (*[packed_source] * 3, mutate_near_ends(rng, packed_source))))
        decompressed_sections = zlib.decompress(packed_sections) if packed_sections else b""
        with suppress(mixvox.MixvoxError):
            provenance.parse_sections(zlib.compress(mutate_near_ends(rng, decompressed_sections)))
        silence = np.zeros((2000, min(reader.channels, 2)))
        coded = mixvox.encode(silence, 16000, source=source, foreign_metadata=sections)
        options = DecodeOptions(pick_one(rng, ("original", "original", "original", "m4a", "flac", "opus")))
        decode_file(io.BytesIO(coded), io.BytesIO(), options=options, threads=1)
    except mixvox.MixvoxError:
        return False
    return True


def fuzz_lossless_restoration(rng):
    """Encode a mutated PCM file with the lossless codec. Unless that fails or warns of a loss, restore its bytes."""
    data = mutate_near_ends(rng, build_file(pick_one(rng, sorted(PCM_FILES.keys() - {"call.sln16"}))))
    coded, restored = io.BytesIO(), io.BytesIO()
    try:
        options = EncodeOptions(settings={"codec": "lossless"})
        outcome = encode_file(io.BytesIO(data), coded, options=options, threads=1)
    except mixvox.MixvoxError:
        return False
    if any(warning.startswith(("only its audio", LOSSY_AUDIO)) for warning in outcome.warnings):
        return False
    decode_file(io.BytesIO(coded.getvalue()), restored, options=DecodeOptions("original"), threads=1)
    assert restored.getvalue() == data
    return True


CASES = [(fuzzer,) for fuzzer in (fuzz_container, fuzz_packets, fuzz_vectors, fuzz_audio_reader, fuzz_metadata)]
CASES += [(fuzz_stereo,), (fuzz_lossless,), (fuzz_lossless_restoration,)]
CASES += itertools.product((fuzz_payload, fuzz_model), registry.list_lossy_codec_names())


def run_fuzzer(seed, fuzzer, *arguments):
    """Run one case of `fuzzer`, and return its result. An exception gets a note with the seed."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return fuzzer(np.random.default_rng(seed), *arguments)
    except Exception as error:
        error.add_note(f"from {fuzzer.__name__}{arguments} with seed {seed}")
        raise


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--first-seed", type=int, default=1000)
    options = parser.parse_args()
    result_counts, deadline = Counter(), time.monotonic() + options.seconds
    for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count(options.first_seed)):
        for fuzzer, *arguments in CASES:
            label = " ".join([fuzzer.__name__, *arguments])
            print(f"\r{label:28}seed {seed}", end="", flush=True)  # identifies the case if the process crashes
            faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
            result_counts[label, "decoded" if run_fuzzer(seed, fuzzer, *arguments) else "rejected"] += 1
    print(*(f"\n{count:8} {' '.join(key)}" for key, count in sorted(result_counts.items())))


if __name__ == "__main__":
    faulthandler.enable()
    main()
