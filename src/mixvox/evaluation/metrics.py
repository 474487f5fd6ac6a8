"""Objective metrics that compare a decoded recording with its original.

Each takes two mono float signals that have equal length and are aligned in time. PESQ and ESTOI are NaN if the
original contains too little speech.
"""

import math
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np

from mixvox.arrays import Array
from mixvox.dsp.resample import resample_signal
from mixvox.units import ceil_div

NARROWBAND_RATE, WIDEBAND_RATE = 8000, 16000  # the two sample rates at which PESQ is defined

# Long signals are scored in chunks. PESQ's reference code overruns its arrays with more than 50 utterances, and an
# utterance with its pause lasts more than 0.3 s. ESTOI needs 100 times the memory of its input.
_PESQ_CHUNK_SECONDS = 15
_ESTOI_CHUNK_SECONDS = 60
_MIN_PESQ = 1.02  # the score of speech that is decoded as silence, on which the reference code divides by zero


def compute_snr(original: Array, decoded: Array) -> float:
    """Return the ratio of the energy of `original` to that of the error, in dB."""
    signal_energy = np.sum(np.square(original, dtype=np.float64))
    error_energy = np.sum(np.square(np.subtract(original, decoded, dtype=np.float64)))
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(10 * np.log10(signal_energy / error_energy))


def compute_pesq(original: Array, decoded: Array, sample_rate: int) -> float:
    """Return PESQ as a mean opinion score: narrowband (P.862.1) below 16 kHz, and otherwise wideband (P.862.2)."""
    pesq_rate = NARROWBAND_RATE if sample_rate < WIDEBAND_RATE else WIDEBAND_RATE
    return _average_scores(_compute_chunk_pesq_scores(original, decoded, sample_rate, pesq_rate))


def compute_raw_pesq(original: Array, decoded: Array, sample_rate: int = NARROWBAND_RATE) -> float:
    """Return narrowband PESQ on the raw scale of P.862, whose maximum is 4.5."""
    scores = _compute_chunk_pesq_scores(original, decoded, sample_rate, NARROWBAND_RATE)
    return _average_scores([_convert_mos_to_raw_pesq(score) for score in scores])


def compute_estoi(original: Array, decoded: Array, sample_rate: int) -> float:
    """Return the extended short-time objective intelligibility, whose maximum is 1."""
    from pystoi import stoi

    scores = []
    for original_chunk, decoded_chunk in _split_into_chunks(original, decoded, _ESTOI_CHUNK_SECONDS * sample_rate):
        if original_chunk.any() and len(original_chunk) > sample_rate // 2:
            # If a chunk has too few active frames, pystoi warns and returns a placeholder.
            with warnings.catch_warnings(record=True) as caught_warnings:
                warnings.simplefilter("always", RuntimeWarning)
                score = stoi(original_chunk, decoded_chunk, sample_rate, extended=True)
            if not any(warning.category is RuntimeWarning for warning in caught_warnings):
                scores.append(score)
    return _average_scores(scores)


def get_tuning_metric(name: str, sample_rate: int) -> Callable[[Array, Array], float]:
    """Return `compute_snr` for the name "snr", and `compute_raw_pesq` at `sample_rate` for "pesq"."""
    if name == "snr":
        return compute_snr
    import pesq  # noqa: F401  (a missing package is then reported before the model is fitted)

    return partial(compute_raw_pesq, sample_rate=sample_rate)


def _compute_chunk_pesq_scores(original: Array, decoded: Array, sample_rate: int, pesq_rate: int) -> list[float]:
    """Resample both signals to `pesq_rate`, and return the score of each chunk that contains speech."""
    from pesq import PesqError, pesq

    scores, mode = [], "nb" if pesq_rate == NARROWBAND_RATE else "wb"
    original = resample_signal(np.asarray(original, np.float32), sample_rate, pesq_rate)
    decoded = resample_signal(np.asarray(decoded, np.float32), sample_rate, pesq_rate)
    for original_chunk, decoded_chunk in _split_into_chunks(original, decoded, _PESQ_CHUNK_SECONDS * pesq_rate):
        if not original_chunk.any():
            continue
        if not decoded_chunk.any():
            scores.append(_MIN_PESQ)
        # A negative result is an error code, for a chunk that is too short or has no utterances.
        elif (score := pesq(pesq_rate, original_chunk, decoded_chunk, mode, PesqError.RETURN_VALUES)) > 0:
            scores.append(score)
    return scores


def _convert_mos_to_raw_pesq(mos: float) -> float:
    """Invert the logistic mapping of ITU-T P.862.1."""
    return (4.6607 - math.log(4 / (mos - 0.999) - 1)) / 1.4945


def _split_into_chunks(original: Array, decoded: Array, max_length: int) -> list[tuple[Array, Array]]:
    chunk_count = max(1, ceil_div(len(original), max_length))
    return list(zip(np.array_split(original, chunk_count), np.array_split(decoded, chunk_count), strict=True))


def _average_scores(scores: list[float]) -> float:
    return float(np.mean(scores)) if scores else math.nan
