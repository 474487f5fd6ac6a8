"""One run of the papers' experiments: its speech, its size, and the results and models that it has saved."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from mixvox.arrays import Float32
from mixvox.codecs.papers.model_based import SAMPLE_RATE
from mixvox.corpus.resume import compute_file_digest
from mixvox.errors import MixvoxError
from mixvox.files.output import write_file
from mixvox.models.file import ModelFile
from mixvox.training.corpus import Corpus
from mixvox.training.gmm import split_into_blocks

type Experiment = tuple[str, Callable[[], Any]]  # a key of results.json, and the function that computes its value

_RESULTS_FILE_NAME = "results.json"


@dataclass(frozen=True)
class ExperimentSize:
    train_seconds: int
    test_seconds: int
    tuning_seconds: int  # the part of the training speech on which the compander width is tuned; 0 disables tuning
    vector_count: int
    iteration_count: int


# The training speech and the vector count of a full run are the same as Samuelsson's.
FULL_SIZE = ExperimentSize(78 * 60, test_seconds=600, tuning_seconds=60, vector_count=70_000, iteration_count=40)
QUICK_SIZE = ExperimentSize(4 * 60, test_seconds=20, tuning_seconds=0, vector_count=12_000, iteration_count=10)


class ExperimentRun:
    """Saves each result and model in `output_directory` as soon as it exists, so that an interrupted run can resume.

    Unless `restart` is set, a directory that is not empty must hold a run with the same inputs.
    """

    def __init__(
        self, train_corpus: Corpus, test_corpus: Corpus, output_directory: Path, size: ExperimentSize, restart: bool
    ) -> None:
        self.output_directory, self.size = output_directory, size
        self._train_corpus, self._test_corpus = train_corpus, test_corpus
        # These keys are stored in results.json, and also name the difference in the error of `_load_results`.
        self._inputs = {
            "version of mixvox": version("mixvox"),
            "--quick": size == QUICK_SIZE,
            "TRAIN": _compute_corpus_digest(train_corpus),
            "TEST": _compute_corpus_digest(test_corpus),
        }
        self.results: dict[str, Any] = {}
        if not restart and output_directory.is_dir() and any(output_directory.iterdir()):
            self.results = self._load_results()

    def _load_results(self) -> dict[str, Any]:
        try:
            saved = json.loads((self.output_directory / _RESULTS_FILE_NAME).read_bytes())
            if not (differences := [name for name, value in self._inputs.items() if saved["inputs"][name] != value]):
                return dict(saved["results"])
            contents = f"a run with another {' and '.join(differences)}"
        except FileNotFoundError, KeyError, TypeError, ValueError:
            contents = "other files, or a run of another version of mixvox"
        raise MixvoxError(f"output directory {self.output_directory} contains {contents}; add --force to start again")

    def has_result(self, name: str) -> bool:
        """Return whether `name` has a result. None marks an experiment that lacked a library, and is tried again."""
        return self.results.get(name) is not None

    def save_result(self, name: str, result: Any) -> None:
        self.results[name] = result
        text = json.dumps({"inputs": self._inputs, "results": self.results}, indent=1)
        self.write_output(_RESULTS_FILE_NAME, text.encode())

    def write_output(self, relative_path: str, data: bytes) -> None:
        path = self.output_directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, data)

    def load_or_fit_model(self, name: str, fit_model: Callable[[], ModelFile]) -> ModelFile:
        """Return the model that this run saved as `name`. If there is none, call `fit_model` and save its result."""
        relative_path = f"models/{name}.safetensors"
        path = self.output_directory / relative_path
        if path.exists() and (saved_model := ModelFile.load(path)).hash == self.results.get(f"model {name}"):
            return saved_model
        model = fit_model()
        self.write_output(relative_path, model.data)
        self.save_result(f"model {name}", model.hash)
        return model

    @cached_property
    def train_clips(self) -> list[Float32]:
        return _take_clips(_read_shuffled_clips(self._train_corpus), self.size.train_seconds)

    @cached_property
    def tuning_clips(self) -> list[Float32]:
        return _take_clips(self.train_clips, self.size.tuning_seconds)

    @cached_property
    def test_clips(self) -> list[Float32]:
        return _take_clips(_read_shuffled_clips(self._test_corpus), self.size.test_seconds)


def _compute_corpus_digest(corpus: Corpus) -> str:
    return hashlib.sha256(b"".join(map(compute_file_digest, corpus.files))).hexdigest()


def _read_shuffled_clips(corpus: Corpus) -> Iterator[Float32]:
    """Yield non-silent clips of at most one block each, from the files of `corpus` in a seeded random order."""
    files = [corpus.files[index] for index in np.random.default_rng(0).permutation(len(corpus.files))]
    for recording in Corpus(files).read_clips(SAMPLE_RATE):
        yield from (block for block in split_into_blocks(recording, SAMPLE_RATE) if block.any())


def _take_clips(clips: Iterable[Float32], seconds: float) -> list[Float32]:
    """Return the leading `clips` until their total duration reaches `seconds`, without reading any further one."""
    selected, remaining = [], iter(clips)
    while seconds > 0 and (clip := next(remaining, None)) is not None:
        selected.append(clip)
        seconds -= len(clip) / SAMPLE_RATE
    return selected
