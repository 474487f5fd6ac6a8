"""Plans `--format original`: the name to restore a .mxv file under, and the files that contain its other tracks."""

import ntpath
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mixvox.audio.source_info import SourceInfo
from mixvox.container.decoder import open_decoder
from mixvox.corpus.decoding import DecodeOptions, open_file_decoder
from mixvox.corpus.output_names import get_track_path
from mixvox.errors import MixvoxError

_MAX_UNDERSCORES = 3  # to try at the end of an additional track's stem, where each name collision appended one
# For any other container, the suffix is its name.
_SUFFIX_BY_CONTAINER = {"wavex": ".wav", "mov": ".m4a", "matroska": ".mka", "mpegts": ".ts", "nistsphere": ".sph"}


class RestorationPlan(NamedTuple):
    """The output name and the inputs for restoring one original."""

    name: str
    fallback_name: str  # derived from the name of the .mxv file, and used if another output has `name`
    additional_tracks: tuple[Path, ...] = ()  # the .mxv files of the tracks after the first


def plan_restoration(mxv_path: Path, options: DecodeOptions) -> RestorationPlan:
    """Return the plan for `mxv_path`. If its original cannot be restored, each track becomes a separate WAV file."""
    wav_plan = RestorationPlan(f"{mxv_path.stem}.wav", f"{mxv_path.name}.wav")
    with suppress(MixvoxError, OSError):  # decoding the file reports the error
        source = _read_source_info(mxv_path)
        if source is None:
            return wav_plan
        additional_tracks = tuple(_find_additional_tracks(mxv_path, source)) if source.track_index == 0 else ()
        with open_file_decoder([mxv_path, *additional_tracks], options, threads=1) as file_decoder:
            if file_decoder.output_format != options.output_format:
                return wav_plan
        suffix = _get_original_suffix(source)
        derived_name = mxv_path.stem.removesuffix(suffix) + suffix
        if not _is_safe_name(derived_name):
            return wav_plan
        has_usable_name = source.omission != "tags" and _is_safe_name(source.name)
        return RestorationPlan(source.name if has_usable_name else derived_name, derived_name, additional_tracks)
    return wav_plan


def _find_additional_tracks(first_track_path: Path, source: SourceInfo) -> Iterator[Path]:
    """Yield the .mxv file of each track of `source` after the first, omitting those that are missing."""
    for track_index in range(1, source.track_count):
        path = get_track_path(first_track_path, track_index)
        expected = source.name, track_index, source.track_count
        for underscore_count in range(_MAX_UNDERSCORES + 1):
            candidate = path.with_stem(path.stem + "_" * underscore_count)
            actual = _read_source_info(candidate) if candidate.is_file() else None
            if actual and (actual.name, actual.track_index, actual.track_count) == expected:
                yield candidate
                break


def _read_source_info(mxv_path: Path) -> SourceInfo | None:
    """Return the stored description of the original, or None if the file has none or is invalid."""
    with suppress(MixvoxError), open_decoder(mxv_path, salvage=True) as decoder:
        return decoder.source
    return None


def _get_original_suffix(source: SourceInfo) -> str:
    if not source.name:  # the original was read from standard input
        return _SUFFIX_BY_CONTAINER.get(source.container, f".{source.container}")
    return source.name if source.omission == "tags" else Path(source.name).suffix  # --no-tags stores only the suffix


def _is_safe_name(name: str) -> bool:
    """Return whether `name` can refer only to a file in the output directory. A stored name is untrusted input."""
    if name in ("", ".", "..") or "/" in name or "\0" in name:
        return False
    return sys.platform != "win32" or not (set(name) & set("\\:") or ntpath.isreserved(name))
