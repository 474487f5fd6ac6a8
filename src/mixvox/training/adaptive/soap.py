"""The SOAP optimiser (Vyas et al., 2024): Adam in the eigenbasis of each layer's gradient covariances.

It needs far fewer steps than Adam on this model, which makes training on a CPU practical.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.93
_VARIANCE_DECAY = 0.99
_COVARIANCE_DECAY = 0.98
_WEIGHT_DECAY = 0.01
_COVARIANCE_INTERVAL = 4  # in steps
_EIGENBASIS_INTERVAL = 60  # in steps
_EARLY_EIGENBASIS_STEPS = 5, 13, 29  # additional updates, while the covariances change quickly
_MAX_BLOCK_ROWS = 288  # a taller matrix is split into blocks, because the cost grows with the square of its height


class Soap:
    """`state` has one dictionary for each block of rows. Checkpoints store it, so its keys must not change.

    "rows", "columns"     the gradient's covariances over the two axes
    "left", "right"       their eigenvectors
    "mean", "variance"    Adam's moments of the rotated gradient
    """

    def __init__(self, matrices: Iterable[Tensor], rotation_dtype: torch.dtype) -> None:
        self.matrices, self.rotation_dtype = list(matrices), rotation_dtype
        self.state = [_create_state(block) for block in _split_into_blocks(self.matrices)]

    @torch.no_grad()
    def step(self, step_number: int, learning_rate: float) -> None:
        """Update the matrices from their gradients. `step_number` starts at 1."""
        bias_correction = (1 - _VARIANCE_DECAY**step_number) ** 0.5 / (1 - _MOMENTUM**step_number)
        gradients = _split_into_blocks(matrix.grad for matrix in self.matrices if matrix.grad is not None)
        for block, gradient, state in zip(_split_into_blocks(self.matrices), gradients, self.state, strict=True):
            if step_number % _COVARIANCE_INTERVAL == 1:
                state["rows"].addmm_(gradient, gradient.T, beta=_COVARIANCE_DECAY)
                state["columns"].addmm_(gradient.T, gradient, beta=_COVARIANCE_DECAY)
            if step_number % _EIGENBASIS_INTERVAL == 1 or step_number in _EARLY_EIGENBASIS_STEPS:
                self._update_eigenbasis(state)
            left, right = state["left"], state["right"]
            rotated = (left.T @ gradient.to(left.dtype) @ right).float()
            state["mean"].lerp_(rotated, 1 - _MOMENTUM)
            state["variance"].lerp_(rotated.square_(), 1 - _VARIANCE_DECAY)
            update = state["mean"] / state["variance"].sqrt().add_(1e-10)
            block.mul_(1 - learning_rate * _WEIGHT_DECAY)
            block.sub_(left @ update.to(left.dtype) @ right.T, alpha=learning_rate * bias_correction)

    def _update_eigenbasis(self, state: dict[str, Tensor]) -> None:
        """Recompute the eigenvectors, and rotate Adam's moments into the new basis."""
        rotations = []
        for key, covariance in (("left", state["rows"]), ("right", state["columns"])):
            jitter = 1e-7 * torch.linspace(1, 2, len(covariance), device=covariance.device).diag()
            eigenvectors = torch.linalg.eigh(covariance / (covariance.trace() + 1e-30) + jitter).eigenvectors
            rotations.append(eigenvectors.T @ state[key].float())
            state[key] = eigenvectors.to(self.rotation_dtype).contiguous()
        left_rotation, right_rotation = rotations
        state["mean"] = left_rotation @ state["mean"] @ right_rotation.T
        state["variance"] = left_rotation.square() @ state["variance"] @ right_rotation.square().T


def _split_into_blocks(matrices: Iterable[Tensor]) -> list[Tensor]:
    """Return views of the rows of `matrices`, with at most _MAX_BLOCK_ROWS in each."""
    return [block for matrix in matrices for block in matrix.detach().chunk(math.ceil(len(matrix) / _MAX_BLOCK_ROWS))]


def _create_state(block: Tensor) -> dict[str, Tensor]:
    left, right = (torch.eye(size).to(block) for size in block.shape)
    return {
        "mean": torch.zeros_like(block),
        "variance": torch.zeros_like(block),
        "rows": 1e-12 * left,
        "columns": 1e-12 * right,
        "left": left,
        "right": right,
    }
