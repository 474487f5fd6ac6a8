"""Rate control: the search for the quantiser step at which an entropy coder fills a byte budget."""

import math
from collections.abc import Callable

import numpy as np

_SLACK_DIVISOR = 1000  # A result may leave one byte in this many unused.
_CONVERGED_RATIO = 1.0001  # The search ends when a step that fits is within this ratio of one that overflows.
_MAX_OCTAVES_PER_TRIAL = 8


def find_step_for_budget(
    encode: Callable[[float], bytes], byte_budget: int, initial_step: float, min_step: float, value_count: int
) -> tuple[float, bytes]:
    """Return the smallest step >= `min_step` at which `encode(step)` has at most `byte_budget` bytes, and those bytes.

    The search first assumes that halving the step adds one bit to each of `value_count` values. Every step that it
    tries is a float32. `encode` must fit the budget at a large enough step.
    """
    slack_bytes, margin = max(1, byte_budget // _SLACK_DIVISOR), math.sqrt(_CONVERGED_RATIO)
    overflowing_step, fitting_step, fitting_data = 0.0, math.inf, b""
    bytes_per_octave = value_count / 8
    step, previous_step, previous_size = initial_step, 0.0, 0
    while True:
        step = float(np.float32(max(step, min_step)))
        data = encode(step)
        if len(data) > byte_budget:
            overflowing_step = step
        else:
            fitting_step, fitting_data = step, data
        has_converged = fitting_step <= _CONVERGED_RATIO * max(overflowing_step, min_step)
        if has_converged or byte_budget - slack_bytes <= len(data) <= byte_budget:
            return fitting_step, fitting_data

        # The size is nearly linear in the logarithm of the step, so the secant method applies.
        if previous_step and previous_step != step:
            bytes_per_octave = max((previous_size - len(data)) / math.log2(step / previous_step), bytes_per_octave / 4)
        previous_step, previous_size = step, len(data)
        octaves = (len(data) - byte_budget + slack_bytes / 2) / bytes_per_octave
        step *= 2 ** min(max(octaves, -_MAX_OCTAVES_PER_TRIAL), _MAX_OCTAVES_PER_TRIAL)
        if not margin * overflowing_step < step < fitting_step / margin:  # The secant step is outside the bracket.
            if overflowing_step and fitting_step < math.inf:
                step = math.sqrt(overflowing_step * fitting_step)
            else:
                step *= 2 if overflowing_step else 0.5
