"""The legacy codec's constants, the neighbours that each of its networks reads, and its rate parameter.

Normative (bit-exact).
"""

from typing import NamedTuple, Self

from mixvox.dsp.mdct import count_mdct_frames
from mixvox.units import ceil_div

SAMPLE_RATE = 16000  # the rate at which the core band is the whole spectrum
BIN_COUNT = 160  # the core band's MDCT bins, and the hop at SAMPLE_RATE: bins are 50 Hz wide and frames 10 ms apart
KNOT_COUNT = 32  # a smooth curve over frequency is interpolated from this many values
PREDICTED_BINS = 64  # the bins under 3.2 kHz, in which each index is coded around a predicted mean
SHARPENED_BINS = 128  # the same band in the post-filter's spectrum, whose bins are half as wide
LATENT_HISTORY_PAIRS = 3  # the number of earlier latent vectors that the prior reads
AVERAGE_WEIGHT = 0.125  # the weight of the newest value in a running average
LOG_STEP_LIMITS = -14, 6  # the minimum and maximum log step that the hyper-decoder may choose
POWER_FLOOR = 1e-7  # is added to a power, so that silence has a finite logarithm
SILENT_LOG_MAGNITUDE = -6.0  # the log magnitude that is assumed outside the signal

# Each neighbour of a bin is given as (frames earlier, bins higher). Even bins are coded first, so only odd bins have
# neighbours in their own frame while they are parsed.
type Neighbours = tuple[tuple[int, int], ...]


def _list_neighbours(frames_earlier: int, radius: int) -> Neighbours:
    return tuple((frames_earlier, offset) for offset in range(-radius, radius + 1))


_EVEN_BINS_OF_FRAME = tuple((0, offset) for offset in (-3, -1, 1, 3))
_COMMON_CONTEXT = _list_neighbours(1, radius=2) + _list_neighbours(2, radius=1)
_COMMON_PREDICTOR = _list_neighbours(1, radius=2) + _list_neighbours(2, radius=2) + _list_neighbours(3, radius=1)

# These two are indexed by the bin's parity.
CONTEXT_NEIGHBOURS = _COMMON_CONTEXT, _COMMON_CONTEXT + _EVEN_BINS_OF_FRAME
PREDICTOR_NEIGHBOURS = _COMMON_PREDICTOR, _COMMON_PREDICTOR + _EVEN_BINS_OF_FRAME

REFINEMENT_NEIGHBOURS = _list_neighbours(0, radius=2) + _list_neighbours(1, radius=1) + _list_neighbours(-1, radius=1)
SHARPENING_NEIGHBOURS = (*_list_neighbours(0, radius=3), (1, 0), (-1, 0))

# One rate parameter sets a block's bit rate. It is stored as an unsigned integer, the rate index.
RATE_INDEX_BITS = 12
_RATE_INDICES_PER_UNIT = 256
_MIN_RATE_PARAMETER = -5


class OperatingPoint(NamedTuple):
    """The values that one rate parameter implies."""

    rate_conditioning: float  # the networks' input: the rate parameter, clamped to the trained range of −1 to 1
    log_step_offset: float  # what is subtracted from the hyper-decoder's log steps; 0 inside the trained range
    max_log_step: float  # an upper limit on the log step, which bounds the error whatever the networks output

    @classmethod
    def from_rate_index(cls, rate_index: int) -> Self:
        rate_parameter = rate_index / _RATE_INDICES_PER_UNIT + _MIN_RATE_PARAMETER
        conditioning = min(max(rate_parameter, -1.0), 1.0)
        log_step_offset = 2 * (rate_parameter - conditioning)
        # At high rates the maximum falls faster than the steps, so the error becomes white once it is inaudible.
        whitening = min(max(3 * log_step_offset, 0.0), 4.0)
        return cls(conditioning, log_step_offset, 2.25 - 1.75 * conditioning - log_step_offset - whitening)


def compute_hop(sample_rate: int) -> int:
    """Return an even number of samples close to 10 ms, so that bins are close to 50 Hz wide at any `sample_rate`."""
    return sample_rate // 200 * 2


def count_frame_pairs(sample_count: int, hop: int) -> int:
    """Return how many pairs of frames cover `sample_count` samples."""
    return ceil_div(count_mdct_frames(sample_count, hop), 2)
