"""Decoding a file's packets to samples.

Timestamp gaps and undecodable packets are replaced by silence, so that the audio after them keeps its timing.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import av
import numpy as np
from av.audio.plane import AudioPlane

from mixvox.arrays import Array
from mixvox.audio.reading.conversion import DecodedChunk
from mixvox.audio.reading.demuxer import Packet, try_decode_packet
from mixvox.audio.reading.packet_reader import PacketReader, ResyncResult
from mixvox.audio.reading.signatures import FRAME_SYNC_PATTERNS
from mixvox.audio.samples import convert_to_float
from mixvox.dsp.g711 import MULAW_VALUES
from mixvox.errors import MixvoxError

_CHUNK_FRAME_COUNT = 1 << 16
_MAX_TOTAL_GAP_HOURS = 12  # per track. Without a limit, a forged timestamp could produce years of silence.
_MAX_UNDECODABLE_SECONDS = 1  # More than this is not a glitch, but audio that another program might decode.

_GAP_TOLERANCE_SECONDS = 0.06  # Lossy formats round their timestamps and pad their ends by less than this.
_MIN_JUMP_SECONDS = 0.005  # Clock drift between consecutive frames is far less than this.
_MIN_RESET_SECONDS = 1  # Timestamps that decrease by more than this have been reset.
_FORMATS_WITHOUT_DURATION = frozenset({"aac", "ac3", "amr", "eac3", "mpeg", "mpegts", "ogg"})  # FFmpeg estimates it
# For other formats FFmpeg derives timestamps by counting samples, which is wrong after the sample rate changes.
_FORMATS_WITH_TIMESTAMPS = frozenset(
    {"asf", "flac", "flv", "matroska", "mov", "mpeg", "mpegts", "mxf", "nut", "ogg", "rm", "wtv", "wv"}
)

_AMR_MAX_DTX_PACKET_BYTES = 6  # the size of a comfort noise (SID) packet; a NO_DATA packet has one byte
_AMR_FRAME_SECONDS = 0.02
_FLAC_SYNC_CODE = b"\xff\xf8"
_FLAC_IGNORED_TAIL_BYTES = 9  # FFmpeg's decoder ignores up to this many bytes after a packet's last frame.
_FLAC_MAX_RECOVERED_BYTES = 1 << 16
_DTYPES_BY_SAMPLE_FORMAT = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}


@dataclass
class DecodeLog:
    """The output position and the warnings of one track, accumulated over all the concatenated files."""

    position_seconds: float = 0
    inserted_silence_seconds: float = 0
    undecodable_seconds: float = 0
    # Each warning's template, with the position of its first occurrence and the number of occurrences.
    _warnings: dict[str, tuple[float, int]] = field(default_factory=dict)

    def add_warning(self, template: str) -> None:
        """Record a warning at the current position, which replaces "{}" in `template`."""
        first_seconds, count = self._warnings.get(template, (self.position_seconds, 0))
        self._warnings[template] = first_seconds, count + 1

    def format_warnings(self) -> list[str]:
        """Return one message for each kind of warning."""
        return [
            template.format(f"{first_seconds:.2f} s") + (f", and {count - 1} more like it" if count > 1 else "")
            for template, (first_seconds, count) in self._warnings.items()
        ]


class FileDecoder:
    """The decoder of one concatenated file. It records its progress and warnings in `log`.

    Samples are validated float32 or, if `is_exact`, any values in a format that holds them without rounding.
    """

    def __init__(self, packet_reader: PacketReader, log: DecodeLog, is_exact: bool = False) -> None:
        file = packet_reader.file
        self._packet_reader, self._file, self._decoder, self._log = packet_reader, file, file.decoder, log
        self._start_seconds, self._is_exact = log.position_seconds, is_exact
        self._is_lossless = bool(file.decoder.codec.lossless) and not file.has_block_codec
        self._is_amr = file.decoder.name in ("amrnb", "amrwb")
        self._time_base = file.time_base if file.format in _FORMATS_WITH_TIMESTAMPS else 0  # 0 ignores timestamps
        self._gap_tolerance_seconds = file.time_base / 2 if file.format == "flac" else _GAP_TOLERANCE_SECONDS
        lacks_xing_header = file.format == "mp3" and not file.stream.start_time
        has_compressed_blocks = file.has_block_codec and not file.pcm_frame_size
        self._has_exact_duration = not (
            file.format in _FORMATS_WITHOUT_DURATION or lacks_xing_header or has_compressed_blocks
        )
        self._fifo = av.AudioFifo()  # Single codec frames are too small for NumPy to convert efficiently.
        self._origin_seconds: float | None = None  # the timestamp of output position 0, adjusted at each reset
        self._drift_seconds = 0.0  # the last frame's timestamp minus its output position
        self._max_frame_seconds = 0.0
        self._failed_packet_count = 0  # since the last decoded frame
        self._last_packet: Packet | None = None
        self._shortened_packet: Packet | None = None  # the last packet that decoded only without its final bytes

    @property
    def decoded_seconds(self) -> float:
        """The duration of this file's output so far, including inserted silence."""
        return self._log.position_seconds - self._start_seconds

    def decode_chunks(self) -> Iterator[DecodedChunk]:
        """Yield all of the file's audio, and then check that it ended where it should."""
        fifo_format = None
        for frame in self._decode_frames():
            if gap_seconds := self._measure_gap_before(frame):
                yield from self._drain_fifo()
                yield from self._generate_silence(gap_seconds, frame.sample_rate, frame.layout)
            frame_seconds = frame.samples / frame.sample_rate
            self._log.position_seconds += frame_seconds
            if frame_seconds > self._max_frame_seconds:
                self._max_frame_seconds = frame_seconds
            if (frame_format := (frame.sample_rate, frame.layout, frame.format.name)) != fifo_format:
                yield from self._drain_fifo()
                self._fifo, fifo_format = av.AudioFifo(), frame_format
            frame.pts = None  # The FIFO rejects timestamps that are not contiguous.
            self._fifo.write(frame)
            if self._fifo.samples >= _CHUNK_FRAME_COUNT or self._packet_reader.may_block:
                yield from self._drain_fifo()
        yield from self._drain_fifo()
        self._check_end()

    def _decode_frames(self) -> Iterator[av.AudioFrame]:
        previous_packet = None  # None unless the previous packet decoded
        for packet in self._packet_reader.read_packets():
            if packet is None:  # The demuxer skipped the last bytes of an elementary stream.
                self._resynchronize_after(previous_packet)
                previous_packet = None
                continue
            self._last_packet = packet
            try:
                frames = self._decode_packet(packet)
            except av.FFmpegError:
                frames = self._recover_packet(packet, previous_packet)
                previous_packet = None
            else:
                previous_packet = packet
            yield from frames
        yield from try_decode_packet(self._decoder, None)

    def _decode_packet(self, packet: Packet) -> list[av.AudioFrame]:
        frame_size = self._file.pcm_frame_size
        if self._is_exact and self._decoder.name == "pcm_mulaw":
            return self._decode_mulaw(packet)
        if frame_size and (excess_bytes := packet.size % frame_size):  # The file is truncated within a PCM frame.
            return self._decoder.decode(av.Packet(bytes(packet)[:-excess_bytes])) if excess_bytes < packet.size else []
        if self._is_amr and packet.size <= _AMR_MAX_DTX_PACKET_BYTES:
            # FFmpeg cannot decode discontinuous transmission (DTX), so silence preserves the timing.
            sample_rate = self._decoder.sample_rate
            silence = np.zeros((1, round(sample_rate * _AMR_FRAME_SECONDS)), np.float32)
            frame = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            frame.sample_rate, frame.pts = sample_rate, packet.pts
            return [frame]
        return self._decoder.decode(packet)

    def _decode_mulaw(self, packet: Packet) -> list[av.AudioFrame]:
        """Decode to floats, in which the two codes for zero are +0 and −0. FFmpeg's integers would merge them."""
        if not (sample_count := packet.size - packet.size % self._file.pcm_frame_size):
            return []
        samples = MULAW_VALUES[np.frombuffer(packet, np.uint8, sample_count)] / np.float32(1 << 15)
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", self._decoder.layout)
        frame.sample_rate, frame.pts = self._decoder.sample_rate, packet.pts
        return [frame]

    def _recover_packet(self, packet: Packet, previous_packet: Packet | None) -> list[av.AudioFrame]:
        """Return any frames that can be recovered from `packet`, which failed to decode."""
        if self._file.format in FRAME_SYNC_PATTERNS:
            self._resynchronize_after(previous_packet)
            return []
        if self._file.format == "flac":
            # The demuxer appends junk bytes to the preceding frames, and PyAV then discards those frames too.
            for size in range(min(packet.size, _FLAC_MAX_RECOVERED_BYTES), 0, -_FLAC_IGNORED_TAIL_BYTES):
                if frames := try_decode_packet(self._decoder, av.Packet(bytes(packet)[:size])):
                    frames[0].pts, self._shortened_packet = packet.pts, packet
                    return frames
        self._failed_packet_count += 1
        return []

    def _resynchronize_after(self, previous_packet: Packet | None) -> None:
        result = self._packet_reader.resynchronize_after(previous_packet)
        self._has_exact_duration = False  # If the file's size contradicts its header, FFmpeg estimates the duration.
        if result is ResyncResult.TOO_MANY_BYTES:
            raise self._create_corruption_error()
        if result is ResyncResult.JUNK_BYTES:
            self._log.add_warning("junk bytes at {} were skipped")
        elif result is ResyncResult.CORRUPT_FRAME:
            self._failed_packet_count += 1

    def _measure_gap_before(self, frame: av.AudioFrame) -> float:
        """Return the seconds of silence to insert before `frame`, and report any gap or corruption."""
        if not self._time_base:
            gap_seconds = self._failed_packet_count * self._max_frame_seconds
        else:
            gap_seconds = 0 if (pts := frame.pts) is None else self._measure_timestamp_gap(pts * self._time_base)
        if self._failed_packet_count or (gap_seconds and self._file.format == "flac"):
            self._report_corruption()
        elif gap_seconds and self.decoded_seconds:
            self._log.add_warning("a gap at {} is filled with silence")
        return gap_seconds

    def _measure_timestamp_gap(self, timestamp_seconds: float) -> float:
        """Return how far `timestamp_seconds` is ahead of the output position, or 0 if that is within the tolerance.

        Small jumps accumulate as drift, so that a series of lost packets is detected although each is tolerated.
        """
        position_seconds = self._log.position_seconds
        if self._origin_seconds is None:
            self._origin_seconds = timestamp_seconds - position_seconds - self._file.start_delay_seconds
        gap_seconds, drift_seconds = 0.0, timestamp_seconds - self._origin_seconds - position_seconds
        tolerance = _MIN_JUMP_SECONDS if self._failed_packet_count else self._gap_tolerance_seconds
        if drift_seconds > tolerance and drift_seconds - self._drift_seconds > min(_MIN_JUMP_SECONDS, tolerance):
            gap_seconds, drift_seconds = drift_seconds, 0
        elif drift_seconds < -_MIN_RESET_SECONDS:
            self._origin_seconds, drift_seconds = self._origin_seconds + drift_seconds, 0
        self._drift_seconds = drift_seconds
        return gap_seconds

    def _report_corruption(self) -> None:
        """Warn of the failed packets, or raise an error if there are too many or the codec is lossless."""
        self._log.undecodable_seconds += self._failed_packet_count * (self._max_frame_seconds or _AMR_FRAME_SECONDS)
        if self._is_lossless or self._log.undecodable_seconds > _MAX_UNDECODABLE_SECONDS:
            raise self._create_corruption_error()
        self._log.add_warning("damaged audio at {} is replaced by silence")
        self._failed_packet_count = 0

    def _create_corruption_error(self) -> MixvoxError:
        position_seconds = self._log.position_seconds
        return MixvoxError(f"damaged at {position_seconds:.2f} s: the {self._decoder.name} data cannot be decoded")

    def _generate_silence(self, seconds: float, sample_rate: int, layout: av.AudioLayout) -> Iterator[DecodedChunk]:
        self._log.inserted_silence_seconds += seconds
        if self._log.inserted_silence_seconds > _MAX_TOTAL_GAP_HOURS * 3600:
            raise MixvoxError(
                f"the timestamps jump by {seconds:.0f} s at {self._log.position_seconds:.2f} s, "
                f"but gaps may total {_MAX_TOTAL_GAP_HOURS} hours at most"
            )
        frame_count = round(seconds * sample_rate)
        self._log.position_seconds += frame_count / sample_rate
        for start in range(0, frame_count, _CHUNK_FRAME_COUNT):
            shape = min(_CHUNK_FRAME_COUNT, frame_count - start), layout.nb_channels
            yield DecodedChunk(np.zeros(shape, np.float32), sample_rate, layout)

    def _drain_fifo(self) -> Iterator[DecodedChunk]:
        if (frame := self._fifo.read()) is not None:
            samples = _convert_frame(frame, self._file.left_shift, self._is_exact)
            yield DecodedChunk(samples, frame.sample_rate, frame.layout)

    def _check_end(self) -> None:
        """After the last packet, report corruption, truncation, or a header that declares too few samples."""
        file, log = self._file, self._log
        pads_last_frame = file.format != "flac" and not file.pcm_frame_size
        tolerance_seconds = max(self._gap_tolerance_seconds, self._max_frame_seconds if pads_last_frame else 0)
        is_short = self._has_exact_duration and file.declared_seconds > self.decoded_seconds + tolerance_seconds
        if not self.decoded_seconds and (self._failed_packet_count or (is_short and not file.has_block_codec)):
            raise self._create_corruption_error()
        if file.format == "flac" and self._last_packet is not None:
            self._check_last_flac_packet(self._last_packet, is_short)
        # Truncation explains the failure of the last packet, but not of any before it.
        has_truncated_packet = bool(self._failed_packet_count)
        self._failed_packet_count = max(0, self._failed_packet_count - 1)
        if self._failed_packet_count:
            self._report_corruption()
        if byte_count := self._packet_reader.undeclared_byte_count:
            log.add_warning(f"the header is stale, so {byte_count:,} more bytes were read as audio, up to {{}}")
        elif is_short:
            log.add_warning(f"truncated after {{}}, of {self._start_seconds + file.declared_seconds:.2f} s")
        elif has_truncated_packet or self._packet_reader.is_truncated():
            log.add_warning("truncated after {}")

    def _check_last_flac_packet(self, packet: Packet, is_short: bool) -> None:
        """Look for lost audio in the last packet, into which FFmpeg puts all that it could not split into frames."""
        self._decoder.flush_buffers()  # A drained decoder accepts no packets until it is reset.
        data = bytes(packet)
        later_frames = (av.Packet(_FLAC_SYNC_CODE + rest) for rest in data[1:].split(_FLAC_SYNC_CODE)[1:])
        end_seconds = (self._origin_seconds or 0) + self._log.position_seconds
        ends_as_declared = end_seconds + self._gap_tolerance_seconds > self._file.declared_seconds
        if is_short and (ends_as_declared or any(try_decode_packet(self._decoder, frame) for frame in later_frames)):
            raise self._create_corruption_error()  # An intact frame follows the missing one, so it is no truncation.
        # If the packet decodes without its final bytes, it holds more than FLAC frames.
        without_tail = data[:-_FLAC_IGNORED_TAIL_BYTES]
        if packet is self._shortened_packet or try_decode_packet(self._decoder, av.Packet(without_tail)):
            self._packet_reader.rewind_to_embedded_audio(packet)


def _convert_frame(frame: av.AudioFrame, left_shift: int, is_exact: bool) -> Array:
    """Return the samples of `frame`, shifted left by `left_shift` bits, with shape (frames, channels).

    PyAV's own conversions either need a filter graph, which is slow to create, or fail with 8 or more channels.
    """
    dtype, channels = np.dtype(_DTYPES_BY_SAMPLE_FORMAT[frame.format.packed.name]), frame.layout.nb_channels
    planes: list[Any] = [AudioPlane(frame, index) for index in range(channels if frame.format.is_planar else 1)]
    if len(planes) > 1:
        samples = np.stack([np.frombuffer(plane, dtype, frame.samples) for plane in planes], axis=1)
    else:
        samples = np.frombuffer(planes[0], dtype, frame.samples * channels).reshape(-1, channels)
    if left_shift:
        # For a pipe, `left_shift` was chosen from the first samples alone, so later ones may contradict it.
        padding, samples = samples >> (8 * dtype.itemsize - left_shift), samples << left_shift
        if not ((padding == 0) | (padding == -1)).all():
            raise MixvoxError(f"the samples use their top {left_shift} bits, which the header declares as padding")
    if dtype == np.uint8:
        samples = samples / np.float32(128) - 1
    elif dtype == np.int64:
        if is_exact:
            raise MixvoxError("the samples are 64-bit integers, but the lossless codec takes up to 32 bits")
        samples = samples / 2.0**63
    return samples.copy() if is_exact else convert_to_float(samples)  # the copy outlives `frame`
