"""Random training clips: augmented speech, with some inactive segments and some non-speech signals.

The order of the random draws determines the training data for a seed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.signal
import soxr
import torch
from numpy.random import Generator
from torch import Tensor

from mixvox.arrays import Array, Float32, Float64
from mixvox.codecs.adaptive.bitstream.harmonics import compute_comb, compute_detuning
from mixvox.codecs.adaptive.bitstream.rate_parameter import (
    MAX_RATE_CONDITIONING,
    MIN_RATE_CONDITIONING,
    compute_operating_point,
)
from mixvox.codecs.adaptive.encoder.features import compute_features
from mixvox.codecs.adaptive.encoder.reference_level import measure_speech_rms
from mixvox.codecs.adaptive.spec import BIN_COUNT, LAG_BITS, MIN_LAG, SAMPLE_RATE, SLICE_FRAMES
from mixvox.dsp.mdct import compute_signal_mdct, compute_signal_mdst_magnitude
from mixvox.kernels.integer_layers import Q8_ONE
from mixvox.training.adaptive import augmentation, background_sounds
from mixvox.training.adaptive.augmentation import CLIP_LENGTH, FREQUENCIES_HZ, apply_filter, match_rms
from mixvox.training.adaptive.batch import (
    INACTIVE,
    NONSPEECH,
    PREDICTED_BIN_COUNT,
    TELEPHONE_SPEECH,
    WIDEBAND_SPEECH,
    Batch,
)

_LAGS = range(MIN_LAG, MIN_LAG + (1 << LAG_BITS))
_COMBS = np.array([[compute_comb(lag, k) / Q8_ONE for k in range(BIN_COUNT)] for lag in _LAGS], np.float32)
_DETUNINGS = np.array(
    [[compute_detuning(lag, k) / Q8_ONE for k in range(PREDICTED_BIN_COUNT)] for lag in _LAGS], np.float32
)
_FRAME_INDICES = np.arange(SLICE_FRAMES)
_NYQUIST_HZ = SAMPLE_RATE / 2

# The cumulative distribution of the clips' rate parameters.
_RATE_PROBABILITIES = 0, 0.003, 0.04, 0.15, 0.8, 0.94, 0.985, 1
_RATE_QUANTILES = -2.5, -1.75, -1, -0.6, 0.6, 1, 2.5, 6
# For packets, the distance from the maximum rate conditioning grows by this fraction: a loud packet must fit too.
_PACKET_RATE_SHIFT = 0.25

# The standard deviation of a clip's level. The packet encoder's level is less accurate, because it is causal.
_FILE_LEVEL_DEVIATION_DB = 2.5
_PACKET_LEVEL_DEVIATION_DB = 4

# The probabilities of each kind of clip, and of each augmentation.
_BANDWIDTH_PROBABILITIES = 0.77, 0.2, 0.03  # of a sample rate of 16 kHz, of 8 kHz, and in between
_NONSPEECH_PROBABILITY = 0.04
_INACTIVE_PROBABILITY = 0.02
_FAINT_NONSPEECH_PROBABILITY = 0.25
_LOW_PASS_PROBABILITY = 0.05
_SPEED_CHANGE_PROBABILITY = 0.4
_BACKGROUND_PROBABILITY = 0.15
_EQUALIZATION_PROBABILITY = 0.4
_REVERBERATION_PROBABILITY = 0.05
_NOISE_PROBABILITY = 0.1
_ADDED_NONSPEECH_PROBABILITY = 0.03
_RUMBLE_PROBABILITY = 0.02
_CLIPPING_PROBABILITY = 0.02
_DIGITAL_SILENCE_PROBABILITY = 0.04
_VARYING_RATE_PROBABILITY = 0.1  # in a file
_FEC_PROBABILITY = 0.25
_PACKET_FRAME_PROBABILITIES = 0.3, 0.55, 0.15  # of one, two and three frames in a packet

_REVERBERATION_LENGTH = 4000
_CONSTANT_RATE_FRAMES = 8  # a varying rate parameter in a file changes at this interval


class Clip(NamedTuple):
    """The fields between `samples` and `bin_count` have one value for each frame. `Batch` describes the flags."""

    samples: Float32  # at a reference level of about 1
    rate_parameters: Array  # in Q8
    is_slice_start: Array = _FRAME_INDICES == 0
    lacks_lookahead: Array = _FRAME_INDICES == SLICE_FRAMES - 1
    bin_count: int = BIN_COUNT  # below the clip's Nyquist frequency
    kind: int = WIDEBAND_SPEECH


class _Framing(NamedTuple):
    """How a clip is divided into entropy slices, with one value for each frame."""

    rate_offsets: Array  # relative to the clip's rate parameter
    is_slice_start: Array
    lacks_lookahead: Array


class ClipSampler:
    """Draws clips from `recordings`, framed as in files, or as in packets if `is_streaming`."""

    def __init__(self, recordings: Sequence[Float32], is_streaming: bool = False) -> None:
        self._is_streaming = is_streaming
        self._recordings = [x / np.float32(measure_speech_rms(x, SAMPLE_RATE)) for x in recordings if x.any()]
        lengths = np.array([len(recording) for recording in self._recordings])
        self._recording_probabilities = lengths / lengths.sum()

    def draw_batch(self, clip_count: int, rng: Generator) -> Batch:
        # Stratified sampling of the rate parameter reduces the variance of the gradient.
        probabilities = (np.arange(clip_count) + rng.random(clip_count)) / clip_count
        rate_parameters = np.interp(probabilities, _RATE_PROBABILITIES, _RATE_QUANTILES)
        clips = [self._draw_clip(rate_parameter, rng) for rate_parameter in rate_parameters]
        hop_signs, bin_signs = 2 * rng.integers(2, size=(2, clip_count, SLICE_FRAMES + 1, BIN_COUNT), dtype=np.int8) - 1
        return collate_clips(clips, hop_signs, bin_signs[:, :SLICE_FRAMES])

    def _draw_clip(self, rate_parameter: float, rng: Generator) -> Clip:
        bin_counts = [BIN_COUNT, BIN_COUNT // 2, int(rng.integers(BIN_COUNT // 2, BIN_COUNT))]
        bin_count = int(rng.choice(bin_counts, p=_BANDWIDTH_PROBABILITIES))
        level_db = rng.normal(0, _PACKET_LEVEL_DEVIATION_DB if self._is_streaming else _FILE_LEVEL_DEVIATION_DB)
        kind_draw = rng.random()
        if kind_draw < _NONSPEECH_PROBABILITY:
            kind, signal = NONSPEECH, augmentation.synthesize_nonspeech(rng)
            level_db -= rng.uniform(0, 30) * (rng.random() < _FAINT_NONSPEECH_PROBABILITY)
        elif kind_draw < _NONSPEECH_PROBABILITY + _INACTIVE_PROBABILITY:
            kind, signal = INACTIVE, augmentation.synthesize_stationary_background(rng)
            level_db = rng.uniform(-65, -25)
        else:
            kind = WIDEBAND_SPEECH if bin_count > BIN_COUNT // 2 else TELEPHONE_SPEECH
            signal = self._draw_augmented_speech(rng)
        samples = (_limit_bandwidth(signal, bin_count, rng) * 10 ** (level_db / 20)).astype(np.float32)

        framing = _draw_packet_framing(samples, rng) if self._is_streaming else _draw_file_framing(rng)
        rate_parameters = np.full(SLICE_FRAMES, Q8_ONE * rate_parameter)
        if _is_in_conditioning_range(rate_parameters):
            offsets = framing.rate_offsets - self._is_streaming * _PACKET_RATE_SHIFT * (1 - rate_parameter)
            rate_parameters = (rate_parameters + Q8_ONE * offsets).clip(MIN_RATE_CONDITIONING, MAX_RATE_CONDITIONING)
        rounded_parameters = np.rint(rate_parameters).astype(int)
        return Clip(samples, rounded_parameters, framing.is_slice_start, framing.lacks_lookahead, bin_count, kind)

    def _draw_excerpt(self, rng: Generator) -> Float64:
        """Return CLIP_LENGTH samples of a recording, with a random speed and polarity."""
        recording = self._recordings[rng.choice(len(self._recordings), p=self._recording_probabilities)]
        # A much lower speed would leave the top of the band empty.
        speed = rng.uniform(0.97, 1.15) if rng.random() < _SPEED_CHANGE_PROBABILITY else 1
        source_length = int(CLIP_LENGTH * speed) + 2
        excerpt = recording[rng.integers(max(len(recording) - source_length, 0) + 1) :][:source_length]
        if speed != 1:
            excerpt = soxr.resample(excerpt, speed, 1)
        padded = np.pad(excerpt[:CLIP_LENGTH], (0, max(CLIP_LENGTH - len(excerpt), 0)))
        return np.asarray(padded * rng.choice([-1.0, 1.0]))

    def _draw_background(self, rng: Generator) -> Float64:
        """Return a second talker, laughter, music, typing or clicks, at a level relative to the speech."""
        match rng.integers(5):
            case 0:
                sound, max_level_db = self._draw_excerpt(rng), 0
            case 1:
                sound, max_level_db = background_sounds.synthesize_laughter(self._draw_excerpt(rng), rng), 3
            case 2:
                sound, max_level_db = background_sounds.synthesize_music(rng), -8
            case 3:
                sound, max_level_db = background_sounds.synthesize_typing(rng), 0
            case _:
                sound, max_level_db = background_sounds.synthesize_clicks(rng), 6
        return sound * float(10 ** ((max_level_db - rng.uniform(0, 22)) / 20))

    def _draw_augmented_speech(self, rng: Generator) -> Float64:
        speech = self._draw_excerpt(rng)
        if rng.random() < _BACKGROUND_PROBABILITY:
            speech = speech + self._draw_background(rng)
        if rng.random() < _EQUALIZATION_PROBABILITY:
            speech = match_rms(apply_filter(speech, augmentation.draw_equalization(rng, 3)), speech)
        if rng.random() < _REVERBERATION_PROBABILITY:
            reverberation = scipy.signal.fftconvolve(speech, _draw_impulse_response(rng))[:CLIP_LENGTH]
            speech = match_rms(speech + reverberation, speech)
        if rng.random() < _NOISE_PROBABILITY:
            noise_rms = 10 ** (rng.triangular(-50, -35, 3) / 20)
            speech = (speech + noise_rms * augmentation.synthesize_noise(rng)) / np.hypot(1, noise_rms)
        if rng.random() < _ADDED_NONSPEECH_PROBABILITY:
            speech = speech + augmentation.synthesize_nonspeech(rng) * 10 ** (rng.uniform(-35, -6) / 20)
        if rng.random() < _RUMBLE_PROBABILITY:  # the speech is not rescaled, since the reference level excludes rumble
            speech = speech + augmentation.synthesize_low_frequency_noise(rng) * 10 ** rng.uniform(-1.5, 1.3)
        if rng.random() < _CLIPPING_PROBABILITY:
            speech = speech.clip(*rng.uniform(1, 4) * np.array([-1, 1]))
        if rng.random() < _DIGITAL_SILENCE_PROBABILITY:  # at the start or at the end, as around every recording
            speech[:: rng.choice([-1, 1])][: rng.integers(CLIP_LENGTH // 2)] = 0
        return speech


def _draw_impulse_response(rng: Generator) -> Float64:
    """Return exponentially decaying noise, as the reverberant part of a room's response."""
    noise, decay_length = rng.normal(size=_REVERBERATION_LENGTH), rng.uniform(200, 1200)
    response = noise * np.exp(-np.arange(_REVERBERATION_LENGTH) / decay_length)
    return np.asarray(response * (rng.uniform(0.2, 1) / np.linalg.norm(response)))


def _limit_bandwidth(samples: Float64, bin_count: int, rng: Generator) -> Float64:
    """Return `samples`, low-pass filtered to `bin_count` bins. A full-band clip sometimes gets a random cutoff."""
    if bin_count < BIN_COUNT:
        cutoff_hz = _NYQUIST_HZ * bin_count / BIN_COUNT
    elif rng.random() <= _LOW_PASS_PROBABILITY:
        cutoff_hz = rng.uniform(3400, 7600)
    else:
        return samples
    return apply_filter(samples, np.clip((cutoff_hz * 0.99 - FREQUENCIES_HZ) / (0.05 * cutoff_hz), 0, 1))


def _is_in_conditioning_range(rate_parameters: Array) -> bool:
    return bool(rate_parameters.min() >= MIN_RATE_CONDITIONING and rate_parameters.max() <= MAX_RATE_CONDITIONING)


def _draw_file_framing(rng: Generator) -> _Framing:
    """Return one entropy slice, or two for a third of the clips."""
    rate_offsets = rng.normal(0, 0.15, SLICE_FRAMES // _CONSTANT_RATE_FRAMES).repeat(_CONSTANT_RATE_FRAMES)
    rate_offsets *= rng.random() < _VARYING_RATE_PROBABILITY
    is_slice_start = np.isin(_FRAME_INDICES, (0, int(rng.integers(3 * SLICE_FRAMES))))
    return _Framing(rate_offsets, is_slice_start, _FRAME_INDICES == SLICE_FRAMES - 1)


def _draw_packet_framing(samples: Float32, rng: Generator) -> _Framing:
    """Return packets of a constant size, which have a higher rate parameter where `samples` are fainter."""
    frames_per_packet = rng.choice([1, 2, 3], p=_PACKET_FRAME_PROBABILITIES)
    has_fec = rng.random() < _FEC_PROBABILITY
    packet_indices = _FRAME_INDICES // frames_per_packet
    hop_powers = np.square(samples[: SLICE_FRAMES * BIN_COUNT]).reshape(SLICE_FRAMES, BIN_COUNT).mean(1)
    packet_powers = np.bincount(packet_indices, hop_powers) / frames_per_packet
    rate_offsets = rng.normal(0, 0.12, len(packet_powers)) - 0.05 * np.log2(packet_powers.clip(2**-8, 8) * 2)
    if has_fec:  # a slice is then one packet's frames at a lower rate, followed by the next packet's frames
        rate_offsets[::2] -= rng.uniform(0, 0.6)
    frames_per_slice = frames_per_packet * (2 if has_fec else 1)
    return _Framing(
        rate_offsets=rate_offsets[packet_indices],
        is_slice_start=_FRAME_INDICES % frames_per_slice == 0,
        lacks_lookahead=_FRAME_INDICES % frames_per_packet == frames_per_packet - 1,
    )


def collate_clips(clips: Sequence[Clip], hop_signs: Array, bin_signs: Array) -> Batch:
    """Return the batch of `clips`. The signs are ±1, with shape (clips, hops or frames, BIN_COUNT)."""
    values, planes = zip(*map(_analyze_clip, clips), strict=True)
    return Batch(
        **{name: _convert_to_tensor([clip_values[name] for clip_values in values]) for name in values[0]},
        **{name: _convert_to_plane([clip_planes[name] for clip_planes in planes]) for name in planes[0]},
        hop_signs=_convert_to_tensor(hop_signs),
        bin_signs=_convert_to_plane(bin_signs),
        is_in_conditioning_range=torch.tensor([_is_in_conditioning_range(clip.rate_parameters) for clip in clips]),
        kind=torch.tensor([clip.kind for clip in clips]),
    )


def _analyze_clip(clip: Clip) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return one clip's part of the fields of `Batch`: those that are not planes, and those that are."""
    band_mask = np.arange(BIN_COUNT) < clip.bin_count
    mdct = compute_signal_mdct(clip.samples, BIN_COUNT)[1:-1] * band_mask
    mdst = compute_signal_mdst_magnitude(clip.samples, BIN_COUNT)[1:-1] * band_mask
    ones = np.ones((len(mdct), 1), np.float32)
    features = compute_features(mdct, mdst, clip.samples, ones[:, 0], clip.is_slice_start)
    rate_parameters = clip.rate_parameters.tolist()
    points = {rate_parameter: compute_operating_point(rate_parameter) for rate_parameter in set(rate_parameters)}
    point_fields = np.array([points[rate_parameter] for rate_parameter in rate_parameters]).T[..., None] / Q8_ONE
    rate_conditioning, log_step_offset, max_log_step, inverse_latent_step = point_fields
    values = {
        "samples": clip.samples[BIN_COUNT:-BIN_COUNT],
        "features": features.network_inputs,
        "pitch_lags": features.pitch_lags[:, None],
        "is_slice_start": clip.is_slice_start[:, None],
        "lacks_lookahead": clip.lacks_lookahead[:, None],
        "is_inactive": ones * (clip.kind == INACTIVE),
        "bandwidth_conditioning": ones * (2 - 2 * clip.bin_count / BIN_COUNT),
        "rate_conditioning": rate_conditioning,
        "log_step_offset": log_step_offset,
        "max_log_step": max_log_step,
        "inverse_latent_step": inverse_latent_step,
    }
    planes = {
        "mdct": mdct,
        "log_magnitudes": features.log_magnitudes,
        "smoothed_log_magnitudes": features.smoothed_log_magnitudes,
        "comb": _COMBS[features.pitch_lags - MIN_LAG],
        "detuning": _DETUNINGS[features.pitch_lags - MIN_LAG],
    }
    return values, planes


def _convert_to_tensor(arrays: Array | list[Array]) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(arrays, np.float32))


def _convert_to_plane(arrays: Array | list[Array]) -> Tensor:
    """Return `arrays`, with shape (clips, frames, bins), as a plane."""
    return _convert_to_tensor(np.asarray(arrays).transpose(2, 0, 1))
