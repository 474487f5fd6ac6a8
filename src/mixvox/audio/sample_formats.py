"""Sample formats of uncompressed and lossless audio, under the names that .mxv files store."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import av

_COMPANDED_FORMATS = {"pcm_mulaw": "ulaw", "pcm_alaw": "alaw"}
_LOSSY_DESPITE_FLAG = "dca", "adpcm_g722"  # decoders that FFmpeg may flag as lossless
_COOL_EDIT_FLOAT_CODECS = "pcm_f16le", "pcm_f24le"  # 32-bit floats whose full scale is that of 16 or 24 bits


def get_sample_format(decoder: av.AudioCodecContext) -> str | None:
    """Return "u8", "s8", "s16", "s24", "s32", "f32", "f64", "ulaw" or "alaw"; or None if the codec is lossy."""
    if decoder.name in _COMPANDED_FORMATS:
        return _COMPANDED_FORMATS[decoder.name]
    if not decoder.codec.lossless or decoder.format is None or decoder.name in _LOSSY_DESPITE_FLAG:
        return None
    if decoder.format.packed.name in ("flt", "dbl"):
        return f"f{decoder.format.bits}"
    match = re.match(r"pcm_[su](\d+)", decoder.name)
    bit_depth = int(match[1]) if match else decoder.bits_per_raw_sample or decoder.format.bits
    sample_size = (bit_depth + 7) // 8
    return "u8" if decoder.name == "pcm_u8" else f"s{min(8 * sample_size, 32)}"


def get_pcm_frame_size(codec: str, channels: int) -> int:
    """Return the size in bytes of one sample of every channel, or 0 if FFmpeg's `codec` is not linear PCM or G.711."""
    match = re.fullmatch(r"pcm_(?:[suf](\d+)(?:[lb]e)?|alaw|mulaw)", codec)
    if not match:
        return 0
    bit_depth = 32 if codec in _COOL_EDIT_FLOAT_CODECS else int(match[1] or 8)
    return bit_depth // 8 * channels
