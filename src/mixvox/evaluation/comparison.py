"""Codes one recording with mixvox and the baseline codecs at several bit rates, and scores each result."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mixvox.arrays import Float32
from mixvox.audio.reader import open_audio
from mixvox.audio.samples import mix_to_mono
from mixvox.errors import MixvoxError
from mixvox.evaluation.baseline_codecs import AmrNb, AmrWb, MeasuredCodec, Mixvox, Opus
from mixvox.evaluation.metrics import WIDEBAND_RATE, compute_estoi, compute_pesq
from mixvox.models.file import ModelFile
from mixvox.units import bytes_to_bitrate

_EXCERPT_SECONDS = 10
_MIN_OPUS_BITRATE = 6  # kb/s


@dataclass(frozen=True)
class CodedVariant:
    """The result of one codec at one bit rate."""

    codec_name: str
    bitrate: float  # measured, in kb/s
    pesq: float
    estoi: float
    excerpt: Float32 | None  # the start of the decoded signal


@dataclass(frozen=True)
class Comparison:
    """The results for one file."""

    file_name: str
    sample_rate: int
    seconds: float  # the duration that was scored
    excerpt: Float32 | None  # the start of the original; None if the file gets no player
    variants: list[CodedVariant]
    warnings: list[str]


def compare_codecs(
    path: Path,
    *,
    models: Mapping[str, ModelFile],
    bitrates: Sequence[float],
    seconds: float,
    excerpt_paths: Collection[Path],
    threads: int,
) -> Comparison:
    """Score each of `models` and the baseline codecs at `bitrates`, on the first `seconds` of `path` mixed to mono.

    The keys of `models` are their labels. The result has excerpts to listen to only if `path` is in `excerpt_paths`.
    """
    with open_audio(path) as reader:
        original, sample_rate = mix_to_mono(reader.read(seconds)), reader.sample_rate
        if not len(original):
            raise MixvoxError("the file contains no samples")
        scored_seconds = len(original) / sample_rate

        def copy_excerpt(samples: Float32) -> Float32 | None:
            return samples[: _EXCERPT_SECONDS * sample_rate].copy() if path in excerpt_paths else None

        mixvox_codecs = [
            Mixvox(sample_rate, bitrate, name=label, model=model, threads=threads)
            for label, model in models.items()
            for bitrate in bitrates
        ]
        variants = []
        for codec in [*mixvox_codecs, *_create_baseline_codecs(sample_rate, bitrates)]:
            decoded, bit_count = codec.run_round_trip(original)
            bitrate = bytes_to_bitrate(bit_count / 8, scored_seconds)
            pesq, estoi = compute_pesq(original, decoded, sample_rate), compute_estoi(original, decoded, sample_rate)
            variants.append(CodedVariant(codec.name, bitrate, pesq, estoi, copy_excerpt(decoded)))
    return Comparison(str(path), sample_rate, scored_seconds, copy_excerpt(original), variants, reader.warnings)


def _create_baseline_codecs(sample_rate: int, bitrates: Sequence[float]) -> Iterator[MeasuredCodec]:
    """Yield Opus and AMR, if they are installed, at their supported bit rates that are nearest to `bitrates`."""
    amr = AmrNb if sample_rate < WIDEBAND_RATE else AmrWb
    for codec_class, supported_bitrates in (
        (Opus, {max(bitrate, _MIN_OPUS_BITRATE) for bitrate in bitrates}),
        (amr, {amr.BITRATES[np.abs(np.subtract(amr.BITRATES, bitrate)).argmin()] for bitrate in bitrates}),
    ):
        with suppress(MixvoxError):
            yield from [codec_class(sample_rate, bitrate) for bitrate in sorted(supported_bitrates)]
