"""Surrogate gradients for rounding. The *alternative* of a rounded value is the second nearest integer."""

import torch
from torch import Tensor


def round_straight_through(x: Tensor) -> Tensor:
    """Return `x` rounded, with the gradient of the identity."""
    return x.detach().round() + (x - x.detach())


def compute_alternative_direction(unrounded: Tensor) -> Tensor:
    """Return the alternative minus the nearest integer: ±1, or 0 if `unrounded` is an integer."""
    return (unrounded - unrounded.round()).detach().sign()


def attach_rate_gradient(bits: Tensor, alternative_bits: Tensor, unrounded: Tensor) -> Tensor:
    """Return `bits`, whose gradient with respect to `unrounded` is the finite difference to `alternative_bits`."""
    slope = ((alternative_bits - bits) * compute_alternative_direction(unrounded)).detach()
    return bits + slope * (unrounded - unrounded.detach())


def shape_gradient(x: Tensor) -> Tensor:
    """Return `x`, with its gradient concentrated around ±½, the only point at which a small value's index changes."""
    magnitude = x.detach().abs()
    return x.detach() + (x - x.detach()) * torch.where(magnitude < 0.5, 4 * magnitude, (3 - 2 * magnitude).clamp(min=1))
