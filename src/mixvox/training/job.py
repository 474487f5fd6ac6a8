"""The inputs that every codec's training takes. The caller supplies progress display and metrics as callbacks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mixvox.arrays import Float32
    from mixvox.training.corpus import Corpus

type ProgressCallback = Callable[[int, int, str], None]  # takes the completed steps, the total steps and a note
type Metric = Callable[[Float32, Float32], float]  # takes an original and its decoded copy; higher is better


@dataclass(frozen=True)
class TrainingJob:
    corpus: Corpus
    seed: int
    start_stage: Callable[[str], AbstractContextManager[ProgressCallback]]  # takes the stage's label
    get_metric: Callable[[str, int], Metric]  # takes the metric's name and the clips' sample rate

    def read_clips(self, sample_rate: int) -> Iterator[Float32]:
        """Yield the clips of the corpus, and report the progress as a stage."""
        with self.start_stage("Reading") as report_progress:
            for clip_count, clip in enumerate(self.corpus.read_clips(sample_rate), 1):
                yield clip
                report_progress(clip_count, len(self.corpus.files), "")
