"""The parsed parts of a .mxv file and the limits on their values, which all versions of the format share.

Normative (bit-exact).
"""

from collections.abc import Sequence
from typing import NamedTuple

from mixvox.arrays import Int64
from mixvox.audio.samples import MAX_CHANNELS
from mixvox.audio.source_info import SourceInfo
from mixvox.codecs import registry
from mixvox.codecs.block import Block, SampleRates
from mixvox.errors import MixvoxError
from mixvox.units import ceil_div

SIGNATURE_BYTES = 4  # the magic number and the version
NO_MODEL_HASH = "00000000"  # the model hash in the header of a codec that has no model

SAMPLE_RATE_RANGE = range(1000, 192_001)
BLOCK_SECONDS_RANGE = range(1, 11)
MAX_BLOCK_BYTES = 1 << 26
MAX_MODEL_BYTES = 1 << 26
MAX_PACKED_METADATA_BYTES = 1 << 27
MAX_TAGS_BYTES = 1 << 20
MAX_BLOCK_COUNT = 1 << 20


class Header(NamedTuple):
    """A file's header. Throughout the container, a frame is one sample of each channel."""

    version: int
    codec: registry.CodecEntry
    model_hash: str
    sample_rate: int
    coded_rate: int
    channel_count: int
    block_seconds: int
    frame_count: int | None  # None in a multi-block file, whose length is unknown when the header is written

    # The regions between the header and the first block, in file order.
    model_bytes: int = 0
    metadata_bytes: int = 0
    metadata_crc: int = 0
    tags_bytes: int = 0
    tags_crc: int = 0

    # The encoder's settings and input. Decoding does not use them.
    quality: float | None = None
    bitrate: float | None = None
    options: Sequence[tuple[str, str]] = ()
    channel_layout: str | None = None
    fingerprint: str | None = None  # a multi-block file stores `fingerprint` and `source` in its footer
    source: SourceInfo | None = None

    # These are set when the header is packed or parsed.
    header_bytes: int = 0
    crc: int = 0  # the seed of every block's CRC

    @property
    def is_multi_block(self) -> bool:
        return self.frame_count is None

    @property
    def rates(self) -> SampleRates:
        return SampleRates(self.sample_rate, self.coded_rate)

    @property
    def metadata_offset(self) -> int:
        return self.header_bytes + self.model_bytes

    @property
    def tags_offset(self) -> int:
        return self.metadata_offset + self.metadata_bytes

    @property
    def audio_offset(self) -> int:
        return self.tags_offset + self.tags_bytes

    @property
    def frames_per_block(self) -> int:
        return self.block_seconds * self.sample_rate

    @property
    def max_block_frames(self) -> int:
        """The limit for the last block, which absorbs a remainder of up to half a block."""
        return self.frames_per_block * 3 // 2

    def count_blocks(self, frame_count: int) -> int:
        """Return the number of blocks in a recording of `frame_count` frames. An empty recording has one."""
        return max(1, 1 + ceil_div(frame_count - self.max_block_frames, self.frames_per_block))

    def check_limits(self) -> None:
        """Raise `MixvoxError` if a field is outside the limits of the format."""
        for name, value, allowed_range in (
            ("sample_rate", self.sample_rate, SAMPLE_RATE_RANGE),
            ("the coded sample rate", self.coded_rate, SAMPLE_RATE_RANGE),
            ("the number of channels", self.channel_count, range(1, MAX_CHANNELS + 1)),
            ("block_seconds", self.block_seconds, BLOCK_SECONDS_RANGE),
            ("the number of frames in a block", self.frame_count or 0, range(self.max_block_frames + 1)),
            ("the embedded model's size in bytes", self.model_bytes, range(MAX_MODEL_BYTES + 1)),
            ("the metadata's size in bytes", self.metadata_bytes, range(MAX_PACKED_METADATA_BYTES + 1)),
            ("the tags' size in bytes", self.tags_bytes, range(MAX_TAGS_BYTES + 1)),
        ):
            check_limit(name, value, allowed_range)


class CrcChain(NamedTuple):
    """The CRCs of two earlier blocks. A block stores them so that it cannot pass as part of another recording."""

    first_crc: int
    previous_crc: int


class StoredBlock(NamedTuple):
    """A block that was read from a file, with the CRC that verified it."""

    block: Block
    crc: int
    crc_chain: CrcChain | None = None  # absent from block 0, and from all blocks in version 1


class Footer(NamedTuple):
    """The footer of a multi-block file."""

    header: Header  # the footer's copy of the header
    start_offset: int  # also the end of the index
    end_offset: int
    frame_count: int
    fingerprint: str | None = None
    index_crc: int = 0  # version 1 stores this after the index instead
    source: SourceInfo | None = None


class SeekIndex(NamedTuple):
    """The entries of a file's index for the consecutive blocks in `block_range`."""

    block_range: range
    offsets: Int64  # the byte offset of each block, followed by that of the end of the last block
    crcs: Int64 | None = None  # version 1 stores none

    def matches_crc(self, stored: StoredBlock) -> bool:
        """Return whether `stored` has the CRC that its entry lists. An index with no CRCs matches every block."""
        entry_index = stored.block.block_index - self.block_range.start
        return self.crcs is None or int(self.crcs[entry_index]) == stored.crc


def check_limit(name: str, value: int, allowed_range: range) -> None:
    if not allowed_range[0] <= value <= allowed_range[-1]:
        raise MixvoxError(f"{name} must be from {allowed_range[0]} to {allowed_range[-1]}, not {value}")
