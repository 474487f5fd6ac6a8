"""The layers and tensor operations from which the differentiable codec is built. `batch` defines a *plane*."""

import math
from collections.abc import Mapping
from functools import reduce
from operator import add

import torch
from torch import Tensor, nn
from torch.nn import functional

from mixvox.codecs.adaptive.spec import BIN_COUNT, GROUP_COUNT, GROUP_SIZE, Taps
from mixvox.codecs.adaptive.synthesis.moving_averages import NARROW_WINDOW_BINS, WIDE_WINDOW_BINS

_MAX_TAP_OFFSET = 4  # in bins


class Dense(nn.Module):
    """An affine layer. The last row of `weight` is the bias, so the optimiser preconditions the two together."""

    def __init__(self, input_count: int, output_count: int, initial_gain: float) -> None:
        super().__init__()
        weight = torch.randn(input_count, output_count) * initial_gain / input_count**0.5
        self.weight = nn.Parameter(functional.pad(weight, (0, 0, 0, 1)))

    def forward(self, *inputs: Tensor) -> Tensor:
        """Apply the layer to the concatenation of `inputs` along their last axis."""
        return (torch.cat(inputs, -1) @ self.weight[:-1]).float() + self.weight[-1]

    def apply_to_planes(self, planes: Tensor) -> Tensor:
        """Apply the layer along the first axis of `planes`."""
        outputs = (self.weight[:-1].T @ planes.flatten(1)).float() + self.weight[-1, :, None]
        return outputs.reshape(-1, *planes.shape[1:])

    def apply_to_taps(self, planes: Mapping[str, Tensor], taps: Taps, bins: range) -> Tensor:
        """Apply the layer to the `taps` of each of `bins`."""
        inputs = gather_taps(planes, taps, bins)
        # A constant input of 1 adds the bias without a second pass over the outputs.
        stacked = torch.stack([x.expand_as(inputs[0]) for x in (*inputs, inputs[0].new_ones(()))])
        return (self.weight.T @ stacked.flatten(1)).reshape(-1, *inputs[0].shape)


def gather_taps(planes: Mapping[str, Tensor], taps: Taps, bins: range) -> list[Tensor]:
    """Return, for each tap, the values of its plane at `bins` plus its offset. Values outside a plane are 0."""
    padding = (0, 0, 0, 0, _MAX_TAP_OFFSET, _MAX_TAP_OFFSET)
    padded = {name: functional.pad(plane, padding) for name, plane in planes.items()}
    start, stop = _MAX_TAP_OFFSET + bins.start, _MAX_TAP_OFFSET + bins.stop
    return [padded[name][start + offset : stop + offset : bins.step] for name, offset in taps]


def apply_relu(x: Tensor) -> Tensor:
    """Return max(x, 0). `torch.relu` saves a boolean mask, which PyTorch's CPU compiler does not vectorise."""
    return 0.5 * (x + x.abs())


def soft_clip(x: Tensor) -> Tensor:
    """Return x / √(1 + x²), which lies between −1 and 1."""
    return x * (1 + x * x).rsqrt()


def multiply_in_float32(left: Tensor, right: Tensor) -> Tensor:
    """Return the matrix product in single precision, even under autocast."""
    with torch.autocast(left.device.type, enabled=False):
        return left @ right


def project_to_plane(matrix: Tensor, values: Tensor) -> Tensor:
    """Return the plane that results from multiplying `matrix`, (bins, n), by each frame's n `values`."""
    return multiply_in_float32(matrix, values.flatten(0, 1).T).reshape(-1, *values.shape[:2])


def project_from_plane(plane: Tensor, matrix: Tensor) -> Tensor:
    """Return each frame's bins times `matrix`, (bins, n), with shape (clips, frames, n)."""
    return multiply_in_float32(plane.flatten(1).T, matrix).reshape(*plane.shape[1:], -1)


def interleave_bins(even: Tensor, odd: Tensor) -> Tensor:
    return torch.stack([even, odd], 1).flatten(0, 1)


def pad_to_all_bins(plane: Tensor) -> Tensor:
    """Return `plane`, extended with zeros to BIN_COUNT bins."""
    return functional.pad(plane, (0, 0, 0, 0, 0, BIN_COUNT - len(plane)))


def sum_groups(plane: Tensor) -> Tensor:
    """Return the sum over each group's bins, with shape (GROUP_COUNT, clips, frames)."""
    return plane.reshape(GROUP_COUNT, -1, *plane.shape[1:]).sum(1)


def broadcast_to_bins(group_values: Tensor) -> Tensor:
    """Return the plane in which every bin has the value of its group."""
    return group_values[:, None].expand(-1, GROUP_SIZE, -1, -1).flatten(0, 1)


def shift_frames(x: Tensor, frame_count: int = 1) -> Tensor:
    """Return `x`, (clips, frames, values), delayed by `frame_count` frames and padded with zeros."""
    return functional.pad(x, (0, 0, frame_count, -frame_count))


def get_next_frames(x: Tensor, lacks_lookahead: Tensor) -> Tensor:
    """Return the next frame's values for each frame of `x`, or zeros where the next frame is not available."""
    return shift_frames(x, -1) * (1 - lacks_lookahead)


def build_running_average_matrix(is_slice_start: Tensor, shift: int) -> Tensor:
    """Return the weights of an exponential average with update rate 2^−`shift`, with shape (clips, frames, frames).

    Row t has the weights of the frames that precede frame t in its entropy slice.
    """
    frame_indices = torch.arange(is_slice_start.shape[1], device=is_slice_start.device)
    slice_numbers, update_rate = is_slice_start.cumsum(1), 2.0**-shift
    ages = frame_indices[:, None] - frame_indices - 1
    weights = update_rate * (math.log(1 - update_rate) * ages.clamp(min=0)).exp()
    return weights * (ages >= 0) * (slice_numbers == slice_numbers.mT)


def compute_moving_averages(plane: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centred averages over NARROW_WINDOW_BINS and WIDE_WINDOW_BINS, with the plane mirrored at its ends."""

    def sum_shifted(x: Tensor, shifts: range) -> Tensor:
        return reduce(add, (x[shift : len(x) - shifts[-1] + shift] for shift in shifts))

    def compute_narrow_average(padding: int) -> Tensor:
        mirrored = torch.cat([plane[:padding].flip(0), plane, plane[-padding:].flip(0)])
        return sum_shifted(mirrored, range(NARROW_WINDOW_BINS)) / NARROW_WINDOW_BINS

    # The narrow average is computed twice: PyTorch 2.13 compiles a wrong gradient if one is sliced from the other.
    narrow = compute_narrow_average(NARROW_WINDOW_BINS // 2)
    wide = sum_shifted(compute_narrow_average(WIDE_WINDOW_BINS // 2), range(0, WIDE_WINDOW_BINS, NARROW_WINDOW_BINS))
    return narrow, wide * (NARROW_WINDOW_BINS / WIDE_WINDOW_BINS)
