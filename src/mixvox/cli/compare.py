"""`mixvox compare`: codes recordings with mixvox and the baseline codecs, and writes the results as an HTML page."""

import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mixvox.cli import process
from mixvox.cli.console import Progress, enable_compilation_notice, format_count, print_message, print_warnings
from mixvox.cli.options import OUTPUT_PATH, LocalPath, add_force_option, add_model_option
from mixvox.cli.paths import prepare_destination
from mixvox.codecs import registry
from mixvox.cores import count_usable_cores

if TYPE_CHECKING:
    from mixvox.corpus.task import Task
    from mixvox.evaluation.comparison import Comparison
    from mixvox.models.file import ModelFile

_MAX_SCORED_SECONDS = 24 * 3600


@click.command()
@click.argument("paths", metavar="FILES...", nargs=-1, required=True, type=LocalPath(exists=True, path_type=Path))
@click.option("-o", "--output", type=OUTPUT_PATH, default="report.html", show_default=True, help="The HTML file.")
@click.option(
    "-b",
    "--bitrate",
    "bitrates",
    type=float,
    multiple=True,
    default=(4.5, 6, 9, 13, 24),
    show_default=True,
    metavar="KBPS",
    help="A bit rate to compare at. Repeat the option for each one.",
)
@click.option(
    "-c",
    "--codec",
    "codec_names",
    type=click.Choice(registry.list_lossy_codec_names()),
    multiple=True,
    help=f"A mixvox codec to include. Repeat the option for each one.  [default: {registry.DEFAULT_NAME}]",
)
@add_model_option
@click.option(
    "--seconds",
    type=click.FloatRange(1, _MAX_SCORED_SECONDS),
    default=60,
    show_default=True,
    help="The duration to score at the start of each file.",
)
@click.option(
    "--players",
    "player_count",
    type=click.IntRange(0),
    default=8,
    show_default=True,
    help="The number of files that get an audio player.",
)
@add_force_option
def command(
    paths: tuple[Path, ...],
    output: str,
    bitrates: tuple[float, ...],
    codec_names: tuple[str, ...],
    model: str | None,
    seconds: float,
    player_count: int,
    force: bool,
) -> None:
    """Code FILES, or directories of them, with mixvox and the installed baseline codecs, and write one HTML page."""
    process.limit_blas_threads()
    from mixvox.container.settings import Settings
    from mixvox.corpus.classification import find_audio_files
    from mixvox.evaluation.comparison import compare_codecs
    from mixvox.evaluation.comparison_page import render_page
    from mixvox.files.output import open_destination
    from mixvox.files.streams import get_file_name

    file_paths = list(dict.fromkeys(find_audio_files(paths)))
    for path in file_paths:  # Each call checks that the output would not replace that input.
        destination = prepare_destination(path, output, ".html", force, model)
    enable_compilation_notice()
    models = _load_models(codec_names or [registry.DEFAULT_NAME], model)
    for compared_model in models.values():
        for bitrate in bitrates:
            Settings(model=compared_model, bitrate=bitrate).check_bitrate(channels=1)

    excerpt_paths = file_paths[:player_count]
    compare_file = partial(
        compare_codecs, models=models, bitrates=sorted(set(bitrates)), seconds=seconds, excerpt_paths=excerpt_paths
    )
    # The page contains excerpts, so it gets the most restrictive permissions of the files that they are from.
    with open_destination(destination, [path for path in excerpt_paths if path.is_file()], replace=force) as page:
        if not (comparisons := _compare_files(compare_file, file_paths)):
            sys.exit(1)
        page.write(render_page(comparisons).encode(errors="replace"))
    print_message(f"{get_file_name(destination)}: {format_count(len(comparisons), 'file')} compared")
    sys.exit(int(len(comparisons) < len(file_paths)))


def _load_models(codec_names: Sequence[str], model_path: str | None) -> dict[str, ModelFile]:
    """Return the bundled models of `codec_names` and any model at `model_path`, by their labels on the page."""
    from mixvox.container.settings import load_model

    models = {f"mixvox {name}": registry.shipped_model(name) for name in codec_names}
    if model_path:
        user_model = load_model(model_path)
        models[f"mixvox {user_model.kind}, model {user_model.hash}"] = user_model
    return models


def _compare_files(compare_file: Callable[..., Comparison], paths: Sequence[Path]) -> list[Comparison]:
    """Run `compare_file` on all cores and return its results in the order of `paths`. Report and omit any failure."""
    from mixvox.corpus.batch import run_locally
    from mixvox.corpus.task import Task

    job = partial(_run_task, compare_file)
    results = run_locally(job, map(Task, paths), len(paths), count_usable_cores(), process.configure_worker)
    comparisons = {}
    with Progress("Comparing", len(paths)) as progress, closing(results):
        for task, result in results:
            if isinstance(result, str):  # an error message
                print_message(f"mixvox: {result}")
            else:
                print_warnings(task.source, result.warnings)
                comparisons[task.source] = result
            progress.add_completed()
    return [comparisons[path] for path in paths if path in comparisons]


def _run_task(compare_file: Callable[..., Comparison], task: Task, threads: int) -> Comparison:
    return compare_file(task.source, threads=threads)
