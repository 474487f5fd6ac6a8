"""Detection of non-audio files from their first bytes, regardless of their names and of any audio embedded in them."""

import re
from contextlib import suppress

ARCHIVE_SIGNATURE = re.compile(rb"PK\x03\x04|.{257}ustar", re.DOTALL)  # ZIP and tar
_SIGNATURES = (
    ARCHIVE_SIGNATURE.pattern,
    # gzip, bzip2, xz, Zstandard, LZ4, 7-Zip and RAR
    rb"\x1f\x8b\x08[\0-\x1f]|BZh[1-9]1AY|\xfd7zXZ\0|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|7z\xbc\xaf|Rar!\x1a",
    # Parquet, Arrow, Avro, SQLite, HDF5, NumPy, MATLAB, pickle protocols 4 and 5, and safetensors
    rb"PAR1|ARROW1|Obj\x01|SQLite format|\x89HDF|\x93NUMPY|MATLAB \d|\x80[\x04\x05]\x95|.{8}\{\"[ -~]{8}",
    # JPEG, PNG, GIF and TIFF
    rb"\xff\xd8\xff[\xdb\xe0-\xef]\0|\xff\xd8\xff\xe1..Exif|\x89PNG|GIF8[79]a|II[*U]\0\x08\0|MM\0\*\0\0",
    # Pickle protocols 2 and 3, and BMP
    rb"\x80[\x02\x03](?:[\]}]q\0|c[a-z_]{4}|\([BCX])|BM....\0\0\0\0..\0\0[\x0c-\x7c]\0\0\0",
    # Other RIFF and ISO media files, PDF, OLE documents, ELF, and Clang's .pcm modules
    rb"RIFF....[ -~]{4}|\0\0\0.ftyp|%PDF|\xd0\xcf\x11\xe0|\x7fELF|CPCH",
    # macOS's ._ files, .DS_Store and binary property lists
    rb"\0\x05\x16[\0\x07]\0[\x01\x02]|\0\0\0\x01Bud1|bplist0",
)
_NON_AUDIO_SIGNATURE = re.compile(b"|".join(_SIGNATURES), re.DOTALL)
_CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x19\x1c-\x1f\x7f]")
_WIDE_ENCODINGS = "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"
_BYTE_ORDER_MARK = "\ufeff"
_MAX_CHARACTER_BYTES = 4
# Text in a Latin alphabet has a space in every 20 bytes or fewer, and under one byte in 4 outside ASCII.
_MAX_BYTES_PER_SPACE, _MIN_BYTES_PER_NON_ASCII = 20, 4
_MAX_SILENCE_CODES, _MIN_BYTES_PER_SILENCE_CODE = 16, 16
_ALAW_INVERTED_BITS = 0x55


def is_non_audio(head: bytes) -> bool:
    """Return whether `head`, the first bytes of a file, is text or has a non-audio signature.

    The RIFF and ISO media signatures also match WAV and MP4, so callers test for audio signatures first.
    """
    return bool(head) and (bool(_NON_AUDIO_SIGNATURE.match(head)) or _is_text(head))


def _is_text(head: bytes) -> bool:
    """Return whether `head` is text in any common encoding, as opposed to raw audio."""
    # G.711 contains the codes of spaces and newlines only among loud samples, where it contains control bytes too.
    if (data := head.removesuffix(b"\0")) and not _CONTROL_BYTE.search(data):
        if b"\n" in data or b"\r" in data or _is_latin_text(data):
            return True
        if _decode_prefix(data, "utf-8") is not None:
            return not _is_g711_silence(data)
    return any(_is_wide_text(_decode_prefix(head, encoding) or "") for encoding in _WIDE_ENCODINGS)


def _is_latin_text(data: bytes) -> bool:
    has_spaces = _MAX_BYTES_PER_SPACE * data.count(b" ") > len(data)
    return has_spaces and _MIN_BYTES_PER_NON_ASCII * sum(byte > 127 for byte in data) < len(data)


def _is_wide_text(text: str) -> bool:
    """Return whether `text`, decoded as UTF-16 or UTF-32, is printable and has a byte order mark or white space."""
    body = text.removeprefix(_BYTE_ORDER_MARK)
    has_byte_order_mark = body != text and len(set(body)) > 2  # Near-silent PCM can also start with those bytes.
    if not (has_byte_order_mark or re.search("[ \n]", body)):
        return False
    visible_characters = "".join(body.split())
    return bool(visible_characters) and visible_characters.isprintable()


def _is_g711_silence(codes: bytes) -> bool:
    """Return whether `codes` has only a few adjacent values. G.711 silence with a DC offset looks like such letters."""
    distinct_codes = set(codes)
    if len(distinct_codes) > min(_MAX_SILENCE_CODES, len(codes) // _MIN_BYTES_PER_SILENCE_CODE):
        return False
    alaw_codes = {code ^ _ALAW_INVERTED_BITS for code in distinct_codes}
    return min(max(values) - min(values) for values in (distinct_codes, alaw_codes)) < 2 * len(distinct_codes)


def _decode_prefix(head: bytes, encoding: str) -> str | None:
    """Return `head` as text without any incomplete last character, or None if it is not valid in `encoding`."""
    for dropped_count in range(min(_MAX_CHARACTER_BYTES, len(head))):
        with suppress(UnicodeDecodeError):
            return head[: len(head) - dropped_count].decode(encoding)
    return None
