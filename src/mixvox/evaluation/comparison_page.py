"""Renders comparisons as one self-contained HTML page, with curves, a table, spectrograms and audio players."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Sequence
from html import escape
from pathlib import Path
from string import Template

import numpy as np
from matplotlib.figure import Figure
from matplotlib.image import imsave

from mixvox.arrays import Float32, Float64
from mixvox.audio.writing.tracks import EncoderConfig, Track, mux_tracks
from mixvox.evaluation.comparison import CodedVariant, Comparison
from mixvox.evaluation.metrics import WIDEBAND_RATE

_TEMPLATE_PATH = Path(__file__).with_name("comparison_page.html")
_SPECTROGRAM_COLUMN_COUNT = 1000
_SPECTROGRAM_WINDOW_MS = 32
_SPECTROGRAM_RANGE_DB = 80  # the span of the colour map
_SPECTROGRAM_FLOOR_DB = -120
_JPEG_QUALITY = 85

type _Curves = dict[str, list[tuple[float, float, float]]]  # for each codec, points of (bit rate, PESQ, ESTOI)


def render_page(comparisons: Sequence[Comparison]) -> str:
    # PESQ's narrowband and wideband scales differ, so their files are never averaged together.
    scored = [comparison for comparison in comparisons if _has_scores(comparison)]
    groups = {
        "wideband": [comparison for comparison in scored if comparison.sample_rate >= WIDEBAND_RATE],
        "narrowband": [comparison for comparison in scored if comparison.sample_rate < WIDEBAND_RATE],
    }
    summaries = "".join(_render_summary(band_name, group) for band_name, group in groups.items() if group)
    players = "".join(
        _render_player(comparison, comparison.excerpt) for comparison in comparisons if comparison.excerpt is not None
    )
    return Template(_TEMPLATE_PATH.read_text("utf-8")).substitute(
        summaries=summaries or "<p>No file contains enough speech to be scored.</p>", players=players
    )


def _has_scores(comparison: Comparison) -> bool:
    return all(math.isfinite(variant.pesq + variant.estoi) for variant in comparison.variants)


def _average_over_files(comparisons: Sequence[Comparison]) -> _Curves:
    """Return each variant's overall bit rate and mean scores. All `comparisons` list their variants in one order."""
    curves: _Curves = defaultdict(list)
    durations = [comparison.seconds for comparison in comparisons]
    for variants in zip(*(comparison.variants for comparison in comparisons), strict=True):
        bitrate = np.average([variant.bitrate for variant in variants], weights=durations)
        pesq, estoi = np.mean([(variant.pesq, variant.estoi) for variant in variants], axis=0)
        curves[variants[0].codec_name].append((float(bitrate), pesq, estoi))
    return curves


def _render_summary(band_name: str, comparisons: Sequence[Comparison]) -> str:
    curves, seconds = _average_over_files(comparisons), sum(comparison.seconds for comparison in comparisons)
    rows = "".join(
        f"<tr><th>{escape(codec_name)}<td>{bitrate:.2f}<td>{pesq:.2f}<td>{estoi:.3f}"
        for codec_name, points in curves.items()
        for bitrate, pesq, estoi in points
    )
    return (
        f"<section><h2>Quality against bit rate, {band_name}</h2>"
        f"<p>Files with speech: {len(comparisons)}. Seconds scored: {seconds:.0f}.</p>"
        f'<img class="chart" alt="PESQ and ESTOI against bit rate" src="{_plot_curves(curves, band_name)}">'
        f"<details><summary>The figures</summary><table><tr><th>Codec<th>kb/s<th>PESQ<th>ESTOI{rows}</table></details>"
        "</section>"
    )


def _plot_curves(curves: _Curves, band_name: str) -> str:
    """Return the data URL of an SVG chart of PESQ and ESTOI against bit rate."""
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for column, (axes, label) in enumerate(zip(figure.subplots(1, 2), (f"PESQ, {band_name}", "ESTOI"), strict=True), 1):
        for codec_name, points in curves.items():
            style = "o-" if codec_name.startswith("mixvox") else "s--"
            axes.plot(*np.array(points)[:, [0, column]].T, style, markersize=4, label=codec_name)
        axes.set(xlabel="kb/s", ylabel=label)
        axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return _format_data_url("image/svg+xml", image)


def _render_player(comparison: Comparison, original: Float32) -> str:
    """Return a section with a button and a figure for the `original` excerpt, and for that of each variant."""
    sample_rate = comparison.sample_rate
    # The lower limit keeps the floor at the bottom of the colour map, so that silence is drawn dark.
    max_db = max(
        float(_compute_spectrogram_db(original, sample_rate).max()), _SPECTROGRAM_FLOOR_DB + _SPECTROGRAM_RANGE_DB
    )
    buttons: dict[str, str] = defaultdict(str, {"Original": '<button data-variant="0">Original</button>'})
    figures = [_render_excerpt("Original", original, sample_rate, max_db)]
    for index, variant in enumerate(comparison.variants, 1):
        assert variant.excerpt is not None
        buttons[variant.codec_name] += f'<button data-variant="{index}">{variant.bitrate:.1f} kb/s</button>'
        figures.append(_render_excerpt(_format_caption(variant), variant.excerpt, sample_rate, max_db))
    rows = "".join(f"<tr><th>{escape(codec_name)}<td>{row}" for codec_name, row in buttons.items())
    return (
        f'<section class="player"><h2>{escape(comparison.file_name)}</h2><table class="choices">{rows}</table>'
        f"{''.join(figures)}<p class=note>Time: 0 to {len(original) / sample_rate:.1f} s. "
        f"Frequency: 0 to {sample_rate / 2000:g} kHz. Colours span {_SPECTROGRAM_RANGE_DB} dB.</p></section>"
    )


def _format_caption(variant: CodedVariant) -> str:
    pesq, estoi = (f"{score:.3f}" if math.isfinite(score) else "not scored" for score in (variant.pesq, variant.estoi))
    return f"{variant.codec_name} at {variant.bitrate:.2f} kb/s. PESQ: {pesq}. ESTOI: {estoi}."


def _render_excerpt(caption: str, samples: Float32, sample_rate: int, max_db: float) -> str:
    """Return a hidden figure with the spectrogram and the audio of `samples`. The colour map ends at `max_db`."""
    track = Track(sample_rate, 1, None, len(samples), [samples[:, None]])
    mux_tracks(audio := io.BytesIO(), "flac", [(track, EncoderConfig("flac", "s16"))])
    imsave(
        image := io.BytesIO(),
        _compute_spectrogram_db(samples, sample_rate),
        vmin=max_db - _SPECTROGRAM_RANGE_DB,
        vmax=max_db,
        cmap="magma",
        format="jpeg",
        origin="lower",
        pil_kwargs={"quality": _JPEG_QUALITY},
    )
    return (
        f"<figure hidden><figcaption>{escape(caption)}</figcaption>"
        f'<div class="spectrogram"><img alt="Spectrogram" src="{_format_data_url("image/jpeg", image)}"><i></i></div>'
        f'<audio controls loop preload="none" src="{_format_data_url("audio/flac", audio)}"></audio></figure>'
    )


def _compute_spectrogram_db(samples: Float32, sample_rate: int) -> Float64:
    """Return the magnitudes in dB, with the shape (frequencies, `_SPECTROGRAM_COLUMN_COUNT`)."""
    window_length = sample_rate * _SPECTROGRAM_WINDOW_MS // 1000
    centres = np.linspace(0, len(samples), _SPECTROGRAM_COLUMN_COUNT).astype(int)
    padded = np.pad(samples, (window_length // 2, window_length))
    frames = np.lib.stride_tricks.sliding_window_view(padded, window_length)[centres]
    magnitudes_db: Float64 = 20 * np.log10(np.abs(np.fft.rfft(frames * np.hanning(window_length))) + 1e-9).T
    return np.maximum(magnitudes_db, _SPECTROGRAM_FLOOR_DB)


def _format_data_url(media_type: str, content: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content.getvalue()).decode()}"
