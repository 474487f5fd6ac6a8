"""Ogg's pages (RFC 3533), and the header packets that hold each stream's tags, chapters and cover art."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from typing import BinaryIO, NamedTuple

from mixvox.audio.containers import flac
from mixvox.audio.containers.base import (
    MalformedError,
    ReadAt,
    Sections,
    UnstorableError,
    check_metadata_size,
    search_backward,
    unpack_fields,
    wrap_bytes,
)


class _Codec(NamedTuple):
    metadata_prefixes: tuple[bytes, ...]  # how its metadata packets start
    comments_offset: int  # of the Vorbis comment structure in the first of them


class _Page(NamedTuple):
    flags: int
    granule_position: int
    serial_number: int
    segment_sizes: bytes
    body: bytes

    @property
    def size(self) -> int:
        return _PAGE_HEADER.size + len(self.segment_sizes) + len(self.body)


_CAPTURE_PATTERN = b"OggS"
# The capture pattern, flags, granule position, serial number, sequence number, CRC and segment count.
_PAGE_HEADER = struct.Struct("<4sxBqIIIB")
_CRC_FIELD = slice(22, 26)
_CONTINUED_FLAG, _FIRST_PAGE_FLAG, _FINAL_PAGE_FLAG = 1, 2, 4
_NO_GRANULE_POSITION = -1  # for a page on which no packet ends
_MAX_SEGMENT_SIZE = _MAX_SEGMENT_COUNT = 255
MAX_PAGE_BYTES = _PAGE_HEADER.size + _MAX_SEGMENT_COUNT * (1 + _MAX_SEGMENT_SIZE)
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_FLAC_SIGNATURE = b"\x7fFLAC"
_FLAC_HEADER_COUNT_FIELD = slice(7, 9)  # in the first packet
_CODECS = {  # keyed by the start of a stream's first packet
    b"OpusHead": _Codec((b"OpusTags",), 8),
    b"\x01vorbis": _Codec((b"\x03vorbis",), 7),
    _FLAC_SIGNATURE: _Codec(tuple(bytes([byte]) for byte in range(0xFF)), 4),  # Only audio frames start with 0xFF.
    b"Speex   ": _Codec((b"",), 0),
}


def count_tags(read: ReadAt) -> int:
    streams, _ = _read_header_packets(read)
    tag_count = 0
    for packets in streams.values():
        if metadata_packets := _select_metadata(packets):
            tag_count += flac.count_comments(wrap_bytes(metadata_packets[0]), _identify_codec(packets).comments_offset)
    return tag_count


def extract_metadata(read: ReadAt, track_count: int) -> Sections:
    """Return each stream's metadata packets. Raise `UnstorableError` unless all streams are audio tracks."""
    streams, _ = _read_header_packets(read)
    if len(streams) != track_count:
        raise UnstorableError("a stream that is not audio")
    return {
        f"ogg_packet_{track_index}_{packet_index}": packet
        for track_index, packets in enumerate(streams.values())
        for packet_index, packet in enumerate(_select_metadata(packets))
    }


def find_audio_stop(read: ReadAt, size: int) -> int:
    """Return the offset after the last page, or `size` if that page is truncated."""
    if (page_offset := next(search_backward(read, _CAPTURE_PATTERN + b"\0", 0, size), None)) is not None:
        with suppress(MalformedError):
            return min(page_offset + _read_page(read, page_offset).size, size)
    return size


def count_bytes_after_final_page(tail: bytes) -> int | None:
    """Return how many bytes follow the last page in `tail`, or None unless it is complete and ends its stream."""
    data = _CAPTURE_PATTERN + tail.rpartition(_CAPTURE_PATTERN)[2]
    with suppress(MalformedError):
        page = _read_page(wrap_bytes(data), 0)
        if len(page.body) == sum(page.segment_sizes) and page.flags & _FINAL_PAGE_FLAG:
            return len(data) - page.size
    return None


def restore_metadata(read: ReadAt, size: int, sections: Sections, output: BinaryIO) -> None:
    """Copy a newly encoded file to `output`, with the stored packets replacing its own, and all pages renumbered."""
    streams, audio_offset = _read_header_packets(read)
    first_pages, header_pages = [], []
    for track_index, (serial_number, packets) in enumerate(streams.items()):
        first_packet, *later_packets = packets
        stored_packets = [packet for name, packet in sections.items() if name.startswith(f"ogg_packet_{track_index}_")]
        if stored_packets:
            later_packets = stored_packets + later_packets[len(_select_metadata(packets)) :]
        if first_packet.startswith(_FLAC_SIGNATURE):
            first_packet = _set_flac_header_count(first_packet, len(later_packets))
        first_pages += [page._replace(flags=_FIRST_PAGE_FLAG) for page in _paginate_packet(first_packet, serial_number)]
        header_pages += [page for packet in later_packets for page in _paginate_packet(packet, serial_number)]

    page_counts = dict.fromkeys(streams, 0)
    for pages in (first_pages, header_pages, _walk_pages(read, audio_offset)):
        for page in pages:
            output.write(_pack_page(page, page_counts[page.serial_number]))
            page_counts[page.serial_number] += 1


def _set_flac_header_count(first_packet: bytes, packet_count: int) -> bytes:
    """Return Ogg FLAC's `first_packet`, with `packet_count` as the number of header packets that follow it."""
    field = _FLAC_HEADER_COUNT_FIELD
    return first_packet[: field.start] + struct.pack(">H", min(packet_count, 0xFFFF)) + first_packet[field.stop :]


def _identify_codec(packets: list[bytes]) -> _Codec:
    for signature, codec in _CODECS.items():
        if packets and packets[0].startswith(signature):
            return codec
    raise UnstorableError("a stream that is not audio")


def _select_metadata(packets: list[bytes]) -> list[bytes]:
    """Return the metadata packets among one stream's header `packets`."""
    prefixes = _identify_codec(packets).metadata_prefixes
    return [packet for packet in packets[1:] if packet.startswith(prefixes)]


def _read_header_packets(read: ReadAt) -> tuple[dict[int, list[bytes]], int]:
    """Return each stream's packets before the first audio page, keyed by serial number, and that page's offset."""
    streams: dict[int, list[bytes]] = {}
    partial_packets: dict[int, bytearray] = {}
    page_stop = audio_offset = 0
    for page in _walk_pages(read, 0):
        if page.granule_position > 0 or (page.flags & _FIRST_PAGE_FLAG and page.serial_number in streams):
            break
        page_stop += page.size
        check_metadata_size(page_stop)
        packets = streams.setdefault(page.serial_number, [])
        packet = partial_packets.setdefault(page.serial_number, bytearray())
        for segment_size, segment_stop in zip(page.segment_sizes, accumulate(page.segment_sizes), strict=True):
            packet += page.body[segment_stop - segment_size : segment_stop]
            if segment_size < _MAX_SEGMENT_SIZE:  # A short segment ends its packet.
                packets.append(bytes(packet))
                packet.clear()
                audio_offset = page_stop
    return streams, audio_offset


def _walk_pages(read: ReadAt, offset: int) -> Iterator[_Page]:
    while read(offset, len(_CAPTURE_PATTERN)) == _CAPTURE_PATTERN:
        yield (page := _read_page(read, offset))
        offset += page.size


def _read_page(read: ReadAt, offset: int) -> _Page:
    """Return the page at `offset`. Its body may be truncated, but a truncated header raises `MalformedError`."""
    _, flags, granule_position, serial_number, _, _, segment_count = unpack_fields(read, offset, _PAGE_HEADER.format)
    segment_sizes = read(offset + _PAGE_HEADER.size, segment_count)
    if len(segment_sizes) < segment_count:
        raise MalformedError
    body = read(offset + _PAGE_HEADER.size + segment_count, sum(segment_sizes))
    return _Page(flags, granule_position, serial_number, segment_sizes, body)


def _paginate_packet(packet: bytes, serial_number: int) -> Iterator[_Page]:
    """Yield the pages of a header packet, which shares them with no other packet."""
    full_segment_count, remainder = divmod(len(packet), _MAX_SEGMENT_SIZE)
    segment_sizes = bytes([_MAX_SEGMENT_SIZE] * full_segment_count + [remainder])
    for start in range(0, len(segment_sizes), _MAX_SEGMENT_COUNT):
        stop = start + _MAX_SEGMENT_COUNT
        granule_position = 0 if stop >= len(segment_sizes) else _NO_GRANULE_POSITION
        body = packet[start * _MAX_SEGMENT_SIZE : stop * _MAX_SEGMENT_SIZE]
        yield _Page(_CONTINUED_FLAG if start else 0, granule_position, serial_number, segment_sizes[start:stop], body)


def _pack_page(page: _Page, sequence_number: int) -> bytearray:
    fields = page.flags, page.granule_position, page.serial_number, sequence_number, 0, len(page.segment_sizes)
    packed = bytearray(_PAGE_HEADER.pack(_CAPTURE_PATTERN, *fields) + page.segment_sizes + page.body)
    # Ogg's CRC is zlib's with the bit order reversed, and without the initial and final inversions.
    reversed_crc = zlib.crc32(packed.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    packed[_CRC_FIELD] = reversed_crc.to_bytes(4, "big").translate(_REVERSED_BITS)
    return packed
