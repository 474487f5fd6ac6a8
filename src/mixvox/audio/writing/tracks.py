"""Encoding samples, either directly as PCM bytes or through FFmpeg's encoders into a container."""

import heapq
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np

from mixvox.arrays import Array
from mixvox.audio.channel_layouts import compute_channel_map, get_channel_positions, get_layout_name, resolve_layout
from mixvox.audio.chapters import Chapter
from mixvox.audio.ffmpeg_stream import FFmpegStream
from mixvox.audio.raw_formats import TELEPHONE_SAMPLE_RATE
from mixvox.dsp.g711 import MULAW_NEGATIVE_ZERO
from mixvox.dsp.pcm import convert_samples
from mixvox.errors import MixvoxError

_START_PADDING_FIELD = slice(0, 4)  # in a packet's "skip_samples" side data
_MUXERS_WITHOUT_DELAY_FIELD = "adts", "g722", "mp2", "mpegts", "wav"  # They cannot signal the encoder's delay.
_MUXERS_WITH_VORBIS_COMMENTS = "flac", "ogg", "opus"
_MAX_BASE_BITRATE_SAMPLE_RATE = 24_000
_VORBIS_QUALITY = "1180"  # quality 10, in FFmpeg's units
_OPUS_SURROUND_MAPPING, _OPUS_DISCRETE_MAPPING = "1", "255"  # channel mapping families (RFC 7845, section 5.1.1)
_FRAME_FORMATS = {"s24": "s32", "s32": "s32", "f32": "flt", "f64": "dbl"}  # FFmpeg's, where that is not "s16"
_FRAME_DTYPES = {"s16": "int16", "s32": "int32", "flt": "float32", "dbl": "float64"}
_CHAPTER_TIME_BASE = Fraction(1, 1000)
_MAX_COMMENT_CHAPTER_COUNT = 1000  # A chapter's Vorbis comment has a three-digit index.

type _StringPairs = tuple[tuple[str, str], ...]


class Track(NamedTuple):
    sample_rate: int
    channels: int
    channel_layout: str | None
    frame_count: int
    chunks: Iterable[Array]  # each of shape (frames, channels), in any format that `convert_samples` takes


class EncoderConfig(NamedTuple):
    encoder: str  # FFmpeg's name
    sample_format: str | None = None  # None for a lossy codec
    bitrate: int = 0  # a lossy encoder's b/s per channel; doubled at sample rates above 24 kHz


def pack_pcm(chunks: Iterable[Array], codec: str, valid_bits: int = 0, right_shift: int = 0) -> Iterator[bytes]:
    """Yield `chunks` as the bytes of FFmpeg's PCM or G.711 `codec`.

    Integers are rounded to `valid_bits`, or to the sample size if that is 0, and saturate. They are aligned with the
    sample's top bit, and then shifted right by `right_shift` bits.
    """
    if not (match := re.fullmatch(r"pcm_([suf])(8|16|24|32|64)([lb]e)?", codec)):
        yield from _encode_g711(chunks, codec)
        return
    kind, sample_bits, byte_order = match[1], int(match[2]), ">" if match[3] == "be" else "<"
    sample_size = sample_bits // 8
    for chunk in chunks:
        if kind == "f":
            floats = convert_samples(chunk, np.dtype(f"f{sample_size}"))
            yield floats.astype(f"{byte_order}f{sample_size}", copy=False).tobytes()
        elif (kind, sample_bits) == ("s", 16) and valid_bits in (0, 16):
            yield convert_samples(chunk, np.dtype(np.int16)).astype(f"{byte_order}i2", copy=False).tobytes()
        else:
            bit_depth = min(valid_bits or sample_bits, 32)
            integers = _quantize_samples(chunk, bit_depth).astype(np.int64)
            integers = (integers << (sample_bits - bit_depth)) >> right_shift
            if kind == "u" and sample_bits < 64:
                integers += 1 << (sample_bits - 1)
            sample_bytes = integers.astype("<i8", order="C").view(np.uint8).reshape(-1, 8)[:, :sample_size]
            yield (sample_bytes[:, ::-1] if byte_order == ">" else sample_bytes).tobytes()


def mux_tracks(
    stream: BinaryIO,
    muxer: str,
    tracks: Sequence[tuple[Track, EncoderConfig]],
    tags: Mapping[str, str] | None = None,
    chapters: Sequence[Chapter] = (),
    options: Mapping[str, str] | None = None,
    track_tags: Sequence[Mapping[str, str]] = (),
) -> None:
    """Encode `tracks` and write them to `stream` with FFmpeg's `muxer`, which takes `options`.

    If `stream` cannot seek, only an Ogg file will declare its length.
    """
    ffmpeg_stream = FFmpegStream(stream)
    if muxer in _MUXERS_WITH_VORBIS_COMMENTS:
        tags, chapters = {**(tags or {}), **_convert_chapters_to_comments(chapters)}, ()
    try:
        with av.open(ffmpeg_stream, "w", format=muxer, options={"fflags": "bitexact", **(options or {})}) as container:
            container.metadata.update(tags or {})
            container.set_chapters([_convert_chapter(number, chapter) for number, chapter in enumerate(chapters, 1)])
            encoders = [_TrackEncoder(container, muxer, track, config) for track, config in tracks]
            for encoder, stream_tags in zip(encoders, track_tags, strict=False):
                encoder.stream.metadata.update(stream_tags)
            container.start_encoding()
            for packet in heapq.merge(*encoders, key=lambda packet: (packet.pts or 0) * float(packet.time_base)):
                container.mux(packet)
                ffmpeg_stream.raise_stored_error()
    finally:
        ffmpeg_stream.raise_stored_error()  # It is the cause of any error from FFmpeg, so it takes precedence.


def mux_wav_header(track: Track, config: EncoderConfig, tags: Mapping[str, str], options: Mapping[str, str]) -> bytes:
    """Return the header that FFmpeg writes for a WAV file with the format of `track` and no samples."""
    tag_pairs, option_pairs = tuple(tags.items()), tuple(options.items())
    return _mux_empty_wav(track.sample_rate, track.channels, track.channel_layout, config, tag_pairs, option_pairs)


@lru_cache(maxsize=4)  # The files of a corpus mostly have the same header, and opening a muxer is slow.
def _mux_empty_wav(
    sample_rate: int,
    channels: int,
    channel_layout: str | None,
    config: EncoderConfig,
    tags: _StringPairs,
    options: _StringPairs,
) -> bytes:
    track = Track(sample_rate, channels, channel_layout, frame_count=0, chunks=())
    mux_tracks(stream := io.BytesIO(), "wav", [(track, config)], dict(tags), options=dict(options))
    return stream.getvalue()


def reorder_channels(track: Track, layout: av.AudioLayout | None = None) -> Track:
    """Return `track` with its channels in the order of `layout`, or by default in WAV's order of their positions."""
    stored_layout = resolve_layout(track.channels, track.channel_layout)
    layout = layout or resolve_layout(track.channels, get_layout_name(stored_layout))
    if layout == stored_layout:
        return track
    order = np.array(compute_channel_map(stored_layout, layout))
    return track._replace(channel_layout=layout.name, chunks=(chunk.take(order, axis=1) for chunk in track.chunks))


class _TrackEncoder:
    """The encoder of one track, which it adds to `container` as `stream`. Iteration yields the track's packets."""

    def __init__(
        self, container: av.container.OutputContainer, muxer: str, track: Track, config: EncoderConfig
    ) -> None:
        is_lossy = bool(config.bitrate)
        stored_layout = resolve_layout(track.channels, track.channel_layout)
        self._layout = resolve_layout(track.channels, None if is_lossy else get_layout_name(stored_layout))
        # Lossy formats use the default layout. From six channels up it has an LFE channel, which they may low-pass.
        has_stored_lfe = track.channel_layout is not None and _has_lfe_channel(stored_layout)
        has_false_lfe = is_lossy and _has_lfe_channel(self._layout) and not has_stored_lfe
        if has_false_lfe and config.encoder != "libopus":  # Opus can code channels that have no positions.
            raise MixvoxError(
                f"{config.encoder.upper()} would code one of the {track.channels} channels as a subwoofer (LFE) "
                "channel; write WAV or Opus instead"
            )
        self._track, self._config, self._muxer = reorder_channels(track, self._layout), config, muxer
        stream = container.add_stream(config.encoder, track.sample_rate, layout=self._layout.name)
        if not isinstance(stream, av.AudioStream):
            raise MixvoxError(f"{config.encoder} is not an audio codec")
        self.stream = stream
        self._frame_format = _FRAME_FORMATS.get(config.sample_format or "", "s16")
        self._set_codec_options(has_false_lfe)

    def _set_codec_options(self, has_false_lfe: bool) -> None:
        context, track, config = self.stream.cctx, self._track, self._config
        if config.bitrate:
            bitrate_factor = 1 if track.sample_rate <= _MAX_BASE_BITRATE_SAMPLE_RATE else 2
            context.bit_rate = track.channels * config.bitrate * bitrate_factor
        if config.encoder == "libopus" and track.channels > 2:
            context.options = {"mapping_family": _OPUS_DISCRETE_MAPPING if has_false_lfe else _OPUS_SURROUND_MAPPING}
        elif config.encoder == "libmp3lame":
            # At a constant bit rate LAME buffers 50 frames, which overflow FFmpeg's buffer when they are flushed.
            context.options = {"abr": "1"}
        elif config.encoder == "vorbis":  # This is FFmpeg's own encoder, which supports only stereo.
            context.options = {"strict": "experimental", "flags": "+qscale", "global_quality": _VORBIS_QUALITY}
        elif config.encoder == "alac":
            context.format = f"{self._frame_format}p"  # planar
        elif config.encoder == "flac":
            context.format = self._frame_format
            if config.sample_format == "s32":  # By default FFmpeg keeps 24 bits, because few decoders support more.
                context.bits_per_raw_sample, context.options = 32, {"strict": "experimental"}

    def __iter__(self) -> Iterator[av.Packet[Any]]:
        for index, packet in enumerate(self._encode_chunks()):
            if self._muxer == "mp3" and packet.has_sidedata("skip_samples"):
                # At up to 24 kHz the encoder's delay spans two packets, but the muxer reads it from the first alone.
                delay_frames = 0 if index else self.stream.cctx.initial_padding
                side_data = packet.get_sidedata("skip_samples")
                memoryview(side_data)[_START_PADDING_FIELD] = delay_frames.to_bytes(4, "little")
                packet.set_sidedata(side_data)
            is_only_delay = (packet.pts or 0) + (packet.duration or 0) <= 0
            if not (is_only_delay and self._muxer in _MUXERS_WITHOUT_DELAY_FIELD):
                yield packet

    def _encode_chunks(self) -> Iterator[av.Packet[Any]]:
        frame_count, context, chunks = 0, self.stream.cctx, self._track.chunks
        if self._muxer in _MUXERS_WITHOUT_DELAY_FIELD and context.initial_padding:
            # `__iter__` drops the packets that contain only delay, and this cancels the remainder.
            chunks = _advance_samples(chunks, context.initial_padding % context.frame_size)
        for chunk in filter(len, chunks):
            if self._config.sample_format == "s24":  # FFmpeg would truncate to 24 bits instead of rounding.
                samples = _quantize_samples(chunk, 24) << 8
            else:
                samples = convert_samples(chunk, np.dtype(_FRAME_DTYPES[self._frame_format]))
            frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), self._frame_format, self._layout.name)
            frame.sample_rate, frame.pts = self._track.sample_rate, frame_count
            frame_count += len(chunk)
            yield from self.stream.encode(frame)
        if frame_count or self._config.encoder != "vorbis":  # Flushing the Vorbis encoder hangs if it had no input.
            yield from self.stream.encode(None)


def _advance_samples(chunks: Iterable[Array], frame_count: int) -> Iterator[Array]:
    """Yield `chunks` without their first `frame_count` frames, and then as many zeros, to cancel a delay."""
    chunk, skipped_count = None, 0
    for chunk in chunks:
        yield chunk[frame_count - skipped_count :]
        skipped_count = min(skipped_count + len(chunk), frame_count)
    if chunk is not None:
        yield np.zeros((skipped_count, chunk.shape[1]), np.float32)


def _quantize_samples(samples: Array, bit_depth: int) -> Array:
    """Return `samples` as int32, rounded and saturated to signed integers of `bit_depth` bits."""
    # At this scale, the integers of `bit_depth` bits are those of int32.
    scaled = convert_samples(samples, np.dtype(np.float64)) * 2.0 ** (bit_depth - 32)
    return convert_samples(scaled, np.dtype(np.int32)).clip(-1 << bit_depth - 1, (1 << bit_depth - 1) - 1)


def _encode_g711(chunks: Iterable[Array], codec: str) -> Iterator[bytes]:
    """Yield `chunks` as G.711. It codes each sample independently, so interleaved channels are encoded as mono."""
    context = av.CodecContext.create(codec, "w")
    assert isinstance(context, av.AudioCodecContext)
    context.sample_rate, context.layout, context.format = TELEPHONE_SAMPLE_RATE, "mono", "s16"
    for chunk in filter(len, chunks):
        frame = av.AudioFrame.from_ndarray(convert_samples(chunk, np.dtype(np.int16)).reshape(1, -1), "s16", "mono")
        frame.sample_rate = context.sample_rate
        codes = np.frombuffer(bytearray().join(map(bytes, context.encode(frame))), np.uint8)
        if codec == "pcm_mulaw":  # FFmpeg writes only the positive one of its two codes for zero.
            codes[((chunk == 0) & np.signbit(chunk)).ravel()] = MULAW_NEGATIVE_ZERO
        yield codes.tobytes()


def _has_lfe_channel(layout: av.AudioLayout) -> bool:
    return "LFE" in (get_channel_positions(layout) or ())


def _convert_chapter(number: int, chapter: Chapter) -> av.container.Chapter:
    start, end = (round(seconds / _CHAPTER_TIME_BASE) for seconds in (chapter.start, chapter.stop))
    return {"id": number, "start": start, "end": end, "time_base": _CHAPTER_TIME_BASE, "metadata": chapter.tags}


def _convert_chapters_to_comments(chapters: Sequence[Chapter]) -> dict[str, str]:
    """Return the Vorbis comments for `chapters`.

    FFmpeg reads such comments, but it writes none to FLAC, and in Ogg it rounds their seconds up.
    """
    comments = {}
    for index, chapter in enumerate(chapters[:_MAX_COMMENT_CHAPTER_COUNT]):
        minutes, milliseconds = divmod(round(chapter.start * 1000), 60_000)
        comments[f"CHAPTER{index:03}"] = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
        if "title" in chapter.tags:
            comments[f"CHAPTER{index:03}NAME"] = chapter.tags["title"]
    return comments
