"""The range coder on arbitrary intervals, its escape code, and its report of a buffer overflow."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mixvox.entropy import range_coder
from mixvox.entropy.range_coder import TOTAL_FREQUENCY

INTERVALS = st.builds(
    lambda start, frequency: (start, min(start + frequency, TOTAL_FREQUENCY)),
    st.integers(0, TOTAL_FREQUENCY - 1),
    st.integers(1, TOTAL_FREQUENCY),
)


def encode_intervals(intervals, buffer_size=4096):
    """Return the encoder's buffer, and the size of the stream in bytes."""
    state, buffer = range_coder.start_encoder(), np.empty(buffer_size, np.uint8)
    for start, stop in intervals:
        range_coder.encode_interval(state, buffer, start, stop)
    return buffer, range_coder.finish_encoder(state, buffer)


@settings(deadline=None, derandomize=True, max_examples=300)
@given(st.lists(INTERVALS, max_size=200))
def test_symbols_round_trip_within_their_information_content(intervals):
    buffer, size = encode_intervals(intervals)
    assert 8 * size <= sum(np.log2(TOTAL_FREQUENCY / (stop - start)) for start, stop in intervals) + 9
    stream = buffer[:size].copy()
    state = range_coder.start_decoder(stream)
    for start, stop in intervals:
        assert start <= range_coder.peek_target(state) < stop
        assert not range_coder.is_target_below(state, start)
        range_coder.consume_interval(state, stream, start, stop)


@pytest.mark.parametrize("value", [0, 1, 2, 255, 65535, 10**6, 2**62 - 1])
def test_escape_code_round_trips_any_value(value):
    state, buffer = range_coder.start_encoder(), np.empty(64, np.uint8)
    range_coder.encode_escape(state, buffer, value)
    stream = buffer[: range_coder.finish_encoder(state, buffer)].copy()
    assert range_coder.decode_escape(range_coder.start_decoder(stream), stream) == value


def test_size_exceeds_buffer_size_when_buffer_overflows():
    _, size = encode_intervals([(5, 6)] * 10, buffer_size=8)
    assert size > 8
