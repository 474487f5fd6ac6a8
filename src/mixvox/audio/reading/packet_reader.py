"""Reading all the packets of a concatenated file, including those that FFmpeg's demuxer would miss.

It misses the samples past a stale header's size, the frames after junk bytes in an elementary stream, and any
following file that has no signature. All offsets here are offsets in the input.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto

import av

from mixvox.audio.containers import ogg
from mixvox.audio.containers.pcm_header import is_placeholder_size
from mixvox.audio.reading.concatenated_file import ConcatenatedFile
from mixvox.audio.reading.demuxer import PROBE_BYTES, Packet, StreamParameters, probe_audio
from mixvox.audio.reading.input_bytes import InputWindow
from mixvox.audio.reading.signatures import (
    CHUNKED_FORMATS,
    FRAME_SYNC_PATTERNS,
    SIGNATURE_BYTES,
    STREAM_FORMATS,
    SYNC_WORD_FORMATS,
    skip_tags,
)
from mixvox.errors import MixvoxError

_MAX_FRAME_BYTES = 4096  # of an elementary stream, in practice
# Unexplained bytes after the last packet are tolerated up to this size, plus the size of this duration of audio.
_TAIL_TOLERANCE_BYTES, _TAIL_TOLERANCE_SECONDS = 2048, 0.25
_WAV_SIZE_ERRORS = 8, 36, 44  # Some programs include part or all of the WAV header in the size of the samples.
_MIN_BUFFERED_BYTES = 1 << 14
_SEARCH_READ_BYTES = 1 << 14
_UNDECLARED_PACKET_FRAME_COUNT = 1 << 14
_MAX_OGG_OVERHEAD_BYTES = 1024  # an upper bound on the page headers that the last packets' sizes omit


class ResyncResult(Enum):
    """What resynchronisation skipped between the last decoded frame and the next one."""

    NOTHING = auto()
    CORRUPT_FRAME = auto()  # or a truncated one
    JUNK_BYTES = auto()
    TOO_MANY_BYTES = auto()  # More were skipped than were probed, so they may contain audio.


class PacketReader:
    """The packets of one track of `file`. After the last one, call `find_next_file` to check the remaining bytes."""

    def __init__(self, file: ConcatenatedFile) -> None:
        self.file, self._source = file, file.source
        self.undeclared_byte_count = 0  # the size of the samples that a stale header did not declare
        self._packets_stop: int | None = None  # the offset after the last packet, where it is not the demuxer's
        self._packet_count, self._indexed_packet_count = 0, file.stream.frames
        self._is_last_packet_truncated = False
        self._sync_pattern = b""  # matches the constant first bytes of the frames that have decoded

    @property
    def may_block(self) -> bool:
        """Whether reading the next packet may have to wait for a pipe."""
        source = self._source
        if source.size is not None:
            return False
        return source.count_buffered_bytes(self.file.demuxer.consumed_offset) < _MIN_BUFFERED_BYTES

    @property
    def _window(self) -> InputWindow:
        return self.file.demuxer.window

    def read_packets(self) -> Iterator[Packet | None]:
        """Return an iterator over the packets.

        It yields None if an elementary stream ends in bytes that gave no packet. Call `resynchronize_after` then.
        """
        if self.file.format in CHUNKED_FORMATS and self.file.has_block_codec:
            return self._read_sample_blocks()
        return self._read_codec_frames()

    def _read_codec_frames(self) -> Iterator[Packet | None]:
        # During any yield, `resynchronize_after` may replace the demuxer, or end the file by setting `_packets_stop`.
        file, demuxer = self.file, None
        while demuxer is not file.demuxer and self._packets_stop is None:
            demuxer, packet = file.demuxer, None
            for packet in demuxer.read_packets(file.track_index):
                self._packet_count += 1
                self._is_last_packet_truncated = packet.is_corrupt
                yield packet
                if demuxer is not file.demuxer or self._packets_stop is not None:
                    break
            else:
                if file.format in FRAME_SYNC_PATTERNS:
                    stop = demuxer.window.start_offset if packet is None else self._find_packet_stop(packet)
                    if demuxer.window.is_past_end(stop):
                        self._packets_stop = stop
                    else:
                        yield None

    def _read_sample_blocks(self) -> Iterator[Packet]:
        """Yield packets of the samples that the header declares, and then of any undeclared samples after them."""
        file, demuxer = self.file, self.file.demuxer
        last_packet, samples_start, packet_size = None, demuxer.consumed_offset, 0
        for packet in demuxer.read_packets(file.track_index):
            if last_packet is None:
                samples_start, packet_size = demuxer.get_packet_offset(packet), packet.size
                self._check_data_offset(samples_start - file.start_offset)
            else:
                yield last_packet
            last_packet = packet
        if last_packet is None:
            return
        declared_stop = demuxer.consumed_offset
        is_placeholder = is_placeholder_size(declared_stop - samples_start)
        if not file.has_undeclared_samples(declared_stop, is_placeholder):
            self._is_last_packet_truncated = last_packet.is_corrupt and file.format != "wav"
            is_gsm_pad_byte = file.decoder.name.startswith("gsm") and last_packet.size < packet_size
            if not is_gsm_pad_byte:
                yield last_packet
            return
        # The declared size may end within a block, so the last packet is read again.
        self._packets_stop = demuxer.get_packet_offset(last_packet)
        packet_size = file.pcm_frame_size * _UNDECLARED_PACKET_FRAME_COUNT or packet_size
        while data := demuxer.window.consume_bytes(self._packets_stop, packet_size):
            self._packets_stop += len(data)
            yield av.Packet(data)
        self.undeclared_byte_count = 0 if is_placeholder else self._packets_stop - declared_stop

    def _check_data_offset(self, actual_offset: int) -> None:
        """Raise `MixvoxError` if FFmpeg's offset of the first sample in the file contradicts the PCM header."""
        header = self.file.pcm_header
        if header and self.file.pcm_frame_size and actual_offset != header.data_offset:
            raise MixvoxError(
                f"the header puts the samples at byte {header.data_offset}, but FFmpeg reads them from {actual_offset}"
            )

    def resynchronize_after(self, decoded_packet: Packet | None) -> ResyncResult:
        """Restart an elementary stream's demuxer at the first sync word after `decoded_packet`.

        If `decoded_packet` is None, the search begins at the start of the demuxer's window. FFmpeg by itself would
        parse junk bytes as a frame header, and lose the valid frames within that false frame's length.
        """
        file, window = self.file, self._window
        assert window.end_offset is not None
        offset = window.start_offset
        if decoded_packet is not None:
            offset = self._find_packet_stop(decoded_packet)
            constant_byte_count = 3 if file.format == "aac" else 2
            self._sync_pattern = re.escape(bytes(decoded_packet)[:constant_byte_count])
        parameters = probe_audio(window.read_at, offset) if offset > file.start_offset else None
        if (
            parameters
            and parameters.format in SYNC_WORD_FORMATS
            and parameters != StreamParameters.from_decoder(file.format, file.decoder)
        ):
            self._packets_stop = offset  # The next concatenated file starts here.
            return ResyncResult.NOTHING
        sync_pattern = self._sync_pattern or FRAME_SYNC_PATTERNS[file.format].pattern
        skipped_byte_count = self._reopen_at_sync_word(sync_pattern, offset + 1, window.end_offset) - offset
        starts_as_frame = re.match(sync_pattern, self._source.read(offset, min(skipped_byte_count, SIGNATURE_BYTES)))
        if starts_as_frame and (decoded_packet is not None or skipped_byte_count <= _MAX_FRAME_BYTES):
            return ResyncResult.CORRUPT_FRAME
        if self._packets_stop is not None and skip_tags(self._source, offset) >= window.end_offset:
            return ResyncResult.NOTHING  # Only padding remained.
        return ResyncResult.JUNK_BYTES if skipped_byte_count <= PROBE_BYTES else ResyncResult.TOO_MANY_BYTES

    def _find_packet_stop(self, packet: Packet) -> int:
        """Return the offset after an elementary stream's `packet`. FFmpeg's position lags if it skipped bytes."""
        offset, data = self.file.demuxer.get_packet_offset(packet), bytes(packet)
        if self._source.read(offset, len(data)) != data:
            offset = self._find_pattern(re.escape(data), offset, self._window.end_offset or 0, len(data)) or offset
        return offset + len(data)

    def _reopen_at_sync_word(self, sync_pattern: bytes, offset: int, end_offset: int) -> int:
        """Reopen the demuxer at the first usable sync word from `offset`. Return its offset, or else `end_offset`."""
        while (sync_offset := self._find_pattern(sync_pattern, offset, end_offset, SIGNATURE_BYTES)) is not None:
            with suppress(av.FFmpegError):
                self.file.reopen_demuxer(sync_offset, end_offset)
                return sync_offset
            offset = sync_offset + 1
        self._packets_stop = end_offset
        return end_offset

    def _find_pattern(self, pattern: bytes, start: int, stop: int, max_match_size: int) -> int | None:
        """Return the first offset from `start` to `stop` at which the regular expression `pattern` matches, or None."""
        for offset in range(start, stop, _SEARCH_READ_BYTES):
            data = self._source.read(offset, min(_SEARCH_READ_BYTES + max_match_size, stop - offset))
            if match := re.search(pattern, data):
                return offset + match.start()
        return None

    def rewind_to_embedded_audio(self, last_packet: Packet) -> None:
        """If another stream starts within `last_packet`, make `find_next_file` search from there."""
        offset = self.file.demuxer.get_packet_offset(last_packet) + 1  # FFmpeg must not detect the packet's own frame.
        if self._has_stream_near(offset, _TAIL_TOLERANCE_BYTES):
            self._packets_stop = offset

    def is_truncated(self) -> bool:
        """Return whether the container's structure shows truncation. The decoder compares the duration separately."""
        file, header = self.file, self.file.pcm_header
        if file.format == "wav" and header and header.data_size and not is_placeholder_size(header.data_size):
            declared_stop = file.start_offset + header.data_offset + header.data_size
            missing_bytes = 0 if file.end_offset is None else declared_stop - file.end_offset
            return missing_bytes > 0 and missing_bytes not in _WAV_SIZE_ERRORS
        if file.format == "ogg" and file.end_offset is not None:
            tail_offset = max(file.end_offset - ogg.MAX_PAGE_BYTES, file.start_offset)
            tail = self._window.read_at(tail_offset, ogg.MAX_PAGE_BYTES)
            if (excess_bytes := ogg.count_bytes_after_final_page(tail)) is None:
                return True
            # The demuxer discards a page whose checksum is wrong.
            return file.end_offset - excess_bytes - file.demuxer.consumed_offset > _MAX_OGG_OVERHEAD_BYTES
        return self._is_last_packet_truncated and not file.is_raw

    def find_next_file(self, decoded_seconds: float) -> int | None:
        """Return the offset of the next concatenated file, or None at the end of the input.

        Raise `MixvoxError` if bytes that may be audio lie between the last packet and that offset. `decoded_seconds`
        is the duration of this file's audio.
        """
        file, source, window = self.file, self._source, self._window
        if file.is_raw:
            return None
        packets_stop = file.demuxer.consumed_offset if self._packets_stop is None else self._packets_stop
        offset = skip_tags(source, packets_stop)
        if not window.is_past_end(offset):
            bytes_per_second = (packets_stop - file.start_offset) / max(decoded_seconds, 1)
            tolerance_bytes = _TAIL_TOLERANCE_BYTES + round(bytes_per_second * _TAIL_TOLERANCE_SECONDS)
            if self._has_stream_near(offset, tolerance_bytes):
                return offset
            exceeds_tolerance = not window.is_past_end(offset + tolerance_bytes)
            if exceeds_tolerance and not self._is_tail_explained(packets_stop, tolerance_bytes):
                raise MixvoxError(
                    f"the header or index covers {decoded_seconds:.2f} s, "
                    f"but the bytes from offset {offset:,} may be more audio"
                )
        offset = packets_stop
        while window.end_offset is None:  # A pipe must be read until the file's end is found.
            offset += _TAIL_TOLERANCE_BYTES
            window.consume_bytes(offset, 1)
        offset = skip_tags(source, window.end_offset)
        return None if source.is_past_end(offset) else offset

    def _has_stream_near(self, offset: int, min_stream_bytes: int) -> bool:
        """Return whether a file with no signature starts at or soon after `offset`.

        That is an elementary stream, or an MPEG transport or program stream of more than `min_stream_bytes`.
        """
        window = self._window
        if offset <= self.file.start_offset or window.is_past_end(offset + SIGNATURE_BYTES):
            return False
        if (parameters := probe_audio(window.read_at, offset)) is None:
            return False
        if parameters.format in STREAM_FORMATS:
            return not window.is_past_end(offset + min_stream_bytes)
        return parameters.format in FRAME_SYNC_PATTERNS

    def _is_tail_explained(self, packets_stop: int, search_bytes: int) -> bool:
        """Return whether the bytes after `packets_stop` are an index, metadata, or data that the demuxer ignored."""
        file, demuxer, window = self.file, self.file.demuxer, self._window
        if file.has_non_audio_tail:
            return True
        # A sequential demuxer that reached the end without an error has parsed every byte. The others seek.
        is_sequential = file.format not in CHUNKED_FORMATS and file.format != "mov"
        if is_sequential and not demuxer.has_failed and window.is_past_end(window.read_offset):
            return True
        if file.format == "mov" and self._packet_count < self._indexed_packet_count and not demuxer.has_failed:
            return True  # An edit list excludes the last packets.
        # The tail is also explained if a sequence of MP4 boxes, each a 4-byte size and a name, extends to its end.
        box_names = re.finditer(rb"[a-z]{4}", window.read_at(packets_stop, search_bytes))
        box_offsets = (packets_stop + name.start() - 4 for name in box_names)
        return any(window.is_past_end(skip_tags(self._source, box_offset)) for box_offset in box_offsets)
