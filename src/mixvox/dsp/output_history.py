"""The last step of a packet decoder. As one kernel, it takes a tenth of the time of the equivalent NumPy calls.

Normative (within a tolerance).
"""

from mixvox.arrays import Float32
from mixvox.kernels.compiler.jit import compile_nonallocating
from mixvox.kernels.elementary import clamp_float32


@compile_nonallocating
def clip_and_update_history(samples: Float32, history: Float32) -> None:
    """Clip `samples` to full scale in place, NaN included, and shift them into the end of `history`."""
    for n in range(len(samples)):
        samples[n] = clamp_float32(samples[n], -1, 1)
    retained_count = max(len(history) - len(samples), 0)
    retained, tail = history[len(history) - retained_count :], history[retained_count:]
    newest = samples[len(samples) - len(tail) :]
    for n in range(retained_count):
        history[n] = retained[n]
    for n in range(len(tail)):
        tail[n] = newest[n]
