"""The frames of MP3 and ADTS AAC files. These have no container, so only frame lengths separate audio from the rest."""

from collections.abc import Iterator

from mixvox.audio.containers.base import ReadAt, wrap_bytes
from mixvox.units import BYTES_PER_KILOBIT

_FRAME_HEADER_SIZE = 6  # enough to include an ADTS header's length field
_SHORT_SEARCH_BYTES = 1 << 13
_LONG_SEARCH_BYTES = 1 << 19  # The reader rejects a file with more junk bytes than this after its last frame.
_MIN_RUN_FRAME_COUNT = 3  # This many consecutive valid headers do not occur by chance.

_MPEG2_5, _MPEG2, _MPEG1 = 0, 2, 3  # the values of the version field; 1 is reserved
_SAMPLE_RATES = {_MPEG1: (44100, 48000, 32000), _MPEG2: (22050, 24000, 16000), _MPEG2_5: (11025, 12000, 8000)}
_RESERVED_RATE_INDEX = 3
_ADTS_LAYER = 4  # ADTS uses the value of the layer field that MPEG audio reserves.
_MPEG2_BITRATES_KBPS = 0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0
# Keyed by whether a frame is MPEG-1, and by its layer: its sample count, and the kb/s of each bit rate index.
_LAYER_PARAMETERS = {
    (True, 2): (1152, (0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 0)),
    (True, 3): (1152, (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)),
    (False, 2): (1152, _MPEG2_BITRATES_KBPS),
    (False, 3): (576, _MPEG2_BITRATES_KBPS),
}


def is_only_frames(read: ReadAt, size: int) -> bool:
    """Return whether consecutive frames extend from the first byte to `size`. The last may be truncated."""
    return max(_walk_frame_stops(read, 0, size), default=0) >= size


def find_frame_range(read: ReadAt, size: int) -> range:
    """Return the byte range from the first frame to the end of the last. A bound that is not found is the file's."""
    start = next((run.start for run in _find_frame_runs(read(0, min(_SHORT_SEARCH_BYTES, size)))), 0)
    for tail_size in (_SHORT_SEARCH_BYTES, _LONG_SEARCH_BYTES):
        tail_start = max(size - tail_size, 0)
        if runs := list(_find_frame_runs(read(tail_start, size - tail_start))):
            return range(start, min(tail_start + runs[-1].stop, size))
    return range(start, size)


def _find_frame_runs(data: bytes) -> Iterator[range]:
    """Yield the byte range of each run of consecutive frames in `data`."""
    offset = 0
    while (offset := data.find(b"\xff", offset)) >= 0:
        frame_stops = list(_walk_frame_stops(wrap_bytes(data), offset, len(data)))
        if len(frame_stops) >= _MIN_RUN_FRAME_COUNT:
            yield range(offset, frame_stops[-1])
            offset = frame_stops[-1]
        else:
            offset += 1


def _walk_frame_stops(read: ReadAt, offset: int, size: int) -> Iterator[int]:
    """Yield the offset after each of the consecutive frames that start at `offset`."""
    while offset < size and (frame_size := _compute_frame_size(read(offset, _FRAME_HEADER_SIZE))):
        offset += frame_size
        yield offset


def _compute_frame_size(header: bytes) -> int:
    """Return the size in bytes of the frame that starts with `header`, or 0 unless it is Layer II, III or ADTS."""
    if header[:1] != b"\xff" or len(header) < _FRAME_HEADER_SIZE or header[1] < 0xE0:  # an 11-bit sync word
        return 0
    version, layer = (header[1] >> 3) & 3, 4 - ((header[1] >> 1) & 3)
    if layer == _ADTS_LAYER:  # It has a 12-bit sync word and a 13-bit length.
        return (int.from_bytes(header[3:6]) >> 5) & 0x1FFF if header[1] >= 0xF0 else 0
    bitrate_index, rate_index, padding_size = header[2] >> 4, (header[2] >> 2) & 3, (header[2] >> 1) & 1
    if version not in _SAMPLE_RATES or layer == 1 or rate_index == _RESERVED_RATE_INDEX:
        return 0
    sample_count, bitrates_kbps = _LAYER_PARAMETERS[version == _MPEG1, layer]
    size = sample_count * BYTES_PER_KILOBIT * bitrates_kbps[bitrate_index] // _SAMPLE_RATES[version][rate_index]
    return size + padding_size if size else 0
