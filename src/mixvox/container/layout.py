"""Locates and reads the parts of a .mxv file, and records which of them are corrupt. It decodes no audio."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import BinaryIO
from zlib import crc32

import numpy as np

from mixvox.audio.containers.base import Sections
from mixvox.audio.source_info import SourceInfo
from mixvox.codecs.block import Block
from mixvox.container.file_info import Info
from mixvox.container.recovery import compute_max_block_count, describe_trailing_data, recover_blocks
from mixvox.container.syntax.chunks import parse_pairs
from mixvox.container.syntax.cursor import Cursor
from mixvox.container.syntax.provenance import parse_sections
from mixvox.container.syntax.range_reader import PREFETCH_BYTES, RangeReader
from mixvox.container.syntax.structures import MAX_BLOCK_COUNT, Footer, SeekIndex
from mixvox.container.syntax.versions import VERSIONS, find_header
from mixvox.errors import DamagedError, MixvoxError

MISSING_OFFSET = -1  # the index entry of a block that recovery did not find
PREFETCHED_INDEX_ENTRIES = 32  # this many of the last entries arrive in the same read as the footer
STREAMING_READ_BYTES = 1 << 20  # the size of one read of blocks, when memory use must not grow with the file


class FileLayout:
    """A file's header, length and blocks. Corruption that leaves some blocks readable is recorded, not raised.

    A range of blocks takes at most four reads: the file's start, its end, part of its index, and the blocks. Pass
    `for_decoding` if the embedded model will be read too. `salvage` verifies the entire index when the file is opened.
    """

    def __init__(self, stream: BinaryIO, *, for_decoding: bool = False, salvage: bool = False) -> None:
        self._file = file = RangeReader(stream)
        if not file.size:
            raise MixvoxError("the file is empty")
        file.prefetch_range(0, PREFETCH_BYTES)
        self.header, self._corruption_messages = find_header(file, salvage)
        self._version = VERSIONS[self.header.version]
        self.corrupt_block_indices: set[int] = set()
        self._footer: Footer | None = None
        if self.header.frame_count is not None:
            self.frame_count, self.block_count = self.header.frame_count, 1
            self._index = SeekIndex(range(1), np.array([self.header.audio_offset, file.size]))
            if not self.frame_count:  # no frame range includes an empty block, so nothing else would verify it
                self.check_block_crcs()
            return
        # An embedded model takes a read of its own. To stay within four, extend this read by the model's size, which
        # usually covers the entire index.
        model_bytes = self.header.model_bytes if for_decoding else 0
        file.prefetch_range(max(file.size - PREFETCH_BYTES - model_bytes, self.header.tags_offset), file.size)
        try:
            self._load_footer_and_index(read_entire_index=salvage)
        except MixvoxError:
            self._rebuild_index()

    @cached_property
    def tags(self) -> dict[str, str]:
        header = self.header
        if not header.tags_bytes:
            return {}
        with suppress(DamagedError):
            return dict(parse_pairs(self._read_region(header.tags_offset, header.tags_bytes, header.tags_crc)))
        self._record_corruption("the tags are damaged")
        return {}

    @property
    def source(self) -> SourceInfo | None:
        return (self._footer or self.header).source

    def read_info(self) -> Info:
        header = self.header._replace(fingerprint=(self._footer or self.header).fingerprint, source=self.source)
        return Info.from_header(header, self.frame_count, self._file.size, self.tags)

    def read_metadata(self) -> Sections:
        """Return the source's foreign metadata. No other method reads it, so no other detects corruption in it."""
        header = self.header
        if not header.metadata_bytes:
            return {}
        with suppress(DamagedError):
            return parse_sections(self._read_region(header.metadata_offset, header.metadata_bytes, header.metadata_crc))
        self._record_corruption("the metadata is damaged")
        return {}

    def read_embedded_model(self) -> bytes:
        return self._file.read(self.header.header_bytes, self.header.model_bytes)

    def get_frame_range(self, block_index: int) -> range:
        """Return the frames of the recording that are in the block `block_index`."""
        start = block_index * self.header.frames_per_block
        is_last = block_index == self.block_count - 1
        return range(start, self.frame_count if is_last else start + self.header.frames_per_block)

    def get_block_range(self, frame_range: range) -> range:
        """Return the indices of the blocks that overlap `frame_range`."""
        if not frame_range:
            return range(0)
        first_index, last_index = (
            min(frame // self.header.frames_per_block, self.block_count - 1)
            for frame in (frame_range[0], frame_range[-1])
        )
        return range(first_index, last_index + 1)

    def read_blocks(self, block_range: range, read_bytes: int = STREAMING_READ_BYTES) -> Iterator[Block | None]:
        """Yield each block in `block_range`, or None if it is corrupt. The file is read `read_bytes` at a time."""
        if not block_range:
            return
        index = self._read_index(block_range)
        end_offset = int(index.offsets[block_range.stop - index.block_range.start])
        if end_offset == MISSING_OFFSET:
            end_offset = self._file.size
        if block_range.start == 0 and self.header.tags_bytes:
            self._check_tags(read_ahead_to=min(end_offset, self.header.audio_offset + read_bytes))
        for block_index in block_range:
            offset = int(index.offsets[block_index - index.block_range.start])
            cursor = Cursor(self._file, offset, self.header.crc, read_ahead_to=min(end_offset, offset + read_bytes))
            yield self._read_block(block_index, cursor, index)

    def check_block_crcs(self) -> None:
        """Read every block without decoding it, and record those that are corrupt."""
        blocks = self.read_blocks(range(self.block_count))
        self.corrupt_block_indices |= {block_index for block_index, block in enumerate(blocks) if block is None}

    def list_corruption(self) -> list[str]:
        """Return a message for each corruption detected so far. Consecutive corrupt blocks share one message."""
        corrupt_indices = self.corrupt_block_indices
        first_indices = sorted(index for index in corrupt_indices if index - 1 not in corrupt_indices)
        last_indices = sorted(index for index in corrupt_indices if index + 1 not in corrupt_indices)
        block_messages = map(self.describe_corrupt_blocks, first_indices, last_indices, strict=True)
        return [*block_messages, *self._corruption_messages]

    def describe_corrupt_blocks(self, first_index: int, last_index: int) -> str:
        """Return the message that gives the time range of the blocks from `first_index` to `last_index` inclusive."""
        start, stop = self.get_frame_range(first_index).start, self.get_frame_range(last_index).stop
        return f"damaged from {self._format_time(start)} to {self._format_time(stop)}"

    def _format_time(self, frame: int) -> str:
        return f"{frame / self.header.sample_rate:.3f}".rstrip("0").rstrip(".") + " s"

    def _record_corruption(self, *messages: str) -> None:
        self._corruption_messages += [message for message in messages if message not in self._corruption_messages]

    def _read_region(self, offset: int, byte_count: int, expected_crc: int) -> bytes:
        data = self._file.read(offset, byte_count)
        if crc32(data) != expected_crc:
            raise DamagedError(f"CRC mismatch in the {byte_count} bytes at offset {offset}")
        return data

    def _check_tags(self, read_ahead_to: int) -> None:
        """Verify the tags, which directly precede the first block and so can be fetched in the same read."""
        with suppress(DamagedError):
            self._file.read(self.header.tags_offset, self.header.tags_bytes, read_ahead_to)
        _ = self.tags

    def _read_block(self, block_index: int, cursor: Cursor, index: SeekIndex) -> Block | None:
        try:
            stored = self._version.read_block(self.header, cursor)
        except DamagedError:
            return None
        block = stored.block
        if block.block_index != block_index or block.frame_count != len(self.get_frame_range(block_index)):
            return None
        if not self.header.is_multi_block and cursor.offset < self._file.size:
            self._record_corruption(*describe_trailing_data(self._file, cursor.offset, is_end_intact=True))
        return block if index.matches_crc(stored) else None

    def _read_index(self, block_range: range) -> SeekIndex:
        """Return index entries that cover `block_range`, from memory if possible."""
        loaded_range = self._index.block_range
        if self._footer is None or (block_range[0] in loaded_range and block_range[-1] in loaded_range):
            return self._index
        return self._version.read_index(self._file, self._footer, block_range)

    def _load_footer_and_index(self, read_entire_index: bool) -> None:
        """Accept the footer at the end of the file if it repeats the header and the blocks end at the index."""
        footer = self._version.read_footer(self._file, self._version.locate_footer(self._file))
        block_count = self.header.count_blocks(footer.frame_count)
        index_offset = footer.start_offset - self._version.count_index_bytes(block_count)
        if footer.header != self.header or footer.end_offset != self._file.size:
            raise DamagedError(f"the footer at offset {footer.start_offset} belongs to another recording")
        if block_count > MAX_BLOCK_COUNT or index_offset < 0 or not footer.frame_count:
            raise DamagedError(f"the footer has an invalid length of {footer.frame_count} frames")
        block_range = range(block_count) if read_entire_index else range(block_count)[-PREFETCHED_INDEX_ENTRIES:]
        index = self._version.read_index(self._file, footer, block_range)
        if index.offsets[-1] != index_offset:
            raise DamagedError(f"the blocks end at offset {index.offsets[-1]}, but the index starts at {index_offset}")
        self._footer, self._index = footer, index
        self.frame_count, self.block_count = footer.frame_count, block_count

    def _rebuild_index(self) -> None:
        """Scan the file for its blocks, and record what is missing or unexpected."""
        header, file = self.header, self._file
        # Up to here, only `find_header` can have recorded corruption.
        recovery = recover_blocks(file, header, is_header_corrupt=bool(self._corruption_messages))
        blocks, self._footer = recovery.blocks, recovery.footer

        last_recovered = blocks[max(blocks)].stored.block if blocks else Block(0, False, 0, ())
        self.frame_count = last_recovered.block_index * header.frames_per_block + last_recovered.frame_count
        if not last_recovered.is_last:
            max_frame_count = compute_max_block_count(file, header) * header.frames_per_block
            if self._footer and self.frame_count < self._footer.frame_count <= max_frame_count:
                self.frame_count = self._footer.frame_count
            else:
                self._record_corruption(f"damaged or truncated from {self._format_time(self.frame_count)} to the end")

        self.block_count = header.count_blocks(self.frame_count) if self.frame_count else 0
        block_range = range(self.block_count)
        offsets = [blocks[index].start_offset if index in blocks else MISSING_OFFSET for index in block_range]
        self._index = SeekIndex(block_range, np.array([*offsets, recovery.end_offset]))
        self.corrupt_block_indices = set(block_range) - blocks.keys()

        if recovery.foreign_block_count:
            self._record_corruption(f"blocks of another recording are ignored ({recovery.foreign_block_count} of them)")
        self._record_corruption(*describe_trailing_data(file, recovery.end_offset, self._footer is not None))
        if not self._footer or not self.list_corruption():
            self._record_corruption("the index is damaged or at the wrong offset")
