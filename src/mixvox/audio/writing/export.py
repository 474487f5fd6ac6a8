"""Writing a file in an output format that the user chose. The file declares its length even if it goes to a pipe."""

import io
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import BinaryIO

import av
import numpy as np

from mixvox.audio.chapters import Chapter
from mixvox.audio.containers import mp4, pcm_file
from mixvox.audio.containers.base import Sections, wrap_stream
from mixvox.audio.containers.chunks import RIFF
from mixvox.audio.output_formats import OUTPUT_FORMATS
from mixvox.audio.reader import open_audio
from mixvox.audio.sample_formats import get_pcm_frame_size
from mixvox.audio.tags import pack_id3, split_tags
from mixvox.audio.writing.tracks import EncoderConfig, Track, mux_tracks, mux_wav_header, pack_pcm, reorder_channels
from mixvox.errors import MixvoxError
from mixvox.files.streams import open_temporary_file

MAX_RIFF_DATA_BYTES = 0xFF000000  # With more, the samples and tags may exceed RIFF's 4 GiB, so RF64 is written.
_SAMPLE_FORMATS_BY_BIT_DEPTH = {16: "s16", 24: "s24", 32: "f32"}
_HIGH_RESOLUTION_FORMATS = "s24", "s32", "f32", "f64"


def choose_sample_rate(format_name: str, stored_rate: int, requested_rate: int | None) -> int:
    """Return `requested_rate` if given, or else the format's default rate or the nearest at or above `stored_rate`.

    If the format has no rate as high as `stored_rate`, return its highest.
    """
    output_format = OUTPUT_FORMATS[format_name]
    min_rate = requested_rate or output_format.default_sample_rate or stored_rate
    supported_rates = sorted(av.Codec(output_format.encoder, "w").audio_rates or ()) if output_format.encoder else []
    if not supported_rates:
        return min_rate
    if requested_rate and requested_rate not in supported_rates:
        rate_list = ", ".join(map(str, supported_rates))
        raise MixvoxError(f"{format_name} has no sample rate of {requested_rate} Hz, only {rate_list}")
    return next((rate for rate in supported_rates if rate >= min_rate), supported_rates[-1])


def choose_encoder_config(format_name: str, bit_depth: int | None, source_format: str | None) -> EncoderConfig:
    """Return the encoder and its settings for an output format.

    Without a `bit_depth`, WAV and FLAC use 16 bits, unless `source_format`, the source's sample format, has more. WAV
    then uses that format, and FLAC uses 24 bits.
    """
    output_format = OUTPUT_FORMATS[format_name]
    if output_format.encoder and not output_format.has_bit_depth:
        return EncoderConfig(output_format.encoder, None, output_format.bitrate)
    if (format_name, bit_depth) == ("flac", 32):
        raise MixvoxError("FLAC holds integers of up to 24 bits, but bits=32 selects floats; write WAV instead")
    if bit_depth:
        sample_format = _SAMPLE_FORMATS_BY_BIT_DEPTH[bit_depth]
    else:
        sample_format = source_format if source_format in _HIGH_RESOLUTION_FORMATS else "s16"
    if format_name == "flac":
        return EncoderConfig("flac", "s16" if sample_format == "s16" else "s24")
    return EncoderConfig(f"pcm_{sample_format}le", sample_format)


def export_audio(
    stream: BinaryIO,
    track: Track,
    format_name: str,
    config: EncoderConfig,
    tags: Mapping[str, str] | None = None,
    chapters: Sequence[Chapter] = (),
    sections: Sections | None = None,
    *,
    is_seekable: bool = False,
) -> None:
    """Write `track` to `stream` in one of `OUTPUT_FORMATS`.

    M4A and M4B also get the iTunes items in `sections`. If `stream` `is_seekable`, FLAC and MP3 need no temporary file.
    """
    muxer, max_channels = OUTPUT_FORMATS[format_name].muxer, OUTPUT_FORMATS[format_name].max_channels
    if track.channels > max_channels:
        raise MixvoxError(
            f"{format_name.upper()} holds up to {max_channels} channels, not {track.channels}; write WAV instead"
        )
    if muxer == "mp4":
        _export_mp4(stream, track, format_name, config, tags or {}, chapters, sections or {})
        return
    muxer_tags, custom_tags = split_tags(muxer, tags or {})
    if muxer == "wav":
        id3_chunk = RIFF.pack_chunk(b"id3 ", pack_id3(custom_tags)) if custom_tags else b""
        export_wav(stream, track, config, muxer_tags, id3_chunk)
    elif muxer == "opus" or is_seekable:
        mux_tracks(stream, muxer, [(track, config)], muxer_tags, chapters)
    else:
        with open_temporary_file() as encoded_file:  # The muxer seeks back to store the length in the header.
            mux_tracks(encoded_file, muxer, [(track, config)], muxer_tags, chapters)
            encoded_file.seek(0)
            shutil.copyfileobj(encoded_file, stream)


def export_wav(stream: BinaryIO, track: Track, config: EncoderConfig, tags: Mapping[str, str], trailer: bytes) -> None:
    """Write `track` to `stream` as WAV, or as RF64 if it is too long. `trailer` holds chunks to follow the samples."""
    track = reorder_channels(track)
    frame_size = get_pcm_frame_size(config.encoder, track.channels)
    options = {
        "rf64": "always" if track.frame_count * frame_size > MAX_RIFF_DATA_BYTES else "never",
        "write_bext": "1" if "time_reference" in tags else "0",  # Every Broadcast WAV file has this tag.
    }
    header = mux_wav_header(track, config, tags, options)
    packets = pack_pcm(track.chunks, config.encoder)
    pcm_file.write_pcm_file(header, packets, track.frame_count, frame_size, trailer, stream)


def _export_mp4(
    stream: BinaryIO,
    track: Track,
    format_name: str,
    config: EncoderConfig,
    tags: Mapping[str, str],
    chapters: Sequence[Chapter],
    sections: Sections,
) -> None:
    if "mp4_movie_boxes" in sections:
        # A stored item can hold more than its text, such as several values. So an unchanged tag must not replace it.
        stored_tags = _read_itunes_tags(sections)
        tags = {name: value for name, value in tags.items() if stored_tags.get(name) != value}
    muxer_tags, custom_tags = split_tags("mp4", tags)
    has_iso_language = re.fullmatch("[a-z]{3}", custom_tags.get("language", ""))  # MP4 stores it in the track.
    track_tags = [{"language": custom_tags.pop("language")}] if has_iso_language else []
    options = {"brand": "M4B " if format_name == "m4b" else "M4A "}
    with open_temporary_file() as encoded_file:
        mux_tracks(encoded_file, "mp4", [(track, config)], muxer_tags, chapters, options, track_tags)
        size = encoded_file.seek(0, io.SEEK_END)
        mp4.add_itunes_items(wrap_stream(encoded_file), size, sections, custom_tags, stream)


def _read_itunes_tags(sections: Sections) -> dict[str, str]:
    """Return the tags that FFmpeg derives from the stored iTunes items, by adding those to a file of one sample."""
    silence = Track(8000, channels=1, channel_layout=None, frame_count=1, chunks=[np.zeros((1, 1), np.float32)])
    untagged_file, tagged_file = io.BytesIO(), io.BytesIO()
    mux_tracks(untagged_file, "mp4", [(silence, EncoderConfig("alac", "s16"))])
    mp4.add_itunes_items(wrap_stream(untagged_file), untagged_file.seek(0, io.SEEK_END), sections, {}, tagged_file)
    with suppress(MixvoxError), open_audio(tagged_file.getvalue()) as reader:
        return reader.tags
    return {}
