"""An independent decoder for the `lossless` payload, which checks that docs/formats/lossless.md suffices.

It uses no code from the package, and keeps that page's symbols and literal constants.
"""

import bisect
import math
import struct
import zlib
from collections import defaultdict
from functools import reduce

import numpy as np
from reference_decoder import RangeDecoder

MAGNITUDES = {
    1: [(8 * m + 132) * 2**j - 132 for j in range(8) for m in range(16)],
    2: [(8 * m + 132) * 2**j if j else 16 * m + 8 for j in range(8) for m in range(16)],
}
LEVELS = {alphabet: sorted({*values, *(-value for value in values)}) for alphabet, values in MAGNITUDES.items()}


def split_varint(data):
    size = next(index for index, byte in enumerate(data) if byte < 128) + 1
    return sum((byte & 127) << 7 * index for index, byte in enumerate(data[:size])), data[size:]


def split_records(data):
    while data:
        label, data = split_varint(data)
        size, data = split_varint(data)
        yield label, data[:size]
        data = data[size:]


def decode_payload(payload):
    """Return the samples of a block, with shape (frames, channels)."""
    return np.concatenate([decode_slice(frame_count, body) for frame_count, body in split_records(payload)])


def decode_slice(frame_count, body):
    dtype, channels, integers = np.dtype(["<i2", "<i4", "<f4", "<f8"][body[0]]), [], {}
    for index, (mode, data) in enumerate(split_records(body[5:])):
        if mode == 0:
            channels.append(np.zeros(frame_count, dtype))
        elif mode == 1:
            channels.append(channels[data[0]])
        elif mode == 2:
            channels.append(np.frombuffer(data, dtype))
        else:
            channels.append(decode_predicted_channel(data, frame_count, dtype, index, integers))
    samples = np.stack(channels, axis=1)
    assert zlib.crc32(samples.tobytes()) == int.from_bytes(body[1:5], "little")
    return samples


def decode_predicted_channel(data, frame_count, dtype, index, integers):
    alphabet, exponent, precision, has_exceptions, distance, scale_bits = struct.unpack_from("<BhBBBB", data)
    decoder, y = RangeDecoder(data[7:], None), integers[index - distance] if distance else None
    integers[index] = x = read_integers(decoder, frame_count, LEVELS.get(alphabet), y, scale_bits)
    full_scale = 2 ** (8 * dtype.itemsize - 1) if dtype.kind == "i" else 1
    samples = np.zeros(frame_count, dtype)
    for t in np.flatnonzero(x):
        w = max(precision - abs(x[t]).bit_length(), 0)
        samples[t] = math.copysign((abs(x[t]) + decoder.read_bypass_bits(w) / 2**w) * 2.0**exponent, x[t]) * full_scale
    if has_exceptions:
        contexts, bits = defaultdict(lambda: [0, 0]), samples.view(f"<u{dtype.itemsize}")
        for t, kind in [(t, read_kind(decoder, contexts)) for t in range(frame_count) if not x[t]]:
            if kind == 1:
                bits[t] = 2 ** (8 * dtype.itemsize - 1)
            elif kind == 2:
                bits[t] = sum(decoder.read_bypass_bits(16) << 16 * word for word in range(dtype.itemsize // 2))
    return samples


def read_decision(decoder, counts):
    a = 2**24 * (2 * counts[0] + 1) // (2 * sum(counts) + 2)
    decision = int(decoder.peek_target() >= a)
    decoder.consume_interval(*((a, 2**24) if decision else (0, a)))
    counts[decision] += 1
    if sum(counts) == 1024:
        counts[:] = counts[0] // 2, counts[1] // 2
    return decision


def read_kind(decoder, contexts):
    k, m = 0, 1
    while k < 10 and read_decision(decoder, contexts[2**k]):
        k += 1
    for _ in range(k):
        m = 2 * m + read_decision(decoder, contexts[2**k + m])
    return -(m - 1) // 2 if m % 2 else m // 2


def compute_dot(a, b):
    s = reduce(np.add, (a * b).reshape(6, 4))
    return float((s[0] + s[2]) + (s[1] + s[3]))


def read_integers(decoder, frame_count, levels, y, scale_bits):
    x, padded_y = [0] * 24, [0] * 4 + (y or []) + [0] * 3
    w, g, P, gain = np.zeros(24), np.zeros(24), np.eye(24), 1.0
    fast = slow = 2.0**scale_bits
    for t in range(frame_count):
        z = np.array(padded_y[t : t + 8] + x[-16:] if y else x[-24:], float)
        p = compute_dot(w, z)
        p = p if abs(p) <= 2**32 else 0.0
        x.append(read_integer(decoder, levels, p, 0.625 * fast + 0.375 * slow))
        e = x[-1] - p
        fast += (abs(e) + 0.03125 - fast) / 8
        slow += (abs(e) + 0.03125 - slow) / 64
        P = P - np.outer(g, g)
        g = reduce(np.add, P * z[:, None])
        q = compute_dot(g, z)
        if not q >= 0:
            g, P = np.zeros(24), gain * np.eye(24)
            continue
        if q > 0:
            gain *= 1 - 1 / 160
        n = (fast + slow) / 2 + 0.25
        d = 1 / (q + gain * (n * n))
        w, g = w + g * (e * d), g * math.sqrt(d)
    return x[24:]


def read_integer(decoder, levels, p, s):
    N, k = len(levels) if levels else 1024, next(k for k in range(64) if s < 16 * 2**k)

    def compute_cumulative(c):
        if c in (0, N):
            return 2**24 if c else 0
        h = ((levels[c - 1] + levels[c]) / 2 if levels else math.floor(p) + (c - 512) * 2**k - 0.5) - p
        u = h / math.sqrt(10 * (s * s) + h * h)
        v = u * u
        return int((0.5 + u * (35 + v * (v * (21 - 5 * v) - 35)) / 32) * (2**24 - 2 * N)) + 2 * c

    c = bisect.bisect_right(range(N), decoder.peek_target(), key=compute_cumulative) - 1
    decoder.consume_interval(compute_cumulative(c), compute_cumulative(c + 1))
    if levels:
        return levels[c]
    if c in (0, 1023):
        c += decoder.read_escape_value() * (1 if c else -1)
    return math.floor(p) + (c - 512) * 2**k + decoder.read_bypass_bits(k)
