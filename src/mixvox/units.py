"""Unit conversions and integer arithmetic. This module does not import NumPy, so that the commands start quickly."""

BYTES_PER_KILOBIT = 125  # bit rates are in kb/s, and a kilobit is 1000 bits


def ceil_div(numerator: int, denominator: int) -> int:
    """Return the quotient, rounded up. Unlike `math.ceil` of a float, this is exact for integers of any size."""
    return -(-numerator // denominator)


def bits_to_bytes(bit_count: int) -> int:
    """Return the number of bytes needed to store `bit_count` bits."""
    return ceil_div(bit_count, 8)


def bitrate_to_bytes(bitrate: float, seconds: float) -> float:
    """Return the number of bytes in `seconds` at `bitrate` kb/s."""
    return bitrate * BYTES_PER_KILOBIT * seconds


def bytes_to_bitrate(byte_count: float, seconds: float) -> float:
    """Return the bit rate in kb/s of `byte_count` bytes in `seconds`."""
    return byte_count / seconds / BYTES_PER_KILOBIT
