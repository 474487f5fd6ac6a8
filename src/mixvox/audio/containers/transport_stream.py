"""MPEG transport streams (ISO/IEC 13818-1), in which a stream can start long after the bytes that FFmpeg probes."""

import numpy as np

from mixvox.audio.containers.base import MalformedError, ReadAt, UnstorableError

_PACKET_SIZE, _SYNC_BYTE, _PACKET_ID_MASK = 188, 0x47, 0x1FFF
_READ_BYTES = _PACKET_SIZE << 13
# The programme association table, the service description table, and null packets.
_RESERVED_PACKET_IDS = frozenset({0x0000, 0x0011, 0x1FFF})


def check_packet_ids(read: ReadAt, size: int, expected_ids: set[int]) -> None:
    """Raise `UnstorableError` unless every packet's identifier (PID) is reserved or is one of `expected_ids`."""
    for offset in range(0, size, _READ_BYTES):
        data = read(offset, min(_READ_BYTES, size - offset))
        packets = np.frombuffer(data, np.uint8, len(data) - len(data) % _PACKET_SIZE).reshape(-1, _PACKET_SIZE)
        if (packets[:, 0] != _SYNC_BYTE).any():
            raise MalformedError
        packet_ids = (packets[:, 1].astype(int) << 8 | packets[:, 2]) & _PACKET_ID_MASK
        if set(np.unique(packet_ids).tolist()) - expected_ids - _RESERVED_PACKET_IDS:
            raise UnstorableError("a stream that is not audio")
