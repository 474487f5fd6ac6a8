"""An independent decoder for a pair of channels in a single-block file, which follows docs/formats/stereo.md."""

import numpy as np


def read_field(data):
    """Remove one LEB128 integer from the start of the bytearray `data`, and return it."""
    byte = data.pop(0)
    return byte if byte < 128 else byte - 128 + 128 * read_field(data)


def decode_pair(decode_payload, first_data, second_payload, sample_count, coded_rate):
    """Return the (samples, 2) channels. `decode_payload` takes a payload of codec 5 and its sample count."""
    data = bytearray(first_data)
    if not (segment_count := read_field(data)):
        return np.stack(
            [decode_payload(payload, sample_count) for payload in (bytes(data), second_payload[1:])], axis=1
        )
    d = read_field(data) - coded_rate // 200
    peaks = [2 ** (8 - read_field(data) / 16) for _ in range(2)]
    starts = np.cumsum([read_field(data) + 1 for _ in range(segment_count - 1)])
    angles = np.array([np.pi * (read_field(data) - 256) / 512 for _ in range(segment_count)])

    m, s = (decode_payload(payload, sample_count + abs(d)) for payload in (bytes(data), second_payload))
    ticks = 50 * np.arange(len(m)) / coded_rate
    theta = angles[0] + np.clip(ticks[:, None] - starts + 0.5, 0, 1) @ np.diff(angles)
    x, y = m * np.cos(theta) - s * np.sin(theta), m * np.sin(theta) + s * np.cos(theta)
    x, y = np.clip(x, -peaks[0], peaks[0]), np.clip(y, -peaks[1], peaks[1])
    return np.stack([x[max(d, 0) :][:sample_count], y[max(-d, 0) :][:sample_count]], axis=1)
