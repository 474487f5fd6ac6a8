"""The description of its source file that a .mxv file stores, so that the source's format can be restored.

Normative (bit-exact) in the values of `Omission`.
"""

from typing import Literal, NamedTuple

# What the user chose not to store: nothing, all metadata ("tags"), or everything but this audio track ("streams").
# It is not a `type` alias, because the parser lists its values with `typing.get_args`.
Omission = Literal["", "tags", "streams"]


class SourceInfo(NamedTuple):
    name: str  # with no directory; only the suffix if tags are omitted, because a file name can identify a person
    container: str  # FFmpeg's name; or "wavex" for extensible WAV, and "raw" for a file with no header
    codec: str  # FFmpeg's name
    sample_format: str  # empty for a lossy codec
    track_index: int = 0
    track_count: int = 1
    omission: Omission = ""
