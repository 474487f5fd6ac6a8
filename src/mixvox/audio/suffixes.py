"""The file name suffixes that indicate audio.

Normative (bit-exact) in `MXV_MAGIC`.
"""

from pathlib import PurePath

from mixvox.audio.raw_formats import UNAMBIGUOUS_RAW_SUFFIXES

MXV_MAGIC = b"MXV"  # the first bytes of every .mxv file, which the format specifies
MXV_SUFFIXES = frozenset({".mxv"})

# Where output names collide, files with these suffixes have priority. A change would rename existing archives' files.
_COMMON_AUDIO = (
    "3gp aac ac3 aif aifc aiff amr ape au avi awb bwf caf flac gsm m4a m4b mka mkv mov mp2 mp3 mp4 nist oga ogg opus "
    "rf64 snd sph spx w64 wav wave webm wma wv"
)
_RARE_AUDIO = (
    "3ga adpcm adts aea ds2 dsf dss dts dvf eac3 f32 g723 g726 g729 ilbc m2ts m4p m4r mp1 mpc mpga msv qcp qta ra s16 "
    "s24 s32 s8 shn silk tak tta u8 voc vox weba wv1 wv2"
)
AUDIO_SUFFIXES = frozenset(f".{suffix}" for suffix in _COMMON_AUDIO.split())
# A file with one of these suffixes is expected to be audio, so it is an error if it cannot be read.
ALL_AUDIO_SUFFIXES = AUDIO_SUFFIXES | {f".{suffix}" for suffix in _RARE_AUDIO.split()} | UNAMBIGUOUS_RAW_SUFFIXES
# Broadcast and tape formats. A capture can start in mid-packet, and mixvox does not know all their signatures.
STREAM_SUFFIXES = frozenset({".dv", ".mpeg", ".mpg", ".mts", ".mxf", ".nut", ".rm", ".ts", ".vob", ".wtv"})
# Elementary streams, which are a sequence of codec frames with no container.
FRAME_SUFFIXES = frozenset({".aac", ".adts", ".mp1", ".mp2", ".mp3", ".mpga"})


def has_suffix(file_name: str | PurePath, suffixes: frozenset[str]) -> bool:
    """Return whether `file_name` ends in one of `suffixes`, in any letter case, and is not a hidden file's.

    Hidden files are classified by content alone, because the ._a.wav that macOS writes beside a.wav is not audio.
    """
    path = PurePath(file_name)
    return path.suffix.lower() in suffixes and not path.name.startswith(".")
