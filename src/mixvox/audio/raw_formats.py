"""Raw audio: files with no header, as telephone systems write them. The suffix or the user must give the format."""

from pathlib import PurePath
from typing import NamedTuple

from mixvox.errors import MixvoxError

TELEPHONE_SAMPLE_RATE = 8000

_PCM_FORMATS = "s8 u8 s16le s16be s24le s24be s32le s32be f32le f32be f64le"
# Each value of --raw-coding, with the name of FFmpeg's demuxer for it.
RAW_CODECS = {"ulaw": "mulaw"} | {name: name for name in f"alaw g722 gsm {_PCM_FORMATS}".split()}
_DEFAULT_SAMPLE_RATES = dict.fromkeys(("ulaw", "alaw", "gsm"), TELEPHONE_SAMPLE_RATE) | {"g722": 16000}
_FIXED_FORMAT_CODECS = "g722", "gsm"  # always mono, at the default sample rate


class RawFormat(NamedTuple):
    """The format to assume for a file if it has no header. A field is None where it is unknown.

    The fingerprints in .mxv files hash these values in this order, so neither the order nor a codec's name may change.
    """

    codec: str | None = None  # a key of RAW_CODECS
    sample_rate: int | None = None
    channels: int | None = None

    @classmethod
    def from_codec(cls, ffmpeg_codec: str, sample_rate: int, channels: int) -> RawFormat:
        """Return the raw format of a stream whose codec FFmpeg names `ffmpeg_codec`, such as "pcm_s16le"."""
        return cls(ffmpeg_codec.partition("_")[2].replace("mulaw", "ulaw"), sample_rate, channels)

    def select_demuxer(self) -> tuple[str, dict[str, str]]:
        """Return the name and the options of FFmpeg's demuxer. Raise `MixvoxError` if the format is incomplete."""
        sample_rate = self.sample_rate or _DEFAULT_SAMPLE_RATES.get(self.codec or "")
        if self.codec is None or sample_rate is None:
            raise MixvoxError(
                "the file has no header, so specify its format with --raw-coding, --raw-rate and --raw-channels, "
                "as in --raw-coding s16le --raw-rate 16000 --raw-channels 1"
            )
        channels = self.channels or 1
        if self.codec not in _FIXED_FORMAT_CODECS:
            return RAW_CODECS[self.codec], {"sample_rate": str(sample_rate), "ch_layout": f"{channels}C"}
        if (channels, sample_rate) != (1, required_rate := _DEFAULT_SAMPLE_RATES[self.codec]):
            raise MixvoxError(
                f"raw {self.codec} requires --raw-channels 1 and --raw-rate {required_rate}, "
                f"not {channels} and {sample_rate}"
            )
        return self.codec, {}


# Asterisk's "signed linear" files give their sample rate in the suffix, after ".sln".
_SLN_RATES = {"": 8000, "12": 12000, "16": 16000, "24": 24000, "32": 32000, "44": 44100, "48": 48000, "96": 96000}
_FORMATS_BY_SUFFIX = {
    **dict.fromkeys((".ulaw", ".ul", ".ulw", ".mulaw", ".pcmu"), RawFormat("ulaw")),
    **dict.fromkeys((".alaw", ".al", ".alw", ".pcma"), RawFormat("alaw")),
    **{f".sln{digits}": RawFormat("s16le", sample_rate) for digits, sample_rate in _SLN_RATES.items()},
    ".g722": RawFormat("g722"),
    ".gsm": RawFormat("gsm"),
    **dict.fromkeys((".pcm", ".raw"), RawFormat()),
}
# Visual Studio and Perl use the excluded suffixes for text files.
UNAMBIGUOUS_RAW_SUFFIXES = frozenset(_FORMATS_BY_SUFFIX) - {".sln", ".al", ".ul"}


def infer_raw_format(file_name: str | PurePath | None, overrides: RawFormat | None = None) -> RawFormat | None:
    """Return the raw format that the suffix of `file_name` implies, or None if it is not a raw format's suffix.

    The fields of `overrides` that are set replace those that the suffix implies.
    """
    implied = _FORMATS_BY_SUFFIX.get(PurePath(file_name or "").suffix.lower())
    if implied is None or overrides is None:
        return implied
    return RawFormat(
        overrides.codec or implied.codec,
        overrides.sample_rate or implied.sample_rate,
        overrides.channels or implied.channels,
    )
