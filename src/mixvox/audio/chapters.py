"""Chapters of a recording, and their JSON representation in the `chapters` metadata section of a .mxv file."""

import json
from typing import NamedTuple

from mixvox.errors import DamagedError

_TIME_DECIMALS = 6


class Chapter(NamedTuple):
    start: float  # in seconds
    stop: float  # in seconds
    tags: dict[str, str]


def pack_chapters(chapters: list[Chapter]) -> bytes:
    """Return `chapters` as JSON, or no bytes if there are none."""
    rows = [(round(start, _TIME_DECIMALS), round(stop, _TIME_DECIMALS), tags) for start, stop, tags in chapters]
    return json.dumps(rows).encode() if rows else b""


def parse_chapters(data: bytes) -> list[Chapter]:
    """Return the chapters that `pack_chapters` stored in `data`, or raise `DamagedError`."""
    try:
        rows = json.loads(data or b"[]")
        return [
            Chapter(float(start), float(stop), {name: str(tags[name]) for name in tags}) for start, stop, tags in rows
        ]
    except (ValueError, TypeError, LookupError, RecursionError, OverflowError) as error:
        raise DamagedError("the stored chapters are malformed: expected a JSON list of [start, stop, tags]") from error


def trim_chapters(chapters: list[Chapter], start: float, stop: float) -> list[Chapter]:
    """Return the chapters that overlap the range from `start` to `stop` seconds, with times relative to `start`."""
    trimmed = []
    for chapter in chapters:
        if chapter.start < stop and (chapter.stop > start or chapter.start >= start):
            clipped_start = max(chapter.start, start)
            clipped_stop = max(min(chapter.stop, stop), clipped_start)
            trimmed.append(Chapter(clipped_start - start, clipped_stop - start, chapter.tags))
    return trimmed
