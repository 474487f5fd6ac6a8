"""The training configuration of each codec. Its fields have the names and defaults of the options of `mixvox train`.

The methods import their dependencies when they run, so that listing the options loads neither Numba nor PyTorch.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from mixvox.codecs import registry
from mixvox.errors import MixvoxError
from mixvox.training.job import ProgressCallback, TrainingJob
from mixvox.units import ceil_div

if TYPE_CHECKING:
    from mixvox.arrays import Float32
    from mixvox.codecs.papers.gmm import GmmSettings
    from mixvox.models.file import ModelFile
    from mixvox.quantizers.companded_mixture import Allocation

BUNDLED_MODEL_KEYWORD = "shipped"  # As the value of --from, this selects the bundled model instead of a file.
_MAX_TUNING_FILE_COUNT = 24  # The compander has only one parameter, so a few files determine it.


class TrainingConfiguration(Protocol):
    def train_model(self, job: TrainingJob) -> ModelFile: ...


@dataclass(frozen=True)
class AdaptiveConfiguration:
    """Trains or fine-tunes the networks of the default codec with PyTorch."""

    steps: int | None = None  # None selects the trainer's default, which is lower for fine-tuning
    initial_model: str | None = None  # --from: the path of a model to fine-tune, or BUNDLED_MODEL_KEYWORD
    checkpoint: Path | None = None
    device: str = "cpu"
    live: bool = False  # whether to train a streaming model, for packets
    fast: bool = False  # whether to compile the network
    bfloat16: bool = False
    learned_losses: bool = False
    batch_size: int = 8

    def train_model(self, job: TrainingJob) -> ModelFile:
        from mixvox.codecs.adaptive.spec import SAMPLE_RATE
        from mixvox.training.adaptive.trainer import Trainer

        initial_model = self._load_initial_model()
        trainer = Trainer(
            job.seed,
            self.steps,
            initial_model,
            self.device,
            live=self.live,
            fast=self.fast,
            bfloat16=self.bfloat16,
            learned_losses=self.learned_losses,
            batch_size=self.batch_size,
        )
        recordings = list(job.read_clips(SAMPLE_RATE))
        with job.start_stage("Training") as report_progress:
            return trainer.train_model(recordings, self.checkpoint, report_progress)

    def _load_initial_model(self) -> ModelFile | None:
        from mixvox.codecs.adaptive.spec import MODEL_KIND
        from mixvox.models.file import ModelFile

        if not self.initial_model:
            return None
        if self.initial_model == BUNDLED_MODEL_KEYWORD:
            return registry.load_streaming_model() if self.live else registry.shipped_model("adaptive")
        model = ModelFile.load(self.initial_model)
        if not registry.get_model_entry(model).can_encode:
            raise registry.create_decode_only_error(model)
        if model.kind != MODEL_KIND:
            raise MixvoxError(f"--from {self.initial_model} is a model for '{model.kind}', not for adaptive")
        return model


@dataclass(frozen=True)
class GmmConfiguration:
    """Draws vectors, fits a mixture to them, and tunes the compander. The defaults are Samuelsson's largest coder."""

    sample_rate: int = 8000
    dimension: int = 32
    components: int = 64
    vectors: int = 70_000
    steps: int = 60
    saw: bool = True
    shape_gain: bool = True
    allocation: Allocation = "equal"
    tune: str = "snr"  # the name of the metric

    def train_model(self, job: TrainingJob) -> ModelFile:
        from mixvox.codecs.papers.gmm import GmmSettings
        from mixvox.training import gmm

        sample_rate = self.sample_rate
        settings = GmmSettings(sample_rate, self.dimension, self.saw, self.shape_gain, self.allocation)
        self._check_limits(settings)
        metric = job.get_metric(self.tune, sample_rate)
        vectors = gmm.draw_vectors(job.read_clips(sample_rate), settings, self.vectors, job.seed)
        with job.start_stage("Fitting") as report_progress:
            model = self._fit_model(vectors, settings, job.seed, report_progress)

        files = job.corpus.files
        tuning_corpus = replace(job.corpus, files=files[:: ceil_div(len(files), _MAX_TUNING_FILE_COUNT)])
        tuning_clips = [gmm.extract_loudest_block(clip, sample_rate) for clip in tuning_corpus.read_clips(sample_rate)]
        with job.start_stage("Tuning") as report_progress:
            return gmm.tune_compander_width(model, tuning_clips, metric, report_progress)

    def _check_limits(self, settings: GmmSettings) -> None:
        from mixvox.training.gmm import check_model_limits

        check_model_limits(settings, self.components)

    def _fit_model(
        self, vectors: Float32, settings: GmmSettings, seed: int, report_progress: ProgressCallback
    ) -> ModelFile:
        from mixvox.training.gmm import fit_gmm_model

        return fit_gmm_model(vectors, settings, self.components, self.steps, seed, report_progress)


@dataclass(frozen=True)
class ArGmmConfiguration(GmmConfiguration):
    dimension: int = 128
    components: int = 512
    steps: int = 30
    order: int = 16

    def _check_limits(self, settings: GmmSettings) -> None:
        from mixvox.training.gmm import check_model_limits

        check_model_limits(settings, self.components, self.order)

    def _fit_model(
        self, vectors: Float32, settings: GmmSettings, seed: int, report_progress: ProgressCallback
    ) -> ModelFile:
        from mixvox.training.gmm import fit_ar_gmm_model

        return fit_ar_gmm_model(vectors, settings, self.components, self.order, self.steps, seed, report_progress)


@dataclass(frozen=True)
class ArKltConfiguration:
    components: int = 32
    vectors: int = 100_000

    def train_model(self, job: TrainingJob) -> ModelFile:
        from mixvox.codecs.papers.model_based import SAMPLE_RATE
        from mixvox.training.model_based import fit_ar_klt_model

        return fit_ar_klt_model(job.read_clips(SAMPLE_RATE), self.components, self.vectors, job.seed)


@dataclass(frozen=True)
class MltConfiguration:
    vectors: int = 100_000

    def train_model(self, job: TrainingJob) -> ModelFile:
        from mixvox.codecs.papers.model_based import SAMPLE_RATE
        from mixvox.training.model_based import fit_mlt_model

        return fit_mlt_model(job.read_clips(SAMPLE_RATE), self.vectors, job.seed)


CONFIGURATIONS: dict[str, Callable[..., TrainingConfiguration]] = {
    "adaptive": AdaptiveConfiguration,
    "gmm": GmmConfiguration,
    "ar-gmm": ArGmmConfiguration,
    "ar-klt": ArKltConfiguration,
    "mlt": MltConfiguration,
}


def get_default_options(codec: str) -> dict[str, object]:
    """Return the options that apply to `codec`, with their defaults."""
    return vars(CONFIGURATIONS[codec]())
