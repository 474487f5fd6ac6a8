"""The table of codecs, and the models that are bundled with the package.

A codec's module is imported on first use, so that listing the codecs does not load Numba.

Normative (bit-exact) in `ENTRIES`, which may only be extended.
"""

from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mixvox.errors import MixvoxError
from mixvox.forking import import_before_fork

if TYPE_CHECKING:
    from mixvox.codecs.base import Codec
    from mixvox.codecs.per_channel.mono_codec import MonoCodec
    from mixvox.models.file import ModelFile


class CodecEntry(NamedTuple):
    """One payload format. Each generation of a codec has its own entry, and all of them share the name."""

    number: int  # stored in a file's header, so it never changes
    name: str  # the value of `codec=` and `--codec`
    model_kind: str | None  # stored in its model files; None if the codec has no model
    class_path: str  # a `Codec` or a `MonoCodec`, whose constructor takes the model if there is one
    can_encode: bool = True  # an earlier generation only decodes
    multichannel_number: int | None = None  # the entry that replaces this one for two or more channels


ENTRIES = (
    CodecEntry(5, "adaptive", "adaptive-2", "mixvox.codecs.adaptive.codec.AdaptiveCodec", multichannel_number=6),
    CodecEntry(6, "adaptive", "adaptive-2", "mixvox.codecs.stereo.codec.JointStereoCodec"),
    CodecEntry(0, "adaptive", "adaptive", "mixvox.codecs.legacy.decoder.LegacyDecoder", can_encode=False),
    CodecEntry(1, "gmm", "gmm", "mixvox.codecs.papers.gmm.GmmCodec"),
    CodecEntry(2, "ar-gmm", "ar-gmm", "mixvox.codecs.papers.gmm.ArGmmCodec"),
    CodecEntry(3, "ar-klt", "ar-klt", "mixvox.codecs.papers.ar_klt.ArKltCodec"),
    CodecEntry(4, "mlt", "mlt", "mixvox.codecs.papers.mlt.MltCodec"),
    CodecEntry(7, "lossless", None, "mixvox.codecs.lossless.codec.LosslessCodec"),
)
DEFAULT_NAME = "adaptive"
LOSSLESS_NAME = "lossless"
BUNDLED_MODEL_DIRECTORY = Path(__file__).parent / "shipped"


def list_codec_names() -> list[str]:
    return list(dict.fromkeys(entry.name for entry in ENTRIES))


def list_lossy_codec_names() -> list[str]:
    """Return the names of the codecs that have a model and take a bit rate."""
    return [name for name in list_codec_names() if name != LOSSLESS_NAME]


def get_named_entry(name: str) -> CodecEntry:
    """Return the entry that encodes for the codec `name`."""
    for entry in ENTRIES:
        if entry.name == name and entry.can_encode:
            return entry
    raise MixvoxError(f"there is no codec {name!r}; choose from {', '.join(list_codec_names())}")


def get_numbered_entry(number: int) -> CodecEntry:
    for entry in ENTRIES:
        if entry.number == number:
            return entry
    raise MixvoxError(f"codec number {number} needs a newer mixvox")


def select_entry(entry: CodecEntry, channel_count: int) -> CodecEntry:
    """Return the entry with which the codec of `entry` encodes a recording of `channel_count` channels."""
    if channel_count > 1 and entry.multichannel_number is not None:
        return get_numbered_entry(entry.multichannel_number)
    return entry


def get_model_entry(model: ModelFile) -> CodecEntry:
    for entry in ENTRIES:
        if entry.model_kind == model.kind:
            return entry
    raise MixvoxError(f"model {model.hash} has the kind {model.kind!r}, which is not for a speech codec")


def create_decode_only_error(model: ModelFile) -> MixvoxError:
    """Return the error for an attempt to encode with, or to train from, a model whose entry cannot encode."""
    return MixvoxError(
        f"model {model.hash} is from mixvox 0.1, and now only decodes; keep it for its files, "
        "and make a new one with `mixvox train CORPUS --from shipped`"
    )


def load_codec(entry: CodecEntry, model: ModelFile | None) -> Codec:
    """Return the codec of `entry`. A single-channel codec is wrapped, so that it takes blocks."""
    from mixvox.codecs.per_channel.mono_codec import MonoCodec
    from mixvox.codecs.per_channel.wrapper import PerChannelCodec

    codec: Codec | MonoCodec = _instantiate_class(entry.class_path, model)
    return PerChannelCodec(codec) if isinstance(codec, MonoCodec) else codec


def load_mono_codec(model: ModelFile) -> MonoCodec:
    """Return the single-channel codec that `model` is for, without the wrapper."""
    codec: MonoCodec = _instantiate_class(get_model_entry(model).class_path, model)
    return codec


@lru_cache(maxsize=16)
def _instantiate_class(class_path: str, model: ModelFile | None) -> Any:
    """Cache the instance, since a constructor validates and repacks its whole model."""
    module_name, _, class_name = class_path.rpartition(".")
    codec_class = getattr(import_before_fork(module_name), class_name)
    return codec_class() if model is None else codec_class(model)


def shipped_model(name: str) -> ModelFile:
    """Return the bundled model with which the codec `name` encodes by default."""
    if get_named_entry(name).model_kind is None:
        raise MixvoxError(f"the codec {name!r} has no model")
    return _load_bundled_model(name)


def load_streaming_model() -> ModelFile:
    """Return the default codec's bundled model for packets."""
    return _load_bundled_model(f"{DEFAULT_NAME}-live")


def find_bundled_model(name: str, model_hash: str) -> ModelFile | None:
    """Return the bundled model of the codec `name` that has `model_hash`, or None.

    A model that a later one has replaced remains in the directory as NAME-HASH.safetensors.
    """
    if (current_model := shipped_model(name)).hash == model_hash:
        return current_model
    try:
        return _load_bundled_model(f"{name}-{model_hash}")
    except FileNotFoundError:
        return None


@cache
def _load_bundled_model(file_stem: str) -> ModelFile:
    from mixvox.models.file import ModelFile

    return ModelFile.load(BUNDLED_MODEL_DIRECTORY / f"{file_stem}.safetensors")
