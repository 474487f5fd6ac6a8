"""The output formats of `mixvox decode`. They are apart from `writing` so that listing them does not import PyAV."""

from typing import NamedTuple

from mixvox.audio.raw_formats import TELEPHONE_SAMPLE_RATE


class OutputFormat(NamedTuple):
    suffix: str
    muxer: str  # FFmpeg's name
    encoder: str | None  # FFmpeg's name, or None for linear PCM
    max_channels: int = 32
    # A lossy encoder's b/s per channel at sample rates up to 24 kHz. It adds little distortion to mixvox's own.
    bitrate: int = 0
    default_sample_rate: int | None = None  # None keeps the stored sample rate

    @property
    def has_bit_depth(self) -> bool:
        """Whether the user can choose the number of bits per sample."""
        return self.encoder in (None, "flac")


ORIGINAL_FORMAT = "original"  # the format name that selects the format of the file that was encoded
OUTPUT_FORMATS = {
    "wav": OutputFormat(".wav", "wav", None),
    "flac": OutputFormat(".flac", "flac", "flac", max_channels=8),
    "opus": OutputFormat(".opus", "opus", "libopus", max_channels=8, bitrate=32_000),
    "mp3": OutputFormat(".mp3", "mp3", "libmp3lame", max_channels=2, bitrate=48_000),
    "m4a": OutputFormat(".m4a", "mp4", "aac", max_channels=8, bitrate=48_000),
    "m4b": OutputFormat(".m4b", "mp4", "aac", max_channels=8, bitrate=48_000),
    "ulaw": OutputFormat(".wav", "wav", "pcm_mulaw", default_sample_rate=TELEPHONE_SAMPLE_RATE),
    "alaw": OutputFormat(".wav", "wav", "pcm_alaw", default_sample_rate=TELEPHONE_SAMPLE_RATE),
}
