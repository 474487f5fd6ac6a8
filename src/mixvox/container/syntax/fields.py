"""The fields that all versions of the format code in the same way: sample rates, block headers and channels.

Normative (bit-exact).
"""

from collections.abc import Sequence

from mixvox.codecs.block import GAIN_FIELD, IMPLICIT_GAINS, Block, ChannelData, DuplicateChannel, SampleRates
from mixvox.container.syntax.cursor import Cursor
from mixvox.container.syntax.structures import MAX_BLOCK_BYTES, MAX_BLOCK_COUNT, Header
from mixvox.entropy.varint import encode_varint
from mixvox.errors import DamagedError

BLOCK_MARKER = b"\xf7blk"  # the sync word at the start of each block in a multi-block file

# A rate's 4-bit code is its index in this table. Any other rate has the escape code, and follows as a varint.
_COMMON_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000, 192000)
_RATE_ESCAPE_CODE = 15
_RATE_CODE_COUNT = 16

_GAIN_MODE_COUNT = len(IMPLICIT_GAINS) + 1  # a duplicate channel has one of the implicit gains, or an explicit one


def pack_rates(rates: SampleRates) -> bytes:
    sample_code, coded_code = (
        _COMMON_RATES.index(rate) if rate in _COMMON_RATES else _RATE_ESCAPE_CODE for rate in rates
    )
    explicit_rates = b"".join(encode_varint(rate) for rate in rates if rate not in _COMMON_RATES)
    return bytes([_RATE_CODE_COUNT * sample_code + coded_code]) + explicit_rates


def read_rates(cursor: Cursor) -> SampleRates:
    codes = divmod(cursor.read_bytes(1)[0], _RATE_CODE_COUNT)
    return SampleRates(*(_COMMON_RATES[code] if code < len(_COMMON_RATES) else cursor.read_varint() for code in codes))


def pack_block_header(header: Header, block: Block) -> bytes:
    """Return the marker, the block's index and, for the last block, its length. A single-block file omits them."""
    if not header.is_multi_block:
        return b""
    packed_length = encode_varint(block.frame_count) if block.is_last else b""
    return BLOCK_MARKER + encode_varint(2 * block.block_index + block.is_last) + packed_length


def read_block_header(header: Header, cursor: Cursor) -> Block:
    """Return the block at `cursor`, with its `channels` still empty."""
    if header.frame_count is not None:
        return Block(0, True, header.frame_count, ())
    if cursor.read_bytes(len(BLOCK_MARKER)) != BLOCK_MARKER:
        raise DamagedError(f"there is no block marker at offset {cursor.offset - len(BLOCK_MARKER)}")
    block_index, is_last = divmod(cursor.read_varint(), 2)
    frame_count = cursor.read_varint() if is_last else header.frames_per_block
    end_frame = block_index * header.frames_per_block + frame_count
    if block_index >= MAX_BLOCK_COUNT or header.count_blocks(end_frame) != block_index + 1:
        raise DamagedError(f"invalid block header: the index is {block_index} and the length {frame_count} frames")
    return Block(block_index, bool(is_last), frame_count, ())


def pack_channels(channels: Sequence[ChannelData]) -> bytes:
    """Return the code of every channel, followed by the data of every channel."""
    packed = [_pack_channel(channel, index, len(channels)) for index, channel in enumerate(channels)]
    return b"".join([encode_varint(code) for code, _ in packed] + [data for _, data in packed])


def read_channels(header: Header, cursor: Cursor) -> tuple[ChannelData, ...]:
    codes = [cursor.read_varint() for _ in range(header.channel_count)]
    if sum(codes) > MAX_BLOCK_BYTES:
        raise DamagedError(f"a block's channel codes sum to {sum(codes):,}, over the limit of {MAX_BLOCK_BYTES:,}")
    channels = tuple(_read_channel(cursor, code, index, len(codes)) for index, code in enumerate(codes))
    for channel in channels:
        if isinstance(channel, DuplicateChannel):
            if isinstance(channels[channel.source], DuplicateChannel):
                raise DamagedError(f"a channel duplicates channel {channel.source}, which is itself a duplicate")
            if not abs(channel.gain) <= 1:
                raise DamagedError(f"a duplicate channel's gain must be from -1 to 1, not {channel.gain}")
    return channels


def _pack_channel(channel: ChannelData, channel_index: int, channel_count: int) -> tuple[int, bytes]:
    """Return a channel's code and its data.

    Code 0 means no data. The next codes are duplicates, with one for each source channel and gain mode. Each code
    after those is the size of a payload.
    """
    if channel is None:
        return 0, b""
    if isinstance(channel, bytes):
        return 1 + _GAIN_MODE_COUNT * (channel_count - 1) + len(channel), channel
    source_distance = (channel_index - 1 - channel.source) % channel_count
    code = 1 + _GAIN_MODE_COUNT * source_distance
    if channel.gain in IMPLICIT_GAINS:
        return code + IMPLICIT_GAINS.index(channel.gain), b""
    return code + len(IMPLICIT_GAINS), GAIN_FIELD.pack(channel.gain)


def _read_channel(cursor: Cursor, code: int, channel_index: int, channel_count: int) -> ChannelData:
    if not code:
        return None
    if (payload_bytes := code - 1 - _GAIN_MODE_COUNT * (channel_count - 1)) >= 0:
        return cursor.read_bytes(payload_bytes)
    source_distance, gain_mode = divmod(code - 1, _GAIN_MODE_COUNT)
    source_index = (channel_index - 1 - source_distance) % channel_count
    if gain_mode < len(IMPLICIT_GAINS):
        return DuplicateChannel(source_index, IMPLICIT_GAINS[gain_mode])
    return DuplicateChannel(source_index, GAIN_FIELD.unpack(cursor.read_bytes(GAIN_FIELD.size))[0])
