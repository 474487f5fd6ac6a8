"""The input and the result of processing one directory entry. Both are pickled between a job and its workers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from mixvox.container.file_info import Info
    from mixvox.corpus.audio_comparison import DistortionScore

NOT_AUDIO = "not audio"  # the `Outcome.reason` of a file that contains no audio
ABANDONED_WARNING = "a killed job left this temporary file, which may be deleted"

# Receives the seconds of audio processed so far, and the total duration in seconds if it is known.
type ProgressCallback = Callable[[float, float | None], None]


def ignore_progress(processed_seconds: float, total_seconds: float | None) -> None:
    """Do nothing. This is the default `ProgressCallback`."""


class Task(NamedTuple):
    """One directory entry to process, with the paths of its outputs.

    Attributes:
        source: The entry's path.
        destination: The path of its converted output, or None for a job that has no outputs.
        reserved_stems: Case-folded stems of other outputs, which the outputs of its additional tracks must not use.
        is_explicit: Whether the user passed this path, rather than a directory that contains it.
        copy_path: The path to copy it to if the job does not convert it, or None to exclude it in that case.
        entry_type: "link" is a symbolic link to a directory that the job also reaches by another path.
        link_target: For a "link", that other path, relative to the link's directory.
        additional_tracks: The other .mxv files that are decoded into the same output.
    """

    source: Path
    destination: Path | None = None
    reserved_stems: frozenset[str] = frozenset()
    is_explicit: bool = False
    copy_path: Path | None = None
    entry_type: Literal["file", "empty directory", "link"] = "file"
    link_target: str = ""
    additional_tracks: tuple[Path, ...] = ()

    def make_absolute(self) -> Task:
        """Return this task with absolute paths, for a worker that has another working directory."""
        return self._replace(
            source=self.source.absolute(),
            destination=self.destination and self.destination.absolute(),
            copy_path=self.copy_path and self.copy_path.absolute(),
            additional_tracks=tuple(path.absolute() for path in self.additional_tracks),
        )

    @property
    def output(self) -> Path:
        """The `destination` of a task that must have one."""
        assert self.destination is not None
        return self.destination


@dataclass
class Outcome:
    """The result of a job for one input.

    Attributes:
        status: "done" if the input was encoded, decoded or verified; "copied" if it was copied unchanged, or its copy
            was verified; "skipped" if its output already existed; "left_out" if it was excluded; or "failed".
        source: The input's path.
        outputs: The paths that were written, skipped or verified for the input.
        reason: Why the input was copied or excluded.
        error: The error message, if the input failed.
        warnings: Problems that did not make the input fail.
        coded: The `Info` of each .mxv file that was written or read, by its path.
        worst_distortion: After verification against an original, the highest distortion `score` (above 1 is a
            failure), with its time in `seconds` and its `channel` from 0.
    """

    status: Literal["done", "copied", "skipped", "left_out", "failed"] = "done"
    source: Path = Path()
    outputs: list[Path] = field(default_factory=list)
    reason: str | None = None
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    coded: dict[str | None, Info] = field(default_factory=dict, repr=False)
    worst_distortion: DistortionScore | None = field(default=None, repr=False)

    @property
    def ok(self) -> bool:
        """Whether `status` is anything but "failed"."""
        return self.status != "failed"

    def mark_failed(self, error: str) -> None:
        self.status, self.error = "failed", error
