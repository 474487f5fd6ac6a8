"""The limit on a file's number of tags. The time that FFmpeg takes to read or write tags is quadratic in it."""

import re
from contextlib import suppress
from itertools import islice

from mixvox.audio.containers import flac, matroska, mp4, ogg
from mixvox.audio.containers.base import (
    MAX_METADATA_BYTES,
    MAX_TAG_COUNT,
    ReadAt,
    UnstorableError,
    read_range,
    wrap_bytes,
)
from mixvox.audio.containers.chunks import CHUNK_FORMATS

_MIN_TAG_BYTES = 8
# Each ID3 frame of these types can have its own name. Repeats of any other type share a name, and become one tag.
_NAMED_ID3_FRAME = re.compile(rb"TXXX?|COMM?|PRIV|USLT|CHAP")


def check_tag_count(read: ReadAt, container_offset: int, size: int, container: str | None) -> None:
    """Raise `UnstorableError` if a file has over `MAX_TAG_COUNT` tags.

    The file consists of ID3 tags up to `container_offset`, and then a container that FFmpeg names `container`.
    """
    if size < MAX_TAG_COUNT * _MIN_TAG_BYTES:
        return

    def read_container(offset: int, byte_count: int) -> bytes:
        return read(container_offset + offset, byte_count)

    tag_count = _count_id3_tags(read(0, min(container_offset, MAX_METADATA_BYTES)))
    with suppress(UnstorableError):  # FFmpeg will report a malformed file.
        tag_count += _count_container_tags(read_container, size - container_offset, container)
    if tag_count > MAX_TAG_COUNT:
        raise UnstorableError(f"over {MAX_TAG_COUNT:,} tags")


def _count_id3_tags(data: bytes) -> int:
    return len(_NAMED_ID3_FRAME.findall(data))


def _count_container_tags(read: ReadAt, size: int, container: str | None) -> int:
    match container:
        case "flac":
            return flac.count_tags(read)
        case "ogg":
            return ogg.count_tags(read)
        case "mov":
            return mp4.count_tags(read, size)
        case "matroska":
            return matroska.count_tags(read, size)
    tag_count = 0
    if chunk_format := CHUNK_FORMATS.get(read(0, 4)):
        for chunk in chunk_format.walk_chunks(read, chunk_format.first_chunk_offset):
            if chunk.name.lower() == b"id3 ":
                tag_count += _count_id3_tags(read_range(read, chunk.body_start, chunk.stop))
            elif chunk.name == b"LIST" and read(chunk.body_start, 4) == b"INFO":
                items = chunk_format.walk_chunks(wrap_bytes(read_range(read, chunk.body_start, chunk.stop)), 4)
                tag_count += len(list(islice(items, MAX_TAG_COUNT + 1)))
            elif chunk.name == b"info":  # CAF's tag chunk starts with its entry count.
                tag_count += int.from_bytes(read(chunk.body_start, 4))
    return tag_count
