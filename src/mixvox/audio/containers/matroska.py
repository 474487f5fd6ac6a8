"""The elements of Matroska and WebM files (RFC 9559) that hold tags, chapters, attachments and track names."""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from mixvox.audio.containers.base import (
    MalformedError,
    ReadAt,
    Sections,
    UnstorableError,
    copy_range,
    read_range,
    wrap_bytes,
)

# Element identifiers.
_SEGMENT, _INFO, _TRACKS = b"\x18\x53\x80\x67", b"\x15\x49\xa9\x66", b"\x16\x54\xae\x6b"
_CLUSTER, _CUES, _TAGS = b"\x1f\x43\xb6\x75", b"\x1c\x53\xbb\x6b", b"\x12\x54\xc3\x67"
_CHAPTERS, _ATTACHMENTS = b"\x10\x43\xa7\x70", b"\x19\x41\xa4\x69"
_SEEK_HEAD, _SEEK, _SEEK_ID, _SEEK_POSITION = b"\x11\x4d\x9b\x74", b"\x4d\xbb", b"\x53\xab", b"\x53\xac"
_TRACK_ENTRY, _SIMPLE_TAG, _VOID, _CRC = b"\xae", b"\x67\xc8", b"\xec", b"\xbf"

# The structural elements at each level describe the coded audio. They are not stored, since a new file has its own.
# The children of a cluster of unknown size appear at the segment's level: Timestamp, Position, PrevSize and the blocks.
_SEGMENT_STRUCTURE = (_SEEK_HEAD, _CLUSTER, _CUES, _VOID, _CRC, b"\xe7", b"\xa7", b"\xab", b"\xa3", b"\xa0")
_INFO_STRUCTURE = (_VOID, _CRC, b"\x2a\xd7\xb1", b"\x44\x89")  # with TimestampScale and Duration
_TRACK_STRUCTURE = (
    _VOID,
    _CRC,
    b"\xd7",  # TrackNumber
    b"\x83",  # TrackType
    b"\x9c",  # FlagLacing
    b"\x23\xe3\x83",  # DefaultDuration
    b"\x86",  # CodecID
    b"\x63\xa2",  # CodecPrivate
    b"\x56\xaa",  # CodecDelay
    b"\x56\xbb",  # SeekPreRoll
    b"\xe1",  # Audio
    b"\x6d\x80",  # ContentEncodings
)
_WEBM_DOC_TYPE, _EBML_HEADER_READ_BYTES = b"\x42\x82\x84webm", 64
_MAX_IDENTIFIER_BYTES = 4
_SIZE_FIELD_BYTES = 8  # the maximum, which is used for every size that this module writes
_RESERVED_BYTES_PER_SECTION = 1024  # enough for the longer size fields of one track


class _Element(NamedTuple):
    identifier: bytes
    start: int
    body_start: int
    stop: int  # equal to `body_start` if the element's size is unknown


def count_tags(read: ReadAt, size: int) -> int:
    tag_lists = (element for element in _walk_segment(read, size) if element.identifier == _TAGS)
    return sum(read_range(read, element.start, element.stop).count(_SIMPLE_TAG) for element in tag_lists)


def extract_metadata(read: ReadAt, size: int) -> Sections:
    """Return the document type and all non-structural elements, or raise `UnstorableError` for an unknown one."""
    sections = {"matroska_type": b"webm" if _WEBM_DOC_TYPE in read(0, _EBML_HEADER_READ_BYTES) else b"matroska"}
    stored_elements = bytearray()
    for identifier, start, body_start, stop in _walk_segment(read, size):
        if identifier == _INFO:
            sections["matroska_info"] = _drop_children(read_range(read, body_start, stop), _INFO_STRUCTURE)
        elif identifier == _TRACKS:
            for index, entry in enumerate(_list_track_entries(read_range(read, body_start, stop))):
                sections[f"matroska_track_{index}"] = _drop_children(entry, _TRACK_STRUCTURE)
        elif identifier in (_TAGS, _CHAPTERS, _ATTACHMENTS):
            stored_elements += read_range(read, start, stop)
        elif identifier not in _SEGMENT_STRUCTURE:
            raise UnstorableError("an unknown Matroska element")
    return sections | {"matroska_elements": bytes(stored_elements)}


def count_reserved_bytes(sections: Sections) -> int:
    """Return the padding to reserve in a new file's header, so that `restore_metadata` moves no cluster."""
    return sum(len(data) + _RESERVED_BYTES_PER_SECTION for data in sections.values())


def restore_metadata(read: ReadAt, size: int, sections: Sections, output: BinaryIO) -> None:
    """Copy a newly encoded file to `output`, with the stored elements replacing its own, before the first cluster."""
    first_elements = {element.identifier: element for element in reversed(list(_walk_segment(read, size)))}
    segment_start = first_elements[_SEEK_HEAD].start
    header_stop = first_elements[_CLUSTER].start if _CLUSTER in first_elements else size
    info = read_range(read, first_elements[_INFO].body_start, first_elements[_INFO].stop)
    tracks = read_range(read, first_elements[_TRACKS].body_start, first_elements[_TRACKS].stop)

    header = b""
    if _CUES in first_elements:
        cues_position = (first_elements[_CUES].start - segment_start).to_bytes(8)
        seek_entry = _pack_element(_SEEK_ID, _CUES) + _pack_element(_SEEK_POSITION, cues_position)
        header += _pack_element(_SEEK_HEAD, _pack_element(_SEEK, seek_entry))
    header += _pack_element(_INFO, _select_children(info, _INFO_STRUCTURE) + sections.get("matroska_info", b""))
    track_entries = b""
    for index, entry in enumerate(_list_track_entries(tracks)):
        stored_children = sections.get(f"matroska_track_{index}", b"")
        track_entries += _pack_element(_TRACK_ENTRY, _select_children(entry, _TRACK_STRUCTURE) + stored_children)
    header += _pack_element(_TRACKS, track_entries) + sections.get("matroska_elements", b"")
    padding = bytes(header_stop - segment_start - len(header) - len(_VOID) - _SIZE_FIELD_BYTES)
    output.write(read(0, segment_start) + header + _pack_element(_VOID, padding))
    copy_range(read, header_stop, size, output)


def _walk_segment(read: ReadAt, size: int) -> Iterator[_Element]:
    """Return an iterator over the segment's children. The last is truncated if the recorder crashed."""
    for element in _walk_elements(read, 0, size):
        if element.identifier == _SEGMENT:
            return _walk_elements(read, element.body_start, size)
    raise MalformedError("no Matroska segment")


def _walk_elements(read: ReadAt, offset: int, stop: int) -> Iterator[_Element]:
    """Yield the consecutive EBML elements from `offset` to `stop`, until a header is truncated."""
    while len(header := read(offset, min(_MAX_IDENTIFIER_BYTES + _SIZE_FIELD_BYTES, stop - offset))) > 1:
        identifier_size = _get_vint_size(header[0])
        if identifier_size > _MAX_IDENTIFIER_BYTES:
            raise MalformedError
        if identifier_size >= len(header):
            return
        size_field_size = _get_vint_size(header[identifier_size])
        if size_field_size > _SIZE_FIELD_BYTES:
            raise MalformedError
        header_size = identifier_size + size_field_size
        if header_size > len(header):
            return
        value_mask = (1 << (7 * size_field_size)) - 1  # A value of all ones means that the size is unknown.
        body_size = int.from_bytes(header[identifier_size:header_size]) & value_mask
        element_stop = min(offset + header_size + (0 if body_size == value_mask else body_size), stop)
        yield _Element(header[:identifier_size], offset, offset + header_size, element_stop)
        offset = element_stop


def _get_vint_size(first_byte: int) -> int:
    """Return the size in bytes of a variable-size integer: one more than its number of leading zero bits."""
    return 9 - first_byte.bit_length()


def _split_children(body: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the identifier and all the bytes of each element in `body`."""
    for child in _walk_elements(wrap_bytes(body), 0, len(body)):
        yield child.identifier, body[child.start : child.stop]


def _list_track_entries(tracks: bytes) -> list[bytes]:
    """Return the body of each TrackEntry in `tracks`, the body of a Tracks element."""
    children = _walk_elements(wrap_bytes(tracks), 0, len(tracks))
    return [tracks[child.body_start : child.stop] for child in children if child.identifier == _TRACK_ENTRY]


def _select_children(body: bytes, identifiers: tuple[bytes, ...]) -> bytes:
    return b"".join(child for identifier, child in _split_children(body) if identifier in identifiers)


def _drop_children(body: bytes, identifiers: tuple[bytes, ...]) -> bytes:
    return b"".join(child for identifier, child in _split_children(body) if identifier not in identifiers)


def _pack_element(identifier: bytes, body: bytes) -> bytes:
    length_marker = 1 << (7 * _SIZE_FIELD_BYTES)
    return identifier + (length_marker | len(body)).to_bytes(_SIZE_FIELD_BYTES) + body
