"""FFmpeg's demuxer on a window of the input, with a record of how many bytes its packets cover."""

import io
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain, islice
from typing import Any, BinaryIO, NamedTuple, cast

import av

from mixvox.audio.containers.base import ReadAt
from mixvox.audio.ffmpeg_stream import FFmpegStream
from mixvox.audio.reading.input_bytes import InputBytes, InputWindow
from mixvox.audio.reading.signatures import identify_frame_format

type Packet = av.Packet[Any]

PROBE_BYTES = 1 << 18
_PROBE_PACKET_COUNT = 16
_MIN_DECODED_PACKET_COUNT, _MIN_DECODED_FRACTION = 2, 0.7  # of the probed packets, for the bytes to count as audio
_END_PADDING_FIELD = slice(4, 8)  # in a packet's "skip_samples" side data


class Demuxer:
    """An open FFmpeg input. Without a `format_name`, FFmpeg detects one. Opening may raise `av.FFmpegError`."""

    def __init__(
        self, window: InputWindow, format_name: str | None = None, options: dict[str, str] | None = None
    ) -> None:
        self.window = window
        self._stream = FFmpegStream(cast(BinaryIO, window))
        # With no protocol allowed, a playlist cannot make FFmpeg open other files or URLs.
        options = {"protocol_whitelist": "", **(options or {})}
        try:
            self.container = av.open(self._stream, "r", format_name, container_options=options)
        finally:
            self._stream.raise_stored_error()
        self.format = self.container.format.name.partition(",")[0]
        self.tracks: tuple[av.AudioStream, ...] = self.container.streams.audio
        self.consumed_offset = window.start_offset  # the input offset after the packets so far, of all streams
        self.has_failed = False  # whether an FFmpeg error ended the packets
        self._packets = self._demux_packets()
        self._peeked_packets: list[Packet] = []

    def close(self) -> None:
        self.container.close()

    def get_packet_offset(self, packet: Packet) -> int:
        """Return the offset of `packet` in the input."""
        return self.window.start_offset + (packet.pos or 0)

    def peek_first_packet(self) -> Packet | None:
        """Return the first packet of any stream, without consuming it. Cover art has no position, and is skipped."""
        for packet in self._packets:
            self._peeked_packets.append(packet)
            if packet.pos is not None:
                return packet
        return None

    def read_packets(self, track_index: int) -> Iterator[Packet]:
        """Return an iterator over the packets of one audio track."""
        stream_index = self.tracks[track_index].index
        all_packets = chain(self._peeked_packets, self._packets)
        packets = (packet for packet in all_packets if packet.stream_index == stream_index)
        return _clear_premature_end_padding(packets) if self.format == "mp3" else packets

    def _demux_packets(self) -> Iterator[Packet]:
        previous_position = None
        try:
            for packet in self.container.demux():
                if size := packet.size:
                    # Packets that share an Ogg page or a Matroska block all have its position, or have none.
                    if (position := packet.pos) is not None and position != previous_position:
                        self.consumed_offset = max(self.consumed_offset, self.window.start_offset + position + size)
                        previous_position = position
                    elif previous_position is not None:
                        self.consumed_offset += size
                    yield packet
        except av.FFmpegError:
            self.has_failed = True
        self._stream.raise_stored_error()


def _clear_premature_end_padding(packets: Iterator[Packet]) -> Iterator[Packet]:
    """Yield MP3 `packets`, of which only the last may mark samples as end padding.

    FFmpeg discards padding at the frame count that the Xing header declares, even if more frames follow.
    """
    padded_packets: list[Packet] = []
    for packet in packets:
        if packet.has_sidedata("skip_samples") and any(bytes(packet.get_sidedata("skip_samples"))[_END_PADDING_FIELD]):
            padded_packets.append(packet)
            continue
        for padded_packet in padded_packets:
            side_data = padded_packet.get_sidedata("skip_samples")
            memoryview(side_data)[_END_PADDING_FIELD] = bytes(4)
            padded_packet.set_sidedata(side_data)
        yield from (*padded_packets, packet)
        padded_packets.clear()
    yield from padded_packets


class StreamParameters(NamedTuple):
    format: str
    codec: str
    sample_rate: int
    channels: int

    @classmethod
    def from_decoder(cls, format_name: str, decoder: av.AudioCodecContext) -> StreamParameters:
        return cls(format_name, decoder.name, decoder.sample_rate, decoder.channels)


def probe_audio(read: ReadAt, offset: int) -> StreamParameters | None:
    """Return the parameters of the audio at or soon after `offset`, or None unless most of its first packets decode.

    FFmpeg's own detection is not enough, because it often reports MP3 or AMR for data that is not audio.
    """
    data = read(offset, PROBE_BYTES)
    source, frame_format = InputBytes(io.BytesIO(data)), identify_frame_format(data)
    # FFmpeg cannot detect a stream of only a few frames, so the format of the sync word is tried second.
    for format_name in (None, frame_format) if frame_format else (None,):
        with suppress(av.FFmpegError), closing(Demuxer(InputWindow(source, 0, len(data)), format_name)) as demuxer:
            if demuxer.tracks and (decoder := demuxer.tracks[0].codec_context):
                packets = islice(demuxer.read_packets(0), _PROBE_PACKET_COUNT)
                is_decoded = [bool(try_decode_packet(decoder, packet)) for packet in packets]
                if sum(is_decoded) >= max(_MIN_DECODED_PACKET_COUNT, _MIN_DECODED_FRACTION * len(is_decoded)):
                    return StreamParameters.from_decoder(demuxer.format, decoder)
    return None


def try_decode_packet(decoder: av.AudioCodecContext, packet: Packet | None) -> list[av.AudioFrame]:
    """Return the frames of `packet`, or none if it is invalid. A `packet` of None drains the decoder."""
    try:
        return decoder.decode(packet)
    except av.FFmpegError:
        return []
