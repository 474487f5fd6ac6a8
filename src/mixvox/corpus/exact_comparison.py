"""Decides whether decoded audio has exactly the samples of a reference, as the lossless codec promises."""

from collections.abc import Iterable, Iterator

import numpy as np

from mixvox.arrays import Array
from mixvox.corpus.audio_comparison import AudioStream, DistortionScore
from mixvox.dsp.pcm import convert_samples


def compare_exactly(reference: AudioStream, decoded: AudioStream) -> DistortionScore:
    """Return a score of 0 if the streams are identical, or else an infinite one at their first difference."""
    sample_rate, channel_count = reference.sample_rate, reference.channels
    if (decoded.sample_rate, decoded.channels) != (sample_rate, channel_count):
        return DistortionScore(np.inf, difference="its sample rate or channel count differs")
    start_frame = 0
    for expected, actual in _align_chunks(reference.chunks, decoded.chunks):
        if expected is None or actual is None:
            return DistortionScore(np.inf, start_frame / sample_rate, 0, "its length differs")
        if expected.dtype != actual.dtype:
            expected, actual = (convert_samples(chunk, np.dtype(np.float64)) for chunk in (expected, actual))
        bits_dtype = f"u{expected.itemsize}"  # so that −0 differs from 0, and a NaN equals only itself
        if (is_different := expected.view(bits_dtype) != actual.view(bits_dtype)).any():
            frame, channel = divmod(int(is_different.argmax()), channel_count)
            frame += start_frame
            difference = f"its samples differ at frame {frame:,} ({frame / sample_rate:.1f} s) in channel {channel + 1}"
            return DistortionScore(np.inf, frame / sample_rate, channel, difference)
        start_frame += len(expected)
    return DistortionScore()


def _align_chunks(first: Iterable[Array], second: Iterable[Array]) -> Iterator[tuple[Array | None, Array | None]]:
    """Yield pairs of chunks of equal length. If one stream is shorter, the last pair has None for it."""
    streams = filter(len, first), filter(len, second)
    left, right = (next(stream, None) for stream in streams)
    while left is not None and right is not None:
        frame_count = min(len(left), len(right))
        yield left[:frame_count], right[:frame_count]
        left, right = (
            chunk[frame_count:] if len(chunk) > frame_count else next(stream, None)
            for chunk, stream in zip((left, right), streams, strict=True)
        )
    if left is not None or right is not None:
        yield left, right
