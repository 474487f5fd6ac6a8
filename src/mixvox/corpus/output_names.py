"""Assigns output names that are unique even on a file system that ignores case and Unicode normalisation.

Resuming and verification locate an existing output by computing its name again, so these rules must stay stable.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Set
from itertools import groupby
from os.path import splitext
from pathlib import Path
from typing import NamedTuple

_TRACK_STEM_PATTERN = re.compile(r"\.track\d+_*$")


class OutputName(NamedTuple):
    """The output name that was assigned to one entry of a directory."""

    input_name: str
    stem: str  # the output's name without its suffix
    reserved_stems: frozenset[str]  # case-folded stems that the outputs of the entry's additional tracks must not use
    has_copy_conflict: bool  # whether another input's output is named `input_name`, so that no copy can have that name


def assign_output_stems(
    names: list[str], input_suffixes: frozenset[str], output_suffix: str, is_input: Callable[[str], bool]
) -> Iterator[OutputName]:
    """Yield an output name for each of `names`, the entries of one directory. This sorts `names` in place.

    An output drops its input's suffix: a.wav gives a.mxv. If two outputs would then collide, both keep it, as in
    a.wav.mxv and a.flac.mxv. Names with one of `input_suffixes` have priority, so adding a transcript does not rename
    the output of a recording. `is_input` reads a file to tell whether the job converts it, so it is called only to
    resolve a collision.
    """
    names.sort()
    names.sort(key=_get_collision_key)
    for _, group in groupby(names, _get_collision_key):  # one group at a time, because a directory can be very large
        stems = _assign_group_stems(list(group), input_suffixes, is_input)
        reserved_stems = frozenset(filter(_TRACK_STEM_PATTERN.search, map(_fold_name, stems.values())))
        inputs_by_output = {_fold_name(stem + output_suffix): name for name, stem in stems.items()}
        for name, stem in stems.items():
            other_name = inputs_by_output.get(_fold_name(name), name)
            yield OutputName(name, stem, reserved_stems, other_name != name and is_input(other_name))


def get_track_path(first_track_path: Path, track_index: int, reserved_stems: frozenset[str] = frozenset()) -> Path:
    """Return the output path of a track: a.mxv for `track_index` 0, a.track2.mxv for 1, and so on."""
    if not track_index:
        return first_track_path
    stem = _make_unique(f"{first_track_path.stem}.track{track_index + 1}", reserved_stems)
    return first_track_path.with_name(stem + first_track_path.suffix)


def _fold_name(name: str) -> str:
    """Return the key for Unicode's canonical caseless match. Names with equal keys are the same file on macOS."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())


def _get_collision_key(name: str) -> str:
    """Return a key that is equal for any two names whose outputs can collide."""
    return _fold_name(name.partition(".")[0].rstrip("_"))


def _assign_group_stems(
    names: list[str], input_suffixes: frozenset[str], is_input: Callable[[str], bool]
) -> dict[str, str]:
    """Return a unique output stem for each of `names`, which have the same collision key."""
    input_stems = {name: splitext(name)[0] for name in names}  # noqa: PTH122  (creating a Path for each is slow)
    folded_stems = {name: _fold_name(stem) for name, stem in input_stems.items()}
    output_stems: dict[str, str] = {}
    used_stems: set[str] = set()

    def assign_stem(name: str, drops_suffix: bool) -> None:
        output_stems[name] = _make_unique(input_stems[name] if drops_suffix else name, used_stems)
        used_stems.add(_fold_name(output_stems[name]))

    # A name with an input suffix drops it, unless its stem is the stem or the whole name of another such name.
    priority_names = [name for name in names if name[len(input_stems[name]) :].lower() in input_suffixes]
    priority_counts = Counter(key for name in priority_names for key in {_fold_name(name), folded_stems[name]})
    for name in priority_names:
        assign_stem(name, drops_suffix=priority_counts[folded_stems[name]] == 1)

    # Any other name drops its suffix if its stem is still free, and no other file that the job converts has that stem.
    other_names = [name for name in names if name not in output_stems]
    stem_counts = Counter(folded_stems[name] for name in other_names)
    candidates = {name for name in other_names if folded_stems[name] not in priority_counts}
    candidates = {name for name in candidates if stem_counts[folded_stems[name]] == 1 or is_input(name)}
    candidate_counts = Counter(folded_stems[name] for name in candidates)
    for name in sorted(other_names, key=lambda name: name not in candidates):
        assign_stem(name, drops_suffix=name in candidates and candidate_counts[folded_stems[name]] == 1)
    return output_stems


def _make_unique(stem: str, used_stems: Set[str]) -> str:
    """Return `stem`, with underscores appended until its case-folded form is not in `used_stems`."""
    while _fold_name(stem) in used_stems:
        stem += "_"
    return stem
