"""Continuity between blocks that decode independently.

Each block codes some *padding* from its neighbours, in which filters and codecs settle, and the decoder discards it.
The coding noise of two blocks still differs at their boundary, and that discontinuity would be audible as a click. So
both blocks store the true *boundary sample*, and the decoder adds a short correction that makes each block reach it.

Sample indices in this module start at the block's leading padding.

Normative (bit-exact) in the number of padding frames and boundary samples, and within a tolerance in the correction.
"""

import numpy as np

from mixvox.arrays import Float32
from mixvox.codecs.block import Block
from mixvox.units import ceil_div

BOUNDARY_SAMPLE_TYPE = np.dtype("<f4")
PADDING_MS = 10
CORRECTION_RADIUS_MS = 1


def compute_padding(block: Block, sample_rate: int) -> tuple[int, int]:
    """Return the number of frames of padding before and after `block`. A side with no neighbour has none."""
    padding = ceil_div(sample_rate * PADDING_MS, 1000)
    return padding if block.block_index else 0, 0 if block.is_last else padding


def compute_boundary_indices(block: Block, sample_rate: int) -> list[int]:
    """Return the sample index of each boundary that `block` shares with a neighbour."""
    leading, trailing = compute_padding(block, sample_rate)
    return [index for index, padding in ((leading, leading), (leading + block.frame_count, trailing)) if padding]


def extend_to_correction_windows(sample_range: range, block: Block, sample_rate: int) -> range:
    """Return `sample_range`, extended to include every correction window that it overlaps.

    The correction requires the decoded sample at the window's centre.
    """
    for boundary_index in compute_boundary_indices(block, sample_rate):
        window = _get_correction_window(boundary_index, sample_rate)
        if sample_range.start < window.stop and window.start < sample_range.stop:
            sample_range = range(min(sample_range.start, window.start), max(sample_range.stop, window.stop))
    return sample_range


def correct_boundary(signal: Float32, sample_range: range, boundary_index: int, error: float, sample_rate: int) -> None:
    """Add a Hann window whose peak is `error` to `signal`, which holds `sample_range`, at `boundary_index`."""
    window = _get_correction_window(boundary_index, sample_rate)
    signal[window.start - sample_range.start : window.stop - sample_range.start] += error * np.hanning(len(window))


def _get_correction_window(boundary_index: int, sample_rate: int) -> range:
    radius = sample_rate * CORRECTION_RADIUS_MS // 1000
    return range(boundary_index - radius, boundary_index + radius + 1)
