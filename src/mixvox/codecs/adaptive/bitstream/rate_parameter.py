"""The rate parameter: one number for each frame, from which the decoder derives all that depends on the bit rate.

A higher value gives finer steps. Inside the trained range it conditions the networks; outside, it scales their steps.

Normative (bit-exact).
"""

from typing import NamedTuple

from mixvox.kernels.compiler.jit import compile_inlined
from mixvox.kernels.integer_layers import Q8_ONE

RATE_PARAMETERS = range(-5 * Q8_ONE, 11 * Q8_ONE)  # the values that a payload can store, in Q8

# The range of rate parameters for which the networks are trained to choose the steps.
MIN_RATE_CONDITIONING = -7 * Q8_ONE // 4
MAX_RATE_CONDITIONING = Q8_ONE

_MAX_WHITENING = 9 * Q8_ONE // 2


class OperatingPoint(NamedTuple):
    """The values that one rate parameter implies, all in Q8."""

    rate_conditioning: int  # the networks' input: the rate parameter, clamped to the trained range
    log_step_offset: int  # what is subtracted from the hyper-decoder's log steps; 0 inside the trained range
    max_log_step: int  # an upper limit on the log step, which bounds the error whatever the networks output
    inverse_latent_step: int  # the reciprocal of the latents' quantiser step


@compile_inlined
def compute_operating_point(rate_parameter: int) -> OperatingPoint:
    """Return the operating point of `rate_parameter`, which is in Q8."""
    conditioning = min(max(rate_parameter, MIN_RATE_CONDITIONING), MAX_RATE_CONDITIONING)
    log_step_offset = 2 * (rate_parameter - conditioning)
    # Above the trained range the maximum falls faster than the steps, so the error becomes white once it is inaudible.
    whitening = min(max(3 * log_step_offset, 0), _MAX_WHITENING)
    max_log_step = (11 * Q8_ONE - 7 * conditioning) // 4 - log_step_offset - whitening
    inverse_latent_step = (9 * Q8_ONE + 4 * conditioning) // 2
    return OperatingPoint(conditioning, log_step_offset, max_log_step, inverse_latent_step)
