"""The training loop of the default codec's model, with checkpoints from which a run resumes exactly."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from mixvox.arrays import Float32
from mixvox.codecs import registry
from mixvox.codecs.adaptive.spec import BIN_COUNT, SAMPLE_RATE, SLICE_FRAMES, Widths
from mixvox.cores import count_usable_cores
from mixvox.errors import MixvoxError
from mixvox.files.output import open_destination
from mixvox.models.file import ModelFile
from mixvox.training.adaptive.batch import Batch
from mixvox.training.adaptive.dataset import ClipSampler
from mixvox.training.adaptive.export import MAX_WEIGHT, export_model, load_network
from mixvox.training.adaptive.learned_losses import LearnedLosses
from mixvox.training.adaptive.loss import RIPPLE_WEIGHT, TERM_WEIGHTS, Distortion, compute_ripple
from mixvox.training.adaptive.network import Network
from mixvox.training.adaptive.rate_feedback import RateFeedback
from mixvox.training.adaptive.soap import Soap

_DEFAULT_STEPS = 25_000
_DEFAULT_STREAMING_STEPS = 16_000
_DEFAULT_FINE_TUNING_STEPS = 1500
_DEFAULT_BATCH_SIZE = 8
_CHECKPOINT_INTERVAL = 250  # in steps. The reported loss is averaged over the same interval
_MAX_LOADER_WORKERS = 12

# Learning rates at _DEFAULT_BATCH_SIZE, and their schedule: a linear warm-up, a plateau and a linear decay.
_LEARNING_RATE = 2e-3
_FINE_TUNING_LEARNING_RATE = 2e-4
_LEARNED_LOSSES_LEARNING_RATE = 5e-4
_BATCH_SIZE_EXPONENT = 0.25  # the learning rate grows with this power of the batch size
_WARM_UP_STEPS = 200
_DECAY_FRACTION = 0.8
_FINAL_LEARNING_RATE_FRACTION = 0.003
_MAX_GRADIENT_NORM = 3.0
_DISCRIMINATOR_LEARNING_RATE = 6e-4
_DISCRIMINATOR_BETAS = 0.8, 0.99

# The Lagrange multiplier of the rate, per kb/s, is _RATE_WEIGHT × exp(_RATE_WEIGHT_SLOPE × rate conditioning).
_RATE_WEIGHT = 0.056
_RATE_WEIGHT_SLOPE = -2.0
_ENTROPY_ONLY_WEIGHT = 0.3  # of the rate of a clip outside the conditioning range, which has no distortion term
# The latents' bits are discounted at first. Otherwise many latents would collapse to zero before they became useful.
_INITIAL_LATENT_DISCOUNT = 0.92
_LATENT_DISCOUNT_STEPS = 3000  # the discount falls by 1 in this many steps
# A clip's loss is scaled down to this limit, so that a clip far harder than speech does not dominate the gradient.
_MAX_CLIP_LOSS = 3
_MAX_CLIP_LOSS_WITH_LEARNED = 6

# Relative tolerances for the compiled gradient. A few values round differently once compiled, and in bfloat16 many do.
_GRADIENT_TOLERANCE = 0.03
_BFLOAT16_GRADIENT_TOLERANCE = 0.7


class _BatchDataset(Dataset[Batch]):
    """The batch of each step. It depends only on the seed and the step, so that resuming is exact."""

    def __init__(self, sampler: ClipSampler, batch_size: int, seed: int) -> None:
        self.sampler, self.batch_size, self.seed = sampler, batch_size, seed

    def __getitem__(self, step: int) -> Batch:
        return self.sampler.draw_batch(self.batch_size, np.random.default_rng([self.seed, step]))


class _Losses(NamedTuple):
    codec: Tensor
    discriminator: Tensor | None
    bits: Tensor  # as in `CodecOutput`


class _LearnedLossState:
    """The networks, the optimiser and the rate feedback that the learned losses add to a run."""

    def __init__(self, reference_model: ModelFile, device: torch.device) -> None:
        self.losses = LearnedLosses().to(device)
        self.rate_feedback = RateFeedback(load_network(reference_model)).to(device)
        self.parameters = list(self.losses.discriminator.parameters())
        self.optimizer = torch.optim.Adam(self.parameters, _DISCRIMINATOR_LEARNING_RATE, betas=_DISCRIMINATOR_BETAS)

    def step(self, batch: Batch, bits: Tensor) -> None:
        self.optimizer.step()
        self.rate_feedback.update_offsets(batch, bits)

    def get_state(self) -> dict[str, Any]:
        """Return this object's part of a checkpoint. The keys are stored, so they must not change."""
        return {
            "discriminator": self.losses.discriminator.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "running_means": self.losses.running_means,
            "price_offsets": self.rate_feedback.offsets,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.losses.discriminator.load_state_dict(state["discriminator"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.losses.running_means, self.rate_feedback.offsets = state["running_means"], state["price_offsets"]


class Trainer:
    def __init__(
        self,
        seed: int,
        steps: int | None,
        initial_model: ModelFile | None,
        device: str = "cpu",
        *,
        live: bool = False,
        fast: bool = False,
        bfloat16: bool = False,
        learned_losses: bool = False,
        batch_size: int = _DEFAULT_BATCH_SIZE,
    ) -> None:
        """Prepare to fine-tune the model `initial_model`, or to train from random weights if it is None.

        The other arguments are options of `mixvox train`: `live` trains for packets, and `fast` compiles the network.
        """
        try:
            self.device = torch.zeros((), device=device).device
        except (RuntimeError, AssertionError) as error:
            raise MixvoxError(f"PyTorch cannot use the device '{device}' on this machine") from error
        if learned_losses and not initial_model:
            raise MixvoxError("--learned-losses fine-tunes a trained model, and requires --from")
        torch.manual_seed(seed)
        self.seed, self.initial_model, self.batch_size = seed, initial_model, batch_size
        self.is_streaming, self.uses_compiler, self.uses_bfloat16 = live, fast, bfloat16
        if initial_model:
            default_steps = _DEFAULT_FINE_TUNING_STEPS
            learning_rate = _LEARNED_LOSSES_LEARNING_RATE if learned_losses else _FINE_TUNING_LEARNING_RATE
        else:
            default_steps, learning_rate = _DEFAULT_STREAMING_STEPS if live else _DEFAULT_STEPS, _LEARNING_RATE
        self.step_count = steps or default_steps
        self.learning_rate = learning_rate * (batch_size / _DEFAULT_BATCH_SIZE) ** _BATCH_SIZE_EXPONENT

        self.network = (load_network(initial_model) if initial_model else Network(Widths())).to(device)
        self.distortion = Distortion().to(device)
        self.term_weights = torch.tensor(list(TERM_WEIGHTS.values()), device=device).T  # (kinds, terms)
        self.optimizer = Soap(self.network.parameters(), torch.bfloat16 if bfloat16 else torch.float32)
        # The bundled model defines the bit rate of each quality, so that a chain of runs does not drift from it.
        reference_model = registry.load_streaming_model() if live else registry.shipped_model("adaptive")
        self.learned = _LearnedLossState(reference_model, self.device) if learned_losses else None

    def train_model(
        self, recordings: Sequence[Float32], checkpoint: Path | None, report_progress: Callable[[int, int, str], None]
    ) -> ModelFile:
        """Train on `recordings` at 16 kHz, and return the model. Resume from `checkpoint` if it exists.

        `report_progress` is called after each step with the step, the total number of steps and a status text.
        """
        batches = _BatchDataset(ClipSampler(recordings, self.is_streaming), self.batch_size, self.seed)
        fingerprint = self._build_fingerprint(recordings)
        completed_steps = self._load_checkpoint(checkpoint, fingerprint) if checkpoint and checkpoint.exists() else 0
        first_batch = self._move_to_device(batches[0])  # compiles the feature kernels once for all loader workers
        if self.uses_compiler:
            self._compile_network(first_batch)
        recent_losses: list[float] = []
        steps = range(completed_steps + 1, self.step_count + 1)
        for step, batch in zip(steps, self._load_batches(batches, steps), strict=True):
            loss = self._run_step(self._move_to_device(batch), step)
            recent_losses = [*recent_losses[-_CHECKPOINT_INTERVAL:], loss]
            if checkpoint and (step % _CHECKPOINT_INTERVAL == 0 or step in (1, self.step_count)):
                self._save_checkpoint(checkpoint, fingerprint, step)
            report_progress(step, self.step_count, f"loss {np.mean(recent_losses):.3f}")
        return export_model(self.network)

    def _load_batches(self, batches: _BatchDataset, steps: range) -> Iterable[Batch]:
        """Return the batches of `steps`. An accelerator is faster than one core makes them, so it gets workers."""
        is_accelerated = self.device.type != "cpu"
        worker_count = min(count_usable_cores() - 1, _MAX_LOADER_WORKERS) if is_accelerated else 0
        return DataLoader(batches, batch_size=None, sampler=steps, num_workers=worker_count, pin_memory=is_accelerated)

    def _move_to_device(self, batch: Batch) -> Batch:
        return Batch._make(tensor.to(self.device, non_blocking=True) for tensor in batch)

    def _compile_network(self, batch: Batch) -> None:
        """Compile the network and the distortion, and check the gradient on `batch`, since a wrong one is silent."""
        parameters = list(self.network.parameters())
        expected = torch.autograd.grad(self._compute_losses(batch, 1, None).codec, parameters)
        self.network.compile(dynamic=False)
        compiled_terms = torch.compile(self.distortion.compute_terms, dynamic=False)
        self.distortion.compute_terms = compiled_terms  # type: ignore[method-assign]
        actual = torch.autograd.grad(self._compute_losses(batch, 1, None).codec, parameters)
        tolerance = _BFLOAT16_GRADIENT_TOLERANCE if self.uses_bfloat16 else _GRADIENT_TOLERANCE
        if any((x - y).norm() > tolerance * x.norm() for x, y in zip(expected, actual, strict=True)):
            raise MixvoxError(
                f"PyTorch {torch.__version__} compiles a wrong gradient, with a relative error above {tolerance}; "
                "train without --fast"
            )

    def _build_fingerprint(self, recordings: Sequence[Float32]) -> list[object]:
        """Return the values that identify this run. Checkpoints store them, so their order must not change."""
        initial_hash = self.initial_model and self.initial_model.hash
        sample_count = sum(map(len, recordings))
        fingerprint: list[object] = [
            self.seed,
            self.step_count,
            initial_hash,
            self.is_streaming,
            self.uses_bfloat16,
            sample_count,
        ]
        if self.learned or self.batch_size != _DEFAULT_BATCH_SIZE:  # a checkpoint without these has their defaults
            fingerprint += [bool(self.learned), self.batch_size]
        return fingerprint

    def _save_checkpoint(self, path: Path, fingerprint: list[object], step: int) -> None:
        state = {
            "network": self.network.state_dict(),
            "optimizer": self.optimizer.state,
            "job": fingerprint,
            "done": step,
        }
        if self.learned:
            state["learned"] = self.learned.get_state()
        with open_destination(path) as stream:
            torch.save(state, stream)

    def _load_checkpoint(self, path: Path, fingerprint: list[object]) -> int:
        """Restore the state of a run with the same `fingerprint`, and return the number of steps that it completed."""
        try:
            state = torch.load(path, map_location=self.device, weights_only=True)
            is_same_run = state["job"] == fingerprint
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError) as error:
            raise MixvoxError(f"{path} is not a training checkpoint") from error
        if not is_same_run:
            raise MixvoxError(f"{path} is from a run with other recordings or options; pass a new --checkpoint path")
        self.network.load_state_dict(state["network"])
        self.optimizer.state = state["optimizer"]
        if self.learned:
            self.learned.set_state(state["learned"])
        return int(state["done"])

    def _compute_losses(self, batch: Batch, step: int, learned: _LearnedLossState | None) -> _Losses:
        """Return the rate-distortion loss of `batch`, which includes the learned terms unless `learned` is None."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bfloat16):
            output = self.network(batch)
        terms = self.distortion(batch, output.samples)
        distortion = (torch.stack([terms[name] for name in TERM_WEIGHTS], 1) * self.term_weights[batch.kind]).sum(1)
        rate_cost, discriminator_loss = self._compute_rate_cost(batch, output.bits, step), None
        if learned:
            learned_distortion, discriminator_loss = learned.losses(batch, output.samples, distortion, step)
            distortion = distortion + learned_distortion
            rate_cost = rate_cost * learned.rate_feedback.compute_rate_factors(batch)

        losses = torch.where(batch.is_in_conditioning_range, distortion + rate_cost, _ENTROPY_ONLY_WEIGHT * rate_cost)
        losses = losses * batch.rate_conditioning.mean((1, 2)).exp()  # gives clips at every rate a similar weight
        max_loss = _MAX_CLIP_LOSS_WITH_LEARNED if learned else _MAX_CLIP_LOSS
        loss = (losses / (losses.detach() / max_loss).clamp(min=1)).mean()
        if learned:
            loss = loss + RIPPLE_WEIGHT * compute_ripple(batch, output.samples)
        return _Losses(loss, discriminator_loss, output.bits)

    def _compute_rate_cost(self, batch: Batch, bits: Tensor, step: int) -> Tensor:
        """Return each clip's bit rate times its Lagrange multiplier."""
        kbps = bits * SAMPLE_RATE / (SLICE_FRAMES * BIN_COUNT) / 1000  # each frame's contribution to its clip's rate
        latent_discount = 0 if self.initial_model else max(_INITIAL_LATENT_DISCOUNT - step / _LATENT_DISCOUNT_STEPS, 0)
        rate_weights = _RATE_WEIGHT * (_RATE_WEIGHT_SLOPE * batch.rate_conditioning[..., 0]).exp()
        return (rate_weights * (kbps.sum(2) - latent_discount * kbps[..., 0])).sum(1)

    def _run_step(self, batch: Batch, step: int) -> float:
        """Update the weights from `batch`, unless the gradient is not finite, and return the loss."""
        losses, parameters = self._compute_losses(batch, step, self.learned), list(self.network.parameters())
        if self.learned and losses.discriminator is not None:
            self.learned.optimizer.zero_grad()
            torch.autograd.backward(losses.discriminator, inputs=self.learned.parameters, retain_graph=True)
        torch.autograd.backward(losses.codec, inputs=parameters)
        if torch.nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM).isfinite():
            decay = (1 - step / self.step_count) / _DECAY_FRACTION + _FINAL_LEARNING_RATE_FRACTION
            self.optimizer.step(step, min(1, step / _WARM_UP_STEPS, decay) * self.learning_rate)
            for parameter in parameters:
                parameter.data.clamp_(-MAX_WEIGHT, MAX_WEIGHT)  # the range that a model file can store
            if self.learned:
                self.learned.step(batch, losses.bits)
        self.network.zero_grad()
        return losses.codec.item()
