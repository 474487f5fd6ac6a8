"""Text tags of other formats. They have FFmpeg's generic names, which it maps to and from each format's own."""

import io
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

import av


class _BextField(NamedTuple):
    size: int  # in bytes
    ffmpeg_name: str  # the tag in which FFmpeg reports the field


# These tags describe how one file was encoded and laid out, and would be wrong in any other file.
_FILE_SPECIFIC_TAG = re.compile(
    r"encoder|encoder_options|(major_|compatible_)brands?|minor_version|handler_name|vendor_id|duration|itunsmpb"
    r"|waveformatextensible_channel_mask|metadata_block_picture|(bps|number_of_\w+|_statistics_\w+)(-\w+)?",
    re.IGNORECASE,
)
# The text fields at the start of Broadcast WAV's "bext" chunk (EBU Tech 3285), in order. They take 338 bytes.
_BEXT_FIELDS = {
    "description": _BextField(256, "comment"),
    "originator": _BextField(32, "encoded_by"),
    "originator_reference": _BextField(32, "originator_reference"),
    "origination_date": _BextField(10, "date"),
    "origination_time": _BextField(8, "creation_time"),
}
_BEXT_TEXT = re.compile(rb"(?:RIFF|RF64|BW64)....WAVE.*?bext....(.{338})", re.DOTALL)
_BEXT_TAGS = {"time_reference", "umid", "coding_history", *(field.ffmpeg_name for field in _BEXT_FIELDS.values())}
_WAV_INFO_TAGS = frozenset({"album", "artist", "comment", "copyright", "date", "genre", "language", "title", "track"})
_M4A_NUMERIC_TAGS = frozenset(
    {"track", "disc", "media_type", "compilation", "gapless_playback", "episode_sort", "season_number", "tmpo"}
)
_M4A_STANDARD_TAGS = _WAV_INFO_TAGS - {"language"} | _M4A_NUMERIC_TAGS | {
    "album_artist", "composer", "description", "episode_id", "grouping", "keywords", "lyrics", "network",
    "show", "synopsis",
}  # fmt: skip
_M4A_NUMBER = re.compile(r"(0|[1-9]\d{0,3})(/[1-9]\d{0,3})?")
_LENGTH_DEPENDENT_TAG = re.compile("cuesheet|tlen|length", re.IGNORECASE)  # Trimming invalidates these.
_TIME_REFERENCE = re.compile("[0-9]{1,19}")  # a timecode, in frames since midnight
_ID3_UTF8_ENCODING = "\3"


def read_tags(container: av.container.InputContainer, track: av.AudioStream, head: bytes) -> dict[str, str]:
    """Return the tags of `container` and of `track`. `head` is the file's first bytes."""
    tags = {
        _repair_encoding(name): _repair_encoding(value)
        for name, value in (track.metadata | container.metadata).items()
        if not _FILE_SPECIFIC_TAG.fullmatch(name) and (name, value) != ("language", "und")
    }
    # FFmpeg reports some bext fields under the names of INFO tags, which overwrite them. Those are recovered here.
    if match := _BEXT_TEXT.match(head):
        bext_text = io.BytesIO(match[1])
        for name, (size, ffmpeg_name) in _BEXT_FIELDS.items():
            value = _repair_encoding(bext_text.read(size).partition(b"\0")[0].decode(errors="surrogateescape"))
            if "time_reference" in tags and value and value not in tags.values():
                tags[f"bext_{name}" if ffmpeg_name in tags else ffmpeg_name] = value
    return tags


def _repair_encoding(text: str) -> str:
    """Return `text` without surrogate escapes. A tag that is not UTF-8 is nearly always Windows-1252."""
    data = text.encode(errors="surrogateescape")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def merge_tags(tags: Mapping[str, str], overrides: Mapping[str, str]) -> dict[str, str]:
    """Return `tags` updated with `overrides`. Names are compared case-insensitively, as most formats compare them."""
    overridden_names = set(map(str.casefold, overrides))
    return {name: value for name, value in tags.items() if name.casefold() not in overridden_names} | dict(overrides)


def retime_tags(
    tags: Mapping[str, str], stored_rate: int, output_rate: int, first_frame: int, is_trimmed: bool
) -> dict[str, str]:
    """Return `tags` for an output that starts at `first_frame` of the recording, counted at `output_rate`.

    The timecode is converted from `stored_rate` and advanced. If `is_trimmed`, tags that depend on the length are
    removed.
    """
    retimed = {
        name: value for name, value in tags.items() if not (is_trimmed and _LENGTH_DEPENDENT_TAG.fullmatch(name))
    }
    for name, value in retimed.items():
        if name.lower() == "time_reference" and _TIME_REFERENCE.fullmatch(value):
            retimed[name] = str(round(Fraction(int(value) * output_rate, stored_rate)) + first_frame)
    return retimed


def split_tags(muxer: str, tags: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the tags to pass to FFmpeg's `muxer`, and those that mixvox must write because it would drop them."""
    if muxer == "opus":
        # Opus has its own gain field, and players would apply both it and ReplayGain (RFC 7845, section 5.2.1).
        return {name: value for name, value in tags.items() if not name.lower().startswith("replaygain_")}, {}
    if muxer == "wav":
        muxer_tags = dict(tags)
        if "time_reference" in tags:
            for name, field in _BEXT_FIELDS.items():
                muxer_tags[name] = tags.get(f"bext_{name}", tags.get(field.ffmpeg_name, ""))
        return muxer_tags, dict(tags) if _needs_id3_chunk(tags) else {}
    if muxer not in ("mp4", "ipod"):
        return dict(tags), {}
    standard_tags = {
        name: value
        for name, value in tags.items()
        if name.lower() in _M4A_STANDARD_TAGS
        and (name.lower() not in _M4A_NUMERIC_TAGS or _M4A_NUMBER.fullmatch(value))
    }
    return standard_tags, {name: value for name, value in tags.items() if name not in standard_tags}


def _needs_id3_chunk(tags: Mapping[str, str]) -> bool:
    """Return whether any of `tags` has no field in WAV's INFO and bext chunks."""
    supported_names = _WAV_INFO_TAGS | _BEXT_TAGS if "time_reference" in tags else _WAV_INFO_TAGS
    return not supported_names.issuperset(map(str.lower, tags))


def pack_id3(tags: Mapping[str, str]) -> bytes:
    """Return `tags` as an ID3v2.4 tag of TXXX frames. FFmpeg reads ID3 from WAV files, but does not write it."""

    def pack_syncsafe_size(data: bytes) -> bytes:
        return bytes(len(data) >> shift & 0x7F for shift in (21, 14, 7, 0))

    bodies = (f"{_ID3_UTF8_ENCODING}{name}\0{value}".encode() for name, value in tags.items())
    frames = b"".join(b"TXXX" + pack_syncsafe_size(body) + b"\0\0" + body for body in bodies)
    return b"ID3\4\0\0" + pack_syncsafe_size(frames) + frames
