"""The tags, chapters and non-audio streams that FFmpeg reports for a file."""

from typing import NamedTuple

import av
from av.stream import Disposition

from mixvox.audio.chapters import Chapter
from mixvox.audio.tags import read_tags

_STREAM_DESCRIPTIONS = {"video": "a video stream", "subtitle": "subtitles", "attachment": "an attachment"}
_DATA_STREAM = "a data stream"


class Contents(NamedTuple):
    tags: dict[str, str]
    chapters: list[Chapter]
    other_streams: list[str]  # a description of each stream that is not audio, cover art or a chapter list


def read_contents(container: av.container.InputContainer, track_index: int, head: bytes) -> Contents:
    """Return the contents of `container`, with the tags of one audio track. `head` is the file's first bytes."""
    chapters = []
    for chapter in container.chapters():
        time_base = float(chapter["time_base"])
        chapters.append(Chapter(chapter["start"] * time_base, chapter["end"] * time_base, chapter.get("metadata", {})))
    other_streams = [description for stream in container.streams if (description := _describe_stream(stream))]
    if chapters and _DATA_STREAM in other_streams and container.format.name.startswith("mov"):
        other_streams.remove(_DATA_STREAM)  # QuickTime stores its chapters as a text track.
    return Contents(read_tags(container, container.streams.audio[track_index], head), chapters, other_streams)


def _describe_stream(stream: av.stream.Stream) -> str | None:
    """Return a description of `stream` for messages, or None if it is audio or cover art."""
    is_cover = Disposition.attached_pic in stream.disposition and Disposition.timed_thumbnails not in stream.disposition
    if stream.type == "audio" or is_cover:
        return None
    return _STREAM_DESCRIPTIONS.get(stream.type, _DATA_STREAM)
