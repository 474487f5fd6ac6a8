"""Tests of corrupt, concatenated and spliced files, in both versions of the format, with the passthrough codec."""

import zlib

import numpy as np
import pytest
from packing import build_test_header, convert_to_version, find_block_offsets
from passthrough_codec import MODEL, ReadCountingStream, generate_pcm_noise, passthrough_codec  # noqa: F401

import mixvox
from mixvox import DamagedError
from mixvox.container.syntax import cursor, version2
from mixvox.container.syntax.fields import BLOCK_MARKER
from mixvox.entropy.varint import encode_varint

RATE = 1000  # so that a block of 1 s has 1000 frames, and takes a little over 4000 bytes
VERSION_OFFSET = 3

parametrize_versions = pytest.mark.parametrize("version", [1, 2])


def encode_file(samples, version=2):
    return convert_to_version(version, mixvox.encode(samples, RATE, block_seconds=1))


def flip_bit(data, offset, bit=0):
    return data[:offset] + bytes([data[offset] ^ 1 << bit]) + data[offset + 1 :]


def zero_frames(samples, start, stop):
    return np.concatenate([samples[:start], 0 * samples[start:stop], samples[stop:]])


def assert_salvaged(data, expected, message):
    """Assert that decoding raises `message`, and that salvaging warns with it and returns the `expected` samples."""
    with pytest.raises(DamagedError, match=message):
        mixvox.decode(data)
    with pytest.warns(UserWarning, match=message):
        np.testing.assert_array_equal(mixvox.decode(data, salvage=True)[0], expected)


@parametrize_versions
@pytest.mark.parametrize("block_seconds", [1, 10])
def test_decode_fails_for_any_flipped_bit_truncation_or_appended_data(version, block_seconds):
    samples = np.zeros(3020)  # silent blocks take a few bytes each, so that every offset can be tested
    data = mixvox.encode(samples, RATE, block_seconds=block_seconds, tags={"a": "b"}, channel_layout="mono")
    data = data if version == 2 else convert_to_version(1, data)
    offsets = range(len(data))
    flipped = [flip_bit(data, offset, bit) for offset in offsets for bit in (0, 7) if offset != VERSION_OFFSET]
    truncated = [data[:offset] for offset in offsets[1:]]
    for corrupt_data in [*flipped, *truncated, data + b"\0", data + data]:
        with pytest.raises(DamagedError):
            mixvox.decode(corrupt_data)


def test_corrupt_version_byte_reads_as_newer_version_unless_salvaging():
    data = flip_bit(encode_file(samples := generate_pcm_noise(900)), VERSION_OFFSET, 2)
    with pytest.raises(mixvox.MixvoxError, match="version 6, which needs a newer mixvox"):
        mixvox.decode(data)
    with pytest.warns(UserWarning, match="version is damaged"):
        np.testing.assert_array_equal(mixvox.decode(data, salvage=True)[0], samples)


def test_flipped_bit_in_long_index_is_reported_and_loses_no_audio():
    data = encode_file(samples := np.zeros(40 * RATE))
    for offset in range(find_block_offsets(data)[-1] + 30, len(data), 7):
        assert_salvaged(flip_bit(data, offset), samples, "damaged")


CORRUPTIONS = {  # the function that corrupts a file, the range of frames that it loses, and the expected message
    "flipped bit": (lambda data: flip_bit(data, 6000), (1000, 2000), "from 1 s to 2 s"),
    "deletion": (lambda data: data[:6000] + data[9000:], (1000, 3000), "from 1 s to 3 s"),
    "insertion": (lambda data: data[:6000] + bytes(77) + data[6000:], (1000, 2000), "from 1 s to 2 s"),
    "header": (lambda data: bytes(512) + data[512:], (0, 1000), "header"),
    "version": (lambda data: data[:3] + b"\0" + data[4:], (0, 0), "version is damaged"),
    "prepended bytes": (lambda data: bytes(300) + data, (0, 0), "header"),
    "appended bytes": (lambda data: data + bytes(300), (0, 0), "^[^;]*300 unexpected bytes follow the audio$"),
    "footer": (lambda data: data[:-3], (0, 0), "^[^;]*the index is damaged[^;]*$"),
    "last block and index": (lambda data: data[:-250] + bytes(199) + data[-51:], (3000, 4300), "from 3 s to 4.3 s"),
}


@parametrize_versions
@pytest.mark.parametrize(("corrupt_file", "lost_range", "message"), CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_salvage_reports_corruption_and_preserves_timing_of_intact_blocks(version, corrupt_file, lost_range, message):
    samples = generate_pcm_noise(4300)
    assert_salvaged(corrupt_file(encode_file(samples, version)), zero_frames(samples, *lost_range), message)


@parametrize_versions
def test_salvage_of_truncated_file_ends_at_last_intact_block(version):
    samples = generate_pcm_noise(4300)
    assert_salvaged(encode_file(samples, version)[:9000], samples[:2000], "truncated from 2 s to the end")


@pytest.mark.parametrize("frame_count", [900, 4300])
def test_corrupt_tags_are_reported_and_lose_no_audio(frame_count):
    samples = generate_pcm_noise(frame_count)
    data = flip_bit(mixvox.encode(samples, RATE, block_seconds=1, tags={"notes": "x" * 2000}), 1500)
    assert_salvaged(data, samples, "the tags are damaged")
    with pytest.raises(DamagedError, match="the tags are damaged"):
        mixvox.info(data)


@parametrize_versions
def test_salvage_fails_when_no_block_is_intact(version):
    single_block, multi_block = (encode_file(generate_pcm_noise(count), version) for count in (900, 4300))
    for data in (
        multi_block[:2000],
        multi_block[:2000] + multi_block,
        single_block[:2000],
        single_block[:2000] + single_block,
        flip_bit(single_block, 2000),
    ):
        with pytest.raises(DamagedError, match="no block is intact"):
            mixvox.decode(data, salvage=True)


@parametrize_versions
def test_decode_fails_when_blocks_are_swapped(version):
    data = encode_file(generate_pcm_noise(4300), version)
    _, second, third, fourth = find_block_offsets(data)
    with pytest.raises(DamagedError, match="from 1 s to 2 s"):
        mixvox.decode(data[:second] + data[third:fourth] + data[second:third] + data[fourth:])


@parametrize_versions
@pytest.mark.parametrize("second_version", [1, 2])
@pytest.mark.parametrize("second_frame_count", [900, 4300, 9000])
@pytest.mark.parametrize(
    ("frame_count", "truncation_offset", "expected_frame_count"),
    [(900, None, 900), (4300, None, 4300), (4300, -9, 4300), (4300, 9000, 2000)],
)
def test_salvage_returns_first_of_two_concatenated_files(
    version, second_version, second_frame_count, frame_count, truncation_offset, expected_frame_count
):
    samples = generate_pcm_noise(frame_count)
    first = encode_file(samples, version)[:truncation_offset]
    second = encode_file(generate_pcm_noise(second_frame_count, seed=1), second_version)
    message = f"another .mxv file starts at byte {len(first)}, and its {len(second)} bytes are ignored"
    assert_salvaged(first + second, samples[:expected_frame_count], message)


def encode_similar_files(differing_blocks):
    """Return a recording of 7 blocks, its file, and a foreign file that differs in one sample of `differing_blocks`."""
    samples = generate_pcm_noise(7000)
    foreign_samples = samples.copy()
    foreign_samples[[block_index * RATE + 500 for block_index in differing_blocks]] += 0.25
    return samples, encode_file(samples), encode_file(foreign_samples)


@pytest.mark.parametrize("differing_blocks", [[3], [1], range(7)], ids=["that block", "an earlier block", "all"])
def test_index_detects_foreign_block_even_in_range_read(differing_blocks):
    samples, data, foreign_data = encode_similar_files(differing_blocks)
    offsets, expected = find_block_offsets(data), zero_frames(samples, 3000, 4000)
    spliced = data[: offsets[3]] + foreign_data[offsets[3] : offsets[4]] + data[offsets[4] :]
    with pytest.raises(DamagedError, match="from 3 s to 4 s"):
        mixvox.read(spliced, 3400, 3410)
    assert_salvaged(spliced, expected, "from 3 s to 4 s")
    # The index's CRCs still identify the blocks when an inserted byte has invalidated its offsets.
    assert_salvaged(spliced[: offsets[1]] + b"?" + spliced[offsets[1] :], expected, "another recording")


@pytest.mark.parametrize(("differing_block", "gap_bytes"), [(0, 0), (2, 0), (0, 5000)])
def test_crc_chain_rejects_foreign_blocks_when_index_is_missing(differing_block, gap_bytes):
    samples, data, foreign_data = encode_similar_files([differing_block])
    offsets = find_block_offsets(data)
    spliced = data[: offsets[3]] + foreign_data[offsets[3] + gap_bytes : offsets[6]]
    assert_salvaged(spliced, samples[:3000], "another recording are ignored")


def test_foreign_footer_is_reported_and_loses_no_audio():
    samples, data, foreign_data = encode_similar_files([3])
    footer_offset = data.rindex(b"MXV")
    assert_salvaged(data[:footer_offset] + foreign_data[footer_offset:], samples, "index is damaged")


def test_version_1_index_rejects_foreign_block_of_different_size():
    samples = generate_pcm_noise(4300)
    data, foreign_data = encode_file(samples, 1), encode_file(np.zeros(4300), 1)
    offsets, foreign_offsets = find_block_offsets(data), find_block_offsets(foreign_data)
    spliced = data[: offsets[1]] + foreign_data[foreign_offsets[1] : foreign_offsets[2]] + data[offsets[2] :]
    assert_salvaged(spliced, zero_frames(samples, 1000, 2000), "another recording")


@pytest.mark.parametrize(
    "forged_prefix",
    [BLOCK_MARKER + b"\0" + encode_varint(1 << 17), b"MXV\2" + bytes(8) + b"\1" + encode_varint(1 << 17)],
    ids=["blocks", "headers"],
)
def test_salvage_does_linear_work_on_file_of_forged_sync_words(forged_prefix, monkeypatch):
    crc_input_sizes = []

    def record_crc32(data, seed=0):
        crc_input_sizes.append(len(data))
        return zlib.crc32(data, seed)

    monkeypatch.setattr(cursor, "crc32", record_crc32)
    data = version2.pack_header(build_test_header(MODEL, RATE)) + forged_prefix * (1 << 15)
    with pytest.raises(DamagedError, match="to the end"):
        mixvox.decode(stream := ReadCountingStream(data), salvage=True)
    assert 20 * len(data) < sum(crc_input_sizes) < 70 * len(data)
    assert stream.bytes_read < 70 * len(data)
