"""Tests that .mxv files match docs/format.md byte for byte, and that the format is forward compatible."""

import io
import struct
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from packing import convert_to_version
from passthrough_codec import MODEL, generate_pcm_noise, passthrough_codec  # noqa: F401

import mixvox
from mixvox.codecs import registry
from mixvox.container.syntax import chunks, version2
from mixvox.models.file import ModelFile

RATE = 1000
GOLDEN_DIRECTORY = Path(__file__).with_name("golden") / "0.1"


class ReferenceParser(io.BytesIO):
    """Reads the field types in the "Notation" section of docs/format.md, independently of mixvox's parser."""

    def read_varint(self):
        (byte,) = self.read(1)
        return byte if byte < 128 else byte - 128 + 128 * self.read_varint()

    def read_struct(self, struct_format):
        return struct.unpack(struct_format, self.read(struct.calcsize(struct_format)))

    def read_chunks(self):
        chunk_parser, bodies = ReferenceParser(self.read(self.read_varint())), {}
        while chunk_parser.tell() < len(chunk_parser.getvalue()):
            chunk_type = chunk_parser.read_varint()
            bodies[chunk_type] = chunk_parser.read(chunk_parser.read_varint())
        return bodies

    def verify_crc(self, start_offset, seed=0):
        crc = zlib.crc32(self.getvalue()[start_offset : self.tell()], seed)
        assert self.read_struct("<I") == (crc,)
        return crc


def test_multi_block_file_matches_specification():
    left = generate_pcm_noise(2600)
    settings = {"block_seconds": 1, "order": "forward", "tags": {"é": "mono"}, "channel_layout": "3.0"}
    with mixvox.Writer(parser := ReferenceParser(), RATE, 3, **settings) as writer:
        writer.write(np.stack([left, 0 * left, -left], axis=1))
        writer.fingerprint = "c0ffee"
    parser.seek(0)

    configuration = 512 * 6 + 16 * (3 - 1) + 1  # the default codec's number for several channels
    assert parser.read_struct("<4sH4sB") == (b"MXV\2", configuration, bytes.fromhex(MODEL.hash), 0xFF)
    assert [parser.read_varint() for _ in range(4)] == [RATE, RATE, 0, 2 * 0 + 1]
    tags = bytes([8 + 2]) + "é".encode() + bytes([0])
    expected_chunks = {2: b"\x0dorder\x0fforward", 3: struct.pack("<BI", 4, zlib.crc32(tags)), 4: b"\x0b3.0"}
    assert parser.read_chunks() == expected_chunks
    header_crc, header = parser.verify_crc(0), parser.getvalue()[: parser.tell()]
    assert parser.read(4) == tags

    expected_index, crcs, decoded_blocks = b"", [], []
    for block_index in range(3):
        block_offset, is_last = parser.tell(), block_index == 2
        assert (parser.read(4), parser.read_varint()) == (b"\xf7blk", 2 * block_index + is_last)
        frame_count = parser.read_varint() if is_last else RATE
        if block_index:
            assert parser.read_struct("<II") == (crcs[0], crcs[-1])
        data_bytes, silent_code, negated_code = parser.read_varint() - 7, parser.read_varint(), parser.read_varint()
        assert (silent_code, negated_code) == (0, 1 + 3 * 1 + 1)
        boundaries = [RATE * index for index in (block_index, block_index + 1) if 0 < index < 3]
        boundary_samples, payload = np.split(np.frombuffer(parser.read(data_bytes), "<f4"), [len(boundaries)])
        np.testing.assert_array_equal(boundary_samples, left[boundaries])
        leading_padding = 10 if block_index else 0
        decoded_blocks.append(payload[leading_padding:][:frame_count])
        crcs.append(parser.verify_crc(block_offset, header_crc))
        expected_index += struct.pack("<QI", parser.tell(), crcs[-1])
    np.testing.assert_array_equal(np.concatenate(decoded_blocks), left)

    assert parser.read(len(expected_index)) == expected_index
    footer_offset = parser.tell()
    assert (parser.read(len(header)), parser.read_struct("<QI")) == (header, (2600, zlib.crc32(expected_index)))
    assert parser.read_chunks() == {6: b"\xc0\xff\xee"}
    assert (parser.tell() - footer_offset,) == parser.read_struct("<I")
    parser.verify_crc(footer_offset)
    assert parser.read() == b""


def test_single_block_file_matches_specification():
    parser = ReferenceParser(mixvox.encode(generate_pcm_noise(8000), 8000, bitrate=13.7))
    configuration = 512 * registry.get_model_entry(MODEL).number + 10
    assert parser.read_struct("<4sH4sB") == (b"MXV\2", configuration, bytes.fromhex(MODEL.hash), 0)
    assert (parser.read_varint(), parser.read_varint()) == (8 * 137 + 2 * 1, 2 * (8000 + 1))
    header_crc, block_offset = parser.verify_crc(0), parser.tell()
    parser.read(parser.read_varint() - 1)
    parser.verify_crc(block_offset, header_crc)
    assert parser.read() == b""


@pytest.mark.parametrize("name", ["gmm", "blocks-and-channels", "own-mlt-embedded", "scaled-copy"])
def test_version_1_packer_reproduces_golden_files_of_release_0_1(name):
    data = (GOLDEN_DIRECTORY / f"{name}.mxv").read_bytes()
    assert convert_to_version(1, data) == data


def test_info_of_version_1_file_reports_only_stored_settings():
    single_block, multi_block = (
        mixvox.info(convert_to_version(1, mixvox.encode(generate_pcm_noise(frame_count), RATE, block_seconds=2)))
        for frame_count in (900, 4300)
    )
    assert (single_block.settings, multi_block.settings) == ({}, {"block_seconds": 2})
    assert (multi_block.tags, multi_block.channel_layout, multi_block.fingerprint) == ({}, None, None)


def encode_with_extra_chunk(monkeypatch, chunk_type, frame_count):
    """Return a file that has a chunk of `chunk_type` in its header, and in its footer if it has one."""
    pack_chunks = chunks.pack_chunks
    with monkeypatch.context() as patch:
        patch.setattr(chunks, "pack_chunks", lambda bodies: pack_chunks({chunk_type: bytes(3000)} | bodies))
        return mixvox.encode(generate_pcm_noise(frame_count), RATE, block_seconds=1, tags={"a": "b"})


@pytest.mark.parametrize("frame_count", [900, 4300])
def test_decoder_skips_unknown_noncritical_chunk(monkeypatch, frame_count):
    data = encode_with_extra_chunk(monkeypatch, 1000, frame_count)
    assert len(data) > 4 * frame_count + 3000
    np.testing.assert_array_equal(mixvox.decode(data)[0], generate_pcm_noise(frame_count))
    assert mixvox.info(data).tags == {"a": "b"}


@pytest.mark.parametrize("frame_count", [900, 4300])
@pytest.mark.parametrize("feature", ["chunk of type 1001", "codec number 99", "format version 3", "format version 200"])
def test_file_from_newer_release_raises_upgrade_error_not_damaged_error(monkeypatch, frame_count, feature):
    samples = generate_pcm_noise(frame_count)
    with monkeypatch.context() as patch:
        if feature.startswith("chunk"):
            data = encode_with_extra_chunk(monkeypatch, 1001, frame_count)
        elif feature.startswith("codec"):
            patch.setattr(registry, "ENTRIES", [registry.get_model_entry(MODEL)._replace(number=99)])
            data = mixvox.encode(samples, RATE, block_seconds=1)
        elif feature.endswith("3"):
            patch.setattr(version2, "SIGNATURE", b"MXV\3")
            data = mixvox.encode(samples, RATE, block_seconds=1)
        else:
            data = b"MXV\xc8" + samples.tobytes()
    for read_file in (mixvox.info, mixvox.decode, partial(mixvox.decode, salvage=True)):
        with pytest.raises(mixvox.MixvoxError, match=f"{feature}.* needs a newer mixvox") as caught:
            read_file(data)
        assert not isinstance(caught.value, mixvox.DamagedError)


def test_codec_generations_share_name_and_store_own_numbers(monkeypatch):
    current_entry = registry.get_model_entry(MODEL)
    next_entry = current_entry._replace(number=99, model_kind="next")
    next_model = ModelFile.from_arrays("next", {"nothing": np.zeros(1)})
    monkeypatch.setattr(registry, "ENTRIES", [current_entry, next_entry])
    data = mixvox.encode([0.5], RATE, codec=current_entry.name, model=next_model)
    stored_number = data[5] >> 1  # the top 7 bits of the configuration field
    assert (stored_number, mixvox.info(data).codec, mixvox.decode(data)[0].tolist()) == (99, current_entry.name, [0.5])
