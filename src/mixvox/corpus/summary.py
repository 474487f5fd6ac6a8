"""Accumulates the outcomes of a directory job into the totals that a command prints, without retaining them."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from mixvox.corpus.task import Outcome

if TYPE_CHECKING:
    from mixvox.corpus.audio_comparison import DistortionScore

WORST_DISTORTION_COUNT = 5


@dataclass
class Summary:
    """The totals of a directory job. Empty directories and links to directories are not counted.

    Attributes:
        status_counts: The number of inputs with each `Outcome.status`.
        copied_counts: The number of copied inputs, by `Outcome.reason`.
        excluded_counts: The number of excluded inputs, by `Outcome.reason`.
        band_limited_counts: The number of inputs coded with less than their full bandwidth, by coded bandwidth in Hz.
        coherent_file_count: The number of inputs that were coded with the option `coherence`.
        warned_file_count: The number of inputs with the status "done" that had warnings.
        duration_seconds: The total duration of the inputs with the status "done".
        coded_bytes: The total size of their .mxv files.
        worst_distortions: The highest distortion scores in descending order, each with the path of its original.
    """

    status_counts: Counter[str] = field(default_factory=Counter)
    copied_counts: Counter[str] = field(default_factory=Counter)
    excluded_counts: Counter[str] = field(default_factory=Counter)
    band_limited_counts: Counter[float] = field(default_factory=Counter)
    coherent_file_count: int = 0
    warned_file_count: int = 0
    duration_seconds: float = 0
    coded_bytes: int = 0
    worst_distortions: list[tuple[DistortionScore, Path]] = field(default_factory=list)

    def add_outcome(self, outcome: Outcome) -> None:
        if distortion := outcome.worst_distortion:
            self.worst_distortions.append((distortion, outcome.source))
            self.worst_distortions.sort(key=lambda entry: -entry[0].score)
            del self.worst_distortions[WORST_DISTORTION_COUNT:]
        if outcome.reason in ("empty directory", "link"):
            return
        self.status_counts[outcome.status] += 1
        if outcome.status == "copied":
            self.copied_counts[outcome.reason or ""] += 1
        elif outcome.status == "left_out":
            self.excluded_counts[outcome.reason or ""] += 1
        elif outcome.status == "done":
            infos = outcome.coded.values()
            self.warned_file_count += bool(outcome.warnings)
            self.coherent_file_count += any("coherence" in info.settings for info in infos)
            self.duration_seconds += sum(info.duration for info in infos)
            self.coded_bytes += sum(info.size for info in infos)
            self.band_limited_counts.update({info.bandwidth for info in infos if info.bandwidth < info.sample_rate / 2})
