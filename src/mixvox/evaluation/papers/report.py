"""Renders the results of the papers' experiments as Markdown tables and PNG plots."""

import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mixvox.evaluation.papers.ozerov_kleijn import PUBLISHED_GAINS, RATES, SCENARIOS
from mixvox.evaluation.papers.samuelsson import PUBLISHED_SCORES, PUBLISHED_TABLE_1

type Results = Mapping[str, Any]  # by the names that each paper's `list_experiments` yields


def render_report_files(results: Results, introduction: str) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the contents of each file of the report."""
    paragraphs = ["# Both papers, reproduced", introduction, *_render_samuelsson_sections(results)]
    yield "figure-1.png", _plot_snr_against_parameters(results)
    for figure_number, scheme in enumerate(PUBLISHED_GAINS, 2):
        paragraphs += _render_ozerov_kleijn_section(results, scheme, figure_number)
        yield f"figure-{figure_number}.png", _plot_rate_distortion(results, scheme)
    yield "report.md", ("\n\n".join(paragraphs) + "\n").encode()


def _format_table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _render_samuelsson_sections(results: Results) -> list[str]:
    table_1_rows, figure_1_rows = [], []
    for (covariance, component_count), published_scores in PUBLISHED_TABLE_1.items():
        labels = [covariance, str(component_count)]
        pairs = zip(results[f"table 1 {covariance} {component_count}"], published_scores, strict=True)
        table_1_rows.append([*labels, *(f"{measured:.2f} ({published})" for measured, published in pairs)])
        point = results[f"figure 1 {covariance} {component_count}"]
        snr_cells = (f"{point[key]:.2f}" for key in ("measured", "random", "spherical"))
        figure_1_rows.append([*labels, str(point["parameters"]), *snr_cells])
    score_rows = [
        [name, f"{results[name][0]:.2f}" if results[name] else "needs libopencore-amrnb", str(published)]
        for name, published in PUBLISHED_SCORES.items()
    ]
    return [
        "## Samuelsson, Table 1",
        "The table gives raw PESQ with SAW and shape-gain, by bits per sample. The published values are in brackets.",
        _format_table(["Covariances", "Components", "1 bit", "2 bits", "3 bits"], table_1_rows),
        "## Samuelsson, sections 2.4 and 4",
        "The table gives raw PESQ. The coders have 64 components with full covariances.",
        _format_table(["", "Measured", "Published"], score_rows),
        "## Samuelsson, Figure 1",
        "This is the median clip's SNR in dB, on raw vectors at 4 bits per sample. The paper's text gives no values.\n"
        "It finds that AR models are better in theory and full ones in practice, and that the two bounds almost agree.",
        "![SNR against the number of parameters](figure-1.png)",
        _format_table(
            ["Covariances", "Components", "Parameters", "Measured", "Bound, random", "Bound, spheres"], figure_1_rows
        ),
    ]


def _render_ozerov_kleijn_section(results: Results, scheme: str, figure_number: int) -> list[str]:
    curves = {
        scenario: {key: np.array(values) for key, values in results[f"{scheme} {scenario}"].items()}
        for scenario in SCENARIOS
    }
    ml, cr_mdl, entropy = curves.values()
    published_theoretical_gain, published_measured_gain = PUBLISHED_GAINS[scheme]

    def format_row(label: str, values: Iterable[float], published: str = "") -> list[str]:
        return [label, *(f"{value:.2f}".replace("-", "−") for value in values), published]

    rows = [
        *(format_row(f"SNR, dB: {scenario}", -curve["measured"]) for scenario, curve in curves.items()),
        format_row("CR-MDL's gain over ML, dB", ml["measured"] - cr_mdl["measured"], published_measured_gain),
        format_row("That gain by eq. 7", ml["theory"] - cr_mdl["theory"], published_theoretical_gain),
        format_row("That gain in files", ml["file"] - cr_mdl["file"]),
        *(
            format_row(f"Error above eq. 7, dB: {scenario}", curve["measured"] - curve["theory"], "tends to 0")
            for scenario, curve in curves.items()
        ),
        format_row("Coded size above eq. 5, %", 100 * (entropy["size"] - 1)),
        *(format_row(f"SNR of files, dB: {scenario}", -curve["file"]) for scenario, curve in curves.items()),
    ]
    return [
        f"## Ozerov and Kleijn, Figure {figure_number}: {scheme}",
        f"![Distortion against rate for {scheme}](figure-{figure_number}.png)",
        _format_table(["Bits per sample", *map(str, RATES), "Published"], rows),
    ]


def _create_axes(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.3)
    return figure, axes


def _render_png(figure: Figure, axes: Axes) -> bytes:
    axes.legend(fontsize="small")
    figure.savefig(image := io.BytesIO(), format="png", dpi=90)
    return image.getvalue()


def _plot_snr_against_parameters(results: Results) -> bytes:
    figure, axes = _create_axes("Raw vectors at 4 bits a sample", "Model parameters", "SNR, dB")
    for color_index, covariance in enumerate(("full", "AR")):
        points = [results[f"figure 1 {name} {count}"] for name, count in PUBLISHED_TABLE_1 if name == covariance]
        parameter_counts = [point["parameters"] for point in points]
        for key, style in (("spherical", "--"), ("random", ":"), ("measured", "o-")):
            snrs = [point[key] for point in points]
            axes.semilogx(parameter_counts, snrs, style, color=f"C{color_index}", label=f"{covariance}, {key}")
    return _render_png(figure, axes)


def _plot_rate_distortion(results: Results, scheme: str) -> bytes:
    title = f"{scheme}: measured points, and eq. 7"
    figure, axes = _create_axes(title, "Bits a sample, without side information", "Distortion, dB")
    for color_index, (scenario, marker, line_style) in enumerate(zip(SCENARIOS, "o^s", ("--", "-", ":"), strict=True)):
        curve, color = results[f"{scheme} {scenario}"], f"C{color_index}"
        axes.plot(RATES, curve["theory"], line_style, color=color, linewidth=1)
        axes.plot(RATES, curve["measured"], marker, color=color, fillstyle="none", label=scenario)
    return _render_png(figure, axes)
