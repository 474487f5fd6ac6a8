"""Entropy coding of a quantisation index under a Gaussian of any scale.

Probabilities come from a table of the normal CDF, Φ. The table is built and interpolated with + − × ÷ only, so they are
the same on every machine.

If the Gaussian is wide, the low bits of the index are bypass bits and the *symbol* is its high part. Otherwise the
symbol is the index. The alphabet is −max_symbol to max_symbol, followed by an escape. The lower edge of a symbol's cell
is at the position `symbol * slope + intercept` in the table.

Normative (bit-exact).
"""

from typing import Any

import numpy as np

from mixvox.arrays import Float64, Int64, UInt8
from mixvox.entropy import range_coder
from mixvox.kernels.compiler.jit import compile_inlined, compile_nonallocating

TABLE_RADIUS_SIGMAS = 6  # The table covers this many standard deviations on each side. A value beyond them is escaped.
ENTRIES_PER_SIGMA = 128  # The table has this many entries per standard deviation.
TABLE_CENTRE = TABLE_RADIUS_SIGMAS * ENTRIES_PER_SIGMA  # This is the index of Φ(0).
MAX_BYTES_PER_INDEX = 20  # The worst case is the escape symbol, a sign and 121 bits.

_MAX_SCALE = 8.0  # A wider Gaussian is nearly flat across adjacent cells, so it uses bypass bits.
_MIN_SCALE = 1 / 64  # At this scale, and so at any smaller one, the whole Gaussian lies in one cell.
_MAX_BYPASS_BITS = 56  # This limit keeps an index within 64 bits.
_ESCAPE_START = range_coder.TOTAL_FREQUENCY - 1

# Coding one index is a long chain of dependent operations. The batch functions apply each operation to many indices
# before the next, so that their loops vectorise. The caller uses the first three fields, and the rest are scratch.
BATCH_SIZE = 32
BATCH_TYPE = np.dtype(
    [("indices", np.int64, BATCH_SIZE)]
    + [(name, np.float64, BATCH_SIZE) for name in ("means", "scales", "slopes", "intercepts")]
    + [(name, np.int32, BATCH_SIZE) for name in ("max_symbols", "targets", "symbols")]
    # These have a row for the lower edge of each symbol's cell, and a row for the upper edge.
    + [("entries", np.int32, (2, BATCH_SIZE)), ("fractions", np.float64, (2, BATCH_SIZE))]
    + [("interval_edges", np.int32, (2, BATCH_SIZE))]
)
type Batch = Any  # A record of BATCH_TYPE, from `allocate_stack_record`.


def _build_cdf_table() -> Float64:
    """Return the table of Φ, and a final 1 so that its last entry can be interpolated."""
    midpoints = (np.arange(-TABLE_CENTRE, TABLE_CENTRE) + 0.5) / ENTRIES_PER_SIGMA
    # libm's exp differs between machines, so exp(−x²/2) is computed as (1 + x²/2n)^−n, with n = 2^squaring_count.
    squaring_count = 28
    density = 1 / (1 + midpoints * midpoints / 2 ** (squaring_count + 1))
    for _ in range(squaring_count):
        density = density * density
    area = np.cumsum(density)
    return np.concatenate([[0], area / area[-1], [1]])


_CDF = _build_cdf_table()

# A coarse inverse of _CDF, indexed by the top bits of the decoder's target, gives the start of the search for a symbol.
_QUANTILE_BITS = 10
_QUANTILE_COUNT, _QUANTILE_SHIFT = 1 << _QUANTILE_BITS, range_coder.PRECISION_BITS - _QUANTILE_BITS
_QUANTILE_POSITIONS = np.searchsorted(_CDF, (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT) - 0.5


@compile_nonallocating
def encode_index(state: Int64, buffer: UInt8, index: int, mean: float, scale: float) -> None:
    """Write `index`, modelled as a rounded Gaussian with a `mean` within ±½ and the standard deviation `scale`."""
    bypass_bit_count, max_symbol, slope, intercept = _compute_alphabet(mean, scale)
    biased_index = index + (1 << bypass_bit_count >> 1)  # The bias makes the shift round to nearest.
    symbol = biased_index >> bypass_bit_count
    if abs(symbol) <= max_symbol:
        start = _compute_interval_start(symbol, max_symbol, slope, intercept)
        stop = _compute_interval_start(symbol + 1, max_symbol, slope, intercept)
        range_coder.encode_interval(state, buffer, start, stop)
    else:
        range_coder.encode_interval(state, buffer, _ESCAPE_START, range_coder.TOTAL_FREQUENCY)
        range_coder.encode_escape(state, buffer, 2 * (abs(symbol) - max_symbol - 1) + (symbol < 0))
    if bypass_bit_count:
        range_coder.encode_bypass_bits(state, buffer, biased_index, bypass_bit_count)


@compile_nonallocating
def decode_index(state: Int64, buffer: UInt8, mean: float, scale: float) -> int:
    """Read and return the index that `encode_index` wrote with the same `mean` and `scale`."""
    bypass_bit_count, max_symbol, slope, intercept = _compute_alphabet(mean, scale)
    target = range_coder.peek_target(state)
    if target < _ESCAPE_START:
        symbol = _estimate_symbol(target, max_symbol, slope, intercept)
        start = _compute_interval_start(symbol, max_symbol, slope, intercept)
        stop = _compute_interval_start(symbol + 1, max_symbol, slope, intercept)
        while target < start:
            symbol -= 1
            start, stop = _compute_interval_start(symbol, max_symbol, slope, intercept), start
        while target >= stop:
            symbol += 1
            start, stop = stop, _compute_interval_start(symbol + 1, max_symbol, slope, intercept)
        range_coder.consume_interval(state, buffer, start, stop)
    else:
        range_coder.consume_interval(state, buffer, target, target + 1)
        escape_code = range_coder.decode_escape(state, buffer)
        symbol = ((escape_code >> 1) + max_symbol + 1) * (1 - 2 * (escape_code & 1))
    low_part = range_coder.decode_bypass_bits(state, buffer, bypass_bit_count) if bypass_bit_count else 0
    return (symbol << bypass_bit_count) + low_part - (1 << bypass_bit_count >> 1)


@compile_nonallocating
def encode_batch(state: Int64, buffer: UInt8, batch: Batch, index_count: int) -> None:
    """Write the first `index_count` of `batch.indices` to one stream, exactly as `encode_index` would."""
    index_count = min(index_count, BATCH_SIZE)
    _compute_batch_mappings(batch, index_count)
    for n in range(index_count):
        batch.symbols[n] = batch.indices[n]
    _compute_batch_intervals(batch, index_count)
    for n in range(index_count):
        if (batch.scales[n] <= _MAX_SCALE) & (abs(batch.indices[n]) <= batch.max_symbols[n]):
            range_coder.encode_interval(state, buffer, batch.interval_edges[0, n], batch.interval_edges[1, n])
        else:  # The index needs bypass bits or the escape.
            encode_index(state, buffer, batch.indices[n], batch.means[n], batch.scales[n])


@compile_nonallocating
def decode_batch(states: Int64, buffers: UInt8, batch: Batch) -> None:
    """Read one index from each of up to BATCH_SIZE streams into `batch.indices`, exactly as `decode_index` would.

    `states` and `buffers` have a row for each stream.
    """
    stream_count = min(len(buffers), BATCH_SIZE)
    _compute_batch_mappings(batch, stream_count)
    for n in range(stream_count):
        batch.targets[n] = range_coder.peek_target(states[n])
    for n in range(stream_count):
        batch.symbols[n] = _estimate_symbol(
            batch.targets[n], batch.max_symbols[n], batch.slopes[n], batch.intercepts[n]
        )
    _compute_batch_intervals(batch, stream_count)
    for n in range(stream_count):
        start, stop = batch.interval_edges[0, n], batch.interval_edges[1, n]
        if (batch.scales[n] <= _MAX_SCALE) & (start <= batch.targets[n]) & (batch.targets[n] < stop):
            range_coder.consume_interval(states[n], buffers[n], start, stop)
            batch.indices[n] = batch.symbols[n]
        else:  # The estimate was wrong, or the index has bypass bits or the escape.
            batch.indices[n] = decode_index(states[n], buffers[n], batch.means[n], batch.scales[n])


@compile_inlined
def evaluate_normal_cdf(position: float) -> float:
    """Return Φ at a fractional `position` in the table: Φ((position − TABLE_CENTRE) / ENTRIES_PER_SIGMA)."""
    entry, fraction = _split_position(position)
    return _interpolate_cdf(entry, fraction)


@compile_inlined
def _split_position(position: float) -> tuple[np.int32, float]:
    """Clamp `position` to the table, and return its integer and fractional parts."""
    position = min(max(position, 0.0), 2.0 * TABLE_CENTRE)
    return np.int32(position), float(position - np.int32(position))  # The conversion to int32 has a SIMD instruction.


@compile_inlined
def _interpolate_cdf(entry: np.int32, fraction: float) -> float:
    low, high = _CDF[np.uint32(entry)], _CDF[np.uint32(entry) + np.uint64(1)]
    return float(low + fraction * (high - low))


@compile_inlined
def _compute_alphabet(mean: float, scale: float) -> tuple[int, int, float, float]:
    """Return (bypass_bit_count, max_symbol, slope, intercept) for a Gaussian."""
    bypass_bit_count = 0
    while scale > _MAX_SCALE and bypass_bit_count < _MAX_BYPASS_BITS:
        bypass_bit_count, scale = bypass_bit_count + 1, scale / 2
    mean_above_edge = ((1 << bypass_bit_count >> 1) + 0.5 + mean) / (1 << bypass_bit_count)
    max_symbol, slope, intercept = _compute_table_mapping(mean_above_edge, scale)
    return bypass_bit_count, max_symbol, slope, intercept


@compile_inlined
def _compute_table_mapping(mean_above_edge: float, scale: float) -> tuple[int, float, float]:
    """Return (max_symbol, slope, intercept).

    `mean_above_edge` is the distance from the lower edge of symbol 0 to the mean. Both arguments are in symbols.
    """
    scale = min(max(scale, _MIN_SCALE), _MAX_SCALE)
    slope = ENTRIES_PER_SIGMA / scale
    return int(np.int32(TABLE_RADIUS_SIGMAS * scale)) + 1, slope, TABLE_CENTRE - mean_above_edge * slope


@compile_inlined
def _estimate_symbol(target: int, max_symbol: int, slope: float, intercept: float) -> int:
    """Return the symbol whose interval contains `target`, or occasionally a nearby one."""
    symbol = np.int32(np.floor((_QUANTILE_POSITIONS[np.uint32(target >> _QUANTILE_SHIFT)] - intercept) / slope))
    return int(min(max(symbol, np.int32(-max_symbol)), np.int32(max_symbol)))


@compile_inlined
def _compute_interval_start(symbol: int, max_symbol: int, slope: float, intercept: float) -> int:
    return _convert_cdf_to_frequency(symbol, max_symbol, evaluate_normal_cdf(symbol * slope + intercept))


@compile_inlined
def _convert_cdf_to_frequency(symbol: int, max_symbol: int, cdf: float) -> int:
    """Return the cumulative frequency below `symbol`, given Φ at the lower edge of its cell.

    A frequency of 1 is reserved for each symbol and for the escape, so that no interval is empty.
    """
    return int(np.int32(cdf * np.int32(range_coder.TOTAL_FREQUENCY - 2 * max_symbol - 2))) + symbol + max_symbol


@compile_inlined
def _compute_batch_mappings(batch: Batch, index_count: int) -> None:
    for n in range(index_count):
        max_symbol, slope, intercept = _compute_table_mapping(0.5 + batch.means[n], batch.scales[n])
        batch.max_symbols[n], batch.slopes[n], batch.intercepts[n] = max_symbol, slope, intercept


@compile_inlined
def _compute_batch_intervals(batch: Batch, index_count: int) -> None:
    """Set `batch.interval_edges` to the start and stop of the interval of each of `batch.symbols`.

    The table lookups have a loop of their own, so that the first loop vectorises completely.
    """
    for n in range(index_count):
        for edge in range(2):
            position = np.int32(batch.symbols[n] + edge) * batch.slopes[n] + batch.intercepts[n]
            batch.entries[edge, n], batch.fractions[edge, n] = _split_position(position)
    for n in range(index_count):
        for edge in range(2):
            cdf, symbol = _interpolate_cdf(batch.entries[edge, n], batch.fractions[edge, n]), batch.symbols[n] + edge
            batch.interval_edges[edge, n] = _convert_cdf_to_frequency(symbol, batch.max_symbols[n], cdf)
