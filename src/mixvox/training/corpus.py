"""A set of recordings to train on or to test on."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from mixvox.arrays import Float32
from mixvox.audio.reader import read_mono
from mixvox.corpus.classification import find_audio_files
from mixvox.errors import MixvoxError


@dataclass(frozen=True)
class Corpus:
    """Audio files in a fixed order. They are read on demand, so a corpus may be larger than memory."""

    files: Sequence[Path]

    @classmethod
    def from_paths(cls, paths: Iterable[Path]) -> Self:
        """Return the corpus of the files in `paths`, and of the audio files under the directories in `paths`.

        Some copies of TIMIT hold each sentence twice, as SA1.WAV and SA1.WAV.wav. Only the first is included.
        """
        files = find_audio_files(paths)
        file_set = set(files)
        return cls([file for file in files if not (file.suffix and file.with_suffix("") in file_set)])

    def read_clips(self, sample_rate: int) -> Iterator[Float32]:
        """Yield each file that is not digital silence, mixed to mono and resampled to `sample_rate`."""
        has_signal = False
        for file in self.files:
            if (clip := read_mono(file, sample_rate)).any():
                has_signal = True
                yield clip
        if not has_signal:
            raise MixvoxError("the corpus contains only silence: every sample of every file is zero")
