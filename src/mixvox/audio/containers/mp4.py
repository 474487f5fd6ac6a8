"""The boxes of MP4 and QuickTime files (ISO/IEC 14496-12) that hold tags, cover art and Nero chapters."""

import struct
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO, NamedTuple

from mixvox.audio.containers.base import (
    MalformedError,
    ReadAt,
    Sections,
    UnstorableError,
    copy_range,
    read_range,
    unpack_fields,
    wrap_bytes,
)

type _BoxList = list[tuple[bytes, bytes]]  # the name and the body of each box

QUICKTIME_BRAND = b"qt  "
_METADATA_BOXES = (b"udta", b"meta")
_PADDING_BOXES = (b"free", b"skip", b"wide", bytes(4))
# The structural boxes at each level describe the coded audio. They are not stored, since a new file has its own.
_FILE_STRUCTURE = (b"ftyp", b"moov", b"mdat", b"moof", b"mfra", b"sidx", b"styp")
_MOVIE_STRUCTURE = (b"mvhd", b"trak", b"mvex", b"iods")
_TRACK_STRUCTURE = (b"tkhd", b"mdia", b"edts", b"tref")
_ITUNES_LIST_PATH = (b"udta", b"meta", b"ilst")
_FREE_FORM_ITEM = b"----"
_FLAGS_FIELD = slice(1, 4)  # in the body of "tkhd"
_HANDLER_TYPE_FIELD = slice(8, 12)  # in the body of "hdlr"
_HEADER_SIZE, _EXTENDED_HEADER_SIZE = 8, 16
_VERSION_AND_FLAGS_SIZE = 4
_UTF8_DATA_TYPE = 1


class _Box(NamedTuple):
    name: bytes
    start: int
    body_start: int
    stop: int


def count_tags(read: ReadAt, size: int) -> int:
    """Return the number of tag values, each of which is in a box named "data"."""
    movie = _find_movie(read, size)
    boxes = (box for box in _walk_boxes(read, movie.body_start, movie.stop) if box.name in _METADATA_BOXES)
    return sum(read_range(read, box.start, box.stop).count(b"data") for box in boxes)


def extract_metadata(read: ReadAt, size: int) -> Sections:
    """Return the brand and the metadata boxes of each level, or raise `UnstorableError` for an unknown box."""
    movie = _find_movie(read, size)
    box_counts = Counter(box.name for box in _walk_boxes(read, 0, size) if box.stop > box.body_start)
    if box_counts[b"mdat"] > 1 + box_counts[b"moof"]:
        raise UnstorableError("a second MP4 box of media data")
    sections = {
        "mp4_brand": read(_HEADER_SIZE, 4) if read(4, 4) == b"ftyp" else QUICKTIME_BRAND,
        "mp4_file_boxes": _extract_boxes(read, 0, size, _FILE_STRUCTURE),
        "mp4_movie_boxes": _extract_boxes(read, movie.body_start, movie.stop, _MOVIE_STRUCTURE),
    }
    # Audio tracks are numbered before a chapter track, which is the order in which FFmpeg will write them.
    tracks = [box for box in _walk_boxes(read, movie.body_start, movie.stop) if box.name == b"trak"]
    tracks.sort(key=lambda track: _read_box(read, track, b"mdia", b"hdlr")[_HANDLER_TYPE_FIELD] != b"soun")
    for index, track in enumerate(tracks):
        sections[f"mp4_track_boxes_{index}"] = _extract_boxes(read, track.body_start, track.stop, _TRACK_STRUCTURE)
        sections[f"mp4_track_flags_{index}"] = _read_box(read, track, b"tkhd")[_FLAGS_FIELD]
        sections[f"mp4_track_handler_{index}"] = _read_box(read, track, b"mdia", b"hdlr")
    return sections


def restore_metadata(read: ReadAt, size: int, sections: Sections, output: BinaryIO) -> None:
    """Copy a newly encoded file to `output`, with the stored boxes replacing its own metadata."""

    def replace_boxes(movie: bytes) -> bytes:
        children, track_index = [], 0
        for name, body in _parse_boxes(movie):
            if name == b"trak":
                body = _restore_track(body, sections, track_index)
                track_index += 1
            if name not in _METADATA_BOXES:
                children.append(_pack_box(name, body))
        return _edit_itunes_list(b"".join(children) + sections.get("mp4_movie_boxes", b""), _drop_gapless_item)

    _rewrite_movie(read, size, replace_boxes, output)
    output.write(sections.get("mp4_file_boxes", b""))


def add_itunes_items(
    read: ReadAt, size: int, sections: Sections, custom_tags: Mapping[str, str], output: BinaryIO
) -> None:
    """Copy a newly encoded file to `output`, adding `custom_tags` as free-form items, and any stored items it lacks."""
    stored_items = _read_itunes_list(sections.get("mp4_movie_boxes", b""))
    custom_items = [(_FREE_FORM_ITEM, _pack_free_form(name, value)) for name, value in custom_tags.items()]

    def add_items(muxer_items: _BoxList) -> _BoxList:
        items = muxer_items + custom_items
        keys = {_get_item_key(*item) for item in items}
        return items + [item for item in _drop_gapless_item(stored_items) if _get_item_key(*item) not in keys]

    _rewrite_movie(read, size, lambda movie: _edit_itunes_list(movie, add_items), output)


def _restore_track(track: bytes, sections: Sections, track_index: int) -> bytes:
    """Return the body of a "trak" box with its stored flags, handler and metadata.

    The flags determine whether the track plays by default, and the handler contains the track's name.
    """
    flags = sections.get(f"mp4_track_flags_{track_index}", b"")
    handler = sections.get(f"mp4_track_handler_{track_index}", b"")
    children = []
    for name, body in _parse_boxes(track):
        if name == b"tkhd" and len(flags) == len(body[_FLAGS_FIELD]):
            body = body[: _FLAGS_FIELD.start] + flags + body[_FLAGS_FIELD.stop :]
        elif name == b"mdia":
            body = _replace_handler(body, handler)
        if name not in _METADATA_BOXES:
            children.append(_pack_box(name, body))
    return b"".join(children) + sections.get(f"mp4_track_boxes_{track_index}", b"")


def _replace_handler(media: bytes, handler: bytes) -> bytes:
    """Return the body of a "mdia" box with `handler` as the body of its "hdlr" box, if their handler types match."""
    boxes = _parse_boxes(media)
    if handler[_HANDLER_TYPE_FIELD] != dict(boxes)[b"hdlr"][_HANDLER_TYPE_FIELD]:
        return media
    return b"".join(_pack_box(name, handler if name == b"hdlr" else body) for name, body in boxes)


def _rewrite_movie(read: ReadAt, size: int, edit_movie: Callable[[bytes], bytes], output: BinaryIO) -> None:
    """Copy a file to `output`, with `edit_movie` applied to the body of its "moov" box.

    FFmpeg writes that box last, so a change in its size invalidates no sample offset.
    """
    movie = _find_movie(read, size)
    copy_range(read, 0, movie.start, output)
    output.write(_pack_box(b"moov", edit_movie(read(movie.body_start, movie.stop - movie.body_start))))


def _edit_itunes_list(
    data: bytes, edit_items: Callable[[_BoxList], _BoxList], path: tuple[bytes, ...] = _ITUNES_LIST_PATH
) -> bytes:
    """Return the boxes in `data`, with `edit_items` applied to the children of the box at `path`."""
    if not path:
        return b"".join(_pack_box(*item) for item in edit_items(_parse_boxes(data)))
    for box in _walk_boxes(wrap_bytes(data), 0, len(data)):
        if box.name == path[0]:
            body = data[box.body_start : box.stop]
            version_size = _count_version_bytes(box.name, body)
            body = body[:version_size] + _edit_itunes_list(body[version_size:], edit_items, path[1:])
            return data[: box.start] + _pack_box(box.name, body) + data[box.stop :]
    return data


def _read_itunes_list(data: bytes) -> _BoxList:
    """Return the iTunes items among `data`, which holds children of a "moov" box."""
    for name in _ITUNES_LIST_PATH:
        data = dict(_parse_boxes(data)).get(name, b"")
        data = data[_count_version_bytes(name, data) :]
    return _parse_boxes(data)


def _count_version_bytes(name: bytes, body: bytes) -> int:
    """Return the size of the version and flags before a box's children. MP4's "meta" has them; QuickTime's does not."""
    return _VERSION_AND_FLAGS_SIZE if name == b"meta" and body[4:8] != b"hdlr" else 0


def _drop_gapless_item(items: _BoxList) -> _BoxList:
    """Return `items` without iTunSMPB. It gives the old encoder's delay, by which players would trim the new audio."""
    return [item for item in items if _get_item_key(*item) != b"itunsmpb"]


def _get_item_key(name: bytes, body: bytes) -> bytes:
    """Return what identifies an iTunes item: its box name, or a free-form item's own name in lower case."""
    if name != _FREE_FORM_ITEM:
        return name
    return dict(_parse_boxes(body)).get(b"name", b"")[_VERSION_AND_FLAGS_SIZE:].lower()


def _pack_free_form(name: str, value: str) -> bytes:
    """Return the body of a free-form iTunes item."""
    version_and_flags, type_and_locale = bytes(_VERSION_AND_FLAGS_SIZE), struct.pack(">I4x", _UTF8_DATA_TYPE)
    return (
        _pack_box(b"mean", version_and_flags + b"com.apple.iTunes")
        + _pack_box(b"name", version_and_flags + name.encode())
        + _pack_box(b"data", type_and_locale + value.encode())
    )


def _extract_boxes(read: ReadAt, start: int, stop: int, structural_boxes: tuple[bytes, ...]) -> bytes:
    """Return the metadata boxes from `start` to `stop`, and any padding boxes whose bodies are not all zeros."""
    boxes = bytearray()
    for box in _walk_boxes(read, start, stop):
        if box.name not in structural_boxes + _METADATA_BOXES + _PADDING_BOXES:
            raise UnstorableError("an unknown MP4 box")
        is_nonzero_padding = box.name in _PADDING_BOXES and read_range(read, box.body_start, box.stop).strip(b"\0")
        if box.name in _METADATA_BOXES or is_nonzero_padding:
            boxes += read_range(read, box.start, box.stop)
    return bytes(boxes)


def _read_box(read: ReadAt, parent: _Box, *path: bytes) -> bytes:
    """Return the body of the box at `path` under `parent`, or no bytes if there is none."""
    if not path:
        return read_range(read, parent.body_start, parent.stop)
    children = (box for box in _walk_boxes(read, parent.body_start, parent.stop) if box.name == path[0])
    return next((_read_box(read, box, *path[1:]) for box in children), b"")


def _find_movie(read: ReadAt, size: int) -> _Box:
    for box in _walk_boxes(read, 0, size):
        if box.name == b"moov":
            return box
    raise MalformedError("no movie box")


def _walk_boxes(read: ReadAt, offset: int, stop: int) -> Iterator[_Box]:
    while offset + _HEADER_SIZE <= stop:
        box_size, name = unpack_fields(read, offset, ">I4s")
        header_size = _HEADER_SIZE
        if box_size == 1:  # A 64-bit size follows the name.
            (box_size,), header_size = unpack_fields(read, offset + _HEADER_SIZE, ">Q"), _EXTENDED_HEADER_SIZE
        elif box_size == 0:  # The box extends to the end of its parent.
            box_size = stop - offset
        if box_size < header_size:
            raise MalformedError
        yield _Box(name, offset, offset + header_size, min(offset + box_size, stop))
        offset += box_size


def _parse_boxes(data: bytes) -> _BoxList:
    return [(box.name, data[box.body_start : box.stop]) for box in _walk_boxes(wrap_bytes(data), 0, len(data))]


def _pack_box(name: bytes, body: bytes) -> bytes:
    return struct.pack(">I4s", _HEADER_SIZE + len(body), name) + body
