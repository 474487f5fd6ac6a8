"""Validates the encoding keywords and applies their defaults, for every function and command that writes a file."""

import operator
import os
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, TypedDict

from mixvox.audio.containers.base import MAX_TAG_COUNT, Sections
from mixvox.audio.samples import MAX_CHANNELS
from mixvox.audio.source_info import SourceInfo
from mixvox.codecs import registry
from mixvox.codecs.base import COHERENCE_OPTION, DEFAULT_QUALITY, RateTarget
from mixvox.container.syntax.chunks import pack_pairs
from mixvox.container.syntax.provenance import pack_sections
from mixvox.container.syntax.structures import BLOCK_SECONDS_RANGE, MAX_TAGS_BYTES, SAMPLE_RATE_RANGE, check_limit
from mixvox.dsp.coherence import MIN_ARRAY_CHANNELS
from mixvox.errors import MixvoxError
from mixvox.models.file import ModelFile

type ModelSource = str | os.PathLike[str] | ModelFile

MAX_QUALITY = 10
DEFAULT_BLOCK_SECONDS = 10
# This is enough to name 32 channels, and small enough that the header fits in the first read of a file.
MAX_CHANNEL_LAYOUT_BYTES = 256


class EncodingKeywords(TypedDict, total=False):
    """The keywords that `mixvox.encode` documents."""

    quality: float | None
    bitrate: float | None
    codec: str | None
    model: ModelSource | None
    embed_model: bool
    block_seconds: int
    threads: int | None
    tags: Mapping[str, str] | None
    channel_layout: str | None
    coherence: Literal["keep"]  # the option of the default codec
    # The options of ar-klt and mlt.
    constraint: Literal["entropy", "resolution"]
    criterion: Literal["ml", "cr-mdl"]


def load_model(model: ModelSource) -> ModelFile:
    return model if isinstance(model, ModelFile) else ModelFile.load(model)


def parse_integer(name: str, value: float) -> int:
    """Return `value` as an int, accepting a float with no fraction. `name` is the parameter to cite in an error."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    try:
        return operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise MixvoxError(f"{name} must be an integer, not {value!r}") from None


def parse_sample_rate(sample_rate: int) -> int:
    sample_rate = parse_integer("sample_rate", sample_rate)
    check_limit("sample_rate", sample_rate, SAMPLE_RATE_RANGE)
    return sample_rate


def pack_tags(tags: Mapping[str, str]) -> bytes:
    """Validate `tags`, and return them as the file stores them."""
    if not isinstance(tags, Mapping):
        raise MixvoxError(f"tags must be a dictionary, not {type(tags).__name__}")
    if len(tags) > MAX_TAG_COUNT:
        raise MixvoxError(f"there are {len(tags):,} tags, over the limit of {MAX_TAG_COUNT:,}")
    for name, value in tags.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise MixvoxError(f"a tag's name and value must be strings, not {name!r} and {type(value).__name__}")
    try:
        packed_tags = pack_pairs(tags.items())
    except UnicodeEncodeError as error:
        raise MixvoxError(f"a tag is not valid Unicode: it contains {error.object[error.start]!r}") from None
    if len(packed_tags) > MAX_TAGS_BYTES:
        raise MixvoxError(f"the tags take {len(packed_tags):,} bytes, over the limit of {MAX_TAGS_BYTES >> 20} MiB")
    return packed_tags


def check_channel_layout(channel_layout: str, channel_count: int) -> None:
    """Raise `MixvoxError` unless FFmpeg parses `channel_layout` as a layout of `channel_count` channels."""
    import av

    is_ascii_string = isinstance(channel_layout, str) and channel_layout.isascii()
    if not is_ascii_string or len(channel_layout) > MAX_CHANNEL_LAYOUT_BYTES:
        raise MixvoxError(
            f"channel_layout must be an ASCII string of at most {MAX_CHANNEL_LAYOUT_BYTES} characters, "
            f"not {reprlib.repr(channel_layout)}"
        )
    try:
        layout_channel_count = av.AudioLayout(channel_layout).nb_channels
    except ValueError:
        raise MixvoxError(
            f"channel_layout must be a layout such as 'stereo', '5.1' or 'FL+FR+FC', not {channel_layout!r}"
        ) from None
    if layout_channel_count != channel_count:
        raise MixvoxError(
            f"channel_layout {channel_layout!r} is for {layout_channel_count} channels, not {channel_count}"
        )


def check_quality(quality: float) -> None:
    if not 0 <= quality <= MAX_QUALITY:
        raise MixvoxError(f"quality must be from 0 to {MAX_QUALITY}, not {quality:g}")


def _resolve_codec(name: str | None, model: ModelSource | None) -> tuple[registry.CodecEntry, ModelFile | None]:
    """Return the registry entry and the model file for the keywords `codec` and `model`."""
    if model is None:
        entry = registry.get_named_entry(name or registry.DEFAULT_NAME)
        return entry, registry.shipped_model(entry.name) if entry.model_kind else None
    model_file = load_model(model)
    entry = registry.get_model_entry(model_file)
    if not entry.can_encode:
        raise registry.create_decode_only_error(model_file)
    if name not in (None, entry.name):
        raise MixvoxError(f"model {model_file.hash} is for the codec {entry.name!r}, not {name!r}")
    return entry, model_file


class Settings:
    """Validated `EncodingKeywords` with their defaults, and the codec and the model that they select.

    The commands also pass `source` and `foreign_metadata`, which describe the file that they encode. All other keywords
    are options for the codec.
    """

    def __init__(
        self,
        *,
        quality: float | None = None,
        bitrate: float | None = None,
        codec: str | None = None,
        model: ModelSource | None = None,
        embed_model: bool = True,
        block_seconds: int = DEFAULT_BLOCK_SECONDS,
        threads: int | None = None,
        tags: Mapping[str, str] | None = None,
        channel_layout: str | None = None,
        source: SourceInfo | None = None,
        foreign_metadata: Sections | None = None,
        **options: str,
    ) -> None:
        self.entry, self.model = _resolve_codec(codec, model)
        self.codec = registry.load_codec(self.entry, self.model)
        self.embedded_model = b""
        if embed_model and self.model and not registry.find_bundled_model(self.entry.name, self.model.hash):
            self.embedded_model = self.model.data
        self.block_seconds = parse_integer("block_seconds", block_seconds)
        check_limit("block_seconds", self.block_seconds, BLOCK_SECONDS_RANGE)
        self.threads, self.channel_layout = threads, channel_layout
        self.packed_tags = pack_tags(tags or {})
        self.tags = dict(tags or {})
        self.source, self.packed_metadata = source, pack_sections(foreign_metadata or {})
        self.target = self._build_rate_target(quality, bitrate, options)
        self._has_default_rate = quality is None and bitrate is None

    def select_target(self, channel_count: int) -> RateTarget:
        """Return `target` for a recording of `channel_count` channels. By default, a possible array stays coherent."""
        if self._has_default_rate and channel_count >= MIN_ARRAY_CHANNELS and COHERENCE_OPTION in self.codec.options:
            return replace(self.target, options={**self.target.options, COHERENCE_OPTION: "keep"})
        return self.target

    def _build_rate_target(self, quality: float | None, bitrate: float | None, options: dict[str, str]) -> RateTarget:
        if quality is not None and bitrate is not None:
            raise MixvoxError(f"quality and bitrate are mutually exclusive: got quality={quality}, bitrate={bitrate}")
        if quality is not None:
            if not self.codec.has_quality_scale:
                advice = "; set a bit rate instead" if self.codec.get_bitrate_range() else ""
                raise MixvoxError(f"{self.entry.name} has no quality scale: got quality={quality}{advice}")
            check_quality(quality)
        elif bitrate is None and self.codec.has_quality_scale:
            quality = DEFAULT_QUALITY
        self.check_options(options)
        if bitrate is not None and COHERENCE_OPTION in options:
            raise MixvoxError(f"coherence='keep' needs a variable bit rate: got bitrate={bitrate}")
        bitrate, quality = (None if value is None else float(value) for value in (bitrate, quality))
        return RateTarget(bitrate, quality, options=options)

    def check_options(self, options: Mapping[str, str]) -> None:
        """Raise `MixvoxError` unless the codec accepts each name and value in `options`."""
        allowed_values = self.codec.options
        for name, value in options.items():
            if name not in allowed_values:
                option_names = ", ".join(allowed_values) or "none"
                raise MixvoxError(f"{self.entry.name} has no option {name!r}; it has {option_names}")
            if value not in allowed_values[name]:
                raise MixvoxError(f"{name!r} must be {' or '.join(allowed_values[name])}, not {value!r}")

    def check_bitrate(self, channels: int = MAX_CHANNELS) -> None:
        """Raise `MixvoxError` if the codec cannot meet the bit rate for a recording with that many `channels`.

        The minimum is that of one channel, because the others may be silent or duplicates.
        """
        if (bitrate := self.target.bitrate) is None:
            return
        if (bitrate_range := self.codec.get_bitrate_range()) is None:
            raise MixvoxError(f"{self.entry.name} takes no bit rate: got bitrate={bitrate:g}")
        min_bitrate, max_bitrate = bitrate_range
        if not min_bitrate <= bitrate <= max_bitrate * channels:
            raise MixvoxError(
                f"a bit rate of {bitrate:g} kb/s is out of range: "
                f"{self.entry.name} takes {min_bitrate:g} to {max_bitrate:g} kb/s per channel"
            )
