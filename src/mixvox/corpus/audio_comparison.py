"""Decides whether decoded audio is the same recording as a reference, in every half second of every channel.

The codec does not preserve the waveform of noise: hiss, fricatives and pauses may be decoded as different noise with a
similar spectrum. An SNR would reject those, so there are two measures for each analysis window:

    level     The difference in dB between the powers of each band. It detects silence or another recording.
    waveform  The decorrelation of the low-frequency bins that hold speech or a tone. It detects even a small delay.

`local_distortion` adds two measures on a shorter time scale, for DTMF tones and for quiet speech near a loud signal.
Each measure is divided by its limit to give a score, and a score above 1 means that the recordings differ.

Bins are classified by their *AM/GM ratio*: the arithmetic mean of a bin's power over time, divided by its geometric
mean. This is 1 for a stationary tone, about 1.8 for stationary noise, and higher for speech.
"""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import NamedTuple, Self

import numpy as np

from mixvox.arrays import Array, Float32
from mixvox.codecs.base import COHERENCE_OPTION
from mixvox.container.file_info import Info
from mixvox.corpus.coherence_comparison import CoherenceComparison
from mixvox.corpus.local_distortion import MAX_LOCAL_HZ, POWER_EPSILON, FramePairs, get_local_distortion

# A chunk consists of analysis windows, and a window of FFT frames, which do not overlap.
FRAME_SECONDS = 0.032
WINDOW_SECONDS = 0.5  # so that any altered second contains a complete window
WINDOWS_PER_CHUNK = 16

BAND_EDGES_HZ = 0, 300, 700, 1500, 3400, 7000  # the last band extends to the end of the compared range
COMPARED_BANDWIDTH_FRACTION = 0.85  # of the coded bandwidth; resampling filters attenuate the remainder
MAX_BAND_EDGE_FRACTION = 0.8  # of the compared range; a higher edge is dropped, so that the last band is not narrow

# The limit of each measure, before it is multiplied by `Tolerance.limit_scale`.
LEVEL_LIMIT_DB = 8
WAVEFORM_LIMIT = 0.6
VOICE_LIMIT = 0.75
DTMF_LIMIT = 0.65
DTMF_SCALE_EXPONENT = 3  # DTMF_LIMIT is scaled by this power, because low rates also move the spectral peaks of speech

# `limit_scale` as a piecewise linear function of the quality, or of the kb/s of one channel: (settings, scales).
SCALE_BY_QUALITY = (0, 2, 5), (1.4, 1, 0.7)
SCALE_BY_BITRATE = (3, 6, 16), (1.6, 1, 0.7)
SCALE_BY_PAPER_CODEC_BITRATE = (4, 12), (1.6, 1)

# A *floor* is a power that is added to both signals, so that differences far below it have little effect on a measure.
# These two are fractions of the window's power.
BAND_FLOOR_FRACTION = 0.05
WAVEFORM_FLOOR_FRACTION = 0.04
# The range floor is this far below the loudest window of the current and the previous chunk.
DYNAMIC_RANGE_DB = 65
REDUCED_DYNAMIC_RANGE_DB = 35
REDUCED_RANGE_CODECS = "ar-klt", "mlt"  # these decode quiet signals as silence
WAVEFORM_FLOOR_GAIN = 100  # the codec preserves a waveform only from 20 dB above the range floor
VOICE_FLOOR_GAIN = 0.1  # voiced speech is compared down to 10 dB below the range floor
DTMF_FLOOR_FRACTION = 1e-3  # a DTMF tone is compared down to 30 dB below the loudest adjacent window
OUT_OF_BAND_LEAKAGE = 0.25  # the fraction of the power above the compared range that coding may spread into it
ROUNDING_NOISE_POWER = 2.0**-32  # a few times the noise of rounding to 16 bits
# The maximum power of a tone's coding error, as a fraction of the tone's power.
FINE_TONE_ERROR = 3e-5  # if `limit_scale` is below 1
COARSE_TONE_ERROR = 0.05

WAVEFORM_RANGE_HZ = 130, 1500
MAX_HUM_HZ = 400  # a lower stationary tone may be hum, which in a pause is coded only as a peak in the noise spectrum
MAX_TONE_AM_GM_RATIO = 1.05
MIN_NONSTATIONARY_AM_GM_RATIO = 1.15  # a bin with a lower ratio holds a stationary tone or its leakage
MIN_SPEECH_AM_GM_RATIO = 2.6
MIN_SPEECH_BIN_FRACTION = 0.25  # noise exceeds MIN_SPEECH_AM_GM_RATIO in a few bins, but never in this fraction of them
MIN_TONE_PROMINENCE = 15  # a tone's power divided by the geometric mean power of its group of bins
BINS_PER_GROUP = 8


class AudioStream(NamedTuple):
    """A recording that is read incrementally."""

    sample_rate: int
    channels: int
    chunks: Iterable[Float32]  # each of shape (samples, channels), of any length


class DistortionScore(NamedTuple):
    """The highest score of any window, and its position."""

    score: float = 0  # infinite if the length, the sample rate or the channel count differs
    seconds: float = 0  # the start of the window
    channel: int = 0
    difference: str | None = None  # a description for the user, if `score` is above 1


class Tolerance(NamedTuple):
    """The losses that are expected of a codec, and so are not counted as differences."""

    bandwidth_hz: float
    dynamic_range_db: float
    limit_scale: float  # multiplies the limit of every measure
    noise_power: float = ROUNDING_NOISE_POWER  # of added noise, relative to full scale
    keeps_coherence: bool = False  # between the channels of a microphone array

    @classmethod
    def from_info(cls, info: Info) -> Self:
        """Return the tolerance for a .mxv file. It is stricter for a higher quality or bit rate."""
        limit_scale = 1.0
        if "quality" in info.settings:
            limit_scale = float(np.interp(info.settings["quality"], *SCALE_BY_QUALITY))
        elif "bitrate" in info.settings:
            curve = SCALE_BY_BITRATE if info.codec == "adaptive" else SCALE_BY_PAPER_CODEC_BITRATE
            limit_scale = float(np.interp(info.settings["bitrate"] / info.channels, *curve))
        dynamic_range_db = REDUCED_DYNAMIC_RANGE_DB if info.codec in REDUCED_RANGE_CODECS else DYNAMIC_RANGE_DB
        return cls(info.bandwidth, dynamic_range_db, limit_scale, keeps_coherence=COHERENCE_OPTION in info.settings)


def compare_audio(reference: AudioStream, decoded: AudioStream, tolerance: Tolerance) -> DistortionScore:
    """Return the highest distortion of `decoded`, the audio of a .mxv file, relative to `reference`."""
    sample_rate, channel_count = reference.sample_rate, reference.channels
    if (decoded.sample_rate, decoded.channels) != (sample_rate, channel_count):
        formats = [f"rate={stream.sample_rate}, channels={stream.channels}" for stream in (reference, decoded)]
        difference = f"the audio file has {formats[0]}, and the .mxv file decodes to {formats[1]}"
        return DistortionScore(np.inf, difference=f"its sample rate or channel count differs: {difference}")

    scorer, worst, chunk_start = _WindowScorer(sample_rate, tolerance), DistortionScore(), 0
    coherence = CoherenceComparison(sample_rate, channel_count) if tolerance.keeps_coherence else None
    chunk_length = WINDOWS_PER_CHUNK * scorer.window_length
    streams = (_rechunk_samples(stream.chunks, chunk_length) for stream in (reference, decoded))
    for reference_chunk, decoded_chunk in zip_longest(*streams, fillvalue=np.empty((0, channel_count), np.float32)):
        sample_count = min(len(reference_chunk), len(decoded_chunk))
        if len(reference_chunk) != len(decoded_chunk):
            return DistortionScore(np.inf, (chunk_start + sample_count) / sample_rate, 0, "its length differs")
        scores = scorer.compute_scores(reference_chunk, decoded_chunk).max(axis=0)
        channel, window = map(int, np.unravel_index(scores.argmax(), scores.shape))
        if scores[channel, window] > worst.score:
            window_start = chunk_start + scorer.list_window_starts(sample_count)[window]
            worst = DistortionScore(float(scores[channel, window]), window_start / sample_rate, channel)
        if coherence:
            coherence.add_chunks(reference_chunk, decoded_chunk)
        chunk_start += sample_count
    if worst.score <= 1 and coherence and (loss := coherence.find_difference()):
        score, channel, description = loss
        return DistortionScore(score, 0, channel, description)
    if worst.score <= 1:
        return worst
    position = f"{worst.seconds:.1f} s" + (f" in channel {worst.channel + 1}" if channel_count > 1 else "")
    return worst._replace(difference=f"its sound differs at {position}")


def _rechunk_samples(chunks: Iterable[Float32], chunk_length: int) -> Iterator[Float32]:
    """Yield the same samples in chunks of `chunk_length`. The remainder, too short to analyse, joins the last chunk."""
    buffered: list[Float32] = []
    buffered_length = 0
    for chunk in chunks:
        buffered.append(chunk)
        buffered_length += len(chunk)
        if buffered_length >= 2 * chunk_length:
            samples = np.concatenate(buffered)
            ready_count = buffered_length // chunk_length - 1
            ready_length = ready_count * chunk_length
            yield from np.split(samples[:ready_length], ready_count)
            buffered, buffered_length = [samples[ready_length:]], buffered_length - ready_length
    if buffered_length:
        yield np.concatenate(buffered)


class _WindowScorer:
    """Scores consecutive chunks of two recordings. A "signals" axis has the reference, then the decoded audio."""

    def __init__(self, sample_rate: int, tolerance: Tolerance) -> None:
        # The frame length is 4 to 8 times a power of two, for which the FFT is fast.
        power_of_two = 1 << int(np.log2(FRAME_SECONDS * sample_rate / 4))
        self._frame_length = power_of_two * round(FRAME_SECONDS * sample_rate / power_of_two)
        self.window_length = self._frame_length * int(WINDOW_SECONDS * sample_rate / self._frame_length)
        # The taper is normalised so that the powers of a frame's bins sum to the signal's mean square.
        taper = np.hanning(self._frame_length + 2)[1:-1]
        self._taper = (taper * np.sqrt(2 / np.sum(taper**2))).astype(np.float32)

        frequencies_hz = np.fft.rfftfreq(self._frame_length, 1 / sample_rate)
        bin_count = int(np.searchsorted(frequencies_hz, COMPARED_BANDWIDTH_FRACTION * tolerance.bandwidth_hz))
        edge_bins = np.searchsorted(frequencies_hz, BAND_EDGES_HZ)
        # The appended band holds all bins above the compared range.
        self._band_starts = np.append(edge_bins[edge_bins < MAX_BAND_EDGE_FRACTION * bin_count], bin_count)
        start_bin, stop_bin = np.searchsorted(frequencies_hz[:bin_count], WAVEFORM_RANGE_HZ)
        self._waveform_bins = slice(start_bin, stop_bin - (stop_bin - start_bin) % BINS_PER_GROUP)
        self._may_be_hum = frequencies_hz[self._waveform_bins] < MAX_HUM_HZ
        self._local_bin_count = int(np.searchsorted(frequencies_hz[:bin_count], MAX_LOCAL_HZ))
        self._local_distortion = get_local_distortion(sample_rate, self._frame_length, self._local_bin_count)

        self._range_floor_fraction = 10 ** (-tolerance.dynamic_range_db / 10)
        self._noise_power, self._limit_scale = tolerance.noise_power, tolerance.limit_scale
        self._previous_max_power = 0.0  # of the windows of the previous chunk

    def list_window_starts(self, chunk_length: int) -> list[int]:
        """Return the sample index of each window of a chunk. The last may overlap the previous one."""
        last_start = chunk_length - self.window_length
        return [*range(0, last_start, self.window_length), max(0, last_start)]

    def compute_scores(self, reference: Float32, decoded: Float32) -> Float32:
        """Return scores of shape (measures, channels, windows) for the next two chunks of shape (samples, channels)."""
        if len(reference) < self._frame_length:  # too short to have a spectrum
            return np.zeros((1, reference.shape[1], 1), np.float32)
        full_spectra = self._compute_spectra(reference), self._compute_spectra(decoded)
        all_band_powers = np.stack([self._compute_band_powers(spectra) for spectra in full_spectra])
        band_powers = all_band_powers[..., :-1]  # (signals, channels, windows, bands)
        in_band_powers = band_powers.sum(axis=-1)
        out_of_band_power = all_band_powers[..., -1].max(axis=0)
        window_power = in_band_powers.max(axis=0) + out_of_band_power  # (channels, windows), of the louder signal
        max_power = float(window_power.max())
        range_floor = self._range_floor_fraction * max(self._previous_max_power, max_power)
        self._previous_max_power = max_power

        level_floor = range_floor + self._noise_power + OUT_OF_BAND_LEAKAGE * out_of_band_power
        band_floor = BAND_FLOOR_FRACTION * window_power + level_floor
        band_error_db = _compute_difference_db(band_powers + band_floor[..., None]).max(axis=-1)
        level_error_db = np.maximum(band_error_db, _compute_difference_db(in_band_powers + level_floor))

        # These have the shape (signals, channels, windows, frames, bins).
        spectra = np.stack([spectra[..., : self._local_bin_count] for spectra in full_spectra])
        powers = np.square(np.abs(spectra))
        # These are means over the frames of each window of the reference.
        mean_log_powers = np.log(powers[0] + POWER_EPSILON).mean(axis=-2, keepdims=True)
        am_gm_ratios = powers[0].mean(axis=-2, keepdims=True) / np.exp(mean_log_powers)
        waveform_floor = WAVEFORM_FLOOR_FRACTION * window_power + self._compute_min_waveform_power(range_floor)
        waveform_error = self._compute_decorrelation(spectra, powers, mean_log_powers, am_gm_ratios, waveform_floor)

        # The local measures span the boundaries of windows, so they take the chunk's frames as one sequence.
        signal_count, channel_count, _, frames_per_window, bin_count = powers.shape
        frame_offsets = self._frame_length * np.arange(frames_per_window)
        frame_starts = np.add.outer(self.list_window_starts(len(reference)), frame_offsets).ravel()
        shape = signal_count, channel_count, -1, bin_count
        frames = FramePairs((reference, decoded), frame_starts, spectra.reshape(shape), powers.reshape(shape))
        voice_error, dtmf_error = self._compute_local_errors(frames, am_gm_ratios[:, :, 0], window_power, range_floor)

        return np.stack(
            [
                level_error_db / LEVEL_LIMIT_DB / self._limit_scale,
                waveform_error / WAVEFORM_LIMIT / self._limit_scale,
                voice_error / VOICE_LIMIT / self._limit_scale,
                dtmf_error / DTMF_LIMIT / self._limit_scale**DTMF_SCALE_EXPONENT,
            ]
        )

    def _compute_spectra(self, samples: Float32) -> Array:
        """Return the complex spectra of a chunk, with shape (channels, windows, frames, bins)."""
        if len(samples) < self.window_length:
            samples = np.pad(samples, [(0, -len(samples) % self._frame_length), (0, 0)], "reflect")
        starts = self.list_window_starts(len(samples))
        windows = np.array([[channel[start : start + self.window_length] for start in starts] for channel in samples.T])
        windows.clip(-1, 1, out=windows)  # as the samples of an integer file are
        frames = windows.reshape(*windows.shape[:2], -1, self._frame_length)
        # This removes each frame's mean. A matrix product computes it several times faster than `mean` does.
        frames -= frames @ np.full((self._frame_length, 1), 1 / self._frame_length, np.float32)
        frames *= self._taper
        return np.fft.rfft(frames, norm="ortho")  # without normalisation, NumPy would compute in double precision

    def _compute_band_powers(self, spectra: Array) -> Float32:
        """Return the mean power of each band over each window, with shape (channels, windows, bands)."""
        components = spectra.view(np.float32)  # interleaved real and imaginary parts
        mean_squares = np.einsum("...fk,...fk->...k", components, components) / components.shape[-2]
        return np.asarray(np.add.reduceat(mean_squares, 2 * self._band_starts, axis=-1))

    def _compute_min_waveform_power(self, range_floor: float) -> np.float32:
        """Return the power below which the codec is not expected to preserve a waveform."""
        return np.float32(WAVEFORM_FLOOR_GAIN * range_floor + self._noise_power)

    def _compute_decorrelation(
        self, spectra: Array, powers: Float32, mean_log_powers: Float32, am_gm_ratios: Float32, floor: Float32
    ) -> Float32:
        """Return the waveform error of each window, with shape (channels, windows).

        It is 0 for identical waveforms and 1 for uncorrelated ones. Only bins of speech and of tones are compared, and
        the error tends to 0 as their power falls below `floor`.
        """
        (reference, decoded), powers, mean_log_powers, am_gm_ratios = (
            array[..., self._waveform_bins] for array in (spectra, powers, mean_log_powers, am_gm_ratios)
        )
        groups = mean_log_powers.reshape(*mean_log_powers.shape[:-1], -1, BINS_PER_GROUP)
        group_log_powers = groups.mean(axis=-1).repeat(BINS_PER_GROUP, axis=-1)
        is_peak = mean_log_powers > group_log_powers + np.log(MIN_TONE_PROMINENCE)
        is_tone = is_peak & (am_gm_ratios < MAX_TONE_AM_GM_RATIO) & ~self._may_be_hum
        is_modulated = am_gm_ratios > MIN_SPEECH_AM_GM_RATIO
        is_speech = is_modulated & (is_modulated.mean(axis=-1, keepdims=True) > MIN_SPEECH_BIN_FRACTION)
        is_compared = (is_tone | is_speech)[..., 0, :]
        cross_power, reference_power, decoded_power = (
            np.vecdot(array.mean(axis=-2), is_compared) for array in ((reference * decoded.conj()).real, *powers)
        )
        mean_power = (reference_power + decoded_power) / 2
        return np.asarray((mean_power - cross_power) / (mean_power + floor))

    def _compute_local_errors(
        self, frames: FramePairs, am_gm_ratios: Float32, window_power: Float32, range_floor: float
    ) -> tuple[Float32, Float32]:
        """Return the highest voice error and the highest DTMF error of the frames of each window.

        Both results and `window_power` have the shape (channels, windows), and `am_gm_ratios` has an axis of bins too.
        """
        adjacent_max_power = window_power.copy()  # of each window and its two neighbours
        np.maximum(adjacent_max_power[:, 1:], window_power[:, :-1], out=adjacent_max_power[:, 1:])
        np.maximum(adjacent_max_power[:, :-1], window_power[:, 1:], out=adjacent_max_power[:, :-1])
        frames_per_window = len(frames.starts) // window_power.shape[1]
        bin_weights, tone_error_powers, dtmf_floors = (
            window_values.repeat(frames_per_window, axis=1)
            for window_values in (
                (am_gm_ratios > MIN_NONSTATIONARY_AM_GM_RATIO).astype(np.float32),
                (FINE_TONE_ERROR if self._limit_scale < 1 else COARSE_TONE_ERROR) * window_power,
                DTMF_FLOOR_FRACTION * adjacent_max_power + self._compute_min_waveform_power(range_floor),
            )
        )
        voice_floor = VOICE_FLOOR_GAIN * range_floor + self._noise_power
        voice_errors = self._local_distortion.compute_voice_errors(frames, bin_weights, tone_error_powers, voice_floor)
        dtmf_errors = self._local_distortion.compute_dtmf_errors(frames, dtmf_floors)
        shape = *window_power.shape, frames_per_window
        return voice_errors.reshape(shape).max(axis=-1), dtmf_errors.reshape(shape).max(axis=-1)


def _compute_difference_db(powers: Float32) -> Float32:
    """Return the absolute difference in dB between `powers[0]` and `powers[1]`."""
    return np.asarray(np.abs(10 * np.log10(powers[0] / powers[1])))
