"""The type-length-value chunks in a version 2 header or footer, and the strings that chunks and tags contain.

Normative (bit-exact).
"""

from collections.abc import Iterable, Mapping
from enum import IntEnum

from mixvox.container.syntax.cursor import Cursor
from mixvox.entropy.varint import encode_varint
from mixvox.errors import DamagedError, MixvoxError

MAX_CHUNKS_BYTES = 1 << 20  # for all the chunks of one header or footer

# Each of these common strings is coded as its index, in one byte. The table cannot be extended or reordered, because
# any other string is coded as its length plus the size of the table.
WORDS = ("mono", "stereo", "constraint", "entropy", "resolution", "criterion", "ml", "cr-mdl")


class ChunkType(IntEnum):
    """An odd type is critical: a decoder that does not know it must reject the file. It skips an unknown even type."""

    MODEL = 1
    OPTIONS = 2
    TAGS = 3
    CHANNEL_LAYOUT = 4
    METADATA = 5
    FINGERPRINT = 6
    SOURCE = 8


_KNOWN_TYPES = frozenset(ChunkType)


def pack_chunks(bodies: Mapping[int, bytes]) -> bytes:
    """Return a chunk for each type in `bodies` whose body is not empty."""
    return b"".join(
        encode_varint(chunk_type) + encode_varint(len(body)) + body for chunk_type, body in bodies.items() if body
    )


def read_packed_chunks(cursor: Cursor) -> bytes:
    """Read a size and that many bytes of chunks. The caller must verify the CRC before it parses them."""
    if (byte_count := cursor.read_varint()) > MAX_CHUNKS_BYTES:
        raise DamagedError(f"the chunks take {byte_count:,} bytes, over the limit of {MAX_CHUNKS_BYTES >> 20} MiB")
    return cursor.read_bytes(byte_count)


def parse_chunks(data: bytes) -> dict[int, bytes]:
    """Return the body of each chunk, by type."""
    if not data:
        return {}
    cursor, bodies = Cursor.from_bytes(data), {}
    while cursor.offset < len(data):
        chunk_type = cursor.read_varint()
        if chunk_type % 2 and chunk_type not in _KNOWN_TYPES:
            raise MixvoxError(f"the file has a critical chunk of type {chunk_type}, which needs a newer mixvox")
        bodies[chunk_type] = cursor.read_bytes(cursor.read_varint())
    return bodies


def pack_text(text: str, words: tuple[str, ...] = WORDS) -> bytes:
    if text in words:
        return encode_varint(words.index(text))
    data = text.encode()
    return encode_varint(len(words) + len(data)) + data


def read_text(cursor: Cursor, words: tuple[str, ...] = WORDS) -> str:
    code = cursor.read_varint()
    return words[code] if code < len(words) else cursor.read_bytes(code - len(words)).decode(errors="replace")


def pack_texts(texts: Iterable[str]) -> bytes:
    return b"".join(map(pack_text, texts))


def parse_texts(data: bytes) -> list[str]:
    cursor, texts = Cursor.from_bytes(data), []
    while cursor.offset < len(data):
        texts.append(read_text(cursor))
    return texts


def pack_pairs(pairs: Iterable[tuple[str, str]]) -> bytes:
    """Return the texts of (name, value) pairs, which is how tags and codec options are stored."""
    return b"".join(map(pack_texts, pairs))


def parse_pairs(data: bytes) -> list[tuple[str, str]]:
    texts = parse_texts(data)
    if len(texts) % 2:
        raise DamagedError(f"a list of name-value pairs has an odd number of strings ({len(texts)})")
    return list(zip(texts[::2], texts[1::2], strict=True))
