"""`Info`, the public description of a .mxv file. Its field names are also the keys of `mixvox info --json`."""

from dataclasses import dataclass, field
from typing import Any, Self

from mixvox.container.syntax import version1
from mixvox.container.syntax.structures import Header
from mixvox.units import bytes_to_bitrate


@dataclass(frozen=True)
class Info:
    """The properties of a .mxv file, as `mixvox.info` returns them."""

    sample_rate: int  # in Hz
    channels: int
    frames: int
    codec: str
    model: str | None  # the model's hash, or None if the codec has no model
    embedded_bytes: int  # the size of the embedded model, or 0
    bandwidth: float  # the highest frequency that the codec can represent, in Hz
    size: int  # of the file, in bytes
    tags: dict[str, str] = field(default_factory=dict, hash=False)
    channel_layout: str | None = None  # in FFmpeg's notation
    settings: dict[str, Any] = field(default_factory=dict, hash=False)  # the keywords of `encode` that made the file
    fingerprint: str | None = None  # identifies the source, in hexadecimal
    source_name: str | None = None  # the name of the source file, if a command encoded one
    sample_format: str | None = None  # of the source file, unless it was in a lossy format
    metadata_bytes: int = 0  # the stored size of the source file's foreign metadata

    @classmethod
    def from_header(cls, header: Header, frame_count: int, file_bytes: int, tags: dict[str, str]) -> Self:
        """Describe a file. For a multi-block file, first copy the footer's `fingerprint` and `source` to `header`."""
        source = header.source
        return cls(
            sample_rate=header.sample_rate,
            channels=header.channel_count,
            frames=frame_count,
            codec=header.codec.name,
            model=header.model_hash if header.codec.model_kind else None,
            embedded_bytes=header.model_bytes,
            bandwidth=min(header.rates) / 2,
            size=file_bytes,
            tags=dict(tags),
            channel_layout=header.channel_layout,
            settings=_get_stored_settings(header),
            fingerprint=header.fingerprint,
            source_name=source.name if source and source.name and source.omission != "tags" else None,
            sample_format=source.sample_format if source and source.sample_format else None,
            metadata_bytes=header.metadata_bytes,
        )

    @property
    def duration(self) -> float:
        """The length of the recording, in seconds."""
        return self.frames / self.sample_rate

    @property
    def bitrate(self) -> float:
        """The bit rate of the entire file, in kb/s. It is 0 for an empty recording."""
        return bytes_to_bitrate(self.size, self.duration) if self.frames else 0


def _get_stored_settings(header: Header) -> dict[str, Any]:
    stores_block_seconds = header.version != version1.VERSION or header.is_multi_block
    settings = {
        "quality": header.quality,
        "bitrate": header.bitrate,
        **dict(header.options),
        "block_seconds": header.block_seconds if stores_block_seconds else None,
    }
    return {name: value for name, value in settings.items() if value is not None}
