"""Writing decoded audio in the container, codec and sample format of its source file, with that file's metadata."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import BinaryIO, NamedTuple

import av
import numpy as np

from mixvox.audio.channel_layouts import compute_channel_mask
from mixvox.audio.chapters import parse_chapters
from mixvox.audio.containers import flac, matroska, mp4, ogg, pcm_file
from mixvox.audio.containers.base import MalformedError, Sections, copy_range, wrap_stream
from mixvox.audio.sample_formats import get_pcm_frame_size
from mixvox.audio.source_info import SourceInfo
from mixvox.audio.writing.export import MAX_RIFF_DATA_BYTES, export_audio
from mixvox.audio.writing.tracks import EncoderConfig, Track, mux_tracks, pack_pcm
from mixvox.errors import DamagedError
from mixvox.files.streams import open_temporary_file

# In b/s per channel at sample rates up to 24 kHz. These add little distortion to mixvox's own.
_LOSSY_BITRATES = {"opus": 32_000, "mp3": 48_000, "aac": 48_000, "mp2": 64_000, "ac3": 48_000, "eac3": 48_000}
_ENCODERS = {"opus": "libopus", "mp3": "libmp3lame", "adpcm_g722": "g722"}  # those not named as their codecs are
_MUXERS = {"wavex": "wav", "aac": "adts", "raw": "g722"}  # those not named as their containers are
# The module whose `restore_metadata` handles each container.
_CONTAINER_MODULES = {"flac": flac, "ogg": ogg, "mov": mp4, "matroska": matroska}
_CONTAINER_MODULES |= dict.fromkeys(("wav", "wavex", "w64", "aiff", "caf", "au"), pcm_file)
# A stored container name may be forged, and some of FFmpeg's muxers open files and URLs, so only these are allowed.
_ALLOWED_CONTAINERS = frozenset({*_CONTAINER_MODULES, "mp3", "aac", "mpegts", "raw"})


class StoredTrack(NamedTuple):
    """The decoded audio of one .mxv file, with the description and the tags of its source."""

    track: Track
    source: SourceInfo
    tags: Mapping[str, str]


class _MuxerConfig(NamedTuple):
    name: str
    tags: Mapping[str, str]
    options: Mapping[str, str] = {}
    track_tags: Sequence[Mapping[str, str]] = ()


def find_unsupported_reason(stored_tracks: Sequence[StoredTrack], sections: Sections) -> str | None:
    """Return why `restore_file` cannot write these tracks in their source's format, or None if it can."""
    if _is_direct_pcm(stored_tracks[0].source, sections):
        return None
    container = stored_tracks[0].source.container
    if container in _ALLOWED_CONTAINERS:
        empty_tracks = [stored._replace(track=stored.track._replace(chunks=())) for stored in stored_tracks]
        with suppress(av.FFmpegError, ValueError), open_temporary_file() as trial_file:
            _encode_tracks(empty_tracks, {}, trial_file)
            return None
    codecs = {stored.source.codec for stored in stored_tracks}
    qualifier = " in mono" if codecs == {"vorbis"} and stored_tracks[0].track.channels == 1 else ""
    return f"FFmpeg has no encoder for {' and '.join(sorted(codecs))}{qualifier} within {container}"


def restore_file(stream: BinaryIO, stored_tracks: Sequence[StoredTrack], sections: Sections) -> None:
    """Write `stored_tracks`, which all have one source, to `stream` in that source's format.

    The metadata comes from `sections`. If that is empty, it is those of the tracks' tags that the format supports.
    """
    source = stored_tracks[0].source
    stream.write(sections.get("leading", b""))
    try:
        if _is_direct_pcm(source, sections):
            _restore_pcm(stream, stored_tracks[0], sections)
        else:
            with open_temporary_file() as encoded_file:
                _encode_tracks(stored_tracks, sections, encoded_file)
                read, size = wrap_stream(encoded_file), encoded_file.seek(0, os.SEEK_END)
                if _has_container_metadata(sections) and source.container in _CONTAINER_MODULES:
                    _CONTAINER_MODULES[source.container].restore_metadata(read, size, sections, stream)
                else:
                    copy_range(read, 0, size, stream)
    except MalformedError as error:
        raise DamagedError(f"the stored metadata has {error.reason}") from error
    stream.write(sections.get("trailing", b""))


def _is_direct_pcm(source: SourceInfo, sections: Sections) -> bool:
    """Return whether the file can be written without a muxer, as a known header followed by PCM."""
    has_known_header = "header" in sections or source.container in ("wav", "wavex", "raw")
    is_pcm = bool(get_pcm_frame_size(source.codec, 1)) and not source.codec.endswith(("f16le", "f24le"))
    return has_known_header and is_pcm


def _has_container_metadata(sections: Sections) -> bool:
    return bool(sections.keys() - {"leading", "trailing", "chapters"})


def _restore_pcm(stream: BinaryIO, stored_track: StoredTrack, sections: Sections) -> None:
    track, source, tags = stored_track
    frame_size = get_pcm_frame_size(source.codec, track.channels)
    gap = pcm_file.find_verbatim_gap(sections, track.frame_count)
    if source.container == "raw":
        for packet in pack_pcm(track.chunks, source.codec):
            stream.write(packet)
        stream.write(gap or b"")
        return
    header_bytes = sections.get("header")
    if header_bytes is None:  # The source was a WAV file, and either had no metadata or was encoded without it.
        needs_rf64 = track.frame_count * frame_size > MAX_RIFF_DATA_BYTES
        if (tags and not sections) or needs_rf64 or source.sample_format not in pcm_file.WAVE_SAMPLE_FORMATS:
            config = EncoderConfig(source.codec.replace("be", "le"), source.sample_format)
            export_audio(stream, track, "wav", config, tags)
            return
        is_extensible = source.container == "wavex"
        channel_mask = compute_channel_mask(track.channels, track.channel_layout) if is_extensible else None
        header_bytes = pcm_file.build_wav_header(source.sample_format, track.sample_rate, track.channels, channel_mask)
    header, chunks = pcm_file.parse_stored_header(header_bytes), track.chunks
    if header.frame_size not in (0, frame_size):
        raise MalformedError(f"a frame size of {header.frame_size} bytes, but the audio requires {frame_size}")
    if len(channel_order := sections.get("channel_order", b"")) == track.channels:
        chunks = (chunk[:, np.argsort(list(channel_order))] for chunk in chunks)
    right_shift = header.padding_bits if "low_aligned" in sections else 0
    trailer = sections.get("trailer", b"")
    if gap is None:
        packets = pack_pcm(chunks, source.codec, header.valid_bits, right_shift)
        pcm_file.write_pcm_file(header_bytes, packets, track.frame_count, frame_size, trailer, stream)
        return
    # The original's errors are restored too: a stale size in its header, or data in the padding bits of its samples.
    for data in chain([header_bytes], pack_pcm(chunks, source.codec, 0, right_shift), [gap, trailer]):
        stream.write(data)


def _encode_tracks(stored_tracks: Sequence[StoredTrack], sections: Sections, output: BinaryIO) -> None:
    """Write a new file through FFmpeg. It gets only the tags and chapters that `sections` will not supply."""
    has_stored_tags = bool(sections.keys() - {"chapters"})
    muxer = _configure_muxer(stored_tracks, sections, {} if has_stored_tags else stored_tracks[0].tags)
    # MP4's chapters are a track, which no section contains.
    has_stored_chapters = has_stored_tags and stored_tracks[0].source.container != "mov"
    chapters = [] if has_stored_chapters else parse_chapters(sections.get("chapters", b""))
    tracks = [(stored.track, _configure_encoder(stored.source)) for stored in stored_tracks]
    mux_tracks(output, muxer.name, tracks, muxer.tags, chapters, muxer.options, muxer.track_tags)


def _configure_muxer(stored_tracks: Sequence[StoredTrack], sections: Sections, tags: Mapping[str, str]) -> _MuxerConfig:
    source = stored_tracks[0].source
    match source.container:
        case "mov":
            return _configure_mp4_muxer(stored_tracks, sections)
        case "matroska":
            default_type = b"webm" if source.name.lower().endswith(".webm") else b"matroska"
            is_webm = sections.get("matroska_type", default_type) == b"webm"
            options = {"metadata_header_padding": str(matroska.count_reserved_bytes(sections)), "write_crc32": "0"}
            return _MuxerConfig("webm" if is_webm else "matroska", tags, options)
        case "mpegts":
            with suppress(ValueError, TypeError, RecursionError):  # A malformed section is ignored.
                program = dict(json.loads(sections.get("program", b"{}")))
                program_tags = {name: str(value) for name, value in program.items()}
                return _MuxerConfig("mpegts", program_tags, track_tags=[stored.tags for stored in stored_tracks])
        case "mp3" if source.codec == "mp2":
            return _MuxerConfig("mp2", tags)
        case "mp3" if not tags:
            return _MuxerConfig("mp3", tags, {"id3v2_version": "0"})  # This omits the ID3 tag.
    return _MuxerConfig(_MUXERS.get(source.container, source.container), tags)


def _configure_mp4_muxer(stored_tracks: Sequence[StoredTrack], sections: Sections) -> _MuxerConfig:
    """Return a configuration that always has the tags: the creation time and the languages are in structural boxes."""
    source, tags = stored_tracks[0].source, stored_tracks[0].tags
    brand = sections.get("mp4_brand", mp4.QUICKTIME_BRAND if source.name.lower().endswith(".mov") else b"M4A ")
    track_tags = [{"language": stored.tags.get("language", "und")} for stored in stored_tracks]
    if brand == mp4.QUICKTIME_BRAND:
        return _MuxerConfig("mov", tags, {}, track_tags)
    options = {"brand": brand.decode() if re.fullmatch(rb"[ -~]{4}", brand) else "isom"}
    return _MuxerConfig("mp4", tags, options, track_tags)


def _configure_encoder(source: SourceInfo) -> EncoderConfig:
    encoder = _ENCODERS.get(source.codec, source.codec)
    return EncoderConfig(encoder, source.sample_format or None, _LOSSY_BITRATES.get(source.codec, 0))
